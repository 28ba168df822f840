//! The remedy driver on hand-made units and on Debian's package.

use super::{SETTINGS, UNIT, assert_kept, do_as_told, kill, nobody, restart, set};
use crate::lab::assets::ON_HOST;
use crate::lab::{V3_5, V3_6, have, wait_until};
use crate::others::fixture::Cluster;

/// Its database's pages, but for the first two.
fn ruin(database: &str) -> String {
    format!("tr '\\0' x </dev/zero | dd of={database} bs=4096 seek=2 count=16 iflag=fullblock conv=notrunc status=none")
}

#[test]
#[ignore = "needs root and test hosts"]
fn one_members_faults_are_cured_without_adopting_the_others() {
    if !have(&[V3_5]) {
        return;
    }
    let cluster = Cluster::plain(3);
    let (lab, host) = (&cluster.lab, cluster.lab.host(3));
    cluster.etcd(1).put("kept", "yes");
    let untouched = cluster.pids()[..2].to_vec();

    host.sh("systemctl stop etcd; chown -R root: /var/lib/etcd; systemctl start --no-block etcd");
    lab.await_finding("permission-denied");
    lab.cure("permission-denied", |task| do_as_told(&host, task));

    set(&host, "QUOTA_BACKEND_BYTES", "8G");
    restart(&host);
    let line = host.sh(&format!("grep -n 8G {SETTINGS} | cut -d: -f1"));
    lab.await_finding("bad-setting");
    lab.cure("bad-setting", |task| {
        assert!(task.contains(&format!("write 8589934592 for 8G in line {line} of {SETTINGS}")), "{task}");
        set(&host, "QUOTA_BACKEND_BYTES", "8589934592");
        restart(&host);
    });

    let unit = host.read(UNIT);
    host.write(UNIT, unit.replace("/etcd\"", "/etcd --name node3\""));
    restart(&host);
    let hint = lab.await_finding("bad-setting")["hint"].to_string();
    assert!(
        hint.contains("only one of --name and ETCD_NAME") && hint.contains(UNIT) && hint.contains(SETTINGS),
        "{hint}"
    );
    host.write(UNIT, unit);

    set(&host, "HEARTBEAT_INTERVAL", "4000");
    restart(&host);
    lab.await_finding("bad-setting");
    lab.run("status").says("its last words").says("should be at least as 5 times");
    set(&host, "HEARTBEAT_INTERVAL", "1000");

    // What an earlier k3s left behind must not pass for the member.
    host.sh(
        "mkdir -p /var/lib/rancher/k3s/server/db/etcd; echo 'name: old' >/var/lib/rancher/k3s/server/db/etcd/config",
    );
    host.sh("systemctl daemon-reload; systemctl stop etcd; systemctl reset-failed; rm -r /var/lib/etcd/member; systemctl start --no-block etcd");
    lab.await_finding("member-not-joined");
    lab.cure("member-not-joined", nobody);
    assert_kept(&cluster);
    assert_eq!((&cluster.pids()[..2], &cluster.etcd(3).list()[2].name[..]), (&untouched[..], "node3"));

    let mut cluster = cluster;
    cluster.lab.inventory.members(&[1, 3]);
    kill(&cluster.lab.host(2), "etcd");
    cluster.lab.run("status --wait 15").exits(4).says("degraded, 2 of 3 ready").says("etcdform member remove");
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_packages_and_another_units_members_are_replaced_in_place() {
    if !have(&["others"]) {
        return;
    }
    for (cluster, unit, folder) in [
        (Cluster::package as fn() -> Cluster, "etcd", "/var/lib/etcd/default"),
        (Cluster::by_hand, "kv-store", "/srv/kv/data"),
    ] {
        let cluster = cluster();
        let (lab, host) = (&cluster.lab, cluster.lab.host(3));
        cluster.etcd(1).put("kept", "yes");
        host.sh(&format!("systemctl stop {unit}"));
        lab.cure("member-stopped", |task| do_as_told(&host, task));

        host.sh(&format!(
            "systemctl stop {unit}; {}; systemctl start --no-block {unit}",
            ruin(&format!("{folder}/member/snap/db"))
        ));
        lab.await_finding("damaged-data");
        lab.cure("damaged-data", nobody);

        lab.host(2).sh(&format!("systemctl stop {unit}; rm -r {folder}/member; systemctl start --no-block {unit}"));
        lab.await_finding("member-not-joined");
        lab.cure("member-not-joined", nobody);
        assert_kept(&cluster);
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_lone_members_faults_are_named_and_its_data_is_saved() {
    if !have(&[V3_5]) {
        return;
    }
    let cluster = Cluster::plain(1);
    let (lab, host, etcd) = (&cluster.lab, cluster.lab.host(1), cluster.etcd(1));
    etcd.put("kept", "yes");

    let unit = host.read(UNIT);
    host.write(UNIT, unit.replace("/etcd\"", "/etcd; true\"\nTimeoutStartSec=3\nRestartSec=60"));
    set(&host, "ELECTION_TIMEOUT", "1000");
    set(&host, "HEARTBEAT_INTERVAL", "100");
    restart(&host);
    assert!(lab.await_finding("member-crashing")["hint"].to_string().contains("NotifyAccess"));
    host.write(UNIT, unit);

    set(&host, "ENABLE_V2", "true");
    restart(&host);
    assert_kept(&cluster);
    let request = "PUT /v2/keys/a?value=1 HTTP/1.0\\r\\n\\r\\n";
    host.sh(&format!("bash -c 'exec 3<>/dev/tcp/127.0.0.1/2379; printf \"{request}\" >&3; grep -q action <&3'"));
    let install = |version| {
        kill(&host, "etcd");
        host.sh(&format!("install {ON_HOST}/etcd/v{version}/bin/etcd /usr/local/bin/"));
        restart(&host);
    };
    install(V3_6);
    lab.await_finding("v2-data");
    lab.cure("v2-data", |_| install(V3_5));

    let database = "/var/lib/etcd/member/snap/db";
    set(&host, "SNAPSHOT_COUNT", "5");
    host.sh(&format!("systemctl stop etcd; cp {database} /root/old.db; systemctl start etcd"));
    (0..12).for_each(|number| etcd.put("later", &number.to_string()));
    host.sh(&format!("systemctl stop etcd; cat /root/old.db >{database}; systemctl start --no-block etcd"));
    lab.await_finding("only-database-left");
    lab.cure("only-database-left", nobody);
    assert_kept(&cluster);
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_first_start_that_failed_and_a_member_that_never_started_are_told_from_a_loss() {
    if !have(&[V3_5]) {
        return;
    }
    let cluster = Cluster::plain(1);
    let (lab, host, etcd) = (&cluster.lab, cluster.lab.host(1), cluster.etcd(1));
    let settings = host.read(SETTINGS);
    host.sh("systemctl stop etcd; mv /var/lib/etcd/member /var/lib/etcd/member.bak");
    set(&host, "NAME", "typo");
    restart(&host);
    assert!(lab.await_finding("bad-setting")["details"].to_string().contains("initial cluster"));
    lab.run("status").says("etcdform restore node1:/var/lib/etcd/member.bak/snap/db --raw-database");

    host.write(SETTINGS, settings);
    restart(&host);
    etcd.put("kept", "yes");
    // Nothing listens there, on the lab's own network.
    etcd.etcdctl(&format!("member add second --peer-urls=http://{}:9", lab.gateway()));
    assert!(lab.await_finding("majority-lost")["message"].to_string().contains("never started"));
    lab.cure("majority-lost", nobody);
    assert_kept(&cluster);
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_unit_that_hides_its_data_or_forces_a_cluster_is_not_passed_over() {
    if !have(&[V3_5]) {
        return;
    }
    let cluster = Cluster::plain(3);
    let (lab, host) = (&cluster.lab, cluster.lab.host(2));
    cluster.etcd(1).put("kept", "yes");
    lab.run("backup create --out saved.db").succeeds();
    lab.hosts().iter().for_each(|host| kill(host, "etcd"));
    lab.host(3).sh("rm -r /var/lib/etcd/member");
    host.sh("mv /var/lib/etcd /srv/moved");
    set(&host, "DATA_DIR", "/srv/moved");

    host.sh(&format!("mv {UNIT} /lib/systemd/system; systemctl daemon-reload; systemctl mask etcd"));
    for line in ["status", "recover --yes", "restore saved.db --yes", "apply --yes"] {
        lab.run(line).exits(if line == "status" { 4 } else { 3 }).says("systemctl unmask etcd.service");
    }
    host.sh(&format!("systemctl unmask etcd; mv /lib/systemd/system/etcd.service {UNIT}; systemctl reenable etcd"));
    let unit = host.read(UNIT);
    for hiding in
        [unit.replace(SETTINGS, "/etc/etcd/gone"), unit.replace("[Service]", "[Service]\nEnvironment=ETCD_WAL_DIR=/%m")]
    {
        host.write(UNIT, hiding);
        host.sh("systemctl daemon-reload");
        lab.run("recover --yes").exits(3).says("node2 is stopped").says("it may hold the newest data");
        lab.run("restore saved.db --yes").exits(3).says("can be read only while it runs");
    }
    host.write(UNIT, unit);

    lab.host(1).sh(&format!("mv {UNIT} /lib/systemd/system; systemctl reenable etcd"));
    set(&lab.host(1), "FORCE_NEW_CLUSTER", "true");
    restart(&lab.host(1));
    wait_until("it serves alone", || cluster.etcd(1).serves_plain_http());
    lab.run("status").exits(4).says("etcd.service on node1 starts etcd with --force-new-cluster");
    lab.run("member replace node3 --yes").exits(3).says("with --force-new-cluster");
}
