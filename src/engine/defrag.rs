//! Compacts, defragments, and ends the NOSPACE alarm.

use super::wait::{Try, poll};
use super::{Failure, SCRIPT_DEADLINE, TRANSFER_DEADLINE, Worker};
use crate::etcd::{self, Id, LARGEST_WRITE};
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

    pub(super) async fn disarm(&self, cluster: &ClusterRef, quota: u64) -> Result<(), Failure> {
        let name = cluster.kind.name;
        poll(self.grace(), async || {
            let live = self.look(cluster).await;
            if let Some(full) = live
                .health
                .reports()
                .map(|report| &report.status)
                .find(|s| s.db_size > quota.saturating_sub(LARGEST_WRITE))
            {
                let (host, size) = (live.label(full.member), bytes(full.db_size));
                return Err(Failure::new(format!(
                    "{name} on {host} still takes {size}, and its quota is {}",
                    bytes(quota)
                ))
                .detail("the alarm stays, since the next write could raise it again")
                .hint(format!(
                    "delete keys, or raise {}quota_backend_bytes and apply; then run `etcdform defrag` again",
                    cluster.kind.variable_prefix
                )));
            }
            Ok(match async { live.serving_client(None).await?.disarm_no_space().await }.await {
                Ok(()) => Try::Done(()),
                Err(error) => Try::Again(Failure::new(format!("the alarm of {name} was not ended")).detail(error)),
            })
        })
        .await
    }
}

fn refused(host: &str, verb: &str, cluster: &ClusterRef, error: &etcd::Error) -> Failure {
    let hint = match error {
        etcd::Error::Denied(_) => "set etcd_auth_user to an etcd user with the root role",
        _ => "see `etcdform status`, and run the command again",
    };
    Failure::new(format!("{host} did not {verb} {}", cluster.kind.name)).detail(error).hint(hint)
}
