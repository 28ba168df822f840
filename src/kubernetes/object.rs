//! The metadata of a stored object: protobuf for Kubernetes' own kinds, and JSON for custom resources.

use prost::Message;
use serde::Deserialize;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    pub uid: String,
    /// The garbage collector deletes it if none of them exists.
    pub owners: Vec<Owner>,
    pub is_being_deleted: bool,
}

#[derive(Clone, PartialEq, Eq, Message, Deserialize)]
#[serde(default)]
pub struct Owner {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub uid: String,
}

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "vec", tag = "2")]
    object: Vec<u8>,
}

#[derive(Message)]
struct Object {
    #[prost(message, optional, tag = "1")]
    metadata: Option<ObjectMeta>,
}

#[derive(Message)]
struct ObjectMeta {
    #[prost(string, tag = "5")]
    uid: String,
    #[prost(bytes = "vec", optional, tag = "9")]
    deletion_timestamp: Option<Vec<u8>>,
    #[prost(message, repeated, tag = "13")]
    owner_references: Vec<Owner>,
}

/// Whether the API server encrypted it, so that only the same keys can read it.
pub fn is_encrypted(value: &[u8]) -> bool {
    value.starts_with(b"k8s:enc:")
}

/// The object's own message, if it is stored as protobuf.
pub(super) fn protobuf(value: &[u8]) -> Option<Vec<u8>> {
    Some(Envelope::decode(value.strip_prefix(b"k8s\0")?).ok()?.object)
}

/// Whether `live` is the object that `known` was, and is not on its way out.
pub fn lives_on(known: &[u8], live: &[u8]) -> bool {
    let both = metadata(known).zip(metadata(live));
    both.map_or(known == live, |(known, live)| known.uid == live.uid && !live.is_being_deleted)
}

pub fn metadata(value: &[u8]) -> Option<Metadata> {
    if let Some(object) = protobuf(value) {
        let ObjectMeta { uid, deletion_timestamp, owner_references } = Object::decode(&object[..]).ok()?.metadata?;
        return Some(Metadata { uid, owners: owner_references, is_being_deleted: deletion_timestamp.is_some() });
    }
    let object: serde_json::Value = serde_json::from_slice(value).ok()?;
    let metadata = object.get("metadata")?;
    let owners = metadata.get("ownerReferences").and_then(|owners| owners.as_array());
    Some(Metadata {
        uid: metadata.get("uid")?.as_str()?.to_owned(),
        owners: owners.into_iter().flatten().filter_map(|owner| Owner::deserialize(owner).ok()).collect(),
        is_being_deleted: metadata.get("deletionTimestamp").is_some_and(|time| !time.is_null()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_encodings_give_the_same_metadata() {
        let owners = vec![Owner { uid: "o".into(), ..Owner::default() }];
        let expected = Some(Metadata { uid: "u".into(), owners, is_being_deleted: true });
        let protobuf = b"k8s\0\x0a\x00\x12\x0e\x0a\x0c\x2a\x01u\x4a\x02\x08\x01\x6a\x03\x22\x01o";
        let json = br#"{"metadata": {"uid": "u", "deletionTimestamp": "2026", "ownerReferences": [{"uid": "o"}]}}"#;
        assert_eq!([metadata(protobuf), metadata(json)], [expected.clone(), expected]);
        crate::fuzz::bytes(&[protobuf, json], |value| metadata(value).is_some());
    }
}
