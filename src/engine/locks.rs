//! Lets clients keep their locks through a restore.
//!
//! The leases are read just before the members stop. A lock may change hands in between, so once all have stopped, their
//! logs are searched for what came after the reading.

use std::collections::BTreeSet;
use std::sync::PoisonError;

use futures::future::try_join_all;

use super::{Event, Failure, Worker};
use crate::diagnostic::Diagnostic;
use crate::etcd::lease::Lease;
use crate::etcd::{self, Stored};
use crate::host::paths::Storage;
use crate::host::wal::restored::untouched;
use crate::keyspace::{shortened, shown};
use crate::observe::{DataFiles, LogMark};
use crate::plan::{Change, ClusterRef};
use crate::runtime::staging::Staging;
use crate::units::list;

pub(super) struct Noted {
    leases: Vec<Lease>,
    companions: Vec<(Vec<u8>, Stored)>,
    /// Each member's host and data, and where its log ended before the leases were read.
    marks: Vec<(String, Storage, LogMark)>,
}

impl Worker<'_> {
    /// It never fails the restore, since a client that loses its lock takes it again.
    pub(super) async fn note_locks(
        &self,
        cluster: &ClusterRef,
        logs: &[(String, Storage)],
        companions: &[Vec<u8>],
    ) -> Result<(), Failure> {
        match self.read_locks(cluster, logs, companions).await {
            Ok(noted) => *self.locks.lock().unwrap_or_else(PoisonError::into_inner) = noted,
            Err(why) => self.warn_of_lost_locks(cluster, &why),
        }
        Ok(())
    }

    async fn read_locks(
        &self,
        cluster: &ClusterRef,
        logs: &[(String, Storage)],
        companions: &[Vec<u8>],
    ) -> Result<Option<Noted>, String> {
        let said = |error: etcd::Error| error.to_string();
        let leader = self.look(cluster).await.serving_client(None).await.map_err(said)?;
        if companions.is_empty() && leader.short_leases().await.map_err(said)?.is_empty() {
            return Ok(None);
        }
        let mark = async |(host, storage): &(String, Storage)| {
            let mark = DataFiles { fleet: self.fleet(), host, storage }.mark_log().await;
            mark.map(|mark| (host.clone(), storage.clone(), mark)).map_err(|why| format!("{host}: {why}"))
        };
        let marks = try_join_all(logs.iter().map(mark)).await?;
        // Once this is applied, so is every entry before the marks.
        leader.append_harmless_entry().await.map_err(said)?;
        let read = async |key: &Vec<u8>| Ok(leader.get(key).await?.map(|stored| (key.clone(), stored)));
        let (leases, companions) =
            tokio::try_join!(leader.short_leases(), try_join_all(companions.iter().map(read))).map_err(said)?;
        Ok(Some(Noted { leases, companions: companions.into_iter().flatten().collect(), marks }))
    }

    pub(super) async fn carry_locks(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        stagings: &[(String, Staging)],
    ) -> Result<(), Failure> {
        let noted = self.locks.lock().unwrap_or_else(PoisonError::into_inner).take();
        let Some(Noted { leases, companions, marks }) = noted else { return Ok(()) };
        let since = async |(host, storage, mark): &(String, Storage, LogMark)| {
            let logged = DataFiles { fleet: self.fleet(), host, storage }.logged_since(mark).await;
            logged.map_err(|why| format!("{host}: {why}"))
        };
        let keys = |leases: &[Lease]| -> BTreeSet<String> {
            leases.iter().flat_map(|lease| &lease.keys).map(|(key, _)| shortened(&shown(key))).collect()
        };
        let read = keys(&leases);
        let (leases, why) = match try_join_all(marks.iter().map(since)).await {
            Ok(logged) => (untouched(leases, &logged.concat()), "they were written as the members stopped".to_owned()),
            Err(why) => (Vec::new(), why),
        };
        let lost: Vec<String> = read.difference(&keys(&leases)).cloned().collect();
        if !lost.is_empty() {
            let message =
                format!("these locks in {} are not kept, and must be taken again: {}", cluster.kind.name, list(lost));
            (self.engine.events)(Event::Warning(&Diagnostic::new(message).detail(why)));
        }
        let add = async |(host, staging): &(String, Staging)| {
            let log = DataFiles { fleet: self.fleet(), host, storage: &staging.staged() }.log().await;
            let amendment = log.map_err(|why| self.unreadable(host, why))?.with_leases(&leases, &companions);
            self.send(host, change, &staging.amend_log(&amendment), &amendment.records).await
        };
        try_join_all(stagings.iter().map(add)).await.map(drop).map_err(|failure| failure.hint("run the command again"))
    }

    fn warn_of_lost_locks(&self, cluster: &ClusterRef, why: &str) {
        let message = format!("the clients of {} lose their locks, and must take them again", cluster.kind.name);
        (self.engine.events)(Event::Warning(&Diagnostic::new(message).detail(why)));
    }
}
