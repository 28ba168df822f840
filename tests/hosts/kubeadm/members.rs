//! Restarting, holding, replacing and removing members.

use super::fixture::{Cluster, EtcdPod, MANIFESTS};
use super::writer::Writer;
use crate::lab::{wait_for, wait_until};

pub fn a_restart_fails_no_request(cluster: &mut Cluster) {
    let (pids, writer) = (cluster.pids(), Writer::start(cluster));
    cluster.lab.perform("restart");
    assert_eq!(writer.finish(), [""; 0]);
    assert!(cluster.pids().iter().zip(&pids).all(|(now, then)| now.is_some() && now != then));
    cluster.lab.hosts().iter().for_each(|host| assert!(!host.sh("nft list tables").contains("etcdform")));
    cluster.assert_healthy();
}

/// As on the first node of a stacked cluster.
pub fn have_the_first_manifest_name_only_itself(cluster: &mut Cluster) {
    let first = cluster.etcd(1);
    first.host.sh(&format!("mv {MANIFESTS}/etcd.yaml /root/"));
    wait_until("the kubelet is done with the pod", || first.host.sh("ls /var/lib/kubelet/pods").is_empty());
    first.host.sh(&format!(
        "sed -i -e '/--initial-cluster=/s/,.*//' -e /--initial-cluster-state=/d /root/etcd.yaml
         mv /root/etcd.yaml {MANIFESTS}/"
    ));
    assert_eq!(first.flag("initial-cluster"), Some(format!("node1=https://{}:2380", first.host.ip)));
    cluster.assert_healthy();
}

/// The kubelet keeps a log for each start of the container.
fn logs(member: &EtcdPod) -> Vec<String> {
    member.host.sh("find /var/log/pods -path '*/etcd/*.log' -size +0").lines().map(str::to_owned).collect()
}

pub fn a_member_without_data_founds_nothing_and_rejoins(cluster: &mut Cluster) {
    let first = cluster.etcd(1);
    first.put("/kept", "through-the-loss");
    let (before, earlier_logs) = (first.status(), logs(&first));

    first.lose_data();
    let serves = wait_for("the kubelet's next start of etcd has failed, or serves", || {
        let was_tried = first.manifest().is_none() || logs(&first).iter().any(|log| !earlier_logs.contains(log));
        match first.pid() {
            None => was_tried.then_some(false),
            Some(_) => first.try_etcdctl("--command-timeout 1s get /kept").ok().then_some(true),
        }
    });
    assert!(!serves, "node1 serves without its data, as {:#?}", first.list());

    cluster.lab.converge("apply");
    cluster.assert_healthy();
    assert_eq!((first.status().cluster_id, first.get("/kept").as_str()), (before.cluster_id, "through-the-loss"));
    assert_ne!(first.status().member_id, before.member_id);
}

pub fn an_emptied_member_that_joined_is_held_down(cluster: &mut Cluster) {
    let first = cluster.etcd(1);
    assert_eq!(first.flag("initial-cluster-state").as_deref(), Some("existing"));
    let id = first.status().member_id;

    first.lose_data();
    wait_until("the guard has parked the manifest", || first.manifest().is_none() && first.pid().is_none());
    assert!(!first.host.exists("/var/lib/etcd/member"));

    cluster.lab.converge("apply");
    cluster.assert_healthy();
    assert_ne!(first.status().member_id, id);
}

pub fn a_disk_that_is_mounted_late_is_waited_for(cluster: &mut Cluster) {
    let first = cluster.etcd(1);
    let id = first.status().member_id;
    let take_data_away = |how: &str| {
        let pid = first.pid().unwrap();
        first.host.sh(&format!("kill -STOP {pid}; {how}; kill -KILL {pid}"));
        wait_until("the guard has parked the manifest", || first.manifest().is_none() && first.pid().is_none());
    };

    take_data_away("mv /var/lib/etcd /var/lib/disk");
    first.host.sh("mkdir -p /var/lib/etcd && mount --bind /var/lib/disk /var/lib/etcd");
    assert_eq!(first.status().member_id, id);

    // Data that is merely put there may be a copy under way.
    take_data_away("umount -l /var/lib/etcd");
    first.host.sh("mv -T /var/lib/disk /var/lib/etcd; sleep 1");
    assert_eq!(first.manifest(), None);
    cluster.lab.converge("apply");
    cluster.assert_healthy();
    assert_eq!(first.status().member_id, id);
}

pub fn a_stopped_member_stays_down_through_a_reboot(cluster: &mut Cluster) {
    let (lab, held) = (&cluster.lab, cluster.etcd(2));
    let id = held.status().member_id;

    lab.perform("member stop node2");
    assert_eq!(held.pid(), None);
    held.host.reboot();
    lab.converge("apply").says("node2 is held down");
    // The kubelet may not have got far yet, so what counts is that it has nothing to start.
    assert_eq!(held.host.try_sh(&format!("grep -ls 'component: etcd' {MANIFESTS}/*")).stdout, "");
    assert_eq!(held.pid(), None);

    lab.converge("member start node2");
    cluster.assert_healthy();
    assert_eq!(held.status().member_id, id);
}

pub fn a_member_is_replaced(cluster: &mut Cluster) {
    let (member, pids) = (cluster.etcd(3), cluster.pids());
    member.put("/kept", "through-the-replacement");
    let (id, metadata) = (member.status().member_id, member.pod()["metadata"].clone());

    cluster.lab.converge("member replace node3");

    cluster.assert_healthy();
    assert_ne!(member.status().member_id, id);
    assert_eq!(member.get("/kept"), "through-the-replacement");
    // kubeadm finds the members by their labels and annotations.
    assert_eq!(member.pod()["metadata"], metadata);
    assert_eq!(cluster.pids()[..2], pids[..2]);
}

pub fn a_join_outlasts_the_startup_probe(cluster: &mut Cluster) {
    let joiner = cluster.etcd(3);
    let value = "x".repeat(100_000);
    (0..100).for_each(|key| cluster.etcd(1).put(&format!("/big/{key}"), &value));
    joiner.lose_data();
    wait_until("the guard has parked the manifest", || joiner.manifest().is_none() && joiner.pid().is_none());
    // Three seconds stand for kubeadm's four minutes.
    let hasten =
        "/startupProbe:/,/timeoutSeconds:/ { s/(failureThreshold:).*/\\1 2/; s/((Delay|period)Seconds:).*/\\1 1/ }";
    joiner.host.sh(&format!("sed -Ei '{hasten}' {MANIFESTS}/.etcd.yaml.parked"));
    joiner.host.firewall("tcp dport 2380 limit rate over 500 kbytes/second drop");

    cluster.lab.converge("apply");

    joiner.host.clear_firewall();
    cluster.assert_healthy();
    let probe = &joiner.pod()["spec"]["containers"][0]["startupProbe"];
    assert_eq!((probe["periodSeconds"].as_u64(), probe["failureThreshold"].as_u64()), (Some(1), Some(86_400)));
}

pub fn a_member_is_removed(cluster: &mut Cluster) {
    let removed = cluster.etcd(3);
    cluster.lab.perform("member remove node3");
    cluster.lab.inventory.members(&[1, 2]);

    cluster.assert_healthy();
    assert_eq!((removed.pid(), removed.manifest()), (None, None));
    assert!(!removed.host.exists("/var/lib/etcd/member"));
    cluster.lab.run("plan --exit-code").succeeds();
}
