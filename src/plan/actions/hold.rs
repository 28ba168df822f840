//! `member stop` and `member start`.

use super::roll::{self, Turn};
use crate::diagnostic::Diagnostic;
use crate::host::service;
use crate::plan::draft::Draft;
use crate::plan::survey::{Life, Pulse, Seat, View};
use crate::plan::{Change, ClusterOp, Command, Op, Reason, Refusal, render};

/// The named host's seat in a cluster, which must answer and have its data.
fn subject(draft: &Draft<'_>, view: &View) -> Result<Seat, Refusal> {
    let seat = super::remove::subject_seat(draft, view)?;
    let (host, cluster) = (&seat.host.name, view.kind.name);
    draft.host(host)?;
    if seat.is_established() {
        return Ok(seat);
    }
    Err(match seat.problem.clone() {
        Some(problem) => problem,
        // `apply` leaves a held member alone, so it is no way out.
        None if seat.held => Reason::Mismatch
            .refuse(format!("{host} no longer has a member's data for {cluster} in {}", seat.member.data_dir))
            .hint(format!("put it back, or run `etcdform member replace {host}`")),
        None => Reason::Mismatch.refuse(format!("{host} has not joined {cluster}")).hint("run `etcdform apply`"),
    })
}

pub fn stop(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    super::check::require_no_unlisted_cluster(draft)?;
    let allow_downtime = draft.given.request.allow_downtime;
    for view in draft.live_clusters()? {
        let seat = subject(draft, &view)?;
        let host = &seat.host.name;
        let is_done = seat.held && !draft.host(host)?.service(view.kind).enabled;
        let Some(member) = seat.id.filter(|_| !is_done) else { continue };
        if seat.pulse != Pulse::Down && !allow_downtime {
            view.quorum()
                .may_stop(host, "stopping")
                .map_err(|cost| Reason::Quorum.because(view.minding_holds(cost)))?;
        }
        let edits = draft.capture(host, |files| {
            files.amend_record("the hold", |record| record.cluster(view.kind.name).held = true);
            files.set_enabled(view.kind, false);
        });
        let why = format!("held down until `etcdform member start {host}`");
        draft.queue(host, view.change(host, why, ClusterOp::Stop { member, edits, allow_downtime }));
    }
    Ok(())
}

/// The clusters in which the host has a member to start. `apply` may be waiting for those to found or join the rest.
fn startable(draft: &Draft<'_>) -> Result<Vec<(View, Seat)>, Refusal> {
    let has_member = |view: &View| {
        let seat = draft.given.request.subject.as_deref().and_then(|host| view.seat(host));
        view.life == Life::Live && seat.is_some_and(|seat| seat.held || !seat.needs_joining())
    };
    let mut views = draft.clusters()?;
    views.retain(has_member);
    let views = if views.is_empty() { draft.live_clusters()? } else { views };
    let several = views.len() > 1;
    let seated = |view: View| match subject(draft, &view) {
        Ok(seat) => Ok((view, seat)),
        Err(refusal) if several && refusal.reason == Reason::Mismatch => {
            Err(refusal.detail("--cluster starts the other member alone"))
        }
        Err(refusal) => Err(refusal),
    };
    views.into_iter().map(seated).collect()
}

pub fn start(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    for (view, seat) in startable(draft)? {
        seat.problem.clone().map_or(Ok(()), Err)?;
        let (host, cluster) = (&seat.host.name, view.kind.name);
        let can_serve = has_enough_company(&view, &seat);
        if seat.pulse == Pulse::Down && can_serve {
            start_and_wait(draft, &view, seat)?;
            continue;
        }
        draft.edit(host, |files| {
            files.set_enabled(view.kind, true);
            files.amend_record("the hold ends", |record| record.cluster(cluster).held = false);
        });
        if seat.pulse == Pulse::Down {
            let command = Command { action: "start", target: cluster.into(), script: service::start(view.kind) };
            draft.queue(host, Change { host: host.clone(), why: "asked for".into(), op: Op::Command(command) });
        }
        if !can_serve {
            let message = format!("{cluster} serves again only once a majority of its members is started");
            draft.warn(Diagnostic::new(message).hint("run `etcdform member start` for the others"));
        } else if seat.pulse == Pulse::Silent {
            let message = format!("{cluster} runs on {host} but is not serving yet");
            draft.leave_undone(Diagnostic::new(message).hint("`etcdform status --wait` waits for it"));
        }
    }
    Ok(())
}

/// Whether a majority may be running once this member is. After a full stop, someone has to go first.
fn has_enough_company(view: &View, seat: &Seat) -> bool {
    let stopped = |other: &&Seat| other.votes && other.pulse == Pulse::Down && other.host.name != seat.host.name;
    let quorum = view.quorum();
    quorum.voters.len().saturating_sub(view.seats.iter().filter(stopped).count()) >= quorum.needed()
}

fn start_and_wait(draft: &mut Draft<'_>, view: &View, seat: Seat) -> Result<(), Refusal> {
    // If `apply` gave it a new address while it was held, the cluster has yet to be told.
    let facts = draft.host(&seat.host.name)?;
    let moved = seat.old_peer_url().map(|_| render::member_files(draft.given, &seat, facts)).transpose()?;
    let files = moved.filter(|files| facts.text(&view.kind.env_file()) == Some(&files.env));
    let moves = files.is_some();
    roll::roll(draft, view, vec![Turn { seat, why: "asked for".into(), files }])?;
    if moves {
        super::record::everywhere(draft);
        draft.flush();
    }
    Ok(())
}
