//! Starts restored members so that no two wait for each other.
//!
//! A member opens its peer port before it checks its hash against its peers', and answers there only afterwards. Two
//! that start together so wait for each other until that times out, whereas a closed port is passed over at once. So
//! the members get an order, and each finds the ports of the later ones closed until those answer.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};

use super::start::is_down;
use super::{Failure, SCRIPT_DEADLINE, Worker, hand_over};
use crate::etcd::Url;
use crate::host::shell::SOCKETS;
use crate::plan::{Change, ClusterRef, Launch, Op, Repair};
use crate::script::{Script, call};
use crate::spec::Kind;
use crate::transport::Process;

/// How far a step's members are, by their peer URLs.
#[derive(Default)]
pub(super) struct Stagger {
    /// A member holds the lock until the next may start.
    started: Mutex<BTreeSet<String>>,
    /// Those that have finished their check, or are no longer waited for.
    checked: watch::Sender<BTreeSet<String>>,
}

fn table(kind: &Kind) -> String {
    format!("{}_start", hand_over::table(kind))
}

/// Deletes the idle table that a killed run may have left.
pub(super) fn release(kind: &Kind) -> Script {
    call!(SOCKETS, "release_requests", table(kind))
}

/// `None` for a name, which could stand for other addresses on the host than here.
fn socket(url: &str) -> Option<SocketAddr> {
    Url::parse(url).and_then(|url| Some(SocketAddr::new(url.host.parse().ok()?, url.port)))
}

impl Worker<'_> {
    /// Where the host can refuse its member's calls to later members, the next starts as soon as this one's
    /// port is open. Otherwise it starts when this one has finished its check.
    pub(super) async fn launch_in_turn(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        launch: &Launch,
        db_size: u64,
    ) -> Result<(), Failure> {
        let host = &change.host;
        let mut started = self.stagger.started.lock().await;
        started.insert(launch.peer_url.clone());
        let later = self.yet_to_start(cluster, &started).await;
        let refusing = self.refuse_calls(host, cluster, &later, db_size).await;
        let may_overlap = refusing.is_some();
        let checking = async {
            self.launch_if_down(change, cluster, launch).await?;
            let Some(url) = Url::parse(&launch.peer_url) else { return Ok(()) };
            // Or the next member could find the port closed, and the two would never compare their hashes.
            self.await_peer_port(host, &url).await;
            let _kept = (!may_overlap).then_some(started);
            self.await_peer_answer(host, &url, db_size).await;
            Ok(())
        };
        let all_checked = async {
            let outcome = checking.await;
            self.stagger.checked.send_modify(|checked| _ = checked.insert(launch.peer_url.clone()));
            // A call that waited at a later member would time out there, and leave a dead connection behind. That
            // can swallow the member's first proposal, which etcd repeats only after many seconds.
            if outcome.is_ok() && may_overlap {
                let mut checked = self.stagger.checked.subscribe();
                tokio::select! {
                    biased;
                    _ = timeout(self.patience(db_size), checked.wait_for(|checked| later.is_subset(checked))) => {}
                    () = self.until_failing() => {}
                }
            }
            outcome
        };
        match refusing {
            Some(process) => refuse_until(process, all_checked).await,
            None => all_checked.await,
        }
    }

    /// The peer URLs of the cluster's members that this step has yet to start in turn. One that an interrupted run
    /// started is not among them: it makes no further check, so only a call to it compares the two hashes.
    async fn yet_to_start(&self, cluster: &ClusterRef, started: &BTreeSet<String>) -> BTreeSet<String> {
        let url_if_due = async |change: &Change| {
            let (Op::Cluster(own, _), Repair::Launch { launch, in_turn: true, .. }) = (&change.op, change.repair()?)
            else {
                return None;
            };
            let is_waiting = own.kind == cluster.kind && !started.contains(&launch.peer_url);
            (is_waiting && is_down(self.fleet(), &change.host, own).await.ok()?).then(|| launch.peer_url.clone())
        };
        join_all(self.step.changes().into_iter().map(url_if_due)).await.into_iter().flatten().collect()
    }

    /// The script that makes a host refuse new connections to these URLs. `None` if there are none, or if it cannot.
    async fn refuse_calls(
        &self,
        host: &str,
        cluster: &ClusterRef,
        urls: &BTreeSet<String>,
        db_size: u64,
    ) -> Option<Process> {
        let sockets = urls.iter().map(|url| socket(url)).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())?;
        let words = sockets.iter().flat_map(|socket| [socket.ip().to_string(), socket.port().to_string()]);
        let seconds = self.patience(db_size).saturating_mul(2).saturating_add(SCRIPT_DEADLINE).as_secs();
        let script = call!(SOCKETS, "refuse_calls", table(cluster.kind), seconds).with(words);
        let mut process = self.fleet().spawn(host, &script).await.ok()?;
        timeout(SCRIPT_DEADLINE, renew(&mut process)).await.ok()?.then_some(process)
    }
}

async fn renew(process: &mut Process) -> bool {
    process.stdin.write_all(b"\n").await.is_ok() && process.stdout.read_u8().await.is_ok_and(|said| said == b'y')
}

async fn refuse_until<T>(mut process: Process, end: impl Future<Output = T>) -> T {
    /// Well within the time after which the kernel ends the refusal.
    const PAUSE: Duration = Duration::from_secs(1);
    let renewing = async {
        sleep(PAUSE).await;
        while renew(&mut process).await {
            sleep(PAUSE).await;
        }
        std::future::pending().await
    };
    let outcome = tokio::select! {
        biased;
        outcome = end => outcome,
        never = renewing => never,
    };
    let _ = process.stdin.shutdown().await;
    let _ = timeout(SCRIPT_DEADLINE, process.exit).await;
    outcome
}
