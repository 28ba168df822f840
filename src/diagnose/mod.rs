//! Names what is wrong, by its cause. `status`, `doctor`, refusals and failed runs all take their findings from here.
//!
//! It does no I/O. A remedy that needs a quorum comes after those that bring one back.

mod access;
mod bad_setting;
mod certificates;
mod clients;
mod cluster;
mod control_plane;
mod data;
mod host;
mod jobs;
mod kubernetes;
mod last_words;
mod member;
mod network;
mod other_tools;
mod peers;
pub mod performance;
mod quorum;
mod settings;
mod tls_files;
mod versions;

use indexmap::IndexSet;

pub use self::access::{
    access_risks, forgotten_revocations, revocation_fault, superior_cas, trusts_too_much, unlisted_users,
};
pub use self::certificates::{ca_expiry, source_addresses, uncovered_sources};
pub use self::cluster::{unfinished, unlisted_members, upgrade_due, zone_risks};
pub use self::control_plane::left_to_kubeadm;
pub use self::data::{alarm, disagreement, not_compared};
pub use self::host::{
    clock_skew, host_faults, kubeadm_reset_risk, member_faults, read_only_programs, storage_fault, stranger,
    unreachable,
};
pub use self::jobs::DefragStatus;
pub use self::kubernetes::{absent_manifest, kubeadm_version, kubelet_fault, local_endpoints, manifest_copy};
pub use self::last_words::cause_of_failure;
pub use self::member::{condition, damage};
pub use self::network::{client_paths, path_faults, peer_paths};
pub use self::other_tools::suited;
pub use self::settings::{advertised_loopback, compaction_off};
pub use self::tls_files::unusable_files;
pub use self::versions::{data_loss, known_faults_of, running_versions, too_old_for_kubernetes, version_risks};
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::host::record::{Operation, RotationStage};
use crate::observe::{Facts, KubeadmConfig};
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Lifecycle, MemberState, Site};
use crate::spec::Spec;

/// One cluster, with all that is known around it.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub spec: &'a Spec,
    pub facts: &'a Facts,
    pub state: &'a ClusterState,
}

impl Case<'_> {
    fn command(&self, words: &[&str]) -> Remedy {
        self.state.command(self.spec, words)
    }
}

/// Findings in the order in which to deal with them, each with the hosts whose members it can keep from serving.
#[derive(Default)]
struct Causes(Vec<(Vec<String>, Finding)>);

impl Causes {
    fn add(&mut self, findings: impl IntoIterator<Item = Finding>) {
        self.0.extend(findings.into_iter().map(|finding| (Vec::new(), finding)));
    }

    fn blame(&mut self, hosts: &[&String], finding: Finding) {
        if self.0.iter().all(|(_, known)| known.text().message != finding.text().message) {
            self.0.push((hosts.iter().map(|host| (*host).clone()).collect(), finding));
        }
    }

    fn blames(&self, host: &String) -> bool {
        self.0.iter().any(|(blamed, _)| blamed.contains(host))
    }

    fn fold_under(&mut self, message: &str, consequence: &str) {
        self.0
            .iter_mut()
            .filter(|(_, cause)| cause.text().message == message)
            .for_each(|(_, cause)| cause.fold(consequence));
    }

    /// Notes a consequence under the first cause on any of these hosts. False if there is none.
    fn fold(&mut self, hosts: &[&String], consequence: &str) -> bool {
        let cause = self.0.iter_mut().find(|(blamed, _)| blamed.iter().any(|host| hosts.contains(&host)));
        cause.map(|(_, finding)| finding.fold(consequence)).is_some()
    }
}

/// Everything that makes `status` exit with 4.
pub fn findings(spec: &Spec, facts: &Facts, site: &Site, clusters: &[&ClusterState]) -> Vec<Finding> {
    let cases = || clusters.iter().map(|state| Case { spec, facts, state });
    let mut causes = Causes::default();
    for case in cases() {
        let hosts: Vec<&String> = case.state.members.iter().map(|member| &member.host.name).collect();
        cluster::split_brain(case).into_iter().for_each(|split| causes.blame(&hosts, split));
    }
    host::diagnose(&mut causes, facts, clusters);
    network::diagnose(&mut causes, facts);
    certificates::diagnose(&mut causes, spec, facts, site);
    for member in clusters.iter().flat_map(|state| &state.members) {
        let (host, is_shut) = (
            [&member.host.name],
            facts.hosts.get(&member.host.name).is_some_and(|own| member.lacks_revocation_list(own)),
        );
        revocation_fault(member, facts)
            .into_iter()
            .for_each(|fault| causes.blame(if is_shut { &host } else { &[] }, fault));
    }
    let split = split_rotation(facts, site);
    if let Some(split) = &split {
        causes.blame(&spec.members().map(|host| &host.name).collect::<Vec<_>>(), split.clone());
    }
    cases().for_each(|case| cluster::diagnose(&mut causes, case));
    causes.add(cases().filter_map(access::drifted_users));
    causes.add(forgotten_revocations(spec, facts, site));
    causes.add(facts.hosts.iter().filter_map(|(host, facts)| clock_skew(host, facts)));
    causes.add(site.operation.iter().filter(|_| split.is_none()).map(unfinished));
    causes.add(facts.hosts.iter().filter_map(|(host, facts)| kubernetes::stopped_api_server(host, facts)));
    causes.add(clusters.iter().flat_map(|state| clients::used_up_connections(state, facts)));
    for (host, observed) in facts.hosts.iter().filter(|(host, _)| !site.is_foreign(host)) {
        left_to_kubeadm(spec, host, observed, facts.now).into_iter().for_each(|fault| causes.blame(&[host], fault));
    }
    for (host, _) in facts.clients.api_servers.iter().filter(|(host, is_ready)| !**is_ready && !site.is_foreign(host)) {
        if !causes.fold(&[host], &format!("the API server on {host} is not ready")) {
            causes.add([clients::unready_api_server(host)]);
        }
    }
    causes.add(kubernetes::kubeadm_config(spec, facts, site));
    if let KubeadmConfig::Read(setup) = &facts.kubeadm_config {
        causes.add(kubeadm_version(setup, site, &facts.hosts));
    }
    causes.add(site.disputes.iter().map(|dispute| Code::ClientHostDisputed.of(dispute.diagnostic.clone())));
    for state in clusters.iter().filter(|state| state.lifecycle == Lifecycle::Live) {
        causes.add(jobs::findings(&state.spec, facts));
    }
    causes.0.into_iter().map(|(_, finding)| suited(finding, clusters)).collect::<IndexSet<_>>().into_iter().collect()
}

/// A quorum that is lost because members trust different CAs, in a rotation whose old CA could not cross-sign the new one.
fn split_rotation(facts: &Facts, site: &Site) -> Option<Finding> {
    const FINISH: &str = "etcdform certs rotate --ca --allow-downtime";
    let trusted =
        |member: &MemberState| Some(facts.hosts.get(&member.host.name)?.service(member.kind).process?.started_with?.ca);
    let is_split = |state: &ClusterState| state.members.iter().filter_map(trusted).collect::<IndexSet<_>>().len() > 1;
    let Some(Operation::RotateCa(rotation)) = &site.operation else { return None };
    // Until the last stage, every member trusts the old CA.
    let is_abrupt = rotation.chain.is_empty() && rotation.stage == RotationStage::Dropping;
    (is_abrupt && site.clusters.iter().any(|state| !state.quorum().holds() && is_split(state))).then(|| {
        Code::Unfinished
            .finding("a rotation of the CA is not finished, and the members trust different CAs", Remedy::line(FINISH))
            .hint(format!("finish it with `{FINISH}`"))
    })
}

/// Adds to a refusal that comes of a sick cluster the causes that the refusal itself cannot see.
pub fn explain(refusal: Refusal, spec: &Spec, facts: &Facts, site: &Site) -> Refusal {
    const CAUSES: [Code; 17] = [
        Code::ManifestInvalid,
        Code::PeerConnectionFails,
        Code::V2Data,
        Code::KubeletStopped,
        Code::ManifestMissing,
        Code::NotMounted,
        Code::DiskFull,
        Code::ReadOnlyFilesystem,
        Code::DiskError,
        Code::OlderData,
        Code::DamagedData,
        Code::DataDiffers,
        Code::AddressMissing,
        Code::AddressesChanged,
        Code::OnlyDatabaseLeft,
        Code::OutOfMemory,
        Code::BadSetting,
    ];
    let is_a_symptom =
        matches!(refusal.reason, Reason::Quorum | Reason::NoQuorum | Reason::Remembered | Reason::Unhealthy);
    if !is_a_symptom || refusal.diagnostic.diagnosis.is_some() {
        return refusal;
    }
    let mut causes = findings(spec, facts, site, &site.clusters.iter().collect::<Vec<_>>());
    // Bad TLS files are named but give no hint: their remedy is `apply`, which may be the command that was refused.
    let unusable = causes.iter().filter(|finding| finding.code() == Code::CertificateUnusable);
    let refusal = refusal.details(unusable.map(|cause| format!("cause: {}", cause.text().message)));
    causes.retain(|finding| CAUSES.contains(&finding.code()));
    causes.extend(split_rotation(facts, site).filter(|_| refusal.reason == Reason::NoQuorum));
    // The cause may be beyond mending, and then the refusal's own hint is the way out.
    let otherwise = refusal.diagnostic.hint.as_ref().map(|hint| format!("if that cannot be mended: {hint}"));
    let Some(first) = causes.first() else { return refusal };
    let mut explained =
        refusal.details(causes.iter().map(|cause| format!("cause: {}", cause.text().message)).chain(otherwise));
    explained.diagnostic.diagnosis = Some(Box::new(first.diagnosis.clone()));
    explained.diagnostic.hint.clone_from(&first.text().hint);
    explained
}
