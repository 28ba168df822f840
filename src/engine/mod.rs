//! Carries out a plan. The engine makes no choices beyond the order of restarts, and prints nothing.
//!
//! Whatever a plan says, it looks at the cluster again before each step that could cost a quorum.

mod defrag;
mod edits;
mod failure;
mod guard;
mod lock;
mod membership;
mod ports;
mod release;
mod repair;
mod roll;
mod snapshot;
mod start;
mod version;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use tokio::time::Instant;

pub use failure::{Cause, Failure};
pub use lock::Lock;
pub use ports::PortProbe;

use crate::diagnostic::Diagnostic;
use crate::facts::Fleet;
use crate::plan::{Change, ClusterOp, ClusterRef, Command, Op, Plan, Step, Work};
use crate::release::Archive;
use crate::snapshot::Located;
use crate::spec::Spec;
use crate::version::{Arch, Version};

const SCRIPT_DEADLINE: Duration = Duration::from_secs(180);
/// For work that grows with the size of the database or of a download.
const TRANSFER_DEADLINE: Duration = Duration::from_secs(1800);

pub enum Event<'a> {
    Task(&'a str),
    Began(&'a Change),
    Progress(&'a Change, &'a str),
    /// Where a snapshot now is, in the form that `restore` takes.
    Saved(&'a Change, &'a str),
    Done(&'a Change),
    Failed(&'a Change),
    Warning(&'a Diagnostic),
}

pub type Events<'a> = &'a (dyn Fn(Event<'_>) + Sync);

pub struct Engine<'a> {
    pub fleet: &'a Fleet,
    pub lock: &'a Lock,
    pub archives: &'a BTreeMap<(Version, Arch), Archive>,
    /// The snapshot that a restore sends to the hosts, and the settings with which to reach it.
    pub restoring: Option<(&'a Located, &'a Spec)>,
    pub events: Events<'a>,
}

impl Engine<'_> {
    /// Stops after the first step in which anything fails, or at once if the lock is lost.
    pub async fn execute(&self, plan: &Plan) -> Result<(), Vec<Failure>> {
        let steps = async {
            let mut task = "";
            for step in &plan.steps {
                if std::mem::replace(&mut task, &step.task) != step.task {
                    (self.events)(Event::Task(task));
                }
                Worker { engine: self, step, failing: AtomicBool::new(false) }.work().await?;
            }
            Ok(())
        };
        tokio::select! {
            outcome = steps => outcome,
            lost = self.lock.lost() => Err(vec![lost]),
        }
    }
}

/// The engine at one step.
struct Worker<'a> {
    engine: &'a Engine<'a>,
    step: &'a Step,
    /// Set once any lane has failed.
    failing: AtomicBool,
}

impl Worker<'_> {
    async fn work(&self) -> Result<(), Vec<Failure>> {
        match &self.step.work {
            Work::Roll { changes, throttle, allow_downtime } => self.roll(changes, *throttle, *allow_downtime).await,
            Work::Lanes { lanes, width } => {
                let begun = futures::stream::iter(lanes).take_while(|_| std::future::ready(!self.is_failing()));
                all_of(
                    begun
                        .map(|lane| self.lane(lane))
                        .buffer_unordered((*width).min(lanes.len()).max(1))
                        .collect()
                        .await,
                )
            }
        }
    }

    fn is_failing(&self) -> bool {
        self.failing.load(Ordering::Relaxed)
    }

    /// Neighbouring edits of one host go in one round trip.
    async fn lane(&self, lane: &[Change]) -> Result<(), Failure> {
        let is_edit = |change: &Change| matches!(change.op, Op::Edit(_) | Op::Issue(_));
        for (index, group) in lane.chunk_by(|a, b| is_edit(a) && is_edit(b) && a.host == b.host).enumerate() {
            let Some(change) = group.first().filter(|_| index == 0 || !self.is_failing()) else { break };
            let outcome = match &change.op {
                Op::Edit(_) | Op::Issue(_) => self.announce(group, self.edit(&change.host, group)).await,
                Op::Release(release) => self.announce(group, self.install(&change.host, release)).await,
                Op::CheckPorts(check) => self.announce(group, self.check_ports(&change.host, check)).await,
                Op::Command(command) => self.announce(group, self.command(change, command)).await,
                Op::Cluster(cluster, op) => self.on_cluster(change, cluster, op).await,
            };
            outcome.inspect_err(|_| self.failing.store(true, Ordering::Relaxed))?;
        }
        Ok(())
    }

    async fn on_cluster(&self, change: &Change, cluster: &ClusterRef, op: &ClusterOp) -> Result<(), Failure> {
        let alone = std::slice::from_ref(change);
        match op {
            ClusterOp::Snapshot(snapshot) => self.announce(alone, self.snapshot(change, cluster, snapshot)).await,
            ClusterOp::Bootstrap { launch, bootstrap, blank } => {
                self.announce(alone, self.bootstrap(change, cluster, launch, bootstrap, *blank)).await
            }
            ClusterOp::Join { launch, blank, .. } => {
                self.announce(alone, self.join(change, cluster, launch, *blank)).await
            }
            ClusterOp::Version(op) => self.announce(alone, self.on_version(&change.host, cluster, op)).await,
            ClusterOp::Repair(repair) => self.repair(change, cluster, repair).await,
            ClusterOp::Restart(_) => self.roll(alone, 1, false).await.map_err(Failure::first),
            ClusterOp::Stop { member, edits, allow_downtime } => {
                self.clear_to_stop(change, cluster, *member, *allow_downtime).await?;
                self.announce(alone, self.stop(change, cluster, edits)).await
            }
            ClusterOp::Remove { member, stop } => {
                self.clear_to_remove(cluster, *member).await?;
                self.announce(alone, self.remove(change, cluster, *member, *stop)).await
            }
            ClusterOp::CheckServed { issuer, replaced } => {
                self.announce(alone, self.check_served(change, cluster, issuer, replaced.as_ref())).await
            }
        }
    }

    /// Reports the beginning and the end of some changes around the work that makes them.
    async fn announce(
        &self,
        changes: &[Change],
        work: impl Future<Output = Result<(), Failure>>,
    ) -> Result<(), Failure> {
        changes.iter().for_each(|change| (self.engine.events)(Event::Began(change)));
        let outcome = work.await;
        for change in changes {
            (self.engine.events)(if outcome.is_ok() { Event::Done(change) } else { Event::Failed(change) });
        }
        outcome
    }

    fn progress(&self, change: &Change, what: &str) {
        (self.engine.events)(Event::Progress(change, what));
    }

    fn fleet(&self) -> &Fleet {
        self.engine.fleet
    }

    /// Runs a script that may write, under the lock.
    async fn run(&self, host: &str, script: &str, deadline: Duration) -> Result<String, Failure> {
        let output = self.fleet().run(host, &self.engine.lock.fence(host, script), deadline).await;
        Ok(String::from_utf8_lossy(&output.map_err(|error| Failure::on(host, error))?).into_owned())
    }

    async fn command(&self, change: &Change, command: &Command) -> Result<(), Failure> {
        const DEADLINE: Duration = Duration::from_secs(600);
        let deadline = self.step.timeout.unwrap_or(DEADLINE);
        // Without the lock's descriptor, which a daemon that it starts would otherwise hold for good.
        let script = format!("{{ {}\n}} </dev/null >/dev/null {}>&-", command.script, lock::BUSY_DESCRIPTOR);
        let mut retries = self.step.command_retries;
        loop {
            match self.run(&change.host, &script, deadline).await {
                Err(failure) if failure.cause == Cause::Failed && retries > 0 => {
                    retries -= 1;
                    self.progress(change, "failed, and will be tried again");
                    tokio::time::sleep(self.step.retries.delay).await;
                }
                outcome => {
                    return outcome
                        .map(drop)
                        .map_err(|failure| failure.within(&format!("{} {} failed", command.action, command.target)));
                }
            }
        }
    }

    /// How long to keep trying something that fails while a cluster settles.
    fn grace(&self) -> Duration {
        // etcd itself distrusts a connection for its first five seconds.
        const LEAST: Duration = Duration::from_secs(15);
        self.step.retries.delay.saturating_mul(self.step.retries.count).max(LEAST)
    }
}

fn all_of(outcomes: Vec<Result<(), Failure>>) -> Result<(), Vec<Failure>> {
    let failures: Vec<Failure> = outcomes.into_iter().filter_map(Result::err).collect();
    if failures.is_empty() { Ok(()) } else { Err(failures) }
}

/// The result of one try at something that may need several.
enum Try<T> {
    Done(T),
    /// With what to report if the time runs out.
    Again(Failure),
}

/// Tries until it is done, fails outright, or `patience` has passed.
async fn poll<T>(patience: Duration, mut attempt: impl AsyncFnMut() -> Result<Try<T>, Failure>) -> Result<T, Failure> {
    const SHORTEST: Duration = Duration::from_millis(20);
    const LONGEST: Duration = Duration::from_millis(500);
    let began = Instant::now();
    loop {
        match attempt().await? {
            Try::Done(value) => return Ok(value),
            Try::Again(failure) if began.elapsed() >= patience => return Err(failure.after(began.elapsed())),
            // Pausing for a fortieth of the wait so far keeps both the delay and the load small.
            Try::Again(_) => tokio::time::sleep((began.elapsed() / 40).clamp(SHORTEST, LONGEST)).await,
        }
    }
}
