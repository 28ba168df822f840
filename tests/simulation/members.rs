//! Members that are held, slow, misconfigured or gone.

use std::time::Duration;

use crate::generator::BAD_SETTING;
use crate::harness::checker::Violation;
use crate::harness::model::{Place, World, member_dir};
use crate::harness::{On, Story};

const ALL: [&str; 3] = ["host1", "host2", "host3"];
const UNIT: &str = "etcd.service";

fn both_clusters() -> Story {
    Story::founded(3).set("etcd_events_cluster_enabled=true").run("apply")
}

fn keys(story: &Story) -> Vec<u32> {
    story.checker.truths["etcd"].replica.keyspace.keys.clone()
}

#[test]
fn without_a_quorum_only_a_member_that_was_running_answers() {
    let answers = |mut story: Story| story.attempt("status").calls.iter().any(|call| call.name == "etcd.status");
    let story = Story::founded(3).stop("host2").stop("host3");
    assert!(answers(story.clone()));
    assert!(!answers(story.reboot("host1")));
}

#[test]
fn a_setting_that_stops_etcd_is_rolled_back_on_the_first_member() {
    let mut story = Story::founded(3).set(&format!("etcd_extra_vars={BAD_SETTING}"));
    let run = story.attempt("apply");
    assert!(run.exit == Some(1) && run.says("has its previous files back"), "{run}");
    assert!(run.calls.iter().all(|call| call.name != "stop_unit" || call.host == "host2"));
    assert_eq!(story.reboot("host2").serving("etcd"), ALL);
}

#[test]
fn a_joiner_that_cannot_start_is_withdrawn() {
    let mut story = Story::founded(3).members(&[1, 2, 3, 4]).before(On::call("start_unit"), |world| {
        world.host("host4").disk.remove("/etc/ssl/etcd/ssl/member-host4.pem");
    });
    assert_eq!(story.attempt("apply").exit, Some(1));
    assert_eq!(story.checker.truths["etcd"].replica.members.len(), 3);
}

#[test]
fn a_slow_joiner_is_waited_for_while_data_arrives() {
    let slow = |world: &mut World| world.host("host4").transfer_time = Duration::from_secs(300);
    let story = Story::founded(3).members(&[1, 2, 3, 4]).then(slow).run("apply");
    assert!(story.world.clock > Duration::from_secs(300));
}

#[test]
fn a_drop_in_that_forces_a_new_cluster_is_never_started() {
    const DROP_IN: &str = "/etc/systemd/system/etcd.service.d/recovery.conf";
    let mut story = Story::founded(3).then(|world| {
        world.host("host2").disk.write(DROP_IN, "[Service]\nEnvironment=ETCD_FORCE_NEW_CLUSTER=true\n");
        world.host("host2").daemon_reload();
    });
    let run = story.attempt("restart");
    assert!(run.exit == Some(3) && run.says(DROP_IN), "{run}");
    // What the refusal prevented.
    assert_eq!(story.reboot("host2").world.stored("host2", "etcd").unwrap().replica.members.len(), 1);
}

#[test]
fn a_proxy_in_the_managers_environment_does_not_reach_the_members() {
    let proxy = |world: &mut World| {
        for host in ALL {
            world.host(host).manager_environment.insert("HTTPS_PROXY".into(), "http://192.0.2.99:3128".into());
        }
    };
    let story = Story::founded(3).then(proxy).run("restart");
    assert!(ALL.iter().all(|host| !story.world.process(&Place::new(host, UNIT)).is_behind_proxy()));
}

#[test]
fn defrag_ends_the_nospace_alarm_and_keeps_every_key() {
    let story = Story::founded(3).fill();
    let before = keys(&story);
    assert!(keys(&story.run("defrag")).len() > before.len());
}

#[test]
fn a_held_member_can_be_started_while_the_other_cluster_waits_for_it() {
    let story = both_clusters().run("member stop host2").then(|world| world.wipe("host3", "etcd-events"));
    assert_eq!(story.mended().serving("etcd-events"), ALL);
}

#[test]
fn a_held_member_that_lost_one_clusters_data_still_saves_the_other() {
    let story = both_clusters().run("member stop host2").wipe("host2").then(|world| world.wipe("host3", "etcd-events"));
    assert_eq!(story.mended().serving("etcd-events"), ALL);
}

#[test]
fn a_host_is_not_taken_down_under_a_cluster_that_the_inventory_does_not_enable() {
    let mut story = both_clusters().set("etcd_events_cluster_enabled=false");
    for command in ["reset", "member stop host1", "member remove host1"] {
        assert_eq!(story.attempt(command).reason(), "mismatch", "{command}");
        assert!(!story.attempt(&format!("{command} --cluster etcd --dry-run")).changes().is_empty());
    }
}

#[test]
fn a_cluster_of_two_restarts_only_when_downtime_is_allowed() {
    let mut story = Story::founded(2).set("etcd_max_wals=9");
    assert_eq!(story.attempt("apply").reason(), "quorum");
    let story = story.run("apply --allow-downtime");
    assert_eq!(story.world.process(&Place::new("host1", UNIT)).setting("ETCD_MAX_WALS"), "9");
}

#[test]
fn a_member_joins_after_the_ca_key_was_lost() -> Result<(), Violation> {
    let lose =
        |world: &mut World| ALL.iter().for_each(|host| world.host(host).disk.remove("/etc/ssl/etcd/ssl/ca-key.pem"));
    let mut story = Story::founded(3).then(lose).members(&[1, 2, 3, 4]);
    assert_eq!(story.attempt("apply").reason(), "certificates");
    story.members.pop();
    let mut story = story.run("certs rotate --ca").mended().members(&[1, 2, 3, 4]);
    story.mend()
}

#[test]
fn a_lost_majority_is_recovered_from_the_survivor_with_the_most_writes() {
    let story = Story::founded(5).stop("host1").run("certs rotate");
    let acknowledged = keys(&story);
    let story = story.stop("host2").wipe("host3").wipe("host4").wipe("host5");
    assert!(keys(&story.mended()).starts_with(&acknowledged));
}

#[test]
fn a_cluster_with_no_data_left_comes_back_from_its_backup() {
    let story = Story::founded(3);
    let saved = keys(&story);
    let story = ALL.into_iter().fold(story.back_up(), Story::reimage);
    assert!(keys(&story.mended()).starts_with(&saved));
}

#[test]
fn a_member_that_missed_a_restore_joins_the_restored_cluster() {
    let story = Story::founded(3).back_up().power_off("host3").run("restore $BACKUP --lost host3");
    assert_eq!(story.power_on("host3").run("apply").serving("etcd"), ALL);
}

#[test]
fn a_recovery_sets_aside_data_that_appeared_on_a_wiped_member_before_it_was_stopped() {
    let story = Story::founded(3).stop("host2").stop("host3");
    let (with_data, folder) = (story.world.hosts["host3"].disk.clone(), member_dir("etcd"));
    let reappear = move |world: &mut World| world.host("host3").disk.copy_from(&with_data, &folder, &folder);
    let mut story = story.wipe("host2").wipe("host3").before(On::call("stop_unit|kill_unit").host("host1"), reappear);
    let run = story.attempt("recover");
    let sets_aside =
        |done: &serde_json::Value| done["host"] == "host3" && done["why"].to_string().contains("set aside");
    assert!(run.exit == Some(0) && run.done().iter().any(sets_aside), "{run}");
    assert_eq!(story.serving("etcd").len(), 3);
}

#[test]
fn the_held_member_that_a_quorum_needs_is_named() {
    let mut story = Story::founded(3).run("member stop host3").wipe("host2").stop("host1");
    let run = story.attempt("apply");
    assert!(run.says("too few members") && run.says("`etcdform member start host3`"), "{run}");
    assert_eq!(story.mended().serving("etcd"), ALL);
}

#[test]
fn a_held_member_without_data_is_not_offered_as_the_way_to_a_quorum() {
    let mut story = Story::founded(3).run("member stop host2").wipe("host2").wipe("host3");
    let run = story.attempt("apply");
    assert!(run.says("`etcdform recover`") && !run.says("`etcdform member start host2` first"), "{run}");
    assert_eq!(story.mended().serving("etcd"), ALL);
}

#[test]
fn a_removed_member_that_still_has_data_does_not_count_against_a_recovery() {
    let story = Story::founded(3).stop("host2").kill_during("member replace host2", On::call("etcd.remove"));
    assert_eq!(story.wipe("host3").run("recover").serving("etcd"), ALL);
}

#[test]
fn members_keep_their_names_through_a_recovery() {
    let story = Story::founded(3).members(&[3, 1, 2]).wipe("host2").wipe("host3").run("recover");
    for (host, name) in ALL.into_iter().zip(["etcd1", "etcd2", "etcd3"]) {
        let data = story.world.stored(host, "etcd").unwrap();
        assert_eq!(data.replica.member(data.member).unwrap().name, name);
    }
}
