//! Checks hosts and clusters, and says what to do about each fault. It leaves nothing behind on a host.

mod bucket;
mod disk;
mod network;
mod overwrite;
pub mod performance;

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use indexmap::IndexSet;
use serde::Serialize;

pub use self::network::{try_client_paths, try_peer_paths};
use crate::diagnose::{self, Case};
use crate::diagnostic::finding::{Code, Finding};
use crate::etcd::known_faults;
use crate::kubernetes::API_SERVER_MANIFEST;
use crate::observe::connections::{self, Clients};
use crate::observe::paths::Port;
use crate::observe::{Facts, Fleet, HostFacts, accounts, compaction, removed};
use crate::site::{ClusterState, Disk, Lifecycle, Liveness, MemberState, PeerTls, Site, cluster_api};
use crate::snapshot::survival;
use crate::spec::{Host, Spec};
use crate::units::count;

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub summary: String,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    /// There was nothing to check it on.
    Skipped,
    /// It has findings that are risks, not faults.
    Warned,
    Failed,
}

impl Check {
    /// `passed` is the summary if there are no findings.
    fn new(name: &'static str, passed: impl Into<String>, findings: impl IntoIterator<Item = Finding>) -> Self {
        let findings: IndexSet<Finding> = findings.into_iter().collect();
        let (status, summary) = match findings.len() {
            0 => (Status::Passed, passed.into()),
            number => (Status::Failed, count(number, "finding")),
        };
        Self { name, status, summary, findings: findings.into_iter().collect() }
    }

    fn into_warning(self) -> Self {
        Self { status: if self.status == Status::Failed { Status::Warned } else { self.status }, ..self }
    }

    /// A check that looked at nothing has not passed.
    fn skipped_if(self, nothing_to_check: bool, why: &str) -> Self {
        if nothing_to_check && self.status == Status::Passed {
            return Self { status: Status::Skipped, summary: why.to_owned(), ..self };
        }
        self
    }
}

/// `--cluster` and `--limit`.
pub struct Scope<'a> {
    pub cluster: Option<&'a str>,
    pub hosts: Option<BTreeSet<String>>,
}

struct Exam<'a> {
    fleet: &'a Fleet,
    spec: &'a Spec,
    facts: &'a Facts,
    site: &'a Site,
    clusters: Vec<&'a ClusterState>,
    scope: Scope<'a>,
}

const NO_HOST: &str = "no host could be examined";
const NO_MEMBER: &str = "no member could be examined";
const NOT_FOUNDED: &str = "no cluster has been bootstrapped yet";

impl Scope<'_> {
    pub fn covers(&self, host: &str) -> bool {
        self.hosts.as_ref().is_none_or(|hosts| hosts.contains(host))
    }

    pub fn clusters<'s>(&self, site: &'s Site) -> Vec<&'s ClusterState> {
        let wanted = |state: &&ClusterState| {
            self.cluster.is_none_or(|name| name == state.kind.name)
                && (state.spec.managed || state.lifecycle == Lifecycle::Live)
        };
        site.clusters.iter().filter(wanted).collect()
    }
}

pub async fn look_at_clients(
    fleet: &Fleet,
    spec: &Spec,
    facts: &Facts,
    scope: &Scope<'_>,
    names_programs: bool,
) -> Clients {
    let (connections, mut api_servers) =
        tokio::join!(connections::observe(fleet, spec, facts, names_programs), connections::readiness(fleet, facts));
    api_servers.retain(|host, _| scope.covers(host));
    Clients { connections, api_servers, ..Clients::default() }
}

/// For `status`: the backups, the clients, the paths from the control plane, and those between members if one runs without serving.
pub async fn try_telling_paths(fleet: &Fleet, spec: &Spec, facts: &mut Facts, scope: &Scope<'_>) {
    let site = Site::observed(spec, facts);
    let clusters = scope.clusters(&site);
    let is_cut_off = |member: &MemberState| {
        member.liveness == Liveness::Silent && member.disk == Disk::Current && member.last_words.is_none()
    };
    let suspects: Vec<&ClusterState> =
        clusters.iter().copied().filter(|state| state.members.iter().any(is_cut_off)).collect();
    let clients: Vec<&Host> = spec.hosts.iter().filter(|host| host.is_control_plane).collect();
    let (peers, clients, seen, backups, accounts, uncompacted, removed) = tokio::join!(
        try_peer_paths(fleet, facts, &suspects, &|_| true),
        try_client_paths(fleet, &clusters, &clients),
        look_at_clients(fleet, spec, facts, scope, false),
        survival::look(spec, fleet, facts, Duration::from_secs(4)),
        accounts::observe(fleet, spec, facts),
        compaction::observe(fleet, spec, facts),
        removed::observe(fleet, spec, facts)
    );
    (facts.accounts, facts.uncompacted, facts.removed) = (accounts, uncompacted, removed);
    (facts.paths, facts.clients, facts.backups) = ([peers, clients].concat(), seen, backups);
}

/// Adds all that no other command observes unasked.
async fn look_closer(fleet: &Fleet, spec: &Spec, facts: &mut Facts, scope: &Scope<'_>) {
    // Before the paths are tried, whose connections would pass for clients.
    facts.clients = look_at_clients(fleet, spec, facts, scope, true).await;
    let site = Site::observed(spec, facts);
    let (clusters, covers) = (scope.clusters(&site), |host: &str| scope.covers(host));
    let clients: Vec<&Host> = spec.hosts.iter().filter(|host| host.is_client && covers(&host.name)).collect();
    let (peers, clients, backups, accounts, uncompacted, removed) = tokio::join!(
        try_peer_paths(fleet, facts, &clusters, &covers),
        try_client_paths(fleet, &clusters, &clients),
        survival::look(spec, fleet, facts, Duration::from_secs(30)),
        accounts::observe(fleet, spec, facts),
        compaction::observe(fleet, spec, facts),
        removed::observe(fleet, spec, facts)
    );
    (facts.accounts, facts.uncompacted, facts.removed) = (accounts, uncompacted, removed);
    (facts.paths, facts.backups) = ([peers, clients].concat(), backups);
    let due = clusters.iter().map(|state| state.kind.name).filter(|name| !facts.comparisons.contains_key(name));
    let compared = join_all(due.map(async |name| Some((name, facts.clusters.get(name)?.compare(fleet).await?)))).await;
    facts.comparisons.extend(compared.into_iter().flatten());
}

pub async fn examine(fleet: &Fleet, spec: &Spec, mut facts: Facts, scope: Scope<'_>) -> Vec<Check> {
    look_closer(fleet, spec, &mut facts, &scope).await;
    let site = Site::observed(spec, &facts);
    let exam = Exam { fleet, spec, facts: &facts, site: &site, clusters: scope.clusters(&site), scope };
    let mut checks = vec![exam.login(), exam.system(), exam.clock(), exam.addresses(), exam.peers(), exam.clients()];
    checks.extend([disk::space(&exam), disk::latency(&exam).await, exam.unlisted(), exam.hashes(), exam.zones()]);
    checks.extend([
        overwrite::check(&exam),
        exam.package(),
        exam.kubeadm(),
        exam.api_servers(),
        exam.access(),
        exam.version(),
        exam.settings(),
        bucket::check(&exam).await,
    ]);
    let health = exam.health(&mut checks);
    checks.push(health);
    for finding in checks.iter_mut().filter(|check| check.name != "health").flat_map(|check| &mut check.findings) {
        *finding = diagnose::suited(finding.clone(), &exam.clusters);
    }
    // Each check's own reason would claim to know something of the hosts.
    for check in checks.iter_mut().filter(|check| check.status == Status::Skipped && exam.hosts().is_empty()) {
        NO_HOST.clone_into(&mut check.summary);
    }
    checks
}

impl<'a> Exam<'a> {
    fn covers(&self, host: &str) -> bool {
        self.scope.covers(host)
    }

    /// The hosts within the limit that answered.
    fn hosts(&self) -> Vec<(&'a Host, &'a HostFacts)> {
        let covered = self.spec.hosts.iter().filter(|host| self.covers(&host.name));
        covered.filter_map(|host| Some((host, self.facts.hosts.get(&host.name)?))).collect()
    }

    /// The members on those hosts.
    fn members(&self) -> Vec<(&'a ClusterState, &'a MemberState, &'a HostFacts)> {
        let mut members = Vec::new();
        for (host, facts) in self.hosts() {
            members.extend(self.clusters.iter().filter_map(|state| Some((*state, state.member(&host.name)?, facts))));
        }
        members
    }

    fn login(&self) -> Check {
        let silent = self.facts.unknown.iter().filter(|(host, _)| self.covers(host));
        let findings = silent.map(|(host, problem)| diagnose::unreachable(host, problem, None));
        Check::new(
            "login",
            format!("SSH, and sudo where needed, work on {}", count(self.hosts().len(), "host")),
            findings,
        )
    }

    fn system(&self) -> Check {
        let (hosts, runs_etcd) = (self.hosts(), !self.clusters.is_empty());
        let faults = hosts.iter().flat_map(|(host, facts)| {
            let runs_etcd = host.is_member && runs_etcd;
            let programs = diagnose::read_only_programs(host, facts).filter(|_| runs_etcd);
            diagnose::host_faults(host, facts, runs_etcd).into_iter().chain(programs)
        });
        Check::new(
            "system",
            "commands run as root; members have systemd, the programs needed and writable directories",
            faults,
        )
        .skipped_if(hosts.is_empty(), NO_HOST)
    }

    fn clock(&self) -> Check {
        let hosts = self.hosts();
        let skews = hosts.iter().filter_map(|(host, facts)| diagnose::clock_skew(&host.name, facts));
        Check::new("clock", "the clocks agree with this workstation's", skews).skipped_if(hosts.is_empty(), NO_HOST)
    }

    fn addresses(&self) -> Check {
        let members = self.members();
        let faults = members.iter().flat_map(|(state, member, facts)| diagnose::member_faults(state, member, facts));
        Check::new("addresses", "each member has its address, its ports and room to start", faults)
            .skipped_if(members.is_empty(), NO_MEMBER)
    }

    fn open_paths(&self, port: Port) -> usize {
        self.facts.paths.iter().filter(|tried| tried.port == port && tried.fault.is_none()).count()
    }

    fn peers(&self) -> Check {
        let open = self.open_paths(Port::Peer);
        Check::new(
            "peers",
            format!("{} between members are open", count(open, "path")),
            diagnose::path_faults(self.facts, Port::Peer),
        )
        .skipped_if(open == 0, "no path between two members could be tried")
    }

    fn clients(&self) -> Check {
        let open = self.open_paths(Port::Client);
        let passed = format!("{} from client hosts to members are open", count(open, "path"));
        Check::new("clients", passed, diagnose::path_faults(self.facts, Port::Client))
            .skipped_if(open == 0, "no path from a client host to a member could be tried")
    }

    fn hashes(&self) -> Check {
        let (mut agreed, mut findings) = (Vec::new(), Vec::new());
        for state in &self.clusters {
            findings.extend(diagnose::disagreement(Case { spec: self.spec, facts: self.facts, state }));
            findings.extend(diagnose::not_compared(state).filter(|_| state.has_member_list));
            agreed.extend(state.comparison.iter().flatten().filter(|hashes| hashes.by_member.len() > 1).map(
                |hashes| {
                    format!(
                        "{} members of {} agree at revision {}",
                        hashes.by_member.len(),
                        state.kind.name,
                        hashes.revision
                    )
                },
            ));
        }
        Check::new("hashes", agreed.join("; "), findings)
            .skipped_if(agreed.is_empty(), "no cluster has two members that answer")
    }

    fn kubeadm(&self) -> Check {
        let members = self.members();
        let risks = members.iter().filter_map(|(_, member, facts)| diagnose::kubeadm_reset_risk(member, facts));
        let passed = match members.iter().any(|(_, member, _)| member.is_kubeadms()) {
            true if cluster_api::sign(self.site, self.facts).is_some() => "the members are Cluster API's",
            true => "the members are kubeadm's own",
            false => "`kubeadm reset` would touch no member's data",
        };
        Check::new("kubeadm", passed, risks)
            .skipped_if(!members.iter().any(|(.., facts)| facts.tools.contains("kubeadm")), "no member has kubeadm")
            .into_warning()
    }

    fn package(&self) -> Check {
        let members = self.members();
        let beside = members.iter().filter(|(_, member, _)| !member.is_unadopted());
        let dangers = beside.filter_map(|(_, member, facts)| crate::site::packaged(member, facts));
        Check::new("package", "purging a package would touch no data of etcdform's members", dangers)
            .skipped_if(members.is_empty(), NO_MEMBER)
    }

    fn api_servers(&self) -> Check {
        let is_unmanaged = |_: &&&ClusterState| {
            !self.spec.manages_api_server_endpoints && cluster_api::sign(self.site, self.facts).is_none()
        };
        let risks =
            self.clusters.iter().filter(is_unmanaged).filter_map(|state| diagnose::local_endpoints(state, self.facts));
        let has_any = self.facts.hosts.values().any(|facts| facts.has(API_SERVER_MANIFEST));
        Check::new("endpoints", "no API server depends on the member beside it alone", risks)
            .skipped_if(!has_any, "no host has an API server's manifest")
            .into_warning()
    }

    fn access(&self) -> Check {
        let has_tls =
            |(_, member, _): &(_, &MemberState, _)| member.running_tls.is_some_and(|tls| tls.peer == PeerTls::Tls);
        let risks = self.cases().flat_map(|case| diagnose::access_risks(case, self.site));
        Check::new("access", "the peer ports admit only members, and no CA or user is trusted unasked", risks)
            .skipped_if(!self.members().iter().any(has_tls), "no member's peers use TLS")
            .into_warning()
    }

    fn cases(&self) -> impl Iterator<Item = Case<'a>> {
        self.clusters.iter().map(|state| Case { spec: self.spec, facts: self.facts, state })
    }

    fn version(&self) -> Check {
        let is_unknown = self.clusters.iter().all(|state| diagnose::running_versions(state, self.facts).is_empty());
        let passed = format!("no patch release fixes a fault of it, as of {}", known_faults::CHECKED);
        Check::new("version", passed, self.cases().flat_map(diagnose::version_risks))
            .skipped_if(is_unknown, "no member's version is known")
            .into_warning()
    }

    fn settings(&self) -> Check {
        let risks = self.cases().flat_map(|case| [diagnose::compaction_off(case), diagnose::advertised_loopback(case)]);
        Check::new("settings", "the history is compacted, and the members advertise their addresses", risks.flatten())
            .skipped_if(!self.clusters.iter().any(|state| state.has_member_list), "no cluster serves")
            .into_warning()
    }

    fn unlisted(&self) -> Check {
        let unlisted_members = self.clusters.iter().flat_map(|state| diagnose::unlisted_members(state));
        Check::new("members", "every member is in the inventory", unlisted_members)
            .skipped_if(!self.clusters.iter().any(|state| state.has_member_list), "no cluster gave its member list")
    }

    fn zones(&self) -> Check {
        let is_labelled = |state: &&ClusterState| {
            state.members.len() > 1 && state.members.iter().all(|member| member.host.labels.contains_key("zone"))
        };
        let risks = self.clusters.iter().flat_map(|state| diagnose::zone_risks(state));
        Check::new("zones", "a quorum outlives any one zone", risks).skipped_if(
            !self.clusters.iter().any(is_labelled),
            "needs several members, each with a zone in etcd_labels",
        )
    }

    /// What `status` would report, apart from what has a check of its own. Blank hosts are no fault.
    fn health(&self, others: &mut [Check]) -> Check {
        let is_blank = |state: &&ClusterState| {
            matches!(state.lifecycle, Lifecycle::Bootstrapping(_))
                && state.members.iter().all(|member| member.disk == Disk::Blank)
        };
        let (blank, founded): (Vec<&ClusterState>, Vec<&ClusterState>) =
            self.clusters.iter().copied().partition(is_blank);
        let mut findings = diagnose::findings(self.spec, self.facts, self.site, &founded);
        // Here a finding also lists what follows from it.
        for told in others.iter_mut().flat_map(|check| &mut check.findings) {
            let is_same = |finding: &mut Finding| finding.text().message == told.text().message;
            if let Some(fuller) = findings.extract_if(.., is_same).last() {
                *told = fuller;
            }
        }
        // What is left of these is on hosts outside the limit.
        findings.retain(|finding| finding.code() != Code::ClockSkew);
        let doubts = blank.iter().filter_map(|state| state.check(None).err());
        findings.extend(doubts.map(|refusal| Code::InventoryMismatch.of(*refusal.diagnostic)));
        Check::new("health", "every member is ready, with no alarm and no certificate about to expire", findings)
            .skipped_if(founded.is_empty(), NOT_FOUNDED)
    }
}
