//! An API server that runs as a static pod, and kubeadm's ConfigMap behind it.

use serde_json::json;

use super::pod::Pod;
use crate::host::paths::RUN_DIR;
use crate::kubernetes::{ADMIN_KUBECONFIG, API_SERVER_MANIFEST, Manifest};
use crate::runtime::systemd::job::PATH;
use crate::runtime::{HostFiles, socket_filter};
use crate::script::{Functions, Script, call};
use crate::spec::https_url;
use crate::units::seconds_in;

static API_SERVER: Functions = Functions(include_str!("api_server.sh"));

const SHUTDOWN_FLAGS: [&str; 2] = ["shutdown-delay-duration", "shutdown-watch-termination-grace-period"];
/// In seconds. A restart that is taken back must fit into a script's deadline with two of these.
const LONGEST_SHUTDOWN: f64 = 600.0;

#[derive(Clone, Debug)]
pub struct ApiServer {
    pod: Pod,
    /// Where its own host reaches it.
    address: (String, u16),
    listens_on: String,
    /// How long it goes on after SIGTERM, for load balancers and watches to move away.
    shutdown_seconds: u64,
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
        let delays = SHUTDOWN_FLAGS.iter().filter_map(|flag| seconds_in(&manifest.flag(flag)?));
        let shutdown_seconds = delays.sum::<f64>().clamp(0.0, LONGEST_SHUTDOWN).ceil() as u64;
        Self { pod, address: (host, port), listens_on, shutdown_seconds }
    }

    pub fn on(host: &dyn HostFiles) -> Option<Self> {
        Self::manifest(host).as_ref().map(Self::of)
    }

    fn choose(&self) -> Script {
        let url = https_url(&self.address.0, self.address.1);
        self.pod.choose() + call!(API_SERVER, "use_api_server", url, ADMIN_KUBECONFIG, PATH, self.shutdown_seconds)
    }

    /// Prints nothing unless it is ready.
    pub fn readiness(&self) -> Script {
        self.choose() + call!(API_SERVER, "show_readiness")
    }

    /// Ends when it is ready. A new `manifest` is taken back if it is not, after `patience` seconds.
    pub fn restart(&self, manifest: Option<&str>, patience: u64) -> Script {
        let sockets = socket_filter(&[(self.listens_on.clone(), self.address.1)]);
        let restart = call!(API_SERVER, "restart_api_server", self.pod.resumer(), sockets, patience, RUN_DIR);
        self.choose() + restart.with(manifest).running_to_its_end()
    }

    /// Prints a line with kubeadm's version and, under Cluster API, `machines`. Any ClusterConfiguration follows.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_to_shut_down_is_read_from_the_flags() {
        for (flags, seconds) in [
            (&[][..], 0),
            (&["--shutdown-delay-duration=1m10s"], 70),
            (&["--shutdown-delay-duration", "1500ms", "--shutdown-watch-termination-grace-period=0.5m"], 32),
            (&["--shutdown-delay-duration=9h"], 600),
            (&["--shutdown-delay-duration=soon"], 0),
        ] {
            let pod = json!({"kind": "Pod", "spec": {"containers": [{"args": flags}]}}).to_string();
            assert_eq!(ApiServer::of(&Manifest::parse(&pod).unwrap()).shutdown_seconds, seconds, "{flags:?}");
        }
    }
}
