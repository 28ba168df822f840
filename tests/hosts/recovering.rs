//! `recover`.

use crate::lab::{BOTH, ETCD, EVENTS, Lab, wait_until};
use crate::member_support::copies_set_aside;

#[test]
#[ignore = "needs root and test hosts"]
fn one_survivor_keeps_its_writes_and_those_that_return_learn_of_their_removal() {
    let lab = Lab::founded(3);
    lab.unchanged_by(|| lab.run("recover --yes").succeeds().says("etcd-events has a quorum, so it is left alone"));
    for host in [2, 3] {
        lab.host(host).member(ETCD).systemctl("stop");
    }
    lab.run("recover --yes").exits(3).says("a majority still has its data");
    lab.converge("apply");

    let survivors = BOTH.map(|cluster| lab.host(1).member(cluster));
    let identities = survivors.clone().map(|member| member.status().cluster_id);
    survivors.iter().for_each(|member| member.put("/last", "acknowledged"));
    lab.power_off(&[2, 3]);
    wait_until("the survivors give up their leaders", || lab.run("status").mentions("etcd-events has no quorum"));
    lab.unchanged_by(|| {
        lab.run("status").exits(4).says("are not serving").never_says("member remove");
        lab.run("recover --yes --lost node2").exits(3).says("--lost node2,node3");
        lab.run("recover --yes --lost node2,nod3").exits(2).says("did you mean node3?");
        lab.run("recover --dry-run --lost node2,node3").succeeds().says("restart every API server");
    });

    lab.run("recover --yes --lost node2,node3").succeeds().says("node2, node3 must stay off");
    for (member, identity) in survivors.iter().zip(identities) {
        assert_eq!((member.get("/last").as_str(), member.list().len()), ("acknowledged", 1));
        assert_eq!((member.status().cluster_id, copies_set_aside(member)), (identity, 1));
        member.put("/last", "recovered");
    }

    lab.boot(&[2, 3]);
    for member in lab.all_members().iter().filter(|member| member.host.number != 1) {
        let has_left = || member.journal().contains("permanently removed") && member.pid().is_none();
        wait_until(&format!("{member} learns of its removal"), has_left);
    }
    lab.converge("apply");
    for member in lab.all_members() {
        assert_eq!((member.get("/last").as_str(), copies_set_aside(&member)), ("recovered", 1));
    }
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn the_newest_survivor_is_chosen_though_stopped_and_an_interrupted_recovery_grows_back() {
    const RECOVER: &str = "recover --yes --lost node3,node4,node5";
    let mut lab = Lab::founded(5);
    for (cluster, stale, fresh) in [(ETCD, 1, 2), (EVENTS, 2, 1)] {
        lab.host(stale).member(cluster).systemctl("stop");
        lab.host(fresh).member(cluster).put("/last", "newest");
    }
    lab.host(2).member(ETCD).systemctl("stop");
    lab.power_off(&[3, 4, 5]);
    lab.inventory.members(&[1, 2, 3]);

    let first = lab.spawn(RECOVER).kill_at_line("node2: stop etcd done");
    first.says("etcd is rebuilt from node2").says("etcd-events is rebuilt from node1");
    lab.run("apply").exits(3).says("etcdform recover --lost node3,node4,node5");
    lab.spawn(RECOVER).kill_at_line("node2: replace-data etcd done");
    lab.run("apply").exits(3).says("a recovery was begun");
    lab.spawn(RECOVER).kill_at_line("added as learner");
    lab.run(RECOVER).succeeds();

    lab.inventory.members(&[1, 2]);
    for member in lab.all_members() {
        assert_eq!((member.get("/last").as_str(), copies_set_aside(&member)), ("newest", 1));
    }
    lab.assert_healthy();
    lab.run("plan --exit-code").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_log_on_a_disk_of_its_own_is_set_aside_restored_recovered_and_purged_with_its_data() {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_extra_vars", serde_json::json!({"ETCD_WAL_DIR": "/srv/fast/wal"}));
    lab.converge("apply");
    let first = lab.host(1).member(ETCD);
    let logs = |host: u8| lab.host(host).sh("ls -d /srv/fast/wal*").lines().count();
    assert!(!first.host.exists("/var/lib/etcd/member/wal") && first.host.exists("/var/lib/etcd-events/member/wal"));
    lab.run("plan -e '{\"etcd_extra_vars\": {}}'").exits(3).says("keeps its log in /srv/fast/wal");

    first.put("/kept", "before");
    lab.run("backup create --cluster etcd --out saved.db").succeeds();
    first.put("/kept", "after");
    lab.converge("restore saved.db");
    lab.converge("member replace node3 --cluster etcd");
    assert_eq!((lab.host(3).member(ETCD).get("/kept").as_str(), [1, 3].map(logs)), ("before", [2, 3]));

    first.put("/kept", "last");
    lab.power_off(&[2, 3]);
    lab.perform("recover --lost node2,node3");
    assert_eq!((first.get("/kept").as_str(), logs(1)), ("last", 3));
    lab.run("reset --purge --yes").exits(1);
    assert_eq!(first.host.sh("ls -A /srv/fast"), "");
}
