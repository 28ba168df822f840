//! What counts as a good backup, and what else the policy's job does for one.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use serde_json::{Value, json};

use crate::backups::{FOLDER, files, listed};
use crate::backups_encrypted::{make_identity, policy};
use crate::doctor::make_disks_fast;
use crate::lab::assets::ON_HOST;
use crate::lab::{ETCD, Lab, S3Server, have};

const MEMBERS: [u8; 3] = [1, 2, 3];
const BACK_UP: &str = "systemctl start etcdform-backup-etcd.service";
const MARK: &str = "/etcdform/backup/latest";

fn codes(lab: &Lab) -> Vec<String> {
    let findings = lab.run("status --json").json()["findings"].clone();
    findings.as_array().unwrap().iter().map(|finding| finding["code"].as_str().unwrap().to_owned()).collect()
}

fn newest(lab: &Lab) -> Value {
    listed(lab, "").pop().unwrap()
}

/// As its timer would, at a tick that it has not seen.
fn fire(lab: &Lab, host: u8) -> bool {
    lab.host(host).try_sh(&format!("rm -f /run/etcdform/backup-etcd/seen; {BACK_UP}")).ok()
}

/// Stands before the server as a store does whose keys may list only below `folder/`.
fn behind_keys_for_one_folder(lab: &Lab, server: &S3Server, folder: &str) -> String {
    let listener = TcpListener::bind((lab.gateway(), 0)).unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let (address, allowed) = ((server.host.ip, 9000), format!("prefix={folder}/"));
    let relay = move |mut client: TcpStream| -> std::io::Result<()> {
        let (mut store, mut part) = (TcpStream::connect(address)?, vec![0; 1 << 16]);
        let (mut from, mut to) = (store.try_clone()?, client.try_clone()?);
        std::thread::spawn(move || -> std::io::Result<()> {
            let mut part = vec![0; 1 << 16];
            while let length @ 1.. = from.read(&mut part)? {
                // Nor may such keys learn that an object is absent.
                if part.starts_with(b"HTTP/1.1 404") {
                    part[11] = b'3';
                }
                to.write_all(&part[..length])?;
            }
            Ok(())
        });
        while let length @ 1.. = client.read(&mut part)? {
            let line = String::from_utf8_lossy(&part[..length]).lines().next().unwrap_or("").replace("%2F", "/");
            if line.starts_with("GET ") && line.contains("prefix=") && !line.contains(&allowed) {
                client.write_all(b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")?;
                break;
            }
            store.write_all(&part[..length])?;
        }
        store.shutdown(Shutdown::Both)
    };
    std::thread::spawn(move || {
        for client in listener.incoming().take(2000).flatten() {
            let relay = relay.clone();
            std::thread::spawn(move || relay(client));
        }
    });
    endpoint
}

#[test]
#[ignore = "needs root and test hosts"]
fn the_copy_in_the_bucket_is_the_one_that_is_judged() {
    if !have(&["rclone"]) {
        return;
    }
    let mut lab = Lab::new(2);
    lab.inventory.members(&[1]).set("etcd_events_cluster_enabled", false).set("cluster_name", "north");
    let (server, node1) = (S3Server::start(&lab.host(2)), lab.host(1));
    node1.sh(&format!("ln -s {ON_HOST}/tools/rclone/bin/rclone /usr/local/bin/rclone"));
    let mut policy = policy(&server, &make_identity(&lab, &node1, "key.txt"));
    policy["s3"]["endpoint"] = behind_keys_for_one_folder(&lab, &server, "v1/north/etcd").into();
    lab.inventory.set("etcd_backup_policy", policy);
    lab.run("apply").succeeds();
    make_disks_fast(&lab);
    let first = newest(&lab)["name"].as_str().unwrap().to_owned();
    node1.member(ETCD).put("/later", "1");
    node1.sh(BACK_UP);
    let name = newest(&lab)["name"].as_str().unwrap().to_owned();
    // A snapshot that is on no bucket must not stand in for the one that is.
    lab.perform("restart --allow-downtime");
    let (folder, drill) =
        (format!("{}/v1/north/etcd", S3Server::FOLDER), "backup verify latest --restore --identity key.txt");
    let in_bucket = |script: &str| {
        server.host.sh(&format!("cd {folder}; {script}"));
        server.reread();
    };
    in_bucket("cp -a . /root/whole");
    let spoil = |script: &str| in_bucket(&format!("cp -a /root/whole/. .; {script}"));
    lab.run(drill).succeeds().says(&format!("s3://backups/v1/north/etcd/{name} is intact")).says("north, on node1 (");
    lab.run("doctor").succeeds().says("byte for byte");

    for (script, flaw) in [
        (format!("truncate -s 1000 {name}"), "is truncated"),
        (format!("cp {first} {name}; truncate -r /root/whole/{name} {name}"), "is not the file that was saved"),
        (format!("rm {}", name.replace(".db.", ".ca.")), "has lost the CA"),
    ] {
        spoil(&script);
        let status = lab.run("status --json").exits(4).says("backup-damaged").says(flaw).json();
        assert_eq!(status["clusters"][0]["backups"]["last_good"]["name"], first, "{script}");
        lab.run(drill).exits(1).says(flaw);
        let backup = listed(&lab, "").into_iter().find(|backup| backup["name"] == name).unwrap();
        assert!(backup["good"] == false && backup["damaged"].to_string().contains(flaw), "{backup}");
    }
    lab.run("doctor").exits(4).says("has lost the CA");

    spoil(&format!("rm {name}"));
    assert_eq!(codes(&lab), ["bucket-emptied"]);
    lab.run(drill).exits(1).says("the bucket has no copy");
    lab.run("backup list").succeeds().says("(not in the bucket)");

    // The member's copy is the damaged one, so the bucket's is fetched.
    spoil("");
    node1.sh(&format!("truncate -s 1000 {FOLDER}/{name}"));
    lab.run(&format!("backup get {name} --identity key.txt --out got.db")).succeeds().says("s3://");

    // Only reading all of it shows these, and what a drill has found is remembered.
    spoil(&format!("printf changed | dd of={} bs=1 seek=400 conv=notrunc status=none", name.replace(".db.", ".ca.")));
    lab.run("doctor").exits(4).says("has changed since it was saved");
    spoil(&format!("printf changed | dd of={name} bs=1 seek=9000 conv=notrunc status=none"));
    lab.run("doctor").exits(4).says("has changed since it was saved");
    lab.run(drill).exits(1).says("damaged");
    lab.run("status").exits(4).says("failed a restore drill");
    lab.perform("backup create");
    lab.run("status").succeeds();

    lab.power_off(&[1]);
    lab.inventory.set("etcd_retries", 0);
    lab.run("backup list").succeeds().says(&format!("is north, on node1 ({})", node1.ip));
}

#[test]
#[ignore = "needs root and test hosts"]
fn neither_a_key_nor_a_date_stands_in_for_a_backup_and_a_failed_source_is_followed_by_another() {
    let mut lab = Lab::new(3);
    let policy = json!({"schedule": "2099-01-01", "max_backups": 2});
    lab.inventory.set("etcd_events_cluster_enabled", false).set("etcd_backup_policy", policy);
    lab.converge("apply");
    let (node1, member) = (lab.host(1), lab.host(1).member(ETCD));
    let scheduled = || files(&lab, &MEMBERS, ETCD, "scheduled");
    let mark = member.get(MARK);
    let delete_all = || lab.hosts().iter().for_each(|host| drop(host.sh(&format!("rm -f {FOLDER}/*scheduled*"))));

    delete_all();
    assert_eq!(codes(&lab), ["backup-missing"]);
    for forged in [mark.as_str(), mark.rsplit_once(' ').unwrap().0, "x"] {
        delete_all();
        member.etcdctl(&format!("put {MARK} '{forged}'"));
        assert!(MEMBERS.into_iter().all(|host| fire(&lab, host)));
        assert_eq!((scheduled().len(), codes(&lab)), (1, vec![]), "{forged}");
    }

    let (name, _) = scheduled().remove(0);
    let stamp = name.split('_').nth(2).unwrap();
    let future = ["20980101T000000Z", "20990101T000000Z"].map(|later| name.replace(stamp, later));
    future.iter().for_each(|copy| drop(node1.sh(&format!("cp {FOLDER}/{name} {FOLDER}/{copy}"))));
    member.put("/today", "1");
    (0..2).for_each(|_| drop(node1.sh(BACK_UP)));
    let names: Vec<String> = scheduled().into_iter().map(|(name, _)| name).collect();
    assert!(names.len() == 4 && names.ends_with(&future) && !names.contains(&name), "{names:?}");
    assert_eq!(codes(&lab), ["backup-future-dated"]);
    assert_eq!((&newest(&lab)["future_dated"], &newest(&lab)["good"]), (&json!(true), &json!(false)));

    node1.sh(&format!("mount -o bind,ro {FOLDER} {FOLDER}"));
    lab.run("backup create").succeeds().says("node1 gave no snapshot of etcd, so node2 is asked");
    node1.sh(&format!("umount {FOLDER}; find /var/lib/etcd -mindepth 1 -delete"));
    lab.run("backup create").succeeds().never_says("gave no snapshot");
    let makers: Vec<u8> = files(&lab, &MEMBERS, ETCD, "manual").into_iter().map(|(_, host)| host).collect();
    assert!(!makers.is_empty() && makers.iter().all(|host| *host == 2), "{makers:?}");
}

#[test]
#[ignore = "needs root and test hosts"]
fn the_job_drills_its_backup_saves_files_and_tells_the_site() {
    let mut lab = Lab::new(1);
    let node1 = lab.host(1);
    node1.sh("mkdir '/srv/the keys'; echo swordfish >'/srv/the keys/a b'; ln -s 'the keys' /srv/link");
    let mut policy = json!({"schedule": "2099-01-01", "max_backups": 1, "drill": "2098-01-01", "files": ["/srv/link"],
        "encrypt": {"age_recipients": [make_identity(&lab, &node1, "key.txt")]},
        "on_success": ": hunter2\necho \"$ETCDFORM_HOST $ETCDFORM_BACKUP${ETCDCTL_KEY:-}\" >>/root/succeeded",
        "on_failure": "echo \"$ETCDFORM_ERROR\" >>/root/failed"});
    lab.inventory.set("etcd_events_cluster_enabled", false).set("etcd_backup_policy", policy.clone());
    lab.converge("apply --diff -vv").never_says("hunter2");
    lab.run("inventory --json").never_says("hunter2");
    let name = newest(&lab)["name"].as_str().unwrap().to_owned();
    let drilled = || lab.run("status --json").json()["clusters"][0]["drills"].clone();
    assert_eq!(node1.read("/root/succeeded"), format!("node1 {name}\n"));
    assert_eq!(drilled()["last_good"]["name"], name);
    assert_eq!(node1.sh(&format!("grep -rl swordfish {FOLDER} || :")), "");

    // The drill is not due again, and what belonged to the first backup goes with it.
    node1.sh(BACK_UP);
    assert_eq!(drilled()["last_good"]["name"], name);
    assert_eq!(node1.sh(&format!("ls -A {FOLDER}")).lines().count(), 4);
    assert_eq!(lab.run("backup verify latest --identity key.txt --json").json()["files"], json!(["/srv/link/a b"]));
    node1.write("/root/key.txt", std::fs::read(lab.home().join("key.txt")).unwrap());
    for line in ["backup get latest --out got.db.age", "backup create --out made.db.age"] {
        lab.run(line).succeeds().says(".files.age");
        let archive = line.rsplit(' ').next().unwrap().replace(".db.", ".files.");
        node1.write("/root/files.age", std::fs::read(lab.home().join(archive)).unwrap());
        assert_eq!(node1.sh("age -d -i /root/key.txt /root/files.age | tar -xO 'srv/link/a b'").trim(), "swordfish");
    }

    // Neither of these is a good backup, so neither pushes out the one that is.
    let good = newest(&lab)["name"].as_str().unwrap().to_owned();
    let real = node1.sh("readlink -f /usr/local/bin/etcd").trim().to_owned();
    node1.sh(&format!(
        "mv {real} {real}.real; printf '#!/bin/sh\\necho it is too new; exit 1\\n' >{real}; chmod +x {real}"
    ));
    node1.sh("rm /run/etcdform/backup-etcd/drilled /var/lib/etcdform/backup-etcd/drilled");
    assert!(!fire_anew(&lab));
    node1.sh(&format!("mv {real}.real {real}"));
    assert!(
        node1.read("/root/failed").contains("failed its drill: a scratch etcd does not serve from it: it is too new")
    );
    lab.run("status").exits(4).says("failed a restore drill");
    node1.sh("mv /srv/link /srv/moved");
    assert!(!fire_anew(&lab));
    let status = lab.run("status --json").exits(4).says("/srv/link does not exist").json();
    assert_eq!(status["clusters"][0]["backups"]["last_good"]["name"], good);
    lab.run("backup create").exits(1).says("/srv/link does not exist");
    assert_eq!(node1.read("/root/succeeded").lines().count(), 2);

    (policy["files"], policy["on_success"]) = (json!(["/srv/moved"]), json!("exit 7"));
    lab.inventory.set("etcd_backup_policy", policy);
    lab.run("apply").exits(1).says("on_success ended with status 7");
}

/// A second start is a person's, and always makes a backup.
fn fire_anew(lab: &Lab) -> bool {
    lab.host(1).try_sh(BACK_UP).ok()
}
