//! A member as a systemd unit with an env file, laid out as Kubespray does it.

mod bequest;
mod definition;
pub mod drill;
pub mod job;
mod observe;
mod predecessor;
pub mod start;
mod unit_file;

use super::logs::LogSource;
use serde::Serialize;

pub use self::bequest::Bequest;
pub use self::observe::{Manager, Unit, observe_manager, observe_starters};
pub use self::predecessor::{Former, Predecessor, retirement_path};
use super::{
    Definition, File, Guard, HostFiles, InitialCluster, Isolation, MemberConfig, Programs, Runtime, Source, Tool,
    socket_filter,
};
use crate::diagnostic::Diagnostic;
use crate::env_file::Environment;
use crate::host::edit::Edit;
use crate::host::paths::{self, RUN_DIR};
use crate::host::shell::FILES;
use crate::quote::env_value;
use crate::script::{Functions, Script, call};
use crate::spec::{Kind, Layout};
use crate::templates::Templates;
use crate::version::Version;

static MEMBER: Functions = Functions(include_str!("member.sh"));
pub(super) static UNITS: Functions = Functions(include_str!("units.sh"));

/// The first that knows the `@system-service` set of system calls.
pub const OLDEST_SYSTEMD: u32 = 239;
const UNIT_DIR: &str = "/etc/systemd/system";

#[derive(Debug)]
pub struct Systemd {
    cluster: &'static str,
    /// Set until the member has been adopted from it.
    former: Option<Former>,
}

/// What the templates see.
#[derive(Serialize)]
struct Values<'a> {
    #[serde(flatten)]
    member: &'a MemberConfig<'a>,
    run_dir: &'a str,
    env_file: String,
    unit_file: String,
    bootstrap_file: String,
    started_file: String,
}

impl Systemd {
    pub fn of(kind: &Kind) -> Self {
        Self::after(kind, None)
    }

    pub fn after(kind: &Kind, former: Option<Former>) -> Self {
        Self { cluster: kind.name, former }
    }

    /// Runs a script about the member's unit on the former one instead, unless that has been retired.
    fn on_either(&self, function: &'static str) -> Script {
        match self.other_unit() {
            Some(other) => call!(MEMBER, "on_either_unit", function, self.service(), other, retirement_path(other)),
            None => Script::call(&MEMBER, function, vec![self.service()]),
        }
    }

    fn stop_former(&self, listeners: &[(String, u16)]) -> Script {
        let Some(Former { unit, container, .. }) = &self.former else { return Script::default() };
        let removal = container.iter().map(|id| call!(MEMBER, "remove_container", unit, id, socket_filter(listeners)));
        removal.collect::<Script>() + call!(MEMBER, "stop_unit", unit, socket_filter(listeners))
    }

    fn unit_file(&self) -> String {
        unit_path(&self.service())
    }

    fn env_file(&self) -> String {
        format!("/etc/{}.env", self.cluster)
    }

    /// Where the unit notes the digests of the files that it starts with.
    fn started_file(&self) -> String {
        format!("{RUN_DIR}/{}.started", self.cluster)
    }

    pub fn isolation_file(&self) -> String {
        format!("{}.d/etcdform.conf", self.unit_file())
    }

    fn values<'a>(&self, member: &'a MemberConfig<'a>) -> Values<'a> {
        Values {
            member,
            run_dir: RUN_DIR,
            env_file: self.env_file(),
            unit_file: self.unit_file(),
            bootstrap_file: self.initial_cluster_path(),
            started_file: self.started_file(),
        }
    }
}

impl Runtime for Systemd {
    fn service(&self) -> String {
        format!("{}.service", self.cluster)
    }

    fn unit(&self) -> String {
        self.service()
    }

    fn paths(&self) -> Vec<String> {
        vec![self.env_file(), self.unit_file()]
    }

    fn main_path(&self) -> String {
        self.unit_file()
    }

    fn files(
        &self,
        config: &MemberConfig<'_>,
        _: &dyn HostFiles,
        templates: &Templates,
    ) -> Result<Vec<File>, Diagnostic> {
        let values = self.values(config);
        Ok(vec![
            File { path: self.env_file(), text: templates.render("etcd.env.j2", &values)?, mode: 0o640 },
            File { path: self.unit_file(), text: templates.render("etcd.service.j2", &values)?, mode: 0o644 },
        ])
    }

    fn wrapper(&self, config: &MemberConfig<'_>, templates: &Templates) -> Result<String, Diagnostic> {
        templates.render("etcdctl.sh.j2", &self.values(config))
    }

    fn definition(&self, host: &dyn HostFiles) -> Definition {
        definition::read(self, host)
    }

    fn isolation(&self, host: &dyn HostFiles) -> Option<Isolation> {
        Some(definition::isolation(self, host))
    }

    fn guard(&self) -> Option<Guard> {
        None
    }

    fn enabling(&self, enabled: bool) -> Edit {
        if enabled { Edit::Enable(self.service()) } else { Edit::Disable(self.service()) }
    }

    fn programs(&self) -> Programs<'_> {
        Programs::Releases
    }

    fn watched_file(&self) -> Option<String> {
        None
    }

    fn initial_cluster_path(&self) -> String {
        format!("{RUN_DIR}/{}.bootstrap", self.cluster)
    }

    fn tool(&self, host: &dyn HostFiles, layout: &Layout, version: Version, tool: Tool) -> Option<String> {
        [layout.tool(version, tool), layout.linked_tool(tool)].into_iter().find(|path| host.may_run(path))
    }

    fn start(&self) -> Script {
        self.on_either("start_unit")
    }

    fn stop(&self, listeners: &[(String, u16)], drains: bool) -> Script {
        const DRAIN_SECONDS: &str = "0.5";
        let stop = call!(MEMBER, "stop_unit", self.service(), socket_filter(listeners));
        self.stop_former(listeners) + stop.with(drains.then_some(DRAIN_SECONDS))
    }

    fn kill(&self, listeners: &[(String, u16)]) -> Script {
        if self.former.is_some() { self.stop(listeners, false) } else { call!(MEMBER, "kill_unit", self.service()) }
    }

    fn require_stopped(&self) -> Script {
        let units = self.former.iter().map(|former| former.unit.clone()).chain([self.service()]);
        units.map(|unit| call!(MEMBER, "require_stopped", unit)).collect()
    }

    fn give_initial_cluster(&self, initial: &InitialCluster<'_>) -> Script {
        let mut text = format!("ETCD_INITIAL_CLUSTER={}\n", env_value(initial.members));
        if let Some(token) = initial.token {
            text += &format!("ETCD_INITIAL_CLUSTER_STATE=new\nETCD_INITIAL_CLUSTER_TOKEN={}\n", env_value(token));
        }
        call!(MEMBER, "write_run_file", self.initial_cluster_path(), text)
    }

    fn forget_initial_cluster(&self) -> Script {
        call!(FILES, "delete_files", self.initial_cluster_path())
    }

    fn state(&self) -> Script {
        self.on_either("show_unit")
    }

    fn is_down(&self, state: &str) -> bool {
        let property = |name| state.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        match property("SubState=") {
            "auto-restart" | "auto-restart-queued" => true,
            "dead" | "failed" | "dead-before-auto-restart" | "failed-before-auto-restart" => {
                matches!(property("Job="), "" | "0")
            }
            _ => false,
        }
    }

    fn intake(&self, peer_port: u16) -> Script {
        call!(MEMBER, "show_intake", self.service(), peer_port)
    }

    fn logs(&self) -> Script {
        self.on_either("show_log")
    }

    fn last_words(&self) -> Script {
        self.on_either("await_crash") + self.logs()
    }

    fn log_source(&self) -> LogSource {
        LogSource::Unit(self.service())
    }

    fn logs_command(&self) -> String {
        let other = self.other_unit().map(|unit| format!(" -u {unit}"));
        format!("journalctl -u {}{}", self.cluster, other.unwrap_or_default())
    }
}

/// The end of the log of any unit's latest start.
pub fn log_of(unit: &str) -> Script {
    call!(MEMBER, "show_log", unit)
}

/// Whether `start_once_with` can change this setting. A drop-in or a flag would overrule it.
pub fn can_override(kind: &Kind, next: &Definition, name: &str) -> bool {
    next.sources.get(name) == Some(&Source::Own(Systemd::of(kind).env_file()))
}

/// Starts the member's own unit with some settings changed, for this start alone.
pub fn start_once_with(kind: &Kind, settings: &Environment) -> Script {
    let runtime = Systemd::of(kind);
    let text: String = settings.iter().map(|(name, value)| format!("{name}={}\n", env_value(value))).collect();
    call!(MEMBER, "start_unit_once_with", runtime.service(), runtime.initial_cluster_path(), text)
}

pub(super) fn unit_path(unit: &str) -> String {
    format!("{UNIT_DIR}/{unit}")
}

pub(super) fn is_loaded_from(path: &str) -> bool {
    path.starts_with(UNIT_DIR)
}

pub(super) fn is_unit(path: &str) -> bool {
    paths::parent(path) == UNIT_DIR && [".service", ".timer", ".socket"].iter().any(|suffix| path.ends_with(suffix))
}

pub(super) fn is_drop_in(path: &str) -> bool {
    is_loaded_from(path) && paths::parent(path).ends_with(".d")
}

fn alone_unit(kind: &Kind) -> String {
    format!("etcdform-{}-alone.service", kind.name)
}

/// Runs etcd with no network until it has applied its whole log.
pub(super) fn run_alone(
    kind: &Kind,
    user: &str,
    settings: &Environment,
    etcd: &str,
    flags: impl Iterator<Item = String>,
) -> Script {
    let words = settings.iter().map(|(name, value)| format!("{name}={value}")).chain([etcd.to_owned()]).chain(flags);
    call!(MEMBER, "run_alone", alone_unit(kind), user).with(words.map(|word| word.replace('$', "$$")))
}

/// Ends what a killed run left of `run_alone`.
pub(super) fn stop_alone(kind: &Kind) -> Script {
    call!(MEMBER, "stop_if_running", alone_unit(kind))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queued_start_is_not_a_crash_and_an_odd_reply_is_not_down() {
        let states = ["SubState=dead\nJob=41\n", "SubState=dead\nJob=\n", "SubState=auto-restart\nJob=\n", ""];
        assert_eq!(states.map(|state| Systemd::of(&crate::spec::KINDS[0]).is_down(state)), [false, true, true, false]);
    }
}
