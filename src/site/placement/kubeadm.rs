//! Where kubeadm set a member up, its paths, name and addresses are kubeadm's.

use super::{Hosts, checked_folder, checked_path};
use crate::diagnostic::Diagnostic;
use crate::env_file::{self, Environment};
use crate::etcd::settings;
use crate::host::paths::{self, Pair};
use crate::kubernetes::{ADMIN_KUBECONFIG, API_SERVER_MANIFEST, CERTIFICATE_DIRS};
use crate::observe::{Data, HostFacts};
use crate::runtime::static_pod::{ApiServer, StaticPod};
use crate::spec::{CertificatePolicy, Deployment, Host, KINDS, KeyKind, Kind, KubeadmPki, Member, PkiLayout, Spec};
use crate::units::list;

/// Apart from `bin_dir`, where a site may keep an etcdctl of its own.
const PROGRAM_DIR: &str = "/opt/etcdform/bin";

/// Returns what the inventory asks for in vain.
pub(super) fn complete(spec: &mut Spec, hosts: &Hosts, usual: &KubeadmPki) -> Vec<Diagnostic> {
    let is_stacked = spec
        .members()
        .filter_map(|host| hosts.get(&host.name))
        .any(|facts| pod_kind(facts).is_some() && runs_control_plane(facts));
    for host in &mut spec.hosts {
        complete_host(host, hosts.get(&host.name), usual, is_stacked);
    }
    let mut overruled = Vec::new();
    for cluster in &mut spec.clusters {
        let pod_on = |member: &Member| hosts.get(&member.host)?.pod(cluster.kind);
        let usual = cluster.members.iter().find_map(pod_on).and_then(|pod| checked_folder(&pod.storage().data_dir));
        for member in &mut cluster.members {
            match hosts.get(&member.host).zip(pod_on(member)) {
                Some((facts, pod)) => {
                    overruled.extend(complete_member(member, &pod, facts, &facts.definition(cluster.kind).settings));
                }
                None if member.names_data_dir => {}
                None => usual.iter().for_each(|folder| member.data_dir.clone_from(folder)),
            }
        }
    }
    complete_policy(&mut spec.certificates);
    overruled
}

fn pod_kind(facts: &HostFacts) -> Option<&'static Kind> {
    KINDS.iter().find(|kind| facts.pod(kind).is_some())
}

fn runs_control_plane(facts: &HostFacts) -> bool {
    facts.has(ADMIN_KUBECONFIG) || facts.has(API_SERVER_MANIFEST)
}

fn has_unit(facts: &HostFacts) -> bool {
    KINDS.iter().any(|kind| facts.pod(kind).is_none() && facts.defines(kind))
}

/// Where most hosts keep their certificates. `None` unless kubeadm runs the members.
pub(super) fn usual_pki(spec: &Spec, hosts: &Hosts) -> Option<KubeadmPki> {
    let members = || spec.members().filter_map(|host| hosts.get(&host.name));
    let folder = |facts: &HostFacts| {
        CERTIFICATE_DIRS.into_iter().find(|folder| facts.has(&KubeadmPki::under(folder).peer.certificate))
    };
    // A person may have moved every manifest away, as the usual guides to a restore have it.
    let without_manifest = |facts: &&HostFacts| {
        spec.deployment.is_none() && !has_unit(facts) && KINDS.iter().any(|kind| facts.service(kind).data != Data::None)
    };
    let is_named = spec.deployment == Some(Deployment::Kubeadm);
    let found = members().filter(|facts| is_named || without_manifest(facts)).find_map(folder);
    members().find_map(own_pki).or_else(|| found.or(is_named.then_some(CERTIFICATE_DIRS[0])).map(KubeadmPki::under))
}

fn own_pki(facts: &HostFacts) -> Option<KubeadmPki> {
    let settings = facts.definition(pod_kind(facts)?).settings;
    let pair = |stem: &str| {
        let [certificate, key] =
            ["CERT", "KEY"].map(|part| checked_path(settings.get(&format!("ETCD_{stem}{part}_FILE"))?));
        Some(Pair { certificate: certificate?, key: key? })
    };
    let usual = KubeadmPki::around(&checked_path(settings.get("ETCD_TRUSTED_CA_FILE")?)?);
    Some(KubeadmPki { server: pair("").unwrap_or(usual.server), peer: pair("PEER_").unwrap_or(usual.peer), ..usual })
}

/// The CA and the pair that the host's API server names.
fn client_files(facts: &HostFacts) -> Option<(String, Pair)> {
    let manifest = ApiServer::manifest(facts)?;
    let path = |flag: &str| {
        let named = manifest.flag(flag)?;
        checked_path(&manifest.host_path(&named).unwrap_or(named))
    };
    Some((path("etcd-cafile")?, Pair { certificate: path("etcd-certfile")?, key: path("etcd-keyfile")? }))
}

fn complete_host(host: &mut Host, facts: Option<&HostFacts>, usual: &KubeadmPki, is_stacked: bool) {
    let (own, client) = (facts.and_then(own_pki), facts.and_then(client_files));
    if own.is_none() && (facts.is_some_and(has_unit) || host.is_client && !host.is_member && !host.is_control_plane) {
        return;
    }
    let of_client = || client.as_ref().map(|(ca, _)| KubeadmPki::around(ca));
    let mut pki = own.or_else(of_client).unwrap_or_else(|| usual.clone());
    client.into_iter().for_each(|(_, pair)| pki.api_server = pair);
    if host.is_member && facts.map_or(is_stacked, runs_control_plane) {
        (host.is_client, host.is_control_plane) = (true, true);
    }
    // kubeadm's guide to an external cluster leaves the API servers' pair here, to be copied from.
    host.is_client |= facts.is_some_and(|facts| facts.has(&pki.api_server.certificate));
    let layout = &mut host.layout;
    layout.cert_dir = paths::parent(&pki.ca.certificate).to_owned();
    layout.config_dir = paths::parent(&layout.cert_dir).to_owned();
    (layout.bin_dir, layout.owner, layout.cert_group) = (PROGRAM_DIR.into(), "root".into(), "root".into());
    layout.pki = PkiLayout::Kubeadm(Box::new(pki));
}

/// Returns what the inventory asks for in vain.
fn complete_member(member: &mut Member, pod: &StaticPod, facts: &HostFacts, own: &Environment) -> Option<Diagnostic> {
    let storage = pod.storage();
    if !member.names_data_dir
        && let Some(folder) = checked_folder(&storage.data_dir)
    {
        member.data_dir = folder;
    }
    if let Some(folder) = storage.separate_wal.as_deref().and_then(checked_folder) {
        member.settings.extra.entry(settings::WAL_DIR.into()).or_insert(folder);
    }
    if !member.settings.named.contains_key(settings::QUOTA) {
        member.settings.quota_backend_bytes = settings::quota(own);
    }
    member.name = own.get("ETCD_NAME").cloned();
    member.service_user = Some(match facts.files.get(&storage.data_dir) {
        Some(folder) if !pod.manifest().runs_as_root() => folder.owner.clone(),
        _ => "root".to_owned(),
    });

    let urls = ["LISTEN_PEER", "INITIAL_ADVERTISE_PEER", "ADVERTISE_CLIENT"].map(|kind| format!("ETCD_{kind}_URLS"));
    let in_use: Vec<_> =
        urls.iter().filter_map(|name| own.get(name)).flat_map(|urls| env_file::addresses(urls)).collect();
    let is_moving = crate::site::address::moves(own, member, facts).is_some();
    let is_other_host = |named: String| !is_moving && in_use.iter().all(|(host, _)| *host != named);
    let is_other_url =
        |url: &Option<String>| url.as_deref().and_then(env_file::address).is_some_and(|url| !in_use.contains(&url));
    let is_other_port = |port: Option<u16>| port.is_some_and(|port| in_use.iter().all(|(_, own)| *own != port));
    let overruled = [
        (member.listen.map(|address| address.to_string()).is_some_and(is_other_host), "address"),
        (is_other_url(&member.peer_url) || is_other_url(&member.client_url), "URLs"),
        (is_other_port(member.peer_port) || is_other_port(member.client_port), "ports"),
        (member.resources != Default::default(), "resources"),
    ];
    let overruled: Vec<&str> = overruled.into_iter().filter(|(applies, _)| *applies).map(|(_, what)| what).collect();
    (!overruled.is_empty()).then(|| {
        let (host, what) = (&member.host, list(overruled));
        Diagnostic::new(format!(
            "the member on {host} keeps the {what} that kubeadm gave it, although the inventory differs"
        ))
        .hint("correct the inventory, or make the change with kubeadm")
    })
}

/// As kubeadm issues them.
fn complete_policy(policy: &mut CertificatePolicy) {
    if !policy.named.alt_names {
        policy.alt_names.clear();
    }
    if !policy.named.lifetime {
        policy.lifetime_days = 365;
    }
    if !policy.named.key {
        policy.key = KeyKind::Rsa2048;
    }
}
