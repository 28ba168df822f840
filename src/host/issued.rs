//! The members' record of a certificate that was issued to a client outside the inventory.
//!
//! Each has a file of its own, so that issuing needs no lock.

use serde::{Deserialize, Serialize};

use super::edit::{Content, Edit, Permissions};
use crate::pki::{Certificate, bundle};

/// What the path of each begins with.
pub const PATH_START: &str = "/var/lib/etcdform/issued-";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Issued {
    /// The one that it was asked for under, which it may not hold itself.
    pub name: String,
    pub leaf: Certificate,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    name: String,
    certificate: String,
}

impl Issued {
    pub fn parse(text: &str) -> Option<Self> {
        let Stored { name, certificate } = serde_json::from_str(text).ok()?;
        Some(Self { name, leaf: Certificate::parse_all(&certificate).into_iter().next()? })
    }

    pub fn path(&self) -> String {
        format!("{PATH_START}{}.json", self.leaf.serial)
    }

    pub fn edit(&self) -> Edit {
        let stored = Stored { name: self.name.clone(), certificate: bundle([&self.leaf]) };
        let content = Content::Text(serde_json::to_string_pretty(&stored).unwrap_or_default() + "\n");
        Edit::Write { path: self.path(), content, permissions: Permissions::root(0o600), before: None }
    }
}
