//! What each playbook action needs changed. One file for each concern.

mod abort;
pub(super) mod adoption;
mod alarms;
pub(super) mod api_servers;
mod backup;
mod backup_policy;
mod bootstrap;
pub mod certificates;
pub(super) mod check;
pub(super) mod clients;
mod configure;
mod defrag;
mod defrag_policy;
mod hold;
mod install;
mod join;
mod keys;
mod kubeadm;
mod latest;
mod lost;
mod ports;
mod record;
mod recover;
mod remove;
mod reset;
mod restore;
mod retire;
mod reunite;
mod revocation;
mod roll;
mod site;
pub(super) mod snapshot;
mod starting_ca;
mod timers;
mod tls_move;
mod upgrade;
mod users;

use super::draft::Draft;
use crate::playbook::{Action, Bound, Instruction};
use crate::refusal::Refusal;

pub(super) fn plan(draft: &mut Draft<'_>, task: &Bound) -> Result<(), Refusal> {
    let action = match &task.work {
        Instruction::Site(jobs) => return site::plan(draft, &task.name, jobs),
        Instruction::Action(action) => action,
    };
    match action {
        Action::CheckHosts => check::hosts(draft),
        Action::CreateUsers => install::users(draft),
        Action::InstallRelease => install::releases(draft),
        Action::IssueCertificates => certificates::issue(draft),
        Action::Configure => configure::plan(draft),
        Action::Bootstrap => bootstrap::plan(draft),
        Action::StartStopped => roll::start_stopped(draft),
        Action::PruneDead => remove::prune_dead(draft),
        Action::Join => join::plan(draft),
        Action::Roll => roll::changed(draft),
        Action::ReloadClients => clients::refresh(draft),
        Action::SetEndpoints => api_servers::set_endpoints(draft),
        Action::Prune => remove::prune(draft),
        Action::ScheduleBackups => backup_policy::plan(draft),
        Action::ScheduleDefrag => defrag_policy::plan(draft),
        Action::CreateBackup => backup::create(draft),
        Action::Record => record::outcome(draft),
        Action::Restart => roll::everyone(draft),
        Action::Upgrade => upgrade::up(draft),
        Action::Downgrade => upgrade::down(draft),
        Action::RotateCertificates => certificates::rotate(draft),
        Action::RotateCa => certificates::rotate_ca(draft),
        Action::RevokeCertificates => certificates::revoke(draft),
        Action::SetUsers => users::set(draft),
        Action::SetAuthentication => users::authentication(draft),
        Action::RemoveMember => remove::subject(draft),
        Action::DiscardMember => remove::discard(draft),
        Action::StopMember => hold::stop(draft),
        Action::StartMember => hold::start(draft),
        Action::Reset => reset::plan(draft),
        Action::Restore => restore::plan(draft),
        Action::RestoreKeys => keys::restore(draft),
        Action::Recover => recover::plan(draft),
        Action::Abort => abort::plan(draft),
        Action::Defrag => defrag::plan(draft),
    }
}
