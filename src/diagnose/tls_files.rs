//! Certificates, keys and CA files with which a member cannot take part in its cluster.
//!
//! A member reads its pair again at every handshake, so a bad pair breaks each new connection. It reads its CA file only
//! as it starts, so with a bad one all seems well until the next restart.

use indexmap::IndexMap;

use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::digest::sha256;
use crate::etcd::settings::PEER_ALLOWED_HOSTNAME;
use crate::host::paths::{self, Pair, Role};
use crate::host::record::Operation;
use crate::observe::{EntryKind, HostFacts};
use crate::pki::{Certificate, Demands, LeafFault, Pem, member_name};
use crate::site::{Management, MemberState, Site};
use crate::spec::{Host, Spec};
use crate::units::{Timestamp, list};

/// The files with which a member serves its clients, or its peers.
struct Files<'a> {
    host: &'a Host,
    facts: &'a HostFacts,
    role: Role,
    pair: Pair,
    ca: Option<String>,
    /// Its peers admit only certificates with `member_name`.
    is_guarded: bool,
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
            is_guarded: role == Role::Peer && settings.get(PEER_ALLOWED_HOSTNAME) == Some(&member_name().to_string()),
        })
    }

    fn chain(&self) -> Vec<Certificate> {
        self.facts.pem(&self.pair.certificate).iter().flat_map(Pem::certificates).collect()
    }

    fn trusted(&self) -> Vec<Certificate> {
        self.ca.iter().filter_map(|ca| self.facts.pem(ca)).flat_map(|pem| pem.certificates()).collect()
    }

    /// Whether this CA file vouches for the other's certificate. `None` if either is not known.
    fn accepts(&self, other: &Files<'_>) -> Option<bool> {
        let trusted = self.trusted();
        let faults = other.faults(&Demands { cas: Some(&trusted), ..Demands::default() })?;
        (!trusted.is_empty()).then_some(faults.is_empty())
    }

    /// `None` if the certificate is not known.
    fn faults(&self, demands: &Demands<'_>) -> Option<Vec<LeafFault>> {
        self.chain().split_first().map(|(leaf, chain)| demands.faults(leaf, chain))
    }

    /// What etcd cannot even load. A file that a plan has yet to make has no text, and passes.
    fn damage(&self) -> Option<String> {
        let (Self { facts, pair, ca, .. }, host) = (self, &self.host.name);
        let certificates = || [&pair.certificate].into_iter().chain(ca);
        if let Some(path) = certificates().chain([&pair.key]).find(|path| !facts.has(path)) {
            return Some(format!("{path} is missing on {host}"));
        }
        let fails = |path: &str, test: fn(&Pem) -> bool| facts.pem(path).is_some_and(|pem| !test(&pem));
        if let Some(path) = certificates().find(|path| fails(path, Pem::has_certificate)) {
            return Some(format!("{path} on {host} holds no certificate that etcd can read"));
        }
        if let Some(path) = ca.as_ref().filter(|path| fails(path, Pem::has_only_certificates)) {
            return Some(format!("{path} on {host} holds something besides certificates"));
        }
        if fails(&pair.key, Pem::has_key) {
            return Some(format!("{} on {host} holds no key that etcd can read", pair.key));
        }
        let (leaf, key) = self.chain().into_iter().next().zip(facts.key(&pair.key))?;
        (!leaf.matches(&key)).then(|| format!("{} on {host} is not the key of {}", pair.key, pair.certificate))
    }

    /// A file or folder that only another user may open. Where a group may, the user is taken to be in it.
    fn denial(&self, user: &str) -> Option<String> {
        let files = [&self.pair.certificate, &self.pair.key].into_iter().chain(&self.ca);
        let path = files.flat_map(|path| [paths::parent(path), path]).find(|path| {
            self.facts.files.get(*path).is_some_and(|entry| {
                let others_may = if entry.kind == EntryKind::Dir { 0o011 } else { 0o044 };
                entry.link.is_none() && entry.owner != user && entry.mode & others_may == 0
            })
        })?;
        Some(format!("the user {user} may not open {path} on {}", self.host.name))
    }

    /// Why others would turn its certificate away.
    fn rejection(&self, now: Timestamp) -> Option<(LeafFault, String)> {
        // A site's clients may trust another CA than the one that its members check them by.
        let may_differ = self.host.layout.pki.given().is_some() && self.role == Role::Member;
        let trusted = self.trusted();
        let demands = Demands {
            cas: (!may_differ && !trusted.is_empty()).then_some(&trusted),
            valid_at: Some(now),
            serves: true,
            // To its peers, a member is a client too.
            authenticates: self.role == Role::Peer && self.ca.is_some(),
            names: Vec::from_iter(self.is_guarded.then(member_name)),
            ..Demands::default()
        };
        // The hosts go by their own clocks, which may be ahead of the workstation's.
        let fault = self.faults(&demands)?.into_iter().find(|fault| *fault != LeafFault::NotYetValid)?;
        let what = match (&fault, &self.ca) {
            (LeafFault::Untrusted, Some(ca)) => format!("is not from a CA in {ca}"),
            _ => fault.to_string(),
        };
        Some((fault, format!("{} on {} {what}", self.pair.certificate, self.host.name)))
    }
}

/// What would keep a member out of its cluster if it started with the files in `hosts`.
pub fn unusable_files(
    spec: &Spec,
    site: &Site,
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
    let facts = hosts.get(&member.host.name)?;
    let service = facts.service(member.kind);
    // Another tool's unit may give its user rights that cannot be seen.
    let user = service.user.filter(|user| user != "root" && member.management == Management::Own);
    let damage = || own().find_map(|files| files.damage().or_else(|| files.denial(user.as_ref()?))).map(unusable);
    // During a rotation the hosts' CAs differ on purpose. One that this plan begins is only in the planned records.
    let operation = facts.record.as_ref().and_then(|record| record.operation.as_ref());
    if site.is_rotating_ca() || matches!(operation, Some(Operation::RotateCa(_))) {
        return damage();
    }
    let started_with = service.process.and_then(|process| process.started_with);
    let ca = member.host.layout.ca().certificate;
    let way_back =
        started_with.filter(|started| facts.text(&ca).is_some_and(|text| sha256(text) != started.ca)).map(|_| {
            format!(
                "{ca} has changed since the member started; if that was a mistake, put the earlier one back instead"
            )
        });
    let rejection = || match own().find_map(|files| files.rejection(now))? {
        (LeafFault::Untrusted, message) => Some(unusable(message).details(way_back)),
        (LeafFault::Expired, message) => Some(finding(Code::CertificateExpiry, message)),
        (_, message) => Some(unusable(message)),
    };
    foreign_ca(site, hosts, member, spec.certificates.managed).or_else(damage).or_else(rejection)
}

/// A CA file that vouches for none of the other members. `apply` does not choose between two CAs.
fn foreign_ca(
    site: &Site,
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
