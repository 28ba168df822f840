//! Members whose addresses are not simply the one that SSH uses.

use std::process::Command;

use crate::lab::{CERT_DIR, ETCD, EVENTS, Host, Lab, Outcome};

#[track_caller]
fn assert_certificate_covers(host: &Host, option: &str, address: impl ToString) {
    let mut openssl = Command::new("openssl");
    openssl.args(["x509", "-noout", option, &address.to_string(), "-in"]);
    Outcome::of(openssl.arg(host.path(&format!("{CERT_DIR}/member-{}.pem", host.name)))).says("does match");
}

/// Asserts what each member advertises, given the host part of its URLs.
#[track_caller]
fn assert_advertised(lab: &Lab, addresses: &[String]) {
    for cluster in [ETCD, EVENTS] {
        for (listed, address) in lab.host(1).member(cluster).list().iter().zip(addresses) {
            assert_eq!(listed.peer_urls, [format!("https://{address}:{}", cluster.peer_port)]);
            assert_eq!(listed.client_urls, [format!("https://{address}:{}", cluster.client_port)]);
        }
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn listen_advertised_and_ssh_addresses_can_all_differ() {
    let mut lab = Lab::new(3);
    let mut addresses = Vec::new();
    for host in lab.hosts() {
        let (listen, advertised) = (host.add_address(100 + host.number), host.add_address(200 + host.number));
        // As with a floating address. Connections to peers still leave from the SSH address.
        let forward = format!("ip daddr {advertised} dnat to {listen}");
        host.sh(&format!(
            "nft 'table ip nat {{ chain from_others {{ type nat hook prerouting priority -100; {forward}; }}; \
             chain from_here {{ type nat hook output priority -100; {forward}; }}; }}'"
        ));
        lab.inventory.set_on(host.number, "ip", listen.to_string());
        lab.inventory.set_on(host.number, "access_ip", advertised.to_string());
        addresses.push((listen, advertised));
    }

    lab.converge("apply");

    lab.assert_healthy();
    assert_advertised(&lab, &addresses.iter().map(|(_, advertised)| advertised.to_string()).collect::<Vec<_>>());
    for (host, (listen, advertised)) in lab.hosts().iter().zip(addresses) {
        let sockets = host.sh("ss -Hltn");
        assert!(sockets.contains(&format!("{listen}:2380")) && !sockets.contains(&format!("{}:23", host.ip)));
        for address in [listen, advertised, host.ip] {
            assert_certificate_covers(host, "-checkip", address);
        }
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn members_can_advertise_dns_names() {
    let mut lab = Lab::new(3);
    let names: Vec<_> = lab.hosts().iter().map(|host| format!("{}.lab.example", host.name)).collect();
    for (host, name) in lab.hosts().iter().zip(&names) {
        lab.add_name(name, host.ip);
        for variable in ["etcd_access_address", "etcd_events_access_address"] {
            lab.inventory.set_on(host.number, variable, name.as_str());
        }
    }

    lab.inventory.members(&[1, 2]);
    lab.converge("apply");
    lab.inventory.members(&[1, 2, 3]);
    lab.converge("apply");

    lab.assert_healthy();
    assert_advertised(&lab, &names);
    lab.hosts().iter().zip(&names).for_each(|(host, name)| assert_certificate_covers(host, "-checkhost", name));
}

#[test]
#[ignore = "needs root and test hosts"]
fn hosts_can_have_ipv6_only() {
    let mut lab = Lab::new(3);
    lab.inventory.set("ipv4_stack", false).set("ipv6_stack", true);
    let addresses: Vec<_> = lab.hosts().iter().map(Host::add_ipv6).collect();
    for (host, address) in lab.hosts().iter().zip(&addresses) {
        host.sh("ip -4 address flush dev eth0");
        lab.inventory.set_on(host.number, "ansible_host", address.to_string());
    }
    // The third is left to find its own.
    lab.inventory.set_on(1, "ip6", addresses[0].to_string()).set_on(2, "ip6", addresses[1].to_string());

    lab.converge("apply");

    lab.assert_healthy();
    assert_advertised(&lab, &addresses.iter().map(|address| format!("[{address}]")).collect::<Vec<_>>());
    lab.hosts().iter().zip(&addresses).for_each(|(host, address)| assert_certificate_covers(host, "-checkip", address));
    assert_eq!(lab.host(3).sh("etcdctl.sh put greeting hello"), "OK");
}
