//! Private keys, passwords and stored values stay out of sudo's log, process lists and errors.

use std::collections::BTreeSet;

use serde_json::json;

use crate::backups_encrypted::make_identity;
use crate::lab::{CERT_DIR, Host, Lab};

/// The names of the private keys that a command takes from a host.
fn keys_read(lab: &Lab, host: &Host, line: &str) -> Vec<String> {
    // A host's files leave it in one archive.
    host.write("/usr/local/sbin/tar", "#!/bin/sh\nprintf '%s\\n' \"$@\" >>/archived\nexec /usr/bin/tar \"$@\"\n");
    host.sh("chmod +x /usr/local/sbin/tar; : >/archived");
    lab.run(line).succeeds();
    let archived = host.read("/archived");
    let keys = archived.lines().filter_map(|path| path.rsplit('/').next()?.strip_suffix("-key.pem"));
    keys.map(str::to_owned).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_command_reads_only_the_keys_that_it_uses() {
    let mut lab = Lab::new(2);
    lab.inventory.members(&[1]).group("etcd_clients", &[1, 2]).set("etcd_events_cluster_enabled", false);
    lab.run("apply").succeeds();
    let (member, client) = (lab.host(1), lab.host(2));

    for line in ["status", "logs", "etcdctl -- get /a", "restart --yes --allow-downtime", "backup create --out a.db"] {
        assert_eq!(keys_read(&lab, &member, line), ["admin-node1", "member-node1"], "{line}");
    }
    assert_eq!(keys_read(&lab, &client, "status"), [""; 0]);
    assert_eq!(keys_read(&lab, &member, "certs status"), ["admin-node1", "member-node1", "node-node1"]);
    assert_eq!(keys_read(&lab, &member, "certs issue app --out app"), ["admin-node1", "ca", "member-node1"]);

    // With no pair to log in with, it has to sign one.
    member.sh(&format!("cd {CERT_DIR}; mkdir /kept; mv admin-node1.pem /kept"));
    lab.inventory.set("etcd_auth_user", "someone");
    assert_eq!(keys_read(&lab, &member, "etcdctl -- get /a"), ["admin-node1", "ca", "member-node1"]);
    lab.inventory.unset("etcd_auth_user");
    member.sh(&format!("mv /kept/* {CERT_DIR}"));

    let recipient = make_identity(&lab, &member, "identity");
    lab.inventory.set("etcd_backup_policy", json!({"schedule": "daily", "encrypt": {"age_recipients": [recipient]}}));
    lab.run("backup create --out b.db.age").succeeds();
    lab.run("backup verify b.db.age --identity identity").succeeds().says("with its key");

    member.sh(&format!("cd {CERT_DIR}; cp admin-node1-key.pem member-node1-key.pem"));
    lab.run("status").exits(4).says("member-node1-key.pem on node1 is not the key of");
    lab.run("restart --yes --allow-downtime").exits(3).says("is not the key of");
}
