//! What Kubernetes and its installers keep on the hosts, and rely on.

use crate::harness::Story;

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
