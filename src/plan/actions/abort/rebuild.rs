//! Takes one cluster back to where it was before a restore or a recovery.

use super::{leftovers, revive};
use crate::diagnostic::Diagnostic;
use crate::host::edit::Edit;
use crate::host::rebuild::Rebuild;
use crate::observe::{Data, HostFacts};
use crate::plan::actions::{lost, snapshot};
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Repair};
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Disk, MemberState, NoWayBack, Site};
use crate::units::list;

pub(super) fn require_way_back(draft: &Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let Some(begun) = &state.records.rebuild else { return require_none_ending(state) };
    let (what, again) = (format!("the {} of {}", begun.noun(), state.kind.name), begun.again());
    match &state.records.no_way_back {
        Some(NoWayBack::TooLate(why)) => {
            let other = format!("to have other data, run `{}` with another backup", state.kind.restore_command());
            let earlier = "`etcdform backup list` marks the snapshot from before a restore, if one was taken";
            Err(Reason::TooLate
                .refuse(format!("it is too late to call off {what}"))
                .detail(why)
                .detail(other)
                .details(matches!(begun, Rebuild::Restore(_)).then_some(earlier))
                .hint(format!("finish it with `{again}`")))
        }
        Some(NoWayBack::Unknown(hosts)) => {
            let why = |host: &String| {
                draft.given.facts.why_unknown(host).unwrap_or_else(|| format!("{host}: its data cannot be read"))
            };
            Err(Reason::Unreachable
                .refuse(format!("{what} cannot be called off without {}, which may hold new writes", list(hosts)))
                .details(hosts.iter().map(why))
                .hint(format!("bring them back; if they are off for good, run `{again}` with them in --lost")))
        }
        None => {
            lost::require_own_hosts(draft, state)?;
            let reached = state.members.iter().filter(|member| member.disk != Disk::Unknown);
            draft.require_hosts(reached.map(|member| &member.host), &format!("calling off {what}"))
        }
    }
}

/// A recovery leaves the records once its survivor serves, before the other members have joined.
fn require_none_ending(state: &ClusterState) -> Result<(), Refusal> {
    if !state.records.regrowing {
        return Ok(());
    }
    let lost = away(state);
    let lost = if lost.is_empty() { String::new() } else { format!(" --lost {}", lost.join(",")) };
    Err(Reason::TooLate
        .refuse(format!("it is too late to call off the recovery of {}", state.kind.name))
        .detail("the recovered cluster has served, and only its other members have yet to join")
        .hint(format!("finish it with `etcdform recover{lost}`")))
}

fn away(state: &ClusterState) -> Vec<&str> {
    state.members.iter().filter(|member| member.disk == Disk::Unknown).map(|member| member.host.name.as_str()).collect()
}

/// The hosts that answer may be the very ones that a restore or a recovery gave up, and know nothing of it.
pub(super) fn require_enough_seen(draft: &Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let away = away(state);
    if state.quorum().holds() || away.is_empty() || away.len() * 2 < state.members.len() {
        return Ok(());
    }
    Err(Reason::Unreachable
        .refuse(format!("whether a restore or a recovery is unfinished cannot be told without {}", list(&away)))
        .details(away.iter().filter_map(|host| draft.given.facts.why_unknown(host)))
        .hint("bring them back; if they are off for good, run `etcdform recover` with them in --lost"))
}

pub(super) fn call_off(draft: &mut Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let begun = state.records.rebuild.as_ref();
    begun.into_iter().for_each(|begun| announce(draft, state, begun));
    if let Some(begun) = &begun.cloned().or_else(|| missed(draft, state)) {
        stop_restored(draft, state, begun);
        put_back(draft, state, begun);
    }
    leftovers::unstage(draft, state);
    revive::members(draft, &draft.current(state), begun.is_some())?;
    leftovers::forget(draft, &draft.current(state), begun);
    Ok(())
}

/// The restore that was called off while a host was away, if that host has this cluster's data set aside.
fn missed(draft: &Draft<'_>, state: &ClusterState) -> Option<Rebuild> {
    state.members.iter().find_map(|member| {
        let facts = draft.hosts.get(&member.host.name)?;
        let begun = facts.record.as_ref()?.clusters.get(state.kind.name)?.rebuild.as_ref()?;
        let swap = facts.service(state.kind).swap.filter(|swap| !swap.has_had_leader)?;
        (matches!(begun, Rebuild::Restore(_)) && swap.set_aside?.cluster == state.lineage.id).then(|| begun.clone())
    })
}

fn announce(draft: &mut Draft<'_>, state: &ClusterState, begun: &Rebuild) {
    let name = state.kind.name;
    let Rebuild::Restore(restoration) = begun else {
        return draft.note(Diagnostic::new(format!("the recovery of {name} is called off, and no data has changed")));
    };
    let message = format!("the restore of {} is called off, and {name} keeps what it held", restoration.snapshot);
    draft.note(Diagnostic::new(message));
    for host in restoration.bootstrap.initial_members.iter().map(|member| &member.host) {
        if !draft.hosts.contains_key(host) {
            let problem =
                Diagnostic::new(format!("{host} does not answer, and the restore may have stopped {name} there"));
            draft.leave_undone(problem.hint("run `etcdform abort` again once it is back"));
        }
    }
}

fn is_restored(facts: &HostFacts, member: &MemberState, begun: &Rebuild) -> bool {
    facts.service(member.kind).data.owner().is_some_and(|owner| Some(owner.cluster) == begun.new_cluster())
}

/// Members that run, or that a reboot would start, could still elect a leader. Their logs are read again once they cannot.
fn stop_restored(draft: &mut Draft<'_>, state: &ClusterState, begun: &Rebuild) {
    let may_run = |member: &&MemberState| {
        draft.hosts.get(&member.host.name).is_some_and(|facts| {
            let service = facts.service(state.kind);
            is_restored(facts, member, begun) && (service.process.is_some() || service.crashing || service.enabled)
        })
    };
    let members: Vec<&MemberState> = state.members.iter().filter(may_run).collect();
    if members.is_empty() {
        return;
    }
    snapshot::waive(draft, state.kind.name);
    for member in members {
        lost::halt(draft, state, &member.host.name, "the restored data must not serve");
    }
    draft.replan("once the restored members have stopped, their logs must still show that they never served".into());
}

/// Leaves the draft with the cluster that the hosts then hold.
fn put_back(draft: &mut Draft<'_>, state: &ClusterState, begun: &Rebuild) {
    let (kind, mut after) = (state.kind, draft.given.facts.clone());
    for member in &state.members {
        let host = &member.host.name;
        let Some(facts) = after.hosts.get_mut(host) else { continue };
        let recorded = facts.record.as_mut().and_then(|record| record.clusters.get_mut(kind.name));
        recorded.into_iter().for_each(|record| record.rebuild = None);
        let (service, is_restored) = (facts.service(kind), is_restored(facts, member, begun));
        let old = service.swap.and_then(|swap| swap.set_aside);
        if !(is_restored || service.data == Data::None && old.is_some()) {
            continue;
        }
        let why = if old.is_some() { "the data that the restore set aside" } else { "it had none" };
        let put_back = Repair::PutBack { storage: member.storage(), mark: begun.undo().mark.clone(), is_restored };
        draft.queue(host, state.change(host, why, ClusterOp::Repair(put_back)));
        let rewind = |facts: &mut HostFacts| {
            facts.update_service(kind, |service| {
                (service.data, service.process, service.crashing) = (old.map_or(Data::None, Data::Of), None, false);
                (service.last_words, service.stored_members) = (None, None);
            });
            member.storage().staging_folders().for_each(|folder| drop(facts.files.remove(&folder)));
        };
        rewind(facts);
        after
            .clusters
            .get_mut(kind.name)
            .into_iter()
            .for_each(|asked| asked.probes.retain(|probe| probe.from != *host));
        // The restore may have written a unit with another user.
        let user = service.user.filter(|user| old.is_some() && member.spec.service_user.as_ref() == Some(user));
        draft.edit(host, |files| {
            rewind(files.facts);
            if let Some(user) = user.filter(|user| user != "root" && member.gets_own_unit()) {
                let why = format!("it runs as {user}");
                files.push(Edit::HandOver { storage: member.storage(), user }, why);
            }
        });
    }
    draft.flush();
    if let Some(before) = Site::new(draft.given.spec, &after, &draft.given.seed.nonce, None).cluster(kind) {
        draft.update_cluster(state, |state| state.clone_from(before));
    }
}
