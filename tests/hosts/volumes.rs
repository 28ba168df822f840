//! `keys restore` beside the controllers that delete volumes, with namespaces encrypted at rest.

use serde_json::{Value, json};

use crate::lab::assets::ON_HOST;
use crate::lab::{ApiServer, CERT_DIR, ETCD, Lab, V3_6, have, quote, wait_until};

const DATA: &str = "/tmp/volume/data";
const VOLUME: &str = "/registry/persistentvolumes/disk";

fn start_kubernetes(lab: &Lab) -> ApiServer {
    let host = lab.host(1);
    let provider = json!({"aescbc": {"keys": [{"name": "one", "secret": "A".repeat(43) + "="}]}});
    let encryption = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["namespaces"], "providers": [provider]}]});
    host.write("/root/encryption.json", encryption.to_string());
    let flags = format!(
        "--etcd-servers={} --etcd-cafile={CERT_DIR}/ca.pem --etcd-certfile={CERT_DIR}/admin-node1.pem \
         --etcd-keyfile={CERT_DIR}/admin-node1-key.pem --encryption-provider-config=/root/encryption.json",
        host.member(ETCD).client_url()
    );
    let api = ApiServer::start(&host, &flags);
    let access = json!({"apiVersion": "v1", "kind": "Config", "current-context": "a",
        "clusters": [{"name": "a", "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true}}],
        "users": [{"name": "a", "user": {"token": "lab-token"}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}]});
    host.write("/root/access.json", access.to_string());
    host.start_unit(
        "controllers",
        &format!(
            "{ON_HOST}/tools/kubernetes/bin/kube-controller-manager --kubeconfig /root/access.json --secure-port 0 \
             --leader-elect=false --controllers namespace,garbagecollector,serviceaccount,persistentvolume-binder,\
             pvc-protection,pv-protection"
        ),
    );
    api
}

fn create(api: &ApiServer, object: Value) {
    api.host.write("/root/object.json", object.to_string());
    api.kubectl("create --validate=false -f /root/object.json");
}

fn create_claim(api: &ApiServer, owners: Value) {
    create(
        api,
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim",
            "metadata": {"name": "data", "namespace": "shop", "ownerReferences": owners},
            "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}}),
    );
}

fn create_shop(api: &ApiServer) {
    api.kubectl("create namespace shop");
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "a", "image": "registry.invalid/none"}]}});
    create(
        api,
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db", "namespace": "shop"},
            "spec": {"replicas": 1, "selector": {"matchLabels": {"a": "b"}}, "template": template,
                "persistentVolumeClaimRetentionPolicy": {"whenScaled": "Delete"}}}),
    );
    let uid = api.kubectl("get statefulset db -n shop -o jsonpath={.metadata.uid}");
    create_claim(api, json!([{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": uid}]));
    create(
        api,
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"},
            "spec": {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/tmp/volume"},
                "persistentVolumeReclaimPolicy": "Delete", "claimRef": {"namespace": "shop", "name": "data"}}}),
    );
}

#[test]
#[ignore = "needs root and test hosts"]
fn no_restore_of_keys_has_kubernetes_delete_a_volume() {
    if !have(&["kubernetes"]) {
        return;
    }
    let mut lab = Lab::new(1);
    lab.inventory.set("etcd_events_cluster_enabled", false);
    lab.run("apply").succeeds();
    let (api, host) = (start_kubernetes(&lab), lab.host(1));
    let member = host.member(ETCD);
    host.sh(&format!("mkdir /tmp/volume; echo precious >{DATA}"));
    create_shop(&api);
    let is_bound = || api.kubectl("get pv,pvc -n shop -o jsonpath={..status.phase}") == "Bound Bound";
    wait_until("the claim is bound", || is_bound() && api.try_kubectl("get serviceaccount default -n shop").ok());
    api.kubectl("label namespace shop team=a");
    let whole = member.status().revision;
    let restore = |which: &str| format!("keys restore --at-revision {whole} {which} --yes");
    // The volume goes first, so that Kubernetes has no occasion to reclaim it.
    let lose = || {
        for key in [VOLUME, "/registry/persistentvolumeclaims/shop/data", "/registry/statefulsets/shop/db"] {
            member.etcdctl(&format!("del {key}"));
        }
    };

    lose();
    lab.run(&restore(&format!("--key {VOLUME}"))).exits(3).says("lacks its claim");
    lab.run(&restore("--prefix /registry/persistentvolume")).succeeds().says("garbage collector").says("No changes");
    lab.run(&restore("--namespace shop")).succeeds();
    lab.run(&restore(&format!("--key {VOLUME}"))).succeeds();
    wait_until("the claim is bound again", is_bound);

    // The claim is created anew between the plan and its write, while the snapshot is held up.
    lose();
    let real = format!("/usr/local/bin/etcd-releases/{V3_6}/etcdctl");
    let held_up = format!(
        "#!/bin/sh\n[ $1 != snapshot ] || {{ touch /root/begun; until [ -e /root/go ]; do sleep 0.1; done; }}\nexec {real}.real \"$@\"\n"
    );
    host.sh(&format!("mv {real} {real}.real; printf %s {} >{real}; chmod +x {real}", quote(&held_up)));
    let run = lab.spawn(&restore("--prefix /registry/"));
    wait_until("the snapshot begins", || host.exists("/root/begun"));
    create_claim(&api, json!([]));
    host.sh("touch /root/go");
    run.finish().succeeds().says("created anew meanwhile").says(VOLUME);
    assert!(api.try_kubectl("get pv disk").mentions("NotFound"));

    lose();
    lab.run(&restore("--prefix /registry/")).succeeds();
    wait_until("all is bound after one run", is_bound);
    assert!(host.exists(DATA));

    api.kubectl("scale statefulset db -n shop --replicas 2");
    api.kubectl("run db-1 -n shop --image registry.invalid/none");
    lab.run(&restore("--key /registry/statefulsets/shop/db --overwrite")).exits(3).says("could scale down");

    // A finalizer holds the deletion up. What it does to the data shows that the controllers were at work all along.
    api.kubectl(r#"patch statefulset db -n shop -p '{"metadata": {"finalizers": ["example.test/hold"]}}'"#);
    let marked = api.kubectl("delete --raw /api/v1/namespaces/shop");
    let marked = serde_json::from_str::<Value>(&marked).unwrap()["metadata"]["resourceVersion"].clone();
    let before = marked.as_str().unwrap().parse::<i64>().unwrap() - 1;
    let named = || lab.run("keys list --namespace shop --json").succeeds().json()["revision_before_deletion"].clone();
    wait_until("the data is deleted", || !host.exists(DATA));
    wait_until("the first pass is over", || api.kubectl("get namespace shop -o json").contains("conditions"));
    assert_eq!(named(), before);
    lab.run(&restore("--namespace shop")).exits(3).says("still deleting");
    lab.run(&format!("keys restore --namespace shop --at-revision {} --yes", before + 1))
        .exits(3)
        .says(&format!("--at-revision {before}"));
}
