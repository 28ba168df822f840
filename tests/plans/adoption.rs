//! Members that another tool's unit runs: their adoption, and every other command before it.

use crate::harness::installers::Installer::{ByHand, Docker, Kubespray, Package};
use crate::harness::model::backups::BACKUP_DIR;
use crate::harness::model::formats;
use crate::harness::{On, Story};

fn kubespray() -> Story {
    Story::built_by(Kubespray)
}

fn package() -> Story {
    Story::built_by(Package)
}

fn by_hand() -> Story {
    Story::built_by(ByHand)
}

fn docker(deployment_type: &str) -> Story {
    Story::built_by(Docker).set(&format!("etcd_deployment_type={deployment_type}"))
}

/// etcdform keeps no backup on these hosts yet, so a person takes one with etcdctl, on a host outside the inventory.
fn saved_by_hand(story: Story) -> Story {
    let snapshot = formats::snapshot(&story.checker.truths["etcd"].replica);
    let mut story =
        story.then(|world| _ = world.host("host6").disk.write(&format!("{BACKUP_DIR}/etcd_manual.db"), snapshot));
    story.fetch_snapshots();
    story
}

fn half_adopted(story: Story) -> Story {
    story.kill_during("apply", On::call("start_unit").host("host2"))
}

plans! {
    kubespray_apply: kubespray() => "apply";
    kubespray_apply_again: kubespray().run("apply") => "apply";
    kubespray_apply_with_a_member_stopped: kubespray().stop("host3") => "apply";
    kubespray_apply_with_a_member_off: kubespray().power_off("host3") => "apply";
    kubespray_apply_with_a_member_wiped: kubespray().wipe("host3") => "apply";
    kubespray_apply_with_a_new_host: kubespray().members(&[1, 2, 3, 4]) => "apply";
    kubespray_apply_with_kubeadm_named: kubespray().set("etcd_deployment_type=kubeadm") => "apply";
    kubespray_apply_killed_between_restarts: half_adopted(kubespray()) => "apply";
    kubespray_restart: kubespray() => "restart";
    kubespray_backup: kubespray() => "backup create";
    kubespray_rotate: kubespray() => "certs rotate";
    kubespray_rotate_ca: kubespray() => "certs rotate --ca";
    kubespray_upgrade: kubespray() => "upgrade --to 3.6.18";
    kubespray_stop: kubespray() => "member stop host2";
    kubespray_replace: kubespray() => "member replace host2";
    kubespray_remove: kubespray() => "member remove host2";
    kubespray_restore: kubespray().back_up() => "restore $SNAPSHOT";
    kubespray_recover: kubespray().wipe("host2").wipe("host3") => "recover";
    kubespray_reset: kubespray() => "reset";

    package_apply: package() => "apply";
    package_apply_again: package().run("apply") => "apply";
    package_apply_with_a_member_stopped: package().stop("host3") => "apply";
    package_apply_with_tls: package().set("etcd_peer_tls=true").set("etcd_client_tls=true") => "apply";
    package_grow_after_adoption: package().run("apply").members(&[1, 2, 3, 4]) => "apply";
    package_restart: package() => "restart";
    package_backup: package() => "backup create";
    package_rotate: package() => "certs rotate";
    package_upgrade: package() => "upgrade --to 3.6.18";
    package_restore: saved_by_hand(package()) => "restore $SNAPSHOT";
    package_reset: package() => "reset";

    by_hand_apply: by_hand() => "apply";
    by_hand_apply_again: by_hand().run("apply") => "apply";
    by_hand_apply_with_a_setting: by_hand().set("etcd_snapshot_count=20000") => "apply";
    by_hand_apply_with_a_member_stopped: by_hand().stop("host3") => "apply";
    by_hand_apply_with_every_member_stopped: by_hand().stop("host1").stop("host2").stop("host3") => "apply";
    by_hand_apply_killed_between_restarts: half_adopted(by_hand()) => "apply";
    by_hand_grow_after_adoption: by_hand().run("apply").members(&[1, 2, 3, 4]) => "apply";
    by_hand_restart: by_hand() => "restart";
    by_hand_backup: by_hand() => "backup create";
    by_hand_defrag: by_hand().fill() => "defrag";
    by_hand_rotate: by_hand() => "certs rotate";
    by_hand_rotate_after_adoption: by_hand().run("apply") => "certs rotate";
    by_hand_upgrade: by_hand() => "upgrade --to 3.6.18";
    by_hand_stop: by_hand() => "member stop host2";
    by_hand_replace: by_hand() => "member replace host2";
    by_hand_remove: by_hand() => "member remove host2";
    by_hand_restore: saved_by_hand(by_hand()) => "restore $SNAPSHOT";
    by_hand_recover: by_hand().power_off("host2").power_off("host3") => "recover --lost host2,host3";
    by_hand_reset: by_hand() => "reset";

    docker_apply_with_no_type_named: Story::built_by(Docker) => "apply";
    docker_apply: docker("docker") => "apply";
    docker_restart: docker("docker") => "restart";
    docker_backup: docker("docker") => "backup create";
    docker_reset: docker("docker") => "reset";
    docker_apply_with_the_type_host: docker("host") => "apply";
    docker_apply_killed_between_restarts: half_adopted(docker("host")) => "apply";
    docker_apply_again: docker("host").run("apply") => "apply";
}
