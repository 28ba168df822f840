//! A client host has a certificate, and so can add a learner.

use crate::harness::Story;
use crate::harness::model::{CLIENT, World, member_dir};
use crate::interruptions::is_whole;

const NOWHERE: &str = "https://192.0.2.99:2380";

/// The worker adds a learner that never starts, and writes a log that bears the learner's ID.
fn pose_as_a_dead_learner(world: &mut World) {
    let leader = world.quorums[0].leader.clone();
    world.advance_to(world.clock + std::time::Duration::from_secs(10));
    assert!(world.add_learner(&leader, NOWHERE).is_ok());
    let mut data = world.data(&leader).clone();
    data.member = data.replica.members.iter().find(|member| member.is_learner).unwrap().id;
    world.host(CLIENT).disk.put_data(&member_dir("etcd"), data);
}

#[test]
fn a_workers_dead_learner_is_removed_and_the_members_go_on() {
    let story = Story::founded(3).then(pose_as_a_dead_learner).run("apply");
    assert!(is_whole(&story) && story.checker.truths["etcd"].replica.members.len() == 3, "{}", story.told.join("\n"));
}
