//! One control-plane node, as most people first run Kubernetes.

use super::nobody;
use crate::kubeadm::fixture::{Cluster, MANIFESTS, PKI};
use crate::lab::{V3_5, have, wait_until};

#[test]
#[ignore = "needs root and test hosts"]
fn slips_in_the_manifest_expired_certificates_and_a_new_address_are_named_and_cured() {
    if !have(&["kubeadm", V3_5]) {
        return;
    }
    let mut cluster = Cluster::single();
    let (host, path) = (cluster.lab.host(1), format!("{MANIFESTS}/etcd.yaml"));
    cluster.api_server(1).kubectl("create configmap kept");
    let good = host.read(&path);
    let line = good.lines().position(|line| line == "    - etcd").unwrap() + 2;
    // A kubelet that has no API server takes long over a changed manifest.
    let install = |manifest: &str| {
        host.write(&path, manifest);
        host.reboot();
    };
    let hint_for = |code: &str| cluster.lab.await_finding(code).to_string();

    install(&good.replace("    - etcd\n", "    - etcd\n    - --quota-backend-bytes=8G\n"));
    assert!(hint_for("bad-setting").contains(&format!("write 8589934592 for 8G in line {line} of {path}")));
    host.write(&path, good.replace("    - etcd\n", "    - etcd\n\t- --max-wals=5\n"));
    assert!(hint_for("manifest-invalid").contains(&format!("line {line} of {path} on node1 is indented with a tab")));

    install(&good.replace("--data-dir=/var/lib/etcd", "--data-dir=/var/lib/etcd-restored"));
    let hint = hint_for("data-in-container");
    assert!(hint.contains("--data-dir=/var/lib/etcd in line") && hint.contains("etcdform restore FILE"), "{hint}");
    wait_until("its data is saved", || cluster.lab.run("backup create --out inside.db").ok());

    host.write(&path, &good);
    host.sh(&format!(
        "sed 's/^imageRepository/certificateValidityPeriod: 1s\\n&/' /root/kubeadm.yaml >/root/short.yaml
        kubeadm certs renew all --config /root/short.yaml; test -f {PKI}/apiserver.crt"
    ));
    host.reboot();
    wait_until("etcd runs", || cluster.etcd(1).pid().is_some());
    cluster.lab.run("apply").succeeds().says("kubeadm certs renew all");
    cluster.lab.run("doctor").exits(4).says("kubeadm certs renew all");
    cluster.lab.cure("kubernetes-certificate-expiry", |_| {
        host.sh("kubeadm certs renew all --config /root/kubeadm.yaml");
        host.reboot();
        cluster.api_server(1).wait_until_ready();
    });

    host.sh("printf 'Filename Type Size Used Priority\\n/swap file 1024 0 -2\\n' >/run/swaps; mount --bind /run/swaps /proc/swaps
        sed -i /^failSwapOn/d /var/lib/kubelet/config.yaml; systemctl restart kubelet");
    wait_until("swap is named", || cluster.lab.run("status").mentions("swapoff -a"));
    host.sh("echo 'failSwapOn: false' >>/var/lib/kubelet/config.yaml");

    let new = host.add_address(21);
    host.sh(&format!("ip address del {}/24 dev eth0; ip address replace {new}/24 dev eth0", host.ip));
    let known = std::fs::read_to_string(cluster.lab.known_hosts()).unwrap();
    std::fs::write(cluster.lab.known_hosts(), known.replace(&format!("{},", host.ip), &format!("{new},"))).unwrap();
    host.sh("umount /proc/swaps; systemctl restart kubelet; pkill -KILL -x etcd; pkill -KILL -x kube-apiserver");
    cluster.lab.inventory.set_on(1, "ansible_host", new.to_string()).set_on(1, "ip", new.to_string());
    wait_until("etcd has died of it", || cluster.lab.run("status").mentions("an address that the host lacks"));
    let remedy = cluster.lab.await_finding("address-missing")["remedy"].clone();
    remedy["person"].as_str().map(nobody);
    cluster.lab.run("apply").succeeds();
    let findings = cluster.lab.findings();
    assert!(matches!(&findings[..], [only] if only["code"] == "control-plane-moved"), "{findings:#?}");
    cluster.lab.run("etcdctl -- member list").succeeds().says(&format!("https://{new}:2380"));
    cluster.lab.run("keys list --prefix /registry/configmaps/default/").succeeds().says("kept");
}
