//! Ports that another program has taken from a member.

use std::collections::BTreeSet;

use super::HostFacts;
use crate::etcd::Url;
use crate::etcd::settings::{ADVERTISE_CLIENT_URLS, LISTEN_CLIENT_URLS};
use crate::spec::{KINDS, Kind};

/// The client ports of a member that does not run, on which something listens all the same.
pub(super) struct Squatted {
    host: String,
    ports: BTreeSet<u16>,
    /// Every name and address under which other hosts may know that host.
    addresses: BTreeSet<String>,
    /// The member itself may have begun to listen while its host was observed.
    may_be_the_member: bool,
    /// Those of `ports` that a stranger claims. On any other, a member may run that was not recognised.
    of_strangers: BTreeSet<u16>,
}

impl Squatted {
    pub fn on(host: &str, facts: &HostFacts, kind: &Kind) -> Option<Self> {
        let service = facts.service(kind);
        if service.process.is_some() {
            return None;
        }
        let settings = facts.settings(kind);
        let lists = [LISTEN_CLIENT_URLS, ADVERTISE_CLIENT_URLS].map(|name| settings.get(name));
        let urls: Vec<Url> = lists.into_iter().flatten().flat_map(|urls| Url::list(urls)).collect();
        let mut ports: BTreeSet<u16> = urls.iter().map(|url| url.port).chain([kind.client_port]).collect();
        ports.retain(|port| facts.listening.iter().any(|(_, open)| open == port));
        for other in KINDS.iter().filter(|other| facts.trace(other).runs) {
            ports.retain(|port| !facts.ports(other).contains(port));
        }
        let own = facts.network.addresses.iter().map(|(_, address)| address.to_string());
        let named = urls.into_iter().filter(|url| !url.is_loopback()).map(|url| url.host);
        let strangers = facts.member_host().into_iter().flat_map(|host| &host.strangers);
        Some(Self {
            of_strangers: strangers.flat_map(|stranger| stranger.ports.clone()).collect(),
            host: host.to_owned(),
            ports,
            addresses: own.chain(named).collect(),
            may_be_the_member: service.crashing || service.is_starting,
        })
    }

    /// Without TLS nothing proves who listens. No host sends it a password. Its own host sends it nothing, and nor does any
    /// other if it is a stranger.
    pub fn forbids(&self, from: &str, url: &Url, has_password: bool) -> bool {
        let is_local = from == self.host;
        let is_reached = self.addresses.contains(&url.host) || is_local && url.is_loopback();
        let is_sensitive =
            has_password || (is_local || self.of_strangers.contains(&url.port)) && !self.may_be_the_member;
        !url.is_tls && self.ports.contains(&url.port) && is_reached && is_sensitive
    }
}
