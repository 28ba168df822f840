//! What etcdform leaves for the tools that write the manifests next: kubeadm, Kubespray and Cluster API.

use crate::harness::Story;
use crate::harness::model::api_server::API_SERVER_MANIFEST;
use crate::harness::model::kubelet::KUBEADM_SAYS;
use crate::pods::{adopted, assert_settled, kubeadm_config};

const LOCAL: &str = "https://127.0.0.1:2379,";

/// As a person or kubeadm changes the ConfigMap.
fn edited(story: Story, from: &str, to: &str) -> Story {
    assert!(kubeadm_config(&story).contains(from), "{}", kubeadm_config(&story));
    let text = kubeadm_config(&story).replace(from, to);
    story.then(|world| {
        let leader = world.quorums[0].leader.clone();
        assert!(world.propose(&leader, |replica| replica.keyspace.kubeadm_config = Some(text)).is_ok());
    })
}

fn on_every_host(story: Story, path: &str, text: &str) -> Story {
    let hosts = story.members.clone();
    story.then(|world| {
        for host in &hosts {
            world.host(host).disk.write(path, text);
        }
    })
}

fn under(kubernetes: &str) -> Story {
    edited(adopted(), "v1.34.0", kubernetes)
}

#[track_caller]
fn assert_refused(story: &Story, command: &str, reason: &str) {
    let run = story.clone().attempt(command);
    assert_eq!((run.exit, run.reason()), (Some(3), reason), "{command}: {run}");
}

#[test]
fn the_flags_follow_kubeadm_from_one_release_to_the_next() {
    let story = under("v1.33.4")
        .set("etcd_experimental_watch_progress_notify_interval=9s")
        .set("etcd_experimental_initial_corrupt_check=true")
        .run("apply")
        .run("upgrade --to 3.6.18");
    let flags = |story: &Story| -> Vec<String> {
        let configuration: serde_json::Value = serde_saphyr::from_str(kubeadm_config(story)).unwrap();
        let flags = configuration["etcd"]["local"]["extraArgs"].as_array().unwrap();
        flags.iter().map(|flag| flag["name"].as_str().unwrap().to_owned()).collect()
    };
    assert_eq!(flags(&story), ["experimental-watch-progress-notify-interval"]);
    assert_settled(story.clone());

    let mut story = on_every_host(story, KUBEADM_SAYS, "v1.34.2");
    assert_eq!(story.attempt("status").exit, Some(4));
    let story = story.run("apply");
    assert_eq!(flags(&story), [""; 0]);
    let story = edited(story, "v1.33.4", "v1.34.2").run("apply");
    assert_eq!(flags(&story), ["watch-progress-notify-interval"]);
    assert_settled(story);
}

#[test]
fn no_version_is_taken_that_kubeadm_cannot_start() {
    assert_refused(&under("v1.33.4").run("upgrade --to 3.6.18"), "upgrade --to 3.7.1", "version");
    assert_refused(&under("v1.36.0").run("upgrade --to 3.6.18"), "downgrade --to 3.5.37", "version");
    let story = under("v1.36.0").set("etcd_version=3.5.37").run("apply");
    assert!(!kubeadm_config(&story).contains("imageTag"));
}

#[test]
fn a_pin_that_the_next_kubernetes_cannot_run_is_a_finding() {
    let mut story = adopted().set("etcd_version=3.5.37").run("apply");
    assert_eq!(story.attempt("status").exit, Some(0));
    let mut story = edited(story, "v1.34.0", "v1.35.0");
    let status = story.attempt("status");
    assert!(status.exit == Some(4) && status.says("kubeadm 1.36"), "{status}");
    assert_eq!(story.set("etcd_version=3.6.18").run("upgrade").attempt("status").exit, Some(0));
}

#[test]
fn a_restore_keeps_the_pin_even_if_the_config_map_was_out_of_reach() {
    let upgraded = adopted().back_up().run("upgrade --to 3.6.18");
    for before in [upgraded.clone(), upgraded.wipe("host1").wipe("host2")] {
        let story = before.run("restore $SNAPSHOT");
        assert!(kubeadm_config(&story).contains("3.6.18-0"), "{}", kubeadm_config(&story));
        assert_settled(story);
    }
}

#[test]
fn a_pin_that_a_person_removed_stays_away() {
    let story = edited(adopted().run("upgrade --to 3.6.18"), "3.6.18-0", "").run("apply");
    let story = story.back_up().run("restore $SNAPSHOT");
    assert!(!kubeadm_config(&story).contains("3.6.18"), "{}", kubeadm_config(&story));
}

#[test]
fn a_digest_in_the_tag_stays() {
    let story = adopted().set("etcd_image_tag=3.6.18-0@sha256:11").run("upgrade --to 3.6.18").run("apply");
    assert!(kubeadm_config(&story).contains("3.6.18-0@sha256:11"), "{}", kubeadm_config(&story));
    assert_settled(story);
    assert_settled(edited(adopted().run("upgrade --to 3.6.18"), "3.6.18-0", "3.6.18-0@sha256:22"));
}

#[test]
fn a_node_that_kubeadm_sets_up_lists_its_own_member() {
    let story = adopted().run("endpoints --apply");
    assert!(kubeadm_config(&story).contains(LOCAL), "{}", kubeadm_config(&story));

    // As `kubeadm upgrade` then writes it.
    let manifest = story.world.hosts["host2"].disk.text(API_SERVER_MANIFEST).unwrap();
    let manifest = manifest.replace("--etcd-servers=", &format!("--etcd-servers={LOCAL}"));
    let mut upgraded =
        story.clone().then(|world| world.host("host2").disk.write(API_SERVER_MANIFEST, manifest).mode = 0o600);
    assert!(upgraded.attempt("endpoints --apply").changes().is_empty());

    let mended = edited(story, LOCAL, "").run("apply");
    assert!(kubeadm_config(&mended).contains(LOCAL), "{}", kubeadm_config(&mended));
}

#[test]
fn kubespray_is_given_its_own_variable_where_it_has_one() {
    let story = on_every_host(adopted(), "/etc/kubernetes/kubeadm-config.yaml", "");
    let mut story =
        story.set("etcd_max_wals=9").run("apply").set("etcd_quota_backend_bytes=10G").set("etcd_max_snapshots=7");
    let run = story.attempt("apply");
    let notes = run.list("notes").iter().find(|note| note.to_string().contains("Kubespray")).unwrap();
    let expected =
        [r#"etcd_extra_vars: {"max-snapshots":"7","max-wals":"9"}"#, r#"etcd_quota_backend_bytes: "10737418240""#];
    assert_eq!(notes["details"], serde_json::json!(expected));
}

#[test]
fn what_cluster_api_would_undo_or_be_hurt_by_is_refused() {
    for (path, text) in [(KUBEADM_SAYS, "machines"), ("/run/cluster-api/placeholder", "")] {
        let story = on_every_host(adopted(), path, text);
        for command in [
            "certs rotate --ca",
            "upgrade --to 3.6.18",
            "apply -e etcd_max_wals=9",
            "endpoints --apply",
            "member remove host3",
        ] {
            assert_refused(&story, command, "cluster-apis-job");
        }
        assert_refused(&story.clone().members(&[1, 2]), "apply --prune", "cluster-apis-job");
    }
}

#[test]
fn under_cluster_api_repairs_go_ahead_and_leave_the_config_map_alone() {
    let before = on_every_host(adopted(), KUBEADM_SAYS, "machines").set("etcd_version=3.5.37").back_up();
    let story = before.clone().run("restart").run("certs rotate").run("member replace host2");
    let story = story.wipe("host3").run("apply").run("restore $SNAPSHOT");
    assert_eq!(kubeadm_config(&story), kubeadm_config(&before));
    assert_settled(story);
}
