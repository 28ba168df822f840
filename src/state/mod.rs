//! What runs, with the inventory laid over it: which cluster the hosts hold, and where each member stands in it.

mod address;
mod cluster;
mod identity;
mod matching;
mod member;
pub mod quorum;

use std::collections::{BTreeMap, BTreeSet};

pub use address::Addresses;
use cluster::Choice;
pub use cluster::ClusterState;
pub use identity::{Lifecycle, Records};
pub use member::{Disk, Liveness, MemberState, UnlistedMember};

use crate::facts::Facts;
use crate::host::record::{MemberAddress, Operation, Record};
use crate::spec::Spec;

#[derive(Clone, Debug)]
pub struct SiteState {
    pub installation: String,
    pub retired_cas: BTreeSet<String>,
    pub operation: Option<Operation>,
    /// In the order of the spec.
    pub clusters: Vec<ClusterState>,
}

impl SiteState {
    /// `nonce` becomes the ID of a new installation and the token of a new cluster.
    pub fn new(spec: &Spec, facts: &Facts, nonce: &str, new_cluster: bool) -> Self {
        let stored = |members: bool| {
            let hosts = spec.hosts.iter().filter(move |host| host.is_member == members);
            hosts.filter_map(|host| facts.hosts.get(&host.name)?.record.as_ref())
        };
        let all: Vec<&Record> = stored(true).chain(stored(false)).collect();
        let retired_cas: BTreeSet<String> =
            stored(true).flat_map(|record| record.retired_cas.iter().cloned()).collect();
        let operations = stored(true).filter_map(|record| record.operation.as_ref());
        let operation = operations
            .filter(|operation| !operation.is_outdated(&retired_cas))
            .max_by_key(|operation| operation.progress());

        let mut clusters: Vec<ClusterState> = Vec::new();
        for cluster in &spec.clusters {
            let state =
                ClusterState::new(spec, cluster, facts, Choice { nonce, new_cluster, sibling: clusters.first() });
            clusters.push(state);
        }
        // Under the old ID, an empty cluster's backups would push out those of the cluster that was lost.
        let is_unborn = |state: &ClusterState| {
            matches!(state.lifecycle, Lifecycle::Bootstrapping(_))
                && state.members.iter().all(|member| member.disk != Disk::Current)
        };
        let starts_over = new_cluster && clusters.iter().all(is_unborn);
        Self {
            installation: all.first().filter(|_| !starts_over).map_or(nonce, |record| &record.installation).to_owned(),
            operation: operation.cloned(),
            retired_cas,
            clusters,
        }
    }

    pub fn is_rotating_ca(&self) -> bool {
        matches!(self.operation, Some(Operation::RotateCa(_)))
    }

    /// Hosts outside the spec that hold, or lately held, a member, by name.
    pub fn former_hosts(&self, spec: &Spec) -> BTreeMap<String, MemberAddress> {
        let remembered = self.clusters.iter().flat_map(|state| state.records.members.clone());
        remembered.filter(|(host, _)| spec.host(host).is_none()).collect()
    }
}
