//! The clients that the members know of without the inventory.

use std::collections::BTreeMap;

use super::Site;
use crate::host::issued::{self, Issued};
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
        let cas: Vec<Certificate> =
            members.iter().flat_map(|(host, own)| own.certificates(&host.layout.ca().certificate)).collect();
        let is_trusted = |ca: &Certificate| !self.retired_cas.contains(&ca.fingerprint());
        let mut all: Vec<Issued> = texts.into_values().filter_map(Issued::parse).collect();
        all.retain(|one| {
            !one.leaf.has_expired(facts.now) && cas.iter().any(|ca| is_trusted(ca) && one.leaf.is_signed_by(ca))
        });
        all.sort_by_key(|one| (one.name.clone(), one.leaf.not_before));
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
