//! The guards that look at a whole plan, the snapshots that are kept, and waits.

use std::time::Duration;

use crate::harness::model::{CLIENT, World};
use crate::harness::{On, Story};

fn snapshots(story: &Story) -> Vec<String> {
    let files = story.world.hosts.values().flat_map(|host| host.disk.list("/var/backups/etcdform"));
    files.filter(|path| path.ends_with("_change.db")).collect()
}

#[test]
fn no_tag_skips_the_check_that_an_api_server_keeps_an_endpoint() {
    let manifest = |world: &mut World| {
        let disk = &mut world.host(CLIENT).disk;
        disk.make_dir("/etc/kubernetes/manifests");
        disk.write("/etc/kubernetes/manifests/kube-apiserver.yaml", "- --etcd-servers=https://192.0.2.1:2379\n");
    };
    let mut story = Story::founded(3).then(manifest).set("etcd_client_port=2479");
    for command in ["apply", "apply --skip-tags always"] {
        let run = story.attempt(command);
        assert_eq!((run.exit, run.reason()), (Some(3), "stranded"), "{run}");
    }
}

#[test]
fn a_member_is_not_started_under_a_drop_in_that_would_evict_the_others() {
    const DROP_IN: &str = "/etc/systemd/system/etcd.service.d/recovery.conf";
    let mut story = Story::founded(3).then(|world| {
        world.host("host2").disk.write(DROP_IN, "[Service]\nEnvironment=ETCD_FORCE_NEW_CLUSTER=true\n");
    });
    let run = story.attempt("restart");
    assert!(run.exit == Some(3) && run.says(DROP_IN), "{run}");
}

#[test]
fn a_held_member_is_not_started_with_a_quota_below_the_size() {
    let story = Story::founded(3).then(|world| {
        let quorum = world.quorums[0].clone();
        world.commit(&quorum, |replica| replica.keyspace.live_bytes = 64 << 20);
    });
    let mut story = story.run("member stop host2").set("etcd_quota_backend_bytes=32M").run("apply --limit host2");
    let run = story.attempt("member start host2");
    assert!(run.exit == Some(3) && run.says("refuse every write"), "{run}");
}

#[test]
fn members_inherit_no_proxy() {
    let story = Story::founded(3).then(|world| {
        for host in world.hosts.values_mut() {
            host.manager_environment.insert("HTTPS_PROXY".into(), "http://192.0.2.9:9".into());
        }
    });
    assert_eq!(story.run("restart").serving("etcd").len(), 3);
}

#[test]
fn failed_runs_prune_only_their_own_kind_and_an_upgrades_snapshot_stays_until_the_next() {
    let mut story = Story::founded(3).set("etcd_backup_retention_count=1").run("upgrade --to 3.7.1");
    let of_the_upgrade = snapshots(&story);
    story = story.run("restart").run("restart");
    let kept = snapshots(&story);
    assert!(kept.len() == 2 && kept.contains(&of_the_upgrade[0]), "{kept:?}");

    for _ in 0..4 {
        story = story.after(On::call("save_snapshot"), |world| world.stop("host3", "etcd.service"));
        assert_eq!(story.attempt("restart --limit host1").exit, Some(1));
        story = story.start("host3");
    }
    assert!(kept.iter().all(|name| snapshots(&story).contains(name)));
    assert_eq!(snapshots(&story).len(), 4, "of the failed runs, the first and the last keep theirs");

    story = story.run("downgrade --to 3.6.18");
    assert!(!snapshots(&story).contains(&of_the_upgrade[0]));
}

#[test]
fn a_joiner_is_waited_for_as_long_as_it_takes_in_data() {
    let slow = |world: &mut World| world.host("host4").transfer_time = Duration::from_secs(200);
    let mut story = Story::founded(3).then(slow).members(&[1, 2, 3, 4]);
    let run = story.attempt("apply");
    assert!(run.exit == Some(0) && run.progress.iter().any(|line| line.contains("catching up")), "{run}");
}

#[test]
fn new_certificates_for_a_cluster_that_is_gone_are_no_success() {
    let mut story = Story::founded(3).wipe("host1").wipe("host2").wipe("host3");
    let run = story.attempt("certs rotate");
    assert!(run.exit == Some(1) && run.hints().any(|hint| hint.contains("etcdform restore")), "{run}");
}

#[test]
fn an_upgrade_to_3_6_is_refused_while_a_revocation_list_is_in_an_old_form() {
    const LIST: &str = "/etc/revoked";
    // In DER, with no issuer, entry or signature.
    let list = |version: &[u8]| {
        let sequence = |parts: &[u8]| [&[0x30, parts.len() as u8], parts].concat();
        let algorithm = sequence(b"\x06\x03\x2b\x65\x70");
        let signed = sequence(&[version, &algorithm, b"\x30\x00\x17\x0d260101000000Z"].concat());
        sequence(&[&signed[..], &algorithm, b"\x03\x01\x00"].concat())
    };
    let story = Story::blank(3).set("etcd_version=3.5.37").run("apply");
    let upgrade = |text: Vec<u8>| {
        let mut story = story.clone().then(|world| _ = world.host("host2").disk.write(LIST, text));
        story.attempt(&format!(
            r#"upgrade --to 3.6.18 --dry-run -e {{"etcd_extra_vars":{{"ETCD_PEER_CRL_FILE":"{LIST}"}}}}"#
        ))
    };
    for (text, form) in [(b"-----BEGIN X509 CRL-----\n".to_vec(), "PEM"), (list(b""), "version 1")] {
        let run = upgrade(text);
        assert!(run.exit == Some(3) && run.says(&format!("{LIST} on host2 is in {form}")), "{run}");
    }
    let run = upgrade(list(b"\x02\x01\x01"));
    assert_eq!(run.exit, Some(0), "{run}");
}
