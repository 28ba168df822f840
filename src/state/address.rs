//! Where a member listens, and the URLs by which others know it.

use std::net::IpAddr;

use crate::facts::{Address, HostFacts};
use crate::host::env_file::{self, Environment};
use crate::spec::{Host, Kind, Member, https_url};

const COVER_LOOPBACK: [&str; 3] = ["127.0.0.1", "0.0.0.0", "::"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Addresses {
    /// An address, or for a host that was not observed possibly its SSH name.
    pub listen: String,
    pub client_port: u16,
    pub peer_port: u16,
    pub client_url: String,
    pub peer_url: String,
    /// Where it accepts clients, if that is not for etcdform to choose.
    given_client_listeners: Option<Vec<Address>>,
}

/// The first address in a setting's URLs that other hosts could use, else the first.
pub(super) fn outward(settings: &Environment, name: &str) -> Option<Address> {
    let all = env_file::addresses(settings.get(name)?);
    let is_loopback =
        |host: &str| host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
    all.iter().find(|(host, _)| !is_loopback(host)).or(all.first()).cloned()
}

impl Addresses {
    /// What the inventory leaves open stays as it is in use. `usual_client_port` is the other members'.
    pub(super) fn resolve(
        kind: &Kind,
        host: &Host,
        member: &Member,
        facts: Option<&HostFacts>,
        usual_client_port: Option<u16>,
    ) -> Self {
        let settings = facts.map(|facts| facts.settings(kind)).unwrap_or_default();
        let (peer, client) =
            (outward(&settings, "ETCD_LISTEN_PEER_URLS"), outward(&settings, "ETCD_LISTEN_CLIENT_URLS"));
        if let Some(own) = facts.filter(|facts| facts.pod(kind).is_some()).and_then(|_| Self::in_use(&settings)) {
            return own;
        }
        let port = |given: Option<u16>, url: &Option<String>, used: &Option<Address>| {
            given.or(used.as_ref().map(|(_, port)| *port)).or_else(|| Some(env_file::address(url.as_ref()?)?.1))
        };
        let peer_port = port(member.peer_port, &member.peer_url, &peer).unwrap_or(kind.peer_port);
        let client_port =
            port(member.client_port, &member.client_url, &client).or(usual_client_port).unwrap_or(kind.client_port);

        let in_use = peer
            .and_then(|(address, _)| address.parse().ok())
            .filter(|address| facts.is_some_and(|facts| facts.can_bind(*address)));
        let natural = facts.and_then(|facts| natural_address(host, facts));
        let text =
            |address: Option<IpAddr>| address.map_or_else(|| host.ssh.host.clone(), |address| address.to_string());
        let listen = member.listen.or(in_use).or(natural);
        let reachable = text(listen.filter(|address| !address.is_unspecified()).or(natural));

        let url = |given: &Option<String>, setting: &str, port: u16| {
            let advertised = outward(&settings, setting).filter(|_| member.listen.is_none() && in_use.is_some());
            let host = member.advertise.clone().or(advertised.map(|(host, _)| host));
            given.clone().unwrap_or_else(|| https_url(host.as_ref().unwrap_or(&reachable), port))
        };
        Self {
            client_url: url(&member.client_url, "ETCD_ADVERTISE_CLIENT_URLS", client_port),
            peer_url: url(&member.peer_url, "ETCD_INITIAL_ADVERTISE_PEER_URLS", peer_port),
            listen: text(listen),
            client_port,
            peer_port,
            given_client_listeners: None,
        }
    }

    fn in_use(settings: &Environment) -> Option<Self> {
        let url = |name: &str| {
            let (all, wanted) = (settings.get(name)?, outward(settings, name));
            all.split(',').find(|url| env_file::address(url) == wanted).map(str::to_owned)
        };
        let (listen, peer_port) = outward(settings, "ETCD_LISTEN_PEER_URLS")?;
        Some(Self {
            listen,
            client_port: outward(settings, "ETCD_LISTEN_CLIENT_URLS")?.1,
            peer_port,
            client_url: url("ETCD_ADVERTISE_CLIENT_URLS")?,
            peer_url: url("ETCD_INITIAL_ADVERTISE_PEER_URLS")?,
            given_client_listeners: Some(env_file::addresses(settings.get("ETCD_LISTEN_CLIENT_URLS")?)),
        })
    }

    pub fn client_listeners(&self) -> Vec<Address> {
        self.given_client_listeners.clone().unwrap_or_else(|| self.listeners(self.client_port))
    }

    /// How tools on its own host reach it.
    pub fn local_url(&self) -> String {
        let listeners = self.client_listeners();
        let loopback = listeners.iter().find(|(address, _)| COVER_LOOPBACK.contains(&address.as_str()));
        loopback.map_or_else(|| self.client_url.clone(), |(_, port)| https_url("127.0.0.1", *port))
    }

    /// Its own address, and loopback for tools on the host.
    pub fn listeners(&self, port: u16) -> Vec<Address> {
        let covers_loopback = COVER_LOOPBACK.contains(&self.listen.as_str());
        let loopback = (!covers_loopback).then(|| ("127.0.0.1".to_owned(), port));
        [(self.listen.clone(), port)].into_iter().chain(loopback).collect()
    }
}

/// The default route's address, else the one that SSH arrived on.
fn natural_address(host: &Host, facts: &HostFacts) -> Option<IpAddr> {
    let network = &facts.network;
    let routed = if host.ipv6_only { network.default_ipv6 } else { network.default_ipv4 };
    let fits = |address: &IpAddr| !address.is_loopback() && (address.is_ipv6() || !host.ipv6_only);
    let assigned = || network.addresses.iter().map(|(_, address)| *address).find(fits);
    let observed = !network.hostname.is_empty();
    routed.or(facts.arrival.filter(fits)).or_else(assigned).or(observed.then_some([127, 0, 0, 1].into()))
}
