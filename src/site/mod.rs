//! What runs, with the inventory laid over it: which cluster the hosts hold, and where each member stands in it.

pub mod accounts;
mod address;
mod admission;
mod agreement;
pub mod api_servers;
mod clients;
mod cluster;
pub mod cluster_api;
mod evidence;
mod identity;
mod installation;
pub mod kept;
pub mod kubeadm_config;
pub mod kubeadm_pin;
mod management;
mod matching;
mod member;
mod ownership;
mod placement;
pub mod quorum;
mod recognition;
mod records;
pub mod settings;
pub mod slips;
pub mod split;
pub mod tls;
pub mod veto;
mod way_back;

use std::collections::{BTreeMap, BTreeSet};

pub use address::Addresses;
pub use admission::{Admission, Unguarded};
pub use agreement::Agreement;
use cluster::Choice;
pub use cluster::{AbsentMember, ClusterState};
pub use identity::Lifecycle;
pub use installation::{Beginning, Installation};
pub use management::{Management, Pod, run_by_something_else};
pub use member::{Disk, Liveness, MemberState, UnlistedMember, masked, packaged, stopped_unread};
pub use placement::{LookAgain, Placement, clients_with_members, resolve};
pub use recognition::recognise;
pub use records::Records;
pub use tls::{PeerTls, TlsStage};
use veto::{Dispute, Disputed};
pub use way_back::NoWayBack;

use crate::diagnostic::Diagnostic;
use crate::host::record::{MemberAddress, Operation};
use crate::observe::Facts;
use crate::pki::revocation::Serials;
use crate::spec::{Kind, Spec};

#[derive(Clone, Debug)]
pub struct Site {
    /// The one that a change is made for.
    pub installation: Installation,
    /// The one that the members' records name. Blank hosts that start over get another.
    pub recorded: Option<Installation>,
    /// Those that client hosts remember. They can only keep a backup from being restored.
    pub of_clients: BTreeSet<String>,
    /// The hosts that belong to another installation or another cluster, each with why.
    pub foreign: BTreeMap<String, Diagnostic>,
    pub retired_cas: BTreeSet<String>,
    pub revoked: Serials,
    pub operation: Option<Operation>,
    /// In the order of the spec.
    pub clusters: Vec<ClusterState>,
    pub disputes: Vec<Dispute>,
}

impl Site {
    /// For looking at. What does not exist yet has no usable ID.
    pub fn observed(spec: &Spec, facts: &Facts) -> Self {
        Self::new(spec, facts, "", None)
    }

    /// `nonce` becomes the ID of a new installation and the token of a new cluster.
    pub fn new(spec: &Spec, facts: &Facts, nonce: &str, beginning: Option<Beginning<'_>>) -> Self {
        let new_cluster = matches!(beginning, Some(Beginning::Empty));
        let mut clusters: Vec<ClusterState> = Vec::new();
        for cluster in &spec.clusters {
            let state =
                ClusterState::new(spec, cluster, facts, Choice { nonce, new_cluster, sibling: clusters.first() });
            clusters.push(state);
        }
        let members = installation::Members::new(spec, facts, &clusters);
        let (recorded, retired_cas) = (members.installation(), members.retired_cas());
        let operation = members.operation(&retired_cas);
        let installation = match beginning.filter(|beginning| beginning.starts_over(spec, facts, &clusters)) {
            Some(beginning) => beginning.installation(nonce, recorded.as_ref(), spec, facts),
            None => recorded.clone().unwrap_or_else(|| Installation { id: nonce.to_owned(), ..Default::default() }),
        };
        let foreign = ownership::foreign_hosts(spec, facts, &clusters, &installation, recorded.is_some());
        for state in &mut clusters {
            ownership::mark(state, &foreign);
            split::mark(state, spec);
        }
        let disputes = veto::disputes(spec, facts, &clusters, &foreign);
        let of_clients = veto::installations_of_clients(spec, facts);
        let revoked = Serials::new();
        let mut site =
            Self { installation, recorded, of_clients, foreign, retired_cas, revoked, operation, clusters, disputes };
        let is_own_backup = matches!(beginning, Some(Beginning::Backup { is_copy: false, .. }));
        let backup = facts.disaster.snapshot.as_ref().filter(|_| is_own_backup);
        site.learn_admission(spec, facts, backup.and_then(|offered| offered.revoked.as_ref()));
        site
    }

    /// Whether nothing may be written or deleted on this host.
    pub fn is_foreign(&self, host: &str) -> bool {
        self.foreign.contains_key(host)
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
