//! Changing the settings of running clusters.

use std::ops::Range;

use serde_json::json;
use time::OffsetDateTime;

use crate::lab::{BOTH, Cluster, ETCD, EVENTS, Lab, Member, Outcome};

#[track_caller]
fn assert_all_run_with(lab: &Lab, name: &str, value: &str) {
    for member in lab.all_members() {
        assert_eq!(member.environment().get(name).map(String::as_str), Some(value), "{name} of {member}");
    }
}

/// Asserts, from the members' logs, how many were down at once, and that the leader went last and alone.
#[track_caller]
fn assert_rolled(lab: &Lab, cluster: Cluster, leader: u8, most_down: usize) {
    let outages: Vec<Range<OffsetDateTime>> = lab.members(cluster).iter().map(Member::last_outage).collect();
    for (host, outage) in (1..).zip(&outages) {
        let down = outages.iter().filter(|other| other.contains(&outage.start)).count();
        assert!(down <= most_down, "{down} members of {} were down at once: {outages:#?}", cluster.name);
        let leader_stopped = outages[usize::from(leader) - 1].start;
        assert!(host == leader || outage.end <= leader_stopped, "node{leader} did not go last: {outages:#?}");
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn settings_roll_out_one_member_at_a_time_under_load() {
    let mut lab = Lab::founded(3);
    let text = r#"it's "quoted" $HOME ${HOME} %n 100% \n \ #; `id` "#;
    lab.inventory
        .set("etcd_quota_backend_bytes", "8G")
        .set("etcd_metrics", "extensive")
        .set("etcd_extra_vars", json!({"ETCD_MAX_TXN_OPS": 256, "ETCD_SITE_NOTE": text}))
        .set("etcd_resources", json!({"memory_max": "2G", "cpu_weight": 300, "io_weight": 400}));
    lab.move_leader(ETCD, 1);
    lab.move_leader(EVENTS, 2);
    let load = lab.load();

    lab.converge("apply");

    load.finish();
    assert_rolled(&lab, ETCD, 1, 1);
    assert_rolled(&lab, EVENTS, 2, 1);
    assert_all_run_with(&lab, "ETCD_QUOTA_BACKEND_BYTES", "8589934592");
    assert_all_run_with(&lab, "ETCD_METRICS", "extensive");
    assert_all_run_with(&lab, "ETCD_MAX_TXN_OPS", "256");
    assert_all_run_with(&lab, "ETCD_SITE_NOTE", text);
    for member in lab.all_members() {
        assert_eq!(
            ["MemoryMax", "CPUWeight", "IOWeight"].map(|name| member.property(name)),
            ["2147483648", "300", "400"]
        );
    }
    let check_snapshots = "find /var/backups/etcdform -name '*.db' -exec etcdutl snapshot status {} ';' || true";
    let sound_snapshots: usize = lab.hosts().iter().map(|host| host.sh(check_snapshots).lines().count()).sum();
    assert_eq!(sound_snapshots, 2);

    lab.inventory.set("etcd_extra_vars", json!({"ETCD_SITE_NOTE": "one\nETCD_NAME=two"}));
    lab.unchanged_by(|| lab.run("apply").exits(2).says("ETCD_SITE_NOTE"));
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_restart_that_would_cost_quorum_is_refused_and_a_stopped_member_is_started() {
    let mut lab = Lab::founded(3);
    lab.host(3).member(EVENTS).systemctl("stop");
    lab.leader(EVENTS);
    lab.run("status").exits(4).says("node3");
    let before = lab.pids();
    lab.converge("apply");
    assert_eq!(lab.pids()[..5], before[..5]);
    lab.assert_healthy();

    lab.host(3).power_off();
    BOTH.into_iter().for_each(|cluster| drop(lab.leader(cluster)));
    lab.inventory.set("etcd_max_wals", 7);
    lab.unchanged_by(|| {
        lab.run("apply").exits(3).says("quorum").says("node3");
        lab.run("restart").exits(3).says("quorum").says("node3");
    });
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_lone_member_is_restarted_only_when_downtime_is_allowed() {
    let mut lab = Lab::founded(1);
    lab.inventory.set("etcd_max_wals", 7);
    lab.unchanged_by(|| lab.run("apply").exits(3).says("--allow-downtime"));

    lab.converge("apply --allow-downtime");
    assert_all_run_with(&lab, "ETCD_MAX_WALS", "7");
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_setting_that_stops_etcd_is_taken_back_from_the_first_member() {
    let mut lab = Lab::founded(3);
    let env_files = |lab: &Lab| lab.all_members().iter().map(|m| m.host.read(&m.env_file())).collect::<Vec<_>>();
    let sound_files = env_files(&lab);

    for variable in ["etcd_tls_cipher_suites", "etcd_events_tls_cipher_suites"] {
        let before = lab.pids();
        lab.inventory.set(variable, vec!["TLS_NO_SUCH_CIPHER"]);
        lab.run("apply").exits(1).says("unexpected TLS cipher suite");

        lab.assert_healthy();
        assert_eq!(env_files(&lab), sound_files);
        assert_eq!(lab.pids().iter().zip(&before).filter(|(now, before)| now != before).count(), 1);
        lab.inventory.unset(variable);
        lab.run("plan --exit-code").succeeds();
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_restart_is_not_forgotten_when_a_run_is_killed() {
    let mut lab = Lab::founded(3);
    lab.inventory.set("etcd_max_wals", 7);
    for cluster in BOTH {
        let is_written = |member: &Member| member.configured("ETCD_MAX_WALS").as_deref() == Some("7");
        let run = lab.spawn(&format!("apply --cluster {}", cluster.name));
        run.kill_when("a member has its new files", || lab.members(cluster).iter().any(is_written));
        lab.assert_healthy();
    }
    lab.converge("apply");
    assert_all_run_with(&lab, "ETCD_MAX_WALS", "7");

    // Where a kill lands is up to chance, so this state is also made directly: new files, old processes.
    lab.inventory.set("etcd_max_wals", 8);
    for member in lab.all_members() {
        member.host.sh(&format!("sed -i '/^ETCD_MAX_WALS=/s/7/8/' {}", member.env_file()));
    }
    lab.converge("apply");
    assert_all_run_with(&lab, "ETCD_MAX_WALS", "8");
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_second_run_is_refused_and_told_about_the_first() {
    let lab = Lab::founded(3);
    let mut first = lab.spawn("restart");
    first.wait_for_line("snapshot");

    let second = lab.run("apply -e etcd_max_wals=7");

    second.exits(3).says("restart").says(&first.pid().to_string());
    first.finish().succeeds();
    assert_all_run_with(&lab, "ETCD_MAX_WALS", "5");
    lab.assert_healthy();
}

/// The most restarts of this cluster that the progress lines show under way at once.
fn most_restarts_under_way(outcome: &Outcome, cluster: Cluster) -> i32 {
    let [begun, done] = ["...", "done"].map(|ending| format!("restart {} {ending}", cluster.name));
    let steps = outcome.stderr.lines().map(|line| i32::from(line.contains(&begun)) - i32::from(line.contains(&done)));
    let under_way = steps.scan(0, |count, step| {
        *count += step;
        Some(*count)
    });
    under_way.max().unwrap_or(0)
}

#[test]
#[ignore = "needs root and test hosts"]
fn five_members_restart_two_at_a_time_whatever_the_throttle_and_the_leader_alone() {
    let mut lab = Lab::founded(5);
    for throttle in [2, 9] {
        lab.inventory.set("etcd_restart_throttle", throttle).set("etcd_max_wals", 10 + throttle);
        lab.move_leader(ETCD, 2);
        lab.move_leader(EVENTS, 3);

        let outcome = lab.converge("apply");

        assert_rolled(&lab, ETCD, 2, 2);
        assert_rolled(&lab, EVENTS, 3, 2);
        assert_eq!(BOTH.map(|cluster| most_restarts_under_way(&outcome, cluster)), [2, 2], "{outcome}");
        assert_all_run_with(&lab, "ETCD_MAX_WALS", &(10 + throttle).to_string());
        let waited = lab.all_members().into_iter().filter(|member| member.journal().contains("failed hash kv request"));
        assert_eq!(waited.count(), 0, "members waited for each other's hashes");
    }
}
