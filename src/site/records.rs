//! What the members' records say about one cluster, as far as what runs and what is on disk allow it.

use std::collections::{BTreeMap, BTreeSet};

use super::evidence::{Evidence, MemberHost};
use super::way_back::{self, NoWayBack};
use crate::etcd::Id;
use crate::host::rebuild::{Rebuild, ways_out};
use crate::host::record::{Bootstrap, ClusterRecord, Latest, MemberAddress};

#[derive(Clone, Debug, Default)]
pub struct Records {
    /// The IDs under which it is known to have served.
    pub ids: BTreeSet<Id>,
    pub superseded: BTreeSet<Id>,
    /// Members that a recovery removed without their knowing.
    pub evicted: BTreeSet<Id>,
    pub bootstraps: Vec<Bootstrap>,
    pub members: BTreeMap<String, MemberAddress>,
    pub removed: BTreeSet<String>,
    pub former_members: BTreeSet<Id>,
    pub rebuild: Option<Rebuild>,
    /// Why `rebuild` cannot be called off, if it cannot.
    pub no_way_back: Option<NoWayBack>,
    pub restored_to: Option<i64>,
    pub parted_at: BTreeMap<Id, i64>,
    pub regrowing: bool,
    pub latest: BTreeMap<String, Latest>,
}

impl Records {
    /// `cluster` is the one that the hosts were found to hold, if any.
    pub(super) fn weigh(evidence: &Evidence<'_>, cluster: Option<Id>) -> Self {
        let mut records = Self {
            superseded: superseded(evidence, cluster),
            evicted: cluster.map(|cluster| evicted(evidence, cluster)).unwrap_or_default(),
            restored_to: evidence.records().filter_map(|(_, record)| record.restored_to).max(),
            latest: latest(evidence),
            ..Self::default()
        };
        let begun = evidence.records().filter_map(|(_, record)| record.rebuild.as_ref());
        let begun =
            begun.filter(|begun| is_unfinished(evidence, &records, begun)).max_by_key(|begun| begun.precedence());
        if !cluster.is_some_and(|cluster| outlived_rebuild(evidence, cluster)) {
            records.rebuild = begun.cloned();
            records.no_way_back = begun.and_then(|begun| way_back::judge(evidence, begun));
        }
        for (_, record) in evidence.records() {
            records.note_partings(&record.parted_at);
            let is_current = |id: &Id| cluster.map_or(!records.superseded.contains(id), |cluster| cluster == *id);
            let Some(id) = record.id.filter(is_current) else { continue };
            match &record.bootstrap {
                Some(bootstrap) => records.bootstraps.push(bootstrap.clone()),
                None => drop(records.ids.insert(id)),
            }
            records.regrowing |= record.regrowing;
            records.members.extend(record.members.clone());
            records.former_members.extend(&record.former_members);
            records.removed.extend(record.removed.iter().cloned());
        }
        records
    }

    pub fn ways_out(&self, begun: &Rebuild) -> String {
        ways_out(begun.again(), self.no_way_back.is_none())
    }

    /// The earliest counts, since the members that were left out then may be the ones to return.
    pub fn note_partings(&mut self, revisions: &BTreeMap<Id, i64>) {
        for (cluster, revision) in revisions {
            let known = self.parted_at.entry(*cluster).or_insert(*revision);
            *known = (*known).min(*revision);
        }
    }

    /// The evicted members to leave out of the cluster. None is left out if the recovered side is gone, because the
    /// evicted members then hold the only data.
    pub(super) fn evicted_in_force(&self, evidence: &Evidence<'_>, cluster: Id) -> BTreeSet<Id> {
        let stays = |member: Id| !self.evicted.contains(&member);
        let owners = evidence.hosts.iter().filter_map(|seen| seen.owner).filter(|owner| owner.cluster == cluster);
        let has_successor = match evidence.serves(cluster) {
            true => evidence.serving(cluster).any(|report| stays(report.status.member)),
            false => owners.map(|owner| owner.member).any(stays) || !evidence.unanswered.is_empty(),
        };
        if has_successor { self.evicted.clone() } else { BTreeSet::new() }
    }
}

/// What most hosts with a record say. One that was away may have missed the end of a command.
fn latest(evidence: &Evidence<'_>) -> BTreeMap<String, Latest> {
    let recording = evidence.hosts.iter().filter(|seen| seen.facts.record.is_some()).count();
    let all = || evidence.records().flat_map(|(_, record)| &record.latest);
    let is_shared = |(job, own): &(&String, &Latest)| {
        let is_same = |other: &Latest| (&other.backup, other.began) == (&own.backup, own.began);
        all().filter(|(other_job, other)| other_job == job && is_same(other)).count() * 2 > recording
    };
    let mut shared: Vec<(&String, &Latest)> = all().filter(is_shared).collect();
    // One that has ended comes last, and so stays.
    shared.sort_by_key(|(_, latest)| latest.ended);
    shared.into_iter().map(|(job, latest)| (job.clone(), latest.clone())).collect()
}

fn superseded(evidence: &Evidence<'_>, cluster: Option<Id>) -> BTreeSet<Id> {
    let mut superseded = BTreeSet::new();
    for (seen, record) in evidence.records() {
        let holds_it = cluster.is_some_and(|cluster| seen.holds(cluster));
        if holds_it || cluster.is_none() || record.id == cluster {
            superseded.extend(record.superseded.iter().filter(|id| record.id != Some(**id)));
        }
        // A host that now holds this cluster has left the one that it recorded, as after a restore by hand.
        // Any other host may remember a cluster that lives on elsewhere.
        superseded.extend(record.id.filter(|id| holds_it && record.bootstrap.is_none() && !evidence.serves(*id)));
    }
    superseded.retain(|id| Some(*id) != cluster && (!evidence.serves(*id) || evidence.is_superseded(*id)));
    superseded
}

fn evicted(evidence: &Evidence<'_>, cluster: Id) -> BTreeSet<Id> {
    // A recovery takes the hosts that it evicts off its record's list, so a record that has both is wrong.
    let lists = |record: &ClusterRecord, member: Id| {
        let runs_it = |seen: &&MemberHost<'_>| seen.owner.is_some_and(|owner| owner.member == member);
        evidence.hosts.iter().filter(runs_it).any(|seen| record.members.contains_key(&seen.host.name))
    };
    let claims = evidence.records().flat_map(|(_, record)| record.evicted.iter().filter(|id| !lists(record, **id)));
    let claimed: BTreeSet<Id> = claims.copied().collect();
    let undisputed = evidence.serving(cluster).filter(|report| !claimed.contains(&report.status.member));
    let listed: BTreeSet<Id> =
        undisputed.flat_map(|report| report.members.iter().flatten()).map(|peer| peer.id).collect();
    &claimed - &listed
}

/// A host that was away may have kept a restore or recovery that the others finished, called off or gave up for another.
fn is_unfinished(evidence: &Evidence<'_>, records: &Records, begun: &Rebuild) -> bool {
    match begun {
        Rebuild::Restore(restoration) => {
            records.restored_to < Some(restoration.revision)
                && !records.superseded.contains(&restoration.bootstrap.cluster_id())
        }
        Rebuild::Recover(recovery) => {
            let evicted: BTreeSet<Id> = evidence.records().flat_map(|(_, record)| record.evicted.clone()).collect();
            let is_done = recovery.evicts.is_subset(&evicted);
            !records.superseded.contains(&recovery.cluster) && !records.evicted.contains(&recovery.member) && !is_done
        }
    }
}

/// Whether only a minority records a rebuild, and each of those serves in one quorum with a host that records none.
fn outlived_rebuild(evidence: &Evidence<'_>, cluster: Id) -> bool {
    let (claiming, others): (Vec<_>, Vec<_>) =
        evidence.hosts.iter().partition(|seen| seen.record.is_some_and(|record| record.rebuild.is_some()));
    let serves_with_others = |seen: &&MemberHost<'_>| {
        let report = seen.report.filter(|report| report.serving && report.status.cluster == cluster);
        let mut listed = report.into_iter().flat_map(|report| report.members.iter().flatten());
        listed.any(|peer| others.iter().any(|other| other.owner.is_some_and(|owner| owner.member == peer.id)))
    };
    claiming.len() <= others.len() && claiming.iter().all(serves_with_others)
}
