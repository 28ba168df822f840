//! `recover --keep`: ends a split brain. One side goes on serving, and the tasks of `apply` join the other hosts to it.

use std::collections::{BTreeMap, BTreeSet};

use super::{api_servers, lost, snapshot};
use crate::diagnostic::Diagnostic;
use crate::etcd::Id;
use crate::host::wal::Owner;
use crate::observe::{Data, Facts, Lineage};
use crate::plan::draft::{Draft, Rebuilding};
use crate::plan::{Change, ClusterOp, ClusterRef, Given, Op, Scope, TakeDown};
use crate::refusal::{Reason, Refusal};
use crate::site::split::Side;
use crate::site::{ClusterState, MemberState};
use crate::units::list;

pub fn plan(draft: &mut Draft<'_>, host: &str) -> Result<(), Refusal> {
    let mut facts = draft.given.facts.clone();
    let mut ends_any = false;
    for state in draft.selected() {
        let kept = kept_side(&state, host)?;
        let going = going(draft, &state, kept);
        if !going.is_empty() {
            end_other_sides(draft, &state, kept, &going)?;
            let stays = |host: &String| going.iter().all(|(member, _)| member.host.name != *host);
            facts.clusters.entry(state.kind.name).or_default().probes.retain(|probe| stays(&probe.from));
            ends_any = true;
        }
    }
    if !ends_any {
        draft.rebuild = Rebuilding::Done;
        return Ok(());
    }
    // The forecast starts from the hosts as they will be found.
    let facts = Facts { hosts: draft.hosts.clone(), ..facts };
    let installation = draft.site.installation.clone();
    draft.site = Given { facts: &facts, ..draft.given }.site();
    draft.site.installation = installation;
    draft.rebuild = Rebuilding::Planned;
    draft.replan("the tasks of `etcdform apply` follow, and join the other hosts".into());
    Ok(())
}

fn kept_side<'s>(state: &'s ClusterState, host: &str) -> Result<&'s Side, Refusal> {
    let name = state.kind.name;
    if state.member(host).is_none() {
        let hosts = list(state.members.iter().map(|member| &member.host.name));
        return Err(Reason::Usage
            .refuse(format!("--keep names {host}, which is not a member"))
            .hint(format!("the members are {hosts}")));
    }
    if let Some(begun) = &state.records.rebuild {
        return Err(Reason::Unfinished
            .refuse(format!("a {} was begun and is not finished", begun.noun()))
            .hint(format!("finish it with `{}`", begun.again())));
    }
    state.sides.iter().find(|side| side.has(host)).ok_or_else(|| {
        Reason::NoQuorum
            .refuse(format!("{name} does not serve on {host}, so there is nothing to keep there"))
            .details(state.sides.iter().map(Side::summary))
            .hint("name a host on which it serves, or choose the cluster with --cluster")
    })
}

/// The members that serve on another side, and those that an interrupted run has already stopped.
fn going<'s>(draft: &Draft<'_>, state: &'s ClusterState, kept: &Side) -> Vec<(&'s MemberState, Owner)> {
    let owner = |host: &str| {
        let report = draft.given.facts.clusters.get(state.kind.name)?.on(host).and_then(|probe| probe.report());
        let running = report.map(|report| Owner { member: report.status.member, cluster: report.status.cluster });
        running.or_else(|| draft.hosts.get(host)?.service(state.kind).data.owner())
    };
    let taken: BTreeSet<Id> = kept.hosts.iter().filter_map(|host| owner(host)).map(|owner| owner.member).collect();
    let goes = |member: &'s MemberState| {
        let (host, own) = (&member.host.name, owner(&member.host.name)?);
        let is_listed = own.cluster == kept.cluster && kept.members.iter().any(|peer| peer.id == own.member);
        let belongs = is_listed && !taken.contains(&own.member) && !state.sides.iter().any(|side| side.has(host));
        (!kept.has(host) && !belongs).then_some((member, own))
    };
    state.members.iter().filter_map(goes).collect()
}

fn end_other_sides(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    kept: &Side,
    going: &[(&MemberState, Owner)],
) -> Result<(), Refusal> {
    let (kind, name) = (state.kind, state.kind.name);
    let others: Vec<&Side> = state.sides.iter().filter(|side| !std::ptr::eq(*side, kept)).collect();
    let unstoppable: Vec<&String> = others.iter().flat_map(|side| &side.elsewhere).collect();
    if !unstoppable.is_empty() {
        return Err(lost::still_runs(draft, state, &unstoppable));
    }
    let is_involved = |member: &&MemberState| draft.hosts.contains_key(&member.host.name);
    let hosts = state.members.iter().filter(is_involved).map(|member| &member.host);
    draft.require_hosts(hosts, &format!("ending the split of {name}"))?;
    let goes = |side: &&Side| match side.holds_more_than(kept) {
        true => format!("goes, although it holds more: {}", side.summary()),
        false => format!("goes: {}", side.summary()),
    };
    let going_hosts = list(going.iter().map(|(member, _)| &member.host.name));
    draft.warn(
        Diagnostic::new(format!("{name} loses every write that only {going_hosts} took"))
            .detail(format!("stays: {}", kept.summary()))
            .details(others.iter().map(goes))
            .detail("each keeps all its data in its data directory, as set-aside-DATE")
            .hint("afterwards restart every client that used those members and keeps a cache"),
    );
    others.iter().try_for_each(|side| snapshot::of_side(draft, state, side))?;
    remember(draft, state, kept, going);
    api_servers::note_all_due(draft);
    draft.flush();
    let asked = draft.given.facts.clusters.get(name);
    let known = |host: &String| Some((asked?.on(host)?.report()?.status.member, host.clone()));
    let hosts: BTreeMap<Id, String> = kept.hosts.iter().filter_map(known).collect();
    for (member, _) in going {
        let host = &member.host.name;
        let lineage = Lineage { id: kept.cluster, evicted: BTreeSet::new() };
        let cluster = ClusterRef { lineage, hosts: hosts.clone(), ..state.reference(Some(host)) };
        draft.edit(host, |files| lost::keep_down(files, state, host));
        for (step, why) in
            [(TakeDown::Halt, "its side goes"), (TakeDown::SetAside(member.storage()), "kept there as set-aside-DATE")]
        {
            let op = Op::Cluster(cluster.clone(), Box::new(ClusterOp::TakeDown(step, Scope::OtherSide)));
            draft.queue(host, Change { host: host.clone(), why: why.into(), op });
        }
        if let Some(facts) = draft.hosts.get_mut(host) {
            let own = facts.ports(kind);
            facts.listening.retain(|(_, port)| !own.contains(port));
            facts.update_service(kind, |service| {
                (service.process, service.data, service.former, service.crashing) = (None, Data::None, None, false);
            });
        }
    }
    draft.flush();
    Ok(())
}

/// Comes before any member stops, so that from then on every command takes the same side for the cluster.
fn remember(draft: &mut Draft<'_>, state: &ClusterState, kept: &Side, going: &[(&MemberState, Owner)]) {
    let is_kept = |id: &Id| kept.members.iter().any(|peer| peer.id == *id);
    for host in &draft.given.spec.hosts {
        draft.edit(&host.name, |files| {
            if !host.is_member && files.facts.record.is_none() {
                return;
            }
            files.amend_record("which cluster stays", |record| {
                let cluster = record.cluster(state.kind.name);
                (cluster.id, cluster.bootstrap) = (Some(kept.cluster), None);
                cluster.superseded.extend(going.iter().map(|(_, owner)| owner.cluster));
                cluster.superseded.remove(&kept.cluster);
                cluster.evicted.retain(|id| !is_kept(id));
            });
        });
    }
}
