//! Takes members out of a cluster.

use super::{adoption, api_servers, clients, retire};
use crate::diagnostic::{self, Diagnostic};
use crate::env_file;
use crate::etcd::{Id, Peer};
use crate::observe::HostFacts;
use crate::plan::ClusterOp;
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::site::run_by_something_else;
use crate::site::{ClusterState, Disk, Lifecycle, MemberState, UnlistedMember};
use crate::spec::KINDS;
use crate::units::list;

/// Before anyone joins: the dead must go first, since etcd adds no member while one is down.
pub fn prune_dead(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    for state in draft.clusters()?.iter().filter(|state| state.has_member_list) {
        for unlisted in state.unlisted_members.iter().filter(|unlisted| !unlisted.serving) {
            // A learner that never came up is what an abandoned join leaves, and it blocks every other.
            let leftover = unlisted.peer.is_learner
                && !unlisted.answers
                && state.members.iter().all(|member| member.disk != Disk::Unknown || member.peer.is_some());
            if (leftover || draft.given.request.prune) && draft.concerns(&unlisted.label()) {
                self::unlisted(draft, state, unlisted)?;
            }
        }
    }
    Ok(())
}

pub fn prune(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let clusters = draft.clusters()?;
    if draft.given.request.prune && !clusters.is_empty() {
        require_something_to_prune(draft)?;
    }
    for state in clusters.iter().filter(|state| state.lifecycle == Lifecycle::Live) {
        let cluster = state.kind.name;
        let unlisted_members: Vec<&UnlistedMember> =
            state.unlisted_members.iter().filter(|unlisted| draft.concerns(&unlisted.label())).collect();
        let labels = list(unlisted_members.iter().map(|unlisted| unlisted.label()));
        if !draft.given.request.prune {
            if !unlisted_members.is_empty() {
                let message = format!("{cluster} has members that the inventory does not: {labels}");
                draft.warn(Diagnostic::new(message).hint("`etcdform apply --prune` removes them"));
            }
            continue;
        }
        // Otherwise a move to hosts that turn out not to answer would shrink the cluster to those that do.
        let awaited: Vec<&String> =
            state.members.iter().filter(|member| !member.votes).map(|member| &member.host.name).collect();
        if !unlisted_members.is_empty() && !awaited.is_empty() {
            draft.leave_undone(
                Diagnostic::new(format!("{cluster} keeps {labels} until {} can join", list(awaited)))
                    .hint("run it again then; `etcdform member remove HOST` does not wait"),
            );
            continue;
        }
        unlisted_members.into_iter().try_for_each(|unlisted| self::unlisted(draft, state, unlisted))?;
        // A run that was killed may have removed a member without clearing up after it.
        let former = state.records.members.keys().filter(|host| state.has_member_list && state.member(host).is_none());
        for host in former.filter(|host| draft.concerns(host)).collect::<Vec<_>>() {
            retire::host(draft, state, host);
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
        .hint("to bootstrap an empty cluster here, leave out --prune"))
}

/// `member remove`
pub fn subject(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    super::check::require_no_unlisted_cluster(draft)?;
    let name = subject_name(draft)?;
    let clusters = draft.live_clusters()?;
    let knows = |state: &ClusterState| {
        state.member(name).is_some()
            || state.unlisted_members.iter().any(|unlisted| goes_by(state, unlisted, name))
            || state.records.members.contains_key(name)
            || state.records.removed.contains(name)
    };
    if !clusters.iter().any(knows) {
        return Err(no_such_member(clusters.first(), name));
    }
    clusters.iter().try_for_each(|state| require_member_list(state, name))?;
    if draft.given.spec.manages_api_server_endpoints {
        let mut remaining = clusters.clone();
        remaining.iter_mut().for_each(|state| state.members.retain(|member| member.host.name != name));
        api_servers::point_at(draft, &remaining)?;
    }
    for state in &clusters {
        if let Some(member) = state.member(name) {
            require_identified(state, member)?;
            member.peer.iter().try_for_each(|peer| clients::require_not_stranded(draft, state, peer, name))?;
            self::member(draft, state, member, "asked for")?;
            let hint = member.way_out_of_inventory();
            draft.note(Diagnostic::new(format!("{name} is still in the inventory")).hint(hint));
        } else {
            let mut named = state.unlisted_members.iter().filter(|unlisted| goes_by(state, unlisted, name));
            named.try_for_each(|unlisted| self::unlisted(draft, state, unlisted))?;
        }
        if draft.given.spec.host(name).is_some() || state.records.members.contains_key(name) {
            retire::host(draft, state, name);
        } else {
            retire::forget(draft, state, name);
        }
    }
    Ok(())
}

/// A member outside the inventory can be named by its host, its member name, its address or its peer URL.
fn goes_by(state: &ClusterState, unlisted: &UnlistedMember, name: &str) -> bool {
    let at = |url: &String| url == name || env_file::address(url).is_some_and(|(host, _)| host == name);
    unlisted.label() == name
        || unlisted.peer.name.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest == state.kind.member_suffix)
        || unlisted.peer.peer_urls.iter().any(at)
}

/// The first half of `member replace`. The join that follows sets the data aside.
pub fn discard(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    for state in draft.live_clusters()? {
        let member = subject_member(draft, &state)?;
        require_member_list(&state, &member.host.name)?;
        require_identified(&state, &member)?;
        let first_seen = draft.given.baseline.clusters.get(state.kind.name).map(|facts| facts.health(&state.lineage));
        let is_old = |peer: &Peer| {
            first_seen
                .as_ref()
                .and_then(|health| health.member_list())
                .is_none_or(|member_list| member_list.iter().any(|old| old.id == peer.id))
        };
        if member.peer.as_ref().is_none_or(is_old) {
            self::member(draft, &state, &member, "it is being replaced")?;
            draft.update_member(&member, |member| member.held = false);
            if member.disk == Disk::Unknown {
                retire::host(draft, &state, &member.host.name);
                let message = format!("{} leaves now, and can join again only once it answers", member.host.name);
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

pub fn subject_member(draft: &Draft<'_>, state: &ClusterState) -> Result<MemberState, Refusal> {
    let name = subject_name(draft)?;
    state.member(name).cloned().ok_or_else(|| no_such_member(Some(state), name))
}

fn no_such_member(state: Option<&ClusterState>, name: &str) -> Refusal {
    let members = state.map(|state| &state.members[..]).unwrap_or_default();
    let hosts: Vec<&str> = members.iter().map(|member| member.host.name.as_str()).collect();
    let runs_it = members.iter().find(|member| member.name == name || member.addresses.listen == name);
    let hint =
        match runs_it.map(|member| member.host.name.as_str()).or(diagnostic::nearest(name, hosts.iter().copied())) {
            Some(near) => format!("did you mean {near}?"),
            None => format!("the members are {}", list(&hosts)),
        };
    Reason::Usage.refuse(format!("{name} is not a host in the inventory's etcd group")).hint(hint)
}

fn require_member_list(state: &ClusterState, host: &str) -> Result<(), Refusal> {
    if state.has_member_list {
        return Ok(());
    }
    Err(Reason::NoQuorum.because(
        state.minding_holds(
            Diagnostic::new(format!("{host} cannot be removed from {}, which has no quorum", state.kind.name))
                .detail(state.quorum().summary())
                .hint("bring a majority back; if it is gone for good, run `etcdform recover`"),
        ),
    ))
}

/// A host that does not answer, and matches no member, might be any of the unlisted members.
fn require_identified(state: &ClusterState, member: &MemberState) -> Result<(), Refusal> {
    let unlisted_members: Vec<&UnlistedMember> =
        state.unlisted_members.iter().filter(|unlisted| unlisted.host.is_none()).collect();
    if member.disk != Disk::Unknown || member.peer.is_some() || member.is_placed() || unlisted_members.is_empty() {
        return Ok(());
    }
    Err(Reason::Unreachable
        .refuse(format!(
            "{} does not answer, so it is not known which member of {} it runs",
            member.host.name, state.kind.name
        ))
        .details(
            unlisted_members
                .iter()
                .map(|unlisted| format!("it might be {} at {}", unlisted.peer.label(), list(&unlisted.peer.peer_urls))),
        )
        .hint("give that host its `ip` in the inventory"))
}

/// Removes a member's member, if it has one, and keeps another tool's unit from starting it again.
pub fn member(draft: &mut Draft<'_>, state: &ClusterState, member: &MemberState, why: &str) -> Result<(), Refusal> {
    member.peer.iter().try_for_each(|peer| remove(draft, state, peer, &member.host.name, why))?;
    draft.edit(&member.host.name, |files| adoption::retire_former(files, member));
    draft.update_member(member, |member| {
        member.become_outsider();
        member.become_adopted();
    });
    Ok(())
}

/// The member of this cluster whose data a host has.
pub fn former_id(draft: &Draft<'_>, state: &ClusterState, host: &str) -> Option<Id> {
    let owner = draft.given.facts.hosts.get(host)?.service(state.kind).data.owner()?;
    (owner.cluster == state.lineage.id).then_some(owner.member)
}

fn unlisted(draft: &mut Draft<'_>, state: &ClusterState, unlisted: &UnlistedMember) -> Result<(), Refusal> {
    if draft.given.request.subject.is_none() {
        state.members.iter().try_for_each(|member| require_identified(state, member))?;
    }
    clients::require_not_stranded(draft, state, &unlisted.peer, &unlisted.label())?;
    remove(draft, state, &unlisted.peer, &unlisted.label(), "it is not in the inventory")?;
    draft.update_cluster(state, |state| state.unlisted_members.retain(|other| other.peer.id != unlisted.peer.id));
    match &unlisted.host {
        Some(host) => retire::host(draft, state, host),
        None if unlisted.peer.has_started() => {
            // By its address, so that the two clusters' members on one machine give one warning.
            let address = unlisted.peer.peer_urls.first().and_then(|url| env_file::address(url));
            retire::warn_not_cleared(draft, &address.map_or(unlisted.label(), |(address, _)| address));
        }
        None => {}
    }
    Ok(())
}

fn remove(draft: &mut Draft<'_>, state: &ClusterState, peer: &Peer, label: &str, why: &str) -> Result<(), Refusal> {
    // Removing it would only make whatever runs it start it again, without a cluster.
    let is_retired = |facts: &&HostFacts| state.member(label).is_some() && facts.has_retirable_unit(state.kind);
    let facts = draft.hosts.get(label).filter(|facts| !is_retired(facts));
    facts.and_then(|facts| run_by_something_else(label, facts, state.kind)).map_or(Ok(()), Err)?;
    if !peer.is_learner {
        let state = &draft.current(state);
        state.quorum().may_remove(label).map_err(|cost| Reason::Quorum.because(state.minding_holds(cost)))?;
    }
    let runs_there = draft.hosts.get(label).map(|facts| facts.service(state.kind)).is_some_and(|service| {
        service.process.is_some() && service.data.owner().is_none_or(|owner| owner.member == peer.id)
    });
    draft.flush();
    let why = format!("{} ({}): {why}", peer.label(), peer.id);
    draft.queue(
        label,
        state.change(label, why, ClusterOp::Remove { member: peer.id, votes: !peer.is_learner, stop: runs_there }),
    );
    draft.flush();
    Ok(())
}
