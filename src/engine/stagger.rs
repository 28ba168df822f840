//! Starts restored members so that no two wait for each other.
//!
//! A member opens its peer port before it checks its hash against its peers', and answers there only afterwards. Two
//! that start together so wait for each other until that times out, whereas a closed port is passed over at once. So
//! the members get an order, and each waits only for those before it.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::wait::{Try, poll};
use super::{Failure, SCRIPT_DEADLINE, Worker};
use crate::etcd::{Url, http};
use crate::host::shell::SOCKETS;
use crate::plan::{Change, ClusterRef, Launch, Repair};
use crate::script::call;

const PAUSE: Duration = Duration::from_millis(80);

/// The order in which a step starts members.
#[derive(Default)]
pub(super) struct Stagger {
    /// Held by a member until the next may start.
    turn: tokio::sync::Mutex<()>,
    /// Each one's cluster and peer URL.
    started: Mutex<Vec<(&'static str, Url)>>,
}

impl Stagger {
    /// Gives the member's place, counted from 1.
    fn add(&self, cluster: &ClusterRef, url: &Url) -> usize {
        let mut started = self.started.lock().unwrap_or_else(PoisonError::into_inner);
        started.push((cluster.kind.name, url.clone()));
        started.len()
    }

    /// A filter for `ss` that matches calls to the cluster's members after this place.
    fn calls_after(&self, cluster: &ClusterRef, place: usize) -> Option<String> {
        let started = self.started.lock().unwrap_or_else(PoisonError::into_inner);
        let later = started.iter().skip(place).filter(|(name, _)| *name == cluster.kind.name);
        let later: Vec<String> = later.filter_map(|(_, url)| Some(format!("dst {}", socket(url)?))).collect();
        (!later.is_empty()).then(|| format!("( {} )", later.join(" or ")))
    }
}

/// ss takes no names.
fn socket(url: &Url) -> Option<SocketAddr> {
    Some(SocketAddr::new(url.host.parse().ok()?, url.port))
}

impl Worker<'_> {
    /// Where the host can close its member's calls to later members, the next starts as soon as this one's
    /// port is open. Otherwise it starts when this one has finished its check.
    pub(super) async fn launch_in_turn(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        launch: &Launch,
        db_size: u64,
    ) -> Result<(), Failure> {
        let Some(url) = Url::parse(&launch.peer_url) else { return self.launch_if_down(change, cluster, launch).await };
        let host = &change.host;
        let can_hang_up = self.starts_only_addresses()
            && self.run(host, call!(SOCKETS, "require_closing"), SCRIPT_DEADLINE).await.is_ok();
        let turn = self.stagger.turn.lock().await;
        let place = self.stagger.add(cluster, &url);
        self.launch_if_down(change, cluster, launch).await?;
        // Or the next member could find the port closed, and the two would never compare their hashes.
        self.await_open(host, &url).await;
        let _kept = (!can_hang_up).then_some(turn);
        let is_checked = AtomicBool::new(false);
        let waiting = async {
            self.await_check(host, &url, db_size).await;
            is_checked.store(true, Ordering::Relaxed);
        };
        // It ends before the member can take part in an election, after which a connection may carry a proposal.
        let hanging_up = async {
            while can_hang_up && !is_checked.load(Ordering::Relaxed) && self.hang_up(host, cluster, place).await {
                tokio::time::sleep(PAUSE).await;
            }
        };
        tokio::join!(waiting, hanging_up);
        Ok(())
    }

    fn starts_only_addresses(&self) -> bool {
        self.step.changes().iter().all(|change| match change.repair() {
            Some(Repair::Launch { launch, .. }) => Url::parse(&launch.peer_url).as_ref().and_then(socket).is_some(),
            _ => true,
        })
    }

    /// On the members after this place. False if the host fails to.
    async fn hang_up(&self, host: &str, cluster: &ClusterRef, place: usize) -> bool {
        let Some(calls) = self.stagger.calls_after(cluster, place) else { return true };
        self.run(host, call!(SOCKETS, "hang_up_on", calls), SCRIPT_DEADLINE).await.is_ok()
    }

    /// However this wait and the next end, the wait for the member to serve says whether it started.
    async fn await_open(&self, host: &str, url: &Url) {
        // A host may be unable to reach its own peer URL.
        const OPENING: Duration = Duration::from_secs(10);
        let Ok(link) = self.fleet().link(host) else { return };
        let _ = poll(OPENING, async || until(link.reach(&url.address()).await.is_ok())).await;
    }

    async fn await_check(&self, host: &str, url: &Url, db_size: u64) {
        let Ok(link) = self.fleet().link(host) else { return };
        let (address, tls) = (url.address(), self.fleet().tls(host, url.is_tls).ok().flatten());
        let answers = async || link.etcd_page(&address, tls.as_ref(), http::VERSION_PAGE).await;
        let _ =
            poll(self.patience(db_size), async || until(!answers().await.is_err_and(|error| error.is_silence()))).await;
    }
}

fn until(is_done: bool) -> Result<Try<()>, Failure> {
    Ok(if is_done { Try::Done(()) } else { Try::Again(Failure::new("not yet")) })
}
