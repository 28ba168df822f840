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
    let (same, next, refused) = (older("3.6.12"), older("3.5.37"), older("3.4.45"));
    assert!(same.exit == Some(0) && !same.says("is from etcd"), "{same}");
    assert!(next.exit == Some(0) && next.says("is from etcd 3.6, and the members would run 3.5.37"), "{next}");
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

/// The latest snapshot of `source`, under a name that says nothing.
fn as_a_plain_file(source: &Story) -> (tempfile::TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved.db");
    std::fs::copy(&source.snapshots.last().unwrap().path, &path).unwrap();
    (folder, format!("restore {} --dry-run", path.display()))
}

#[test]
fn a_plain_file_from_another_site_needs_saying_so() {
    let (_folder, restore) = as_a_plain_file(&Story::founded(3).back_up());
    let other = Story::blank(0).members(&[3, 4, 5]).run("apply");
    let wiped = ["host3", "host4", "host5"].into_iter().fold(other.clone(), Story::reimage);
    for (mut site, options) in [(other, ""), (wiped, " --new-ca")] {
        let refused = site.attempt(&format!("{restore}{options}"));
        assert!(refused.reason() == "mismatch" && refused.says("--from-other-cluster"), "{refused}");
        let meant = site.attempt(&format!("{restore}{options} --from-other-cluster"));
        assert!(meant.exit == Some(0), "{meant}");
        assert!([refused, meant].iter().all(|run| run.says("the members in it are etcd1 (https://192.0.2.1")));
    }
    let on_new_hosts = Story::blank(0).members(&[4, 5, 6]).attempt(&format!("{restore} --new-ca"));
    assert!(on_new_hosts.exit == Some(0), "{on_new_hosts}");
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn a_plain_file_is_known_after_every_member_has_changed() {
    let story = Story::founded(3).back_up();
    let (_folder, restore) = as_a_plain_file(&story);
    let move_away =
        |story: Story| story.members(&[1, 2, 3, 4, 5, 6]).run("apply").members(&[4, 5, 6]).run("apply --prune");
    let reimaged = ["host1", "host2", "host3"].into_iter().fold(story.clone(), Story::reimage);
    let moved = move_away(story.clone());
    let later = [
        reimaged.clone(),
        reimaged.members(&[4, 5, 6]),
        moved.clone().back_up().run("restore $SNAPSHOT"),
        moved,
        move_away(story.run("restore $SNAPSHOT")),
    ];
    for mut story in later {
        let run = story.attempt(&format!("{restore} --new-ca"));
        assert!(run.exit == Some(0), "{}", story.told.join("\n"));
    }
}

#[test]
fn a_snapshot_of_the_events_is_not_taken_for_one_of_etcd() {
    let mut story = Story::blank(3).set("etcd_events_cluster_enabled=true").run("apply").back_up();
    story.snapshots.retain(|snapshot| snapshot.cluster == "etcd-events");
    let (_folder, restore) = as_a_plain_file(&story);
    let run = story.attempt(&restore);
    assert!(run.exit == Some(3) && run.says("pass --cluster etcd-events"), "{run}");
}

#[test]
fn a_downgrade_that_a_snapshot_brings_along_is_ended_even_by_a_second_run() {
    let downgrading =
        Story::founded(3).kill_during("downgrade --to 3.5.37", On::call("etcd.enable_downgrade")).back_up();
    assert!(downgrading.checker.truths["etcd"].replica.downgrading_to.is_some());
    let story = downgrading.run("upgrade --to 3.6.18");
    let killed = story.clone().kill_during("restore $SNAPSHOT", On::call("start_unit_once_with").nth(3));
    for story in [story, killed].map(|story| story.run("restore $SNAPSHOT")) {
        let replica = &story.checker.truths["etcd"].replica;
        let version = replica.version.map(|version| version.short());
        assert!(replica.downgrading_to.is_none() && version.as_deref() == Some("3.6"), "{}", story.told.join("\n"));
    }
}
