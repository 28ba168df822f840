//! Settings with which a cluster works today, and fails its clients later.

use super::Case;
use crate::diagnostic::finding::{Code, Finding};
use crate::etcd::Url;
use crate::site::MemberState;

pub fn compaction_off(Case { facts, state, .. }: Case<'_>) -> Option<Finding> {
    let (name, variable) = (state.kind.name, state.kind.variable_prefix);
    let by_inventory =
        format!("set `{variable}compaction_retention: 1`, which keeps an hour of it, and run `etcdform apply`");
    let task = match state.members.iter().any(MemberState::is_unadopted) {
        true => format!("give each member --auto-compaction-retention=1 and restart it; or {by_inventory}"),
        false => by_inventory,
    };
    let message = format!("nothing compacts the history of {name}, so it grows until it fills the quota");
    let finding =
        Code::CompactionOff.for_person(message, task).detail("automatic compaction is off, and no API server does it");
    facts.uncompacted.contains(name).then_some(finding)
}

/// Clients such as Patroni ask one member for the others, and then use the URLs that it gives.
pub fn advertised_loopback(Case { state, .. }: Case<'_>) -> Option<Finding> {
    let is_local = |member: &&MemberState| {
        let urls = member.peer.iter().flat_map(|peer| &peer.client_urls).filter_map(|url| Url::parse(url));
        urls.map(|url| url.is_loopback()).reduce(|all, next| all && next).unwrap_or(false)
    };
    let hosts: Vec<&String> = state.members.iter().filter(is_local).map(|member| &member.host.name).collect();
    (state.members.len() > 1 && state.embedded().is_none() && !hosts.is_empty()).then(|| {
        let message = format!("{} on {} advertises only loopback to its clients", state.kind.name, crate::units::list(hosts));
        let task = "put the host's own address into --advertise-client-urls and --listen-client-urls, and restart one member at a time";
        Code::AdvertisesLoopback.for_person(message, task).detail("a client that follows the member list dials its own host")
    })
}
