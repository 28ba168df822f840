//! What another tool's unit says beyond how to start etcd. Each setting is replaced by etcdform's unit, carried over
//! into a drop-in, or else stands in the way of the adoption.

use super::{Systemd, definition, retirement_path, unit_file};
use crate::host::paths;
use crate::runtime::{File, HostFiles, Runtime};
use crate::spec::Resources;

/// etcdform's unit has its own way to start, stop, log and confine the member. A `*` stands for any ending.
const REPLACED: &str = "Description Documentation SourcePath StartLimit* Type NotifyAccess User Group ExecStart \
    ExecReload Environment EnvironmentFile PassEnvironment UnsetEnvironment Restart* Timeout* Kill* SendSIG* PIDFile \
    GuessMainPID RemainAfterExit SuccessExitStatus PermissionsStartOnly WorkingDirectory StateDirectory* Standard* \
    Syslog* UMask OOMScoreAdjust LimitMEMLOCK Protect* PrivateTmp PrivateDevices NoNewPrivileges Restrict* SystemCall* \
    CapabilityBoundingSet AmbientCapabilities ReadWrite* ReadOnly* LockPersonality MemoryDenyWriteExecute";
/// These name other units.
const DEPENDENCIES: &str = "After Before Wants Requires Requisite BindsTo PartOf Conflicts OnFailure OnSuccess";
/// These mean the same in any unit.
const CARRIED: &str = "RequiresMountsFor WantsMountsFor Condition* Assert* Limit* Memory* CPU* IO* BlockIO* Startup* \
    Tasks* Nice Slice Allowed* NUMA* OOMPolicy ManagedOOM* IPAddress* IPAccounting SupplementaryGroups Inaccessible* \
    RuntimeDirectory* LogsDirectory* LogRateLimit*";
/// The Go runtime's limits.
const VARIABLES: [&str; 3] = ["GOMAXPROCS", "GOMEMLIMIT", "GOGC"];
/// What etcdform's unit allows.
const OPEN_FILES: u64 = 65536;

fn is_among(names: &str, key: &str) -> bool {
    names.split_whitespace().any(|name| name.strip_suffix('*').map_or(name == key, |start| key.starts_with(start)))
}

#[derive(Default)]
pub struct Bequest {
    /// `None` if there is nothing to carry over.
    pub drop_in: Option<File>,
    /// Each setting's name, with its file. A value may hold a secret.
    pub obstacles: Vec<(String, String)>,
}

enum Fate {
    Dropped,
    Carried(String),
    Obstacle,
}

impl Systemd {
    /// It sorts first, so that the site's other drop-ins still override it.
    pub fn bequest_path(&self) -> String {
        format!("{}.d/00-adopted.conf", self.unit_file())
    }

    /// `files` are the other unit's own and its drop-ins, in the order in which they apply.
    pub fn bequest(&self, host: &dyn HostFiles, files: &[String], resources: &Resources) -> Bequest {
        let (folders, outdated) = (definition::drop_in_dirs(self), self.outdated_drop_ins(host));
        let retirement = self.other_unit().map(|unit| retirement_path(unit));
        let stays = |path: &String| folders.iter().any(|dir| dir == paths::parent(path)) && !outdated.contains(path);
        let (mut text, mut obstacles) = (String::new(), Vec::new());
        for section in ["Unit", "Service"] {
            let mut settings: Vec<(&String, String, String)> = Vec::new();
            for path in files.iter().filter(|path| Some(*path) != retirement.as_ref()) {
                for (key, value) in unit_file::settings(host.text(path).unwrap_or_default(), section) {
                    if value.is_empty() {
                        settings.retain(|(_, earlier, _)| *earlier != key);
                    } else if !stays(path) && !is_named(resources, &key) {
                        settings.push((path, key, value));
                    }
                }
            }
            let mut lines = String::new();
            for (path, key, value) in settings {
                match self.fate(&key, &value) {
                    Fate::Dropped => {}
                    Fate::Carried(value) => lines += &format!("{key}={value}\n"),
                    Fate::Obstacle => obstacles.push((key, path.clone())),
                }
            }
            if !lines.is_empty() {
                text += &format!("[{section}]\n{lines}");
            }
        }
        obstacles.dedup();
        let heading = "# Carried over by etcdform from the unit that ran this member before. It is yours to change.\n";
        let file = |text| File { path: self.bequest_path(), text: format!("{heading}{text}"), mode: 0o644 };
        Bequest { drop_in: (!text.is_empty()).then(|| file(text)), obstacles }
    }

    /// The drop-in without the limits that the inventory has come to name, which it would override.
    pub fn bequest_under(&self, host: &dyn HostFiles, resources: &Resources) -> Option<File> {
        let (path, mut text) = (self.bequest_path(), String::new());
        let before = host.text(&path)?;
        let is_kept = |line: &&str| !line.split_once('=').is_some_and(|(key, _)| is_named(resources, key.trim()));
        text.extend(before.split_inclusive('\n').filter(is_kept));
        (text != before).then_some(File { path, text, mode: 0o644 })
    }

    fn fate(&self, key: &str, value: &str) -> Fate {
        let leaves_docker = self.former.as_ref().is_some_and(|former| former.container.is_some());
        let carry = |words: Vec<String>| if words.is_empty() { Fate::Dropped } else { Fate::Carried(words.join(" ")) };
        if key == "Environment" {
            let is_plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric());
            let limits =
                unit_file::assignments(value).filter(|(name, text)| VARIABLES.contains(&&**name) && is_plain(text));
            return carry(limits.map(|(name, text)| format!("{name}={text}")).collect());
        }
        let is_lower = || value.split(':').all(|limit| limit.parse().is_ok_and(|limit: u64| limit <= OPEN_FILES));
        let runs_docker = || unit_file::words(value).first().is_some_and(|program| program.ends_with("/docker"));
        if is_among(REPLACED, key)
            || key.starts_with("X-")
            || key == "LimitNOFILE" && is_lower()
            || key.starts_with("Exec") && leaves_docker && runs_docker()
        {
            return Fate::Dropped;
        }
        // etcdform's unit is no instance of a template.
        if value.to_lowercase().contains("%i") {
            return Fate::Obstacle;
        }
        if is_among(DEPENDENCIES, key) {
            let is_moot = |unit: &str| {
                ["network.target", "network-online.target", &self.service()].contains(&unit)
                    || self.other_unit().is_some_and(|former| former == unit)
                    || leaves_docker && unit.starts_with("docker.")
            };
            return carry(value.split_whitespace().filter(|unit| !is_moot(unit)).map(str::to_owned).collect());
        }
        if is_among(CARRIED, key) { Fate::Carried(value.to_owned()) } else { Fate::Obstacle }
    }
}

/// Whether the inventory gives this limit, under its present name or its former one.
fn is_named(Resources { memory_max, cpu_weight, io_weight }: &Resources, key: &str) -> bool {
    match key {
        "MemoryMax" | "MemoryLimit" => memory_max.is_some(),
        "CPUWeight" | "CPUShares" => cpu_weight.is_some(),
        "IOWeight" | "BlockIOWeight" => io_weight.is_some(),
        _ => false,
    }
}
