//! Disks that are full or not mounted, and hosts that are not fit for etcd.

use super::{Ward, on_both_versions};
use crate::lab::{ETCD, Lab, wait_until};

on_both_versions!(a_disk_that_is_away_or_full_is_named_and_nothing_is_replaced);

fn a_disk_that_is_away_or_full_is_named_and_nothing_is_replaced(version: &str) {
    let ward = Ward::new(Lab::new(3), version);
    let (lab, [mounted, linked]) = (&ward.lab, [2, 3].map(|number| ward.lab.host(number)));
    let disk = "mkdir -p /srv/disk /mnt/data; mount -t tmpfs -o size=400M disk /srv/disk";
    mounted.sh(&format!("{disk}; mkdir /var/lib/etcd; mount --bind /srv/disk /var/lib/etcd"));
    linked.sh(&format!(
        "{disk}; mount --bind /srv/disk /mnt/data; mkdir /mnt/data/etcd; ln -s /mnt/data/etcd /var/lib/etcd"
    ));
    lab.converge("apply");
    let first = lab.host(1).member(ETCD);
    ward.write(&first);
    let members = first.list();

    for (host, point) in [(&mounted, "/var/lib/etcd"), (&linked, "/mnt/data")] {
        host.sh(&format!("systemctl stop etcd; umount {point}"));
        lab.unchanged_by(|| lab.run("apply").exits(3).says(&format!("mount the disk at {point} on {}", host.name)));
        ward.cure("not-mounted", || drop(host.sh(&format!("mount --bind /srv/disk {point}"))));
    }

    mounted.try_sh("cat /dev/zero >/var/lib/etcd/foreign");
    lab.run("status").exits(4).says("the disk under /var/lib/etcd on node2 is full");
    first.host.write("/root/value", vec![b'x'; 1 << 20]);
    wait_until("node2 crashes", || {
        first.try_etcdctl("put /big </root/value");
        mounted.member(ETCD).property("SubState") == "auto-restart"
    });
    lab.run("apply").exits(1).says("is full");
    ward.cure("disk-full", || drop(mounted.sh("rm /var/lib/etcd/foreign")));
    assert_eq!(first.list(), members);
}

#[test]
#[ignore = "needs root and test hosts"]
fn an_unfit_host_is_refused_before_any_change() {
    let lab = Lab::new(1);
    let host = lab.host(1);
    let old_systemd = "#!/bin/sh\n/usr/bin/systemctl \"$@\" | sed 's/^Version=.*/Version=219/'\n";
    host.write("/root/systemctl", old_systemd);
    let cases = [
        ("mv /usr/bin/tar /root", "mv /root/tar /usr/bin", "program-missing", "node1 lacks tar"),
        (
            "mount --bind /usr /usr; mount -o remount,ro,bind /usr",
            "umount -l /usr",
            "read-only-filesystem",
            "set bin_dir",
        ),
        ("install /root/systemctl /usr/local/sbin", "rm /usr/local/sbin/systemctl", "unfit-host", "runs systemd 219"),
    ];
    for (fault, mend, code, words) in cases {
        host.sh(fault);
        lab.run("doctor --json").exits(4).says(code);
        lab.unchanged_by(|| lab.run("apply").exits(3).says(words));
        host.sh(mend);
    }

    host.sh("install /dev/null /usr/local/bin/kubeadm");
    let checks = lab.run("doctor --json").json()["checks"].as_array().unwrap().clone();
    let kubeadm = checks.iter().find(|check| check["name"] == "kubeadm").unwrap();
    assert_eq!((&kubeadm["status"], &kubeadm["findings"][0]["code"]), (&"warned".into(), &"kubeadm-reset-risk".into()));
}
