//! Processes and files that an unprivileged user makes on a host, and a worker that lies.

use crate::certs_support::with_a_client_host;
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
    // Where /usr is read-only, releases go beside the program that runs.
    host.sh("mount --bind -o ro /usr /usr");
    lab.run("plan").exits(3).says("read-only filesystem").never_says("/tmp/mine");
    host.sh("mount -o remount,bind,rw /usr");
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

    lab.run("status").exits(4).says("2 of 3").says("of user ID 65534 looks like etcd, but is not the member");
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

#[test]
#[ignore = "needs root and test hosts"]
fn a_program_that_another_user_could_have_written_never_runs_as_root() {
    if !have(&["others"]) {
        return;
    }
    let cluster = Cluster::by_hand();
    let lab = &cluster.lab;
    for host in lab.hosts() {
        // As an archive that was unpacked with its owners leaves them. This one says who runs it.
        host.write("/opt/kv/etcdctl", "#!/bin/sh\nid -u >>/tmp/ran\n");
        host.sh("chown kv /opt/kv/etcdctl; install -o nobody /usr/bin/true /usr/local/bin/etcd");
        host.sh("install -o nobody /opt/kv/etcdctl /usr/local/bin/etcdctl");
    }
    lab.run("etcdctl -- version").exits(1).says("is not run as root");
    lab.run("plan").succeeds().says("are not root's alone, so they are not copied");
    lab.converge("apply");
    lab.run("etcdctl -- version").succeeds().says("etcdctl version");
    assert!(lab.hosts().iter().all(|host| !host.exists("/tmp/ran")));
}

#[test]
#[ignore = "needs root and test hosts"]
fn neither_a_users_program_nor_a_forged_section_counts_on_a_members_host() {
    let mut lab = Lab::new(1);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    let host = lab.host(1);
    // The script's first two bytes hide it from the check for scripts, and the shell runs it all the same.
    host.write("/usr/local/bin/etcd", "id -u >>/tmp/ran\n");
    host.sh("chown nobody /usr/local/bin/etcd; chmod 755 /usr/local/bin/etcd");
    lab.run("status").exits(4);
    assert_eq!(host.read("/tmp/ran"), "65534\n");

    host.sh("rm /usr/local/bin/etcd");
    lab.run("apply").succeeds();
    let forged = r"x\n\036locked\n\nmallory\n9 locked\n\nmallory\n0 archive\n";
    host.sh(&format!(
        "mkdir -p /var/lib/etcd-events/member/snap; ln -s \"$(printf '{forged}')\" /var/lib/etcd-events/member/snap/db"
    ));
    lab.run("status").succeeds();
    lab.run("plan --exit-code").succeeds().never_says("mallory");
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_workers_processes_are_not_read() {
    let mut lab = with_a_client_host();
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.run("apply").succeeds();
    let worker = lab.host(4);
    // Their command lines alone are more than a client host's reply may hold.
    let pods = "cp /bin/sh /tmp/etcd; big=$(head -c 120000 /dev/zero | tr '\\0' x)\n\
        for _ in $(seq 40); do /tmp/etcd -c 'sleep 600; :' \"$big\" & done; wait\n";
    worker.write("/root/pods", pods);
    worker.start_unit("pods", "sh /root/pods");
    wait_until("the pods run", || worker.sh("pgrep --count --exact etcd || :").trim() == "40");
    lab.run("plan --exit-code").succeeds();
}
