//! Paths that are blocked or bad, and addresses that change.

use super::{Ward, nobody, on_both_versions};
use crate::certs_support::pem;
use crate::lab::{ETCD, Lab};
use crate::member_support::point_api_server;

on_both_versions!(each_bad_path_is_named, every_address_changes_at_once);

fn each_bad_path_is_named(version: &str) {
    let mut ward = Ward::new(Lab::new(4), version);
    ward.lab.inventory.members(&[1, 2, 3]).group("kube_control_plane", &[4]);
    ward.lab.converge("apply");
    let (lab, [first, second, third, client]) = (&ward.lab, [1, 2, 3, 4].map(|number| ward.lab.host(number)));
    ward.write(&first.member(ETCD));

    second.firewall(&format!("ip saddr {} tcp dport 2379 reject", client.ip));
    point_api_server(lab, 4, &[1, 2]);
    lab.run("member remove node1 --yes").exits(3).says("would leave the API server on node4 with no endpoint");
    client.sh("rm -r /etc/kubernetes");
    ward.cure("client-port-blocked", || lab.heal());

    lab.move_leader(ETCD, 2);
    third.firewall(&format!("ip saddr {} meta length ge 1400 drop", first.ip));
    ward.cure("large-packets-dropped", || lab.heal());
    third.firewall(&format!("ip saddr {} numgen inc mod 6 == 0 drop", first.ip));
    ward.cure("packet-loss", || lab.heal());

    let source = first.add_address(101);
    first.sh(&format!("ip route add {}/32 dev eth0 src {source}", third.ip));
    lab.unchanged_by(|| lab.run("restart --yes").exits(3).says(&format!("from {source}")).says("node3 will turn away"));
    ward.cure("source-address-not-in-certificate", nobody);
    let rejections = || third.member(ETCD).journal().matches("does not match any of DNSNames").count();
    let before = rejections();
    lab.perform("restart --limit node1");
    assert_eq!(rejections(), before);
}

fn every_address_changes_at_once(version: &str) {
    let mut ward = Ward::new(Lab::new(3), version);
    let hosts = ward.lab.hosts();
    let old: Vec<_> = hosts.iter().map(|host| host.add_address(100 + host.number)).collect();
    for (host, address) in hosts.iter().zip(&old) {
        ward.lab.inventory.set_on(host.number, "ip", address.to_string());
    }
    ward.lab.converge("apply");
    (0..3).for_each(|_| ward.write(&hosts[0].member(ETCD)));
    let (ca, id) = (hosts[0].read(&pem("ca")), hosts[0].member(ETCD).status().cluster_id);

    hosts.iter().for_each(|host| drop(host.sh("systemctl stop --no-block etcd")));
    for (host, address) in hosts.iter().zip(&old) {
        host.sh(&format!("systemctl stop etcd; ip address del {address}/24 dev eth0; systemctl start --no-block etcd"));
    }
    ward.lab.run("status").exits(4).says("correct `ip`");
    for host in &hosts {
        ward.lab.inventory.set_on(host.number, "ip", host.ip.to_string());
    }
    ward.lab.run("apply --allow-downtime").exits(3).says("etcdform recover");
    ward.cure("addresses-changed", nobody);
    assert_eq!((hosts[2].read(&pem("ca")), hosts[2].member(ETCD).status().cluster_id), (ca, id));
}
