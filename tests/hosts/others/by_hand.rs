//! A cluster with its own unit, ports, folders and CA, set by a YAML file.

use super::fixture::Cluster;
use super::looking::{a_failed_adoption_goes_back, adopting_keeps_everything, looking_leaves_nothing, running_setting};
use crate::lab::{Lab, quote, wait_until};

#[test]
#[ignore = "needs root and test hosts"]
fn a_cluster_made_by_hand_is_seen_described_and_adopted() {
    let cluster = Cluster::by_hand();
    let (lab, host) = (&cluster.lab, cluster.lab.host(2));
    looking_leaves_nothing(&cluster);
    its_inventory_is_written_from_one_host(lab);
    lab.run("restart --yes").exits(3).says("kv-store.service").says("`etcdform apply` adopts it");

    let command = host.sh("sed -n 's/^ExecStart=//p' /etc/systemd/system/kv-store.service");
    host.sh("systemctl stop kv-store");
    lab.run("status").exits(4).says("run `systemctl start kv-store.service`");
    lab.run("plan").succeeds().says("it is not running").says("etcd_snapshot_count: 5000");
    host.start_unit("passing", &format!("-p User=kv sh -c {}", quote(&command)));
    cluster.assert_healthy();
    lab.run("status").succeeds().says("passing.service");
    lab.run("apply").exits(3).says("is run by the unit passing.service");
    host.sh("systemctl stop passing; systemctl start kv-store");
    cluster.assert_healthy();

    host.write("/etc/systemd/system/etcd.service", "[Service]\nExecStart=/bin/sleep 600\n");
    host.sh("systemctl daemon-reload; systemctl start etcd");
    lab.run("apply").exits(3).says("another unit has the name that etcdform would use");
    host.sh("systemctl stop etcd; rm /etc/systemd/system/etcd.service; systemctl daemon-reload");

    let drop_in = "/etc/systemd/system/kv-store.service.d/site.conf";
    let limits = "[Unit]\nRequiresMountsFor=/opt/kv\n[Service]\nTasksMax=900\nNice=3\n";
    host.write(drop_in, format!("{limits}ExecStartPost=/bin/true\n"));
    host.sh("systemctl daemon-reload");
    lab.run("apply").exits(3).says(&format!("ExecStartPost= in {drop_in}"));
    host.write(drop_in, limits);
    host.sh("systemctl daemon-reload");

    a_failed_adoption_goes_back(&cluster);
    lab.run("plan").succeeds().says("etcd_snapshot_count: 5000").says("the certificates stay yours");
    adopting_keeps_everything(&cluster);
    assert_eq!(running_setting(&cluster.etcd(2), "ETCD_SNAPSHOT_COUNT"), "5000");
    assert_eq!(running_setting(&cluster.etcd(2), "ETCD_PEER_CERT_FILE"), "/opt/kv/tls/peer.crt");
    let shown = host.sh("systemctl show -p TasksMax,Nice,RequiresMountsFor etcd");
    assert!(["TasksMax=900", "Nice=3", "/opt/kv"].iter().all(|setting| shown.contains(setting)), "{shown}");
    lab.run("backup create").succeeds();
    host.sh("etcdctl.sh endpoint health");

    host.reboot();
    host.sh("systemctl start kv-store; ! systemctl -q is-active kv-store && ! systemctl -q is-enabled kv-store");
    wait_until("the adopted member is back", || lab.run("status").ok());
    let naming = lab.perform("apply -e etcd_snapshot_count=5000");
    assert_eq!(naming.hosts_that_did("restart"), [""; 0]);
}

fn its_inventory_is_written_from_one_host(lab: &Lab) {
    let (key, known_hosts) = (lab.ssh_key(), lab.known_hosts());
    let options = format!("-i found.yml --known-hosts {}", known_hosts.display());
    lab.run(&format!("init --from-hosts ops@{} --private-key {} {options}", lab.host(3).ip, key.display())).succeeds();
    let written = std::fs::read_to_string(lab.home().join("found.yml")).unwrap();
    for line in ["node1: {", "node2: {", "node3: {", "etcd_client_port: 12379", "etcd_snapshot_count: 5000"] {
        assert!(written.contains(line), "{line} is not in {written}");
    }
    lab.run(&format!("status {options}")).succeeds().says("3 of 3 ready");
    lab.run(&format!("plan {options}")).succeeds().never_says("does not name");
}
