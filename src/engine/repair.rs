//! Replaces a member's data with what a snapshot or its own log holds.

use super::start::with_log;
use super::{Failure, SCRIPT_DEADLINE, TRANSFER_DEADLINE, Worker};
use crate::diagnostic::Diagnostic;
use crate::etcd::Id;
use crate::host::wal::restored::Opening;
use crate::observe::{DataFiles, FleetError};
use crate::plan::{Change, ClusterRef, Repair};
use crate::runtime::batch;
use crate::runtime::staging::{Staging, Unpacking, discard, put_back};
use crate::script::Script;

impl Worker<'_> {
    pub(super) async fn repair(&self, change: &Change, cluster: &ClusterRef, repair: &Repair) -> Result<(), Failure> {
        let host = &change.host;
        match repair {
            Repair::Unpack { staging, unpacking, sha256 } => self.unpack(change, staging, unpacking, sha256).await,
            Repair::Halt { edits, is_survivor: true } => self.stop(change, cluster, edits).await,
            Repair::Halt { edits, is_survivor: false } => {
                self.run(host, batch::script(edits) + self.kill_script(host, cluster), SCRIPT_DEADLINE).await.map(drop)
            }
            Repair::NoteLocks { logs, companions } => self.note_locks(cluster, logs, companions).await,
            Repair::CarryLocks(stagings) => self.carry_locks(change, cluster, stagings).await,
            Repair::Fork(staging) => self.fork(change, staging).await,
            Repair::Swap { staging, mark, .. } => self.run(host, staging.swap(mark), SCRIPT_DEADLINE).await.map(drop),
            Repair::PutBack { storage, mark, is_restored } => {
                let script = cluster.runtime.require_stopped() + put_back(cluster.kind, storage, mark, *is_restored);
                self.run(host, script, SCRIPT_DEADLINE).await.map(drop)
            }
            Repair::Discard(storage) => self.run(host, discard(cluster.kind, storage), SCRIPT_DEADLINE).await.map(drop),
            Repair::Launch { launch, db_size, has_moved, check, .. } => {
                self.launch_together(change, cluster, launch, check, *db_size).await?;
                let member = self.await_rebuilt(change, cluster, *db_size).await?;
                if *has_moved { self.readdress(cluster, member, &launch.peer_url).await } else { Ok(()) }
            }
            Repair::SetPeerUrl { member, peer_url } => self.readdress(cluster, *member, peer_url).await,
            Repair::PutKeys(writes) => self.put_keys(change, cluster, writes).await,
            Repair::Compact => self.compact(cluster).await,
            Repair::Defragment { member, data_dir, .. } => self.defragment(change, cluster, *member, data_dir).await,
            Repair::Disarm { quota } => self.disarm_no_space(cluster, *quota).await,
            Repair::DisarmCorrupt => self.disarm_corrupt(cluster).await,
        }
    }

    async fn unpack(
        &self,
        change: &Change,
        staging: &Staging,
        unpacking: &Unpacking,
        sha256: &str,
    ) -> Result<(), Failure> {
        let (host, deadline) = (&change.host, self.step.timeout.unwrap_or(TRANSFER_DEADLINE));
        let staged = async {
            let file = self.engine.restoring.ok_or_else(|| Failure::new("no snapshot was named"))?;
            self.upload_to(host, change, &staging.receive(), (file.reader(), file.size()), |_| Ok(())).await?;
            self.progress(change, "uploaded");
            let mut script = staging.unpack(unpacking, sha256);
            if unpacking.opening != Opening::default() {
                self.run(host, std::mem::take(&mut script), deadline).await?;
                self.open_log(change, staging, &unpacking.opening).await?;
            }
            self.run(host, script + staging.finish(unpacking), deadline).await
        };
        let Err(failure) = staged.await else { return Ok(()) };
        let failure = self.discard_staged(host, staging, failure).await;
        Err(failure.within("the snapshot could not be restored, and no member was stopped for it"))
    }

    /// After a step has failed. What its other lanes staged is as large as the database, and a new run starts afresh.
    pub(super) async fn discard_unpacked(&self) {
        let changes = self.step.changes();
        let clear = changes.iter().filter_map(|change| match change.repair()? {
            Repair::Unpack { staging, .. } => Some(self.run(&change.host, staging.clear(), SCRIPT_DEADLINE)),
            _ => None,
        });
        futures::future::join_all(clear).await;
    }

    async fn fork(&self, change: &Change, staging: &Staging) -> Result<(), Failure> {
        let (host, deadline) = (&change.host, self.step.timeout.unwrap_or(TRANSFER_DEADLINE));
        let forked = async {
            self.run(host, staging.copy(), deadline).await?;
            // The member may have logged more between the plan and its stop.
            let copy = DataFiles { fleet: self.fleet(), host, storage: &staging.staged() };
            let read = tokio::try_join!(copy.members(), copy.log());
            let amendment =
                read.and_then(|(stored, log)| log.amendment(stored.applied).map_err(|flaw| flaw.to_string()));
            let amendment = amendment.map_err(|why| self.unreadable(host, why))?;
            self.send(host, change, &staging.amend_log(&amendment), &amendment.records).await?;
            self.run(host, staging.fork(amendment.fills_a_gap), deadline).await
        };
        let Err(failure) = forked.await else { return Ok(()) };
        let restore = staging.kind.restore_command();
        Err(self
            .discard_staged(host, staging, failure)
            .await
            .within(&format!("{} could not be recovered from {host}, whose data is as it was", staging.kind.name))
            .hint(format!("add {host} to --lost to use another survivor, or run `{restore}` with a backup")))
    }

    async fn open_log(&self, change: &Change, staging: &Staging, opening: &Opening) -> Result<(), Failure> {
        let host = &change.host;
        let (staged, unreadable) = (staging.staged(), |why| self.unreadable(host, why));
        let files = DataFiles { fleet: self.fleet(), host, storage: &staged };
        let (log, raft_snapshot) = tokio::try_join!(files.log(), files.raft_snapshot()).map_err(unreadable)?;
        let (amendment, moved) = log.opened(opening, &raft_snapshot).map_err(|flaw| unreadable(flaw.to_string()))?;
        if let Some((file, index)) = moved.zip(opening.index) {
            let place = files.place_of_applied().await.map_err(unreadable)?;
            self.send(host, change, &staging.patch_database(place), &index.to_be_bytes()).await?;
            self.send(host, change, &staging.add_raft_snapshot(&file.name), &file.bytes).await?;
        }
        self.send(host, change, &staging.amend_log(&amendment), &amendment.records).await
    }

    pub(super) async fn send(&self, host: &str, change: &Change, script: &Script, bytes: &[u8]) -> Result<(), Failure> {
        self.upload_to(host, change, script, (bytes, bytes.len() as u64), |_| Ok(())).await.map(drop)
    }

    pub(super) fn unreadable(&self, host: &str, why: String) -> Failure {
        let link_lost = self.fleet().needs_dialling(host);
        Failure::on(host, FleetError { link_lost, diagnostic: Diagnostic::new(why) })
    }

    /// What was staged may be what fills the disk.
    async fn discard_staged(&self, host: &str, staging: &Staging, failure: Failure) -> Failure {
        match self.run(host, staging.clear(), SCRIPT_DEADLINE).await {
            Ok(_) => failure,
            Err(_) => failure.detail(format!("{} was left behind", staging.storage.staging_dir())),
        }
    }

    async fn await_rebuilt(&self, change: &Change, cluster: &ClusterRef, db_size: u64) -> Result<Id, Failure> {
        let host = &change.host;
        match self.await_serving(change, cluster, db_size).await {
            Ok(status) => Ok(status.member),
            Err(failure) => Err(with_log(self.fleet(), host, cluster, failure)
                .await
                .hint("mend the cause, and run the command again")),
        }
    }
}
