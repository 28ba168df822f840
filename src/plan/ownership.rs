//! Keeps every plan, whichever tasks made it, off other installations and off clusters that it is not about.

use super::draft::Draft;
use super::effects::{Membership, Stop};
use super::{Change, ClusterOp, Destination, Given, Op, Snapshot};
use crate::observe::Facts;
use crate::refusal::{Reason, Refusal};
use crate::site::split::Side;
use crate::site::{Disk, Lifecycle, Placement, Site};
use crate::spec::{Host, KINDS};
use crate::units::list;

/// The site without the client hosts that belong to others, so that no task can even name one. `None` if there are none.
pub(super) fn without_foreign_clients(given: Given<'_>, site: &Site) -> Option<(Placement, Facts)> {
    let stays = |host: &Host| host.is_member || !site.is_foreign(&host.name);
    if given.spec.hosts.iter().all(stays) {
        return None;
    }
    let (spec, mut facts) = (given.spec.with_only(stays), given.facts.clone());
    facts.hosts.retain(|host, _| spec.host(host).is_some());
    Some((spec, facts))
}

/// A member's host cannot be left out like that, so a change to one is refused. So is any other change but that host's
/// removal, since an inventory with the members of two sites may well mean the other.
pub(super) fn require_own(draft: &Draft<'_>, change: &Change) -> Result<(), Refusal> {
    if let Some(why) = hosts_written(change).into_iter().find_map(|host| draft.site.foreign.get(host)) {
        return Err(Reason::Mismatch.because(why.clone()));
    }
    let (effects, request) = (change.effects(), draft.given.request);
    let mut others = draft.given.spec.members().filter(|host| request.subject.as_ref() != Some(&host.name));
    if let Some(why) = others.find_map(|host| draft.site.foreign.get(&host.name)) {
        return Err(Reason::Mismatch.because(why.clone()));
    }
    let state = change.cluster().and_then(|kind| draft.observed.cluster(kind));
    let Some((state, member)) = state.and_then(|state| Some((state, state.member(&change.host)?))) else {
        return Ok(());
    };
    let leaves = matches!(effects.stops, Some(Stop::FormerMember(_)))
        || matches!(effects.changes_members, Some(Membership::Remove { .. }));
    if request.keep.is_some() || !leaves && effects.stops.is_none() && effects.discards.is_none() {
        return Ok(());
    }
    if let Some(split) = &state.split
        && leaves
        && state.other_side(&change.host).is_some_and(|side| !state.outweighs(side))
    {
        let refusal = Reason::Mismatch.because(split.clone());
        return Err(refusal.detail(format!("{} is on a side that may hold more, so it is not given up", change.host)));
    }
    let Some(facts) = draft.given.facts.hosts.get(&change.host).filter(|_| member.disk == Disk::Foreign) else {
        return Ok(());
    };
    let service = facts.service(state.kind);
    if leaves && state.current_side().is_some_and(Side::is_empty) && service.database_revision > Some(1) {
        return Err(Reason::Mismatch
            .refuse(format!("{} is empty, and the data of another cluster on {} is not", state.kind.name, change.host))
            .hint("start that member, and `etcdform status` shows what each holds; or move its data away yourself"));
    }
    // Only a person can say that another tool's cluster is of no use, by naming its host.
    let is_identified = state.lifecycle == Lifecycle::Live || draft.site.recorded.is_some();
    let is_another_tools = facts.record.is_none() && service.data.owner().is_some();
    match &member.problem {
        Some(problem) if is_identified && is_another_tools && request.subject.as_ref() != Some(&change.host) => {
            Err(problem.clone())
        }
        _ => Ok(()),
    }
}

fn hosts_written(change: &Change) -> Vec<&String> {
    let own = &change.host;
    match &change.op {
        Op::Issue(issue) => issue.record.iter().flat_map(|record| &record.keepers).chain([own]).collect(),
        Op::Edit(_)
        | Op::Release(_)
        | Op::CheckPorts(_)
        | Op::Command(_)
        | Op::ProveBackups { .. }
        | Op::RestartApiServer(_) => vec![own],
        Op::MoveSnapshots(snapshots) => vec![own, &snapshots.to.0],
        Op::UpdateKubeadmConfig(update) => update.api_servers.iter().map(|(host, _)| host).collect(),
        Op::Cluster(_, op) => match op.as_ref() {
            // The host may since have gone to another site, and only the member list changes.
            ClusterOp::Remove { stop: false, .. } => Vec::new(),
            ClusterOp::Snapshot(Snapshot { destination: Destination::Host(place), stand_ins, .. }) => {
                let pruned = place.upgrade.iter().flatten().map(|(host, _)| host);
                pruned.chain(stand_ins.iter().map(|(host, _)| host)).chain([own]).collect()
            }
            _ => vec![own],
        },
    }
}

/// A restore beside the cluster that the backup is from would split that cluster's clients between the two.
pub(super) fn require_no_living_source(given: Given<'_>, site: &Site) -> Result<(), Refusal> {
    let (spec, facts) = (given.spec, given.facts);
    let Some(offered) = facts.disaster.snapshot.as_ref().filter(|_| !given.request.from_other_cluster) else {
        return Ok(());
    };
    let made_by = offered.provenance.as_ref().map(|made| &made.installation);
    let source = made_by.or(site.recorded.as_ref().map(|recorded| &recorded.id));
    let are_blank = facts.are_members_blank(spec);
    let sign = |host: &Host| {
        let observed = facts.hosts.get(&host.name).filter(|_| !host.is_member && site.is_foreign(&host.name))?;
        let mut running = KINDS.iter().map(|kind| observed.trace(kind)).filter(|trace| trace.runs).peekable();
        let runs_any = running.peek().is_some();
        let is_in_backup =
            running.filter_map(|own| own.data.owner()).any(|own| offered.contents.members.contains(&own.member));
        let is_unrelated =
            source.zip(observed.record.as_ref()).is_some_and(|(source, own)| own.installation != *source);
        if is_in_backup || are_blank && runs_any && !is_unrelated {
            return Some(format!("{} still runs a member of it", host.name));
        }
        let address = facts.outside.in_use.get(&host.name).filter(|_| !is_unrelated)?;
        Some(format!("{} still reaches it at {address}", host.name))
    };
    let signs: Vec<String> = spec.hosts.iter().filter_map(sign).collect();
    if signs.is_empty() {
        return Ok(());
    }
    Err(Reason::Mismatch
        .refuse(format!("the cluster that {} is from still serves, and its clients would be split", offered.name))
        .detail(list(signs))
        .detail("to move a cluster that serves, list both old and new hosts and apply; then drop the old and apply with --prune")
        .hint("stop the old members first; to make a copy and leave those hosts alone, pass --from-other-cluster"))
}
