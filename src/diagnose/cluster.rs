//! A cluster as a whole, and the order in which its members' faults are told.

use std::collections::{BTreeMap, BTreeSet};

use super::{Case, Causes, data, host, kubernetes, member, peers, quorum};
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::etcd::Url;
use crate::etcd::last_words::Fatal;
use crate::host::record::Operation;
use crate::quote::shell;
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Disk, Lifecycle, Liveness, MemberState, slips};
use crate::spec::Host;
use crate::units::list;

pub(super) fn diagnose(causes: &mut Causes, case: Case<'_>) {
    let (state, name) = (case.state, case.state.kind.name);
    for member in &state.members {
        let facts = case.facts.hosts.get(&member.host.name);
        causes.add(facts.and_then(|facts| host::stranger(member, facts)));
    }
    let slipped = state.members.iter().filter_map(|member| {
        let host = &member.host.name;
        Some((host, slips::of(host, case.facts.hosts.get(host)?, member.kind)?))
    });
    let has_slipped = slipped.map(|(host, slip)| causes.blame(&[host], slip)).count() > 0;
    match &state.lifecycle {
        // What the hosts seem to hold follows from the slip.
        Lifecycle::Blocked(_) | Lifecycle::Bootstrapping(_) if has_slipped => return,
        // The refused logins are findings already, and say all that is known.
        Lifecycle::Blocked(refusal) if refusal.reason == Reason::Unreachable && state.has_quorum().is_none() => return,
        Lifecycle::Blocked(refusal) => return blocked(causes, case, refusal),
        Lifecycle::Bootstrapping(_) => {
            let obstacles = state.members.iter().filter_map(|member| member::obstacle(case, member));
            obstacles.for_each(|obstacle| causes.blame(&[], obstacle));
            if state.require_may_bootstrap().is_err() {
                let task = "run `kubeadm init`, or `etcdform restore` to bring back a backup";
                return causes.add([Code::NotFounded.for_person(format!("{name} has not been bootstrapped"), task)]);
            }
            let finding = Code::NotFounded.finding(format!("{name} has not been bootstrapped"), Remedy::apply());
            let hint = format!("run `etcdform apply`, or `{}` to bring back a backup", state.kind.restore_command());
            return causes.add([finding.hint(hint)]);
        }
        Lifecycle::Live => {}
    }
    if let Some(denial) = state.check(None).err().filter(|refusal| refusal.reason == Reason::Denied) {
        let hosts: Vec<&String> = state.members.iter().map(|member| &member.host.name).collect();
        causes.blame(&hosts, Code::AccessDenied.of(*denial.diagnostic));
    }
    members(causes, case);
    causes.add(state.members.iter().filter(|member| member.problem.is_none()).filter_map(peer_url));
    causes.add(unlisted_members(state));
    causes.add(listed_as_removed(case));
    let is_stuck = |member: &MemberState| member.last_words.as_ref().is_some_and(|words| words.fatal == Fatal::V2Data);
    causes.add(mixed_versions(state).filter(|_| !state.members.iter().any(is_stuck)));
    causes.add(case.facts.hosts.iter().filter_map(|(client, facts)| kubernetes::endpoints(case, client, facts)));
}

fn blocked(causes: &mut Causes, case: Case<'_>, refusal: &Refusal) {
    let unmounted: Vec<&MemberState> = case.state.members.iter().filter(|member| member.is_unmounted()).collect();
    for member in &unmounted {
        member::obstacle(case, member).into_iter().for_each(|cause| causes.blame(&[&member.host.name], cause));
    }
    // It may have died of a setting before it made any data, or before its data could be found.
    for member in &case.state.members {
        let words = member.last_words.as_ref().filter(|words| !words.blames_data());
        causes.add(words.map(|words| super::last_words::of_member(case, member, words, Remedy::apply())));
    }
    let away = case.state.members.iter().filter(|member| member.is_unmounted() || member.disk == Disk::Unknown);
    let away: Vec<&String> = away.map(|member| &member.host.name).collect();
    let has_log = case.facts.hosts.values().any(|host| host.service(case.state.kind).data.owner().is_some());
    let own = |code: Code| code.of((*refusal.diagnostic).clone());
    let finding = match (refusal.reason, &case.state.records.rebuild) {
        (_, Some(begun)) => Code::Unfinished
            .finding(&refusal.diagnostic.message, Remedy::line(begun.again()))
            .hint(case.state.records.ways_out(begun)),
        (Reason::Remembered, _) if causes.fold(&away, &format!("no member of {} has data", case.state.kind.name)) => {
            return;
        }
        (Reason::Remembered, _) => {
            quorum::database_left(case).unwrap_or_else(|| own(Code::AllDataLost).details(quorum::old_databases(case)))
        }
        _ => quorum::database_left(case)
            .filter(|_| away.is_empty() && !has_log)
            .unwrap_or_else(|| own(Code::ClusterInDoubt)),
    };
    causes.add([finding]);
}

/// First what a person must clear away, then what brings the quorum back, then what needs one.
fn members(causes: &mut Causes, case: Case<'_>) {
    let (state, quorum) = (case.state, case.state.quorum());
    let mut unready = Vec::new();
    for member in &state.members {
        let host = [&member.host.name];
        match member::obstacle(case, member) {
            Some(obstacle) => {
                let message = obstacle.text().message.clone();
                causes.blame(&host, obstacle);
                if member.liveness != Liveness::Serving {
                    causes.fold_under(&message, &member::not_ready(case, member));
                }
            }
            None if member.liveness != Liveness::Serving => unready.push(member),
            None => {}
        }
    }
    let is_lost = state.has_quorum() == Some(false);
    if is_lost && let Some(mut cause) = quorum::beyond_starting(case) {
        let damaged = unready.iter().filter_map(|member| member::damage(case, member));
        cause = damaged.fold(cause, |cause, damage| cause.detail(&damage.text().message));
        unready.iter().for_each(|member| cause.fold(&member::not_ready(case, member)));
        return causes.add([cause]);
    }

    let (damaged, others): (Vec<_>, Vec<_>) =
        unready.into_iter().partition(|member| member::damage(case, member).is_some());
    let mut idle: Vec<(&MemberState, Option<Finding>)> =
        others.into_iter().map(|member| (member, member::idleness(case, member))).collect();
    // Members that start come before those that join, which need a quorum.
    idle.sort_by_key(|(member, _)| (!member.held, member.needs_joining()));
    let (joining, starting): (Vec<_>, Vec<_>) =
        idle.into_iter().partition(|(member, _)| member.needs_joining() && !member.held);
    let mut silent = Vec::new();
    for (member, finding) in starting {
        match finding {
            Some(finding) => causes.blame(&[&member.host.name], finding),
            None => silent.push(member),
        }
    }
    for member in damaged {
        member::damage(case, member).into_iter().for_each(|damage| causes.blame(&[&member.host.name], damage));
    }
    let kept_down: Vec<&String> = silent.iter().filter(|m| m.last_words.is_some()).map(|m| &m.host.name).collect();
    data::diagnose(case).into_iter().for_each(|finding| causes.blame(&kept_down, finding));
    causes.add(joining.into_iter().filter_map(|(_, finding)| finding));

    let unexplained: Vec<&MemberState> =
        silent.iter().copied().filter(|member| !causes.blames(&member.host.name)).collect();
    let hosts: Vec<&String> = unexplained.iter().map(|member| &member.host.name).collect();
    peers::fault(case, &unexplained).into_iter().for_each(|fault| causes.blame(&hosts, fault));
    if is_lost {
        let (name, hosts) = (state.kind.name, state.members.iter().map(|member| &member.host.name).collect::<Vec<_>>());
        if !causes.fold(&hosts, &format!("{name} has no quorum: {}", quorum.summary())) {
            let task = match state.outsiders() {
                none if none.is_empty() => {
                    "see the members' journals; if a majority is gone for good, run `etcdform recover`".to_owned()
                }
                unlisted => format!("add the hosts of {} to the inventory: they may still serve", list(unlisted)),
            };
            let finding = Code::NoQuorum.for_person(format!("{name} has no quorum"), task).detail(quorum.summary());
            let evidence = silent.iter().flat_map(|member| peers::evidence(case, member));
            causes.add([finding.details(evidence).details(quorum::what_can_be_saved(case))]);
        }
    }
    for member in silent {
        // Without a quorum, a member that runs is only waiting for the others.
        if !causes.fold(&[&member.host.name], &member::not_ready(case, member)) && quorum.holds() {
            causes.add([member::silence(case, member)]);
        }
    }
    for (member, facts) in
        state.members.iter().filter_map(|member| Some((member, case.facts.hosts.get(&member.host.name)?)))
    {
        member::next_start(case, member, facts).into_iter().for_each(|finding| causes.blame(&[], finding));
    }
}

pub fn unlisted_members(state: &ClusterState) -> impl Iterator<Item = Finding> {
    let task = if state.has_member_list { "add it, or run `etcdform apply --prune`" } else { "add its host" };
    let never_started: Vec<String> = quorum::never_started(state).filter(|_| !state.has_member_list).collect();
    state.outsiders().into_iter().filter(move |label| !never_started.contains(label)).map(move |label| {
        let message = format!("{label} is a member of {} but is not in the inventory", state.kind.name);
        if !state.has_member_list || state.unlisted_members.iter().any(|one| one.label() == label && one.answers) {
            return Code::UnlistedMember.for_person(message, task);
        }
        let task = format!("add its host; if it is gone for good, run `etcdform member remove {}`", shell(&label));
        Code::UnlistedMember.for_person(message, task).detail("it does not answer, and counts against the quorum")
    })
}

fn listed_as_removed(case: Case<'_>) -> Vec<Finding> {
    let (state, name) = (case.state, case.state.kind.name);
    let finding = |member: &MemberState| {
        let lists = case
            .facts
            .removed
            .iter()
            .filter(|((own, _), ids)| *own == name && member.id.is_some_and(|id| ids.contains(&id)));
        let hosts = Some(list(lists.map(|((_, host), _)| host))).filter(|hosts| !hosts.is_empty())?;
        let remedy = match state.members.len() {
            1 => {
                Remedy::person("give it a new ID: run `etcdform backup create --out FILE`, and `etcdform restore FILE`")
            }
            _ => member::replacement(case, &member.host.name),
        };
        let message =
            format!("{name} lists its live member on {} as removed, and etcd 3.6 would shut it out", member.host.name);
        Some(Code::ListedAsRemoved.finding(message, remedy).detail(format!("it is in members_removed on {hosts}")))
    };
    state.members.iter().filter_map(finding).collect()
}

/// Members are asked what they hold. Of any other host, it is known only that it runs one of a replaced cluster.
pub(super) fn split_brain(Case { spec, facts, state }: Case<'_>) -> Option<Finding> {
    let runs_replaced = |host: &&Host| {
        let trace = facts.hosts.get(&host.name).map(|facts| facts.trace(state.kind));
        let owner = trace.filter(|trace| trace.runs).and_then(|trace| trace.data.owner());
        !host.is_member && owner.is_some_and(|owner| state.records.superseded.contains(&owner.cluster))
    };
    let hosts: Vec<&String> = spec.hosts.iter().filter(runs_replaced).map(|host| &host.name).collect();
    if state.split.is_some() || hosts.is_empty() {
        return state.split.clone();
    }
    let message = format!("EMERGENCY: a cluster that {} replaced still runs on {}", state.kind.name, list(hosts));
    Some(Code::SplitBrain.for_person(message, "stop it there, or list those hosts as members to see what it holds"))
}

/// etcd reads a member's own peer URL only at its first start, so the two can differ unnoticed.
fn peer_url(member: &MemberState) -> Option<Finding> {
    let (listed, stated) = (member.unstated_peer_url()?, list(member.stated_peer_urls.iter().map(Url::to_string)));
    let message = format!("{} knows {} as {listed}, but its settings say {stated}", member.kind.name, member.host.name);
    Some(match member.is_misaddressed() || !member.is_unadopted() {
        true => Code::PeerUrlDiffers.finding(message, Remedy::apply()),
        false => {
            Code::PeerUrlDiffers.for_person(message, "correct the setting, or the URL with `etcdctl member update`")
        }
    })
}

fn mixed_versions(state: &ClusterState) -> Option<Finding> {
    let versions: BTreeSet<_> =
        state.members.iter().filter(|member| member.disk == Disk::Current).map(|member| member.version).collect();
    let (oldest, newest) = versions.first().zip(versions.last()).filter(|_| versions.len() > 1)?;
    let message = format!(
        "{} runs mixed versions, so an upgrade or downgrade is unfinished: {}",
        state.kind.name,
        list(versions.iter().map(ToString::to_string))
    );
    let first =
        if state.members.iter().any(MemberState::is_adoptable) { "adopt it with `etcdform apply`, then " } else { "" };
    let choice = format!("{first}run `etcdform upgrade --to {newest}`, or `etcdform downgrade --to {oldest}`");
    Some(Code::MixedVersions.for_person(message, choice))
}

pub fn upgrade_due(state: &ClusterState) -> Option<Diagnostic> {
    let wanted = state.spec.version.filter(|wanted| *wanted > state.version);
    let due = wanted.map(|wanted| {
        let message = format!(
            "{} runs {}, and the inventory asks for {wanted}; apply never changes a running version",
            state.kind.name, state.version
        );
        Diagnostic::new(message).hint("run `etcdform upgrade`")
    });
    due.or_else(|| mixed_versions(state).map(Diagnostic::from))
}

/// The zones whose loss would cost the cluster its quorum.
pub fn zone_risks(state: &ClusterState) -> Vec<Finding> {
    let mut zones: BTreeMap<&String, usize> = BTreeMap::new();
    for zone in state.members.iter().filter_map(|member| member.host.labels.get("zone")) {
        *zones.entry(zone).or_default() += 1;
    }
    let size = state.members.len();
    let risky = zones.into_iter().filter(|(_, members)| size > 1 && (size - members) * 2 <= size);
    let risk = |(zone, members)| {
        format!("losing zone {zone} would cost {} its quorum: {members} of {size} members are there", state.kind.name)
    };
    risky.map(|zone| Code::ZoneRisk.for_person(risk(zone), "spread the members over three zones")).collect()
}

pub fn unfinished(operation: &Operation) -> Finding {
    let what = match operation {
        Operation::RotateCa(_) => "a rotation of the CA",
        Operation::ChangeVersion(_) => "a change of version",
    };
    Code::Unfinished
        .finding(format!("{what} was begun and is not finished"), Remedy::line(&operation.command()))
        .hint(operation.ways_out())
}
