//! What depends on etcd goes on working, or the command says that it would not.

use serde_json::json;

use crate::lab::{ETCD, Lab, Member, V3_4, V3_5, V3_5_EARLY, V3_6, V3_7, have, wait_until};

const LOCK: &str = "/service/ledger/leader";
const POSITION: &str = "/service/ledger/status";

fn founded(members: &[u8], hosts: u8, version: &str) -> Lab {
    let mut lab = Lab::new(hosts);
    lab.inventory.members(members).set("etcd_events_cluster_enabled", false).set("etcd_version", version);
    lab.inventory.group("etcd_clients", &[]).group("kube_control_plane", &[]);
    lab.run("apply").succeeds();
    lab
}

/// Returns the lease's ID.
fn hold(member: &Member, key: &str, value: &str, seconds: u32) -> String {
    let lease = member.etcdctl(&format!("lease grant {seconds}")).split(' ').nth(1).unwrap().to_owned();
    member.etcdctl(&format!("put --lease {lease} {key} {value}"));
    lease
}

/// The members' admin certificates go on working, as users with the role root.
fn turn_authentication_on(lab: &Lab) {
    let member = lab.host(1).member(ETCD);
    member.etcdctl("user add root:first");
    member.etcdctl("user grant-role root root");
    for host in lab.hosts() {
        member.etcdctl(&format!("user add etcd-admin-{} --no-password", host.name));
        member.etcdctl(&format!("user grant-role etcd-admin-{} root", host.name));
    }
    member.etcdctl("auth enable");
}

fn locks_and_logins_survive_a_restore(version: &str) -> Lab {
    let lab = founded(&[1, 2, 3], 3, version);
    let first = lab.host(1).member(ETCD);
    turn_authentication_on(&lab);
    let former = hold(&first, LOCK, "db-old", 600);
    hold(&first, "/released", "then", 600);
    hold(&first, "/event", "then", 3600);
    hold(&first, "/service/ledger/members/db-old", "then", 600);
    first.put(POSITION, "then");
    lab.run("backup create --out saved.db").succeeds();
    first.etcdctl(&format!("lease revoke {former}"));
    first.etcdctl("del /released");
    let present = hold(&first, LOCK, "db-new", 600);
    first.put(POSITION, "now");
    // The first in a queue holds its lock, whatever the order of the names and leases.
    let queue = [("b", 500), ("c", 700), ("a", 300)].map(|(name, seconds)| {
        hold(&first, &format!("/queue/{name}"), name, seconds);
        name
    });

    lab.run("restore saved.db --dry-run").succeeds().says("keep their present locks").says(LOCK).never_says("/event");
    lab.run("restore saved.db --yes").succeeds().never_says("lose their locks");

    for member in lab.members(ETCD) {
        assert_eq!([LOCK, "/released", "/event", POSITION].map(|key| member.get(key)), ["db-new", "", "then", "now"]);
        let queued = member.etcdctl("get --prefix /queue/ --sort-by CREATE --print-value-only");
        assert_eq!(queued.lines().collect::<Vec<_>>(), queue);
        // A token ends in the index of its login, and this one is far beyond any that a new cluster has.
        let stale = member.host.try_sh(&format!(
            "{}/etcd/v{V3_7}/bin/etcdctl --endpoints {} --cacert {} --cert {} --key {} --auth-jwt-token old.900000 get a",
            crate::lab::assets::ON_HOST, member.client_url(), member.tls_files()[0], member.tls_files()[1], member.tls_files()[2]
        ));
        stale.says("invalid auth token");
    }
    assert!(first.etcdctl(&format!("lease keep-alive --once {present}")).contains("TTL(600)"));
    // Each member starts again on the amended log, and a new one is sent a snapshot.
    lab.perform("restart");
    lab.perform("member replace node3");
    assert_eq!(lab.host(3).member(ETCD).get(LOCK), "db-new");
    lab.assert_healthy();
    lab
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_restore_keeps_the_present_locks_and_checks_the_logins() {
    // Only its etcdctl can be given a token.
    if !have(&[V3_7]) {
        return;
    }
    let mut lab = locks_and_logins_survive_a_restore(V3_6);
    let (first, pids) = (lab.host(1).member(ETCD), lab.pids());

    first.etcdctl("user passwd root --interactive=false <<END\nsecond\nEND");
    lab.inventory.set("etcd_auth_user", "root").set("etcd_auth_password", "second");
    lab.run("restore saved.db --yes").exits(3).says("root has another password in it");
    assert_eq!(lab.pids(), pids);
    // A learner takes no password.
    lab.perform("member replace node3");

    first.etcdctl("user add billing:secret");
    let paused = lab.run("restore saved.db --yes --keep-leases -e etcd_auth_password=").exits(5);
    paused.says("billing did not exist then").says("go back to their holders of then");
    assert_eq!([LOCK, "/released"].map(|key| first.get(key)), ["db-old", "then"]);
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_of_locks_and_logins_through_a_restore_on_the_other_versions() {
    for version in [V3_4, V3_5_EARLY, V3_5, V3_7] {
        if have(&[version, V3_7]) {
            locks_and_logins_survive_a_restore(version);
        }
    }
}

/// Opens connections to the member on node1 from node2, and keeps them. It takes a real client, since etcd closes a
/// connection that makes no handshake.
fn connect(lab: &Lab, connections: usize) {
    let (member, client) = (lab.host(1).member(ETCD), lab.host(2));
    for (path, name) in member.tls_files().iter().zip(["ca", "cert", "key"]) {
        client.write(&format!("/root/{name}"), member.host.read(path));
    }
    // etcdctl connects once to each spelling of the port.
    let urls = (0..connections).map(|zeros| format!("https://{}:{}2379", member.host.ip, "0".repeat(zeros)));
    let watch = format!(
        "exec {}/etcd/v{V3_6}/bin/etcdctl --cacert /root/ca --cert /root/cert --key /root/key --dial-timeout 60s \
         --keepalive-time 1h --endpoints {} watch a",
        crate::lab::assets::ON_HOST,
        urls.collect::<Vec<_>>().join(",")
    );
    client.write("/root/leak", watch);
    client.sh("systemd-run -q --unit leak -p LimitNOFILE=4096 bash /root/leak");
    let count = || client.sh("ss -Htn state established 'dport = :2379' | wc -l");
    wait_until("the client is connected", || count().trim() == connections.to_string());
}

#[test]
#[ignore = "needs root and test hosts"]
fn clients_outside_the_inventory_are_shown_and_waited_for() {
    let mut lab = founded(&[1], 2, V3_6);
    let rotate = "certs rotate --ca --yes --allow-downtime";
    lab.run("certs issue billing --no-common-name --out billing").succeeds();
    lab.run("clients").succeeds().says("billing");
    lab.run(rotate).exits(5).says("the certificate billing");
    lab.run("certs issue billing --no-common-name --out billing --force").succeeds();
    lab.run(&format!("{rotate} --dry-run")).succeeds().never_says("the certificate billing");
    lab.run(&format!("{rotate} --clients-reloaded")).succeeds();
    lab.unchanged_by(|| lab.run(&format!("{rotate} --clients-reloaded")).succeeds().says("finished already"));
    let issued = lab.run("clients --json").succeeds().json()["issued_certificates"].clone();
    assert_eq!((issued.as_array().unwrap().len(), &issued[0]["name"]), (1, &json!("billing")));

    let stranger = lab.host(2).ip.to_string();
    lab.host(1).write("/etc/systemd/system/etcd.service.d/few.conf", "[Service]\nLimitNOFILE=400\n");
    lab.host(1).sh("systemctl daemon-reload; systemctl restart etcd");
    connect(&lab, 260);
    lab.run("status").exits(4).says("limit of 400 open files").says(&format!("{stranger} holds 260 connections"));
    lab.run("restart --allow-downtime --dry-run")
        .succeeds()
        .says(&format!("get no answer until etcd serves again: {stranger}"));
    lab.run(&format!("{rotate} --dry-run"))
        .succeeds()
        .says(&format!("from the new CA: the certificate billing, {stranger}"));
    lab.inventory.group("etcd_clients", &[2]);
    let connected = lab.run("clients --json").succeeds().json()["clusters"][0]["connections"].clone();
    let expected = json!({"address": stranger, "host": "node2", "program": "etcdctl", "patroni_version": null,
        "connections": 260});
    assert_eq!(connected, json!([expected]));
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_backup_that_needs_a_retired_encryption_key_is_refused() {
    let lab = founded(&[1], 1, V3_6);
    let (host, member) = (lab.host(1), lab.host(1).member(ETCD));
    for (name, key) in [("a", "winter"), ("a", "spring"), ("b", "spring")] {
        member.put(&format!("/registry/secrets/shop/{name}"), &format!("k8s:enc:kms:v2:{key}:sealed"));
    }
    lab.run("backup create --out saved.db").succeeds();
    lab.run("backup verify saved.db").succeeds().says("spring (kms)").never_says("winter");
    let restore = "restore saved.db --allow-downtime --dry-run";
    lab.run(restore).succeeds().says("need these encryption keys: spring (kms)");

    let command =
        ["kube-apiserver", "--etcd-servers=https://127.0.0.1:2379", "--encryption-provider-config=/in/keys.yaml"];
    let container = json!({"name": "kube-apiserver", "image": "r.invalid/a:v1", "command": command,
        "volumeMounts": [{"name": "keys", "mountPath": "/in"}]});
    let pod = json!({"kind": "Pod", "metadata": {"name": "kube-apiserver"},
        "spec": {"containers": [container], "volumes": [{"name": "keys", "hostPath": {"path": "/root"}}]}});
    host.sh("mkdir -p /etc/kubernetes/manifests");
    host.write("/etc/kubernetes/manifests/kube-apiserver.yaml", pod.to_string());
    let with_keys = |names: &[&str]| {
        let providers: Vec<_> = names.iter().map(|name| json!({"kms": {"name": name}})).collect();
        host.write(
            "/root/keys.yaml",
            json!({"resources": [{"resources": ["secrets"], "providers": providers}]}).to_string(),
        );
    };
    with_keys(&["autumn"]);
    lab.run(restore).exits(3).says("node1: it lacks the key spring (kms), for 2 objects of secrets");
    lab.run(&format!("{restore} --ignore-encryption-keys")).succeeds();
    with_keys(&["autumn", "spring"]);
    lab.run(restore).succeeds().never_says("spring");
}
