//! Each way in which two clusters come to serve, and the way back to one.
//!
//! The checker fails a run that ends a side without a snapshot of it, or unasked ends the side that holds more.

use serde_json::{Value, json};

use crate::harness::model::data::Data;
use crate::harness::model::{Place, World, member_dir};
use crate::harness::{Action, On, Story, When};
use crate::unlisted::without_records;

const ALL: [&str; 3] = ["host1", "host2", "host3"];
const UNIT: &str = "etcd.service";

fn write_on(world: &mut World, host: &str, writes: usize) {
    for _ in 0..writes {
        let key = world.serial() as u32;
        assert!(world.write(&Place::new(host, UNIT), Some(key)).is_ok());
    }
}

/// Starts a host's member on new data, as a first start or a restore by hand makes it.
fn start_afresh(world: &mut World, host: &str, initial_cluster: &str, keeps_keys: bool) {
    let before = world.stored(host, "etcd").unwrap().replica.keyspace.clone();
    world.wipe(host, "etcd");
    let name = if initial_cluster.contains(host) { host } else { "default" };
    let mut data = Data::bootstrap(name, initial_cluster, "by hand", world.serial()).unwrap();
    if keeps_keys {
        (data.replica.keyspace, data.replica.lineage) = (before, world.serial());
    }
    world.host(host).disk.put_data(&member_dir("etcd"), data);
    world.start(host, UNIT).unwrap();
}

fn split_finding(story: &mut Story) -> Value {
    let run = story.attempt("status");
    let first = run.list("findings")[0].clone();
    assert!(run.exit == Some(4) && first["code"] == "split-brain", "{run}");
    let sides = first["details"].as_array().unwrap().iter().filter(|line| line.as_str().unwrap().contains(", with "));
    assert_eq!(sides.count(), story.world.quorums.len(), "{run}");
    first
}

/// By the first command in the hint.
fn follow(story: Story, finding: &Value) -> Story {
    let command = finding["hint"].as_str().unwrap().split('`').nth(1).unwrap().strip_prefix("etcdform ").unwrap();
    let mut story = story.run(command);
    let status = story.attempt("status");
    assert!(status.exit == Some(0) && story.serving("etcd") == ALL, "{}", story.told.join("\n"));
    story
}

/// host1 has all the data, and the two others have founded an empty cluster that lists it.
fn beside_an_empty_majority() -> Story {
    let mut story = Story::founded(1).members(&[1, 2, 3]);
    // This gives the two their files, and no more.
    story.add_hook(When::Before(On::call("etcd.add_learner")), Action::Kill);
    story.attempt("apply");
    story.then(|world| {
        let members = "host1=https://192.0.2.1:2380,host2=https://192.0.2.2:2380,host3=https://192.0.2.3:2380";
        for host in ["host2", "host3"] {
            let data = Data::bootstrap(host, members, "by hand", world.serial()).unwrap();
            world.host(host).disk.put_data(&member_dir("etcd"), data);
            world.start(host, UNIT).unwrap();
        }
    })
}

#[test]
fn an_empty_majority_never_takes_the_place_of_the_member_with_the_data() {
    for mut story in [beside_an_empty_majority(), without_records(beside_an_empty_majority())] {
        let finding = split_finding(&mut story);
        assert_eq!(finding["remedy"]["command"], json!(["recover", "--keep", "host1"]));
        for command in ["member replace host1", "member remove host1", "apply", "recover", "restart"] {
            assert_eq!(story.attempt(command).exit, Some(3), "{command}");
        }
        follow(story, &finding);
    }
}

#[test]
fn nor_does_it_while_that_member_is_stopped() {
    let mut story = without_records(beside_an_empty_majority()).stop("host1");
    let run = story.attempt("member replace host1");
    assert!(run.exit == Some(3) && run.says("etcd is empty"), "{run}");
}

#[test]
fn the_end_of_a_split_can_be_killed_at_each_step() {
    for moment in ["save_snapshot", "stop_unit", "set_data_aside", "etcd.add_learner"] {
        let story = beside_an_empty_majority().kill_during("recover --keep host1", On::call(moment));
        assert_eq!(story.run("recover --keep host1").serving("etcd"), ALL);
    }
}

#[test]
fn one_snapshot_restored_by_hand_on_each_host_makes_three_clusters() {
    let mut story = Story::founded(3);
    story.checker.forget("etcd");
    story = story.then(|world| {
        ALL.into_iter().for_each(|host| world.stop(host, UNIT));
        ALL.into_iter().for_each(|host| start_afresh(world, host, "default=https://localhost:2380", true));
        write_on(world, "host2", 50);
    });
    for mut story in [story.clone(), without_records(story)] {
        let finding = split_finding(&mut story);
        assert!(finding["remedy"]["person"].as_str().unwrap().contains("--keep host2"), "{finding}");
        assert!(story.attempt("status").says("but its settings say https://192.0.2.2:2380"));
        follow(story, &finding);
    }
}

pub fn forced_alone(story: Story, host: &'static str, writes: usize) -> Story {
    story.stop(host).then(|world| {
        let lineage = world.serial();
        let data = world.host(host).disk.data_mut(&member_dir("etcd")).unwrap();
        data.force_new_cluster(lineage);
        // The others do not hear from it.
        data.replica.removed.clear();
        data.replica.term += 9;
        world.start(host, UNIT).unwrap();
        write_on(world, host, writes);
    })
}

#[test]
fn a_member_that_serves_alone_is_replaced_only_if_it_holds_less() {
    let mut poorer = forced_alone(Story::founded(3), "host3", 0);
    let finding = split_finding(&mut poorer);
    assert_eq!(finding["remedy"]["command"], json!(["member", "replace", "host3"]));
    follow(poorer, &finding);
    let mut richer = forced_alone(Story::founded(3), "host3", 500);
    let finding = split_finding(&mut richer);
    assert!(finding["remedy"]["person"].is_string() && richer.attempt("member replace host3").exit == Some(3));
    assert_eq!(richer.clone().run("recover --keep host1").serving("etcd"), ALL);
    follow(richer, &finding);
}

#[test]
fn a_replaced_cluster_that_returns_goes_unasked_only_if_it_holds_less() {
    let story = Story::founded(3).back_up().power_off("host2").power_off("host3");
    let story = story.run("restore $SNAPSHOT --lost host2,host3").power_on("host2").power_on("host3");
    let mut poorer = story.clone().then(|world| write_on(world, "host1", 500));
    poorer.checker.write_as_a_client(&mut poorer.world);
    let finding = split_finding(&mut poorer);
    assert_eq!(finding["remedy"]["command"], json!(["apply"]));
    follow(poorer, &finding);
    let mut richer = story.then(|world| write_on(world, "host2", 500));
    let finding = split_finding(&mut richer);
    assert_eq!(richer.attempt("apply").exit, Some(3));
    assert_eq!(richer.clone().run("recover --keep host1").serving("etcd"), ALL);
    follow(richer, &finding);
}

#[test]
fn a_replaced_cluster_that_has_taken_a_write_goes_only_by_choice_however_few_its_keys() {
    let story = Story::founded(3).back_up().power_off("host2").power_off("host3");
    let story = story.run("restore $SNAPSHOT --lost host2,host3").power_on("host2").power_on("host3");
    let mut story = story.then(|world| write_on(world, "host1", 500)).then(|world| write_on(world, "host2", 5));
    let finding = split_finding(&mut story);
    assert!(finding["remedy"]["person"].is_string(), "{finding}");
    for command in ["apply", "member replace host2"] {
        assert_eq!(story.attempt(command).exit, Some(3), "{command}");
    }
    assert_eq!(story.run("recover --keep host1").serving("etcd"), ALL);
}

#[test]
fn a_plan_says_when_the_data_that_it_sets_aside_has_later_writes() {
    let story = Story::founded(3).power_off("host2").power_off("host3").run("recover --lost host2,host3");
    let story = story.power_off("host1").power_on("host2").power_on("host3");
    let warns = |story: Story| {
        let run = story.stop("host2").stop("host3").power_on("host1").attempt("plan");
        run.says("the old data on host2 holds writes that etcd never got")
    };
    assert!(!warns(story.clone()));
    assert!(warns(story.then(|world| write_on(world, "host2", 5))));
}
