//! Each long command is killed at each of its turning points, and running it again finishes it.

use crate::harness::{Action, On, Story, When};

pub fn assert_resumes(story: Story, command: &str, is_done: impl Fn(&Story) -> bool) {
    for number in 1.. {
        let mut story = story.clone();
        story.add_hook(When::After(On::turning_point().nth(number)), Action::Kill);
        let run = story.try_attempt(command);
        let was_killed = story.require(run).exit.is_none();
        let story = if was_killed { story.run(command) } else { story };
        assert!(is_done(&story), "{}", story.told.join("\n"));
        if !was_killed {
            return assert!(number > 2, "`{command}` has hardly a turning point");
        }
    }
}

pub fn is_whole(story: &Story) -> bool {
    story.serving("etcd") == story.members
        && story.checker.truths["etcd"].replica.voters().count() == story.members.len()
}

fn runs(story: &Story, version: &str) -> bool {
    let quorum = &story.world.quorums[0];
    is_whole(story) && quorum.members.iter().all(|place| story.world.process(place).version.to_string() == version)
}

#[test]
fn bootstrap() {
    assert_resumes(Story::blank(3), "apply", is_whole);
}

#[test]
fn replace() {
    assert_resumes(Story::founded(3), "member replace host1", is_whole);
}

#[test]
fn upgrade() {
    assert_resumes(Story::founded(3), "upgrade --to 3.7.1", |story| runs(story, "3.7.1"));
}

#[test]
fn an_upgrade_that_is_run_again_tidies_up_on_every_host() {
    // Each of the three hosts records the beginning and the end.
    for written in 1..=6 {
        let record = On::call("put_in_place").with("record.json").nth(written);
        let story = Story::founded(3).kill_during("upgrade --to 3.7.1", record);
        let run = story.run("upgrade --to 3.7.1").attempt("apply --dry-run");
        assert!(run.exit == Some(0) && run.changes().is_empty(), "killed after {written}: {run}");
    }
}

#[test]
fn downgrade() {
    assert_resumes(Story::founded(3), "downgrade --to 3.5.37", |story| runs(story, "3.5.37"));
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn restore() {
    let story = Story::founded(3).back_up();
    let old = story.checker.truths["etcd"].id;
    assert_resumes(story, "restore $SNAPSHOT", |story| is_whole(story) && story.checker.truths["etcd"].id != old);
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn recover() {
    assert_resumes(Story::founded(3).wipe("host2").wipe("host3"), "recover", is_whole);
}

#[test]
fn a_lost_link_is_dialled_again() {
    let mut story = Story::founded(3).after(On::call("stop_unit"), |world| world.host("host2").cut_links());
    let run = story.attempt("restart");
    assert!(run.exit == Some(0) && run.says("a link was lost"), "{run}");
    assert_eq!(run.calls.iter().filter(|call| call.name == "start_unit").count(), 3);
}

#[test]
fn a_member_that_fails_after_the_preview_stops_the_restarts() {
    let mut story = Story::founded(3).after_preview(|world| world.power_off("host3"));
    let run = story.attempt("restart");
    assert!(run.exit != Some(0) && run.calls.iter().all(|call| call.name != "stop_unit"), "{run}");
}
