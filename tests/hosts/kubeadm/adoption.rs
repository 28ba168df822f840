//! First contact, and what stays kubeadm's job.

use super::fixture::{ApiServerPod, Cluster, MANIFESTS, PKI};

/// The processes, and the content, owner and mode of kubeadm's files.
fn kubeadms_own(cluster: &Cluster) -> (Vec<Option<u32>>, Vec<String>) {
    let files = format!("find {PKI} {MANIFESTS}/* -type f -printf '%p %u:%g %m ' -exec sha256sum {{}} ';' | sort");
    let mut pids = cluster.pids();
    pids.extend(cluster.api_servers().iter().map(ApiServerPod::pid));
    (pids, cluster.members().iter().map(|member| member.host.sh(&files)).collect())
}

pub fn a_fresh_cluster_is_healthy(cluster: &mut Cluster) {
    let before = kubeadms_own(cluster);
    cluster.lab.run("status").succeeds().says("3 of 3 ready");
    cluster.lab.run("doctor").succeeds();
    cluster.lab.run("certs status").succeeds();
    assert_eq!(kubeadms_own(cluster), before);
}

pub fn adopting_changes_nothing(cluster: &mut Cluster) {
    let before = kubeadms_own(cluster);
    assert_eq!(cluster.lab.converge("apply").hosts_that_did("restart"), [""; 0]);
    assert_eq!(kubeadms_own(cluster), before);
    for member in cluster.members() {
        member.host.sh("test -x /opt/etcdform/bin/etcdctl; test ! -e /etc/systemd/system/etcd.service");
    }
}

pub fn resetting_and_growing_are_left_to_kubeadm(cluster: &mut Cluster) {
    let before = kubeadms_own(cluster);
    cluster.lab.run("reset --yes").exits(3).says("kubeadm reset");

    cluster.lab.add_hosts(1);
    cluster.lab.inventory.members(&[1, 2, 3, 4]);
    cluster.lab.run("apply --yes").exits(3).says("kubeadm join");
    cluster.lab.inventory.members(&[1, 2, 3]);

    assert!(!cluster.lab.host(4).exists("/var/lib/etcd"));
    assert_eq!(kubeadms_own(cluster), before);
    cluster.assert_healthy();
}

pub fn cluster_api_is_recognised_by_its_nodes(cluster: &mut Cluster) {
    let server = cluster.api_server(1);
    server.kubectl("annotate node node2 cluster.x-k8s.io/machine=cp-2");
    let refused = cluster.lab.run("certs rotate --ca --dry-run");
    server.kubectl("annotate node node2 cluster.x-k8s.io/machine-");
    refused.exits(3).says("Cluster API owns this cluster");
}

pub fn the_installed_kubeadm_is_asked_for_its_version(cluster: &mut Cluster) {
    let (host, path) = (cluster.lab.host(1), "/usr/local/sbin/kubeadm");
    host.sh(&format!("printf '#!/bin/sh\\necho v1.35.0\\n' >{path}; chmod 755 {path}"));
    let status = cluster.lab.run("status");
    host.sh(&format!("rm {path}"));
    status.exits(4).says("kubeadm 1.36 gives etcd flags");
}
