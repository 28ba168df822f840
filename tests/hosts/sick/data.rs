//! Members whose data is wrong, old or damaged.

use serde_json::json;

use super::{Ward, nobody, on_both_versions};
use crate::backups::FOLDER;
use crate::lab::{ETCD, Lab, Member, V3_5, wait_until};

const DATABASE: &str = "/var/lib/etcd/member/snap/db";

on_both_versions!(
    an_outvoted_member_is_no_source_and_its_alarm_ends,
    old_or_damaged_data_is_replaced,
    a_database_alone_is_restored
);

/// Changes one value under the running member, as a failing disk would.
fn damage_a_value(member: &Member, key: &str) {
    let value = format!("RIGHT{key}");
    member.put(key, &value);
    wait_until("the member serves the wrong value", || {
        member.host.sh(&format!(
            "for at in $(grep -abo {value} {DATABASE} | cut -d: -f1); do \
             printf WRONG | dd of={DATABASE} bs=1 seek=$at conv=notrunc status=none; done"
        ));
        // 3.5 answers from its buffer until the next write.
        member.try_etcdctl("put next write");
        member.get(key).starts_with("WRONG")
    });
}

fn an_outvoted_member_is_no_source_and_its_alarm_ends(version: &str) {
    let mut ward = Ward::new(Lab::new(3), version);
    ward.lab.inventory.set("etcd_backup_policy", json!({"schedule": "2099-01-01"}));
    ward.lab.converge("apply");
    ward.lab.move_leader(ETCD, 1);
    let (lab, first) = (&ward.lab, ward.lab.host(1).member(ETCD));
    ward.write(&first);
    damage_a_value(&first, "one");

    for line in ["restart --yes", "member replace node2 --yes", "member stop node3 --yes"] {
        lab.unchanged_by(|| lab.run(line).exits(3).says("node1 is outvoted").says("etcdform member replace node1"));
    }
    lab.run("backup create").succeeds().says("node1 is outvoted");
    lab.run("backup create --limit node1").exits(3);
    assert!(!first.host.try_sh("systemctl start etcdform-backup-etcd.service").ok());
    lab.host(2).sh("systemctl start etcdform-backup-etcd.service");
    assert!(lab.hosts().iter().all(|host| !host.try_sh(&format!("grep -qs WRONGone {FOLDER}/*")).ok()));

    ward.lab.inventory.unset("etcd_backup_policy");
    ward.lab.converge("apply");
    ward.cure("data-differs", nobody);
    assert_eq!(first.get("one"), "RIGHTone");

    let check = if version == V3_5 { "ETCD_EXPERIMENTAL_CORRUPT_CHECK_TIME" } else { "ETCD_CORRUPT_CHECK_TIME" };
    ward.lab.inventory.set("etcd_extra_vars", json!({check: "3s"}));
    ward.lab.converge("apply");
    let victim = ward.follower();
    damage_a_value(&victim, "two");
    wait_until("the alarm is raised", || first.try_etcdctl("alarm list").mentions("CORRUPT"));
    ward.lab.run("apply").exits(1).says("CORRUPT");
    ward.cure("data-differs", nobody);
    assert_eq!(victim.get("two"), "RIGHTtwo");
}

fn old_or_damaged_data_is_replaced(version: &str) {
    let ward = Ward::new(Lab::new(3), version);
    ward.lab.converge("apply");
    let await_crash = |member: &Member| wait_until("it crashes", || member.property("SubState") == "auto-restart");

    let victim = ward.follower();
    victim.host.sh("systemctl stop etcd; cp -a /var/lib/etcd /root/copy; systemctl start etcd");
    (0..5).for_each(|_| ward.write(&victim));
    victim.host.sh("systemctl stop etcd; rm -r /var/lib/etcd; cp -a /root/copy /var/lib/etcd; systemctl start etcd");
    await_crash(&victim);
    ward.lab.run("apply").exits(1).says(&format!("etcdform member replace {}", victim.host.name));
    ward.cure("older-data", nobody);

    let victim = ward.follower();
    victim.host.sh(&format!(
        "systemctl stop etcd; tr '\\0' x </dev/zero | dd of={DATABASE} bs=4096 seek=2 count=16 iflag=fullblock conv=notrunc status=none"
    ));
    ward.lab.run("apply").exits(1).says("has a damaged database").says("etcdform member replace");
    await_crash(&victim);
    ward.cure("damaged-data", nobody);
}

fn a_database_alone_is_restored(version: &str) {
    let ward = Ward::new(Lab::new(1), version);
    ward.lab.converge("apply");
    let (lab, member) = (&ward.lab, ward.lab.host(1).member(ETCD));
    (0..3).for_each(|_| ward.write(&member));
    member.host.sh(&format!(
        "systemctl stop etcd; rm -r /var/lib/etcd/member/wal; cp {DATABASE} /root/torn.db; \
         tr '\\0' x </dev/zero | dd of=/root/torn.db bs=4096 seek=2 count=64 iflag=fullblock conv=notrunc status=none"
    ));
    lab.run("apply").exits(3).says("--raw-database");
    lab.run(&format!("restore node1:{DATABASE} --yes")).exits(3).says("--raw-database");
    ward.cure("only-database-left", nobody);

    let pid = member.pid();
    lab.run("restore node1:/root/torn.db --raw-database --yes").exits(3).says("torn.db is damaged");
    assert_eq!(member.pid(), pid);
}
