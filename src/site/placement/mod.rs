//! Where the members keep their folders, programs and certificates: as the inventory says, else as their hosts show.

mod distribution;
mod kubeadm;
mod others;

use std::collections::BTreeSet;
use std::ops::Deref;

use indexmap::IndexMap;

use crate::diagnostic::Diagnostic;
use crate::etcd::{Peer, Url};
use crate::host::paths::Storage;
use crate::inventory::values;
use crate::observe::{Facts, HostFacts, Probe};
use crate::spec::{Deployment, Host, PkiLayout, Spec};

type Hosts = IndexMap<String, HostFacts>;

/// A copy of the spec, with what the inventory leaves open taken from the hosts. It cannot be changed from outside.
#[derive(Clone, Debug)]
pub struct Placement {
    spec: Spec,
    /// Hosts that have left the inventory and are to be cleared up, as they were before any look.
    former_hosts: Vec<Host>,
    /// What the inventory asks for in vain, because it is kubeadm's to decide.
    pub overruled: Vec<Diagnostic>,
}

/// The hosts keep files where they were not looked for.
pub struct LookAgain(pub Box<Placement>);

/// Starts from the spec each time, so nothing of an earlier look lingers. `hosts` were observed by `looked`.
pub fn resolve(spec: &Spec, looked: &Placement, hosts: &Hosts) -> Result<Placement, LookAgain> {
    let mut found = Placement::of(spec);
    looked.former_hosts.iter().for_each(|host| found.add_former_host(host.clone()));
    match kubeadm::usual_pki(&found, hosts) {
        Some(pki) if !others::rule_out_kubeadm(&found, hosts) => {
            found.overruled = kubeadm::complete(&mut found.spec, hosts, &pki);
        }
        _ => others::complete(&mut found.spec, hosts),
    }
    let places = |spec: &Spec| {
        let members = spec.clusters.iter().flat_map(|cluster| &cluster.members);
        let members =
            members.map(|member| (Storage::of(member), member.service_user.clone(), member.other_unit.clone()));
        (spec.hosts.iter().map(|host| host.layout.clone()).collect::<Vec<_>>(), members.collect::<Vec<_>>())
    };
    if places(&found) == places(looked) { Ok(found) } else { Err(LookAgain(Box::new(found))) }
}

impl Deref for Placement {
    type Target = Spec;

    fn deref(&self) -> &Spec {
        &self.spec
    }
}

impl Placement {
    /// Before any host has been seen.
    pub fn of(spec: &Spec) -> Self {
        Self { spec: spec.clone(), former_hosts: Vec::new(), overruled: Vec::new() }
    }

    pub fn add_former_host(&mut self, host: Host) {
        let host = Host { is_member: false, is_client: false, is_control_plane: false, ..host };
        let host = Host { client_reload_command: None, client_certificates: Vec::new(), ..host };
        self.spec.hosts.push(host.clone());
        self.former_hosts.push(host);
    }

    pub fn with_only(&self, stays: impl Fn(&Host) -> bool) -> Self {
        let mut narrowed = self.clone();
        narrowed.spec.hosts.retain(stays);
        narrowed
    }

    /// Whether any member runs from an image, as kubeadm's do.
    pub fn runs_images(&self) -> bool {
        self.members().any(is_kubeadms)
    }

    /// Whether kubeadm has put members beside API servers.
    pub fn is_stacked(&self) -> bool {
        self.members().any(|host| is_kubeadms(host) && host.is_control_plane)
    }

    /// What `etcd_deployment_type` would have to say of these hosts. `None` for units.
    pub fn deployment_seen(&self, hosts: &Hosts) -> Option<Deployment> {
        let mut formers = hosts.values().flat_map(|facts| facts.services().values()).flat_map(|own| &own.former);
        if self.runs_images() {
            return Some(Deployment::Kubeadm);
        }
        formers.any(|former| former.container.is_some()).then_some(Deployment::Docker)
    }
}

pub(super) fn is_kubeadms(host: &Host) -> bool {
    matches!(host.layout.pki, PkiLayout::Kubeadm(_))
}

/// A path that a host shows must be one that the inventory could have given.
fn checked_path(path: &str) -> Option<String> {
    values::path(path).ok()
}

/// As `checked_path`, for a folder that etcdform gives an owner and a mode.
fn checked_folder(path: &str) -> Option<String> {
    values::own_folder(path).ok()
}

/// The client hosts on which the members know one of their own: by their records, or by a voter's name or address.
pub fn clients_with_members(spec: &Spec, facts: &Facts) -> BTreeSet<String> {
    let records = spec.members().filter_map(|host| facts.hosts.get(&host.name)?.record.as_ref());
    let recorded: BTreeSet<&String> =
        records.flat_map(|record| record.clusters.values()).flat_map(|cluster| cluster.members.keys()).collect();
    let reports = facts.clusters.values().flat_map(|cluster| &cluster.probes).filter_map(Probe::report);
    let voters = reports.flat_map(|report| report.members.iter().flatten()).filter(|peer| !peer.is_learner);
    let places = |peer: &Peer| {
        let urls = peer.peer_urls.iter().filter_map(|url| Url::parse(url)).filter(|url| !url.is_loopback());
        urls.map(|url| url.host).chain([peer.name.clone()]).collect::<Vec<_>>()
    };
    let places: BTreeSet<String> = voters.flat_map(places).collect();
    let is_named = |host: &&Host| {
        let mut names =
            host.addresses.iter().map(ToString::to_string).chain([host.name.clone(), host.ssh.host.clone()]);
        !host.is_member && (recorded.contains(&host.name) || names.any(|name| places.contains(&name)))
    };
    spec.hosts.iter().filter(is_named).map(|host| host.name.clone()).collect()
}
