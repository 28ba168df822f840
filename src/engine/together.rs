//! Starts several members of a cluster so that no two wait for each other.
//!
//! In its initial corruption check a member asks its peers for their hashes. It opens its own peer port before that,
//! and answers there only afterwards, so two that start together wait for each other until that times out.

use std::time::Duration;

use super::start::is_down;
use super::wait::{Try, poll};
use super::{Event, Failure, Worker};
use crate::diagnostic::Diagnostic;
use crate::etcd::{Url, http};
use crate::plan::{Change, ClusterRef, InitialCheck, Launch, Op};
use crate::runtime::systemd;
use crate::script::Script;

/// For a member that starts at the same time as others.
pub(super) fn start_script(cluster: &ClusterRef, check: &InitialCheck) -> Script {
    match check {
        InitialCheck::Skippable(settings) => systemd::start_once_with(cluster.kind, settings),
        InitialCheck::Off | InitialCheck::Required => cluster.runtime.start(),
    }
}

impl Worker<'_> {
    /// Starts a member on its new data, unless it runs.
    pub(super) async fn launch_together(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        launch: &Launch,
        check: &InitialCheck,
        db_size: u64,
    ) -> Result<(), Failure> {
        let host = &change.host;
        let turn = if matches!(check, InitialCheck::Required) { Some(self.turn_to_start.lock().await) } else { None };
        if is_down(self.fleet(), host, cluster).await? {
            self.start_by(self.stop_script(host, cluster) + start_script(cluster, check), change, cluster, launch)
                .await?;
        }
        if turn.is_some() {
            self.await_initial_check(host, launch, db_size).await;
        }
        Ok(())
    }

    /// Gives up in silence, since only the wait for the member to serve says whether it started.
    async fn await_initial_check(&self, host: &str, launch: &Launch, db_size: u64) {
        // A host may be unable to reach its own peer URL.
        const OPENING: Duration = Duration::from_secs(10);
        let (Ok(link), Some(url)) = (self.fleet().link(host), Url::parse(&launch.peer_url)) else { return };
        let (address, tls) = (url.address(), self.fleet().tls(host, url.is_tls).ok().flatten());
        let until = |is_done: bool| Ok(if is_done { Try::Done(()) } else { Try::Again(Failure::new("not yet")) });
        let _ = poll(OPENING, async || until(link.reach(&address).await.is_ok())).await;
        let _ = poll(self.patience(db_size), async || {
            let answer = link.etcd_page(&address, tls.as_ref(), http::VERSION_PAGE).await;
            until(!answer.is_err_and(|error| error.is_silence()))
        })
        .await;
    }

    /// For changes of one cluster that were made at the same time.
    pub(super) async fn make_up_for_skipped_checks(&self, changes: &[&Change]) -> Result<(), Vec<Failure>> {
        let skipping = changes.iter().find(|change| matches!(change.initial_check(), InitialCheck::Skippable(_)));
        let Some(Change { op: Op::Cluster(cluster, _), .. }) = skipping else { return Ok(()) };
        self.compare_hashes(cluster).await.map_err(|failure| vec![failure])
    }

    /// As in etcd's own check, a member that gives no hash stops nothing.
    async fn compare_hashes(&self, cluster: &ClusterRef) -> Result<(), Failure> {
        let (live, name) = (self.look(cluster).await, cluster.kind.name);
        let obstacles = match live.facts.compare(self.fleet()).await {
            Some(Ok(hashes)) if hashes.agree() => return Ok(()),
            Some(Ok(hashes)) if hashes.by_member.values().min() != hashes.by_member.values().max() => {
                let each = hashes.by_member.iter().map(|(id, hash)| format!("{} has hash {hash}", live.label(*id)));
                let message = format!("the members of {name} hold different data at revision {}", hashes.revision);
                return Err(each.fold(Failure::new(message), Failure::detail).hint("see `etcdform doctor`"));
            }
            Some(Ok(hashes)) => hashes.failed.iter().map(|(id, why)| format!("{}: {why}", live.label(*id))).collect(),
            Some(Err(obstacle)) => vec![obstacle],
            None => vec![live.quorum().summary()],
        };
        let problem = Diagnostic::new(format!("the members of {name} could not all be compared after their start"));
        (self.engine.events)(Event::Warning(&problem.details(obstacles).hint("`etcdform doctor` compares them")));
        Ok(())
    }
}
