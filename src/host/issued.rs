//! The members' record of a client's certificate, by which it can be watched and revoked.
//!
//! Each has a file of its own, so that issuing needs no lock.

use serde::{Deserialize, Serialize};

use super::edit::{Content, Edit, Permissions};
use crate::pki::{Certificate, Credential, bundle};

/// What the path of each begins with.
pub const PATH_START: &str = "/var/lib/etcdform/issued-";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Issued {
    /// The one that it was asked for under, which it may not hold itself.
    pub name: String,
    /// The inventory's host that it was put on, if any.
    pub host: Option<String>,
    pub leaf: Certificate,
    /// With a cross-certificate, the leaf stays valid after the members drop its own CA.
    pub chain: Vec<Certificate>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    host: Option<String>,
    certificate: String,
}

impl Issued {
    pub fn new(name: &str, host: Option<&str>, Credential { leaf, chain, key: _ }: &Credential) -> Self {
        Self { name: name.to_owned(), host: host.map(str::to_owned), leaf: leaf.clone(), chain: chain.clone() }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let Stored { name, host, certificate } = serde_json::from_str(text).ok()?;
        let mut all = Certificate::parse_all(&certificate).into_iter();
        Some(Self { name, host, leaf: all.next()?, chain: all.collect() })
    }

    pub fn label(&self) -> String {
        let place = self.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        format!("{}{place} (serial {})", self.name, crate::digest::short(&self.leaf.serial, 12))
    }

    pub fn path(&self) -> String {
        format!("{PATH_START}{}.json", self.leaf.serial)
    }

    pub fn edit(&self) -> Edit {
        let certificate = bundle([&self.leaf].into_iter().chain(&self.chain));
        let stored = Stored { name: self.name.clone(), host: self.host.clone(), certificate };
        let content = Content::Text(serde_json::to_string_pretty(&stored).unwrap_or_default() + "\n");
        Edit::Write { path: self.path(), content, permissions: Permissions::root(0o600), before: None }
    }
}
