//! Going back in time: `--at`, `keys diff`, `--before-deletion`, and snapshots as people keep them.

use std::fs;

use serde_json::{Value, json};

use crate::backups::{FOLDER, files};
use crate::lab::{ETCD, Lab, S3Server, have};

#[test]
#[ignore = "needs root and test hosts"]
fn a_deletion_is_seen_and_undone_from_the_history_or_from_a_backup() {
    const UNDO: &str = "keys restore --before-deletion --prefix /app/";
    let lab = Lab::founded(1);
    let (host, member) = (lab.host(1), lab.host(1).member(ETCD));
    let values = || ["a", "b", "c"].map(|name| member.get(&format!("/app/{name}")));
    let compact = || member.etcdctl(&format!("compact --physical {}", member.status().revision));
    let back_up_as_of = |stamp: &str| {
        let before = files(&lab, &[1], ETCD, "manual");
        lab.run("backup create --cluster etcd").succeeds();
        let (made, _) = files(&lab, &[1], ETCD, "manual").into_iter().find(|file| !before.contains(file)).unwrap();
        let name = made.replace(made.split('_').nth(2).unwrap(), stamp);
        host.sh(&format!("cd {FOLDER}; mv {made} {name}"));
        name
    };
    ["/app/a", "/app/b", "/app/c"].iter().for_each(|key| member.put(key, "first"));
    let first = back_up_as_of("20200101T000000Z");
    member.put("/app/a", "second");
    let second = back_up_as_of("20200201T000000Z");
    member.put("/app/a", "third");
    back_up_as_of("20990101T000000Z");
    for (when, value) in [("--at 2020-01-15", "first"), ("--at yesterday", "second"), ("--from latest", "second")] {
        assert_eq!(lab.run(&format!("keys get /app/a {when}")).succeeds().stdout, value);
    }
    lab.run("backup verify --at 2020-01-15").succeeds().says(&format!("before 2020-01-15T00:00:00Z is {first}"));
    lab.run("usage --at 2019-01-01").exits(1).says("the oldest is from 2020-01-01");
    lab.run(&format!("{UNDO} --yes")).exits(3).says("no deletion");

    let lease = member.etcdctl("lease grant 600").split(' ').nth(1).unwrap().to_owned();
    member.etcdctl(&format!("put /app/lock held --lease {lease}"));
    let revision = member.status().revision;
    member.etcdctl("del /app/b");
    member.put("/app/c", "later");
    ["/app/c", "/app/lock"].iter().for_each(|key| _ = member.etcdctl(&format!("del {key}")));
    member.put("/app/new", "secret-word");
    let diff = |since: &str| {
        let found = lab.run(&format!("keys diff {since} --json")).succeeds().never_says("secret-word").json();
        let keys = |list: &Value| list.as_array().unwrap().iter().map(|one| one["key"].clone()).collect::<Vec<_>>();
        json!(["added", "removed", "changed"].map(|change| keys(&found[change])))
    };
    assert_eq!(diff("--at 2h"), json!([["/app/new"], ["/app/b", "/app/c"], ["/app/a"]]));
    assert_eq!(
        diff(&format!("--at-revision {revision}")),
        json!([["/app/new"], ["/app/b", "/app/c", "/app/lock"], []])
    );
    lab.perform(&format!("{UNDO} --no-snapshot")).says("the history of etcd");
    assert_eq!((values(), member.get("/app/lock")), (["third", "first", "later"].map(String::from), String::new()));
    lab.run(&format!("{UNDO} --yes")).succeeds().says("No changes");

    // The newest backup is of the damage, and a client has made one of the keys again.
    member.etcdctl("del --prefix /app/");
    member.put("/app/b", "anew");
    compact();
    let damaged = back_up_as_of("20200301T000000Z");
    back_up_as_of("20200401T000000Z");
    host.sh(&format!("truncate -s 1000 {FOLDER}/{damaged}"));
    lab.perform(UNDO).says(&second).says("a damaged backup was passed over").says("--overwrite");
    assert_eq!(values(), ["second", "anew", "first"]);
    lab.perform(&format!("{UNDO} --overwrite"));
    assert_eq!(values(), ["second", "first", "first"]);
    lab.perform("keys restore --at 2020-01-15 --key /app/a --overwrite").says(&first);
    assert_eq!(member.get("/app/a"), "first");
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_folder_of_kubesprays_is_read_wherever_it_lies_and_restored_from_an_archive() {
    let lab = Lab::founded(2);
    let (host, member) = (lab.host(1), lab.host(1).member(ETCD));
    member.put("/kept", "before");
    host.sh("mkdir /root/kept; cp -r /var/lib/etcd/member /root/kept; truncate -s 1M /root/kept/member/wal/*");
    member.etcdctl("snapshot save /root/kept/snapshot.db");
    host.sh("cd /root; tar czf kept.tgz kept; head -c -100 kept.tgz >cut.tgz");
    member.put("/kept", "after");
    assert_eq!(lab.run("keys get /kept --from node1:/root/kept").succeeds().stdout, "before");

    let foreign = "etcd_0badc0de_20260101T000000Z_r5_manual.db.tgz";
    lab.write(foreign, fs::read(host.path("/root/kept.tgz")).unwrap());
    lab.run(&format!("restore {foreign} --yes")).exits(3).says("--from-other-cluster");
    lab.run("restore node1:/root/cut.tgz --yes --json").exits(3).says("backup-damaged");
    lab.converge("restore node1:/root/kept.tgz");
    assert!(lab.members(ETCD).iter().all(|member| member.get("/kept") == "before"));

    if have(&["rclone"]) {
        host.sh(&format!("mkdir -p {0}; cp -r /root/kept /root/kept.tgz {0}", S3Server::FOLDER));
        let s3 = S3Server::start(&host);
        for key in ["kept.tgz", "kept", "kept/"] {
            let mut get = lab.command(&format!("keys get /kept --from s3://{}/{key}", S3Server::BUCKET));
            get.env("AWS_ENDPOINT_URL", &s3.endpoint).env("AWS_ACCESS_KEY_ID", S3Server::ACCESS_KEY_ID);
            let ran = get.env("AWS_SECRET_ACCESS_KEY", S3Server::SECRET_ACCESS_KEY).output().unwrap();
            assert_eq!(ran.stdout, b"before", "{key}: {}", String::from_utf8_lossy(&ran.stderr));
        }
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_download_that_is_killed_leaves_nothing() {
    let lab = Lab::founded(1);
    lab.host(1).sh("for n in $(seq 40); do head -c 700000 /dev/urandom | base64 | etcdctl.sh put /big/$n; done");
    lab.run("backup create --cluster etcd").succeeds();
    let out = lab.write("out/old", "").parent().unwrap().to_owned();
    for command in ["backup create", "backup get latest"] {
        let mut run = lab.command(&format!("{command} --out out/a.db")).spawn().unwrap();
        let is_in_out = |open: fs::DirEntry| {
            fs::read_link(open.path()).is_ok_and(|file| file.parent() == Some(&out))
                && fs::metadata(open.path()).is_ok_and(|file| file.len() > 0)
        };
        while !fs::read_dir(format!("/proc/{}/fd", run.id())).into_iter().flatten().flatten().any(is_in_out) {
            assert!(run.try_wait().unwrap().is_none(), "{command} ended before it was seen to write");
        }
        run.kill().unwrap();
        run.wait().unwrap();
        lab.host(1).wait_for_lock();
        // On a busy machine the kill can come just after the end.
        if out.join("a.db").exists() {
            lab.run("backup verify out/a.db").succeeds();
            fs::remove_file(out.join("a.db")).unwrap();
        }
        assert_eq!(fs::read_dir(&out).unwrap().count(), 1, "{command}");
    }
}
