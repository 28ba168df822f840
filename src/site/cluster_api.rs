//! Whether Cluster API owns the members' hosts. It replaces them at will, from what its management cluster holds.

use super::Site;
use crate::kubernetes::CLUSTER_API_DIR;
use crate::observe::{Facts, KubeadmConfig};

/// What shows that it does. It leaves an external etcd alone.
pub fn sign(site: &Site, facts: &Facts) -> Option<String> {
    let members = site.clusters.iter().flat_map(|state| &state.members);
    let mut stacked = members.filter(|member| member.is_kubeadms() && member.host.is_control_plane).peekable();
    stacked.peek()?;
    if let KubeadmConfig::Read(setup) = &facts.kubeadm_config
        && setup.has_machines
        && setup.configuration.external_endpoints().is_none()
    {
        return Some("the control plane's nodes have the annotation cluster.x-k8s.io/machine".into());
    }
    // This needs no API server, but is gone after a reboot.
    let marked =
        stacked.find(|member| facts.hosts.get(&member.host.name).is_some_and(|host| host.has(CLUSTER_API_DIR)));
    marked.map(|member| format!("{} has {CLUSTER_API_DIR}", member.host.name))
}
