//! Kubespray's `etcd_deployment_type: docker`.

use super::fixture::Cluster;
use super::looking::{a_failed_adoption_goes_back, adopting_keeps_everything, looking_leaves_nothing};
use crate::lab::have;

#[test]
#[ignore = "needs root and test hosts"]
fn containers_are_looked_at_until_the_type_is_host_and_then_become_units() {
    if !have(&["others"]) {
        return;
    }
    let mut cluster = Cluster::docker();
    let containers = |cluster: &Cluster| {
        cluster.lab.hosts().iter().map(|host| host.sh("docker ps -aq").lines().count()).sum::<usize>()
    };
    cluster.lab.run("apply").exits(3).says("is run by Docker").says("etcd_deployment_type: host");
    cluster.lab.inventory.set("etcd_deployment_type", "docker");
    looking_leaves_nothing(&cluster);
    for line in ["apply", "restart --yes", "certs rotate --yes", "reset --yes", "backup create"] {
        cluster.lab.run(line).exits(3).says("is run by Docker");
    }

    // The programs come from the containers.
    cluster.lab.inventory.set("etcd_deployment_type", "host").set("etcd_download_url", "file:///nowhere.tar.gz");
    a_failed_adoption_goes_back(&cluster);
    assert_eq!(containers(&cluster), 3);
    adopting_keeps_everything(&cluster);
    assert_eq!(containers(&cluster), 0);
    assert!(cluster.lab.host(1).sh("etcd --version").starts_with("etcd Version: 3.5"));
}
