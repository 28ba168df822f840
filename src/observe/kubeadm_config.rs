//! Reads kubeadm's ConfigMap, through whichever API server answers.

use std::collections::BTreeSet;

use super::{Facts, Fleet, HOST_DEADLINE};
use crate::kubernetes::kubeadm::Kubeadm;
use crate::kubernetes::{ADMIN_KUBECONFIG, ClusterConfiguration};
use crate::runtime::static_pod::ApiServer;
use crate::spec::Spec;

#[derive(Clone, Debug, Default)]
pub enum KubeadmConfig {
    /// There is none, or it is no concern of this command.
    #[default]
    Absent,
    /// With why.
    Unread(String),
    Read(KubeadmSetup),
}

#[derive(Clone, Debug)]
pub struct KubeadmSetup {
    pub configuration: ClusterConfiguration,
    /// On the host that was asked.
    installed: Option<Kubeadm>,
    /// The control plane's nodes are Cluster API's machines.
    pub has_machines: bool,
}

impl KubeadmSetup {
    /// The releases that may write a manifest today, the oldest first: the cluster's own, and the one that is installed.
    pub fn releases(&self) -> Vec<Kubeadm> {
        let own = self.configuration.kubernetes_version().and_then(Kubeadm::of);
        BTreeSet::from_iter(own.into_iter().chain(self.installed)).into_iter().collect()
    }
}

impl KubeadmConfig {
    /// The API servers on hosts that kubeadm has given the administrator's login.
    pub fn api_servers(spec: &Spec, facts: &Facts) -> Vec<(String, ApiServer)> {
        let hosts = spec.hosts.iter().filter(|host| host.is_control_plane);
        let observed = hosts.filter_map(|host| Some((host, facts.hosts.get(&host.name)?)));
        let with_login = observed.filter(|(_, facts)| facts.has(ADMIN_KUBECONFIG));
        with_login.filter_map(|(host, facts)| Some((host.name.clone(), ApiServer::on(facts)?))).collect()
    }

    fn parse(reply: &str) -> Self {
        let (words, text) = reply.split_once('\n').unwrap_or_default();
        if text.trim().is_empty() {
            return Self::Absent;
        }
        let Some(configuration) = ClusterConfiguration::parse(text) else {
            return Self::Unread("it holds no ClusterConfiguration that can be read".into());
        };
        let installed = words.split_whitespace().find_map(Kubeadm::of);
        let has_machines = words.split_whitespace().any(|word| word == "machines");
        Self::Read(KubeadmSetup { configuration, installed, has_machines })
    }

    pub async fn read(fleet: &Fleet, api_servers: &[(String, ApiServer)]) -> Self {
        let mut outcome = Self::Absent;
        for (host, api_server) in api_servers {
            outcome = match fleet.run_for_text(host, &api_server.read_kubeadm_config(), HOST_DEADLINE).await {
                Ok(reply) => return Self::parse(&reply),
                Err(error) => Self::Unread(format!("{host}: {}", error.diagnostic.message)),
            };
        }
        outcome
    }

    /// Without a quorum the API servers would only keep everyone waiting.
    pub async fn observe(fleet: &Fleet, spec: &Spec, facts: &Facts, is_own: impl Fn(&str) -> bool) -> Self {
        let serves = |host: &String| {
            let probe = facts.clusters.get(crate::spec::KINDS[0].name).and_then(|cluster| cluster.on(host));
            probe.map(|probe| probe.report().is_some_and(|report| report.serving))
        };
        let mut api_servers = Self::api_servers(spec, facts);
        api_servers.retain(|(host, _)| is_own(host));
        if !api_servers.is_empty() && !spec.members().any(|host| serves(&host.name) == Some(true)) {
            return Self::Unread("etcd does not serve".into());
        }
        api_servers.sort_by_key(|(host, _)| serves(host) == Some(false));
        Self::read(fleet, &api_servers).await
    }
}
