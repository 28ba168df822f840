//! Defragmenting, backing up, restoring and recovering.

use serde_json::json;

use super::fixture::{Cluster, EtcdPod};
use super::interruption::kill_then_cut_power;
use crate::backups::files;
use crate::lab::{ETCD, wait_for};

pub fn space_is_reclaimed(cluster: &mut Cluster) {
    const FILLING: u64 = 8 << 20;
    let size = |member: &EtcdPod| member.json("endpoint status")[0]["Status"]["dbSize"].as_u64().unwrap();
    let (first, pids) = (cluster.etcd(1), cluster.pids());
    first.host.write("/root/value", vec![b'x'; 1 << 20]);
    (0..FILLING >> 20).for_each(|_| drop(first.etcdctl("put /churn </root/value")));
    first.put("/churn", "small");
    first.etcdctl(&format!("compact --physical {}", first.status().revision));
    assert!(size(&first) > FILLING);

    cluster.lab.perform("defrag");

    assert!(cluster.members().iter().all(|member| size(member) < FILLING / 2));
    assert_eq!((first.get("/churn").as_str(), cluster.pids()), ("small", pids));
}

pub fn backups_are_made_by_hand_and_by_timer(cluster: &mut Cluster) {
    let (revision, pids) = (cluster.etcd(1).status().revision, cluster.pids());
    let lab = &mut cluster.lab;
    lab.perform("backup create");
    let [(by_hand, _)] = files(lab, &[1, 2, 3], ETCD, "manual").try_into().unwrap();

    lab.inventory.set("etcd_backup_policy", json!({"schedule": "*:*:0/5"}));
    lab.run("apply").succeeds();
    // Applying a policy makes one backup itself.
    let made = files(lab, &[1, 2, 3], ETCD, "scheduled").len();
    let (by_timer, _) =
        wait_for("a timer makes a backup", || files(lab, &[1, 2, 3], ETCD, "scheduled").get(made).cloned());
    for name in [by_hand, by_timer] {
        let verified = lab.run(&format!("backup verify {name} --json")).succeeds().json();
        assert!(verified["revision"].as_u64().unwrap() >= revision, "{verified}");
    }

    assert_eq!(lab.run("backup verify latest --restore --json").succeeds().json()["drill"]["counted_keys"], true);

    lab.inventory.unset("etcd_backup_policy");
    lab.converge("apply");
    assert_eq!(cluster.pids(), pids);
}

/// Saves `saved.db`, with other writes before and after it, and checks what `restore` leaves of them.
fn restore_with(cluster: &Cluster, restore: impl FnOnce(&str)) {
    let (first, servers) = (cluster.etcd(1), cluster.api_servers());
    first.put("/kept", "before");
    if let Some(server) = servers.first() {
        server.kubectl("create namespace restored");
        server.kubectl("create configmap earlier --namespace restored");
    }
    cluster.lab.run("backup create --out saved.db").succeeds();
    first.put("/kept", "after");
    if let Some(server) = servers.first() {
        server.kubectl("delete configmap earlier --namespace restored");
        server.kubectl("create configmap later --namespace restored");
    }
    let revision = first.status().revision;

    restore("restore saved.db");

    cluster.assert_healthy();
    for member in cluster.members() {
        assert_eq!(member.get("/kept"), "before", "on {}", member.host.name);
        assert!(member.status().revision > revision, "on {}", member.host.name);
    }
    // With a resource version of 0, an API server answers from its cache.
    for (server, query) in servers.iter().flat_map(|server| [(server, "?resourceVersion=0"), (server, "")]) {
        let list = server.try_kubectl(&format!("get --raw '/api/v1/namespaces/restored/configmaps{query}'"));
        list.succeeds().says(r#""name":"earlier""#).never_says(r#""name":"later""#);
    }
    cluster.lab.run("plan --exit-code").succeeds();
}

pub fn every_api_server_shows_what_was_restored(cluster: &mut Cluster) {
    restore_with(cluster, |line| drop(cluster.lab.perform(line)));
}

pub fn an_interrupted_restore_is_finished(cluster: &mut Cluster) {
    restore_with(cluster, |line| {
        kill_then_cut_power(&cluster.lab, line, r"stop etcd \.\.\.", r"replace-data etcd \.\.\.")
    });
}

pub fn one_survivor_is_enough(cluster: &mut Cluster) {
    cluster.etcd(1).put("/last", "acknowledged");
    // Otherwise the kubelet may restart an emptied member in time for it to vote, and so to bring the quorum back.
    cluster.lab.hosts().iter().for_each(|host| host.firewall("tcp dport 2380 reject with tcp reset"));
    [2, 3].into_iter().for_each(|host| cluster.etcd(host).lose_data());

    let mut run = cluster.lab.spawn("recover --yes");
    run.wait_for_line(r"^node1: recover etcd \.\.\.");
    run.signal("STOP");
    cluster.lab.heal();
    run.signal("CONT");
    run.finish().succeeds().says("etcd is rebuilt from node1");
    cluster.lab.converge("apply");

    cluster.assert_healthy();
    for member in cluster.members() {
        assert_eq!(member.get("/last"), "acknowledged", "on {}", member.host.name);
    }
}

pub fn an_interrupted_restore_is_called_off(cluster: &mut Cluster) {
    cluster.lab.run("backup create --out wrong.db").succeeds();
    cluster.etcd(1).put("/since", "the-wrong-file");
    cluster.lab.spawn("restore wrong.db --yes").kill_at_line("replace-data etcd done");

    cluster.lab.converge("abort");

    cluster.assert_healthy();
    for member in cluster.members() {
        assert_eq!(member.get("/since"), "the-wrong-file", "on {}", member.host.name);
    }
}
