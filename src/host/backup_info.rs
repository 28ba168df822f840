//! What a backup says of itself, in the hidden file that `keep_snapshot` writes beside it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::units::list;

/// Where a backup came from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupOrigin {
    pub site: String,
    /// The one that made it.
    pub host: String,
    /// Each member's peer URL, by its host.
    pub members: BTreeMap<String, String>,
    /// The serial numbers of revoked certificates, which a restore on blank hosts must not let in again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub revoked: BTreeSet<String>,
}

impl BackupOrigin {
    pub fn json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

/// `prod, on cp1 (10.0.0.1) and cp2 (10.0.0.2)`
impl fmt::Display for BackupOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let member = |(host, url): (&String, &String)| match crate::etcd::Url::parse(url) {
            Some(url) => format!("{host} ({})", url.address().0),
            None => host.clone(),
        };
        let members: Vec<String> = self.members.iter().map(member).collect();
        write!(f, "{}, on {}", self.site, if members.is_empty() { self.host.clone() } else { list(members) })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Info {
    pub origin: Option<BackupOrigin>,
    /// Of the snapshot as it is stored.
    pub size: u64,
    /// Its last 32 bytes, in hexadecimal. They are its digest, or end in age's last tag, so no other has the same.
    pub ending: String,
    /// The SHA-256 of all before them.
    pub digest: String,
    pub ca_size: Option<u64>,
    pub files_size: Option<u64>,
    /// The SHA-256 of those two, one after the other. Empty for a plain backup.
    #[serde(default)]
    pub beside_digest: String,
    /// Some of the policy's paths could not be saved.
    #[serde(default)]
    pub lacks_files: bool,
    /// The job's own drill, which comes before the backup gets its name.
    #[serde(default)]
    pub failed_drill: bool,
}

impl Info {
    pub const ENDING_BYTES: u64 = 32;
    pub const LARGEST: u64 = 65_536;

    /// One that cannot be read says nothing, like that of a backup from before there were any.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }
}
