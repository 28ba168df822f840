//! Reads the member list from a stopped member's files.

use serde::Deserialize;

use crate::etcd::{Id, Peer};

/// A value of the bucket `members`.
pub fn peer(value: &[u8]) -> Option<Peer> {
    #[derive(Deserialize)]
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
    Some(Peer { id: Id(id), name, peer_urls, client_urls, is_learner })
}

/// A raft snapshot holds the old v2 store as JSON, with a folder for each member.
pub fn in_raft_snapshot(file: &[u8]) -> Vec<Id> {
    let text = String::from_utf8_lossy(file);
    let folders = text.split("\"/0/members/").skip(1).filter_map(|rest| rest.split('"').next());
    folders.filter_map(|name| Id::try_from(name.to_owned()).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_member_may_lack_a_name() {
        let json = br#"{"id":7,"peerURLs":["https://a:2380"],"isLearner":true}"#;
        assert_eq!(peer(json).map(|peer| (peer.id, peer.is_learner)), Some((Id(7), true)));
    }

    #[test]
    fn a_raft_snapshot_names_each_member_once() {
        let store = br#"{"Path":"/0/members/1f","Path":"/0/members/1f/attributes","Path":"/0/removed_members/2"}"#;
        assert_eq!(in_raft_snapshot(store), [Id(0x1f)]);
    }
}
