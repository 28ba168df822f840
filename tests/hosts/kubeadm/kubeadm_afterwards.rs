//! kubeadm still works, and undoes nothing. These steps follow the setting, the endpoints and the upgrade.

use super::fixture::Cluster;
use super::versions::assert_all_run;
use crate::lab::V3_6;

#[track_caller]
fn assert_changes_hold(cluster: &Cluster, endpoints: &[String]) {
    assert_all_run(cluster, V3_6);
    for member in cluster.members() {
        assert_eq!(member.flag("max-wals").as_deref(), Some("7"), "on {}", member.host.name);
    }
    for server in cluster.api_servers() {
        assert_eq!(server.endpoints(), endpoints, "on {}", server.host.name);
    }
}

pub fn its_upgrade_keeps_the_changes(cluster: &mut Cluster) {
    cluster.lab.kubeadm("upgrade 2");

    for host in [1, 2] {
        for manifest in [cluster.etcd(host).manifest(), cluster.api_server(host).manifest()] {
            assert!(manifest.unwrap().contains("lab/upgraded"), "kubeadm left a manifest on node{host} alone");
        }
    }
    assert_changes_hold(cluster, &cluster.client_urls());
    cluster.lab.converge("apply");
}

pub fn its_join_inherits_the_changes(cluster: &mut Cluster) {
    let endpoints = cluster.client_urls();
    cluster.lab.add_hosts_with_image(1, "kubeadm");
    cluster.lab.kubeadm("join 4");
    cluster.lab.inventory.members(&[1, 2, 3, 4]);

    assert_changes_hold(cluster, &endpoints);
    assert_eq!(cluster.lab.converge("apply").hosts_that_did("restart"), [""; 0]);
}
