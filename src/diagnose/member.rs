//! Why one member does not serve, or will not start again.

use super::{Case, host, kubernetes, last_words, peers};
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::etcd::complaint::Trouble;
use crate::etcd::last_words::Fatal;
use crate::observe::{Data, Facts, HostFacts};
use crate::site::{ClusterState, Disk, Lifecycle, Liveness, MemberState, settings};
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
    Some(last_words::of_member(case, member, words, replacement(case, &member.host.name)))
}

/// What stands in a member's way that neither starting it nor joining it would mend.
pub(super) fn obstacle(case: Case<'_>, member: &MemberState) -> Option<Finding> {
    if let Some(problem) = &member.problem {
        let problem = Code::InventoryMismatch.of((*problem.diagnostic).clone());
        let words = member.last_words.as_ref().filter(|_| problem.code() == Code::MemberStopped);
        // Starting it again would not help. Its settings are unknown, so neither would a command.
        return Some(match words {
            Some(words) if words.blames_data() => problem.detail(format!("its last words: {}", words.line)),
            Some(words) => last_words::of_member(case, member, words, Remedy::apply()),
            None => problem,
        });
    }
    let facts = case.facts.hosts.get(&member.host.name)?;
    if member.lacks_manifest() {
        return Some(kubernetes::absent_manifest(case.state, member));
    }
    let fault = host::storage_fault(member, facts).or_else(|| kubernetes::kubelet_fault(member, facts));
    let fault = fault.or_else(|| settings::forced_by_its_unit(member, facts).filter(|_| member.disk == Disk::Current));
    if fault.is_some() || member.liveness == Liveness::Serving || member.held {
        return fault;
    }
    let hazard = || settings::hazard(member, &facts.definition(member.kind)).filter(|_| facts.defines(member.kind));
    // A disk that was full when it died has room by now, and systemd is about to start it again.
    let is_outside = |fatal| !matches!(fatal, Fatal::DiskFull | Fatal::AddressMissing | Fatal::FileMissing);
    let words = member.last_words.as_ref().filter(|words| !words.blames_data() && is_outside(words.fatal));
    // Without its data, another tool's member fails in many ways, and a join ends them all.
    let words = words.filter(|_| !member.needs_joining() || case.state.lifecycle != Lifecycle::Live);
    let death = words.map(|words| last_words::of_member(case, member, words, Remedy::apply()));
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
        // `apply` would also adopt the others, and so restart them.
        let others = || case.state.members.iter().filter(|other| other.host.name != *host);
        let is_alone =
            others().all(|other| other.liveness == Liveness::Serving) && others().any(MemberState::is_adoptable);
        let remedy = if is_alone && !member.is_learner() { replacement(case, host) } else { Remedy::apply() };
        let words = member.last_words.iter().map(|words| format!("its last words: {}", words.line));
        return Some(Code::MemberNotJoined.finding(message, remedy).details(words));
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
            Some(last_words::of_member(case, member, words, Remedy::apply()))
        }
        _ => (member.liveness == Liveness::Down).then(|| stopped(case, member)),
    }
}

fn stopped(case: Case<'_>, member: &MemberState) -> Finding {
    const BY_KUBELET: &str = "if the kubelet keeps stopping it, check that the container runtime has its cgroup driver \
        (SystemdCgroup in containerd's config.toml)";
    let (host, complaint) = (&member.host.name, peers::complaint(case, member));
    let remedy = match member.is_adoptable() {
        true => Remedy::person(format!(
            "run `systemctl start {}` on {host}; or `etcdform apply`, which also adopts the cluster",
            member.unit()
        )),
        false => Remedy::apply(),
    };
    let was_signalled = member.is_kubeadms() && complaint.as_ref().is_some_and(|own| own.trouble == Trouble::Signalled);
    let finding = Code::MemberStopped.finding(not_ready(case, member), remedy);
    finding
        .details(complaint.map(|own| format!("its log ends with: {}", own.line)))
        .details(was_signalled.then_some(BY_KUBELET))
}

/// A member that runs without serving, when no cause has been found.
pub(super) fn silence(case: Case<'_>, member: &MemberState) -> Finding {
    let host = &member.host.name;
    let restart = match member.is_adoptable() {
        true => format!("`systemctl restart {}` there", member.unit()),
        false => format!("`etcdform restart --limit {host}`"),
    };
    let task = format!("see `{}` on {host}; if it only hangs, run {restart}", member.runtime.logs_command());
    Code::MemberNotServing.for_person(not_ready(case, member), task).details(peers::evidence(case, member))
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
