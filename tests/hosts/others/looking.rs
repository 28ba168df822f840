//! What must hold for every kind of cluster, before its adoption and across it.

use super::fixture::{Cluster, Etcd};

/// Every command that only looks works, and leaves no file.
pub fn looking_leaves_nothing(cluster: &Cluster) {
    let (lab, pids) = (&cluster.lab, cluster.pids());
    crate::doctor::make_disks_fast(lab);
    let listing = "find /etc /opt /run/etcdform /usr/local /var/backups /var/lib/etcdform /var/log/etcdform -xdev 2>/dev/null | sort";
    let files = || lab.hosts().iter().map(|host| host.sh(listing)).collect::<Vec<_>>();
    let before = files();
    lab.run("status").succeeds().says("healthy, 3 of 3 ready").says("not adopted");
    lab.run("doctor").succeeds();
    lab.run("certs status").succeeds();
    let urls: Vec<String> = cluster.etcd(1).list().into_iter().flat_map(|member| member.client_urls).collect();
    assert_eq!(lab.run("endpoints").succeeds().stdout.trim(), urls.join(","));
    lab.run("backup create --out saved.db").succeeds();
    lab.run("backup verify saved.db").succeeds();
    assert_eq!(lab.run("defrag --threshold 0 --yes --json").succeeds().hosts_that_did("defragment").len(), 3);
    crate::incident::answers_without_adoption(lab);
    assert_eq!((files(), cluster.pids()), (before, pids));
}

/// Adopts with one restart of each member, under a writer, and checks that no client could tell.
pub fn adopting_keeps_everything(cluster: &Cluster) {
    let identity = |member: &Etcd| {
        let status = &member.json("endpoint status")[0]["Status"];
        let user = member.host.sh(&format!("stat -c %U /proc/{}", member.pid().unwrap()));
        let (header, version) = (&status["header"], &status["version"]);
        format!("{} {} {version} {user} {:?}", header["cluster_id"], header["member_id"], member.list())
    };
    let identities = || cluster.members().iter().map(identity).collect::<Vec<_>>();
    let (before, load) = (identities(), cluster.load());
    assert_eq!(cluster.lab.converge("apply").hosts_that_did("restart"), ["node1", "node2", "node3"]);
    load.finish();
    assert_eq!(identities(), before);
    for member in cluster.members() {
        assert_eq!(member.host.sh("systemctl show -p MainPID --value etcd"), member.pid().unwrap().to_string());
    }
    cluster.lab.run("status").succeeds().never_says("not adopted");
}

/// A setting on which etcd exits brings the former unit back, on the one host that was tried.
pub fn a_failed_adoption_goes_back(cluster: &Cluster) {
    let listing =
        "find /etc/etcd.env /etc/systemd/system /usr/local/bin/etcd -type f -exec sha256sum {} + 2>/dev/null | sort
        systemctl list-unit-files --state=enabled 'etcd.service' 'kv-*' || :";
    let files = || cluster.lab.hosts().iter().map(|host| host.sh(listing)).collect::<Vec<_>>();
    let (before, pids) = (files(), cluster.pids());
    let failed = cluster
        .lab
        .run("apply -e '{etcd_extra_vars: {ETCD_AUTO_COMPACTION_MODE: never}, etcd_compaction_retention: 1}'");
    failed.exits(1).says("has its previous files back, and is serving again");
    assert_eq!(files(), before);
    assert_eq!(pids.iter().zip(cluster.pids()).filter(|(before, now)| *before != now).count(), 1);
    cluster.assert_healthy();
}

pub fn running_setting(member: &Etcd, name: &str) -> String {
    member.host.sh(&format!("tr '\\0' '\\n' </proc/{}/environ | sed -n 's/^{name}=//p'", member.pid().unwrap()))
}
