//! What a restore adds to each member's new log, so that it has happened before the first client is served.

use std::collections::BTreeSet;

use aho_corasick::AhoCorasick;
use prost::Message;

use super::{Amendment, ENTRY, Entry, Flaw, HardState, Log, SNAPSHOT, STATE, Snapshot, append};
use crate::etcd::Stored;
use crate::etcd::lease::Lease;
use crate::etcd::users::ROOT;

/// It is the same on every member, whichever run makes that member's data.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Opening {
    /// Where the log goes on. A login token names an index, and etcd gives its client no answer until the log gets there.
    pub index: Option<u64>,
    /// The snapshot's leases that end, and so take their keys along.
    pub revoked: BTreeSet<i64>,
}

/// A file for the member's folder `snap`.
pub struct RaftSnapshotFile {
    pub name: String,
    pub bytes: Vec<u8>,
}

#[derive(Message)]
struct Sealed {
    #[prost(uint32, tag = "1")]
    crc: u32,
    #[prost(bytes = "vec", tag = "2")]
    data: Vec<u8>,
}

#[derive(Message)]
struct RaftSnapshot {
    #[prost(bytes = "vec", tag = "1")]
    store: Vec<u8>,
    #[prost(message, required, tag = "2")]
    about: About,
}

#[derive(Clone, PartialEq, Message)]
struct About {
    #[prost(bytes = "vec", tag = "1")]
    voters: Vec<u8>,
    #[prost(uint64, tag = "2")]
    index: u64,
    #[prost(uint64, tag = "3")]
    term: u64,
}

/// etcd's `InternalRaftRequest`.
#[derive(Message)]
struct Request {
    #[prost(message, optional, tag = "4")]
    put: Option<Put>,
    #[prost(message, optional, tag = "8")]
    grant: Option<Grant>,
    #[prost(message, optional, tag = "9")]
    revoke: Option<Revoke>,
    #[prost(message, optional, tag = "100")]
    caller: Option<Caller>,
}

#[derive(Message)]
struct Put {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
    #[prost(int64, tag = "3")]
    lease: i64,
}

#[derive(Message)]
struct Grant {
    #[prost(int64, tag = "1")]
    ttl: i64,
    #[prost(int64, tag = "2")]
    id: i64,
}

#[derive(Message)]
struct Revoke {
    #[prost(int64, tag = "1")]
    id: i64,
}

#[derive(Message)]
struct Caller {
    #[prost(string, tag = "2")]
    user: String,
    #[prost(uint64, tag = "3")]
    auth_revision: u64,
}

impl Request {
    fn revoking(id: i64) -> Self {
        Self { revoke: Some(Revoke { id }), ..Self::default() }
    }

    /// With authentication on, each member checks the caller as it applies an entry, and that the login is not outdated.
    fn by_root(self) -> Vec<u8> {
        Self { caller: Some(Caller { user: ROOT.into(), auth_revision: u64::MAX }), ..self }.encode_to_vec()
    }
}

impl Log {
    /// `raft_snapshot` is the file that came with this log. With an index there is a new one, and the database must say
    /// that it has applied that index.
    pub fn opened(
        &self,
        opening: &Opening,
        raft_snapshot: &[u8],
    ) -> Result<(Amendment, Option<RaftSnapshotFile>), Flaw> {
        let (state, mut last) = (self.state.ok_or(Flaw::Damaged)?, self.last());
        let (mut records, mut crc, mut file) = (Vec::new(), self.crc, None);
        if let Some(index) = opening.index.filter(|index| *index > last.index) {
            let sealed = Sealed::decode(raft_snapshot).map_err(|_| Flaw::Damaged)?;
            let mut snapshot = RaftSnapshot::decode(&sealed.data[..]).map_err(|_| Flaw::Damaged)?;
            if snapshot.about.index != last.index {
                return Err(Flaw::Damaged);
            }
            (snapshot.about.index, last.index) = (index, index);
            let (data, About { voters, term, .. }) = (snapshot.encode_to_vec(), snapshot.about);
            append(&mut records, &mut crc, SNAPSHOT, &Snapshot { index, term, voters });
            let bytes = Sealed { crc: crc32c::crc32c(&data), data }.encode_to_vec();
            file = Some(RaftSnapshotFile { name: format!("{term:016x}-{index:016x}.snap"), bytes });
        }
        for id in &opening.revoked {
            last.index += 1;
            let data = Request::revoking(*id).by_root();
            append(&mut records, &mut crc, ENTRY, &Entry { data, ..Entry::empty(last.term, last.index) });
        }
        append(&mut records, &mut crc, STATE, &HardState { commit: last.index, ..state });
        Ok((Amendment { offset: self.end, records, fills_a_gap: false }, file))
    }

    /// Gives clients the leases that they hold now, under the same IDs. The entries are not marked as committed, because
    /// a run that finishes an interrupted restore makes the other members' logs without them. The first leader then
    /// commits them or drops them, for all.
    /// `unleased` are keys that keep their present values too.
    pub fn with_leases(&self, leases: &[Lease], unleased: &[(Vec<u8>, Stored)]) -> Amendment {
        let (mut records, mut crc, mut last) = (Vec::new(), self.crc, self.last());
        let grant =
            |lease: &Lease| Request { grant: Some(Grant { ttl: lease.ttl, id: lease.id }), ..Request::default() };
        let leased = leases.iter().flat_map(|lease| lease.keys.iter().map(|key| (key, lease.id)));
        let mut keys: Vec<_> = leased.chain(unleased.iter().map(|key| (key, 0))).collect();
        // Of the keys that queue for a lock, the one that was created first holds it.
        keys.sort_by_key(|((_, stored), _)| stored.created);
        let puts = keys.into_iter().map(|((key, stored), lease)| Request {
            put: Some(Put { key: key.clone(), value: stored.value.0.to_vec(), lease }),
            ..Request::default()
        });
        for request in leases.iter().map(grant).chain(puts) {
            last.index += 1;
            let data = request.by_root();
            append(&mut records, &mut crc, ENTRY, &Entry { data, ..Entry::empty(last.term, last.index) });
        }
        Amendment { offset: self.end, records, fills_a_gap: false }
    }
}

/// Drops each lease that may have ended, and each key that may have changed hands, since they were read. `logged` is all
/// that the members have logged since then, without its zero bytes. Any mention counts, so a doubt loses the lock.
pub fn untouched(mut leases: Vec<Lease>, logged: &[u8]) -> Vec<Lease> {
    let without_zeros = |bytes: &[u8]| -> Vec<u8> { bytes.iter().copied().filter(|byte| *byte != 0).collect() };
    let end = |lease: &Lease| without_zeros(&Request::revoking(lease.id).encode_to_vec());
    let keys = leases.iter().flat_map(|lease| &lease.keys).map(|(key, _)| without_zeros(key));
    let signs: Vec<Vec<u8>> = leases.iter().map(end).chain(keys).collect();
    let Ok(search) = AhoCorasick::new(&signs) else { return Vec::new() };
    let found: BTreeSet<usize> = search.find_overlapping_iter(logged).map(|found| found.pattern().as_usize()).collect();
    let found: BTreeSet<&Vec<u8>> = found.into_iter().filter_map(|index| signs.get(index)).collect();
    leases.retain(|lease| !found.contains(&end(lease)));
    leases.iter_mut().for_each(|lease| lease.keys.retain(|(key, _)| !found.contains(&without_zeros(key))));
    leases
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;

    fn read(file: &[u8]) -> Log {
        let mut log = Log::default();
        block_on(log.read(file)).unwrap();
        log
    }

    /// The log and the raft snapshot of a restored cluster of one.
    fn restored() -> (Vec<u8>, Vec<u8>) {
        let (mut file, mut crc) = (Vec::new(), 0);
        append(&mut file, &mut crc, ENTRY, &Entry::empty(1, 1));
        append(&mut file, &mut crc, STATE, &HardState { term: 1, vote: 7, commit: 1 });
        let data = RaftSnapshot { store: b"{}".to_vec(), about: About { voters: vec![8, 7], index: 1, term: 1 } };
        (file, Sealed { crc: 0, data: data.encode_to_vec() }.encode_to_vec())
    }

    fn lease(id: i64, keys: &[&str]) -> Lease {
        Lease { id, ttl: 30, keys: keys.iter().map(|key| (key.as_bytes().to_vec(), Stored::default())).collect() }
    }

    #[test]
    fn the_ends_of_old_leases_are_committed_and_the_present_leases_are_not() {
        let (mut file, raft_snapshot) = restored();
        let opening = Opening { index: Some(0x1000), revoked: [5, 6].into() };
        let (amendment, moved) = read(&file).opened(&opening, &raft_snapshot).unwrap();
        assert_eq!(moved.unwrap().name, "0000000000000001-0000000000001000.snap");
        file.extend(amendment.records);
        file.extend(read(&file).with_leases(&[lease(5, &["/a", "/b"])], &[]).records);
        assert_eq!((read(&file).committed(), read(&file).last().index), (0x1002, 0x1005));
    }

    #[test]
    fn a_raft_snapshot_of_another_log_is_refused() {
        let opening = Opening { index: Some(9), ..Opening::default() };
        assert!(read(&restored().0).opened(&opening, b"").is_err());
        crate::fuzz::bytes(&[&restored().1], |file| read(&restored().0).opened(&opening, file).is_ok());
    }

    #[test]
    fn a_lock_that_the_log_mentions_after_it_was_read_is_not_carried_over() {
        let held = vec![lease(1, &["/db/leader", "/db/members/a"]), lease(2, &["/ended"]), lease(3, &["/a\0b"])];
        let put = |key: &[u8], lease| Request {
            put: Some(Put { key: key.to_vec(), value: Vec::new(), lease }),
            ..Request::default()
        };
        let entries = [put(b"/db/leader", 9), Request::revoking(2), put(b"/a\0b", 9), put(b"/other", 1)];
        let mut logged = entries.map(Request::by_root).concat();
        logged.retain(|byte| *byte != 0);
        assert_eq!(untouched(held.clone(), &logged), [lease(1, &["/db/members/a"]), lease(3, &[])]);
        assert_eq!(untouched(held.clone(), b""), held);
    }
}
