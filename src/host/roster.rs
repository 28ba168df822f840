//! Reads the member list from the pages of a stopped member's database, which is a bbolt file.

use serde::Deserialize;

use crate::etcd::{Id, Peer};

/// Covers both meta pages at the largest page size in use.
pub const HEAD_BYTES: u64 = 2 << 16;
const HEADER: usize = 16;
const ELEMENT: usize = 16;

fn number<const N: usize>(bytes: &[u8], at: usize) -> Option<u64> {
    let digits = bytes.get(at..)?.first_chunk::<N>()?;
    Some(digits.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
}

fn size<const N: usize>(bytes: &[u8], at: usize) -> Option<usize> {
    usize::try_from(number::<N>(bytes, at)?).ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meta {
    pub page_size: u64,
    /// The page that lists the buckets.
    pub root: u64,
}

/// The newer of the two meta pages at the head of the file.
pub fn meta(head: &[u8]) -> Option<Meta> {
    const MAGIC: u64 = 0xed0c_daed;
    let read = |page: &[u8]| {
        let meta = Meta { page_size: number::<4>(page, HEADER + 8)?, root: number::<8>(page, HEADER + 16)? };
        (number::<4>(page, HEADER)? == MAGIC).then_some((number::<8>(page, HEADER + 48)?, meta))
    };
    let second = head.get(size::<4>(head, HEADER + 8)?..).and_then(read);
    read(head).into_iter().chain(second).max_by_key(|(transaction, _)| *transaction).map(|(_, meta)| meta)
}

#[derive(Debug, PartialEq, Eq)]
pub enum Page {
    /// The pages below it.
    Branch(Vec<u64>),
    /// Keys with their values.
    Leaf(Vec<(Vec<u8>, Vec<u8>)>),
}

pub fn page(bytes: &[u8]) -> Option<Page> {
    let elements = (0..size::<2>(bytes, 10)?).map(|index| bytes.get(HEADER + index * ELEMENT..));
    let entry = |element: &[u8]| {
        let (key, rest) = element.get(size::<4>(element, 4)?..)?.split_at_checked(size::<4>(element, 8)?)?;
        Some((key.to_vec(), rest.get(..size::<4>(element, 12)?)?.to_vec()))
    };
    match number::<2>(bytes, 8)? {
        1 => elements.map(|element| number::<8>(element?, 8)).collect::<Option<_>>().map(Page::Branch),
        2 => elements.map(|element| entry(element?)).collect::<Option<_>>().map(Page::Leaf),
        _ => None,
    }
}

/// The top page of a bucket. A small bucket is stored within its parent's value.
pub fn bucket(value: &[u8]) -> Option<Page> {
    match number::<8>(value, 0)? {
        0 => page(value.get(HEADER..)?),
        root => Some(Page::Branch(vec![root])),
    }
}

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
    fn an_inline_bucket_gives_its_entries_and_a_cut_one_gives_none() {
        let json = br#"{"id":7,"peerURLs":["https://a:2380"],"isLearner":true}"#;
        let mut value = vec![0; 24];
        value.extend([2, 0, 1, 0, 0, 0, 0, 0]);
        value.extend([0, 16, 1, json.len() as u32].into_iter().flat_map(u32::to_le_bytes));
        value.extend(b"7".iter().chain(json));
        assert_eq!(bucket(&value), Some(Page::Leaf(vec![(b"7".to_vec(), json.to_vec())])));
        assert!((0..value.len()).all(|length| bucket(&value[..length]).is_none()));
        assert_eq!(peer(json).map(|peer| (peer.id, peer.is_learner)), Some((Id(7), true)));
        assert_eq!(meta(&[0; 8192]), None);
    }

    #[test]
    fn a_raft_snapshot_names_each_member_once() {
        let store = br#"{"Path":"/0/members/1f","Path":"/0/members/1f/attributes","Path":"/0/removed_members/2"}"#;
        assert_eq!(in_raft_snapshot(store), [Id(0x1f)]);
    }
}
