//! What `apply` and `member replace` repair, and `member stop` and `member start`.

use crate::lab::{BOTH, CERT_DIR, ETCD, EVENTS, Lab, wait_until};
use crate::member_support::*;

#[test]
#[ignore = "needs root and test hosts"]
fn a_wiped_or_replaced_host_rejoins_the_same_cluster_as_a_new_member() {
    let mut lab = Lab::founded(3);
    let (first, second, third) = (lab.host(1), lab.host(2), lab.host(3));
    let ca = format!("{CERT_DIR}/ca.pem");
    let (cluster_ids, trusted) = (BOTH.map(|cluster| first.member(cluster).status().cluster_id), first.read(&ca));
    let (load, untouched) = (lab.load(), pids(&third));

    // Rebuilt on another address, so that only the records tie it to its old members.
    let wiped = own_ids(&first);
    first.reimage();
    lab.inventory.set_on(1, "ip", first.add_address(121).to_string());
    BOTH.into_iter().for_each(|cluster| second.member(cluster).put("/after", "the-cut"));
    lab.converge("apply");
    assert_eq!(BOTH.map(|cluster| first.member(cluster).status().cluster_id), cluster_ids);
    assert_eq!(first.read(&ca), trusted);
    assert!(wiped.iter().all(|id| !ids(&third).contains(id)));

    let replaced = own_ids(&second);
    lab.converge("member replace node2");
    assert!(replaced.iter().all(|id| !ids(&third).contains(id)));
    assert_eq!(BOTH.map(|cluster| copies_set_aside(&second.member(cluster))), [1, 1]);
    lab.assert_healthy();

    second.power_off();
    BOTH.into_iter().for_each(|cluster| third.member(cluster).put("/after", "another-cut"));
    lab.run("member remove node3 --yes").exits(3).says("repair or remove node2 first");
    lab.run("member replace node2 --yes").exits(1).says("still holds the CA key").says("can join again only once");
    assert_eq!(ids(&third).len(), 4);
    second.boot();
    lab.run("apply").succeeds();
    load.finish();
    lab.assert_healthy();
    assert_eq!(pids(&third), untouched);
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_joiner_that_cannot_start_or_a_leftover_learner_never_blocks_the_cluster() {
    let mut lab = Lab::new(2);
    lab.inventory.members(&[1]);
    lab.converge("apply");
    let (first, joiner) = (lab.host(1), lab.host(2));
    let (load, alone) = (lab.load(), ids(&first));
    lab.inventory.members(&[1, 2]);

    joiner.start_unit("squatter", "systemd-socket-activate -l 2379 sleep 600");
    wait_until("the port is taken", || joiner.sh("ss -Hltn").contains(":2379"));
    lab.run("apply").exits(3).says("port 2379");
    joiner.sh("systemctl stop squatter");
    joiner.firewall("tcp dport 2382 reject with tcp reset");
    lab.run("apply").exits(3).says("2382");
    joiner.clear_firewall();

    lab.inventory.set_on(2, "etcd_tls_cipher_suites", vec!["TLS_NO_SUCH_SUITE"]);
    lab.run("apply").exits(1).says("it was withdrawn");
    assert_eq!(ids(&first), alone);
    assert_eq!(BOTH.map(|cluster| joiner.member(cluster).property("UnitFileState")), ["disabled"; 2]);
    load.wait_for_writes();

    lab.inventory.unset_on(2, "etcd_tls_cipher_suites");
    for cluster in BOTH {
        first.member(cluster).etcdctl(&format!("member add abandoned --learner --peer-urls https://{}:9", first.ip));
    }
    lab.converge("apply");
    load.finish();
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_member_follows_its_new_address_without_stranding_an_api_server() {
    let mut lab = Lab::new(3);
    lab.inventory.group("kube_control_plane", &[1]);
    lab.converge("apply");
    let (first, moved) = (lab.host(1), lab.host(2));
    let (load, before, address) = (lab.load(), ids(&first), moved.add_address(122));

    point_api_server(&lab, 1, &[2]);
    lab.inventory.set_on(2, "ip", address.to_string());
    lab.run("apply").exits(3).says("would leave the API server on node1 with no endpoint");
    point_api_server(&lab, 1, &[1, 2]);
    let outcome = lab.converge("apply");
    assert_eq!(outcome.hosts_that_did("restart"), ["node2", "node2"]);
    lab.run("status").exits(4).says("lists endpoints that are not members").says(&format!("{}:2379", moved.ip));

    // While it is held, `apply` can only write its files.
    lab.perform("member stop node3");
    let addresses = [(2, address), (3, lab.host(3).add_address(123))];
    lab.inventory.set_on(3, "ip", addresses[1].1.to_string());
    lab.perform("apply");
    lab.converge("member start node3");

    load.finish();
    // etcdctl goes to the advertised address, and checks the certificate against it.
    lab.assert_healthy();
    assert_eq!(ids(&first), before);
    for (cluster, (host, address)) in BOTH.into_iter().flat_map(|cluster| addresses.map(|moved| (cluster, moved))) {
        let member = lab.host(host).member(cluster);
        let listed = first.member(cluster).list().into_iter().find(|listed| listed.id == member.status().member_id);
        assert_eq!(listed.unwrap().peer_urls, [format!("https://{address}:{}", cluster.peer_port)]);
        assert_eq!(member.client_url(), format!("https://{address}:{}", cluster.client_port));
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn stopped_members_stay_down_until_they_are_started() {
    let mut lab = Lab::founded(3);
    let (first, held) = (lab.host(1), lab.host(2));
    BOTH.into_iter().for_each(|cluster| lab.move_leader(cluster, 2));
    let (load, before) = (lab.load(), ids(&first));

    lab.perform("member stop node2");
    assert!(lab.perform("member stop node2").done().is_empty());
    held.reboot();
    assert!(lab.converge("apply").says("node2 is held down").done().is_empty());
    for line in ["member stop node3", "member remove node3 --yes", "restart"] {
        lab.run(line).exits(3).says("quorum").says("run `etcdform member start node2`");
    }
    lab.run("status --wait 1").exits(4).says("etcd-events on node2: held");
    assert_eq!(pids(&held), [None, None]);

    let waiting = lab.spawn("status --wait");
    lab.converge("member start node2");
    waiting.finish().succeeds();
    load.finish();
    assert_eq!(ids(&held), before);
    assert_eq!(BOTH.map(|cluster| held.member(cluster).property("UnitFileState")), ["enabled"; 2]);

    // Its members are back before its SSH server is.
    held.sh("systemctl stop ssh");
    lab.run("status --wait 1").exits(4).says("node2: no answer over SSH");
    let waiting = lab.spawn("status --wait");
    held.sh("systemctl start ssh");
    waiting.finish().succeeds();

    // The disk does not come back from maintenance.
    lab.perform("member stop node2 --cluster etcd-events");
    held.sh("rm -r /var/lib/etcd-events/member");
    lab.run("member start node2").exits(3).says("member replace node2");
    lab.converge("member replace node2 --cluster etcd-events");
    assert_eq!(held.member(EVENTS).property("UnitFileState"), "enabled");

    // A full stop, from which the first to start has no quorum to wait for.
    lab.inventory.set("etcd_events_cluster_setup", false);
    for host in 1..=3 {
        lab.run(&format!("member stop node{host} --allow-downtime")).succeeds();
    }
    assert!(lab.members(ETCD).iter().all(|member| member.pid().is_none()));
    lab.run("member start node1").succeeds().says("once a majority");
    lab.run("member start node2").succeeds();
    lab.run("member start node3").succeeds();
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_a_replacement_killed_at_any_step_is_finished_by_the_next() {
    let lab = Lab::founded(3);
    let load = lab.load();
    for line in
        ["remove etcd: removed", "remove etcd-events done", "added as learner", "join etcd: started", "promoted"]
    {
        let replaced = own_ids(&lab.host(3));
        lab.spawn("member replace node3 --yes").kill_at_line(line);
        lab.run("member replace node3 --yes").succeeds();
        lab.run("plan --exit-code").succeeds();
        lab.assert_healthy();
        assert!(replaced.iter().all(|id| !ids(&lab.host(1)).contains(id)), "{line}");
    }
    load.finish();
}
