//! What Kubernetes and its installers keep on the hosts, and rely on.

use crate::harness::Story;

const CERT_DIR: &str = "/etc/ssl/etcd/ssl";
const CONTROL_PLANE: &str = "kube_control_plane";

fn pem(story: &Story, host: &str, stem: &str) -> Option<String> {
    story.world.hosts[host].disk.text(&format!("{CERT_DIR}/{stem}.pem")).map(str::to_owned)
}

fn with_api_server(story: Story, host: &str, flags: &[&str]) -> Story {
    let flags: String = flags.iter().map(|flag| format!("    - --etcd-{flag}\n")).collect();
    let manifest = format!("spec:\n  containers:\n  - command:\n    - kube-apiserver\n{flags}");
    story.then(|world| _ = world.host(host).disk.write("/etc/kubernetes/manifests/kube-apiserver.yaml", manifest))
}

#[test]
fn the_only_member_that_an_api_server_lists_is_not_stopped_unasked() {
    let mut story = with_api_server(Story::founded(3), "host2", &["servers=https://192.0.2.1:2379"]);
    let status = story.attempt("status");
    assert!(status.exit == Some(4) && status.says("missing-endpoints"), "{status}");
    let run = story.attempt("member stop host1");
    assert!(run.exit == Some(3) && run.reason() == "stranded" && run.says("API server on host2"), "{run}");
    story.run("member stop host2").run("member start host2").run("member stop host1 --allow-downtime");
}

#[test]
fn a_member_is_stopped_under_the_api_server_that_kubeadm_put_beside_it() {
    let mut story = with_api_server(Story::founded(3), "host1", &["servers=https://127.0.0.1:2379"]);
    let run = story.attempt("member stop host1");
    assert!(run.exit == Some(0) && run.says("will be unavailable until that is started again"), "{run}");
}

#[test]
fn a_new_control_plane_host_has_the_paths_that_are_named_for_the_one_it_replaces() {
    let flags = [format!("certfile={CERT_DIR}/node-host4.pem"), format!("keyfile={CERT_DIR}/node-host4-key.pem")];
    let story = Story::founded(3).group(CONTROL_PLANE, &["host4", "host5"]).run("apply");
    let story = with_api_server(story, "host5", &[&flags[0], &flags[1]]);
    let mut story = story.power_off("host4").group(CONTROL_PLANE, &["host6", "host5"]).run("apply --prune-keys");
    for (host, ending) in ["host5", "host6"].into_iter().flat_map(|host| [(host, ""), (host, "-key")]) {
        let own = pem(&story, host, &format!("node-{host}{ending}"));
        assert!(own.is_some() && pem(&story, host, &format!("node-host4{ending}")) == own, "{host}");
    }
    assert!(story.attempt("apply --dry-run").changes().is_empty());
}

#[test]
fn the_ca_is_not_rotated_under_a_calico_that_the_inventory_does_not_tell_of() {
    let story = Story::founded(3).group(CONTROL_PLANE, &["host1"]).run("apply");
    let mut story = story.then(|world| {
        world.host("host1").disk.hard_link(&format!("{CERT_DIR}/ca.pem"), "/etc/calico/certs/ca_cert.crt");
    });
    for mut story in [story.clone(), story.clone().group("kube_node", &["host4"])] {
        let run = story.attempt("certs rotate --ca");
        assert!(run.exit == Some(3) && run.says("calico_datastore: etcd"), "{run}");
    }
    story.clone().set("calico_datastore=etcd").run("certs rotate --ca --dry-run");
    story =
        story.group("kube_node", &["host4"]).set("calico_datastore=etcd").run("certs rotate --ca --clients-reloaded");
    assert_eq!(pem(&story, "host4", "ca"), pem(&story, "host1", "ca"));
}

#[test]
fn a_key_that_kubeadm_wrote_through_a_link_is_replaced_on_the_host_that_joined() {
    let story = Story::founded(3).group(CONTROL_PLANE, &["host1", "host2", "host3"]).run("apply");
    let uploaded = ["node-host2", "node-host2-key"].map(|stem| pem(&story, "host2", stem).unwrap());
    let mut story = story.then(|world| {
        for (name, text) in ["node-host1.pem", "node-host1-key.pem"].into_iter().zip(&uploaded) {
            world.host("host1").disk.write(&format!("{CERT_DIR}/{name}"), text);
        }
    });
    let run = story.attempt("apply");
    assert!(run.exit == Some(0) && run.text.contains("the same key as host2's"), "{}", run.text);
    assert_eq!(pem(&story, "host2", "node-host2-key").unwrap(), uploaded[1]);
    assert_ne!(pem(&story, "host1", "node-host1-key").unwrap(), uploaded[1]);
    assert!(story.attempt("apply --dry-run").changes().is_empty());
}

#[test]
fn requests_are_held_while_the_lead_moves_and_only_for_api_servers() {
    let around_the_move = |mut story: Story| -> Vec<String> {
        let run = story.attempt("restart");
        assert_eq!(run.exit, Some(0), "{run}");
        let names = run.calls.iter().map(|call| call.name.clone());
        let mut names: Vec<_> =
            names.filter(|name| name.ends_with("_requests") || name == "etcd.move_leader").collect();
        names.dedup();
        names
    };
    assert_eq!(around_the_move(Story::founded(3)), ["etcd.move_leader"]);
    let story = Story::founded(3).group(CONTROL_PLANE, &["host4"]).run("apply");
    assert_eq!(around_the_move(story), ["hold_requests", "etcd.move_leader", "release_requests"]);
}
