//! What stays the job of k3s, RKE2 or k0s, which would undo or be broken by a change from outside.

use super::draft::Draft;
use crate::kubernetes::distribution::Job;
use crate::playbook::Action;
use crate::refusal::{Reason, Refusal};

/// For an action that would write on the hosts.
pub(super) fn require_none(draft: &Draft<'_>, action: Action) -> Result<(), Refusal> {
    let Some(embedded) = draft.site.clusters.iter().find_map(|state| state.embedded()) else { return Ok(()) };
    let (job, what) = match action {
        Action::Restart => (Job::Restart, "restarting it"),
        Action::StartMember => (Job::Start, "starting it"),
        Action::StopMember => (Job::Stop, "stopping it"),
        Action::RemoveMember => (Job::Remove, "removing a member"),
        Action::DiscardMember => (Job::Replace, "replacing a member"),
        Action::Restore => (Job::Restore, "restoring it"),
        Action::Recover => (Job::Recover, "recovering it"),
        Action::CreateBackup => (Job::Backup, "keeping backups on its hosts"),
        Action::RotateCertificates => (Job::Certificates, "renewing its certificates"),
        Action::RotateCa | Action::RevokeCertificates => (Job::RotateCa, "changing whom it trusts"),
        Action::Upgrade | Action::Downgrade => (Job::Version, "changing its version"),
        Action::Reset => (Job::Reset, "removing it"),
        _ => (Job::Configure, "setting it up"),
    };
    let (name, way) = (embedded.distribution, embedded.way_to(job));
    let hint = if job == Job::Backup { format!("{way}, or save one on this machine with --out FILE") } else { way };
    Err(Reason::Mismatch.refuse(format!("{name} runs this etcd, so {what} is {name}'s job")).hint(hint))
}
