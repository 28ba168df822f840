//! A machine: its disk, its accounts, and systemd's view of its units.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::api_server::ApiServer;
use super::cluster_of;
use super::disk::{Body, Disk};
use super::process::Process;

pub type Environment = BTreeMap<String, String>;

pub const UNIT_DIR: &str = "/etc/systemd/system";
pub const PACKAGE_UNIT_DIR: &str = "/lib/systemd/system";
const WANTED_DIR: &str = "/etc/systemd/system/multi-user.target.wants";

#[derive(Clone)]
pub struct Host {
    pub address: String,
    pub is_on: bool,
    pub refuses_login: bool,
    /// Rises when the host loses power.
    pub boot: u64,
    /// Rises when the host's SSH connections are cut.
    pub session: u64,
    pub disk: Disk,
    pub users: BTreeSet<String>,
    pub groups: BTreeSet<String>,
    /// systemd's `DefaultEnvironment`.
    pub manager_environment: Environment,
    pub units: BTreeMap<String, Unit>,
    /// How long a joiner here takes to be sent the database.
    pub transfer_time: Duration,
    /// Ports that something other than etcd listens on.
    pub listeners: BTreeSet<u16>,
    pub is_locked: bool,
    /// Mount points other than the root.
    pub mounts: BTreeSet<String>,
    /// The disk under its data has no room, so no member starts.
    pub is_full: bool,
    pub has_read_only_usr: bool,
    pub has_kubelet: bool,
    pub api_server: Option<ApiServer>,
}

#[derive(Clone, Default)]
pub struct Unit {
    /// As systemd last read it. A changed file counts only after a reload.
    pub loaded: Option<Definition>,
    /// For a static pod, what the kubelet last read.
    pub manifest: Option<String>,
    pub state: State,
    pub invocation: u64,
    pub journal: String,
}

#[derive(Clone, Default)]
pub enum State {
    #[default]
    Dead,
    Running(Box<Process>),
    /// Has exited with a failure, and is started again at this time.
    AutoRestart(Duration),
    /// A timer, or a script that keeps watch.
    Waiting,
}

/// A unit's file and its drop-ins.
#[derive(Clone)]
pub struct Definition {
    settings: Vec<(String, String)>,
}

/// `NAME=value` lines, as units and environment files have them.
pub fn assignments(text: &str) -> impl Iterator<Item = (String, String)> {
    let lines = text.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    lines.filter_map(|line| line.split_once('=')).map(|(name, value)| (name.to_owned(), value.to_owned()))
}

pub fn words(value: &str) -> Vec<String> {
    shlex::split(value).unwrap_or_default()
}

impl Definition {
    pub fn read(disk: &Disk, unit: &str) -> Option<Self> {
        let file = format!("{UNIT_DIR}/{unit}");
        let mut drop_ins = disk.list(&format!("{file}.d"));
        drop_ins.retain(|path| path.ends_with(".conf"));
        let main = disk.text(&file).or_else(|| disk.text(&format!("{PACKAGE_UNIT_DIR}/{unit}")))?;
        let texts = [main].into_iter().chain(drop_ins.iter().filter_map(|path| disk.text(path)));
        Some(Self { settings: texts.flat_map(assignments).collect() })
    }

    /// Every value of a setting since the last empty one, which resets the list.
    pub fn all(&self, name: &str) -> Vec<&str> {
        let values: Vec<&str> =
            self.settings.iter().filter(|(key, _)| key == name).map(|(_, value)| &**value).collect();
        values.rsplit(|value| value.is_empty()).next().unwrap_or_default().to_vec()
    }

    pub fn last(&self, name: &str) -> Option<&str> {
        self.all(name).pop()
    }

    /// The manager's variables, then `Environment=`, then each `EnvironmentFile=`, less `UnsetEnvironment=`.
    pub fn environment(&self, host: &Host) -> Result<Environment, String> {
        let mut environment = host.manager_environment.clone();
        let listed = |name| self.all(name).into_iter().flat_map(words);
        listed("Environment").for_each(|word| environment.extend(assignments(&word)));
        for file in self.all("EnvironmentFile") {
            match host.disk.text(file.trim_start_matches('-')) {
                Some(text) => environment.extend(assignments(text).map(|(name, value)| (name, unquoted(value)))),
                None if file.starts_with('-') => {}
                None => return Err(format!("Failed to load environment files: {file}: No such file or directory")),
            }
        }
        listed("UnsetEnvironment").for_each(|name| drop(environment.remove(&name)));
        Ok(environment)
    }
}

fn unquoted(value: String) -> String {
    if value.starts_with(['"', '\'']) { words(&value).concat() } else { value }
}

impl Host {
    pub fn blank(address: &str) -> Self {
        let (mut disk, root) = (Disk::default(), BTreeSet::from(["root".to_owned()]));
        [UNIT_DIR, "/etc/ssl", "/usr/local/bin", "/var/lib", "/var/backups"]
            .iter()
            .for_each(|path| disk.make_dir(path));
        // The unit of a member without TLS takes its digest, in place of the CA's.
        disk.write("/dev/null", "");
        Self {
            address: address.to_owned(),
            is_on: true,
            refuses_login: false,
            boot: 0,
            session: 0,
            disk,
            users: root.clone(),
            groups: root,
            manager_environment: Environment::new(),
            units: BTreeMap::new(),
            transfer_time: Duration::ZERO,
            listeners: BTreeSet::new(),
            is_locked: false,
            mounts: BTreeSet::new(),
            is_full: false,
            has_read_only_usr: false,
            has_kubelet: false,
            api_server: None,
        }
    }

    /// Loads the unit if systemd does not know it yet.
    pub fn unit(&mut self, name: &str) -> &mut Unit {
        let unit = self.units.entry(name.to_owned()).or_default();
        if unit.loaded.is_none() {
            unit.loaded = Definition::read(&self.disk, name);
        }
        unit
    }

    pub fn daemon_reload(&mut self) {
        self.units.iter_mut().for_each(|(name, unit)| unit.loaded = Definition::read(&self.disk, name));
    }

    pub fn is_enabled(&self, unit: &str) -> bool {
        self.disk.has(&format!("{WANTED_DIR}/{unit}"))
    }

    pub fn enabled_units(&self) -> Vec<String> {
        self.disk.list(WANTED_DIR).iter().map(|path| super::disk::file_name(path).to_owned()).collect()
    }

    pub fn set_enabled(&mut self, unit: &str, enabled: bool) {
        let link = format!("{WANTED_DIR}/{unit}");
        self.disk.remove(&link);
        if enabled {
            let is_packaged = !self.disk.has(&format!("{UNIT_DIR}/{unit}"));
            let folder = if is_packaged { PACKAGE_UNIT_DIR } else { UNIT_DIR };
            self.disk.put(&link, Body::Link(format!("{folder}/{unit}")), 0o777);
        }
    }

    pub fn process(&self, unit: &str) -> Option<&Process> {
        if let State::Running(process) = &self.units.get(unit)?.state { Some(process) } else { None }
    }

    pub fn processes(&self) -> impl Iterator<Item = (&String, &Process)> {
        self.units.keys().filter_map(|unit| Some((unit, self.process(unit)?)))
    }

    /// The process of a cluster's member, and what runs it.
    pub fn member(&self, cluster: &str) -> Option<(&String, &Process)> {
        self.processes().find(|(unit, _)| cluster_of(unit) == Some(cluster))
    }

    /// A program can be reached through `/proc` only while it runs.
    pub(super) fn forget_ended_processes(&mut self) {
        for folder in self.disk.list("/proc") {
            if self.processes().all(|(_, process)| folder != format!("/proc/{}", process.pid)) {
                self.disk.remove(&folder);
            }
        }
    }

    /// Every address and port that something listens on.
    pub fn ports(&self) -> impl Iterator<Item = (&str, u16)> {
        let others = self.listeners.iter().map(|port| (self.address.as_str(), *port));
        self.processes().flat_map(|(_, process)| process.listeners()).chain(others)
    }

    pub fn cut_links(&mut self) {
        self.session += 1;
        self.listeners.clear();
        self.is_locked = false;
    }

    /// Ends every process, and empties `/run`.
    pub fn power_off(&mut self) {
        self.cut_links();
        self.is_on = false;
        self.boot += 1;
        self.units.clear();
        self.api_server = None;
        self.disk.remove("/run");
    }
}
