//! A plain cluster under Patroni, adopted and moved to mutual TLS.

use super::fixture::{Cluster, Etcd, issued_files};
use super::looking::adopting_keeps_everything;
use crate::lab::{have, wait_until};

#[test]
#[ignore = "needs root and test hosts"]
fn patroni_keeps_its_primary_through_an_adoption_and_a_move_to_tls() {
    if !have(&["others"]) {
        return;
    }
    let mut cluster = Cluster::patroni();
    let primary = cluster.primary();
    adopting_keeps_everything(&cluster);

    let load = cluster.load_through(Etcd::plain);
    cluster.lab.inventory.set("etcd_peer_tls", true).set("etcd_client_tls", "both");
    let uses_tls =
        |cluster: &Cluster| cluster.etcd(1).list().iter().filter(|m| m.peer_urls[0].starts_with("https:")).count();
    let run = cluster.lab.spawn("apply");
    wait_until("a member has its new peer URL", || uses_tls(&cluster) > 0);
    run.kill();
    cluster.lab.hosts().iter().for_each(|host| host.wait_for_lock());
    cluster.lab.run("status --wait 60").succeeds();
    cluster.lab.converge("apply");
    assert_eq!(uses_tls(&cluster), 3);
    cluster.lab.run("status").succeeds().says("unencrypted: clients may use plain HTTP");

    cluster.lab.run("certs issue patroni --no-common-name --out issued").succeeds();
    let issued = issued_files(&cluster.lab.home().join("issued"), "patroni");
    let secure_load = cluster.load_through(|member| member.with_tls(issued.clone()));
    cluster.lab.inventory.set("etcd_client_tls", true);
    let (pids, gateway) = (cluster.pids(), cluster.lab.gateway());
    let paused = cluster.lab.run("apply").exits(5).says("still use plain HTTP").says(&format!("{gateway},"));
    paused.says("(node1)").says("(node2)").never_says("(node3)");
    assert_eq!(cluster.pids(), pids);
    load.finish();

    cluster.point_patroni_at_tls("issued");
    cluster.lab.run("apply").succeeds().never_says("plain HTTP:");
    secure_load.finish();
    assert!(!cluster.members().iter().any(Etcd::serves_plain_http));
    assert!(!cluster.etcd(1).plain().try_etcdctl("get a").ok());
    cluster.lab.run("status").succeeds().never_says("unencrypted");
    cluster.lab.run("plan --exit-code").succeeds();
    cluster.lab.host(1).sh("etcdctl.sh endpoint health --cluster");
    assert_eq!(cluster.primary(), primary);
}
