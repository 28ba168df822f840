//! Each changing command beside real API servers that encrypt their Secrets.

use base64::Engine as _;
use serde_json::json;

use super::fixture::{Cluster, MANIFESTS, PKI};
use crate::lab::{V3_5, V3_6, have, wait_until};

/// Restarts every API server with these keys, of which the first is the one that it writes with.
fn use_keys(cluster: &Cluster, keys: &[(&str, &str, u8)]) {
    let provider = |(provider, name, byte): &(&str, &str, u8)| json!({*provider: {"keys": [{"name": name, "secret": base64::engine::general_purpose::STANDARD.encode([*byte; 32])}]}});
    let providers: Vec<_> = keys.iter().map(provider).chain([json!({"identity": {}})]).collect();
    let configuration = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": providers}]});
    let path = format!(
        "{PKI}/at-rest-{}.yaml",
        keys.iter().map(|(_, name, byte)| format!("{name}{byte}")).collect::<String>()
    );
    use_configuration(cluster, &path, &configuration.to_string());
}

pub fn use_configuration(cluster: &Cluster, path: &str, configuration: &str) {
    for server in cluster.api_servers() {
        server.host.write(path, configuration);
        let manifest = format!("{MANIFESTS}/kube-apiserver.yaml");
        let text = server.host.read(&manifest);
        let lines = text.lines().filter(|line| !line.contains("--encryption-provider-config="));
        let with_flag = |line: &str| match line.split_once("--etcd-cafile") {
            Some((start, _)) => format!("{start}--encryption-provider-config={path}\n{line}\n"),
            None => format!("{line}\n"),
        };
        server.host.write(&manifest, lines.map(with_flag).collect::<String>());
    }
    for server in cluster.api_servers() {
        wait_until("the API server has its new keys", || {
            server.host.try_sh(&format!("pgrep -f -- '[-]config={path}'")).ok()
        });
        server.wait_until_ready();
    }
}

/// At once, since exit 0 promises that they are ready.
fn assert_secrets_are_read(cluster: &Cluster, after: &str) {
    for server in cluster.api_servers() {
        let read = server.try_kubectl("get secrets --output 'jsonpath={.items[*].data.a}'");
        assert!(read.ok() && read.mentions("Yg== Yg== Yg=="), "on {} after {after}: {read}", server.host.name);
    }
}

#[test]
#[ignore = "needs root and test hosts"]
fn sweep_of_every_change_beside_api_servers_with_encryption() {
    if !have(&["kubeadm"]) {
        return;
    }
    let cluster = Cluster::stacked();
    cluster.lab.run("apply").succeeds();
    let mut keys = Vec::new();
    for key in [("aescbc", "spring", 1), ("aesgcm", "summer", 2), ("secretbox", "autumn", 3)] {
        keys.insert(0, key);
        use_keys(&cluster, &keys);
        cluster.api_server(1).kubectl(&format!("create secret generic {} --from-literal=a=b", key.1));
    }
    cluster.lab.run("backup create --out saved.db").succeeds();

    // Other secrets under the same names.
    let host = cluster.lab.host(2);
    let (path, secret) = (format!("{PKI}/at-rest-autumn3summer2spring1.yaml"), r#"s/"secret":"A/"secret":"B/g"#);
    host.sh(&format!("sed -i.right '{secret}' {path}"));
    let refused = cluster.lab.run("restore saved.db --yes").exits(3).never_says("node1: ");
    ["spring (aescbc)", "summer (aesgcm)", "autumn (secretbox)"]
        .iter()
        .fold(refused, |said, key| said.says(&format!("{key} is another")));
    host.sh(&format!("mv {path}.right {path}"));

    let (upgrade, downgrade) = (format!("upgrade --to {V3_6}"), format!("downgrade --to {V3_5}"));
    for line in [
        "restart",
        "restore saved.db",
        "endpoints --apply",
        "apply -e etcd_max_wals=7",
        "defrag",
        "member stop node3",
        "member start node3",
        "member replace node3",
        "certs rotate",
        "certs rotate --ca",
        &upgrade,
        &downgrade,
    ] {
        cluster.lab.perform(line);
        assert_secrets_are_read(&cluster, line);
    }
    cluster.api_server(1).kubectl("delete secret spring");
    cluster.lab.perform("keys restore --from saved.db --key /registry/secrets/default/spring");
    assert_secrets_are_read(&cluster, "keys restore");

    cluster.etcd(1).put("/registry/secrets/default/unreadable", "k8s:enc:aescbc:v1:winter:sealed");
    cluster.lab.host(3).sh("pkill -KILL --exact kube-apiserver");
    cluster.lab.run("status").exits(4).says("the API server on node3 is not ready");
}
