//! A whole control plane is lost, and comes back from the bucket and the age identity.

use serde_json::json;

use super::encrypted::use_configuration;
use super::fixture::{Cluster, PKI};
use crate::backups_encrypted::{make_identity, policy};
use crate::lab::{S3Server, V3_5, have};

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_from_the_loss_of_every_host_to_kubernetes_and_its_encrypted_secrets() {
    if !have(&["kubeadm", "rclone"]) {
        return;
    }
    let (mut cluster, keys) = (Cluster::stacked(), format!("{PKI}/at-rest.yaml"));
    let providers =
        json!([{"aescbc": {"keys": [{"name": "only", "secret": "c2l4dGVlbiBieXRlIGtleQ=="}]}}, {"identity": {}}]);
    let configuration = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": providers}]});
    use_configuration(&cluster, &keys, &configuration.to_string());
    cluster.api_server(1).kubectl("create secret generic kept --from-literal word=swordfish");
    assert!(cluster.etcd(1).get("/registry/secrets/default/kept").starts_with("k8s:enc:aescbc"));
    let old_login = cluster.lab.host(1).read("/etc/kubernetes/admin.conf");

    let lab = &mut cluster.lab;
    let store = lab.add_hosts_with_image(1, "debian12")[0];
    let server = S3Server::start(&lab.host(store));
    let mut policy = policy(&server, &make_identity(lab, &server.host, "key.txt"));
    policy["files"] = json!([PKI]);
    lab.inventory.members(&[1, 2, 3]).set("etcd_backup_policy", policy);
    lab.run("apply").succeeds();

    lab.reimage_with(&[1, 2, 3], "kubeadm");
    lab.run("backup list").succeeds().says("on node1 (");
    lab.run("backup get latest --out etcd.db.age").succeeds().says("etcd.files.age");
    let node1 = lab.host(1);
    for name in ["key.txt", "etcd.files.age"] {
        node1.write(&format!("/root/{name}"), std::fs::read(lab.home().join(name)).unwrap());
    }
    node1.sh("age -d -i /root/key.txt /root/etcd.files.age | tar -xC / --wildcards '*ca.*' '*/sa.*' '*/at-rest.yaml'");
    lab.kubeadm(&format!("stacked {V3_5}"));
    use_configuration(&cluster, &keys, &node1.read(&keys));
    cluster.lab.run("restore etcd.db.age --identity key.txt --from-other-cluster --yes").succeeds();
    cluster.lab.run("apply").succeeds();

    cluster.assert_healthy();
    for server in cluster.api_servers() {
        server.host.write("/root/old.conf", &old_login);
        assert_eq!(
            server.kubectl("--kubeconfig /root/old.conf get secret kept -o jsonpath={.data.word}"),
            "c3dvcmRmaXNo"
        );
    }
    cluster.lab.run("status").succeeds();
}
