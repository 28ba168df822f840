//! Two installations that share hosts or a bucket.

use serde_json::json;

use super::lab_of;
use crate::backups::listed;
use crate::evidence::record;
use crate::lab::{ETCD, Host, Lab, S3Server, have};
use crate::member_support::point_api_server;

fn tick(host: &Host) {
    host.member(ETCD).etcdctl("del --prefix /etcdform/backup/");
    // A backup's name has whole seconds.
    host.sh("sleep 1; systemctl start etcdform-backup-etcd.service");
}

#[track_caller]
fn spares<T>(lab: &Lab, host: &str, action: impl FnOnce() -> T) -> T {
    let before = lab.fingerprint().only(host);
    let result = action();
    before.assert_same(&lab.fingerprint().only(host));
    result
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_rehearsal_takes_neither_the_real_clusters_backups_nor_its_hosts() {
    if !have(&["rclone"]) {
        return;
    }
    let mut lab = lab_of(3, &[1]);
    let s3 = S3Server::start(&lab.host(3));
    let policy = json!({"schedule": "2099-01-01", "max_backups": 2, "s3": {"bucket": S3Server::BUCKET,
        "endpoint": s3.endpoint, "access_key_id": S3Server::ACCESS_KEY_ID,
        "secret_access_key": S3Server::SECRET_ACCESS_KEY}});
    lab.inventory.set("etcd_backup_policy", policy).group("etcd_clients", &[3]);
    lab.run("apply").succeeds();
    let (real, spare) = (lab.host(1), lab.host(2));
    real.member(ETCD).put("/kept", "real");
    tick(&real);
    let (backups, installation) = (s3.objects(), record(&real)["installation"].clone());

    lab.inventory.members(&[2]).group("etcd_clients", &[]);
    lab.unchanged_by(|| lab.run("apply").exits(3).says("the bucket holds backups").says("--new-cluster"));
    for client in [1, 3] {
        lab.inventory.group("etcd_clients", &[client]);
        lab.unchanged_by(|| lab.run("restore latest --new-ca --yes").exits(3).says("still serves"));
    }
    lab.inventory.group("etcd_clients", &[]);
    lab.converge("restore latest --new-ca");
    assert_eq!(spare.member(ETCD).get("/kept"), "real");
    assert_ne!(record(&spare)["installation"], installation);
    spare.member(ETCD).put("/kept", "rehearsed");
    (0..3).for_each(|_| tick(&spare));
    assert!(backups.iter().all(|key| s3.objects().contains(key)), "{backups:?} {:?}", s3.objects());
    let inherited = listed(&lab, "").into_iter().filter(|backup| backup["inherited"] == true);
    let snapshots = backups.iter().filter(|key| key.ends_with(".db"));
    assert_eq!((inherited.count(), snapshots.count(), backups.len()), (2, 2, 4), "each has its .info: {backups:?}");

    lab.inventory.members(&[1]);
    assert_eq!(lab.run("keys get /kept --from latest").succeeds().stdout.trim(), "real");
}

#[test]
#[ignore = "needs root and test hosts"]
fn another_installations_member_is_left_alone_and_so_are_its_api_servers() {
    let mut lab = lab_of(4, &[1]);
    lab.run("apply").succeeds();
    lab.inventory.members(&[2]).group("kube_control_plane", &[3, 4]);
    lab.run("apply").succeeds();
    for client in [3, 4] {
        point_api_server(&lab, client, &[1]);
        // The run is refused before it would use either.
        lab.host(client).sh("cp /bin/sleep /usr/bin/kubelet; cp /bin/false /usr/bin/kubectl");
        lab.host(client).start_unit("kubelet", "/usr/bin/kubelet 600");
    }
    lab.unchanged_by(|| lab.run("endpoints --apply --yes").exits(3).says("use another cluster"));
    [3, 4].into_iter().for_each(|client| point_api_server(&lab, client, &[2]));

    lab.inventory.members(&[2, 1]);
    for command in ["apply", "member replace node1 --yes", "reset --purge --yes"] {
        lab.unchanged_by(|| lab.run(command).exits(3));
    }
    lab.inventory.members(&[2]).group("etcd_clients", &[1]);
    for command in ["apply", "certs rotate --yes", "reset --purge --yes"] {
        spares(&lab, "node1", || lab.run(command).succeeds().says("node1 belongs to another installation"));
    }
    lab.inventory.members(&[1]).group("etcd_clients", &[]).group("kube_control_plane", &[]);
    lab.run("plan --exit-code").succeeds();
}
