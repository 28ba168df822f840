//! Plans as a person reads them.

use regex::Regex;

use crate::harness::Story;
use crate::harness::installers::Installer;

fn text(story: &mut Story, command: &str) -> String {
    let text = story.attempt(&format!("{command} --dry-run")).text;
    let chance = Regex::new(r"\S+_manual\.db|Digest \w+|[\d.]+ KiB|file://\S+/").unwrap();
    chance.replace_all(&console::strip_ansi_codes(&text), "<varies>").into_owned()
}

#[test]
fn a_first_plan_for_three_hosts_with_events_fits_forty_lines() {
    let mut story = Story::blank(3).set("etcd_events_cluster_enabled=true");
    let folded = text(&mut story, "apply");
    assert!(folded.lines().count() <= 40, "{folded}");
    assert!(text(&mut story, "apply --diff").contains("write /etc/etcd-events.env"));
    insta::assert_snapshot!(folded);
}

#[test]
fn a_plan_leads_with_its_restarts_and_gives_settings_with_their_values() {
    let mut story = Story::founded(3).set("etcd_quota_backend_bytes=8G").set("etcd_max_wals=9");
    insta::assert_snapshot!(text(&mut story, "apply"));
}

#[test]
fn a_restore_leads_with_the_outage() {
    insta::assert_snapshot!(text(&mut Story::founded(3).back_up(), "restore $SNAPSHOT"));
}

#[test]
fn the_first_half_of_a_ca_rotation_tells_of_the_restarts_in_the_second() {
    insta::assert_snapshot!(text(&mut Story::founded(3), "certs rotate --ca"));
}

#[test]
fn an_adoption_shows_the_files_that_carry_a_members_settings_over() {
    for installer in [Installer::Kubespray, Installer::Package, Installer::ByHand] {
        let plan = text(&mut Story::built_by(installer), "apply --diff --limit host2");
        insta::assert_snapshot!(format!("adoption_from_{installer:?}").to_lowercase(), plan);
    }
}

#[test]
fn a_change_to_static_pods_shows_their_manifests_and_kubeadms_paths() {
    let mut story = Story::built_by(Installer::Kubeadm).run("apply").run("endpoints --apply");
    let plans = ["apply -e etcd_max_wals=9 --diff", "upgrade --to 3.6.18 --diff", "certs rotate --diff"];
    insta::assert_snapshot!(plans.map(|command| text(&mut story, command)).join("\n"));
}

#[test]
fn the_last_line_tells_of_a_pending_upgrade() {
    let mut story = Story::blank(3).set("etcd_version=3.5.37").run("apply").set("etcd_version=3.6.18");
    let text = text(&mut story, "apply");
    assert!(text.lines().last().unwrap().contains("an upgrade pending"), "{text}");
}

#[test]
fn another_checksum_or_another_running_value_gives_another_digest() {
    let digest = |mut story: Story| story.attempt("apply --dry-run").json["digest"].as_str().unwrap().to_owned();
    let with_checksum =
        |digit: &str| digest(Story::blank(3).set(&format!("etcd_binary_checksum={}", digit.repeat(64))));
    assert_eq!(with_checksum("a"), with_checksum("a"));
    assert_ne!(with_checksum("a"), with_checksum("b"));
    let from = |old: &str| digest(Story::blank(3).set(old).run("apply").set("etcd_max_wals=9"));
    assert_eq!(from("etcd_max_wals=7"), from("etcd_max_wals=7"));
    assert_ne!(from("etcd_max_wals=7"), from("etcd_max_wals=8"));
}

#[test]
fn a_dry_run_fails_for_a_missing_archive() {
    let mut story = Story::blank(3).set("etcd_download_url=file:///nowhere/etcd.tar.gz");
    story = story.set(&format!("etcd_binary_checksum={}", "a".repeat(64)));
    let run = story.attempt("apply --dry-run");
    assert!(run.exit == Some(1) && run.says("/nowhere/"), "{run}");
    assert!(run.text.lines().last().unwrap().contains("1 error to mend"), "{}", run.text);
}

/// The lines of the first section, and the last line.
fn impact(mut story: Story, command: &str) -> String {
    let text = text(&mut story, command);
    let lines = text.lines().take_while(|line| !line.is_empty()).chain(text.lines().last());
    format!("$ {command}\n{}\n", lines.skip(1).map(|line| format!("{line}\n")).collect::<String>())
}

#[test]
fn a_plan_leads_with_costs_that_no_single_change_shows() {
    let impacts = [
        impact(Story::founded(3).run("member stop host2"), "member stop host3 --allow-downtime"),
        impact(Story::founded(1), "restart --allow-downtime"),
        impact(Story::founded(3).back_up().power_off("host3"), "restore $SNAPSHOT --lost host3"),
        impact(Story::founded(3).power_off("host2").power_off("host3"), "recover --lost host2,host3"),
        impact(Story::founded(3), "member remove host3"),
        impact(Story::founded(3), "reset"),
    ];
    insta::assert_snapshot!(impacts.concat());
}

#[test]
fn a_backup_that_goes_elsewhere_gives_another_digest() {
    let mut story = Story::founded(3);
    let mut digest = |options: &str| story.attempt(&format!("backup create --dry-run{options}")).json["digest"].clone();
    assert_eq!(digest(""), digest(""));
    assert_ne!(digest(""), digest(" --out -"));
}

#[test]
fn a_plan_leads_with_held_requests_moved_snapshots_and_a_sites_commands() {
    let with_client = || Story::founded(3).group("kube_control_plane", &["host4"]).run("apply");
    let impacts = [
        impact(with_client(), "restart"),
        impact(with_client().set("etcd_client_reload_command=true"), "certs rotate"),
        impact(Story::founded(3).run("backup create --limit host3"), "member remove host3"),
    ];
    insta::assert_snapshot!(impacts.concat());
}

#[test]
fn a_throttle_a_retention_a_key_type_or_a_command_that_is_not_due_yet_gives_another_digest() {
    let digest = |story: &Story, command: &str, setting: &str| {
        let digest = story.clone().set(setting).attempt(&format!("{command} --dry-run")).json["digest"].clone();
        digest.as_str().unwrap().to_owned()
    };
    let story =
        Story::founded(3).group("kube_control_plane", &["host4"]).set("etcd_client_reload_command=a").run("apply");
    for (command, variable, [one, other]) in [
        ("restart", "etcd_restart_throttle", ["1", "2"]),
        ("restart", "etcd_backup_retention_count", ["1", "2"]),
        ("certs rotate", "certificates_key_size", ["2048", "3072"]),
        ("apply", "etcd_client_reload_command", ["a", "b"]),
    ] {
        let with = |value: &str| digest(&story, command, &format!("{variable}={value}"));
        assert_eq!(with(one), with(one), "{variable}");
        assert_ne!(with(one), with(other), "{variable}");
    }
}

#[test]
fn snapshots_that_move_to_another_place_give_another_digest() {
    let digest =
        |story: Story| story.clone().attempt("member remove host3 --no-snapshot --dry-run").json["digest"].clone();
    let story = Story::founded(3).run("backup create --limit host3");
    let elsewhere = "etcd_backup_prefix={{ '/var/backups' if inventory_hostname == 'host3' else '/srv' }}";
    assert_eq!(digest(story.clone()), digest(story.clone()));
    assert_ne!(digest(story.clone()), digest(story.set(elsewhere)));
}

#[test]
fn a_plan_that_stops_a_pod_says_what_it_may_do_to_the_kubelet() {
    let adopted = || Story::built_by(Installer::Kubeadm).run("apply");
    let impacts = ["restart", "endpoints --apply", "defrag"].map(|command| impact(adopted(), command));
    insta::assert_snapshot!(impacts.concat());
}
