//! `defrag`, and the timer of `etcd_defrag_policy`.

use serde_json::json;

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

#[test]
#[ignore = "needs root and test hosts"]
fn at_a_tick_the_members_take_turns_with_the_leader_last_and_only_while_one_can_be_spared() {
    const SERVICE: &str = "etcdform-defrag-etcd.service";
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.inventory.set("etcd_defrag_policy", json!({"schedule": "2099-01-01", "threshold": 50}));
    lab.converge("apply");
    let (members, pids) = (lab.members(ETCD), lab.pids());
    let bloat = || {
        members[0].host.write("/root/value", vec![b'x'; 1 << 20]);
        (0..8).for_each(|_| drop(members[0].etcdctl("put /churn </root/value")));
        members[0].put("/churn", "small");
        members[0].etcdctl(&format!("compact --physical {}", members[0].status().revision));
        // bbolt counts pages as free only some commits later.
        wait_until("the pages are free", || {
            members[0].put("/churn", "small");
            let status = |member: &Member| member.try_etcdctl("endpoint status -w json").json();
            members.iter().all(|member| status(member)[0]["Status"]["dbSizeInUse"].as_u64().unwrap() < 1 << 20)
        });
    };
    let run = |host: u8| {
        lab.host(host).sh(&format!(
            "systemctl start {SERVICE}; journalctl --sync; journalctl -t etcdform-defrag-etcd -o cat -n 1"
        ))
    };

    bloat();
    lab.move_leader(ETCD, 1);
    lab.hosts().iter().for_each(|host| drop(host.sh(&format!("systemctl start --no-block {SERVICE}"))));
    let is_over = |member: &Member| member.host.exists("/run/etcdform/defrag-etcd/last");
    wait_until("every member has had its turn", || members.iter().all(is_over));
    let span = |member: &Member| {
        let journal = member.host.sh("journalctl --sync; journalctl -u etcd -o short-unix");
        ["starting defragment", "finished defragment"].map(|words| {
            let line = journal.lines().find(|line| line.contains(words)).unwrap_or_else(|| panic!("{journal}"));
            line.split(' ').next().unwrap().parse::<f64>().unwrap()
        })
    };
    let [leader, second, third] = [0, 1, 2].map(|index| span(&members[index]));
    assert!(leader[0] > second[1].max(third[1]) && (second[1] < third[0] || third[1] < second[0]));
    assert_ne!(lab.leader(ETCD).host.number, 1);
    assert!(members.iter().all(|member| size(member) < 1 << 20) && lab.pids() == pids);
    lab.run("status").succeeds().says("defrag (2099-01-01)");

    bloat();
    lab.move_leader(ETCD, 2);
    members[2].systemctl("stop");
    assert!(run(1).contains("the others would have no quorum"));
    assert!(size(&members[0]) > 8 << 20);
    members[2].systemctl("start");
    assert!(run(1).contains("defragmented"));

    lab.host(2).sh("systemctl stop etcdform-defrag-etcd.timer");
    lab.run("status --json").exits(4).says("defrag-timer-off");
    lab.inventory.unset("etcd_defrag_policy");
    lab.converge("apply");
    assert_eq!(lab.host(1).sh("find /etc/systemd /var/lib/etcdform /run/etcdform -name '*defrag*'"), "");
}
