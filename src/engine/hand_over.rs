//! Moves the lead off a member that is about to leave.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;

use super::live::Live;
use crate::etcd::{self, Client, Id};
use crate::host::shell::SOCKETS;
use crate::script::{Script, call};

const HOLD_DEADLINE: Duration = Duration::from_secs(10);

impl Live<'_> {
    /// Moves leadership off `member`, if it leads, preferring a successor that is not in `also_leaving`.
    pub async fn hand_over(&self, member: Id, also_leaving: &[Id]) -> Result<(), etcd::Error> {
        let leader = self.health.probe(member).filter(|_| self.health.leader() == Some(member));
        let Some((leader, successor)) = leader.zip(self.successor(member, also_leaving)) else { return Ok(()) };
        let leader = leader.client(self.fleet).await?;
        let moving = leader.move_leader(successor);
        if self.cluster.has_api_servers { self.holding_requests(moving).await } else { moving.await }
    }

    fn successor(&self, member: Id, also_leaving: &[Id]) -> Option<Id> {
        let rank = |id: &Id| {
            let applied = self.health.report(*id).map(|report| report.status.applied_index);
            (
                !self.cluster.unproven.contains(id),
                !also_leaving.contains(id),
                self.cluster.hosts.contains_key(id),
                applied,
            )
        };
        self.voters().into_iter().filter(|id| *id != member && self.health.is_serving(*id)).max_by_key(rank)
    }

    /// etcd drops what is proposed while the lead changes hands, and an API server does not repeat a write. So requests
    /// wait at the members' doors meanwhile. Where that cannot be done, the lead moves all the same.
    async fn holding_requests<T>(&self, work: impl Future<Output = T>) -> T {
        // Connected first, since a new connection would be held too.
        let members = join_all(self.voters().into_iter().map(|id| self.connect_on_its_host(id))).await;
        let members: Vec<(&str, Client)> = members.into_iter().flatten().collect();
        let table = format!("etcdform_{}", self.cluster.kind.name.replace('-', "_"));
        let hold = async |(host, client): &(&str, Client)| {
            let ports: BTreeSet<u16> =
                self.fleet.listeners(self.cluster.kind, host).iter().map(|url| url.port).collect();
            self.attempt(host, call!(SOCKETS, "hold_requests", table).with(ports)).await;
            // This follows the member's earlier requests to the leader, so they have arrived when it returns.
            let _ = client.read_through_quorum().await;
        };
        join_all(members.iter().map(hold)).await;
        let outcome = work.await;
        join_all(members.iter().map(|(host, _)| self.attempt(host, call!(SOCKETS, "release_requests", table)))).await;
        outcome
    }

    async fn connect_on_its_host(&self, member: Id) -> Option<(&str, Client)> {
        let probe =
            self.health.probe(member).filter(|probe| probe.remote.is_none() && self.health.is_serving(member))?;
        Some((&probe.from, probe.client(self.fleet).await.ok()?))
    }

    async fn attempt(&self, host: &str, script: Script) {
        if let Err(error) = self.fleet.run_for_text(host, &script, HOLD_DEADLINE).await {
            tracing::debug!("{host}: {script:?} failed: {}", error.diagnostic.message);
        }
    }
}
