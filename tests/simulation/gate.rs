//! One scenario for each of the gate's checks. In each, the cluster changes after the plan has been made.

use crate::harness::model::data::{Data, Flaw, Member};
use crate::harness::model::{World, member_dir};
use crate::harness::{On, Run, Story};

const UNIT: &str = "etcd.service";
const AFTER_THE_STEP: &str = "the run stopped after this step";

fn count(run: &Run, function: &str) -> usize {
    run.calls.iter().filter(|call| call.name == function).count()
}

#[track_caller]
fn stopped(mut story: Story, command: &str, objection: &str) -> Run {
    let run = story.attempt(command);
    assert!(matches!(run.exit, Some(1 | 3)) && run.says(objection), "{run}");
    run
}

/// The leader of three, and then its followers.
fn roles(story: &Story) -> [String; 3] {
    let (leader, mut hosts) = (&story.world.quorums[0].leader.host, story.members.clone());
    hosts.sort_by_key(|host| host != leader);
    hosts.try_into().unwrap()
}

fn add_member(world: &mut World, member: Member) {
    let quorum = world.quorums[0].clone();
    world.commit(&quorum, |replica| {
        replica.removed.remove(&member.id);
        replica.members.push(member);
    });
}

fn add_a_stranger(world: &mut World) {
    add_member(
        world,
        Member { id: 7, peer_url: "https://192.0.2.99:2380".into(), is_learner: true, ..Member::default() },
    );
}

fn snapshot() -> On {
    On::call("save_snapshot")
}

#[test]
fn a_member_that_fails_while_requests_are_held_keeps_the_old_leader_running() {
    let story = Story::founded(3).group("kube_control_plane", &["host4"]).run("apply");
    let [leader, follower, _] = roles(&story);
    let story = story.after(On::call("release_requests"), move |world| world.stop(&follower, UNIT));
    let run = stopped(story, &format!("restart --limit {leader}"), "would cost etcd its quorum");
    assert_eq!((count(&run, "hold_requests"), count(&run, "stop_unit")), (3, 0));
}

#[test]
fn no_member_stops_at_the_cost_of_the_quorum() {
    let story = Story::founded(3).after(snapshot(), |world| world.stop("host3", UNIT));
    let run = stopped(story, "restart --limit host2", "restarting host2 would cost etcd its quorum");
    assert_eq!(count(&run, "stop_unit"), 0);
}

#[test]
fn the_leader_hands_over_before_it_stops() {
    let mut story = Story::founded(3);
    let [leader, ..] = roles(&story);
    let run = story.attempt(&format!("restart --limit {leader}"));
    let steps = run.calls.iter().filter(|call| ["etcd.move_leader", "stop_unit"].contains(&call.name.as_str()));
    assert_eq!(steps.map(|call| call.name.as_str()).collect::<Vec<_>>(), ["etcd.move_leader", "stop_unit"]);
}

#[test]
fn a_removal_that_would_cost_the_quorum_does_not_begin() {
    let [leader, follower, _] = roles(&Story::founded(3));
    let story = Story::founded(3).after(snapshot(), move |world| world.stop(&follower, UNIT));
    let run = stopped(story, &format!("member remove {leader}"), "would cost etcd its quorum");
    assert_eq!(count(&run, "etcd.move_leader"), 0);
}

#[test]
fn a_removal_is_judged_again_before_each_try() {
    let [leader, follower, _] = roles(&Story::founded(3));
    let story = Story::founded(3).after(On::call("etcd.move_leader"), move |world| world.stop(&follower, UNIT));
    let run = stopped(story, &format!("member remove {leader}"), "would cost etcd its quorum");
    assert_eq!(count(&run, "etcd.remove"), 0);
}

#[test]
fn what_is_cleared_away_as_a_leftover_must_not_be_a_member() {
    let story = Story::founded(3);
    let data = story.world.stored("host3", "etcd").unwrap();
    let member = data.replica.member(data.member).unwrap().clone();
    let story = story.after(On::call("etcd.try_write"), |world| add_member(world, member));
    let run = stopped(story, "member remove host3", "host3 has a member of etcd, where the plan expected none");
    assert_eq!(count(&run, "set_data_aside"), 0);
}

#[test]
fn data_is_not_moved_from_under_a_member_that_answers() {
    let story = Story::founded(1).after(On::call("disable_unit"), |world| world.start("host1", UNIT).unwrap());
    let run = stopped(story, "reset", "still answers on host1");
    assert_eq!(count(&run, "set_data_aside"), 0);
}

#[test]
fn a_recovery_is_called_off_when_the_quorum_returns() {
    let story = Story::founded(3).power_off("host2").power_off("host3");
    let story = story.after(On::call("read_raft_snapshot").nth(2), |world| world.power_on("host2"));
    let run = stopped(story, "recover --lost host2,host3", "has a quorum again");
    assert_eq!(count(&run, "stop_unit"), 0);
}

#[test]
fn nothing_is_bootstrapped_beside_a_cluster_that_answers() {
    let other = Data::bootstrap("etcd1", "etcd1=https://192.0.2.1:2380", "other", 1).unwrap();
    let story = Story::blank(1).after(On::call("reload_units"), |world| {
        world.host("host1").disk.put_data(&member_dir("etcd"), other);
        world.start("host1", UNIT).unwrap();
    });
    let run = stopped(story, "apply", "etcd is not bootstrapped, since cluster");
    assert_eq!(count(&run, "stop_unit"), 0);
}

#[test]
fn no_step_begins_once_the_members_are_others() {
    let run = stopped(Story::founded(3).after(snapshot(), add_a_stranger), "restart", "newly listed");
    assert_eq!(count(&run, "stop_unit"), 0);
}

#[test]
fn trust_does_not_change_once_the_members_are_others() {
    let story = Story::founded(3).after(On::call("enter_lock"), add_a_stranger);
    let run = stopped(story, "certs rotate --ca --clients-reloaded", "newly listed");
    let writes_ca =
        |change: &&serde_json::Value| change["target"].as_str().is_some_and(|path| path.ends_with("/ca.pem"));
    assert_eq!(run.done().iter().find(writes_ca), None);
}

#[test]
fn a_step_must_leave_a_quorum() {
    let story = Story::founded(3).after(On::call("etcd.remove"), |world| world.stop("host2", UNIT));
    assert!(stopped(story, "member remove host3", "etcd has no quorum").says(AFTER_THE_STEP));
}

#[test]
fn a_step_must_leave_the_expected_members() {
    let run = stopped(Story::founded(3).after(On::call("start_unit"), add_a_stranger), "restart", "newly listed");
    assert!(run.says(AFTER_THE_STEP) && count(&run, "stop_unit") == 1, "{run}");
}

#[test]
fn a_step_must_raise_no_alarm() {
    let run =
        stopped(Story::founded(3).after(On::call("start_unit"), |world| world.fill("etcd")), "restart", "NOSPACE");
    assert!(run.says(AFTER_THE_STEP) && count(&run, "stop_unit") == 1, "{run}");
}

#[test]
fn success_needs_a_write_to_be_accepted_even_with_nothing_to_do() {
    let outgrow =
        |world: &mut World| world.host("host2").disk.data_mut(&member_dir("etcd")).unwrap().free_bytes = 1 << 40;
    stopped(Story::founded(3).after_preview(outgrow), "apply", "refuses every write");
}

#[test]
fn success_needs_even_an_earlier_alarm_to_be_over() {
    let run = stopped(Story::founded(3).fill(), "restart", "NOSPACE");
    assert_eq!(count(&run, "start_unit"), 3);
}

#[test]
fn success_needs_every_member_to_serve() {
    let [_, follower, _] = roles(&Story::founded(3));
    let objection = format!("etcd on {follower} does not serve");
    stopped(
        Story::founded(3).after(On::call("start_unit").nth(3), move |world| world.stop(&follower, UNIT)),
        "restart",
        &objection,
    );
}

#[test]
fn history_is_not_dropped_unless_the_preview_showed_it() {
    let story = Story::founded(3).after_preview(|world| world.fill("etcd"));
    let run = stopped(story, "defrag", "changes that the plan did not show");
    assert_eq!((run.exit, count(&run, "etcd.compact")), (Some(3), 0));
}

#[test]
fn a_write_that_is_denied_is_not_an_accepted_one() {
    let story = Story::founded(3).then(|world| world.denies_writes = true);
    stopped(story.clone(), "apply", "may not write to etcd");
    let run = stopped(story, "restart", "may not write to etcd");
    assert!(run.says("etcd_auth_user") && count(&run, "stop_unit") == 1, "{run}");
}

#[test]
fn snapshots_that_the_preview_did_not_show_are_not_moved() {
    let story = Story::founded(3).run("backup create --limit host3");
    let [path] = &story.world.hosts["host3"].disk.list("/var/backups/etcdform")[..] else { panic!("no one backup") };
    let (path, back) = (path.clone(), path.clone());
    let story = story.then(|world| world.host("host3").disk.rename(&path, "/away"));
    let story = story.after_preview(move |world| world.host("host3").disk.rename("/away", &back));
    let run = stopped(story, "member remove host3 --no-snapshot", "host3: move-snapshots");
    assert_eq!((run.exit, count(&run, "etcd.remove")), (Some(3), 0));
}

#[test]
fn members_that_restarted_together_without_their_initial_check_must_agree_before_the_next_stops() {
    let damage = |world: &mut World| {
        world.host("host2").disk.data_mut(&member_dir("etcd")).unwrap().flaw = Some(Flaw::WrongValue);
    };
    let story = Story::founded(5).set("etcd_restart_throttle=2").after(On::call("start_unit_once_with").nth(2), damage);
    let run = stopped(story, "restart", "hold different data");
    assert_eq!(["start_unit", "start_unit_once_with", "stop_unit"].map(|function| count(&run, function)), [1, 2, 3]);
}
