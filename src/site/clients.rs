//! The clients that the members know of without the inventory.

use std::collections::{BTreeMap, BTreeSet};

use super::Site;
use crate::host::issued::{self, Issued};
use crate::host::paths::Role;
use crate::observe::{Facts, HostFacts};
use crate::pki::Certificate;
use crate::spec::{Host, Spec};

impl Site {
    fn own_members<'a>(&self, spec: &'a Spec, facts: &'a Facts) -> Vec<(&'a Host, &'a HostFacts)> {
        let own = spec.members().filter(|host| !self.is_foreign(&host.name));
        own.filter_map(|host| Some((host, facts.hosts.get(&host.name)?))).collect()
    }

    /// Those of `issued` that still open the clusters, and that nothing renews.
    pub fn issued_outside(&self, spec: &Spec, facts: &Facts) -> Vec<Issued> {
        let mut all = self.issued(spec, facts);
        all.retain(|one| one.host.is_none() && !self.revoked.contains(&one.leaf.serial));
        all
    }

    /// The certificates on record that are valid unless they were revoked, by name and then by age.
    pub fn issued(&self, spec: &Spec, facts: &Facts) -> Vec<Issued> {
        let members = self.own_members(spec, facts);
        let files = members.iter().flat_map(|(_, own)| own.files.keys().map(move |path| (path, own)));
        let texts: BTreeMap<&String, &str> = files
            .filter(|(path, _)| path.starts_with(issued::PATH_START))
            .filter_map(|(path, own)| Some((path, own.text(path)?)))
            .collect();
        if texts.is_empty() {
            return Vec::new();
        }
        let mut all = self.still_valid(spec, facts, texts.into_values().filter_map(Issued::parse).collect());
        all.sort_by_key(|one| (one.name.clone(), one.leaf.not_before));
        all
    }

    /// Those of `issued`, and any others that these hosts hold. The members that had their record may be lost.
    pub fn issued_or_held<'a>(&self, spec: &Spec, facts: &Facts, hosts: impl Iterator<Item = &'a Host>) -> Vec<Issued> {
        let (mut all, mut held) = (self.issued(spec, facts), Vec::<Issued>::new());
        for (host, seen) in hosts.filter_map(|host| Some((host, facts.hosts.get(&host.name)?))) {
            let node = host.is_client.then(|| (None, host.layout.leaf(Role::Node, &host.name)));
            let own = host.client_certificates.iter().map(|one| (Some(&one.name), one.pair()));
            for (name, pair) in node.into_iter().chain(own) {
                let is_new = |leaf: &Certificate| all.iter().chain(&held).all(|one| one.leaf != *leaf);
                let is_new = seen.certificates(&pair.certificate).first().is_some_and(is_new);
                // Certificates are public, so a host must hold the key too, or it could have any other revoked.
                if is_new && let Some(own) = seen.credential(&pair) {
                    held.push(Issued::new(name.unwrap_or(&own.leaf.common_name), Some(&host.name), &own));
                }
            }
        }
        all.extend(self.still_valid(spec, facts, held));
        all
    }

    fn still_valid(&self, spec: &Spec, facts: &Facts, mut all: Vec<Issued>) -> Vec<Issued> {
        if !all.is_empty() {
            let members = self.own_members(spec, facts).into_iter();
            let cas = members.flat_map(|(host, own)| own.certificates(&host.layout.ca().certificate));
            let cas: Vec<Certificate> = cas.filter(|ca| !self.retired_cas.contains(&ca.fingerprint())).collect();
            all.retain(|one| !one.leaf.has_expired(facts.now) && one.leaf.leads_to(&one.chain, &cas));
        }
        all
    }

    /// The certificates on record that only a client host knows to be revoked.
    pub fn forgotten_revocations(&self, spec: &Spec, facts: &Facts) -> Vec<Issued> {
        let own = facts.hosts.iter().filter(|(host, _)| !self.is_foreign(host));
        let records = own.filter_map(|(_, own)| own.record.as_ref());
        let forgotten: BTreeSet<&String> = records.flat_map(|own| own.revoked.difference(&self.revoked)).collect();
        let mut all = if forgotten.is_empty() { Vec::new() } else { self.issued(spec, facts) };
        all.retain(|one| forgotten.contains(&one.leaf.serial));
        all
    }

    /// The hosts that keep the record of issued certificates.
    pub fn record_keepers<'a>(&self, spec: &'a Spec, facts: &'a Facts) -> Vec<&'a String> {
        self.own_members(spec, facts)
            .into_iter()
            .filter(|(_, own)| own.record.is_some())
            .map(|(host, _)| &host.name)
            .collect()
    }
}
