//! Faults of a control plane that come with those of its etcd, and that only kubeadm can put right.

use crate::diagnostic::finding::{Code, Finding};
use crate::kubernetes::{ADMIN_KUBECONFIG, API_SERVER_MANIFEST, MANIFEST_DIR, kubeadm};
use crate::observe::HostFacts;
use crate::pki::expiry;
use crate::runtime::static_pod::ApiServer;
use crate::spec::Spec;
use crate::units::Timestamp;

pub fn left_to_kubeadm(spec: &Spec, host: &str, facts: &HostFacts, now: Timestamp) -> Vec<Finding> {
    if !facts.has(API_SERVER_MANIFEST) {
        return Vec::new();
    }
    let leaves = kubeadm::control_plane_certificates()
        .filter_map(|path| Some((facts.certificates(&path).into_iter().next()?, path)));
    let expiring = leaves.min_by_key(|(leaf, _)| leaf.not_after).and_then(|(leaf, path)| {
        let message = format!("Kubernetes' own {path} on {host} {}", expiry(&leaf, now, spec.certificates.renew_before_days)?);
        let task = format!(
            "run `kubeadm certs renew all` there; restart the API server, controller manager and scheduler by moving their \
             manifests out of {MANIFEST_DIR} for a moment; and copy {ADMIN_KUBECONFIG} to wherever kubectl reads it"
        );
        Some(Code::KubernetesCertificateExpiry.for_person(message, task))
    });
    let advertised = ApiServer::manifest(facts).and_then(|manifest| manifest.flag("advertise-address")?.parse().ok());
    // An address in front of NAT is not the host's own either, but its certificate then names one that is.
    let is_named = |address: &std::net::IpAddr| {
        let mut leaves = kubeadm::control_plane_certificates().flat_map(|path| facts.certificates(&path));
        leaves.any(|leaf| leaf.covers(&crate::pki::Name::Ip(*address)))
    };
    let is_natted = facts.network.addresses.iter().any(|(_, own)| is_named(own));
    let moved = advertised.filter(|address| !facts.can_bind(*address) && !is_natted).map(|old| {
        let task = "put the new address into kubeadm's configuration; move apiserver.crt, apiserver.key and the .conf files in \
            /etc/kubernetes away; run `kubeadm init phase` with `certs apiserver`, `kubeconfig all`, `control-plane all`, \
            `kubelet-start` and `upload-config all`, each with `--config FILE`; then give the other nodes the new address";
        Code::ControlPlaneMoved.for_person(format!("the API server on {host} is set up for {old}, which the host no longer has"), task)
    });
    moved.into_iter().chain(expiring).collect()
}
