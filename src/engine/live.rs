//! A cluster as it is this moment.

use std::collections::BTreeSet;

use crate::etcd::{self, Client, Id};
use crate::observe::{ClusterFacts, Fleet, Health};
use crate::plan::ClusterRef;
use crate::site::quorum::{Quorum, Voter};

pub(super) struct Live<'a> {
    pub fleet: &'a Fleet,
    pub cluster: &'a ClusterRef,
    /// Every answer at the members' addresses, whichever cluster it is from.
    pub facts: ClusterFacts,
    pub health: Health,
}

impl<'a> Live<'a> {
    pub async fn observe(fleet: &'a Fleet, cluster: &'a ClusterRef) -> Self {
        Self::new(fleet, cluster, ClusterFacts::observe(fleet, cluster.kind).await)
    }

    pub fn new(fleet: &'a Fleet, cluster: &'a ClusterRef, facts: ClusterFacts) -> Self {
        Self { fleet, cluster, health: facts.health(&cluster.lineage), facts }
    }

    pub fn label(&self, member: Id) -> String {
        let local = || self.health.probe(member).filter(|probe| probe.remote.is_none()).map(|probe| probe.from.clone());
        // Quorum arithmetic goes by label, so a name that a host or another member shares will not do.
        let listed = || {
            let member_list = self.health.last_known_member_list()?;
            let label = member_list.iter().find(|peer| peer.id == member)?.label();
            let is_shared = member_list.iter().any(|peer| {
                let host = self.health.probe(peer.id).map(|probe| &probe.from);
                peer.id != member && (peer.name == label || self.cluster.hosts.get(&peer.id).or(host) == Some(&label))
            });
            (!is_shared).then_some(label)
        };
        self.cluster.hosts.get(&member).cloned().or_else(local).or_else(listed).unwrap_or_else(|| member.to_string())
    }

    pub fn voters(&self) -> Vec<Id> {
        match self.health.last_known_member_list() {
            Some(member_list) => member_list.iter().filter(|peer| !peer.is_learner).map(|peer| peer.id).collect(),
            None => self.cluster.hosts.keys().copied().collect(),
        }
    }

    /// The member list, if a quorum stands behind it.
    pub fn members(&self) -> Option<BTreeSet<Id>> {
        Some(self.health.member_list()?.iter().map(|peer| peer.id).collect())
    }

    pub fn quorum(&self) -> Quorum {
        let voter = |id| Voter { label: self.label(id), healthy: self.health.is_serving(id) };
        Quorum { cluster: self.cluster.kind.name, voters: self.voters().into_iter().map(voter).collect() }
    }

    /// Whether a host's member serves, as the host itself or any other sees it.
    pub fn serves_on(&self, host: &str) -> bool {
        let is_seen_elsewhere = self.cluster.hosts.iter().any(|(id, own)| own == host && self.health.is_serving(*id));
        is_seen_elsewhere || self.health.on(host).and_then(|probe| probe.report()).is_some_and(|report| report.serving)
    }

    /// A connection to a serving member other than `avoiding`, the leader if possible.
    pub async fn serving_client(&self, avoiding: Option<Id>) -> Result<Client, etcd::Error> {
        let candidates = self.health.leader().into_iter().chain(self.voters());
        let mut serving = candidates.filter(|id| self.health.is_serving(*id) && Some(*id) != avoiding);
        let chosen = serving.find_map(|id| self.health.probe(id));
        chosen.ok_or_else(|| etcd::Error::Unavailable(self.quorum().summary()))?.client(self.fleet).await
    }
}
