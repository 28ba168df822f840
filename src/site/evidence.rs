//! What is known about one cluster, by rank: what a quorum serves, then the members' disks, then their records.
//!
//! Lower evidence may stop a step, and never authorises one against higher. Client hosts rank below all of it, so
//! nothing of theirs is in here: see `veto`.

use std::collections::BTreeMap;

use crate::etcd::Id;
use crate::host::record::ClusterRecord;
use crate::host::wal::Owner;
use crate::observe::{Facts, HostFacts, Probe, Report};
use crate::spec::{Host, Kind, Spec};

pub(super) struct Evidence<'a> {
    pub kind: &'static Kind,
    /// Every answer of a member's API, whichever cluster it is from.
    pub reports: Vec<&'a Report>,
    /// The members' hosts that were observed.
    pub hosts: Vec<MemberHost<'a>>,
    /// For each of the others, why it was not.
    pub unanswered: Vec<String>,
    /// Whether one of those may well be up, but etcdform could not log in to it.
    pub is_login_denied: bool,
}

pub(super) struct MemberHost<'a> {
    pub host: &'a Host,
    pub facts: &'a HostFacts,
    pub report: Option<&'a Report>,
    /// The member that runs here, or else the one whose data is here.
    pub owner: Option<Owner>,
    pub record: Option<&'a ClusterRecord>,
}

/// A process is still its member after its folder was deleted or swapped under it.
pub(super) fn owner(facts: &Facts, kind: &Kind, host: &str) -> Option<Owner> {
    let running =
        report(facts, kind, host).map(|Report { status, .. }| Owner { member: status.member, cluster: status.cluster });
    running.or_else(|| facts.hosts.get(host)?.trace(kind).data.owner())
}

fn report<'a>(facts: &'a Facts, kind: &Kind, host: &str) -> Option<&'a Report> {
    facts.clusters.get(kind.name)?.on(host)?.report()
}

impl<'a> Evidence<'a> {
    pub fn gather(spec: &'a Spec, facts: &'a Facts, kind: &'static Kind) -> Self {
        let member_host = |host: &'a Host| {
            let observed = facts.hosts.get(&host.name)?;
            Some(MemberHost {
                host,
                facts: observed,
                report: report(facts, kind, &host.name),
                owner: owner(facts, kind, &host.name),
                record: observed.record.as_ref().and_then(|record| record.clusters.get(kind.name)),
            })
        };
        let probes = facts.clusters.get(kind.name).into_iter().flat_map(|cluster| &cluster.probes);
        Self {
            kind,
            reports: probes.filter_map(Probe::report).collect(),
            hosts: spec.members().filter_map(member_host).collect(),
            unanswered: spec.members().filter_map(|host| facts.why_unknown(&host.name)).collect(),
            is_login_denied: spec.members().any(|host| facts.denied.contains(&host.name)),
        }
    }

    /// The answers that a quorum of this cluster stands behind.
    pub fn serving(&self, cluster: Id) -> impl Iterator<Item = &'a Report> {
        self.reports.iter().copied().filter(move |report| report.serving && report.status.cluster == cluster)
    }

    pub fn serves(&self, cluster: Id) -> bool {
        self.serving(cluster).next().is_some()
    }

    /// The hosts on which each cluster is seen, running or on disk.
    pub fn holders(&self) -> BTreeMap<Id, Vec<&'a str>> {
        let mut holders: BTreeMap<Id, Vec<&str>> = BTreeMap::new();
        for (host, owner) in self.hosts.iter().filter_map(|seen| Some((seen.host, seen.owner?))) {
            holders.entry(owner.cluster).or_default().push(&host.name);
        }
        holders
    }

    pub fn records(&self) -> impl Iterator<Item = (&MemberHost<'a>, &'a ClusterRecord)> {
        self.hosts.iter().filter_map(|seen| Some((seen, seen.record?)))
    }

    /// The clusters that some record says took this one's place.
    pub fn successors(&self, cluster: Id) -> impl Iterator<Item = Id> {
        let claims = self.records().filter(move |(_, record)| record.superseded.contains(&cluster));
        claims.filter_map(|(_, record)| record.id).filter(move |successor| *successor != cluster)
    }

    /// Only while its successor is really seen on a member, and never by one that is down while it serves itself.
    pub fn is_superseded(&self, cluster: Id) -> bool {
        let holders = self.holders();
        self.successors(cluster)
            .any(|successor| holders.contains_key(&successor) && (self.serves(successor) || !self.serves(cluster)))
    }

    /// How many members the inventory lists.
    pub fn size(&self) -> usize {
        self.hosts.len() + self.unanswered.len()
    }
}

impl MemberHost<'_> {
    pub fn holds(&self, cluster: Id) -> bool {
        self.owner.is_some_and(|owner| owner.cluster == cluster)
    }
}
