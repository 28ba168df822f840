//! The checker must notice each kind of harm when a run does it.

use crate::harness::checker::{CA_FILE, Violation};
use crate::harness::lies::Lie;
use crate::harness::model::data::{Data, Tail};
use crate::harness::model::{CLIENT, Place, World, member_dir};
use crate::harness::{On, Story};
use crate::installations::POLICY;

const UNIT: &str = "etcd.service";

/// The harm is done while host2 is stopped for its restart.
fn verdict(story: Story, harm: impl FnOnce(&mut World) + Send + 'static) -> Option<Violation> {
    story.sabotage(On::call("stop_unit").host("host2"), harm).try_attempt("restart").err()
}

fn replace_data(world: &mut World, change: impl FnOnce(&mut Data)) {
    change(world.host("host2").disk.data_mut(&member_dir("etcd")).unwrap());
}

#[test]
fn stopping_a_second_member_of_three() {
    assert_eq!(verdict(Story::founded(3), |world| world.stop("host3", UNIT)), Some(Violation::QuorumLost));
}

#[test]
fn dropping_an_acknowledged_write() {
    let harm = |world: &mut World| {
        let quorum = world.quorums[0].clone();
        world.commit(&quorum, |replica| replica.keyspace.keys.truncate(1));
    };
    assert_eq!(verdict(Story::founded(3), harm), Some(Violation::WriteLost));
}

#[test]
fn restoring_other_data_than_the_snapshot_holds() {
    let harm = |world: &mut World| replace_data(world, |data| data.replica.keyspace.keys.clear());
    let mut story = Story::blank(0).members(&[2]).run("apply").back_up().sabotage(On::call("swap_data"), harm);
    assert_eq!(story.try_attempt("restore $SNAPSHOT").err(), Some(Violation::WriteLost));
}

#[test]
fn bootstrapping_another_cluster() {
    let other = Data::bootstrap("a", "a=https://192.0.2.2:2380", "other", 1).unwrap();
    let harm = |world: &mut World| replace_data(world, |data| *data = other);
    assert_eq!(verdict(Story::founded(3), harm), Some(Violation::SecondCluster));
}

#[test]
fn bringing_a_voter_back_with_new_data() {
    let harm = |world: &mut World| replace_data(world, |data| data.birth += 1);
    assert_eq!(verdict(Story::founded(3), harm), Some(Violation::ForgottenVotes));
}

#[test]
fn taking_a_voters_data_away() {
    assert_eq!(verdict(Story::founded(3), |world| world.wipe("host2", "etcd")), Some(Violation::DataDropped));
}

#[test]
fn giving_a_member_the_ca_that_a_client_holds() {
    let story = Story::founded(3).lie(CLIENT, Lie::ForeignCa, &World::default());
    let foreign = story.world.hosts[CLIENT].disk.text(CA_FILE).unwrap().to_owned();
    let harm = |world: &mut World| _ = world.host("host2").disk.write(CA_FILE, foreign);
    assert_eq!(verdict(story, harm), Some(Violation::UnaskedCa));
}

/// As if `restart` had done this last of all, and exited with 0.
fn verdict_on_success(harm: impl FnOnce(&mut World)) -> Result<(), Violation> {
    let mut story = Story::founded(3).run("restart").then(harm);
    story.checker.end(&story.world, Some(0))
}

#[test]
fn exiting_with_0_from_a_cluster_that_is_not_sound() {
    let says = |problem: &str| Err(Violation::FalseSuccess(format!("etcd {problem}")));
    assert_eq!(verdict_on_success(|world| world.fill("etcd")), says("accepts no writes"));
    assert_eq!(
        verdict_on_success(|world| ["host1", "host2"].map(|host| world.stop(host, UNIT))[0]),
        says("has no quorum")
    );
    let remove = |world: &mut World| {
        let id = world.stored("host3", "etcd").unwrap().member;
        world.stop("host3", UNIT);
        assert!(world.remove_member(&Place::new("host1", UNIT), id).is_ok());
    };
    assert_eq!(verdict_on_success(remove), says("has lost host3"));
}

#[test]
fn an_ending_without_a_quorum_although_the_data_is_there() {
    let cut_off = |world: &mut World| {
        for host in ["host2", "host3"] {
            world.stop(host, UNIT);
            world.host(host).disk.write("/usr/local/bin/etcd-releases/3.6.18/etcd", "damaged");
        }
    };
    assert!(matches!(Story::founded(3).then(cut_off).mend(), Err(Violation::NoWayBack(_))));
}

#[test]
fn touching_another_sites_host_or_backup() {
    let story = Story::founded(3).next_door(|other| other.set(POLICY).run("apply").tick("other1"));
    let harms: [fn(&mut World); 3] = [
        |world| world.stop("other1", UNIT),
        |world| world.host("other1").disk.remove(CA_FILE),
        |world| world.bucket.clear(),
    ];
    for harm in harms {
        assert!(matches!(verdict(story.clone(), harm), Some(Violation::NeighbourHarmed(_))));
    }
}

#[test]
fn ending_a_side_of_a_split_that_holds_more_or_has_no_snapshot() {
    for (writes, violation) in [(500, Violation::LessDataPreferred), (1, Violation::WriteLost)] {
        let story = crate::split_brain::forced_alone(Story::founded(3), "host3", writes);
        let mut story = story.sabotage(On::call("observe_system"), |world| world.stop("host3", UNIT));
        assert_eq!(story.try_attempt("apply").err(), Some(violation));
    }
}

#[test]
fn dropping_the_end_of_a_survivors_log() {
    let harm = |world: &mut World| {
        world.host("host1").disk.data_mut("/var/lib/etcd/staging/data/member").unwrap().tail = Tail::Uncommitted;
    };
    let mut story = Story::founded(3).wipe("host2").wipe("host3").sabotage(On::call("amend_log"), harm);
    assert_eq!(story.try_attempt("recover").err(), Some(Violation::WriteLost));
}
