//! The changes that a restore, a recovery and a defragmentation are made of.

use std::collections::BTreeSet;

use super::{InitialCheck, Launch};
use crate::etcd::{Id, Value};
use crate::host::edit::Edit;
use crate::host::paths::Storage;
use crate::runtime::staging::{Staging, Unpacking};

#[derive(Clone, Debug)]
pub enum Repair {
    /// Uploads the run's snapshot and makes new data from it, while the member may still be serving.
    Unpack {
        staging: Staging,
        unpacking: Unpacking,
        sha256: String,
    },
    /// Reads the locks that clients hold now.
    NoteLocks {
        /// Each member's host and data.
        logs: Vec<(String, Storage)>,
        /// Keys without a lease that decide who may take a lock, and so keep their present values too.
        companions: Vec<Vec<u8>>,
    },
    /// Adds those locks to the staged data on each of these hosts, once every member has stopped.
    CarryLocks(Vec<(String, Staging)>),
    /// Makes `edits`, which keep the member down, and stops it. The survivor of a recovery goes first.
    Halt {
        edits: Vec<Edit>,
        is_survivor: bool,
    },
    /// Makes new data from a copy of the member's own, without the other members.
    Fork(Staging),
    Swap {
        staging: Staging,
        has_data: bool,
        /// By which `abort` finds the old data.
        mark: String,
    },
    /// Undoes a swap. `is_restored` is false where that was interrupted, and has left the member without data.
    PutBack {
        storage: Storage,
        mark: String,
        is_restored: bool,
    },
    /// Deletes what an interrupted run has staged.
    Discard(Storage),
    /// Starts a member on its new data, unless it runs, and waits until it serves.
    Launch {
        launch: Launch,
        db_size: u64,
        /// All of the rebuilt cluster's.
        members: BTreeSet<Id>,
        /// Its data still has another peer URL for it.
        has_moved: bool,
        check: InitialCheck,
    },
    /// Corrects the URL that the cluster has for a member, which goes on running.
    SetPeerUrl {
        member: Id,
        peer_url: String,
    },
    /// Transactions, in this order.
    PutKeys(Vec<Vec<KeyWrite>>),
    /// Drops the cluster's history on every member.
    Compact,
    Defragment {
        member: Id,
        data_dir: String,
        allow_downtime: bool,
    },
    /// Ends the NOSPACE alarm, provided that every member is within this quota.
    Disarm {
        quota: u64,
    },
    /// Ends the CORRUPT alarm, provided that every member serves and they all agree.
    DisarmCorrupt,
}

#[derive(Clone, Debug)]
pub struct KeyWrite {
    pub key: Vec<u8>,
    pub value: Value,
    /// The revision at which the plan saw the key last written, or 0 if it was missing. Any other leaves it alone.
    pub replaces: i64,
    /// Its owners, and a volume's claim. Without them Kubernetes would delete it, so it is not written.
    pub prerequisites: Vec<Prerequisite>,
}

/// An object that must exist, as the one that this value describes.
#[derive(Clone, Debug)]
pub struct Prerequisite {
    pub key: Vec<u8>,
    pub value: Value,
}

impl Repair {
    pub(super) fn action(&self) -> &'static str {
        match self {
            Self::Unpack { .. } => "stage",
            Self::NoteLocks { .. } => "read-locks",
            Self::CarryLocks(_) => "keep-locks",
            Self::Halt { .. } => "stop",
            Self::Fork(_) => "recover",
            Self::Swap { .. } => "replace-data",
            Self::PutBack { .. } => "put-back-data",
            Self::Discard(_) => "unstage",
            Self::Launch { .. } => "launch",
            Self::SetPeerUrl { .. } => "set-peer-url",
            Self::PutKeys(_) => "put-keys",
            Self::Compact => "compact",
            Self::Defragment { .. } => "defragment",
            Self::Disarm { .. } | Self::DisarmCorrupt => "disarm",
        }
    }
}
