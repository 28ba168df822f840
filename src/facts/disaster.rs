//! The facts that only a restore or a recovery needs, which cost too much to gather for every command.

use crate::etcd::Stored;
use crate::etcd::store::Contents;
use crate::keyspace::Held;
use crate::pki::{Authority, Certificate, Key};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, BufReader};

use super::{Facts, Fleet, HOST_DEADLINE};
use crate::diagnostic::Diagnostic;
use crate::etcd::bolt::{self, Header};
use crate::etcd::{Id, Peer};
use crate::host::member_list;
use crate::host::paths::Storage;
use crate::host::shell::DATA;
use crate::host::wal::{self, Mark};
use crate::script::{Script, call};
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
    pub provenance: Option<Provenance>,
    pub ca: Option<SavedCa>,
    /// What went wrong on the way, short of stopping a restore.
    pub warnings: Vec<Diagnostic>,
}

/// The keys that `keys restore` chose, beside what the cluster held when the run began.
#[derive(Clone, Debug)]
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
#[derive(Clone, Debug, Default)]
pub struct Remains {
    /// The last entry that its log records as committed.
    pub committed: u64,
    /// The last entry in its log.
    pub logged: u64,
    /// As its database lists them. Before 3.6 that list misses some promotions, and in 3.4 a restore.
    pub member_list: Vec<Peer>,
    /// The members in its last raft snapshot, which is where 3.4 keeps those of a restore.
    pub earlier_members: Vec<Id>,
    pub size: u64,
}

impl Remains {
    pub async fn read(fleet: &Fleet, host: &str, storage: &Storage) -> Result<Self, String> {
        let files = Files { fleet, host, storage };
        let member_list = files.member_list().await?;
        let (committed, logged) = files.log().await?;
        let used = files.run(&call!(DATA, "used_bytes", storage.member_dir(), storage.wal_dir())).await?;
        let size = String::from_utf8_lossy(&used).split('\t').next().and_then(|n| n.parse().ok());
        let last = files.run(&call!(DATA, "read_raft_snapshot", storage.member_dir())).await?;
        let earlier_members = member_list::in_raft_snapshot(&last);
        Ok(Self { committed, logged, member_list, earlier_members, size: size.unwrap_or(0) })
    }
}

/// A bootstrap that no record calls finished may still have served. Only a member's log can tell.
pub(super) async fn read_unfinished_bootstraps(fleet: &Fleet, spec: &Spec, facts: &mut Facts) {
    for cluster in &spec.clusters {
        let kind = cluster.kind;
        let records =
            spec.members().filter_map(|host| facts.hosts.get(&host.name)?.record.as_ref()?.clusters.get(kind.name));
        let is_begun = records.into_iter().any(|record| record.bootstrap.is_some());
        for member in cluster.members.iter().filter(|_| is_begun) {
            let service = facts.hosts.get_mut(&member.host).and_then(|host| host.services.get_mut(kind.name));
            if let Some(service) = service.filter(|service| service.data.owner().is_some()) {
                let storage = Storage::of(member);
                let reach = Files { fleet, host: &member.host, storage: &storage }.log().await;
                service.last_log_entry = reach.ok().map(|(_, logged)| logged);
            }
        }
    }
}

pub(super) async fn database_revision(fleet: &Fleet, host: &str, storage: &Storage) -> Option<i64> {
    let files = Files { fleet, host, storage };
    let header = Header::newer(&files.part(0..Header::BYTES_OF_BOTH).await.ok()?)?;
    bolt::revision(&header, &|range| Box::pin(files.part(range))).await.ok()?
}

pub(super) struct Files<'a> {
    pub fleet: &'a Fleet,
    pub host: &'a str,
    pub storage: &'a Storage,
}

const DAMAGED: &str = "its database is damaged";

impl Files<'_> {
    async fn run(&self, script: &Script) -> Result<Vec<u8>, String> {
        self.fleet.run(self.host, script, HOST_DEADLINE).await.map_err(|error| error.diagnostic.message)
    }

    pub async fn part(&self, range: Range<u64>) -> Result<Vec<u8>, Diagnostic> {
        let script = call!(DATA, "read_database", self.storage.member_dir(), range.start, range.end - range.start);
        self.run(&script).await.map_err(Diagnostic::new)
    }

    async fn member_list(&self) -> Result<Vec<Peer>, String> {
        let head = self.part(0..Header::BYTES_OF_BOTH).await.map_err(|problem| problem.message)?;
        let header = Header::newer(&head).ok_or(DAMAGED)?;
        let stored = bolt::values(&header, &|range| Box::pin(self.part(range)), b"members").await;
        let stored = stored.map_err(|problem| problem.message)?.ok_or(DAMAGED)?;
        Ok(stored.iter().map(|value| member_list::peer(value)).collect::<Option<_>>().ok_or(DAMAGED)?)
    }

    /// Each log file opens with the state so far, so the last one is enough.
    async fn log(&self) -> Result<(u64, u64), String> {
        let script = call!(DATA, "read_log", self.storage.wal_dir());
        let mut process = self.fleet.spawn(self.host, &script).await.map_err(|error| error.diagnostic.message)?;
        const LOG_DEADLINE: Duration = Duration::from_secs(600);
        let reached = tokio::time::timeout(LOG_DEADLINE, reach(BufReader::new(&mut process.stdout))).await;
        Ok(reached.map_err(|_| "its log took too long to read")?.ok_or("its log cannot be read")?)
    }
}

/// The last committed entry and the last entry. A torn record ends the log, as it does for etcd.
async fn reach(mut log: impl AsyncRead + Unpin) -> Option<(u64, u64)> {
    const LONGEST_RECORD: usize = 64 << 20;
    let (mut committed, mut logged) = (None, 0);
    let (mut header, mut frame) = ([0; 8], Vec::new());
    while log.read_exact(&mut header).await.is_ok() {
        let Some((length, padding)) = wal::frame(header).filter(|(length, _)| (1..LONGEST_RECORD).contains(length))
        else {
            break;
        };
        frame.resize(length + padding, 0);
        if log.read_exact(&mut frame).await.is_err() {
            break;
        }
        match frame.get(..length).and_then(wal::mark) {
            Some(Mark::Committed(index)) => committed = Some(index),
            Some(Mark::Entry(index)) => logged = index,
            Some(Mark::Other) => {}
            None => break,
        }
    }
    committed.map(|committed| (committed, logged.max(committed)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_log_reaches_as_far_as_its_last_whole_records() {
        let record = |kind: u8, index: u8| [6, 0, 0, 0, 0, 0, 0, 0x82, 0x08, kind, 0x1a, 2, 0x18, index, 0, 0];
        let log = [record(2, 5), record(3, 5), record(2, 6), record(2, 7), record(3, 6), [0; 16]].concat();
        assert_eq!(reach(&log[..]).await, Some((6, 7)));
        assert_eq!(reach(&log[..75]).await, Some((5, 7)));
        assert_eq!(reach(&log[..20]).await, None);
        crate::fuzz::bytes(&[&log], |log| futures::executor::block_on(reach(log)).is_some());
    }
}
