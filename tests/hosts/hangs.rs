//! Members, mounts, sudo and commands that neither answer nor fail.

use serde_json::{Value, json};

use crate::lab::{CERT_DIR, ETCD, Lab, Running, wait_until};

fn founded() -> Lab {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.run("apply").succeeds();
    lab
}

/// The only finding of a `status` in which so many members are ready.
#[track_caller]
fn only_finding(lab: &Lab, ready: usize) -> Value {
    let status = lab.run("status --json").exits(4).json();
    let members = status["clusters"][0]["members"].as_array().unwrap();
    assert_eq!(members.iter().filter(|member| member["ready"] == true).count(), ready, "{status}");
    let [finding] = &status["findings"].as_array().unwrap()[..] else { panic!("{status}") };
    finding.clone()
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_hung_mount_costs_only_what_is_behind_it() {
    let lab = founded();
    let [first, second, third] = [1, 2, 3].map(|number| lab.host(number));
    first.hang("/mnt/unrelated");
    lab.run("status").succeeds();

    first.hang("/var/backups");
    second.hang("/var/backups");
    let finding = only_finding(&lab, 3);
    assert_eq!(finding["code"], "mount-hangs");
    assert_eq!(finding["message"], "the filesystem at /var/backups on node1, node2 does not answer");
    assert_eq!(lab.run("backup create --json").succeeds().hosts_that_did("snapshot"), ["node3"]);
    lab.run("backup list").says("node3").says("/var/backups on node1 does not answer");
    third.hang("/var/backups");
    lab.run("restart").exits(3).says("does not answer").says("--no-snapshot");
    lab.run("backup create --out saved.db").succeeds();
    lab.hosts().iter().for_each(|host| host.unhang());

    // A folder that cannot be read must not pass for an empty one.
    for folder in ["/var/lib/etcd", CERT_DIR] {
        third.hang(folder);
        let plan = lab.run("plan --json").says(&format!("{folder} does not answer"));
        assert!(plan.planned().is_empty(), "{plan}");
        let finding = lab.run("status --json").exits(4).json()["findings"][0].clone();
        assert_eq!(finding["code"], "mount-hangs", "{finding}");
        assert_eq!(finding["message"], format!("on node3, the filesystem at {folder} does not answer"));
        third.unhang();
    }
    wait_until("all is well", || lab.run("status").ok());
}

#[test]
#[ignore = "needs root and test hosts"]
fn status_names_a_frozen_member_and_a_hung_sudo() {
    let lab = founded();
    lab.move_leader(ETCD, 1);
    let third = lab.host(3);
    third.signal("etcd", "STOP");
    let finding = only_finding(&lab, 2);
    assert!(finding["code"] == "member-not-serving" && finding.to_string().contains("frozen by a signal"), "{finding}");
    lab.run("status --wait 1").exits(4).says("not every member was ready after 1 s").says("etcd on node3");
    third.signal("etcd", "CONT");
    lab.run("status --wait").succeeds();

    third.sh("printf '#!/bin/sh\\nexec sleep 600\\n' >/usr/local/bin/sudo && chmod +x /usr/local/bin/sudo");
    let finding = only_finding(&lab, 3);
    assert!(finding["message"].as_str().unwrap().contains("sudo did not start a command"), "{finding}");
    lab.run("status --wait 3").exits(4).says("3 of 3 ready").says("sudo did not start a command");
}

#[test]
#[ignore = "needs root and test hosts"]
fn what_a_dead_run_left_running_ends_with_its_lock() {
    let mut lab = Lab::new(2);
    lab.inventory.members(&[1]).group("etcd_clients", &[2]);
    let tasks = |timeout: u64| {
        let command = json!({"cmd": "cp /bin/sleep /root/linger; /root/linger 600", "creates": "/never"});
        let task = json!({"name": "wait", "hosts": "all", "command": command, "timeout": timeout});
        lab.write("own.yml", json!({"format": 1, "tasks": [task]}).to_string());
    };
    let lingering = || lab.hosts().iter().filter(|host| host.runs("linger")).count();

    tasks(600);
    lab.spawn("playbook run own.yml --yes").kill_when("the command runs on both hosts", || lingering() == 2);
    wait_until("the commands have ended", || lingering() == 0);

    tasks(2);
    lab.run("playbook run own.yml --yes").exits(1).says("did not finish in 2 s, while it waited for linger");
    assert_eq!(lingering(), 0);
}

/// Starts a restart, and freezes the first member as it gives the snapshot that comes before that.
fn restart_with_a_frozen_donor(lab: &Lab) -> Running {
    let first = lab.host(1);
    let watch = "until set -- /var/backups/etcdform/.*.part && [ -s \"$1\" ]; do sleep 0.005; done; \
        kill -STOP $(systemctl show -p MainPID --value etcd); touch /run/frozen";
    first.write("/root/watch", watch);
    first.sh("rm -f /run/frozen");
    first.start_unit("watch", "sh /root/watch");
    let run = lab.spawn("restart --yes");
    wait_until("the donor is frozen", || first.exists("/run/frozen"));
    run
}

fn with_much_data() -> Lab {
    let lab = founded();
    lab.move_leader(ETCD, 2);
    let put = "head -c 1000000 /dev/urandom | etcdctl.sh put /big/$n";
    lab.host(1).sh(&format!("for n in $(seq 60); do {put}; done"));
    lab
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_member_that_froze_as_it_gave_a_snapshot_can_be_restarted() {
    let lab = with_much_data();
    restart_with_a_frozen_donor(&lab).kill();
    assert!(!lab.host(1).runs("etcdctl"));
    lab.run("status").exits(4).says("etcdform restart --limit node1");
    lab.run("restart --limit node1").succeeds();
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_of_waits_that_take_half_a_minute_to_end() {
    let lab = with_much_data();
    restart_with_a_frozen_donor(&lab).finish().succeeds().says("node1 gave no snapshot of etcd, so node2 is asked");
    assert!(!lab.host(1).runs("etcdctl"));
    lab.assert_healthy();

    // The mount hangs only after the hosts have been observed.
    let wait = json!({"name": "wait", "command": {"cmd": "touch /run/seen; until [ -e /run/hung ]; do sleep 0.1; done", "creates": "/never"}});
    let write = json!({"name": "write", "file": {"path": "/mnt/late/file", "content": "text"}});
    lab.write("own.yml", json!({"format": 1, "tasks": [wait, write]}).to_string());
    let run = lab.spawn("playbook run own.yml --limit node1 --yes");
    wait_until("the run has begun", || lab.host(1).exists("/run/seen"));
    lab.host(1).hang("/mnt/late");
    run.finish().exits(1).says("the filesystem at /mnt/late gave no answer in 30 s");
}
