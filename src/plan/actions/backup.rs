//! `backup create`

use super::backup_policy::KEY_VARIABLES;
use super::snapshot::{Donor, donors, has_lost_its_files, queue};
use crate::diagnostic::Diagnostic;
use crate::host::backup::{Occasion, ca_beside, files_beside};
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Destination, OnHost, Snapshot};
use crate::refusal::{Reason, Refusal};
use crate::runtime::systemd::job::ScheduledJob;
use crate::secret::Secret;
use crate::site::{ClusterState, Lifecycle, Liveness, MemberState};
use crate::snapshot::{Out, Saving};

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
            (Some(out), Some(member)) => {
                on_workstation(draft, state, member, &members, out);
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
    answering.sort_by_key(|member| has_lost_its_files(draft, member));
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
            _ => Reason::NoQuorum
                .refuse(format!("{name} has not been bootstrapped yet"))
                .hint("run `etcdform apply` first"),
        });
    };
    let message =
        format!("{} is in no quorum of {name}, so its snapshot may lack the latest writes", furthest.host.name);
    draft.warn(Diagnostic::new(message));
    Ok(vec![furthest])
}

/// The others of `members` stand in if `member` fails.
pub(super) fn on_workstation(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    member: &MemberState,
    members: &[&MemberState],
    out: &Out,
) {
    let recipients = state.spec.age_recipients.clone();
    let ca = ca_to_save(draft, state).filter(|_| !recipients.is_empty());
    if ca.is_some() && *out == Out::Stdout {
        draft.note(Diagnostic::new("standard output takes only the snapshot, so the CA is not saved"));
    }
    if let Some(embedded) = state.embedded().filter(|_| recipients.is_empty() || *out == Out::Stdout) {
        let (name, needed) = (embedded.distribution, embedded.needed_to_restore());
        let note =
            Diagnostic::new(format!("a restore of {name} also needs {needed}, which this snapshot does not hold"));
        draft.note(note.hint("keep a copy of it; it is saved beside a file that etcd_backup_policy.encrypt encrypts"));
    }
    let mut why = format!("into {out}{}", if recipients.is_empty() { "" } else { ", encrypted" });
    why.extend(ca.as_ref().and(out.beside(ca_beside)).map(|file| format!(", with the CA in {file}")));
    // A snapshot from before a change must not fail for want of them.
    let archive = out.beside(files_beside).filter(|_| draft.given.request.out.is_some());
    let files = archive.as_ref().map(|_| state.spec.backup_files.clone()).unwrap_or_default();
    why.extend(archive.filter(|_| !files.is_empty()).map(|file| format!(", and the policy's files in {file}")));
    let destination = Destination::Local(Box::new(Saving { out: out.clone(), recipients, ca, files }));
    let others = members.iter().map(|other| &other.host.name).filter(|host| **host != member.host.name);
    let stand_ins = others.map(|host| (host.clone(), destination.clone())).collect();
    let snapshot = ClusterOp::Snapshot(Snapshot { occasion: Occasion::Manual, destination, stand_ins });
    draft.queue(&member.host.name, state.change(&member.host.name, why, snapshot));
}

/// From a member that has the key too, if any does.
fn ca_to_save(draft: &Draft<'_>, state: &ClusterState) -> Option<Secret> {
    let held = state.members.iter().filter_map(|member| {
        let (facts, ca) = (draft.hosts.get(&member.host.name)?, member.host.layout.ca());
        Some((facts.text(&ca.certificate)?, facts.text(&ca.key)))
    });
    let (certificate, key) = held.min_by_key(|(_, key)| key.is_none())?;
    Some(Secret::new(format!("{certificate}\n{}", key.unwrap_or_default())))
}

fn on_host(draft: &mut Draft<'_>, state: &ClusterState, members: &[&MemberState]) -> Result<(), Refusal> {
    let (name, job) = (state.kind.name, ScheduledJob::backup(state.kind));
    let mut donors = donors(draft, state, members, "save it on this machine with --out FILE")?;
    donors.retain(|donor| donor.is_installed);
    let wants_upload = state.spec.bucket().is_some();
    let can_upload = |member: &MemberState| {
        let credentials = draft.hosts.get(&member.host.name).and_then(|facts| facts.text(&job.credentials_file()));
        wants_upload && credentials.is_some_and(|text| text.contains(KEY_VARIABLES[0]))
    };
    donors.sort_by_key(|donor| !can_upload(donor.member));
    let (donor, others) = donors.split_first().ok_or_else(|| {
        let message = match state.members.iter().all(MemberState::is_unadopted) {
            true => format!("{name} is not adopted, so no backup can be kept on its hosts"),
            false => format!("no member of {name} has etcdctl"),
        };
        Reason::UnfitHost.refuse(message).hint("save it here with --out FILE")
    })?;
    let uploads = can_upload(donor.member);
    let why = format!("into {}{}", donor.member.host.layout.backup_dir(), if uploads { " and S3" } else { "" });
    // One that cannot upload would quietly leave the bucket out.
    let others = others.split_at(others.partition_point(|other| can_upload(other.member) == uploads)).0;
    let place = |donor: &Donor<'_>| OnHost { uploader: uploads.then(|| job.clone()), ..donor.place(draft, state) };
    let snapshot = donor.change(others, state, Occasion::Manual, place, why);
    if wants_upload && !uploads {
        let message = format!("the backup of {name} will not reach S3, since the backup policy is not installed");
        draft.warn(Diagnostic::new(message).hint("run `etcdform apply`"));
    }
    queue(draft, snapshot);
    Ok(())
}
