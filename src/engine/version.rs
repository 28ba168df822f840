//! The checks and waits around the restarts of an upgrade or downgrade.

use std::time::Duration;

use futures::future::join_all;

use super::wait::{Try, poll};
use super::{Cause, Failure, SCRIPT_DEADLINE, Worker};
use crate::etcd::{self, Status};
use crate::host::v2;
use crate::plan::{ClusterRef, V2Check, VersionOp, v2_data};
use crate::version::Version;

/// The leader reconsiders the cluster's version every four seconds.
const AGREEMENT_DEADLINE: Duration = Duration::from_secs(60);

/// What one member says of versions.
struct MemberVersions<'a> {
    host: &'a str,
    status: Status,
    agreed: Version,
}

impl MemberVersions<'_> {
    fn describe(&self) -> String {
        let storage = self.status.storage_version.map(|version| format!(", storage version {}", version.short()));
        format!("{}: cluster version {}{}", self.host, self.agreed.short(), storage.unwrap_or_default())
    }
}

impl Worker<'_> {
    pub(super) async fn on_version(&self, host: &str, cluster: &ClusterRef, op: &VersionOp) -> Result<(), Failure> {
        let patience = self.step.timeout.unwrap_or(AGREEMENT_DEADLINE);
        match op {
            VersionOp::CheckV2(check) => poll(patience, async || self.check_v2(host, cluster, check).await).await,
            VersionOp::SaveIndex => {
                let headline = format!("{} did not take a write", cluster.kind.name);
                poll(patience, async || Ok(again_within(&headline, self.save_index(cluster).await))).await
            }
            VersionOp::Lower(series) => {
                let headline = format!("{} is not ready for members of {}", cluster.kind.name, series.short());
                poll(patience, async || Ok(again_within(&headline, self.lower(host, cluster, *series).await))).await
            }
            VersionOp::Settle(series) => {
                let headline = format!("{} has not agreed on version {}", cluster.kind.name, series.short());
                poll(patience, async || Ok(again_within(&headline, self.settle(host, cluster, *series).await))).await
            }
        }
    }

    async fn check_v2(&self, host: &str, cluster: &ClusterRef, check: &V2Check) -> Result<Try<()>, Failure> {
        let name = cluster.kind.name;
        let output = self.run(host, v2::check(&check.etcdutl, &check.storage), SCRIPT_DEADLINE).await?;
        let traces = match v2::read(&output) {
            Ok(traces) => traces,
            // The member may have been in the middle of writing what was read.
            Err(said) => {
                let message = format!("the v2 store of {name} on {host} could not be checked");
                return Ok(Try::Again(Failure::new(message).detail(said)));
            }
        };
        if check.refuses(traces) {
            return Err(Cause::Refused.because(v2_data(name, host)));
        }
        let Some(count) = check.snapshot_count.filter(|_| traces.in_log) else { return Ok(Try::Done(())) };
        let failure = Failure::new(format!("the log of {name} on {host} still holds v2 requests"))
            .hint("stop whatever uses the v2 API, and run the command again");
        Ok(Try::Again(
            self.provoke_snapshot(host, cluster, count).await.err().into_iter().fold(failure, Failure::detail),
        ))
    }

    /// An idle cluster would never append enough entries by itself.
    async fn provoke_snapshot(&self, host: &str, cluster: &ClusterRef, count: u64) -> Result<(), etcd::Error> {
        let client = self.fleet().client(cluster.kind, host).await?;
        let entries = (0..=count).map(async |_| client.append_harmless_entry().await);
        join_all(entries).await.into_iter().collect()
    }

    /// Through each member, since only the one that answers is sure to have applied the write.
    async fn save_index(&self, cluster: &ClusterRef) -> Result<(), Failure> {
        for host in cluster.hosts.values() {
            let written =
                async { self.fleet().client(cluster.kind, host).await?.put_and_delete(VersionOp::SCRATCH_KEY).await };
            written.await.map_err(|error| Failure::new(format!("{host}: {error}")))?;
        }
        Ok(())
    }

    async fn lower(&self, host: &str, cluster: &ClusterRef, series: Version) -> Result<(), Failure> {
        let member_versions = self.member_versions(cluster).await?;
        let runs_it = |status: &Status| status.version.is_some_and(|version| version.series() == series);
        // Otherwise the downgrade is under way, or an unfinished upgrade has kept the version from rising.
        if !member_versions.iter().any(|member| runs_it(&member.status) || member.status.downgrading_to.is_some()) {
            let enabled = async { self.fleet().client(cluster.kind, host).await?.enable_downgrade(series).await };
            enabled.await.map_err(|error| Failure::new(format!("{host}: {error}")))?;
            return Err(Failure::new("the downgrade has only just been enabled"));
        }
        require_all(&member_versions, |member| {
            member.agreed == series && member.status.storage_version.is_none_or(|storage| storage <= series)
        })
    }

    async fn settle(&self, host: &str, cluster: &ClusterRef, series: Version) -> Result<(), Failure> {
        let member_versions = self.member_versions(cluster).await?;
        if member_versions.iter().any(|member| member.status.downgrading_to.is_some()) {
            let ended = async { self.fleet().client(cluster.kind, host).await?.cancel_downgrade().await };
            ended.await.map_err(|error| Failure::new(format!("{host}: {error}")))?;
            return Err(Failure::new("a downgrade is still enabled"));
        }
        require_all(&member_versions, |member| {
            member.agreed == series && member.status.storage_version.is_none_or(|storage| storage == series)
        })
    }

    async fn member_versions<'c>(&self, cluster: &'c ClusterRef) -> Result<Vec<MemberVersions<'c>>, Failure> {
        let ask = async |host: &'c str| {
            let status = self.fleet().client(cluster.kind, host).await?.status().await?;
            Ok::<_, etcd::Error>(MemberVersions {
                host,
                status,
                agreed: self.fleet().cluster_version(cluster.kind, host).await?,
            })
        };
        let answers = join_all(cluster.hosts.values().map(|host| ask(host))).await;
        let named = cluster.hosts.values().zip(answers);
        named.map(|(host, answer)| answer.map_err(|error| Failure::new(format!("{host}: {error}")))).collect()
    }
}

fn require_all(
    member_versions: &[MemberVersions<'_>],
    is_ready: impl Fn(&MemberVersions<'_>) -> bool,
) -> Result<(), Failure> {
    match member_versions.iter().find(|member| !is_ready(member)) {
        Some(member) => Err(Failure::new(member.describe())),
        None => Ok(()),
    }
}

fn again_within(headline: &str, outcome: Result<(), Failure>) -> Try<()> {
    match outcome {
        Ok(()) => Try::Done(()),
        Err(failure) => Try::Again(failure.within(headline).hint("see `etcdform status`, then run the command again")),
    }
}
