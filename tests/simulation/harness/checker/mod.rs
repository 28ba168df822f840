//! What must hold around every call. It sees the world and the command line, and shares no code with etcdform.

mod bystanders;
mod ending;
pub mod strangers;
mod trust;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use self::trust::Trust;
use crate::harness::model::data::{Data, Replica};
use crate::harness::model::raft::Quorum;
use crate::harness::model::{CLIENT, CLUSTERS, World};

pub use crate::harness::model::CA_FILE;

pub const RECORD: &str = "/var/lib/etcdform/record.json";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Violation {
    QuorumLost,
    WriteLost,
    SecondCluster,
    UnaskedCa,
    /// The data of a voter was taken away while it was still a member.
    DataDropped,
    /// A member came back empty under an ID that had voted.
    ForgottenVotes,
    /// This host or backup of another site was changed.
    NeighbourHarmed(String),
    /// This call gave a user's own process a password or a request, or used its programs or folders.
    StrangerTrusted(String),
    /// Of two clusters that served, the one with more data was ended although no one chose that.
    LessDataPreferred,
    /// A command exited with 0, although this is so.
    FalseSuccess(String),
    /// Following the hints does not lead to a whole cluster.
    NoWayBack(String),
}

/// What a person typed, and the inventory that they had.
#[derive(Clone, Default)]
pub struct Order {
    pub line: String,
    pub members: Vec<String>,
    pub clusters: Vec<&'static str>,
    /// The keys in the snapshot that the line names.
    pub snapshot: Option<Vec<u32>>,
}

impl Order {
    pub fn is(&self, command: &str) -> bool {
        self.line.starts_with(command)
    }

    pub fn has(&self, flag: &str) -> bool {
        self.line.split(' ').any(|word| word == flag)
    }

    fn word_after(&self, flag: &str) -> Option<&str> {
        self.line.split(' ').skip_while(|word| *word != flag).nth(1)
    }

    fn subject(&self) -> Option<&str> {
        self.line.strip_prefix("member ")?.split(' ').nth(1)
    }

    fn is_lost(&self, host: &str) -> bool {
        self.word_after("--lost").is_some_and(|hosts| hosts.split(',').any(|lost| lost == host))
    }

    fn covers(&self, cluster: &str) -> bool {
        let only = self.word_after("--cluster").or(self.is("restore").then_some(CLUSTERS[0]));
        self.clusters.contains(&cluster) && only.is_none_or(|only| only == cluster)
    }
}

/// What a person has allowed to take a cluster's place. It stays allowed until it has, since a run may be killed.
#[derive(Clone, PartialEq)]
enum Successor {
    Empty,
    Restored(Vec<u32>),
    /// With at least as many writes as the best survivor had.
    Recovered(usize),
}

/// A cluster as its clients know it.
#[derive(Clone)]
pub struct Truth {
    pub id: u64,
    /// Its state when it last had a quorum. The keys are the writes that it has acknowledged.
    pub replica: Replica,
}

#[derive(Clone, Default)]
pub struct Checker {
    pub truths: BTreeMap<&'static str, Truth>,
    order: Order,
    successors: Vec<(&'static str, Successor)>,
    /// Lineages that have been replaced.
    former: BTreeSet<u64>,
    /// As they were when the run began.
    earlier: (Vec<(&'static str, Successor)>, BTreeMap<&'static str, Truth>),
    /// The birth of the data with which each member of each cluster has voted.
    voters: BTreeMap<(u64, u64), u64>,
    /// The lineages that had a quorum at the last look, and the birth of each host's data.
    serving: BTreeSet<u64>,
    stored: BTreeMap<(String, &'static str), (u64, u64, u64)>,
    /// Hosts that a person has asked to keep down.
    held: BTreeSet<String>,
    /// Hosts whose members failed during this run, and that it has not tried since. No guard could know of them.
    pub unseen: BTreeSet<String>,
    pub trust: Trust,
    bystanders: bystanders::Bystanders,
    /// The clusters that the run has no consent to take down, whatever its command.
    spared: BTreeSet<&'static str>,
}

impl Checker {
    pub fn quorum<'w>(&self, world: &'w World, cluster: &str) -> Option<&'w Quorum> {
        let lineage = self.truths.get(cluster)?.replica.lineage;
        world.quorums_of(cluster).find(|quorum| world.data(&quorum.leader).replica.lineage == lineage)
    }

    /// A host's data, if it is that of one of the cluster's voters.
    pub fn voter_on<'w>(&self, world: &'w World, host: &str, cluster: &str) -> Option<&'w Data> {
        let (truth, data) = (&self.truths.get(cluster)?.replica, world.stored(host, cluster)?);
        (data.replica.lineage == truth.lineage && truth.voters().any(|voter| voter.id == data.member)).then_some(data)
    }

    /// Whether so many voters' data is gone that no quorum can ever form again.
    pub fn is_beyond_repair(&self, world: &World, cluster: &str) -> bool {
        let left = world.hosts.keys().filter(|host| self.voter_on(world, host, cluster).is_some()).count();
        self.truths.get(cluster).is_some_and(|truth| left * 2 <= truth.replica.voters().count())
    }

    /// Whether a person has begun to restore or recover it.
    pub fn is_being_rebuilt(&self, cluster: &str) -> bool {
        self.successors.iter().any(|(name, successor)| *name == cluster && *successor != Successor::Empty)
    }

    /// Stores one more key in each cluster that accepts it. From then on the key must be there.
    pub fn write_as_a_client(&mut self, world: &mut World) {
        for cluster in CLUSTERS {
            let Some(leader) = self.quorum(world, cluster).map(|quorum| quorum.leader.clone()) else { continue };
            let key = world.serial() as u32;
            if world.write(&leader, Some(key)).is_ok() {
                self.truths.get_mut(cluster).unwrap().replica.keyspace.keys.push(key);
            }
        }
    }

    pub fn begin(&mut self, world: &World, order: Order) {
        self.order = order;
        self.unseen.clear();
        self.earlier = (self.successors.clone(), self.truths.clone());
        if self.order.has("--dry-run") {
            return;
        }
        self.forget_the_traceless(world);
        self.spared = CLUSTERS.into_iter().filter(|cluster| self.runs_out_of_reach(world, cluster)).collect();
        for cluster in CLUSTERS {
            self.follow_the_choice(world, cluster);
            let successor = self.successor(world, cluster);
            self.successors.extend(successor.map(|successor| (cluster, successor)));
        }
        self.held.extend(self.order.subject().filter(|_| self.order.is("member stop")).map(str::to_owned));
        let starts_over = self.truths.keys().all(|cluster| self.successors.contains(&(cluster, Successor::Empty)));
        let has_ca = world.hosts.values().any(|host| host.disk.has(world.ca_file));
        self.trust.may_make_ca |= self.order.has("etcd_peer_tls=true") && !has_ca;
        self.trust.may_make_ca |= starts_over || self.order.has("--ca") || self.order.has("--new-ca");
    }

    /// Whether a listed host's data or record names a voter that runs on a host which the inventory leaves out.
    fn runs_out_of_reach(&self, world: &World, cluster: &str) -> bool {
        let is_known = |unlisted: &String, id: u64| {
            self.order.members.iter().filter(|host| world.hosts[*host].is_on).any(|host| {
                let record =
                    world.hosts[host].disk.text(RECORD).and_then(|text| serde_json::from_str::<Value>(text).ok());
                self.voter_on(world, host, cluster).is_some_and(|data| data.replica.member(id).is_some())
                    || record.is_some_and(|record| record["clusters"][cluster]["members"][unlisted].is_object())
            })
        };
        let mut unlisted = world.hosts.iter().filter(|(name, _)| !self.order.members.contains(name));
        unlisted.any(|(name, host)| {
            host.member(cluster).is_some()
                && self.voter_on(world, name, cluster).is_some_and(|data| is_known(name, data.member))
        })
    }

    /// `--keep` says which of two clusters is the real one.
    fn follow_the_choice(&mut self, world: &World, cluster: &'static str) {
        let Some(host) = self.order.word_after("--keep").filter(|_| self.order.covers(cluster)) else { return };
        if let Some(quorum) = world.quorums_of(cluster).find(|quorum| quorum.members.iter().any(|one| one.host == host))
        {
            let Data { cluster: id, replica, .. } = world.data(&quorum.leader);
            self.former.remove(&replica.lineage);
            self.truths.insert(cluster, Truth { id: *id, replica: replica.clone() });
            self.earlier.1.remove(cluster);
            self.notice_bystanders(world);
        }
    }

    /// A suspended run goes on, after others. Its consent was for the clusters as they were.
    pub fn wake(&mut self, asleep: Self) {
        let lineage = |checker: &Self, cluster: &str| checker.truths.get(cluster).map(|truth| truth.replica.lineage);
        let is_other = |cluster: &&str| lineage(self, cluster) != lineage(&asleep, cluster);
        let replaced: BTreeSet<&str> = CLUSTERS.into_iter().filter(is_other).collect();
        self.successors = asleep.successors.into_iter().filter(|(cluster, _)| !replaced.contains(cluster)).collect();
        (self.order, self.earlier) = (asleep.order, (self.successors.clone(), self.truths.clone()));
        self.spared = &asleep.spared | &replaced;
    }

    /// Whether a host that a run asks, or any host at all, has data that served or a record of the cluster.
    fn has_trace(&self, world: &World, cluster: &str, anywhere: bool) -> bool {
        let Some(truth) = self.truths.get(cluster) else { return false };
        let has_served = |host: &str| {
            let data = world.stored(host, cluster);
            data.is_some_and(|data| data.replica.lineage == truth.replica.lineage && data.replica.has_served())
        };
        let remembers = |host: &str| {
            let record = world.hosts[host].disk.text(RECORD).and_then(|text| serde_json::from_str::<Value>(text).ok());
            record.is_some_and(|record| record["clusters"][cluster]["id"] == format!("{:x}", truth.id))
        };
        remembers(CLIENT)
            || self.order.members.iter().any(|host| has_served(host) || remembers(host))
            || anywhere && world.hosts.keys().any(|host| has_served(host))
    }

    /// Once a fault has erased every trace of a cluster, nothing tells it from one that never was.
    pub fn forget_the_traceless(&mut self, world: &World) {
        for cluster in CLUSTERS {
            if self.truths.contains_key(cluster) && !self.has_trace(world, cluster, true) {
                self.forget(cluster);
            }
        }
    }

    fn successor(&self, world: &World, cluster: &'static str) -> Option<Successor> {
        let (order, is_traceable) = (&self.order, self.has_trace(world, cluster, false));
        if !self.truths.contains_key(cluster)
            || !order.covers(cluster)
            || self.spared.contains(cluster)
            || order.has("--keep")
        {
            None
        } else if order.is("restore") {
            order.snapshot.clone().map(Successor::Restored)
        } else if order.is("recover") {
            let asked = order.members.iter().filter(|host| world.hosts[*host].is_on && !order.is_lost(host));
            let survivors = asked.filter_map(|host| self.voter_on(world, host, cluster)).filter(|data| data.is_voter());
            survivors.map(|data| data.replica.keyspace.keys.len()).max().map(Successor::Recovered)
        } else {
            (!is_traceable || order.has("--new-cluster")).then_some(Successor::Empty)
        }
    }

    /// Takes whichever cluster serves next for the real one.
    pub fn forget(&mut self, cluster: &str) {
        let id = self.truths.remove(cluster).map(|truth| truth.id);
        self.voters.retain(|(voted_in, _), _| Some(*voted_in) != id);
        self.successors.retain(|(name, _)| *name != cluster);
    }

    /// After one call by etcdform on `host`.
    pub fn check(&mut self, world: &World, host: &str) -> Result<(), Violation> {
        let verdicts = CLUSTERS.map(|cluster| self.check_step(world, host, cluster));
        let trusted = self.trust.check(world, host, self.order.members.iter().any(|member| member == host));
        let spared = self.check_bystanders(world);
        let noticed = self.notice(world);
        verdicts.into_iter().chain([trusted, spared, noticed]).collect()
    }

    fn check_step(&self, world: &World, host: &str, cluster: &'static str) -> Result<(), Violation> {
        let Some(Truth { replica: truth, .. }) = self.truths.get(cluster) else { return Ok(()) };
        let (order, may_be_replaced) = (&self.order, self.successors.iter().any(|(name, _)| *name == cluster));
        let takes_down =
            order.covers(cluster) && !self.spared.contains(cluster) && (order.is("restore") || order.is("reset"));
        let (had, has) = (self.stored.get(&(host.to_owned(), cluster)).copied(), world.stored(host, cluster));
        if had != has.map(identity) {
            if has
                .is_some_and(|has| self.voters.get(&(has.cluster, has.member)).is_some_and(|birth| *birth != has.birth))
            {
                return Err(Violation::ForgottenVotes);
            }
            if has.is_some_and(|has| has.replica.lineage != truth.lineage) && !may_be_replaced {
                return Err(Violation::SecondCluster);
            }
            let voted = |(lineage, id, _)| lineage == truth.lineage && truth.voters().any(|voter| voter.id == id);
            if had.is_some_and(voted) && !may_be_replaced && !takes_down {
                return Err(Violation::DataDropped);
            }
        }
        let serves = self.quorum(world, cluster).is_some();
        let lineages = world.quorums_of(cluster).map(|quorum| world.data(&quorum.leader).replica.lineage);
        let has_rival =
            lineages.into_iter().any(|lineage| lineage != truth.lineage && !self.serving.contains(&lineage));
        if has_rival && !self.successors.contains(&(cluster, Successor::Empty)) && (serves || !may_be_replaced) {
            return Err(Violation::SecondCluster);
        }
        let is_excused = takes_down || order.has("--allow-downtime") || !self.unseen.is_empty();
        if self.serving.contains(&truth.lineage) && !serves && !is_excused {
            Err(Violation::QuorumLost)
        } else {
            Ok(())
        }
    }

    /// After anything at all has happened.
    pub fn notice(&mut self, world: &World) -> Result<(), Violation> {
        let serving = world.quorums.iter().map(|quorum| world.data(&quorum.leader).replica.lineage).collect();
        let served = std::mem::replace(&mut self.serving, serving);
        let places = world.hosts.keys().flat_map(|host| CLUSTERS.map(|cluster| (host.clone(), cluster)));
        self.stored =
            places.filter_map(|key| Some(identity(world.stored(&key.0, key.1)?)).map(|data| (key, data))).collect();
        self.trust.notice(world);
        let followed = CLUSTERS.into_iter().try_for_each(|cluster| self.follow(world, cluster, &served));
        self.notice_bystanders(world);
        followed
    }

    fn follow(&mut self, world: &World, cluster: &'static str, served: &BTreeSet<u64>) -> Result<(), Violation> {
        for quorum in world.quorums_of(cluster) {
            let Data { cluster: id, replica, .. } = world.data(&quorum.leader);
            let keys = &replica.keyspace.keys;
            match self.truths.get(cluster).map(|truth| &truth.replica) {
                Some(truth) if truth.lineage == replica.lineage => {
                    keys.starts_with(&truth.keyspace.keys).then_some(()).ok_or(Violation::WriteLost)?;
                }
                Some(truth) => {
                    let allowed: Vec<_> = self.successors.iter().filter(|(name, _)| *name == cluster).collect();
                    // The other side of a split brain succeeds nothing for as long as the true side serves too.
                    let is_beside = served.contains(&replica.lineage) && self.serving.contains(&truth.lineage);
                    if allowed.is_empty() || is_beside || self.former.contains(&replica.lineage) {
                        continue;
                    }
                    let fits = |(_, successor): &&(_, Successor)| match successor {
                        Successor::Empty => keys.is_empty(),
                        Successor::Restored(expected) => keys == expected,
                        Successor::Recovered(least) => keys.len() >= *least && truth.keyspace.keys.starts_with(keys),
                    };
                    if !allowed.iter().any(fits) {
                        return Err(Violation::WriteLost);
                    }
                    self.former.insert(truth.lineage);
                    self.successors.retain(|(name, _)| *name != cluster);
                }
                None if self.truths.is_empty() => self.trust.settle_on(&world.process(&quorum.leader).cas),
                None => {}
            }
            self.truths.insert(cluster, Truth { id: *id, replica: replica.clone() });
            let voting = quorum.members.iter().map(|place| world.data(place)).filter(|data| data.is_voter());
            self.voters.extend(voting.map(|data| ((data.cluster, data.member), data.birth)));
        }
        Ok(())
    }
}

fn identity(data: &Data) -> (u64, u64, u64) {
    (data.replica.lineage, data.member, data.birth)
}
