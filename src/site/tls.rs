//! How far each member is on the way from plain HTTP to TLS, and which step comes next.
//!
//! Nothing records a move. Each step is read from what the members run with, so any later run can go on with it.

use super::{ClusterState, Disk, Liveness, MemberState};
use crate::env_file::Environment;
use crate::etcd::{Url, settings};
use crate::host::paths::Role;
use crate::spec::{ClientTls, Cluster};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerTls {
    Plain,
    /// It listens in plain HTTP, and has the certificate with which to dial a peer that has moved.
    Prepared,
    Tls,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TlsStage {
    pub peer: PeerTls,
    pub client: ClientTls,
}

impl ClientTls {
    /// Loopback counts only where there is nothing else, or plain HTTP for local tools would spread to the network.
    pub fn of(listeners: &[Url]) -> Self {
        let is_local = listeners.iter().all(Url::is_loopback);
        let counted = || listeners.iter().filter(|url| is_local || !url.is_loopback());
        match [true, false].map(|is_tls| counted().any(|url| url.is_tls == is_tls)) {
            [true, true] => Self::Both,
            [false, true] => Self::Plain,
            [_, false] => Self::Tls,
        }
    }
}

impl TlsStage {
    pub const NONE: Self = Self { peer: PeerTls::Plain, client: ClientTls::Plain };
    pub const COMPLETE: Self = Self { peer: PeerTls::Tls, client: ClientTls::Tls };

    pub fn of(settings: &Environment) -> Option<Self> {
        let listeners = |name: &str| settings.get(name).map(|urls| Url::list(urls));
        let peer = match ClientTls::of(&listeners(settings::LISTEN_PEER_URLS)?) {
            ClientTls::Plain if settings.contains_key("ETCD_PEER_CERT_FILE") => PeerTls::Prepared,
            ClientTls::Plain => PeerTls::Plain,
            ClientTls::Both | ClientTls::Tls => PeerTls::Tls,
        };
        Some(Self { peer, client: ClientTls::of(&listeners(settings::LISTEN_CLIENT_URLS)?) })
    }

    /// The least that any member has reached.
    pub fn least(members: &[MemberState]) -> Option<Self> {
        let stages = members.iter().filter_map(|member| member.running_tls);
        stages.reduce(|a, b| Self { peer: a.peer.min(b.peer), client: a.client.min(b.client) })
    }

    /// One step nearer to what the inventory wants: peers first, then both schemes for clients, then TLS alone.
    pub fn next(self, wanted: &Cluster) -> Self {
        let step = |client| if client == ClientTls::Plain { ClientTls::Both } else { ClientTls::Tls };
        match self.peer {
            PeerTls::Plain if wanted.peer_tls == Some(true) => Self { peer: PeerTls::Prepared, ..self },
            PeerTls::Prepared if wanted.peer_tls == Some(true) => Self { peer: PeerTls::Tls, ..self },
            _ if wanted.client_tls > Some(self.client) => Self { client: step(self.client), ..self },
            _ => self,
        }
    }

    fn has_reached(self, other: Self) -> bool {
        self.peer >= other.peer && self.client >= other.client
    }

    /// The words for a plan, if this is a step on from `before`.
    pub fn step_from(self, before: Self) -> Option<&'static str> {
        match (self.peer, self.client) {
            (PeerTls::Prepared, _) if before.peer != self.peer => Some("it gets a certificate for its peers"),
            (PeerTls::Tls, _) if before.peer != self.peer => Some("its peers reach it by TLS"),
            (_, ClientTls::Both) if before.client != self.client => Some("it serves clients by TLS and by plain HTTP"),
            (_, ClientTls::Tls) if before.client != self.client => Some("it stops serving plain HTTP"),
            _ => None,
        }
    }
}

/// Gives each member the stage that it should run with now. `is_whole`: every member serves and can be changed.
///
/// The plain listeners close only when `may_close`, since clients have to be looked for first.
pub fn assign(wanted: &Cluster, members: &mut [MemberState], is_whole: bool, may_close: bool) {
    let for_new_cluster = TlsStage {
        peer: if wanted.peer_tls == Some(false) { PeerTls::Plain } else { PeerTls::Tls },
        client: wanted.client_tls.unwrap_or(ClientTls::Tls),
    };
    let common = TlsStage::least(members).map_or(for_new_cluster, |least| {
        let next = least.next(wanted);
        let is_begun = members.iter().any(|member| member.running_tls.is_some_and(|own| own.has_reached(next)));
        // A member that is away must be able to dial every other when it returns.
        let is_safe = is_whole || is_begun || next.peer == PeerTls::Prepared;
        let closes = next.client == ClientTls::Tls && least.client != ClientTls::Tls;
        if is_safe && (may_close || !closes) { next } else { least }
    });
    for member in members.iter_mut().filter(|member| member.gets_own_unit()) {
        let own = member.running_tls.unwrap_or(common);
        let reopens = wanted.client_tls == Some(ClientTls::Both) && own.client.max(common.client) == ClientTls::Tls;
        let client = if reopens { ClientTls::Both } else { own.client.max(common.client) };
        member.tls = TlsStage { peer: own.peer.max(common.peer), client };
        member.addresses.set_schemes(member.tls);
    }
}

impl ClusterState {
    /// Whether every voter is in the inventory and serves.
    pub fn is_whole(&self) -> bool {
        is_whole(&self.members) && self.unlisted_members.is_empty()
    }

    /// Whether any member needs a certificate, now or once the inventory has its way.
    pub fn needs_certificates(&self) -> bool {
        self.spec.peer_tls == Some(true)
            || self.spec.client_tls > Some(ClientTls::Plain)
            || self.members.iter().any(|member| !member.tls_settings().is_empty())
    }
}

pub(super) fn is_whole(members: &[MemberState]) -> bool {
    let is_ready = |member: &MemberState| member.liveness == Liveness::Serving && member.disk == Disk::Current;
    members.iter().filter(|member| member.votes).all(is_ready)
}

impl MemberState {
    /// The files that it uses for TLS, and which certificates it asks for. An adopted member keeps its files.
    pub fn tls_settings(&self) -> Vec<(String, String)> {
        let (layout, settings) = (&self.host.layout, &self.spec.settings);
        let serves_tls = self.addresses.client_listeners().iter().any(|url| url.is_tls);
        let sides = [
            ("ETCD_", Role::Member, serves_tls, settings.secure_client),
            ("ETCD_PEER_", Role::Peer, self.tls.peer != PeerTls::Plain, settings.peer_client_auth),
        ];
        let mut all = Vec::new();
        for (stem, role, _, asks) in sides.into_iter().filter(|(_, _, is_used, _)| *is_used) {
            let names = ["TRUSTED_CA", "CERT", "KEY"].map(|part| format!("{stem}{part}_FILE"));
            let kept = names.clone().map(|name| self.spec.adopted.as_ref()?.tls_files.get(&name).cloned());
            let is_automatic = settings.extra.get(&format!("{stem}AUTO_TLS")).is_some_and(|on| settings::is_true(on));
            let pair = layout.leaf(role, &self.host.name);
            let files = match kept {
                [_, Some(_), _] => kept,
                _ if is_automatic => continue,
                // A CA file makes etcd demand a certificate, which the other members' clients do not have.
                _ if role == Role::Member && layout.pki.given().is_some_and(|pki| pki.ca.is_none()) => {
                    [None, Some(pair.certificate), Some(pair.key)]
                }
                _ => [layout.ca_for(role), pair.certificate, pair.key].map(Some),
            };
            all.extend(names.into_iter().zip(files).filter_map(|(name, path)| Some((name, path?))));
            all.push((format!("{stem}CLIENT_CERT_AUTH"), asks.to_string()));
            all.extend(self.admission_settings(role));
        }
        all
    }

    pub fn tls_files(&self) -> Vec<String> {
        self.tls_settings().into_iter().filter(|(name, _)| name.ends_with("_FILE")).map(|(_, path)| path).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_on_loopback_alone_opens_nothing_to_the_network() {
        let of = |listeners| ClientTls::of(&Url::list(listeners));
        assert_eq!(of("https://192.0.2.1:1,http://127.0.0.1:1"), ClientTls::Tls);
        assert_eq!(of("https://192.0.2.1:1,http://0.0.0.0:2"), ClientTls::Both);
        assert_eq!(of("https://localhost:1,http://localhost:1"), ClientTls::Both);
        assert_eq!(of("http://192.0.2.1:1,https://127.0.0.1:1"), ClientTls::Plain);
    }
}
