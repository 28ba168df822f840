//! `member remove`, `apply --prune`, moving to new hosts, and `reset`.

use crate::lab::{BOTH, CERT_DIR, ETCD, Lab};
use crate::member_support::*;

#[test]
#[ignore = "needs root and test hosts"]
fn removal_takes_only_the_named_host_down_to_the_last_member() {
    let mut lab = Lab::new(3);
    let (first, second, third) = (lab.host(1), lab.host(2), lab.host(3));
    let longer = second.add_address(111).to_string();
    assert!(longer.starts_with(&first.ip.to_string()));
    lab.inventory.set_on(2, "ip", longer);
    lab.converge("apply");
    BOTH.into_iter().for_each(|cluster| lab.move_leader(cluster, 1));
    lab.unchanged_by(|| {
        lab.run("member remove node1").exits(2).says("--yes");
        lab.run("member remove etcd1 --yes").exits(2).says("did you mean node1?");
        lab.run("member remove node1 --yes --limit node2").exits(2).says("leaves out node1");
    });

    let (load, old_ids, others) = (lab.load(), own_ids(&first), [pids(&second), pids(&third)]);
    lab.perform("member remove node1").says("still in the inventory");
    load.finish();
    assert_retired(&first);
    assert_eq!([pids(&second), pids(&third)], others);
    assert_eq!(ids(&second).len(), 4);
    assert!(old_ids.iter().all(|id| !ids(&second).contains(id)));
    for cluster in BOTH {
        assert!(first.member(cluster).journal().contains("leadership transfer finished"), "{cluster:?}");
    }
    lab.unchanged_by(|| lab.run("member remove node1 --yes").succeeds());

    first.reimage();
    lab.converge("apply");
    lab.assert_healthy();

    // Gone from the inventory altogether, so only the records say where it is.
    lab.inventory.members(&[1, 2]);
    lab.run("apply").succeeds().says("`etcdform apply --prune` removes them");
    lab.perform("member remove node3 --cluster etcd-events");
    assert_eq!((ids(&first).len(), pids(&third)[0]), (5, others[1][0]));
    assert!(third.exists(&format!("{CERT_DIR}/member-node3-key.pem")));
    lab.converge("apply --prune").never_says("could not be cleared up");
    assert_retired(&third);
    lab.run("member remove node3 --yes").succeeds().says("No changes");

    lab.inventory.members(&[1]);
    lab.converge("member remove node2");
    assert_retired(&second);
    lab.unchanged_by(|| lab.run("member remove node1 --yes").exits(3).says("is the last member"));
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_dead_first_host_is_swapped_for_a_new_one_under_an_unused_name() {
    let mut lab = Lab::founded(3);
    lab.add_hosts(1);
    lab.inventory.members(&[3, 1, 2]);
    lab.run("plan --exit-code").succeeds();

    let load = lab.load();
    lab.power_off(&[1]);
    lab.inventory.members(&[4, 2, 3]).set_on(4, "etcd_member_name", "etcd2");
    BOTH.into_iter().for_each(|cluster| lab.host(2).member(cluster).put("/after", "the-cut"));
    lab.run("apply --prune --yes").exits(2).says("cannot be named etcd2");
    lab.inventory.unset_on(4, "etcd_member_name");
    lab.run("apply").exits(3).says("`etcdform apply --prune` removes it first");
    assert!(!lab.host(4).exists(CERT_DIR));

    lab.converge("apply --prune").says("still holds the CA key").says("certs rotate --ca");
    load.finish();
    lab.assert_healthy();
    let names: Vec<String> = lab.host(4).member(ETCD).list().into_iter().map(|member| member.name).collect();
    assert_eq!(names, ["etcd2", "etcd3", "etcd4"]);

    // The old host returns, and can still be cleared up once any group lists it.
    lab.boot(&[1]);
    lab.inventory.group("spare", &[1]);
    lab.converge("member remove node1");
    assert_retired(&lab.host(1));
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_name_that_changes_hands_never_costs_a_live_member() {
    let mut lab = Lab::new(4);
    lab.inventory.members(&[1, 2, 3]).set("etcd_member_name", "{{ inventory_hostname }}");
    lab.converge("apply");
    let before = ids(&lab.host(1));

    // The same machine under another name.
    lab.inventory.members(&[1, 7, 3]);
    lab.inventory.set_on(7, "ansible_host", lab.host(2).ip.to_string());
    assert!(lab.perform("apply --prune").hosts_that_did("halt").is_empty());
    // The keys under its old name were in use until its restart.
    lab.converge("apply --prune-keys");
    assert_eq!(ids(&lab.host(2)), before);

    // Another machine under the same name, which is also that of the member that it replaces.
    lab.inventory.set_on(3, "ansible_host", lab.host(4).ip.to_string());
    let replaced = own_ids(&lab.host(3));
    lab.converge("apply --prune").says(&format!("{} could not be cleared up", lab.host(3).ip));
    assert!(pids(&lab.host(4)).iter().all(Option::is_some));
    assert!(replaced.iter().all(|id| !ids(&lab.host(1)).contains(id)));
    for cluster in BOTH {
        let url = format!("https://{}:{}", lab.host(4).ip, cluster.peer_port);
        let listed = lab.host(1).member(cluster).list();
        assert!(listed.len() == 3 && listed.iter().any(|member| member.peer_urls == [&*url] && !member.learner));
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn swapping_every_host_is_refused_with_steps_that_strand_no_api_server() {
    let mut lab = Lab::new(4);
    lab.inventory.members(&[1]).group("kube_control_plane", &[4]);
    lab.converge("apply");
    point_api_server(&lab, 4, &[1]);
    let old = lab.host(1).member(ETCD);
    old.put("/kept", "yes");
    let cluster_id = old.status().cluster_id;

    lab.inventory.members(&[2, 3]);
    let before = lab.fingerprint();
    lab.run("apply").exits(3).says("list both old and new");
    lab.inventory.group("kube_control_plane", &[]);
    lab.run("apply --prune --yes").exits(3).says("list both old and new");
    before.assert_same(&lab.fingerprint());

    lab.inventory.members(&[1, 2]).group("kube_control_plane", &[4]);
    lab.converge("apply");
    lab.inventory.members(&[2, 3]);
    lab.run("apply --prune --yes").exits(3).says("would leave the API server on node4 with no endpoint");
    lab.run("member remove node1 --yes").exits(3).says("would leave the API server on node4 with no endpoint");

    point_api_server(&lab, 4, &[1, 2]);
    lab.power_off(&[3]);
    lab.run("apply --prune --yes").exits(1).says("keeps node1 until node3 can join");
    assert_eq!(ids(&lab.host(1)).len(), 4);
    lab.boot(&[3]);
    lab.converge("apply --prune");
    lab.assert_healthy();
    assert_retired(&lab.host(1));
    let new = lab.host(3).member(ETCD);
    assert_eq!((new.status().cluster_id, new.get("/kept")), (cluster_id, "yes".to_owned()));

    lab.run("status").exits(4).says("lists endpoints that are not members").says(&old.client_url());
    point_api_server(&lab, 4, &[2, 3]);
    lab.run("status").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_reset_keeps_the_data_unless_purged_and_lets_apply_start_afresh() {
    let mut lab = Lab::new(3);
    lab.inventory.members(&[1, 2]).group("etcd_clients", &[3]);
    lab.converge("apply");
    let first = lab.host(1);
    BOTH.into_iter().for_each(|cluster| first.member(cluster).put("/old", "yes"));
    first.write("/var/lib/etcd/notes", "the site's own");
    lab.unchanged_by(|| {
        lab.run("reset --dry-run").succeeds().says("/etc/etcd-events.env").says("/var/lib/etcd");
        lab.run("reset").exits(2).says("--yes");
        lab.run("reset --yes --limit node1").exits(3).says("member remove");
        lab.run("reset --yes -e etcd_cluster_setup=false").exits(2).says("etcd_cluster_setup");
    });

    let main = pids(&first)[0];
    lab.perform("reset --cluster etcd-events");
    assert_eq!(pids(&first), [main, None]);
    lab.converge("apply");
    assert_eq!(BOTH.map(|cluster| first.member(cluster).get("/old")), ["yes", ""]);

    let watchers = lab.load();
    lab.perform("reset");
    drop(watchers);
    for host in [lab.host(1), lab.host(2)] {
        assert_retired(&host);
        assert_eq!(host.sh("find /usr/local/bin -name 'etcd*'; systemctl list-units --all --no-legend 'etcd*'"), "");
    }
    assert!(private_keys(&lab.host(3)).is_empty());
    assert!(lab.hosts().iter().all(|host| !host.exists("/var/lib/etcdform")));
    assert_ne!(first.sh("find /var/backups/etcdform -name 'etcd_*.db'"), "");
    lab.unchanged_by(|| lab.run("reset --yes").succeeds());

    lab.converge("apply");
    assert_eq!(first.member(ETCD).get("/old"), "");
    lab.perform("reset --purge");
    assert_eq!(first.sh("ls /var/lib/etcd"), "notes");
    assert_eq!(lab.host(2).sh("find /var/lib -maxdepth 1 -name 'etcd*'"), "");
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_a_removal_killed_at_any_step_is_finished_by_the_next() {
    let mut lab = Lab::founded(3);
    let load = lab.load();
    for line in ["snapshot etcd done", "remove etcd: removed", "halt etcd.service done", "remove etcd-events: removed"]
    {
        lab.inventory.members(&[1, 2]);
        lab.spawn("apply --prune --yes").kill_at_line(line);
        lab.run("apply --prune --yes").succeeds().never_says("could not be cleared up");
        assert_retired(&lab.host(3));
        lab.assert_healthy();
        lab.inventory.members(&[1, 2, 3]);
        lab.converge("apply");
    }
    load.finish();
}
