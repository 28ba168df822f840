//! A healthy cluster that etcdform is not let in to see.

use serde_json::Value;

use crate::lab::{ETCD, Lab};

#[track_caller]
fn assert_unknown(lab: &Lab, options: &str, heading: &str) {
    let text = lab.run(&format!("status {options}")).exits(4).says(heading);
    ["not found", "0 of 3", "no quorum", "--lost", "not ready", "has had no"]
        .into_iter()
        .fold(text, |text, word| text.never_says(word));
    let cluster = &lab.run(&format!("status --json {options}")).exits(4).json()["clusters"][0];
    assert_eq!((&cluster["has_quorum"], &cluster["members"][0]["ready"]), (&Value::Null, &Value::Null));
    let metrics = lab.run(&format!("status --format prometheus {options}")).exits(4).says("etcdform_healthy");
    for name in ["cluster_has_quorum", "cluster_failures_tolerated", "cluster_alarm", "member_ready"] {
        assert!(!metrics.mentions(name), "{name} has a sample: {metrics}");
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_refused_login_or_password_is_no_outage() {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.inventory.set("etcd_backup_policy", serde_json::json!({"schedule": "hourly"}));
    lab.run("apply").succeeds();

    let refused = "-e ansible_user=nobody";
    assert_unknown(&lab, refused, "etcd: unknown");
    lab.run(&format!("status {refused}")).says("backups (hourly): unknown");
    lab.run(&format!("status --format prometheus {refused}")).never_says("_success_timestamp").never_says("_overdue");

    lab.hosts().iter().for_each(|host| _ = host.sh("mv /etc/sudoers.d/ops /root/"));
    assert_unknown(&lab, "", "etcd: unknown");
    lab.run("doctor").exits(4).never_says("--lost");
    lab.hosts().iter().for_each(|host| _ = host.sh("mv /root/ops /etc/sudoers.d/"));

    // The others vouch for a member whose host alone refuses.
    lab.inventory.set_on(3, "ansible_user", "nobody");
    lab.run("status").exits(4).says("3 of 3 ready");
    lab.inventory.unset_on(3, "ansible_user");

    for command in ["user add root:right", "user grant-role root root", "auth enable"] {
        lab.host(1).member(ETCD).etcdctl(command);
    }
    assert_unknown(&lab, "-e etcd_auth_user=root -e etcd_auth_password=wrong", "etcd: access denied");
}
