//! Members that hold different data, alarms, and the quota.

use super::Case;
use super::member::replacement;
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::etcd::last_words::Fatal;
use crate::etcd::{CORRUPT, LARGEST_WRITE, NO_SPACE};
use crate::site::{Agreement, ClusterState, Liveness};
use crate::units::{bytes, list};

pub(super) fn diagnose(case: Case<'_>) -> Vec<Finding> {
    let (state, alarms) = (case.state, case.state.health.alarms());
    let mut findings = disagreement(case);
    let is_corrupt = alarms.contains(CORRUPT);
    match findings.first_mut().filter(|_| is_corrupt) {
        Some(cause) => {
            cause.fold(&format!("{} has raised the {CORRUPT} alarm, and refuses every write", state.kind.name))
        }
        None if is_corrupt => findings.push(stale_corrupt_alarm(state)),
        None => {}
    }
    let full = if alarms.contains(NO_SPACE) { Some(out_of_space(case)) } else { near_quota(case) };
    let cause = full.as_ref().and_then(|_| super::compaction_off(case));
    findings.extend(full.into_iter().chain(cause));
    findings
}

/// One finding for each member that a majority outvotes, or one for all if there is no majority.
pub fn disagreement(case: Case<'_>) -> Vec<Finding> {
    let (state, name) = (case.state, case.state.kind.name);
    let revision = state.comparison.iter().flatten().map(|hashes| hashes.revision).next().unwrap_or_default();
    let camp = |(hash, ids): (u32, std::collections::BTreeSet<_>)| {
        format!("{}: hash {hash:08x}", list(ids.into_iter().map(|id| state.label(id))))
    };
    let camps: Vec<String> = state.camps().into_iter().map(camp).collect();
    let message = format!("the members of {name} hold different data at revision {revision}");
    let outvoted = match state.agreement() {
        Agreement::Unknown | Agreement::Unanimous => return Vec::new(),
        Agreement::Split => {
            let task =
                "no majority agrees: find the member whose data is right before you replace any, or restore a backup";
            return vec![Code::DataDiffers.for_person(message, task).details(camps)];
        }
        Agreement::Outvoted(members) => members,
    };
    let is_kept_down =
        state.members.iter().any(|member| member.last_words.as_ref().is_some_and(|w| w.fatal == Fatal::Inconsistent));
    let finding = |id| {
        let host = state.label(id);
        let remedy = match state.member(&host) {
            None => Remedy::command(["member", "remove", &host]),
            // A sound member will not start while this one answers, and without it this one cannot be removed.
            Some(_) if is_kept_down && state.quorum().may_remove(&host).is_err() => Remedy::person(format!(
                "run `etcdform member stop {host} --allow-downtime`, then `etcdform apply`, which starts the sound \
                 members, then `etcdform member replace {host}`"
            )),
            Some(_) => replacement(case, &host),
        };
        Code::DataDiffers.finding(format!("{message}, and {host} is outvoted"), remedy).details(&camps)
    };
    outvoted.into_iter().map(finding).collect()
}

pub fn not_compared(state: &ClusterState) -> Option<Finding> {
    let obstacles = match state.comparison.as_ref()? {
        Ok(hashes) if hashes.failed.is_empty() => return None,
        Ok(hashes) => hashes.failed.iter().map(|(id, why)| format!("{}: {why}", state.label(*id))).collect(),
        Err(obstacle) => vec![obstacle.clone()],
    };
    let message = format!("the members of {} could not be compared", state.kind.name);
    Some(Code::HashesNotCompared.for_person(message, "if this stays, see the members' journals").details(obstacles))
}

/// What is known from the alarm's name alone.
pub fn alarm(cluster: &str, alarm: &str) -> Finding {
    let (code, command) =
        if alarm == NO_SPACE { (Code::NospaceAlarm, "defrag") } else { (Code::CorruptAlarm, "doctor") };
    raised(code, cluster, alarm, Remedy::command([command]))
}

fn raised(code: Code, cluster: &str, alarm: &str, remedy: Remedy) -> Finding {
    code.finding(format!("{cluster} has raised the {alarm} alarm"), remedy).detail("it refuses every write")
}

fn stale_corrupt_alarm(state: &ClusterState) -> Finding {
    let all_serve = state.quorum().down().is_empty();
    let (remedy, why) = match (state.agreement(), all_serve) {
        (Agreement::Unanimous, true) => {
            (Remedy::apply(), "the members agree now, but etcd never ends the alarm by itself")
        }
        (_, false) => (Remedy::apply(), "it can be ended once every member serves and they agree"),
        (_, true) => {
            (Remedy::person("see the members' journals for the one that differs"), "they could not be compared")
        }
    };
    raised(Code::CorruptAlarm, state.kind.name, CORRUPT, remedy).detail(why)
}

fn in_use(state: &ClusterState) -> u64 {
    state.health.reports().map(|report| report.status.db_size_in_use).max().unwrap_or(0)
}

/// A member answers nothing while it restarts or is defragmented, which a cluster of one or two cannot hide.
fn with_any_downtime(case: Case<'_>, command: &str) -> Remedy {
    let is_small = case.state.quorum().voters.len() < 3;
    case.command(&[command].into_iter().chain(is_small.then_some("--allow-downtime")).collect::<Vec<_>>())
}

fn more_room(state: &ClusterState) -> String {
    format!("raise {}quota_backend_bytes and run `etcdform apply`, or delete keys", state.kind.variable_prefix)
}

fn out_of_space(case: Case<'_>) -> Finding {
    let state = case.state;
    let fits = |size: u64, quota: Option<u64>| quota.is_some_and(|quota| size <= quota.saturating_sub(LARGEST_WRITE));
    let wanted = state.members.iter().map(|member| member.spec.settings.quota_backend_bytes).min();
    let running = state.members.iter().filter_map(|member| member.quota).min();
    let has_history = state.comparison.iter().flatten().all(|hashes| hashes.has_history);
    let remedy = match () {
        () if fits(state.db_size(), wanted) && wanted > running => with_any_downtime(case, "apply"),
        () if has_history || fits(in_use(state), running) => with_any_downtime(case, "defrag"),
        () => Remedy::person(format!("the live keys alone fill the quota: {}", more_room(state))),
    };
    raised(Code::NospaceAlarm, state.kind.name, NO_SPACE, remedy)
}

fn near_quota(case: Case<'_>) -> Option<Finding> {
    let state = case.state;
    let serving = state.members.iter().filter(|member| member.liveness == Liveness::Serving);
    let quota = serving.filter_map(|member| member.quota).min().filter(|quota| state.db_size() > quota / 5 * 4)?;
    let message = format!("{} uses {} of its quota of {}", state.kind.name, bytes(state.db_size()), bytes(quota));
    let remedy = if in_use(state) < quota / 4 * 3 {
        with_any_downtime(case, "defrag")
    } else {
        Remedy::person(more_room(state))
    };
    Some(Code::NearQuota.finding(message, remedy))
}
