//! `restore` and `recover` on clusters that were never adopted, with every member down.

use super::{assert_kept, kill, nobody};
use crate::lab::have;
use crate::others::fixture::Cluster;

#[test]
#[ignore = "needs root and test hosts"]
fn a_wiped_package_is_restored_over_plain_http() {
    if !have(&["others"]) {
        return;
    }
    let cluster = Cluster::package();
    cluster.etcd(1).put("kept", "yes");
    cluster.lab.run("backup create --out saved.db").succeeds();
    for host in cluster.lab.hosts() {
        kill(&host, "etcd");
        host.sh("rm -r /var/lib/etcd/default/member");
    }
    cluster.lab.run("apply").exits(3).says("seems to have existed");
    cluster.lab.run("restore saved.db --yes").succeeds();
    assert_kept(&cluster);
    assert!(cluster.members().iter().all(|member| member.serves_plain_http()));
    assert_eq!(cluster.etcd(1).list()[1].name, "node2");
    cluster.lab.run("plan --exit-code").succeeds();
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_restore_of_running_units_of_another_name_survives_a_kill() {
    let cluster = Cluster::by_hand();
    cluster.etcd(1).put("kept", "yes");
    cluster.lab.run("backup create --out saved.db").succeeds();
    cluster.etcd(1).put("kept", "no");
    cluster.lab.spawn("restore saved.db --yes").kill_at_line("stop etcd.* done");
    cluster.lab.hosts().iter().for_each(|host| host.wait_for_lock());
    cluster.lab.run("restore saved.db --yes").succeeds();
    assert_kept(&cluster);
    cluster.lab.host(2).sh("grep -q SNAPSHOT_COUNT=5000 /etc/etcd.env; ! systemctl -q is-active kv-store");
}

#[test]
#[ignore = "needs root and test hosts"]
fn a_stopped_survivor_under_another_unit_is_recovered() {
    let cluster = Cluster::by_hand();
    cluster.etcd(1).put("kept", "yes");
    assert_kept(&cluster);
    cluster.lab.hosts().iter().for_each(|host| kill(host, "kv-store"));
    [1, 3].into_iter().for_each(|host| _ = cluster.lab.host(host).sh("rm -r /srv/kv/data/member"));
    cluster.lab.cure("majority-lost", nobody);
    assert_kept(&cluster);
}
