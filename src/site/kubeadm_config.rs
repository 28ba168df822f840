//! What kubeadm's ConfigMap must say, or its next upgrade or join would undo what the members run with.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::api_servers::Listing;
use super::{ClusterState, MemberState, Placement, Site};
use crate::env_file::Environment;
use crate::etcd::settings;
use crate::etcd::version_flags::respell;
use crate::kubernetes::{ClusterConfiguration, Component, endpoints};
use crate::observe::HostFacts;
use crate::runtime::static_pod::version_in;
use crate::secret::{HIDDEN, Secrets};
use crate::spec::Spec;

pub struct Amendment {
    pub configuration: ClusterConfiguration,
    /// Each as `name: value`.
    pub changes: Vec<String>,
    /// The same changes, as Kubespray's variables.
    pub for_kubespray: IndexMap<String, serde_json::Value>,
    /// The settings that the ConfigMap cannot hold, and why.
    pub omitted: Vec<String>,
}

/// What the command has done beyond what the inventory says.
#[derive(Clone, Copy, Default)]
pub struct Occasion {
    pub changed_version: bool,
    pub set_endpoints: bool,
}

/// Whether kubeadm could undo something: it runs the members, or etcdform sets its API servers' endpoints.
pub fn matters(placement: &Placement, sets_endpoints: bool) -> bool {
    placement.runs_images() || sets_endpoints || placement.manages_api_server_endpoints
}

/// Only what every member runs with goes in, so a change that is half done changes nothing here.
pub fn amend(
    spec: &Spec,
    site: &Site,
    hosts: &IndexMap<String, HostFacts>,
    current: &ClusterConfiguration,
    occasion: Occasion,
) -> Amendment {
    let mut amendment = Amendment {
        configuration: current.clone(),
        changes: Vec::new(),
        for_kubespray: IndexMap::new(),
        omitted: Vec::new(),
    };
    let Some(state) = site.clusters.first() else { return amendment };
    let observed = state.members.iter().filter_map(|member| Some((member, hosts.get(&member.host.name)?)));
    let pods: Vec<(&MemberState, &HostFacts)> =
        observed.filter(|(member, facts)| facts.pod(member.kind).is_some()).collect();
    if !pods.is_empty() && current.external_endpoints().is_none() {
        amendment.image(state, &pods, occasion);
        amendment.data_dir(&pods);
        amendment.settings(&pods, &spec.secrets);
        if spec.certificates.managed {
            amendment.names(spec);
        }
    }
    if occasion.set_endpoints || spec.manages_api_server_endpoints || !pods.is_empty() {
        site.clusters.iter().for_each(|state| amendment.endpoints(state, hosts));
    }
    amendment
}

/// The value on which all agree.
fn shared<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Option<T> {
    let first = values.next()?;
    values.all(|other| other == first).then_some(first)
}

impl Amendment {
    fn note(&mut self, name: &str, value: Option<&str>) {
        self.changes.push(format!("{name}: {}", value.unwrap_or("removed")));
    }

    /// Without a tag kubeadm follows its own default, which is left to it until someone names a version.
    fn image(&mut self, state: &ClusterState, pods: &[(&MemberState, &HostFacts)], occasion: Occasion) {
        let tag = |(member, facts): &(&MemberState, &HostFacts)| {
            Some(facts.next_manifest(member.kind)?.image_tag()?.to_owned())
        };
        let (Some(Some(tag)), stated) = (shared(pods.iter().map(tag)), self.configuration.etcd_value("imageTag"))
        else {
            return;
        };
        let version = version_in(&tag);
        let is_chosen = occasion.changed_version || version.is_some() && version == state.spec.version;
        if stated.map_or(is_chosen, |stated| stated != tag) {
            self.configuration.set_etcd_value("imageTag", &tag);
            self.note("imageTag", Some(&tag));
            self.for_kubespray.extend(version.map(|version| ("etcd_version".into(), version.to_string().into())));
            self.for_kubespray.insert("etcd_image_tag".into(), tag.into());
        }
    }

    /// After a restore by hand into another folder, kubeadm would bring the old data back.
    fn data_dir(&mut self, pods: &[(&MemberState, &HostFacts)]) {
        let stated = self.configuration.etcd_value("dataDir").unwrap_or("/var/lib/etcd").trim_end_matches('/');
        let folders = pods.iter().map(|(member, _)| &member.spec.data_dir);
        let folder = shared(folders);
        if folder.is_none() {
            self.omitted
                .push(format!("the data directory differs between the members, and kubeadm gives each {stated}"));
        }
        if let Some(folder) = folder.filter(|folder| *folder != stated) {
            self.configuration.set_etcd_value("dataDir", folder);
            self.note("dataDir", Some(folder));
            self.for_kubespray.insert("etcd_data_dir".into(), folder.as_str().into());
        }
    }

    fn settings(&mut self, pods: &[(&MemberState, &HostFacts)], secrets: &Secrets) {
        let Some(version) = shared(pods.iter().map(|(member, _)| member.version)) else { return };
        let flags = self
            .configuration
            .flags(Component::Etcd)
            .into_iter()
            .map(|(flag, value)| (settings::variable(&flag), value));
        let stated: Environment = self.configuration.variables().into_iter().chain(flags).collect();
        let running: Vec<Environment> =
            pods.iter().map(|(member, facts)| respell(version, facts.definition(member.kind).settings)).collect();
        let named = pods.iter().flat_map(|(member, _)| respell(version, member.named_settings()).into_keys());
        let mut wanted = respell(version, stated.clone());
        // A flag that this version still accepts is left as it is spelled.
        let is_accepted = |name: &String| {
            pods.iter().all(|(member, facts)| facts.definition(member.kind).settings.contains_key(name))
        };
        let (usual, is_outdated) =
            (wanted.clone(), stated.keys().any(|name| !wanted.contains_key(name) && !is_accepted(name)));
        let respelled = usual.keys().filter(|name| !stated.contains_key(*name) && is_outdated).cloned();
        for name in named.chain(respelled).collect::<BTreeSet<_>>() {
            match shared(running.iter().map(|own| own.get(&name))) {
                Some(Some(value)) if secrets.is_confidential(&name, value) && usual.get(&name) != Some(value) => {
                    self.omitted.push(format!("{name} may hold a secret, and every node can read the ConfigMap"));
                }
                Some(Some(value)) => drop(wanted.insert(name, value.clone())),
                Some(None) => drop(wanted.remove(&name)),
                None => self.omitted.push(format!("{name} differs between the members")),
            }
        }
        if wanted == usual && !is_outdated {
            return;
        }
        let names: BTreeSet<&String> = stated.keys().chain(wanted.keys()).collect();
        for name in names.into_iter().filter(|name| stated.get(*name) != wanted.get(*name)) {
            self.setting(name, wanted.get(name).map(String::as_str), secrets);
        }
    }

    fn setting(&mut self, name: &str, value: Option<&str>, secrets: &Secrets) {
        let shown = value.map(|value| if secrets.hide(name, value) { HIDDEN } else { value });
        match settings::flag(name) {
            Some(flag) if !self.configuration.variables().contains_key(name) => {
                self.configuration.set_flag(Component::Etcd, &flag, value);
                self.note(&flag, shown);
                if let Some(shown) = shown {
                    let extra = self.for_kubespray.entry("etcd_extra_vars".into()).or_default();
                    extra[flag] = shown.into();
                }
            }
            _ if self.configuration.is_before_v1beta4() => {
                self.omitted.push(format!("{name} is no flag, and kubeadm keeps variables only from 1.31 on"));
            }
            _ => {
                self.configuration.set_variable(name, value);
                self.note(name, shown);
            }
        }
    }

    /// For the certificates of a node that joins.
    fn names(&mut self, spec: &Spec) {
        let policy = &spec.certificates;
        let wanted: Vec<String> =
            policy.alt_names.iter().cloned().chain(policy.alt_ips.iter().map(ToString::to_string)).collect();
        for key in ["serverCertSANs", "peerCertSANs"] {
            let stated = self.configuration.etcd_list(key);
            let lacking: Vec<String> = wanted.iter().filter(|name| !stated.contains(name)).cloned().collect();
            if !lacking.is_empty() {
                let all = [stated, lacking].concat();
                self.configuration.set_etcd_list(key, &all);
                self.note(key, Some(&all.join(",")));
            }
        }
    }

    fn endpoints(&mut self, state: &ClusterState, hosts: &IndexMap<String, HostFacts>) {
        let wanted = state.client_endpoints();
        let listings: Vec<Listing<'_>> =
            hosts.iter().filter_map(|(host, facts)| Listing::of(host, facts, state)).collect();
        let is_stated =
            |stated: &[String]| stated.len() == wanted.len() && wanted.iter().all(|url| stated.contains(url));
        if listings.is_empty() || !listings.iter().all(|listing| listing.is_exactly(&wanted)) {
            return;
        }
        let flag = endpoints::flag(state.kind);
        let stated = self.configuration.flags(Component::ApiServer).remove(flag);
        let external = if state.kind.api_resource.is_none() { self.configuration.external_endpoints() } else { None };
        if external.as_ref().is_some_and(|external| !is_stated(external)) {
            self.configuration.set_external_endpoints(&wanted);
            self.note("endpoints", Some(&wanted.join(",")));
            self.for_kubespray.insert("etcd_access_addresses".into(), wanted.join(",").into());
        }
        let listed = endpoints::read(state.kind, stated.as_deref().unwrap_or_default());
        if (external.is_none() || stated.is_some()) && !is_stated(&listed) {
            let value = endpoints::with(state.kind, stated.as_deref().unwrap_or_default(), &wanted);
            self.configuration.set_flag(Component::ApiServer, flag, Some(&value));
            self.note(flag, Some(&value));
            self.for_kubespray.entry("kube_kubeadm_apiserver_extra_args".into()).or_default()[flag] = value.into();
        }
    }
}
