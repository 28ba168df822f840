//! Two faults at once, mended by a driver that only follows the remedies in `status --json`.

use serde_json::Value;

use crate::harness::checker::RECORD;
use crate::harness::model::data::Flaw;
use crate::harness::model::{World, member_dir};
use crate::harness::{On, Story};

const UNIT: &str = "etcd.service";
const DISK: &str = "/var/lib/etcd";
const AWAY: &str = "/var/lib/etcd-unmounted";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Stopped,
    Wiped,
    PoweredOff,
    BadPages,
    DiskFull,
    NotMounted,
    NoSpaceAlarm,
}

use Fault::*;

const FAULTS: [Fault; 7] = [Stopped, Wiped, PoweredOff, BadPages, DiskFull, NotMounted, NoSpaceAlarm];

impl Fault {
    fn strike(self, world: &mut World, host: &str) {
        if self != NoSpaceAlarm {
            world.stop(host, UNIT);
        }
        match self {
            Stopped => {}
            Wiped => world.wipe(host, "etcd"),
            PoweredOff => world.power_off(host),
            BadPages => world.host(host).disk.data_mut(&member_dir("etcd")).unwrap().flaw = Some(Flaw::BadPages),
            DiskFull => world.host(host).is_full = true,
            NotMounted => {
                world.host(host).mounts.clear();
                world.host(host).disk.rename(&member_dir("etcd"), AWAY);
            }
            NoSpaceAlarm => world.fill("etcd"),
        }
        if matches!(self, BadPages | DiskFull) {
            world.start(host, UNIT).unwrap();
        }
    }
}

/// Does what a finding asks of a person, on the host that it names.
fn play_the_person(world: &mut World, finding: &Value) {
    let message = finding["message"].as_str().unwrap();
    let host = world.hosts.keys().find(|host| message.contains(*host)).cloned().unwrap_or_default();
    match finding["code"].as_str().unwrap() {
        "host-unreachable" => world.power_on(&host),
        "disk-full" => world.host(&host).is_full = false,
        "not-mounted" => {
            world.host(&host).mounts.insert(DISK.into());
            world.host(&host).disk.rename(AWAY, &member_dir("etcd"));
        }
        _ => panic!("no person could act on {finding}"),
    }
}

/// A step is one `status`, and each of its remedies in turn. The checker sees to it that no write is lost.
fn cure(mut story: Story) {
    for _ in 0..3 {
        let mut followed = Vec::new();
        for finding in story.attempt("status").list("findings") {
            match finding["remedy"]["command"].as_array() {
                Some(words) if followed.contains(words) => {}
                Some(words) => {
                    followed.push(words.clone());
                    story.attempt(&words.iter().map(|word| word.as_str().unwrap()).collect::<Vec<_>>().join(" "));
                }
                None => story = story.then(|world| play_the_person(world, finding)),
            }
        }
    }
    let is_well = story.attempt("status").exit == Some(0) && story.attempt("apply").exit == Some(0);
    assert!(is_well && story.serving("etcd") == story.members, "{}", story.told.join("\n"));
}

fn on_own_disks(members: usize) -> Story {
    let mount = |world: &mut World| world.hosts.values_mut().for_each(|host| _ = host.mounts.insert(DISK.into()));
    Story::blank(members).then(mount).run("apply")
}

fn cure_every_pair(members: usize) {
    let founded = on_own_disks(members);
    for (index, first) in FAULTS.into_iter().enumerate() {
        for second in FAULTS.into_iter().skip(index) {
            let mut story = founded.clone().then(|world| second.strike(world, "host2"));
            story = story.then(|world| first.strike(world, "host1"));
            story.told.push(format!("host1: {first:?}, host2: {second:?}"));
            cure(story);
        }
    }
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn every_pair_of_faults_among_three_members() {
    cure_every_pair(3);
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn every_pair_of_faults_among_five_members() {
    cure_every_pair(5);
}

#[test]
fn no_remedy_gives_up_a_host_that_only_refuses_the_login() {
    let story = Story::founded(5).wipe("host3").wipe("host4").wipe("host5");
    let remedy = |mut story: Story| {
        let findings = story.attempt("status").list("findings").to_vec();
        findings.iter().find(|finding| finding["code"] == "majority-lost").unwrap()["remedy"].to_string()
    };
    assert!(remedy(story.clone().power_off("host2")).contains(r#""--lost","host2""#));
    let refused = remedy(story.then(|world| world.host("host2").refuses_login = true));
    assert!(refused.contains("mend the login to host2") && !refused.contains("--lost"), "{refused}");
}

fn with_wrong_values(story: Story, hosts: &[&str]) -> Story {
    story.then(|world| {
        for host in hosts {
            world.host(host).disk.data_mut(&member_dir("etcd")).unwrap().flaw = Some(Flaw::WrongValue);
        }
    })
}

#[test]
fn a_joiner_is_not_fed_by_an_outvoted_leader() {
    let leader = Story::founded(3).world.quorums[0].leader.host.clone();
    let run = with_wrong_values(Story::founded(3), &[&leader]).members(&[1, 2, 3, 4]).attempt("apply");
    let first = run.calls.iter().find(|call| ["etcd.move_leader", "etcd.add_learner"].contains(&call.name.as_str()));
    assert!(first.is_some_and(|call| call.name == "etcd.move_leader") && run.says("is outvoted"), "{run}");
}

#[test]
fn without_a_majority_that_agrees_nothing_restarts_or_joins() {
    let mut story = with_wrong_values(Story::founded(3), &["host1", "host2"]).members(&[1, 2, 3, 4]);
    for command in ["restart", "apply"] {
        let run = story.attempt(command);
        assert!(run.exit == Some(3) && run.says("no majority agrees"), "{run}");
    }
}

#[test]
fn survivors_that_differ_are_not_chosen_between() {
    let story = ["host3", "host4", "host5"].into_iter().fold(Story::founded(5), Story::wipe);
    let run = with_wrong_values(story, &["host1"]).attempt("recover");
    assert!(run.exit == Some(3) && run.says("name the damaged ones in --lost"), "{run}");
}

#[test]
fn two_disks_that_are_gone_for_good_can_be_replaced() {
    let mut story =
        on_own_disks(5).then(|world| ["host2", "host3"].into_iter().for_each(|host| NotMounted.strike(world, host)));
    assert!(story.attempt("member replace host2").says("member remove host3"));
    story = story.run("member remove host3").run("member replace host2").run("member replace host3");
    assert_eq!(story.serving("etcd").len(), 5);
}

#[test]
fn a_host_whose_record_is_damaged_is_not_lost() {
    let mut story = Story::founded(3).stop("host1").stop("host2").then(|world| {
        ["host1", "host2"].into_iter().for_each(|host| _ = world.host(host).disk.write(RECORD, ""));
    });
    assert_eq!(story.attempt("status").list("findings")[0]["code"], "record-damaged");
    let run = story.attempt("recover --lost host1,host2");
    assert!(run.exit == Some(3) && run.says("is damaged"), "{run}");
}

#[test]
fn a_run_with_no_change_compares_no_hashes() {
    let mut story = Story::founded(3);
    for command in ["apply", "status"] {
        assert!(story.attempt(command).calls.iter().all(|call| call.name != "etcd.hash"));
    }
}

#[test]
fn a_member_that_starts_after_its_disk_was_read_has_not_lost_its_data() {
    let mut story = Story::founded(3).stop("host1");
    story = story.then(|world| world.host("host1").disk.rename(&member_dir("etcd"), AWAY));
    story = story.before(On::call("etcd.status"), |world| {
        world.host("host1").disk.rename(AWAY, &member_dir("etcd"));
        world.start("host1", UNIT).unwrap();
    });
    let run = story.attempt("status");
    assert!(run.exit == Some(0) && run.list("findings").is_empty(), "{run}");
}
