//! Moves the lead off a member that is about to leave.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::Instant;

use super::live::Live;
use crate::etcd::{self, Client, Id};
use crate::host::shell::SOCKETS;
use crate::observe::Probe;
use crate::script::{Script, call};
use crate::spec::Kind;

const HOLD_DEADLINE: Duration = Duration::from_secs(10);
/// As in `hold_requests`.
const LONGEST_HOLD: Duration = Duration::from_secs(2);
const FIRST_RETRANSMISSION: Duration = Duration::from_millis(250);

pub(super) enum HandOver {
    AtOnce,
    /// It took long enough for the cluster to have changed since it was seen.
    AfterHold,
}

fn table(kind: &Kind) -> String {
    format!("etcdform_{}", kind.name.replace('-', "_"))
}

/// Also deletes what a killed run left.
pub(super) fn release(kind: &Kind) -> Script {
    call!(SOCKETS, "release_requests", table(kind))
}

impl Live<'_> {
    /// Moves leadership off `member`, if it leads, preferring a successor that is not in `also_leaving`.
    pub async fn hand_over(&self, member: Id, also_leaving: &[Id], holds: bool) -> Result<HandOver, etcd::Error> {
        let leader = self.health.probe(member).filter(|_| self.health.leader() == Some(member));
        let Some((leader, successor)) = leader.zip(self.successor(member, also_leaving)) else {
            return Ok(HandOver::AtOnce);
        };
        let leader = leader.client(self.fleet).await?;
        let moving = leader.move_leader(successor);
        if holds {
            self.holding_requests(moving).await.map(|()| HandOver::AfterHold)
        } else {
            moving.await.map(|()| HandOver::AtOnce)
        }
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
        let table = table(self.cluster.kind);
        // All that is slow comes first, so that no member's hold runs out while another's is being set up.
        let members = join_all(self.voters().into_iter().map(|id| self.prepare_hold(id, &table))).await;
        let members: Vec<(&str, Client)> = members.into_iter().flatten().collect();
        let began = Instant::now();
        let hold = async |(host, client): &(&str, Client)| {
            self.attempt(host, call!(SOCKETS, "hold_requests", table).with(self.client_ports(host))).await;
            // This follows the member's earlier requests to the leader, so they have arrived when it returns.
            let _ = tokio::time::timeout(LONGEST_HOLD / 2, client.read_through_quorum()).await;
        };
        join_all(members.iter().map(hold)).await;
        let outcome = work.await;
        join_all(members.iter().map(|(host, _)| self.attempt(host, release(self.cluster.kind)))).await;
        // TCP doubles its pause at each try. What was held must get through before its member stops, or is held again.
        if !members.is_empty() {
            tokio::time::sleep(began.elapsed().min(LONGEST_HOLD) + FIRST_RETRANSMISSION).await;
        }
        outcome
    }

    /// Gives the member's host, and a connection that the hold will spare.
    async fn prepare_hold(&self, member: Id, table: &str) -> Option<(&str, Client)> {
        let is_own = |probe: &&Probe| probe.remote.is_none() && self.health.is_serving(member);
        let probe = self.health.probe(member).filter(is_own)?;
        let (host, client) = (probe.from.as_str(), probe.client(self.fleet).await.ok()?);
        let script = call!(SOCKETS, "prepare_hold", table).with(self.client_ports(host));
        self.attempt(host, script).await.then_some((host, client))
    }

    fn client_ports(&self, host: &str) -> BTreeSet<u16> {
        self.fleet.listeners(self.cluster.kind, host).iter().map(|url| url.port).collect()
    }

    async fn attempt(&self, host: &str, script: Script) -> bool {
        let outcome = self.fleet.run_for_text(host, &script, HOLD_DEADLINE).await;
        outcome.inspect_err(|error| tracing::debug!("{host}: {script:?} failed: {}", error.diagnostic.message)).is_ok()
    }
}
