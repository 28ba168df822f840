//! Faults of a host: its system, its addresses and its disks.

use std::collections::{BTreeMap, BTreeSet};

use super::Causes;
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::{Code, Finding};
use crate::env_file;
use crate::etcd::Url;
use crate::observe::{Address, Facts, HostFacts, Stranger, hung};
use crate::runtime::systemd::OLDEST_SYSTEMD;
use crate::site::{ClusterState, Disk, Liveness, MemberState};
use crate::spec::Host;
use crate::units::{bytes, list};
use crate::version::Arch;

/// etcd allocates each log file whole, and dies when it cannot.
const LOG_FILE: u64 = 64_000_000;
/// Two log files, which etcd allocates as it starts, and room to spare.
const ROOM_TO_START: u64 = 192 << 20;

pub(super) fn diagnose(causes: &mut Causes, facts: &Facts, clusters: &[&ClusterState]) {
    for (host, problem) in &facts.unknown {
        let without_quorum = clusters.iter().any(|state| state.has_quorum() == Some(false));
        let is_down = |state: &&ClusterState| {
            state.member(host).is_some() && state.has_quorum().is_some() && !state.quorum().is_healthy(host)
        };
        let task = match (clusters.iter().any(is_down) && !facts.denied.contains(host), without_quorum) {
            (false, _) => (facts.denied.contains(host) && problem.hint.is_none()).then(|| "mend the login".to_owned()),
            (true, true) => Some("bring the host back, or name it in `etcdform recover --lost`".to_owned()),
            (true, false) if clusters.iter().all(|state| has_left(state, host)) => {
                Some("bring the host back, or take it out of the inventory".to_owned())
            }
            (true, false) => Some(format!("bring the host back, or run `etcdform member remove {host}`")),
        };
        causes.blame(&[host], unreachable(host, problem, task));
    }
    causes.add(hung_backup_folders(facts));
}

/// One finding for each mount point, since the hosts may well share its server.
fn hung_backup_folders(facts: &Facts) -> Vec<Finding> {
    let mut hosts: BTreeMap<&String, Vec<&String>> = BTreeMap::new();
    for (host, observed) in &facts.hosts {
        observed.hung.iter().for_each(|point| hosts.entry(point).or_default().push(host));
    }
    let finding = |(point, hosts): (&String, _)| {
        hung::finding(point, &format!(" on {}", list(hosts))).detail("no snapshot can be saved or read there")
    };
    hosts.into_iter().map(finding).collect()
}

fn has_left(state: &ClusterState, host: &str) -> bool {
    state.has_member_list
        && state.unlisted_members.is_empty()
        && state.member(host).is_none_or(|member| member.peer.is_none())
}

/// What the login itself suggests comes before `task`.
pub fn unreachable(host: &str, problem: &Diagnostic, task: Option<String>) -> Finding {
    // It answers, and has said what is wrong.
    if problem.diagnosis.is_some() {
        return Code::HostUnreachable
            .of(Diagnostic { message: format!("on {host}, {}", problem.message), ..problem.clone() });
    }
    let tasks: Vec<String> = problem.hint.clone().into_iter().chain(task).collect();
    let hint = if tasks.is_empty() { "bring the host back".to_owned() } else { tasks.join("; ") };
    let message = format!("{host} cannot be reached: {}", problem.message);
    Code::HostUnreachable.of(Diagnostic { message, ..problem.clone() }.hint(hint))
}

pub fn host_faults(host: &Host, facts: &HostFacts, runs_etcd: bool) -> Vec<Finding> {
    let name = &host.name;
    let unfit = |applies: bool, message: String, task: &str| applies.then(|| Code::UnfitHost.for_person(message, task));
    let systemd = facts.systemd_version.unwrap_or(OLDEST_SYSTEMD);
    let settings = [host.layout.cert_dir.as_str(), crate::host::paths::STATE_DIR];
    [
        unfit(
            !facts.is_root,
            format!("commands on {name} do not run as root"),
            "log in as root, or set ansible_become: true",
        ),
        unfit(
            runs_etcd && !facts.has_systemd,
            format!("{name} does not run systemd"),
            "members need a Linux host with systemd",
        ),
        unfit(
            runs_etcd && systemd < OLDEST_SYSTEMD,
            format!("{name} runs systemd {systemd}, and the units need {OLDEST_SYSTEMD} or later"),
            "upgrade its operating system",
        ),
        unfit(
            runs_etcd && Arch::named(&facts.machine).is_none(),
            format!("{name} is {}, for which etcd has no release", facts.machine),
            "use amd64, arm64, ppc64le or s390x",
        ),
        facts.lacking_programs(name),
        settings.into_iter().find_map(|folder| read_only(name, facts, folder, "")),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn read_only(host: &str, facts: &HostFacts, folder: &str, otherwise: &str) -> Option<Finding> {
    let point = &facts.mounts.under.get(folder).filter(|filesystem| filesystem.is_read_only)?.mount_point;
    Some(Code::ReadOnlyFilesystem.for_person(
        format!("{folder} on {host} is on a read-only filesystem, {point}"),
        format!("mount {point} read-write, after `dmesg` has shown that no disk error is behind this{otherwise}"),
    ))
}

/// It matters only when a release is to be installed.
pub fn read_only_programs(host: &Host, facts: &HostFacts) -> Option<Finding> {
    read_only(&host.name, facts, &host.layout.releases_dir(), "; or set bin_dir to a directory such as /opt/bin")
}

/// Why a member cannot write its data, whether or not it serves at this moment.
pub fn storage_fault(member: &MemberState, facts: &HostFacts) -> Option<Finding> {
    let host = &member.host.name;
    member.storage().folders().find_map(|folder| {
        let full = facts.free.get(folder).filter(|free| **free < LOG_FILE && member.disk == Disk::Current);
        read_only(host, facts, folder, "")
            .or(full.map(|free| disk_full(host, folder).detail(format!("{} is free", bytes(*free)))))
    })
}

pub(super) fn disk_full(host: &str, folder: &str) -> Finding {
    Code::DiskFull.for_person(
        format!("the disk under {folder} on {host} is full"),
        format!("free at least {} there; etcd's own member directory must stay as it is", bytes(ROOM_TO_START)),
    )
}

/// What would stop a member as it starts: an address that the host lacks, a port that is taken, or too little room.
pub fn member_faults(state: &ClusterState, member: &MemberState, facts: &HostFacts) -> Vec<Finding> {
    let (host, cluster, addresses) = (&member.host.name, member.kind.name, &member.addresses);
    let mut faults = Vec::new();
    if addresses.listen.parse().is_ok_and(|address| !facts.can_bind(address)) {
        let own = list(facts.network.addresses.iter().map(|(_, address)| address.to_string()));
        faults.push(Code::AddressMissing.for_person(
            format!("{host} does not have the address {} for {cluster} to listen on; it has {own}", addresses.listen),
            "correct `ip`; an address in front of NAT belongs in `access_ip`",
        ));
    }
    faults.extend(taken_ports(member, facts).into_iter().map(|port| port_in_use(member, port)));
    let (folder, needed) = (&member.spec.data_dir, ROOM_TO_START + state.db_size().saturating_mul(2));
    if member.disk != Disk::Current {
        faults.extend(storage_fault(member, facts));
        faults.extend(facts.free.get(folder).filter(|free| **free < needed).map(|free| {
            let (free, needed) = (bytes(*free), bytes(needed));
            let message = format!("{folder} on {host} has {free} free, and a new member needs {needed}");
            Code::LowSpace.for_person(message, "free some space")
        }));
    }
    faults
}

fn port_in_use(member: &MemberState, port: u16) -> Finding {
    Code::PortInUse.for_person(
        format!("port {port}, which {} needs, is already in use on {}", member.kind.name, member.host.name),
        "stop what uses it, which `ss -ltnp` on the host shows",
    )
}

/// A stranger on the port of a member that is down, for whatever reason.
pub fn stranger(member: &MemberState, facts: &HostFacts) -> Option<Finding> {
    let port = member.addresses.client_port;
    if member.liveness != Liveness::Down || facts.listening.iter().all(|(_, open)| *open != port) {
        return None;
    }
    let Stranger { pid, uid, .. } = facts.member_host()?.strangers.iter().find(|one| one.ports.contains(&port))?;
    let user = uid.map(|uid| format!(" of user ID {uid}")).unwrap_or_default();
    let sign = format!("process {pid}{user} looks like etcd, but is not the member, and is sent nothing");
    Some(port_in_use(member, port).detail(sign))
}

fn taken_ports(member: &MemberState, facts: &HostFacts) -> BTreeSet<u16> {
    let addresses = &member.addresses;
    let mut wanted: Vec<Address> = addresses.client_listeners().iter().map(Url::address).collect();
    wanted.push((addresses.listen.clone(), addresses.peer_port));
    wanted.extend(member.metrics_urls().iter().filter_map(|url| env_file::address(url)));
    let service = facts.service(member.kind);
    // A unit that keeps crashing may have held its ports for the moment in which they were listed.
    let runs = service.process.is_some() || service.crashing || service.is_starting;
    let own = if runs { facts.ports(member.kind) } else { Vec::new() };
    let taken = |(address, port): &&Address| {
        let clashes =
            |other: std::net::IpAddr| other.to_string() == *address || ["0.0.0.0", "::"].contains(&address.as_str());
        !own.contains(port)
            && facts.listening.iter().any(|(other, other_port)| other_port == port && other.is_none_or(clashes))
    };
    wanted.iter().filter(taken).map(|(_, port)| *port).collect()
}

pub fn clock_skew(host: &str, facts: &HostFacts) -> Option<Finding> {
    const TOLERATED_SECONDS: u64 = 2;
    let (seconds, side) = (facts.clock_skew.unsigned_abs(), if facts.clock_skew < 0 { "behind" } else { "ahead of" });
    let message = format!("the clock on {host} is {seconds} s {side} this workstation's");
    (seconds > TOLERATED_SECONDS)
        .then(|| Code::ClockSkew.for_person(message, "run NTP on both; certificates and leases depend on the time"))
}

/// kubeadm takes this folder for its own etcd's when it cannot read the cluster's configuration.
pub fn kubeadm_reset_risk(member: &MemberState, facts: &HostFacts) -> Option<Finding> {
    const KUBEADM_DATA_DIR: &str = "/var/lib/etcd";
    let (host, variable) = (&member.host.name, member.kind.variable_prefix);
    (facts.tools.contains("kubeadm") && !member.is_kubeadms() && member.spec.data_dir == KUBEADM_DATA_DIR).then(|| {
        Code::KubeadmResetRisk.for_person(
            format!("{host} has kubeadm, and `kubeadm reset` there can empty {KUBEADM_DATA_DIR}"),
            format!(
                "move the data by {variable}data_dir, or always give `kubeadm reset` `--skip-phases remove-etcd-member`"
            ),
        )
    })
}
