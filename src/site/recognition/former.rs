//! Recognises what a member can be adopted from, where that is not simply a unit with etcdform's name for it.

use crate::host::paths;
use crate::observe::{Data, HostFacts, Process, Service, Supervisor};
use crate::runtime::Runtime;
use crate::runtime::systemd::{Former, Systemd, Unit, retirement_path};
use crate::spec::Kind;

/// `other` is the unit that runs this member or its fellows, with its name.
pub(super) fn recognise(
    kind: &Kind,
    facts: &HostFacts,
    service: &mut Service,
    own: &Unit,
    other: Option<(&String, &Unit)>,
) {
    let runtime = Systemd::of(kind);
    service.unit_files.clone_from(&own.files);
    let begun = runtime.predecessor(facts).and_then(|predecessor| predecessor.former);
    let is_own = runtime.definition(facts).release.is_some();
    // etcdform's unit would replace this one, which may run another cluster.
    let is_name_taken = |other: &Unit| !is_own && own.name != other.name && (own.main_pid.is_some() || own.enabled);
    let other = other.filter(|(_, unit)| unit.is_lasting && unit.user.is_some() && !is_name_taken(unit));
    let (name, unit) = match (&service.process, other) {
        (Some(process @ Process { container: Some(id), has_own_network: false, .. }), _) => {
            // Such a script makes a new container at each start, so removing this one loses nothing.
            let starts_script = runtime.definition(facts).program.is_some_and(|path| paths::file_name(&path) == "etcd");
            let is_kubesprays = (own.main_pid.is_some() && !is_own && starts_script
                || begun.is_some_and(|begun| begun.container.is_some()))
                && process.config_file().is_none()
                && process.origin.as_ref().is_some_and(|origin| origin.uses_hosts_paths(&process.settings));
            let former = Former { unit: runtime.service(), container: Some(id.clone()), was_enabled: own.enabled };
            service.former = is_kubesprays.then_some(former);
            return;
        }
        (Some(process), Some((name, unit))) if runs_alone(name, unit, process) => (name, unit),
        (None, Some((name, unit)))
            if !is_own
                && !facts.has(&retirement_path(name))
                && (unit.enabled || unit.crashing || service.data != Data::None) =>
        {
            (name, unit)
        }
        (process, _) => {
            if process.as_ref().is_none_or(|process| process.supervisor == Supervisor::Runtime) {
                service.former = begun;
            }
            return;
        }
    };
    let was_enabled = unit.enabled || begun.is_some_and(|begun| begun.was_enabled);
    service.former = Some(Former { unit: name.clone(), container: None, was_enabled });
    service.unit_files.clone_from(&unit.files);
    (service.user, service.crashing, service.is_starting) = (unit.user.clone(), unit.crashing, unit.is_starting);
}

/// Whether the unit is there for this process, as cron's or sshd's is not for what they happen to start.
fn runs_alone(name: &str, unit: &Unit, process: &Process) -> bool {
    let launchers = process.origin.iter().flat_map(|origin| &origin.launchers);
    process.supervisor == Supervisor::OtherUnit(name.to_owned())
        && launchers.chain([&process.pid]).any(|pid| Some(*pid) == unit.main_pid)
}
