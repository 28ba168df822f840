//! Starts restored members so that no two wait for each other.
//!
//! A member opens its peer port before it checks its hash against its peers', and answers there only afterwards. Two
//! that start together so wait for each other until that times out, whereas a closed port is passed over at once. So
//! the members get an order, and each waits only for those before it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Failure, SCRIPT_DEADLINE, Worker};
use crate::etcd::Url;
use crate::host::shell::SOCKETS;
use crate::plan::{Change, ClusterRef, Launch, Repair};
use crate::script::call;
use crate::transport::Process;

/// The peer URLs of the members that a step has started. A member holds the lock until the next may start.
pub(super) type Stagger = tokio::sync::Mutex<BTreeSet<String>>;

/// ss takes no names.
fn socket(url: &str) -> Option<SocketAddr> {
    Url::parse(url).and_then(|url| Some(SocketAddr::new(url.host.parse().ok()?, url.port)))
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
        let can_hang_up = self.run(host, call!(SOCKETS, "require_closing"), SCRIPT_DEADLINE).await.is_ok();
        let mut started = self.stagger.lock().await;
        started.insert(launch.peer_url.clone());
        let later = self.peer_sockets(cluster, &started).filter(|_| can_hang_up);
        self.launch_if_down(change, cluster, launch).await?;
        // Or the next member could find the port closed, and the two would never compare their hashes.
        self.await_peer_port(host, &url).await;
        let _kept = later.is_none().then_some(started);
        let checked = self.await_peer_answer(host, &url, db_size);
        let hanging_up = match later.filter(|later| !later.is_empty()) {
            Some(later) => {
                let calls: Vec<String> = later.iter().map(|socket| format!("dst {socket}")).collect();
                let (calls, seconds) = (format!("( {} )", calls.join(" or ")), self.patience(db_size).as_secs());
                self.fleet().spawn(host, &call!(SOCKETS, "hang_up_on", calls, seconds)).await.ok()
            }
            None => None,
        };
        match hanging_up {
            Some(process) => hang_up_until(process, checked).await,
            None => drop(checked.await),
        }
        Ok(())
    }

    /// Of the cluster's members that this step has yet to start. `None` if one has a name in place of an address.
    fn peer_sockets(&self, cluster: &ClusterRef, started: &BTreeSet<String>) -> Option<Vec<SocketAddr>> {
        let changes = self.step.changes().into_iter().filter(|change| change.cluster() == Some(cluster.kind));
        let urls = changes.filter_map(|change| match change.repair()? {
            Repair::Launch { launch, .. } => Some(&launch.peer_url),
            _ => None,
        });
        urls.filter(|url| !started.contains(*url)).map(|url| socket(url)).collect()
    }
}

/// Soon after the check a connection may carry a proposal, which etcd would repeat only after many seconds. So one
/// script stays ready on the host, no request queues behind another, and it has ended before the election is called.
async fn hang_up_until(mut process: Process, checked: impl Future) {
    const PAUSE: Duration = Duration::from_millis(80);
    let hanging_up = async {
        while process.stdin.write_all(b"\n").await.is_ok() && process.stdout.read_u8().await.is_ok() {
            tokio::time::sleep(PAUSE).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        biased;
        _ = checked => {}
        () = hanging_up => {}
    }
    let _ = process.stdin.shutdown().await;
    let _ = tokio::time::timeout(SCRIPT_DEADLINE, process.exit).await;
}
