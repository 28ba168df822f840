//! Adds members as learners, one at a time. A member that lost its data is removed first.

use super::{configure, kubeadm, ports, remove, users};
use crate::diagnostic::Diagnostic;
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Joiner, Launch, Repair};
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Disk, Lifecycle, Liveness, MemberState};
use crate::units::list;

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let (mut growing, mut waiting) = (Vec::new(), Vec::new());
    for state in draft.clusters()?.into_iter().filter(|state| state.lifecycle == Lifecycle::Live) {
        kubeadm::report_absent_manifests(draft, &state)?;
        let state = correct_peer_urls(draft, &state);
        let joiners = joiners(draft, &state);
        if joiners.is_empty() {
            continue;
        }
        if state.has_member_list { growing.push(state) } else { waiting.push((state, joiners)) }
    }
    waiting.iter().try_for_each(|(state, joiners)| without_quorum(draft, state, joiners))?;
    if !growing.is_empty() {
        users::admit_newcomers(draft);
    }
    ports::check(draft, &growing);
    for state in &growing {
        for member in joiners(draft, state) {
            let forgetful = is_forgetful(&member);
            if forgetful || member.old_peer_url().is_some() {
                remove::member(
                    draft,
                    state,
                    &member,
                    if forgetful { "its data is gone" } else { "its address changed while it was joining" },
                )?;
            }
        }
    }
    draft.flush();
    growing.iter().try_for_each(|state| add(draft, &draft.current(state)))
}

/// No joiner could reach a member that the cluster knows by a URL which leads elsewhere.
fn correct_peer_urls(draft: &mut Draft<'_>, state: &ClusterState) -> ClusterState {
    let is_due = |member: &&MemberState| state.has_member_list && member.is_established() && member.is_misaddressed();
    for member in state.members.iter().filter(is_due) {
        let (host, peer_url) = (&member.host.name, member.addresses.peer_url.clone());
        let Some((id, old)) = member.id.zip(member.old_peer_url()).filter(|_| draft.concerns(host)) else { continue };
        let why = format!("from {old} to {peer_url}, as its settings say");
        let correction = Repair::SetPeerUrl { member: id, peer_url: peer_url.clone() };
        draft.queue(host, state.change(host, why, ClusterOp::Repair(correction)));
        draft.flush();
        draft.update_member(member, |member| {
            member.peer.iter_mut().for_each(|peer| peer.peer_urls = vec![peer_url.clone()])
        });
    }
    draft.current(state)
}

/// A member that comes back empty has forgotten its votes, so it must not keep its ID.
fn is_forgetful(member: &MemberState) -> bool {
    member.disk != Disk::Current && member.peer.as_ref().is_some_and(|peer| peer.has_started())
}

/// Whether a join will have to add to the member list, which etcd allows only while every voter serves.
pub fn needs_room(state: &ClusterState) -> bool {
    let is_added =
        |member: &MemberState| member.peer.is_none() || is_forgetful(member) || member.old_peer_url().is_some();
    state.has_member_list
        && state.members.iter().any(|member| member.needs_joining() && !member.held && is_added(member))
}

/// Those that the cluster is already waiting for come first.
fn joiners(draft: &mut Draft<'_>, state: &ClusterState) -> Vec<MemberState> {
    let mut joiners = draft.reachable_members(state);
    joiners.retain(|member| member.needs_joining() && !member.held);
    joiners.sort_by_key(|member| (!member.votes, member.peer.is_none()));
    joiners
}

fn without_quorum(draft: &mut Draft<'_>, state: &ClusterState, joiners: &[MemberState]) -> Result<(), Refusal> {
    let (cluster, hosts, quorum) =
        (state.kind.name, list(joiners.iter().map(|member| &member.host.name)), state.quorum());
    if quorum.holds() {
        draft.replan(format!("{hosts} can join {cluster} once it is serving and its member list can be read"));
        for member in joiners {
            queue(draft, state, member)?;
            draft.update_member(member, MemberState::become_voter);
        }
        return Ok(());
    }
    let problem = Diagnostic::new(format!("{hosts} cannot join {cluster}, which has no quorum"))
        .detail(quorum.summary())
        .hint("bring a majority back; if it is gone for good, run `etcdform recover`");
    Err(Reason::NoQuorum.because(state.minding_holds(problem)))
}

fn add(draft: &mut Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    for member in joiners(draft, state) {
        let host = &member.host.name;
        configure::require_configured(draft, state, &member)?;
        if member.peer.is_none() {
            require_room(&draft.current(state), host)?;
        }
        queue(draft, state, &member)?;
        draft.update_member(&member, MemberState::become_voter);
    }
    Ok(())
}

/// Members that were left out of a restore or a recovery may have served together for a while.
fn warn_of_later_writes(draft: &mut Draft<'_>, state: &ClusterState, host: &str) {
    let Some(service) = draft.given.facts.hosts.get(host).map(|facts| facts.service(state.kind)) else { return };
    let parted_at = service.data.owner().and_then(|owner| state.records.parted_at.get(&owner.cluster));
    let Some((own, parted_at)) = service.database_revision.zip(parted_at).filter(|(own, known)| own > known) else {
        return;
    };
    draft.warn(
        Diagnostic::new(format!("the old data on {host} holds writes that {} never got", state.kind.name))
            .detail(format!("it is at revision {own}, and the cluster went on without it at {parted_at}"))
            .hint("it is kept in the data directory as set-aside-DATE; do not delete it while you may need them"),
    );
}

fn queue(draft: &mut Draft<'_>, state: &ClusterState, member: &MemberState) -> Result<(), Refusal> {
    let host = &member.host.name;
    let (joiner, aside) = match (member.disk, member.id) {
        (Disk::Current, Some(id)) => (Joiner::Learner(id), ""),
        (Disk::Superseded, _) => {
            warn_of_later_writes(draft, state, host);
            let aside = match member.liveness {
                Liveness::Down => "; its old data is set aside",
                _ => "; its old member is stopped, and that data is set aside",
            };
            (Joiner::Superseded(remove::former_id(draft, state, host)), aside)
        }
        _ => (Joiner::Blank, ""),
    };
    let why = format!("as {}, with etcd {} at {}{aside}", member.name, member.version, member.addresses.peer_url);
    let launch = Launch { files: configure::at_first_start(draft, member)?, ..member.launch() };
    draft.queue(state.kind.name, state.change(host, why, ClusterOp::Join { launch, joiner }));
    Ok(())
}

/// etcd adds no member while a voter is down or another learner is waiting.
fn require_room(state: &ClusterState, host: &str) -> Result<(), Refusal> {
    let (cluster, quorum) = (state.kind.name, state.quorum());
    if let Some(down) = quorum.down().first() {
        let hint = match state.member(down) {
            Some(member) if member.held => format!("run `etcdform member start {down}` first"),
            Some(_) => format!("repair {down}, or run `etcdform member remove {down}`"),
            None => format!("{down} is not in the inventory: `etcdform apply --prune` removes it first"),
        };
        return Err(Reason::Quorum
            .refuse(format!("{host} cannot join {cluster} while a member is down"))
            .detail(quorum.summary())
            .hint(hint));
    }
    let matched = state.members.iter().filter(|member| member.is_learner()).map(|member| member.host.name.clone());
    match state
        .unlisted_members
        .iter()
        .filter(|unlisted| unlisted.peer.is_learner)
        .map(|unlisted| unlisted.label())
        .chain(matched)
        .next()
    {
        Some(learner) => Err(Reason::Quorum
            .refuse(format!("{host} cannot join {cluster} while {learner} is a learner"))
            .hint(format!("run `etcdform member remove {learner}`"))),
        None => Ok(()),
    }
}
