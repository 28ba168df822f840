//! `certs revoke`, and the peer port.

use std::fs;
use std::process::{Child, Stdio};

use serde_json::json;

use super::{codes, issued};
use crate::certs_support::{ClientFiles, pem, with_a_client_host};
use crate::lab::{CERT_DIR, ETCD, Lab, V3_4, V3_5, V3_5_EARLY, V3_6, V3_7, have, wait_until};

const LEDGER: &str = "/etc/ssl/etcd/clients/ledger";

struct Watch(Child);

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

/// The other ends of those to node1 from this address.
fn connections(lab: &Lab, from: impl ToString) -> Vec<String> {
    let filter = format!("'sport = :2379 and dst {}'", from.to_string());
    let all = lab.host(1).sh(&format!("ss -Htn state established {filter} | sed 's/ *$//; s/.* //'"));
    all.lines().map(str::to_owned).collect()
}

fn watch(lab: &Lab, files: &ClientFiles) -> (Watch, String) {
    let member = lab.host(1).member(ETCD);
    let seen = lab.home().join("watched");
    let output = fs::File::create(&seen).unwrap();
    let child =
        Watch(files.etcdctl_command(&member, "watch /ping").stdout(output).stderr(Stdio::null()).spawn().unwrap());
    wait_until("the watch runs", || {
        member.put("/ping", "1");
        fs::read_to_string(&seen).unwrap().contains("PUT")
    });
    (child, connections(lab, lab.gateway()).concat())
}

fn revoked_certificates_stay_out(version: &str) {
    let mut lab = with_a_client_host();
    lab.inventory.set("etcd_events_cluster_enabled", false).set("etcd_version", version);
    lab.inventory.set("etcd_client_reload_command", "echo reloaded >>/root/reloads");
    lab.inventory.set_on(4, "etcd_client_certificates", json!([{"name": "ledger", "owner": "ops"}]));
    lab.converge("apply");
    let [first, second, kept] = ["first", "second", "kept"].map(|name| issued(&lab, name, ""));
    let (member, client) = (lab.host(1).member(ETCD), lab.host(4));

    kept.handshake_at(&member, ETCD.peer_port).exits(1).says("alert");
    ClientFiles::in_folder(&lab.host(2).path(CERT_DIR), "member-node2")
        .handshake_at(&member, ETCD.peer_port)
        .succeeds();

    lab.unchanged_by(|| {
        lab.run("certs revoke frist --yes").exits(2).says("did you mean first?");
        let own = lab.write("own.pem", lab.host(2).read(&pem("admin-node2")));
        lab.run(&format!("certs revoke {} --yes", own.display())).exits(3).says("would shut out");
        lab.run("certs revoke issued/ca.pem --yes").exits(2).says("is a CA");
    });
    lab.spawn("certs revoke first --yes").kill_at_line("restart etcd");
    assert!(codes(&lab, "status").contains("revocation-not-in-force"));
    lab.run("status --wait 60");
    lab.converge("certs revoke first");
    first.assert_revoked(&lab);
    second.assert_served(&lab);

    let pids = lab.pids();
    // `apply` finishes a revocation that was killed before it closed any connection.
    let (_watch, connection) = watch(&lab, &issued(&lab, "third", ""));
    lab.spawn("certs revoke third --yes").kill_at_line("disconnect");
    lab.converge("apply");
    assert!(!connections(&lab, lab.gateway()).contains(&connection));
    let (_watch, connection) = watch(&lab, &second);
    lab.converge("certs revoke issued/second.pem");
    assert!(!connections(&lab, lab.gateway()).contains(&connection));
    second.assert_revoked(&lab);

    // A renewal keeps the key, so the certificate before it must go too.
    let ledger = ClientFiles::in_folder(&client.path(LEDGER), "ledger");
    let earlier = ledger.kept(&lab);
    lab.perform("apply -e etcd_cert_renew_before=40000 -e certificates_duration=100 --limit node4");
    client.sh("rm /root/reloads");
    lab.run("certs revoke ledger --yes").succeeds().says("ledger on node4").says("stay valid: etcd-node-node4");
    earlier.assert_revoked(&lab);
    ledger.assert_served(&lab);
    assert_ne!(fs::read(&ledger.key).unwrap(), fs::read(&earlier.key).unwrap());
    assert_eq!(client.read("/root/reloads"), "reloaded\n");
    assert_eq!(client.permissions(&format!("{LEDGER}/ledger-key.pem")), "ops:ops 600");
    lab.run("certs status").succeeds().says("revoked").says("ledger.pem");

    lab.host(2).sh(&format!("rm {CERT_DIR}/revoked.crl"));
    lab.run("status").exits(4).says("refuses every connection");
    lab.converge("apply");
    assert_eq!(lab.pids(), pids);
    lab.host(3).reimage();
    lab.converge("apply");
    first.assert_revoked(&lab);
    kept.assert_served(&lab);
    lab.run("status").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_revoked_certificate_stays_out_and_a_clients_is_no_peers() {
    revoked_certificates_stay_out(V3_6);
}

#[test]
#[ignore = "needs root and test hosts"]
fn nothing_is_forgotten_with_a_rotation_that_is_called_off_or_with_lost_members() {
    let mut lab = with_a_client_host();
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.inventory.set_on(4, "etcd_client_certificates", json!([{"name": "ledger"}]));
    lab.converge("apply");
    let ledger = ClientFiles::in_folder(&lab.host(4).path(LEDGER), "ledger");
    let other = issued(&lab, "other", "");
    issued(&lab, "spared", "");
    let digest = |name: &str| lab.run(&format!("certs revoke {name} --dry-run --json")).json()["digest"].to_string();
    assert_ne!(digest("other"), digest("spared"));

    lab.run("certs rotate --ca --yes").exits(5);
    let from_new_ca = ledger.kept(&lab);
    lab.perform("abort");
    lab.perform("certs revoke ledger");
    from_new_ca.assert_revoked(&lab);

    // The only survivor misses a revocation, and the record of a certificate.
    lab.host(3).power_off();
    lab.run("certs revoke other --yes").exits(1).says("node3 accepts these certificates");
    lab.run("certs revoke ledger --yes").exits(1);
    let unrecorded = ledger.kept(&lab);
    [1, 2].into_iter().for_each(|number| lab.host(number).reimage());
    lab.host(3).boot();
    lab.run("recover --lost node1,node2 --yes").succeeds().says("shut out for good");
    other.assert_revoked(&lab);
    lab.perform("certs rotate");
    lab.perform("certs revoke ledger");
    unrecorded.assert_revoked(&lab);
    ledger.assert_served(&lab);
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_of_revocation_on_the_other_versions_and_through_an_upgrade() {
    if !have(&[V3_4, V3_5_EARLY, V3_5, V3_7]) {
        return;
    }
    [V3_4, V3_5_EARLY, V3_7].into_iter().for_each(revoked_certificates_stay_out);
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_version", V3_5);
    lab.converge("apply");
    let [leaked, kept] = ["leaked", "kept"].map(|name| issued(&lab, name, ""));
    lab.run("backup create --cluster etcd --out before.db").succeeds();
    lab.converge("certs revoke leaked");
    lab.inventory.set("etcd_version", V3_6);
    for line in ["upgrade", "restore before.db"] {
        lab.converge(line);
        leaked.assert_revoked(&lab);
        kept.assert_served(&lab);
    }
}
