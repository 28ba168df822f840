//! Member and cluster IDs.

use std::fmt;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use serde::{Deserialize, Serialize};

/// Written in hex, as `etcdctl` does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Id(pub u64);

impl Id {
    fn hashed(bytes: &[u8]) -> Self {
        let hash = digest(&SHA1_FOR_LEGACY_USE_ONLY, bytes);
        Self(hash.as_ref().first_chunk().map_or(0, |head| u64::from_be_bytes(*head)))
    }

    /// The ID that etcd gives an initial member.
    pub fn of_initial_member(peer_url: &str, token: &str) -> Self {
        Self::hashed(format!("{peer_url}{token}").as_bytes())
    }

    /// The ID that etcd gives a cluster, known before it exists so that it can be recorded first.
    pub fn of_cluster<'a>(peer_urls: impl Iterator<Item = &'a str>, token: &str) -> Self {
        let mut initial_members: Vec<Self> = peer_urls.map(|url| Self::of_initial_member(url, token)).collect();
        initial_members.sort();
        Self::hashed(&initial_members.iter().flat_map(|id| id.0.to_be_bytes()).collect::<Vec<_>>())
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for Id {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u64::from_str_radix(&text, 16).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_those_of_an_etcd_started_without_flags() {
        let url = "http://localhost:2380";
        assert_eq!(Id::of_initial_member(url, "etcd-cluster").to_string(), "8e9e05c52164694d");
        assert_eq!(Id::of_cluster([url].into_iter(), "etcd-cluster").to_string(), "cdf818194e3a8c32");
    }
}
