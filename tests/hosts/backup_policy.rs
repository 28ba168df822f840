//! Scheduled backups, on the members and in S3, and what `status` says of them.

use std::time::Instant;

use serde_json::{Value, json};

use crate::backups::{FOLDER, files, fill_disk, listed};
use crate::lab::{BOTH, ETCD, EVENTS, Host, Lab, S3Server, V3_4, V3_5, V3_7, have, quote, wait_until};

const SERVICE: &str = "etcdform-backup-etcd.service";
const TIMER: &str = "etcdform-backup-etcd.timer";
const STATE: &str = "/var/lib/etcdform/backup-etcd";
const RUN: &str = "/run/etcdform/backup-etcd";
const MEMBERS: [u8; 3] = [1, 2, 3];
/// A schedule whose timer never fires during a test.
const RARELY: &str = "2099-01-01";

fn scheduled(lab: &Lab) -> Vec<(String, u8)> {
    files(lab, &MEMBERS, ETCD, "scheduled")
}

/// As a person would.
fn back_up(host: &Host) -> bool {
    host.try_sh(&format!("systemctl start {SERVICE}")).ok()
}

/// Starts the job on these hosts together, as at a tick that none has seen, and returns those on which it failed.
fn tick(lab: &Lab, hosts: &[u8]) -> Vec<u8> {
    lab.host(hosts[0]).member(ETCD).etcdctl("del /etcdform/backup/latest");
    let start = format!("rm -f {RUN}/seen; systemctl start {SERVICE}");
    std::thread::scope(|scope| {
        let runs: Vec<_> = hosts.iter().map(|n| (*n, lab.host(*n), &start)).collect();
        let runs: Vec<_> =
            runs.into_iter().map(|(n, host, start)| (n, scope.spawn(move || host.try_sh(start).ok()))).collect();
        runs.into_iter().filter_map(|(n, run)| (!run.join().unwrap()).then_some(n)).collect()
    })
}

fn in_bucket(server: &S3Server, max_backups: u32, secret: &str) -> Value {
    json!({"schedule": RARELY, "max_backups": max_backups, "s3": {
        "bucket": S3Server::BUCKET, "prefix": "site/a", "endpoint": server.endpoint,
        "access_key_id": S3Server::ACCESS_KEY_ID, "secret_access_key": secret}})
}

#[track_caller]
fn assert_no_job(host: &Host) {
    let left = host.sh("find /etc/systemd /var/lib /run/etcdform -name '*etcdform-backup*' -o -name 'backup-etcd*'; \
         systemctl list-units --all --plain --no-legend 'etcdform-backup*'");
    assert_eq!(left.trim(), "", "on {}", host.name);
}

fn metric(text: &str, name: &str) -> f64 {
    let start = format!("etcdform_{name}{{site=\"cluster.local\",cluster=\"etcd\"}} ");
    text.lines()
        .find_map(|line| line.strip_prefix(&start))
        .unwrap_or_else(|| panic!("no {name} in {text}"))
        .parse()
        .unwrap()
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_policy_fills_and_prunes_a_bucket_that_outlives_the_hosts() {
    if !have(&["rclone"]) {
        return;
    }
    let mut lab = Lab::new(4);
    lab.inventory.members(&MEMBERS);
    lab.run("apply").succeeds();
    let (server, node1, pids) = (S3Server::start(&lab.host(4)), lab.host(1), lab.pids());
    let policy = in_bucket(&server, 2, S3Server::SECRET_ACCESS_KEY);
    lab.inventory.set("etcd_backup_policy", policy.clone()).set("etcd_events_backup_policy", policy.clone());

    lab.host(2).sh("mv /usr/bin/rclone /root");
    lab.unchanged_by(|| lab.run("plan --diff -vv"))
        .exits(1)
        .says("node2 got no backup timer for etcd: rclone")
        .says("OnCalendar=2099-01-01")
        .never_says(S3Server::SECRET_ACCESS_KEY)
        .never_says(S3Server::ACCESS_KEY_ID);
    lab.host(2).sh("mv /root/rclone /usr/bin");
    lab.converge("apply --tags backup").never_says(S3Server::SECRET_ACCESS_KEY);

    let [first, first_events] = BOTH.map(|cluster| {
        let [(name, _)] = files(&lab, &MEMBERS, cluster, "scheduled").try_into().unwrap();
        format!("site/a/v1/cluster.local/{}/{name}", cluster.name)
    });
    let with_info = |key: &str| {
        let (folder, name) = key.rsplit_once('/').unwrap();
        [format!("{folder}/.{name}.info"), key.to_owned()]
    };
    assert_eq!(server.objects(), [with_info(&first_events), with_info(&first)].concat());
    let holders = node1.sh(&format!(
        "{{ journalctl; systemctl show {SERVICE}; }} >/root/shown; grep -rlF {} /etc /var/lib/etcdform /run/etcdform /root/shown | sort | xargs stat -c '%U %a %n'",
        S3Server::SECRET_ACCESS_KEY
    ));
    assert_eq!(holders.trim(), format!("root 600 {STATE}-events/credentials.env\nroot 600 {STATE}/credentials.env"));
    lab.run("status").succeeds().says("backups (2099-01-01): the last good one is");

    // All of these are older than the job's own, and none is the job's to delete.
    let (folder, name) = first.rsplit_once('/').unwrap();
    let installation = name.split('_').nth(1).unwrap();
    let strangers = [
        "README".to_owned(),
        "etcd_0123456789ab_20200101T000000Z_r1_scheduled.db".to_owned(),
        format!("etcd_{installation}_20200101T000000Z_r1_manual.db"),
        format!("etcd_{installation}_20200101T000000Z_r1_scheduled.db.keep"),
    ];
    for name in &strangers {
        node1.write(&format!("{FOLDER}/{name}"), "theirs");
        server.host.write(&format!("{}/{folder}/{name}", S3Server::FOLDER), "theirs");
    }
    server.reread();
    assert!(back_up(&node1) && back_up(&node1));
    let mut kept: Vec<String> = scheduled(&lab).into_iter().map(|(name, _)| name).collect();
    kept.retain(|name| name.contains(installation));
    assert!(kept.len() == 2 && !kept.iter().any(|kept| kept == name), "{kept:?}");
    assert!(strangers.iter().all(|name| node1.exists(&format!("{FOLDER}/{name}"))));
    let mut objects: Vec<String> = strangers.iter().map(|name| format!("{folder}/{name}")).collect();
    objects.extend(kept.iter().flat_map(|name| with_info(&format!("{folder}/{name}"))).chain(with_info(&first_events)));
    objects.sort();
    assert_eq!(server.objects(), objects);
    assert_eq!(listed(&lab, "").iter().filter(|backup| backup["foreign"] == true).count(), 1);

    lab.inventory.set("etcd_backup_policy", in_bucket(&server, 1, "not-the-key"));
    lab.run("apply").exits(1).says("cannot upload to s3://backups/site/a").never_says("not-the-key");
    assert_eq!(server.objects(), objects);
    lab.run("plan --exit-code").exits(4).says(SERVICE);
    let day_before = time::OffsetDateTime::now_utc().unix_timestamp() - 25 * 3600;
    for host in MEMBERS {
        lab.host(host).sh(&format!("echo {} {day_before} {name} | tee {RUN}/good {STATE}/good", day_before + 3600));
    }
    lab.run("status").exits(4).says("backup of etcd failed; the last good one is 25 hours old").says("cannot upload");
    let metrics = lab.run("status --format prometheus").exits(4).stdout;
    assert_eq!(metric(&metrics, "backup_last_success_timestamp_seconds"), day_before as f64);
    assert_eq!(
        ["backup_failing_members", "backup_overdue", "cluster_has_quorum"].map(|n| metric(&metrics, n)),
        [1.0; 3]
    );
    lab.run("backup list").succeeds().says("cannot read s3://backups/site/a").never_says("not-the-key");

    lab.inventory.set("etcd_backup_policy", policy);
    lab.converge("apply");
    lab.run("status").succeeds();
    assert_eq!(lab.pids(), pids);

    let saved = lab.perform("backup create --cluster etcd").json()["saved"].clone();
    let (on_host, in_s3) = (saved[0].as_str().unwrap(), saved[1].as_str().unwrap());
    let digest = lab.run(&format!("backup verify {on_host} --json")).succeeds().json()["sha256"].clone();
    lab.power_off(&MEMBERS);
    lab.inventory.set("etcd_retries", 0);
    let (key, name) = (in_s3.strip_prefix("s3://backups/").unwrap(), in_s3.rsplit('/').next().unwrap());
    assert!(listed(&lab, "").iter().any(|backup| backup["locations"] == json!([in_s3])));
    assert_eq!(lab.run(&format!("backup verify {name} --json")).succeeds().json()["sha256"], digest);
    server.host.sh(&format!("truncate -s -100 {}/{key}", S3Server::FOLDER));
    server.reread();
    lab.run(&format!("backup verify {in_s3}")).exits(1).says("is truncated");
    lab.run("backup verify s3://backups/nothing.db").exits(1).says("no such object");
}

#[test]
#[ignore = "needs root and test hosts"]
fn each_tick_gives_one_backup_while_any_member_can_make_it() {
    let mut lab = Lab::new(3);
    lab.inventory.set("etcd_backup_policy", json!({"schedule": RARELY}));
    lab.converge("apply");
    assert_eq!((scheduled(&lab).len(), files(&lab, &MEMBERS, EVENTS, "scheduled").len()), (1, 0));
    let (node1, pids) = (lab.host(1), lab.pids());

    assert_eq!((tick(&lab, &MEMBERS), scheduled(&lab).len()), (vec![], 2));

    [1, 2].iter().for_each(|host| fill_disk(&lab.host(*host)));
    let on_third = files(&lab, &[3], ETCD, "scheduled").len();
    assert_eq!((tick(&lab, &MEMBERS), files(&lab, &[3], ETCD, "scheduled").len()), (vec![1, 2], on_third + 1));
    lab.run("status").exits(4).says("node2 at").says("no room: /var/backups/etcdform has 16KiB free");
    for host in [1, 2] {
        assert_eq!(lab.host(host).sh(&format!("ls -A {FOLDER}; umount {FOLDER}")).trim(), "");
    }

    // A job that is killed with half a snapshot written.
    let real = node1.sh("readlink /usr/local/bin/etcdctl; mv /usr/local/bin/etcdctl /root/link");
    let halts = r#"[ "$1" != snapshot ] || { truncate -s 9000 "$3"; touch /root/half; sleep 600; }"#;
    node1.write(
        "/usr/local/bin/etcdctl",
        format!("#!/bin/sh\n(cd /usr/local/bin; {} \"$@\") || exit\n{halts}\n", real.trim()),
    );
    node1.sh(&format!("chmod +x /usr/local/bin/etcdctl; systemctl start --no-block {SERVICE}"));
    wait_until("half a snapshot is written", || node1.exists("/root/half"));
    assert_eq!(listed(&lab, "").len(), 3);
    node1.sh(&format!("systemctl kill -s KILL {SERVICE}; mv /root/link /usr/local/bin/etcdctl"));
    wait_until("the job has ended", || node1.try_sh(&format!("systemctl is-failed {SERVICE}")).ok());
    lab.run("status").exits(4).says("the job ended early");
    assert_eq!(
        (listed(&lab, "").len(), node1.sh(&format!("find {FOLDER} -name '.*' ! -name '*.db.info'")).trim()),
        (3, "")
    );

    lab.host(3).sh(&format!("systemctl stop {TIMER}"));
    lab.run("status").exits(4).says("no backup timer for etcd is running on node3");
    let began = Instant::now();
    lab.inventory.set("etcd_backup_policy", json!({"schedule": "*:*:0/5"}));
    lab.converge("apply");
    assert_eq!(lab.pids(), pids);
    let leader = lab.leader(ETCD).host.number;
    lab.power_off(&[leader]);
    let before = scheduled(&lab).len();
    wait_until("the timers have made two more backups", || scheduled(&lab).len() >= before + 2);
    // Three from before, two at the change of policy (its trial, and the tick it had missed), and at most one for each tick since.
    let (made, ticks) = (scheduled(&lab).len(), began.elapsed().as_secs() as usize / 5 + 1);
    assert!(made <= 5 + ticks, "{made} backups in {ticks} ticks");
    lab.boot(&[leader]);
    lab.run("status --wait");
    assert!(lab.host(leader).try_sh(&format!("systemctl is-active {TIMER}")).ok());

    let (before, pids) = (scheduled(&lab).len(), lab.pids());
    lab.inventory.unset("etcd_backup_policy");
    lab.converge("apply");
    lab.hosts().iter().for_each(assert_no_job);
    assert!(scheduled(&lab).len() >= before);
    assert_eq!(lab.pids(), pids);
}

#[test]
#[ignore = "needs root and test hosts"]
fn the_job_logs_in_to_etcd_survives_nospace_and_leaves_with_its_member() {
    const PASSWORD: &str = r#"it's "$a" \ `b` 100%"#;
    let mut lab = Lab::founded(3);
    let member = lab.host(1).member(ETCD);
    for cluster in BOTH {
        let member = lab.host(1).member(cluster);
        member.etcdctl(&format!("user add root --new-user-password {}", quote(PASSWORD)));
        member.etcdctl("user grant-role root root");
        member.etcdctl("auth enable");
    }
    let as_root = |arguments: &str| member.etcdctl(&format!("--user root --password {} {arguments}", quote(PASSWORD)));

    lab.inventory.set("etcd_auth_user", "root").set("etcd_backup_policy", json!({"schedule": RARELY}));
    lab.converge("apply");
    assert_eq!(scheduled(&lab).len(), 1);

    lab.inventory.set("etcd_auth_password", PASSWORD);
    lab.converge("apply --diff").never_says("100%");
    assert_eq!(scheduled(&lab).len(), 2);

    lab.perform("member remove node3");
    assert_no_job(&lab.host(3));
    lab.inventory.members(&[1, 2]).set("etcd_quota_backend_bytes", 1 << 20);
    lab.run("apply --allow-downtime").succeeds();
    let big = format!("--user root --password {} put /big \"$(head -c 90000 /dev/zero | base64)\"", quote(PASSWORD));
    wait_until("etcd is out of space", || member.try_etcdctl(&big).mentions("database space exceeded"));
    assert!(as_root("alarm list").contains("NOSPACE"));
    [1, 2].iter().for_each(|host| drop(lab.host(*host).sh(&format!("rm -f {RUN}/seen; systemctl start {SERVICE}"))));
    assert_eq!(scheduled(&lab).len(), 3);

    lab.run("reset --yes").succeeds();
    lab.hosts().iter().for_each(assert_no_job);
    assert_eq!(scheduled(&lab).len(), 3);
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_the_job_over_etcd_versions_and_an_older_systemd() {
    if !have(&[V3_4, V3_5, V3_7, "debian11"]) {
        return;
    }
    for version in [V3_4, V3_5, V3_7] {
        let mut lab = Lab::with_image(3, if version == V3_5 { "debian11" } else { "debian12" });
        lab.inventory.set("etcd_version", version).set("etcd_backup_policy", json!({"schedule": RARELY}));
        lab.converge("apply");
        assert_eq!((tick(&lab, &MEMBERS), scheduled(&lab).len()), (vec![], 2), "{version}");
        lab.run(&format!("backup verify {}", scheduled(&lab)[1].0)).succeeds();
        lab.run("backup create --out here.db").succeeds();
        let revision = lab.run("backup verify here.db --json").succeeds().json()["revision"].clone();
        assert_eq!(revision, lab.host(1).member(ETCD).status().revision, "{version}");
    }
}
