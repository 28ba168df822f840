//! kubeadm still works, and undoes nothing. These steps follow the setting, the endpoints and the upgrade.

use super::endpoints::LOCAL;
use super::fixture::Cluster;
use super::versions::assert_all_run;
use crate::lab::V3_6;

#[track_caller]
fn assert_changes_hold(cluster: &Cluster, endpoints: &[String], rewritten: &[&str]) {
    assert_all_run(cluster, V3_6);
    for member in cluster.members() {
        assert_eq!(member.flag("max-wals").as_deref(), Some("7"), "on {}", member.host.name);
    }
    for server in cluster.api_servers() {
        let mut expected = endpoints.to_vec();
        // Only the manifests that kubeadm wrote have it.
        expected.extend(rewritten.contains(&server.host.name.as_str()).then(|| LOCAL.to_owned()));
        assert_eq!(server.endpoints(), expected, "on {}", server.host.name);
    }
}

pub fn its_upgrade_keeps_the_changes(cluster: &mut Cluster) {
    cluster.lab.kubeadm("upgrade 2");

    for host in [1, 2] {
        for manifest in [cluster.etcd(host).manifest(), cluster.api_server(host).manifest()] {
            assert!(manifest.unwrap().contains("lab/upgraded"), "kubeadm left a manifest on node{host} alone");
        }
    }
    assert_changes_hold(cluster, &cluster.client_urls(), &["node1", "node2"]);
    cluster.lab.converge("apply");
}

pub fn its_join_inherits_the_changes(cluster: &mut Cluster) {
    let endpoints = cluster.client_urls();
    cluster.lab.add_hosts_with_image(1, "kubeadm");
    cluster.lab.kubeadm("join 4");
    cluster.lab.inventory.members(&[1, 2, 3, 4]);

    assert_changes_hold(cluster, &endpoints, &["node1", "node2", "node4"]);
    assert_eq!(cluster.lab.converge("apply").hosts_that_did("restart"), [""; 0]);
}
