//! Processes that an unprivileged user starts on a member's host.

use crate::lab::assets::ON_HOST;
use crate::lab::{ETCD, Host, Lab, V3_6, have, wait_until};
use crate::others::Cluster;

const PASSWORD: &str = "CORRECTHORSE";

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

/// A program named etcd, which claims the stopped member's port and writes down what it hears.
fn assert_an_eavesdropper_hears_nothing(lab: &mut Lab, host: &Host) {
    lab.inventory.set("etcd_auth_user", "root").set("etcd_auth_password", PASSWORD);
    // A gRPC client waits for HTTP/2's settings frame.
    host.write("/tmp/listen", r"printf '\0\0\0\4\0\0\0\0\0'; exec timeout 3 cat >>/tmp/heard");
    host.sh("systemctl stop etcd; cp /usr/bin/systemd-socket-activate /tmp/etcd; install -m 666 /dev/null /tmp/heard");
    let claim = format!("env ETCD_LISTEN_CLIENT_URLS=http://{}:2379", host.ip);
    start_as_nobody(host, &format!("{claim} /tmp/etcd --listen 2379 --inetd --accept sh /tmp/listen"), 2379);

    lab.run("status").exits(4).says("2 of 3");
    lab.run("etcdctl -- get /kept").succeeds();
    host.sh(&format!("! grep -qa {PASSWORD} /tmp/heard"));
}

fn enabling_authentication() -> [String; 3] {
    [format!("user add root:{PASSWORD}"), "user grant-role root root".into(), "auth enable".into()]
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_stranger_cannot_talk_a_tls_members_password_into_plain_text() {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.run("apply").succeeds();
    enabling_authentication().iter().for_each(|command| drop(lab.host(1).member(ETCD).etcdctl(command)));
    let host = lab.host(3);
    assert_an_eavesdropper_hears_nothing(&mut lab, &host);
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_stranger_on_a_plain_members_port_is_sent_no_password() {
    if !have(&["others"]) {
        return;
    }
    let mut cluster = Cluster::package();
    enabling_authentication().iter().for_each(|command| drop(cluster.etcd(1).etcdctl(command)));
    let host = cluster.lab.host(3);
    assert_an_eavesdropper_hears_nothing(&mut cluster.lab, &host);
}
