//! Clusters that were broken before etcdform ever saw them, as in public reports.

mod distributions;
mod kubeadm;
mod logs;
mod rescue;
mod settings;
mod units;

use crate::lab::{Host, quote};
use crate::others::fixture::Cluster;

/// Of `Cluster::plain`.
const SETTINGS: &str = "/etc/etcd/etcd.conf";
const UNIT: &str = "/etc/systemd/system/etcd.service";

fn set(host: &Host, name: &str, value: &str) {
    host.sh(&format!(
        "sed -i /^ETCD_{name}=/d {SETTINGS}; echo {} >>{SETTINGS}",
        quote(&format!("ETCD_{name}={value}"))
    ));
}

/// Without the wait of a leader that hands over to members which are stopping too.
fn kill(host: &Host, unit: &str) {
    host.sh(&format!(
        "systemctl stop --no-block {unit}; systemctl kill -s KILL {unit} || :; systemctl stop {unit}; systemctl reset-failed {unit} || :"
    ));
}

fn restart(host: &Host) {
    kill(host, "etcd");
    host.sh("systemctl daemon-reload; systemctl start --no-block etcd");
}

fn nobody(task: &str) {
    panic!("a command should have been enough, but a person is asked to {task}");
}

/// Runs on a host each command that a task quotes, but for etcdform's own.
fn do_as_told(host: &Host, task: &str) {
    let commands: Vec<&str> = task.split('`').skip(1).step_by(2).filter(|one| !one.starts_with("etcdform")).collect();
    assert!(!commands.is_empty(), "{task}");
    host.sh(&commands.join("; "));
}

#[track_caller]
fn assert_kept(cluster: &Cluster) {
    cluster.assert_healthy();
    cluster.members().iter().for_each(|member| assert_eq!(member.get("kept"), "yes"));
}
