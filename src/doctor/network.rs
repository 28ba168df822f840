//! Tries the paths between members, and from clients to members.

use futures::future::join_all;
use futures::stream::{self, StreamExt};

use crate::diagnose;
use crate::engine::PortProbe;
use crate::observe::paths::{NetworkPath, Port, TriedPath};
use crate::observe::{Address, Facts, Fleet};
use crate::site::{ClusterState, Disk, Liveness, MemberState, PeerTls};
use crate::spec::Host;

/// Every path to a member that runs, or whose port can be borrowed, with one end on a host that `covers` accepts.
pub async fn try_peer_paths(
    fleet: &Fleet,
    facts: &Facts,
    clusters: &[&ClusterState],
    covers: &dyn Fn(&str) -> bool,
) -> Vec<TriedPath> {
    let to = async |host: &String| {
        let members: Vec<(&ClusterState, &MemberState)> =
            clusters.iter().filter_map(|state| Some((*state, state.member(host)?))).collect();
        let is_locked = facts.hosts.values().any(|facts| facts.locked_by.is_some());
        // Borrowing the port of a member that systemd or another run is about to start would make that start fail.
        let is_idle = |member: &MemberState| {
            let is_crashing = facts.hosts.get(host).is_some_and(|facts| facts.service(member.kind).crashing);
            member.liveness == Liveness::Down && member.disk == Disk::Blank && !is_locked && !is_crashing
        };
        let idle = members.iter().filter(|(_, member)| is_idle(member));
        let ports: Vec<Address> =
            idle.map(|(_, member)| (member.addresses.listen.clone(), member.addresses.peer_port)).collect();
        // A port that is taken, or an address that the host lacks, is another check's finding.
        let listener =
            if ports.is_empty() { None } else { PortProbe { fleet }.listen(host, &ports).await.ok().flatten() };

        let runs = |member: &MemberState| {
            member.liveness != Liveness::Down && member.disk == Disk::Current && member.last_words.is_none()
        };
        let open = members.iter().filter(|(_, member)| runs(member) || is_idle(member) && listener.is_some());
        let paths = open.flat_map(|(state, member)| {
            let tls = member.running_tls.filter(|_| runs(member)).map(|tls| tls.peer == PeerTls::Tls);
            diagnose::peer_paths(state, member).into_iter().map(move |path| (path, tls))
        });
        let paths =
            paths.filter(|(path, _)| facts.hosts.contains_key(&path.from) && (covers(&path.from) || covers(host)));
        let tried = try_paths_to_one_host(fleet, paths.collect()).await;
        PortProbe::stop_listening(listener).await;
        tried
    };
    join_all(facts.hosts.keys().map(to)).await.concat()
}

/// Each path comes with whether the member at its end, if one runs, speaks TLS. The quality of a route is the same for both clusters.
async fn try_paths_to_one_host(fleet: &Fleet, paths: Vec<(NetworkPath, Option<bool>)>) -> Vec<TriedPath> {
    let paths = &paths;
    let try_path = async |(index, (path, member_tls)): (usize, &(NetworkPath, Option<bool>))| {
        let mut tried = path.clone().try_port(fleet, Port::Peer).await?;
        let is_same_route =
            |(other, _): &(NetworkPath, Option<bool>)| other.from == path.from && other.address.0 == path.address.0;
        if tried.fault.is_none() && paths.iter().position(is_same_route) == Some(index) {
            tried.fault = path.try_quality(fleet, *member_tls).await;
        }
        Some(tried)
    };
    join_all(paths.iter().enumerate().map(try_path)).await.into_iter().flatten().collect()
}

pub async fn try_client_paths(fleet: &Fleet, clusters: &[&ClusterState], clients: &[&Host]) -> Vec<TriedPath> {
    const AT_ONCE: usize = 256;
    let paths = clusters.iter().flat_map(|state| diagnose::client_paths(state, clients));
    let tried = stream::iter(paths).map(|path| path.try_port(fleet, Port::Client)).buffered(AT_ONCE);
    tried.filter_map(std::future::ready).collect().await
}
