//! What costs too much to observe for every command, and is observed once a plan shows that it matters.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use futures::future::join_all;

use super::Session;
use crate::doctor;
use crate::observe::connections::{self, Clients};
use crate::observe::{Comparison, Facts, PlainClients, outside};
use crate::plan::effects::Membership;
use crate::plan::{Op, Plan};
use crate::site::api_servers::Listing;
use crate::site::{ClusterState, Site};
use crate::spec::{Host, KINDS, Kind};

const MOST_ENDPOINTS: usize = 16;

/// The members are compared, and their clients watched, only once in a run, since both take a while.
#[derive(Default)]
pub(super) struct CloserLook {
    comparisons: Mutex<BTreeMap<&'static str, Comparison>>,
    plain_clients: Mutex<BTreeMap<&'static str, PlainClients>>,
    clients: tokio::sync::OnceCell<Clients>,
}

impl CloserLook {
    fn known(&self) -> MutexGuard<'_, BTreeMap<&'static str, Comparison>> {
        self.comparisons.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds to the facts. True if that found a fault, so that the plan must be made again.
    pub async fn take(&self, session: &Session, plan: &Plan, facts: &mut Facts) -> bool {
        let relies_on_data = |name: &str| {
            plan.shown_changes().any(|change| {
                change.cluster().is_some_and(|kind| kind.name == name) && change.effects().relies_on_data()
            })
        };
        let due =
            facts.clusters.iter().filter(|(name, _)| relies_on_data(name) && !facts.comparisons.contains_key(*name));
        let compare = due.map(async |(name, cluster)| {
            let known = self.known().get(name).cloned();
            Some((*name, if let Some(known) = known { known } else { cluster.compare(&session.fleet).await? }))
        });
        let compared: Vec<(&'static str, Comparison)> = join_all(compare).await.into_iter().flatten().collect();
        let differ = compared.iter().any(|(_, comparison)| !comparison.as_ref().is_ok_and(|hashes| hashes.agree()));
        self.known().extend(compared.clone());
        facts.comparisons.extend(compared);

        if plan
            .shown_changes()
            .any(|change| matches!(change.effects().changes_members, Some(Membership::Remove { .. })))
        {
            let site = Site::observed(&session.spec, facts);
            let clusters: Vec<&ClusterState> = site.clusters.iter().collect();
            let has_api_server = |host: &&Host| {
                let observed = facts.hosts.get(&host.name);
                observed.is_some_and(|observed| {
                    clusters.iter().any(|state| observed.api_server_endpoints(state.kind).is_some())
                })
            };
            let clients: Vec<&Host> = session.spec.hosts.iter().filter(has_api_server).collect();
            facts.paths = doctor::try_client_paths(&session.fleet, &clusters, &clients).await;
        }
        self.watch_clients(session, plan, facts).await;
        if plan
            .shown_changes()
            .any(|change| matches!(&change.op, Op::RestartApiServer(restart) if restart.edit.is_some()))
        {
            facts.outside.served_elsewhere = api_servers_on_other_clusters(session, facts).await;
        }
        if plan.reaches_clients() {
            facts.clients = self.clients.get_or_init(|| look_at_clients(session, plan, facts)).await.clone();
        }
        differ
            || facts.clients.connections.values().any(|own| !own.clients.is_empty() || !own.unseen.is_empty())
            || !facts.clients.authentication.is_empty()
            || !facts.outside.served_elsewhere.is_empty()
            || !plan.closes_plain_listeners.is_empty()
            || facts.paths.iter().any(|tried| tried.fault.is_some())
    }

    async fn watch_clients(&self, session: &Session, plan: &Plan, facts: &mut Facts) {
        let known = || self.plain_clients.lock().unwrap_or_else(PoisonError::into_inner);
        let due = KINDS
            .iter()
            .filter(|kind| plan.closes_plain_listeners.contains(&kind.name) && !known().contains_key(kind.name));
        let seen: &Facts = facts;
        let watch = async |kind: &'static Kind| (kind.name, PlainClients::observe(&session.fleet, kind, seen).await);
        let watched = join_all(due.map(watch)).await;
        known().extend(watched);
        facts.plain_clients.clone_from(&known());
    }
}

async fn look_at_clients(session: &Session, plan: &Plan, facts: &Facts) -> Clients {
    let mut clients = Clients::default();
    // A plan that only issues certificates names no client, and may have hundreds of hosts.
    if plan.shown_changes().any(|change| change.cluster().is_some() || change.effects().changes_trust) {
        clients.connections = connections::observe(&session.fleet, &session.spec, facts, true).await;
    }
    let site = Site::observed(&session.spec, facts);
    let has_patroni = |cluster| {
        clients.connections.get(cluster).is_some_and(|own| own.clients.iter().any(|one| one.patroni_version.is_some()))
    };
    let matters = |cluster| plan.tightens_authentication.contains(&cluster) || has_patroni(cluster);
    for state in site.clusters.iter().filter(|state| matters(state.kind.name)).collect::<Vec<_>>() {
        let Some(host) = state.readable().first().map(|member| &member.host.name) else { continue };
        let is_on = async { session.fleet.client(state.kind, host).await?.auth_enabled().await };
        clients.authentication.extend(is_on.await.ok().map(|is_on| (state.kind.name, is_on)));
    }
    clients
}

/// By cluster name. Only those whose endpoints are no member's are looked into.
async fn api_servers_on_other_clusters(session: &Session, facts: &Facts) -> BTreeMap<&'static str, BTreeSet<String>> {
    let site = Site::observed(&session.spec, facts);
    let mut found: BTreeMap<&'static str, BTreeSet<String>> = BTreeMap::new();
    for state in &site.clusters {
        let Some(asker) = state.readable().first().map(|member| &member.host.name) else { continue };
        let look = async |host: &Host| {
            let observed = facts.hosts.get(&host.name).filter(|_| host.is_control_plane || host.is_member)?;
            let listing = Listing::of(&host.name, observed, state)?;
            let stale = Some(listing.stale()).filter(|stale| stale.len() == listing.endpoints.len())?;
            let has_its_own = site.is_foreign(&host.name) && observed.trace(state.kind).runs;
            let ask = async |endpoint: &&String| {
                outside::is_another_cluster(&session.fleet, asker, endpoint, state.lineage.id).await
            };
            (has_its_own || join_all(stale.iter().take(MOST_ENDPOINTS).map(ask)).await.contains(&true))
                .then(|| host.name.clone())
        };
        for host in join_all(session.spec.hosts.iter().map(look)).await.into_iter().flatten() {
            found.entry(state.kind.name).or_default().insert(host);
        }
    }
    found
}
