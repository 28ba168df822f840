//! `etcdform init`.

use serde_json::json;

use crate::site::{Site, column};

#[test]
fn the_written_inventory_reads_at_once_and_so_do_its_commented_settings() {
    let site = Site::new(&[]);
    assert_eq!(site.run(&["init"]).code, Some(0));
    assert_eq!(column(&site.read(&[])["hosts"], "/name"), json!(["cp1", "cp2", "cp3"]));

    let text = std::fs::read_to_string(site.path("inventory.yml")).unwrap();
    site.write("inventory.yml", regex::Regex::new(r"# (\w+: )").unwrap().replace_all(&text, "$1").as_bytes());
    let report = site.read(&[]);
    assert_eq!(report["warnings"], json!([]));
    assert_eq!(report["clusters"][0]["version"], json!(etcdform::version::Version::DEFAULT));
    assert_eq!(report["hosts"][3]["ssh"]["bastion"]["host"], "jump.example");
}

#[test]
fn hosts_and_events_come_from_the_command_line() {
    let site = Site::new(&[]);
    let ran = site.run(&[
        "init",
        "-i",
        "new/hosts.yml",
        "--events",
        "no",
        "ops@192.0.2.2:2222,[2001:db8::3]:22",
        "2001:db8::",
    ]);
    assert!(ran.stdout.contains("etcdform plan -i new/hosts.yml --offline"), "{}", ran.stderr);
    let report = site.read(&["-i", "new/hosts.yml"]);
    assert_eq!(column(&report["clusters"], "/name"), json!(["etcd", "etcd-events"]));
    assert_eq!(column(&report["hosts"], "/ssh/host"), json!(["no", "192.0.2.2", "2001:db8::3", "2001:db8::"]));
    assert_eq!(column(&report["hosts"], "/ssh/port"), json!([null, 2222, 22, null]));
    assert_eq!(column(&report["hosts"], "/ssh/user"), json!([null, "ops", null, null]));
}

#[test]
fn an_existing_file_is_replaced_only_with_force_and_good_arguments() {
    let site = Site::new(&[("inventory.yml", "mine")]);
    for arguments in
        [&["init"][..], &["init", "--force", "a: b"], &["init", "--force", "a", "a"], &["init", "--force", "a:0"]]
    {
        assert_eq!(site.run(arguments).code, Some(2), "{arguments:?}");
        assert_eq!(std::fs::read_to_string(site.path("inventory.yml")).unwrap(), "mine");
    }
    assert_eq!(site.run(&["init", "--force", "a"]).code, Some(0));
    assert_eq!(column(&site.read(&[])["hosts"], "/name"), json!(["a"]));
    assert_eq!(std::fs::read_dir(site.path("")).unwrap().count(), 1);
}

#[test]
fn a_dry_run_of_a_command_that_writes_on_the_workstation_leaves_every_file_as_it_is() {
    let site = Site::new(&[("inventory.yml", "mine")]);
    site.write("mirror.yml", "all:\n  vars: {etcd_download_url: 'file:///nowhere/etcd.tgz'}\netcd:\n  hosts: {a: }\n");
    for (line, said) in [
        ("init --force a.example", "a.example"),
        ("playbook export site", "Would write"),
        ("fetch -i mirror.yml --version 3.6.14 --out site", "Would download file:///nowhere/etcd.tgz"),
    ] {
        let ran = site.run(&line.split(' ').chain(["--dry-run"]).collect::<Vec<_>>());
        assert!(ran.code == Some(0) && ran.stdout.contains(said), "{line}: {}{}", ran.stdout, ran.stderr);
        assert_eq!(std::fs::read_to_string(site.path("inventory.yml")).unwrap(), "mine");
        assert!(!site.path("site").exists());
    }
}

#[test]
fn fetch_follows_extra_variables_without_an_inventory() {
    let line = "fetch --version 3.6.14 --out site -e etcd_download_url=file:///nowhere/etcd.tgz --dry-run";
    let ran = Site::new(&[]).run(&line.split(' ').collect::<Vec<_>>());
    assert_eq!((ran.stdout.as_str(), ran.stderr.as_str()), ("Would download file:///nowhere/etcd.tgz\n", ""));
}
