//! A restore, a recovery or a CA rotation is killed at each of its steps, and `abort` follows.

use crate::harness::installers::Installer;
use crate::harness::model::tls;
use crate::harness::{Action, On, Run, Story, When};
use crate::interruptions::is_whole;
use crate::pods;

const RESTORE: &str = "restore $SNAPSHOT";
const ROTATE: &str = "certs rotate --ca --clients-reloaded";
/// The calls that change something. A script runs to its end, so a kill at any other is the same as at one of these.
const STEPS: &str = "put_in_place|receive_snapshot|mark_staged|copy_own_data|swap_data|put_back_data|save_snapshot|\
    start_unit|start_unit_once_with|stop_unit|kill_unit|start_pod|stop_pod|restart_api_server";

#[track_caller]
fn require(holds: bool, story: &Story) {
    assert!(holds, "{}", story.told.join("\n"));
}

/// The story as it is after a kill at each such call in turn.
fn killed(story: &Story, command: &str, on: &On) -> Vec<Story> {
    let at = |number| {
        let mut story = story.clone();
        story.add_hook(When::After(on.clone().nth(number)), Action::Kill);
        let run = story.try_attempt(command);
        story.require(run).exit.is_none().then_some(story)
    };
    let stories: Vec<Story> = (1..).map_while(at).collect();
    assert!(stories.len() > 1, "`{command}` has hardly a step");
    stories
}

fn has_leftovers(story: &Story) -> bool {
    let mut paths =
        story.world.hosts.values().flat_map(|host| ["/var/lib", "/etc"].map(|top| host.disk.tree(top))).flatten();
    paths.any(|path| path.ends_with("/staging") || path.contains("ca-next"))
}

/// No host holds anything more to call off or to clean up.
#[track_caller]
fn assert_idle(story: &mut Story) {
    let run = story.attempt("abort");
    require(run.exit == Some(0) && run.changes().is_empty() && !has_leftovers(story), story);
}

#[track_caller]
fn assert_settled(story: &mut Story) {
    assert_idle(story);
    let run = story.attempt("apply --dry-run");
    require(is_whole(story) && run.exit == Some(0), story);
    assert!(run.changes().is_empty(), "{}\n{:?}", story.told.join("\n"), run.changes());
}

/// Runs `abort`, and where that is too late the command that it names. `status` must have foretold which.
fn abort_or_finish(story: &mut Story) -> Result<Run, Box<Story>> {
    let is_offered = story.attempt("status").says("`etcdform abort`");
    let run = story.attempt("abort");
    if run.exit == Some(0) {
        require(is_offered == run.says("is called off"), story);
        return Ok(run);
    }
    require(run.reason() == "too-late" && !is_offered, story);
    let hint = run.hints().next().and_then(|hint| hint.strip_prefix("finish it with `etcdform ")).unwrap();
    let finished = story.clone().run(hint.trim_end_matches('`'));
    Err(Box::new(finished))
}

/// The checker sees to it that no write is lost.
fn assert_restore_is_called_off(story: &Story, command: &str, cluster: &str, on: &On) {
    let (old, mut outcomes) = (story.checker.truths[cluster].id, [0, 0]);
    for mut story in killed(story, command, on) {
        let has_served = story.checker.truths[cluster].id != old;
        match abort_or_finish(&mut story) {
            // Only the tasks of `apply` were left.
            Ok(_) if has_served => story = story.run("apply"),
            Ok(_) => outcomes[0] += 1,
            Err(finished) => (story, outcomes[1]) = (*finished, outcomes[1] + 1),
        }
        require((story.checker.truths[cluster].id != old) == has_served, &story);
        require(story.serving(cluster) == story.members, &story);
        assert_settled(&mut story);
    }
    assert!(outcomes[0] > 3 && outcomes[1] > 0, "{outcomes:?}");
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn a_restore_is_called_off_until_it_has_served() {
    assert_restore_is_called_off(&Story::founded(3).back_up(), RESTORE, "etcd", &On::call(STEPS));
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn a_restore_of_static_pods_is_called_off_with_every_api_server_ready() {
    let story = pods::adopted().back_up();
    assert_restore_is_called_off(&story, RESTORE, "etcd", &On::call(STEPS));
    pods::assert_settled(story.clone().kill_during(RESTORE, On::call("stop_pod").nth(3)).run("abort"));
    let mut early = story.kill_during(RESTORE, On::call("mark_staged").nth(3));
    let run = early.attempt("abort");
    require(run.exit == Some(0) && run.calls.iter().all(|call| !call.is_turning_point()), &early);
}

#[test]
fn a_restore_of_the_events_is_called_off_by_itself() {
    let story = Story::blank(3).set("etcd_events_cluster_enabled=true").run("apply").back_up();
    let file = story.snapshots.iter().find(|one| one.cluster == "etcd-events").unwrap().path.display().to_string();
    let mut story = story.kill_during(&format!("restore {file} --cluster etcd-events"), On::call("swap_data").nth(2));
    let run = story.attempt("abort --cluster etcd");
    require(run.exit == Some(0) && run.changes().is_empty(), &story);
    let mut story = story.run("abort");
    require(story.serving("etcd-events") == story.members, &story);
    assert_settled(&mut story);
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn an_abort_that_is_killed_is_finished_or_given_up_for_the_restore() {
    let story = Story::founded(3).back_up();
    let old = story.checker.truths["etcd"].id;
    let half_started = story.kill_during(RESTORE, On::call("start_unit_once_with"));
    require(half_started.checker.truths["etcd"].id == old, &half_started);
    for story in killed(&half_started, "abort", &On::call(STEPS)) {
        let mut called_off = story.clone().run("abort");
        require(called_off.checker.truths["etcd"].id == old, &called_off);
        assert_settled(&mut called_off);
        let mut restored = story.run(RESTORE);
        require(restored.checker.truths["etcd"].id != old, &restored);
        assert_settled(&mut restored);
    }
}

#[test]
fn a_host_that_is_away_is_taken_back_when_it_returns() {
    for step in ["kill_unit", "swap_data"] {
        let story = Story::founded(3).back_up().kill_during(RESTORE, On::call(step).nth(3)).power_off("host3");
        let refused = story.clone().power_off("host2").attempt("abort");
        assert!(refused.reason() == "unreachable" && refused.says("--lost"), "{refused}");

        let mut story = story;
        let run = story.attempt("abort");
        require(run.exit == Some(1) && run.says("once it is back") && story.serving("etcd").len() == 2, &story);
        let mut story = story.power_on("host3");
        require(!story.attempt("status").says("a restore was begun"), &story);
        let mut story = story.run("abort");
        require(story.serving("etcd").len() == 3, &story);
        assert_settled(&mut story);
    }
}

#[test]
fn a_restored_cluster_that_has_served_is_not_given_up_even_while_it_is_stopped() {
    let story = Story::founded(3).back_up().kill_during(RESTORE, On::call("start_unit_once_with").nth(3));
    let mut story = story.stop("host1").stop("host2").stop("host3");
    let run = story.attempt("abort");
    assert!(run.reason() == "too-late" && run.says("may have accepted writes"), "{run}");
}

#[test]
fn a_held_member_stays_down_and_blank_hosts_are_blank_again() {
    let held = Story::founded(3).back_up().run("member stop host3").kill_during(RESTORE, On::call("swap_data").nth(3));
    let held = held.run("abort").reboot("host3");
    require(held.serving("etcd") == ["host1", "host2"], &held);
    assert_settled(&mut held.run("member start host3"));

    let blank = ["host1", "host2", "host3"].into_iter().fold(Story::founded(3).back_up(), Story::wipe);
    let mut blank = blank.kill_during(RESTORE, On::call("swap_data").nth(3)).run("abort");
    require(blank.members.iter().all(|host| blank.world.stored(host, "etcd").is_none()), &blank);
    require(blank.attempt("apply").reason() == "remembered", &blank);
    assert_settled(&mut blank.run(RESTORE));
}

#[test]
fn a_restore_over_another_that_had_replaced_data_can_only_be_finished() {
    let first = Story::founded(3).back_up();
    let earlier = format!("restore {}", first.snapshots[0].path.display());
    let story = first.back_up();
    let mut over_stopped = story.clone().kill_during(&earlier, On::call("kill_unit").nth(3));
    over_stopped = over_stopped.kill_during(RESTORE, On::call("swap_data")).run("abort");
    assert_settled(&mut over_stopped);
    let mut over_swapped =
        story.kill_during(&earlier, On::call("swap_data")).kill_during(RESTORE, On::call("swap_data"));
    assert_settled(&mut abort_or_finish(&mut over_swapped).err().unwrap());
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn a_recovery_is_called_off_until_the_survivor_has_its_new_data() {
    const RECOVER: &str = "recover --lost host3,host4,host5";
    const LOST: [&str; 3] = ["host3", "host4", "host5"];
    let story = LOST.into_iter().fold(Story::founded(5), Story::power_off);
    let (lineage, mut outcomes) = (story.checker.truths["etcd"].replica.lineage, [0, 0]);
    for mut story in killed(&story, RECOVER, &On::call(STEPS)) {
        let is_recovered = story.checker.truths["etcd"].replica.lineage != lineage;
        match abort_or_finish(&mut story) {
            Ok(_) if is_recovered => require(story.serving("etcd") == ["host1", "host2"], &story),
            Ok(_) => {
                outcomes[0] += 1;
                let mut story = LOST.into_iter().fold(story.reboot("host2"), Story::power_on);
                require(story.checker.truths["etcd"].replica.lineage == lineage, &story);
                assert_settled(&mut story);
            }
            Err(mut finished) => {
                outcomes[1] += 1;
                require(finished.serving("etcd") == ["host1", "host2"], &finished);
                assert_idle(&mut finished);
            }
        }
    }
    assert!(outcomes[0] > 3 && outcomes[1] > 0, "{outcomes:?}");
}

#[test]
fn a_recovery_is_called_off_once_the_lost_hosts_are_back() {
    for story in [Story::founded(3), pods::adopted(), Story::built_by(Installer::ByHand)] {
        let story = story.power_off("host2").power_off("host3");
        let mut story = story.kill_during("recover --lost host2,host3", On::call("mark_staged"));
        let refused = story.clone().power_on("host2").power_off("host1").attempt("abort");
        assert!(refused.reason() == "unreachable", "{refused}");
        story = story.power_on("host2").power_on("host3").run("abort");
        require(is_whole(&story), &story);
        assert_settled(&mut story.run("apply"));
    }
}

fn trusted_keys(story: &Story) -> Vec<Vec<Vec<u8>>> {
    let files = story.world.hosts.values().filter_map(|host| host.disk.text(story.world.ca_file));
    files.map(|text| tls::public_keys(text).into_iter().collect()).collect()
}

fn assert_rotation_is_called_off(story: &Story, on: &On) {
    let (old, mut outcomes) = (trusted_keys(story), [0, 0]);
    for mut story in killed(story, ROTATE, on) {
        let has_dropped = trusted_keys(&story).iter().zip(&old).any(|(now, old)| !now.contains(&old[0]));
        match abort_or_finish(&mut story) {
            Ok(_) if has_dropped => story = story.run("apply"),
            Ok(_) => {
                outcomes[0] += 1;
                require(trusted_keys(&story) == old, &story);
            }
            Err(finished) => (story, outcomes[1]) = (*finished, outcomes[1] + 1),
        }
        assert_settled(&mut story);
    }
    assert!(outcomes[0] > 2 && outcomes[1] > 0, "{outcomes:?}");
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn a_rotation_is_called_off_until_the_old_ca_is_dropped() {
    assert_rotation_is_called_off(&Story::founded(3), &On::call("put_in_place").with("record.json"));
}

#[test]
#[ignore = "takes minutes"]
fn sweep_of_rotations_that_are_called_off() {
    for story in [Story::founded(3), without_the_ca_key(), pods::adopted()] {
        assert_rotation_is_called_off(&story, &On::call(STEPS));
    }
}

fn without_the_ca_key() -> Story {
    Story::founded(3)
        .then(|world| world.hosts.values_mut().for_each(|host| host.disk.remove("/etc/ssl/etcd/ssl/ca-key.pem")))
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn a_paused_rotation_is_called_off_even_by_an_abort_that_is_killed() {
    for story in [Story::founded(3), without_the_ca_key()] {
        let old = trusted_keys(&story);
        let paused = story.run("certs rotate --ca");
        require(trusted_keys(&paused) != old, &paused);
        for story in killed(&paused, "abort", &On::call("put_in_place").with("/ca.pem")) {
            assert_settled(&mut story.clone().run(ROTATE).run(ROTATE));
        }
        for story in killed(&paused, "abort", &On::call(STEPS)) {
            let mut story = story.run("abort");
            require(trusted_keys(&story) == old, &story);
            assert_settled(&mut story);
        }
    }
}

#[test]
fn a_rotation_stays_on_record_while_a_host_is_away_and_outlasts_a_restore() {
    let story = Story::founded(3).back_up();
    let (old, paused) = (trusted_keys(&story), story.run("certs rotate --ca"));
    let mut away = paused.clone().power_off("host3");
    require(away.attempt("abort").exit == Some(1), &away);
    let mut back = away.power_on("host3").run("abort");
    require(trusted_keys(&back) == old, &back);
    assert_settled(&mut back);

    let mut both = paused.kill_during(RESTORE, On::call("kill_unit"));
    let run = both.attempt("abort");
    require(run.exit == Some(0) && run.says("stays unfinished") && trusted_keys(&both) != old, &both);
    assert_settled(&mut both.run("abort"));
}

#[test]
fn a_change_of_version_is_not_for_abort() {
    let run = Story::founded(3).kill_during("upgrade --to 3.7.1", On::call("start_unit")).attempt("abort");
    assert!(run.exit == Some(3) && run.says("etcdform downgrade"), "{run}");
}
