//! `restore`.

use std::fs;

use serde_json::json;

use crate::lab::assets::ON_HOST;
use crate::lab::{
    ApiServer, BOTH, CERT_DIR, Cluster, ETCD, EVENTS, Lab, Member, S3Server, V3_4, V3_6, have, wait_until,
};
use crate::member_support::copies_set_aside;

/// What `etcdctl snapshot save` writes, also put on the workstation under `name`.
fn save(lab: &Lab, cluster: Cluster, name: &str) -> Vec<u8> {
    let member = &lab.members(cluster)[0];
    member.etcdctl("snapshot save /root/plain.db");
    let snapshot = fs::read(member.host.path("/root/plain.db")).unwrap();
    lab.write(name, &snapshot);
    snapshot
}

#[test]
#[ignore = "needs root and test hosts"]
fn only_a_sound_snapshot_is_restored_and_revisions_pass_all_that_were_served() {
    let lab = Lab::new(3);
    lab.host(2).sh("mkdir /var/lib/etcd; mount -t tmpfs -o size=2G data /var/lib/etcd");
    lab.converge("apply");
    let first = lab.host(1).member(ETCD);
    first.put("/kept", "before");
    let good = save(&lab, ETCD, "good.db");

    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    lab.write("flipped.db", flipped);
    lab.write("empty.db", "");
    lab.write("cut.db", &good[..good.len() - 5000]);
    let foreign = "etcd_0badc0de_20260101T000000Z_r5_manual.db";
    lab.write(foreign, &good);
    lab.unchanged_by(|| {
        for (file, flaw) in [("empty.db", "is empty"), ("cut.db", "truncated"), ("flipped.db", "damaged")] {
            lab.run(&format!("restore {file} --yes")).exits(3).says(flaw);
        }
        lab.run(&format!("restore {foreign} --yes")).exits(3).says("--from-other-cluster");
        lab.run("restore missing.db --yes").exits(2);
        lab.run("restore good.db").exits(2).says("--yes");
        lab.run("restore good.db --yes --limit node1").exits(3).says("cannot leave out");
        lab.run("restore good.db --dry-run").succeeds().says("every write since then is lost");
    });

    let events: Vec<_> = lab.members(EVENTS).iter().map(Member::pid).collect();
    let again = format!("restore {foreign} --from-other-cluster");
    for (round, line) in ["restore good.db", &again].into_iter().enumerate() {
        let [ca, cert, key] = first.tls_files();
        let watch = format!("watch{round}");
        first.host.start_unit(
            &watch,
            &format!(
                "-p StandardOutput=file:/root/{watch} {ON_HOST}/etcd/v{V3_6}/bin/etcdctl \
                 --cacert {ca} --cert {cert} --key {key} watch /kept"
            ),
        );
        let has_seen = |text: &str| first.host.read(&format!("/root/{watch}")).contains(text);
        wait_until("the watch sees a write", || {
            first.put("/kept", "after");
            has_seen("after")
        });
        let before = first.status();

        lab.converge(line);

        for member in lab.members(ETCD) {
            assert_eq!(member.get("/kept"), "before");
            assert!(member.status().revision > before.revision);
            assert_ne!(member.status().cluster_id, before.cluster_id);
            assert_eq!(copies_set_aside(&member), round + 1);
            assert_eq!(member.host.sh("find /var/lib/etcd ! -user etcd -o -name staging"), "");
        }
        first.try_etcdctl(&format!("get /kept --rev {}", before.revision)).exits(1).says("compacted");
        wait_until("the watch is told to list again", || has_seen("compacted"));
    }
    assert_eq!(events, lab.members(EVENTS).iter().map(Member::pid).collect::<Vec<_>>());
    assert_eq!(lab.host(1).sh("ls /var/backups/etcdform/*_change.db").lines().count(), 2);
    assert_eq!(lab.run("backup list --json").succeeds().json()["backups"][0]["taken_before"], "restore");
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn an_interrupted_restore_keeps_apply_away_and_is_finished_by_running_it_again() {
    const RESTORE: &str = "restore events.db --cluster etcd-events --no-snapshot --yes";
    let lab = Lab::founded(3);
    let first = lab.host(1).member(EVENTS);
    first.put("/kept", "before");
    save(&lab, EVENTS, "events.db");
    first.put("/kept", "after");
    let apply_refuses = || lab.run("apply").exits(3).says("etcdform restore events.db --cluster etcd-events");

    lab.spawn(RESTORE).kill_at_line("node1: stage .*uploaded");
    lab.run("apply").succeeds();
    assert_eq!(first.get("/kept"), "after");

    lab.spawn(RESTORE).kill_at_line(r"stop etcd-events \.\.\.");
    apply_refuses();
    lab.run("status").exits(4).says("a restore was begun");

    lab.spawn(RESTORE).kill_at_line(r"node3: replace-data etcd-events \.\.\.");
    lab.host(2).reboot();
    apply_refuses();
    assert!(lab.members(EVENTS).iter().all(|member| member.pid().is_none()));

    lab.spawn(RESTORE).kill_at_line("launch etcd-events: started");
    apply_refuses();

    lab.converge(RESTORE.trim_end_matches(" --yes"));
    for member in lab.members(EVENTS) {
        assert_eq!((member.get("/kept").as_str(), copies_set_aside(&member)), ("before", 1));
    }
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn an_old_majority_that_returns_is_an_emergency_and_blank_hosts_still_pass_its_revisions() {
    let lab = Lab::founded(3);
    let first = lab.host(1).member(ETCD);
    first.put("/kept", "before");
    save(&lab, ETCD, "good.db");
    first.put("/kept", "after");
    lab.power_off(&[2, 3]);

    lab.run("restore good.db --yes").exits(3).says("--lost node2,node3");
    lab.run("restore good.db --yes --lost node2,node3").succeeds().says("revives the old cluster");
    assert_eq!(first.get("/kept"), "before");

    lab.boot(&[2, 3]);
    assert_eq!(lab.host(2).member(ETCD).get("/kept"), "after");
    lab.run("status").exits(4).says("EMERGENCY");
    lab.converge("apply").says("its old member is stopped");
    for member in lab.members(ETCD) {
        assert_eq!((member.get("/kept").as_str(), copies_set_aside(&member)), ("before", 1));
    }
    lab.assert_healthy();

    let served = first.status().revision;
    lab.reimage(&[1, 2, 3]);
    lab.run("restore good.db --yes").exits(3).says("--new-ca");
    lab.spawn("restore good.db --new-ca --yes").kill_at_line("stage etcd");
    lab.run("apply").exits(3).says("a restore was begun");
    lab.perform("restore good.db --new-ca").says("etcd-events is not serving");
    lab.converge("apply");
    assert_eq!(first.get("/kept"), "before");
    assert!(first.status().revision > served);
    lab.assert_healthy();
}

#[test]
#[ignore = "needs root and test hosts"]
fn an_early_3_4_is_restored_with_a_warning_and_is_defragmented_and_recovered() {
    if !have(&[V3_4]) {
        return;
    }
    let mut lab = Lab::new(2);
    lab.inventory.set("etcd_version", V3_4);
    lab.converge("apply");
    let first = lab.host(1).member(ETCD);
    first.put("/kept", "before");
    save(&lab, ETCD, "good.db");
    first.put("/kept", "after");

    lab.converge("restore good.db").says("cannot move a restored revision forward");
    assert_eq!(first.get("/kept"), "before");
    lab.assert_healthy();
    lab.run("defrag").exits(3).says("--allow-downtime");
    lab.perform("defrag --allow-downtime");

    lab.power_off(&[2]);
    lab.perform("recover --lost node2");
    assert_eq!(first.get("/kept"), "before");
    for cluster in BOTH {
        assert_eq!(lab.host(1).member(cluster).list().len(), 1);
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn an_api_servers_objects_come_back_from_s3_after_every_member_is_destroyed() {
    if !have(&["kubernetes", "rclone"]) {
        return;
    }
    let mut lab = Lab::new(4);
    let s3 = S3Server::start(&lab.host(4));
    lab.inventory.members(&[1, 2, 3]).group("kube_control_plane", &[4]);
    lab.converge("apply");
    let api = lab.api_server(4);
    api.kubectl("create secret generic kept --from-literal word=swordfish");
    let event = json!({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "kept"}, "message": "it happened",
        "involvedObject": {"namespace": "default"}});
    api.host.write("/root/event.json", event.to_string());
    api.kubectl("create --validate=false -f /root/event.json");

    let policy = json!({"schedule": "yearly", "s3": {"bucket": S3Server::BUCKET, "endpoint": s3.endpoint,
        "access_key_id": S3Server::ACCESS_KEY_ID, "secret_access_key": S3Server::SECRET_ACCESS_KEY}});
    lab.inventory.set("etcd_backup_policy", policy.clone()).set("etcd_events_backup_policy", policy);
    lab.converge("apply");
    let backup = |cluster: Cluster| {
        let mut objects = s3.objects().into_iter();
        let key = objects.rfind(|key| key.contains(&format!("/{}/", cluster.name)) && key.ends_with(".db")).unwrap();
        format!("s3://{}/{key}", S3Server::BUCKET)
    };
    api.kubectl("create secret generic late");
    let old_ca = api.host.read(&format!("{CERT_DIR}/ca.pem"));

    lab.power_off(&[1, 2, 3]);
    api.host.sh(&format!("systemctl kill --signal KILL {}", ApiServer::UNIT));
    let new_hosts = lab.add_hosts(3);
    lab.inventory.members(&new_hosts);
    lab.run("apply").exits(3).says("etcdform restore");
    lab.run(&format!("restore {} --yes", backup(EVENTS))).exits(3).says("--cluster etcd-events");
    lab.perform(&format!("restore {} --new-ca", backup(ETCD)));
    lab.perform(&format!("restore {} --cluster etcd-events", backup(EVENTS)));
    lab.assert_healthy();
    assert_ne!(api.host.read(&format!("{CERT_DIR}/ca.pem")), old_ca);

    let api = lab.api_server(4);
    assert_eq!(api.kubectl("get secret kept -o jsonpath={.data.word}"), "c3dvcmRmaXNo");
    assert_eq!(api.kubectl("get event kept -o jsonpath={.message}"), "it happened");
    api.try_kubectl("get secret late").exits(1).says("NotFound");
    api.kubectl("create secret generic new");
    lab.converge("apply");
}

#[test]
#[ignore = "needs root and test hosts"]
fn members_that_still_serve_cannot_be_called_lost() {
    let lab = Lab::founded(3);
    lab.run("backup create --out saved.db").succeeds();
    for number in [2, 3] {
        lab.host(number).firewall("tcp dport 22 reject with tcp reset");
    }

    lab.unchanged_by(|| {
        lab.run("restore saved.db --lost node2,node3 --yes").exits(3).says("still serves on node2, node3")
    });
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_file_from_another_site_needs_saying_so_and_its_downgrade_is_ended() {
    let mut lab = Lab::new(2);
    lab.inventory.members(&[1]).set("etcd_events_cluster_enabled", false);
    lab.converge("apply");
    let source = lab.host(1).member(ETCD);
    source.put("/kept", "theirs");
    source.etcdctl("downgrade enable 3.5");
    let versions = |member: &Member| {
        let status: serde_json::Value = serde_json::from_str(&member.etcdctl("endpoint status -w json")).unwrap();
        let status = &status[0]["Status"];
        (status["downgradeInfo"]["enabled"] == true, status["storageVersion"].as_str().unwrap().to_owned())
    };
    wait_until("the storage is lowered", || versions(&source) == (true, "3.5.0".to_owned()));
    lab.run("backup create --out theirs.db").succeeds();

    lab.inventory.members(&[2]);
    lab.converge("apply");
    let members = format!("the members in it are etcd1 (https://{}:2380)", lab.host(1).ip);
    lab.unchanged_by(|| lab.run("restore theirs.db --yes").exits(3).says("--from-other-cluster").says(&members));
    lab.converge("restore theirs.db --from-other-cluster").says(&members);

    let restored = lab.host(2).member(ETCD);
    assert_eq!((restored.get("/kept").as_str(), versions(&restored)), ("theirs", (false, "3.6.0".to_owned())));
}
