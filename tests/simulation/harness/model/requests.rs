//! What a member does with a request that changes the cluster. Each error is etcd's own text.

use std::time::Duration;

use etcdform::version::Version;

use super::data::{Member, Replica, Tail};
use super::raft::Quorum;
use super::{Place, World};

/// etcd counts a peer as connected only after this long.
const HEALTH_INTERVAL: Duration = Duration::from_secs(5);

/// Why a request was not carried out.
pub enum Refusal {
    /// It waits for a leader until the caller gives up.
    NoLeader,
    Rejected(&'static str),
}

pub type Answer<T = ()> = Result<T, Refusal>;

fn require(condition: bool, otherwise: &'static str) -> Answer {
    if condition { Ok(()) } else { Err(Refusal::Rejected(otherwise)) }
}

impl World {
    pub fn require_voter(&self, place: &Place) -> Answer {
        require(self.data(place).is_voter(), "rpc not supported for learner")
    }

    /// The quorum through which a member would commit, and its state.
    pub fn consensus(&self, place: &Place) -> Answer<(Quorum, &Replica)> {
        self.require_voter(place)?;
        let quorum = self.quorum_of(place).ok_or(Refusal::NoLeader)?;
        Ok((quorum.clone(), &self.data(&quorum.leader).replica))
    }

    pub fn propose(&mut self, place: &Place, entry: impl FnOnce(&mut Replica)) -> Answer {
        let (quorum, _) = self.consensus(place)?;
        self.commit(&quorum, entry);
        self.settle();
        Ok(())
    }

    fn is_connected(&self, quorum: &Quorum, asked: &Place, id: u64) -> bool {
        let is_settled = |place: &Place| self.clock >= self.process(place).since + HEALTH_INTERVAL;
        let found = quorum.members.iter().find(|place| self.data(place).member == id);
        found.is_some_and(|place| place == asked || is_settled(place) && is_settled(asked))
    }

    pub fn add_learner(&mut self, place: &Place, peer_url: &str) -> Answer {
        let (quorum, replica) = self.consensus(place)?;
        require(replica.voters().all(|voter| self.is_connected(&quorum, place, voter.id)), "unhealthy cluster")?;
        require(replica.members.iter().all(|member| member.peer_url != peer_url), "Peer URLs already exists")?;
        require(replica.members.iter().all(|member| !member.is_learner), "too many learner members in cluster")?;
        let id = self.serial().wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1 << 63;
        let learner = Member { id, peer_url: peer_url.into(), is_learner: true, ..Member::default() };
        self.propose(place, |replica| replica.members.push(learner))
    }

    pub fn promote(&mut self, place: &Place, id: u64) -> Answer {
        let (quorum, replica) = self.consensus(place)?;
        let member = replica.member(id).ok_or(Refusal::Rejected("member not found"))?;
        require(member.is_learner, "can only promote a learner member")?;
        let is_in_sync = |place: &Place| self.data(place).member == id && self.process(place).is_ready;
        require(
            quorum.members.iter().any(is_in_sync),
            "can only promote a learner member which is in sync with leader",
        )?;
        self.propose(place, |replica| replica.member_mut(id).unwrap().is_learner = false)
    }

    pub fn remove_member(&mut self, place: &Place, id: u64) -> Answer {
        let (quorum, replica) = self.consensus(place)?;
        let member = replica.member(id).ok_or(Refusal::Rejected("member not found"))?;
        let others = || replica.voters().filter(|voter| voter.id != id);
        if !member.is_learner {
            let started = others().filter(|voter| !voter.name.is_empty()).count();
            require(started * 2 > others().count(), "re-configuration failed due to not enough started members")?;
            let connected = others().filter(|voter| self.is_connected(&quorum, place, voter.id)).count();
            let is_down = !quorum.members.iter().any(|place| self.data(place).member == id);
            require(is_down || connected * 2 > others().count(), "unhealthy cluster")?;
        }
        self.propose(place, |replica| {
            replica.members.retain(|member| member.id != id);
            replica.removed.insert(id);
        })
    }

    pub fn set_peer_url(&mut self, place: &Place, id: u64, peer_url: &str) -> Answer {
        require(self.consensus(place)?.1.member(id).is_some(), "member not found")?;
        self.propose(place, |replica| replica.member_mut(id).unwrap().peer_url = peer_url.into())
    }

    pub fn move_leader(&mut self, place: &Place, to: u64) -> Answer {
        let (quorum, replica) = self.consensus(place)?;
        require(quorum.leader == *place, "not leader")?;
        require(replica.voters().any(|voter| voter.id == to), "bad leader transferee")?;
        let successor = quorum.members.iter().find(|place| self.data(place).member == to).ok_or(Refusal::NoLeader)?;
        self.process_mut(successor).leader = Some(to);
        self.data_mut(successor).replica.term += 1;
        self.settle();
        Ok(())
    }

    pub fn enable_downgrade(&mut self, place: &Place, series: Version) -> Answer {
        let (_, replica) = self.consensus(place)?;
        require(replica.downgrading_to.is_none(), "cluster has a downgrade job in progress")?;
        let is_next = replica.version.is_some_and(|agreed| agreed.minor == series.minor + 1);
        require(is_next, "invalid downgrade target version")?;
        self.propose(place, |replica| (replica.version, replica.downgrading_to) = (Some(series), Some(series)))
    }

    pub fn cancel_downgrade(&mut self, place: &Place) -> Answer {
        require(self.consensus(place)?.1.downgrading_to.is_some(), "no inflight downgrade job")?;
        self.propose(place, |replica| replica.downgrading_to = None)
    }

    pub fn compact(&mut self, place: &Place, revision: i64) -> Answer {
        let keyspace = &self.consensus(place)?.1.keyspace;
        require(revision > keyspace.compacted, "mvcc: required revision has been compacted")?;
        require(revision <= keyspace.revision, "mvcc: required revision is a future revision")?;
        self.propose(place, |replica| (replica.keyspace.compacted, replica.keyspace.history_bytes) = (revision, 0))
    }

    pub fn defragment(&mut self, place: &Place) -> Answer {
        self.require_voter(place)?;
        self.data_mut(place).free_bytes = 0;
        Ok(())
    }

    /// Whether any member would turn a write away for lack of space.
    pub fn is_full(&self, quorum: &Quorum) -> bool {
        self.data(&quorum.leader).replica.keyspace.no_space
            || quorum.members.iter().any(|place| self.data(place).bytes() >= self.process(place).quota())
    }

    /// Any request that counts against the quota. With a key, it stores that key.
    pub fn write(&mut self, place: &Place, key: Option<u32>) -> Answer {
        let (quorum, _) = self.consensus(place)?;
        let is_full = self.is_full(&quorum);
        self.commit(&quorum, |replica| {
            replica.keyspace.no_space = is_full;
            if let Some(key) = key.filter(|_| !is_full) {
                replica.keyspace.keys.push(key);
                replica.keyspace.revision += 1;
            }
        });
        let followers = quorum.members.iter().filter(|member| **member != quorum.leader && key.is_some() && !is_full);
        for follower in followers {
            if self.data(follower).replica.reach() == self.data(&quorum.leader).replica.reach() {
                self.data_mut(follower).tail = Tail::Uncommitted;
            }
        }
        require(!is_full, "mvcc: database space exceeded")
    }
}
