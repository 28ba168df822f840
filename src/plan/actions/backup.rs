//! `backup create`

use super::snapshot::{donors, queue};
use crate::diagnostic::Diagnostic;
use crate::host::backup::Occasion;
use crate::host::backup_job::Job;
use crate::plan::draft::Draft;
use crate::plan::survey::{Life, Pulse, Seat, View};
use crate::plan::{ClusterOp, Destination, Reason, Refusal, Snapshot};

pub fn create(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let out = draft.given.request.out.clone();
    let mut views = draft.selected();
    if views.is_empty() {
        return Err(Reason::Usage.refuse("etcdform runs no such cluster here").hint("see etcd_cluster_setup"));
    }
    // One file holds one cluster.
    views.truncate(if out.is_some() { 1 } else { usize::MAX });
    let mut refusals = Vec::new();
    for view in &views {
        let planned = sources(draft, view).and_then(|seats| match (&out, seats.first()) {
            (Some(path), Some(seat)) => {
                let snapshot = Snapshot { occasion: Occasion::Manual, destination: Destination::Local(path.clone()) };
                let change =
                    view.change(&seat.host.name, format!("into {}", path.display()), ClusterOp::Snapshot(snapshot));
                draft.queue(&seat.host.name, change);
                Ok(())
            }
            _ => on_host(draft, view, &seats),
        });
        refusals.extend(planned.err());
    }
    // Trouble in one cluster must not cost the other its backup.
    if let Some(first) = refusals.first().filter(|_| refusals.len() == views.len()) {
        return Err(first.clone());
    }
    refusals.into_iter().for_each(|refusal| draft.leave_undone(*refusal.diagnostic));
    Ok(())
}

/// The members in the quorum, or failing that the one that has got furthest. Never empty.
fn sources<'v>(draft: &mut Draft<'_>, view: &'v View) -> Result<Vec<&'v Seat>, Refusal> {
    let name = view.kind.name;
    let applied = |seat: &Seat| Some(view.health.report(seat.id?)?.status.applied_index);
    let is_usable = |seat: &&Seat| seat.is_established() && draft.allows(&seat.host.name) && applied(seat).is_some();
    let answering: Vec<&Seat> = view.seats.iter().filter(is_usable).collect();
    let serving: Vec<&Seat> = answering.iter().copied().filter(|seat| seat.pulse == Pulse::Serving).collect();
    if !serving.is_empty() {
        return Ok(serving);
    }
    let Some(furthest) = answering.into_iter().max_by_key(|seat| applied(seat)) else {
        view.check(None)?;
        return Err(match view.life {
            Life::Live => Reason::NoQuorum
                .refuse(format!("no member of {name} answers, so none can give a snapshot"))
                .hint("see `etcdform status`"),
            _ => Reason::NoQuorum.refuse(format!("{name} has not been founded yet")).hint("run `etcdform apply` first"),
        });
    };
    let message =
        format!("{} is in no quorum of {name}, so its snapshot may lack the latest writes", furthest.host.name);
    draft.warn(Diagnostic::new(message));
    Ok(vec![furthest])
}

fn on_host(draft: &mut Draft<'_>, view: &View, seats: &[&Seat]) -> Result<(), Refusal> {
    let (name, job) = (view.kind.name, Job::of(view.kind));
    let hint = "free some space, set etcd_backup_prefix, or save it on this machine with --out FILE";
    let mut donors = donors(draft, view, seats).map_err(|refusal| refusal.hint(hint))?;
    let wants_upload = view.spec.backup_policy.as_ref().is_some_and(|policy| policy.s3.is_some());
    let can_upload = |seat: &Seat| {
        let credentials = draft.hosts.get(&seat.host.name).and_then(|facts| facts.text(&job.credentials_file()));
        wants_upload && credentials.is_some_and(|text| text.contains("RCLONE_S3_ACCESS_KEY_ID="))
    };
    donors.sort_by_key(|donor| !can_upload(donor.seat));
    let donor = donors.first().ok_or_else(|| {
        Reason::UnfitHost.refuse(format!("no member of {name} has etcdctl")).hint("save it here with --out FILE")
    })?;
    let uploader = can_upload(donor.seat).then_some(job);
    if wants_upload && uploader.is_none() {
        let message = format!("the backup of {name} will not reach S3, since the backup policy is not installed");
        draft.warn(Diagnostic::new(message).hint("run `etcdform apply`"));
    }
    let why =
        format!("into {}{}", donor.seat.host.layout.backup_dir(), if uploader.is_some() { " and S3" } else { "" });
    queue(draft, view, donor, Occasion::Manual, uploader, why);
    Ok(())
}
