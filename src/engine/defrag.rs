//! Compacts and defragments.

use super::{Failure, SCRIPT_DEADLINE, TRANSFER_DEADLINE, Worker};
use crate::etcd::{self, Id};
use crate::host::shell::DATA;
use crate::plan::{Change, ClusterRef};
use crate::script::call;
use crate::units::bytes;

impl Worker<'_> {
    /// Asks every member in turn, since each answers only for its own database.
    pub(super) async fn compact(&self, cluster: &ClusterRef) -> Result<(), Failure> {
        let live = self.look(cluster).await;
        let serving = || live.health.reports().filter(|report| report.serving).map(|report| &report.status);
        let revision = serving().map(|status| status.revision).max();
        let revision = revision.ok_or_else(|| Failure::new(format!("{} has no quorum", cluster.kind.name)))?;
        for (member, probe) in serving().filter_map(|s| Some((s.member, live.health.probe(s.member)?))) {
            let compacted = async { probe.client(self.fleet()).await?.compact(revision, self.slow_call()).await };
            match compacted.await {
                Err(error) if !error.is_rejection("mvcc: required revision has been compacted") => {
                    return Err(refused(&live.label(member), "compact", cluster, &error));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn slow_call(&self) -> std::time::Duration {
        self.step.timeout.unwrap_or(TRANSFER_DEADLINE)
    }

    pub(super) async fn defragment(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        member: Id,
        data_dir: &str,
    ) -> Result<(), Failure> {
        let (host, kind) = (&change.host, cluster.kind);
        let before = self.expect_member(change, cluster, |report| report.serving).await?;
        if before.member != member {
            return Err(
                Failure::new(format!("{host} now runs another member of {}", kind.name)).hint("run the command again")
            );
        }
        self.require_room(host, data_dir, before.db_size_in_use).await?;
        let defragmented = async { self.fleet().client(kind, host).await?.defragment(self.slow_call()).await };
        defragmented.await.map_err(|error| refused(host, "defragment", cluster, &error))?;
        let after = self.await_serving(change, cluster, before.db_size).await?;
        self.progress(change, &format!("{} became {}", bytes(before.db_size), bytes(after.db_size)));
        Ok(())
    }

    /// etcd writes a second copy of what is in use, and older releases die if that fills the disk.
    async fn require_room(&self, host: &str, data_dir: &str, in_use: u64) -> Result<(), Failure> {
        let script = call!(DATA, "free_bytes", data_dir);
        let needed = in_use.saturating_add(in_use / 10);
        match self.run(host, script, SCRIPT_DEADLINE).await?.trim().parse::<u64>() {
            Ok(free) if free < needed => Err(Failure::new(format!(
                "{data_dir} on {host} has {} free, and defragmenting needs {}",
                bytes(free),
                bytes(needed)
            ))
            .hint("free some space")),
            _ => Ok(()),
        }
    }
}

fn refused(host: &str, verb: &str, cluster: &ClusterRef, error: &etcd::Error) -> Failure {
    let hint = match error {
        etcd::Error::Denied(_) => "set etcd_auth_user to an etcd user with the root role",
        _ => "see `etcdform status`, and run the command again",
    };
    Failure::new(format!("{host} did not {verb} {}", cluster.kind.name)).detail(error).hint(hint)
}
