//! What the members' records say about all of a site's clusters, weighed against what the members hold.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use indexmap::IndexSet;

use super::{ClusterState, Disk, Lifecycle};
use crate::host::rebuild::Rebuild;
use crate::host::record::{Descent, Operation, Record, RotationStage};
use crate::observe::{Facts, HostFacts};
use crate::spec::{Host, Spec};

/// One set of hosts that etcdform manages together. Its ID is in each host's record and in each backup's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Installation {
    pub id: String,
    pub descent: Descent,
}

impl Installation {
    /// The IDs of those whose backups it reads, nearest first.
    pub fn with_parents(&self) -> impl Iterator<Item = &str> {
        [&self.id].into_iter().chain(&self.descent.parents).map(String::as_str)
    }

    pub fn reads(&self, id: &str) -> bool {
        self.with_parents().any(|own| own == id)
    }

    /// Whether a host whose record names `id` has passed to this installation.
    pub(super) fn inherits(&self, host: &str, id: &str) -> bool {
        self.descent.hosts.contains(host) && self.descent.replaces.contains(id)
    }
}

/// What blank hosts start over from. They become an installation of their own, because the one that they came from
/// may live on elsewhere, and their backups would push its backups out.
#[derive(Clone, Copy)]
pub enum Beginning<'a> {
    Empty,
    /// `of` is the installation in the backup's name. A copy takes none of that installation's hosts.
    Backup {
        of: Option<&'a str>,
        is_copy: bool,
    },
}

impl Beginning<'_> {
    pub(super) fn starts_over(self, spec: &Spec, facts: &Facts, clusters: &[ClusterState]) -> bool {
        let is_unborn = |state: &ClusterState| {
            matches!(state.lifecycle, Lifecycle::Bootstrapping(_))
                && state.members.iter().all(|member| member.disk != Disk::Current)
        };
        match self {
            Self::Empty => clusters.iter().all(is_unborn),
            // A restore that was begun on blank hosts has given them their ID already.
            Self::Backup { .. } => {
                let is_begun = |state: &ClusterState| matches!(state.records.rebuild, Some(Rebuild::Restore(_)));
                facts.are_members_blank(spec) && !clusters.iter().any(is_begun)
            }
        }
    }

    /// `former` is the one that the members' records name.
    pub(super) fn installation(
        self,
        id: &str,
        former: Option<&Installation>,
        spec: &Spec,
        facts: &Facts,
    ) -> Installation {
        const MOST_PARENTS: usize = 16;
        let record = |host: &Host| facts.hosts.get(&host.name)?.record.as_ref();
        let (source, is_copy) = if let Self::Backup { of, is_copy } = self { (of, is_copy) } else { (None, false) };
        let mut descent = former.map(|former| former.descent.clone()).unwrap_or_default();
        let of_clients = super::veto::installations_of_clients(spec, facts);
        let lost = match (former, source) {
            (Some(former), _) => Some(former.id.as_str()),
            (None, Some(source)) if !is_copy => Some(source),
            // Only the client hosts can tell which installation was lost, and they must agree.
            (None, _) => Some(&of_clients)
                .filter(|all| all.len() == 1)
                .and_then(BTreeSet::first)
                .map(String::as_str)
                .filter(|only| Some(*only) != source),
        };
        if let Some(lost) = lost.filter(|lost| *lost != id) {
            let may_be_its = |host: &&Host| {
                let is_its = record(host).is_some_and(|record| record.installation == lost);
                is_its && !facts.outside.in_use.contains_key(&host.name) || !facts.hosts.contains_key(&host.name)
            };
            descent.hosts.extend(spec.hosts.iter().filter(may_be_its).map(|host| host.name.clone()));
            descent.replaces.extend((!descent.hosts.is_empty()).then(|| lost.to_owned()));
        }
        let parents: IndexSet<&str> =
            source.into_iter().chain(former.iter().flat_map(|own| own.with_parents())).collect();
        descent.parents = match self {
            Self::Empty => Vec::new(),
            Self::Backup { .. } => {
                parents.into_iter().filter(|parent| *parent != id).take(MOST_PARENTS).map(str::to_owned).collect()
            }
        };
        Installation { id: id.to_owned(), descent }
    }
}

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

    /// Whether a host's record can say whose these members are. A host of another site may be listed among them.
    fn speaks_for_them(&self, host: &Host, record: &Record) -> bool {
        let names_theirs = |state: &ClusterState| {
            let id = record.clusters.get(state.kind.name).and_then(|cluster| cluster.id);
            id.is_some_and(|id| id == state.lineage.id || state.records.superseded.contains(&id))
        };
        let is_theirs = match self.hosts.iter().any(|(host, _)| self.has_data(host)) {
            true => self.has_data(host) || self.clusters.iter().any(names_theirs),
            false => !record.is_of_a_client(),
        };
        let is_rebuilding = record.clusters.values().any(|cluster| cluster.rebuild.is_some());
        (is_theirs || is_rebuilding) && !self.facts.outside.in_use.contains_key(&host.name)
    }

    /// The one that most hosts with the clusters' data name, unless those hosts have passed to another.
    pub fn installation(&self) -> Option<Installation> {
        let voices: Vec<_> = self.records().filter(|(host, record)| self.speaks_for_them(host, record)).collect();
        let naming = |id: &String| -> Vec<&Host> {
            voices.iter().filter(|(_, record)| record.installation == *id).map(|(host, _)| *host).collect()
        };
        let with_data = |id: &String| naming(id).into_iter().filter(|host| self.has_data(host)).collect::<Vec<_>>();
        let support = |id: &String| (with_data(id).len(), naming(id).len());
        // A member that was once only a client host has no descent in its record.
        let rank = |record: &&Record| Reverse((support(&record.installation), record.descent != Descent::default()));
        let of = |record: &Record| Installation { id: record.installation.clone(), descent: record.descent.clone() };
        let first = of(voices.iter().map(|(_, record)| *record).min_by_key(rank)?);
        let has_taken_over = |heir: &Installation| {
            heir.descent.replaces.contains(&first.id)
                && with_data(&first.id).iter().all(|host| heir.inherits(&host.name, &first.id))
        };
        let free = self.records().filter(|(host, _)| !self.facts.outside.in_use.contains_key(&host.name));
        Some(free.map(|(_, record)| of(record)).find(has_taken_over).unwrap_or(first))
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
                let local = self.facts.local_ca.as_ref().map(|local| local.certificate.fingerprint());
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
