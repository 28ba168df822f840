//! `defrag`.

use crate::lab::{ETCD, EVENTS, Lab, Member, wait_until};

const QUOTA: u64 = 8 << 20;

fn size(member: &Member) -> u64 {
    let status = member.try_etcdctl("endpoint status --write-out json").succeeds().json();
    status[0]["Status"]["dbSize"].as_u64().unwrap()
}

/// Writes large values, each under the key that `key` gives for its number, until the alarm is raised.
fn fill(member: &Member, key: impl Fn(u32) -> String) {
    member.host.write("/root/value", vec![b'x'; 1 << 20]);
    let mut number = 0;
    wait_until("the database is full", || {
        number += 1;
        member.try_etcdctl(&format!("put {} </root/value", key(number))).mentions("database space exceeded")
    });
}

#[test]
#[ignore = "needs root and test hosts"]
fn space_is_reclaimed_leader_last_and_the_alarm_ends_only_when_there_is_room() {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_quota_backend_bytes", QUOTA);
    lab.converge("apply");
    let (main, events, pids) = (lab.host(1).member(ETCD), lab.host(1).member(EVENTS), lab.pids());
    main.put("/kept", "yes");
    lab.unchanged_by(|| lab.run("defrag --threshold 95%").succeeds().says("No changes"));

    lab.move_leader(ETCD, 1);
    fill(&main, |_| "/churn".into());
    lab.unchanged_by(|| lab.run("defrag --dry-run").succeeds().says("its history is dropped"));
    let outcome = lab.perform("defrag --threshold 95");
    let turns = outcome.stderr.lines().filter_map(|line| line.strip_suffix(": defragment etcd done"));
    assert_eq!(turns.collect::<Vec<_>>(), ["node2", "node3", "node1"]);
    assert_eq!(outcome.hosts_that_did("defragment").len(), 3);
    assert!(lab.members(ETCD).iter().all(|member| size(member) < QUOTA / 2));
    assert_eq!((main.etcdctl("alarm list").as_str(), main.get("/kept").as_str()), ("", "yes"));

    // Free pages count towards the quota too, so it takes a few rounds until live keys alone fill it.
    let mut rounds = (0..6).map(|round| {
        fill(&events, |number| format!("/live/{round}/{number}"));
        lab.run("defrag --cluster etcd-events")
    });
    rounds.find(|outcome| !outcome.ok()).unwrap().exits(1).says("the alarm stays");
    assert!(events.etcdctl("alarm list").contains("NOSPACE"));
    events.etcdctl("del --prefix /live/");
    lab.perform("defrag --cluster etcd-events");
    lab.assert_healthy();
    assert_eq!(lab.pids(), pids);

    lab.host(3).member(ETCD).systemctl("stop");
    lab.run("defrag").exits(3).says("would cost etcd its quorum");
}
