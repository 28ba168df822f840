//! Adds members as learners, one at a time. A member that lost its data is removed first.

use super::{configure, ports, remove};
use crate::diagnostic::Diagnostic;
use crate::plan::draft::Draft;
use crate::plan::survey::{Disk, Life, Pulse, Seat, View};
use crate::plan::{ClusterOp, Reason, Refusal};
use crate::units::list;

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let mut growing: Vec<View> = Vec::new();
    for view in draft.clusters()?.into_iter().filter(|view| view.life == Life::Live) {
        let joiners = joiners(draft, &view);
        if joiners.is_empty() {
            continue;
        }
        if !view.has_roster {
            return without_quorum(draft, &view, &joiners);
        }
        growing.push(view);
    }
    ports::check(draft, &growing);
    for view in &growing {
        for seat in joiners(draft, view) {
            // A member that comes back empty has forgotten its votes, so it must not keep its ID.
            let forgetful = seat.disk != Disk::Current && seat.peer.as_ref().is_some_and(|peer| peer.has_started());
            if forgetful || seat.old_peer_url().is_some() {
                remove::seat(
                    draft,
                    view,
                    &seat,
                    if forgetful { "its data is gone" } else { "its address changed while it was joining" },
                )?;
            }
        }
    }
    draft.flush();
    growing.iter().try_for_each(|view| add(draft, &draft.current(view)))
}

/// Those that the cluster is already waiting for come first.
fn joiners(draft: &mut Draft<'_>, view: &View) -> Vec<Seat> {
    let mut joiners = draft.reachable_seats(view);
    joiners.retain(|seat| seat.needs_joining() && !seat.held);
    joiners.sort_by_key(|seat| (!seat.votes, seat.peer.is_none()));
    joiners
}

fn without_quorum(draft: &mut Draft<'_>, view: &View, joiners: &[Seat]) -> Result<(), Refusal> {
    let (cluster, hosts, quorum) = (view.kind.name, list(joiners.iter().map(|seat| &seat.host.name)), view.quorum());
    if quorum.holds() {
        draft.replan(format!("{hosts} can join {cluster} once it is serving and its member list can be read"));
        return Ok(());
    }
    let problem = Diagnostic::new(format!("{hosts} cannot join {cluster}, which has no quorum"))
        .detail(quorum.summary())
        .hint("bring a majority back; if it is gone for good, run `etcdform recover`");
    Err(Reason::NoQuorum.because(view.minding_holds(problem)))
}

fn add(draft: &mut Draft<'_>, view: &View) -> Result<(), Refusal> {
    let cluster = view.kind.name;
    for seat in joiners(draft, view) {
        let host = &seat.host.name;
        configure::require_configured(draft, view, &seat)?;
        if seat.peer.is_none() {
            require_room(&draft.current(view), host)?;
        }
        let displaces = seat.disk == Disk::Superseded && seat.pulse != Pulse::Down;
        let aside = match seat.disk {
            _ if displaces => "; its old member is stopped, and that data is set aside",
            Disk::Superseded => "; its old data is set aside",
            _ => "",
        };
        let why = format!("as {}, with etcd {} at {}{aside}", seat.name, seat.version, seat.addresses.peer_url);
        let join = ClusterOp::Join { launch: seat.launch(), blank: seat.disk != Disk::Current, displaces };
        draft.queue(cluster, view.change(host, why, join));
        draft.update_seat(&seat, Seat::become_voter);
    }
    Ok(())
}

/// etcd adds no member while a voter is down or another learner is waiting.
fn require_room(view: &View, host: &str) -> Result<(), Refusal> {
    let (cluster, quorum) = (view.kind.name, view.quorum());
    if let Some(down) = quorum.down().first() {
        let hint = match view.seat(down) {
            Some(seat) if seat.held => format!("run `etcdform member start {down}` first"),
            Some(_) => format!("repair {down}, or run `etcdform member remove {down}`"),
            None => format!("{down} is not in the inventory: `etcdform apply --prune` removes it first"),
        };
        return Err(Reason::Quorum
            .refuse(format!("{host} cannot join {cluster} while a member is down"))
            .detail(quorum.summary())
            .hint(hint));
    }
    let seated = view.seats.iter().filter(|seat| seat.is_learner()).map(|seat| seat.host.name.clone());
    match view.strays.iter().filter(|stray| stray.peer.is_learner).map(|stray| stray.label()).chain(seated).next() {
        Some(learner) => Err(Reason::Quorum
            .refuse(format!("{host} cannot join {cluster} while {learner} is a learner"))
            .hint(format!("run `etcdform member remove {learner}`"))),
        None => Ok(()),
    }
}
