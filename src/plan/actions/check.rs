//! Finds what would stop etcd on a host, before anything is changed.

use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::facts::{Address, HostFacts};
use crate::host::env_file;
use crate::plan::draft::Draft;
use crate::plan::render;
use crate::refusal::{Reason, Refusal};
use crate::spec::{Host, KINDS, Kind};
use crate::state::{ClusterState, Disk, MemberState};
use crate::units::{bytes, list};
use crate::version::Arch;

/// Two log files of 64 MB, which etcd allocates as it starts, and room to spare.
const ROOM_TO_START: u64 = 192 << 20;

pub fn hosts(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let clusters = draft.clusters()?;
    for host in draft.reachable_hosts() {
        if let Some(skew) = diagnose::clock_skew(&host.name, draft.host(&host.name)?) {
            draft.warn(skew);
        }
    }
    clusters.iter().for_each(|state| advise(draft, state));
    for problem in unlisted_clusters(draft) {
        draft.warn(problem.detail("it is left alone"));
    }
    require_fit(draft)?;
    super::ports::check(draft, &clusters);
    Ok(())
}

/// Each host and member is judged once in a plan, by the first task that may change it.
pub fn require_fit(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let (clusters, mut faults) = (draft.clusters()?, Vec::new());
    for host in &draft.given.spec.hosts {
        let is_used =
            (host.is_member || host.is_client) && draft.concerns(&host.name) && draft.hosts.contains_key(&host.name);
        if !is_used || !draft.first_time(format!("fit {}", host.name)) {
            continue;
        }
        let facts = draft.host(&host.name)?;
        faults.extend(host_faults(host, facts, host.is_member && !clusters.is_empty()));
        for state in &clusters {
            let member = state.member(&host.name).filter(|member| !member.held);
            faults.extend(member.into_iter().flat_map(|member| member_faults(state, member, facts)));
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(unfit(faults)) }
}

/// Clusters that run on the hosts which this command concerns, although the inventory does not enable them.
fn unlisted_clusters(draft: &Draft<'_>) -> Vec<Diagnostic> {
    let unlisted = KINDS.iter().filter(|kind| draft.given.spec.cluster(kind.name).is_none());
    let problem = |kind: &Kind| {
        let running =
            draft.hosts.iter().filter(|(host, facts)| draft.concerns(host) && facts.service(kind).process.is_some());
        let running: Vec<&String> = running.map(|(host, _)| host).collect();
        let message = format!("{} runs on {}, but the inventory does not enable it", kind.name, list(&running));
        let hint = format!("set {}cluster_enabled: true to manage it", kind.variable_prefix);
        (!running.is_empty()).then(|| Diagnostic::new(message).hint(hint))
    };
    unlisted.filter_map(problem).collect()
}

/// Nothing guards such a cluster's quorum or data, so a host is not taken down under it unless `--cluster` is explicit.
pub fn require_no_unlisted_cluster(draft: &Draft<'_>) -> Result<(), Refusal> {
    let problem = unlisted_clusters(draft).into_iter().next().filter(|_| draft.given.request.cluster.is_none());
    problem.map_or(Ok(()), |problem| Err(Reason::Mismatch.because(problem.detail("--cluster leaves it alone"))))
}

fn unfit(mut faults: Vec<Diagnostic>) -> Refusal {
    if let ([_], Some(only)) = (&faults[..], faults.first()) {
        return Reason::UnfitHost.because(only.clone());
    }
    let hints: Vec<String> = faults.iter_mut().filter_map(|fault| fault.hint.take()).collect();
    let hints: indexmap::IndexSet<String> = hints.into_iter().collect();
    let hint = hints.into_iter().collect::<Vec<_>>().join("; ");
    Reason::UnfitHost
        .refuse("the hosts are not ready for etcd")
        .details(faults.iter().map(|fault| &fault.message))
        .hint(hint)
}

pub fn host_faults(host: &Host, facts: &HostFacts, runs_etcd: bool) -> Vec<Diagnostic> {
    let name = &host.name;
    let fault = |applies: bool, message: String, hint: &str| applies.then(|| Diagnostic::new(message).hint(hint));
    [
        fault(
            !facts.is_root,
            format!("commands on {name} do not run as root"),
            "log in as root, or set ansible_become: true",
        ),
        fault(
            runs_etcd && !facts.has_systemd,
            format!("{name} does not run systemd"),
            "members need a Linux host with systemd",
        ),
        fault(
            runs_etcd && Arch::named(&facts.machine).is_none(),
            format!("{name} is {}, for which etcd has no release", facts.machine),
            "use amd64, arm64, ppc64le or s390x",
        ),
    ]
    .into_iter()
    .flatten()
    .collect()
}

pub fn member_faults(state: &ClusterState, member: &MemberState, facts: &HostFacts) -> Vec<Diagnostic> {
    let (host, cluster, addresses) = (&member.host.name, member.kind.name, &member.addresses);
    let mut faults = Vec::new();
    if addresses.listen.parse().is_ok_and(|address| !facts.can_bind(address)) {
        let own = list(facts.network.addresses.iter().map(|(_, address)| address.to_string()));
        let message =
            format!("{host} does not have the address {} for {cluster} to listen on; it has {own}", addresses.listen);
        faults.push(Diagnostic::new(message).hint("correct `ip`; an address in front of NAT belongs in `access_ip`"));
    }

    let mut wanted: Vec<Address> = addresses.listeners(addresses.client_port);
    wanted.push((addresses.listen.clone(), addresses.peer_port));
    wanted.extend(render::metrics_urls(member).iter().filter_map(|url| env_file::address(url)));
    let service = facts.service(member.kind);
    // A unit that keeps crashing may have held its ports for the moment in which they were listed.
    let own = if service.process.is_some() || service.crashing || service.is_starting {
        facts.settings(member.kind)
    } else {
        Default::default()
    };
    let own: Vec<u16> = own
        .iter()
        .filter(|(name, _)| name.starts_with("ETCD_LISTEN_"))
        .flat_map(|(_, urls)| env_file::addresses(urls))
        .map(|(_, port)| port)
        .collect();
    let taken = |(address, port): &&Address| {
        let clashes =
            |other: std::net::IpAddr| other.to_string() == *address || ["0.0.0.0", "::"].contains(&address.as_str());
        !own.contains(port)
            && facts.listening.iter().any(|(other, other_port)| other_port == port && other.is_none_or(clashes))
    };
    let ports: std::collections::BTreeSet<u16> = wanted.iter().filter(taken).map(|(_, port)| *port).collect();
    faults.extend(ports.into_iter().map(|port| {
        Diagnostic::new(format!("port {port}, which {cluster} needs, is already in use on {host}"))
            .hint("`ss -ltnp` on the host shows what uses a port")
    }));

    let needed = ROOM_TO_START + state.db_size().saturating_mul(2);
    if let Some(free) =
        facts.free.get(&member.spec.data_dir).filter(|free| member.disk != Disk::Current && **free < needed)
    {
        let message = format!(
            "{} on {host} has {} free, and a new member needs {}",
            member.spec.data_dir,
            bytes(*free),
            bytes(needed)
        );
        faults.push(Diagnostic::new(message).hint("free some space"));
    }
    faults
}

/// Says what `apply` notices and deliberately leaves as it is.
fn advise(draft: &mut Draft<'_>, state: &ClusterState) {
    let cluster = state.kind.name;
    if let Some(due) = diagnose::upgrade_due(state) {
        draft.plan.upgrade_due = true;
        draft.note(due);
    }
    if let Some(wanted) = state.spec.version.filter(|wanted| *wanted < state.version) {
        let message =
            format!("{cluster} runs {}, which is newer than the inventory's {wanted}, and stays on it", state.version);
        draft.note(Diagnostic::new(message).hint(format!("set etcd_version: {}", state.version)));
    }
    for risk in diagnose::zone_risks(state) {
        draft.warn(risk);
    }
    for member in &state.members {
        let host = &member.host.name;
        if member.held {
            draft.note(
                Diagnostic::new(format!("{host} is held down"))
                    .hint(format!("run `etcdform member start {host}` when it is ready")),
            );
        }
        if let Some(name) = member.spec.name.as_ref().filter(|name| **name != member.name) {
            draft.note(Diagnostic::new(format!(
                "{host} keeps its live name {}, although the inventory says {name}",
                member.name
            )));
        }
        if member.disk == Disk::Blank
            && member.user == "root"
            && member.spec.service_user.is_none()
            && member.host.layout.owner != "root"
        {
            let message = format!(
                "etcd will run as root on {host}, since {} cannot read the certificates there",
                member.host.layout.owner
            );
            draft.warn(Diagnostic::new(message).hint("make the member's key readable by its group"));
        }
    }
    if state.members.iter().any(|member| member.foreign_unit) {
        draft.note(
            Diagnostic::new("this adopts members that another tool set up; their CA, names, data and version are kept")
                .detail("Kubespray's etcd role would overwrite the units and reissue the certificates")
                .hint("from now on run Kubespray with `--skip-tags etcd` and the variables from `etcdform endpoints --format kubespray`"),
        );
    }
    if let Some(operation) = &draft.site.operation {
        draft.note(diagnose::unfinished(operation));
    }
}
