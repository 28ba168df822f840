//! Carries out a plan. The engine makes no choices beyond the order of restarts, and prints nothing.
//!
//! Every change passes the gate.

mod access;
mod alarms;
mod api_server;
mod defrag;
mod edits;
mod failure;
mod gate;
mod hand_over;
mod keys;
mod live;
mod lock;
mod locks;
mod membership;
mod move_snapshots;
mod ports;
mod release;
mod repair;
mod retention;
mod roll;
mod snapshot;
mod start;
mod take_down;
mod together;
pub mod upload;
mod version;
mod wait;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::StreamExt;

pub use failure::{Cause, Failure};
pub use gate::Gate;
pub use lock::{Lock, Place};
pub use ports::PortProbe;
pub use retention::Taken;

use self::live::Live;
use crate::diagnostic::Diagnostic;
use crate::host::paths::RECORD;
use crate::host::shell::{FILES, LOCK};
use crate::observe::Fleet;
use crate::plan::{Change, ClusterOp, ClusterRef, Command, Op, Plan, Step, Subject, Work};
use crate::release::Archive;
use crate::script::{Script, call};
use crate::snapshot::SnapshotFile;
use crate::transport::Transport;
use crate::version::{Arch, Version};

const SCRIPT_DEADLINE: Duration = Duration::from_secs(180);
/// For work that grows with the size of the database or of a download.
const TRANSFER_DEADLINE: Duration = Duration::from_secs(1800);

pub enum Event<'a> {
    /// With the number of tasks that are expected after it, later stages included.
    Task {
        name: &'a str,
        following: usize,
    },
    Began(&'a Change),
    Progress(&'a Change, &'a str),
    /// Where a snapshot now is, in the form that `restore` takes.
    Saved(&'a Change, &'a str),
    /// What a site's command printed, without secrets.
    Output(&'a Change, &'a str),
    Done(&'a Change),
    Failed(&'a Change),
    Warning(&'a Diagnostic),
}

pub type Events<'a> = &'a (dyn Fn(Event<'_>) + Sync);

pub struct Engine<'a> {
    pub transport: &'a dyn Transport,
    pub fleet: &'a Fleet,
    pub lock: &'a Lock,
    pub subject: &'a Subject,
    pub archives: &'a BTreeMap<(Version, Arch), Archive>,
    /// The snapshot that a restore sends to the hosts.
    pub restoring: Option<&'a Arc<SnapshotFile>>,
    /// The snapshots that the run has taken before its changes, in this stage or an earlier one.
    pub taken: &'a Mutex<Vec<Taken>>,
    /// The hosts whose API servers were ready before this stage, or an earlier one.
    pub working: &'a Mutex<BTreeSet<String>>,
    pub events: Events<'a>,
}

impl Engine<'_> {
    /// Stops after the first step in which anything fails, or at once if the lock is lost.
    pub async fn execute(&self, plan: &Plan) -> Result<(), Vec<Failure>> {
        let gate = Gate::new(self.fleet, plan);
        let steps = async {
            let locks = &Mutex::default();
            let working = gate.working_clients().await;
            self.working.lock().unwrap_or_else(PoisonError::into_inner).extend(working);
            let tasks = |steps| <[Step]>::chunk_by(steps, |one, next| one.task == next.task);
            let mut following = tasks(&plan.steps).chain(tasks(&plan.forecast)).count();
            for steps in tasks(&plan.steps) {
                following -= 1;
                (self.events)(Event::Task { name: steps.first().map_or("", |step| &step.task), following });
                for step in steps {
                    let (failing, turn_to_start) = Default::default();
                    Worker { engine: self, gate: &gate, step, failing, turn_to_start, locks }.work().await?;
                }
            }
            if plan.is_conclusive() {
                gate.conclude(None).await?;
                let working = self.working.lock().unwrap_or_else(PoisonError::into_inner).clone();
                gate.require_clients_work(&working).await?;
                let taken = std::mem::take(&mut *self.taken.lock().unwrap_or_else(PoisonError::into_inner));
                futures::future::join_all(taken.iter().map(|taken| self.prune(taken))).await;
            }
            Ok(())
        };
        let outcome: Result<(), Vec<Failure>> = tokio::select! {
            biased;
            outcome = steps => outcome,
            lost = self.lock.lost() => return Err(vec![lost]),
        };
        if outcome.as_ref().is_err_and(|failures| failures.iter().all(|failure| !failure.cause.calls_for_a_new_plan()))
        {
            let taken = self.taken.lock().unwrap_or_else(PoisonError::into_inner).clone();
            futures::future::join_all(taken.iter().map(|taken| self.prune_after_failure(taken))).await;
        }
        outcome
    }

    /// Every script that may write passes here. It then runs only on this site's hosts, and only while they are as the
    /// plan found them: still under this run's lock, or where there is none, with a record that the plan knows.
    fn fenced(&self, host: &str, script: Script, is_upload: bool) -> Result<Script, Failure> {
        if self.subject.foreign.contains(host) {
            return Err(
                Cause::Refused.because(Diagnostic::new(format!("{host} belongs to another installation or cluster")))
            );
        }
        let by_record = || {
            let known = self.subject.records.get(host)?.iter().map(|sum| sum.as_deref().unwrap_or("none"));
            Some(call!(LOCK, "require_record", RECORD).with(known))
        };
        Ok(self.lock.fence(host, is_upload).or_else(by_record).unwrap_or_default() + script)
    }

    async fn run(&self, host: &str, script: Script, deadline: Duration) -> Result<String, Failure> {
        let output = self.fleet.run_for_text(host, &self.fenced(host, script, false)?, deadline).await;
        output.map_err(|error| Failure::on(host, error))
    }
}

/// The engine at one step.
struct Worker<'a> {
    engine: &'a Engine<'a>,
    gate: &'a Gate<'a>,
    step: &'a Step,
    /// Set once any lane has failed.
    failing: AtomicBool,
    /// Held by a member that starts until it has made its initial corruption check.
    turn_to_start: tokio::sync::Mutex<()>,
    /// What an earlier step of a restore has read of the clients' locks.
    locks: &'a Mutex<Option<locks::Noted>>,
}

impl Worker<'_> {
    async fn work(&self) -> Result<(), Vec<Failure>> {
        match &self.step.work {
            Work::Roll { changes, throttle } => self.roll(changes, *throttle).await,
            Work::Lanes { lanes, width } => {
                let begun = futures::stream::iter(lanes).take_while(|_| std::future::ready(!self.is_failing()));
                let width = (*width).min(lanes.len()).max(1);
                if let Err(failures) = all_of(begun.map(|lane| self.lane(lane)).buffer_unordered(width).collect().await)
                {
                    self.discard_unpacked().await;
                    return Err(failures);
                }
                let changes = self.step.changes();
                self.gate.confirm(&changes, self.grace()).await?;
                self.make_up_for_skipped_checks(&changes).await
            }
        }
    }

    fn is_failing(&self) -> bool {
        self.failing.load(Ordering::Relaxed)
    }

    async fn until_failing(&self) {
        while !self.is_failing() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Neighbouring edits of one host go in one round trip.
    async fn lane(&self, lane: &[Change]) -> Result<(), Failure> {
        let is_edit = |change: &Change| matches!(change.op, Op::Edit(_) | Op::Issue(_));
        for (index, group) in lane.chunk_by(|a, b| is_edit(a) && is_edit(b) && a.host == b.host).enumerate() {
            let Some(change) = group.first().filter(|_| index == 0 || !self.is_failing()) else { break };
            let outcome = async {
                for change in group {
                    self.expect_listeners(change);
                    self.gate.admit(change, self.grace()).await?;
                }
                self.announce(group, self.make(change, group)).await
            };
            outcome.await.inspect_err(|_| self.failing.store(true, Ordering::Relaxed))?;
        }
        Ok(())
    }

    /// A host that was blank has no address yet at which the gate could look for another cluster.
    fn expect_listeners(&self, change: &Change) {
        if let Op::Cluster(cluster, op) = &change.op
            && let ClusterOp::Bootstrap { launch, .. } = op.as_ref()
            && self.fleet().listeners(cluster.kind, &change.host).is_empty()
        {
            self.fleet().set_listeners(cluster.kind, &change.host, launch.client_listeners.clone());
        }
    }

    /// `group` begins with `change`, and holds more only if they are edits.
    async fn make(&self, change: &Change, group: &[Change]) -> Result<(), Failure> {
        let host = &change.host;
        match &change.op {
            Op::Edit(_) | Op::Issue(_) => self.edit(host, group).await,
            Op::Release(release) => self.install(change, release).await,
            Op::CheckPorts(check) => self.check_ports(host, check).await,
            Op::Command(Command { text, is_secret, variables, .. }) => {
                let script = if *is_secret {
                    call!(FILES, "run_secret_command", text.expose())
                } else {
                    call!(FILES, "run_command", text.expose())
                };
                let output = self.command(change, script.with(variables)).await?;
                (self.engine.events)(Event::Output(change, &self.fleet().secrets().mask(&output)));
                Ok(())
            }
            Op::ProveBackups { job, insist } => {
                let trial = self.command(change, job.trial(*insist)).await;
                trial
                    .map(drop)
                    .map_err(|failure| failure.detail("the cluster itself serves, and only its backup job failed"))
            }
            Op::MoveSnapshots(snapshots) => self.move_snapshots(change, snapshots).await,
            Op::RestartApiServer(restart) => self.restart_api_server(host, restart).await,
            Op::UpdateKubeadmConfig(update) => self.update_kubeadm_config(update).await,
            Op::Cluster(cluster, op) => Box::pin(self.on_cluster(change, cluster, op)).await,
        }
    }

    async fn on_cluster(&self, change: &Change, cluster: &ClusterRef, op: &ClusterOp) -> Result<(), Failure> {
        let host = &change.host;
        match op {
            ClusterOp::Snapshot(snapshot) => self.snapshot(change, cluster, snapshot).await,
            ClusterOp::Bootstrap { launch, bootstrap, blank } => {
                self.bootstrap(change, cluster, launch, bootstrap, *blank).await
            }
            ClusterOp::Join { launch, joiner } => self.join(change, cluster, launch, joiner.is_blank()).await,
            ClusterOp::Version(op) => self.on_version(host, cluster, op).await,
            ClusterOp::Repair(repair) => self.repair(change, cluster, repair).await,
            ClusterOp::Restart(_) => Err(Failure::new("a restart must be part of a roll")),
            ClusterOp::Start => self.run(host, cluster.runtime.start(), SCRIPT_DEADLINE).await.map(drop),
            ClusterOp::Stop { edits, .. } => self.stop(change, cluster, edits).await,
            ClusterOp::Remove { member, stop, .. } => self.remove(change, cluster, *member, *stop).await,
            ClusterOp::TakeDown(step, _) => self.take_down(host, cluster, step).await,
            ClusterOp::CheckServed { issuer, replaced } => {
                self.check_served(change, cluster, issuer, replaced.as_ref()).await
            }
            ClusterOp::TryCertificates(trial) => self.try_certificates(host, cluster, trial).await,
            ClusterOp::Disconnect { ports, spared } => self.disconnect(host, ports, spared).await,
            ClusterOp::Access(op) => self.change_access(change, cluster, op).await,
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
            outcome.iter().for_each(|()| self.gate.follow(change));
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

    async fn run(&self, host: &str, script: Script, deadline: Duration) -> Result<String, Failure> {
        self.engine.run(host, script, deadline).await
    }

    async fn look<'c>(&'c self, cluster: &'c ClusterRef) -> Live<'c> {
        Live::observe(self.fleet(), cluster).await
    }

    async fn command(&self, change: &Change, script: Script) -> Result<String, Failure> {
        const DEADLINE: Duration = Duration::from_secs(600);
        let deadline = self.step.timeout.unwrap_or(DEADLINE);
        let mut retries = self.step.command_retries;
        loop {
            match self.run(&change.host, script.clone(), deadline).await {
                Err(failure) if failure.cause == Cause::Failed && retries > 0 => {
                    retries -= 1;
                    self.progress(change, "failed, and will be tried again");
                    tokio::time::sleep(self.step.retries.delay).await;
                }
                outcome => {
                    let (action, target) = change.describe();
                    return outcome.map_err(|failure| failure.within(&format!("{action} {target} failed")));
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
