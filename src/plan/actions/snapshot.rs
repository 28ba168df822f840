//! The snapshot that comes before a restart or removal.

use crate::diagnostic::Diagnostic;
use crate::plan::draft::Draft;
use crate::plan::survey::{Pulse, Seat, View};
use crate::plan::{ClusterOp, Reason, Refusal, Snapshot};
use crate::units::bytes;

/// Once for each cluster in a plan, on a member other than `leaving` where there is one.
pub fn before(draft: &mut Draft<'_>, view: &View, event: &str, leaving: Option<&str>) -> Result<(), Refusal> {
    let (view, cluster) = (draft.current(view), view.kind.name);
    if draft.given.request.no_snapshot || !draft.first_time(format!("snapshot {cluster}")) {
        return Ok(());
    }
    let mut donors: Vec<(&Seat, String, u64)> = Vec::new();
    for seat in view.seats.iter().filter(|seat| seat.pulse == Pulse::Serving && seat.is_established()) {
        let (Some(facts), layout) = (draft.hosts.get(&seat.host.name), &seat.host.layout) else { continue };
        let etcdctl = [layout.tool(seat.version, "etcdctl"), format!("{}/etcdctl", layout.bin_dir)]
            .into_iter()
            .find(|path| facts.has(path));
        donors.extend(
            etcdctl.map(|etcdctl| (seat, etcdctl, facts.free.get(&layout.backup_dir()).copied().unwrap_or(u64::MAX))),
        );
    }
    donors.sort_by_key(|(seat, ..)| (Some(seat.host.name.as_str()) == leaving, !draft.allows(&seat.host.name)));
    // Twice its size, so that the snapshot cannot be what fills a disk that it shares with etcd.
    let needed = view.db_size().saturating_mul(2);
    let Some((seat, etcdctl, _)) = donors.iter().find(|(.., free)| *free >= needed).cloned() else {
        if donors.is_empty() {
            draft.warn(Diagnostic::new(format!("no member of {cluster} can give a snapshot before {event}")));
            return Ok(());
        }
        return Err(Reason::UnfitHost
            .refuse(format!("no member has the {} of room that a snapshot of {cluster} needs", bytes(needed)))
            .details(donors.iter().map(|(seat, _, free)| {
                format!("{}: {} free in {}", seat.host.name, bytes(*free), seat.host.layout.backup_dir())
            }))
            .hint("free some space, set etcd_backup_prefix, or pass --no-snapshot"));
    };
    let layout = &seat.host.layout;
    let snapshot = Snapshot {
        dir: layout.backup_dir(),
        installation: draft.survey.installation.clone(),
        etcdctl,
        ca_file: layout.ca().certificate,
        keep: layout.backup_retention,
    };
    draft.flush();
    draft.edit(&seat.host.name, |files| files.amend_record("the installation's ID, which names its backups", |_| {}));
    draft.queue(
        &seat.host.name,
        view.change(&seat.host.name, format!("before {event}, into {}", snapshot.dir), ClusterOp::Snapshot(snapshot)),
    );
    draft.flush();
    Ok(())
}
