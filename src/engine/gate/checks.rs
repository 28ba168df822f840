//! What must be true of a live cluster before a step, after it, and at the end of a run.

use std::collections::BTreeSet;

use super::Objection;
use crate::engine::live::Live;
use crate::etcd::{Id, Peer};
use crate::observe::Probe;
use crate::plan::effects::{Effects, Interruption, Loss, Membership, Stop};

/// A cluster as the run has left it so far. `None` is what was never seen.
#[derive(Clone, Debug, Default)]
pub(super) struct Expected {
    pub members: Option<BTreeSet<Id>>,
    /// The peer URLs of members that have joined since `members` was seen.
    pub arrivals: BTreeSet<String>,
    pub alarms: Option<BTreeSet<String>>,
}

impl Expected {
    pub fn follow(&mut self, change: &Membership) {
        match change {
            // A snapshot or a log may carry alarms along.
            Membership::Bootstrap(members) | Membership::Rebuilt(members) => {
                *self = Self { members: Some(members.clone()), ..Self::default() };
            }
            Membership::Add { peer_url, .. } => self.arrivals.extend([peer_url.clone()]),
            Membership::Remove { id, .. } => {
                if let Some(members) = &mut self.members {
                    members.remove(id);
                }
            }
        }
    }
}

/// `is_down` says that the runtime has no process for the host's member. One that only does not answer may still vote.
pub(super) fn before(
    live: &Live<'_>,
    expected: &Expected,
    host: &str,
    effects: &Effects,
    is_down: bool,
) -> Result<(), Objection> {
    match effects.stops {
        Some(Stop::Member { id, how, allow_downtime }) if !is_down && !allow_downtime => keeps_quorum(live, id, how)?,
        Some(Stop::FormerMember(id)) if is_member(live, host, id)? => {
            let host = host.to_owned();
            return Err(match effects.changes_members {
                Some(Membership::Add { .. }) if effects.discards.is_none() => Objection::AlreadyAMember { host },
                _ => Objection::StillAMember { host },
            });
        }
        Some(Stop::Survivor) => has_no_quorum(live)?,
        Some(Stop::OtherSide) => serves_without(live, host)?,
        Some(Stop::Member { .. } | Stop::FormerMember(_) | Stop::WholeCluster) | None => {}
    }
    match &effects.changes_members {
        Some(Membership::Remove { id, .. }) => can_be_removed(live, *id)?,
        Some(Membership::Bootstrap(_)) => is_the_only_cluster(live)?,
        Some(Membership::Add { .. } | Membership::Rebuilt(_)) | None => {}
    }
    if matches!(effects.discards, Some(Loss::SetAside | Loss::Unused | Loss::Purge)) && effects.stops.is_none() {
        is_stopped(live, host)?;
    }
    if relies_on_members(effects) {
        // Removing a member that has made itself a cluster of its own is the cure for that.
        let leaving = if let Some(Membership::Remove { id, .. }) = effects.changes_members { Some(id) } else { None };
        has_members(live, expected, leaving)?;
    }
    Ok(())
}

/// Whether the plan's member list is part of why the step is right. A new list is only checked afterwards.
fn relies_on_members(effects: &Effects) -> bool {
    let makes_the_list = matches!(effects.changes_members, Some(Membership::Bootstrap(_) | Membership::Rebuilt(_)));
    effects.changes_trust || effects.restarts_api_server || effects.must_be_survived() && !makes_the_list
}

pub(super) async fn after(live: &Live<'_>, expected: &Expected) -> Result<(), Objection> {
    if live.health.member_list().is_none() {
        return Err(Objection::NoQuorum { summary: live.quorum().summary() });
    }
    has_members(live, expected, None)?;
    let alarms = live.health.alarms();
    let is_new = |alarm: &&String| expected.alarms.as_ref().is_some_and(|known| !known.contains(*alarm));
    if let Some(alarm) = alarms.iter().find(is_new) {
        return Err(Objection::Alarm(alarm.clone()));
    }
    // Under an alarm that was there before, the steps may be what ends it.
    if alarms.is_empty() { accepts_write(live).await } else { Ok(()) }
}

pub(super) async fn at_the_end(live: &Live<'_>, expected: &Expected, serving: &[String]) -> Result<(), Objection> {
    after(live, &Expected { alarms: Some(BTreeSet::new()), ..expected.clone() }).await?;
    match serving.iter().find(|host| !live.serves_on(host)) {
        Some(host) => Err(Objection::NotServing { host: host.clone() }),
        None => Ok(()),
    }
}

fn keeps_quorum(live: &Live<'_>, member: Id, how: Interruption) -> Result<(), Objection> {
    let doing = match how {
        Interruption::Restart | Interruption::Start => "restarting",
        Interruption::Hold => "stopping",
        Interruption::Pause => "defragmenting",
    };
    live.quorum().may_stop(&live.label(member), doing).map_err(Objection::Quorum)
}

pub(super) fn can_be_removed(live: &Live<'_>, member: Id) -> Result<(), Objection> {
    if live.health.member_list().is_some() && !live.voters().contains(&member) {
        return Ok(());
    }
    live.quorum().may_remove(&live.label(member)).map_err(Objection::Quorum)
}

fn is_member(live: &Live<'_>, host: &str, stored: Option<Id>) -> Result<bool, Objection> {
    let running = live.health.on(host).and_then(Probe::report).map(|report| report.status.member);
    let members = live.members().ok_or_else(|| Objection::NoQuorum { summary: live.quorum().summary() })?;
    Ok(running.into_iter().chain(stored).any(|id| members.contains(&id)))
}

fn has_no_quorum(live: &Live<'_>) -> Result<(), Objection> {
    if live.health.member_list().is_some() { Err(Objection::HasQuorum) } else { Ok(()) }
}

/// The side that stays may have the same IDs as the one that goes, so it is known by its hosts.
fn serves_without(live: &Live<'_>, host: &str) -> Result<(), Objection> {
    let kept = live.cluster.hosts.values().filter(|kept| *kept != host);
    let mut reports = kept.filter_map(|kept| live.facts.on(kept)?.report());
    match reports.any(|report| report.serving && report.status.cluster == live.cluster.lineage.id) {
        true => Ok(()),
        false => Err(Objection::NoQuorum { summary: "the side that was to stay no longer serves".into() }),
    }
}

fn is_the_only_cluster(live: &Live<'_>) -> Result<(), Objection> {
    let mut answers = live.facts.probes.iter().filter_map(|probe| Some((&probe.from, probe.report()?.status.cluster)));
    match answers.find(|(_, cluster)| *cluster != live.cluster.lineage.id) {
        Some((host, cluster)) => Err(Objection::AnotherCluster { host: host.clone(), cluster }),
        None => Ok(()),
    }
}

fn is_stopped(live: &Live<'_>, host: &str) -> Result<(), Objection> {
    match live.facts.on(host).is_some_and(|probe| probe.report().is_some() || probe.served.is_some()) {
        true => Err(Objection::StillRunning { host: host.to_owned() }),
        false => Ok(()),
    }
}

/// Asks every member that serves, since one that has made itself a cluster of its own keeps the ID.
fn has_members(live: &Live<'_>, expected: &Expected, leaving: Option<Id>) -> Result<(), Objection> {
    let Some(members) = &expected.members else { return Ok(()) };
    let has_arrived = |peer: &Peer, url: &String| peer.has_url(url) && !peer.is_learner;
    let seceded = live.health.seceded().filter(|report| Some(report.status.member) != leaving);
    let serving = live.health.reports().filter(|report| report.serving).chain(seceded);
    for listed in serving.filter_map(|report| report.members.as_ref()) {
        let gone = members.iter().filter(|id| listed.iter().all(|peer| peer.id != **id)).map(|id| live.label(*id));
        let awaited = expected.arrivals.iter().filter(|url| !listed.iter().any(|peer| has_arrived(peer, url)));
        let new = listed
            .iter()
            .filter(|peer| !members.contains(&peer.id) && !expected.arrivals.iter().any(|url| peer.has_url(url)));
        let (gone, new): (Vec<String>, Vec<String>) =
            (gone.chain(awaited.cloned()).collect(), new.map(Peer::label).collect());
        if !gone.is_empty() || !new.is_empty() {
            return Err(Objection::MembersChanged { gone, new });
        }
    }
    Ok(())
}

async fn accepts_write(live: &Live<'_>) -> Result<(), Objection> {
    async { live.serving_client(None).await?.try_write().await }.await.map_err(Objection::WriteRefused)
}
