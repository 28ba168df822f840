//! What spares members that start together their waits for each other.

use crate::lab::{ETCD, Lab, V3_5, V3_6, wait_until};

const PASSED: &str = "initial corruption checking passed";

fn logged(lab: &Lab, text: &str) -> usize {
    lab.members(ETCD).iter().map(|one| one.journal().matches(text).count()).sum()
}

fn restored(version: &str, prepare: impl Fn(&Lab)) -> Lab {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_events_cluster_enabled", false).set("etcd_version", version);
    lab.run("apply --yes").succeeds();
    prepare(&lab);
    lab.run("backup create --out saved.db").succeeds();
    lab.converge("restore saved.db");
    assert_eq!(logged(&lab, "context deadline exceeded"), 0);
    lab
}

#[test]
#[ignore = "needs root and test hosts"]
fn restored_members_skip_their_initial_check_for_one_start() {
    for version in [V3_5, V3_6] {
        let lab = restored(version, |_| {});
        assert_eq!(logged(&lab, PASSED), 0);
        lab.run("status").succeeds();

        lab.host(1).sh("systemctl kill --signal=KILL etcd");
        wait_until("the start after a crash makes the check", || logged(&lab, PASSED) == 1);
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn restored_members_that_cannot_skip_their_initial_check_start_in_turn() {
    let lab = restored(V3_6, |lab| {
        for host in lab.hosts() {
            host.write("/etc/site.env", "ETCD_FEATURE_GATES=InitialCorruptCheck=true\n");
            host.write("/etc/systemd/system/etcd.service.d/site.conf", "[Service]\nEnvironmentFile=/etc/site.env\n");
        }
    });
    assert_eq!(logged(&lab, PASSED), 3);
}
