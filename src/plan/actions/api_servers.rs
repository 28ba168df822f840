//! Restarts API servers that run as static pods: to list the members, or to forget what they had read.

use super::{clients, kubeadm};
use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::host::edit::{Content, Edit};
use crate::kubernetes::{API_SERVER_MANIFEST, endpoints};
use crate::observe::HostFacts;
use crate::plan::draft::{Draft, Rebuilding};
use crate::plan::effects::{Interruption, Membership, Stop};
use crate::plan::files::Files;
use crate::plan::{ApiServerRestart, Change, Consequence, Op};
use crate::refusal::{Reason, Refusal};
use crate::runtime::static_pod::{self, ApiServer};
use crate::site::api_servers::Listing;
use crate::site::kubeadm_config::Occasion;
use crate::site::{ClusterState, Lifecycle, cluster_api};
use crate::spec::Host;
use crate::units::list;

/// `endpoints --apply`, and a task of the commands that change the members where the inventory asks for it.
pub fn set_endpoints(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let is_asked = draft.given.request.sets_endpoints;
    if !is_asked && !draft.given.spec.manages_api_server_endpoints {
        return Ok(());
    }
    let mut clusters = if is_asked { draft.live_clusters()? } else { draft.clusters()? };
    clusters.retain(|state| state.lifecycle == Lifecycle::Live);
    if let Some(state) = clusters.iter().find(|state| !state.quorum().holds()) {
        let message = format!("no API server can become ready while {} has no quorum", state.kind.name);
        return Err(Reason::NoQuorum.refuse(message).detail(state.quorum().summary()).hint("see `etcdform status`"));
    }
    clusters.iter().try_for_each(|state| clients::require_not_outrun(draft, state))?;
    point_at(draft, &clusters)?;
    if is_asked && !draft.hosts.values().any(|facts| facts.has(API_SERVER_MANIFEST)) {
        return Err(Reason::Usage
            .refuse(format!("no host in the inventory has {API_SERVER_MANIFEST}"))
            .hint("list the API servers' hosts in the group kube_control_plane; if they do not run as static pods, give them the flags from `etcdform endpoints` yourself"));
    }
    kubeadm::keep_config_in_step(draft, Occasion { set_endpoints: true, ..Occasion::default() });
    Ok(())
}

/// Has every API server list the members of these clusters, one API server at a time.
pub(super) fn point_at(draft: &mut Draft<'_>, clusters: &[ClusterState]) -> Result<(), Refusal> {
    clusters.iter().try_for_each(|state| require_no_other_cluster(draft, state))?;
    let mut turns = Vec::new();
    for host in hosts(draft) {
        let Some(facts) = draft.hosts.get(&host.name) else { continue };
        let listings = clusters.iter().filter_map(|state| Some((state, Listing::of(&host.name, facts, state)?)));
        let outdated: Vec<_> =
            listings.filter(|(state, listing)| !listing.is_exactly(&state.client_endpoints())).collect();
        if outdated.is_empty() {
            continue;
        }
        let mut manifest = ApiServer::manifest(facts).ok_or_else(|| {
            let message = format!("{API_SERVER_MANIFEST} on {} is not a pod that can be read", host.name);
            Reason::UnfitHost.refuse(message).hint("correct the file")
        })?;
        let mut why = Vec::new();
        for (state, _) in &outdated {
            let flag = endpoints::flag(state.kind);
            let value =
                endpoints::with(state.kind, &manifest.flag(flag).unwrap_or_default(), &state.client_endpoints());
            manifest.set_flag(flag, Some(&value));
            why.push(format!("--{flag}={value}"));
        }
        let works = outdated.iter().all(|(_, listing)| listing.has_serving_member());
        turns.push((works, host, why.join(" "), manifest.text().to_owned()));
    }
    // Those that have no working endpoint have nothing to lose, and can then stand in for the others.
    turns.sort_by_key(|(works, ..)| *works);
    for (_, host, why, manifest) in turns {
        queue_restart(draft, host, why, Some(manifest), false)?;
    }
    draft.flush_with_width(1);
    Ok(())
}

/// They restart one at a time, so for a while some would serve one cluster's objects and the rest another's.
fn require_no_other_cluster(draft: &Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let Some(hosts) = draft.given.facts.outside.served_elsewhere.get(state.kind.name) else { return Ok(()) };
    let is_silent =
        |host: &Host| host.is_control_plane && !draft.hosts.contains_key(&host.name) && !is_excused(draft, host);
    let moves = hosts.iter().any(|host| draft.hosts.contains_key(host) && draft.allows(host));
    if !moves || hosts.len() == 1 && !draft.given.spec.hosts.iter().any(is_silent) {
        return Ok(());
    }
    Err(Reason::Mismatch
        .refuse(format!(
            "the API servers on {} use another cluster than this {}, and it still serves",
            list(hosts),
            state.kind.name
        ))
        .detail("one that moved would serve other objects than those that stay")
        .hint("check the inventory; if they are meant to move, stop that other cluster first"))
}

/// The hosts with an API server that the task may change. One that does not answer is reported.
fn hosts<'a>(draft: &mut Draft<'a>) -> Vec<&'a Host> {
    let candidates = draft.given.spec.hosts.iter().filter(|host| host.is_member || host.is_client);
    let mut found = Vec::new();
    for host in candidates.filter(|host| draft.allows(&host.name)).collect::<Vec<_>>() {
        match draft.hosts.get(&host.name) {
            Some(facts) => found.extend(facts.has(API_SERVER_MANIFEST).then_some(host)),
            None if host.is_control_plane && !is_excused(draft, host) => draft.leave_undone(
                Diagnostic::new(format!("{} does not answer, so its API server keeps its endpoints", host.name))
                    .hint("run `etcdform endpoints --apply` once it is back"),
            ),
            None => {}
        }
    }
    found
}

/// Whether etcdform restarts the host's API server when that must read its files, or etcd's data, afresh.
pub(super) fn is_restarted_by_etcdform(host: &Host, facts: &HostFacts) -> bool {
    let is_equipped = ApiServer::on(facts).is_some() && facts.runs_kubelet && facts.tools.contains("kubectl");
    host.layout.pki.is_among_kubernetes_files() && host.client_reload_command.is_none() && is_equipped
}

/// Whether that holds for every API server that the inventory knows of, and it knows of one.
pub(super) fn all_are_restarted_by_etcdform(draft: &Draft<'_>) -> bool {
    let mut hosts =
        draft.given.spec.hosts.iter().filter(|host| host.is_control_plane && !is_excused(draft, host)).peekable();
    hosts.peek().is_some()
        && hosts.all(|host| draft.hosts.get(&host.name).is_some_and(|facts| is_restarted_by_etcdform(host, facts)))
}

/// In the record, so that a killed run cannot forget it.
pub(super) fn note_restart_due(files: &mut Files<'_>, host: &Host) {
    if is_restarted_by_etcdform(host, files.facts) {
        files.amend_record("its API server is due for a restart", |record| record.api_server_restart_due = true);
    }
}

/// Their caches may hold what the rebuilt cluster no longer has.
pub(super) fn note_all_due(draft: &mut Draft<'_>) {
    for host in &draft.given.spec.hosts {
        draft.edit(&host.name, |files| note_restart_due(files, host));
    }
}

/// Restarts the API servers that are due, and starts any that a killed run left stopped.
pub(super) fn restart_due(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    // After a restore none of them is right, so none is worth keeping up.
    let together = draft.rebuild == Rebuilding::Planned;
    draft.flush();
    for host in draft.given.spec.hosts.iter().filter(|host| draft.concerns(&host.name)).collect::<Vec<_>>() {
        let Some(facts) = draft.hosts.get(&host.name).filter(|facts| ApiServer::on(*facts).is_some()) else { continue };
        let is_due = facts.record.as_ref().is_some_and(|record| record.api_server_restart_due);
        let why = match (facts.has(&static_pod::parked(API_SERVER_MANIFEST)), is_due) {
            (true, _) => "an earlier run left it stopped",
            (false, true) if together => "it must forget the data from before",
            (false, true) => "etcd's CA or data has changed since it started",
            (false, false) => continue,
        };
        queue_restart(draft, host, why.into(), None, together)?;
    }
    draft.flush_with_width(if together { usize::MAX } else { 1 });
    Ok(())
}

fn queue_restart(
    draft: &mut Draft<'_>,
    host: &Host,
    why: String,
    manifest: Option<String>,
    together: bool,
) -> Result<(), Refusal> {
    let (name, facts) = (&host.name, draft.host(&host.name)?);
    let Some(api_server) = ApiServer::on(facts) else { return Ok(()) };
    let lack = [(!facts.runs_kubelet, "runs no kubelet"), (!facts.tools.contains("kubectl"), "lacks kubectl")];
    if let Some((_, lack)) = lack.into_iter().find(|(applies, _)| *applies) {
        return Err(Reason::UnfitHost
            .refuse(format!("the API server on {name} cannot be restarted, since the host {lack}"))
            .hint("mend that, or leave the host out with --limit"));
    }
    let copy =
        ApiServer::manifest(facts).and_then(|own| diagnose::manifest_copy(name, facts, API_SERVER_MANIFEST, &own));
    if let Some(copy) = copy {
        return Err(Reason::UnfitHost.because(copy));
    }
    let is_unguarded = together || draft.given.request.allow_downtime;
    let others = if together { Vec::new() } else { stand_ins(draft, name)? };
    let permissions = facts.files.get(API_SERVER_MANIFEST).map(|entry| entry.permissions());
    let edit = manifest.zip(permissions).and_then(|(text, permissions)| {
        draft.capture(name, |files| files.file(API_SERVER_MANIFEST, Content::Text(text), permissions)).pop()
    });
    if others.is_empty() && !together {
        draft.warn(Diagnostic::new(format!("the only API server, on {name}, is unavailable while it restarts")));
    }
    let stand_ins = if is_unguarded { Vec::new() } else { others };
    let restart =
        ApiServerRestart { api_server, edit: edit.filter(|edit| matches!(edit, Edit::Write { .. })), stand_ins };
    draft.queue(name, Change { host: name.clone(), why, op: Op::RestartApiServer(Box::new(restart)) });
    draft.edit(name, |files| {
        files.facts.files.remove(&static_pod::parked(API_SERVER_MANIFEST));
        if files.facts.record.is_some() {
            files.amend_record("its API server is restarted", |record| record.api_server_restart_due = false);
        }
    });
    Ok(())
}

/// The API servers that may serve while the one on `name` restarts. A worker's word for that does not count.
fn stand_ins(draft: &Draft<'_>, name: &str) -> Result<Vec<(String, ApiServer)>, Refusal> {
    let others = || draft.given.spec.hosts.iter().filter(|host| host.name != name);
    let api_server = |host: &Host| Some((host.name.clone(), ApiServer::on(draft.hosts.get(&host.name)?)?));
    let found: Vec<_> =
        others().filter(|host| host.is_control_plane || host.is_member).filter_map(api_server).collect();
    let is_silent = |host: &&Host| host.is_control_plane && !draft.hosts.contains_key(&host.name);
    let silent: Vec<_> =
        others().filter(is_silent).filter(|host| !is_excused(draft, host)).map(|host| &host.name).collect();
    if found.is_empty() && !silent.is_empty() && !draft.given.request.allow_downtime {
        return Err(Reason::UnfitHost
            .refuse(format!("the API server on {name} may be the only one that serves, so it is not restarted"))
            .detail(format!("no answer from {}", list(silent)))
            .hint("bring another back first, or pass --allow-downtime"));
    }
    Ok(found)
}

/// Whether the command was told that the host is gone, or is about it.
fn is_excused(draft: &Draft<'_>, host: &Host) -> bool {
    let request = draft.given.request;
    request.subject.as_ref() == Some(&host.name) || request.lost.contains(&host.name)
}

/// The hosts whose API servers can do nothing while this member is down.
pub(super) fn dependents(draft: &Draft<'_>, state: &ClusterState, member_host: &str) -> Vec<String> {
    let listings = draft.hosts.iter().filter_map(|(host, facts)| Listing::of(host, facts, state));
    listings.filter(|listing| listing.depends_on(member_host)).map(|listing| listing.host.to_owned()).collect()
}

/// Refuses to hold down the only member that an API server has. One that kubeadm set up goes down with its host.
pub(super) fn require_no_dependents(draft: &Draft<'_>, state: &ClusterState, member_host: &str) -> Result<(), Refusal> {
    let listings = draft.hosts.iter().filter_map(|(host, facts)| Listing::of(host, facts, state));
    let stranded: Vec<_> =
        listings.filter(|listing| listing.depends_on(member_host) && !listing.is_local_only()).collect();
    if stranded.is_empty() {
        return Ok(());
    }
    let (hosts, cluster) = (list(stranded.iter().map(|listing| listing.host)), state.kind.name);
    Err(Reason::Stranded
        .refuse(format!("stopping {member_host} would leave the API server on {hosts} with no endpoint of {cluster}"))
        .details(stranded.iter().map(|listing| format!("{} lists {}", listing.host, list(&listing.endpoints))))
        .hint("run `etcdform endpoints --apply` first, or pass --allow-downtime"))
}

/// Says which API servers a step takes out with its member.
pub(in crate::plan) fn warn_of_outage(draft: &mut Draft<'_>, change: &Change) {
    let effects = change.effects();
    let until = match (effects.stops, &effects.changes_members) {
        (Some(Stop::Member { how: Interruption::Restart, .. }), _) => "while that restarts",
        (Some(Stop::Member { how: Interruption::Pause, .. }), _) => "while that is defragmented",
        (Some(Stop::Member { how: Interruption::Hold, .. }), _) => "until that is started again",
        (_, Some(Membership::Remove { votes: true, .. })) => "once that is removed",
        _ => return,
    };
    let Some(state) = draft.settled.iter().find(|state| Some(state.kind) == change.cluster()) else { return };
    let (hosts, cluster) = (dependents(draft, state, &change.host), state.kind.name);
    if !hosts.is_empty() && state.members.len() > 1 {
        let message = format!(
            "the API server on {} uses only {cluster} on {}, and will be unavailable {until}",
            list(&hosts),
            change.host
        );
        let (hosts, member_host) = (hosts.into_iter().collect(), change.host.clone());
        draft.foretell(Consequence::ApiServersDown { hosts, cluster, member_host, until });
        let hint = match cluster_api::sign(&draft.observed, draft.given.facts) {
            Some(_) => "see that the control plane's load balancer checks /readyz",
            None => "`etcdform endpoints --apply` gives each API server every member",
        };
        draft.warn(Diagnostic::new(message).hint(hint));
    }
}
