//! The paths that must work between hosts, and what was found on them.

use indexmap::IndexMap;

use super::Causes;
use crate::diagnostic::finding::{Code, Finding};
use crate::env_file;
use crate::observe::Facts;
use crate::observe::paths::{NetworkPath, PathFault, Port, TriedPath};
use crate::site::{ClusterState, Liveness, MemberState};
use crate::spec::Host;

fn paths<'a>(to: &MemberState, url: &str, from: impl Iterator<Item = &'a String>) -> Vec<NetworkPath> {
    let Some(address) = env_file::address(url) else { return Vec::new() };
    let path = |from: &String| NetworkPath { from: from.clone(), to: to.host.name.clone(), address: address.clone() };
    from.filter(|from| **from != to.host.name).map(path).collect()
}

/// From every other member's host to the URL by which the cluster knows this one.
pub fn peer_paths(state: &ClusterState, to: &MemberState) -> Vec<NetworkPath> {
    let url = to.old_peer_url().unwrap_or_else(|| to.addresses.peer_url.clone());
    // That is etcd's default, and leads each host to itself.
    if crate::etcd::Url::parse(&url).is_some_and(|url| url.is_loopback()) {
        return Vec::new();
    }
    paths(to, &url, state.members.iter().map(|member| &member.host.name))
}

/// From these hosts to the URL that each serving member publishes.
pub fn client_paths(state: &ClusterState, clients: &[&Host]) -> Vec<NetworkPath> {
    let serving = state.members.iter().filter(|member| member.liveness == Liveness::Serving);
    let published = serving.filter_map(|member| Some((member, member.peer.as_ref()?.client_urls.first()?)));
    published.flat_map(|(member, url)| paths(member, url, clients.iter().map(|host| &host.name))).collect()
}

pub(super) fn diagnose(causes: &mut Causes, facts: &Facts) {
    for tried in facts.paths.iter().filter(|tried| tried.port == Port::Peer) {
        peer_fault(tried).into_iter().for_each(|fault| causes.blame(&[&tried.path.from, &tried.path.to], fault));
    }
    causes.add(path_faults(facts, Port::Client));
}

pub fn path_faults(facts: &Facts, port: Port) -> Vec<Finding> {
    let tried = facts.paths.iter().filter(|tried| tried.port == port);
    if port == Port::Peer {
        return tried.filter_map(peer_fault).collect();
    }
    // One firewall rule may shut out a hundred workers.
    let mut blocked: IndexMap<_, Vec<String>> = IndexMap::new();
    for TriedPath { path, fault, .. } in tried {
        if let Some(PathFault::Blocked(how)) = fault {
            blocked.entry((&path.to, path.address.1)).or_default().push(path.blocked(how));
        }
    }
    let finding = |((host, port), details)| {
        let task = format!("open TCP {port} on {host} to the control-plane and client hosts");
        Code::ClientPortBlocked.for_person(format!("clients cannot reach port {port} on {host}"), task).details(details)
    };
    blocked.into_iter().map(finding).collect()
}

fn peer_fault(TriedPath { path, fault, .. }: &TriedPath) -> Option<Finding> {
    let NetworkPath { from, to, address } = path;
    Some(match fault.as_ref()? {
        PathFault::Blocked(how) => Code::PeerPortBlocked
            .for_person(path.blocked(how), format!("open TCP {} between all members, in both directions", address.1)),
        PathFault::DropsLargePackets => Code::LargePacketsDropped
            .for_person(
                format!("large packets from {from} do not reach {to}"),
                "give both hosts, and all between them, the same MTU, and let ICMP pass",
            )
            .detail("heartbeats get through, but large writes and snapshots stall"),
        PathFault::LosesPackets { lost, sent } => Code::PacketLoss
            .for_person(
                format!("packets between {from} and {to} are being lost"),
                "check the cables, switches and any rate limit between them",
            )
            .detail(format!("{lost} of {sent} connections from {from} needed a second try")),
    })
}
