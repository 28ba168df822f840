//! An API server in a static pod, as a client of etcd.

use super::kubelet::command_in;
use super::process::addresses;
use super::{Place, World};

pub const API_SERVER_MANIFEST: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";

#[derive(Clone)]
pub struct ApiServer {
    pub pid: u64,
    manifest: String,
    command: Vec<String>,
    /// It reads its CA file once, as it starts.
    cas: String,
}

impl ApiServer {
    pub fn flag(&self, name: &str) -> &str {
        let start = format!("--{name}=");
        self.command.iter().rev().find_map(|word| word.strip_prefix(&start)).unwrap_or_default()
    }
}

impl World {
    pub(super) fn run_api_server(&mut self, name: &str) {
        let host = &self.hosts[name];
        let manifest = host.disk.text(API_SERVER_MANIFEST);
        if manifest == host.api_server.as_ref().map(|running| running.manifest.as_str()) {
            return;
        }
        let started = manifest.map(str::to_owned).map(|manifest| {
            let mut server =
                ApiServer { pid: self.serial(), command: command_in(&manifest), manifest, cas: String::new() };
            server.cas = self.hosts[name].disk.text(server.flag("etcd-cafile")).unwrap_or_default().to_owned();
            server
        });
        self.host(name).api_server = started;
    }

    /// The member that serves a host's API server. Without one, that is not ready.
    pub fn etcd_of_api_server(&self, name: &str) -> Option<Place> {
        let host = &self.hosts[name];
        let server = host.api_server.as_ref()?;
        let chain = host.disk.text(server.flag("etcd-certfile"))?;
        let mut members = addresses(server.flag("etcd-servers")).filter_map(|(address, port)| {
            self.listener(if address == "127.0.0.1" { name } else { address }, port, "ETCD_LISTEN_CLIENT_URLS")
        });
        members.find(|place| self.consensus(place).is_ok() && self.greet_client(place, &server.cas, chain).is_ok())
    }
}
