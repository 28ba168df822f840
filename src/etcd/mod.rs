//! etcd itself: its API, its settings, its log and its database.

pub mod access;
mod api;
pub mod bolt;
pub mod complaint;
mod grpc;
mod grpc_access;
pub mod http;
mod id;
pub mod known_faults;
pub mod last_words;
pub mod lease;
pub mod log;
pub mod metrics;
pub mod settings;
pub mod store;
mod tls;
mod url;
pub mod users;
pub mod version_flags;

use serde::Serialize;

pub use self::url::Url;
pub use api::{Api, Client, Error, Login, Put};
pub use grpc::connect;
pub use id::Id;
pub use tls::Tls;

use crate::version::Version;

/// An entry of a cluster's member list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Peer {
    pub id: Id,
    pub name: String,
    pub peer_urls: Vec<String>,
    pub client_urls: Vec<String>,
    pub is_learner: bool,
}

impl Peer {
    /// From a value of the bucket `members`.
    pub fn from_stored(value: &[u8]) -> Option<Self> {
        #[derive(serde::Deserialize)]
        struct Stored {
            id: u64,
            #[serde(default)]
            name: String,
            #[serde(rename = "peerURLs")]
            peer_urls: Vec<String>,
            #[serde(default, rename = "clientURLs")]
            client_urls: Vec<String>,
            #[serde(default, rename = "isLearner")]
            is_learner: bool,
        }
        let Stored { id, name, peer_urls, client_urls, is_learner } = serde_json::from_slice(value).ok()?;
        Some(Self { id: Id(id), name, peer_urls, client_urls, is_learner })
    }

    /// A member publishes its client URLs when it first runs.
    pub fn has_started(&self) -> bool {
        !self.client_urls.is_empty()
    }

    pub fn has_url(&self, peer_url: &str) -> bool {
        self.peer_urls.iter().any(|url| url == peer_url)
    }

    /// Its name, or its peer URL while it has none.
    pub fn label(&self) -> String {
        if self.name.is_empty() { self.peer_urls.join(",") } else { self.name.clone() }
    }
}

/// What a key holds. It may be any secret, so it has no `Display` and its `Debug` shows only its length.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Value(pub std::sync::Arc<[u8]>);

impl std::fmt::Debug for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "<{} bytes>", self.0.len())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stored {
    pub value: Value,
    /// That of its last write.
    pub revision: i64,
    /// The revision at which the key last came into being.
    pub created: i64,
    pub is_leased: bool,
}

/// A checksum of a member's keys and values. Two can be compared only if their spans are equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyHash {
    pub value: u32,
    /// From the last compaction to the revision that was hashed.
    pub span: std::ops::RangeInclusive<i64>,
}

impl Status {
    /// The names of the alarms that are raised.
    pub fn alarms(&self) -> impl Iterator<Item = &str> {
        self.errors.iter().filter_map(|error| Some(error.split_once("alarm:")?.1.trim()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    NoSpace,
    Corrupt,
}

impl Alarm {
    pub fn name(self) -> &'static str {
        if self == Self::NoSpace { NO_SPACE } else { CORRUPT }
    }
}

pub const NO_SPACE: &str = "NOSPACE";
pub const CORRUPT: &str = "CORRUPT";
/// etcd's default limit on one request.
pub const LARGEST_WRITE: u64 = 3 << 19;

/// What one member says about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub member: Id,
    pub cluster: Id,
    pub version: Option<Version>,
    pub leader: Option<Id>,
    pub is_learner: bool,
    pub raft_term: u64,
    pub raft_index: u64,
    pub applied_index: u64,
    pub revision: i64,
    pub db_size: u64,
    pub db_size_in_use: u64,
    /// Alarms, and the lack of a leader.
    pub errors: Vec<String>,
    /// Reported from 3.6.
    pub storage_version: Option<Version>,
    pub downgrading_to: Option<Version>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_member_may_lack_a_name() {
        let json = br#"{"id":7,"peerURLs":["https://a:2380"],"isLearner":true}"#;
        assert_eq!(Peer::from_stored(json).map(|peer| (peer.id, peer.is_learner)), Some((Id(7), true)));
    }
}
