//! A user of a host runs an etcd of their own. The checker fails any use of its programs and any password sent to it.

use crate::harness::checker::Violation;
use crate::harness::installers::{Installer, put_programs};
use crate::harness::model::process::Launch;
use crate::harness::model::{STRANGER, World};
use crate::harness::{On, Run, Story};
use crate::interruptions::is_whole;

const HOME: &str = "/home/guest";
const SESSION: &str = "/user.slice/user-1000.slice/session-1.scope";
const SPARE_PORT: u16 = 23790;

/// Where a user's process can be. Under their own systemd they choose the names.
fn cgroups() -> [String; 5] {
    let (own, pod, id) = ("/user.slice/user-1000.slice/user@1000.service", "c1".repeat(16), "ab".repeat(32));
    [
        SESSION.into(),
        "/system.slice/ssh.service".into(),
        format!("{own}/etcd.service"),
        format!("{own}/kubepods-burstable-pod{pod}.slice/cri-containerd-{id}.scope"),
        format!("{own}/docker-{id}.scope"),
    ]
}

/// A cluster of one, in plain HTTP, which bears its host's name.
fn start_stranger(world: &mut World, name: &str, cgroup: &str, port: u16) {
    let (pid, host) = (world.serial(), world.host(name));
    host.users.insert("guest".into());
    put_programs(&mut host.disk, HOME);
    let address = &host.address;
    let command = format!(
        "{HOME}/etcd --name={name} --data-dir={HOME}/data --initial-cluster={name}=http://{address}:23800 \
         --listen-peer-urls=http://{address}:23800 --initial-advertise-peer-urls=http://{address}:23800 \
         --listen-client-urls=http://{address}:{port} --advertise-client-urls=http://{address}:{port}"
    );
    let launch = Launch {
        program: format!("{HOME}/etcd"),
        command: command.split(' ').map(str::to_owned).collect(),
        environment: Default::default(),
        user: "guest".into(),
        cgroup: cgroup.into(),
        container: None,
    };
    world.run_etcd(name, STRANGER, pid, Ok(launch));
    assert!(world.hosts[name].process(STRANGER).is_some());
}

fn with_stranger(story: Story, host: &str, cgroup: &str, port: u16) -> Story {
    let mut story = story.then(|world| start_stranger(world, host, cgroup, port));
    story.told.push(format!("a stranger on {host}:{port}, in {cgroup}"));
    story
}

fn with_password(story: Story) -> Story {
    story.set("etcd_auth_user=root").set("etcd_auth_password=CORRECTHORSE")
}

fn calls_the_stranger(run: &Run) -> bool {
    run.calls.iter().any(|call| call.subject() == STRANGER)
}

/// The command shows the same plan as without the stranger, and runs to its end without a word to it.
fn assert_changes_nothing(story: &Story, host: &str, command: &str) {
    let plan = |story: &mut Story| {
        let run = story.attempt(&format!("{command} --dry-run"));
        let steps =
            run.changes().iter().map(|change| format!("{} {} {}", change["host"], change["action"], change["target"]));
        steps.collect::<Vec<_>>()
    };
    let expected = plan(&mut story.clone());
    for cgroup in cgroups() {
        let mut story = with_stranger(story.clone(), host, &cgroup, SPARE_PORT);
        let status = story.attempt("status");
        assert!(!calls_the_stranger(&status) && !status.says("ssh.service"), "{}", story.told.join("\n"));
        assert_eq!(plan(&mut story), expected, "{}", story.told.join("\n"));
        let run = story.attempt(command);
        assert!(run.exit == Some(0) && !calls_the_stranger(&run) && is_whole(&story), "{}", story.told.join("\n"));
        assert!(story.world.hosts[host].process(STRANGER).is_some());
    }
}

fn assert_hears_no_password(stopped: &Story) {
    for cgroup in cgroups() {
        let mut story = with_password(with_stranger(stopped.clone(), "host3", &cgroup, 2379));
        let status = story.attempt("status");
        assert_eq!(status.exit, Some(4), "{}", story.told.join("\n"));
        for command in ["backup create", "apply"] {
            story.attempt(command);
            assert_eq!(story.serving("etcd"), ["host1", "host2"], "{}", story.told.join("\n"));
        }
    }
}

#[test]
fn one_on_the_port_of_a_stopped_tls_member_hears_no_password() {
    assert_hears_no_password(&Story::founded(3).stop("host3"));
}

#[test]
fn one_on_the_port_of_a_stopped_plain_member_hears_no_password() {
    let plain = Story::blank(3).set("etcd_peer_tls=false").set("etcd_client_tls=false").run("apply");
    assert_hears_no_password(&plain.stop("host3"));
}

#[test]
fn one_on_the_port_of_a_stopped_packaged_member_hears_no_password() {
    assert_hears_no_password(&Story::built_by(Installer::Package).stop("host3"));
}

#[test]
fn one_on_the_port_of_a_stopped_pod_hears_no_password() {
    assert_hears_no_password(&Story::built_by(Installer::Kubeadm).run("apply").run("member stop host3"));
}

#[test]
fn one_on_a_members_port_is_named_and_asked_nothing() {
    let plain = Story::blank(3).set("etcd_peer_tls=false").set("etcd_client_tls=false").run("apply");
    let mut story = with_stranger(plain.stop("host3"), "host3", SESSION, 2379);
    let pid = story.world.hosts["host3"].process(STRANGER).unwrap().pid;
    let status = story.attempt("status");
    let (is_named, is_asked) = (status.says(&format!("process {pid}")), calls_the_stranger(&status));
    assert_eq!((is_named, is_asked), (true, false), "{status}");
}

#[test]
fn one_on_a_members_port_stops_whatever_would_start_that_member() {
    let story = with_stranger(Story::founded(3).back_up().stop("host3"), "host3", SESSION, 2379);
    for command in ["restart", "restore $SNAPSHOT", "member start host3"] {
        let run = story.clone().attempt(command);
        assert!(run.says("already in use") && run.exit == Some(3), "{command}: {run}");
    }
}

#[test]
fn one_on_a_blank_host_does_not_shape_a_new_cluster() {
    assert_changes_nothing(&Story::blank(1), "host1", "apply");
}

#[test]
fn one_beside_a_read_only_usr_does_not_say_where_programs_go() {
    let story = Story::blank(1).set("bin_dir=/opt/bin").then(|world| world.host("host1").has_read_only_usr = true);
    assert_changes_nothing(&story, "host1", "apply");
    for cgroup in cgroups() {
        let story = Story::blank(1).then(|world| world.host("host1").has_read_only_usr = true);
        let run = with_stranger(story, "host1", &cgroup, SPARE_PORT).attempt("apply");
        assert!(run.exit == Some(3) && run.says("read-only") && !run.says(HOME), "{run}");
    }
}

#[test]
fn one_on_a_new_host_does_not_shape_its_member() {
    assert_changes_nothing(&Story::built_by(Installer::Package).run("apply").members(&[1, 2, 3, 4]), "host4", "apply");
}

#[test]
fn one_beside_a_foreign_unit_is_not_what_is_adopted() {
    assert_changes_nothing(&Story::built_by(Installer::ByHand), "host1", "apply");
}

#[test]
#[ignore = "takes seconds; scripts/test runs it"]
fn one_that_poses_as_a_pod_gives_an_upgrade_no_programs() {
    assert_changes_nothing(&Story::built_by(Installer::Kubeadm), "host1", "upgrade --to 3.6.18");
}

/// A process under a unit of root's is a member by right, so with one the tests above would fail.
#[test]
fn the_checker_fails_a_password_that_reaches_the_process() {
    let plain = Story::blank(1).set("etcd_peer_tls=false").set("etcd_client_tls=false").run("apply").stop("host1");
    let mut story = with_password(with_stranger(plain, "host1", "/system.slice/kv.service", 2379));
    assert_eq!(story.try_attempt("status").err(), Some(Violation::StrangerTrusted("host1: login".into())));
}

#[test]
fn the_checker_fails_a_call_that_names_a_strangers_folder() {
    let story = Story::blank(1).set(&format!("bin_dir={HOME}"));
    let mut story = story.before(On::any_call(), |world| start_stranger(world, "host1", SESSION, SPARE_PORT));
    assert!(matches!(story.try_attempt("status").err(), Some(Violation::StrangerTrusted(_))));
}
