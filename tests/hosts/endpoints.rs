//! `endpoints`, read by the programs that each format is for.

use serde_json::{Value, json};

use crate::lab::assets::ON_HOST;
use crate::lab::{ApiServer, CERT_DIR, ETCD, EVENTS, Lab, Member, V3_6, have, quote};

#[test]
#[ignore = "needs root and test hosts"]
fn clients_that_are_given_the_endpoints_reach_the_right_cluster() {
    let mut lab = Lab::new(3);
    lab.inventory.members(&[1, 2]).group("kube_control_plane", &[3]).set("etcd_events_client_port", 2391);
    lab.run("endpoints").succeeds().says("was not found running").says(":2391");
    lab.run("endpoints --format kubespray").exits(1).says("node-node3.pem could not be read");
    lab.converge("apply");
    let urls = |cluster| lab.members(cluster).iter().map(Member::client_url).collect::<Vec<_>>();
    let (main, events) = (urls(ETCD), urls(EVENTS));

    // A port that is not applied yet, and a member that has not joined yet, would serve no client.
    let applied = lab.inventory.clone();
    lab.inventory.set("etcd_events_client_port", 2395).members(&[1, 2, 3]);
    assert_eq!(lab.run("endpoints --cluster etcd-events").succeeds().stdout.trim(), events.join(","));
    lab.inventory = applied;

    let report = lab.run("endpoints --json --limit node2").succeeds().json();
    assert_eq!(report["clusters"][0], json!({"name": "etcd", "endpoints": main}));
    assert_eq!(report["client"]["cert_file"], format!("{CERT_DIR}/admin-node2.pem"));
    lab.run("endpoints --limit node9").exits(2);

    let kubeadm: Value = serde_saphyr::from_str(&lab.run("endpoints --format kubeadm").succeeds().stdout).unwrap();
    assert_eq!(kubeadm["etcd"]["external"]["endpoints"], json!(main));
    assert_eq!(kubeadm["etcd"]["external"]["keyFile"], format!("{CERT_DIR}/node-node3-key.pem"));
    assert_eq!(kubeadm["apiServer"]["extraArgs"][0]["value"], format!("/events#{}", events.join(";")));

    lab.run("endpoints --format kubespray").succeeds().says("etcd_binary_checksum: ").says("'sha256:");

    lab.host(3).write("/root/etcd.env", lab.run("endpoints --format env --cluster etcd-events").succeeds().stdout);
    lab.host(3).sh(&format!("set -a; . /root/etcd.env; {ON_HOST}/etcd/v{V3_6}/bin/etcdctl put /from-env yes"));
    assert_eq!([ETCD, EVENTS].map(|cluster| lab.host(1).member(cluster).get("/from-env")), ["", "yes"]);

    if !have(&["kubernetes"]) {
        return;
    }
    let flags = lab.run("endpoints --format apiserver").succeeds().stdout;
    let server = ApiServer::start(&lab.host(3), &flags.lines().map(quote).collect::<Vec<_>>().join(" "));
    let event = json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "probe"}, "involvedObject": {"namespace": "default"}});
    lab.host(3).write("/root/event.json", event.to_string());
    server.kubectl("create --validate=false --filename /root/event.json");
    server.kubectl("create configmap probe");
    let stored = |cluster, kind: &str| {
        !lab.host(1).member(cluster).etcdctl(&format!("get --keys-only /registry/{kind}/default/probe")).is_empty()
    };
    assert_eq!([stored(ETCD, "configmaps"), stored(EVENTS, "configmaps")], [true, false]);
    assert_eq!([stored(ETCD, "events"), stored(EVENTS, "events")], [false, true]);
}
