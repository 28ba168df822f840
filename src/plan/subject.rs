//! Which installation and which clusters a plan is about. Its digest and a person's consent hold for those alone.

use std::collections::{BTreeMap, BTreeSet};

use super::Given;
use super::draft::Draft;
use crate::digest::sha256;
use crate::etcd::Id;
use crate::host::edit::Edit;
use crate::host::paths::{RECORD, STATE_DIR};
use crate::site::{ClusterState, Disk, Site};
use crate::units::list;

#[derive(Clone, Debug, Default)]
pub struct Subject {
    /// As the members' records name it. `None` for hosts that etcdform has not managed yet.
    pub installation: Option<String>,
    /// By name, for each cluster that the command concerns: its ID, none if it is blank, or several if it is in doubt.
    pub clusters: BTreeMap<&'static str, BTreeSet<Id>>,
    /// Every cluster that a member's host has data of.
    pub(super) held: BTreeSet<Id>,
    /// The installation and the clusters as the plan leaves them. A new one's ID is drawn for each run.
    pub(super) resulting: (String, BTreeSet<Id>),
    /// The hosts on which nothing may run that writes.
    pub foreign: BTreeSet<String>,
    /// By host, the SHA-256 of each record that it may have during the plan, or `None` for no record.
    pub records: BTreeMap<String, BTreeSet<Option<String>>>,
}

impl Subject {
    pub(super) fn found(given: Given<'_>, site: &Site) -> Self {
        let held = |state: &ClusterState| -> BTreeSet<Id> {
            let hosts = state.members.iter().filter_map(|member| given.facts.hosts.get(&member.host.name));
            let stored = hosts.filter_map(|facts| facts.service(state.kind).data.owner()).map(|owner| owner.cluster);
            stored.chain(state.sides.iter().map(|side| side.cluster)).collect()
        };
        let ids = |state: &ClusterState| match state.members.iter().any(|member| member.disk == Disk::Current) {
            true if state.is_split() => state.sides.iter().map(|side| side.cluster).chain([state.lineage.id]).collect(),
            true => BTreeSet::from([state.lineage.id]),
            false => held(state),
        };
        let concerned = site
            .clusters
            .iter()
            .filter(|state| given.request.cluster.as_ref().is_none_or(|name| name == state.kind.name));
        let hosts = given.facts.hosts.iter();
        Self {
            installation: site.recorded.as_ref().map(|recorded| recorded.id.clone()),
            clusters: concerned.map(|state| (state.kind.name, ids(state))).collect(),
            held: site.clusters.iter().flat_map(held).collect(),
            resulting: Default::default(),
            foreign: site.foreign.keys().cloned().collect(),
            records: hosts.map(|(host, facts)| (host.clone(), [facts.text(RECORD).map(sha256)].into())).collect(),
        }
    }

    pub(super) fn completed_by(mut self, draft: &Draft<'_>) -> Self {
        let ids = draft.site.clusters.iter().map(|state| state.lineage.id);
        self.resulting = (draft.site.installation.id.clone(), ids.collect());
        for change in draft.plan.changes() {
            let Some(known) = self.records.get_mut(&change.host) else { continue };
            for edit in change.edits() {
                match edit {
                    Edit::Record(record) => _ = known.insert(Some(sha256(record.to_json()))),
                    Edit::DeleteTree(path) if path == STATE_DIR => _ = known.insert(None),
                    _ => {}
                }
            }
        }
        self
    }

    /// Such as `etcd is cluster 8f3a`, for all that exists already.
    pub fn names(&self) -> Vec<String> {
        let clusters = self.clusters.iter().filter(|(_, ids)| !ids.is_empty());
        let clusters = clusters.map(|(name, ids)| format!("{name} is cluster {}", list(ids.iter().map(Id::to_string))));
        clusters.chain(self.installation.iter().map(|id| format!("the installation is {id}"))).collect()
    }
}
