//! Certificates, keys and CA files with which a member cannot take part in its cluster.
//!
//! A member reads its pair again at every handshake, so a bad pair breaks each new connection. It reads its CA file only
//! as it starts, so with a bad one all seems well until the next restart.

use indexmap::IndexMap;

use crate::facts::HostFacts;
use crate::finding::{Code, Finding, Remedy};
use crate::host::paths::{Pair, Role};
use crate::host::record::Operation;
use crate::pki::Certificate;
use crate::spec::{Host, Spec};
use crate::state::{MemberState, SiteState};
use crate::units::{Timestamp, list};

/// The files with which a member serves its clients, or its peers.
struct Files<'a> {
    host: &'a Host,
    facts: &'a HostFacts,
    role: Role,
    pair: Pair,
    ca: Option<String>,
}

impl<'a> Files<'a> {
    /// `None` unless the member's settings name the files that were observed.
    fn of(member: &'a MemberState, hosts: &'a IndexMap<String, HostFacts>, role: Role) -> Option<Self> {
        let (host, facts) = (&member.host, hosts.get(&member.host.name)?);
        let (pair, settings) = (host.layout.leaf(role, &host.name), facts.settings(member.kind));
        let stem = if role == Role::Peer { "ETCD_PEER_" } else { "ETCD_" };
        let is_used = |part: &str, path: &String| settings.get(&format!("{stem}{part}_FILE")) == Some(path);
        let ca = Some(host.layout.ca_for(role)).filter(|ca| is_used("TRUSTED_CA", ca));
        (is_used("CERT", &pair.certificate) && is_used("KEY", &pair.key)).then_some(Self {
            host,
            facts,
            role,
            pair,
            ca,
        })
    }

    fn chain(&self) -> Vec<Certificate> {
        self.facts.certificates(&self.pair.certificate)
    }

    fn trusted(&self) -> Vec<Certificate> {
        self.ca.iter().flat_map(|ca| self.facts.certificates(ca)).collect()
    }

    /// Whether this CA file vouches for the other's certificate. `None` if either is not known.
    fn accepts(&self, other: &Files<'_>) -> Option<bool> {
        let (trusted, chain) = (self.trusted(), other.chain());
        (!trusted.is_empty() && !chain.is_empty())
            .then(|| trusted.iter().any(|ca| chain.iter().any(|link| link.may_be_signed_by(ca))))
    }

    /// What etcd cannot even load. A file that a plan has yet to make has no text, and passes.
    fn damage(&self) -> Option<String> {
        let (Self { facts, pair, ca, .. }, host) = (self, &self.host.name);
        let certificates = || [&pair.certificate].into_iter().chain(ca);
        if let Some(path) = certificates().chain([&pair.key]).find(|path| !facts.has(path)) {
            return Some(format!("{path} is missing on {host}"));
        }
        let lacks = |path: &str, block: &str| facts.text(path).is_some_and(|text| !text.contains(block));
        if let Some(path) = certificates().find(|path| lacks(path, "-----END CERTIFICATE-----")) {
            return Some(format!("{path} on {host} holds no certificate"));
        }
        if lacks(&pair.key, "-----END ") {
            return Some(format!("{} on {host} holds no key", pair.key));
        }
        let (leaf, key) = self.chain().into_iter().next().zip(facts.key(&pair.key))?;
        (!leaf.matches(&key)).then(|| format!("{} on {host} is not the key of {}", pair.key, pair.certificate))
    }

    fn distrust(&self) -> Option<String> {
        // A site's clients may trust another CA than the one that its members check them by.
        let may_differ = self.host.layout.adopted.is_some() && self.role == Role::Member;
        let ca = self.ca.as_ref().filter(|_| !may_differ && self.accepts(self) == Some(false))?;
        Some(format!("{} on {} is not from a CA in {ca}", self.pair.certificate, self.host.name))
    }

    fn expiry(&self, now: Timestamp) -> Option<String> {
        let has_expired = self.chain().first()?.has_expired(now);
        has_expired.then(|| format!("{} on {} has expired", self.pair.certificate, self.host.name))
    }
}

/// What would keep a member out of its cluster if it started with the files in `hosts`.
pub fn unusable_files(
    spec: &Spec,
    site: &SiteState,
    hosts: &IndexMap<String, HostFacts>,
    member: &MemberState,
    now: Timestamp,
) -> Option<Finding> {
    let own = || [Role::Member, Role::Peer].into_iter().filter_map(|role| Files::of(member, hosts, role));
    let finding = |code: Code, message: String| match spec.certificates.managed {
        true => code.finding(message, Remedy::apply()),
        false => code.for_person(message, "replace it; etcd needs no restart"),
    };
    let unusable = |message| finding(Code::CertificateUnusable, message);
    let damage = || own().find_map(|files| files.damage()).map(unusable);
    // The hosts then differ on purpose. A plan that begins a rotation has it only in the records.
    let operation = hosts.get(&member.host.name)?.record.as_ref().and_then(|record| record.operation.as_ref());
    if site.is_rotating_ca() || matches!(operation, Some(Operation::RotateCa(_))) {
        return damage();
    }
    foreign_ca(site, hosts, member, spec.certificates.managed)
        .or_else(damage)
        .or_else(|| own().find_map(|files| files.distrust()).map(unusable))
        .or_else(|| own().find_map(|files| files.expiry(now)).map(|message| finding(Code::CertificateExpiry, message)))
}

/// A CA file that vouches for none of the other members. `apply` does not choose between two CAs.
fn foreign_ca(
    site: &SiteState,
    hosts: &IndexMap<String, HostFacts>,
    member: &MemberState,
    is_managed: bool,
) -> Option<Finding> {
    // `apply` does mend a host that missed a rotation.
    let is_current = |files: &Files<'_>| files.trusted().iter().all(|ca| !site.retired_cas.contains(&ca.fingerprint()));
    let (state, own) = (site.cluster(member.kind)?, Files::of(member, hosts, Role::Peer).filter(is_current)?);
    let others = state.members.iter().filter(|other| other.host.name != member.host.name && other.is_established());
    let others: Vec<Files<'_>> = others
        .filter_map(|other| Files::of(other, hosts, Role::Peer))
        .filter(|other| is_current(other) && other.accepts(other) == Some(true))
        .collect();
    if others.is_empty() || others.iter().any(|other| own.accepts(other) != Some(false)) {
        return None;
    }
    let (host, ca) = (&member.host.name, own.ca.as_ref()?);
    let mend = |place: &str| match is_managed {
        true => format!("move {ca} and {} away on {place}, and run `etcdform apply`", member.host.layout.ca().key),
        false => format!("put the right CA back on {place}"),
    };
    // Blaming the wrong host would spread the stranger's CA.
    let agreeing = |one: &Files<'_>| others.iter().filter(|other| one.accepts(other) == Some(true)).count();
    let is_outvoted = others.iter().any(|one| agreeing(one) * 2 > state.known_voters());
    if is_outvoted || others.iter().all(|other| other.accepts(&own) == Some(true)) {
        let message = format!("{ca} on {host} is not the CA of the other members");
        return Some(Code::CertificateUnusable.for_person(message, mend(host)));
    }
    let mut all: Vec<&String> = others.iter().map(|other| &other.host.name).chain([host]).collect();
    all.sort();
    let message = format!("{} have different CAs, and no majority says which is the cluster's", list(all));
    let task = format!("compare them with `etcdform certs status`; then {}", mend("the host that has the wrong one"));
    Some(Code::CertificateUnusable.for_person(message, task))
}
