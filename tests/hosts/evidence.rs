//! Records and files that contradict the cluster that runs.

use std::process::Command;

use serde_json::{Value, json};

use crate::certs_support::{DatedCa, pem, with_a_client_host};
use crate::lab::{ETCD, Host, Lab, Outcome};

pub const RECORD: &str = "/var/lib/etcdform/record.json";

pub fn record(host: &Host) -> Value {
    serde_json::from_str(&host.read(RECORD)).unwrap()
}

fn edit_record(host: &Host, edit: impl FnOnce(&mut Value)) {
    let mut record = record(host);
    edit(&mut record);
    host.write(RECORD, record.to_string());
}

pub fn fingerprint(host: &Host, file: &str) -> String {
    let output = Outcome::of(
        Command::new("openssl").args(["x509", "-noout", "-fingerprint", "-sha256", "-in"]).arg(host.path(file)),
    );
    output.succeeds().stdout.split('=').nth(1).unwrap().trim().replace(':', "").to_lowercase()
}

fn call_superseded(record: &mut Value) {
    let cluster = &mut record["clusters"]["etcd"];
    cluster["superseded"] = json!([cluster["id"]]);
}

#[test]
#[ignore = "needs root and test hosts"]
fn no_one_hosts_record_or_ca_outweighs_the_members_that_serve() {
    let mut lab = with_a_client_host();
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.converge("apply");
    let (member, client, pids) = (lab.host(1).member(ETCD), lab.host(4), lab.pids());
    member.put("/kept", "yes");
    let (sound, ca) = (client.read(RECORD), client.read(&pem("ca")));

    edit_record(&client, call_superseded);
    for line in ["apply", "apply --new-cluster --yes"] {
        lab.unchanged_by(|| lab.run(line).says("node4 contradicts the members").says("calls etcd superseded"));
    }

    client.write(RECORD, &sound);
    edit_record(&client, |record| record["retired_cas"] = json!([fingerprint(&client, &pem("ca"))]));
    let other = DatedCa::new("other", 3650);
    client.write(&pem("ca"), other.certificate);
    client.write(&pem("ca-key"), other.key);
    lab.unchanged_by(|| lab.run("apply").succeeds().says("node4 holds another CA than the members"));

    client.sh(&format!("rm {} {} {RECORD}", pem("ca"), pem("ca-key")));
    lab.converge("apply");
    assert_eq!(client.read(&pem("ca")), ca);

    client.write(RECORD, " ".repeat(5 << 20) + &sound);
    lab.unchanged_by(|| lab.run("apply").exits(1).says("node4").says("more than"));
    client.write(RECORD, &sound);

    edit_record(&lab.host(2), call_superseded);
    lab.converge("apply");
    assert_eq!(record(&lab.host(2))["clusters"], record(&lab.host(1))["clusters"]);
    assert_eq!((member.get("/kept").as_str(), lab.pids()), ("yes", pids));
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_cluster_whose_restore_was_undone_by_hand_is_the_cluster() {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.converge("apply");
    let member = lab.host(1).member(ETCD);
    lab.run("backup create --out before.db").succeeds();
    member.put("/later", "kept");
    let id = member.status().cluster_id;
    lab.perform("restore before.db");

    for host in lab.hosts() {
        host.sh("systemctl stop etcd; cd /var/lib/etcd; mv member /root/restored; mv set-aside-* member");
    }
    lab.hosts().iter().for_each(|host| drop(host.sh("systemctl start --no-block etcd")));
    lab.assert_healthy();

    lab.run("backup create --out after.db").succeeds();
    lab.run("apply --new-cluster --yes");
    lab.converge("apply");
    lab.run("status").succeeds();
    lab.perform("restart");
    assert_eq!((member.get("/later").as_str(), member.status().cluster_id), ("kept", id));
}
