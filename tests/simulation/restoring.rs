//! Snapshots that must not replace a cluster's data.

use std::collections::BTreeSet;

use crate::harness::{On, Story};

#[test]
fn a_snapshot_from_a_later_version_gets_a_warning_and_from_two_later_a_refusal() {
    let story = Story::blank(3).set("etcd_version=3.6.12").run("apply").back_up();
    let older = |version: &str| {
        let blank = ["host1", "host2", "host3"].into_iter().fold(story.clone(), Story::reimage);
        blank.set(&format!("etcd_version={version}")).attempt("restore $SNAPSHOT --new-ca --dry-run")
    };
    let (same, next, refused) = (older("3.6.12"), older("3.5.33"), older("3.4.45"));
    assert!(same.exit == Some(0) && !same.says("is from etcd"), "{same}");
    assert!(next.exit == Some(0) && next.says("is from etcd 3.6, and the members would run 3.5.33"), "{next}");
    assert!(refused.exit == Some(3) && refused.says("no upgrade could succeed"), "{refused}");
}

#[test]
fn a_failed_trial_stops_no_member_and_leaves_no_staged_data() {
    let mut story = Story::founded(3)
        .back_up()
        .after(On::call("copy_for_trial"), |world| world.host("host3").disk.remove("/var/lib/etcd/staging/trial"));
    let run = story.attempt("restore $BACKUP");
    assert!(run.exit == Some(1) && run.says("no member was stopped"), "{run}");
    assert_eq!(run.calls.iter().filter(|call| call.name == "mark_staged").count(), 2);
    assert!(story.world.hosts.values().all(|host| !host.disk.has("/var/lib/etcd/staging")));
}

#[test]
fn a_resumed_restore_compares_every_hash_and_leaves_no_restart_pending() {
    let killed = Story::founded(3).back_up().kill_during("restore $SNAPSHOT", On::call("start_unit_once_with").nth(3));
    let mut story = killed.stop("host1").stop("host2");
    let run = story.attempt("restore $SNAPSHOT");
    let mut after_the_starts = run.calls.iter().rev().take_while(|call| call.name != "start_unit_once_with");
    let hashed: BTreeSet<_> =
        after_the_starts.by_ref().filter(|call| call.name == "etcd.hash").map(|call| &call.host).collect();
    assert!(run.exit == Some(0) && hashed.len() == 3, "{hashed:?}\n{run}");
    assert!(run.calls.iter().all(|call| call.name != "start_unit"), "{run}");
    assert!(story.attempt("apply").calls.iter().all(|call| !call.name.starts_with("start_unit")));
}
