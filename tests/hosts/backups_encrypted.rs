//! Encrypted backups, restore drills, and what becomes of snapshots and uploads when a host or the bucket goes.

use serde_json::{Value, json};

use crate::backups::{FOLDER, files, listed};
use crate::doctor::make_disks_fast;
use crate::lab::{ApiServer, CERT_DIR, ETCD, Host, Lab, S3Server, have, wait_until};

const MEMBERS: [u8; 3] = [1, 2, 3];
const BACK_UP: &str = "systemctl start etcdform-backup-etcd.service";

/// Saves an identity on the workstation under `name`, and returns its public key.
pub fn make_identity(lab: &Lab, host: &Host, name: &str) -> String {
    let identity = host.sh("age-keygen 2>/dev/null");
    lab.write(name, &identity);
    identity.lines().find_map(|line| line.strip_prefix("# public key: ")).unwrap().to_owned()
}

pub fn policy(server: &S3Server, recipient: &str) -> Value {
    json!({"schedule": "2099-01-01", "keep": {"daily": 2}, "max_backups": 3, "encrypt": {"age_recipients": [recipient]}, "s3": {
        "bucket": S3Server::BUCKET, "endpoint": server.endpoint, "access_key_id": S3Server::ACCESS_KEY_ID,
        "secret_access_key": S3Server::SECRET_ACCESS_KEY}})
}

#[test]
#[ignore = "needs root and test hosts"]
fn every_host_is_lost_and_an_encrypted_backup_brings_back_the_data_and_the_ca() {
    if !have(&["kubernetes", "rclone"]) {
        return;
    }
    let mut lab = Lab::new(4);
    let server = S3Server::start(&lab.host(4));
    lab.inventory.members(&MEMBERS).group("kube_control_plane", &[4]).set("etcd_events_cluster_enabled", false);
    lab.run("apply").succeeds();
    let api = lab.api_server(4);
    api.kubectl("create secret generic kept --from-literal word=swordfish");
    let recipient = make_identity(&lab, &api.host, "key.txt");
    make_identity(&lab, &api.host, "other.txt");
    lab.inventory.set("etcd_backup_policy", policy(&server, &recipient));

    lab.hosts().iter().for_each(|host| drop(host.sh("mv /usr/bin/age /root")));
    lab.run("plan").exits(1).says("node2 got no backup timer for etcd: age").says("run `apt-get install age`");
    lab.run("restart --dry-run").exits(3).says("no member has age").says("--no-snapshot");
    lab.hosts().iter().for_each(|host| drop(host.sh("mv /root/age /usr/bin")));
    lab.converge("apply");
    lab.perform("backup create");
    lab.perform("restart --limit node2");
    lab.run("backup create --out here.db.age").succeeds().says("with the CA in here.ca.age");

    let occasions: Vec<Value> = listed(&lab, "").iter().map(|one| json!([one["occasion"], one["encrypted"]])).collect();
    assert_eq!(json!(occasions), json!([["scheduled", true], ["manual", true], ["change", true]]));
    for host in lab.hosts() {
        let readable = format!(
            "grep -rlsE 'swordfish|PRIVATE KEY|AGE-SECRET' {FOLDER} {} /var/lib/etcdform || :",
            S3Server::FOLDER
        );
        assert_eq!(host.sh(&readable), "");
    }
    let found = lab.run("backup verify here.db.age --identity key.txt --json").succeeds().json();
    assert_eq!((&found["encrypted"], &found["ca"]["has_key"]), (&json!(true), &json!(true)));
    api.host.write("/root/key.txt", std::fs::read(lab.home().join("key.txt")).unwrap());
    api.host.write("/root/here.db.age", std::fs::read(lab.home().join("here.db.age")).unwrap());
    assert_eq!(api.host.sh("age -d -i /root/key.txt /root/here.db.age | sha256sum")[..64], found["sha256"]);

    lab.run("backup get latest --out cut.db.age").succeeds().says("still encrypted");
    let whole = std::fs::read(lab.home().join("cut.db.age")).unwrap();
    lab.write("cut.db.age", &whole[..whole.len() - 70_000]);
    let pids = lab.pids();
    lab.run("restore latest --yes").exits(3).says("--identity");
    lab.run("restore latest --yes --identity other.txt").exits(3).says("not encrypted for any key");
    lab.run("restore cut.db.age --yes --identity key.txt").exits(3).says("truncated");
    assert_eq!(lab.pids(), pids);

    let client_files = || api.host.sh(&format!("sha256sum {CERT_DIR}/*.pem"));
    let (before, api_pid) = (client_files(), api.pid());
    api.kubectl("create secret generic late");
    lab.reimage(&MEMBERS);
    lab.converge("restore latest --identity key.txt").says("the CA that was saved with the backup");

    lab.assert_healthy();
    api.wait_until_ready();
    assert_eq!((client_files(), api.pid()), (before, api_pid));
    assert_eq!(api.kubectl("get secret kept -o jsonpath={.data.word}"), "c3dvcmRmaXNo");
    api.try_kubectl("get secret late").exits(1).says("NotFound");
    api.host.sh(&format!("systemctl kill --signal KILL {}", ApiServer::UNIT));
}

/// With a name that the host gives by DNS alone, a private CA, and the bucket in the host name.
fn serve_by_virtual_host(lab: &Lab, host: &Host) -> S3Server {
    let names = ["s3.test".to_owned(), format!("{}.s3.test", S3Server::BUCKET)];
    names.iter().for_each(|name| lab.add_name(name, host.ip));
    let pair = rcgen::generate_simple_self_signed(names).unwrap();
    host.write("/root/s3.pem", pair.cert.pem());
    host.write("/root/s3.key", pair.signing_key.serialize_pem());
    lab.write("s3.pem", pair.cert.pem());
    let server = S3Server::start_with(host, "--force-path-style=false --cert /root/s3.pem --key /root/s3.key");
    S3Server { endpoint: "https://s3.test:9000".into(), ..server }
}

#[test]
#[ignore = "needs root and test hosts"]
fn missed_uploads_are_made_up_for_and_an_emptied_bucket_is_found() {
    if !have(&["rclone"]) {
        return;
    }
    let mut lab = Lab::new(4);
    lab.inventory.members(&MEMBERS).set("etcd_events_cluster_enabled", false);
    let (server, node1) = (S3Server::start(&lab.host(4)), lab.host(1));
    let mut policy = policy(&server, &make_identity(&lab, &node1, "key.txt"));
    lab.inventory.set("etcd_backup_policy", policy.clone());
    lab.converge("apply");
    make_disks_fast(&lab);
    let in_bucket = |server: &S3Server| server.objects().iter().filter(|key| key.ends_with(".db.age")).count();
    let tick = |hosts: &[u8]| {
        node1.member(ETCD).etcdctl("del /etcdform/backup/latest");
        let start = format!("rm -f /run/etcdform/backup-etcd/seen; {BACK_UP}");
        hosts.iter().map(|host| lab.host(*host).try_sh(&start).ok()).collect::<Vec<_>>()
    };

    server.host.block_port(9000);
    assert_eq!(tick(&[2, 3]), [false, false]);
    server.host.clear_firewall();
    assert_eq!((tick(&MEMBERS), in_bucket(&server)), (vec![true; 3], 3));
    let (missed, _) = &files(&lab, &[2], ETCD, "scheduled")[0];
    assert!(server.objects().iter().any(|key| key.ends_with(missed)), "{:?}", server.objects());
    assert_eq!((tick(&[1]), in_bucket(&server), server.objects().len()), (vec![true], 3, 9));

    server.host.sh(&format!("rm -r {}/*", S3Server::FOLDER));
    server.reread();
    lab.host(3).sh("mv /usr/bin/rclone /root");
    lab.run("doctor --json").exits(4).says("bucket-emptied").says("node3 lacks rclone");
    lab.host(3).sh("mv /root/rclone /usr/bin");
    lab.perform("backup create --cluster etcd");
    lab.run("doctor --json").succeeds();

    policy["s3"]["secret_access_key"] = "{{ lookup('env', 'BUCKET_KEY') }}".into();
    lab.inventory.set("etcd_backup_policy", policy.clone());
    for line in ["status", "endpoints", "plan --exit-code", "member stop node3 --dry-run"] {
        lab.run(line).succeeds();
    }
    lab.run("backup list").succeeds().says("BUCKET_KEY is not set");

    server.host.sh(&format!("systemctl stop {}", S3Server::UNIT));
    let server = serve_by_virtual_host(&lab, &server.host);
    policy["s3"] = json!({"bucket": S3Server::BUCKET, "endpoint": server.endpoint, "prefix": "tls", "provider": "minio",
        "path_style": false, "ca_file": "s3.pem", "access_key_id": S3Server::ACCESS_KEY_ID,
        "secret_access_key": S3Server::SECRET_ACCESS_KEY});
    lab.inventory.set("etcd_backup_policy", policy);
    lab.converge("apply");
    assert_eq!(server.objects().iter().filter(|key| key.starts_with("tls/v1/")).count(), 3, "{:?}", server.objects());
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_drill_leaves_only_its_result_and_a_removed_host_leaves_its_snapshots() {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.run("apply").succeeds();
    let (node1, member) = (lab.host(1), lab.host(1).member(ETCD));
    ["/a", "/b", "/c"].iter().for_each(|key| member.put(key, "1"));
    member.etcdctl("del /c");
    lab.perform("backup create");
    lab.move_leader(ETCD, 1);
    let node2 = lab.host(2);
    let is_clean = || {
        node2
            .sh("ls -d /var/tmp/*drill* /run/etcdform/drill* 2>/dev/null || :; pgrep -a etcd | grep data-dir || :")
            .is_empty()
    };
    let state = || (lab.pids(), member.status().revision);
    let before = state();

    let drilled = lab.run("backup verify latest --restore --json").succeeds().json();
    assert_eq!((&drilled["keys"], &drilled["drill"]["host"]), (&json!(2), &json!("node2")));
    assert!(drilled["drill"]["counted_keys"] == true && is_clean());
    lab.run("status").succeeds().says("restore drills: the last good one was");
    let metrics = lab.run("status --format prometheus").stdout;
    assert!(
        metrics
            .lines()
            .any(|line| line.starts_with("etcdform_backup_last_drill_timestamp_seconds") && !line.ends_with(" 0"))
    );

    // etcd is held up, so that the kill comes while the scratch folder is full.
    let real = node2.sh("readlink -f /usr/local/bin/etcd").trim().to_owned();
    node2.sh(&format!("mv {real} {real}.real; printf '#!/bin/sh\\nexec sleep 900\\n' >{real}; chmod +x {real}"));
    let is_held_up = || node2.try_sh("pgrep -fx 'sleep 900'").ok();
    lab.spawn("backup verify latest --restore").kill_when("the scratch etcd starts", is_held_up);
    wait_until("the drill is cleared away", || is_clean() && !is_held_up());
    node2.sh(&format!("printf '#!/bin/sh\\necho it is too new; exit 1\\n' >{real}"));
    lab.run("backup verify latest --restore").exits(1).says("does not serve from").says("it is too new");
    node2.sh(&format!("mv {real}.real {real}"));
    lab.run("status").says("one failed").says("the last good one was");
    assert!(is_clean() && state() == before);

    // `latest` is not the snapshot that a restore takes of what it replaces.
    member.put("/late", "1");
    (0..2).for_each(|_| drop(lab.perform("restore latest")));
    assert_eq!((member.get("/late").as_str(), member.get("/a").as_str()), ("", "1"));

    let sums = |hosts: &[u8]| {
        let on =
            |host: &u8| lab.host(*host).sh(&format!("cd {FOLDER} 2>/dev/null || exit 0; ls -A | xargs -r sha256sum"));
        hosts.iter().map(on).collect::<String>()
    };
    let held = sums(&[1]);
    assert_eq!(held.lines().count(), 8, "{held}");
    lab.perform("member remove node1");
    assert!(held.lines().all(|line| sums(&[2, 3]).contains(line)), "{}", sums(&[2, 3]));
    assert_eq!(node1.sh(&format!("ls -A {FOLDER}")), "");
}
