//! Static pods: the kubelet runs what the manifests say, and starts a pod anew when its manifest changes.

use serde_json::Value;

use super::host::{Host, State, words};
use super::process::{Container, Launch, PROGRAM_IN_IMAGE};
use super::{World, sha256};

pub const ETCD_MANIFEST: &str = "/etc/kubernetes/manifests/etcd.yaml";
/// What the pod is kept under, among the units.
pub const ETCD_POD: &str = "etcd.yaml";
/// A story writes here the version of a host's kubeadm, and `machines` if the nodes are Cluster API's.
pub const KUBEADM_SAYS: &str = "/var/lib/kubeadm-says";
const GUARD: &str = "etcdform-guard-etcd.service";

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

fn container_in(manifest: &str) -> Value {
    serde_saphyr::from_str::<Value>(manifest).unwrap()["spec"]["containers"][0].take()
}

pub fn command_in(manifest: &str) -> Vec<String> {
    items(&container_in(manifest)["command"]).map(text).collect()
}

impl World {
    pub(super) fn run_kubelets(&mut self) {
        let nodes = self.hosts.iter().filter(|(_, host)| host.has_kubelet && host.is_on);
        for name in nodes.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            run_guard(self.host(&name));
            self.run_etcd_pod(&name);
            self.run_api_server(&name);
        }
    }

    fn run_etcd_pod(&mut self, host: &str) {
        let manifest = self.hosts[host].disk.text(ETCD_MANIFEST).map(str::to_owned);
        let pod = self.host(host).unit(ETCD_POD);
        if pod.manifest != manifest {
            (pod.state, pod.manifest) = (State::Dead, manifest.clone());
        }
        if let (State::Dead, Some(manifest)) = (&pod.state, manifest) {
            let pid = self.serial();
            self.run_etcd(host, ETCD_POD, pid, Ok(launch_of(&manifest, pid)));
        }
    }
}

fn launch_of(manifest: &str, pid: u64) -> Launch {
    let container = container_in(manifest);
    let named = items(&container["env"]).map(|variable| (text(&variable["name"]), text(&variable["value"])));
    // The kubelet gives every container the address of each Service, and one of those may be called etcd.
    let given = [("KUBERNETES_SERVICE_HOST", "10.96.0.1"), ("ETCD_SERVICE_HOST", "10.96.0.2")];
    let (pod_id, container_id) = (&sha256(manifest.as_bytes())[..32], sha256(&pid.to_be_bytes()));
    Launch {
        program: PROGRAM_IN_IMAGE.into(),
        command: command_in(manifest),
        environment: named.chain(given.map(|(name, value)| (name.into(), value.into()))).collect(),
        user: "root".into(),
        cgroup: format!("/kubepods.slice/kubepods-burstable-pod{pod_id}.slice/cri-containerd-{container_id}.scope"),
        container: Some(Container {
            image: text(&container["image"]),
            volumes: items(&container["volumeMounts"]).map(|mount| text(&mount["mountPath"])).collect(),
            script_pid: None,
        }),
    }
}

/// etcdform's guard, while its unit runs, parks the manifest of a member without data, unless that is joining.
fn run_guard(host: &mut Host) {
    let Some(unit) = host.units.get(GUARD).filter(|unit| matches!(unit.state, State::Waiting)) else { return };
    let Some(command) = unit.loaded.as_ref().and_then(|unit| unit.last("ExecStart")).map(words) else { return };
    let [_, script, _, manifest, parked, _, wal_dir, permit] = &command[..] else { panic!("{GUARD} runs {command:?}") };
    if !host.disk.list(wal_dir).is_empty() {
        host.disk.remove(permit);
    } else if host.disk.has(script) && host.disk.has(manifest) && !host.disk.has(permit) {
        host.disk.rename(manifest, parked);
    }
}
