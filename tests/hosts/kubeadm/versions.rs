//! Upgrades and downgrades, by image.

use super::fixture::Cluster;
use super::interruption::{A_RESTART_BEGINS, kill_then_cut_power};
use super::writer::Writer;
use crate::lab::{V3_5, V3_6};

#[track_caller]
pub fn assert_all_run(cluster: &Cluster, version: &str) {
    cluster.assert_healthy();
    for member in cluster.members() {
        assert_eq!(member.status().version, version, "on {}", member.host.name);
        assert_eq!(member.image(), format!("registry.invalid/etcd:{version}-0"), "on {}", member.host.name);
    }
    if cluster.stacked {
        assert_eq!(cluster.configuration()["etcd"]["local"]["imageTag"], format!("{version}-0"));
    }
}

pub fn an_absent_image_stops_no_member(cluster: &mut Cluster) {
    let before = (cluster.pids(), cluster.manifests());
    let outcome = cluster.lab.run("upgrade --to 3.6.14 --yes").says("registry.invalid/etcd:3.6.14");
    assert!(matches!(outcome.code, Some(1 | 3)), "{outcome}");
    assert_eq!((cluster.pids(), cluster.manifests()), before);
    cluster.lab.run("status").succeeds();
}

pub fn an_upgrade_changes_the_image(cluster: &mut Cluster) {
    cluster.lab.converge(&format!("upgrade --to {V3_6}"));
    assert_all_run(cluster, V3_6);
}

pub fn an_upgrade_fails_no_request(cluster: &mut Cluster) {
    let writer = Writer::start(cluster);
    cluster.lab.converge(&format!("upgrade --to {V3_6}"));
    assert_eq!(writer.finish(), [""; 0]);
    assert_all_run(cluster, V3_6);
}

pub fn an_interrupted_upgrade_is_finished(cluster: &mut Cluster) {
    kill_then_cut_power(&cluster.lab, &format!("upgrade --to {V3_6}"), A_RESTART_BEGINS, A_RESTART_BEGINS);
    assert_all_run(cluster, V3_6);
    cluster.lab.run("plan --exit-code").succeeds();
}

pub fn a_downgrade_changes_the_image(cluster: &mut Cluster) {
    cluster.lab.converge(&format!("downgrade --to {V3_5}"));
    assert_all_run(cluster, V3_5);
}
