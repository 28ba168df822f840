//! `recover`: makes the survivor with the newest data the only member, then grows the cluster back.
//!
//! The cluster keeps its ID, so a member that returns learns from the survivor that it was removed.

use std::collections::BTreeSet;

use super::{certificates, check, configure, defrag, install, join, lost, record};
use crate::diagnostic::Diagnostic;
use crate::etcd::Id;
use crate::facts::{Data, Remains};
use crate::host::env_file;
use crate::host::rebuild::{Rebuild, Recovery};
use crate::host::staging::{Staging, vital_settings};
use crate::plan::draft::Draft;
use crate::plan::survey::{Disk, Life, Seat, View};
use crate::plan::{ClusterOp, Launch, Reason, Refusal, Repair};
use crate::units::{bytes, count, list};

/// Beyond the copy itself: the next log file, which etcd allocates as it starts, and room to spare.
const SPARE_ROOM: u64 = 128 << 20;

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    lost::check_names(draft)?;
    let (mut recovered, mut regrowing) = (false, false);
    for view in draft.selected() {
        let begun = match (&view.memory.rebuild, &view.life) {
            (Some(Rebuild::Recover(begun)), _) => Some(begun),
            (_, Life::Lost(refusal)) => return Err(refusal.clone()),
            _ => None,
        };
        if let Some(begun) = begun.filter(|begun| has_forked(draft, &view, begun)) {
            carry_out(draft, &view, begun, false)?;
            recovered = true;
        } else if view.life == Life::Live && view.has_roster && view.memory.regrowing {
            regrowing = true;
        } else if view.has_roster || matches!(view.life, Life::Founding(_)) {
            leave_alone(draft, &view);
        } else {
            let recovery = choose(draft, &view)?;
            carry_out(draft, &view, &recovery, true)?;
            recovered = true;
        }
    }
    let seats = draft.selected().into_iter().flat_map(|view| view.seats);
    let joiners: indexmap::IndexSet<String> =
        seats.filter(|seat| seat.needs_joining() && !seat.held).map(|seat| seat.host.name).collect();
    // In a stage of its own, so that nothing which a joiner lacks can hold up the return of the quorum.
    if recovered && !joiners.is_empty() {
        draft.replan(format!("{} will join afresh, with any old data set aside", list(joiners)));
    } else if regrowing && !joiners.is_empty() {
        for action in
            [check::hosts, install::users, install::releases, certificates::issue, configure::plan, join::plan]
        {
            action(draft)?;
            draft.flush();
        }
    }
    Ok(())
}

fn leave_alone(draft: &mut Draft<'_>, view: &View) {
    let name = view.kind.name;
    let state = if view.has_roster { "has a quorum" } else { "has not been founded" };
    draft.note(
        Diagnostic::new(format!("{name} {state}, so it is left alone"))
            .hint("`etcdform apply` starts and rejoins members, and `etcdform member remove` drops one that is gone"),
    );
    if view.memory.rebuild.is_some() {
        remember(draft, view, None, "the recovery is called off");
    }
    // Which keeps this run's later steps away from it too.
    draft.update_cluster(view, |view| view.spec.managed = false);
}

fn remains<'a>(draft: &Draft<'a>, seat: &Seat) -> Option<&'a Result<Remains, String>> {
    draft.given.facts.disaster.remains.get(&(seat.kind.name, seat.host.name.clone()))
}

/// Whether an earlier run already made the survivor's new data. Until then a recovery can simply begin again.
fn has_forked(draft: &Draft<'_>, view: &View, begun: &Recovery) -> bool {
    let Some(seat) = view.seat(&begun.survivor).filter(|_| !draft.given.request.lost.contains(&begun.survivor)) else {
        return false;
    };
    let stored = remains(draft, seat).and_then(|remains| remains.as_ref().ok()).map(|remains| &remains.roster[..]);
    let listed = view.health.report(begun.member).and_then(|report| report.members.as_deref()).or(stored);
    seat.disk == Disk::Blank || matches!(listed, Some([only]) if only.id == begun.member)
}

struct Candidate<'a> {
    seat: &'a Seat,
    member: Id,
    committed: u64,
    remains: &'a Remains,
}

/// The voters that still have their data, the newest first, and why each other member with data is unfit.
fn candidates<'a>(draft: &Draft<'a>, view: &'a View) -> (Vec<Candidate<'a>>, Vec<String>) {
    let (mut fit, mut unfit) = (Vec::new(), Vec::new());
    for seat in view.seats.iter().filter(|seat| seat.disk == Disk::Current) {
        let (host, Some(member)) = (&seat.host.name, seat.id) else { continue };
        let report = view.health.report(member);
        let votes = |remains: &Remains| match report {
            Some(report) => !report.status.is_learner,
            None => {
                view.memory.members.contains_key(host)
                    || !remains.roster.iter().any(|peer| peer.id == member && peer.is_learner)
            }
        };
        match remains(draft, seat) {
            _ if draft.given.request.lost.contains(host) => unfit.push(format!("{host}: named in --lost")),
            Some(Ok(remains)) if votes(remains) => {
                // A running member knows of commits that it writes down only as it stops.
                let reported = report.map_or(0, |report| report.status.raft_index);
                fit.push(Candidate { seat, member, committed: remains.committed.max(reported), remains });
            }
            Some(Ok(_)) => unfit.push(format!("{host}: it never became a voter")),
            Some(Err(why)) => unfit.push(format!("{host}: {why}")),
            None => unfit.push(format!("{host}: its data folder holds no log")),
        }
    }
    fit.sort_by_key(|candidate| std::cmp::Reverse((candidate.committed, candidate.remains.logged)));
    (fit, unfit)
}

fn choose(draft: &mut Draft<'_>, view: &View) -> Result<Recovery, Refusal> {
    let name = view.kind.name;
    let (fit, unfit) = candidates(draft, view);
    let Some(best) = fit.first() else {
        return Err(Reason::NoQuorum
            .refuse(format!("no member of {name} that answers has data to recover from"))
            .details(unfit)
            .hint("bring a member back, or run `etcdform restore` with a backup"));
    };
    // Once a recovery has stopped the members, only a recovery starts them again.
    if view.memory.rebuild.is_none() {
        require_majority_gone(view, &fit, best.remains)?;
    }
    let gone = lost::require_named(draft, view, "recovering")?;
    let host = &best.seat.host.name;
    best.seat.problem.clone().map_or(Ok(()), Err)?;
    let needed = best.remains.size.saturating_add(SPARE_ROOM);
    if let Some(free) = draft.host(host)?.free.get(&best.seat.member.data_dir).filter(|free| **free < needed) {
        return Err(Reason::UnfitHost
            .refuse(format!("{} on {host} has {} free", best.seat.member.data_dir, bytes(*free)))
            .detail(format!("a recovery works on a copy of the data, and needs {}", bytes(needed)))
            .hint("free some space"));
    }

    let reach = |candidate: &Candidate<'_>| {
        format!("{}: its log is committed up to entry {}", candidate.seat.host.name, candidate.committed)
    };
    let doubtful = usize::try_from(best.remains.logged.saturating_sub(best.committed)).unwrap_or(usize::MAX);
    draft.warn(
        Diagnostic::new(format!("{name} is rebuilt from {host}, and any write that did not reach it is lost"))
            .details(fit.iter().map(reach).chain(unfit))
            .details((doubtful > 0).then(|| {
                format!(
                    "also lost: the end of its log, which is not known to be committed: {}",
                    count(doubtful, "record")
                )
            }))
            .detail("every member's data is kept in its data folder, as set-aside-DATE")
            .hint("afterwards restart every API server, whose cache may be ahead of the recovered data"),
    );
    if !gone.is_empty() {
        draft.warn(lost::must_stay_off(
            &gone,
            &format!("a majority that returns and cannot reach {host} serves the old data"),
        ));
    }
    let mut evicts: BTreeSet<Id> = view.seats.iter().filter_map(|seat| seat.id).collect();
    evicts.extend(view.health.last_known_roster().unwrap_or_default().iter().map(|peer| peer.id));
    for Candidate { remains, .. } in &fit {
        evicts.extend(remains.roster.iter().map(|peer| peer.id).chain(remains.earlier_members.iter().copied()));
    }
    if let Some(Rebuild::Recover(begun)) = &view.memory.rebuild {
        evicts.extend(begun.evicts.iter().copied().chain([begun.member]));
    }
    evicts.remove(&best.member);
    Ok(Recovery {
        again: format!("etcdform recover{}", lost::options(draft)),
        cluster: view.lineage.id,
        survivor: host.clone(),
        member: best.member,
        evicts,
    })
}

/// Members that are only stopped, or only cut off from each other, make a quorum again without any loss.
fn require_majority_gone(view: &View, fit: &[Candidate<'_>], best: &Remains) -> Result<(), Refusal> {
    let voters = match view.health.last_known_roster() {
        Some(roster) => roster.iter().filter(|peer| !peer.is_learner).count(),
        None if view.memory.members.is_empty() => best.roster.iter().filter(|peer| !peer.is_learner).count(),
        None => view.memory.members.len(),
    };
    let unreached = view.seats.iter().filter(|seat| seat.disk == Disk::Unknown && seat.votes);
    let running = unreached.filter(|seat| seat.id.is_some_and(|id| view.health.report(id).is_some()));
    let left: Vec<&String> = fit.iter().map(|fit| fit.seat).chain(running).map(|seat| &seat.host.name).collect();
    if left.len() * 2 <= voters {
        return Ok(());
    }
    Err(Reason::Quorum
        .refuse(format!("{} needs no recovery: a majority still has its data", view.kind.name))
        .detail(format!("{} of {} are left: {}", left.len(), count(voters, "member"), list(left)))
        .hint("`etcdform apply` starts them, and `etcdform doctor` shows what keeps them apart; name any whose data is damaged in --lost"))
}

fn carry_out(draft: &mut Draft<'_>, view: &View, recovery: &Recovery, fork: bool) -> Result<(), Refusal> {
    let (kind, host) = (view.kind, &recovery.survivor);
    let missing = || Reason::Unreachable.refuse(format!("the recovery of {} needs {host}", kind.name));
    let seat = view.seat(host).ok_or_else(missing)?;
    let facts = draft.host(host)?.clone();
    let staging = staging(draft, seat)?;
    let repair = |view: &View, why: &str, repair| view.change(host, why, ClusterOp::Repair(repair));
    let intent = Rebuild::Recover(recovery.clone());

    draft.flush();
    if fork {
        let edits = draft.capture(host, |files| {
            files.amend_record("the recovery", |record| record.cluster(kind.name).rebuild = Some(intent.clone()));
            files.set_enabled(kind, false);
        });
        draft.queue(host, repair(view, "the survivor", Repair::Halt { edits, spare_quorum: true }));
        draft.flush();
    }
    remember(draft, view, Some(&intent), "the recovery");
    for other in view.seats.iter().filter(|other| other.host.name != *host) {
        lost::halt(draft, view, &other.host.name, "it is no longer a member");
    }
    draft.flush();

    draft.update_cluster(view, |view| leave_only(view, recovery));
    let after = draft.current(view);
    if fork {
        draft.queue(
            host,
            repair(&after, "a copy of its data, with it as the only member", Repair::Fork(staging.clone())),
        );
    }
    if fork || facts.service(kind).data == Data::None {
        draft.queue(host, repair(&after, "the old data is set aside", Repair::Swap(staging)));
    }
    draft.edit(host, |files| files.set_enabled(kind, true));
    // It starts with the files that it has. A change of settings is the business of `apply`.
    let listening = facts.environment(kind).get("ETCD_LISTEN_CLIENT_URLS").map(|urls| env_file::addresses(urls));
    let launch = Launch { client_listeners: listening.unwrap_or_default(), ..seat.launch() };
    let db_size = remains(draft, seat).and_then(|remains| remains.as_ref().ok()).map_or(0, |remains| remains.size);
    draft.queue(host, repair(&after, "as the only member", Repair::Launch { launch, db_size }));
    draft.flush();

    record::everywhere(draft);
    draft.flush();
    Ok(())
}

fn remember(draft: &mut Draft<'_>, view: &View, rebuild: Option<&Rebuild>, why: &str) {
    for seat in &view.seats {
        draft.edit(&seat.host.name, |files| {
            files.amend_record(why, |record| record.cluster(view.kind.name).rebuild = rebuild.cloned());
        });
    }
}

/// The survivor as it runs now, whatever the inventory says.
fn staging(draft: &Draft<'_>, seat: &Seat) -> Result<Staging, Refusal> {
    let (facts, layout) = (draft.host(&seat.host.name)?, &seat.host.layout);
    let Some(user) = facts.service(seat.kind).user else {
        return Err(Reason::UnfitHost
            .refuse(format!("{} has the newest data of {}, but no unit", seat.host.name, seat.kind.name))
            .hint(format!("put {} back", seat.kind.unit_file())));
    };
    let released = facts.unit_release(seat.kind).map(|version| layout.tool(version, "etcd"));
    Ok(Staging {
        kind: seat.kind,
        storage: seat.storage(),
        user,
        etcd: released.unwrap_or_else(|| format!("{}/etcd", layout.bin_dir)),
        quota_backend_bytes: defrag::quota_in_force(draft, seat),
        settings: vital_settings(facts.environment(seat.kind)),
    })
}

/// The cluster as the recovery leaves it.
fn leave_only(view: &mut View, recovery: &Recovery) {
    lost::forget_outsiders(view);
    (view.life, view.has_roster, view.memory.rebuild) = (Life::Live, true, None);
    view.lineage.id = recovery.cluster;
    view.lineage.evicted.extend(&recovery.evicts);
    for seat in &mut view.seats {
        if seat.host.name == recovery.survivor {
            let peer = seat.peer.take();
            seat.become_voter();
            (seat.peer, seat.held) = (peer, false);
        } else {
            seat.become_outsider();
        }
    }
    view.memory.regrowing = true;
}
