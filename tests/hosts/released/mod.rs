//! Carrying on from what an earlier release exported and left on the hosts. Each folder here is one release's.

use std::fs;

use serde_json::json;

use crate::backups::{FOLDER, listed};
use crate::certs_support::{ClientFiles, pem, with_a_client_host};
use crate::evidence::{RECORD, fingerprint, record};
use crate::lab::{ETCD, Lab};

const RELEASE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hosts/released/691e189");
const BACKUP: &str = "etcd_f88fb72cf5f9_20260131T080000Z_r2_manual.db";

/// Its playbooks build the cluster. What it stored is put in by hand.
fn as_the_release_left_it(exported: &str) -> (Lab, ClientFiles) {
    let mut lab = with_a_client_host();
    lab.inventory
        .set("etcd_events_cluster_enabled", false)
        .set("etcd_backup_policy", json!({"schedule": "2099-01-01"}));
    lab.run(&format!("apply {exported}")).succeeds();
    let (first, old) = (lab.host(1), ClientFiles::current(&lab).kept(&lab));
    let member = first.member(ETCD);
    member.put("/kept", "before");
    member.etcdctl(&format!("snapshot save {FOLDER}/{BACKUP}"));
    lab.run(&format!("certs rotate --ca --yes {exported}")).exits(5);

    let chain = record(&first)["operation"]["chain"].as_str().unwrap().replace('\n', "\\n");
    let mut values = vec![
        ("@CLUSTER@".to_owned(), format!("{:x}", member.status().cluster_id)),
        ("@NEXT_CA@".to_owned(), fingerprint(&first, &pem("ca-next"))),
        ("@CHAIN@".to_owned(), chain),
    ];
    values.extend(lab.hosts().iter().map(|host| (format!("@NODE{}@", host.number), host.ip.to_string())));
    for host in lab.hosts() {
        let role = if host.number == 4 { "client" } else { "member" };
        let text = fs::read_to_string(format!("{RELEASE}/record-of-a-{role}.json")).unwrap();
        host.write(RECORD, values.iter().fold(text, |text, (name, value)| text.replace(name, value)));
        host.sh("rm -rf /etc/systemd/system/etcd.service.d; systemctl daemon-reload");
    }
    (lab, old)
}

#[test]
#[ignore = "needs root and test hosts"]
fn the_hosts_rotation_playbooks_and_backup_of_the_first_release_are_carried_on() {
    let exported = format!("--playbook-dir {RELEASE}");
    let (lab, old) = as_the_release_left_it(&exported);
    let (member, pids) = (lab.host(1).member(ETCD), lab.pids());

    lab.run("status").exits(4).says("a rotation of the CA was begun");
    lab.perform(&format!("apply {exported}"));
    assert_eq!(lab.pids(), pids);

    lab.perform(&format!("certs rotate --ca --clients-reloaded {exported}"));
    old.assert_refused(&lab);
    ClientFiles::current(&lab).assert_accepted(&lab);

    assert!(listed(&lab, "").iter().any(|backup| backup["name"] == BACKUP));
    member.put("/kept", "after");
    lab.perform(&format!("restore {BACKUP} {exported}"));
    assert_eq!(member.get("/kept"), "before");

    let pids = lab.pids();
    lab.converge("apply");
    assert_eq!((lab.pids(), &record(&lab.host(4))["installation"]), (pids, &json!("f88fb72cf5f9")));
    lab.run("status").succeeds();
}
