//! Which cluster the members hold, and whether one may be bootstrapped.

use std::collections::BTreeMap;

use super::evidence::{Evidence, MemberHost};
use super::veto::Veto;
use super::{MemberState, Records};
use crate::etcd::settings::LISTEN_PEER_URLS;
use crate::etcd::{Id, Peer};
use crate::host::paths::PACKAGE_SCRIPTS;
use crate::host::record::{Bootstrap, InitialMember};
use crate::observe::{Data, Health};
use crate::quote::shell;
use crate::refusal::{Reason, Refusal};
use crate::spec::{KINDS, Kind};
use crate::units::list;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lifecycle {
    /// About to be bootstrapped, or begun and never seen to serve.
    Bootstrapping(Bootstrap),
    Live,
    /// It cannot be found, yet it must not be bootstrapped either.
    Blocked(Refusal),
}

pub(super) enum Identity {
    Existing(Id),
    /// Every member is known to be blank.
    Blank,
    /// With the ID that is remembered, if there is one.
    Doubtful(Option<Id>, Refusal),
}

pub(super) fn identify(evidence: &Evidence<'_>, veto: &Veto, new_cluster: bool) -> Identity {
    let holders = evidence.holders();
    let recorded = recorded(evidence);
    if holders.is_empty() {
        let remembered = || if new_cluster { None } else { remembrance(evidence, &recorded, veto) };
        let refusal = not_known_blank(evidence).or_else(remembered);
        return refusal.map_or(Identity::Blank, |refusal| Identity::Doubtful(recorded.keys().next().copied(), refusal));
    }
    let Some(id) = choose(evidence, &holders, &recorded) else {
        let held = holders.iter().map(|(id, hosts)| {
            format!("data of cluster {id}{}: {}", if evidence.serves(*id) { ", which serves" } else { "" }, list(hosts))
        });
        let refusal = Reason::Mismatch
            .refuse(format!("the hosts disagree about which cluster {} is", evidence.kind.name))
            .details(held.chain(recorded.iter().map(|(id, hosts)| format!("a record of cluster {id}: {}", list(hosts)))))
            .hint("check that the inventory names the right hosts; move aside the data directory of any that does not belong");
        return Identity::Doubtful(None, refusal);
    };
    match evidence.successors(id).find(|successor| !holders.contains_key(successor)) {
        // Starting it could make two clusters serve.
        Some(successor) if !evidence.serves(id) && !evidence.unanswered.is_empty() => Identity::Doubtful(
            Some(id),
            Reason::Unreachable
                .refuse(format!(
                    "a record says that cluster {successor} replaced {id}, and a host that does not answer may hold it"
                ))
                .details(&evidence.unanswered)
                .hint(way_to_reach(evidence)),
        ),
        _ => Identity::Existing(id),
    }
}

fn way_to_reach(evidence: &Evidence<'_>) -> &'static str {
    match evidence.is_login_denied {
        true => "mend the login to those hosts; `etcdform doctor` checks it",
        false => "bring those hosts back, or take them out of the inventory",
    }
}

type Hosts<'a> = BTreeMap<Id, Vec<&'a str>>;

/// The clusters that members remember to have served, and that nothing has replaced.
fn recorded<'a>(evidence: &Evidence<'a>) -> Hosts<'a> {
    let mut recorded = Hosts::new();
    for (seen, record) in evidence.records().filter(|(_, record)| record.bootstrap.is_none()) {
        if let Some(id) = record.id.filter(|id| !evidence.is_superseded(*id)) {
            recorded.entry(id).or_default().push(&seen.host.name);
        }
    }
    recorded
}

fn choose(evidence: &Evidence<'_>, holders: &Hosts<'_>, recorded: &Hosts<'_>) -> Option<Id> {
    let candidates: Vec<Id> = holders.keys().copied().filter(|id| !evidence.is_superseded(*id)).collect();
    let those = |wanted: &dyn Fn(Id) -> bool| candidates.iter().copied().filter(|id| wanted(*id)).collect::<Vec<_>>();
    let weight = |id: Id| holders.get(&id).map_or(0, Vec::len).max(evidence.serving(id).count());
    let is_majority = |id: Id| weight(id) * 2 > evidence.size();
    // Hosts that remember some other cluster, and not as the one that replaced this.
    let objections = |id: Id| -> usize {
        let others =
            recorded.iter().filter(|(other, _)| **other != id && !evidence.successors(id).any(|s| s == **other));
        others.map(|(_, hosts)| hosts.len()).sum()
    };
    // New hosts that found a cluster beside a member with data may well outnumber it.
    let is_written = |id: Id| evidence.serving(id).any(|report| report.status.revision > 1);
    if let [written] = those(&is_written)[..]
        && those(&|id| evidence.serves(id)).len() > 1
        && objections(written) == 0
    {
        return Some(written);
    }
    // A host with an etcd of its own also serves, so serving alone is not enough against the other members.
    if let [serving] = those(&|id| evidence.serves(id))[..]
        && those(&|id| weight(id) >= weight(serving)).len() == 1
        && (is_majority(serving) || objections(serving) < 2)
    {
        return Some(serving);
    }
    let is_begun = |id: Id| evidence.records().any(|(_, record)| record.id == Some(id) && record.bootstrap.is_some());
    match (&those(&|id| recorded.contains_key(&id))[..], &candidates[..]) {
        ([id], _) => Some(*id),
        ([], [only]) if objections(*only) == 0 || is_begun(*only) => Some(*only),
        // A majority that agrees on an ID which no record has was restored by hand.
        ([], _) => those(&is_majority).first().copied(),
        _ => None,
    }
}

fn not_known_blank(evidence: &Evidence<'_>) -> Option<Refusal> {
    let kind = evidence.kind;
    if !evidence.unanswered.is_empty() {
        let message = format!("no host that answers has data for {}, and a host that does not answer might", kind.name);
        return Some(Reason::Unreachable.refuse(message).details(&evidence.unanswered).hint(way_to_reach(evidence)));
    }
    // Where such a unit keeps its data is known, and is blank.
    let mut unread = evidence.hosts.iter().filter(|seen| seen.facts.setup(kind).is_none());
    if let Some(refusal) = unread.find_map(|seen| super::run_by_something_else(&seen.host.name, seen.facts, kind)) {
        return Some(refusal);
    }
    let seen = evidence.hosts.iter().find(|seen| {
        let service = seen.facts.service(kind);
        service.data == Data::Unreadable || service.process.is_some() && !was_prepared(seen)
    })?;
    Some(
        Reason::Mismatch
            .refuse(format!("{} runs or holds data for {} that etcdform cannot read", seen.host.name, kind.name))
            .hint(format!("check that {}data_dir names the directory that it uses", kind.variable_prefix)),
    )
}

/// Whether etcdform put this cluster's files on the host, and so recorded what they were for.
fn was_prepared(seen: &MemberHost<'_>) -> bool {
    seen.record.is_some_and(|record| record.id.is_some())
}

/// Why blank members are not enough to bootstrap a cluster.
fn remembrance(evidence: &Evidence<'_>, recorded: &Hosts<'_>, veto: &Veto) -> Option<Refusal> {
    let kind = evidence.kind;
    if let Some(refusal) = evidence.hosts.iter().find_map(stopped_elsewhere) {
        return Some(refusal);
    }
    let is_configured = |seen: &MemberHost<'_>| {
        seen.facts.hosts(kind)
            || seen.facts.embedded(kind).is_some()
            || seen.facts.has_foreign_unit(kind) && (!has_package(seen) || seen.facts.is_set_up_for_peers(kind))
    };
    let configured = evidence.hosts.iter().filter(|seen| is_configured(seen) && !was_prepared(seen));
    let configured: Vec<&String> = configured.map(|seen| &seen.host.name).collect();
    let mut signs: Vec<String> =
        recorded.iter().map(|(id, hosts)| format!("a record of cluster {id} is on {}", list(hosts))).collect();
    signs.extend((!configured.is_empty()).then(|| format!("a unit or settings for it are on {}", list(configured))));
    signs.extend(veto.reasons());
    (!signs.is_empty()).then(|| {
        Reason::Remembered
            .refuse(format!("every member of {} is blank, but the cluster seems to have existed", kind.name))
            .details(signs)
            .detail(
                "to move it to new hosts, list both old and new and apply; then drop the old and apply with --prune",
            )
            .hint(format!(
                "find a backup with `etcdform backup list` and run `{}`, or start an empty cluster with \
                 `etcdform apply --new-cluster`",
                kind.restore_command()
            ))
    })
}

fn has_package(seen: &MemberHost<'_>) -> bool {
    PACKAGE_SCRIPTS.iter().any(|path| seen.facts.has(path))
}

/// Where another tool's unit keeps its data shows only while it runs.
fn stopped_elsewhere(seen: &MemberHost<'_>) -> Option<Refusal> {
    // Debian's package has a refusal of its own.
    let is_read = |kind: &Kind| {
        seen.facts.has_own_definition(kind)
            || seen.facts.settings(kind).contains_key(LISTEN_PEER_URLS)
            || has_package(seen)
    };
    let is_usual = |unit: &&String| {
        let is_its = |kind: &Kind| seen.facts.setup(kind).is_some_and(|setup| setup.unit == **unit);
        KINDS.iter().any(|kind| seen.facts.runtime(kind).service() == **unit && is_read(kind) || is_its(kind))
    };
    let (host, unit) = (&seen.host.name, seen.facts.stopped_units.iter().find(|unit| !is_usual(unit))?);
    Some(
        Reason::Remembered
            .refuse(format!("{host} may hold a stopped member: the unit {unit} starts etcd there at boot"))
            .detail("if it is of no use, disable it, or start an empty cluster beside it with `etcdform apply --new-cluster`")
            .hint(format!("run `systemctl start {}` on each member's host, so that etcdform can see what it runs; or set etcd_data_dir", shell(unit))),
    )
}

impl Identity {
    pub fn existing(&self) -> Option<Id> {
        if let Self::Existing(id) = self { Some(*id) } else { None }
    }

    pub fn id(&self) -> Option<Id> {
        if let Self::Doubtful(id, _) = self { *id } else { self.existing() }
    }

    pub fn into_lifecycle(
        self,
        evidence: &Evidence<'_>,
        records: &Records,
        health: &Health,
        members: &[MemberState],
        token: &str,
    ) -> Lifecycle {
        if let Some(begun) = &records.rebuild {
            let message = format!("a {} was begun and is not finished", begun.noun());
            let refusal = Reason::Unfinished.refuse(message).hint(records.ways_out(begun));
            return Lifecycle::Blocked(refusal);
        }
        match self {
            Self::Doubtful(_, refusal) => Lifecycle::Blocked(refusal),
            Self::Existing(id) => {
                let begun = records.bootstraps.iter().find(|bootstrap| bootstrap.cluster_id() == id);
                let unborn = begun.filter(|begun| records.ids.is_empty() && !may_have_served(evidence, health, begun));
                unborn.cloned().map_or(Lifecycle::Live, Lifecycle::Bootstrapping)
            }
            Self::Blank => {
                let initial_member = |member: &MemberState| InitialMember {
                    host: member.host.name.clone(),
                    name: member.name.clone(),
                    peer_url: member.addresses.peer_url.clone(),
                };
                let initial_members: Vec<InitialMember> = members.iter().map(initial_member).collect();
                let begun = records.bootstraps.iter().find(|bootstrap| bootstrap.initial_members == initial_members);
                let fresh = || Bootstrap { token: token.to_owned(), initial_members: initial_members.clone() };
                Lifecycle::Bootstrapping(begun.cloned().unwrap_or_else(fresh))
            }
        }
    }
}

/// Once a leader has been elected, an initial member that is blank may have voted, and must not return under its ID.
fn may_have_served(evidence: &Evidence<'_>, health: &Health, begun: &Bootstrap) -> bool {
    // A member is listed as started only through a quorum.
    let is_listed_as_started = health.last_known_member_list().is_some_and(|list| list.iter().any(Peer::has_started));
    // A new log holds one entry for each initial member. The next can only come from a leader.
    let is_past_bootstrap = |seen: &MemberHost<'_>| {
        let last = seen.facts.service(evidence.kind).last_log_entry;
        last.is_none_or(|last| last > begun.initial_members.len() as u64)
    };
    let mut holders = evidence.hosts.iter().filter(|seen| seen.holds(begun.cluster_id()));
    health.member_list().is_some() || is_listed_as_started || holders.any(is_past_bootstrap)
}
