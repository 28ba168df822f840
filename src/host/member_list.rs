//! Reads the members from a raft snapshot.

use crate::etcd::Id;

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
    fn a_raft_snapshot_names_each_member_once() {
        let store = br#"{"Path":"/0/members/1f","Path":"/0/members/1f/attributes","Path":"/0/removed_members/2"}"#;
        assert_eq!(in_raft_snapshot(store), [Id(0x1f)]);
    }
}
