//! The API servers that run as static pods, and how the endpoints that they list compare with the members.

use std::collections::BTreeSet;

use super::{ClusterState, Liveness, MemberState};
use crate::env_file;
use crate::observe::HostFacts;

/// Whether an API server's endpoint is one of a member's URLs. Loopback reaches a member on the same host.
pub fn leads_to(endpoint: &str, urls: &[String], same_host: bool) -> bool {
    let Some((host, port)) = env_file::address(endpoint) else { return false };
    let local = same_host && is_loopback(&host);
    urls.iter().filter_map(|url| env_file::address(url)).any(|own| own.1 == port && (local || own.0 == host))
}

fn is_loopback(host: &str) -> bool {
    ["127.0.0.1", "localhost", "::1"].contains(&host)
}

pub fn is_local(endpoint: &str) -> bool {
    env_file::address(endpoint).is_some_and(|(host, _)| is_loopback(&host))
}

/// What one API server lists for one cluster.
pub struct Listing<'a> {
    pub host: &'a str,
    pub endpoints: Vec<String>,
    state: &'a ClusterState,
}

impl<'a> Listing<'a> {
    /// `None` without an API server, or with one that does not use this cluster.
    pub fn of(host: &'a str, facts: &HostFacts, state: &'a ClusterState) -> Option<Self> {
        let endpoints = facts.api_server_endpoints(state.kind).filter(|endpoints| !endpoints.is_empty())?;
        Some(Self { host, endpoints, state })
    }

    fn names(&self, endpoint: &str, member: &MemberState) -> bool {
        let published = member.peer.iter().flat_map(|peer| peer.client_urls.clone());
        let urls: Vec<String> = published.chain([member.addresses.client_url.clone()]).collect();
        leads_to(endpoint, &urls, member.host.name == self.host)
    }

    fn names_unlisted(&self, endpoint: &str) -> bool {
        let mut unlisted = self.state.unlisted_members.iter();
        unlisted.any(|other| leads_to(endpoint, &other.peer.client_urls, other.host.as_deref() == Some(self.host)))
    }

    fn voters(&self) -> impl Iterator<Item = &'a MemberState> + use<'a> {
        self.state.members.iter().filter(|member| member.votes)
    }

    pub fn lists(&self, member: &MemberState) -> bool {
        self.endpoints.iter().any(|endpoint| self.names(endpoint, member))
    }

    /// The endpoints that are no member's.
    pub fn stale(&self) -> Vec<&String> {
        let is_member =
            |endpoint: &str| self.names_unlisted(endpoint) || self.voters().any(|m| self.names(endpoint, m));
        self.endpoints.iter().filter(|endpoint| !is_member(endpoint)).collect()
    }

    /// The hosts whose members it does not list.
    pub fn missing(&self) -> Vec<&'a String> {
        self.voters().filter(|member| !self.lists(member)).map(|member| &member.host.name).collect()
    }

    /// As kubeadm sets an API server up beside its member.
    pub fn is_local_only(&self) -> bool {
        self.endpoints.iter().all(|endpoint| is_local(endpoint))
    }

    /// Whether the API server can do nothing while this host's member is down.
    pub fn depends_on(&self, host: &str) -> bool {
        let (own, others): (Vec<_>, Vec<_>) =
            self.voters().filter(|member| self.lists(member)).partition(|member| member.host.name == host);
        let has_other = others.iter().any(|member| member.liveness == Liveness::Serving);
        !own.is_empty() && !has_other && !self.endpoints.iter().any(|endpoint| self.names_unlisted(endpoint))
    }

    pub fn has_serving_member(&self) -> bool {
        self.voters().any(|member| member.liveness == Liveness::Serving && self.lists(member))
    }

    /// Its own member may be listed once more, on loopback, as kubeadm's ConfigMap has it.
    pub fn is_exactly(&self, wanted: &[String]) -> bool {
        let is_own = |endpoint: &&String| {
            is_local(endpoint) && !wanted.contains(endpoint) && self.voters().any(|member| self.names(endpoint, member))
        };
        self.endpoints.iter().filter(|endpoint| !is_own(endpoint)).collect::<BTreeSet<_>>() == wanted.iter().collect()
    }
}

impl ClusterState {
    /// Where each of kubeadm's API servers finds the member beside it, whichever hosts the cluster has by then.
    pub fn local_endpoint(&self) -> Option<String> {
        let stacked = self.members.iter().filter(|member| member.is_kubeadms() && member.host.is_control_plane);
        let listeners = stacked.filter(|member| member.is_established()).map(|m| m.addresses.client_listeners());
        let local = listeners.flatten().find_map(|url| if url.is_loopback() { Some(url) } else { url.on_loopback() });
        local.map(|url| url.to_string())
    }

    /// The inventory's members that have joined. While none has, clients still depend on those outside it.
    pub fn client_endpoints(&self) -> Vec<String> {
        let joined =
            self.members.iter().filter(|member| member.votes).map(|member| member.addresses.client_url.clone());
        let joined: Vec<String> = joined.collect();
        if joined.is_empty() {
            self.unlisted_members.iter().flat_map(|unlisted| unlisted.peer.client_urls.clone()).collect()
        } else {
            joined
        }
    }
}
