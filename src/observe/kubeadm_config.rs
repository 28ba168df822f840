//! Reads kubeadm's ConfigMap, through whichever API server answers.

use super::{Facts, Fleet, HOST_DEADLINE};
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
    Read(ClusterConfiguration),
}

impl KubeadmConfig {
    /// The API servers on hosts that kubeadm has given the administrator's login.
    pub fn api_servers(spec: &Spec, facts: &Facts) -> Vec<(String, ApiServer)> {
        let hosts = spec.hosts.iter().filter(|host| host.is_control_plane);
        let observed = hosts.filter_map(|host| Some((host, facts.hosts.get(&host.name)?)));
        let with_login = observed.filter(|(_, facts)| facts.has(ADMIN_KUBECONFIG));
        with_login.filter_map(|(host, facts)| Some((host.name.clone(), ApiServer::on(facts)?))).collect()
    }

    pub async fn read(fleet: &Fleet, api_servers: &[(String, ApiServer)]) -> Self {
        let mut outcome = Self::Absent;
        for (host, api_server) in api_servers {
            outcome = match fleet.run_for_text(host, &api_server.read_kubeadm_config(), HOST_DEADLINE).await {
                Ok(text) if text.trim().is_empty() => return Self::Absent,
                Ok(text) => {
                    let unreadable = || Self::Unread("it holds no ClusterConfiguration that can be read".into());
                    return ClusterConfiguration::parse(&text).map_or_else(unreadable, Self::Read);
                }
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
