//! Takes members out of a cluster.

use super::{clients, retire, snapshot};
use crate::diagnostic::{self, Diagnostic};
use crate::etcd::Peer;
use crate::facts::HostFacts;
use crate::host::env_file;
use crate::plan::draft::Draft;
use crate::plan::survey::{Disk, Life, Seat, Stray, View};
use crate::plan::{ClusterOp, Reason, Refusal};
use crate::spec::KINDS;
use crate::units::list;

/// Before anyone joins: the dead must go first, since etcd adds no member while one is down.
pub fn prune_dead(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    for view in draft.clusters()?.iter().filter(|view| view.has_roster) {
        for stray in view.strays.iter().filter(|stray| !stray.serving) {
            // A learner that never came up is what an abandoned join leaves, and it blocks every other.
            let leftover = stray.peer.is_learner
                && !stray.answers
                && view.seats.iter().all(|seat| seat.disk != Disk::Unknown || seat.peer.is_some());
            if (leftover || draft.given.request.prune) && draft.concerns(&stray.label()) {
                self::stray(draft, view, stray)?;
            }
        }
    }
    Ok(())
}

pub fn prune(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let views = draft.clusters()?;
    if draft.given.request.prune && !views.is_empty() {
        require_something_to_prune(draft)?;
    }
    for view in views.iter().filter(|view| view.life == Life::Live) {
        let cluster = view.kind.name;
        let strays: Vec<&Stray> = view.strays.iter().filter(|stray| draft.concerns(&stray.label())).collect();
        let labels = list(strays.iter().map(|stray| stray.label()));
        if !draft.given.request.prune {
            if !strays.is_empty() {
                let message = format!("{cluster} has members that the inventory does not: {labels}");
                draft.warn(Diagnostic::new(message).hint("`etcdform apply --prune` removes them"));
            }
            continue;
        }
        // Otherwise a move to hosts that turn out not to answer would shrink the cluster to those that do.
        let awaited: Vec<&String> = view.seats.iter().filter(|seat| !seat.votes).map(|seat| &seat.host.name).collect();
        if !strays.is_empty() && !awaited.is_empty() {
            draft.leave_undone(
                Diagnostic::new(format!("{cluster} keeps {labels} until {} can join", list(awaited)))
                    .hint("run it again then; `etcdform member remove HOST` does not wait"),
            );
            continue;
        }
        strays.into_iter().try_for_each(|stray| self::stray(draft, view, stray))?;
        // A run that was killed may have removed a member without clearing up after it.
        let former = view.memory.members.keys().filter(|host| view.has_roster && view.seat(host).is_none());
        for host in former.filter(|host| draft.concerns(host)).collect::<Vec<_>>() {
            retire::host(draft, view, host);
        }
    }
    Ok(())
}

/// When every host was swapped at once and no client host remembers, `--prune` is the only sign of the old cluster.
fn require_something_to_prune(draft: &Draft<'_>) -> Result<(), Refusal> {
    let facts = draft.given.facts;
    let is_untouched = |host: &HostFacts| host.record.is_none() && KINDS.iter().all(|kind| !host.hosts(kind));
    if draft.given.request.new_cluster || facts.assumed || !facts.hosts.values().all(is_untouched) {
        return Ok(());
    }
    Err(Reason::Remembered
        .refuse("--prune expects a running cluster, but every host in the inventory is blank")
        .detail(
            "to move a cluster to new hosts, list both old and new and apply; then drop the old and apply with --prune",
        )
        .hint("to found an empty cluster here, leave out --prune"))
}

/// `member remove`
pub fn subject(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    super::check::require_no_unlisted_cluster(draft)?;
    let name = subject_name(draft)?;
    let views = draft.live_clusters()?;
    let knows = |view: &View| {
        view.seat(name).is_some()
            || view.strays.iter().any(|stray| goes_by(view, stray, name))
            || view.memory.members.contains_key(name)
            || view.memory.removed.contains(name)
    };
    if !views.iter().any(knows) {
        return Err(no_such_member(views.first(), name));
    }
    for view in &views {
        require_roster(view, name)?;
        if let Some(seat) = view.seat(name) {
            require_identified(view, seat)?;
            seat.peer.iter().try_for_each(|peer| clients::require_not_stranded(draft, view, peer, name))?;
            self::seat(draft, view, seat, "asked for")?;
            draft.note(
                Diagnostic::new(format!("{name} is still in the inventory"))
                    .hint("take it out, or the next `etcdform apply` joins it again"),
            );
        } else {
            let mut named = view.strays.iter().filter(|stray| goes_by(view, stray, name));
            named.try_for_each(|stray| self::stray(draft, view, stray))?;
        }
        if draft.given.spec.host(name).is_some() || view.memory.members.contains_key(name) {
            retire::host(draft, view, name);
        } else {
            retire::forget(draft, view, name);
        }
    }
    Ok(())
}

/// A member outside the inventory can be named by its host, its member name, its address or its peer URL.
fn goes_by(view: &View, stray: &Stray, name: &str) -> bool {
    let at = |url: &String| url == name || env_file::address(url).is_some_and(|(host, _)| host == name);
    stray.label() == name
        || stray.peer.name.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest == view.kind.member_suffix)
        || stray.peer.peer_urls.iter().any(at)
}

/// The first half of `member replace`. The join that follows sets the data aside.
pub fn discard(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    for view in draft.live_clusters()? {
        let seat = subject_seat(draft, &view)?;
        require_roster(&view, &seat.host.name)?;
        require_identified(&view, &seat)?;
        let first_seen = draft.given.baseline.clusters.get(view.kind.name).map(|facts| facts.health(&view.lineage));
        let is_old = |peer: &Peer| {
            first_seen
                .as_ref()
                .and_then(|health| health.roster())
                .is_none_or(|roster| roster.iter().any(|old| old.id == peer.id))
        };
        if seat.peer.as_ref().is_none_or(is_old) {
            self::seat(draft, &view, &seat, "it is being replaced")?;
            draft.update_seat(&seat, |seat| seat.held = false);
            if seat.disk == Disk::Unknown {
                retire::host(draft, &view, &seat.host.name);
                let message = format!("{} leaves now, and can join again only once it answers", seat.host.name);
                draft.note(Diagnostic::new(message).hint("run `etcdform apply` then"));
            }
        }
    }
    Ok(())
}

/// The host that a `member` command names.
fn subject_name<'a>(draft: &Draft<'a>) -> Result<&'a str, Refusal> {
    let name = draft.given.request.subject.as_deref().unwrap_or_default();
    if name.is_empty() {
        return Err(Reason::Usage.refuse("no host is named").hint("this action belongs to `etcdform member ... HOST`"));
    }
    if !draft.allows(name) {
        return Err(Reason::Usage.refuse(format!("the limit leaves out {name}")).hint("run it without --limit"));
    }
    Ok(name)
}

pub fn subject_seat(draft: &Draft<'_>, view: &View) -> Result<Seat, Refusal> {
    let name = subject_name(draft)?;
    view.seat(name).cloned().ok_or_else(|| no_such_member(Some(view), name))
}

fn no_such_member(view: Option<&View>, name: &str) -> Refusal {
    let seats = view.map(|view| &view.seats[..]).unwrap_or_default();
    let hosts: Vec<&str> = seats.iter().map(|seat| seat.host.name.as_str()).collect();
    let runs_it = seats.iter().find(|seat| seat.name == name || seat.addresses.listen == name);
    let hint = match runs_it.map(|seat| seat.host.name.as_str()).or(diagnostic::nearest(name, hosts.iter().copied())) {
        Some(near) => format!("did you mean {near}?"),
        None => format!("the members are {}", list(&hosts)),
    };
    Reason::Usage.refuse(format!("{name} is not a host in the inventory's etcd group")).hint(hint)
}

fn require_roster(view: &View, host: &str) -> Result<(), Refusal> {
    if view.has_roster {
        return Ok(());
    }
    Err(Reason::NoQuorum.because(
        view.minding_holds(
            Diagnostic::new(format!("{host} cannot be removed from {}, which has no quorum", view.kind.name))
                .detail(view.quorum().summary())
                .hint("bring a majority back; if it is gone for good, run `etcdform recover`"),
        ),
    ))
}

/// A host that does not answer, and matches no member, might be any of the strays.
fn require_identified(view: &View, seat: &Seat) -> Result<(), Refusal> {
    let strays: Vec<&Stray> = view.strays.iter().filter(|stray| stray.host.is_none()).collect();
    if seat.disk != Disk::Unknown || seat.peer.is_some() || seat.is_placed() || strays.is_empty() {
        return Ok(());
    }
    Err(Reason::Unreachable
        .refuse(format!(
            "{} does not answer, so it is not known which member of {} it runs",
            seat.host.name, view.kind.name
        ))
        .details(
            strays.iter().map(|stray| format!("it might be {} at {}", stray.peer.label(), list(&stray.peer.peer_urls))),
        )
        .hint("give that host its `ip` in the inventory"))
}

/// Removes a seat's member, if it has one, and leaves the host's files alone.
pub fn seat(draft: &mut Draft<'_>, view: &View, seat: &Seat, why: &str) -> Result<(), Refusal> {
    seat.peer.iter().try_for_each(|peer| member(draft, view, peer, &seat.host.name, why))?;
    draft.update_seat(seat, Seat::become_outsider);
    Ok(())
}

fn stray(draft: &mut Draft<'_>, view: &View, stray: &Stray) -> Result<(), Refusal> {
    if draft.given.request.subject.is_none() {
        view.seats.iter().try_for_each(|seat| require_identified(view, seat))?;
    }
    clients::require_not_stranded(draft, view, &stray.peer, &stray.label())?;
    member(draft, view, &stray.peer, &stray.label(), "it is not in the inventory")?;
    draft.update_cluster(view, |view| view.strays.retain(|other| other.peer.id != stray.peer.id));
    match &stray.host {
        Some(host) => retire::host(draft, view, host),
        None if stray.peer.has_started() => {
            // By its address, so that the two clusters' members on one machine give one warning.
            let address = stray.peer.peer_urls.first().and_then(|url| env_file::address(url));
            retire::warn_not_cleared(draft, &address.map_or(stray.label(), |(address, _)| address));
        }
        None => {}
    }
    Ok(())
}

fn member(draft: &mut Draft<'_>, view: &View, peer: &Peer, label: &str, why: &str) -> Result<(), Refusal> {
    if !peer.is_learner {
        let view = &draft.current(view);
        view.quorum().may_remove(label).map_err(|cost| Reason::Quorum.because(view.minding_holds(cost)))?;
        snapshot::before(draft, view, "a member is removed", Some(label))?;
    }
    let runs_there = draft.hosts.get(label).map(|facts| facts.service(view.kind)).is_some_and(|service| {
        service.process.is_some() && service.data.owner().is_none_or(|owner| owner.member == peer.id)
    });
    draft.flush();
    let why = format!("{} ({}): {why}", peer.label(), peer.id);
    draft.queue(label, view.change(label, why, ClusterOp::Remove { member: peer.id, stop: runs_there }));
    draft.flush();
    Ok(())
}
