//! Two installations, a bucket that they share, and runs that meet another cluster than they began with.
//!
//! The checker fails any change to a host or a backup of the site next door.

use serde_json::Value;

use crate::harness::checker::{CA_FILE, RECORD};
use crate::harness::lies::Lie;
use crate::harness::model::{CLIENT, World, formats};
use crate::harness::{On, Story};

pub const POLICY: &str = "etcd_backup_policy={'schedule': 'daily', 'max_backups': 2, 's3': {'bucket': 'backups', \
    'endpoint': 'http://192.0.2.99', 'region': 'r', 'access_key_id': 'a', 'secret_access_key': 'b'}}";
const ALL: [&str; 3] = ["host1", "host2", "host3"];
const COMMANDS: [&str; 12] = [
    "apply",
    "apply --prune",
    "restart",
    "certs rotate",
    "certs rotate --ca",
    "certs rotate --ca --clients-reloaded",
    "backup create",
    "defrag",
    "upgrade --to 3.7.1",
    "recover",
    "restore $SNAPSHOT",
    "reset --purge",
];

fn installation(story: &Story, host: &str) -> String {
    let record: Value = serde_json::from_str(story.world.hosts[host].disk.text(RECORD).unwrap()).unwrap();
    record["installation"].as_str().unwrap().to_owned()
}

/// `other1` and `other2` are its members, and `other3` is its client.
pub fn beside_another_site(story: Story) -> Story {
    story.next_door(|mut other| {
        other.members.push("other2".into());
        other.group("etcd_clients", &["other3"]).run("apply")
    })
}

#[test]
fn a_client_host_of_another_installation_is_left_alone_by_every_command() {
    let mut story =
        beside_another_site(Story::founded(3).back_up()).group("etcd_clients", &[CLIENT, "other1", "other3"]);
    assert!(story.attempt("status").says("the client host other3 belongs to another installation"));
    for command in COMMANDS.into_iter().chain(["apply --new-cluster"]) {
        let run = story.attempt(command);
        assert!(matches!(run.exit, Some(0 | 5)) && run.says("other1 belongs to another"), "{command}\n{run}");
    }
}

#[test]
fn a_member_of_another_installation_is_never_taken_for_one_of_these() {
    for host in ["other1", "other3"] {
        let mut story = beside_another_site(Story::founded(3).back_up());
        story.members.push(host.into());
        let about_it = ["replace", "stop", "start"].map(|verb| format!("member {verb} {host}"));
        for command in COMMANDS.into_iter().chain(about_it.iter().map(String::as_str)) {
            let run = story.attempt(command);
            assert!(run.exit == Some(3) && run.says(host), "{command}\n{run}");
        }
        story.attempt(&format!("member remove {host}"));
        assert_eq!(story.serving("etcd"), ALL);
    }
}

#[test]
fn a_member_of_a_cluster_that_was_never_adopted_is_left_alone_too() {
    let forget =
        |world: &mut World| ["other1", "other2"].into_iter().for_each(|host| world.host(host).disk.remove(RECORD));
    let story = beside_another_site(Story::founded(3).back_up()).then(forget);
    let (mut as_client, mut as_member) = (story.clone().group("etcd_clients", &[CLIENT, "other1"]), story);
    as_member.members.push("other1".into());
    for command in ["apply", "member replace other1", "restore $SNAPSHOT", "reset --purge"] {
        assert_eq!(as_member.attempt(command).exit, Some(3), "{command}");
        as_client.attempt(command);
    }
}

#[test]
fn a_host_that_has_gone_to_another_site_can_still_be_pruned() {
    let mut story = Story::founded(3).next_door(|other| other);
    story.world.neighbours.remove("other1");
    story.members.push("other1".into());
    let story = story.run("apply").reimage("other1").next_door(|other| other.run("apply"));
    assert_eq!(story.members(&[1, 2, 3]).run("apply --prune").serving("etcd"), ALL);
}

fn with_a_bucket() -> Story {
    Story::founded(3).set(POLICY).run("apply").tick("host1")
}

fn newest_keys(story: &Story) -> Option<Vec<u32>> {
    Some(formats::keyspace_in(&story.world.bucket.values().last()?.bytes)?.keys)
}

#[test]
fn a_rehearsal_reads_the_real_clusters_backups_and_prunes_none() {
    let story = with_a_bucket().next_door(|other| {
        let mut other = other.set(POLICY).kill_during("restore latest --new-ca", On::call("swap_data"));
        other = other.run("restore latest --new-ca");
        let run = other.attempt("restore latest --dry-run");
        assert!(run.exit == Some(0), "{run}");
        other.tick("other1").tick("other1").tick("other1")
    });
    assert_ne!(installation(&story, "other1"), installation(&story, "host1"));
    let mut story = story.tick("host2").tick("host3");
    assert_eq!(story.world.bucket.len(), 4);
    assert!(story.attempt("restore latest --dry-run").says(&format!("etcd_{}_", installation(&story, "host1"))));
}

/// As release 00b6abc left a client host's record.
fn without_endpoints(world: &mut World, host: &str) {
    let mut record: Value = serde_json::from_str(world.hosts[host].disk.text(RECORD).unwrap()).unwrap();
    record["clusters"]["etcd"].as_object_mut().unwrap().remove("endpoints").unwrap();
    world.host(host).disk.write(RECORD, record.to_string());
}

#[test]
fn a_rehearsal_that_lists_the_real_clients_is_refused_or_leaves_them_alone() {
    for (story, client) in [
        (with_a_bucket(), CLIENT),
        (with_a_bucket().then(|world| without_endpoints(world, CLIENT)), CLIENT),
        (with_a_bucket(), "host1"),
    ] {
        story.next_door(|other| {
            let mut other = other.set(POLICY).group("etcd_clients", &[client]);
            let run = other.attempt("restore latest --new-ca");
            assert!(run.exit == Some(3) && run.says("still serves"), "{run}");
            other.run("restore latest --new-ca --from-other-cluster").run("apply").run("reset")
        });
    }
}

#[test]
fn hosts_that_replace_lost_ones_take_over_their_clients_even_one_that_was_away() {
    let mut story = ALL.into_iter().fold(with_a_bucket(), Story::reimage).power_off(CLIENT);
    let lost = installation(&story, CLIENT);
    story.meant_by_latest = newest_keys(&story);
    story.attempt("restore latest --new-ca");
    let story = story.power_on(CLIENT).run("apply");
    assert!(installation(&story, CLIENT) == installation(&story, "host1") && installation(&story, CLIENT) != lost);
    assert!(story.tick("host1").tick("host1").tick("host1").world.bucket.keys().any(|key| key.contains(&lost)));
}

#[test]
fn every_client_host_must_trust_the_ca_that_a_restore_starts_with() {
    let story = Story::founded(3).group("etcd_clients", &[CLIENT, "host6"]).run("apply").back_up();
    let folder = tempfile::tempdir().unwrap();
    for name in ["ca.pem", "ca-key.pem"] {
        let text = story.world.hosts["host1"].disk.text(&CA_FILE.replace("ca.pem", name)).unwrap();
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let mut story =
        ALL.into_iter().fold(story, Story::reimage).set(&format!("etcd_ca_dir={}", folder.path().display()));
    assert_eq!(story.attempt("restore $SNAPSHOT --dry-run").exit, Some(0));
    let run = story.lie("host6", Lie::ForeignCa, &World::default()).attempt("restore $SNAPSHOT --dry-run");
    assert!(run.exit == Some(3) && run.says("not every client host trusts"), "{run}");
}

#[test]
fn backups_in_the_bucket_keep_an_empty_cluster_from_being_bootstrapped() {
    let mut story = ALL.into_iter().chain([CLIENT]).fold(with_a_bucket(), Story::reimage);
    let run = story.attempt("apply");
    assert!(run.reason() == "remembered" && run.says("the bucket holds backups"), "{run}");
    assert_eq!(story.attempt("status").list("findings")[0]["code"], "all-data-lost");
    story.run("apply --new-cluster").set("etcd_events_cluster_enabled=true").run("apply");
}

/// The checker demands the keys of the first backup.
#[test]
fn a_restore_of_latest_that_is_run_again_goes_on_with_the_same_backup() {
    let mut story =
        Story::founded(3).set(&POLICY.replace("'max_backups': 2", "'max_backups': 9")).run("apply").tick("host1");
    story.meant_by_latest = newest_keys(&story);
    for moment in ["receive_snapshot", "kill_unit"] {
        let mut again = story.clone().kill_during("restore latest", On::call(moment)).tick("host2");
        assert!(again.attempt("restore latest").says("means the same backup as before"));
        again.run("restore latest");
    }
    let mut forgotten = story.kill_during("restore latest", On::call("receive_snapshot")).tick("host2");
    forgotten.world.clock += std::time::Duration::from_secs(25 * 3600);
    let run = forgotten.attempt("restore latest");
    assert!(run.exit == Some(2) && run.says("`latest` is unclear"), "{run}");
}

#[test]
fn a_restore_at_a_time_that_is_run_again_goes_on_with_the_same_backup() {
    let hours_later = |mut story: Story| {
        story.world.clock += std::time::Duration::from_secs(3 * 3600);
        story
    };
    let story = Story::founded(3).set(&POLICY.replace("'max_backups': 2", "'max_backups': 9")).run("apply");
    let mut story = story.tick("host1");
    story.meant_by_latest = newest_keys(&story);
    let story = hours_later(story).tick("host2");
    let names: Vec<String> = story.world.bucket.keys().map(|key| key.rsplit('/').next().unwrap().to_owned()).collect();
    let mut again = hours_later(story.kill_during("restore --at 2h", On::call("receive_snapshot")));
    for (words, name) in [("--at 120m", &names[0]), ("--at 1h", &names[1]), ("latest", &names[1])] {
        let run = again.attempt(&format!("restore {words} --dry-run"));
        assert!(run.exit == Some(0) && run.says(name), "{words}: {run}");
        assert_eq!(run.says("means the same backup as before"), words == "--at 120m");
    }
    // Whoever went too far back can still choose the later one.
    assert!(again.run("restore --at 2h").attempt("restore --at 1h --dry-run").says(&names[1]));
}

/// The checker allows the woken run no harm to the colleague's cluster.
#[test]
fn a_run_that_wakes_on_another_cluster_stops() {
    let rebuilding = |story: Story| story.run("reset --purge").run("apply");
    let restoring = |story: Story| story.run("restore $SNAPSHOT");
    for command in ["reset --purge", "restore $SNAPSHOT", "restart", "member replace host2", "certs rotate --ca"] {
        for colleague in [rebuilding, restoring] {
            let run = Story::founded(3).back_up().suspended(On::call("enter_lock").nth(1), colleague).attempt(command);
            assert!(matches!(run.exit, Some(1 | 3)), "{command}\n{run}");
        }
    }
}

#[test]
fn a_woken_reset_deletes_nothing_on_a_client_host_of_the_new_cluster() {
    let mut story = Story::founded(3).suspended(On::call("require_record"), |story| story.run("reset").run("apply"));
    let run = story.attempt("reset");
    assert!(run.exit == Some(1) && story.world.hosts[CLIENT].disk.has(CA_FILE), "{run}");
}

#[test]
fn a_plans_digest_is_for_one_cluster_of_one_installation() {
    let digest = |story: &Story| story.clone().attempt("reset --purge --dry-run").json["digest"].clone();
    let first = Story::founded(3);
    assert_eq!(digest(&first), digest(&first.clone().reboot("host1")));
    assert_ne!(digest(&first), digest(&first.run("reset --purge").run("apply")));
}

#[test]
fn a_client_host_that_missed_a_reset_is_cleared_by_the_next() {
    let mut story = Story::founded(3).power_off(CLIENT);
    story.attempt("reset");
    assert!(!story.power_on(CLIENT).run("reset").world.hosts[CLIENT].disk.has(CA_FILE));
}

#[test]
fn a_client_host_with_only_another_tools_ca_is_left_alone() {
    let story = beside_another_site(Story::founded(3)).then(|world| world.host("other3").disk.remove(RECORD));
    let mut story = story.group("etcd_clients", &[CLIENT, "other3"]);
    assert!(story.attempt("apply").says("other3 holds another CA"));
    story.run("certs rotate").run("reset").run("reset");
}

#[test]
fn members_without_records_take_no_installation_from_a_host_that_is_listed_by_mistake() {
    let forget =
        |world: &mut World| ALL.into_iter().chain([CLIENT]).for_each(|host| world.host(host).disk.remove(RECORD));
    let unrecorded = Story::founded(3).then(forget);
    for (site, host) in [(unrecorded.clone(), "other1"), (unrecorded, "other3"), (Story::blank(3), "other3")] {
        let mut story = beside_another_site(site).then(|world| without_endpoints(world, "other3"));
        story.members.push(host.into());
        for command in ["apply", "apply --new-cluster", "reset --purge"] {
            assert_eq!(story.attempt(command).exit, Some(3), "{command} with {host}");
        }
    }
}

#[test]
fn a_run_stops_for_a_cluster_that_has_the_same_id_and_no_record() {
    let forget = |world: &mut World| ALL.into_iter().for_each(|host| world.host(host).disk.remove(RECORD));
    let run = Story::founded(3).after_preview(forget).attempt("reset --purge");
    assert!(run.exit == Some(3) && run.says("no longer hold the cluster"), "{run}");
}

#[test]
fn a_rehearsal_does_not_inherit_a_real_client_that_was_away() {
    let story = with_a_bucket().power_off(CLIENT).next_door(|other| {
        let mut other = other.set(POLICY).group("etcd_clients", &[CLIENT]);
        other.attempt("restore latest --new-ca");
        other
    });
    story.power_on(CLIENT).next_door(|other| other.run("apply").run("reset"));
}

#[test]
fn members_that_return_after_a_restore_on_blank_hosts_can_rejoin() {
    let restored = |blank: &[&str], lost: &[&str]| {
        let story = blank.iter().copied().fold(Story::founded(3).back_up(), Story::reimage);
        let story = lost.iter().copied().fold(story, Story::power_off);
        let story = story.run(&format!("restore $SNAPSHOT --new-ca --lost {}", lost.join(",")));
        lost.iter().copied().fold(story, Story::power_on)
    };
    assert_eq!(restored(&["host1", "host2"], &["host3"]).mended().serving("etcd"), ALL);
    let mut split = restored(&["host1"], &["host2", "host3"]);
    let run = split.attempt("status");
    assert!(run.says("recover --keep") && !run.says("belongs to another"), "{run}");
    assert_eq!(split.run("recover --keep host1").mended().serving("etcd"), ALL);
}
