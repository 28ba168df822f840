//! Members pass from another tool's unit to etcdform's, while the cluster serves.

use crate::harness::Story;
use crate::harness::installers::Installer;
use crate::harness::model::host::{PACKAGE_UNIT_DIR, UNIT_DIR};
use crate::harness::model::process::Process;
use crate::interruptions::{assert_resumes, is_whole};

/// Containers are adopted only where the inventory names this type.
fn built_by(installer: Installer) -> Story {
    let story = Story::built_by(installer);
    if installer == Installer::Docker { story.set("etcd_deployment_type=host") } else { story }
}

/// No backup is kept on hosts that were never adopted, so it is taken in a copy of the story.
fn with_a_snapshot(installer: Installer) -> Story {
    let mut story = built_by(installer);
    story.snapshots = story.clone().run("apply").back_up().snapshots;
    story
}

fn members(story: &Story) -> Vec<&Process> {
    story.members.iter().filter_map(|host| Some(story.world.hosts[host].member("etcd")?.1)).collect()
}

fn how_they_run(story: &Story) -> Vec<(&str, &str, bool)> {
    let launches = members(story).into_iter().map(|member| &member.launch);
    launches.map(|launch| (&*launch.command[0], &*launch.user, launch.container.is_some())).collect()
}

fn is_adopted(story: &Story) -> bool {
    let is_own = |member: &&Process| {
        member.launch.cgroup == "/system.slice/etcd.service" && member.launch.command[0].contains("/etcd-releases/")
    };
    is_whole(story) && members(story).iter().all(is_own)
}

/// What no adoption may change.
fn identities(story: &Story) -> Vec<String> {
    let identity = |(host, member): (&String, &Process)| {
        let (data, name) = (story.world.stored(host, "etcd").unwrap(), member.setting("ETCD_NAME"));
        format!("{} {} {name} {} {} {}", data.member, data.birth, member.version, member.quota(), member.cas)
    };
    story.members.iter().zip(members(story)).map(identity).collect()
}

fn assert_looking_leaves_nothing(installer: Installer) {
    let disks = |story: &Story| story.world.hosts.values().map(|host| host.disk.fingerprint()).collect::<Vec<_>>();
    let mut story = built_by(installer);
    let status = story.attempt("status");
    assert_eq!(status.json["clusters"][0]["members"].as_array().map(Vec::len), Some(3), "{status}");
    assert_eq!(disks(&story.run("apply --dry-run")), disks(&built_by(installer)));
}

fn assert_adopting_keeps_everything(installer: Installer) {
    let mut story = built_by(installer).run("apply");
    assert!(is_adopted(&story), "{}", story.told.join("\n"));
    assert_eq!(identities(&story), identities(&built_by(installer)));
    assert!(story.attempt("apply --dry-run").changes().is_empty());

    // The former unit must not come up beside the new one.
    story = story.reboot("host2");
    assert!(is_adopted(&story) && story.world.hosts["host2"].processes().count() == 1);
    assert!(is_adopted(&story.back_up().run("restore $SNAPSHOT")));
}

fn assert_a_failed_adoption_goes_back(installer: Installer) {
    let mut story = built_by(installer);
    let run = story.attempt(r#"apply -e {"etcd_extra_vars":{"ETCD_V2_DEPRECATION":"never"}}"#);
    assert!(run.exit == Some(1) && run.says("invalid value") && is_whole(&story), "{run}");
    story = story.reboot("host1").reboot("host2").reboot("host3");
    assert_eq!(how_they_run(&story), how_they_run(&built_by(installer)));
    assert!(is_adopted(&story.run("apply")));
}

/// Adds to the unit of host2, as if it had always been so.
fn with_lines(installer: Installer, lines: &str) -> Story {
    built_by(installer).then(|world| {
        let disk = &mut world.host("host2").disk;
        let places =
            [UNIT_DIR, PACKAGE_UNIT_DIR].map(|dir| ["etcd", "kv-store"].map(|name| format!("{dir}/{name}.service")));
        let unit = places.into_iter().flatten().find(|path| disk.has(path)).unwrap();
        let text = format!("{}\n{lines}\n", disk.text(&unit).unwrap());
        disk.write(&unit, text);
    })
}

fn assert_limits_are_carried_over_and_hooks_refused(installer: Installer) {
    let carried = |story: &Story, host: &str| {
        let text = story.world.hosts[host].disk.text("/etc/systemd/system/etcd.service.d/00-adopted.conf")?;
        Some(text.lines().skip(1).collect::<Vec<_>>().join(" "))
    };
    let lines = "[Unit]\nAfter=network.target srv.mount\nRequiresMountsFor=/srv\n\
                 [Service]\nMemoryMax=4G\nLimitNOFILE=40000\nNice=-5\nEnvironment=GOGC=50 OTHER=1";
    let mut story = with_lines(installer, lines);
    let failed = story.attempt(r#"apply --limit host2 -e {"etcd_extra_vars":{"ETCD_V2_DEPRECATION":"never"}}"#);
    assert!(failed.exit == Some(1) && carried(&story, "host2").is_none(), "{failed}");
    story = story.run("apply");
    let expected = "[Unit] After=srv.mount RequiresMountsFor=/srv [Service] MemoryMax=4G Nice=-5 Environment=GOGC=50";
    assert_eq!([carried(&story, "host1"), carried(&story, "host2")], [None, Some(expected.into())]);
    assert!(is_adopted(&story) && story.attempt("apply --dry-run").changes().is_empty());
    story = story.run(r#"apply -e {"etcd_resources":{"memory_max":"8G"}}"#);
    assert_eq!(carried(&story, "host2"), Some(expected.replace(" MemoryMax=4G", "")));

    let run = with_lines(installer, "[Service]\nExecStopPost=/bin/tell hunter2\nBindPaths=/a:/b").attempt("apply");
    assert!(run.exit == Some(3) && run.done().is_empty() && !run.says("hunter2"), "{run}");
    assert!(run.says("ExecStopPost= in /") && run.says("BindPaths= in /"), "{run}");
}

macro_rules! installers {
    ($($name:ident: $installer:ident;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn looking_leaves_nothing() {
                assert_looking_leaves_nothing(Installer::$installer);
            }

            #[test]
            fn adopting_keeps_everything() {
                assert_adopting_keeps_everything(Installer::$installer);
            }

            #[test]
            fn limits_are_carried_over_and_hooks_refused() {
                assert_limits_are_carried_over_and_hooks_refused(Installer::$installer);
            }

            #[test]
            fn a_failed_adoption_goes_back() {
                assert_a_failed_adoption_goes_back(Installer::$installer);
            }

            #[test]
            #[ignore = "takes seconds; scripts/test runs it"]
            fn an_adoption_that_is_killed_anywhere_is_finished() {
                assert_resumes(built_by(Installer::$installer), "apply", is_adopted);
            }

            #[test]
            #[ignore = "takes seconds; scripts/test runs it"]
            fn a_restore_that_is_killed_anywhere_is_finished() {
                assert_resumes(with_a_snapshot(Installer::$installer), "restore $SNAPSHOT --from-other-cluster", is_whole);
            }
        }
    )*};
}

installers! {
    kubespray: Kubespray;
    docker: Docker;
    package: Package;
    by_hand: ByHand;
}
