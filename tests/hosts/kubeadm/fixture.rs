//! A cluster that `scripts/kubeadm` built, seen through its files, its processes, etcdctl and kubectl.

use std::fs;

use serde::Deserialize;
use serde_json::Value;

use crate::lab::assets::ON_HOST;
use crate::lab::{Host, Lab, Listed, Outcome, Status, V3_5, V3_6, wait_for, wait_until};

pub const PKI: &str = "/etc/kubernetes/pki";
pub const MANIFESTS: &str = "/etc/kubernetes/manifests";

pub struct Cluster {
    pub lab: Lab,
    /// Whether there are API servers, and so a `kubeadm-config`.
    pub stacked: bool,
}

impl Cluster {
    pub fn stacked() -> Self {
        Self { lab: Self::build(3, "stacked"), stacked: true }
    }

    pub fn single() -> Self {
        Self { lab: Self::build(1, "single"), stacked: true }
    }

    pub fn external() -> Self {
        Self { lab: Self::build(3, "external"), stacked: false }
    }

    fn build(hosts: u8, layout: &str) -> Lab {
        let lab = Lab::unconfigured(hosts, "kubeadm");
        lab.kubeadm(&format!("{layout} {V3_5}"));
        lab
    }

    pub fn etcd(&self, host: u8) -> EtcdPod {
        EtcdPod { host: self.lab.host(host) }
    }

    pub fn api_server(&self, host: u8) -> ApiServerPod {
        ApiServerPod { host: self.lab.host(host) }
    }

    pub fn members(&self) -> Vec<EtcdPod> {
        self.lab.inventory.hosts_in("etcd").iter().map(|&host| self.etcd(host)).collect()
    }

    /// None in an external cluster.
    pub fn api_servers(&self) -> Vec<ApiServerPod> {
        self.lab.inventory.hosts_in("etcd").iter().filter(|_| self.stacked).map(|&host| self.api_server(host)).collect()
    }

    pub fn pids(&self) -> Vec<Option<u32>> {
        self.members().iter().map(EtcdPod::pid).collect()
    }

    pub fn manifests(&self) -> Vec<Option<String>> {
        self.members().iter().map(EtcdPod::manifest).collect()
    }

    pub fn client_urls(&self) -> Vec<String> {
        self.members().iter().map(EtcdPod::client_url).collect()
    }

    /// The `ClusterConfiguration` in the ConfigMap `kubeadm-config`.
    #[track_caller]
    pub fn configuration(&self) -> Value {
        let get =
            "get configmap kubeadm-config --namespace kube-system --output 'jsonpath={.data.ClusterConfiguration}'";
        self.api_server(1).wait_until_ready();
        serde_saphyr::from_str(&self.api_server(1).kubectl(get)).unwrap()
    }

    /// Asserts that exactly the inventory's members vote and serve, each from its manifest, and every API server.
    #[track_caller]
    pub fn assert_healthy(&self) {
        let (members, token) = (self.members(), time::OffsetDateTime::now_utc().unix_timestamp_nanos().to_string());
        members[0].put("/lab/health", &token);
        for member in &members {
            assert!(member.manifest().is_some(), "the manifest of {} is moved out", member.host.name);
            assert_eq!(member.get("/lab/health"), token, "on {}", member.host.name);
        }
        let listed = members[0].list();
        let voters: Vec<_> = listed.iter().map(|member| (&member.name, !member.learner)).collect();
        assert_eq!(voters, members.iter().map(|member| (&member.host.name, true)).collect::<Vec<_>>());
        self.api_servers().iter().for_each(ApiServerPod::wait_until_ready);
    }
}

/// The value of a flag in one of kubeadm's `extraArgs` lists.
pub fn extra_arg<'a>(component: &'a Value, name: &str) -> Option<&'a str> {
    component["extraArgs"].as_array()?.iter().rfind(|argument| argument["name"] == name)?["value"].as_str()
}

pub fn sorted_urls(list: &str) -> Vec<String> {
    let mut urls: Vec<_> = list.split(',').map(str::to_owned).collect();
    urls.sort();
    urls
}

fn pid_of(host: &Host, program: &str) -> Option<u32> {
    host.try_sh(&format!("pgrep --oldest --exact {program}")).stdout.trim().parse().ok()
}

#[track_caller]
fn flag_of(host: &Host, program: &str, name: &str) -> Option<String> {
    let pid = wait_for(&format!("{program} runs on {}", host.name), || pid_of(host, program));
    let (line, start) = (host.read(&format!("/proc/{pid}/cmdline")), format!("--{name}="));
    line.rsplit('\0').find_map(|word| word.strip_prefix(&start)).map(str::to_owned)
}

fn manifest_of(host: &Host, pod: &str) -> Option<String> {
    fs::read_to_string(host.path(&format!("{MANIFESTS}/{pod}.yaml"))).ok()
}

pub struct EtcdPod {
    pub host: Host,
}

impl EtcdPod {
    pub fn pid(&self) -> Option<u32> {
        pid_of(&self.host, "etcd")
    }

    /// A flag of the running process.
    #[track_caller]
    pub fn flag(&self, name: &str) -> Option<String> {
        flag_of(&self.host, "etcd", name)
    }

    /// `None` while it is moved out.
    pub fn manifest(&self) -> Option<String> {
        manifest_of(&self.host, "etcd")
    }

    #[track_caller]
    pub fn pod(&self) -> Value {
        serde_saphyr::from_str(&self.manifest().expect("the manifest is moved out")).unwrap()
    }

    #[track_caller]
    pub fn image(&self) -> String {
        self.pod()["spec"]["containers"][0]["image"].as_str().unwrap().to_owned()
    }

    pub fn client_url(&self) -> String {
        format!("https://{}:2379", self.host.ip)
    }

    /// Runs the lab's own etcdctl on the host, against this member, with kubeadm's health-check pair.
    pub fn try_etcdctl(&self, arguments: &str) -> Outcome {
        self.host.try_sh(&format!(
            "{ON_HOST}/etcd/v{V3_6}/bin/etcdctl --endpoints {} --cacert {PKI}/etcd/ca.crt \
             --cert {PKI}/etcd/healthcheck-client.crt --key {PKI}/etcd/healthcheck-client.key {arguments}",
            self.client_url()
        ))
    }

    /// Tries until it succeeds, through a start or an election.
    #[track_caller]
    pub fn etcdctl(&self, arguments: &str) -> String {
        let attempt = || self.pid().map(|_| self.try_etcdctl(arguments)).filter(Outcome::ok);
        wait_for(&format!("`etcdctl {arguments}` works on {}", self.host.name), attempt).stdout.trim().to_owned()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.etcdctl(&format!("--write-out json {arguments}"))).unwrap()
    }

    #[track_caller]
    pub fn put(&self, key: &str, value: &str) {
        self.etcdctl(&format!("put {key} {value}"));
    }

    #[track_caller]
    pub fn get(&self, key: &str) -> String {
        self.etcdctl(&format!("get --print-value-only {key}"))
    }

    /// Sorted by name.
    #[track_caller]
    pub fn list(&self) -> Vec<Listed> {
        let mut members = Vec::<Listed>::deserialize(&self.json("member list")["members"]).unwrap();
        members.sort();
        members
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        let status = &self.json("endpoint status")[0]["Status"];
        let header = |field: &str| status["header"][field].as_u64().unwrap();
        Status {
            cluster_id: header("cluster_id"),
            member_id: header("member_id"),
            leads: status["leader"] == header("member_id"),
            revision: header("revision"),
            version: status["version"].as_str().unwrap().to_owned(),
        }
    }

    /// The process is frozen first, so that it writes nothing more and the kubelet cannot start another too early.
    #[track_caller]
    pub fn lose_data(&self) {
        let pid = self.pid().unwrap();
        self.host.sh(&format!("kill -STOP {pid}; rm -r /var/lib/etcd/member; kill -KILL {pid}"));
        wait_until("the process is gone", || self.pid() != Some(pid));
    }
}

pub struct ApiServerPod {
    pub host: Host,
}

impl ApiServerPod {
    pub fn pid(&self) -> Option<u32> {
        pid_of(&self.host, "kube-apiserver")
    }

    pub fn manifest(&self) -> Option<String> {
        manifest_of(&self.host, "kube-apiserver")
    }

    /// The `--etcd-servers` of the running process, sorted.
    #[track_caller]
    pub fn endpoints(&self) -> Vec<String> {
        sorted_urls(&flag_of(&self.host, "kube-apiserver", "etcd-servers").unwrap())
    }

    pub fn url(&self) -> String {
        format!("https://{}:6443", self.host.ip)
    }

    pub fn try_kubectl(&self, arguments: &str) -> Outcome {
        self.host.try_sh(&format!("kubectl --server {} --request-timeout 20s {arguments}", self.url()))
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.try_kubectl(arguments).succeeds().stdout.trim().to_owned()
    }

    pub fn is_ready(&self) -> bool {
        self.try_kubectl("get --raw /readyz").ok()
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        wait_until(&format!("the API server on {} is ready", self.host.name), || self.is_ready());
    }
}
