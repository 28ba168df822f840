//! Whole commands on kubeadm's static pods, each beside an API server.

use crate::harness::installers::Installer;
use crate::harness::model::kubelet::{ETCD_MANIFEST, ETCD_POD};
use crate::harness::model::process::Process;
use crate::harness::{On, Story};
use crate::interruptions::{assert_resumes, is_whole};

pub fn adopted() -> Story {
    Story::built_by(Installer::Kubeadm).run("apply")
}

fn pods(story: &Story) -> Vec<&Process> {
    story.members.iter().filter_map(|host| story.world.hosts[host].process(ETCD_POD)).collect()
}

fn pids(story: &Story) -> Vec<u64> {
    pods(story).iter().map(|pod| pod.pid).collect()
}

fn api_server_pids(story: &Story) -> Vec<u64> {
    story.members.iter().map(|host| story.world.hosts[host].api_server.as_ref().unwrap().pid).collect()
}

fn manifest<'s>(story: &'s Story, host: &str) -> Option<&'s str> {
    story.world.hosts[host].disk.text(ETCD_MANIFEST)
}

pub fn kubeadm_config(story: &Story) -> &str {
    story.world.data(&story.world.quorums[0].leader).replica.keyspace.kubeadm_config.as_deref().unwrap()
}

fn are_all_new(before: &[u64], after: &[u64]) -> bool {
    before.len() == after.len() && after.iter().all(|pid| !before.contains(pid))
}

/// Every member is a pod that serves, and every API server is ready.
fn is_sound(story: &Story) -> bool {
    let is_ready = |host: &String| story.world.etcd_of_api_server(host).is_some();
    is_whole(story) && pods(story).len() == story.members.len() && story.members.iter().all(is_ready)
}

#[track_caller]
pub fn assert_settled(mut story: Story) {
    let run = story.attempt("apply --dry-run");
    assert!(is_sound(&story) && run.exit == Some(0) && run.changes().is_empty(), "{}", story.told.join("\n"));
}

#[test]
fn an_adoption_restarts_nothing_and_changes_no_file_of_kubeadms() {
    let kubeadms_own = |story: &Story| {
        let files = story.world.hosts.values().flat_map(|host| host.disk.fingerprint());
        let files: Vec<_> = files.filter(|line| line.starts_with("/etc/kubernetes") && !line.contains("/.")).collect();
        (files, pids(story), api_server_pids(story))
    };
    let mut fresh = Story::built_by(Installer::Kubeadm);
    let status = fresh.attempt("status");
    assert_eq!(status.exit, Some(0), "{status}");
    let story = adopted();
    assert_eq!(kubeadms_own(&story), kubeadms_own(&fresh));
    assert_settled(story);
}

#[test]
fn a_restart_replaces_every_pod_and_no_api_server() {
    let before = adopted();
    let story = before.clone().run("restart");
    assert!(are_all_new(&pids(&before), &pids(&story)));
    assert_eq!(api_server_pids(&story), api_server_pids(&before));
    assert_settled(story);
}

#[test]
fn a_setting_reaches_every_pod_and_kubeadms_config_map() {
    let story = adopted().set("etcd_max_wals=9").run("apply");
    assert!(pods(&story).iter().all(|pod| pod.setting("ETCD_MAX_WALS") == "9"));
    assert!(kubeadm_config(&story).contains("max-wals"), "{}", kubeadm_config(&story));
    assert_settled(story);
}

#[test]
fn a_fatal_setting_is_tried_on_one_pod_and_taken_back() {
    let before = adopted();
    let mut story = before.clone();
    let run = story.attempt(r#"apply -e {"etcd_extra_vars":{"ETCD_V2_DEPRECATION":"never"}}"#);
    assert!(run.exit == Some(1) && run.says("invalid value"), "{run}");
    assert_eq!(pids(&story).iter().filter(|pid| !pids(&before).contains(pid)).count(), 1);
    assert_eq!(kubeadm_config(&story), kubeadm_config(&before));
    assert_settled(story.run("apply"));
}

#[test]
fn an_api_server_that_lists_every_member_outlasts_its_own() {
    let is_ready_without_its_member =
        |story: Story| story.run("member stop host2").world.etcd_of_api_server("host2").is_some();
    assert!(!is_ready_without_its_member(adopted()));
    assert!(is_ready_without_its_member(adopted().run("endpoints --apply")));
}

#[test]
fn a_held_pod_stays_down_through_a_reboot() {
    let story = adopted().run("member stop host2").reboot("host2").run("apply");
    assert_eq!((story.serving("etcd"), manifest(&story, "host2")), (vec!["host1", "host3"], None));
    assert_settled(story.run("member start host2"));
}

#[test]
fn a_pod_that_a_power_cut_finds_parked_comes_back_at_boot() {
    let cut = On::call("stop_pod").host("host2");
    let story = adopted().after(cut.clone(), |world| world.power_off("host2")).kill_during("restart", cut);
    assert_eq!(manifest(&story, "host2"), None);
    assert!(is_sound(&story.power_on("host2")));
}

#[test]
fn a_first_node_without_data_founds_nothing_and_rejoins() {
    let story = adopted().wipe("host1").reboot("host1");
    assert_eq!((story.world.quorums.len(), manifest(&story, "host1")), (1, None));
    assert_settled(story.run("apply"));
}

#[test]
fn an_emptied_member_never_comes_back_under_its_old_id() {
    let id = |story: &Story| story.world.stored("host2", "etcd").map(|data| data.member);
    // Its manifest says `existing`, both from kubeadm's join and from etcdform's.
    for before in [adopted(), adopted().run("member replace host2")] {
        let story = before.clone().wipe("host2").reboot("host1").reboot("host2");
        assert_eq!((manifest(&story, "host2"), id(&story)), (None, None));
        let story = story.run("apply");
        assert_ne!(id(&story), id(&before));
        assert_settled(story);
    }
}

#[test]
fn a_replaced_member_has_another_id() {
    let id = |story: &Story| story.world.stored("host3", "etcd").unwrap().member;
    let story = adopted().run("member replace host3");
    assert_ne!(id(&story), id(&adopted()));
    assert_settled(story);
}

#[test]
fn a_removed_member_does_not_come_back_at_boot() {
    let story = adopted().run("endpoints --apply").run("member remove host3").reboot("host3").members(&[1, 2]);
    assert!(is_sound(&story) && manifest(&story, "host3").is_none() && story.world.stored("host3", "etcd").is_none());
}

#[test]
fn a_new_ca_reaches_the_pods_and_the_api_servers() {
    let before = adopted();
    let story = before.clone().run("certs rotate --ca");
    assert!(pods(&story).iter().all(|pod| !pod.cas.contains(&pods(&before)[0].cas)));
    assert!(are_all_new(&api_server_pids(&before), &api_server_pids(&story)));
    assert_settled(story);
}

#[test]
fn an_upgrade_changes_the_image_and_an_absent_image_stops_no_pod() {
    let mut story = adopted();
    let run = story.attempt("upgrade --to 3.6.13");
    assert!(run.exit == Some(1) && run.says("etcd:3.6.13-0") && pids(&story) == pids(&adopted()), "{run}");
    let story = adopted().run("upgrade --to 3.6.18");
    assert!(pods(&story).iter().all(|pod| pod.version.to_string() == "3.6.18"));
    assert!(kubeadm_config(&story).contains("3.6.18-0"), "{}", kubeadm_config(&story));
    assert_settled(story);
}

#[test]
fn a_restore_restarts_the_api_servers() {
    let before = adopted().back_up();
    let story = before.clone().run("restore $SNAPSHOT");
    assert_ne!(story.checker.truths["etcd"].id, before.checker.truths["etcd"].id);
    assert!(are_all_new(&api_server_pids(&before), &api_server_pids(&story)));
    assert_settled(story);
}

#[test]
fn one_survivor_is_enough() {
    assert_settled(adopted().wipe("host1").wipe("host2").run("recover").run("apply"));
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn a_change_that_is_killed_anywhere_is_finished() {
    let is_done = |story: &Story| is_sound(story) && pods(story).iter().all(|pod| pod.setting("ETCD_MAX_WALS") == "9");
    assert_resumes(adopted().set("etcd_max_wals=9"), "apply", is_done);
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn a_restore_that_is_killed_anywhere_is_finished() {
    let story = adopted().back_up();
    let old = story.checker.truths["etcd"].id;
    assert_resumes(story, "restore $SNAPSHOT", |story| is_sound(story) && story.checker.truths["etcd"].id != old);
}
