//! Starts a member, and waits until it serves or is seen to have failed.

use std::time::Duration;

use tokio::time::Instant;

use super::wait::{Meter, Try, poll};
use super::{Cause, Failure, SCRIPT_DEADLINE, Worker};
use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::etcd::{self, Status};
use crate::host::record::Bootstrap;
use crate::host::shell::DATA;
use crate::observe::{Address, Fleet, Probe, Report};
use crate::plan::{Change, ClusterRef, Launch};
use crate::runtime::InitialCluster;
use crate::script::{Script, call};

/// Only its runtime's word makes a member known to be down. One that does not answer may still be voting.
pub(super) async fn is_down(fleet: &Fleet, host: &str, cluster: &ClusterRef) -> Result<bool, Failure> {
    let state = fleet.run_for_text(host, &cluster.runtime.state(), SCRIPT_DEADLINE).await;
    Ok(cluster.runtime.is_down(&state.map_err(|error| Failure::on(host, error))?))
}

/// Adds the lines of the member's log that may say why it failed.
pub(super) async fn with_log(fleet: &Fleet, host: &str, cluster: &ClusterRef, failure: Failure) -> Failure {
    let log = fleet.run_for_text(host, &cluster.runtime.logs(), SCRIPT_DEADLINE).await.unwrap_or_default();
    let log = etcd::log::unwrapped(&log);
    let cause = diagnose::cause_of_failure(cluster.kind.name, host, &*cluster.runtime, &log);
    let failure = cause.into_iter().fold(failure, Failure::caused_by);
    let lines = etcd::log::telling_lines(&log);
    let heading = (!lines.is_empty()).then(|| format!("from `{}` on {host}:", cluster.runtime.logs_command()));
    heading.into_iter().chain(lines.iter().map(|line| format!("  {line}"))).fold(failure, Failure::detail)
}

impl Worker<'_> {
    fn client_sockets(&self, host: &str, cluster: &ClusterRef) -> Vec<Address> {
        let listeners = self.fleet().listeners(cluster.kind, host).into_iter();
        // ss takes no names.
        listeners.map(|url| url.on_loopback().filter(|_| url.host == "localhost").unwrap_or(url).address()).collect()
    }

    pub(super) fn stop_script(&self, host: &str, cluster: &ClusterRef) -> Script {
        self.fleet().hang_up();
        cluster.runtime.stop(&self.client_sockets(host, cluster), cluster.has_api_servers)
    }

    pub(super) fn kill_script(&self, host: &str, cluster: &ClusterRef) -> Script {
        self.fleet().hang_up();
        cluster.runtime.kill(&self.client_sockets(host, cluster))
    }

    /// Stops what the plan took for a member without data. One that has come up since may be voting, and is left to run.
    pub(super) fn stop_blank(&self, change: &Change, cluster: &ClusterRef, launch: &Launch) -> Script {
        let still_blank = match change.effects().discards {
            None => call!(DATA, "require_no_log", launch.storage.wal_dir()),
            Some(_) => Script::default(),
        };
        still_blank.clone() + self.stop_script(&change.host, cluster) + still_blank
    }

    /// Starts a member that is in no quorum yet.
    pub(super) async fn launch(&self, change: &Change, cluster: &ClusterRef, launch: &Launch) -> Result<(), Failure> {
        self.start_by(self.stop_script(&change.host, cluster) + cluster.runtime.start(), change, cluster, launch).await
    }

    pub(super) async fn start_by(
        &self,
        script: Script,
        change: &Change,
        cluster: &ClusterRef,
        launch: &Launch,
    ) -> Result<(), Failure> {
        let host = &change.host;
        self.run(host, script.running_to_its_end(), SCRIPT_DEADLINE).await?;
        self.fleet().set_listeners(cluster.kind, host, launch.client_listeners.clone());
        self.progress(change, "started");
        Ok(())
    }

    /// Starts a member afresh. A log that the plan did not know of is never set aside.
    pub(super) async fn launch_blank(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        launch: &Launch,
        initial: &InitialCluster<'_>,
    ) -> Result<(), Failure> {
        let prepare = self.stop_blank(change, cluster, launch)
            + call!(DATA, "set_data_aside").with(launch.storage.arguments())
            + cluster.runtime.give_initial_cluster(initial);
        self.start_by(prepare + cluster.runtime.start(), change, cluster, launch).await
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
            let initial = InitialCluster {
                members: &bootstrap.initial_cluster(),
                token: Some(&bootstrap.token),
                files: &launch.files,
            };
            self.launch_blank(change, cluster, launch, &initial).await?;
        } else if is_down(self.fleet(), host, cluster).await? {
            self.launch(change, cluster, launch).await?;
        }
        let give_up = async {
            self.until_failing().await;
            // Time enough for this member to show a fault of its own.
            tokio::time::sleep(Duration::from_secs(1)).await;
        };
        tokio::select! {
            biased;
            served = self.await_serving(change, cluster, 0) => {
                if let Err(failure) = served {
                    let failure = with_log(self.fleet(), host, cluster, failure).await;
                    return Err(failure.hint("mend the cause, and `etcdform apply` completes the cluster"));
                }
            }
            () = give_up => return Err(Cause::Abandoned.because(Diagnostic::new(format!("{host} was not waited for")))),
        }
        self.run(host, cluster.runtime.forget_initial_cluster(), SCRIPT_DEADLINE).await.map(drop)
    }

    /// How long a member may show no progress: it checks the whole database as it starts.
    pub(super) fn patience(&self, db_size: u64) -> Duration {
        const SLOWEST_BYTES_PER_SECOND: u64 = 5 << 20;
        self.step.timeout.unwrap_or(Duration::from_secs(60 + db_size / SLOWEST_BYTES_PER_SECOND))
    }

    pub(super) async fn await_serving(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        db_size: u64,
    ) -> Result<Status, Failure> {
        self.await_member(change, cluster, (self.patience(db_size), db_size), |report| report.serving).await
    }

    /// For a member that is not being started, and so should answer at once.
    pub(super) async fn expect_member(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        ready: fn(&Report) -> bool,
    ) -> Result<Status, Failure> {
        self.await_member(change, cluster, (self.grace(), 0), ready).await
    }

    /// Fails at once if the process exits, or turns out to be in another cluster.
    pub(super) async fn await_member(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        (patience, db_size): (Duration, u64),
        ready: fn(&Report) -> bool,
    ) -> Result<Status, Failure> {
        const STATE_INTERVAL: Duration = Duration::from_millis(400);
        let (host, name) = (&change.host, cluster.kind.name);
        let (mut checked, mut meter) = (Instant::now(), Meter::new(db_size));
        poll(patience, async || {
            let answer = Probe::local(self.fleet(), cluster.kind, host).await.answer;
            let is_silent = answer.is_err();
            let last_seen = match answer {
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
            if is_silent && checked.elapsed() >= STATE_INTERVAL {
                if is_down(self.fleet(), host, cluster).await? {
                    return Err(Failure::new(format!("{name} on {host} exited as it started")));
                }
                checked = Instant::now();
            }
            let failure = Failure::new(format!("{name} on {host} did not become ready"));
            Ok(self.again(change, cluster, &mut meter, failure.detail(format!("last seen: {last_seen}"))).await)
        })
        .await
    }
}
