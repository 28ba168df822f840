//! The API servers' `--etcd-servers`.

use std::thread;
use std::time::{Duration, Instant};

use super::fixture::{ApiServerPod, Cluster, MANIFESTS, PKI, extra_arg, sorted_urls};
use crate::lab::{ETCD, Lab, Member, have, wait_until};

pub const LOCAL: &str = "https://127.0.0.1:2379";
const OUTAGE: &str = "the API server on node1";

pub fn a_plan_names_the_api_server_that_goes_out(cluster: &mut Cluster) {
    assert_eq!(cluster.api_server(1).endpoints(), ["https://127.0.0.1:2379"]);
    cluster.lab.run("restart --dry-run").succeeds().says(OUTAGE);
}

pub fn every_api_server_gets_every_member(cluster: &mut Cluster) {
    let pids = cluster.pids();
    cluster.lab.run("endpoints --apply --yes").succeeds();

    for server in cluster.api_servers() {
        assert!(server.is_ready(), "on {}", server.host.name);
        assert_eq!(server.endpoints(), cluster.client_urls(), "on {}", server.host.name);
    }
    let configured = extra_arg(&cluster.configuration()["apiServer"], "etcd-servers").map(sorted_urls);
    assert_eq!(configured, Some([cluster.client_urls(), vec![LOCAL.into()]].concat()));
    assert_eq!(cluster.pids(), pids);
    cluster.lab.run("restart --dry-run").succeeds().never_says(OUTAGE);
}

pub fn a_copy_of_an_api_servers_manifest_is_refused(cluster: &mut Cluster) {
    let (host, copy) = (cluster.lab.host(2), format!("{MANIFESTS}/kube-apiserver.yaml.bak"));
    // The kubelet would restart the pod if it took the copy.
    host.sh(&format!("kill -STOP $(systemctl show -P MainPID kubelet); cp {MANIFESTS}/kube-apiserver.yaml {copy}"));
    let refused = cluster.lab.run("endpoints --apply --dry-run");
    host.sh(&format!("rm {copy}; kill -CONT $(systemctl show -P MainPID kubelet)"));
    refused.exits(3).says(&copy);
}

pub fn an_api_server_that_stays_down_gets_its_manifest_back(cluster: &mut Cluster) {
    let manifests = || cluster.api_servers().iter().map(ApiServerPod::manifest).collect::<Vec<_>>();
    let (first, before, configuration) = (cluster.api_server(1), manifests(), cluster.configuration());

    // An API server reads this key only as it starts. It is withheld for as long as the manifest is not the old one.
    first.host.sh(&format!("mv {PKI}/sa.pub /root/"));
    let run = cluster.lab.spawn("endpoints --apply --yes");
    let run = thread::spawn(move || run.finish());
    for is_old in [false, true] {
        while !run.is_finished() && first.manifest().is_none_or(|now| (Some(now) == before[0]) != is_old) {
            thread::sleep(Duration::from_millis(20));
        }
    }
    first.host.sh(&format!("mv /root/sa.pub {PKI}/"));

    run.join().unwrap().exits(1).says("node1");
    assert_eq!(manifests(), before);
    cluster.assert_healthy();
    assert_eq!(cluster.configuration(), configuration);
}

const DELAY: Duration = Duration::from_secs(8);

/// For how long an API server that is told to stop still answers, once it has said that it is shutting down.
fn serves_while_not_ready(server: &ApiServerPod) -> Duration {
    let (pid, began) = (server.pid(), Instant::now());
    let mut answers = Vec::new();
    while server.pid() == pid && began.elapsed() < Duration::from_secs(240) {
        if server.try_kubectl("get --raw /readyz").stderr.contains("[-]shutdown failed") {
            answers.push(Instant::now());
        }
        thread::sleep(Duration::from_millis(300));
    }
    answers.first().zip(answers.last()).map_or(Duration::ZERO, |(first, last)| *last - *first)
}

#[test]
#[ignore = "needs root and test hosts"]
fn replacing_the_host_of_a_systemd_member_is_one_apply() {
    if !have(&["kubeadm"]) {
        return;
    }
    let mut lab = Lab::new(3);
    lab.add_hosts_with_image(1, "kubeadm");
    lab.inventory.members(&[1, 2]).group("kube_control_plane", &[4]).set("etcd_events_cluster_enabled", false);
    lab.run("apply").succeeds();
    lab.kubeadm(&format!("apiserver 4 {}", lab.host(1).member(ETCD).client_url()));
    let server = ApiServerPod { host: lab.host(4) };
    let first = server.pid().unwrap();
    server.host.sh(&format!(
        "sed '/- kube-apiserver$/a\\    - --shutdown-delay-duration={}s' {MANIFESTS}/kube-apiserver.yaml >/root/new.yaml
         mv /root/new.yaml {MANIFESTS}/kube-apiserver.yaml; sleep 0.5; kill -KILL {first} || :",
        DELAY.as_secs()
    ));
    wait_until("the API server runs with a delay", || server.pid().is_some_and(|pid| pid != first));
    server.wait_until_ready();
    server.kubectl("create namespace kept");

    lab.inventory.members(&[2, 3]);
    lab.run("apply --prune --yes").exits(3).says("would leave the API server on node4 with no endpoint");
    lab.inventory.set("etcd_manage_apiserver_endpoints", true);
    let watched = ApiServerPod { host: lab.host(4) };
    let shutdown = thread::spawn(move || serves_while_not_ready(&watched));
    lab.converge("apply --prune");
    let served = shutdown.join().unwrap();
    assert!(served > DELAY - Duration::from_secs(3), "it served on for only {served:?}");

    lab.assert_healthy();
    assert_eq!(server.endpoints(), lab.members(ETCD).iter().map(Member::client_url).collect::<Vec<_>>());
    assert!(server.is_ready());
    assert_eq!(server.kubectl("get namespace kept --output name"), "namespace/kept");
}
