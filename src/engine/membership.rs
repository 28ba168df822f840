//! Adds, promotes, stops and removes members. Each step first looks whether it has already happened.

use std::time::Duration;

use super::start::with_log;
use super::wait::{Meter, Try, poll};
use super::{Cause, Failure, Gate, SCRIPT_DEADLINE, Worker};
use crate::diagnostic::Diagnostic;
use crate::etcd::{self, Id, Peer};
use crate::host::edit::Edit;
use crate::host::shell::DATA;
use crate::observe::{Probe, Report};
use crate::plan::{Change, ClusterRef, Launch};
use crate::runtime::{InitialCluster, batch};
use crate::script::call;

impl Worker<'_> {
    pub(super) async fn join(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        launch: &Launch,
        blank: bool,
    ) -> Result<(), Failure> {
        let (host, name) = (&change.host, cluster.kind.name);
        if blank {
            // A member of a superseded cluster must not go on serving while this one waits its turn.
            self.run(host, self.stop_blank(change, cluster, launch), SCRIPT_DEADLINE).await?;
        }
        let (own, member_list, db_size) = self.add_learner(change, cluster, launch).await?;
        if blank && own.has_started() {
            let problem = Diagnostic::new(format!("a member of {name} has already run at {}", launch.peer_url));
            return Err(Cause::Outdated.because(problem.hint("run the command again")));
        }
        let initial_cluster = initial_cluster(&member_list, &own, &launch.name);
        let caught_up = async {
            if blank {
                self.launch_blank(
                    change,
                    cluster,
                    launch,
                    &InitialCluster { members: &initial_cluster, token: None, files: &launch.files },
                )
                .await?;
            } else {
                self.launch(change, cluster, launch).await?;
            }
            self.await_learner(change, cluster, launch, db_size).await?;
            self.promote(change, cluster, own.id, db_size).await
        };
        match caught_up.await {
            Err(failure) if failure.cause == Cause::Failed => {
                return Err(self.withdraw(host, cluster, own.id, failure).await);
            }
            outcome => outcome?,
        }
        self.await_serving(change, cluster, db_size).await?;
        self.run(host, cluster.runtime.forget_initial_cluster(), SCRIPT_DEADLINE).await.map(drop)
    }

    /// A joiner serves once it has announced itself through raft. Taking the leader's snapshot can lose that
    /// request, which etcd repeats only after 5 s and two election timeouts. A restart repeats it at once.
    async fn await_learner(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        launch: &Launch,
        db_size: u64,
    ) -> Result<(), Failure> {
        const LOOKS: usize = 10;
        const LOADED_BYTES_PER_SECOND: u64 = 10 << 20;
        let host = &change.host;
        let has_leader = |report: &Report| report.status.leader.is_some();
        let answers = async || {
            tokio::select! {
                biased;
                status = self.await_member(change, cluster, (self.patience(db_size), db_size), has_leader) => status.map(drop),
                () = self.until_denied(host, cluster) => Ok(()),
            }
        };
        let mut had_snapshot = false;
        for _ in 0..LOOKS {
            let time_to_load = Duration::from_secs(1 + db_size / LOADED_BYTES_PER_SECOND);
            if let Ok(outcome) = tokio::time::timeout(time_to_load, answers()).await {
                return outcome;
            }
            if had_snapshot {
                self.launch(change, cluster, launch).await?;
                break;
            }
            had_snapshot = !self
                .run(host, call!(DATA, "list_raft_snapshots", launch.storage.member_dir()), SCRIPT_DEADLINE)
                .await?
                .is_empty();
        }
        answers().await
    }

    /// A learner takes no password, so with authentication on, a denial may be the only answer that it can give. The
    /// leader still refuses to promote one that has not caught up.
    async fn until_denied(&self, host: &str, cluster: &ClusterRef) {
        loop {
            tokio::time::sleep(Duration::from_millis(700)).await;
            if matches!(Probe::local(self.fleet(), cluster.kind, host).await.answer, Err(etcd::Error::Denied(_))) {
                return;
            }
        }
    }

    /// Returns the joiner's entry, the whole member list, and the size of the database.
    async fn add_learner(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        launch: &Launch,
    ) -> Result<(Peer, Vec<Peer>, u64), Failure> {
        let mut told = false;
        let admitted = poll(self.grace(), async || {
            let live = self.look(cluster).await;
            let member_list = live.health.member_list().unwrap_or_default();
            if let Some(own) = member_list.iter().find(|peer| peer.has_url(&launch.peer_url)) {
                // A joiner compares its list with any one member's, so all must have heard of it.
                let agreed = live
                    .health
                    .reports()
                    .filter(|report| report.serving)
                    .all(|report| report.members.iter().flatten().any(|peer| peer.id == own.id));
                let db_size = live.health.reports().map(|report| report.status.db_size).max().unwrap_or(0);
                return Ok(match agreed {
                    true => Try::Done((own.clone(), member_list.to_vec(), db_size)),
                    false => Try::Again(Failure::new("not every member has heard of it")),
                });
            }
            Ok(Try::Again(match async { live.serving_client(None).await?.add_learner(&launch.peer_url).await }.await {
                Ok(()) => {
                    self.progress(change, "added as learner");
                    Failure::new("it was added, but is not in the member list")
                }
                Err(denied @ etcd::Error::Denied(_)) => return Err(denial(&denied)),
                Err(error) => {
                    if error.is_rejection("unhealthy cluster") && !std::mem::replace(&mut told, true) {
                        self.progress(change, "waiting for etcd to accept another member");
                    }
                    Failure::new(error.to_string())
                }
            }))
        });
        admitted
            .await
            .map_err(|failure| failure.within(&format!("{} could not be added to {}", change.host, cluster.kind.name)))
    }

    async fn promote(&self, change: &Change, cluster: &ClusterRef, member: Id, db_size: u64) -> Result<(), Failure> {
        let mut meter = Meter::new(db_size);
        poll(self.patience(db_size), async || {
            let live = self.look(cluster).await;
            let is_voter = live
                .health
                .member_list()
                .is_some_and(|member_list| member_list.iter().any(|peer| peer.id == member && !peer.is_learner));
            let promoted =
                if is_voter { Ok(()) } else { async { live.serving_client(None).await?.promote(member).await }.await };
            Ok(match promoted {
                Ok(()) => Try::Done(()),
                Err(error) => {
                    let failure = Failure::new(format!("{} was not promoted in {}", change.host, cluster.kind.name));
                    self.again(change, cluster, &mut meter, failure.detail(error)).await
                }
            })
        })
        .await?;
        self.progress(change, "promoted");
        Ok(())
    }

    /// A learner that cannot start would block every later join. One that already votes is left for the next run.
    async fn withdraw(&self, host: &str, cluster: &ClusterRef, member: Id, failure: Failure) -> Failure {
        let failure =
            with_log(self.fleet(), host, cluster, failure).await.hint("mend the cause, and run the command again");
        let live = self.look(cluster).await;
        let is_learner = live
            .health
            .member_list()
            .is_some_and(|member_list| member_list.iter().any(|peer| peer.id == member && peer.is_learner));
        if !is_learner || self.drop_member(cluster, member).await.is_err() {
            return failure;
        }
        // Disabled too, or after a reboot it would fail every few seconds.
        let disable = batch::script([&cluster.runtime.enabling(false)]);
        let stop = self.stop_script(host, cluster) + cluster.runtime.forget_initial_cluster() + disable;
        let stopped = self.run(host, stop, SCRIPT_DEADLINE).await;
        let failure = failure.detail(format!("it was withdrawn, and {} is as it was", cluster.kind.name));
        stopped.err().into_iter().fold(failure, |failure, also| failure.detail(also.diagnostic.message))
    }

    pub(super) async fn remove(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        member: Id,
        stop: bool,
    ) -> Result<(), Failure> {
        self.drop_member(cluster, member).await?;
        self.progress(change, "removed");
        if stop {
            self.run(&change.host, self.stop_script(&change.host, cluster), SCRIPT_DEADLINE).await?;
        }
        Ok(())
    }

    async fn drop_member(&self, cluster: &ClusterRef, member: Id) -> Result<(), Failure> {
        poll(self.grace(), async || {
            let live = self.look(cluster).await;
            let label = live.label(member);
            if let Err(refusal) = Gate::admit_removal_again(&live, member) {
                return Ok(Try::Again(refusal));
            }
            Ok(match async { live.serving_client(Some(member)).await?.remove(member).await }.await {
                Err(denied @ etcd::Error::Denied(_)) => return Err(denial(&denied)),
                Err(error) if !error.is_rejection("member not found") => Try::Again(
                    Failure::new(format!("{label} could not be removed from {}", cluster.kind.name)).detail(error),
                ),
                _ => Try::Done(()),
            })
        })
        .await
    }

    pub(super) async fn stop(&self, change: &Change, cluster: &ClusterRef, edits: &[Edit]) -> Result<(), Failure> {
        self.run(&change.host, batch::script(edits) + self.stop_script(&change.host, cluster), SCRIPT_DEADLINE)
            .await
            .map(drop)
    }

    pub(super) async fn readdress(&self, cluster: &ClusterRef, member: Id, peer_url: &str) -> Result<(), Failure> {
        poll(self.grace(), async || {
            let live = self.look(cluster).await;
            Ok(match async { live.serving_client(None).await?.set_peer_url(member, peer_url).await }.await {
                Ok(()) => Try::Done(()),
                Err(denied @ etcd::Error::Denied(_)) => return Err(denial(&denied)),
                Err(error) => Try::Again(
                    Failure::new(format!("{} did not accept the peer URL {peer_url}", cluster.kind.name)).detail(error),
                ),
            })
        })
        .await
    }
}

fn denial(error: &etcd::Error) -> Failure {
    Failure::new(format!("etcd's authentication does not let etcdform change members: {error}"))
        .hint("set etcd_auth_user to an etcd user with the root role")
}

/// Exactly the current members' peer URLs. Only the joiner's own name matters, but each must be distinct.
fn initial_cluster(member_list: &[Peer], own: &Peer, own_name: &str) -> String {
    let name = |peer: &Peer| {
        let is_usable = !peer.name.is_empty()
            && peer.name != own_name
            && member_list.iter().filter(|other| other.name == peer.name).count() == 1;
        match (peer.id == own.id, is_usable) {
            (true, _) => own_name.to_owned(),
            (false, true) => peer.name.clone(),
            (false, false) => peer.id.to_string(),
        }
    };
    let entries = member_list.iter().flat_map(|peer| peer.peer_urls.iter().map(|url| format!("{}={url}", name(peer))));
    entries.collect::<Vec<_>>().join(",")
}
