//! What the hosts and clusters are now. Observing writes nothing.

mod attest;
mod cluster;
mod completion;
mod data_files;
mod disaster;
mod fleet;
mod former;
mod hashes;
mod host;
pub mod jobs;
mod keys;
mod kubeadm_config;
pub mod legacy;
mod mounts;
mod origin;
pub mod outside;
pub mod paths;
mod plain_clients;
mod pods;
mod process;
mod reply;
mod routes;
mod script;
mod sides;
mod symptoms;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use futures::future::join_all;
use indexmap::IndexMap;

pub use crate::transport::Address;
pub use cluster::{ClusterFacts, Health, Lineage, Probe, Report};
pub use completion::{complete, kept};
pub use data_files::{DataFiles, StoredMembers};
pub use disaster::{Disaster, Offered, OfferedKeys, Provenance, Remains, SavedCa};
pub use fleet::{Fleet, FleetError};
pub use hashes::{Comparison, Hashes};
pub use host::*;
pub use keys::Keys;
pub use kubeadm_config::KubeadmConfig;
pub use mounts::Mounts;
pub use origin::Origin;
pub use plain_clients::PlainClients;
pub use process::{Digests, Process, Supervisor};
pub use script::Wishes;

use crate::diagnostic::Diagnostic;
use crate::pki::{Authority, Certificate, Key};
use crate::spec::{Host, KINDS, Kind, Spec};
use crate::transport::Transport;
use crate::units::{self, Timestamp};

const HOST_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub now: Timestamp,
    pub hosts: IndexMap<String, HostFacts>,
    /// The hosts that could not be observed, and why.
    pub unknown: IndexMap<String, Diagnostic>,
    /// Those of them that may well be up, but that etcdform could not log in to.
    pub denied: Vec<String>,
    /// By cluster name.
    pub clusters: BTreeMap<&'static str, ClusterFacts>,
    /// By cluster name. Only under an alarm, for `doctor`, and where a plan copies data or restarts a member.
    pub comparisons: BTreeMap<&'static str, Comparison>,
    /// Only those that a command has had a reason to try.
    pub paths: Vec<paths::TriedPath>,
    /// By cluster name. Only where a plan closes the plain listeners.
    pub plain_clients: BTreeMap<&'static str, PlainClients>,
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
    pub fn assuming_blank_hosts(spec: &Spec) -> Result<Self, Diagnostic> {
        let hosts = spec.hosts.iter().map(|host| (host.name.clone(), HostFacts::blank())).collect();
        Ok(Self { now: units::now(), hosts, local_ca: LocalCa::of(spec)?, assumed: true, ..Self::default() })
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

    fn is_blank(&self, spec: &Spec, kind: &Kind) -> bool {
        let mut services = spec.members().filter_map(|host| self.hosts.get(&host.name)?.services.get(kind.name));
        let probes = self.clusters.get(kind.name).into_iter().flat_map(|cluster| &cluster.probes);
        services.all(|service| service.data == Data::None) && probes.filter_map(Probe::report).next().is_none()
    }

    /// Comes before any advice to give these hosts up: one that refuses the login is on, and may hold the latest writes.
    pub fn login_advice<'a>(&self, hosts: impl IntoIterator<Item = &'a String>) -> Option<String> {
        let denied: Vec<&String> = hosts.into_iter().filter(|host| self.denied.contains(host)).collect();
        (!denied.is_empty()).then(|| format!("mend the login to {}, then run the command again", units::list(denied)))
    }

    /// The CA among `trusted` whose key is on the workstation or on a member.
    pub fn authority(&self, spec: &Spec, trusted: &[Certificate]) -> Option<Authority> {
        let local = self.local_ca.iter().flat_map(|ca| [Some(ca.authority.key.clone()), ca.previous_key.clone()]);
        let held = spec.members().map(|host| self.hosts.get(&host.name)?.key(&host.layout.ca().key));
        local.chain(held).flatten().find_map(|key| Authority::find(trusted, &key))
    }
}

/// The contents of `etcd_ca_dir`.
#[derive(Clone, Debug)]
pub struct LocalCa {
    /// `ca.pem`: the CA, and its chain if it is an intermediate.
    pub certificates: Vec<Certificate>,
    pub authority: Authority,
    /// `ca-previous-key.pem`, with which a rotation can cross-sign.
    pub previous_key: Option<Key>,
}

impl LocalCa {
    pub fn of(spec: &Spec) -> Result<Option<Self>, Diagnostic> {
        spec.certificates.ca_dir.as_deref().filter(|_| spec.certificates.managed).map(Self::read).transpose()
    }

    fn read(folder: &Path) -> Result<Self, Diagnostic> {
        let problem = |name: &str, what: String| {
            Diagnostic::new(format!("{}: {what}", folder.join(name).display()))
                .hint("etcd_ca_dir must hold ca.pem and its unencrypted key, ca-key.pem")
        };
        let text = |name: &str| {
            let bytes = std::fs::read(folder.join(name)).map_err(|error| problem(name, error.to_string()))?;
            crate::inventory::decode_text(&bytes).map_err(|error| problem(name, error.message))
        };
        let key = |name: &str| Key::parse(&text(name)?).ok_or_else(|| problem(name, "no usable private key".into()));
        let certificates = Certificate::parse_all(&text("ca.pem")?);
        let authority = Authority::find(&certificates, &key("ca-key.pem")?)
            .ok_or_else(|| problem("ca.pem", "no CA certificate here belongs to ca-key.pem".into()))?;
        let previous = "ca-previous-key.pem";
        let previous_key = folder.join(previous).exists().then(|| key(previous)).transpose()?;
        Ok(Self { certificates, authority, previous_key })
    }
}

/// Reads every host in one round trip each, then asks every member. Hosts that turn out to keep their files elsewhere
/// complete `spec`, and cost a second round trip.
pub async fn observe(
    transport: &dyn Transport,
    fleet: &Fleet,
    spec: &mut Spec,
    wishes: &BTreeMap<String, Wishes>,
) -> Result<Facts, Diagnostic> {
    let facts = observe_once(transport, fleet, spec, wishes).await?;
    if may_have_missed_a_start(spec, &facts) { observe_once(transport, fleet, spec, wishes).await } else { Ok(facts) }
}

/// Disks are read before members are asked. One that first starts in between would seem to have lost its data.
fn may_have_missed_a_start(spec: &Spec, facts: &Facts) -> bool {
    KINDS.iter().any(|kind| {
        let hosts = spec.members().filter_map(|host| facts.hosts.get(&host.name));
        let disks: Vec<Data> = hosts.map(|host| host.service(kind).data).collect();
        let is_on_a_disk = |id| disks.iter().any(|disk| disk.owner().is_some_and(|owner| owner.member == id));
        let probes = facts.clusters.get(kind.name).into_iter().flat_map(|cluster| &cluster.probes);
        disks.contains(&Data::None)
            && probes.filter_map(Probe::report).any(|report| !is_on_a_disk(report.status.member))
    })
}

async fn observe_once(
    transport: &dyn Transport,
    fleet: &Fleet,
    spec: &mut Spec,
    wishes: &BTreeMap<String, Wishes>,
) -> Result<Facts, Diagnostic> {
    const MOST_ROUNDS: usize = 4;
    let mut facts = Facts { now: transport.now(), local_ca: LocalCa::of(spec)?, ..Facts::default() };
    for _ in 0..MOST_ROUNDS {
        let observe = |host| observe_host(transport, fleet, spec, host, wishes);
        let replies = join_all(spec.hosts.iter().map(observe)).await;
        (facts.hosts, facts.unknown) = Default::default();
        for (host, reply) in spec.hosts.iter().zip(replies) {
            match reply {
                Ok(observed) => drop(facts.hosts.insert(host.name.clone(), observed)),
                Err(problem) => drop(facts.unknown.insert(host.name.clone(), problem)),
            }
        }
        if !complete(spec, &facts.hosts) {
            break;
        }
    }
    facts.denied = facts.unknown.keys().filter(|host| fleet.was_denied(host)).cloned().collect();
    if !fleet.learn_access(spec, &facts) {
        keys::read_ca_key(transport, fleet, spec, &mut facts).await;
        fleet.learn_access(spec, &facts);
    }
    let clusters = join_all(KINDS.iter().map(|kind| ClusterFacts::observe_settled(fleet, kind)));
    let (clusters, ()) = tokio::join!(clusters, routes::complete(fleet, spec, &mut facts));
    facts.clusters = KINDS.iter().map(|kind| kind.name).zip(clusters).collect();
    outside::observe(fleet, spec, &mut facts).await;
    disaster::read_unfinished_bootstraps(fleet, spec, &mut facts).await;
    symptoms::observe(fleet, spec, &mut facts).await;
    Ok(facts)
}

async fn observe_host(
    transport: &dyn Transport,
    fleet: &Fleet,
    spec: &Spec,
    host: &Host,
    wishes: &BTreeMap<String, Wishes>,
) -> Result<HostFacts, Diagnostic> {
    let places = script::places(spec, host);
    let script = script::observe(spec, host, &places, fleet.keys, wishes.get(&host.name).unwrap_or(&Wishes::default()));
    let asked = transport.now();
    let reply = fleet.run(&host.name, &script, HOST_DEADLINE).await.map_err(|error| error.diagnostic)?;
    let mut facts = reply::read(&host.name, &reply, &places, asked..=transport.now(), fleet::most_bytes_from(host))?;
    let is_own = |kind| facts.service(kind).process.is_some() && facts.has_own_definition(kind);
    if !host.is_member || spec.clusters.iter().all(|cluster| is_own(cluster.kind)) {
        facts.strays.clear();
    }
    let members =
        facts.services.values_mut().filter_map(|service| Some((service.pod.is_some(), service.process.as_mut()?)));
    for (is_pod, process) in members.chain(facts.strays.iter_mut().map(|process| (false, process))) {
        // Few members have a config file, so it is not worth the work of looking for one in the first round trip.
        if let Some(script) = process.config_file().map(|path| script::read_process_file(process.pid, path)) {
            process.take_config_file(&fleet.run_for_text(&host.name, &script, HOST_DEADLINE).await.unwrap_or_default());
        }
        process.origin.take_if(|_| is_pod || process.started_with.is_some());
        if let Some(origin) = process.origin.as_ref().filter(|origin| origin.has_database()) {
            origin.complete(&mut process.settings);
        }
    }
    facts.strays.retain(Process::is_member);
    Ok(facts)
}
