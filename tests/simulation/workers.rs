//! A client host has a certificate, and so can add a learner.

use crate::harness::Story;
use crate::harness::model::backups::BACKUP_DIR;
use crate::harness::model::disk::file_name;
use crate::harness::model::{CLIENT, World, formats, member_dir};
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

/// Returns the story, and the bytes of a false snapshot that the worker keeps under a likely name.
fn with_a_false_log_and_snapshot() -> (Story, Vec<u8>) {
    let story = Story::founded(3).back_up();
    let mut replica = story.checker.truths["etcd"].replica.clone();
    replica.keyspace.keys = vec![666];
    let (name, bytes) = (file_name(&story.snapshots[0].original).replace("_r", "_r9"), formats::snapshot(&replica));
    let story = story.then(|world| {
        pose_as_a_dead_learner(world);
        world.host(CLIENT).disk.write(&format!("{BACKUP_DIR}/{name}"), &bytes);
    });
    (story, bytes)
}

#[test]
fn a_workers_snapshots_never_reach_a_member() {
    let (story, planted) = with_a_false_log_and_snapshot();
    let story = story.run("apply");
    for host in &story.members {
        let disk = &story.world.hosts[host].disk;
        let copy =
            disk.list(BACKUP_DIR).into_iter().find(|path| disk.read(path).is_some_and(|bytes| *bytes == *planted));
        assert_eq!(copy, None, "on {host}\n{}", story.told.join("\n"));
    }
}

#[test]
fn a_workers_false_log_does_not_make_it_a_members_host() {
    let run = Story::founded(3).then(pose_as_a_dead_learner).attempt("apply");
    assert!(run.done().iter().all(|change| change["host"] != CLIENT), "{:#?}", run.done());
}
