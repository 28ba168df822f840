//! Whose snapshot it is. A backup's name says so, and in any other file only the members do.

use std::collections::BTreeSet;

use super::unfinished;
use crate::env_file;
use crate::etcd::{Id, Peer};
use crate::observe::{Address, Offered, Provenance};
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Disk, Lifecycle};
use crate::units::list;

pub(super) fn require_own(draft: &Draft<'_>, state: &ClusterState, offered: &Offered) -> Result<(), Refusal> {
    match &offered.provenance {
        _ if draft.given.request.from_other_cluster => Ok(()),
        Some(made) => by_name(draft, state, offered, made),
        None => by_members(draft, state, offered),
    }
}

/// For blank hosts that remember nothing, the client hosts may say whose it must be.
fn by_name(draft: &Draft<'_>, state: &ClusterState, offered: &Offered, made: &Provenance) -> Result<(), Refusal> {
    let other = match &draft.site.recorded {
        Some(own) => (!own.reads(&made.installation)).then(|| own.id.clone()),
        None if state.lifecycle == Lifecycle::Live => Some("none yet".to_owned()),
        None => {
            Some(&draft.site.of_clients).filter(|ids| !ids.is_empty() && !ids.contains(&made.installation)).map(list)
        }
    };
    if made.cluster == state.kind.name && other.is_none() {
        return Ok(());
    }
    let own = other.as_ref().unwrap_or(&made.installation);
    Err(Reason::Mismatch
        .refuse(format!("{} is a backup of another cluster", offered.name))
        .detail(format!("it was taken from {} of installation {}", made.cluster, made.installation))
        .detail(format!("it would replace {} of installation {own}", state.kind.name))
        .hint(match other {
            None => format!("pass --cluster {}, or --from-other-cluster if that is meant", made.cluster),
            Some(_) => "pass --from-other-cluster if that is meant".to_owned(),
        }))
}

fn by_members(draft: &Draft<'_>, state: &ClusterState, offered: &Offered) -> Result<(), Refusal> {
    let (peers, known) = (&offered.contents.peers, known_members(draft, state, offered));
    let is_begun = unfinished(state).is_some_and(|begun| begun.sha256 == offered.sha256);
    if is_begun || is_at_home(draft, state, peers, &known) {
        return Ok(());
    }
    let is_own = |other: &&ClusterState| other.kind != state.kind && is_at_home(draft, other, peers, &BTreeSet::new());
    let sibling = draft.site.clusters.iter().find(is_own);
    let has_data = state.members.iter().any(|member| !matches!(member.disk, Disk::Blank | Disk::Unknown));
    let is_remembered = !state.records.members.is_empty() || !endpoints_of_clients(draft, state).is_empty();
    // New hosts that nothing remembers have no cluster that it could fail to be from.
    if !has_data && !is_remembered && sibling.is_none() {
        return Ok(());
    }
    let own = state.members.iter().map(|member| format!("{} ({})", member.name, member.addresses.peer_url));
    Err(Reason::Mismatch
        .refuse(format!("{} is a snapshot of another cluster", offered.name))
        .details(members_in(offered))
        .detail(format!("the members of {} are {}", state.kind.name, list(own)))
        .hint(match sibling {
            Some(other) => format!("pass --cluster {}, or --from-other-cluster if that is meant", other.kind.name),
            None => "pass --from-other-cluster if that is meant".to_owned(),
        }))
}

/// The line that names the members inside a snapshot.
pub(super) fn members_in(offered: &Offered) -> Option<String> {
    let mut peers: Vec<&Peer> = offered.contents.peers.iter().collect();
    peers.sort_by_key(|peer| (&peer.name, &peer.peer_urls));
    let told =
        peers.iter().map(|peer| format!("{} ({})", peer.name, peer.peer_urls.join(",")).escape_debug().to_string());
    (!peers.is_empty()).then(|| format!("the members in it are {}", told.collect::<Vec<_>>().join(", ")))
}

/// Every member that the cluster has or has had, as far as its data and its records go back.
fn known_members(draft: &Draft<'_>, state: &ClusterState, offered: &Offered) -> BTreeSet<Id> {
    let listed = state.health.last_known_member_list().unwrap_or_default().iter().map(|peer| peer.id);
    let stored = state
        .members
        .iter()
        .filter_map(|member| Some(draft.hosts.get(&member.host.name)?.trace(state.kind).data.owner()?.member));
    let earlier = unfinished(state).into_iter().flat_map(|begun| &begun.former_members);
    let former = earlier.chain(&state.records.former_members).chain(&state.records.evicted).chain(&offered.removed);
    listed.chain(stored).chain(former.copied()).collect()
}

/// A restore gives every member a new ID, and the data forgets the earlier ones.
pub(super) fn former_members(draft: &Draft<'_>, state: &ClusterState, offered: &Offered) -> BTreeSet<Id> {
    let own = offered.contents.members.iter().filter(|_| !draft.given.request.from_other_cluster);
    known_members(draft, state, offered).into_iter().chain(own.copied()).collect()
}

/// Whether at least half of these members are `known`, or were where the cluster's are or were. One address alone may have
/// been reused, and a founding member's ID follows from its address.
fn is_at_home(draft: &Draft<'_>, state: &ClusterState, peers: &[Peer], known: &BTreeSet<Id>) -> bool {
    let wanted = state.members.iter().map(|member| &member.addresses.peer_url);
    let recorded = state.records.members.values().map(|member| &member.peer_url);
    let listed = state.health.last_known_member_list().unwrap_or_default().iter().flat_map(|peer| &peer.peer_urls);
    let mut own: BTreeSet<Address> =
        wanted.chain(recorded).chain(listed).filter_map(|url| env_file::address(url)).collect();
    // A client host's word counts only where no member has a better one.
    if state.records.members.is_empty() && state.members.iter().all(|member| member.disk != Disk::Current) {
        own.extend(endpoints_of_clients(draft, state));
    }
    let is_here = |peer: &&Peer| {
        let mut addresses = peer.peer_urls.iter().chain(&peer.client_urls).filter_map(|url| env_file::address(url));
        known.contains(&peer.id) || addresses.any(|address| own.contains(&address))
    };
    peers.iter().filter(is_here).count() * 2 >= peers.len()
}

fn endpoints_of_clients(draft: &Draft<'_>, state: &ClusterState) -> BTreeSet<Address> {
    let records = draft.hosts.values().filter_map(|facts| facts.record.as_ref()?.clusters.get(state.kind.name));
    records.flat_map(|record| record.endpoints.clone()).collect()
}
