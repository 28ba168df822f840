//! A stacked cluster of kubeadm's, before and after its adoption.

use crate::harness::installers::Installer;
use crate::harness::model::kubelet::ETCD_MANIFEST;
use crate::harness::{On, Story};

const SETTING: &str = "etcd_max_wals=9";

fn fresh() -> Story {
    Story::built_by(Installer::Kubeadm)
}

fn adopted() -> Story {
    fresh().run("apply")
}

/// Every API server lists every member.
fn spread() -> Story {
    adopted().run("endpoints --apply")
}

fn held() -> Story {
    adopted().run("member stop host2")
}

fn majority_wiped() -> Story {
    adopted().wipe("host1").wipe("host2")
}

/// As the usual guides to a restore have it.
fn without_manifests(story: Story, hosts: &[&str]) -> Story {
    story.then(|world| hosts.iter().for_each(|host| world.host(host).disk.rename(ETCD_MANIFEST, "/root/etcd.yaml")))
}

fn with_a_copy_of_a_manifest() -> Story {
    adopted().then(|world| world.host("host2").disk.hard_link(ETCD_MANIFEST, &format!("{ETCD_MANIFEST}.bak")))
}

fn with_ca_key_on(hosts: &[&str]) -> Story {
    let others = ["host1", "host2", "host3"].into_iter().filter(|host| !hosts.contains(host));
    adopted().then(|world| others.for_each(|host| world.host(host).disk.remove("/etc/kubernetes/pki/etcd/ca.key")))
}

plans! {
    first_apply: fresh() => "apply";
    first_apply_with_the_type_named: fresh().set("etcd_deployment_type=kubeadm") => "apply";
    first_apply_with_another_type_named: fresh().set("etcd_deployment_type=host") => "apply";
    first_apply_with_a_setting: fresh().set(SETTING) => "apply";
    first_apply_with_a_member_off: fresh().power_off("host3") => "apply";
    restart_before_adoption: fresh() => "restart";
    backup_before_adoption: fresh() => "backup create";
    restore_before_adoption: fresh().back_up() => "restore $SNAPSHOT";

    nothing_to_do: adopted() => "apply";
    changed_setting: adopted().set(SETTING) => "apply";
    changed_setting_with_spread_endpoints: spread().set(SETTING) => "apply";
    changed_setting_with_a_member_off: adopted().power_off("host3").set(SETTING) => "apply";
    changed_port: adopted().set("etcd_client_port=12379") => "apply";
    changed_version: adopted().set("etcd_version=3.6.18") => "apply";
    backup_policy: adopted().set("etcd_backup_policy={\"schedule\":\"daily\"}") => "apply";
    client_added: adopted().group("etcd_clients", &["client"]) => "apply";
    first_member_wiped: adopted().wipe("host1") => "apply";
    later_member_wiped: adopted().wipe("host2") => "apply";
    one_manifest_moved_away: without_manifests(adopted(), &["host2"]) => "apply";
    killed_between_restarts: adopted().set(SETTING).kill_during("apply", On::call("start_pod").host("host2")) => "apply";
    host_left_the_inventory: adopted().members(&[1, 2]) => "apply";
    prune_a_host_that_is_off: adopted().power_off("host3").members(&[1, 2]) => "apply --prune";

    endpoints: adopted() => "endpoints --apply";
    endpoints_again: spread() => "endpoints --apply";
    restart: adopted() => "restart";
    restart_with_spread_endpoints: spread() => "restart";
    restart_beside_a_copy_of_a_manifest: with_a_copy_of_a_manifest() => "restart";
    backup: adopted() => "backup create";
    defrag: adopted().fill() => "defrag";

    rotate: adopted() => "certs rotate";
    rotate_with_one_ca_key: with_ca_key_on(&["host1"]) => "certs rotate";
    rotate_without_a_ca_key: with_ca_key_on(&[]) => "certs rotate";
    rotate_ca: adopted() => "certs rotate --ca";

    upgrade_from_3_5: adopted() => "upgrade --to 3.6.18";
    upgrade_a_patch: adopted().run("upgrade --to 3.6.12") => "upgrade --to 3.6.18";
    downgrade_a_minor: adopted().run("upgrade --to 3.6.18") => "downgrade --to 3.5.37";

    stop_a_member: adopted() => "member stop host2";
    stop_a_second_member: held() => "member stop host3";
    apply_with_a_member_held: held().reboot("host2") => "apply";
    start_a_held_member: held() => "member start host2";
    replace_a_member: adopted() => "member replace host2";
    remove_a_member: adopted() => "member remove host3";
    remove_a_member_with_spread_endpoints: spread() => "member remove host3";
    remove_a_member_that_is_off: adopted().power_off("host3") => "member remove host3";
    apply_after_a_removal: spread().run("member remove host3") => "apply";

    restore: adopted().back_up() => "restore $SNAPSHOT";
    restore_after_a_majority_was_wiped: adopted().back_up().wipe("host1").wipe("host2") => "restore $SNAPSHOT";
    restore_with_every_manifest_moved_away:
        without_manifests(adopted().back_up(), &["host1", "host2", "host3"]) => "restore $SNAPSHOT";
    apply_after_a_majority_was_wiped: majority_wiped() => "apply";
    recover_after_a_majority_was_wiped: majority_wiped() => "recover";
    recover_without_the_lost_members: adopted().power_off("host2").power_off("host3") => "recover --lost host2,host3";

    blank_host_added: adopted().members(&[1, 2, 3, 4]) => "apply";
    member_reimaged: adopted().reimage("host3") => "apply";
    replace_a_reimaged_member: adopted().reimage("host3") => "member replace host3";
    blank_hosts_with_the_type_named: Story::blank(3).set("etcd_deployment_type=kubeadm") => "apply";
    second_cluster_enabled: adopted().set("etcd_events_cluster_enabled=true") => "apply";
    reset: adopted() => "reset";
}
