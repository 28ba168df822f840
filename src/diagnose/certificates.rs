//! Certificates that expire, or lack an address from which their member dials.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::{Causes, unusable_files};
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::env_file;
use crate::host::paths::Role;
use crate::observe::{Facts, HostFacts};
use crate::pki::{Certificate, Name, expiry};
use crate::site::Site;
use crate::spec::{CertificatePolicy, Host, Spec};
use crate::units::{Timestamp, list};

pub(super) fn diagnose(causes: &mut Causes, spec: &Spec, facts: &Facts, site: &Site) {
    let (policy, now) = (&spec.certificates, facts.now);
    let members: Vec<&String> = spec.members().map(|host| &host.name).collect();
    for (host, observed) in spec.hosts.iter().filter_map(|host| Some((host, facts.hosts.get(&host.name)?))) {
        let leaf = |role| {
            let path = host.layout.leaf(role, &host.name).certificate;
            Some((observed.certificates(&path).into_iter().next()?, path, role))
        };
        let mut leaves: Vec<(Certificate, String, Role)> = host.roles().filter_map(leaf).collect();
        for path in host.client_certificates.iter().map(|one| one.pair().certificate) {
            match observed.certificates(&path).into_iter().next() {
                Some(leaf) => leaves.push((leaf, path, Role::Node)),
                None if observed.record.is_none() => {}
                None => causes.add([Code::CertificateUnusable
                    .finding(format!("{path} on {} is missing or damaged", host.name), Remedy::apply())]),
            }
        }
        for (_, path, _) in leaves.iter().filter(|(leaf, ..)| site.revoked.contains(&leaf.serial)) {
            let remedy = if policy.managed { Remedy::apply() } else { Remedy::person("replace it, and its key") };
            causes.add([Code::CertificateUnusable.finding(format!("{path} on {} is revoked", host.name), remedy)]);
        }
        // In a bundle the host's own issuer counts, such as an intermediate that its root outlasts.
        let rank = |ca: &Certificate| (leaves.first().is_some_and(|(leaf, ..)| leaf.is_signed_by(ca)), ca.not_after);
        let cas = observed.certificates(&host.layout.ca().certificate);
        let ca = cas.iter().max_by_key(|ca| rank(ca));
        if let Some((finding, ca)) = ca.and_then(|ca| Some((ca_expiry(ca, policy, now)?, ca))) {
            causes.blame(if ca.has_expired(now) { &members } else { &[] }, finding);
        }
        for (leaf, path, role) in &leaves {
            let Some(fault) = expiry(leaf, now, policy.renew_before_days) else { continue };
            if leaf.ends_with_its_ca(&cas) && ca.is_some_and(|ca| leaf.is_signed_by(ca)) {
                continue;
            }
            let message = format!("{path} on {} {fault}", host.name);
            let finding = match policy.managed {
                true => Code::CertificateExpiry.finding(message, Remedy::apply()).hint("`etcdform apply` renews it"),
                false => Code::CertificateExpiry.for_person(message, "replace it; etcd needs no restart"),
            };
            let own = [&host.name];
            causes.blame(if leaf.has_expired(now) && *role != Role::Node { &own } else { &[] }, finding);
        }
        let own = site.clusters.iter().filter_map(|state| state.member(&host.name));
        // The log of a member that does not run says why.
        let running = own.filter(|member| observed.service(member.kind).process.is_some());
        for finding in running.filter_map(|member| unusable_files(spec, site, &facts.hosts, member, now)) {
            causes.blame(&[&host.name], finding);
        }
        if let Some(finding) = uncovered_sources(spec, site, host, observed) {
            causes.blame(&[&host.name], finding);
        }
    }
}

pub fn ca_expiry(ca: &Certificate, policy: &CertificatePolicy, now: Timestamp) -> Option<Finding> {
    let remedy = match (policy.managed, ca.has_expired(now)) {
        (false, _) => Remedy::person("replace it, then run `etcdform apply`"),
        (true, false) => Remedy::command(["certs", "rotate", "--ca"]),
        (true, true) => Remedy::command(["certs", "rotate", "--ca", "--allow-downtime"]),
    };
    let fault = expiry(ca, now, policy.renew_before_days)?;
    Some(Code::CaExpiry.finding(format!("the CA {} {fault}", ca.label()), remedy))
}

/// Each address from which a host dials other members, with those members' hosts.
pub fn source_addresses<'a>(site: &'a Site, host: &Host, facts: &HostFacts) -> BTreeMap<IpAddr, Vec<&'a String>> {
    let mut sources: BTreeMap<IpAddr, Vec<&String>> = BTreeMap::new();
    for other in site.clusters.iter().flat_map(|state| &state.members).filter(|other| other.host.name != host.name) {
        let name = env_file::address(&other.addresses.peer_url).map(|(name, _)| name);
        if let Some(source) = name.and_then(|name| facts.sources.get(&name)).filter(|_| host.is_member) {
            let peers = sources.entry(*source).or_default();
            peers.extend([&other.host.name].into_iter().filter(|name| !peers.contains(name)).collect::<Vec<_>>());
        }
    }
    sources
}

/// Connections that are open stay so, which is why all seems well until the next restart.
pub fn uncovered_sources(spec: &Spec, site: &Site, host: &Host, facts: &HostFacts) -> Option<Finding> {
    let path = host.layout.leaf(Role::Peer, &host.name).certificate;
    let leaf = facts.certificates(&path).into_iter().next()?;
    // etcd lets a certificate without addresses pass, and looks up the names of one that has some.
    let has_names = leaf.names.iter().any(|name| matches!(name, Name::Dns(name) if name != "localhost"));
    let is_skipped = site.clusters.iter().all(|state| {
        let mut settings = facts.settings(state.kind).into_iter();
        settings.any(|(name, value)| name.ends_with("PEER_SKIP_CLIENT_SAN_VERIFICATION") && value == "true")
    });
    let is_shown = site.clusters.iter().any(|state| facts.settings(state.kind).contains_key("ETCD_PEER_CERT_FILE"));
    if host.layout.pki.given().is_some() && !is_shown
        || leaf.names.is_empty()
        || is_skipped
        || has_names && !spec.certificates.managed
    {
        return None;
    }
    let mut sources = source_addresses(site, host, facts);
    sources.retain(|source, _| !leaf.covers(&Name::Ip(*source)));
    let lacking = list(sources.keys().map(IpAddr::to_string));
    let remedy = match spec.certificates.managed {
        true => Remedy::apply(),
        false => Remedy::person(format!("add {lacking} to {path}")),
    };
    let message = format!("{} dials other members from {lacking}, which its certificate lacks", host.name);
    let paths =
        sources.iter().map(|(source, peers)| format!("{} will turn away new connections from {source}", list(peers)));
    (!sources.is_empty()).then(|| Code::SourceAddressNotInCertificate.finding(message, remedy).details(paths))
}
