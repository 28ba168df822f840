//! Plans for blank hosts: limits, tags, digests, edited playbooks and a site's own tasks.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::site::{Ran, Site, column};

fn offline(site: &Site, options: &str) -> Ran {
    site.run(&["plan", "--offline"].into_iter().chain(options.split_whitespace()).collect::<Vec<_>>())
}

#[track_caller]
fn plan(site: &Site, options: &str) -> Value {
    let ran = offline(site, &format!("--json {options}"));
    assert_eq!(ran.code, Some(0), "{}", ran.stderr);
    serde_json::from_str(&ran.stdout).unwrap()
}

/// The distinct values of one field of a plan's changes, sorted.
fn each(plan: &Value, field: &str) -> String {
    let values = column(&plan["changes"], field);
    let values: BTreeSet<&str> = values.as_array().unwrap().iter().filter_map(Value::as_str).collect();
    values.into_iter().collect::<Vec<_>>().join(", ")
}

#[track_caller]
fn refused(site: &Site, options: &str, code: i32, words: &str) {
    let ran = offline(site, options);
    assert!(
        ran.code == Some(code) && ran.stderr.contains(words),
        "{options}: {:?}\n{}{}",
        ran.code,
        ran.stdout,
        ran.stderr
    );
}

/// A site whose `apply`, under `--playbook-dir own`, is these tasks.
fn with_tasks(vars: &str, tasks: &str) -> Site {
    let site = Site::with_vars(vars);
    site.write("own/playbooks/apply.yml", format!("format: 1\ntasks:\n{tasks}"));
    site
}

#[test]
fn a_new_inventory_can_be_planned_at_once_with_diffs_and_no_secrets() {
    let site = Site::new(&[]);
    site.run(&["init"]);
    assert_eq!(each(&plan(&site, ""), "/host"), "cp1, cp2, cp3");
    let (brief, diff) = (offline(&site, "").stdout, offline(&site, "--diff").stdout);
    assert!(diff.contains("+ETCD_NAME=etcd2") && !brief.contains("ETCD_NAME"), "{diff}");
    assert!(!diff.contains("PRIVATE KEY"), "{diff}");
    assert_eq!(offline(&site, "--exit-code").code, Some(4));
}

#[test]
fn the_digest_follows_what_is_done_and_not_the_keys_that_are_drawn() {
    let site = Site::with_vars("");
    let digest = plan(&site, "")["digest"].as_str().unwrap().to_owned();
    assert!(offline(&site, "").stdout.contains(&digest));
    plan(&site, &format!("--expect-plan {digest}"));
    for change in ["-e etcd_max_wals=9", "-e etcd_version=3.5.33", "-e certificates_duration=90", "--tags install"] {
        refused(&site, &format!("--expect-plan {digest} {change}"), 3, "the plan's digest is");
    }
}

#[test]
fn limits_and_tags_narrow_a_plan_but_cannot_leave_out_what_a_step_needs() {
    let site = Site::with_vars("");
    let narrow = plan(&site, "--tags install --limit etcd:!a");
    assert_eq!(each(&narrow, "/host"), "b");
    assert_eq!(each(&narrow, "/task"), "Check the hosts, Create the service user, Install the release");
    assert!(!each(&plan(&site, "--skip-tags members"), "/action").contains("found"));
    refused(&site, "--skip-tags certificates", 3, "issue_certificates must come first");
    refused(&site, "--tags members", 3, "must come first");
    refused(&site, "--limit a", 3, "cannot leave out b");
    refused(&site, "--tags instal", 2, "did you mean install?");
    refused(&site, "--skip-tags nothing", 2, "no task");
    refused(&site, "--limit c", 2, "matches no member");
}

#[test]
fn the_special_tags_mean_what_they_do_in_ansible() {
    let task =
        |name: &str, tags: &str| format!("- {{name: {name}, tags: {tags}, file: {{path: /etc/{name}, content: x}}}}\n");
    let tasks = [task("a", "always"), task("n", "[never, rare]"), task("p", "[]"), task("t", "'one, two'")];
    let site = with_tasks("", &tasks.concat());
    let cases = [
        ("", "a, p, t"),
        ("--tags all", "a, p, t"),
        ("--tags two", "a, t"),
        ("--tags rare,one", "a, n, t"),
        ("--skip-tags always,one", "p"),
        ("--skip-tags all", "a"),
    ];
    for (options, chosen) in cases {
        assert_eq!(each(&plan(&site, &format!("--playbook-dir own {options}")), "/task"), chosen, "{options}");
    }
}

#[test]
fn exported_files_change_nothing_until_edited_and_are_never_overwritten() {
    let site = Site::with_vars("");
    let written: Value = serde_json::from_str(&site.run(&["playbook", "export", "own", "--json"]).stdout).unwrap();
    assert!(written["written"].as_array().unwrap().contains(&"own/playbooks/apply.yml".into()));
    assert_eq!(plan(&site, "--playbook-dir own")["digest"], plan(&site, "")["digest"]);

    let edited = "\u{feff}format: 1\r\ntasks:\r\n- name: Only this\r\n  action: create_users\r\n";
    site.write("own/playbooks/apply.yml", edited);
    assert_eq!(each(&plan(&site, "--playbook-dir own"), "/task"), "Only this");
    assert!(site.run(&["playbook", "list", "--playbook-dir", "own"]).stdout.contains("Only this"));
    assert_eq!(site.run(&["playbook", "export", "own"]).code, Some(2));
    assert_eq!(std::fs::read_to_string(site.path("own/playbooks/apply.yml")).unwrap(), edited);

    std::fs::remove_file(site.path("own/playbooks/apply.yml")).unwrap();
    site.write("own/templates/etcd.env.j2", "\nA={{ nmae }}\n");
    refused(&site, "--playbook-dir own", 2, "etcd.env.j2:2");
    refused(&site, "--playbook-dir group_vars", 2, "holds neither");
}

#[test]
fn site_tasks_are_rendered_for_each_host_that_they_choose() {
    let tasks = "- name: t\n  when: [greeting is defined, inventory_hostname != 'a']\n  \
                 template: {src: t.j2, dest: '/etc/{{ inventory_hostname }}', mode: 0664}\n\
                 - {name: c, hosts: 'etcd[0]', command: {cmd: 'true', creates: /etc/made}}\n\
                 - {name: again, hosts: a, command: {cmd: 'true', creates: /etc/made}}\n\
                 - {name: absent group, hosts: calico_rr, file: {path: /etc/x, content: x}}\n";
    let site = with_tasks("greeting: hello", tasks);
    site.write(
        "own/templates/t.j2",
        "{% for host in groups.etcd %}\n{{ greeting }} {{ hostvars[host].ip }}\n{% endfor %}\n",
    );
    assert_eq!(each(&plan(&site, "--playbook-dir own --limit a"), "/task"), "c");
    assert_eq!(each(&plan(&site, "--playbook-dir own --limit b"), "/task"), "t");
    let shown = offline(&site, "--playbook-dir own --diff").stdout;
    let added: Vec<&str> =
        shown.lines().map(str::trim).filter(|line| line.starts_with('+') && !line.starts_with("+++")).collect();
    assert_eq!(added, ["+hello 192.0.2.1", "+hello 192.0.2.2"], "{shown}");
    assert!(shown.contains("/etc/b") && shown.contains("664"), "{shown}");
}

#[test]
fn a_mistake_in_a_site_task_names_its_line() {
    let mistakes = [
        ("file: {path: etc/x, content: x}", "not a plain absolute path"),
        ("file: {path: /etc/../x, content: x}", "not a plain absolute path"),
        ("file: {path: /etc/x, content: x, mode: rw}", "not a file mode"),
        ("file: {path: /etc/x}", "do not go together"),
        ("file: {path: /etc/x, content: '{{ nope }}'}", "nope"),
        ("template: {src: nope.j2, dest: /etc/x}", "cannot read"),
        ("when: 'a ==', action: create_users", "hint:"),
        ("hosts: ectd, action: create_users", "did you mean etcd?"),
    ];
    for (task, words) in mistakes {
        let site = with_tasks("", &format!("- {{name: t, {task}}}\n"));
        refused(&site, "--playbook-dir own", 2, words);
        refused(&site, "--playbook-dir own", 2, "apply.yml:3");
    }
}

#[test]
fn a_site_task_cannot_touch_data_units_keys_or_snapshots() {
    let file = |vars, settings: &str| with_tasks(vars, &format!("- {{name: t, file: {{{settings}}}}}\n"));
    let certificate = "path: /etc/ssl/etcd/ssl/member-a.pem, content: x";
    for settings in [
        "path: /var/lib, state: absent",
        "path: /var/lib/etcd, state: directory",
        "path: /var/lib/etcd/member/snap/db, content: x",
        "path: /etc/etcd.env, content: x",
        "path: /etc/ssl/etcd, state: link, src: /srv",
        "path: /etc/ssl/etcd/ssl/ca-key.pem, state: absent",
        "path: /var/backups, state: absent",
        certificate,
    ] {
        refused(&file("", settings), "--playbook-dir own", 2, "which etcdform manages");
    }
    assert_eq!(each(&plan(&file("cert_management: none", certificate), "--playbook-dir own"), "/task"), "t");
}

#[test]
fn the_manual_shows_the_example_that_is_tested() {
    assert!(include_str!("../../docs/playbooks.md").contains(include_str!("../../docs/examples/site.yml")));
}

#[test]
fn markdown_says_why_there_is_no_plan() {
    let ran = Site::with_vars("").run(&["plan", "--offline", "--format", "markdown", "--expect-plan", "0123"]);
    assert_eq!(ran.code, Some(3));
    assert!(ran.stdout.starts_with("## etcdform plan\n\n**Refused**\n\n```text\nerror: the plan's"), "{}", ran.stdout);
}

#[test]
fn an_offline_plans_digest_covers_the_archive() {
    let digest = |digit: &str| {
        plan(&Site::with_vars(&format!("etcd_binary_checksum: {}", digit.repeat(64))), "")["digest"].clone()
    };
    assert_eq!(digest("a"), digest("a"));
    assert_ne!(digest("a"), digest("b"));
}
