//! Keeps each host's record in step with what is known.

use super::clients;
use crate::diagnostic::Diagnostic;
use crate::host::record::{ClusterRecord, Whereabouts};
use crate::plan::Refusal;
use crate::plan::draft::Draft;
use crate::plan::survey::{Disk, Life, Pulse, Seat, View};
use crate::spec::Host;

/// Before a host gets a unit, so that the unit is never mistaken for the trace of a lost cluster.
pub fn before_configuring(draft: &mut Draft<'_>, view: &View, seat: &Seat) {
    if seat.disk == Disk::Current {
        return;
    }
    let why = if view.life == Life::Live {
        format!("the ID of {}", view.kind.name)
    } else {
        format!("the founders of {}", view.kind.name)
    };
    draft.edit(&seat.host.name, |files| {
        files.amend_record(&why, |record| {
            let cluster = record.cluster(view.kind.name);
            identify(cluster, view);
            cluster.held = seat.held;
        });
    });
}

fn identify(record: &mut ClusterRecord, view: &View) {
    record.id = Some(view.lineage.id);
    record.superseded.clone_from(&view.memory.superseded);
    record.evicted.clone_from(&view.lineage.evicted);
    (record.rebuild, record.restored_to) = (None, view.memory.restored_to);
    record.regrowing = view.memory.regrowing && view.seats.iter().any(|seat| seat.needs_joining() && !seat.held);
    record.founding = if let Life::Founding(founding) = &view.life { Some(founding.clone()) } else { None };
}

pub fn outcome(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    for view in draft.clusters()?.iter().filter(|view| view.life == Life::Live) {
        // Here, since only the end of a plan shows where every member listens, and no tag skips it.
        clients::require_not_outrun(draft, view)?;
        let (cluster, quorum) = (view.kind.name, view.quorum());
        let silent = view.seats.iter().filter(|seat| seat.is_established() && seat.pulse == Pulse::Silent);
        if !quorum.holds() {
            let problem = Diagnostic::new(format!("{cluster} has no quorum")).detail(quorum.summary());
            draft.leave_undone(view.minding_holds(problem.hint("see `etcdform status`")));
        } else {
            for host in silent.map(|seat| &seat.host.name) {
                draft.warn(
                    Diagnostic::new(format!("{cluster} runs on {host} but is not serving"))
                        .hint("see `etcdform doctor`"),
                );
            }
        }
    }
    everywhere(draft);
    Ok(())
}

/// Client hosts too, so that a cluster is remembered when all its members have been wiped.
pub fn everywhere(draft: &mut Draft<'_>) {
    let views: Vec<View> = draft.selected().into_iter().filter(|view| view.life == Life::Live).collect();
    let retired = draft.survey.retired_cas.clone();
    let is_wanted = |host: &&Host| (host.is_member || host.is_client) && !views.is_empty() && draft.allows(&host.name);
    for host in draft.given.spec.hosts.iter().filter(is_wanted).collect::<Vec<_>>() {
        draft.edit(&host.name, |files| {
            files.amend_record(
                if host.is_member { "the clusters' IDs and members" } else { "the clusters' IDs" },
                |record| {
                    record.retired_cas.clone_from(&retired);
                    for view in &views {
                        let cluster = record.cluster(view.kind.name);
                        identify(cluster, view);
                        if let Some(seat) = view.seat(&host.name) {
                            cluster.held = seat.held;
                            list_members(cluster, view);
                        }
                    }
                },
            );
        });
    }
}

fn list_members(record: &mut ClusterRecord, view: &View) {
    let mut members = view.memory.members.clone();
    for seat in &view.seats {
        let (name, ssh) = (&seat.host.name, &seat.host.ssh);
        if seat.is_established() {
            let peer_url = seat.old_peer_url().unwrap_or_else(|| seat.addresses.peer_url.clone());
            members.insert(
                name.clone(),
                Whereabouts { name: seat.name.clone(), peer_url, ssh_host: ssh.host.clone(), ssh_port: ssh.port },
            );
        } else if view.has_roster && seat.peer.is_none() {
            members.remove(name);
        }
    }
    // A host that the inventory renamed is not one that it dropped.
    members.retain(|host, known| {
        let is_same = |seat: &Seat| {
            let ssh = &seat.host.ssh;
            seat.is_established() && ssh.host == known.ssh_host && ssh.port == known.ssh_port
        };
        view.seat(host).is_some() || !view.seats.iter().any(is_same)
    });
    // A host that was away may still list one that has since been removed.
    let is_listed = |host: &String| {
        view.seat(host).is_some_and(|seat| seat.votes)
            || view.strays.iter().any(|stray| stray.host.as_ref() == Some(host))
    };
    members.retain(|host, _| !view.memory.removed.contains(host) || is_listed(host));
    record.removed = view.memory.removed.iter().filter(|host| !members.contains_key(*host)).cloned().collect();
    record.members = members;
}
