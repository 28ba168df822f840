//! `--lost`: the members that a restore or a recovery goes on without.

use std::collections::BTreeSet;

use super::adoption;
use crate::diagnose;
use crate::diagnostic::{self, Diagnostic};
use crate::env_file;
use crate::etcd::Id;
use crate::observe::Probe;
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::{ClusterOp, Consequence, Repair};
use crate::quote::shell;
use crate::refusal::{Reason, Refusal};
use crate::site::{AbsentMember, ClusterState};
use crate::spec::KINDS;
use crate::units::list;

/// A member outside the inventory can be named by its label, its address or its peer URL.
fn is_named(absent: &AbsentMember, name: &str) -> bool {
    let is_at = |url: &String| url == name || env_file::address(url).is_some_and(|(host, _)| host == name);
    absent.label == name || absent.peer_urls.iter().any(is_at)
}

/// A mistyped name must not pass for a member that is gone.
pub fn check_names(draft: &Draft<'_>) -> Result<(), Refusal> {
    let mut known: BTreeSet<String> = draft.given.spec.members().map(|host| host.name.clone()).collect();
    for state in &draft.site.clusters {
        known.extend(state.outsiders().into_iter().chain(state.records.removed.clone()));
        known.extend(state.records.members.keys().cloned());
    }
    // A later stage of the run has forgotten the members that an earlier one went on without.
    let first = draft.baseline();
    let absent: Vec<AbsentMember> =
        first.clusters.iter().chain(&draft.site.clusters).flat_map(ClusterState::absent_members).collect();
    // So has the data of a run that was interrupted, but the command that finishes that run names them.
    let begun = first.clusters.iter().filter_map(|state| state.records.rebuild.as_ref());
    let repeated: BTreeSet<&str> = begun.flat_map(|begun| begun.again().split([' ', ',', '\''])).collect();
    let is_unknown = |name: &&String| {
        !known.contains(*name)
            && !repeated.contains(name.as_str())
            && !absent.iter().any(|absent| is_named(absent, name))
    };
    let Some(name) = draft.given.request.lost.iter().find(is_unknown) else { return Ok(()) };
    let near = diagnostic::nearest(name, known.iter().map(String::as_str));
    Err(Reason::Usage
        .refuse(format!("--lost names {name}, which is not a member"))
        .hint(near.map_or(format!("the members are {}", list(&known)), |near| format!("did you mean {near}?"))))
}

/// Refuses unless every member can be stopped or is named as lost. Returns those that cannot be stopped.
pub fn require_named(draft: &Draft<'_>, state: &ClusterState, doing: &str) -> Result<Vec<String>, Refusal> {
    require_own_hosts(draft, state)?;
    let gone = require_gone(draft, state, &state.absent_members(), doing)?;
    let hosts = state.members.iter().map(|member| &member.host).filter(|host| !gone.contains(&host.name));
    draft.require_hosts(hosts, &format!("{doing} {}", state.kind.name))?;
    Ok(gone)
}

/// Comes first, because another site's host brings that site's members into view, and they are not the ones to stop.
pub fn require_own_hosts(draft: &Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let foreign = state.members.iter().find_map(|member| draft.site.foreign.get(&member.host.name));
    foreign.map_or(Ok(()), |why| Err(Reason::Mismatch.because(why.clone())))
}

/// Refuses while any of these members answers, and until each is named as lost. Returns their labels.
pub fn require_gone(
    draft: &Draft<'_>,
    state: &ClusterState,
    absent: &[AbsentMember],
    doing: &str,
) -> Result<Vec<String>, Refusal> {
    let (facts, named) = (draft.given.facts, &draft.given.request.lost);
    let gone: Vec<String> = absent.iter().map(|absent| absent.label.clone()).collect();
    // A host that answers with a fault of its own is not lost, and may hold the newest data.
    let faulty = facts.unknown.iter().find(|(host, problem)| gone.contains(host) && problem.diagnosis.is_some());
    if let Some((host, problem)) = faulty {
        return Err(Reason::UnfitHost.because(diagnose::unreachable(host, problem, None)));
    }
    // SSH may be all that is down. A member that runs may serve, or hold the latest writes.
    let answers = |absent: &&AbsentMember| {
        absent.id.is_some_and(|id| state.health.report(id).is_some())
            || absent.peer_urls.iter().any(|url| facts.outside.listening.contains(url))
    };
    let alive: Vec<&String> = absent.iter().filter(answers).map(|absent| &absent.label).collect();
    if !alive.is_empty() {
        return Err(still_runs(draft, state, &alive));
    }
    let unnamed: Vec<&AbsentMember> =
        absent.iter().filter(|absent| !named.iter().any(|name| is_named(absent, name))).collect();
    if unnamed.is_empty() {
        return Ok(gone);
    }
    let why = |absent: &&AbsentMember| {
        let outside = || format!("{}, at {}: not in the inventory", absent.label, list(&absent.peer_urls));
        facts.why_unknown(&absent.label).unwrap_or_else(outside)
    };
    let give_up = || format!("bring them back; if they are off for good, pass --lost {}", shell(&gone.join(",")));
    let advice = facts.login_advice(unnamed.iter().map(|absent| &absent.label));
    Err(Reason::Unreachable
        .refuse(format!("{doing} {} must stop every member, and some cannot be reached", state.kind.name))
        .details(unnamed.iter().map(why))
        .hint(advice.unwrap_or_else(give_up)))
}

pub fn still_runs(draft: &Draft<'_>, state: &ClusterState, labels: &[&String]) -> Refusal {
    const WAY: &str = "list those hosts in the inventory and restore SSH access to them, or power them off";
    let (verb, otherwise) = match labels.iter().any(|label| state.quorum().is_healthy(label)) {
        true => ("serves", ""),
        false => ("answers", "; if something else has such an address now, block it on the members' hosts instead"),
    };
    Reason::Unreachable
        .refuse(format!("{} still {verb} on {}, where it cannot be stopped", state.kind.name, list(labels)))
        .details(labels.iter().filter_map(|host| draft.given.facts.why_unknown(host)))
        .hint(format!("{WAY}{otherwise}"))
}

pub fn must_stay_off(draft: &mut Draft<'_>, state: &ClusterState, gone: &[String], otherwise: &str) {
    if gone.is_empty() {
        return;
    }
    draft.foretell(Consequence::LeftOut { cluster: state.kind.name, hosts: gone.to_vec() });
    draft.warn(
        Diagnostic::new(format!("{} must stay off, or be wiped", list(gone)))
            .detail(otherwise)
            .hint("if one does return, run `etcdform apply` at once: it sets the old data aside and rejoins the host"),
    );
}

/// Notes how far the members that can be seen had got. Any that return with more hold writes that nobody has given up.
pub fn note_parting(draft: &mut Draft<'_>, state: &ClusterState, cluster: Id) {
    let facts = draft.given.facts;
    let probes = facts.clusters.get(state.kind.name).into_iter().flat_map(|asked| &asked.probes);
    let running = probes.filter_map(Probe::report).map(|report| (report.status.cluster, report.status.revision));
    let services = state.members.iter().filter_map(|member| facts.hosts.get(&member.host.name));
    let stopped = services
        .map(|host| host.service(state.kind))
        .filter_map(|service| Some((service.data.owner()?.cluster, service.database_revision?)));
    let known = running.chain(stopped).filter(|(id, _)| *id == cluster).max();
    draft.update_cluster(state, |state| state.records.note_partings(&known.into_iter().collect()));
}

/// Takes the members that the inventory no longer lists out of the cluster's memory. The names that `--lost` gave them
/// stay known, so that the same command can be run again.
pub fn forget_outsiders(state: &mut ClusterState, lost: &[String]) {
    let unlisted: Vec<String> = lost.iter().filter(|name| state.member(name).is_none()).cloned().collect();
    state.records.removed.extend(unlisted);
    let recorded = state.records.members.keys().filter(|host| state.member(host).is_none()).cloned();
    for host in recorded.chain(state.outsiders()).collect::<Vec<_>>() {
        state.records.members.remove(&host);
        state.records.removed.insert(host);
    }
    state.unlisted_members.clear();
    state.stored_outsiders.clear();
}

/// The options that a second run needs in order to finish this one.
pub fn options(draft: &Draft<'_>) -> String {
    let request = draft.given.request;
    let is_implied =
        |name: &&String| request.snapshot.is_some() && KINDS.first().is_some_and(|kind| kind.name == *name);
    let options = [
        request.cluster.as_ref().filter(|name| !is_implied(name)).map(|name| format!(" --cluster {name}")),
        (!request.lost.is_empty()).then(|| format!(" --lost {}", shell(&request.lost.join(",")))),
        request
            .identity
            .as_ref()
            .map(|path| format!(" --identity {}", shell(&path.to_string_lossy())))
            .filter(|text| !text.contains("AGE-SECRET-KEY-")),
        request.from_other_cluster.then(|| " --from-other-cluster".into()),
        request.raw_database.then(|| " --raw-database".into()),
        request.keep_leases.then(|| " --keep-leases".into()),
        request.ignore_encryption_keys.then(|| " --ignore-encryption-keys".into()),
        request.new_ca.then(|| " --new-ca".into()),
    ];
    options.into_iter().flatten().collect()
}

/// Stops a host's member, if it has one, so that not even a reboot starts it.
pub fn halt(draft: &mut Draft<'_>, state: &ClusterState, host: &str, why: &str) {
    let Some(service) = draft.hosts.get(host).map(|facts| facts.service(state.kind)) else { return };
    if service.process.is_some() || service.crashing || service.enabled || service.former.is_some() {
        let edits = draft.capture(host, |files| keep_down(files, state, host));
        draft.queue(host, state.change(host, why, ClusterOp::Repair(Repair::Halt { edits, is_survivor: false })));
    }
}

/// The edits after which neither a reboot nor another tool's unit starts a host's member.
pub fn keep_down(files: &mut Files<'_>, state: &ClusterState, host: &str) {
    files.set_enabled(state.kind, false);
    state.member(host).into_iter().for_each(|member| adoption::retire_former(files, member));
}
