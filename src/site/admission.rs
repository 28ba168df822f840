//! Which of its CA's certificates a member turns away: revoked ones everywhere, and clients' on the peer port.

use super::{ClusterState, Disk, Lifecycle, MemberState, Site};
use crate::etcd::settings::{self, CLIENT_CRL_FILE, PEER_ALLOWED_CN, PEER_ALLOWED_HOSTNAME, PEER_CRL_FILE};
use crate::host::paths::Role;
use crate::observe::{Facts, HostFacts};
use crate::pki::member_name;
use crate::pki::revocation::{self, Serials};
use crate::spec::{Host, Spec};

#[derive(Clone, Debug, Default)]
pub struct Admission {
    /// Its peers must show a certificate with `member_name`.
    pub guards_peer_port: bool,
    pub revoked: Serials,
}

/// Why etcdform does not guard a cluster's peer port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unguarded {
    /// The site names the peers that it admits, or has said to admit all.
    SitesChoice,
    /// `kubeadm upgrade` would drop a flag that is not in its own configuration.
    Kubeadm,
    ChecksNoCa,
    /// Another tool makes the certificates, and may leave the name out of the next ones.
    SitesCertificates,
    LacksName(String),
    /// This member's certificate cannot be read.
    Unseen(String),
}

impl ClusterState {
    pub fn why_unguarded(&self, spec: &Spec, facts: &Facts) -> Option<Unguarded> {
        let any = |test: &dyn Fn(&MemberState) -> bool| self.members.iter().any(test);
        let definition = |member: &MemberState| Some(facts.hosts.get(&member.host.name)?.definition(self.kind));
        let has_own_rule = |member: &MemberState| {
            let (extra, next) = (&member.spec.settings.extra, definition(member).unwrap_or_default());
            let is_overridden = |name: &str| next.settings.get(name) != next.own_settings.get(name);
            extra.contains_key(PEER_ALLOWED_HOSTNAME)
                || extra.get(PEER_ALLOWED_CN).is_some_and(|names| !names.is_empty())
                || [PEER_ALLOWED_CN, PEER_ALLOWED_HOSTNAME].into_iter().any(is_overridden)
        };
        if any(&has_own_rule) {
            return Some(Unguarded::SitesChoice);
        }
        if any(&MemberState::is_kubeadms) {
            return Some(Unguarded::Kubeadm);
        }
        // Every member has had the name since, and one whose certificate is damaged is no reason to open the port.
        let is_guarded = |member: &MemberState| {
            let written = definition(member).filter(|next| next.release.is_some()).map(|next| next.own_settings);
            written.is_some_and(|own| own.get(PEER_ALLOWED_HOSTNAME) == Some(&member_name().to_string()))
        };
        if any(&is_guarded) {
            return None;
        }
        let checks_no_ca = |member: &MemberState| {
            let has = |name: &str| member.spec.adopted.as_ref().is_some_and(|kept| kept.tls_files.contains_key(name));
            member.spec.settings.extra.get("ETCD_PEER_AUTO_TLS").is_some_and(|on| settings::is_true(on))
                || has("ETCD_PEER_CERT_FILE") && !has("ETCD_PEER_TRUSTED_CA_FILE")
        };
        if any(&checks_no_ca) {
            return Some(Unguarded::ChecksNoCa);
        }
        let is_managed = spec.certificates.managed;
        if !is_managed && any(&|member| !member.host.layout.pki.is_own()) {
            return Some(Unguarded::SitesCertificates);
        }
        if self.lifecycle == Lifecycle::Live
            && let Some(absent) = self.absent_members().into_iter().next()
        {
            return Some(Unguarded::Unseen(absent.label));
        }
        let lacks_name = |member: &&MemberState| {
            let path = member.host.layout.leaf(Role::Peer, &member.host.name).certificate;
            let leaf = facts.hosts.get(&member.host.name).and_then(|own| own.certificates(&path).into_iter().next());
            (!is_managed || member.disk == Disk::Current) && leaf.is_some_and(|leaf| !leaf.covers(&member_name()))
        };
        self.members.iter().find(lacks_name).map(|member| Unguarded::LacksName(member.host.name.clone()))
    }
}

impl MemberState {
    /// For its clients or its peers, once it has a certificate for them.
    pub(super) fn admission_settings(&self, role: Role) -> Vec<(String, String)> {
        let (Admission { guards_peer_port, revoked }, is_for_peers) = (&self.admission, role == Role::Peer);
        let list = if is_for_peers { PEER_CRL_FILE } else { CLIENT_CRL_FILE };
        let all = [
            (is_for_peers && *guards_peer_port).then(|| (PEER_ALLOWED_HOSTNAME, member_name().to_string())),
            (!revoked.is_empty()).then(|| (list, self.host.layout.revocation_list())),
        ];
        all.into_iter().flatten().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// Whether it runs, and refuses every connection for want of a list that it can read.
    pub fn lacks_revocation_list(&self, facts: &HostFacts) -> bool {
        let (layout, running) = (&self.host.layout, facts.service(self.kind).process.map(|process| process.settings));
        running.is_some_and(|running| running.values().any(|path| *path == layout.revocation_list()))
            && facts.revocation_list(layout).is_none()
    }

    /// Whether its process reads the list at each connection. Only a restart makes it begin to.
    pub fn reads_revocation_list(&self, facts: &HostFacts) -> bool {
        let (running, path) = (facts.settings(self.kind), self.host.layout.revocation_list());
        let sides = [("ETCD_CERT_FILE", CLIENT_CRL_FILE), ("ETCD_PEER_CERT_FILE", PEER_CRL_FILE)];
        sides.iter().all(|(certificate, list)| !running.contains_key(*certificate) || running.get(*list) == Some(&path))
    }
}

impl Site {
    /// Nothing is ever taken off the list, so any source may add to it. Client hosts count only once no member
    /// remembers the site.
    pub(super) fn learn_admission(&mut self, spec: &Spec, facts: &Facts, of_backup: Option<&Serials>) {
        let own = spec.hosts.iter().filter(|host| !self.is_foreign(&host.name));
        let own: Vec<(&Host, &HostFacts)> = own.filter_map(|host| Some((host, facts.hosts.get(&host.name)?))).collect();
        let is_remembered = own.iter().any(|(host, seen)| host.is_member && seen.record.is_some());
        let mut revoked = of_backup.cloned().unwrap_or_default();
        for (host, seen) in own.into_iter().filter(|(host, _)| host.is_member || !is_remembered) {
            revoked.extend(seen.record.iter().flat_map(|record| record.revoked.iter().cloned()));
            revoked.extend(seen.revocation_list(&host.layout).unwrap_or_default());
        }
        revoked.retain(|serial| revocation::is_serial(serial));
        for state in &mut self.clusters {
            let guards_peer_port = state.why_unguarded(spec, facts).is_none();
            state.members.iter_mut().for_each(|member| member.admission.guards_peer_port = guards_peer_port);
        }
        self.revoke(revoked);
    }

    pub fn revoke(&mut self, serials: Serials) {
        self.revoked.extend(serials);
        for member in self.clusters.iter_mut().flat_map(|state| &mut state.members) {
            member.admission.revoked.clone_from(&self.revoked);
        }
    }
}
