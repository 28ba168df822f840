//! Debian's package, in plain HTTP.

use super::fixture::{Cluster, Etcd};
use super::looking::{a_failed_adoption_goes_back, adopting_keeps_everything, looking_leaves_nothing, running_setting};
use crate::lab::{have, wait_until};

const QUOTA: &str = "4294967296";

#[test]
#[ignore = "needs root and test hosts"]
fn debians_package_is_adopted_grown_and_purged() {
    if !have(&["others"]) {
        return;
    }
    let mut cluster = Cluster::package();
    looking_leaves_nothing(&cluster);
    cluster.lab.run("status").says("unencrypted: peers use plain HTTP, and clients use plain HTTP");
    a_failed_adoption_goes_back(&cluster);
    cluster.lab.run("plan").succeeds().says(&format!("etcd_quota_backend_bytes: {QUOTA}"));
    adopting_keeps_everything(&cluster);
    assert_eq!(running_setting(&cluster.etcd(1), "ETCD_QUOTA_BACKEND_BYTES"), QUOTA);
    cluster.etcd(1).put("/later", "lost");
    cluster.lab.run("restore saved.db --yes").succeeds();
    assert_eq!(cluster.etcd(2).get("/later"), "");
    assert!(!cluster.lab.host(1).exists(crate::lab::CERT_DIR));

    cluster.lab.run("plan -e etcd_client_tls=both").succeeds().says("3.4.23 may drop plain clients");

    the_findings_remedy_gets_rid_of_the_package(&cluster);
    a_later_member_is_like_the_others(&mut cluster);
}

fn the_findings_remedy_gets_rid_of_the_package(cluster: &Cluster) {
    let (report, pids) = (cluster.lab.run("doctor --json").exits(4).json(), cluster.pids());
    let findings = report["checks"].as_array().unwrap().iter().flat_map(|check| check["findings"].as_array().unwrap());
    let findings: Vec<_> = findings.collect();
    let codes: Vec<_> = findings.iter().map(|finding| finding["code"].as_str().unwrap()).collect();
    assert_eq!(codes, [["distribution-package"; 3], ["known-fault", "end-of-life", "compaction-off"]].concat());
    for (finding, host) in findings.into_iter().zip(cluster.lab.hosts()) {
        let commands = finding["remedy"]["person"].as_str().unwrap().split('`').skip(1).step_by(2);
        commands.for_each(|command| drop(host.sh(command)));
    }
    cluster.lab.run("doctor").succeeds();
    assert_eq!(cluster.pids(), pids);
    cluster.lab.host(3).reboot();
    cluster.assert_healthy();
}

fn a_later_member_is_like_the_others(cluster: &mut Cluster) {
    cluster.lab.add_hosts(1);
    cluster.lab.inventory.members(&[1, 2, 3, 4]).set("etcd_backup_policy", serde_json::json!({"schedule": "daily"}));
    let host = cluster.lab.host(4);
    host.write("/var/lib/dpkg/info/etcd-server.postrm", "");
    cluster.lab.run("apply").exits(3).says("node4 has the package etcd-server installed");
    host.sh("rm /var/lib/dpkg/info/etcd-server.postrm");

    wait_until("the cluster is whole", || cluster.members().iter().take(3).all(Etcd::serves_plain_http));
    assert_eq!(cluster.lab.converge("apply").hosts_that_did("restart"), [""; 0]);
    cluster.assert_healthy();
    assert!(cluster.etcd(4).serves_plain_http());
    assert_eq!(running_setting(&cluster.etcd(4), "ETCD_QUOTA_BACKEND_BYTES"), QUOTA);
}
