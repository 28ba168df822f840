//! Faults around the members that kubeadm runs, and in the endpoints that API servers list.

use indexmap::IndexMap;

use super::Case;
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::host::paths;
use crate::kubernetes::kubeadm::version_in;
use crate::kubernetes::{API_SERVER_MANIFEST, MANIFEST_DIR, Manifest};
use crate::observe::{Facts, HostFacts, KubeadmConfig, KubeadmSetup};
use crate::runtime::HostFiles;
use crate::runtime::static_pod::parked;
use crate::site::api_servers::Listing;
use crate::site::kubeadm_config::{self, Occasion};
use crate::site::{ClusterState, Disk, MemberState, Site, cluster_api, kubeadm_pin};
use crate::spec::Spec;
use crate::units::list;
use crate::version::Version;

pub fn absent_manifest(state: &ClusterState, member: &MemberState) -> Finding {
    let (host, path) = (&member.host.name, paths::static_pod_manifest(member.kind));
    if member.disk == Disk::Current {
        let task =
            "move it back if it was moved away; or write it anew with `kubeadm init phase etcd local --config FILE`";
        return Code::ManifestMissing.for_person(format!("{host} has its data, but no {path}"), task);
    }
    let is_stacked = state.members.iter().any(|other| other.host.is_control_plane);
    let join = match is_stacked {
        true => format!("run `kubeadm join --control-plane` on {host}"),
        false => format!(
            "give {host} its certificates, run `kubeadm init phase etcd local --config FILE` there with \
             initial-cluster-state: existing, and then `etcdform apply`"
        ),
    };
    // kubeadm adds no member while one is down.
    let dead = state.unlisted_members.iter().filter(|unlisted| !unlisted.serving).map(|unlisted| unlisted.label());
    let first = member.peer.as_ref().map(|_| host.clone()).into_iter().chain(dead);
    let first: String = first.map(|gone| format!("run `etcdform member remove {gone}`, then ")).collect();
    Code::ManifestMissing.for_person(format!("adding {host} to {} is kubeadm's job", member.kind.name), first + &join)
}

/// Why the kubelet would not stop or start the member as it is told, if it would not.
pub fn kubelet_fault(member: &MemberState, facts: &HostFacts) -> Option<Finding> {
    let (host, pod) = (&member.host.name, facts.pod(member.kind)?);
    if !facts.runs_kubelet {
        let message = format!("the kubelet is not running on {host}, so {} cannot start there", member.kind.name);
        let words = facts.service(member.kind).kubelets_last_words;
        let task = match &words {
            Some(words) if words.contains("swap on is not supported") => {
                "run `swapoff -a` there, and take the swap out of /etc/fstab; the kubelet then starts"
            }
            Some(_) => "correct what it says; `journalctl -u kubelet` there has more",
            None => "start it, or see `journalctl -u kubelet` there",
        };
        let words = words.map(|words| format!("its last words: {words}"));
        return Some(Code::KubeletStopped.for_person(message, task).details(words));
    }
    manifest_copy(host, facts, &paths::static_pod_manifest(member.kind), pod.manifest())
}

/// Another file that defines the same pod as the one at `own`.
pub fn manifest_copy(host: &str, facts: &HostFacts, own: &str, pod: &Manifest) -> Option<Finding> {
    let is_copy = |path: &&str| {
        let manifest = facts.text(path).filter(|_| *path != own && !paths::file_name(path).starts_with('.'));
        manifest.and_then(Manifest::parse).is_some_and(|other| other.name() == pod.name())
    };
    let copy = facts.paths_in(MANIFEST_DIR).into_iter().find(is_copy)?;
    let finding = Code::ManifestCopied.for_person(
        format!("{copy} on {host} defines the same pod as {}", paths::file_name(own)),
        format!("move it out of {MANIFEST_DIR}"),
    );
    Some(finding.detail("the kubelet loads every file there, so it may run either"))
}

/// What is wrong with the endpoints that one host's API server lists.
pub(super) fn endpoints(Case { spec, state, .. }: Case<'_>, host: &str, facts: &HostFacts) -> Option<Finding> {
    let (listing, name) = (Listing::of(host, facts, state)?, state.kind.name);
    let remedy = match spec.manages_api_server_endpoints {
        true => Remedy::apply(),
        false if facts.runs_kubelet && facts.tools.contains("kubectl") => Remedy::command(["endpoints", "--apply"]),
        false => Remedy::person("update kube-apiserver.yaml from `etcdform endpoints --format apiserver`"),
    };
    let (stale, missing) = (listing.stale(), listing.missing());
    if !stale.is_empty() {
        let message =
            format!("the API server on {host} lists endpoints that are not members of {name}: {}", list(stale));
        return Some(Code::StaleEndpoints.finding(message, remedy));
    }
    let is_meant = listing.is_local_only() && !spec.manages_api_server_endpoints;
    (!missing.is_empty() && !is_meant && state.has_member_list).then(|| {
        let message = format!("the API server on {host} does not list the members of {name} on {}", list(missing));
        Code::MissingEndpoints.finding(message, remedy)
    })
}

/// kubeadm's own way, and so a risk and no fault.
pub fn local_endpoints(state: &ClusterState, facts: &Facts) -> Option<Finding> {
    let listings = facts.hosts.iter().filter_map(|(host, facts)| Listing::of(host, facts, state));
    let local: Vec<&str> = listings.filter(|l| l.is_local_only() && !l.missing().is_empty()).map(|l| l.host).collect();
    (!local.is_empty()).then(|| {
        let message = format!("the API servers on {} each list only the member beside them", list(local));
        let finding = Code::MissingEndpoints.finding(message, Remedy::command(["endpoints", "--apply"]));
        finding.detail("whenever a member stops, its API server is unavailable too")
    })
}

pub(super) fn stopped_api_server(host: &str, facts: &HostFacts) -> Option<Finding> {
    let message = format!("a run that was interrupted left the API server on {host} stopped");
    facts.has(&parked(API_SERVER_MANIFEST)).then(|| Code::Unfinished.finding(message, Remedy::apply()))
}

pub(super) fn kubeadm_config(spec: &Spec, facts: &Facts, site: &Site) -> Option<Finding> {
    let KubeadmConfig::Read(setup) = &facts.kubeadm_config else { return None };
    let changes = kubeadm_config::amend(spec, site, &facts.hosts, setup, Occasion::default()).changes;
    (!changes.is_empty() && cluster_api::sign(site, facts).is_none()).then(|| {
        let message = "kubeadm-config differs from what runs, so `kubeadm upgrade` would undo it";
        Code::KubeadmConfigDiffers.finding(message, Remedy::apply()).details(changes)
    })
}

/// A version of etcd for which this kubeadm, or the next, writes a manifest that etcd refuses.
pub fn kubeadm_version(setup: &KubeadmSetup, site: &Site, hosts: &IndexMap<String, HostFacts>) -> Option<Finding> {
    let mut releases = setup.releases();
    let tag = match setup.configuration.etcd_value("imageTag") {
        Some(pinned) => {
            releases.extend(releases.last().map(|newest| newest.next()));
            pinned.to_owned()
        }
        // kubeadm replaces an older etcd with its own, but cannot follow a newer one.
        None if setup.configuration.external_endpoints().is_none() => {
            let running = kubeadm_pin::running(site.clusters.first()?, hosts)?;
            Some(kubeadm_pin::without_digest(&running).to_owned()).filter(|tag| !is_before_3_6(tag))?
        }
        None => return None,
    };
    let release = kubeadm_pin::refused_under(&releases, &tag)?;
    let task = if is_before_3_6(&tag) {
        format!("move etcd to 3.6 with `etcdform upgrade` before you upgrade or join a node with {release}")
    } else if release.with_tag(kubeadm_pin::without_digest(&tag)).is_some_and(|writer| writer.starts()) {
        "take the digest out of imageTag in kubeadm-config, or move etcd to 3.6 with `etcdform downgrade`".to_owned()
    } else {
        format!("move etcd to 3.6 with `etcdform downgrade` before you upgrade or join a node with {release}")
    };
    Some(
        Code::KubeadmVersion.for_person(format!("{release} gives etcd flags that the image {tag} does not know"), task),
    )
}

fn is_before_3_6(tag: &str) -> bool {
    version_in(tag).is_some_and(|version| version < Version::v3(6, 0))
}
