//! `etcd_auth`.

use std::process::Stdio;

use serde_json::{Value, json};

use super::{codes, issued};
use crate::certs_support::assert_tells_none;
use crate::lab::{ETCD, EVENTS, Lab, V3_4, V3_5_EARLY, V3_6, V3_7, have, wait_until};

fn users(billing: Value) -> Value {
    json!({"users": {"billing": billing, "reports": {"read": ["/billing/", "/reports/"]}}})
}

fn each_user_has_only_its_own(version: &str) {
    let mut lab = Lab::new(2);
    lab.inventory
        .members(&[1])
        .set("etcd_version", version)
        .set("etcd_backup_policy", json!({"schedule": "2099-01-01"}));
    lab.converge("apply");
    let (member, events) = (lab.host(1).member(ETCD), lab.host(1).member(EVENTS));
    let (reports, gateway) = (issued(&lab, "reports", ""), issued(&lab, "billing", "--no-common-name"));
    lab.run("monitoring --out prometheus").exits(3).says("can read and write the keys of etcd, etcd-events");
    member.etcdctl("user add billing --no-password");
    member.etcdctl("user add former:word");

    let mut watch = reports.etcdctl_command(&member, "watch /reports/").stdout(Stdio::null()).spawn().unwrap();
    wait_until("the client is seen", || lab.run("clients").mentions(&lab.gateway().to_string()));
    lab.inventory.set("etcd_auth", users(json!({"password": "first-word", "readwrite": ["/billing/"]})));
    let refused = lab.run("apply");
    watch.kill().and_then(|()| watch.wait()).unwrap();
    refused.exits(3).says("may shut out clients").says(&lab.gateway().to_string());
    lab.run("apply --tags certificates,backup").succeeds();
    lab.spawn("apply").kill_at_line("set-user reports in etcd\\b");
    assert_tells_none(&lab.converge("apply").says("etcd_auth does not name: former"), &["first-word".into()]);

    let as_billing =
        |password: &str, line: &str| gateway.etcdctl(&member, &format!("--user billing:{password} {line}"));
    as_billing("first-word", "put /billing/a 1").succeeds();
    as_billing("first-word", "get /reports/a").exits(1).says("permission denied");
    reports.etcdctl(&member, "get /billing/a").succeeds().says("1");
    reports.etcdctl(&member, "put /billing/a 2").exits(1).says("permission denied");
    reports.etcdctl(&events, "get /registry/events/a").exits(1).says("permission denied");
    lab.host(1).sh("systemctl start etcdform-backup-etcd.service");
    lab.run("monitoring --out prometheus").succeeds();
    lab.run("backup create --cluster etcd --out saved.db").succeeds();

    member.etcdctl("role grant-permission etcdform:reports readwrite --prefix /billing/");
    events.etcdctl("user delete etcd-admin-node1");
    member.etcdctl("user passwd billing --interactive=false <<END\nby-hand\nEND");
    lab.run("status")
        .exits(4)
        .says("reports: readwrite /billing/, read /reports/ -> read /billing/, read /reports/")
        .says("billing: its password");
    assert_eq!(lab.converge("apply").hosts_that_did("set-user").len(), 3);
    reports.etcdctl(&member, "put /billing/a 2").exits(1);

    // A user that was made without a password gets one all the same.
    member.etcdctl("user delete billing");
    member.etcdctl("user add billing --no-password");
    lab.inventory.set("etcd_auth", users(json!({"password": "second-word", "read": "/billing/"})));
    lab.inventory.set("etcd_auth_user", "operator").set("etcd_auth_password", "own-word").members(&[1, 2]);
    lab.converge("apply --prune");
    as_billing("second-word", "get /billing/a").succeeds();
    as_billing("first-word", "get /billing/a").exits(2).says("authentication failed");
    assert!(!member.etcdctl("user list").contains("former"));
    lab.assert_healthy();

    lab.run("restore saved.db --yes").succeeds();
    as_billing("second-word", "put /billing/a 3").exits(1).says("permission denied");
    assert_eq!(codes(&lab, "status"), "");
    lab.inventory.set("etcd_auth", users(json!({"readwrite": ["/billing/"]})));
    lab.run("apply").succeeds().says("the present password stops working for billing");
    as_billing("second-word", "get /billing/a").exits(2).says("authentication failed");
}

#[test]
#[ignore = "needs root and test hosts"]
fn each_user_has_only_its_own_and_drift_is_mended() {
    each_user_has_only_its_own(V3_6);
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_of_users_on_the_other_versions() {
    if have(&[V3_4, V3_5_EARLY, V3_7]) {
        [V3_4, V3_5_EARLY, V3_7].into_iter().for_each(each_user_has_only_its_own);
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn without_tls_etcdforms_own_password_changes_in_one_apply() {
    let mut lab = Lab::new(1);
    lab.inventory.set("etcd_events_cluster_enabled", false).set("etcd_peer_tls", false).set("etcd_client_tls", false);
    lab.inventory
        .set("etcd_auth", json!({"enabled": true}))
        .set("etcd_backup_policy", json!({"schedule": "2099-01-01"}));
    lab.run("apply").exits(3).says("set etcd_auth_user and etcd_auth_password");
    lab.inventory.set("etcd_auth_user", "root").set("etcd_auth_password", "first-word");
    lab.converge("apply");
    let host = lab.host(1);
    let get = |login: &str| host.try_sh(&format!("etcdctl {login} get a"));
    get("").exits(1).says("user name is empty");

    lab.inventory.set("etcd_auth_password", "second-word").set("etcd_max_wals", 7);
    lab.run("status").exits(4).says("root: its password");
    lab.run("apply --tags users").exits(3).says("timers on node1");
    lab.run("apply --tags backup").exits(3).says("does not have yet");
    lab.converge("apply --allow-downtime");
    get("--user root:first-word").exits(2).says("authentication failed");
    get("--user root:second-word").succeeds();
    lab.host(1).sh("systemctl start etcdform-backup-etcd.service");

    // From one administrator to another, who already logs in, and whose name comes later.
    let with = |first: Value, second: Value| json!({"users": {"admin": first, "operator": second}});
    let reader = |password: &str| json!({"password": password, "read": ["/a/"]});
    lab.inventory.set("etcd_auth", with(json!({}), reader("operators")));
    lab.inventory.set("etcd_auth_user", "admin").set("etcd_auth_password", "admins");
    lab.converge("apply");
    lab.inventory.set("etcd_auth", with(reader("admins"), json!({})));
    lab.inventory.set("etcd_auth_user", "operator").set("etcd_auth_password", "operators");
    lab.converge("apply");
    get("--user admin:admins").exits(1).says("permission denied");

    lab.inventory.set("etcd_auth", json!({"enabled": false}));
    lab.run("apply").succeeds().says("stops asking for a login");
    get("").succeeds();
}
