//! Takes members out of a cluster, and clears up the hosts that they leave.

use super::{backup_policy, clients, snapshot};
use crate::diagnostic::{self, Diagnostic};
use crate::etcd::Peer;
use crate::host::edit::Edit;
use crate::host::env_file;
use crate::host::paths::{self, Role, Storage};
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::survey::{Disk, Life, Seat, Stray, View};
use crate::plan::{ClusterOp, Reason, Refusal};
use crate::spec::{Host, KINDS, Kind};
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
    for view in draft.clusters()?.iter().filter(|view| view.life == Life::Live) {
        let strays: Vec<&Stray> = view.strays.iter().filter(|stray| draft.concerns(&stray.label())).collect();
        if !draft.given.request.prune {
            if !strays.is_empty() {
                let message = format!(
                    "{} has members that the inventory does not: {}",
                    view.kind.name,
                    list(strays.iter().map(|stray| stray.label()))
                );
                draft.warn(Diagnostic::new(message).hint("`etcdform apply --prune` removes them"));
            }
            continue;
        }
        strays.into_iter().try_for_each(|stray| self::stray(draft, view, stray))?;
        // A run that was killed may have removed a member without clearing up after it.
        let former = view.memory.members.keys().filter(|host| view.has_roster && view.seat(host).is_none());
        for host in former.filter(|host| draft.concerns(host)).collect::<Vec<_>>() {
            retire(draft, view, host);
        }
    }
    Ok(())
}

/// `member remove`
pub fn subject(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let name = draft.given.request.subject.clone().unwrap_or_default();
    let views = draft.live_clusters()?;
    let is_named = |stray: &&Stray| {
        let at = |url: &String| *url == name || env_file::address(url).is_some_and(|(host, _)| host == name);
        stray.label() == name || stray.peer.name == name || stray.peer.peer_urls.iter().any(at)
    };
    let knows = |view: &View| {
        view.seat(&name).is_some()
            || view.strays.iter().any(|stray| is_named(&stray))
            || view.memory.members.contains_key(&name)
            || view.memory.removed.contains(&name)
    };
    if !views.iter().any(knows) {
        return Err(no_such_member(&views, &name));
    }
    for view in &views {
        require_roster(view, &name)?;
        match view.seat(&name) {
            Some(seat) => {
                require_identified(view, seat)?;
                seat.peer.iter().try_for_each(|peer| clients::require_not_stranded(draft, view, peer))?;
                self::seat(draft, view, seat, "asked for")?;
                draft.note(
                    Diagnostic::new(format!("{name} is still in the inventory"))
                        .hint("take it out, or the next `etcdform apply` joins it again"),
                );
            }
            None => view.strays.iter().filter(is_named).try_for_each(|stray| self::stray(draft, view, stray))?,
        }
        retire(draft, view, &name);
    }
    Ok(())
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
        }
    }
    Ok(())
}

pub fn subject_seat(draft: &Draft<'_>, view: &View) -> Result<Seat, Refusal> {
    let name = draft.given.request.subject.as_deref().unwrap_or_default();
    view.seat(name).cloned().ok_or_else(|| no_such_member(std::slice::from_ref(view), name))
}

fn no_such_member(views: &[View], name: &str) -> Refusal {
    let hosts: Vec<&str> =
        views.iter().take(1).flat_map(|view| &view.seats).map(|seat| seat.host.name.as_str()).collect();
    let hint = diagnostic::nearest(name, hosts.iter().copied())
        .map_or(format!("the members are {}", list(&hosts)), |near| format!("did you mean {near}?"));
    Reason::Usage.refuse(format!("{name} is not a host in the inventory's etcd group")).hint(hint)
}

fn require_roster(view: &View, host: &str) -> Result<(), Refusal> {
    if view.has_roster {
        return Ok(());
    }
    Err(Reason::NoQuorum
        .refuse(format!("{host} cannot be removed from {}, which has no quorum", view.kind.name))
        .detail(view.quorum().summary())
        .hint("bring a majority back; if it is gone for good, run `etcdform recover`"))
}

/// A host that does not answer, and matches no member, might be any of the strays.
fn require_identified(view: &View, seat: &Seat) -> Result<(), Refusal> {
    let placed = seat.member.listen.is_some() || seat.member.advertise.is_some() || seat.member.peer_url.is_some();
    let strays: Vec<&Stray> = view.strays.iter().filter(|stray| stray.host.is_none()).collect();
    if seat.disk != Disk::Unknown || seat.peer.is_some() || placed || strays.is_empty() {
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
    clients::require_not_stranded(draft, view, &stray.peer)?;
    member(draft, view, &stray.peer, &stray.label(), "it is not in the inventory")?;
    draft.update_cluster(view, |view| view.strays.retain(|other| other.peer.id != stray.peer.id));
    if stray.peer.has_started() {
        retire(draft, view, &stray.label());
    }
    Ok(())
}

fn member(draft: &mut Draft<'_>, view: &View, peer: &Peer, label: &str, why: &str) -> Result<(), Refusal> {
    if !peer.is_learner {
        draft.current(view).quorum().may_remove(label).map_err(|cost| Reason::Quorum.because(cost))?;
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

/// Takes a cluster's unit off a host that no longer has a member in it. With the last go the host's keys.
fn retire(draft: &mut Draft<'_>, view: &View, name: &str) {
    if !draft.first_time(format!("retire {} {name}", view.kind.name)) {
        return;
    }
    let was_member = draft.current(view).memory.members.contains_key(name) || !view.memory.removed.contains(name);
    draft.update_cluster(view, |view| {
        view.memory.members.remove(name);
        view.memory.removed.insert(name.to_owned());
    });
    let spec = draft.given.spec;
    // The name may by now lead to some other machine, so its data must be this cluster's.
    let is_ours = |host: &&Host| {
        draft.hosts.get(name).is_some_and(|facts| {
            let owner = facts.service(view.kind).data.owner();
            let recorded = facts.record.as_ref().is_some_and(|record| record.installation == draft.survey.installation);
            owner.map_or(recorded || host.is_member, |owner| {
                owner.cluster == view.lineage.id || view.memory.superseded.contains(&owner.cluster)
            })
        })
    };
    let Some(host) = spec.host(name).filter(is_ours) else {
        if was_member && spec.certificates.managed && spec.certificates.ca_dir.is_none() {
            let message =
                format!("{name} could not be cleared up, so it still holds the CA key and its own certificates");
            draft.warn(
                Diagnostic::new(message).hint("wipe it; if it may be in other hands, run `etcdform certs rotate --ca`"),
            );
        }
        return;
    };
    let storage = view.spec.member(name).or(view.spec.members.first()).map(Storage::of);
    draft.edit(name, |files| {
        storage.iter().for_each(|storage| take_down(files, view.kind, storage, false));
        if files.facts.record.is_some() {
            files.amend_record("it is no longer a member", |record| {
                let cluster = record.cluster(view.kind.name);
                (cluster.members, cluster.held) = Default::default();
            });
        }
        if spec.certificates.managed && KINDS.iter().all(|kind| !files.facts.hosts(kind)) {
            let layout = &host.layout;
            let leaves = Role::ALL
                .into_iter()
                .filter(|role| *role != Role::Node || !host.is_client)
                .map(|role| layout.leaf(role, name));
            let pairs = leaves.chain([layout.next_ca()]).flat_map(|pair| [pair.key, pair.certificate]);
            pairs.chain([layout.ca().key]).for_each(|path| files.delete(&path, "it is no longer a member"));
        }
    });
    draft.flush();
}

/// Stops a unit that is in no serving cluster, removes its files, and sets its data aside or, with `purge`, deletes it.
pub fn take_down(files: &mut Files<'_>, kind: &'static Kind, storage: &Storage, purge: bool) {
    backup_policy::remove(files, kind, "it is in no cluster");
    if files.facts.has(&kind.unit_file()) {
        files.push(Edit::Halt(kind.unit()), "it is in no cluster");
        files.set_enabled(kind, false);
    }
    if purge && files.facts.has(&storage.data_dir) {
        files.push(Edit::Purge(storage.clone()), "its data, and any that was set aside, is gone for good");
    } else if files.facts.files.remove(&storage.member_dir()).is_some() {
        files.push(Edit::SetAside(storage.clone()), "kept there as set-aside-DATE");
    }
    for path in [kind.env_file(), kind.unit_file()] {
        files.delete(&paths::previous(&path), "it is in no cluster");
        files.delete(&path, "it is in no cluster");
    }
    files.delete(&kind.bootstrap_file(), "it is in no cluster");
    files.facts.services.remove(kind.name);
}
