//! Where a new member's programs come from when the mirror has no checksum for them, and what a later release would mind.

use crate::harness::Story;
use crate::harness::model::{World, member_dir};

const RELEASE: &str = "/usr/local/bin/etcd-releases/3.6.12";

/// The version is one that has no built-in checksum.
fn degraded(members: usize) -> Story {
    Story::blank(members).set("etcd_version=3.6.12").run("apply").set("etcd_binary_checksums={}").reimage("host2")
}

fn damage(world: &mut World) {
    world.host("host1").disk.write(&format!("{RELEASE}/etcdctl"), "damaged");
}

#[test]
fn a_member_is_replaced_with_the_programs_that_most_of_its_peers_have() {
    let mut story = degraded(5).then(damage);
    let run = story.attempt("member replace host2");
    assert!(run.exit == Some(0) && run.says("etcd 3.6.12 is copied from host3"), "{run}");
    for tool in ["etcd", "etcdctl", "etcdutl"] {
        let program = |host: &str| story.world.hosts[host].disk.read(&format!("{RELEASE}/{tool}")).unwrap();
        assert_eq!(program("host2"), program("host3"));
    }
    assert_eq!(story.serving("etcd").len(), 5);
}

#[test]
fn peers_that_were_adopted_without_etcdutl_will_do() {
    let story = degraded(3)
        .then(|world| world.hosts.values_mut().for_each(|host| host.disk.remove(&format!("{RELEASE}/etcdutl"))));
    assert_eq!(story.run("member replace host2").run("apply").serving("etcd").len(), 3);
}

#[test]
fn nothing_is_copied_from_peers_that_differ_or_in_place_of_a_wrong_archive() {
    let wrong = format!("etcd_binary_checksum={}", "a".repeat(64));
    for (mut story, words) in
        [(degraded(3).then(damage), "host1, host3 differ"), (degraded(3).set(&wrong), "wrong checksum")]
    {
        let run = story.attempt("member replace host2");
        assert!(run.exit == Some(1) && run.done().is_empty() && run.says(words), "{run}");
    }
}

#[test]
fn a_live_member_that_is_listed_as_removed_is_found_before_3_6_shuts_it_out() {
    let mut story = Story::blank(3).set("etcd_version=3.5.37").run("apply").then(|world| {
        let id = world.stored("host2", "etcd").unwrap().member;
        world.host("host1").disk.data_mut(&member_dir("etcd")).unwrap().replica.removed.insert(id);
    });
    let status = story.attempt("status");
    assert!(
        status.says("lists its live member on host2 as removed") && status.says("member replace host2"),
        "{status}"
    );
    assert_eq!(story.run("member replace host2").attempt("status").exit, Some(0));
}
