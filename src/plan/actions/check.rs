//! Finds what would stop etcd on a host, before anything is changed.

use crate::diagnostic::Diagnostic;
use crate::facts::{Address, HostFacts};
use crate::host::env_file;
use crate::plan::draft::Draft;
use crate::plan::survey::{Disk, Seat, View};
use crate::plan::{Reason, Refusal, health, render};
use crate::spec::{Host, KINDS, Kind};
use crate::units::{bytes, list};
use crate::version::Arch;

/// Two log files of 64 MB, which etcd allocates as it starts, and room to spare.
const ROOM_TO_START: u64 = 192 << 20;

pub fn hosts(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let views = draft.clusters()?;
    let mut faults: Vec<Diagnostic> = Vec::new();
    for host in draft.reachable_hosts() {
        let facts = draft.host(&host.name)?;
        faults.extend(host_faults(host, facts, host.is_member && !views.is_empty()));
        if let Some(skew) = health::clock_skew(&host.name, facts) {
            draft.warn(skew);
        }
    }
    for view in &views {
        for seat in draft.reachable_seats(view).iter().filter(|seat| !seat.held) {
            faults.extend(seat_faults(view, seat, draft.host(&seat.host.name)?));
        }
        advise(draft, view);
    }
    for problem in unlisted_clusters(draft) {
        draft.warn(problem.detail("it is left alone"));
    }
    if !faults.is_empty() {
        return Err(unfit(faults));
    }
    super::ports::check(draft, &views);
    Ok(())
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

pub fn seat_faults(view: &View, seat: &Seat, facts: &HostFacts) -> Vec<Diagnostic> {
    let (host, cluster, addresses) = (&seat.host.name, seat.kind.name, &seat.addresses);
    let mut faults = Vec::new();
    if addresses.listen.parse().is_ok_and(|address| !facts.can_bind(address)) {
        let own = list(facts.network.addresses.iter().map(|(_, address)| address.to_string()));
        let message =
            format!("{host} does not have the address {} for {cluster} to listen on; it has {own}", addresses.listen);
        faults.push(Diagnostic::new(message).hint("correct `ip`; an address in front of NAT belongs in `access_ip`"));
    }

    let mut wanted: Vec<Address> = addresses.listeners(addresses.client_port);
    wanted.push((addresses.listen.clone(), addresses.peer_port));
    wanted.extend(render::metrics_urls(seat).iter().filter_map(|url| env_file::address(url)));
    let service = facts.service(seat.kind);
    // A unit that keeps crashing may have held its ports for the moment in which they were listed.
    let own =
        if service.process.is_some() || service.crashing { facts.environment(seat.kind) } else { Default::default() };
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

    let needed = ROOM_TO_START + view.db_size().saturating_mul(2);
    if let Some(free) =
        facts.free.get(&seat.member.data_dir).filter(|free| seat.disk != Disk::Current && **free < needed)
    {
        let message = format!(
            "{} on {host} has {} free, and a new member needs {}",
            seat.member.data_dir,
            bytes(*free),
            bytes(needed)
        );
        faults.push(Diagnostic::new(message).hint("free some space"));
    }
    faults
}

/// Says what `apply` notices and deliberately leaves as it is.
fn advise(draft: &mut Draft<'_>, view: &View) {
    let cluster = view.kind.name;
    if let Some(due) = health::upgrade_due(view) {
        draft.plan.upgrade_due = true;
        draft.note(due);
    }
    if let Some(wanted) = view.spec.version.filter(|wanted| *wanted < view.version) {
        let message =
            format!("{cluster} runs {}, which is newer than the inventory's {wanted}, and stays on it", view.version);
        draft.note(Diagnostic::new(message).hint(format!("set etcd_version: {}", view.version)));
    }
    for risk in health::zone_risks(view) {
        draft.warn(risk);
    }
    for seat in &view.seats {
        let host = &seat.host.name;
        if seat.held {
            draft.note(
                Diagnostic::new(format!("{host} is held down"))
                    .hint(format!("run `etcdform member start {host}` when it is ready")),
            );
        }
        if let Some(name) = seat.member.name.as_ref().filter(|name| **name != seat.name) {
            draft.note(Diagnostic::new(format!(
                "{host} keeps its live name {}, although the inventory says {name}",
                seat.name
            )));
        }
        if seat.disk == Disk::Blank
            && seat.user == "root"
            && seat.member.service_user.is_none()
            && seat.host.layout.owner != "root"
        {
            let message = format!(
                "etcd will run as root on {host}, since {} cannot read the certificates there",
                seat.host.layout.owner
            );
            draft.warn(Diagnostic::new(message).hint("make the member's key readable by its group"));
        }
    }
    if view.seats.iter().any(|seat| seat.foreign_unit) {
        draft.note(
            Diagnostic::new("this adopts members that another tool set up; their CA, names, data and version are kept")
                .detail("Kubespray's etcd role would overwrite the units and reissue the certificates")
                .hint("from now on run Kubespray with `--skip-tags etcd` and the variables from `etcdform endpoints --format kubespray`"),
        );
    }
    if let Some(operation) = &draft.survey.operation {
        draft.note(health::unfinished(operation));
    }
}
