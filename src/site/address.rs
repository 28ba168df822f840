//! Where a member listens, and the URLs by which others know it.

use std::net::IpAddr;

use super::{PeerTls, TlsStage};
use crate::env_file::{self, Environment};
use crate::etcd::Url;
use crate::etcd::settings::{ADVERTISE_CLIENT_URLS, ADVERTISE_PEER_URLS, LISTEN_CLIENT_URLS, LISTEN_PEER_URLS};
use crate::observe::{Address, HostFacts};
use crate::spec::{ClientTls, Host, Kind, Member, https_url};

const COVER_LOOPBACK: [&str; 3] = ["127.0.0.1", "0.0.0.0", "::"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Addresses {
    /// An address, or for a host that was not observed possibly its SSH name.
    pub listen: String,
    pub client_port: u16,
    pub peer_port: u16,
    /// Of `advertised`, the one for new clients.
    pub client_url: String,
    pub peer_url: String,
    /// These three are text, since an adopted member may also have a Unix socket.
    pub advertised: Vec<String>,
    pub listen_client_urls: Vec<String>,
    pub listen_peer_urls: Vec<String>,
    /// They are another tool's choice, and the inventory does not contradict it.
    pub are_kept: bool,
    /// For a static pod whose host has lost its address: that one, and the one that the inventory gives instead.
    pub moves: Option<(IpAddr, IpAddr)>,
}

/// The first address in a setting's URLs that other hosts could use, else the first.
pub(super) fn outward(settings: &Environment, name: &str) -> Option<Address> {
    let all = env_file::addresses(settings.get(name)?);
    let is_loopback =
        |host: &str| host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
    all.iter().find(|(host, _)| !is_loopback(host)).or(all.first()).cloned()
}

/// The address that a member listens on and its host lacks, with the inventory's, if the host has that.
pub(super) fn moves(settings: &Environment, member: &Member, facts: &HostFacts) -> Option<(IpAddr, IpAddr)> {
    let (old, new): (IpAddr, _) = (outward(settings, LISTEN_PEER_URLS)?.0.parse().ok()?, member.listen?);
    (!facts.can_bind(old) && facts.can_bind(new) && old.is_ipv4() == new.is_ipv4()).then_some((old, new))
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
        let is_kept = |own: &Self| {
            facts.is_some_and(|facts| facts.pod(kind).is_some() || member.adopted.is_some() && own.suit(member, facts))
        };
        if let Some(own) = Self::in_use(&settings).filter(is_kept) {
            return match facts
                .filter(|facts| facts.pod(kind).is_some())
                .and_then(|facts| moves(&settings, member, facts))
            {
                Some((old, new)) => own.moved(old, new),
                None => own,
            };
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
            let advertised =
                if member.listen.is_none() && in_use.is_some() { outward(&settings, setting) } else { None };
            let host = member.advertise.clone().or(advertised.map(|(host, _)| host));
            given.clone().unwrap_or_else(|| https_url(host.as_ref().unwrap_or(&reachable), port))
        };
        let (listen, client_url) = (text(listen), url(&member.client_url, ADVERTISE_CLIENT_URLS, client_port));
        let mut addresses = Self {
            advertised: vec![client_url.clone()],
            client_url,
            peer_url: url(&member.peer_url, ADVERTISE_PEER_URLS, peer_port),
            listen_client_urls: Vec::new(),
            listen_peer_urls: vec![https_url(&listen, peer_port)],
            listen,
            client_port,
            peer_port,
            are_kept: false,
            moves: None,
        };
        addresses.listen_client_urls =
            addresses.listeners(client_port).iter().map(|(host, port)| https_url(host, *port)).collect();
        addresses
    }

    fn in_use(settings: &Environment) -> Option<Self> {
        let all =
            |name: &str| Some(settings.get(name)?.split(',').map(|url| url.trim().to_owned()).collect::<Vec<_>>());
        let (listen, peer_port) = outward(settings, LISTEN_PEER_URLS)?;
        Some(Self {
            listen,
            client_port: outward(settings, LISTEN_CLIENT_URLS)?.1,
            peer_port,
            client_url: for_others(&all(ADVERTISE_CLIENT_URLS)?)?,
            peer_url: for_others(&all(ADVERTISE_PEER_URLS)?)?,
            advertised: all(ADVERTISE_CLIENT_URLS)?,
            listen_client_urls: all(LISTEN_CLIENT_URLS)?,
            listen_peer_urls: all(LISTEN_PEER_URLS)?,
            are_kept: true,
            moves: None,
        })
    }

    fn moved(mut self, old: IpAddr, new: IpAddr) -> Self {
        let lists = self.advertised.iter_mut().chain(&mut self.listen_client_urls).chain(&mut self.listen_peer_urls);
        for text in lists.chain([&mut self.listen, &mut self.client_url, &mut self.peer_url]) {
            *text = env_file::with_address(text, old, new);
        }
        Self { moves: Some((old, new)), ..self }
    }

    /// Whether the host still has them, and all that the inventory names is among them.
    fn suit(&self, member: &Member, facts: &HostFacts) -> bool {
        let is_anywhere = self.listen.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified());
        let known: Vec<Address> =
            self.advertised.iter().chain([&self.peer_url]).filter_map(|url| env_file::address(url)).collect();
        let is_known = |name: &String| known.iter().any(|(host, _)| host == name);
        let is_advertised = |url: &String| env_file::address(url).is_some_and(|address| known.contains(&address));
        let is_own = |address: String| match is_anywhere {
            true => is_known(&address) || known.iter().all(|(host, _)| host.parse::<IpAddr>().is_err()),
            false => address == self.listen,
        };
        let is_bound = self.listen.parse().ok().is_none_or(|address| facts.can_bind(address));
        let is_in_container = facts.services().values().flat_map(|service| &service.process).any(|p| p.has_own_network);
        is_in_container
            || is_bound
                && member.listen.is_none_or(|address| is_own(address.to_string()))
                && member.advertise.as_ref().is_none_or(is_known)
                && member.client_port.is_none_or(|port| port == self.client_port)
                && member.peer_port.is_none_or(|port| port == self.peer_port)
                && member.client_url.iter().chain(&member.peer_url).all(is_advertised)
    }

    pub(super) fn set_schemes(&mut self, stage: TlsStage) {
        let for_peers = if stage.peer == PeerTls::Tls { ClientTls::Tls } else { ClientTls::Plain };
        self.peer_url = with_schemes(std::slice::from_ref(&self.peer_url), for_peers).concat();
        if (ClientTls::of(&parsed(&self.listen_peer_urls)) == ClientTls::Plain) == (stage.peer == PeerTls::Tls) {
            self.listen_peer_urls = with_schemes(&self.listen_peer_urls, for_peers);
        }
        if ClientTls::of(&self.client_listeners()) != stage.client {
            self.listen_client_urls = with_schemes(&self.listen_client_urls, stage.client);
            self.advertised = with_schemes(&self.advertised, stage.client);
            for_others(&self.advertised).into_iter().for_each(|url| self.client_url = url);
        }
    }

    pub fn client_listeners(&self) -> Vec<Url> {
        parsed(&self.listen_client_urls)
    }

    /// How tools on its own host reach it.
    pub fn local_url(&self) -> String {
        let nearest = Url::nearest(&self.client_listeners()).filter(Url::is_loopback);
        nearest.map_or_else(|| self.client_url.clone(), |url| url.to_string())
    }

    /// Its own address, and loopback for tools on the host.
    pub fn listeners(&self, port: u16) -> Vec<Address> {
        let covers_loopback = COVER_LOOPBACK.contains(&self.listen.as_str());
        let loopback = (!covers_loopback).then(|| ("127.0.0.1".to_owned(), port));
        [(self.listen.clone(), port)].into_iter().chain(loopback).collect()
    }
}

fn parsed(urls: &[String]) -> Vec<Url> {
    urls.iter().filter_map(|url| Url::parse(url)).collect()
}

/// The one that another host would best use.
fn for_others(urls: &[String]) -> Option<String> {
    let ranked = urls.iter().filter_map(|text| Some((text, Url::parse(text)?)));
    ranked.min_by_key(|(_, url)| (url.is_loopback(), !url.is_tls)).map(|(text, _)| text.clone())
}

/// etcd tells the two schemes apart on one port.
fn with_schemes(urls: &[String], wanted: ClientTls) -> Vec<String> {
    let has_tls_port = |plain: &Url| parsed(urls).iter().any(|url| url.is_tls && url.host == plain.host);
    let convert = |text: &String| match (Url::parse(text), wanted) {
        (Some(url), ClientTls::Tls) if !url.is_tls && has_tls_port(&url) => Vec::new(),
        (Some(url), ClientTls::Tls) if !url.is_tls => vec![url.with_tls(true).to_string()],
        (Some(url), ClientTls::Plain) if url.is_tls => vec![url.with_tls(false).to_string()],
        (Some(url), ClientTls::Both) => [false, true].map(|is_tls| url.with_tls(is_tls).to_string()).into(),
        _ => vec![text.clone()],
    };
    urls.iter().flat_map(convert).collect::<indexmap::IndexSet<_>>().into_iter().collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listeners_gain_a_scheme_and_lose_the_other_on_their_own_ports() {
        let convert = |urls: &str, wanted| {
            with_schemes(&urls.split(',').map(str::to_owned).collect::<Vec<_>>(), wanted).join(",")
        };
        let both = convert("http://a:1,unix://s:0", ClientTls::Both);
        assert_eq!(both, "http://a:1,https://a:1,unix://s:0");
        assert_eq!(convert(&both, ClientTls::Tls), "https://a:1,unix://s:0");
        assert_eq!(convert("http://a:1,https://a:2,http://b:1", ClientTls::Tls), "https://a:2,https://b:1");
    }
}
