//! The files of Kubernetes and kubeadm that concern etcd, and what Kubernetes stores there. Everything here builds or reads text.

mod cluster_configuration;
pub mod distribution;
pub mod encryption;
pub mod endpoints;
pub mod fate;
pub mod kubeadm;
pub mod kubespray;
mod manifest;
pub mod object;
pub mod registry;
mod yaml;

pub use cluster_configuration::{ClusterConfiguration, Component};
pub use manifest::Manifest;
pub use yaml::Flaw;

pub const KUBELET_UNIT: &str = "kubelet.service";
/// The kubelet runs a static pod for each file here whose name has no leading dot.
pub const MANIFEST_DIR: &str = "/etc/kubernetes/manifests";
pub const API_SERVER_MANIFEST: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
/// kubeadm writes it on control-plane hosts alone.
pub const ADMIN_KUBECONFIG: &str = "/etc/kubernetes/admin.conf";
/// Where kubeadm keeps its certificates, and where Kubespray has it keep them.
pub const CERTIFICATE_DIRS: [&str; 2] = ["/etc/kubernetes/pki", "/etc/kubernetes/ssl"];
/// What Kubespray hands to kubeadm.
pub const KUBESPRAY_CONFIGURATION: &str = "/etc/kubernetes/kubeadm-config.yaml";
/// The bootstrap of a machine of Cluster API leaves it.
pub const CLUSTER_API_DIR: &str = "/run/cluster-api";

/// Text as a container's command or variable must hold it, since the kubelet expands `$(NAME)` there.
fn escape(text: &str) -> String {
    text.replace('$', "$$")
}

/// What the kubelet makes of such text. It leaves a reference to an unknown variable as it is.
fn expand(text: &str, lookup: impl Fn(&str) -> Option<String>) -> String {
    let expand_part = |part: &str| {
        let mut pieces = part.split("$(");
        let start = pieces.next().unwrap_or_default().to_owned();
        pieces.fold(start, |done, piece| {
            let known = piece.split_once(')').and_then(|(name, rest)| Some(lookup(name)? + rest));
            done + &known.unwrap_or_else(|| format!("$({piece}"))
        })
    };
    text.split("$$").map(expand_part).collect::<Vec<_>>().join("$")
}
