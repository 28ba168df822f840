//! Asks systemd about itself and about a member's unit, and reads its answers.

use std::collections::{BTreeMap, BTreeSet};

use super::definition::{MANAGER_SETTINGS, drop_in_dirs};
use super::job::{Purpose, ScheduledJob};
use super::{Systemd, unit_file};
use crate::env_file::Environment;
use crate::script::{Functions, Script, call};

static OBSERVE: Functions = Functions(include_str!("observe.sh"));

pub fn observe_manager() -> Script {
    call!(OBSERVE, "observe_manager", MANAGER_SETTINGS)
}

/// The units that may start another tool's etcd. It comes after the processes have been looked at.
pub fn observe_starters() -> Script {
    call!(OBSERVE, "observe_starters")
}

pub struct Manager {
    pub version: Option<u32>,
    pub environment: Environment,
}

fn property<'a>(shown: &'a str, name: &str) -> &'a str {
    shown.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
}

impl Manager {
    pub fn read(shown: &str) -> Self {
        let version = property(shown, "Version").split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
        Self {
            version: version.and_then(|digits| digits.parse().ok()),
            environment: unit_file::assignments(property(shown, "Environment")).collect(),
        }
    }
}

/// A member's unit as systemd has it loaded.
pub struct Unit {
    /// Its real name, where it was asked about by an alias.
    pub name: String,
    /// Its own file, and then its drop-ins.
    pub files: Vec<String>,
    pub enabled: bool,
    /// `None` if there is no such unit.
    pub user: Option<String>,
    pub crashing: bool,
    pub is_masked: bool,
    pub is_starting: bool,
    pub main_pid: Option<u32>,
    /// Whether it and its user are still there once it has stopped.
    pub is_lasting: bool,
    /// systemd's ID for this one start.
    pub invocation: String,
    /// The SHA-256 of each of the member's files as this start found it, and that of the CA.
    pub started_with: Option<(BTreeMap<String, String>, String)>,
    /// The scheduled jobs whose timers run, and start at boot.
    pub timers: BTreeSet<Purpose>,
}

impl Systemd {
    pub fn observe(&self, jobs: &[ScheduledJob]) -> Script {
        let timer = |job: &ScheduledJob| {
            call!(OBSERVE, "observe_timer", format!("{} {}", job.purpose.name(), self.cluster), job.timer_file())
        };
        call!(OBSERVE, "observe_unit", self.cluster, self.unit_file(), self.env_file(), self.started_file())
            .with(drop_in_dirs(self))
            + jobs.iter().map(timer).collect()
    }

    /// A unit of another name, which may run the member.
    pub fn observe_other(&self, unit: &str) -> Script {
        call!(OBSERVE, "observe_state", format!("other-unit {}", self.cluster), unit)
    }

    pub fn read_other_unit<'a>(&self, section: impl Fn(&str) -> Option<&'a str>) -> Unit {
        Unit::read(section(&format!("other-unit {}", self.cluster)).unwrap_or_default())
    }

    /// `section` gives a part of the output of `observe` by its name.
    pub fn read_unit<'a>(&self, section: impl Fn(&str) -> Option<&'a str>) -> Unit {
        let section = |name: &str| section(&format!("{name} {}", self.cluster)).unwrap_or_default();
        let is_on = |purpose: &Purpose| {
            let timer = section(&format!("timer {}", purpose.name()));
            property(timer, "ActiveState") == "active" && property(timer, "UnitFileState") == "enabled"
        };
        let unit = Unit::read(section("unit"));
        let started_with = self.digests(section("started"), &unit.invocation);
        Unit { timers: Purpose::ALL.into_iter().filter(is_on).collect(), started_with, ..unit }
    }

    fn digests(&self, started: &str, invocation: &str) -> Option<(BTreeMap<String, String>, String)> {
        let mut words =
            started.lines().filter_map(|line| line.trim_start_matches('\\').split(' ').next()).map(str::to_owned);
        words.next().filter(|recorded| recorded == invocation)?;
        Some(([(self.unit_file(), words.next()?), (self.env_file(), words.next()?)].into(), words.next()?))
    }
}

impl Unit {
    /// From what `observe_state` shows.
    pub fn read(unit: &str) -> Self {
        let (state, invocation) = (property(unit, "SubState"), property(unit, "InvocationID"));
        let user = Some(property(unit, "User")).filter(|user| !user.is_empty()).unwrap_or("root");
        Self {
            name: property(unit, "Id").to_owned(),
            files: ["FragmentPath", "DropInPaths"]
                .into_iter()
                .flat_map(|name| property(unit, name).split_whitespace())
                .map(str::to_owned)
                .collect(),
            enabled: property(unit, "UnitFileState") == "enabled",
            user: (property(unit, "LoadState") == "loaded").then(|| user.to_owned()),
            crashing: state.starts_with("auto-restart") || state == "failed",
            is_masked: property(unit, "LoadState") == "masked",
            is_starting: state.starts_with("start"),
            main_pid: property(unit, "MainPID").parse().ok().filter(|pid| *pid != 0),
            is_lasting: property(unit, "Transient") != "yes" && property(unit, "DynamicUser") != "yes",
            invocation: invocation.to_owned(),
            started_with: None,
            timers: BTreeSet::new(),
        }
    }
}
