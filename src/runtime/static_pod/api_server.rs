//! An API server that runs as a static pod, and kubeadm's ConfigMap behind it.

use serde_json::json;

use super::pod::Pod;
use crate::host::paths::RUN_DIR;
use crate::kubernetes::{ADMIN_KUBECONFIG, API_SERVER_MANIFEST, Manifest};
use crate::runtime::systemd::job::PATH;
use crate::runtime::{HostFiles, socket_filter};
use crate::script::{Functions, Script, call};
use crate::spec::https_url;

static API_SERVER: Functions = Functions(include_str!("api_server.sh"));

#[derive(Clone, Debug)]
pub struct ApiServer {
    pod: Pod,
    /// Where its own host reaches it.
    address: (String, u16),
    listens_on: String,
}

impl ApiServer {
    pub fn manifest(host: &dyn HostFiles) -> Option<Manifest> {
        Manifest::parse(host.text(API_SERVER_MANIFEST)?)
    }

    pub fn of(manifest: &Manifest) -> Self {
        let port = manifest.flag("secure-port").and_then(|port| port.parse().ok()).unwrap_or(6443);
        let listens_on = manifest.flag("bind-address").unwrap_or_else(|| "0.0.0.0".into());
        let bound = Some(listens_on.clone()).filter(|address| !["0.0.0.0", "::"].contains(&address.as_str()));
        let host = bound.or_else(|| manifest.flag("advertise-address")).unwrap_or_else(|| "127.0.0.1".into());
        let pod = Pod {
            manifest: API_SERVER_MANIFEST.into(),
            name: manifest.name().into(),
            container: manifest.container_name().into(),
            program: "kube-apiserver",
            marks: Vec::new(),
        };
        Self { pod, address: (host, port), listens_on }
    }

    pub fn on(host: &dyn HostFiles) -> Option<Self> {
        Self::manifest(host).as_ref().map(Self::of)
    }

    fn choose(&self) -> Script {
        let url = https_url(&self.address.0, self.address.1);
        self.pod.choose() + call!(API_SERVER, "use_api_server", url, ADMIN_KUBECONFIG, PATH)
    }

    /// Prints nothing unless it is ready.
    pub fn readiness(&self) -> Script {
        self.choose() + call!(API_SERVER, "show_readiness")
    }

    /// Ends when it is ready. A new `manifest` is taken back if it is not, after `patience` seconds.
    pub fn restart(&self, manifest: Option<&str>, patience: u64) -> Script {
        let sockets = socket_filter(&[(self.listens_on.clone(), self.address.1)]);
        let restart = call!(API_SERVER, "restart_api_server", self.pod.resumer(), sockets, patience, RUN_DIR);
        self.choose() + restart.with(manifest)
    }

    /// Prints the ClusterConfiguration, if there is one.
    pub fn read_kubeadm_config(&self) -> Script {
        self.choose() + call!(API_SERVER, "show_kubeadm_config")
    }

    /// Fails unless the ClusterConfiguration still is `before`.
    pub fn write_kubeadm_config(&self, before: &str, after: &str) -> Script {
        let path = "/data/ClusterConfiguration";
        let patch =
            json!([{"op": "test", "path": path, "value": before}, {"op": "replace", "path": path, "value": after}]);
        self.choose() + call!(API_SERVER, "patch_kubeadm_config", patch)
    }
}
