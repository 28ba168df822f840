//! Raft without its messages: whoever can gather a majority leads at once, and its followers have its state.
//!
//! There is no list of clusters. Each follows from what the running members have on their disks, so two can exist.

use std::time::Duration;

use super::data::Replica;
use super::host::{Host, State};
use super::process::{addresses, require_version};
use super::{Place, World};

/// How often a leader reconsiders the cluster's version.
const VERSION_INTERVAL: Duration = Duration::from_secs(4);

/// A leader that has a majority, and every member that it reaches, itself included.
#[derive(Clone)]
pub struct Quorum {
    pub leader: Place,
    pub members: Vec<Place>,
}

impl World {
    fn running(&self) -> Vec<Place> {
        let units = self.hosts.iter().flat_map(|(name, host)| host.processes().map(|(unit, _)| Place::new(name, unit)));
        units.collect()
    }

    pub(super) fn peer_at(&self, url: &str) -> Option<Place> {
        let (address, port) = addresses(url).next()?;
        let scheme = url.split(':').next()?;
        let place = self.listener(address, port, "ETCD_LISTEN_PEER_URLS")?;
        self.process(&place).speaks("ETCD_LISTEN_PEER_URLS", scheme).then_some(place)
    }

    /// The running members of its cluster that a member reaches at the URLs in its own member list.
    fn peers_of(&mut self, place: &Place) -> Vec<Place> {
        let (data, process) = (self.data(place), self.process(place));
        let is_reached = |peer: &Place| {
            let other = self.process(peer);
            peer == place || process.connected.contains(&other.pid) || self.can_shake_hands(&place.host, process, peer)
        };
        let listed = data.replica.members.iter().filter_map(|member| match member.id == data.member {
            true => Some(place.clone()),
            false => self.peer_at(&member.peer_url).filter(|peer| peer != place),
        });
        let peers: Vec<Place> =
            listed.filter(|peer| self.data(peer).cluster == data.cluster).filter(is_reached).collect();
        for peer in &peers {
            let (own, other) = (self.process(place).pid, self.process(peer).pid);
            self.process_mut(place).connected.insert(other);
            self.process_mut(peer).connected.insert(own);
        }
        peers
    }

    /// Brings the members to the state that they would reach by themselves, without time passing.
    pub fn settle(&mut self) {
        for place in self.running() {
            let member = self.hosts[&place.host].disk.data(&self.process(&place).member_dir).map(|data| data.member);
            if member.is_none() {
                self.exit(&place, "panic: failed to save Raft hard state and entries", true);
            }
        }
        self.run_kubelets();
        for place in self.running() {
            let id = self.data(&place).member;
            if self.peers_of(&place).iter().chain([&place]).any(|peer| self.data(peer).replica.removed.contains(&id)) {
                self.exit(&place, "the member has been permanently removed from the cluster", false);
            }
        }
        self.elect();
        for quorum in self.quorums.clone() {
            self.publish(&quorum);
        }
        let outdated = self.running().into_iter().find_map(|place| {
            require_version(&self.data(&place).replica, self.process(&place).version).err().map(|why| (place, why))
        });
        if let Some((place, why)) = outdated {
            self.exit(&place, &why, true);
            self.settle();
        }
        self.hosts.values_mut().for_each(Host::forget_ended_processes);
    }

    fn exit(&mut self, place: &Place, last_words: &str, failed: bool) {
        let again = self.clock + Duration::from_secs(5);
        let unit = self.host(&place.host).unit(&place.unit);
        // The kubelet starts a pod again however it ended.
        let comes_back = failed || unit.manifest.is_some();
        (unit.state, unit.journal) =
            (if comes_back { State::AutoRestart(again) } else { State::Dead }, last_words.into());
    }

    fn elect(&mut self) {
        let mut candidates = self.running();
        let leads = |world: &Self, place: &Place| world.process(place).leader == Some(world.data(place).member);
        candidates
            .sort_by_cached_key(|place| std::cmp::Reverse((self.data(place).replica.reach(), leads(self, place))));
        self.quorums.clear();
        let mut led: Vec<Place> = Vec::new();
        for candidate in &candidates {
            if led.contains(candidate) || !self.data(candidate).is_voter() || self.data(candidate).replica.index == 0 {
                continue;
            }
            let mut members = self.peers_of(candidate);
            let replica = &self.data(candidate).replica;
            members.retain(|place| {
                let data = self.data(place);
                replica.member(data.member).is_some() && data.replica.reach() <= replica.reach() && !led.contains(place)
            });
            let votes =
                replica.voters().filter(|voter| members.iter().any(|place| self.data(place).member == voter.id));
            if votes.count() * 2 > replica.voters().count() {
                if !leads(self, candidate) {
                    self.data_mut(candidate).replica.term += 1;
                }
                led.extend(members.iter().cloned());
                self.quorums.push(Quorum { leader: candidate.clone(), members });
            }
        }
        for place in &candidates {
            let leader = self.quorum_of(place).map(|quorum| self.data(&quorum.leader).member);
            self.process_mut(place).leader = leader;
        }
    }

    pub fn quorum_of(&self, place: &Place) -> Option<&Quorum> {
        self.quorums.iter().find(|quorum| quorum.members.contains(place))
    }

    /// The members that are not still being sent the database.
    fn in_sync(&self, quorum: &Quorum) -> Vec<Place> {
        quorum.members.iter().filter(|place| self.process(place).transfer_left.is_zero()).cloned().collect()
    }

    fn publish(&mut self, quorum: &Quorum) {
        let mut replica = self.data(&quorum.leader).replica.clone();
        for place in self.in_sync(quorum) {
            let (id, process) = (self.data(&place).member, self.process_mut(&place));
            if !std::mem::replace(&mut process.is_ready, true) {
                let member = replica.member_mut(id).unwrap();
                member.name = process.setting("ETCD_NAME").into();
                member.client_url = Some(process.setting("ETCD_ADVERTISE_CLIENT_URLS").into());
                replica.index += 1;
            }
        }
        self.agree_on_version(quorum, &mut replica);
        self.replicate(quorum, &replica);
    }

    fn agree_on_version(&self, quorum: &Quorum, replica: &mut Replica) {
        let processes = || quorum.members.iter().map(|place| self.process(place));
        let lowest = processes().map(|process| process.version.series()).min();
        let all_report = quorum.members.len() == replica.members.len()
            && processes().all(|process| self.clock >= process.since + VERSION_INTERVAL);
        let before = (replica.version, replica.downgrading_to);
        if all_report && processes().all(|process| Some(process.version.series()) == replica.downgrading_to) {
            replica.downgrading_to = None;
        }
        if replica.version.is_none() || all_report && replica.downgrading_to.is_none() {
            replica.version = replica.version.max(lowest);
        }
        replica.index += u64::from(before != (replica.version, replica.downgrading_to));
    }

    fn replicate(&mut self, quorum: &Quorum, replica: &Replica) {
        for place in self.in_sync(quorum) {
            let data = self.data_mut(&place);
            if data.replica.reach() != replica.reach() {
                data.follow(replica);
            }
        }
    }

    /// Commits one entry, which every member in the quorum then applies.
    pub fn commit(&mut self, quorum: &Quorum, entry: impl FnOnce(&mut Replica)) {
        let mut replica = self.data(&quorum.leader).replica.clone();
        entry(&mut replica);
        replica.index += 1;
        self.replicate(quorum, &replica);
    }

    /// Lets time pass: crashed members start again, databases arrive, and the cluster's version rises.
    /// Returns whether any of that was due.
    pub fn advance_to(&mut self, clock: Duration) -> bool {
        let (before, passed) = (self.clock, clock.saturating_sub(self.clock));
        self.clock += passed;
        let mut is_due = false;
        for place in self.quorums.iter().flat_map(|quorum| quorum.members.clone()).collect::<Vec<_>>() {
            let process = self.process_mut(&place);
            let is_receiving = !process.transfer_left.is_zero();
            process.transfer_left = process.transfer_left.saturating_sub(passed);
            is_due |= is_receiving && process.transfer_left.is_zero();
            is_due |= before < process.since + VERSION_INTERVAL && process.since + VERSION_INTERVAL <= clock;
        }
        let mut crashed = Vec::new();
        for (name, host) in &mut self.hosts {
            for (unit, state) in &mut host.units {
                if matches!(state.state, State::AutoRestart(again) if again <= clock) {
                    state.state = State::Dead;
                    crashed.push(Place::new(name, unit));
                }
            }
        }
        // A unit whose file is gone stays dead. A pod has no such file, and is left to the kubelet.
        crashed.iter().for_each(|place| drop(self.start(&place.host, &place.unit)));
        if is_due || !crashed.is_empty() {
            self.settle();
        }
        is_due || !crashed.is_empty()
    }
}
