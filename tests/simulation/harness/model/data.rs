//! What a member keeps in its data folder.

use std::collections::BTreeSet;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use etcdform::version::Version;
use serde::{Deserialize, Serialize};

const EMPTY_DATABASE: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub struct Data {
    pub cluster: u64,
    pub member: u64,
    /// Tells this data from any other that is made under the same IDs.
    pub birth: u64,
    pub replica: Replica,
    /// Pages that only a defragmentation gives back.
    pub free_bytes: u64,
    pub flaw: Option<Flaw>,
    pub tail: Tail,
}

/// How the last write is on the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tail {
    Committed,
    /// It is in the log, beyond the commit mark. A follower learns of a commit only with the next entry.
    Uncommitted,
    /// It is in the database, and a power cut kept it out of the log.
    Unlogged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    /// The member serves, and only its hash shows it.
    WrongValue,
    /// The member dies as it starts.
    BadPages,
}

/// The state that raft keeps alike on all members.
#[derive(Clone, Debug)]
pub struct Replica {
    /// Changes where history forks: at a bootstrap, a restore or a forced new cluster.
    pub lineage: u64,
    pub term: u64,
    pub index: u64,
    pub members: Vec<Member>,
    pub removed: BTreeSet<u64>,
    pub keyspace: Keyspace,
    pub version: Option<Version>,
    pub downgrading_to: Option<Version>,
}

#[derive(Clone, Debug, Default)]
pub struct Member {
    pub id: u64,
    pub name: String,
    pub peer_url: String,
    /// Published through raft, so its presence proves that the member was once in a quorum.
    pub client_url: Option<String>,
    pub is_learner: bool,
}

/// All that a snapshot carries over.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Keyspace {
    /// The number of each write, in order.
    pub keys: Vec<u32>,
    pub revision: i64,
    pub compacted: i64,
    pub live_bytes: u64,
    /// Old revisions, which a compaction turns into free pages.
    pub history_bytes: u64,
    pub no_space: bool,
    /// The `ClusterConfiguration` in kubeadm's ConfigMap.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubeadm_config: Option<String>,
}

fn hashed(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(*digest(&SHA1_FOR_LEGACY_USE_ONLY, bytes).as_ref().first_chunk().unwrap())
}

/// The names and peer URLs in `--initial-cluster`.
pub fn initial_members(initial_cluster: &str) -> impl Iterator<Item = (&str, &str)> {
    initial_cluster.split(',').filter_map(|entry| entry.split_once('='))
}

impl Data {
    /// With the IDs that etcd derives from the peer URLs and the token. `None` unless `name` is listed.
    pub fn bootstrap(name: &str, initial_cluster: &str, token: &str, birth: u64) -> Option<Self> {
        let member = |(name, url): (&str, &str)| Member {
            id: hashed([url, token].concat().as_bytes()),
            name: name.into(),
            peer_url: url.into(),
            ..Member::default()
        };
        let members: Vec<Member> = initial_members(initial_cluster).map(member).collect();
        let ids: BTreeSet<u64> = members.iter().map(|member| member.id).collect();
        let cluster = hashed(&ids.into_iter().flat_map(u64::to_be_bytes).collect::<Vec<_>>());
        let member = members.iter().find(|member| member.name == name)?.id;
        let replica = Replica { index: members.len() as u64, term: 1, ..Replica::empty(cluster, members) };
        Some(Self { cluster, member, birth, replica, free_bytes: 0, flaw: None, tail: Tail::Committed })
    }

    /// What `--force-new-cluster` does, at every start. A lone member's history goes on unforked.
    pub fn force_new_cluster(&mut self, lineage: u64) {
        let replica = &mut self.replica;
        match std::mem::replace(&mut self.tail, Tail::Committed) {
            Tail::Committed => {}
            Tail::Uncommitted => _ = replica.keyspace.keys.pop(),
            // Its log now has a hole.
            Tail::Unlogged => self.flaw = Some(Flaw::BadPages),
        }
        for other in replica.members.extract_if(.., |member| member.id != self.member) {
            replica.removed.insert(other.id);
            (replica.index, replica.lineage) = (replica.index + 1, lineage);
        }
    }

    /// The last entry in its log.
    pub fn logged(&self) -> u64 {
        self.replica.index - u64::from(self.tail == Tail::Unlogged)
    }

    /// The last entry in its database.
    pub fn applied(&self) -> u64 {
        self.replica.index - u64::from(self.tail == Tail::Uncommitted)
    }

    pub fn bytes_in_use(&self) -> u64 {
        self.replica.keyspace.live_bytes + self.replica.keyspace.history_bytes
    }

    pub fn bytes(&self) -> u64 {
        self.bytes_in_use() + self.free_bytes
    }

    /// Takes the leader's state. What a compaction has dropped stays in this member's file as free pages.
    pub fn follow(&mut self, leader: &Replica) {
        self.free_bytes += self.replica.keyspace.history_bytes.saturating_sub(leader.keyspace.history_bytes);
        self.replica.clone_from(leader);
        self.tail = Tail::Committed;
    }

    pub fn is_voter(&self) -> bool {
        self.replica.member(self.member).is_some_and(|member| !member.is_learner)
    }
}

impl Replica {
    pub fn empty(lineage: u64, members: Vec<Member>) -> Self {
        let keyspace = Keyspace { revision: 1, live_bytes: EMPTY_DATABASE, ..Keyspace::default() };
        Self {
            lineage,
            term: 0,
            index: 0,
            members,
            removed: BTreeSet::new(),
            keyspace,
            version: None,
            downgrading_to: None,
        }
    }

    pub fn member(&self, id: u64) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    pub fn member_mut(&mut self, id: u64) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| member.id == id)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.is_learner)
    }

    /// Orders logs as raft does.
    pub fn reach(&self) -> (u64, u64) {
        (self.term, self.index)
    }

    pub fn has_served(&self) -> bool {
        self.members.iter().any(|member| member.client_url.is_some())
    }
}
