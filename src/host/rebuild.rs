//! What the hosts remember of a restore or a recovery until it is finished.
//!
//! It is kept for each cluster, apart from `Operation`, since a disaster does not wait for a CA rotation to end.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::record::Bootstrap;
use crate::etcd::Id;
use crate::version::Version;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Rebuild {
    Restore(Restoration),
    Recover(Recovery),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restoration {
    /// The command line that finishes it.
    pub again: String,
    pub snapshot: String,
    pub sha256: String,
    #[serde(rename = "founding")]
    pub bootstrap: Bootstrap,
    pub version: Version,
    /// Where the new cluster starts. Each restore's is higher than the last.
    pub revision: i64,
    pub replaces: BTreeSet<Id>,
    /// The snapshot's short leases end before the cluster serves.
    #[serde(default)]
    pub ends_leases: bool,
    /// The log's index starts where the revision does.
    #[serde(default)]
    pub moves_index: bool,
    #[serde(flatten)]
    pub undo: Undo,
    /// The members of the cluster that it replaces and of the snapshot, by which their snapshots are known afterwards.
    #[serde(default)]
    pub former_members: BTreeSet<Id>,
}

/// What `abort` has to know.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Undo {
    /// Ends the name of the data that it sets aside. Without one, that cannot be told from any other.
    pub mark: String,
    /// It began on a split brain, or on data that another restore or recovery had replaced.
    pub is_final: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    /// The command line that finishes it.
    pub again: String,
    pub cluster: Id,
    pub survivor: String,
    pub member: Id,
    pub evicts: BTreeSet<Id>,
    #[serde(flatten)]
    pub undo: Undo,
}

impl Rebuild {
    pub fn noun(&self) -> &'static str {
        match self {
            Self::Restore(_) => "restore",
            Self::Recover(_) => "recovery",
        }
    }

    pub fn again(&self) -> &str {
        match self {
            Self::Restore(Restoration { again, .. }) | Self::Recover(Recovery { again, .. }) => again,
        }
    }

    pub fn undo(&self) -> &Undo {
        match self {
            Self::Restore(Restoration { undo, .. }) | Self::Recover(Recovery { undo, .. }) => undo,
        }
    }

    /// The cluster that it makes, where that has an ID of its own.
    pub fn new_cluster(&self) -> Option<Id> {
        if let Self::Restore(restoration) = self { Some(restoration.bootstrap.cluster_id()) } else { None }
    }

    /// Where hosts disagree, the latest restore counts, and any restore overrides a recovery.
    pub fn precedence(&self) -> i64 {
        match self {
            Self::Restore(restoration) => restoration.revision,
            Self::Recover(_) => 0,
        }
    }
}

/// The hint for work that is not finished.
pub fn ways_out(again: &str, can_be_called_off: bool) -> String {
    let otherwise = if can_be_called_off { ", or call it off with `etcdform abort`" } else { "" };
    format!("finish it with `{again}`{otherwise}")
}
