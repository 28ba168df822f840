//! Ends an alarm, once the members themselves show that its cause is gone.

use super::live::Live;
use super::wait::{Try, poll};
use super::{Failure, Worker};
use crate::diagnostic::finding::Code;
use crate::etcd::{Alarm, LARGEST_WRITE};
use crate::plan::ClusterRef;
use crate::units::bytes;

impl Worker<'_> {
    pub(super) async fn disarm_no_space(&self, cluster: &ClusterRef, quota: u64) -> Result<(), Failure> {
        let (live, name) = (self.look(cluster).await, cluster.kind.name);
        let mut statuses = live.health.reports().map(|report| &report.status);
        if let Some(full) = statuses.find(|status| status.db_size > quota.saturating_sub(LARGEST_WRITE)) {
            let (host, size, variable) = (live.label(full.member), bytes(full.db_size), cluster.kind.variable_prefix);
            let finding = Code::NospaceAlarm.for_person(
                format!("{name} on {host} still takes {size}, and its quota is {}", bytes(quota)),
                format!("raise {variable}quota_backend_bytes and run `etcdform apply`, or delete keys and run `etcdform defrag` again"),
            );
            return Err(finding.detail("the alarm stays, since the next write could raise it again").into());
        }
        self.disarm(cluster, Alarm::NoSpace).await
    }

    pub(super) async fn disarm_corrupt(&self, cluster: &ClusterRef) -> Result<(), Failure> {
        poll(self.grace(), async || {
            let live = self.look(cluster).await;
            let why = match live.facts.compare(self.fleet()).await {
                Some(Ok(hashes)) if !hashes.agree() => "they do not all give the same hash".to_owned(),
                Some(Ok(hashes)) if live.voters().iter().all(|id| hashes.by_member.contains_key(id)) => {
                    return Ok(Try::Done(()));
                }
                Some(Err(obstacle)) => obstacle,
                _ => live.quorum().summary(),
            };
            let message = format!("the members of {} are not seen to agree, so the alarm stays", cluster.kind.name);
            Ok(Try::Again(Failure::new(message).detail(why).hint("see `etcdform doctor`")))
        })
        .await?;
        self.disarm(cluster, Alarm::Corrupt).await
    }

    /// Returns once no member reports the alarm any more.
    async fn disarm(&self, cluster: &ClusterRef, alarm: Alarm) -> Result<(), Failure> {
        let is_over = |live: &Live<'_>| live.members().is_some() && !live.health.alarms().contains(alarm.name());
        poll(self.grace(), async || {
            let live = self.look(cluster).await;
            if is_over(&live) {
                return Ok(Try::Done(()));
            }
            let error = async { live.serving_client(None).await?.disarm(alarm).await }.await.err();
            let failure = Failure::new(format!("the {} alarm of {} was not ended", alarm.name(), cluster.kind.name));
            Ok(Try::Again(error.into_iter().fold(failure, Failure::detail)))
        })
        .await
    }
}
