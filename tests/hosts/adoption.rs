//! Taking over a cluster that Kubespray built, and living beside Kubespray afterwards.

use crate::doctor::make_disks_fast;
use crate::kubespray_fixture::{CALICO_DIR, SYSTEM_TRUST, client_urls, kubespray_cluster, overwrite};
use crate::lab::{CERT_DIR, ETCD, EVENTS, Lab, Member};

/// All that adoption must keep of each member.
fn identities(lab: &Lab) -> Vec<String> {
    let identity = |member: &Member| {
        let status = member.status();
        let user = member.host.sh(&format!("stat -c %U /proc/{}", member.pid().unwrap()));
        format!("{member}: {} {} {} {user} {:?}", status.cluster_id, status.member_id, status.version, member.list())
    };
    lab.all_members().iter().map(identity).collect()
}

/// The digests of each host's CA and own pairs, and of the copies that other programs read.
fn own_certificates(lab: &Lab) -> Vec<String> {
    let script = |name: &str| format!("cd {CERT_DIR}; sha256sum ca*.pem *-{name}*.pem {CALICO_DIR}/* {SYSTEM_TRUST}");
    lab.hosts().iter().map(|host| host.sh(&script(&host.name))).collect()
}

fn starts(lab: &Lab) -> Vec<usize> {
    lab.all_members().iter().map(|member| member.journal().matches("starting an etcd server").count()).collect()
}

fn private_keys(lab: &Lab, host: u8) -> String {
    lab.host(host).sh(&format!("find {CERT_DIR} -type f -name '*-key.pem' -printf '%f\\n' | sort | xargs"))
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_kubespray_cluster_is_adopted_with_one_restart_and_keeps_all_that_it_is() {
    let lab = kubespray_cluster();
    make_disks_fast(&lab);
    lab.host(1).member(ETCD).put("/kept", "object");
    lab.host(1).member(EVENTS).put("/kept", "event");
    let (members, certificates) = (identities(&lab), own_certificates(&lab));

    lab.unchanged_by(|| {
        let plan = lab.run("plan --diff --exit-code").exits(4);
        let plan = plan.says("-Type=notify").says("it runs under another tool's unit").says("--skip-tags etcd");
        plan.says("private keys that are not their own").says("--prune-keys").never_says("PRIVATE KEY");
    });

    lab.run("doctor").succeeds().says("has not set up or adopted any member yet");
    endpoints_are_the_live_ones(&lab);

    let load = lab.load();
    let adoption = lab.converge("apply");
    load.finish();
    assert_eq!(adoption.hosts_that_did("restart"), ["node1", "node1", "node2", "node2", "node3", "node3"]);
    assert_eq!(starts(&lab), [2; 6]);
    assert_eq!(identities(&lab), members);
    assert_eq!(own_certificates(&lab), certificates);
    assert_eq!(lab.host(3).member(ETCD).get("/kept"), "object");
    assert_eq!(lab.host(3).member(EVENTS).get("/kept"), "event");
    for host in [1, 2].map(|number| lab.host(number)) {
        let permissions = |file: &str| host.permissions(&format!("{CERT_DIR}/{}", file.replace("HOST", &host.name)));
        assert_eq!(permissions("."), "root:root 755");
        assert_eq!(permissions("ca-key.pem"), "root:root 600");
        assert_eq!(permissions("member-HOST-key.pem"), "etcd:root 640");
        assert_eq!(permissions("node-HOST-key.pem"), "root:root 640");
        assert_eq!(permissions("admin-node3-key.pem"), "root:root 600");
        assert_eq!(host.member(ETCD).property("Type"), "exec");
    }
    lab.unchanged_by(|| lab.run("apply").succeeds().never_says("--skip-tags"));

    let pids = lab.pids();
    lab.converge("apply --prune-keys");
    assert_eq!(private_keys(&lab, 2), "admin-node2-key.pem ca-key.pem member-node2-key.pem node-node2-key.pem");
    assert_eq!(private_keys(&lab, 4), "node-node4-key.pem");
    // The API server on node2 reads the pair that is named for node1.
    let links = lab.host(2).sh(&format!("cd {CERT_DIR}; readlink node-node1.pem node-node1-key.pem"));
    assert_eq!(links, "node-node2.pem\nnode-node2-key.pem");
    assert!(!lab.host(2).exists(&format!("{CERT_DIR}/node-node4.pem")));
    lab.run("plan").succeeds().never_says("private keys");
    assert_eq!(lab.pids(), pids);
    endpoints_are_the_live_ones(&lab);

    an_overwrite_is_noticed_and_mended(&lab);
    assert_eq!(identities(&lab), members);
}

/// The events cluster is on its old port, which the inventory does not mention.
fn endpoints_are_the_live_ones(lab: &Lab) {
    let (main, events) = (client_urls(lab, ETCD), client_urls(lab, EVENTS));
    assert_eq!(lab.run("endpoints").succeeds().stdout, format!("{}\n{}\n", main.join(","), events.join(",")));

    let variables = lab.run("endpoints --format kubespray").succeeds().stdout;
    let variables: serde_json::Value = serde_saphyr::from_str(&variables).unwrap();
    let pem = lab.host(1).read(&format!("{CERT_DIR}/node-node1.pem"));
    let (_, pem) = x509_parser::pem::parse_x509_pem(pem.as_bytes()).unwrap();
    let serial = hex::encode_upper(pem.parse_x509().unwrap().serial.to_bytes_be());
    assert_eq!(variables["etcd_client_cert_serial"], serial);
    assert_eq!(variables["etcd_access_addresses"], main.join(","));
    assert_eq!(variables["etcd_events_access_addresses_semicolon"], events.join(";"));
}

fn an_overwrite_is_noticed_and_mended(lab: &Lab) {
    overwrite(lab);
    lab.host(2).member(ETCD).systemctl("restart");
    let doctor = lab.run("doctor").exits(4).says("has overwritten etcdform's files on node3");
    doctor.says("/etc/systemd/system/etcd-events.service is not etcdform's").says("--skip-tags etcd");

    // The other members still run as etcdform started them.
    assert_eq!(lab.converge("apply").hosts_that_did("restart"), ["node2"]);
    lab.run("doctor").succeeds();
    for host in lab.hosts() {
        host.sh(&format!("[ {CALICO_DIR}/key.pem -ef {CERT_DIR}/node-{}-key.pem ]", host.name));
    }
    lab.assert_healthy();
}
