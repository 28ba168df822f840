//! Snapshots kept on a member's host, such as the one that comes before a restart or removal.

use crate::diagnostic::Diagnostic;
use crate::host::backup::Occasion;
use crate::host::backup_job::BackupJob;
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Destination, OnHost, Snapshot};
use crate::refusal::{Reason, Refusal};
use crate::state::{ClusterState, Liveness, MemberState};
use crate::units::bytes;

/// A member whose host can save a snapshot.
pub struct Donor<'a> {
    pub member: &'a MemberState,
    etcdctl: String,
    free: u64,
}

/// Once for each cluster in a plan, on a member other than `leaving` where there is one.
pub fn before(draft: &mut Draft<'_>, state: &ClusterState, event: &str, leaving: Option<&str>) -> Result<(), Refusal> {
    let (state, cluster) = (draft.current(state), state.kind.name);
    if draft.given.request.no_snapshot || !draft.first_time(format!("snapshot {cluster}")) {
        return Ok(());
    }
    let mut members: Vec<&MemberState> =
        state.members.iter().filter(|member| member.liveness == Liveness::Serving && member.is_established()).collect();
    members.sort_by_key(|member| (Some(member.host.name.as_str()) == leaving, !draft.allows(&member.host.name)));
    let donors = donors(draft, &state, &members)
        .map_err(|refusal| refusal.hint("free some space, set etcd_backup_prefix, or pass --no-snapshot"))?;
    let Some(donor) = donors.first() else {
        draft.warn(Diagnostic::new(format!("no member of {cluster} can give a snapshot before {event}")));
        return Ok(());
    };
    let why = format!("before {event}, into {}", donor.member.host.layout.backup_dir());
    queue(draft, &state, donor, Occasion::Change, None, why);
    Ok(())
}

/// Those of `members` that have etcdctl and room, in the same order. It is a refusal if only room is lacking.
pub fn donors<'a>(
    draft: &Draft<'_>,
    state: &ClusterState,
    members: &[&'a MemberState],
) -> Result<Vec<Donor<'a>>, Refusal> {
    let equipped = |member: &&'a MemberState| {
        let (facts, layout) = (draft.hosts.get(&member.host.name)?, &member.host.layout);
        let places = [layout.tool(member.version, "etcdctl"), format!("{}/etcdctl", layout.bin_dir)];
        let etcdctl = places.into_iter().find(|path| facts.has(path))?;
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
    uploader: Option<BackupJob>,
    why: String,
) {
    let (host, layout) = (&donor.member.host.name, &donor.member.host.layout);
    let on_host = OnHost {
        dir: layout.backup_dir(),
        installation: draft.site.installation.clone(),
        etcdctl: donor.etcdctl.clone(),
        ca_file: layout.ca().certificate,
        keep: layout.backup_retention.filter(|_| occasion == Occasion::Change),
        uploader,
    };
    let snapshot = Snapshot { occasion, destination: Destination::Host(Box::new(on_host)) };
    draft.flush();
    draft.edit(host, |files| files.amend_record("the installation's ID, which names its backups", |_| {}));
    draft.queue(host, state.change(host, why, ClusterOp::Snapshot(snapshot)));
    draft.flush();
}
