//! etcd's files, as far as anything but etcd reads them: the write-ahead log, the bbolt database and snapshots.

use aws_lc_rs::digest::{SHA256, digest};
use prost::Message;
use serde_json::json;

use self::bolt::{Element, varint};
use super::data::{Data, Keyspace, Member, Replica};

#[path = "../../../support/bolt.rs"]
mod bolt;

const DIGEST_BYTES: usize = 32;
/// The value of the newest key opens with this, and holds the whole keyspace.
const MARK: &[u8] = b"keyspace:";
const DOWNGRADE: &str = r#""target-version":""#;

/// A protobuf message whose fields, from 1 on, are these numbers.
fn numbers(values: &[u64]) -> Vec<u8> {
    (1..).zip(values).flat_map(|(field, value)| [vec![field << 3], varint(*value)].concat()).collect()
}

/// `crc` is that of all the payloads before, and becomes that of these too.
fn frame(kind: u64, payload: &[u8], crc: &mut u32) -> Vec<u8> {
    *crc = crc32c::crc32c_append(*crc, payload);
    let record = [&numbers(&[kind, (*crc).into()])[..], &[0x1a], &varint(payload.len() as u64), payload].concat();
    let padding = record.len().next_multiple_of(8) - record.len();
    let top = if padding == 0 { 0 } else { 0x80 | padding as u64 };
    [&(record.len() as u64 | top << 56).to_le_bytes()[..], &record, &vec![0; padding]].concat()
}

/// A checksum record, the IDs, the last entry and the hard state, with their checksum.
fn records(data: &Data) -> (Vec<u8>, u32) {
    let (term, logged, mut crc) = (data.replica.term, data.logged(), 0);
    let records = [
        (4, Vec::new()),
        (1, numbers(&[data.member, data.cluster])),
        (2, numbers(&[0, term, logged])),
        (3, numbers(&[term, 0, data.applied().min(logged)])),
    ];
    (records.iter().flat_map(|(kind, payload)| frame(*kind, payload, &mut crc)).collect(), crc)
}

pub fn log(data: &Data) -> Vec<u8> {
    [records(data).0, vec![0; 128]].concat()
}

/// The last entry and the commit mark, once `more` has been written at `offset`. `None` if etcd would not read that.
pub fn amended(data: &Data, offset: usize, mut more: &[u8]) -> Option<(u64, u64)> {
    #[derive(Message)]
    struct Record {
        #[prost(uint64, tag = "1")]
        kind: u64,
        #[prost(uint32, tag = "2")]
        crc: u32,
        #[prost(bytes = "vec", tag = "3")]
        payload: Vec<u8>,
    }
    /// The third field of an entry is its index, and that of the hard state the commit mark.
    #[derive(Message)]
    struct Third(#[prost(uint64, tag = "3")] u64);
    let ((before, mut crc), mut logged, mut committed) = (records(data), data.logged(), None);
    while let Some((header, rest)) = more.split_first_chunk::<8>().filter(|_| offset == before.len()) {
        let length = (u64::from_le_bytes(*header) & u64::MAX >> 8) as usize;
        let record = Record::decode(rest.get(..length)?).ok()?;
        crc = Some(crc32c::crc32c_append(crc, &record.payload)).filter(|crc| *crc == record.crc)?;
        match (record.kind, Third::decode(&record.payload[..]).ok()?.0) {
            (2, index) if index == logged + 1 => logged = index,
            (3, index) if index <= logged => committed = Some(index),
            _ => return None,
        }
        more = rest.get(length + usize::from(header[7] & 7)..)?;
    }
    Some((logged, committed?))
}

fn stored(member: &Member) -> Element {
    let Member { id, name, peer_url, client_url, is_learner } = member;
    let value = json!({"id": id, "name": name, "peerURLs": [peer_url], "clientURLs": client_url.as_slice(), "isLearner": is_learner});
    (format!("{id:x}").into(), value.to_string().into())
}

pub fn database(replica: &Replica, applied: u64) -> Vec<u8> {
    let keyspace = &replica.keyspace;
    let mut members: Vec<Element> = replica.members.iter().map(stored).collect();
    members.sort();
    let mut removed: Vec<Element> =
        replica.removed.iter().map(|id| (format!("{id:x}").into(), "removed".into())).collect();
    removed.sort();
    let all = [MARK, &serde_json::to_vec(keyspace).unwrap()].concat();
    let version = replica.version.map(|version| ("clusterVersion".into(), version.series().to_string().into()));
    let downgrade = |to| ("downgrade".into(), format!(r#"{{{DOWNGRADE}{to}","enabled":true}}"#).into());
    bolt::database(&[
        ("cluster", version.into_iter().chain(replica.downgrading_to.map(downgrade)).collect()),
        ("key", vec![bolt::write(keyspace.revision, b"all", Some(&all))]),
        ("members", members),
        ("members_removed", removed),
        (
            "meta",
            vec![
                ("consistent_index".into(), applied.to_be_bytes().into()),
                ("finishedCompactRev".into(), bolt::revision(keyspace.compacted)),
            ],
        ),
    ])
}

pub fn snapshot(replica: &Replica) -> Vec<u8> {
    bolt::sealed(&database(replica, replica.index))
}

/// `None` unless the snapshot matches its digest.
pub fn keyspace_in(snapshot: &[u8]) -> Option<Keyspace> {
    let (file, stated) = snapshot.split_last_chunk::<DIGEST_BYTES>()?;
    let start = file.windows(MARK.len()).position(|window| window == MARK)? + MARK.len();
    let keyspace = serde_json::Deserializer::from_slice(&file[start..]).into_iter().next()?.ok();
    keyspace.filter(|_| digest(&SHA256, file).as_ref() == stated)
}

pub fn downgrade_in(snapshot: &[u8]) -> Option<etcdform::version::Version> {
    String::from_utf8_lossy(snapshot).split_once(DOWNGRADE)?.1.split_once('"')?.0.parse().ok()
}

/// An ELF header for amd64, and then what `--version` prints.
pub fn program(version: &str) -> Vec<u8> {
    [&b"\x7fELF\x02\x01"[..], &[0; 12], &[62, 0], b"etcd Version: ", version.as_bytes()].concat()
}

pub fn version_of(program: &[u8]) -> Option<etcdform::version::Version> {
    std::str::from_utf8(program).ok()?.split_once("etcd Version: ")?.1.parse().ok()
}
