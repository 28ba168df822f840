//! `apply` on blank hosts, and what it leaves there.

use crate::lab::{BOTH, CERT_DIR, Cluster, ETCD, EVENTS, Host, Lab, have, wait_until};

/// Three members, and `node4` as a control-plane host.
fn lab_with_client() -> Lab {
    let mut lab = Lab::new(4);
    lab.inventory.members(&[1, 2, 3]).group("kube_control_plane", &[4]);
    lab
}

#[test]
#[ignore = "needs root and test hosts"]
fn previews_and_a_second_apply_change_nothing() {
    let mut lab = lab_with_client();
    lab.unchanged_by(|| {
        assert!(!lab.run("apply --dry-run --json").succeeds().planned().is_empty());
        lab.run("plan --diff --exit-code").exits(4);
        lab.run("status").exits(4);
    });

    lab.converge("apply");
    lab.assert_healthy();
    let names = |cluster| lab.host(1).member(cluster).list().into_iter().map(|m| m.name).collect::<Vec<_>>();
    assert_eq!(names(ETCD), ["etcd1", "etcd2", "etcd3"]);
    assert_eq!(names(EVENTS), ["etcd1-events", "etcd2-events", "etcd3-events"]);

    lab.unchanged_by(|| {
        assert_eq!(lab.converge("apply").done(), []);
        assert_status_matches_etcdctl(&lab);
    });

    lab.inventory.set("etcd_max_wals", 7).set("etcd_cert_alt_names", vec!["etcd.lab.example"]);
    lab.unchanged_by(|| {
        lab.run("plan --diff --exit-code").exits(4).says("ETCD_MAX_WALS");
        for command in ["apply", "restart"] {
            assert!(!lab.run(&format!("{command} --dry-run --json")).succeeds().planned().is_empty());
        }
    });

    let digest = lab.run("plan --json").succeeds().json()["digest"].as_str().unwrap().to_owned();
    lab.inventory.set("etcd_max_wals", 8);
    lab.unchanged_by(|| lab.run(&format!("apply --expect-plan {digest}")).exits(3));
    lab.inventory.set("etcd_max_wals", 7);
    lab.converge(&format!("apply --expect-plan {digest}"));
}

fn assert_status_matches_etcdctl(lab: &Lab) {
    let status = lab.run("status --json").succeeds().json();
    assert_eq!(status["healthy"], true);
    for (index, cluster) in BOTH.into_iter().enumerate() {
        let shown = &status["clusters"][index];
        assert_eq!(shown["name"], cluster.name);
        assert_eq!(shown["failures_tolerated"], 1);
        for (index, member) in lab.members(cluster).iter().enumerate() {
            let real = member.status();
            assert_eq!(shown["id"], format!("{:x}", real.cluster_id));
            assert_eq!(shown["members"][index]["host"], member.host.name);
            assert_eq!(shown["members"][index]["version"], real.version);
            assert_eq!(shown["members"][index]["ready"], true);
        }
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn every_host_gets_the_same_owners_and_modes_and_only_its_own_keys() {
    let mut lab = lab_with_client();
    for host in lab.hosts() {
        host.sh("groupadd readers; useradd --groups readers insider; useradd outsider");
    }
    lab.inventory.set("etcd_cert_group", "readers");
    let assert_files = |lab: &Lab| {
        (1..=3).for_each(|number| assert_member_files(&lab.host(number)));
        assert_certificates(&lab.host(4), &[("node", "root:readers 640")], &[]);
        assert!(!lab.host(4).exists("/etc/etcd.env"));
    };

    lab.converge("apply");
    assert_files(&lab);
    for member in lab.all_members() {
        let process = member.host.read(&format!("/proc/{}/status", member.pid().unwrap()));
        assert!(process.contains(&format!("Uid:\t{}\t", member.host.sh("id -u etcd"))), "{process}");
        assert!(process.contains("NoNewPrivs:\t1") && process.contains("CapBnd:\t0000000000000000"), "{process}");
        assert_eq!(member.property("ProtectSystem"), "strict");
    }
    assert_eq!(lab.host(2).sh("etcdctl.sh put greeting hello"), "OK");
    let without_certificate = format!("etcdctl --cacert {CERT_DIR}/ca.pem --command-timeout 1s get greeting");
    let url = lab.host(2).member(ETCD).client_url();
    assert!(!lab.host(2).try_sh(&format!("{without_certificate} --endpoints {url}")).ok());

    lab.converge("restart");
    assert_files(&lab);

    let pids = lab.pids();
    lab.host(1).sh(&format!("cd {CERT_DIR}; chmod 644 ca-key.pem member-node1-key.pem; chgrp root ca.pem"));
    lab.host(4).sh(&format!("chown outsider {CERT_DIR}/node-node4-key.pem"));
    lab.converge("apply");
    assert_files(&lab);
    assert_eq!(lab.pids(), pids);
}

fn assert_member_files(host: &Host) {
    assert_certificates(host, &[("member", "etcd:root 640"), ("admin", "etcd:root 640")], &["ca-key.pem"]);
    assert_eq!(host.permissions(&format!("{CERT_DIR}/ca-key.pem")), "root:root 600");
    assert_eq!(host.permissions("/var/lib/etcdform"), "root:root 700");
    for Cluster { name, .. } in BOTH {
        assert_eq!(host.sh(&format!("stat -c '%U %a' /etc/{name}.env /var/lib/{name}")), "root 640\netcd 700");
        assert_eq!(host.permissions(&format!("/etc/systemd/system/{name}.service")), "root:root 644");
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_member_that_reads_its_key_through_the_clients_group_is_moved_off_it() {
    let mut lab = Lab::new(1);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.inventory.set("etcd_cert_group", "readers").set("etcd_service_user", "runner");
    lab.converge("apply");
    let (host, key) = (lab.host(1), format!("{CERT_DIR}/member-node1-key.pem"));
    host.sh(&format!(
        "chgrp readers {CERT_DIR}/*-node1-key.pem
         sed -i 's/^SupplementaryGroups=.*/SupplementaryGroups=readers/' /etc/systemd/system/etcd.service
         systemctl daemon-reload; systemctl stop etcd"
    ));
    lab.run("certs rotate").exits(1).says("member-node1.pem done").says("no quorum");
    host.member(ETCD).systemctl("start");
    lab.assert_healthy();
    lab.run("certs rotate").succeeds();
    assert_eq!(host.permissions(&key), "etcd:readers 640");
    assert_eq!(host.permissions(&format!("{CERT_DIR}/admin-node1-key.pem")), "etcd:root 640");

    assert_eq!(lab.converge("apply --allow-downtime").hosts_that_did("restart"), ["node1"]);
    assert_eq!(host.permissions(&key), "etcd:root 640");
    lab.assert_healthy();
}

fn assert_certificates(host: &Host, pairs: &[(&str, &str)], other_keys: &[&str]) {
    let can_read = |user: &str, file: &str| host.try_sh(&format!("runuser -u {user} -- cat {CERT_DIR}/{file}")).ok();
    assert_eq!(host.sh(&format!("stat -c '%U %a' {CERT_DIR}")), "root 755");
    assert_eq!(host.permissions(&format!("{CERT_DIR}/ca.pem")), "root:readers 644");
    let mut keys: Vec<_> = other_keys.iter().map(|&key| key.to_owned()).collect();
    for (role, key_permissions) in pairs {
        let key = format!("{role}-{}-key.pem", host.name);
        assert_eq!(host.permissions(&format!("{CERT_DIR}/{role}-{}.pem", host.name)), "root:readers 644");
        assert_eq!(host.permissions(&format!("{CERT_DIR}/{key}")), *key_permissions, "{key}");
        assert_eq!([can_read("insider", &key), can_read("outsider", &key)], [*role == "node", false], "{key}");
        keys.push(key);
    }
    keys.sort();
    let found = host.sh("grep -rl 'PRIVATE KEY' /etc/ssl/etcd /var/lib/etcdform /tmp | xargs -n1 basename | sort");
    assert_eq!(found, keys.join("\n"));
}

#[test]
#[ignore = "needs root and test hosts"]
fn an_api_server_stores_objects_in_one_cluster_and_events_in_the_other() {
    if !have(&["kubernetes"]) {
        return;
    }
    let lab = lab_with_client();
    lab.converge("apply");
    let api = lab.api_server(4);

    api.kubectl("create configmap kept");
    let event = r#"{"apiVersion": "v1", "kind": "Event", "metadata": {"name": "seen"},
                    "involvedObject": {"namespace": "default"}}"#;
    api.host.write("/root/event.json", event);
    api.kubectl("create --filename /root/event.json");

    let holds = |cluster, key| !lab.host(1).member(cluster).etcdctl(&format!("get --keys-only {key}")).is_empty();
    for (key, home) in [("/registry/configmaps/default/kept", ETCD), ("/registry/events/default/seen", EVENTS)] {
        assert_eq!(BOTH.map(|cluster| holds(cluster, key)), BOTH.map(|cluster| cluster == home), "{key}");
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn clusters_return_after_a_power_cut_but_are_not_founded_twice() {
    let lab = lab_with_client();
    lab.converge("apply");
    BOTH.into_iter().for_each(|cluster| lab.host(1).member(cluster).put("before", "the-cut"));
    let old_id = lab.host(1).member(ETCD).status().cluster_id;

    lab.power_off(&[1, 2, 3, 4]);
    lab.boot(&[3]);
    lab.boot(&[1, 2, 4]);
    lab.assert_healthy();
    lab.all_members().iter().for_each(|member| assert_eq!(member.get("before"), "the-cut"));
    lab.run("plan --exit-code").succeeds();

    lab.reimage(&[1, 2, 3]);
    lab.unchanged_by(|| lab.run("apply").exits(3).says("node4").says("restore").says("--new-cluster"));

    lab.converge("apply --new-cluster");
    lab.assert_healthy();
    assert_ne!(lab.host(1).member(ETCD).status().cluster_id, old_id);
    let ca = format!("{CERT_DIR}/ca.pem");
    assert_eq!(lab.host(4).read(&ca), lab.host(1).read(&ca));
}

fn a_failed_founder_is_reported_and_completed(cluster: Cluster, variable: &str) {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_events_tls_cipher_suites", Vec::<String>::new());
    lab.inventory.set_on(3, variable, vec!["TLS_NO_SUCH_CIPHER"]);

    lab.run("apply").exits(1).says("node3").says(cluster.name).says("unexpected TLS cipher suite");
    let ca = lab.host(1).read(&format!("{CERT_DIR}/ca.pem"));
    lab.host(1).member(cluster).put("early", "write");

    lab.inventory.unset_on(3, variable);
    lab.converge("apply");
    lab.assert_healthy();
    assert_eq!(lab.host(3).member(cluster).get("early"), "write");
    assert_eq!(lab.host(3).read(&format!("{CERT_DIR}/ca.pem")), ca);
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_founder_that_fails_is_shown_with_its_log_and_the_next_run_completes_the_cluster() {
    a_failed_founder_is_reported_and_completed(ETCD, "etcd_tls_cipher_suites");
}

#[test]
#[ignore = "needs root and test hosts"]
fn an_events_founder_that_fails_is_shown_with_its_log_and_the_next_run_completes_the_cluster() {
    a_failed_founder_is_reported_and_completed(EVENTS, "etcd_events_tls_cipher_suites");
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_founding_that_is_killed_is_resumed() {
    let lab = Lab::new(3);
    let ca = format!("{CERT_DIR}/ca.pem");
    lab.spawn("apply").kill_when("a host has the CA", || lab.hosts().iter().any(|host| host.path(&ca).exists()));
    lab.spawn("apply").kill_at_line(r"\bfound etcd");

    lab.converge("apply");
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn events_are_turned_on_later_without_restarting_etcd() {
    let mut lab = Lab::new(3);
    lab.inventory.unset("etcd_events_cluster_enabled");
    lab.converge("apply");
    assert!(!lab.host(1).exists("/etc/etcd-events.env"));
    let pids = lab.pids();

    lab.inventory.set("etcd_events_cluster_enabled", true).set("etcd_metrics_port", EVENTS.peer_port);
    lab.unchanged_by(|| lab.run("apply").exits(2).says("2382").says("inventory.yml:"));

    lab.inventory.unset("etcd_metrics_port");
    lab.converge("apply");
    lab.assert_healthy();
    assert_eq!(lab.pids()[..3], pids);
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_member_that_dies_of_a_stopped_journal_is_started_again() {
    let lab = Lab::founded(1);
    let member = lab.host(1).member(ETCD);
    let before = member.pid();
    member.host.sh("systemctl stop 'systemd-journald*'; systemctl start systemd-journald");
    // It logs a defragmentation.
    member.try_etcdctl("defrag");
    wait_until("it runs again", || member.pid().is_some_and(|pid| Some(pid) != before));
    lab.assert_healthy();
}
