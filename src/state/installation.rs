//! What the members' records say about all of a site's clusters, weighed against what the members hold.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::{ClusterState, Disk};
use crate::facts::{Facts, HostFacts};
use crate::host::record::{Operation, Record, RotationStage};
use crate::spec::{Host, Spec};

/// The members' hosts that were observed.
pub(super) struct Members<'a> {
    hosts: Vec<(&'a Host, &'a HostFacts)>,
    facts: &'a Facts,
    clusters: &'a [ClusterState],
}

impl<'a> Members<'a> {
    pub fn new(spec: &'a Spec, facts: &'a Facts, clusters: &'a [ClusterState]) -> Self {
        let hosts = spec.members().filter_map(|host| Some((host, facts.hosts.get(&host.name)?)));
        Self { hosts: hosts.collect(), facts, clusters }
    }

    fn records(&self) -> impl Iterator<Item = (&'a Host, &'a Record)> {
        self.hosts.iter().filter_map(|(host, facts)| Some((*host, facts.record.as_ref()?)))
    }

    fn has_data(&self, host: &Host) -> bool {
        self.clusters.iter().filter_map(|state| state.member(&host.name)).any(|member| member.disk == Disk::Current)
    }

    /// The ID that most hosts with the clusters' data have.
    pub fn installation(&self) -> Option<&'a str> {
        let support = |id: &str| {
            let hosts = || self.records().filter(|(_, record)| record.installation == id);
            (hosts().filter(|(host, _)| self.has_data(host)).count(), hosts().count())
        };
        self.records().map(|(_, record)| record.installation.as_str()).min_by_key(|id| Reverse(support(id)))
    }

    /// A CA is not retired while as many members with data go on using it as call it retired.
    pub fn retired_cas(&self) -> BTreeSet<String> {
        let mut retired: BTreeSet<String> = self.records().flat_map(|(_, record)| record.retired_cas.clone()).collect();
        retired.retain(|ca| {
            let (mut claiming, mut using) = (0, 0);
            for (host, facts) in self.hosts.iter().filter(|(host, _)| self.has_data(host)) {
                if facts.record.as_ref().is_some_and(|record| record.retired_cas.contains(ca)) {
                    claiming += 1;
                } else if holds(facts, &host.layout.ca().certificate, ca) {
                    using += 1;
                }
            }
            using == 0 || claiming > using
        });
        retired
    }

    /// Where hosts disagree after an interruption, the one that got furthest is right.
    pub fn operation(&self, retired: &BTreeSet<String>) -> Option<Operation> {
        let begun = self.records().filter_map(|(_, record)| Some((record, record.operation.as_ref()?)));
        let begun: Vec<_> = begun.filter(|(_, operation)| !operation.is_outdated(retired)).collect();
        let is_majority = |operation: &Operation| {
            begun.iter().filter(|(_, other)| other.is_same_as(operation)).count() * 2 > self.records().count()
        };
        let believed =
            begun.iter().filter(|(record, operation)| is_majority(operation) || self.shows(record, operation, retired));
        believed.map(|(_, operation)| *operation).max_by_key(|operation| operation.progress()).cloned()
    }

    /// Whether the members themselves look as if an operation that few of them record were under way.
    fn shows(&self, record: &Record, operation: &Operation, retired: &BTreeSet<String>) -> bool {
        match operation {
            Operation::RotateCa(rotation) => {
                // Every member has the new CA before any record names it, unless it comes from etcd_ca_dir.
                let holding = self.hosts.iter().filter(|(host, facts)| {
                    [host.layout.next_ca(), host.layout.ca()]
                        .iter()
                        .any(|ca| holds(facts, &ca.certificate, &rotation.to))
                });
                let local = self.facts.local_ca.as_ref().map(|local| local.authority.certificate.fingerprint());
                let missed_its_end =
                    rotation.stage < RotationStage::Dropping && !retired.is_subset(&record.retired_cas);
                (holding.count() * 2 > self.hosts.len() || local.as_ref() == Some(&rotation.to)) && !missed_its_end
            }
            Operation::ChangeVersion(_) => self.clusters.iter().any(|state| {
                let versions: BTreeSet<_> = state.members.iter().map(|member| member.version).collect();
                versions.len() > 1 || state.health.reports().any(|report| report.status.downgrading_to.is_some())
            }),
        }
    }
}

fn holds(facts: &HostFacts, path: &str, fingerprint: &str) -> bool {
    facts.certificates(path).iter().any(|ca| ca.fingerprint() == fingerprint)
}
