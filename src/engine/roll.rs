//! A gated rolling restart: each member has caught up before the next is stopped.

use futures::future::join_all;

use super::start::{is_down, with_log};
use super::wait::{Try, poll};
use super::{Cause, Failure, SCRIPT_DEADLINE, Worker, all_of, api_server, together};
use crate::etcd::{self, Id, Url};
use crate::host::edit::Edit;
use crate::plan::{Change, ClusterOp, ClusterRef, Fallback, Op, Restart};
use crate::runtime::batch;
use crate::script::Script;
use crate::version::Version;

#[derive(Clone, Copy)]
struct Turn<'a> {
    change: &'a Change,
    cluster: &'a ClusterRef,
    restart: &'a Restart,
}

/// The members that may go now, and what was seen of the cluster as they were cleared.
struct Batch<'a> {
    turns: Vec<Turn<'a>>,
    has_quorum: bool,
    /// They are several, and all serve. One that does not may be failing its initial corruption check.
    may_skip_checks: bool,
    db_size: u64,
}

impl Worker<'_> {
    pub(super) async fn roll(&self, changes: &[Change], throttle: usize) -> Result<(), Vec<Failure>> {
        let turns = changes.iter().filter_map(|change| match &change.op {
            Op::Cluster(cluster, op) if let ClusterOp::Restart(restart) = op.as_ref() => {
                Some(Turn { change, cluster, restart })
            }
            _ => None,
        });
        let mut waiting: Vec<Turn<'_>> = turns.collect();
        // The first goes alone, so that a bad setting takes down one member and no more.
        let mut width = 1;
        while let Some(Turn { cluster, .. }) = waiting.first().copied() {
            let batch = poll(self.grace(), async || self.next_batch(cluster, &waiting, width).await)
                .await
                .map_err(|failure| vec![failure])?;
            waiting.retain(|turn| batch.turns.iter().all(|gone| gone.restart.member != turn.restart.member));
            all_of(
                join_all(
                    batch
                        .turns
                        .iter()
                        .map(|turn| self.announce(std::slice::from_ref(turn.change), self.restart(*turn, &batch))),
                )
                .await,
            )?;
            let changes: Vec<&Change> = batch.turns.iter().map(|turn| turn.change).collect();
            self.gate.confirm(&changes, self.grace()).await?;
            if batch.may_skip_checks {
                self.make_up_for_skipped_checks(&changes).await?;
            }
            width = throttle;
        }
        Ok(())
    }

    async fn next_batch<'t>(
        &self,
        cluster: &ClusterRef,
        waiting: &[Turn<'t>],
        width: usize,
    ) -> Result<Try<Batch<'t>>, Failure> {
        let live = self.look(cluster).await;
        let quorum = live.quorum();
        let mut turns = Vec::new();
        for turn in waiting.iter().filter(|turn| !live.health.is_serving(turn.restart.member)) {
            turns.extend(is_down(self.fleet(), &turn.change.host, turn.cluster).await?.then_some(*turn));
        }
        if turns.is_empty() {
            let labels: Vec<String> = waiting.iter().map(|turn| live.label(turn.restart.member)).collect();
            let labels: Vec<&str> = labels.iter().map(String::as_str).collect();
            let leader = live.health.leader().map(|leader| live.label(leader));
            let next = quorum.next_to_restart(&labels, leader.as_deref(), width);
            // Without a quorum none can serve until the others have been restarted too.
            let is_next = |label: &&str| next.contains(label) || !quorum.holds();
            turns.extend(waiting.iter().zip(&labels).filter(|(_, label)| is_next(label)).map(|(turn, _)| *turn));
        }
        let to_come: Vec<Id> = waiting.iter().map(|turn| turn.restart.member).collect();
        for turn in &turns {
            if let Try::Again(failure) = self.gate.admit_now(&live, turn.change, &to_come).await? {
                return Ok(Try::Again(failure));
            }
        }
        let may_skip_checks = turns.len() > 1 && turns.iter().all(|turn| live.health.is_serving(turn.restart.member));
        // With no member to ask, allow for the largest database that etcd recommends.
        let db_size = live.health.db_size().unwrap_or(8 << 30);
        Ok(Try::Done(Batch { turns, has_quorum: quorum.holds(), may_skip_checks, db_size }))
    }

    async fn restart(&self, turn: Turn<'_>, batch: &Batch<'_>) -> Result<(), Failure> {
        let Turn { change, cluster, restart } = turn;
        let (host, launch) = (&change.host, &restart.launch);
        let moves = restart.old_peer_url.is_some();
        let mut dependents = Vec::new();
        for (host, api_server) in &restart.dependents {
            dependents.extend(api_server::is_ready(self.fleet(), host, api_server).await.then_some((host, api_server)));
        }
        if moves && batch.has_quorum {
            self.readdress(cluster, restart.member, &launch.peer_url).await?;
        }
        let start = if batch.may_skip_checks {
            together::start_script(cluster, &restart.check)
        } else {
            cluster.runtime.start()
        };
        self.cycle(turn, &restart.edits, start, &launch.client_listeners).await?;
        if !restart.edits.is_empty() {
            self.progress(change, "files written");
        }
        self.progress(change, "started");
        let back = self.await_serving(change, cluster, batch.db_size).await.and_then(|status| match status.version {
            Some(version) if version != launch.version => {
                Err(Failure::new(format!("{} on {host} runs {version}, not {}", cluster.kind.name, launch.version)))
            }
            _ => Ok(()),
        });
        let back = match back {
            Ok(()) => self.require_plain_beside_tls(turn).await,
            failed => failed,
        };
        match back {
            Err(failure) if failure.cause == Cause::Failed => {
                return Err(self.fall_back(turn, batch, with_log(self.fleet(), host, cluster, failure).await).await);
            }
            outcome => outcome?,
        }
        if moves && !batch.has_quorum {
            self.readdress(cluster, restart.member, &launch.peer_url).await?;
        }
        self.tidy(turn).await?;
        // Or the next member would take its own API server out while this one is still unavailable.
        for (host, api_server) in dependents {
            self.progress(change, "waiting for the API server");
            self.await_api_server(host, api_server).await?;
        }
        Ok(())
    }

    /// A member is waited for by TLS, while the clients that have not moved yet depend on the other scheme.
    async fn require_plain_beside_tls(&self, turn: Turn<'_>) -> Result<(), Failure> {
        let (host, listeners) = (&turn.change.host, &turn.restart.launch.client_listeners);
        let shared = listeners.iter().filter(|url| !url.is_tls && listeners.contains(&url.with_tls(true)));
        let Some(url) = Url::nearest(&shared.cloned().collect::<Vec<_>>()) else { return Ok(()) };
        poll(self.grace(), async || {
            Ok(match async { self.fleet().dial(host, &url, None).await?.status().await }.await {
                Ok(_) | Err(etcd::Error::Denied(_)) => Try::Done(()),
                Err(error) => Try::Again(
                    Failure::new(format!("{} on {host} serves TLS, but not {url}", turn.cluster.kind.name))
                        .detail(error),
                ),
            })
        })
        .await
    }

    /// One script, which runs to its end on the host even if this process is killed.
    async fn cycle(&self, turn: Turn<'_>, edits: &[Edit], start: Script, listeners: &[Url]) -> Result<(), Failure> {
        let (host, kind) = (&turn.change.host, turn.cluster.kind);
        // The running process still needs its data folder as it is.
        let touches_data = |edit: &&Edit| matches!(edit, Edit::Dir { .. } | Edit::HandOver { .. });
        let (later, first): (Vec<&Edit>, Vec<&Edit>) = edits.iter().partition(touches_data);
        let stop = self.stop_script(host, turn.cluster).or_at_least(turn.cluster.runtime.start());
        let script = batch::with_stop(first, stop) + batch::script(later) + start;
        self.run(host, script.running_to_its_end(), SCRIPT_DEADLINE).await?;
        self.fleet().set_listeners(kind, host, listeners.to_vec());
        Ok(())
    }

    async fn tidy(&self, turn: Turn<'_>) -> Result<(), Failure> {
        if !turn.restart.tidy.is_empty() {
            self.run(&turn.change.host, batch::script(&turn.restart.tidy), SCRIPT_DEADLINE).await?;
        }
        Ok(())
    }

    /// Puts the previous files back and starts the member on them. Returns `failure` with what came of that.
    async fn fall_back(&self, turn: Turn<'_>, batch: &Batch<'_>, failure: Failure) -> Failure {
        let host = &turn.change.host;
        let failure =
            failure.hint("mend the cause and run the command again; the members after this one were not touched");
        let Some(fallback) = &turn.restart.fallback else { return failure };
        if let Some(agreed) = self.outgrown(turn, fallback).await {
            return failure.detail(format!(
                "{host} cannot go back to {}, since the cluster has moved on to {agreed}",
                fallback.version
            ));
        }
        self.progress(turn.change, "going back to its previous files");
        let restored = async {
            // Without a quorum the address cannot be put back, and the previous files may be what brings one.
            let mut old_url = turn.restart.old_peer_url.as_ref().filter(|_| batch.has_quorum);
            if let Some(old) = old_url
                && self.readdress(turn.cluster, turn.restart.member, old).await.is_ok()
            {
                old_url = None;
            }
            self.cycle(turn, &fallback.edits, turn.cluster.runtime.start(), &fallback.client_listeners).await?;
            self.await_serving(turn.change, turn.cluster, batch.db_size).await?;
            if let Some(old) = old_url {
                self.readdress(turn.cluster, turn.restart.member, old).await?;
            }
            self.tidy(turn).await
        };
        match restored.await {
            Ok(()) => failure.detail(format!("{host} has its previous files back, and is serving again")),
            Err(also) => failure.detail(format!("its previous files did not help either: {}", also.diagnostic.message)),
        }
    }

    /// The cluster's version, if the previous program would refuse to run in it.
    async fn outgrown(&self, turn: Turn<'_>, fallback: &Fallback) -> Option<Version> {
        let others =
            turn.cluster.hosts.values().filter(|_| fallback.version.series() < turn.restart.launch.version.series());
        let versions = join_all(others.map(|host| self.fleet().cluster_version(turn.cluster.kind, host))).await;
        versions.into_iter().flatten().max().filter(|agreed| agreed.series() > fallback.version.series())
    }
}
