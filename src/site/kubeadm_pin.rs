//! The image tag in kubeadm's ConfigMap: what it should be, and which releases of kubeadm can run it.

use indexmap::IndexMap;

use super::ClusterState;
use crate::host::paths;
use crate::kubernetes::kubeadm::Kubeadm;
use crate::observe::HostFacts;
use crate::runtime::static_pod;

pub fn without_digest(tag: &str) -> &str {
    tag.split_once('@').map_or(tag, |(tag, _)| tag)
}

/// The tag in every member's manifest, with the digest if they share that too.
pub fn running(state: &ClusterState, hosts: &IndexMap<String, HostFacts>) -> Option<String> {
    let pods = state.members.iter().filter_map(|member| hosts.get(&member.host.name));
    let pods = pods.filter(|facts| facts.pod(state.kind).is_some());
    let tags: Vec<String> =
        pods.map(|facts| facts.next_manifest(state.kind)?.image_tag_and_digest()).collect::<Option<_>>()?;
    let (first, others) = tags.split_first()?;
    if others.iter().all(|other| other == first) {
        return Some(first.clone());
    }
    let bare = without_digest(first);
    others.iter().all(|other| without_digest(other) == bare).then(|| bare.to_owned())
}

/// Whether both name one image. A digest that only one of them has is no difference.
pub fn is_same(one: &str, other: &str) -> bool {
    one == other || without_digest(one) == other || one == without_digest(other)
}

/// The first of these releases whose manifest for the tag etcd would refuse.
pub fn refused_under(releases: &[Kubeadm], tag: &str) -> Option<Kubeadm> {
    releases.iter().copied().find(|release| release.with_tag(tag).is_some_and(|writer| !writer.starts()))
}

/// The ConfigMap is part of the data, so each member's host notes in this file under which cluster ID it named a tag.
pub fn note_path(state: &ClusterState) -> String {
    static_pod::pinned(&paths::static_pod_manifest(state.kind))
}

pub fn note(state: &ClusterState) -> String {
    format!("Written by etcdform: kubeadm-config names etcd's image in cluster {}.\n", state.lineage.id)
}

/// The hosts on which that note is kept.
pub fn keepers(state: &ClusterState) -> impl Iterator<Item = &String> {
    let pods = state.members.iter().filter(|member| member.is_kubeadms() && member.is_established());
    pods.map(|member| &member.host.name)
}

/// Whether only a cluster that this one replaced named a tag. Otherwise a missing one was removed on purpose.
pub fn was_lost_in_restore(state: &ClusterState, hosts: &IndexMap<String, HostFacts>) -> bool {
    let (path, current) = (note_path(state), note(state));
    let notes: Vec<&str> =
        state.members.iter().filter_map(|member| hosts.get(&member.host.name)?.text(&path)).collect();
    !notes.is_empty() && !notes.contains(&current.as_str())
}
