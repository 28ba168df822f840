//! What kubeadm's ConfigMap must say, or its next upgrade or join would undo what the members run with.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::api_servers::{Listing, is_local, leads_to};
use super::{ClusterState, MemberState, Placement, Site, kubeadm_pin};
use crate::env_file::Environment;
use crate::etcd::settings;
use crate::etcd::version_flags::respell;
use crate::kubernetes::kubeadm::{self, Kubeadm, Writer, version_in};
use crate::kubernetes::{ClusterConfiguration, Component, endpoints, kubespray};
use crate::observe::{HostFacts, KubeadmSetup};
use crate::secret::{HIDDEN, Secrets};
use crate::spec::Spec;
use crate::units::list;
use crate::version::Version;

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
    /// It has changed the version, or restored over a ConfigMap that named one.
    pub chose_version: bool,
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
    setup: &KubeadmSetup,
    occasion: Occasion,
) -> Amendment {
    let (current, releases) = (&setup.configuration, setup.releases());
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
        amendment.image(state, hosts, &releases, occasion);
        amendment.data_dir(&pods);
        amendment.settings(&pods, &releases, &spec.secrets);
        if spec.certificates.managed {
            amendment.names(spec);
        }
    }
    if occasion.set_endpoints || spec.manages_api_server_endpoints || !pods.is_empty() {
        site.clusters.iter().for_each(|state| amendment.endpoints(state, hosts));
    }
    amendment
}

/// How a release would write the manifest of members that run this version.
pub fn writer(configuration: &ClusterConfiguration, release: Kubeadm, running: Version) -> Writer {
    let pinned = configuration.etcd_value("imageTag").and_then(|tag| release.with_tag(tag));
    pinned.unwrap_or_else(|| release.without_tag(running))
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
    fn image(
        &mut self,
        state: &ClusterState,
        hosts: &IndexMap<String, HostFacts>,
        releases: &[Kubeadm],
        occasion: Occasion,
    ) {
        let Some(tag) = kubeadm_pin::running(state, hosts) else { return };
        let version = version_in(&tag);
        let is_chosen = occasion.chose_version
            || version.is_some() && version == state.spec.version
            || kubeadm_pin::was_lost_in_restore(state, hosts);
        let is_due = match self.configuration.etcd_value("imageTag") {
            Some(stated) => !kubeadm_pin::is_same(stated, &tag),
            None => is_chosen && kubeadm_pin::refused_under(releases, &tag).is_none(),
        };
        if is_due {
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

    fn settings(&mut self, pods: &[(&MemberState, &HostFacts)], releases: &[Kubeadm], secrets: &Secrets) {
        let Some(version) = shared(pods.iter().map(|(member, _)| member.version)) else { return };
        let stated = self.configuration.settings();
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
            wanted.clone_from(&stated);
        }
        let writers: Vec<Writer> =
            releases.iter().map(|release| writer(&self.configuration, *release, version)).collect();
        let (wanted, unfit) = kubeadm::suit(&writers, &wanted, &stated);
        let releases = list(releases.iter().map(ToString::to_string));
        self.omitted.extend(unfit.iter().map(|name| format!("{name} has no name that etcd accepts under {releases}")));
        let names: BTreeSet<&String> = stated.keys().chain(wanted.keys()).collect();
        for name in names.into_iter().filter(|name| stated.get(*name) != wanted.get(*name)) {
            self.setting(name, wanted.get(name).map(String::as_str), secrets);
        }
    }

    /// A flag that Kubespray has a variable for must not be among the extra ones. Those are one value, so all are given.
    fn flag_for_kubespray(&mut self, flag: &str, shown: Option<&str>, secrets: &Secrets) {
        if let Some(variable) = kubespray::variable_for(flag) {
            self.for_kubespray.extend(shown.map(|shown| (variable.into(), shown.into())));
            return;
        }
        let mut extra = serde_json::Map::new();
        for (flag, value) in self.configuration.flags(Component::Etcd) {
            if kubespray::variable_for(&flag).is_none() {
                let shown = if secrets.hide(&settings::variable(&flag), &value) { HIDDEN } else { &value };
                extra.insert(flag, shown.into());
            }
        }
        self.for_kubespray.insert("etcd_extra_vars".into(), extra.into());
    }

    fn setting(&mut self, name: &str, value: Option<&str>, secrets: &Secrets) {
        let shown = value.map(|value| if secrets.hide(name, value) { HIDDEN } else { value });
        match settings::flag(name) {
            Some(flag) if !self.configuration.variables().contains_key(name) => {
                self.configuration.set_flag(Component::Etcd, &flag, value);
                self.note(&flag, shown);
                self.flag_for_kubespray(&flag, shown, secrets);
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
        let is_same = |stated: &[String], wanted: &[String]| {
            stated.len() == wanted.len() && wanted.iter().all(|url| stated.contains(url))
        };
        let flag = endpoints::flag(state.kind);
        let stated = self.configuration.flags(Component::ApiServer).remove(flag);
        let listed = endpoints::read(state.kind, stated.as_deref().unwrap_or_default());
        let external = if state.kind.api_resource.is_none() { self.configuration.external_endpoints() } else { None };
        // kubeadm may replace every node without etcdform, and only this endpoint then leads anywhere.
        let local = state.local_endpoint().filter(|_| external.is_none());
        if listings.is_empty() || !listings.iter().all(|listing| listing.is_exactly(&wanted)) {
            let is_of_members = listed.iter().any(|url| leads_to(url, &wanted, false));
            if let Some(local) = local.filter(|_| is_of_members && !listed.iter().any(|url| is_local(url))) {
                self.set_endpoints(state, stated.as_deref(), &[vec![local], listed].concat());
            }
            return;
        }
        if external.as_ref().is_some_and(|external| !is_same(external, &wanted)) {
            self.configuration.set_external_endpoints(&wanted);
            self.note("endpoints", Some(&wanted.join(",")));
            self.for_kubespray.insert("etcd_access_addresses".into(), wanted.join(",").into());
        }
        let wanted: Vec<String> = local.filter(|local| !wanted.contains(local)).into_iter().chain(wanted).collect();
        if (external.is_none() || stated.is_some()) && !is_same(&listed, &wanted) {
            self.set_endpoints(state, stated.as_deref(), &wanted);
        }
    }

    fn set_endpoints(&mut self, state: &ClusterState, stated: Option<&str>, wanted: &[String]) {
        let flag = endpoints::flag(state.kind);
        let value = endpoints::with(state.kind, stated.unwrap_or_default(), wanted);
        self.configuration.set_flag(Component::ApiServer, flag, Some(&value));
        self.note(flag, Some(&value));
        if state.kind.api_resource.is_some() {
            let variable = format!("{}access_addresses_semicolon", state.kind.variable_prefix);
            self.for_kubespray.insert(variable, wanted.join(";").into());
        } else {
            self.for_kubespray.entry("kube_kubeadm_apiserver_extra_args".into()).or_default()[flag] = value.into();
        }
    }
}
