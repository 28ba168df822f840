//! What etcd keeps in its database: every revision of every key since the last compaction.

use std::collections::{BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};

use prost::Message;

use super::bolt::{self, Fault, Header, ReadAt};
use super::lease::LONGEST_LOCK;
use super::users::Users;
use super::{Id, Peer};
use crate::version::Version;

/// etcd's `KeyValue` without the value, which so is never copied.
#[derive(Message)]
struct Head {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(int64, tag = "2")]
    created: i64,
    #[prost(int64, tag = "3")]
    mod_revision: i64,
    #[prost(int64, tag = "6")]
    lease: i64,
}

#[derive(Message)]
struct Body {
    #[prost(bytes = "vec", tag = "5")]
    value: Vec<u8>,
}

#[derive(Message)]
struct StoredLease {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(int64, tag = "2")]
    ttl: i64,
}

/// One put or one deletion.
pub struct Write<'a> {
    pub key: &'a [u8],
    pub revision: i64,
    pub is_deletion: bool,
    pub created: i64,
    pub is_leased: bool,
    stored: &'a [u8],
}

impl Write<'_> {
    /// The bytes that it takes in the database.
    pub fn size(&self) -> u64 {
        const ELEMENT_AND_REVISION: u64 = 16 + 17;
        self.stored.len() as u64 + ELEMENT_AND_REVISION
    }

    /// False if its value surely does not. It saves copying the value.
    pub fn may_begin_with(&self, start: &[u8]) -> bool {
        // Only the key, three numbers and the value's length come before the value.
        const MOST_BETWEEN: usize = 48;
        let after_key = self.stored.get(self.key.len()..).unwrap_or_default();
        after_key.windows(start.len()).take(MOST_BETWEEN).any(|window| window == start)
    }

    pub fn value(&self) -> Vec<u8> {
        Body::decode(self.stored).unwrap_or_default().value
    }
}

/// Is shown every write, oldest first.
pub trait Visitor: Send + 'static {
    fn visit(&mut self, write: &Write<'_>);
}

impl Visitor for () {
    fn visit(&mut self, _: &Write<'_>) {}
}

impl<A: Visitor, B: Visitor> Visitor for (A, B) {
    fn visit(&mut self, write: &Write<'_>) {
        self.0.visit(write);
        self.1.visit(write);
    }
}

#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// Those that exist at the last revision.
    pub keys: u64,
    /// The revision of the latest write that is kept.
    pub newest: i64,
    pub compacted: i64,
    /// The cluster's, which has no patch level.
    pub version: Option<Version>,
    pub members: Vec<Id>,
    pub removed_members: Vec<Id>,
    /// The members of the cluster that it was taken from.
    pub peers: Vec<Peer>,
    /// The series to which that cluster was being downgraded.
    pub downgrading_to: Option<Version>,
    /// Whether etcd's own authentication is on.
    pub has_authentication: bool,
    pub users: Users,
    /// The leases that are short enough to be locks, and the keys that they hold at the last revision.
    pub short_leases: BTreeSet<i64>,
    pub locks: BTreeSet<Vec<u8>>,
    /// In the pages that are not free.
    pub bytes_in_use: u64,
}

impl Contents {
    /// The one at which etcd would start.
    pub fn revision(&self) -> i64 {
        self.newest.max(self.compacted).max(1)
    }
}

/// Reads and checks the whole database.
pub fn read(file: &dyn ReadAt, header: &Header, visitor: &mut impl Visitor) -> Result<Contents, Fault> {
    const UNREADABLE: &str = "holds a key and value that etcd could not read";
    // Hashes in place of keys, so that a million keys take a few megabytes.
    let (mut contents, mut live, hasher) = (Contents::default(), HashSet::new(), RandomState::new());
    // The keys come first in the file's order, and each must be judged by its lease.
    bolt::walk_bucket(file, header, b"lease", &mut |_, _, stored| {
        let StoredLease { id, ttl } =
            StoredLease::decode(stored).map_err(|_| "holds a lease that etcd could not read")?;
        contents.short_leases.extend((ttl <= LONGEST_LOCK).then_some(id));
        Ok(())
    })?;
    let bytes_in_use = bolt::walk(file, header, &mut |bucket, name, stored| {
        match (bucket, name) {
            (b"key", _) => {
                let (revision, is_deletion) = revision_in(name).ok_or(UNREADABLE)?;
                contents.newest = revision;
                // A restore that moves the revision leaves an empty entry.
                if stored.is_empty() {
                    return Ok(());
                }
                let Head { key, created, mod_revision, lease } = Head::decode(stored).map_err(|_| UNREADABLE)?;
                if key.is_empty() || !is_deletion && mod_revision != revision {
                    return Err(UNREADABLE);
                }
                let hash = hasher.hash_one(&key);
                _ = if is_deletion { live.remove(&hash) } else { live.insert(hash) };
                let is_lock = !is_deletion && contents.short_leases.contains(&lease);
                _ = if is_lock { contents.locks.insert(key.clone()) } else { contents.locks.remove(&key) };
                visitor.visit(&Write { key: &key, revision, created, is_deletion, is_leased: lease != 0, stored });
            }
            (b"meta", b"finishedCompactRev" | b"scheduledCompactRev") => {
                contents.compacted = contents.compacted.max(revision_in(stored).ok_or(UNREADABLE)?.0);
            }
            (b"cluster", b"clusterVersion") => contents.version = String::from_utf8_lossy(stored).parse().ok(),
            (b"cluster", b"downgrade") => contents.downgrading_to = downgrade_target(stored),
            (b"auth", b"authEnabled") => contents.has_authentication = stored == [1],
            (b"authUsers", _) => contents.users.add_user(name, stored),
            (b"authRoles", _) => contents.users.add_role(name, stored),
            (b"members", _) => {
                contents.members.extend(u64::from_str_radix(&String::from_utf8_lossy(name), 16).map(Id));
                contents.peers.extend(Peer::from_stored(stored));
            }
            (b"members_removed", _) => {
                contents.removed_members.extend(u64::from_str_radix(&String::from_utf8_lossy(name), 16).map(Id));
            }
            _ => {}
        }
        Ok(())
    })?;
    Ok(Contents { keys: live.len() as u64, bytes_in_use, ..contents })
}

/// The entry stays after a downgrade, and then says that it is not enabled.
fn downgrade_target(stored: &[u8]) -> Option<Version> {
    let entry: serde_json::Value = serde_json::from_slice(stored).ok()?;
    entry.get("enabled")?.as_bool()?.then_some(entry.get("target-version")?.as_str()?.parse().ok()?)
}

/// Eight bytes of revision, `_`, eight that order one transaction's writes, and `t` for a deletion.
fn revision_in(name: &[u8]) -> Option<(i64, bool)> {
    match name.split_first_chunk()? {
        (main, [b'_', _, _, _, _, _, _, _, _, mark @ ..]) if matches!(mark, [] | [b't']) => {
            Some((i64::from_be_bytes(*main), !mark.is_empty()))
        }
        _ => None,
    }
}
