//! Snapshots kept on a member's host, such as the one that comes before a restart or removal.

use crate::diagnostic::Diagnostic;
use crate::host::backup::Occasion;
use crate::plan::draft::Draft;
use crate::plan::effects::Stop;
use crate::plan::{Change, ClusterOp, Destination, OnHost, Snapshot};
use crate::refusal::{Reason, Refusal};
use crate::runtime::Tool;
use crate::state::{ClusterState, Liveness, MemberState};
use crate::units::bytes;

/// A member whose host can save a snapshot.
pub struct Donor<'a> {
    pub member: &'a MemberState,
    etcdctl: String,
    free: u64,
}

/// What becomes of the snapshots on a host once the run has succeeded. A run that fails prunes nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Retention {
    Usual,
    PruneNothing,
    /// As usual, and this one is kept until the next change of version.
    UntilNextUpgrade,
}

/// Takes the snapshot that a change's effects call for, of the cluster as it is before the change's step.
pub fn before_change(draft: &mut Draft<'_>, change: &Change) -> Result<(), Refusal> {
    let effects = change.effects();
    let state = draft.settled.iter().find(|state| Some(state.kind) == change.cluster());
    let Some((event, state)) = effects.needs_snapshot().zip(state) else { return Ok(()) };
    // Stopping a whole cluster is the usual way out once it no longer serves.
    if effects.stops == Some(Stop::WholeCluster) && !state.quorum().holds() {
        return Ok(());
    }
    // `defrag` leaves no file on another tool's hosts.
    if effects.stops.is_none()
        && effects.changes_members.is_none()
        && state.members.iter().any(MemberState::is_unadopted)
    {
        let message = format!("no snapshot of {} is taken before {event}, since it is not adopted", state.kind.name);
        draft.warn(Diagnostic::new(message).hint("take one with `etcdform backup create --out FILE`"));
        return Ok(());
    }
    let leaving = effects.changes_members.is_some().then_some(change.host.as_str());
    take(draft, &state.clone(), event, leaving, Retention::Usual)
}

/// Takes the plan's snapshot of a cluster sooner than any change calls for it.
pub fn before(draft: &mut Draft<'_>, state: &ClusterState, event: &str, retention: Retention) -> Result<(), Refusal> {
    take(draft, &draft.current(state), event, None, retention)
}

/// Keeps the plan from taking any snapshot of a cluster.
pub fn waive(draft: &mut Draft<'_>, cluster: &str) -> bool {
    draft.first_time(format!("snapshot {cluster}"))
}

/// Once for each cluster in a plan, on a member other than `leaving` where there is one.
fn take(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    event: &str,
    leaving: Option<&str>,
    retention: Retention,
) -> Result<(), Refusal> {
    let cluster = state.kind.name;
    if draft.given.request.no_snapshot || !waive(draft, cluster) {
        return Ok(());
    }
    let mut members: Vec<&MemberState> =
        state.members.iter().filter(|member| member.liveness == Liveness::Serving && member.is_established()).collect();
    members.sort_by_key(|member| (Some(member.host.name.as_str()) == leaving, !draft.allows(&member.host.name)));
    let donors = donors(draft, state, &members)
        .map_err(|refusal| refusal.hint("free some space, set etcd_backup_prefix, or pass --no-snapshot"))?;
    let Some(donor) = donors.first() else {
        draft.warn(Diagnostic::new(format!("no member of {cluster} can give a snapshot before {event}")));
        return Ok(());
    };
    let layout = &donor.member.host.layout;
    let folders = state.members.iter().map(|member| (member.host.name.clone(), member.host.layout.backup_dir()));
    let place = OnHost {
        keep: layout.backup_retention.filter(|_| retention != Retention::PruneNothing),
        upgrade: (retention == Retention::UntilNextUpgrade).then(|| folders.collect()),
        ..donor.place(draft)
    };
    queue(draft, state, donor, Occasion::Change, place, format!("before {event}, into {}", layout.backup_dir()));
    Ok(())
}

impl Donor<'_> {
    pub fn place(&self, draft: &Draft<'_>) -> OnHost {
        let layout = &self.member.host.layout;
        OnHost {
            dir: layout.backup_dir(),
            installation: draft.site.installation.clone(),
            etcdctl: self.etcdctl.clone(),
            keep: None,
            upgrade: None,
            uploader: None,
        }
    }
}

/// Those of `members` that are not outvoted and have etcdctl and room, in the same order. It is a refusal if only room is lacking.
pub fn donors<'a>(
    draft: &Draft<'_>,
    state: &ClusterState,
    members: &[&'a MemberState],
) -> Result<Vec<Donor<'a>>, Refusal> {
    let unproven = draft.observed.cluster(state.kind).map(ClusterState::unproven).unwrap_or_default();
    let equipped = |member: &&'a MemberState| {
        member.id.is_none_or(|id| !unproven.contains(&id)).then_some(())?;
        let (facts, layout) = (draft.hosts.get(&member.host.name)?, &member.host.layout);
        let etcdctl = member.runtime.tool(facts, layout, member.version, Tool::Etcdctl)?;
        Some(Donor { member, etcdctl, free: facts.free.get(&layout.backup_dir()).copied().unwrap_or(u64::MAX) })
    };
    // Twice its size, so that the snapshot cannot be what fills a disk that it shares with etcd.
    let needed = state.db_size().saturating_mul(2);
    let (roomy, cramped): (Vec<_>, Vec<_>) =
        members.iter().filter_map(equipped).partition(|donor| donor.free >= needed);
    if !roomy.is_empty() || cramped.is_empty() {
        return Ok(roomy);
    }
    Err(Reason::UnfitHost
        .refuse(format!("no member has the {} of room that a snapshot of {} needs", bytes(needed), state.kind.name))
        .details(cramped.iter().map(|Donor { member, free, .. }| {
            format!("{}: {} free in {}", member.host.name, bytes(*free), member.host.layout.backup_dir())
        })))
}

pub fn queue(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    donor: &Donor<'_>,
    occasion: Occasion,
    place: OnHost,
    why: String,
) {
    let host = &donor.member.host.name;
    let snapshot = Snapshot { occasion, destination: Destination::Host(Box::new(place)) };
    draft.flush();
    draft.edit(host, |files| files.amend_record("the installation's ID, which names its backups", |_| {}));
    draft.queue(host, state.change(host, why, ClusterOp::Snapshot(snapshot)));
    draft.flush();
}
