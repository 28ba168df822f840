//! Whether a process that looks like etcd may be believed. Any user can start one, with any name and any settings.

use std::collections::BTreeSet;

use super::process::Candidate;
use super::{HostFacts, Supervisor};
use crate::etcd::Url;
use crate::etcd::settings::{ADVERTISE_CLIENT_URLS, LISTEN_CLIENT_URLS};
use crate::runtime::{Runtime, systemd::Systemd};
use crate::spec::{KINDS, Kind};

/// How a process stands to the system unit that it runs in.
#[derive(Clone, Debug, Default)]
pub(super) struct InUnit {
    pub main_pid: Option<u32>,
    /// The real user IDs of the process and of the unit's main process.
    pub uids: Vec<u32>,
}

/// True if it has a member's database open, or if root arranged for it to run. Only such a process gives settings,
/// paths or programs. `main_pids` are those of the members' own units.
pub(super) fn is_attested(candidate: &Candidate, main_pids: &[u32]) -> bool {
    let process = &candidate.process;
    if !candidate.databases.is_empty() || main_pids.contains(&process.pid) {
        return true;
    }
    match &process.supervisor {
        Supervisor::Runtime | Supervisor::StaticPod => true,
        Supervisor::Container => !process.is_workload,
        Supervisor::OtherUnit(name) if KINDS.iter().any(|kind| Systemd::of(kind).service() == *name) => true,
        Supervisor::OtherUnit(_) => is_the_units_own(candidate),
        Supervisor::Unknown => false,
    }
}

/// sshd's unit and cron's also hold whatever their users start.
fn is_the_units_own(Candidate { process, in_unit, .. }: &Candidate) -> bool {
    let launchers = process.origin.iter().flat_map(|origin| &origin.launchers);
    if launchers.chain([&process.pid]).any(|pid| Some(*pid) == in_unit.main_pid) {
        return true;
    }
    // A unit that runs as another user than root starts nothing for others.
    matches!(in_unit.uids[..], [own, main] if own == main && main != 0)
}

/// The client ports of a member that does not run, on which something listens all the same.
pub(super) struct Squatted {
    host: String,
    ports: BTreeSet<u16>,
    /// Every name and address under which other hosts may know that host.
    addresses: BTreeSet<String>,
}

impl Squatted {
    pub fn on(host: &str, facts: &HostFacts, kind: &Kind) -> Option<Self> {
        if facts.service(kind).process.is_some() {
            return None;
        }
        let settings = facts.settings(kind);
        let lists = [LISTEN_CLIENT_URLS, ADVERTISE_CLIENT_URLS].map(|name| settings.get(name));
        let urls: Vec<Url> = lists.into_iter().flatten().flat_map(|urls| Url::list(urls)).collect();
        let mut ports: BTreeSet<u16> = urls.iter().map(|url| url.port).chain([kind.client_port]).collect();
        ports.retain(|port| facts.listening.iter().any(|(_, open)| open == port));
        let own = facts.network.addresses.iter().map(|(_, address)| address.to_string());
        let named = urls.into_iter().filter(|url| !url.is_loopback()).map(|url| url.host);
        Some(Self { host: host.to_owned(), ports, addresses: own.chain(named).collect() })
    }

    pub fn is_reached(&self, from: &str, url: &Url) -> bool {
        self.ports.contains(&url.port) && (self.addresses.contains(&url.host) || from == self.host && url.is_loopback())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_root_arranged_or_what_holds_the_data_is_believed() {
        let (id, pod) = ("ab".repeat(32), "c1".repeat(16));
        let in_a_pod = format!("kubepods-pod{pod}.slice/cri-containerd-{id}.scope");
        for (about, expected) in [
            ("cgroup 0::/system.slice/kv.service\nmain 9".to_owned(), true),
            ("cgroup 0::/system.slice/kv.service\nmain 8\nuid 70\nuid 70".to_owned(), true),
            ("cgroup 0::/system.slice/etcd.service\nmain 8\nuid 70\nuid 0".to_owned(), true),
            ("cgroup 0::/user.slice/session-1.scope\nholds /var/lib/etcd/member/snap/db".to_owned(), true),
            (format!("cgroup 0::/kubepods.slice/{in_a_pod}"), true),
            (format!("cgroup 0::/system.slice/docker-{id}.scope"), true),
            ("cgroup 0::/system.slice/ssh.service\nmain 8\nuid 1000\nuid 0".to_owned(), false),
            ("cgroup 0::/system.slice/ssh.service\nmain 8\nuid 0\nuid 0".to_owned(), false),
            ("cgroup 0::/user.slice/session-1.scope".to_owned(), false),
            ("cgroup 0::/user.slice/user@1000.service/etcd.service\nmain 9".to_owned(), false),
            (format!("cgroup 0::/user.slice/user@1000.service/{in_a_pod}"), false),
            (format!("cgroup 0::/user.slice/user@1000.service/docker-{id}.scope"), false),
            (format!("cgroup 0::/kubepods.slice/kubepods-pod0a1b2c3d_0a1b.slice/crio-{id}.scope"), false),
        ] {
            let candidate = Candidate::read(9, &about, "etcd\0", "").unwrap();
            assert_eq!(is_attested(&candidate, &[]), expected, "{about}");
        }
    }
}
