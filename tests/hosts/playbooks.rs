//! A site's own tasks, edited templates, limits and tags, on real hosts.

use crate::lab::{ETCD, Lab, Outcome, quote};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/examples/site.yml");

fn run_tasks(lab: &Lab, tasks: &str) -> Outcome {
    lab.write("own.yml", format!("format: 1\ntasks:\n{tasks}"));
    lab.run("playbook run own.yml")
}

#[test]
#[ignore = "needs root and test hosts"]
fn the_example_playbook_limits_tags_and_edited_templates_work_on_a_live_cluster() {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.converge("apply");

    let owner = "Pat's team; $HOME";
    lab.inventory.set("site_owner", owner).set_on(2, "monitoring_token", "s3cret");
    let example = format!("playbook run {}", quote(EXAMPLE));
    lab.unchanged_by(|| {
        lab.run(&format!("{example} --dry-run --diff")).succeeds().says("+node1 is one of 3").never_says("s3cret")
    });
    lab.perform(&example);
    assert_eq!(
        lab.host(3).read("/etc/motd.d/etcd"),
        "node3 is one of 3 etcd members. Before a reboot, run:\n  etcdform member stop node3\n"
    );
    assert_eq!(lab.host(2).read("/etc/monitoring/token"), "s3cret");
    assert_eq!(lab.host(2).permissions("/etc/monitoring/token"), "root:root 600");
    assert!(!lab.host(1).exists("/etc/monitoring"));
    assert_eq!(lab.host(2).member(ETCD).get("/site/owner"), owner);
    lab.unchanged_by(|| lab.run(&example).succeeds().says("No changes"));

    lab.run("playbook export edited").succeeds();
    let unit = std::fs::read_to_string(lab.home().join("edited/templates/etcd.service.j2")).unwrap();
    lab.write("edited/templates/etcd.service.j2", unit.replace("LimitNOFILE=65536", "LimitNOFILE=4321"));
    let digest = lab.run("plan --playbook-dir edited --limit node2 --json").succeeds().json()["digest"].clone();
    let apply = format!("apply --playbook-dir edited --json --expect-plan {}", digest.as_str().unwrap());
    lab.unchanged_by(|| {
        lab.run(&apply).exits(3);
        lab.run("apply --playbook-dir edited --skip-tags restart").succeeds().says("No changes");
    });
    assert_eq!(lab.run(&format!("{apply} --limit node2")).succeeds().hosts_that_did("restart"), ["node2"]);
    let limits: Vec<String> = lab.members(ETCD).iter().map(|member| member.property("LimitNOFILE")).collect();
    assert_eq!(limits, ["65536", "4321", "65536"]);
}

#[test]
#[ignore = "needs root and test hosts"]
fn site_tasks_retry_throttle_stop_at_a_failure_and_report_a_host_that_is_down() {
    let mut lab = Lab::new(3);
    lab.inventory.members(&[1, 2]).group("etcd_clients", &[3]);
    let files = "- {name: folder, file: {path: /srv/site, state: directory, owner: ops, mode: 0750}}\n\
                 - {name: link, file: {path: /srv/links/site, state: link, src: /srv/site}}\n\
                 - {name: gone, hosts: all, file: {path: /srv/old, state: absent}}\n";
    lab.host(3).write("/srv/old/file", "old");
    run_tasks(&lab, files).succeeds();
    assert_eq!(lab.host(2).permissions("/srv/links/site"), "ops:root 750");
    assert!(!lab.host(3).exists("/srv/old") && !lab.host(3).exists("/srv/site"));
    lab.unchanged_by(|| run_tasks(&lab, files).succeeds().says("No changes"));

    let third_time = |options: &str| {
        let script =
            "echo >>/srv/tries; [ $(wc -l </srv/tries) -ge 3 ] || { echo not yet >&2; exit 1; }; touch /srv/done";
        format!("- {{name: flaky, command: {{cmd: '{script}', creates: /srv/done}}, {options}}}\n")
    };
    let tries = |host: u8| lab.host(host).try_sh("wc -l </srv/tries").stdout.trim().to_owned();
    run_tasks(&lab, &third_time("throttle: 1")).exits(1).says("not yet");
    assert_eq!([tries(1), tries(2)], ["1", ""]);
    run_tasks(&lab, &third_time("retries: 2, delay: 0")).succeeds();
    run_tasks(&lab, &third_time("retries: 2, delay: 0")).succeeds();
    assert_eq!([tries(1), tries(2)], ["3", "3"]);

    // The daemon keeps the command's output open.
    let talks =
        "- {name: talk, command: {cmd: 'sleep 600 2>/dev/null & echo from $(hostname)', creates: /srv/never}}\n";
    run_tasks(&lab, talks).succeeds().never_says("from node1");
    let talked = lab.run("playbook run own.yml -v --json").succeeds().says("node2 | from node2").json();
    let has_output = |done: &serde_json::Value| done["output"] == format!("from {}\n", done["host"].as_str().unwrap());
    assert_eq!(talked["done"].as_array().unwrap().iter().filter(|done| has_output(done)).count(), 2, "{talked}");

    lab.host(3).sh("systemctl stop ssh");
    run_tasks(&lab, "- {name: note, hosts: all, file: {path: /srv/note, content: hi}}\n")
        .exits(1)
        .says("node3 was left out");
    assert_eq!(lab.host(2).read("/srv/note"), "hi");
    run_tasks(&lab, "- {name: note, file: {path: /srv/note, content: members only}}\n").succeeds();
}
