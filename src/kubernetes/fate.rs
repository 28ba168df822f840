//! The fields of a stored object by which a controller decides to delete something.

use std::ops::Range;

use prost::Message;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::object;

/// The claim that a PersistentVolume is bound to.
#[derive(Clone, PartialEq, Message, Deserialize)]
#[serde(default)]
pub struct ClaimRef {
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub uid: String,
}

pub enum Binding {
    /// Free, or only reserved for a claim of some name.
    Unbound,
    To(ClaimRef),
    /// Its claim was gone already, so its reclaim policy is due.
    Released,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct Volume {
    #[prost(message, optional, tag = "2")]
    spec: Option<VolumeSpec>,
    #[prost(message, optional, tag = "3")]
    status: Option<VolumeStatus>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeSpec {
    #[prost(message, optional, tag = "4")]
    claim_ref: Option<ClaimRef>,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct VolumeStatus {
    #[prost(string, tag = "1")]
    phase: String,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct Claim {
    #[prost(message, optional, tag = "2")]
    spec: Option<ClaimSpec>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSpec {
    #[prost(string, tag = "3")]
    volume_name: String,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct StatefulSet {
    #[prost(message, optional, tag = "2")]
    spec: Option<StatefulSetSpec>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StatefulSetSpec {
    #[prost(int32, optional, tag = "1")]
    replicas: Option<i32>,
    #[prost(message, optional, tag = "10")]
    persistent_volume_claim_retention_policy: Option<Retention>,
    #[prost(message, optional, tag = "11")]
    ordinals: Option<Ordinals>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Retention {
    #[prost(string, tag = "2")]
    when_scaled: String,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct Ordinals {
    #[prost(int32, tag = "1")]
    start: i32,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct Job {
    #[prost(message, optional, tag = "2")]
    spec: Option<JobSpec>,
    #[prost(message, optional, tag = "3")]
    status: Option<JobStatus>,
}

#[derive(Message, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct JobSpec {
    #[prost(int32, optional, tag = "8")]
    ttl_seconds_after_finished: Option<i32>,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct JobStatus {
    #[prost(message, repeated, tag = "1")]
    conditions: Vec<Condition>,
}

#[derive(Message, Deserialize)]
#[serde(default)]
struct Condition {
    #[prost(string, tag = "1")]
    #[serde(rename = "type")]
    kind: String,
    #[prost(string, tag = "2")]
    status: String,
}

fn read<T: Message + Default + DeserializeOwned>(value: &[u8]) -> Option<T> {
    match object::protobuf(value) {
        Some(bytes) => T::decode(&bytes[..]).ok(),
        None => serde_json::from_slice(value).ok(),
    }
}

/// Of a PersistentVolume, if it can be read.
pub fn binding(volume: &[u8]) -> Option<Binding> {
    let Volume { spec, status } = read(volume)?;
    if status.is_some_and(|status| ["Released", "Failed"].contains(&status.phase.as_str())) {
        return Some(Binding::Released);
    }
    Some(spec?.claim_ref.filter(|claim| !claim.uid.is_empty()).map_or(Binding::Unbound, Binding::To))
}

/// The name of the volume that a claim is bound to.
pub fn volume_of(claim: &[u8]) -> Option<String> {
    Some(read::<Claim>(claim)?.spec?.volume_name)
}

/// The ordinals of a StatefulSet's pods, if it deletes the claims of any other pod of its name.
pub fn spared_ordinals(set: &[u8]) -> Option<Range<i64>> {
    let spec = read::<StatefulSet>(set)?.spec?;
    let start = i64::from(spec.ordinals.unwrap_or_default().start);
    let deletes = spec.persistent_volume_claim_retention_policy?.when_scaled == "Delete";
    deletes.then(|| start..start + i64::from(spec.replicas.unwrap_or(1)))
}

/// The StatefulSet that would take a pod of this name for its own, and the pod's ordinal there.
pub fn place_in_set(pod: &str) -> Option<(&str, i64)> {
    let (set, ordinal) = pod.rsplit_once('-')?;
    Some((set, ordinal.parse().ok()?))
}

/// Whether a Job has finished, and has a time to live.
pub fn expires(job: &[u8]) -> bool {
    let Some(Job { spec: Some(spec), status: Some(status) }) = read(job) else { return false };
    let ends = |one: &Condition| ["Complete", "Failed"].contains(&one.kind.as_str()) && one.status == "True";
    spec.ttl_seconds_after_finished.is_some() && status.conditions.iter().any(ends)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_objects() {
        let volume = b"k8s\0\x12\x0d\x12\x0b\x22\x09\x12\x01n\x1a\x01c\x22\x01u";
        assert!(matches!(binding(volume), Some(Binding::To(claim)) if claim.name == "c" && claim.uid == "u"));
        let set = br#"{"spec": {"replicas": 2, "persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"}}}"#;
        assert_eq!(spared_ordinals(set), Some(0..2));
        crate::fuzz::bytes(&[volume, set], |value| {
            binding(value).is_some() | volume_of(value).is_some() | spared_ordinals(value).is_some() | expires(value)
        });
    }
}
