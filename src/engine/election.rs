//! Spares a new cluster the wait for its first election, which etcd draws at random from up to an election timeout.
//!
//! Nothing depends on it: where it fails, the members hold the election by themselves.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::Worker;
use crate::etcd::{Candidate, Id, Url};
use crate::plan::{ClusterRef, Launch};

/// By cluster, how many of the members that a step starts can be asked for their votes.
#[derive(Default)]
pub(super) struct Turnout(Mutex<BTreeMap<&'static str, usize>>);

impl Turnout {
    /// Counts one more, and gives the sum.
    fn add(&self, cluster: &ClusterRef) -> usize {
        let mut counts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *counts.entry(cluster.kind.name).and_modify(|count| *count += 1).or_insert(1)
    }
}

/// A member that has just been started, with all the others of its new cluster.
pub(super) struct Voter<'a> {
    pub host: &'a str,
    pub cluster: &'a ClusterRef,
    pub launch: &'a Launch,
    pub id: Id,
    /// The size of the cluster.
    pub among: usize,
    pub db_size: u64,
}

impl Worker<'_> {
    /// `serving` is the wait for the member to serve.
    pub(super) async fn hastening_election<T>(&self, voter: Voter<'_>, serving: impl Future<Output = T>) -> T {
        let hastening = async {
            self.stand_if_last(voter).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            outcome = serving => outcome,
            never = hastening => never,
        }
    }

    /// A candidate that found no majority would make the wait longer. The last member to answer finds all the others.
    async fn stand_if_last(&self, Voter { host, cluster, launch, id, among, db_size }: Voter<'_>) {
        // A member passes the call over until it has applied its member list.
        const CALLS: usize = 4;
        const PAUSE: Duration = Duration::from_millis(250);
        // A lone member elects itself at once.
        let Some(url) = Url::parse(&launch.peer_url).filter(|_| among > 1) else { return };
        self.await_peer_port(host, &url).await;
        if !self.await_peer_answer(host, &url, db_size).await || self.turnout.add(cluster) != among {
            return;
        }
        let (Ok(link), Ok(tls)) = (self.fleet().link(host), self.fleet().tls(host, url.is_tls)) else { return };
        let candidate = Candidate { cluster: cluster.lineage.id, member: id, version: launch.version };
        for _ in 0..CALLS {
            if let Err(error) = link.call_election(&url.address(), tls.as_ref(), candidate).await {
                return tracing::debug!("{host}: no election could be called: {error}");
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}
