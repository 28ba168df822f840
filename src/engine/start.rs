//! Starts a member, and waits until it serves or is seen to have failed.

use std::time::Duration;

use tokio::time::Instant;

use super::{Cause, Failure, SCRIPT_DEADLINE, Try, Worker, poll};
use crate::diagnostic::Diagnostic;
use crate::etcd::Status;
use crate::facts::{Probe, Report};
use crate::host::record::Bootstrap;
use crate::host::service::{self, InitialCluster, State};
use crate::host::{journal, script};
use crate::plan::{Change, ClusterRef, Launch};

impl Worker<'_> {
    pub(super) fn stop_script(&self, host: &str, cluster: &ClusterRef) -> String {
        service::stop(cluster.kind, &self.fleet().listeners(cluster.kind, host))
    }

    /// Starts a member that is in no quorum yet. With `initial`, any data that it has is set aside first.
    pub(super) async fn launch(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        launch: &Launch,
        initial: Option<InitialCluster<'_>>,
    ) -> Result<(), Failure> {
        let (host, kind) = (&change.host, cluster.kind);
        let prepare =
            initial.map(|initial| script::set_aside(&launch.storage) + &initial.write(kind)).unwrap_or_default();
        self.run(
            host,
            &format!("{}{prepare}{}", self.stop_script(host, cluster), service::start(kind)),
            SCRIPT_DEADLINE,
        )
        .await?;
        self.fleet().set_listeners(kind, host, launch.client_listeners.clone());
        self.progress(change, "started");
        Ok(())
    }

    pub(super) async fn bootstrap(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        launch: &Launch,
        bootstrap: &Bootstrap,
        blank: bool,
    ) -> Result<(), Failure> {
        let host = &change.host;
        if blank {
            let initial =
                InitialCluster { initial_cluster: &bootstrap.initial_cluster(), token: Some(&bootstrap.token) };
            self.launch(change, cluster, launch, Some(initial)).await?;
        } else if self.unit_state(host, cluster).await? == State::Down {
            self.launch(change, cluster, launch, None).await?;
        }
        let give_up = async {
            while !self.is_failing() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            // Time enough for this initial member to show a fault of its own.
            tokio::time::sleep(Duration::from_secs(1)).await;
        };
        tokio::select! {
            served = self.await_serving(host, cluster, self.patience(0)) => {
                if let Err(failure) = served {
                    return Err(self.with_journal(host, cluster, failure).await.hint("mend the cause, and `etcdform apply` completes the cluster"));
                }
            }
            () = give_up => return Err(Cause::Abandoned.because(Diagnostic::new(format!("{host} was not waited for")))),
        }
        self.run(host, &service::forget_bootstrap(cluster.kind), SCRIPT_DEADLINE).await.map(drop)
    }

    /// How long a member may take to start: it checks, and may have to be sent, the whole database.
    pub(super) fn patience(&self, db_size: u64) -> Duration {
        const SLOWEST_BYTES_PER_SECOND: u64 = 5 << 20;
        self.step.timeout.unwrap_or(Duration::from_secs(60 + db_size / SLOWEST_BYTES_PER_SECOND))
    }

    pub(super) async fn await_serving(
        &self,
        host: &str,
        cluster: &ClusterRef,
        patience: Duration,
    ) -> Result<Status, Failure> {
        self.await_member(host, cluster, patience, |report| report.serving).await
    }

    /// Fails at once if the process exits, or turns out to be in another cluster.
    pub(super) async fn await_member(
        &self,
        host: &str,
        cluster: &ClusterRef,
        patience: Duration,
        ready: fn(&Report) -> bool,
    ) -> Result<Status, Failure> {
        const UNIT_CHECK_INTERVAL: Duration = Duration::from_millis(400);
        let name = cluster.kind.name;
        let mut checked = Instant::now();
        poll(patience, async || {
            let last_seen = match Probe::local(self.fleet(), cluster.kind, host).await.answer {
                Ok(report) if report.status.cluster != cluster.lineage.id => {
                    return Err(Failure::new(format!(
                        "{name} on {host} came up in cluster {}, not in {}",
                        report.status.cluster, cluster.lineage.id
                    )));
                }
                Ok(report) if ready(&report) => return Ok(Try::Done(report.status)),
                Ok(report) if report.status.leader.is_none() => "it answers, but has no leader".to_owned(),
                Ok(_) => "it answers, but has not caught up".to_owned(),
                Err(error) => error.to_string(),
            };
            if checked.elapsed() >= UNIT_CHECK_INTERVAL {
                if self.unit_state(host, cluster).await? == State::Down {
                    return Err(Failure::new(format!("{name} on {host} exited as it started")));
                }
                checked = Instant::now();
            }
            Ok(Try::Again(
                Failure::new(format!("{name} on {host} did not become ready"))
                    .detail(format!("last seen: {last_seen}")),
            ))
        })
        .await
    }

    pub(super) async fn with_journal(&self, host: &str, cluster: &ClusterRef, failure: Failure) -> Failure {
        let journal = self.fleet().run(host, &journal::query(cluster.kind), SCRIPT_DEADLINE).await.unwrap_or_default();
        let lines = journal::telling_lines(&String::from_utf8_lossy(&journal));
        let failure = if lines.is_empty() {
            failure
        } else {
            failure.detail(format!("from `journalctl -u {}` on {host}:", cluster.kind.name))
        };
        lines.iter().fold(failure, |failure, line| failure.detail(format!("  {line}")))
    }
}
