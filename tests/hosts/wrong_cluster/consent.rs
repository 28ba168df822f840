//! A run is held to the cluster, the backup and the lock that it began with.

use super::lab_of;
use crate::lab::{ETCD, Lab, Running};
use crate::others::Cluster;

fn suspended(lab: &Lab, command: &str, at: &str) -> Running {
    let mut run = lab.spawn(command);
    run.wait_for_line(at);
    run.signal("STOP");
    run
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_reset_that_wakes_on_a_new_cluster_stops() {
    let lab = lab_of(1, &[1]);
    lab.run("apply").succeeds();
    let digest = lab.run("reset --purge --dry-run --json").json()["digest"].as_str().unwrap().to_owned();
    let sleeper = suspended(&lab, "reset --purge --yes", "^== ");
    lab.host(1).wait_for_lock();
    lab.run("reset --purge --yes").succeeds();
    lab.run("apply").succeeds();
    let member = lab.host(1).member(ETCD);
    member.put("/kept", "new");

    lab.run(&format!("reset --purge --yes --expect-plan {digest}")).exits(3);
    sleeper.signal("CONT");
    assert!(!sleeper.finish().says("no longer hold the cluster that the plan showed").ok());
    assert_eq!(member.get("/kept"), "new");
    lab.run("plan --exit-code").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn latest_keeps_its_meaning_until_the_command_is_finished() {
    let lab = lab_of(1, &[1]);
    lab.run("apply").succeeds();
    let member = lab.host(1).member(ETCD);
    let back_up = || {
        // A backup's name has whole seconds.
        member.host.sh("sleep 1");
        lab.run("backup create").succeeds();
    };
    member.put("/shop/kept", "whole");
    for (command, moment) in [
        ("keys restore --from latest --prefix /shop --yes", "record.json.* done"),
        ("restore latest --yes", "stage etcd"),
    ] {
        back_up();
        member.etcdctl("del /shop/kept");
        lab.spawn(&format!("{command} -v")).kill_at_line(moment);
        member.etcdctl("del /shop/kept");
        back_up();
        lab.run(command).succeeds().says("means the same backup as before");
        assert_eq!(member.get("/shop/kept"), "whole");
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_defragmentation_and_an_adoption_exclude_each_other() {
    let cluster = Cluster::by_hand();
    for (first, second) in [("defrag", "apply"), ("apply", "defrag")] {
        let holder = suspended(&cluster.lab, first, "^== ");
        cluster.lab.run(second).exits(3).says("another run");
        holder.signal("CONT");
        holder.finish().succeeds();
    }
    cluster.assert_healthy();
}
