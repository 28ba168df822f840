//! Replaces a member's data with what a snapshot or its own log holds.

use tokio::io::{AsyncWriteExt, BufReader};

use super::{Cause, Failure, SCRIPT_DEADLINE, TRANSFER_DEADLINE, Worker};
use crate::diagnostic::Diagnostic;
use crate::facts::FleetError;
use crate::host::script;
use crate::host::service::{self, State};
use crate::host::staging::{Staging, Unpacking};
use crate::plan::{Change, ClusterRef, Launch, Repair};

impl Worker<'_> {
    pub(super) async fn repair(&self, change: &Change, cluster: &ClusterRef, repair: &Repair) -> Result<(), Failure> {
        match repair {
            Repair::Halt { spare_quorum: true, .. } => self.require_no_quorum(cluster).await?,
            Repair::Defragment { member, allow_downtime, .. } => {
                self.clear_to_stop(change, cluster, *member, *allow_downtime).await?;
            }
            _ => {}
        }
        let work = async {
            match repair {
                Repair::Unpack { staging, unpacking, sha256 } => self.unpack(change, staging, unpacking, sha256).await,
                Repair::Halt { edits, spare_quorum: true } => self.stop(change, cluster, edits).await,
                Repair::Halt { edits, .. } => {
                    let stop = service::or_kill(cluster.kind, &self.stop_script(&change.host, cluster));
                    self.run(&change.host, &(script::batch(edits) + &stop), SCRIPT_DEADLINE).await.map(drop)
                }
                Repair::Fork(staging) => self.fork(&change.host, staging).await,
                Repair::Swap(staging) => self.run(&change.host, &staging.swap(), SCRIPT_DEADLINE).await.map(drop),
                Repair::Launch { launch, db_size } => self.launch_rebuilt(change, cluster, launch, *db_size).await,
                Repair::Compact => self.compact(cluster).await,
                Repair::Defragment { member, data_dir, .. } => {
                    self.defragment(change, cluster, *member, data_dir).await
                }
                Repair::Disarm { quota } => self.disarm(cluster, *quota).await,
            }
        };
        self.announce(std::slice::from_ref(change), work).await
    }

    async fn require_no_quorum(&self, cluster: &ClusterRef) -> Result<(), Failure> {
        if self.look(cluster).await.health.member_list().is_none() {
            return Ok(());
        }
        let message = format!("{} has a quorum again, so it needs no recovery", cluster.kind.name);
        Err(Cause::Refused.because(Diagnostic::new(message).hint("see `etcdform status`")))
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
            let sent = tokio::time::timeout(deadline, self.send_snapshot(host, staging)).await;
            sent.map_err(|_| Failure::new(format!("{host}: the upload did not end")).after(deadline))??;
            self.progress(change, "uploaded");
            self.run(host, &staging.unpack(unpacking, sha256), deadline).await
        };
        let Err(failure) = staged.await else { return Ok(()) };
        let failure = self.discard_staged(host, staging, failure).await;
        Err(failure.within("the snapshot could not be restored, and no member was stopped for it"))
    }

    /// Not under the lock's fence: on a dead link it could wait for the rest of its input, and hold up the next run.
    async fn send_snapshot(&self, host: &str, staging: &Staging) -> Result<(), Failure> {
        let (located, spec) = self.engine.restoring.ok_or_else(|| Failure::new("no snapshot was named"))?;
        let source = located.open(spec, self.fleet()).await.map_err(|problem| Cause::Failed.because(problem))?;
        let mut source = BufReader::with_capacity(256 << 10, source);
        let link = self.fleet().link(host).map_err(|error| Failure::on(host, error))?;
        let script = format!("set -e\n{}", staging.receive());
        let mut process = link.spawn(&script).await.map_err(|error| Failure::on(host, error))?;
        let send =
            async { tokio::io::copy_buf(&mut source, &mut process.stdin).await.and(process.stdin.shutdown().await) };
        let (sent, exit) = tokio::join!(send, process.exit);
        match exit.map_err(|error| Failure::on(host, error))? {
            // If the host stops reading, its own error says why.
            exit if exit.status != 0 => Err(Failure::on(host, FleetError::exited(exit.status, &exit.stderr))),
            _ => sent.map_err(|error| Failure::new(format!("{host}: the upload failed: {error}"))),
        }
    }

    async fn fork(&self, host: &str, staging: &Staging) -> Result<(), Failure> {
        let deadline = self.step.timeout.unwrap_or(TRANSFER_DEADLINE);
        let Err(failure) = self.run(host, &staging.fork(), deadline).await else { return Ok(()) };
        Err(self
            .discard_staged(host, staging, failure)
            .await
            .within(&format!("{} could not be recovered from {host}, whose data is as it was", staging.kind.name))
            .hint(format!("add {host} to --lost to use another survivor, or run `etcdform restore` with a backup")))
    }

    /// What was staged may be what fills the disk.
    async fn discard_staged(&self, host: &str, staging: &Staging, failure: Failure) -> Failure {
        match self.run(host, &staging.clear(), SCRIPT_DEADLINE).await {
            Ok(_) => failure,
            Err(_) => failure.detail(format!("{} was left behind", staging.storage.staging_dir())),
        }
    }

    async fn launch_rebuilt(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        launch: &Launch,
        db_size: u64,
    ) -> Result<(), Failure> {
        let host = &change.host;
        if self.unit_state(host, cluster).await? == State::Down {
            self.launch(change, cluster, launch, None).await?;
        }
        match self.await_serving(host, cluster, self.patience(db_size)).await {
            Ok(_) => Ok(()),
            Err(failure) => {
                Err(self.with_journal(host, cluster, failure).await.hint("mend the cause, and run the command again"))
            }
        }
    }
}
