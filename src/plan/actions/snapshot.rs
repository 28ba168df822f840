//! Snapshots kept on a member's host, such as the one that comes before a restart or removal.

use crate::diagnostic::Diagnostic;
use crate::host::backup::Occasion;
use crate::host::backup_job::Job;
use crate::plan::draft::Draft;
use crate::plan::survey::{Pulse, Seat, View};
use crate::plan::{ClusterOp, Destination, OnHost, Reason, Refusal, Snapshot};
use crate::units::bytes;

/// A member whose host can save a snapshot.
pub struct Donor<'a> {
    pub seat: &'a Seat,
    etcdctl: String,
    free: u64,
}

/// Once for each cluster in a plan, on a member other than `leaving` where there is one.
pub fn before(draft: &mut Draft<'_>, view: &View, event: &str, leaving: Option<&str>) -> Result<(), Refusal> {
    let (view, cluster) = (draft.current(view), view.kind.name);
    if draft.given.request.no_snapshot || !draft.first_time(format!("snapshot {cluster}")) {
        return Ok(());
    }
    let mut seats: Vec<&Seat> =
        view.seats.iter().filter(|seat| seat.pulse == Pulse::Serving && seat.is_established()).collect();
    seats.sort_by_key(|seat| (Some(seat.host.name.as_str()) == leaving, !draft.allows(&seat.host.name)));
    let donors = donors(draft, &view, &seats)
        .map_err(|refusal| refusal.hint("free some space, set etcd_backup_prefix, or pass --no-snapshot"))?;
    let Some(donor) = donors.first() else {
        draft.warn(Diagnostic::new(format!("no member of {cluster} can give a snapshot before {event}")));
        return Ok(());
    };
    let why = format!("before {event}, into {}", donor.seat.host.layout.backup_dir());
    queue(draft, &view, donor, Occasion::Change, None, why);
    Ok(())
}

/// Those of `seats` that have etcdctl and room, in the same order. It is a refusal if only room is lacking.
pub fn donors<'a>(draft: &Draft<'_>, view: &View, seats: &[&'a Seat]) -> Result<Vec<Donor<'a>>, Refusal> {
    let equipped = |seat: &&'a Seat| {
        let (facts, layout) = (draft.hosts.get(&seat.host.name)?, &seat.host.layout);
        let places = [layout.tool(seat.version, "etcdctl"), format!("{}/etcdctl", layout.bin_dir)];
        let etcdctl = places.into_iter().find(|path| facts.has(path))?;
        Some(Donor { seat, etcdctl, free: facts.free.get(&layout.backup_dir()).copied().unwrap_or(u64::MAX) })
    };
    // Twice its size, so that the snapshot cannot be what fills a disk that it shares with etcd.
    let needed = view.db_size().saturating_mul(2);
    let (roomy, cramped): (Vec<_>, Vec<_>) = seats.iter().filter_map(equipped).partition(|donor| donor.free >= needed);
    if !roomy.is_empty() || cramped.is_empty() {
        return Ok(roomy);
    }
    Err(Reason::UnfitHost
        .refuse(format!("no member has the {} of room that a snapshot of {} needs", bytes(needed), view.kind.name))
        .details(cramped.iter().map(|Donor { seat, free, .. }| {
            format!("{}: {} free in {}", seat.host.name, bytes(*free), seat.host.layout.backup_dir())
        })))
}

pub fn queue(
    draft: &mut Draft<'_>,
    view: &View,
    donor: &Donor<'_>,
    occasion: Occasion,
    uploader: Option<Job>,
    why: String,
) {
    let (host, layout) = (&donor.seat.host.name, &donor.seat.host.layout);
    let on_host = OnHost {
        dir: layout.backup_dir(),
        installation: draft.survey.installation.clone(),
        etcdctl: donor.etcdctl.clone(),
        ca_file: layout.ca().certificate,
        keep: layout.backup_retention.filter(|_| occasion == Occasion::Change),
        uploader,
    };
    let snapshot = Snapshot { occasion, destination: Destination::Host(Box::new(on_host)) };
    draft.flush();
    draft.edit(host, |files| files.amend_record("the installation's ID, which names its backups", |_| {}));
    draft.queue(host, view.change(host, why, ClusterOp::Snapshot(snapshot)));
    draft.flush();
}
