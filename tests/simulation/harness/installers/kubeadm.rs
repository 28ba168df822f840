//! `kubeadm init` on the first host, and `kubeadm join --control-plane` on the others.

use std::time::Duration;

use super::pki::Ca;
use super::{MEMBERS, VERSION, initial_cluster};
use crate::harness::model::api_server::API_SERVER_MANIFEST;
use crate::harness::model::disk::Body;
use crate::harness::model::kubelet::{ETCD_MANIFEST, ETCD_POD};
use crate::harness::model::{Place, World};

const PKI: &str = "/etc/kubernetes/pki";

pub fn install(world: &mut World) {
    world.ca_file = "/etc/kubernetes/pki/etcd/ca.crt";
    let (ca, first) = (Ca::new("etcd-ca", world.now()), Place::new(MEMBERS[0], ETCD_POD));
    set_up_node(world, &ca, &MEMBERS[..1]);
    for index in 1..MEMBERS.len() {
        // etcd takes no learner while a member has only just connected.
        world.advance_to(world.clock + Duration::from_secs(10));
        let peer_url = format!("https://{}:2380", world.hosts[MEMBERS[index]].address);
        assert!(world.add_learner(&first, &peer_url).is_ok());
        set_up_node(world, &ca, &MEMBERS[..=index]);
        let learner = world.data(&Place::new(MEMBERS[index], ETCD_POD)).member;
        assert!(world.promote(&first, learner).is_ok());
    }
    let configuration = include_str!("kubeadm/cluster-configuration.yaml").to_owned();
    assert!(world.propose(&first, |replica| replica.keyspace.kubeadm_config = Some(configuration)).is_ok());
}

/// Of the last of `nodes`. Its manifest lists only these, and the first one's lets it found a cluster.
fn set_up_node(world: &mut World, ca: &Ca, nodes: &[&str]) {
    let name = *nodes.last().unwrap();
    let mut membership = format!("--initial-cluster={}", initial_cluster(world, nodes, "host", "https", 2380));
    if nodes.len() > 1 {
        membership += "\n    - --initial-cluster-state=existing";
    }
    let host = world.host(name);
    let names = [name, "localhost", &host.address, "127.0.0.1", "::1"];
    for (stem, pair) in [
        ("etcd/ca", ca.own()),
        ("etcd/server", ca.issue(name, &names)),
        ("etcd/peer", ca.issue(name, &names)),
        ("etcd/healthcheck-client", ca.issue("kube-etcd-healthcheck-client", &[])),
        ("apiserver-etcd-client", ca.issue("kube-apiserver-etcd-client", &[])),
    ] {
        pair.write(&mut host.disk, &format!("{PKI}/{stem}.crt"), &format!("{PKI}/{stem}.key"));
    }
    for (path, template) in [
        (ETCD_MANIFEST, include_str!("kubeadm/etcd.yaml")),
        (API_SERVER_MANIFEST, include_str!("kubeadm/kube-apiserver.yaml")),
        ("/etc/kubernetes/admin.conf", "kind: Config\n"),
    ] {
        let text = template.replace("$NAME", name).replace("$ADDRESS", &host.address).replace("$VERSION", VERSION);
        host.disk.write(path, text.replace("$MEMBERSHIP", &membership)).mode = 0o600;
    }
    host.disk.put("/var/lib/etcd", Body::Dir, 0o700);
    host.has_kubelet = true;
    world.settle();
}
