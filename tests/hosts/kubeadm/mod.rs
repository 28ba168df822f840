//! etcd in kubeadm's static pods. A cluster is costly, so the steps of each test share one.

mod adoption;
mod certs;
mod data;
mod encrypted;
mod endpoints;
pub mod fixture;
mod interruption;
mod keys;
mod kubeadm_afterwards;
mod members;
mod settings;
mod steps;
mod total_loss;
mod versions;
mod writer;

use fixture::Cluster;
use steps::Steps;

use crate::lab::have;

#[test]
#[ignore = "needs root and test hosts"]
fn a_stacked_cluster_is_adopted_and_changed_while_its_api_servers_serve() {
    if !have(&["kubeadm"]) {
        return;
    }
    Steps::on("stacked", Cluster::stacked)
        .step(adoption::a_fresh_cluster_is_healthy)
        .basis(adoption::adopting_changes_nothing)
        .step(endpoints::a_plan_names_the_api_server_that_goes_out)
        .step(endpoints::a_copy_of_an_api_servers_manifest_is_refused)
        .step(adoption::cluster_api_is_recognised_by_its_nodes)
        .step(adoption::the_installed_kubeadm_is_asked_for_its_version)
        .step(settings::a_setting_becomes_a_flag)
        .step(endpoints::every_api_server_gets_every_member)
        .step(members::a_restart_fails_no_request)
        .needing(endpoints::every_api_server_gets_every_member)
        .step(versions::an_upgrade_fails_no_request)
        .needing(endpoints::every_api_server_gets_every_member)
        .step(data::every_api_server_shows_what_was_restored)
        .step(keys::a_deleted_namespace_comes_back_and_stays)
        .step(adoption::resetting_and_growing_are_left_to_kubeadm)
        .run();
}

#[test]
#[ignore = "needs root and test hosts"]
fn an_external_cluster_is_maintained_and_repaired() {
    if !have(&["kubeadm"]) {
        return;
    }
    Steps::on("external", Cluster::external)
        .basis(members::have_the_first_manifest_name_only_itself)
        .step(adoption::a_fresh_cluster_is_healthy)
        .basis(adoption::adopting_changes_nothing)
        .step(members::a_disk_that_is_mounted_late_is_waited_for)
        .step(members::a_member_without_data_founds_nothing_and_rejoins)
        .step(members::an_emptied_member_that_joined_is_held_down)
        .needing(members::a_member_without_data_founds_nothing_and_rejoins)
        .step(settings::a_fatal_setting_is_taken_back)
        .step(members::a_stopped_member_stays_down_through_a_reboot)
        .step(members::a_member_is_replaced)
        .step(keys::an_incident_is_answered)
        .step(data::space_is_reclaimed)
        .step(data::backups_are_made_by_hand_and_by_timer)
        .step(certs::an_issued_pair_is_accepted)
        .step(certs::a_lost_certificate_is_named_and_issued_again)
        .step(certs::leaves_are_rotated)
        .step(certs::an_interrupted_ca_rotation_is_finished)
        .step(data::an_interrupted_restore_is_called_off)
        .step(data::an_interrupted_restore_is_finished)
        .step(data::one_survivor_is_enough)
        .step(versions::an_absent_image_stops_no_member)
        .step(versions::an_interrupted_upgrade_is_finished)
        .step(versions::a_downgrade_changes_the_image)
        .needing(versions::an_interrupted_upgrade_is_finished)
        .step(members::a_member_is_removed)
        .run();
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_of_a_slow_join() {
    if !have(&["kubeadm"]) {
        return;
    }
    Steps::on("external", Cluster::external)
        .basis(adoption::adopting_changes_nothing)
        .step(members::a_join_outlasts_the_startup_probe)
        .run();
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_of_a_stacked_cluster_that_kubeadm_then_upgrades_and_grows() {
    if !have(&["kubeadm"]) {
        return;
    }
    Steps::on("stacked", Cluster::stacked)
        .basis(adoption::adopting_changes_nothing)
        .step(members::a_member_without_data_founds_nothing_and_rejoins)
        .step(settings::a_fatal_setting_is_taken_back)
        .step(settings::a_setting_becomes_a_flag)
        .step(endpoints::an_api_server_that_stays_down_gets_its_manifest_back)
        .step(endpoints::every_api_server_gets_every_member)
        .step(members::a_stopped_member_stays_down_through_a_reboot)
        .step(members::a_member_is_replaced)
        .step(certs::leaves_are_rotated)
        .step(certs::the_ca_is_rotated_without_a_pause)
        .step(certs::an_interrupted_ca_rotation_is_finished)
        .step(data::an_interrupted_restore_is_finished)
        .step(data::one_survivor_is_enough)
        .step(versions::an_upgrade_changes_the_image)
        .step(versions::a_downgrade_changes_the_image)
        .needing(versions::an_upgrade_changes_the_image)
        .step(versions::an_interrupted_upgrade_is_finished)
        .step(kubeadm_afterwards::its_upgrade_keeps_the_changes)
        .needing(settings::a_setting_becomes_a_flag)
        .needing(endpoints::every_api_server_gets_every_member)
        .needing(versions::an_interrupted_upgrade_is_finished)
        .step(kubeadm_afterwards::its_join_inherits_the_changes)
        .needing(kubeadm_afterwards::its_upgrade_keeps_the_changes)
        .needing(settings::a_setting_becomes_a_flag)
        .needing(endpoints::every_api_server_gets_every_member)
        .needing(versions::an_interrupted_upgrade_is_finished)
        .run();
}
