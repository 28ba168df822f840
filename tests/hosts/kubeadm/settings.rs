//! Settings that the inventory names.

use serde_json::{Value, json};

use super::fixture::{Cluster, EtcdPod, extra_arg};

/// The pod without the flags that a change of `etcd_max_wals` may touch.
fn rest_of_pod(member: &EtcdPod) -> Value {
    let mut pod = member.pod();
    let command = pod["spec"]["containers"][0]["command"].as_array_mut().unwrap();
    command.retain(|word| word != "--max-wals=7" && !word.as_str().unwrap().starts_with("--initial-cluster-state="));
    pod
}

pub fn a_setting_becomes_a_flag(cluster: &mut Cluster) {
    let before: Vec<_> = cluster.members().iter().map(rest_of_pod).collect();
    let mut configuration = cluster.configuration();

    cluster.lab.inventory.set("etcd_max_wals", 7);
    cluster.lab.run("plan").succeeds().says("kubeadm-config");
    cluster.lab.converge("apply");

    for (member, before) in cluster.members().iter().zip(before) {
        assert_eq!(member.flag("max-wals").as_deref(), Some("7"), "on {}", member.host.name);
        assert_ne!(member.flag("initial-cluster-state").as_deref(), Some("new"), "on {}", member.host.name);
        assert_eq!(rest_of_pod(member), before, "on {}", member.host.name);
    }
    let after = cluster.configuration();
    assert_eq!(extra_arg(&after["etcd"]["local"], "max-wals"), Some("7"), "{after}");
    configuration["etcd"]["local"]["extraArgs"] = after["etcd"]["local"]["extraArgs"].clone();
    assert_eq!(after, configuration);
    cluster.assert_healthy();
}

pub fn a_fatal_setting_is_taken_back(cluster: &mut Cluster) {
    let (before, pids): (Vec<_>, _) = (cluster.members().iter().map(rest_of_pod).collect(), cluster.pids());

    cluster.lab.inventory.set("etcd_extra_vars", json!({"ETCD_NO_SUCH_FLAG": 1}));
    cluster.lab.run("apply --yes").exits(1);
    cluster.lab.inventory.unset("etcd_extra_vars");

    cluster.assert_healthy();
    assert_eq!(cluster.members().iter().map(rest_of_pod).collect::<Vec<_>>(), before);
    assert_eq!(cluster.pids().iter().zip(pids).filter(|(now, then)| *now != then).count(), 1, "members that tried it");
    if cluster.stacked {
        assert_eq!(extra_arg(&cluster.configuration()["etcd"]["local"], "no-such-flag"), None);
    }
    cluster.lab.converge("apply");
}
