//! `backup create`

use super::snapshot::{donors, queue};
use crate::diagnostic::Diagnostic;
use crate::host::backup::Occasion;
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Destination, OnHost, Snapshot};
use crate::refusal::{Reason, Refusal};
use crate::runtime::systemd::backup_job::BackupJob;
use crate::state::{ClusterState, Lifecycle, Liveness, MemberState};

pub fn create(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let out = draft.given.request.out.clone();
    let mut clusters = draft.selected();
    if clusters.is_empty() {
        return Err(Reason::Usage.refuse("etcdform runs no such cluster here").hint("see etcd_cluster_setup"));
    }
    // One file holds one cluster.
    clusters.truncate(if out.is_some() { 1 } else { usize::MAX });
    let mut refusals = Vec::new();
    for state in &clusters {
        let planned = sources(draft, state).and_then(|members| match (&out, members.first()) {
            (Some(path), Some(member)) => {
                let snapshot = Snapshot { occasion: Occasion::Manual, destination: Destination::Local(path.clone()) };
                let change =
                    state.change(&member.host.name, format!("into {}", path.display()), ClusterOp::Snapshot(snapshot));
                draft.queue(&member.host.name, change);
                Ok(())
            }
            _ => on_host(draft, state, &members),
        });
        refusals.extend(planned.err());
    }
    // Trouble in one cluster must not cost the other its backup.
    if let Some(first) = refusals.first().filter(|_| refusals.len() == clusters.len()) {
        return Err(first.clone());
    }
    refusals.into_iter().for_each(|refusal| draft.leave_undone(*refusal.diagnostic));
    Ok(())
}

/// The members in the quorum, or failing that the one that has got furthest. Never empty.
fn sources<'v>(draft: &mut Draft<'_>, state: &'v ClusterState) -> Result<Vec<&'v MemberState>, Refusal> {
    let name = state.kind.name;
    let applied = |member: &MemberState| Some(state.health.report(member.id?)?.status.applied_index);
    let is_usable =
        |member: &&MemberState| member.is_established() && draft.allows(&member.host.name) && applied(member).is_some();
    let (unproven, mut answering) = (state.unproven(), state.members.iter().filter(is_usable).collect::<Vec<_>>());
    let asked = answering.len();
    answering.retain(|member| member.id.is_none_or(|id| !unproven.contains(&id)));
    if answering.is_empty() && asked > 0 {
        let message = format!("the limit leaves only members of {name} whose data a majority does not confirm");
        return Err(Reason::Unhealthy.refuse(message).hint("run it without --limit"));
    }
    let serving: Vec<&MemberState> =
        answering.iter().copied().filter(|member| member.liveness == Liveness::Serving).collect();
    if !serving.is_empty() {
        return Ok(serving);
    }
    let Some(furthest) = answering.into_iter().max_by_key(|member| applied(member)) else {
        state.check(None)?;
        return Err(match state.lifecycle {
            Lifecycle::Live => Reason::NoQuorum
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

fn on_host(draft: &mut Draft<'_>, state: &ClusterState, members: &[&MemberState]) -> Result<(), Refusal> {
    let (name, job) = (state.kind.name, BackupJob::of(state.kind));
    let hint = "free some space, set etcd_backup_prefix, or save it on this machine with --out FILE";
    let mut donors = donors(draft, state, members).map_err(|refusal| refusal.hint(hint))?;
    let wants_upload = state.spec.backup_policy.as_ref().is_some_and(|policy| policy.s3.is_some());
    let can_upload = |member: &MemberState| {
        let credentials = draft.hosts.get(&member.host.name).and_then(|facts| facts.text(&job.credentials_file()));
        wants_upload && credentials.is_some_and(|text| text.contains("RCLONE_S3_ACCESS_KEY_ID="))
    };
    donors.sort_by_key(|donor| !can_upload(donor.member));
    let donor = donors.first().ok_or_else(|| {
        Reason::UnfitHost.refuse(format!("no member of {name} has etcdctl")).hint("save it here with --out FILE")
    })?;
    let uploader = can_upload(donor.member).then_some(job);
    if wants_upload && uploader.is_none() {
        let message = format!("the backup of {name} will not reach S3, since the backup policy is not installed");
        draft.warn(Diagnostic::new(message).hint("run `etcdform apply`"));
    }
    let why =
        format!("into {}{}", donor.member.host.layout.backup_dir(), if uploader.is_some() { " and S3" } else { "" });
    queue(draft, state, donor, Occasion::Manual, OnHost { uploader, ..donor.place(draft) }, why);
    Ok(())
}
