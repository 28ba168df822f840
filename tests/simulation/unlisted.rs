//! Inventories that leave members out, and what a recovery keeps.

use crate::harness::checker::RECORD;
use crate::harness::model::data::Tail;
use crate::harness::model::{CLIENT, World, member_dir};
use crate::harness::{On, Story};

/// No host has a record, as before an adoption.
pub fn without_records(story: Story) -> Story {
    story.then(|world| world.hosts.values_mut().for_each(|host| host.disk.remove(RECORD)))
}

/// With records, and without.
fn listing_only_the_stopped_host() -> [Story; 2] {
    let story = Story::founded(3).back_up().stop("host1").members(&[1]);
    [story.clone(), without_records(story)]
}

const WHOLE_CLUSTER: [&str; 4] = ["recover", "restore $SNAPSHOT --from-other-cluster", "reset", "reset --purge"];

#[test]
fn nothing_goes_on_without_members_that_answer() {
    for (mut story, lost) in listing_only_the_stopped_host().into_iter().zip(["host2,host3", "etcd2,192.0.2.3"]) {
        for command in WHOLE_CLUSTER.into_iter().flat_map(|own| [own.to_owned(), format!("{own} --lost {lost}")]) {
            let run = story.attempt(&command);
            assert!(run.exit == Some(3) && run.says("still serves on"), "{command}\n{run}");
        }
        let status = story.attempt("status");
        assert!(status.says("is not in the inventory") && !status.says("etcdform recover"), "{status}");
        assert_eq!(story.run("apply").serving("etcd").len(), 3);
    }
}

#[test]
fn a_member_that_runs_without_a_quorum_is_not_lost_either() {
    for story in listing_only_the_stopped_host() {
        let mut story = story.power_off("host3").stop("host2").start("host2");
        let run = story.attempt("recover --lost 192.0.2.2,192.0.2.3");
        assert!(run.exit == Some(3) && run.says("still answers on"), "{run}");
    }
}

#[test]
fn members_that_only_the_survivors_data_names_must_be_named_as_lost() {
    let mut story = without_records(Story::founded(3).back_up()).power_off("host2").power_off("host3");
    story = story.stop("host1").members(&[1]);
    for command in WHOLE_CLUSTER {
        let run = story.attempt(command);
        assert!(run.exit == Some(3) && run.says("etcd2, at https://192.0.2.2:2380: not in the"), "{command}\n{run}");
    }
    let status = story.attempt("status");
    assert!(status.says("etcd3 is a member of etcd") && !status.says("recover --lost"), "{status}");
    assert_eq!(story.attempt("recover --lost etcd2").exit, Some(3));
    story = story.kill_during("recover --lost etcd2,192.0.2.3", On::call("swap_data"));
    assert_eq!(
        story.run("recover --lost etcd2,192.0.2.3").run("recover --lost etcd2,192.0.2.3").serving("etcd"),
        ["host1"]
    );
}

#[test]
fn a_wiped_member_alone_does_not_start_over_beside_the_rest() {
    let mut story = Story::founded(3).back_up().wipe("host1").members(&[1]);
    for command in ["apply", "apply --new-cluster", "restore $SNAPSHOT", "reset"] {
        let run = story.attempt(command);
        assert_eq!(run.exit, Some(3), "{command}\n{run}");
    }
}

#[test]
fn the_ca_is_not_replaced_under_an_unlisted_member() {
    for mut story in listing_only_the_stopped_host() {
        let run = story.attempt("certs rotate --ca --allow-downtime");
        assert!(run.exit == Some(3) && run.says("is not in the inventory"), "{run}");
    }
}

fn tail(world: &mut World, host: &str) -> Tail {
    world.host(host).disk.data(&member_dir("etcd")).unwrap().tail
}

/// The checker demands each write that is on the survivor's disk.
#[test]
fn a_recovery_keeps_a_write_beyond_the_commit_mark_and_one_that_only_the_database_has() {
    for wanted in [Tail::Uncommitted, Tail::Unlogged] {
        let mut story = Story::founded(3);
        story.checker.write_as_a_client(&mut story.world);
        let (written, leader) =
            (story.checker.truths["etcd"].replica.keyspace.keys.clone(), story.world.quorums[0].leader.host.clone());
        let survivor = if leader == "host1" { "host2" } else { "host1" };
        assert_eq!(tail(&mut story.world, survivor), Tail::Uncommitted);
        story = story.stop(survivor).then(|world| {
            world
                .hosts
                .keys()
                .filter(|&host| host != survivor && host != CLIENT)
                .cloned()
                .collect::<Vec<_>>()
                .iter()
                .for_each(|host| world.wipe(host, "etcd"));
            world.host(survivor).disk.data_mut(&member_dir("etcd")).unwrap().tail = wanted;
        });
        let story = story.run("recover");
        assert!(story.world.stored(survivor, "etcd").unwrap().replica.keyspace.keys.starts_with(&written));
    }
}

#[test]
fn the_survivor_is_chosen_by_term_and_then_by_index() {
    let story = ["host1", "host2"]
        .into_iter()
        .fold(["host3", "host4", "host5"].into_iter().fold(Story::founded(5), Story::wipe), Story::stop);
    let chosen = |later_term: bool| {
        let mut story = story.clone().then(|world| {
            for (host, term) in [("host1", 5), ("host2", 5 + u64::from(later_term))] {
                let data = world.host(host).disk.data_mut(&member_dir("etcd")).unwrap();
                // host1 has one entry more, which is not committed.
                let is_longer = host == "host1";
                (data.replica.term, data.replica.index) = (term, 900 + u64::from(is_longer));
                data.tail = if is_longer { Tail::Uncommitted } else { Tail::Committed };
            }
        });
        story.attempt("recover --dry-run")
    };
    assert!(chosen(false).says("rebuilt from host1") && chosen(true).says("rebuilt from host2"));
}
