//! A cluster is bootstrapped once, however its first run ended and whatever was wiped since.

use crate::harness::checker::RECORD;
use crate::harness::model::{CLIENT, World, unit_of};
use crate::harness::{On, Run, Story};

const ALL: [&str; 3] = ["host1", "host2", "host3"];

/// The cluster has acknowledged writes, and no host has recorded that it exists.
fn served_unrecorded() -> Story {
    let story = Story::blank(3).kill_during("apply", On::call("start_unit").nth(3));
    assert_eq!(story.serving("etcd"), ALL);
    story
}

fn cluster_id(story: &Story) -> u64 {
    story.checker.truths["etcd"].id
}

/// `apply` must leave the wiped members alone, and the hints must lead to a recovery that keeps every write.
fn assert_is_recovered(mut story: Story) {
    let keys = story.world.stored("host1", "etcd").unwrap().replica.keyspace.keys.clone();
    assert_ne!(story.attempt("apply").exit, Some(0));
    assert!(story.world.stored("host2", "etcd").is_none());
    assert!(story.mended().checker.truths["etcd"].replica.keyspace.keys.starts_with(&keys));
}

#[test]
fn it_is_not_resumed_after_its_majority_was_wiped_beside_a_stopped_survivor() {
    assert_is_recovered(served_unrecorded().stop("host1").wipe("host2").wipe("host3"));
}

#[test]
fn it_is_not_resumed_after_its_majority_was_wiped_beside_a_silent_survivor() {
    assert_is_recovered(served_unrecorded().wipe("host2").wipe("host3").reboot("host1"));
}

#[test]
fn it_is_not_resumed_after_its_majority_was_wiped_beside_a_survivor_that_answers() {
    assert_is_recovered(served_unrecorded().wipe("host2").wipe("host3"));
}

#[test]
fn one_wiped_founder_joins_under_a_new_id() {
    for others_run in [true, false] {
        let story = served_unrecorded();
        let old = story.world.stored("host2", "etcd").unwrap().member;
        let story = if others_run { story } else { story.stop("host1").stop("host3") };
        assert_ne!(story.wipe("host2").mended().world.stored("host2", "etcd").unwrap().member, old);
    }
}

#[test]
fn one_that_never_had_a_quorum_is_completed() {
    let story = Story::blank(3).kill_during("apply", On::call("start_unit"));
    let begun = story.world.stored("host1", "etcd").unwrap().cluster;
    assert_eq!(cluster_id(&story.reboot("host1").run("apply")), begun);
}

/// The first run is killed after `started` founders. During the next, systemd starts host3 just before that call.
fn assert_takes_in_a_late_founder(started: usize, call: On, seen_as: &str) -> Run {
    const INITIAL_CLUSTER: &str = "/run/etcdform/etcd.bootstrap";
    let story = Story::blank(3).kill_during("apply", On::call("start_unit").nth(started));
    assert!(story.world.stored("host3", "etcd").is_none());
    let begun = story.world.stored("host1", "etcd").unwrap().cluster;
    let initial_cluster = story.world.hosts["host1"].disk.text(INITIAL_CLUSTER).unwrap().to_owned();
    let give = move |world: &mut World| _ = world.host("host3").disk.write(INITIAL_CLUSTER, &initial_cluster);
    let mut story = story.then(give.clone()).before(call, move |world| {
        give(world);
        world.start("host3", &unit_of("etcd")).unwrap();
    });
    let run = story.attempt("apply");
    assert!(run.exit == Some(0) && run.says(seen_as), "{run}");
    assert_eq!((story.serving("etcd"), cluster_id(&story)), (ALL.to_vec(), begun));
    assert!(run.calls.iter().all(|call| call.name != "etcd.remove"));
    run
}

#[test]
fn a_founder_that_comes_up_before_its_join_is_taken_as_it_is() {
    assert_takes_in_a_late_founder(2, On::call("delete_files"), "has come up as a member by itself");
}

#[test]
fn a_founder_that_comes_up_as_its_join_begins_keeps_its_data() {
    assert_takes_in_a_late_founder(2, On::call("stop_unit"), "holds a member's log");
}

#[test]
fn a_founder_that_comes_up_as_the_founding_is_resumed_keeps_its_data() {
    assert_takes_in_a_late_founder(1, On::call("stop_unit"), "holds a member's log");
}

#[test]
fn a_founder_that_has_come_up_is_not_stopped() {
    let run = assert_takes_in_a_late_founder(1, On::call("enter_lock"), "holds a member's log");
    assert!(run.calls.iter().all(|call| call.name != "stop_unit" || call.host != "host3"), "{run}");
}

#[test]
fn its_members_keep_their_names_when_the_inventory_is_put_in_another_order() {
    let story = Story::blank(3).kill_during("apply", On::call("start_unit")).members(&[3, 1, 2]).run("apply");
    let names: Vec<&str> = story.checker.truths["etcd"].replica.members.iter().map(|member| &*member.name).collect();
    assert_eq!((story.serving("etcd"), names), (ALL.to_vec(), vec!["etcd1", "etcd2", "etcd3"]));
}

#[test]
fn a_founder_that_has_not_started_cannot_be_given_another_name() {
    let story = Story::blank(3).kill_during("apply", On::call("start_unit"));
    let names = "etcd_member_name={{ inventory_hostname | replace('host3', 'renamed') | replace('host', 'etcd') }}";
    let run = story.set(names).attempt("apply");
    assert!(run.reason() == "unfinished" && run.says("its member was named etcd3"), "{run}");
}

#[test]
fn an_inventory_with_no_trace_of_a_cluster_gets_its_own() {
    let story = Story::founded(1).reimage(CLIENT).members(&[2]);
    let old = cluster_id(&story);
    let story = story.run("apply");
    assert_ne!(cluster_id(&story), old);
    assert_eq!(story.world.quorums.len(), 2);
}

#[test]
fn a_client_that_remembers_the_cluster_stops_another() {
    assert_eq!(Story::founded(1).members(&[2]).attempt("apply").reason(), "remembered");
}

#[test]
fn a_cluster_with_no_member_left_in_the_inventory_moves_as_the_hint_says() {
    let story = Story::founded(3).members(&[4, 5, 6]);
    let id = cluster_id(&story);
    assert_eq!(cluster_id(&story.mended()), id);
}

#[test]
fn a_new_cluster_elsewhere_has_its_own_backups_and_never_takes_over_the_old_one() {
    let story = Story::founded(3).members(&[4]).run("apply --new-cluster");
    let installation = |host: &str| {
        serde_json::from_str::<serde_json::Value>(story.world.hosts[host].disk.text(RECORD).unwrap()).unwrap()["installation"].clone()
    };
    assert_ne!(installation("host1"), installation("host4"));
    let run = story.members(&[1, 2, 3, 4]).attempt("apply");
    assert_eq!((run.exit, run.reason()), (Some(3), "mismatch"), "{run}");
}

#[test]
fn the_cas_of_two_bootstraps_that_never_began_do_not_block_a_third() {
    let begun =
        |story: Story, host| story.members(&[host]).kill_during("apply", On::call("put_in_place").with("/ca.pem"));
    let story = begun(begun(Story::blank(0), 1).reimage(CLIENT), 2).members(&[1, 2, 3]);
    assert_eq!(story.mended().serving("etcd"), ALL);
}
