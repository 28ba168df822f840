//! Completes the spec from what runs, where someone else chose the members' folders, files and settings.

pub mod kept;
mod kubeadm;
mod others;

use indexmap::IndexMap;

use super::HostFacts;
use crate::host::paths::Storage;
use crate::spec::Spec;

/// True if files must now be looked for in other places, so that the hosts have to be observed again.
pub fn complete(spec: &mut Spec, hosts: &IndexMap<String, HostFacts>) -> bool {
    let places = |spec: &Spec| {
        let members = spec.clusters.iter().flat_map(|cluster| &cluster.members);
        let members =
            members.map(|member| (Storage::of(member), member.service_user.clone(), member.other_unit.clone()));
        (spec.hosts.iter().map(|host| host.layout.clone()).collect::<Vec<_>>(), members.collect::<Vec<_>>())
    };
    let before = places(spec);
    if others::rule_out_kubeadm(spec, hosts) || !kubeadm::complete(spec, hosts) {
        others::complete(spec, hosts);
    }
    places(spec) != before
}
