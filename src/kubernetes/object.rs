//! The metadata of a stored object: protobuf for Kubernetes' own kinds, and JSON for custom resources.

use prost::Message;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    pub uid: String,
    /// The UIDs of its owners. The garbage collector deletes it if none of them exists.
    pub owners: Vec<String>,
    pub is_being_deleted: bool,
}

#[derive(Message)]
struct Envelope {
    #[prost(message, optional, tag = "2")]
    object: Option<Object>,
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
    owner_references: Vec<OwnerReference>,
}

#[derive(Message)]
struct OwnerReference {
    #[prost(string, tag = "4")]
    uid: String,
}

/// Whether the API server encrypted it, so that only the same keys can read it.
pub fn is_encrypted(value: &[u8]) -> bool {
    value.starts_with(b"k8s:enc:")
}

pub fn metadata(value: &[u8]) -> Option<Metadata> {
    if let Some(envelope) = value.strip_prefix(b"k8s\0") {
        let ObjectMeta { uid, deletion_timestamp, owner_references } =
            Envelope::decode(envelope).ok()?.object?.metadata?;
        let owners = owner_references.into_iter().map(|owner| owner.uid).collect();
        return Some(Metadata { uid, owners, is_being_deleted: deletion_timestamp.is_some() });
    }
    let object: serde_json::Value = serde_json::from_slice(value).ok()?;
    let (metadata, uid) = (object.get("metadata")?, |of: &serde_json::Value| Some(of.get("uid")?.as_str()?.to_owned()));
    let owners = metadata.get("ownerReferences").and_then(|owners| owners.as_array());
    Some(Metadata {
        uid: uid(metadata)?,
        owners: owners.into_iter().flatten().filter_map(uid).collect(),
        is_being_deleted: metadata.get("deletionTimestamp").is_some_and(|time| !time.is_null()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_encodings_give_the_same_metadata() {
        let expected = Some(Metadata { uid: "u".into(), owners: vec!["o".into()], is_being_deleted: true });
        let protobuf = b"k8s\0\x0a\x00\x12\x0e\x0a\x0c\x2a\x01u\x4a\x02\x08\x01\x6a\x03\x22\x01o";
        let json = br#"{"metadata": {"uid": "u", "deletionTimestamp": "2026", "ownerReferences": [{"uid": "o"}]}}"#;
        assert_eq!([metadata(protobuf), metadata(json)], [expected.clone(), expected]);
        crate::fuzz::bytes(&[protobuf, json], |value| metadata(value).is_some());
    }
}
