//! A member's process: what it runs with, and what supervises it.

use std::collections::BTreeMap;
use std::fmt;

use super::Origin;
use crate::env_file::{self, Environment};
use crate::etcd::settings;

/// What stands for NUL in a process's arguments and environment.
const SEPARATOR: char = '\x01';

#[derive(Clone, Default)]
pub struct Process {
    pub pid: u32,
    pub supervisor: Supervisor,
    /// Differs from one start to the next.
    pub invocation: String,
    /// Its environment, with each flag or line of its config file under the name of its variable.
    pub settings: Environment,
    /// Absent when a unit that etcdform did not write started it.
    pub started_with: Option<Digests>,
    /// Known only then.
    pub origin: Option<Origin>,
    /// Its listeners' addresses mean nothing on the host.
    pub has_own_network: bool,
    /// Set if Docker runs it.
    pub container: Option<String>,
    /// It is in a pod that was made through the API, and so is some workload's own.
    pub is_workload: bool,
    /// A signal has stopped it.
    pub is_frozen: bool,
}

/// Its settings may hold secrets.
impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Process").field("pid", &self.pid).field("supervisor", &self.supervisor).finish_non_exhaustive()
    }
}

/// SHA-256 of the files that etcd reads only when it starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Digests {
    /// The runtime's files, by path.
    pub files: BTreeMap<String, String>,
    pub ca: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Supervisor {
    /// The member's own runtime, through which etcdform can stop and start it.
    #[default]
    Runtime,
    OtherUnit(String),
    StaticPod,
    Container,
    Unknown,
}

impl fmt::Display for Supervisor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Runtime => f.write_str("its own unit"),
            Self::OtherUnit(unit) => write!(f, "the unit {unit}"),
            Self::StaticPod => f.write_str("the kubelet"),
            Self::Container => f.write_str("a container runtime"),
            Self::Unknown => f.write_str("something other than systemd"),
        }
    }
}

fn is_container_id(word: &str) -> bool {
    word.len() == 64 && word.chars().all(|c| c.is_ascii_hexdigit())
}

impl Supervisor {
    /// By the innermost cgroup that says anything, since the host itself may be a container.
    fn of(cgroup: &str) -> Self {
        // Any user can give their own systemd's units and scopes any name.
        if cgroup.contains("/user@") {
            return Self::Unknown;
        }
        // A pod that was made through the API has dashes or underscores in its ID.
        let is_static_id = |rest: &str| rest.bytes().take_while(u8::is_ascii_hexdigit).count() == 32;
        let is_static_pod = cgroup.contains("kubepods") && cgroup.split("pod").skip(1).any(is_static_id);
        let judge = |name: &str| match name {
            _ if name.split(['-', '.', ':']).any(is_container_id) => {
                Some(if is_static_pod { Self::StaticPod } else { Self::Container })
            }
            _ if name.ends_with(".service") => Some(Self::OtherUnit(name.to_owned())),
            _ => name.ends_with(".scope").then_some(Self::Unknown),
        };
        cgroup.rsplit('/').find_map(judge).unwrap_or(Self::Unknown)
    }
}

/// A process that may be etcd, before it is known whose member it is.
pub struct Candidate {
    pub process: Process,
    /// The database files that it has open, as the host names them.
    pub databases: Vec<String>,
    pub shares_network: bool,
    pub in_unit: InUnit,
    pub container: Container,
}

/// How a process stands to the system unit that it runs in.
#[derive(Clone, Debug, Default)]
pub struct InUnit {
    pub main_pid: Option<u32>,
    /// The real user IDs of the process and of the unit's main process.
    pub uids: Vec<u32>,
}

/// What is known only of a process in a pod.
#[derive(Clone, Default)]
pub struct Container {
    /// etcd's programs, as the host reaches them.
    pub programs: Vec<String>,
    /// The variables that its flags stand for.
    pub flags: Vec<String>,
    /// In clock ticks since the boot.
    pub start: u64,
    /// Its CA file was written after it started, so it has not read that.
    pub has_newer_ca: bool,
}

/// Reads `NOW UPTIME START CA_WRITTEN`. Linux counts a process's start in hundredths of a second.
fn times(line: &str) -> Option<(u64, bool)> {
    let [now, uptime, start, written] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
    let seconds = |text: &str| text.parse::<f64>().ok();
    let started = seconds(now)? - seconds(uptime)? + seconds(start)? / 100.0;
    Some((start.parse().ok()?, seconds(written).is_some_and(|written| written > started)))
}

impl Candidate {
    /// `None` for a process that has just exited.
    pub fn read(pid: u32, about: &str, arguments: &str, environment: &str) -> Option<Self> {
        let labelled = |label| about.lines().filter_map(move |line| line.strip_prefix(label));
        let arguments: Vec<String> = arguments.split_terminator(SEPARATOR).map(str::to_owned).collect();
        arguments.first()?;
        let variables = environment.split(SEPARATOR).filter_map(|pair| pair.split_once('='));
        let mut settings: Environment = variables.map(|(name, value)| (name.into(), value.into())).collect();
        settings::put_usual_back(&mut settings);
        let flags = settings::from_command(&arguments);
        settings.extend(flags.clone());
        let (start, has_newer_ca) = labelled("times ").find_map(times).unwrap_or_default();
        let programs = labelled("program ").map(str::to_owned).collect();
        // Under cgroup v1 only systemd's own hierarchy is sure to name the unit.
        let cgroup = |hierarchy| labelled("cgroup ").find_map(|line| line.split_once(':')?.1.strip_prefix(hierarchy));
        let cgroup = cgroup("name=systemd:").or_else(|| cgroup(":")).unwrap_or_default();
        let supervisor = Supervisor::of(cgroup);
        let is_container = supervisor == Supervisor::Container;
        let mut words = cgroup.rsplit(['/', '-', '.', ':']).skip_while(|word| !is_container_id(word));
        let container = match (words.next(), words.next()) {
            (Some(id), Some("docker")) if is_container => Some(id.to_owned()),
            _ => None,
        };
        let is_workload = is_container && cgroup.contains("kubepods");
        let has_own_network = is_container && !about.lines().any(|line| line == "host-network");
        Some(Self {
            process: Process {
                pid,
                supervisor,
                settings,
                container,
                is_workload,
                has_own_network,
                is_frozen: about.lines().any(|line| line == "frozen"),
                ..Process::default()
            },
            databases: labelled("holds ").map(str::to_owned).collect(),
            container: Container { programs, flags: flags.into_keys().collect(), start, has_newer_ca },
            in_unit: InUnit {
                main_pid: labelled("main ").find_map(|pid| pid.parse().ok()),
                uids: labelled("uid ").filter_map(|uid| uid.parse().ok()).collect(),
            },
            shares_network: about.lines().any(|line| line == "host-network"),
        })
    }

    pub fn client_ports(&self) -> impl Iterator<Item = u16> {
        env_file::addresses(settings::listen_client_urls(&self.process.settings)).into_iter().map(|(_, port)| port)
    }
}

impl Process {
    /// Whether it is a member that serves its own data, which a proxy or a gateway does not.
    pub fn is_member(&self) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.is_etcd(&self.settings))
    }

    pub fn config_file(&self) -> Option<&String> {
        self.settings.get(settings::CONFIG_FILE).filter(|path| !path.is_empty())
    }

    pub(super) fn take_config_file(&mut self, text: &str) {
        settings::take_config_file(&mut self.settings, settings::from_config_file(text).unwrap_or_default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_cgroup_names_the_supervisor() {
        let (id, pod) = ("ab".repeat(32), "c1".repeat(16));
        let tenant = "0a1b2c3d_0a1b_0a1b_0a1b_0a1b2c3d4e5f";
        for (cgroup, expected) in [
            (format!("/docker/{id}/system.slice/etcd3.service"), Supervisor::OtherUnit("etcd3.service".into())),
            (
                format!("/kubepods.slice/kubepods-burstable-pod{pod}.slice/cri-containerd-{id}.scope"),
                Supervisor::StaticPod,
            ),
            (format!("/kubepods/burstable/pod{pod}/{id}"), Supervisor::StaticPod),
            (format!("/kubepods.slice/kubepods-pod{tenant}.slice/crio-{id}.scope"), Supervisor::Container),
            (
                format!("/system.slice/containerd.service/kubepods-pod{pod}.slice:cri-containerd:{id}"),
                Supervisor::StaticPod,
            ),
            (format!("/system.slice/docker-{id}.scope"), Supervisor::Container),
            ("/user.slice/user@0.service/session-1.scope".to_owned(), Supervisor::Unknown),
            (String::new(), Supervisor::Unknown),
        ] {
            assert_eq!(Supervisor::of(&cgroup), expected, "{cgroup}");
        }
    }

    #[test]
    fn flags_beat_the_environment_and_a_config_file_beats_both() {
        let read = Candidate::read(
            7,
            "",
            "etcd\x01--name=flag\x01--config-file\x01/c\x01",
            "ETCD_NAME=env\x01ETCD_A=1\x01GOGC=5\x01",
        );
        let mut process = read.unwrap().process;
        assert_eq!(process.settings["ETCD_NAME"], "flag");
        process.take_config_file("name: file\n");
        assert_eq!(Vec::from_iter(process.settings.into_values()), ["/c", "file", "5"]);
    }
}
