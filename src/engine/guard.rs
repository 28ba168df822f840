//! The look at a live cluster that comes right before anything is stopped or removed.

use super::{Cause, Failure, Try, Worker, poll};
use crate::etcd::{self, Client, Id};
use crate::facts::{ClusterFacts, Health};
use crate::host::service::State;
use crate::plan::{Change, ClusterRef};
use crate::state::quorum::{Quorum, Voter};

/// A cluster as it is this moment.
pub(super) struct Live<'a> {
    cluster: &'a ClusterRef,
    pub health: Health,
}

impl Live<'_> {
    pub fn label(&self, member: Id) -> String {
        let local = || self.health.probe(member).filter(|probe| probe.remote.is_none()).map(|probe| probe.from.clone());
        // Quorum arithmetic goes by label, so a name that a host or another member shares will not do.
        let listed = || {
            let member_list = self.health.last_known_member_list()?;
            let label = member_list.iter().find(|peer| peer.id == member)?.label();
            let is_shared = member_list.iter().any(|peer| {
                let host = self.health.probe(peer.id).map(|probe| &probe.from);
                peer.id != member && (peer.name == label || self.cluster.hosts.get(&peer.id).or(host) == Some(&label))
            });
            (!is_shared).then_some(label)
        };
        self.cluster.hosts.get(&member).cloned().or_else(local).or_else(listed).unwrap_or_else(|| member.to_string())
    }

    fn voters(&self) -> Vec<Id> {
        match self.health.last_known_member_list() {
            Some(member_list) => member_list.iter().filter(|peer| !peer.is_learner).map(|peer| peer.id).collect(),
            None => self.cluster.hosts.keys().copied().collect(),
        }
    }

    pub fn quorum(&self) -> Quorum {
        let voter = |id| Voter { label: self.label(id), healthy: self.health.is_serving(id) };
        Quorum { cluster: self.cluster.kind.name, voters: self.voters().into_iter().map(voter).collect() }
    }
}

impl Worker<'_> {
    pub(super) async fn look<'c>(&self, cluster: &'c ClusterRef) -> Live<'c> {
        Live { cluster, health: ClusterFacts::observe(self.fleet(), cluster.kind).await.health(&cluster.lineage) }
    }

    /// A connection to a serving member other than `avoiding`, the leader if possible.
    pub(super) async fn serving_client(&self, live: &Live<'_>, avoiding: Option<Id>) -> Result<Client, etcd::Error> {
        let candidates = live.health.leader().into_iter().chain(live.voters());
        let chosen = candidates
            .filter(|id| live.health.is_serving(*id) && Some(*id) != avoiding)
            .find_map(|id| live.health.probe(id));
        chosen.ok_or_else(|| etcd::Error::Unavailable(live.quorum().summary()))?.client(self.fleet()).await
    }

    /// Only systemd's word makes a member known to be down. One that does not answer may still be voting.
    pub(super) async fn unit_state(&self, host: &str, cluster: &ClusterRef) -> Result<State, Failure> {
        let reply = self.fleet().run(host, &State::query(cluster.kind), super::SCRIPT_DEADLINE).await;
        Ok(State::parse(&String::from_utf8_lossy(&reply.map_err(|error| Failure::on(host, error))?)))
    }

    /// Moves leadership off `member`, if it leads, preferring a successor that is not in `also_leaving`.
    pub(super) async fn hand_over(&self, live: &Live<'_>, member: Id, also_leaving: &[Id]) -> Try<()> {
        let rank = |id: &Id| {
            (
                !also_leaving.contains(id),
                live.cluster.hosts.contains_key(id),
                live.health.report(*id).map(|r| r.status.applied_index),
            )
        };
        let successor =
            live.voters().into_iter().filter(|id| *id != member && live.health.is_serving(*id)).max_by_key(rank);
        let leads = live.health.leader() == Some(member);
        let Some((leader, successor)) = live.health.probe(member).filter(|_| leads).zip(successor) else {
            return Try::Done(());
        };
        match async { leader.client(self.fleet()).await?.move_leader(successor).await }.await {
            Ok(()) => Try::Done(()),
            Err(error) => Try::Again(
                Failure::new(format!(
                    "{} did not hand over the lead of {}",
                    live.label(member),
                    live.cluster.kind.name
                ))
                .detail(error),
            ),
        }
    }

    pub(super) async fn clear_to_stop(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        member: Id,
        allow_downtime: bool,
    ) -> Result<(), Failure> {
        poll(self.grace(), async || {
            let live = self.look(cluster).await;
            if !live.health.is_serving(member) && self.unit_state(&change.host, cluster).await? == State::Down {
                return Ok(Try::Done(()));
            }
            Ok(match live.quorum().may_stop(&live.label(member), "stopping") {
                Err(cost) if !allow_downtime => Try::Again(Cause::Refused.because(cost)),
                _ => self.hand_over(&live, member, &[]).await,
            })
        })
        .await
    }

    pub(super) async fn clear_to_remove(&self, cluster: &ClusterRef, member: Id) -> Result<(), Failure> {
        poll(self.grace(), async || {
            let live = self.look(cluster).await;
            if live.health.member_list().is_some() && !live.voters().contains(&member) {
                return Ok(Try::Done(()));
            }
            Ok(match live.quorum().may_remove(&live.label(member)) {
                Err(cost) => Try::Again(Cause::Refused.because(cost)),
                Ok(()) => self.hand_over(&live, member, &[]).await,
            })
        })
        .await
    }
}
