//! Processes that an unprivileged user starts on a member's host.

use crate::lab::assets::ON_HOST;
use crate::lab::{Host, Lab, V3_6, wait_until};

/// From inside a unit of root's, as sshd and cron start them.
fn start_as_nobody(host: &Host, command: &str, port: u16) {
    let user = "setpriv --reuid nobody --regid nogroup --clear-groups";
    host.write("/root/logins", format!("setsid -f {user} {command}\nexec sleep 600\n"));
    host.start_unit("logins", "sh /root/logins");
    wait_until("the stranger listens", || host.sh("ss -Hltn").contains(&format!(":{port} ")));
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_users_own_etcd_does_not_shape_a_new_cluster() {
    let lab = Lab::new(1);
    let host = lab.host(1);
    host.sh(&format!("mkdir -m 777 /tmp/mine; cp {ON_HOST}/etcd/v{V3_6}/bin/etcd* /tmp/mine"));
    let command = "/tmp/mine/etcd --data-dir /tmp/mine/data --listen-peer-urls http://127.0.0.1:23800 \
        --listen-client-urls http://127.0.0.1:23790 --advertise-client-urls http://127.0.0.1:23790";
    start_as_nobody(&host, command, 23790);

    lab.run("status").exits(4).never_says("logins.service");
    lab.run("plan --diff").succeeds().never_says("/tmp/mine");
    lab.converge("apply");
    lab.assert_healthy();
    assert_eq!(host.sh("pgrep --count --uid nobody --exact etcd").trim(), "1");
}
