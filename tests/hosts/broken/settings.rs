//! Settings that cut members off, fill the quota, lock the administrator out or move etcd's HTTP.

use rcgen::{CertificateParams, DnType, KeyPair};
use serde_json::json;

use super::{SETTINGS, assert_kept, kill, restart, set};
use crate::lab::{Host, Lab, V3_5, V3_6, have, wait_until};
use crate::others::fixture::Cluster;

/// A certificate for `root` that is its own CA, as `/etc/etcd/own.crt`, `own.key` and `ca.crt`.
fn give_certificate(hosts: &[Host], name: &str) {
    let (key, mut wanted) = (KeyPair::generate().unwrap(), CertificateParams::new([name.to_owned()]).unwrap());
    wanted.distinguished_name.push(DnType::CommonName, "root");
    let certificate = wanted.self_signed(&key).unwrap().pem();
    for host in hosts {
        host.write("/etc/etcd/own.crt", &certificate);
        host.write("/etc/etcd/ca.crt", &certificate);
        host.write("/etc/etcd/own.key", key.serialize_pem());
    }
}

fn use_certificate(host: &Host, side: &str) {
    for (name, file) in [("CERT", "own.crt"), ("KEY", "own.key"), ("TRUSTED_CA", "ca.crt")] {
        set(host, &format!("{side}{name}_FILE"), &format!("/etc/etcd/{file}"));
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn members_that_cannot_connect_are_told_by_the_real_reason() {
    if !have(&[V3_5]) {
        return;
    }
    let cluster = Cluster::plain(2);
    let (lab, hosts) = (&cluster.lab, cluster.lab.hosts());
    cluster.etcd(1).put("kept", "yes");
    give_certificate(&hosts, "elsewhere.invalid");
    for host in &hosts {
        host.sh(&format!(
            "cp {SETTINGS} /root/plain; sed -i '/PEER_URLS\\|INITIAL_CLUSTER=/s/http:/https:/g' {SETTINGS}"
        ));
        use_certificate(host, "PEER_");
        host.sh(&format!("cp {SETTINGS} /root/tls"));
        restart(host);
    }
    lab.await_finding("peer-connection-fails");
    lab.cure("peer-connection-fails", |task| {
        assert!(task.contains("http"), "{task}");
        for host in &hosts {
            host.sh(&format!("cp /root/plain {SETTINGS}"));
            set(host, "ADVERTISE_CLIENT_URLS", "http://localhost:2379");
            restart(host);
        }
        assert_kept(&cluster);
    });
    lab.run("doctor").says("node1, node2 advertises only loopback");

    for host in &hosts {
        kill(host, "etcd");
        host.sh(&format!("cp /root/tls {SETTINGS}; rm -r /var/lib/etcd/member; systemctl start --no-block etcd"));
    }
    let finding = lab.await_finding("peer-connection-fails").to_string();
    assert!(finding.contains("IP SANs") && finding.contains("names the host in its peer URL"), "{finding}");
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_history_that_nothing_compacts_is_the_finding_and_a_lost_password_has_a_way_in() {
    if !have(&[V3_5]) {
        return;
    }
    let mut cluster = Cluster::plain(1);
    let (host, etcd) = (cluster.lab.host(1), cluster.etcd(1));
    set(&host, "AUTO_COMPACTION_RETENTION", "0");
    set(&host, "QUOTA_BACKEND_BYTES", "16777216");
    restart(&host);
    etcd.put("kept", "yes");
    host.sh("head -c 900000 /dev/zero | tr '\\0' x >/root/value; while etcdctl put state </root/value; do :; done");
    cluster.lab.run("status").exits(4).says("NOSPACE").says("nothing compacts").says("etcd_compaction_retention");
    cluster.lab.run("defrag --yes --allow-downtime").succeeds().says("nothing compacts");
    cluster.lab.run("doctor").says("--auto-compaction-retention=1");
    etcd.put("compact_rev_key", "1");
    cluster.lab.run("doctor").never_says("nothing compacts");

    etcd.etcdctl("user add root:forgotten");
    etcd.etcdctl("auth enable");
    cluster.lab.run("status").exits(4).says("A lost password");
    // The recipe in docs/access.md.
    give_certificate(std::slice::from_ref(&host), "127.0.0.1");
    host.sh(&format!("cp {SETTINGS} /root/before"));
    use_certificate(&host, "");
    set(&host, "CLIENT_CERT_AUTH", "true");
    set(&host, "LISTEN_CLIENT_URLS", &format!("http://{}:2379,http://127.0.0.1:2379,https://127.0.0.1:12379", host.ip));
    host.sh(&format!(
        "systemctl restart etcd; cd /etc/etcd
        echo known | etcdctl --endpoints https://127.0.0.1:12379 --cacert own.crt --cert own.crt --key own.key \
          user passwd root --interactive=false
        cp /root/before {SETTINGS}; systemctl restart etcd"
    ));
    cluster.lab.inventory.set("etcd_auth_user", "root").set("etcd_auth_password", "known");
    cluster.lab.run("status").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn http_goes_to_its_own_listener_and_etcdctl_ignores_the_hosts_api() {
    if !have(&[V3_5]) {
        return;
    }
    let mut lab = Lab::new(1);
    let (host, listener) = (lab.host(1), format!("https://{}:2382", lab.host(1).ip));
    lab.inventory.set("etcd_events_cluster_enabled", false).set("etcd_version", V3_5);
    lab.inventory.set("etcd_extra_vars", json!({"ETCD_LISTEN_CLIENT_HTTP_URLS": listener}));
    lab.inventory.set("etcd_auth", json!({"enabled": true}));
    lab.run("apply").succeeds();
    host.sh("ETCDCTL_API=2 etcdctl.sh put kept yes");
    lab.run("doctor --performance --seconds 1").says("node1").never_says("cannot");
    lab.run("monitoring --out watching").succeeds();
    let files = std::fs::read_dir(lab.home().join("watching")).unwrap().flatten();
    let texts: String = files.filter_map(|file| std::fs::read_to_string(file.path()).ok()).collect();
    assert!(texts.contains(&format!("{}:2382", host.ip)));

    lab.run("status").succeeds().says(&format!("advisory: {V3_5} lacks the fix")).says("is the first safe release");
    lab.run("doctor").says("a power cut just after a defragmentation").says("etcdform upgrade --to 3.5.");
    lab.run("downgrade --to 3.5.2 --allow-downtime --dry-run")
        .exits(3)
        .says("silently drop writes")
        .says("choose 3.5.23");
    lab.run(&format!("upgrade --to {V3_6} --allow-downtime --yes")).succeeds();
    wait_until("it is healthy", || lab.run("status").ok());
}
