//! Bringing a namespace back under the eyes of Kubernetes' own controllers.

use serde_json::json;

use super::fixture::Cluster;
use crate::incident::answers_without_adoption;
use crate::lab::assets::ON_HOST;
use crate::lab::wait_until;

pub fn an_incident_is_answered(cluster: &mut Cluster) {
    answers_without_adoption(&cluster.lab);
}

pub fn a_deleted_namespace_comes_back_and_stays(cluster: &mut Cluster) {
    const UIDS: &str = "get deployments,replicasets,services,secrets,widgets -n shop -o jsonpath={..metadata.uid}";
    let (lab, api) = (&cluster.lab, cluster.api_server(1));
    let create = |object: serde_json::Value| {
        api.host.write("/root/object.json", object.to_string());
        api.kubectl("create --validate=false -f /root/object.json");
    };
    create(
        json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "widgets.example.test"},
        "spec": {"group": "example.test", "scope": "Namespaced", "names": {"plural": "widgets", "kind": "Widget"}, "versions": [
            {"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}]}}),
    );
    wait_until("widgets are served", || api.try_kubectl("get widgets").ok());
    // The cluster's own controller manager runs only what a join needs.
    api.host.start_unit(
        "controllers",
        &format!(
            "{ON_HOST}/tools/kubernetes/bin/kube-controller-manager --kubeconfig /etc/kubernetes/admin.conf --secure-port 0 \
             --leader-elect=false --controllers namespace,garbagecollector,deployment,serviceaccount"
        ),
    );
    for namespace in ["shop", "shop-2"] {
        api.kubectl(&format!("create namespace {namespace}"));
        api.kubectl(&format!("create secret generic word -n {namespace} --from-literal word=old"));
    }
    api.kubectl("create deployment web -n shop --image registry.invalid/none --replicas 0");
    api.kubectl("create service clusterip web -n shop --tcp 80");
    let widget = |name: &str, owner: &str, uid: &str| {
        json!({"apiVersion": "example.test/v1", "kind": "Widget", "metadata": {"name": name, "namespace": "shop",
            "ownerReferences": [{"apiVersion": "apps/v1", "kind": "Deployment", "name": owner, "uid": uid}]}})
    };
    create(widget("owned", "web", &api.kubectl("get deployment web -n shop -o jsonpath={.metadata.uid}")));
    wait_until("the Deployment has its ReplicaSet", || api.kubectl(UIDS).split(' ').count() == 5);
    let uids = api.kubectl(UIDS);

    api.kubectl("delete namespace shop --wait=false");
    wait_until("the namespace is gone", || api.try_kubectl("get namespace shop").mentions("NotFound"));
    api.kubectl("delete secret word -n shop-2");
    api.kubectl("create configmap newer -n shop-2");
    let before =
        lab.run("keys list --namespace shop --json").succeeds().json()["revision_before_deletion"].as_i64().unwrap();
    let restore = |revision: i64| format!("keys restore --namespace shop --at-revision {revision}");
    lab.run(&format!("{} --yes", restore(before + 1))).exits(3).says(&format!("--at-revision {before}"));
    let pids = cluster.pids();
    lab.perform("keys restore --namespace shop --before-deletion").says(&format!("after revision {before}"));

    // Once the collector has deleted a true orphan that came later, it has passed over the restored objects too.
    create(widget("orphan", "none", "00000000-0000-0000-0000-000000000000"));
    wait_until("the orphan is collected", || api.try_kubectl("get widget orphan -n shop").mentions("NotFound"));
    assert_eq!((api.kubectl(UIDS), cluster.pids()), (uids, pids));
    assert_eq!(api.kubectl("get secret word -n shop -o jsonpath={.data.word}"), "b2xk");
    assert_eq!(api.kubectl("get configmaps,secrets -n shop-2 -o name"), "configmap/newer");
    lab.run("usage --top 100").succeeds().says("deployments").says("kube-system");
    api.host.sh("systemctl stop controllers");
}
