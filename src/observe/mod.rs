//! What the hosts and clusters are now. Observing writes nothing.

pub mod accounts;
mod cluster;
pub mod compaction;
pub mod connections;
mod data_files;
mod disaster;
mod fleet;
mod hashes;
mod host;
pub mod hung;
pub mod jobs;
mod keys;
mod kubeadm_config;
pub mod legacy;
mod local_ca;
mod mounts;
mod origin;
pub mod outside;
pub mod paths;
mod plain_clients;
mod process;
pub mod removed;
mod reply;
pub mod revocation;
mod routes;
mod script;
mod sections;
mod service;
mod setup;
mod sides;
mod squatted;
mod swap;
mod symptoms;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
use indexmap::IndexMap;

pub use crate::transport::Address;
pub use cluster::{ClusterFacts, Health, Lineage, Probe, Report};
pub use data_files::{DataFiles, LogMark, StoredMembers};
pub use disaster::{Disaster, Offered, OfferedKeys, Provenance, Remains, SavedCa};
pub use fleet::{Fleet, FleetError};
pub use hashes::{Comparison, Hashes};
pub use host::*;
pub use keys::{Keys, read_ca_keys, read_files};
pub use kubeadm_config::{KubeadmConfig, KubeadmSetup};
pub use local_ca::LocalCa;
pub use mounts::Mounts;
pub use origin::Origin;
pub use plain_clients::PlainClients;
pub use process::{Candidate, Container, Digests, Process, Supervisor};
pub use reply::{Reply, Sighting};
pub use script::{Place, Question, Wishes};
pub use service::*;
pub use setup::Setup;
pub use swap::Swap;

use self::cluster::Frozen;
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::Code;
use crate::inventory::Inventory;
use crate::pki::{Authority, Certificate};
use crate::spec::{KINDS, Kind, Spec};
use crate::transport::Transport;
use crate::units::{self, Timestamp};

const HOST_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub now: Timestamp,
    pub hosts: IndexMap<String, HostFacts>,
    /// The hosts that could not be observed, and why.
    pub unknown: IndexMap<String, Diagnostic>,
    /// Those of them that may well be up, but that etcdform could not log in to, or whose files it could not read.
    pub denied: Vec<String>,
    /// By cluster name.
    pub clusters: BTreeMap<&'static str, ClusterFacts>,
    /// By cluster name. Only under an alarm, for `doctor`, and where a plan copies data or restarts a member.
    pub comparisons: BTreeMap<&'static str, Comparison>,
    /// Only those that a command has had a reason to try.
    pub paths: Vec<paths::TriedPath>,
    /// By cluster name. Only where a plan closes the plain listeners.
    pub plain_clients: BTreeMap<&'static str, PlainClients>,
    pub clients: connections::Clients,
    /// Only for `status`, `doctor` and plans that may change them.
    pub accounts: accounts::AccountsByCluster,
    /// By cluster name. Only for `status` and `doctor`.
    pub backups: BTreeMap<&'static str, jobs::Kept>,
    /// The clusters whose history nothing compacts. Only under an alarm, and for `status` and `doctor`.
    pub uncompacted: compaction::Uncompacted,
    /// By cluster name and host, the members that its database lists as removed. Only for `status` and `doctor`.
    pub removed: removed::Removed,
    /// Observed only for an upgrade.
    pub legacy: legacy::Legacies,
    pub kubeadm_config: KubeadmConfig,
    pub local_ca: Option<LocalCa>,
    pub disaster: Disaster,
    pub outside: outside::Outside,
    /// Nothing was observed: every host is taken to be blank.
    pub assumed: bool,
}

impl Facts {
    pub fn assuming_blank_hosts(spec: &Spec, inventory: &Inventory) -> Result<Self, Diagnostic> {
        let hosts = spec.hosts.iter().map(|host| (host.name.clone(), HostFacts::blank())).collect();
        Ok(Self {
            now: units::now(),
            hosts,
            local_ca: LocalCa::of(spec, Some(inventory))?,
            assumed: true,
            ..Self::default()
        })
    }

    fn update_service(&mut self, host: &str, kind: &'static Kind, update: impl FnOnce(&mut Service)) {
        if let Some(host) = self.hosts.get_mut(host) {
            host.update_service(kind, update);
        }
    }

    /// `cp2: connection refused (what to do about it)`, if that host could not be observed.
    pub fn why_unknown(&self, host: &str) -> Option<String> {
        self.unknown.get(host).map(|problem| {
            let hint = problem.hint.as_ref().map(|hint| format!(" ({hint})")).unwrap_or_default();
            format!("{host}: {}{hint}", problem.message)
        })
    }

    /// Whether no member's host that answered holds or runs any cluster.
    pub fn are_members_blank(&self, spec: &Spec) -> bool {
        KINDS.iter().all(|kind| self.is_blank(spec, kind))
    }

    pub fn is_blank(&self, spec: &Spec, kind: &Kind) -> bool {
        let mut services = spec.members().filter_map(|host| self.hosts.get(&host.name)?.services().get(kind.name));
        let probes = self.clusters.get(kind.name).into_iter().flat_map(|cluster| &cluster.probes);
        services.all(|service| service.data == Data::None) && probes.filter_map(Probe::report).next().is_none()
    }

    /// Comes before any advice to give these hosts up: one that refuses the login is on, and may hold the latest writes.
    pub fn login_advice<'a>(&self, hosts: impl IntoIterator<Item = &'a String>) -> Option<String> {
        let denied: Vec<&str> =
            hosts.into_iter().filter(|host| self.denied.contains(host)).map(String::as_str).collect();
        (!denied.is_empty()).then(|| format!("mend {}, then run the command again", self.obstacle(&denied)))
    }

    /// What keeps etcdform out of these hosts, which are up.
    pub fn obstacle(&self, denied: &[&str]) -> String {
        let what = if denied.iter().all(|host| self.hangs(host)) { "filesystem on" } else { "login to" };
        format!("the {what} {}", units::list(denied))
    }

    /// Whether a host is unknown because one of its filesystems does not answer.
    fn hangs(&self, host: &str) -> bool {
        let diagnosis = self.unknown.get(host).and_then(|problem| problem.diagnosis.as_ref());
        diagnosis.is_some_and(|diagnosis| diagnosis.code == Code::MountHangs)
    }

    /// Whether the CA's key in `etcd_ca_dir` is still encrypted.
    pub fn has_closed_ca_key(&self) -> bool {
        self.local_ca.as_ref().is_some_and(|local| local.authority.is_err())
    }

    /// The CA among `trusted` whose key or signer is on the workstation, or whose key is on a member.
    pub fn authority(&self, spec: &Spec, trusted: &[Certificate]) -> Option<Authority> {
        let own = self.local_ca.as_ref().and_then(|ca| ca.authority.as_ref().ok());
        if let Some(own) = own.filter(|own| trusted.contains(&own.certificate)) {
            return Some(own.clone());
        }
        let previous = self.local_ca.as_ref().and_then(|ca| ca.previous_key.clone());
        let local = [own.and_then(Authority::key).cloned(), previous].into_iter();
        let held = spec.members().map(|host| self.hosts.get(&host.name)?.key(&host.layout.ca().key));
        local.chain(held).flatten().find_map(|key| Authority::find(trusted, &key))
    }
}

/// One round trip, unless another tool's member is down there.
pub async fn ask_host(
    transport: &dyn Transport,
    fleet: &Fleet,
    spec: &Spec,
    question: &Question<'_>,
) -> Result<Reply, Diagnostic> {
    let (host, places) = (question.host, script::places(spec, question.host));
    let script = script::observe(spec, question, &places, fleet.keys);
    let asked = transport.now();
    let reply = fleet.run(&host.name, &script, HOST_DEADLINE).await.map_err(|error| error.diagnostic)?;
    let about = (places, question.may_have_members);
    let mut reply = reply::read(&host.name, &reply, about, asked..=transport.now(), fleet::most_bytes_from(host))?;
    if host.is_member {
        reply.setups = setup::read(fleet, &host.name, &reply).await;
    }
    Ok(reply)
}

/// Few members have a config file, so one is read only once its process is known to matter.
pub async fn read_config_files(fleet: &Fleet, name: &str, facts: &mut HostFacts) {
    let Some(host) = facts.member_host_mut() else { return };
    let members = host.services.values_mut().filter_map(|service| service.process.as_mut());
    for process in members.chain(&mut host.strays) {
        if let Some(script) = process.config_file().map(|path| script::read_process_file(process.pid, path)) {
            process.take_config_file(&fleet.run_for_text(name, &script, HOST_DEADLINE).await.unwrap_or_default());
        }
        if let Some(origin) = process.origin.as_ref().filter(|origin| origin.has_database()) {
            origin.complete(&mut process.settings);
        }
    }
    host.strays.retain(Process::is_member);
}

/// Adds what the members say to the facts of their hosts.
pub async fn ask_members(fleet: &Fleet, spec: &Spec, facts: &mut Facts) {
    let is_up = |host: &&String| fleet.was_denied(host) || facts.hangs(host);
    facts.denied = facts.unknown.keys().filter(is_up).cloned().collect();
    probe(fleet, spec, facts).await;
    let is_denied = |probe: &Probe| match &probe.answer {
        Ok(report) => report.denial.is_some(),
        Err(error) => matches!(error, crate::etcd::Error::Denied(_)),
    };
    let mut probes = facts.clusters.values().flat_map(|cluster| &cluster.probes);
    if spec.auth.is_some() && probes.any(is_denied) && !fleet.was_denied_by_etcd.swap(true, Ordering::Relaxed) {
        probe(fleet, spec, facts).await;
    }
    _ = fleet.in_time(outside::observe(fleet, spec, facts)).await;
    disaster::read_unfinished_bootstraps(fleet, spec, facts).await;
    _ = fleet.in_time(symptoms::observe(fleet, spec, facts)).await;
    swap::observe(fleet, spec, facts).await;
}

async fn probe(fleet: &Fleet, spec: &Spec, facts: &mut Facts) {
    if !fleet.learn_access(spec, facts) {
        keys::read_ca_key(fleet, spec, facts).await;
        fleet.learn_access(spec, facts);
    }
    let frozen = KINDS.each_ref().map(|kind| Frozen::among(facts, kind));
    let clusters =
        join_all(KINDS.iter().zip(&frozen).map(|(kind, own)| ClusterFacts::observe_settled(fleet, kind, own)));
    let (clusters, ()) = tokio::join!(clusters, routes::complete(fleet, spec, facts));
    facts.clusters = KINDS.iter().map(|kind| kind.name).zip(clusters).collect();
}
