//! Snapshots that must not replace a cluster's data.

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
fn a_resumed_restore_lets_a_member_compare_its_hash_with_one_that_already_runs() {
    let killed = Story::founded(3).back_up().kill_during("restore $SNAPSHOT", On::call("start_unit").nth(3));
    let run = killed.stop("host1").stop("host2").attempt("restore $SNAPSHOT");
    let refusals = run.calls.iter().filter(|call| call.name == "refuse_calls");
    let refused: Vec<_> = refusals.flat_map(|call| &call.arguments).filter(|word| word.starts_with("192.")).collect();
    assert!(run.exit == Some(0) && refused.len() == 1 && refused[0] != "192.0.2.3", "{refused:?}\n{run}");
}
