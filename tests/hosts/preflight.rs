//! Mistakes that are caught before they reach a running member.

use std::fs;

use crate::lab::{BOTH, ETCD, EVENTS, Lab, have, wait_until};

#[test]
#[ignore = "needs root and test hosts"]
fn a_bad_certificate_address_is_reported_with_its_line_before_connecting() {
    let mut lab = Lab::new(1);
    lab.inventory.set("etcd_cert_alt_ips", vec!["192.0.2.0/24"]).set("etcd_cert_alt_names", vec!["no such name"]);
    let host = lab.host(1);
    host.firewall("tcp dport 22 counter");
    let contacted = || !host.sh("nft list ruleset").contains("packets 0 ");

    let outcome = lab.run("apply").exits(2).says("192.0.2.0/24").says("no such name");

    let inventory = lab.inventory.to_yaml();
    for variable in ["etcd_cert_alt_ips", "etcd_cert_alt_names"] {
        let line = 1 + inventory.lines().position(|line| line.contains(variable)).unwrap();
        outcome.clone().says(&format!("inventory.yml:{line}"));
    }
    assert!(!contacted());

    lab.inventory.unset("etcd_cert_alt_ips").unset("etcd_cert_alt_names");
    lab.run("plan").succeeds();
    assert!(contacted());
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_taken_port_or_a_foreign_address_is_refused_before_anything_is_written() {
    let mut lab = Lab::new(2);
    let host = lab.host(2);
    host.start_unit("squatter", &format!("systemd-socket-activate --listen {} /bin/true", EVENTS.client_port));
    wait_until("the port is taken", || host.sh("ss -Hltn").contains(":2383"));
    lab.unchanged_by(|| lab.run("apply").exits(3).says("node2").says("2383"));

    host.sh("systemctl stop squatter");
    let foreign = lab.gateway().to_string();
    lab.inventory.set_on(2, "ip", foreign.as_str());
    lab.unchanged_by(|| lab.run("apply").exits(3).says("node2").says(&foreign));
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_blocked_peer_port_is_named_before_founding_or_joining() {
    let mut lab = Lab::new(3);
    lab.inventory.members(&[1, 2]);
    let assert_stopped_by = |lab: &Lab, host: u8, port: u16| {
        lab.run("apply").exits(3).says(&format!("node{host}")).says(&port.to_string()).says("firewall");
    };

    lab.host(2).block_port(EVENTS.peer_port);
    assert_stopped_by(&lab, 2, EVENTS.peer_port);
    assert_eq!(lab.pids(), [None; 4]);
    lab.heal();
    lab.converge("apply");

    lab.inventory.members(&[1, 2, 3]);
    lab.host(3).firewall(&format!("tcp dport {} reject with tcp reset", ETCD.peer_port));
    assert_stopped_by(&lab, 3, ETCD.peer_port);
    BOTH.into_iter().for_each(|cluster| assert_eq!(lab.host(1).member(cluster).list().len(), 2));
    lab.heal();
    lab.converge("apply");
    lab.assert_healthy();
}

fn a_broken_unit_is_never_installed(image: &str) {
    let lab = Lab::with_image(1, image);
    lab.run("playbook export edited").succeeds();
    let templates = fs::read_dir(lab.home().join("edited/templates")).unwrap().map(|entry| entry.unwrap().path());
    let template = templates.into_iter().find(|path| path.ends_with("etcd.service.j2")).unwrap();
    let sound = fs::read_to_string(&template).unwrap();
    let apply_with = |mistake: &str| {
        fs::write(&template, sound.replace("[Service]", &format!("[Service]\n{mistake}"))).unwrap();
        lab.run("apply --allow-downtime --playbook-dir edited").exits(1).says(".service")
    };

    apply_with("NoSuchKey=1").says("NoSuchKey");
    assert_eq!(lab.host(1).sh("find /etc/systemd -name '*etcd*'"), "");

    lab.converge("apply");
    let (units, pids) = (lab.fingerprint().only("/etc/systemd"), lab.pids());
    for mistake in ["a line without a value", "Restart=sometimes", "[Broken"] {
        apply_with(mistake);
        units.assert_same(&lab.fingerprint().only("/etc/systemd"));
        assert_eq!(lab.pids(), pids);
    }
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_broken_unit_is_never_installed_under_systemd_252() {
    a_broken_unit_is_never_installed("debian12");
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_broken_unit_is_never_installed_under_systemd_247() {
    if have(&["debian11"]) {
        a_broken_unit_is_never_installed("debian11");
    }
}
