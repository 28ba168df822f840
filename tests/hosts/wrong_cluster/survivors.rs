//! What `recover` learns from a survivor's own data.

use crate::lab::{BOTH, ETCD, EVENTS, Lab, V3_4, V3_5, V3_6, V3_7, have, wait_until};
use crate::others::Cluster;

#[test]
#[ignore = "needs root and test hosts"]
fn members_that_the_inventory_omits_are_evicted_only_once_they_are_named_as_lost() {
    let mut cluster = Cluster::by_hand();
    let (first, second) = (cluster.etcd(1), cluster.etcd(2));
    first.put("/kept", "everywhere");
    cluster.lab.run("backup create --out saved.db").succeeds();
    cluster.lab.inventory.members(&[1]);
    let lab = &cluster.lab;

    lab.partition(&[1]);
    second.put("/majority", "only");
    wait_until("node1 has no quorum", || lab.run("status").mentions("no quorum"));
    lab.run("status").exits(4).says("is a member of etcd").never_says("run `etcdform recover");
    for command in ["recover --yes", "restore saved.db --yes", "reset --yes"] {
        lab.unchanged_by(|| lab.run(command).exits(3));
    }
    let lost = |host| lab.host(host).ip.to_string();
    lab.run(&format!("recover --yes --lost {}", lost(2))).exits(3).says(&format!("{}:12380", lost(3)));
    lab.heal();
    assert_eq!((first.get("/majority").as_str(), second.list().len()), ("only", 3));

    lab.power_off(&[2, 3]);
    wait_until("node1 has no quorum", || lab.run("status").mentions("no quorum"));
    lab.run(&format!("recover --yes --lost {},{}", lost(2), lost(3))).succeeds();
    assert_eq!((first.get("/majority").as_str(), first.list().len()), ("only", 1));
    lab.host(1).reboot();
    assert_eq!(first.get("/kept"), "everywhere");
    lab.run("plan --exit-code").succeeds();
}

/// `etcd` ends with an entry beyond its commit mark. `etcd-events` has a database that is ahead of its log, as after a
/// power cut, which etcd's own `--force-new-cluster` does not survive.
fn every_write_on_the_survivors_disk_is_kept(version: &str) {
    if !have(&[version]) {
        return;
    }
    let mut lab = Lab::new(2);
    // The leader must still take the last write after it has lost its follower.
    lab.inventory.set("etcd_version", version).set("etcd_election_timeout", 5000);
    lab.run("apply").succeeds();
    let (host, [main, events]) = (lab.host(1), BOTH.map(|cluster| lab.host(1).member(cluster)));
    lab.move_leader(ETCD, 1);
    host.sh("cp -a /var/lib/etcd-events/member/wal /root/wal");
    (1..=5).for_each(|number| events.put("/last", &number.to_string()));
    events.systemctl("stop");
    host.sh("rm -r /var/lib/etcd-events/member/wal; cp -a /root/wal /var/lib/etcd-events/member/wal");
    lab.host(2).member(ETCD).systemctl("kill --signal STOP");
    assert!(!main.try_etcdctl("--command-timeout 2s put /last uncommitted").ok());
    lab.power_off(&[2]);
    main.systemctl("stop");
    host.sh("mv /var/lib/etcd/member/wal /srv/wal; ln -s /srv/wal /var/lib/etcd/member/wal");
    let original = || host.sh("cat /srv/wal/*.wal | cksum");
    let before = original();

    lab.run("recover --yes --lost node2").succeeds();
    assert_eq!(original(), before);
    host.reboot();
    for (cluster, value) in [(ETCD, "uncommitted"), (EVENTS, "5")] {
        let member = host.member(cluster);
        assert_eq!((member.get("/last").as_str(), member.list().len()), (value, 1));
    }
    lab.reimage(&[2]);
    lab.run("apply").succeeds();
    assert_eq!(lab.host(2).member(EVENTS).get("/last"), "5");
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn every_write_on_the_survivors_disk_is_kept_on_3_4() {
    every_write_on_the_survivors_disk_is_kept(V3_4);
}

#[test]
#[ignore = "needs root and test hosts"]
fn every_write_on_the_survivors_disk_is_kept_on_3_5() {
    every_write_on_the_survivors_disk_is_kept(V3_5);
}

#[test]
#[ignore = "needs root and test hosts"]
fn every_write_on_the_survivors_disk_is_kept_on_3_6() {
    every_write_on_the_survivors_disk_is_kept(V3_6);
}

#[test]
#[ignore = "needs root and test hosts"]
fn every_write_on_the_survivors_disk_is_kept_on_3_7() {
    every_write_on_the_survivors_disk_is_kept(V3_7);
}
