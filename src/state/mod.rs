//! What runs, with the inventory laid over it: which cluster the hosts hold, and where each member stands in it.

mod address;
mod agreement;
pub mod api_servers;
mod cluster;
mod evidence;
mod identity;
mod installation;
pub mod kubeadm_config;
mod matching;
mod member;
pub mod quorum;
mod records;
pub mod settings;
pub mod tls;
pub mod veto;

use std::collections::{BTreeMap, BTreeSet};

pub use address::Addresses;
pub use agreement::Agreement;
use cluster::Choice;
pub use cluster::ClusterState;
pub use identity::Lifecycle;
pub use member::{Disk, Liveness, MemberState, UnlistedMember, packaged, run_by_something_else};
pub use records::Records;
pub use tls::{PeerTls, TlsStage};
use veto::{Dispute, Disputed};

use crate::facts::Facts;
use crate::host::record::{MemberAddress, Operation};
use crate::spec::{Kind, Spec};

#[derive(Clone, Debug)]
pub struct SiteState {
    pub installation: String,
    pub retired_cas: BTreeSet<String>,
    pub operation: Option<Operation>,
    /// In the order of the spec.
    pub clusters: Vec<ClusterState>,
    pub disputes: Vec<Dispute>,
}

impl SiteState {
    /// `nonce` becomes the ID of a new installation and the token of a new cluster.
    pub fn new(spec: &Spec, facts: &Facts, nonce: &str, new_cluster: bool) -> Self {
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
        let members = installation::Members::new(spec, facts, &clusters);
        let retired_cas = members.retired_cas();
        Self {
            installation: members.installation().filter(|_| !starts_over).unwrap_or(nonce).to_owned(),
            operation: members.operation(&retired_cas),
            disputes: veto::disputes(spec, facts, &clusters),
            retired_cas,
            clusters,
        }
    }

    pub fn cluster(&self, kind: &Kind) -> Option<&ClusterState> {
        self.clusters.iter().find(|state| state.kind == kind)
    }

    pub fn is_disputed(&self, host: &str, about: Disputed) -> bool {
        self.disputes.iter().any(|dispute| dispute.host == host && dispute.about == about)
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
