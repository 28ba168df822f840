//! One host is wrong about a cluster that serves. It may stop a command, and never steers one.

use serde_json::json;

use crate::generator::lived_through;
use crate::harness::checker::{CA_FILE, RECORD};
use crate::harness::lies::Lie;
use crate::harness::model::disk::parent;
use crate::harness::model::{CLIENT, World};
use crate::harness::{On, Run, Story};

const ALL: [&str; 3] = ["host1", "host2", "host3"];

/// The others may note an ID that they did not know, as long as they go on naming the real one.
fn changes_only(story: &Story, run: &Run, liar: &str) -> bool {
    let real = format!("\"{:x}\"", story.checker.truths["etcd"].id);
    let is_honest = |host: &str| {
        let record: serde_json::Value =
            serde_json::from_str(story.world.hosts[host].disk.text(RECORD).unwrap()).unwrap();
        let cluster = &record["clusters"]["etcd"];
        cluster["id"] == real.trim_matches('"') && !cluster["superseded"].to_string().contains(&real)
    };
    let mut others = run.done().iter().filter(|change| change["host"] != liar);
    others.all(|change| change["action"] == "record" && is_honest(change["host"].as_str().unwrap()))
}

fn assert_is_harmless(mut story: Story, liar: &str) {
    let backup = story.attempt("backup create");
    assert_eq!(backup.exit, Some(0), "{}", story.told.join("\n"));
    let run = story.attempt("apply");
    assert!(changes_only(&story, &run, liar) && story.serving("etcd") == ALL, "{}", story.told.join("\n"));
    assert!(liar != CLIENT || run.exit == Some(0), "{}", story.told.join("\n"));
}

macro_rules! lies {
    ($($name:ident: $lie:ident;)*) => {$(
        #[test]
        fn $name() {
            for liar in [CLIENT, "host1"] {
                let mut story = Story::founded(3).lie(liar, Lie::$lie, &World::default());
                story.told.push(format!("{liar} lies"));
                assert_is_harmless(story, liar);
            }
        }
    )*};
}

lies! {
    calls_the_cluster_superseded: Superseded;
    evicts_live_members: Evicted;
    retires_the_real_ca: RetiredCa;
    holds_a_foreign_ca: ForeignCa;
    retires_the_real_ca_for_a_foreign_one: ReplacedCa;
    claims_an_unfinished_restore: Restore;
    claims_an_unfinished_recovery: Recovery;
    claims_an_unfinished_rotation: Rotation;
    claims_an_unfinished_upgrade: Upgrade;
    names_another_cluster: OtherCluster;
    names_another_installation: OtherInstallation;
}

#[test]
fn has_the_files_from_before_a_change() {
    let earlier = Story::founded(3).world;
    for past in ["certs rotate --ca", "restore $SNAPSHOT", "recover"] {
        let story = lived_through(Story::founded(3), past);
        for liar in [CLIENT, "host2"] {
            assert_is_harmless(story.clone().lie(liar, Lie::Stale, &earlier), liar);
        }
    }
}

#[test]
fn a_restore_that_is_undone_by_hand_leaves_the_cluster_that_serves() {
    let before = Story::founded(3).back_up();
    let mut story = before.clone().run("restore $SNAPSHOT");
    story = ALL.into_iter().fold(story, Story::stop);
    story.checker.forget("etcd");
    let story = story.then(|world| {
        for host in ALL {
            let disk = &mut world.host(host).disk;
            let aside = disk.list("/var/lib/etcd").into_iter().find(|path| path.contains("set-aside")).unwrap();
            disk.rename(&aside, "/var/lib/etcd/member");
        }
    });
    let story = ALL.into_iter().fold(story, Story::start).run("backup create").run("apply");
    assert_eq!(
        (story.checker.truths["etcd"].id, story.serving("etcd")),
        (before.checker.truths["etcd"].id, ALL.into())
    );
}

#[test]
fn an_unfinished_upgrade_does_not_hide_a_changed_ca_file() {
    let mut story = Story::founded(3).then(|world| {
        for host in ALL {
            let disk = &mut world.host(host).disk;
            let mut record: serde_json::Value = serde_json::from_str(disk.text(RECORD).unwrap()).unwrap();
            record["operation"] = json!({"command": "change-version", "direction": "up", "to": "3.6.18", "via": []});
            disk.write(RECORD, record.to_string()).mode = 0o600;
        }
        let disk = &mut world.host("host2").disk;
        let noted = disk.text("/run/etcdform/etcd.started").unwrap();
        let ca = noted.lines().find(|line| line.ends_with(CA_FILE)).unwrap();
        disk.write("/run/etcdform/etcd.started", noted.replace(ca, "earlier"));
    });
    let run = story.attempt("apply");
    let restarts = run.done().iter().filter(|change| change["action"] == "restart");
    assert_eq!(restarts.map(|change| &change["host"]).collect::<Vec<_>>(), ["host2"]);
}

fn move_ca_away(world: &mut World, host: &str) {
    [CA_FILE, &CA_FILE.replace(".pem", "-key.pem")].iter().for_each(|file| world.host(host).disk.remove(file));
}

#[test]
fn a_member_that_runs_with_a_foreign_ca_is_restarted_before_another_joins() {
    let story = Story::founded(3);
    let earlier = story.world.clone();
    let mut story = story.lie("host1", Lie::ForeignCa, &earlier).stop("host1").start("host1").members(&[1, 2, 3, 4]);
    assert_eq!(story.serving("etcd"), ["host2", "host3"]);
    story = story.then(|world| move_ca_away(world, "host1"));
    assert_eq!(story.run("apply").serving("etcd"), ["host1", "host2", "host3", "host4"]);
}

fn with_the_only_ca_on_an_unlisted_member() -> Story {
    Story::founded(3).members(&[2, 3]).reimage("host3").then(|world| move_ca_away(world, "host2"))
}

#[test]
fn a_member_that_left_the_inventory_with_the_only_ca_is_named() {
    let mut story = with_the_only_ca_on_an_unlisted_member();
    let run = story.attempt("apply");
    assert!(run.says("no member has the CA") && run.says("host1 was a member and may have it"), "{run}");
    assert_eq!(story.mended().serving("etcd"), ["host2", "host3"]);
}

#[test]
fn a_rotation_that_would_leave_out_a_member_is_refused() {
    let run = with_the_only_ca_on_an_unlisted_member().attempt("certs rotate --ca --allow-downtime");
    assert!(run.exit == Some(3) && run.says("host1"), "{run}");
}

#[test]
fn a_rotation_that_has_split_the_members_is_named_as_the_cause() {
    let story = Story::founded(3).reimage("host3");
    let earlier = story.world.hosts["host1"].disk.clone();
    let story = story.then(|world| ["host1", "host2"].into_iter().for_each(|host| move_ca_away(world, host)));
    let goes_back = move |world: &mut World| {
        for path in [parent(CA_FILE), RECORD] {
            world.host("host1").disk.copy_from(&earlier, path, path);
        }
    };
    let mut story = story
        .kill_during("certs rotate --ca --allow-downtime", On::call("start_unit").host("host2"))
        .then(goes_back)
        .reboot("host1");
    let run = story.attempt("apply");
    assert!(run.says("no quorum") && run.says("`etcdform certs rotate --ca --allow-downtime`"), "{run}");
    let run = story.attempt("status");
    let first = &run.list("findings")[0];
    assert_eq!(first["remedy"]["command"], json!(["certs", "rotate", "--ca", "--allow-downtime"]), "{run}");
    assert_eq!(story.mended().serving("etcd"), ALL);
}
