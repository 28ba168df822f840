//! Why one member does not serve, or will not start again.

use super::{Case, cause_of_death, host, kubernetes};
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::etcd::last_words::Fatal;
use crate::observe::{Data, Facts, HostFacts};
use crate::site::{ClusterState, Disk, Liveness, MemberState, settings};
use crate::units::list;

/// Why a member is not ready, in a few words.
pub fn condition(facts: &Facts, state: &ClusterState, member: &MemberState) -> &'static str {
    let crashing = facts.hosts.get(&member.host.name).is_some_and(|facts| facts.service(member.kind).crashing);
    match (member.disk, member.liveness) {
        (_, Liveness::Serving) => "ready",
        _ if member.is_foreign() => "foreign host",
        _ if state.other_side(&member.host.name).is_some() => "serves apart",
        (_, Liveness::Unknown) => "unknown",
        _ if member.held => "held",
        (Disk::Unknown, _) => "unreachable",
        (Disk::Foreign, _) => "foreign data",
        (Disk::Superseded, _) => "superseded",
        _ if member.is_learner() => "learner",
        (Disk::Blank, _) if member.peer.is_some() => "no data",
        (Disk::Blank, _) => "not joined",
        _ if member.last_words.is_some() => "crashing",
        (_, Liveness::Down) if crashing => "crashing",
        (_, Liveness::Down) => "stopped",
        _ if member.id.is_some_and(|id| state.health.report(id).is_some()) => "no quorum",
        _ => "not answering",
    }
}

pub(super) fn not_ready(case: Case<'_>, member: &MemberState) -> String {
    let condition = condition(case.facts, case.state, member);
    if member.liveness == Liveness::Unknown {
        return format!("whether {} on {} serves is not known", member.kind.name, member.host.name);
    }
    format!("{} on {} is not ready: {condition}", member.kind.name, member.host.name)
}

/// etcd adds no member while another is down, so until then a damaged one can only leave. `apply` joins it later.
pub(super) fn replacement(case: Case<'_>, host: &str) -> Remedy {
    let others = || case.state.members.iter().filter(|other| other.host.name != host && other.votes);
    let comes_back = |other: &MemberState| {
        other.liveness == Liveness::Serving
            || other.is_established() && other.last_words.is_none() && other.problem.is_none()
    };
    case.command(&["member", if others().all(comes_back) { "replace" } else { "remove" }, host])
}

/// Why a member can never start on the data that it has, if its last words say so.
pub fn damage(case: Case<'_>, member: &MemberState) -> Option<Finding> {
    let words = member.last_words.as_ref().filter(|words| words.blames_data() && member.is_established())?;
    // It may be the sound one, which will not start beside a damaged member.
    let agreeing = case.state.camps().into_values().map(|camp| camp.len()).max().unwrap_or(0);
    let is_outvoted = !case.state.agreement().is_disputed() && agreeing * 2 > case.state.known_voters();
    if words.fatal == Fatal::Inconsistent && !is_outvoted {
        return None;
    }
    let (cluster, host) = (member.kind.name, &member.host.name);
    Some(cause_of_death(cluster, host, &*member.runtime, words, replacement(case, host)))
}

/// What stands in a member's way that neither starting it nor joining it would mend.
pub(super) fn obstacle(case: Case<'_>, member: &MemberState) -> Option<Finding> {
    if let Some(problem) = &member.problem {
        return Some(Code::InventoryMismatch.of((*problem.diagnostic).clone()));
    }
    let facts = case.facts.hosts.get(&member.host.name)?;
    if member.lacks_manifest() {
        return Some(kubernetes::absent_manifest(case.state, member));
    }
    let fault = host::storage_fault(member, facts).or_else(|| kubernetes::kubelet_fault(member, facts));
    if fault.is_some() || member.liveness == Liveness::Serving || member.held {
        return fault;
    }
    let hazard = || settings::hazard(member, &facts.definition(member.kind)).filter(|_| facts.defines(member.kind));
    // A disk that was full when it died has room by now, and systemd is about to start it again.
    let is_outside = |fatal| !matches!(fatal, Fatal::DiskFull | Fatal::AddressMissing | Fatal::FileMissing);
    let words = member.last_words.as_ref().filter(|words| !words.blames_data() && is_outside(words.fatal));
    let death = words
        .map(|words| cause_of_death(member.kind.name, &member.host.name, &*member.runtime, words, Remedy::apply()));
    host::member_faults(case.state, member, facts).into_iter().next().or_else(hazard).or(death)
}

/// A member that is down for no other reason than that nothing has started it, or joined it.
pub(super) fn idleness(case: Case<'_>, member: &MemberState) -> Option<Finding> {
    let (host, message) = (&member.host.name, not_ready(case, member));
    if member.held {
        let start = Code::MemberHeld.finding(message, Remedy::command(["member", "start", host]));
        return Some(start.hint(format!("run `etcdform member start {host}` when it is ready")));
    }
    if member.needs_joining() {
        return Some(Code::MemberNotJoined.finding(message, Remedy::apply()));
    }
    match &member.last_words {
        Some(words) if words.fatal == Fatal::Inconsistent && case.state.agreement().is_disputed() => None,
        Some(words) if words.fatal == Fatal::Inconsistent => {
            let others = list(words.differs_from.iter().map(|id| case.state.label(*id)));
            let message = format!(
                "{} on {host} will not start beside other data, and no majority says whose is right",
                member.kind.name
            );
            let task = "find the damaged member and run `etcdform member stop HOST --allow-downtime` on it; the others then start";
            Some(
                Code::DataDiffers
                    .for_person(message, task)
                    .details((!others.is_empty()).then(|| format!("it differs from {others}"))),
            )
        }
        Some(words) if words.fatal != Fatal::DiskFull => {
            Some(cause_of_death(member.kind.name, host, &*member.runtime, words, Remedy::apply()))
        }
        _ => (member.liveness == Liveness::Down).then(|| Code::MemberStopped.finding(message, Remedy::apply())),
    }
}

/// A member that runs without serving, when no cause has been found.
pub(super) fn silence(case: Case<'_>, member: &MemberState) -> Finding {
    let host = &member.host.name;
    let probe = case.facts.clusters.get(member.kind.name).and_then(|cluster| cluster.on(host));
    let task = format!(
        "see `{}` on {host}; if it only hangs, run `etcdform restart --limit {host}`",
        member.runtime.logs_command()
    );
    let answer = probe.and_then(|probe| probe.answer.as_ref().err()).map(ToString::to_string);
    Code::MemberNotServing.for_person(not_ready(case, member), task).details(answer)
}

/// What is wrong with the next start of a member, after a crash or a reboot too.
pub(super) fn next_start(case: Case<'_>, member: &MemberState, facts: &HostFacts) -> Vec<Finding> {
    let (host, cluster) = (&member.host.name, member.kind.name);
    if !facts.defines(member.kind) || member.problem.is_some() {
        return Vec::new();
    }
    let is_deleted = member.liveness == Liveness::Serving && facts.service(member.kind).data == Data::None;
    let deletion = is_deleted.then(|| {
        let folder = &member.spec.data_dir;
        let message = format!("{cluster} runs on {host}, but {folder} holds no data, so it cannot start again");
        match case.state.quorum().may_remove(host) {
            Ok(()) => Code::DataDeleted.finding(message, replacement(case, host)),
            Err(_) => Code::DataDeleted.for_person(
                message,
                "while it still runs, save its data with `etcdform backup create --out FILE`, and restore that",
            ),
        }
    });
    let next = facts.definition(member.kind);
    let isolated = settings::defined_by(member, facts, &[]);
    let inherited: Vec<&String> = next.settings.keys().filter(|name| !isolated.settings.contains_key(*name)).collect();
    let inheritance = (!inherited.is_empty()).then(|| {
        let message = format!("{cluster} on {host} would inherit {} at its next start", list(inherited));
        Code::SettingInherited.finding(message, Remedy::apply())
    });
    let settings = settings::hazard(member, &next).into_iter().chain(settings::overridden(member, &next));
    settings.chain(inheritance).chain(deletion).collect()
}
