//! `member stop` and `member start`.

use super::roll::{self, PendingRestart};
use super::{api_servers, configure};
use crate::diagnostic::Diagnostic;
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Consequence, render};
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Lifecycle, Liveness, MemberState};

/// The named host's member in a cluster, which must answer and have its data.
fn subject(draft: &Draft<'_>, state: &ClusterState) -> Result<MemberState, Refusal> {
    let member = super::remove::subject_member(draft, state)?;
    let (host, cluster) = (&member.host.name, state.kind.name);
    draft.host(host)?;
    if member.problem.is_none() {
        super::kubeadm::require_manifest(state, &member)?;
    }
    if member.is_established() {
        return Ok(member);
    }
    Err(match member.problem.clone() {
        Some(problem) => problem,
        // `apply` leaves a held member alone, so it is no way out.
        None if member.held => Reason::Mismatch
            .refuse(format!("{host} no longer has a member's data for {cluster} in {}", member.spec.data_dir))
            .hint(format!("put it back, or run `etcdform member replace {host}`")),
        None => Reason::Mismatch.refuse(format!("{host} has not joined {cluster}")).hint("run `etcdform apply`"),
    })
}

pub fn stop(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    super::check::require_no_unlisted_cluster(draft)?;
    let allow_downtime = draft.given.request.allow_downtime;
    for state in draft.live_clusters()? {
        let member = subject(draft, &state)?;
        let host = &member.host.name;
        let is_done = member.held && !draft.host(host)?.service(state.kind).enabled;
        let Some(id) = member.id.filter(|_| !is_done) else { continue };
        match state.quorum().may_stop(host, "stopping").err().filter(|_| member.liveness != Liveness::Down) {
            Some(cost) if !allow_downtime => return Err(Reason::Quorum.because(state.minding_holds(cost))),
            Some(_) => draft.foretell(Consequence::NoQuorum { cluster: state.kind.name }),
            None => {}
        }
        if member.liveness == Liveness::Serving && !allow_downtime {
            api_servers::require_no_dependents(draft, &state, host)?;
        }
        let edits = draft.capture(host, |files| {
            files.amend_record("the hold", |record| record.cluster(state.kind.name).held = true);
            files.set_enabled(state.kind, false);
        });
        let why = format!("held down until `etcdform member start {host}`");
        draft.queue(host, state.change(host, why, ClusterOp::Stop { member: id, edits, allow_downtime }));
        draft.update_member(&member, |member| (member.held, member.liveness) = (true, Liveness::Down));
    }
    Ok(())
}

/// The clusters in which the host has a member to start. `apply` may be waiting for those to bootstrap or join the rest.
fn startable(draft: &Draft<'_>) -> Result<Vec<(ClusterState, MemberState)>, Refusal> {
    let has_member = |state: &ClusterState| {
        let member = draft.given.request.subject.as_deref().and_then(|host| state.member(host));
        state.lifecycle == Lifecycle::Live && member.is_some_and(|member| member.held || !member.needs_joining())
    };
    let mut clusters = draft.clusters()?;
    clusters.retain(has_member);
    let clusters = if clusters.is_empty() { draft.live_clusters()? } else { clusters };
    let several = clusters.len() > 1;
    let matched = |state: ClusterState| match subject(draft, &state) {
        Ok(member) => Ok((state, member)),
        Err(refusal) if several && refusal.reason == Reason::Mismatch => {
            Err(refusal.detail("--cluster starts the other member alone"))
        }
        Err(refusal) => Err(refusal),
    };
    clusters.into_iter().map(matched).collect()
}

pub fn start(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let startable = startable(draft)?;
    for state in draft.clusters()?.iter().filter(|state| startable.iter().all(|(other, _)| other.kind != state.kind)) {
        if let Some(member) = draft.given.request.subject.as_deref().and_then(|host| state.member(host)) {
            let message = format!("{} has no member of {} to start", member.host.name, state.kind.name);
            draft.warn(Diagnostic::new(message).hint("`etcdform apply` joins it"));
        }
    }
    for (state, member) in startable {
        member.problem.clone().map_or(Ok(()), Err)?;
        let (host, cluster) = (&member.host.name, state.kind.name);
        let can_serve = has_enough_company(&state, &member);
        if member.liveness == Liveness::Down && can_serve {
            start_and_wait(draft, &state, member)?;
            continue;
        }
        draft.edit(host, |files| {
            files.set_enabled(state.kind, true);
            files.amend_record("the hold ends", |record| record.cluster(cluster).held = false);
        });
        if member.liveness == Liveness::Down {
            draft.edit(host, |files| configure::protect(files, &member));
            draft.queue(host, state.change(host, "asked for", ClusterOp::Start));
        }
        if !can_serve {
            let message = format!("{cluster} serves again only once a majority of its members is started");
            draft.warn(Diagnostic::new(message).hint("run `etcdform member start` for the others"));
        } else if member.liveness.is_in_doubt() {
            let message = format!("{cluster} runs on {host} but is not serving yet");
            draft.leave_undone(Diagnostic::new(message).hint("`etcdform status --wait` waits for it"));
        }
    }
    Ok(())
}

/// Whether a majority may be running once this member is. After a full stop, someone has to go first.
fn has_enough_company(state: &ClusterState, member: &MemberState) -> bool {
    let stopped =
        |other: &&MemberState| other.votes && other.liveness == Liveness::Down && other.host.name != member.host.name;
    let quorum = state.quorum();
    quorum.voters.len().saturating_sub(state.members.iter().filter(stopped).count()) >= quorum.needed()
}

fn start_and_wait(draft: &mut Draft<'_>, state: &ClusterState, member: MemberState) -> Result<(), Refusal> {
    // If `apply` gave it a new address while it was held, the cluster has yet to be told.
    let facts = draft.host(&member.host.name)?;
    let moved = member.old_peer_url().map(|_| render::member_files(draft.given, &member, facts)).transpose()?;
    let files = moved.filter(|files| configure::are_in_place(files, facts));
    let moves = files.is_some();
    roll::roll(draft, state, vec![PendingRestart { member, why: "asked for".into(), files }])?;
    if moves {
        super::record::everywhere(draft);
        draft.flush();
    }
    Ok(())
}
