//! `recover`: makes the survivor with the newest data the only member, then grows the cluster back.
//!
//! The cluster keeps its ID, so a member that returns learns from the survivor that it was removed.

use std::collections::BTreeSet;

use super::{adoption, api_servers, certificates, configure, defrag, install, lost, record, reunite, revocation};
use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::etcd::last_words::LastWords;
use crate::etcd::{Id, Url};
use crate::host::rebuild::{Rebuild, Recovery, Undo};
use crate::observe::{Data, Remains};
use crate::plan::draft::{Draft, Rebuilding};
use crate::plan::{ClusterOp, InitialCheck, Launch, Repair, render, review};
use crate::refusal::{Reason, Refusal};
use crate::runtime::Tool;
use crate::runtime::staging::{Staging, vital_settings};
use crate::site::{self, ClusterState, Disk, Lifecycle, Liveness, MemberState};
use crate::units::{bytes, count, list};

/// Beyond the copy itself: the next log file, which etcd allocates as it starts, and room to spare.
const SPARE_ROOM: u64 = 128 << 20;

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    if let Some(host) = &draft.given.request.keep {
        return reunite::plan(draft, host);
    }
    lost::check_names(draft)?;
    let baseline = draft.baseline();
    for state in draft.selected() {
        lost::require_own_hosts(draft, &state)?;
        let begun = match (&state.records.rebuild, &state.lifecycle) {
            (Some(Rebuild::Recover(begun)), _) => Some(begun),
            (_, Lifecycle::Blocked(refusal)) => return Err(refusal.clone()),
            _ if let Some(split) = &state.split => return Err(Reason::Mismatch.because(split.clone())),
            _ => None,
        };
        let was_recovered_by_this_run =
            baseline.cluster(state.kind).is_some_and(|before| before.records.evicted != state.records.evicted);
        if let Some(begun) = begun.filter(|begun| has_forked(draft, &state, begun)) {
            carry_out(draft, &state, begun, false)?;
        } else if state.lifecycle == Lifecycle::Live
            && state.has_member_list
            && (state.records.regrowing || was_recovered_by_this_run)
        {
            draft.rebuild = draft.rebuild.max(Rebuilding::Done);
        } else if state.has_member_list || matches!(state.lifecycle, Lifecycle::Bootstrapping(_)) {
            require_quorum_in_inventory(draft, &state)?;
            leave_alone(draft, &state);
        } else {
            let recovery = choose(draft, &state)?;
            carry_out(draft, &state, &recovery, true)?;
        }
    }
    Ok(())
}

/// Whoever lists only the members that are down believes in another cluster than the one that there is.
fn require_quorum_in_inventory(draft: &Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let serving: Vec<String> = state.unlisted_members.iter().filter(|one| one.serving).map(|one| one.label()).collect();
    if serving.is_empty() || state.members.iter().any(|member| member.liveness == Liveness::Serving) {
        return Ok(());
    }
    let refusal = lost::still_runs(draft, state, &serving.iter().collect::<Vec<_>>());
    Err(refusal
        .detail("it has a quorum, and needs no recovery")
        .hint("list those hosts too, and run `etcdform status`"))
}

fn leave_alone(draft: &mut Draft<'_>, state: &ClusterState) {
    let name = state.kind.name;
    let condition = if state.has_member_list { "has a quorum" } else { "has not been bootstrapped" };
    let note = Diagnostic::new(format!("{name} {condition}, so it is left alone"));
    let all_serve = state.members.iter().all(|member| member.liveness == Liveness::Serving);
    draft.note(match all_serve && state.quorum().down().is_empty() {
        true => note,
        false => note
            .hint("`etcdform apply` starts and rejoins members, and `etcdform member remove` drops one that is gone"),
    });
    state.health.alarms().iter().for_each(|alarm| draft.leave_undone(diagnose::alarm(name, alarm)));
    if state.records.rebuild.is_some() {
        remember(draft, state, None, "the recovery is called off");
    }
    // Which keeps this run's later steps away from it too.
    draft.update_cluster(state, |state| state.spec.managed = false);
}

fn remains<'a>(draft: &Draft<'a>, member: &MemberState) -> Option<&'a Result<Remains, String>> {
    draft.given.facts.disaster.remains.get(&(member.kind.name, member.host.name.clone()))
}

/// Whether an earlier run already made the survivor's new data. Until then a recovery can simply begin again.
fn has_forked(draft: &Draft<'_>, state: &ClusterState, begun: &Recovery) -> bool {
    let Some(member) = state.member(&begun.survivor).filter(|_| !draft.given.request.lost.contains(&begun.survivor))
    else {
        return false;
    };
    let stored =
        remains(draft, member).and_then(|remains| remains.as_ref().ok()).map(|remains| &remains.member_list[..]);
    let listed = state.health.report(begun.member).and_then(|report| report.members.as_deref()).or(stored);
    member.disk == Disk::Blank || matches!(listed, Some([only]) if only.id == begun.member)
}

struct Candidate<'a> {
    member: &'a MemberState,
    id: Id,
    committed: u64,
    remains: &'a Remains,
}

/// The voters that still have their data, the newest first, and why each other member with data is unfit.
fn candidates<'a>(draft: &Draft<'a>, state: &'a ClusterState) -> (Vec<Candidate<'a>>, Vec<String>) {
    let (mut fit, mut unfit) = (Vec::new(), Vec::new());
    // A member that is ahead of those who gave the member list may have been added or promoted since.
    let listers = state.health.reports().filter(|report| report.members.is_some());
    let listed_at = listers.map(|report| report.status.applied_index).max().unwrap_or(0);
    for member in state.members.iter().filter(|member| member.disk == Disk::Current) {
        let (host, Some(id)) = (&member.host.name, member.id) else { continue };
        let report = state.health.report(id);
        let votes = |remains: &Remains| match report {
            Some(report) => !report.status.is_learner,
            None => {
                state.records.members.contains_key(host)
                    || !remains.member_list.iter().any(|peer| peer.id == id && peer.is_learner)
            }
        };
        // A running member knows of commits that it writes down only as it stops.
        let committed = |remains: &Remains| remains.committed.max(report.map_or(0, |report| report.status.raft_index));
        match remains(draft, member) {
            _ if draft.given.request.lost.contains(host) => unfit.push(format!("{host}: named in --lost")),
            _ if state.outvoted().contains(&id) => unfit.push(format!("{host}: the others outvote its data")),
            _ if member.last_words.as_ref().is_some_and(LastWords::is_damage) => {
                unfit.push(format!("{host}: its data is damaged"))
            }
            Some(Ok(remains)) if votes(remains) && !member.votes && committed(remains) <= listed_at => {
                unfit.push(format!("{host}: the other members do not list it as a voter"))
            }
            Some(Ok(remains)) if votes(remains) => {
                fit.push(Candidate { member, id, committed: committed(remains), remains });
            }
            Some(Ok(_)) => unfit.push(format!("{host}: it never became a voter")),
            Some(Err(why)) => unfit.push(format!("{host}: {why}")),
            None => unfit.push(format!("{host}: its data directory holds no log")),
        }
    }
    // Raft's own order, among those that hold all that any survivor knows to be committed.
    let committed = fit.iter().map(|candidate| candidate.committed).max().unwrap_or(0);
    fit.sort_by_key(|Candidate { remains, .. }| std::cmp::Reverse((remains.last.index >= committed, remains.last)));
    (fit, unfit)
}

/// A member whose settings cannot be read may keep the newest data in a folder that nothing names.
fn require_all_data_seen(draft: &Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    for member in state.members.iter().filter(|member| !draft.given.request.lost.contains(&member.host.name)) {
        let Some(facts) = draft.given.facts.hosts.get(&member.host.name) else { continue };
        let unread = || site::stopped_unread(member, facts).filter(|_| !matches!(remains(draft, member), Some(Ok(_))));
        if let Some(refusal) = site::masked(member, facts).or_else(unread) {
            return Err(refusal.detail("it may hold the newest data; to do without that, name the host in --lost"));
        }
    }
    Ok(())
}

fn choose(draft: &mut Draft<'_>, state: &ClusterState) -> Result<Recovery, Refusal> {
    let name = state.kind.name;
    let (fit, unfit) = candidates(draft, state);
    if state.records.rebuild.is_none() {
        require_all_data_seen(draft, state)?;
    }
    let Some(best) = fit.first() else {
        return Err(Reason::NoQuorum
            .refuse(format!("no member of {name} that answers has data to recover from"))
            .details(unfit)
            .hint(format!("bring a member back, or run `{}` with a backup", state.kind.restore_command())));
    };
    if state.camps().values().filter(|camp| fit.iter().any(|candidate| camp.contains(&candidate.id))).count() > 1 {
        return Err(Reason::Unhealthy
            .refuse(format!("the survivors of {name} hold different data, and no majority says whose is right"))
            .detail(list(fit.iter().map(|candidate| &candidate.member.host.name)))
            .hint("name the damaged ones in --lost, or restore a backup"));
    }
    // Once a recovery has stopped the members, only a recovery starts them again.
    if state.records.rebuild.is_none() && !state.has_moved() {
        require_majority_gone(state, &fit, best.remains)?;
    }
    let gone = lost::require_named(draft, state, "recovering")?;
    let host = &best.member.host.name;
    best.member.problem.clone().map_or(Ok(()), Err)?;
    let needed = best.remains.size.saturating_add(SPARE_ROOM);
    if let Some(free) = draft.host(host)?.free.get(&best.member.spec.data_dir).filter(|free| **free < needed) {
        return Err(Reason::UnfitHost
            .refuse(format!("{} on {host} has {} free", best.member.spec.data_dir, bytes(*free)))
            .detail(format!("a recovery works on a copy of the data, and needs {}", bytes(needed)))
            .hint("free some space"));
    }

    let reach = |Candidate { member, remains, .. }: &Candidate<'_>| {
        format!("{}: its log ends with entry {}, of term {}", member.host.name, remains.last.index, remains.last.term)
    };
    draft.warn(
        Diagnostic::new(format!("{name} is rebuilt from {host}, and any write that never reached it is lost"))
            .details(fit.iter().map(reach).chain(unfit))
            .detail("every member's data is kept in its data directory, as set-aside-DATE")
            .hint(match super::api_servers::all_are_restarted_by_etcdform(draft) {
                true => "the API servers are restarted afterwards; restart any other client that keeps a cache",
                false => "afterwards restart every API server, whose cache may be ahead of the recovered data",
            }),
    );
    let otherwise = format!("a majority that returns and cannot reach {host} serves the old data");
    lost::must_stay_off(draft, state, &gone, &otherwise);
    let mut evicts: BTreeSet<Id> = state.members.iter().filter_map(|member| member.id).collect();
    evicts.extend(state.health.last_known_member_list().unwrap_or_default().iter().map(|peer| peer.id));
    for Candidate { remains, .. } in &fit {
        evicts.extend(remains.member_list.iter().map(|peer| peer.id).chain(remains.earlier_members.iter().copied()));
    }
    let mut undo = Undo { mark: draft.given.seed.nonce.clone(), is_final: false };
    if let Some(Rebuild::Recover(begun)) = &state.records.rebuild {
        evicts.extend(begun.evicts.iter().copied().chain([begun.member]));
        undo.is_final = state.records.no_way_back.is_some();
    }
    evicts.remove(&best.id);
    Ok(Recovery {
        again: format!("etcdform recover{}", lost::options(draft)),
        cluster: state.lineage.id,
        survivor: host.clone(),
        member: best.id,
        evicts,
        undo,
    })
}

/// Members that are only stopped, or only cut off from each other, make a quorum again without any loss.
fn require_majority_gone(state: &ClusterState, fit: &[Candidate<'_>], best: &Remains) -> Result<(), Refusal> {
    let voters = match state.health.last_known_member_list() {
        Some(member_list) => member_list.iter().filter(|peer| !peer.is_learner).count(),
        None if state.records.members.is_empty() => best.member_list.iter().filter(|peer| !peer.is_learner).count(),
        // A record that was first written without a quorum lacks the members that were away.
        None => state.records.members.len().max(state.members.iter().filter(|member| member.votes).count()),
    };
    let unreached = state.members.iter().filter(|member| member.disk == Disk::Unknown && member.votes);
    let running = unreached.filter(|member| member.id.is_some_and(|id| state.health.report(id).is_some()));
    let left: Vec<&String> = fit.iter().map(|fit| fit.member).chain(running).map(|member| &member.host.name).collect();
    if left.len() * 2 <= voters {
        return Ok(());
    }
    Err(Reason::Quorum
        .refuse(format!("{} needs no recovery: a majority still has its data", state.kind.name))
        .detail(format!("{} of {} are left: {}", left.len(), count(voters, "member"), list(left)))
        .hint("`etcdform apply` starts them, and `etcdform doctor` shows what keeps them apart; name any whose data is damaged in --lost"))
}

fn carry_out(draft: &mut Draft<'_>, state: &ClusterState, recovery: &Recovery, fork: bool) -> Result<(), Refusal> {
    let (kind, host) = (state.kind, &recovery.survivor);
    let missing = || Reason::Unreachable.refuse(format!("the recovery of {} needs {host}", kind.name));
    let member = state.member(host).ok_or_else(missing)?;
    super::kubeadm::require_manifest(state, member)?;
    let facts = draft.host(host)?.clone();
    // Once it has stopped, nothing else would show its settings or its program.
    let adopts = fork && adoption::is_opaque(member, &facts);
    if adopts {
        adoption::require_nothing_lost(member, &facts)?;
    }
    if member.runtime.programs().are_in_an_image() || adopts {
        install::release(draft, &member.host, member.version)?;
    }
    let repair = |state: &ClusterState, why: &str, repair| state.change(host, why, ClusterOp::Repair(repair));
    let intent = Rebuild::Recover(recovery.clone());

    // An earlier run that got as far as blocking a cluster has issued them.
    if draft.clusters().is_ok() {
        if member.has_left_address || review::require_usable_files(draft, member).is_err() {
            certificates::issue(draft)?;
        }
        review::require_usable_files(draft, member)?;
    }
    draft.rebuild = Rebuilding::Planned;
    revocation::recall(draft);
    draft.flush();
    if fork {
        let own_files = adopts.then(|| render::member_files(draft.given, member, draft.host(host)?)).transpose()?;
        let edits = draft.capture(host, |files| {
            if let Some((rendered, predecessor)) = own_files.as_ref().zip(adoption::predecessor(member, &facts)) {
                adoption::begin(files, member, &predecessor);
                configure::write(files, member, rendered);
            }
            files.amend_record("the recovery", |record| record.cluster(kind.name).rebuild = Some(intent.clone()));
            files.set_enabled(kind, false);
        });
        draft.queue(host, repair(state, "the survivor", Repair::Halt { edits, is_survivor: true }));
        draft.flush();
    }
    let staging = staging(draft, member)?;
    api_servers::note_all_due(draft);
    remember(draft, state, Some(&intent), "the recovery");
    for other in state.members.iter().filter(|other| other.host.name != *host) {
        lost::halt(draft, state, &other.host.name, "it is no longer a member");
    }
    draft.flush();

    let lost = &draft.given.request.lost;
    draft.update_cluster(state, |state| leave_only(state, recovery, lost));
    if fork {
        lost::note_parting(draft, state, recovery.cluster);
    }
    if adopts {
        draft.update_member(member, MemberState::become_adopted);
    }
    let after = draft.current(state);
    if fork {
        draft.queue(
            host,
            repair(&after, "a copy of its data, with it as the only member", Repair::Fork(staging.clone())),
        );
    }
    if fork || facts.service(kind).data == Data::None {
        let swap = Repair::Swap { staging, has_data: fork, mark: recovery.undo.mark.clone() };
        draft.queue(host, repair(&after, "the old data is set aside", swap));
    }
    // It starts with the files that it has, if it can. A change of settings is the business of `apply`.
    let moved = member.has_left_address.then(|| render::member_files(draft.given, member, &facts)).transpose()?;
    moved.iter().try_for_each(|_| configure::require_installed(draft, member))?;
    draft.edit(host, |files| {
        moved.iter().for_each(|rendered| configure::write(files, member, rendered));
        files.set_enabled(kind, true);
        configure::protect(files, member);
        after.member(host).into_iter().for_each(|member| revocation::write_list(files, member));
        configure::run_as_written(files.facts, member);
    });
    let listening = draft.host(host)?.settings(kind).get("ETCD_LISTEN_CLIENT_URLS").map(|urls| Url::list(urls));
    let launch = Launch { client_listeners: listening.unwrap_or_default(), ..member.launch() };
    let has_moved = member.has_left_address;
    let why =
        format!("as the only member{}", if has_moved { format!(", at {}", launch.peer_url) } else { String::new() });
    let db_size = remains(draft, member).and_then(|remains| remains.as_ref().ok()).map_or(0, |remains| remains.size);
    // It has no peer to check against.
    let launch =
        Repair::Launch { launch, db_size, members: [recovery.member].into(), has_moved, check: InitialCheck::Off };
    draft.queue(host, repair(&after, &why, launch));
    draft.flush();

    record::everywhere(draft);
    draft.flush();
    Ok(())
}

fn remember(draft: &mut Draft<'_>, state: &ClusterState, rebuild: Option<&Rebuild>, why: &str) {
    for member in &state.members {
        draft.edit(&member.host.name, |files| {
            files.amend_record(why, |record| record.cluster(state.kind.name).rebuild = rebuild.cloned());
        });
    }
}

/// The survivor as it runs now, whatever the inventory says.
fn staging(draft: &Draft<'_>, member: &MemberState) -> Result<Staging, Refusal> {
    let (facts, layout) = (draft.host(&member.host.name)?, &member.host.layout);
    let Some(user) = facts.service(member.kind).user else {
        return Err(Reason::UnfitHost
            .refuse(format!("{} has the newest data of {}, but no unit", member.host.name, member.kind.name))
            .hint(format!("put {} back", member.runtime.main_path())));
    };
    let in_image = member.runtime.programs().are_in_an_image().then_some(member.version);
    let released = in_image.or(facts.definition(member.kind).release).map(|version| layout.tool(version, Tool::Etcd));
    Ok(Staging {
        kind: member.kind,
        runtime: member.runtime.clone(),
        storage: member.storage(),
        user: if member.gets_own_unit() { user } else { member.user.clone() },
        etcd: released.unwrap_or_else(|| layout.linked_tool(Tool::Etcd)),
        quota_backend_bytes: defrag::quota_in_force(draft, member),
        settings: vital_settings(facts.settings(member.kind)),
    })
}

/// The cluster as the recovery leaves it. The tasks of `apply` then join the other hosts.
fn leave_only(state: &mut ClusterState, recovery: &Recovery, lost: &[String]) {
    lost::forget_outsiders(state, lost);
    (state.lifecycle, state.has_member_list, state.records.rebuild) = (Lifecycle::Live, true, None);
    state.lineage.id = recovery.cluster;
    state.records.evicted.extend(&recovery.evicts);
    state.records.evicted.remove(&recovery.member);
    state.lineage.evicted.clone_from(&state.records.evicted);
    for member in &mut state.members {
        if member.host.name == recovery.survivor {
            let peer = member.peer.take().filter(|_| !member.has_left_address);
            member.become_voter();
            (member.peer, member.held) = (peer, false);
        } else {
            member.become_outsider();
        }
    }
    state.records.regrowing = true;
}
