//! Which `ansible.cfg` is read, and when its inventory counts.

use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::site::{Ran, Site};

/// Each of three files names an inventory whose one member is called as its folder is.
fn site() -> Site {
    let site = Site::new(&[]);
    for (folder, file, member) in
        [(".", "ansible.cfg", "here"), ("home", ".ansible.cfg", "home"), ("named", "ansible.cfg", "named")]
    {
        site.write(&format!("{folder}/{file}"), "[defaults]\ninventory = hosts\n");
        site.write(&format!("{folder}/hosts"), format!("[etcd]\n{member}\n"));
    }
    site
}

fn run(site: &Site, variables: &[(&str, &str)], arguments: &[&str]) -> Ran {
    site.run_with(&[&[("HOME", site.path("home").to_str().unwrap())], variables].concat(), arguments)
}

#[track_caller]
fn member(site: &Site, variables: &[(&str, &str)]) -> Value {
    let ran = run(site, variables, &["inventory", "--json"]);
    assert_eq!(ran.code, Some(0), "{}", ran.stderr);
    serde_json::from_str::<Value>(&ran.stdout).unwrap()["hosts"][0]["name"].clone()
}

#[test]
fn the_file_is_found_as_ansible_finds_it() {
    let site = site();
    for (named, wanted) in [("named/ansible.cfg", "named"), ("named", "named"), ("missing", "here"), ("", "here")] {
        assert_eq!(member(&site, &[("ANSIBLE_CONFIG", named)]), wanted);
    }
    std::fs::set_permissions(site.path("."), PermissionsExt::from_mode(0o777)).unwrap();
    assert_eq!(member(&site, &[]), "home");
    assert!(run(&site, &[], &["inventory"]).stderr.contains("anyone may write to its directory"));
}

#[test]
fn any_other_inventory_wins_even_if_it_is_missing() {
    let site = site();
    assert_eq!(member(&site, &[("ETCDFORM_INVENTORY", "named/hosts")]), "named");
    for arguments in [["inventory", "-i", "inventory.yml"], ["-i", "inventory.yml", "inventory"]] {
        assert_eq!(run(&site, &[], &arguments).code, Some(2));
    }
    assert_eq!(run(&site, &[], &["init", "new.example"]).code, Some(0));
    assert_eq!(member(&site, &[]), "new.example");
    assert_eq!(std::fs::read_to_string(site.path("hosts")).unwrap(), "[etcd]\nhere\n");
}

#[test]
fn a_bad_file_stops_nothing_and_a_bad_inventory_says_who_named_it() {
    let site = site();
    site.write("hosts", "[web]\na\n");
    let ran = run(&site, &[], &["inventory"]);
    assert!(ran.code == Some(2) && ran.stderr.contains("ansible.cfg:2 names this inventory"), "{}", ran.stderr);
    site.write("ansible.cfg", b"\0\0\0");
    let ran = run(&site, &[], &["inventory", "-i", "home/hosts"]);
    assert!(ran.code == Some(0) && ran.stderr.contains("ansible.cfg"), "{}", ran.stderr);
}
