//! Real etcd in the layouts of k3s, RKE2 and k0s, which are themselves not there.

use std::io::Write;

use crate::lab::{Lab, wait_until};

/// That of the stand-ins' token: `printf pass:word | sha256sum`.
const BOOTSTRAP_KEY: &str = "/bootstrap/ae1aa8be6984";

/// Every command that looks works and leaves nothing, and every other is refused with the distribution's own.
fn looking_works(lab: &Lab, name: &str, [restore, remove, renew]: [&str; 3]) {
    let host = lab.host(1);
    host.sh("/root/ctl put /registry/configmaps/default/a 1");
    lab.unchanged_by(|| {
        lab.run("status").succeeds().says(&format!("run by {name}")).says(&format!("backups: left to {name}"));
        let checks = lab.run("doctor --json").json()["checks"].clone();
        let failed = checks.as_array().unwrap().iter().filter(|check| check["status"] == "failed");
        assert!(
            failed.clone().all(|check| check["name"] == "latency" || check["name"] == "space"),
            "{:#?}",
            Vec::from_iter(failed)
        );
        assert!(!checks.to_string().contains("`etcdform apply"), "{checks:#}");
        lab.run("usage").succeeds().says("configmaps");
        lab.run("logs")
            .succeeds()
            .says("ready to serve client requests")
            .never_says("Starting k3s")
            .never_says("component=");
        lab.run("certs status").succeeds().says("client.crt");
        lab.run("backup create --out saved.db").succeeds().says("also needs");
        lab.run("backup verify saved.db").succeeds();
        lab.run("apply").exits(3).says(&format!("is {name}'s job"));
        lab.run("restore saved.db --yes").exits(3).says(restore);
        lab.run("member remove node1 --yes").exits(3).says(remove);
        lab.run("certs rotate --yes").exits(3).says(renew);
        lab.run("upgrade --to 3.7.4 --yes").exits(3).says(&format!("the version of {name}"));
    });
    lab.run("defrag --yes --allow-downtime").succeeds().says("defrag");
    host.sh("/root/ctl del /registry/configmaps/default/a");
    lab.run("keys restore --prefix /registry/ --from saved.db --yes").succeeds();
    assert_eq!(host.sh("/root/ctl get --print-value-only /registry/configmaps/default/a"), "1");
    assert!(!host.exists("/var/lib/etcdform"));
}

#[test]
#[ignore = "needs root and test hosts"]
fn k3s_is_looked_at_up_or_down_and_its_snapshots_are_checked_against_its_token() {
    let lab = Lab::unconfigured(3, "debian12");
    lab.others("k3s 1 2 3");
    let host = lab.host(1);
    host.sh(&format!("/root/ctl put {BOOTSTRAP_KEY} sealed"));
    looking_works(&lab, "k3s", ["--cluster-reset-restore-path", "kubectl delete node", "k3s certificate rotate"]);

    let name = "etcd-snapshot-node1-1767225600";
    let mut zip = zip::ZipWriter::new_stream(Vec::new());
    zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
    zip.write_all(&std::fs::read(lab.home().join("saved.db")).unwrap()).unwrap();
    host.write(&format!("/var/lib/rancher/k3s/server/db/snapshots/{name}.zip"), zip.finish().unwrap().into_inner());
    lab.run("backup list").succeeds().says(name).says("2026-01-01");
    lab.run("backup verify latest").succeeds().says("fits: node1:/var/lib/rancher/k3s/server/token");
    lab.run(&format!("usage --from {name}.zip")).succeeds().says("configmaps");
    host.sh(&format!("/root/ctl del {BOOTSTRAP_KEY}"));
    lab.run("keys restore --prefix /bootstrap/ --from latest --yes").exits(3).says("k3s keeps them itself");

    lab.hosts().iter().for_each(|host| host.write("/var/lib/rancher/k3s/server/token", "K10a::server:rotated\n"));
    lab.run("backup verify saved.db").exits(1).says("cannot be restored with the token").never_says("rotated");
    lab.write("old-token", "\u{feff}pass:word\r\n");
    lab.run("backup verify saved.db --token-file old-token").succeeds().says("fits: old-token");

    super::kill(&lab.host(3), "k3s");
    lab.run("status --wait 10");
    lab.cure("member-stopped", |task| super::do_as_told(&lab.host(3), task));
    lab.hosts().iter().for_each(|host| super::kill(host, "k3s"));
    lab.run("status").exits(4).says("systemctl start k3s").never_says("etcdform apply");
    lab.run("apply --new-cluster").exits(3).says("is k3s's job");
    lab.run("backup verify latest --token-file old-token").succeeds();
    [2, 3].into_iter().for_each(|host| _ = lab.host(host).sh("rm -r /var/lib/rancher/k3s/server/db"));
    lab.run("status").exits(4).says("k3s server --cluster-reset").never_says("etcdform recover");
}

#[test]
#[ignore = "needs root and test hosts"]
fn rke2_is_looked_at() {
    let lab = Lab::unconfigured(1, "debian12");
    lab.others("rke2 1");
    looking_works(&lab, "RKE2", ["rke2 server --cluster-reset", "kubectl delete node", "systemctl stop rke2-server"]);
}

#[test]
#[ignore = "needs root and test hosts"]
fn k0s_is_looked_at_and_its_archive_is_verified() {
    let lab = Lab::unconfigured(2, "debian12");
    lab.others("k0s 1 2");
    wait_until("both serve", || lab.run("status").ok());
    looking_works(&lab, "k0s", ["k0s restore", "k0s etcd leave", "systemctl restart k0scontroller"]);
    lab.host(1).sh("cd /var/lib/k0s; /root/ctl snapshot save etcd-snapshot.db; tar -czf /root/k0s_backup.tar.gz etcd-snapshot.db pki");
    lab.run("backup verify node1:/root/k0s_backup.tar.gz").succeeds().never_says("token");

    for host in lab.hosts() {
        super::kill(&host, "k0scontroller");
        host.sh("mv /var/lib/k0s /srv/k0s");
    }
    lab.run("apply --yes").exits(3).says("systemctl start k0scontroller.service");
}
