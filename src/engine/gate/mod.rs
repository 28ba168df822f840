//! The one gate for all that disrupts. Whatever a plan says, it looks at the cluster before each such change, after
//! each such step, and before a run may succeed. It knows a change only by its effects.

mod checks;
mod clients;
mod objection;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::future::join_all;

use self::checks::Expected;
pub(super) use self::objection::Objection;
use super::hand_over::HandOver;
use super::live::Live;
use super::wait::{Try, poll};
use super::{Cause, Failure, all_of, api_server, start};
use crate::diagnostic::Diagnostic;
use crate::etcd::Id;
use crate::observe::{Facts, Fleet};
use crate::plan::effects::{Effects, Membership, Stop};
use crate::plan::{ApiServerRestart, Change, ClusterRef, Expectation, Op, Plan};
use crate::runtime::static_pod::ApiServer;

/// Enough for a member that has just been started, or given a new certificate, to find the others.
const SETTLING: Duration = Duration::from_secs(30);

pub struct Gate<'a> {
    fleet: &'a Fleet,
    expectations: &'a [Expectation],
    api_servers: &'a [(String, ApiServer)],
    /// By cluster name.
    expected: Mutex<BTreeMap<&'static str, Expected>>,
}

impl<'a> Gate<'a> {
    pub fn new(fleet: &'a Fleet, plan: &'a Plan) -> Self {
        let found = |expectation: &Expectation| {
            let Expectation { cluster, members, alarms, .. } = expectation.clone();
            (cluster.kind.name, Expected { members, alarms, ..Expected::default() })
        };
        Self {
            fleet,
            expectations: &plan.expectations,
            api_servers: &plan.api_servers,
            expected: Mutex::new(plan.expectations.iter().map(found).collect()),
        }
    }

    fn all_expected(&self) -> MutexGuard<'_, BTreeMap<&'static str, Expected>> {
        self.expected.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn expected(&self, cluster: &ClusterRef) -> Expected {
        self.all_expected().get(cluster.kind.name).cloned().unwrap_or_default()
    }

    /// Waits until a change may begin. A change of trust concerns every cluster that is meant to serve.
    pub(super) async fn admit(&self, change: &Change, patience: Duration) -> Result<(), Failure> {
        let effects = change.effects();
        let clusters: Vec<&ClusterRef> = match &change.op {
            Op::Cluster(cluster, _) => vec![cluster],
            _ => self.expectations.iter().filter(|one| one.serving.is_some()).map(|one| &one.cluster).collect(),
        };
        let Effects { stops, changes_members, discards, changes_trust, restarts_api_server, .. } = &effects;
        let is_guarded = stops.is_some()
            || changes_members.is_some()
            || discards.is_some()
            || *changes_trust
            || *restarts_api_server;
        for cluster in clusters.into_iter().filter(|_| is_guarded) {
            poll(patience, async || self.admit_now(&Live::observe(self.fleet, cluster).await, change, &[]).await)
                .await?;
        }
        match &change.op {
            Op::RestartApiServer(restart) => {
                poll(patience, async || Ok(self.has_stand_in(&change.host, restart).await)).await
            }
            _ => Ok(()),
        }
    }

    /// The last API server that is ready is not stopped.
    async fn has_stand_in(&self, host: &str, restart: &ApiServerRestart) -> Try<()> {
        for (other, stand_in) in &restart.stand_ins {
            if api_server::is_ready(self.fleet, other, stand_in).await {
                return Try::Done(());
            }
        }
        if restart.stand_ins.is_empty() || !api_server::is_ready(self.fleet, host, &restart.api_server).await {
            return Try::Done(());
        }
        let problem = Diagnostic::new(format!("the API server on {host} is the only one that is ready"));
        Try::Again(Cause::Refused.because(problem.hint("mend the others first, or pass --allow-downtime")))
    }

    /// Whether a change may begin in the cluster as it was just seen. If so, its member no longer leads.
    pub(super) async fn admit_now(
        &self,
        live: &Live<'_>,
        change: &Change,
        also_leaving: &[Id],
    ) -> Result<Try<()>, Failure> {
        let (effects, cluster) = (change.effects(), live.cluster);
        let leaving = match (effects.stops, &effects.changes_members) {
            // A joiner gets its data from the leader.
            _ if effects.copies_data => live.health.leader().filter(|leader| cluster.unproven.contains(leader)),
            (Some(Stop::Member { id, .. }), _) | (_, &Some(Membership::Remove { id, .. })) => Some(id),
            _ => None,
        };
        let is_down = matches!(effects.stops, Some(Stop::Member { id, .. }) if !live.health.is_serving(id))
            && start::is_down(self.fleet, &change.host, cluster).await?;
        let check =
            |live: &Live<'_>| match checks::before(live, &self.expected(cluster), &change.host, &effects, is_down) {
                Ok(()) => Ok(Try::Done(())),
                Err(objection) => judge(Cause::Refused, cluster, objection),
            };
        let verdict = check(live)?;
        let (Try::Done(()), Some(member)) = (&verdict, leaving) else { return Ok(verdict) };
        match live.hand_over(member, also_leaving, effects.holds_requests).await {
            Ok(HandOver::AtOnce) => Ok(Try::Done(())),
            Ok(HandOver::AfterHold) => check(&Live::observe(self.fleet, cluster).await),
            Err(error) => {
                judge(Cause::Failed, cluster, Objection::LeadNotHandedOver { member: live.label(member), error })
            }
        }
    }

    /// etcd may make a removal wait for seconds, and the cluster can change meanwhile.
    pub(super) fn admit_removal_again(live: &Live<'_>, member: Id) -> Result<(), Failure> {
        checks::can_be_removed(live, member)
            .map_err(|objection| Cause::Refused.because(objection.explain(live.cluster.kind.name)))
    }

    /// Called when a change has been made.
    pub(super) fn follow(&self, change: &Change) {
        if let Some((kind, membership)) = change.cluster().zip(change.effects().changes_members) {
            self.all_expected().entry(kind.name).or_default().follow(&membership);
        }
    }

    /// Waits until each cluster that these changes disrupted is as expected again.
    pub(super) async fn confirm(&self, changes: &[&Change], patience: Duration) -> Result<(), Vec<Failure>> {
        let mut disrupted: BTreeMap<&str, (&ClusterRef, &Change)> = BTreeMap::new();
        for change in changes.iter().filter(|change| change.effects().must_be_survived()) {
            if let Op::Cluster(cluster, _) = &change.op {
                disrupted.insert(cluster.kind.name, (cluster, change));
            }
        }
        let confirm = async |(cluster, change): (&ClusterRef, &Change)| {
            let outcome = poll(patience, async || {
                let live = Live::observe(self.fleet, cluster).await;
                if let Err(objection) = checks::after(&live, &self.expected(cluster)).await {
                    return judge(Cause::Failed, cluster, objection);
                }
                let seen =
                    Expected { members: live.members(), alarms: Some(live.health.alarms()), ..Expected::default() };
                self.all_expected().insert(cluster.kind.name, seen);
                Ok(Try::Done(()))
            });
            let (action, target) = change.describe();
            let place = format!("the run stopped after this step: {}: {action} {target}", change.host);
            outcome.await.map_err(|failure| failure.detail(place))
        };
        all_of(join_all(disrupted.into_values().map(confirm)).await)
    }

    /// Exit 0 means that each cluster has the expected members and accepts writes. `fresh` saves the first look.
    pub async fn conclude(&self, fresh: Option<&Facts>) -> Result<(), Vec<Failure>> {
        let conclude = async |cluster: &ClusterRef, serving: &[String]| {
            let mut seen = fresh.and_then(|facts| facts.clusters.get(cluster.kind.name)).cloned();
            poll(SETTLING, async || {
                let live = match seen.take() {
                    Some(facts) => Live::new(self.fleet, cluster, facts),
                    None => Live::observe(self.fleet, cluster).await,
                };
                let Err(objection) = checks::at_the_end(&live, &self.expected(cluster), serving).await else {
                    return Ok(Try::Done(()));
                };
                if let Objection::NotServing { host } = &objection
                    && start::is_down(self.fleet, host, cluster).await.unwrap_or(false)
                {
                    let failure = Cause::Failed.because(objection.clone().explain(cluster.kind.name));
                    return Err(start::with_log(self.fleet, host, cluster, failure).await);
                }
                judge(Cause::Failed, cluster, objection)
            })
            .await
        };
        let due = self.expectations.iter().filter_map(|one| Some((&one.cluster, one.serving.as_ref()?)));
        all_of(join_all(due.map(|(cluster, serving)| conclude(cluster, serving))).await)
    }
}

fn judge(cause: Cause, cluster: &ClusterRef, objection: Objection) -> Result<Try<()>, Failure> {
    let is_final = objection.is_final();
    let cause = if matches!(objection, Objection::AlreadyAMember { .. }) { Cause::Outdated } else { cause };
    let failure = cause.because(objection.explain(cluster.kind.name));
    if is_final { Err(failure) } else { Ok(Try::Again(failure)) }
}
