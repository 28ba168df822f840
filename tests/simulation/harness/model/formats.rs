//! etcd's files, as far as anything but etcd reads them: the write-ahead log, the bbolt database and snapshots.

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;

use self::bolt::{Element, varint};
use super::data::{Data, Keyspace, Member, Replica};

#[path = "../../../support/bolt.rs"]
mod bolt;

const DIGEST_BYTES: usize = 32;
/// The value of the newest key opens with this, and holds the whole keyspace.
const MARK: &[u8] = b"keyspace:";

/// A protobuf message whose fields, from 1 on, are these numbers.
fn numbers(values: &[u64]) -> Vec<u8> {
    (1..).zip(values).flat_map(|(field, value)| [vec![field << 3], varint(*value)].concat()).collect()
}

fn frame(kind: u64, payload: &[u8]) -> Vec<u8> {
    let record = [&numbers(&[kind, 0])[..], &[0x1a], &varint(payload.len() as u64), payload].concat();
    let padding = record.len().next_multiple_of(8) - record.len();
    let top = if padding == 0 { 0 } else { 0x80 | padding as u64 };
    [&(record.len() as u64 | top << 56).to_le_bytes()[..], &record, &vec![0; padding]].concat()
}

/// A checksum record, the IDs, the last entry and the hard state.
pub fn log(data: &Data) -> Vec<u8> {
    let Replica { term, index, .. } = data.replica;
    let ids = frame(1, &numbers(&[data.member, data.cluster]));
    [frame(4, &[]), ids, frame(2, &numbers(&[0, term, index])), frame(3, &numbers(&[term, 0, index])), vec![0; 128]]
        .concat()
}

fn stored(member: &Member) -> Element {
    let Member { id, name, peer_url, client_url, is_learner } = member;
    let value = json!({"id": id, "name": name, "peerURLs": [peer_url], "clientURLs": client_url.as_slice(), "isLearner": is_learner});
    (format!("{id:x}").into(), value.to_string().into())
}

pub fn database(replica: &Replica) -> Vec<u8> {
    let keyspace = &replica.keyspace;
    let mut members: Vec<Element> = replica.members.iter().map(stored).collect();
    members.sort();
    let mut removed: Vec<Element> =
        replica.removed.iter().map(|id| (format!("{id:x}").into(), "removed".into())).collect();
    removed.sort();
    let all = [MARK, &serde_json::to_vec(keyspace).unwrap()].concat();
    let version = replica.version.map(|version| ("clusterVersion".into(), version.series().to_string().into()));
    bolt::database(&[
        ("cluster", version.into_iter().collect()),
        ("key", vec![bolt::write(keyspace.revision, b"all", Some(&all))]),
        ("members", members),
        ("members_removed", removed),
        ("meta", vec![("finishedCompactRev".into(), bolt::revision(keyspace.compacted))]),
    ])
}

pub fn snapshot(replica: &Replica) -> Vec<u8> {
    bolt::sealed(&database(replica))
}

/// `None` unless the snapshot matches its digest.
pub fn keyspace_in(snapshot: &[u8]) -> Option<Keyspace> {
    let (file, stated) = snapshot.split_last_chunk::<DIGEST_BYTES>()?;
    let start = file.windows(MARK.len()).position(|window| window == MARK)? + MARK.len();
    let keyspace = serde_json::Deserializer::from_slice(&file[start..]).into_iter().next()?.ok();
    keyspace.filter(|_| digest(&SHA256, file).as_ref() == stated)
}

/// An ELF header for amd64, and then what `--version` prints.
pub fn program(version: &str) -> Vec<u8> {
    [&b"\x7fELF\x02\x01"[..], &[0; 12], &[62, 0], b"etcd Version: ", version.as_bytes()].concat()
}

pub fn version_of(program: &[u8]) -> Option<etcdform::version::Version> {
    std::str::from_utf8(program).ok()?.split_once("etcd Version: ")?.1.parse().ok()
}
