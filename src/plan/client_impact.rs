//! What a finished plan does to the clusters' clients, and which of them the gate looks at in the end.

use std::collections::BTreeSet;

use super::draft::Draft;
use super::effects::{Disruption, Stop};
use super::{Change, Consequence};
use crate::observe::connections::{self, Connected};
use crate::site::api_servers::Listing;
use crate::spec::Kind;

/// Whether a client could notice it.
pub(super) fn reaches_clients(change: &Change) -> bool {
    let is_noticed = |disruption: &Disruption| match disruption {
        Disruption::Restart
        | Disruption::Stop
        | Disruption::Pause
        | Disruption::Remove
        | Disruption::Discard(_)
        | Disruption::Trust
        | Disruption::Disconnect
        | Disruption::UserRemoval
        | Disruption::ApiServer
        | Disruption::Command => true,
        Disruption::Bootstrap
        | Disruption::Add
        | Disruption::RequestsHeld
        | Disruption::Kubelet
        | Disruption::SnapshotsMoved => false,
    };
    let puts_keys = matches!(change.repair(), Some(super::Repair::PutKeys(_)));
    let effects = change.effects();
    puts_keys
        || effects.changes_access
        || matches!(change.op, super::Op::Issue(_))
        || effects.disruptions().iter().any(is_noticed)
}

pub(super) fn assess(draft: &mut Draft<'_>) {
    if !draft.plan.changes().any(reaches_clients) {
        return;
    }
    for state in draft.site.clusters.clone() {
        foretell(draft, state.kind);
    }
    // One whose only member is stopped or removed on purpose goes down with it, as the plan says.
    let must_work = |host: &String| {
        let listings =
            || draft.site.clusters.iter().filter_map(|state| Listing::of(host, draft.hosts.get(host)?, state));
        let is_subject = draft.given.request.subject.as_ref() == Some(host);
        !is_subject && listings().next().is_some() && listings().all(|listing| listing.has_serving_member())
    };
    let serves = draft.plan.expectations.iter().any(|expectation| expectation.serving.is_some());
    let mut api_servers = connections::api_servers(&draft.hosts);
    api_servers.retain(|(host, _)| serves && must_work(host));
    draft.plan.api_servers = api_servers;
}

fn foretell(draft: &mut Draft<'_>, kind: &'static Kind) {
    let connected = draft.given.facts.clients.connections.get(kind.name).into_iter().flat_map(|own| &own.clients);
    let clients: Vec<String> = connected.map(Connected::label).collect::<BTreeSet<_>>().into_iter().collect();
    let effects: Vec<_> =
        draft.plan.changes().filter(|change| change.cluster() == Some(kind)).map(Change::effects).collect();
    let has_outage = draft.plan.consequences.contains(&Consequence::NoQuorum { cluster: kind.name })
        || effects.iter().any(|effects| matches!(effects.stops, Some(Stop::WholeCluster | Stop::Survivor)));
    let cuts =
        |disruption: &Disruption| matches!(disruption, Disruption::Restart | Disruption::Stop | Disruption::Remove);
    if !clients.is_empty() && (has_outage || effects.iter().any(|effects| effects.disruptions().iter().any(cuts))) {
        draft.foretell(Consequence::ClientsCutOff { cluster: kind.name, clients, has_outage });
    }
}
