//! `--lost`: the members that a restore or a recovery goes on without.

use std::collections::BTreeSet;

use crate::diagnose;
use crate::diagnostic::{self, Diagnostic};
use crate::host::quote::shell;
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Consequence, Repair};
use crate::refusal::{Reason, Refusal};
use crate::spec::KINDS;
use crate::state::ClusterState;
use crate::units::list;

/// A mistyped name must not pass for a member that is gone.
pub fn check_names(draft: &Draft<'_>) -> Result<(), Refusal> {
    let mut known: BTreeSet<String> = draft.given.spec.members().map(|host| host.name.clone()).collect();
    for state in &draft.site.clusters {
        known.extend(state.outsiders().into_iter().chain(state.records.removed.clone()));
        known.extend(state.records.members.keys().cloned());
    }
    let Some(name) = draft.given.request.lost.iter().find(|name| !known.contains(*name)) else { return Ok(()) };
    let near = diagnostic::nearest(name, known.iter().map(String::as_str));
    Err(Reason::Usage
        .refuse(format!("--lost names {name}, which is not a member"))
        .hint(near.map_or(format!("the members are {}", list(&known)), |near| format!("did you mean {near}?"))))
}

/// Refuses unless every member can be stopped or is named as lost. Returns those that cannot be stopped.
pub fn require_named(draft: &Draft<'_>, state: &ClusterState, doing: &str) -> Result<Vec<String>, Refusal> {
    let (facts, named) = (draft.given.facts, &draft.given.request.lost);
    let hosts = || state.members.iter().map(|member| &member.host);
    let silent = hosts().map(|host| host.name.clone()).filter(|host| !facts.hosts.contains_key(host));
    let gone: Vec<String> = silent.chain(state.outsiders()).collect();
    // A host that answers with a fault of its own is not lost, and may hold the newest data.
    let faulty = facts.unknown.iter().find(|(host, problem)| gone.contains(host) && problem.diagnosis.is_some());
    if let Some((host, problem)) = faulty {
        return Err(Reason::UnfitHost.because(diagnose::unreachable(host, problem, None)));
    }
    // SSH may be all that is down. Going on without a member that serves would make two clusters.
    let quorum = state.quorum();
    let alive: Vec<&String> = gone.iter().filter(|host| quorum.is_healthy(host)).collect();
    if !alive.is_empty() {
        return Err(Reason::Unreachable
            .refuse(format!("{} still serves on {}, where it cannot be stopped", state.kind.name, list(&alive)))
            .details(alive.iter().filter_map(|host| facts.why_unknown(host)))
            .hint("list those hosts in the inventory and restore SSH access to them, or power them off"));
    }
    let why = |host: &String| facts.why_unknown(host).unwrap_or_else(|| format!("{host}: not in the inventory"));
    let unnamed: Vec<String> = gone.iter().filter(|host| !named.contains(host)).map(why).collect();
    if !unnamed.is_empty() {
        let give_up = || format!("bring them back; if they are off for good, pass --lost {}", shell(&gone.join(",")));
        let advice = facts.login_advice(gone.iter().filter(|host| !named.contains(host)));
        return Err(Reason::Unreachable
            .refuse(format!("{doing} {} must stop every member, and some cannot be reached", state.kind.name))
            .details(unnamed)
            .hint(advice.unwrap_or_else(give_up)));
    }
    draft.require_hosts(hosts().filter(|host| !gone.contains(&host.name)), &format!("{doing} {}", state.kind.name))?;
    Ok(gone)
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

/// Takes the members that the inventory no longer lists out of the cluster's memory.
pub fn forget_outsiders(state: &mut ClusterState) {
    let recorded = state.records.members.keys().filter(|host| state.member(host).is_none()).cloned();
    for host in recorded.chain(state.outsiders()).collect::<Vec<_>>() {
        state.records.members.remove(&host);
        state.records.removed.insert(host);
    }
    state.unlisted_members.clear();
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
        request.new_ca.then(|| " --new-ca".into()),
    ];
    options.into_iter().flatten().collect()
}

/// Stops a host's member, if it has one, so that not even a reboot starts it.
pub fn halt(draft: &mut Draft<'_>, state: &ClusterState, host: &str, why: &str) {
    let Some(service) = draft.hosts.get(host).map(|facts| facts.service(state.kind)) else { return };
    if service.process.is_some() || service.crashing || service.enabled {
        let edits = draft.capture(host, |files| files.set_enabled(state.kind, false));
        draft.queue(host, state.change(host, why, ClusterOp::Repair(Repair::Halt { edits, is_survivor: false })));
    }
}
