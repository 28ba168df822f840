//! The facts that only a restore or a recovery needs, which cost too much to gather for every command.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{DataFiles, Facts, Fleet, StoredMembers};
use crate::diagnostic::Diagnostic;
use crate::etcd::store::Contents;
use crate::etcd::{Id, Peer, Stored};
use crate::host::paths::Storage;
use crate::host::wal::Position;
use crate::keyspace::Held;
use crate::keyspace::encryption::Encryption;
use crate::pki::revocation::Serials;
use crate::pki::{Authority, Certificate, Key};
use crate::spec::Spec;
use crate::units::Timestamp;

#[derive(Clone, Debug, Default)]
pub struct Disaster {
    pub snapshot: Option<Offered>,
    pub keys: Option<Arc<OfferedKeys>>,
    /// By cluster and host, for clusters without a quorum. An error says why the data cannot be read.
    pub remains: BTreeMap<(&'static str, String), Result<Remains, String>>,
}

/// A snapshot that has been found and verified.
#[derive(Clone, Debug)]
pub struct Offered {
    /// What finds it again.
    pub name: String,
    pub size: u64,
    pub sha256: String,
    /// The one at its end. A member's own database file has none.
    pub digest: Option<String>,
    pub contents: Contents,
    pub encryption: Arc<Encryption>,
    /// What the cluster held as the run began. For a snapshot without authentication, only whether that is on.
    pub present: Option<Contents>,
    /// The members that the cluster had removed by then.
    pub removed: Vec<Id>,
    pub provenance: Option<Provenance>,
    pub ca: Option<SavedCa>,
    /// As it was made. `None` without the file beside it that says so.
    pub revoked: Option<Serials>,
    /// What went wrong on the way, short of stopping a restore.
    pub warnings: Vec<Diagnostic>,
}

/// The keys that `keys restore` chose, beside what the cluster held when the run began.
#[derive(Clone, Debug, Default)]
pub struct OfferedKeys {
    pub source: String,
    pub revision: i64,
    pub provenance: Option<Provenance>,
    pub keys: BTreeMap<Vec<u8>, (Held, Option<Stored>)>,
    /// Some keys have come back since the preview.
    pub is_partly_back: bool,
    /// Kubernetes was emptying the namespace at that revision.
    pub was_namespace_ending: bool,
    pub revision_before_loss: Option<i64>,
    /// For the namespaces and the custom resources' definitions that the keys need: what the cluster holds.
    pub needed: BTreeMap<String, Option<Stored>>,
    /// Live owners, claims and pods that bear on the keys.
    pub relatives: BTreeMap<Vec<u8>, crate::etcd::Value>,
    /// The encrypted namespaces that Kubernetes was deleting at that revision, and those that it is deleting now.
    pub were_ending: std::collections::BTreeSet<String>,
    pub are_ending: std::collections::BTreeSet<String>,
    pub notes: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
}

/// The CA that was saved with an encrypted backup.
#[derive(Clone, Debug)]
pub struct SavedCa {
    pub certificates: Vec<Certificate>,
    /// Absent if the member that made the backup did not hold the key.
    pub authority: Option<Authority>,
}

impl SavedCa {
    pub fn parse(pem: &str) -> Option<Self> {
        let certificates = Certificate::parse_all(pem);
        let authority = Key::parse(pem).and_then(|key| Authority::find(&certificates, &key));
        (!certificates.is_empty()).then_some(Self { certificates, authority })
    }
}

#[derive(Clone, Debug)]
pub struct Provenance {
    pub cluster: String,
    pub installation: String,
    pub created: Timestamp,
}

/// What a member's files hold. Without a quorum, a member that was restarted answers no questions.
#[derive(Clone, Debug)]
pub struct Remains {
    /// The last entry that its log or its database shows to be committed.
    pub committed: u64,
    /// The last entry that a recovery from it would keep.
    pub last: Position,
    pub member_list: Vec<Peer>,
    /// The members in its last raft snapshot.
    pub earlier_members: Vec<Id>,
    pub size: u64,
}

impl Remains {
    pub async fn read(fleet: &Fleet, host: &str, storage: &Storage) -> Result<Self, String> {
        let files = DataFiles { fleet, host, storage };
        let (StoredMembers { list, applied }, log) = (files.members().await?, files.log().await?);
        log.amendment(applied).map_err(|flaw| flaw.to_string())?;
        let committed = log.committed().max(applied);
        let last = Position { index: log.last().index.max(committed), ..log.last() };
        let (earlier_members, size) = tokio::try_join!(files.members_in_raft_snapshot(), files.size())?;
        Ok(Self { committed, last, member_list: list, earlier_members, size })
    }
}

/// A bootstrap that no record calls finished may still have served. Only a member's log can tell.
pub(super) async fn read_unfinished_bootstraps(fleet: &Fleet, spec: &Spec, facts: &mut Facts) {
    for cluster in &spec.clusters {
        let kind = cluster.kind;
        let records =
            spec.members().filter_map(|host| facts.hosts.get(&host.name)?.record.as_ref()?.clusters.get(kind.name));
        if !records.into_iter().any(|record| record.bootstrap.is_some()) {
            continue;
        }
        for member in &cluster.members {
            if facts.hosts.get(&member.host).is_some_and(|host| host.trace(kind).data.owner().is_some()) {
                let log = DataFiles { fleet, host: &member.host, storage: &Storage::of(member) }.log().await;
                let last = log.ok().map(|log| log.last().index.max(log.committed()));
                facts.update_service(&member.host, kind, |service| service.last_log_entry = last);
            }
        }
    }
}
