//! From plain HTTP to TLS, on a cluster that must serve throughout.

use crate::harness::Story;
use crate::interruptions::{assert_resumes, is_whole};

fn plain() -> Story {
    Story::blank(3).set("etcd_peer_tls=false").set("etcd_client_tls=false").run("apply")
}

/// How many members have this scheme among these listeners.
fn speaking(story: &Story, listeners: &str, scheme: &str) -> usize {
    let members = &story.world.quorums[0].members;
    members.iter().filter(|place| story.world.process(place).speaks(listeners, scheme)).count()
}

fn has_moved(story: &Story) -> bool {
    let lists = ["ETCD_LISTEN_CLIENT_URLS", "ETCD_LISTEN_PEER_URLS"];
    is_whole(story) && lists.map(|listeners| speaking(story, listeners, "http")) == [0, 0]
}

const MOVE: &str = "apply -e etcd_peer_tls=true -e etcd_client_tls=true";

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn a_move_that_is_killed_anywhere_is_finished() {
    assert_resumes(plain(), MOVE, has_moved);
}

#[test]
fn no_peer_moves_while_a_member_that_could_not_dial_it_is_away() {
    let mut story = plain().run(&format!("{MOVE} --tags certificates")).power_off("host3");
    let run = story.attempt(MOVE);
    assert!(run.exit != Some(0) && speaking(&story, "ETCD_LISTEN_PEER_URLS", "https") == 0, "{run}");
    assert!(has_moved(&story.power_on("host3").run(MOVE)));
}

#[test]
fn a_wiped_member_rejoins_in_the_middle_of_a_move() {
    let mut story = plain().run("apply -e etcd_peer_tls=true").wipe("host2");
    let run = story.attempt(MOVE);
    assert!(run.exit == Some(1) && run.says("goes on once host2 has joined") && is_whole(&story), "{run}");
    assert!(has_moved(&story.run(MOVE)));
}

#[test]
fn tls_is_never_taken_away_but_plain_listeners_can_reopen() {
    let mut story = Story::founded(3);
    for side in ["peer", "client"] {
        let run = story.attempt(&format!("apply -e etcd_{side}_tls=false"));
        assert!(run.exit == Some(3) && run.says("never takes that away"), "{run}");
    }
    let story = story.run("apply -e etcd_client_tls=both");
    assert_eq!(["http", "https"].map(|scheme| speaking(&story, "ETCD_LISTEN_CLIENT_URLS", scheme)), [3, 3]);
}
