//! What the clusters' clients need: a reload when their files or endpoints change, and an endpoint that exists.

use super::api_servers;
use crate::diagnostic::Diagnostic;
use crate::etcd::Peer;
use crate::observe::HostFacts;
use crate::observe::paths::TriedPath;
use crate::plan::draft::Draft;
use crate::plan::{Change, Command, Op};
use crate::refusal::{Reason, Refusal};
use crate::secret::Secret;
use crate::site::api_servers::leads_to;
use crate::site::{ClusterState, Liveness};
use crate::spec::Host;
use crate::units::list;

/// A rotation of the CA chooses for itself when the API servers restart.
pub fn refresh(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    reload(draft)?;
    if draft.site.is_rotating_ca() { Ok(()) } else { api_servers::restart_due(draft) }
}

/// Runs `etcd_client_reload_command`, one host at a time, wherever it has not run since the last change.
pub fn reload(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let variable = |state: &ClusterState| format!("{}ENDPOINTS", state.kind.variable_prefix.to_uppercase());
    let assignment = |state: &ClusterState| format!("{}={}", variable(state), state.client_endpoints().join(","));
    let variables: Vec<String> = draft.site.clusters.iter().map(assignment).collect();
    let mut endpoints: Vec<String> = draft.site.clusters.iter().flat_map(ClusterState::client_endpoints).collect();
    endpoints.sort();
    let endpoints = endpoints.join(",");

    draft.flush();
    for host in
        draft.given.spec.hosts.iter().filter(|host| host.is_client && draft.allows(&host.name)).collect::<Vec<_>>()
    {
        let (Some(command), Some(facts)) = (&host.client_reload_command, draft.hosts.get(&host.name)) else { continue };
        let why = match facts.record.as_ref().and_then(|record| record.reloaded_for.as_ref()) {
            Some(known) if *known == endpoints => continue,
            Some(_) => "the endpoints changed",
            None => "its TLS files changed",
        };
        let (target, text) = ("clients".into(), Secret::new(command));
        let is_secret = draft.given.spec.secrets.are_in(command);
        let op = Op::Command(Command { action: "reload", target, text, is_secret, variables: variables.clone() });
        draft.queue(&host.name, Change { host: host.name.clone(), why: why.into(), op });
        draft.edit(&host.name, |files| {
            files.amend_record("the reload is done", |record| record.reloaded_for = Some(endpoints.clone()))
        });
    }
    draft.flush_with_width(1);
    Ok(())
}

/// Gives every member the record of the issued certificates, so that it outlives any of them.
pub fn share_issued(draft: &mut Draft<'_>) {
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    let holders = spec.hosts.iter().filter(|host| !host.client_certificates.is_empty());
    let issued = draft.site.issued_or_held(spec, facts, holders);
    let is_open = |host: &&Host| !issued.is_empty() && draft.allows(&host.name) && !draft.site.is_foreign(&host.name);
    for host in spec.members().filter(is_open).collect::<Vec<_>>() {
        draft.edit(&host.name, |files| {
            if files.facts.record.is_some() {
                issued.iter().for_each(|one| files.put_on_record(one));
            }
        });
    }
}

/// The endpoints that each API server lists. One on a host that has left the inventory goes with its host.
fn listings<'a>(draft: &Draft<'a>, state: &ClusterState) -> Vec<(&'a Host, Vec<String>)> {
    let hosts = draft.given.spec.hosts.iter().filter(|host| host.is_member || host.is_client);
    hosts.filter_map(|host| Some((host, draft.hosts.get(&host.name)?.api_server_endpoints(state.kind)?))).collect()
}

fn reaches(client: &Host, listed: &[String], member_host: Option<&String>, urls: &[String]) -> bool {
    listed.iter().any(|endpoint| leads_to(endpoint, urls, member_host == Some(&client.name)))
}

/// Refuses to remove the last member that an API server knows of, or the last of them that serves.
pub fn require_not_stranded(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    leaving: &Peer,
    label: &str,
) -> Result<(), Refusal> {
    let state = draft.current(state);
    for (client, listed) in listings(draft, &state) {
        // For each other member that it lists, whether that one serves and can be reached from it.
        let (mut others, mut lists_leaver) = (Vec::new(), false);
        let members = state.members.iter().filter(|member| member.votes).map(|member| {
            let published = member.peer.iter().flat_map(|peer| peer.client_urls.clone());
            let urls: Vec<String> = published.chain([member.addresses.client_url.clone()]).collect();
            let is_blocked = draft.given.facts.paths.iter().any(|TriedPath { path, fault, .. }| {
                let is_to_it = path.to == member.host.name && path.address.1 == member.addresses.client_port;
                fault.is_some() && path.from == client.name && is_to_it
            });
            (member.peer.as_ref(), Some(&member.host.name), urls, member.liveness == Liveness::Serving && !is_blocked)
        });
        let unlisted_members =
            state.unlisted_members.iter().filter(|unlisted| !unlisted.peer.is_learner).map(|unlisted| {
                (Some(&unlisted.peer), unlisted.host.as_ref(), unlisted.peer.client_urls.clone(), unlisted.serving)
            });
        for (peer, _, _, serves) in
            members.chain(unlisted_members).filter(|(_, host, urls, _)| reaches(client, &listed, *host, urls))
        {
            if peer.is_some_and(|peer| peer.id == leaving.id) {
                lists_leaver = true;
            } else {
                others.push(serves);
            }
        }
        let is_last = others.is_empty() || state.health.is_serving(leaving.id) && !others.contains(&true);
        // kubeadm's API server leaves with its member. A managed one without a working endpoint has nothing to lose.
        let goes_along = client.name == label && client.layout.pki.is_among_kubernetes_files();
        let is_mended_later = draft.given.spec.manages_api_server_endpoints && !state.health.is_serving(leaving.id);
        if lists_leaver && is_last && !goes_along && !is_mended_later {
            return Err(stranding(&format!("removing {label}"), client, &state, &listed).hint(
                "give it members that stay, by `etcdform endpoints --apply` or from `etcdform endpoints --format apiserver`; new ones join by `etcdform apply` without --prune",
            ));
        }
    }
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    let unasked = |host: &&Host| host.is_control_plane && host.name != label && facts.unknown.contains_key(&host.name);
    for host in spec.hosts.iter().filter(unasked) {
        let message = format!("{} does not answer, so the endpoints of its API server were not checked", host.name);
        draft.warn(Diagnostic::new(message).hint("run `etcdform status` once it is back"));
    }
    Ok(())
}

/// Refuses a plan that gives a new address to the last running member that an API server knows of.
pub fn require_not_outrun(draft: &Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let advertised = |facts: Option<&HostFacts>| -> Option<Vec<String>> {
        let process = facts?.service(state.kind).process?;
        Some(process.settings.get("ETCD_ADVERTISE_CLIENT_URLS")?.split(',').map(str::to_owned).collect())
    };
    for (client, listed) in listings(draft, state) {
        let (mut loses_one, mut keeps_one) = (false, false);
        for member in state.members.iter().filter(|member| member.votes) {
            let host = &member.host.name;
            let after = advertised(draft.hosts.get(host)).unwrap_or_else(|| vec![member.addresses.client_url.clone()]);
            let before = advertised(draft.given.facts.hosts.get(host)).unwrap_or_default();
            let was_serving = member.id.is_some_and(|id| state.health.is_serving(id));
            keeps_one |= reaches(client, &listed, Some(host), &after);
            loses_one |= was_serving && reaches(client, &listed, Some(host), &before);
        }
        keeps_one |= state
            .unlisted_members
            .iter()
            .any(|unlisted| reaches(client, &listed, unlisted.host.as_ref(), &unlisted.peer.client_urls));
        // A reload command is handed the new endpoints.
        if loses_one && !keeps_one && client.client_reload_command.is_none() && !draft.given.request.allow_downtime {
            return Err(stranding("changing the members' addresses", client, state, &listed)
                .hint("add the new endpoints to it first, or pass --allow-downtime"));
        }
    }
    Ok(())
}

fn stranding(doing: &str, client: &Host, state: &ClusterState, listed: &[String]) -> Refusal {
    Reason::Stranded
        .refuse(format!(
            "{doing} would leave the API server on {} with no endpoint of {}",
            client.name, state.kind.name
        ))
        .detail(format!("its kube-apiserver.yaml lists {}", list(listed)))
}
