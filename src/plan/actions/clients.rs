//! What the clusters' clients need: a reload when their files or endpoints change, and an endpoint that exists.

use crate::etcd::Peer;
use crate::host::quote::shell;
use crate::plan::draft::Draft;
use crate::plan::survey::View;
use crate::plan::{Change, Command, Op, Reason, Refusal, health};
use crate::units::list;

/// Runs `etcd_client_reload_command`, one host at a time, wherever it has not run since the last change.
pub fn reload(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let variable = |view: &View| format!("{}ENDPOINTS", view.kind.variable_prefix.to_uppercase());
    let exports = draft
        .survey
        .clusters
        .iter()
        .map(|view| format!("export {}={}\n", variable(view), shell(&view.endpoints().join(","))));
    let exports: String = exports.collect();
    let mut endpoints: Vec<String> = draft.survey.clusters.iter().flat_map(View::endpoints).collect();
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
        let script = format!("{exports}sh -c {}", shell(command));
        let op = Op::Command(Command { action: "reload", target: "clients".into(), script });
        draft.queue(&host.name, Change { host: host.name.clone(), why: why.into(), op });
        draft.edit(&host.name, |files| {
            files.amend_record("the reload is done", |record| record.reloaded_for = Some(endpoints.clone()))
        });
    }
    draft.flush_with_width(1);
    Ok(())
}

/// Refuses to remove the last member that an API server knows of.
pub fn require_not_stranded(draft: &Draft<'_>, view: &View, leaving: &Peer) -> Result<(), Refusal> {
    let view = draft.current(view);
    let seats = view
        .seats
        .iter()
        .filter(|seat| seat.votes)
        .map(|seat| (seat.id, Some(&seat.host.name), vec![seat.addresses.client_url.clone()]));
    let strays =
        view.strays.iter().map(|stray| (Some(stray.peer.id), stray.host.as_ref(), stray.peer.client_urls.clone()));
    let members: Vec<_> = seats.chain(strays).collect();
    for (client, facts) in &draft.hosts {
        let listed = facts.api_server_endpoints(view.kind).unwrap_or_default();
        let known = members.iter().filter(|(_, host, urls)| {
            listed.iter().any(|endpoint| health::leads_to(endpoint, urls, *host == Some(client)))
        });
        if let [(Some(only), ..)] = known.collect::<Vec<_>>()[..]
            && *only == leaving.id
        {
            return Err(Reason::Stranded
                .refuse(format!("removing {} would leave the API server on {client} with no endpoint of {}", leaving.label(), view.kind.name))
                .detail(format!("its kube-apiserver.yaml lists {}", list(&listed)))
                .hint("apply without --prune, give the API servers the output of `etcdform endpoints --format apiserver`, then remove it"));
        }
    }
    Ok(())
}
