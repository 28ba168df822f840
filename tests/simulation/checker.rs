//! What must hold around every change. It looks only at the simulated world, and shares no code with the planner.

use std::collections::BTreeSet;

use etcdform::etcd::Id;
use etcdform::host::edit::Edit;
use etcdform::pki::Certificate;
use etcdform::plan::{Change, ClusterOp, Op};
use etcdform::spec::KINDS;

use crate::world::World;

const CA_FILE: &str = "/etc/ssl/etcd/ssl/ca.pem";

#[derive(Debug, PartialEq, Eq)]
pub enum Violation {
    QuorumLost(String),
    SecondCluster(String),
    SecondCa(String),
    DataDropped(String),
    /// A member came back empty under an ID that had voted.
    ForgottenVotes(String),
    NoConvergence(String),
}

#[derive(Default)]
pub struct Checker {
    /// The clusters that some host has recorded as bootstrapped.
    founded: BTreeSet<(&'static str, Id)>,
    /// The CAs that were on a host while any cluster had data.
    cas: BTreeSet<String>,
    /// How many CAs the user has asked for beyond the first.
    pub rotations: usize,
}

impl Checker {
    pub fn check(&mut self, before: &World, change: &Change, after: &World) -> Result<(), Violation> {
        let what = format!("{}: {:?}", change.host, change.describe());
        let mut during = after.clone();
        if let (Op::Cluster(cluster, op), true) = (&change.op, after.machines.contains_key(&change.host))
            && matches!(op.as_ref(), ClusterOp::Restart(_))
        {
            during.stop(&change.host, cluster.kind);
        }
        if before.rafts.keys().any(|id| before.serves(*id) && !during.serves(*id)) {
            return Err(Violation::QuorumLost(what));
        }
        for kind in &KINDS {
            let (had, has) = (before.owner(&change.host, kind), after.owner(&change.host, kind));
            let purges = change.edits().iter().any(|edit| matches!(edit, Edit::Purge(_)));
            if had != has && had.is_some_and(|had| purges || before.peer(had).is_some()) {
                return Err(Violation::DataDropped(what));
            }
            let had_voted = |owner| before.serves_with(owner);
            if had != has && has.is_some_and(had_voted) {
                return Err(Violation::ForgottenVotes(what));
            }
        }
        self.count_clusters(after).map_err(|()| Violation::SecondCluster(what.clone()))?;
        if !self.founded.is_empty() {
            // Another host may keep the CA of a bootstrap that it left before any member had started.
            let matters =
                |host: &str| host == crate::CLIENT || KINDS.iter().any(|kind| after.owner(host, kind).is_some());
            let machines = after.machines.iter().filter(|(host, _)| matters(host));
            let held = machines.flat_map(|(_, machine)| machine.disk.certificates(CA_FILE));
            self.cas.extend(held.map(|ca| Certificate::fingerprint(&ca)));
        }
        if self.cas.len() > 1 + self.rotations { Err(Violation::SecondCa(what)) } else { Ok(()) }
    }

    fn count_clusters(&mut self, world: &World) -> Result<(), ()> {
        for (id, raft) in world.rafts.iter().filter(|(id, _)| world.serves(**id)) {
            if self.founded.iter().any(|(name, other)| *name == raft.kind.name && other != id) {
                return Err(());
            }
            let client = world.machines[crate::CLIENT].disk.record.as_ref();
            if client
                .is_some_and(|record| record.clusters.get(raft.kind.name).is_some_and(|known| known.id == Some(*id)))
            {
                self.founded.insert((raft.kind.name, *id));
            }
        }
        Ok(())
    }
}

impl World {
    /// Whether this member has already run in a cluster that is serving.
    fn serves_with(&self, owner: etcdform::host::wal::Owner) -> bool {
        self.peer(owner).is_some_and(|peer| peer.has_started()) && self.serves(owner.cluster)
    }
}
