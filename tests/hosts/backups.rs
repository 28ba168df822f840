//! `backup create`, `backup list` and `backup verify`, and what the backup tests share.

use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use serde_json::Value;

use crate::lab::{BOTH, Cluster, ETCD, EVENTS, Host, Lab};

pub const FOLDER: &str = "/var/backups/etcdform";

/// Each file of one cluster and occasion on these hosts, with its host, oldest first.
pub fn files(lab: &Lab, hosts: &[u8], cluster: Cluster, occasion: &str) -> Vec<(String, u8)> {
    let on = |host: &u8| {
        let entries = std::fs::read_dir(lab.host(*host).path(FOLDER)).into_iter().flatten();
        entries.map(|entry| (entry.unwrap().file_name().into_string().unwrap(), *host)).collect::<Vec<_>>()
    };
    let mut files: Vec<_> = hosts.iter().flat_map(on).collect();
    files.retain(|(name, _)| {
        name.starts_with(&format!("{}_", cluster.name))
            && name.trim_end_matches(".age").ends_with(&format!("_{occasion}.db"))
    });
    files.sort();
    files
}

pub fn listed(lab: &Lab, options: &str) -> Vec<Value> {
    lab.run(&format!("backup list --json {options}")).succeeds().json()["backups"].as_array().unwrap().clone()
}

/// Hides the host's backups under a file system too small for another.
pub fn fill_disk(host: &Host) {
    host.sh(&format!("mkdir -p {FOLDER}; mount -t tmpfs -o size=16k,mode=700 full {FOLDER}"));
}

fn revision_by_etcdutl(host: &Host, path: &str) -> Value {
    host.try_sh(&format!("etcdutl snapshot status {path} -w json")).succeeds().json()["revision"].clone()
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_backup_by_hand_is_listed_and_verified_and_a_damaged_one_is_refused() {
    let lab = Lab::founded(3);
    let (node1, member) = (lab.host(1), lab.host(1).member(ETCD));
    // More chunks than a host is asked for at once, and a tree of more than one level.
    node1.sh("for n in $(seq 12); do head -c 700000 /dev/urandom | base64 | etcdctl.sh put /big/$n; done");
    let revision = member.status().revision;

    lab.unchanged_by(|| lab.run("backup create --dry-run").succeeds().says("snapshot"));
    lab.run("backup list").succeeds().says("No backups");
    let saved = lab.perform("backup create").json()["saved"].clone();

    let [(name, _), (events_name, _)] = BOTH.map(|cluster| {
        let [file] = files(&lab, &[1, 2, 3], cluster, "manual").try_into().unwrap();
        file
    });
    let path = format!("{FOLDER}/{name}");
    assert_eq!(saved, serde_json::json!([format!("node1:{path}"), format!("node1:{FOLDER}/{events_name}")]));
    assert_eq!(node1.sh(&format!("stat -c '%U %a' {FOLDER} {path}")).trim(), "root 700\nroot 600");
    let whole = std::fs::read(node1.path(&path)).unwrap();
    let [backup] = listed(&lab, "--cluster etcd").try_into().unwrap();
    assert_eq!((&backup["name"], &backup["size"]), (&name.as_str().into(), &whole.len().into()));
    assert_eq!(backup["revision"], revision);
    let total = whole.len() as u64 + node1.path(&format!("{FOLDER}/{events_name}")).metadata().unwrap().len();
    assert_eq!(lab.run("backup list --json").json()["total_size"], total);
    lab.run("backup list").succeeds().says(&name).says(backup["created"].as_str().unwrap()).says("2 backups");

    let verified = lab.run(&format!("backup verify {name} --json")).succeeds().json();
    assert_eq!(verified["sha256"], node1.sh(&format!("sha256sum {path}"))[..64]);
    assert_eq!(verified["revision"], revision_by_etcdutl(&node1, &path));

    // These have no label, so their revisions come from their contents.
    member.etcdctl("del /big/12");
    member.etcdctl(&format!("compact --physical {}", revision + 1));
    let apart_from_the_lock = || lab.fingerprint().without("/run/etcdform/holder");
    let before = apart_from_the_lock();
    lab.run("backup create --out here.db").succeeds().says("Saved here.db");
    before.assert_same(&apart_from_the_lock());
    assert_eq!(lab.home().join("here.db").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(lab.run("backup verify here.db --json -i nowhere").succeeds().json()["revision"], revision + 1);
    node1.member(EVENTS).put("/event", "1");
    lab.run("backup create --out here.db --cluster etcd-events").succeeds();
    node1.write("/root/here.db", std::fs::read(lab.home().join("here.db")).unwrap());
    assert_eq!(revision_by_etcdutl(&node1, "/root/here.db"), 2);
    assert_eq!(lab.run("backup verify node1:/root/here.db --json").succeeds().json()["revision"], 2);

    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for (bytes, flaw) in [(&[][..], "is empty"), (&whole[..whole.len() / 2], "is truncated"), (&flipped, "is damaged")]
    {
        node1.write(&path, bytes);
        lab.run(&format!("backup verify {name}")).exits(1).says(flaw);
    }
    lab.run("backup verify node2:/root/here.db").exits(1).says("no such file");

    let piped = lab.command("backup create --out -").stdout(Stdio::piped()).output().unwrap();
    lab.write("piped.db", piped.stdout);
    let found = lab.run("backup verify piped.db --json").succeeds().json();
    assert_eq!((&found["keys"], &found["etcd_version"]), (&11.into(), &"3.6".into()));
    assert!(!lab.home().join("-").exists());

    // The root page, which the first meta page names, is zeroed and the digest made anew.
    let mut pages = whole[..whole.len() - 32].to_vec();
    let root = usize::from_le_bytes(pages[32..40].try_into().unwrap());
    pages[root * 4096..][..4096].fill(0);
    lab.write("zeroed.db", [&pages[..], &hex::decode(etcdform::digest::sha256(&pages)).unwrap()].concat());
    lab.run("backup verify zeroed.db").exits(1).says(&format!("page {root} is all zeros"));
    lab.unchanged_by(|| lab.run("restore zeroed.db --yes").exits(3).says(&format!("page {root} ")));

    lab.hosts().iter().for_each(fill_disk);
    lab.run("backup create").exits(3).says("no member has the").says("--out FILE");

    lab.power_off(&[1, 2]);
    lab.run("backup create --out last.db").succeeds().says("node3 is in no quorum of etcd");
    assert_eq!(lab.run("backup verify last.db --json").succeeds().json()["revision"], revision + 1);
}
