//! Founding and reconfiguring on each minor version of etcd, which spell their settings differently.

use crate::lab::{Lab, V3_4, V3_5, V3_6, V3_7, have};

const OLD_SPELLING: [(&str, &str); 2] =
    [("ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK", "true"), ("ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL", "5s")];
const NEW_SPELLING: [(&str, &str); 2] =
    [("ETCD_FEATURE_GATES", "InitialCorruptCheck=true"), ("ETCD_WATCH_PROGRESS_NOTIFY_INTERVAL", "5s")];

fn runs_with(version: &str, settings: [(&str, &str); 2]) {
    if !have(&[version]) {
        return;
    }
    let mut lab = Lab::new(2);
    lab.inventory.set("etcd_version", version);
    lab.converge("apply");

    lab.add_hosts(1);
    lab.inventory.members(&[1, 2, 3]);
    lab.converge("apply");
    lab.inventory.set("etcd_max_wals", 7);
    lab.converge("apply");

    lab.assert_healthy();
    for member in lab.all_members() {
        assert_eq!(member.status().version, version);
        let environment = member.environment();
        for (name, value) in settings.into_iter().chain([("ETCD_MAX_WALS", "7")]) {
            assert_eq!(environment.get(name).map(String::as_str), Some(value), "{name} of {member}");
        }
        let journal = member.journal();
        assert!(journal.contains("ETCD_MAX_WALS"), "etcd no longer logs its variables:\n{journal}");
        let unknown = journal.lines().find(|line| line.contains("unrecognized environment variable"));
        assert_eq!(unknown, None, "{member}");
    }
    assert!(lab.host(3).sh("etcd --version").contains(version));
    assert_eq!(lab.host(3).sh("etcdctl.sh put greeting hello"), "OK");
    assert_eq!(lab.host(3).sh("find /usr/local/bin -xtype l"), "", "links that lead nowhere");
}

#[test]
#[ignore = "needs root and test hosts"]
fn etcd_3_4_knows_every_setting_it_is_given() {
    runs_with(V3_4, OLD_SPELLING);
}

#[test]
#[ignore = "needs root and test hosts"]
fn etcd_3_5_knows_every_setting_it_is_given() {
    runs_with(V3_5, OLD_SPELLING);
}

#[test]
#[ignore = "needs root and test hosts"]
fn etcd_3_6_knows_every_setting_it_is_given() {
    runs_with(V3_6, NEW_SPELLING);
}

#[test]
#[ignore = "needs root and test hosts"]
fn etcd_3_7_knows_every_setting_it_is_given() {
    runs_with(V3_7, NEW_SPELLING);
}
