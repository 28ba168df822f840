//! Who can get in that should not, and users that are not as the inventory has them.

use std::collections::BTreeMap;

use super::Case;
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::etcd::access::Accounts;
use crate::etcd::settings::{PEER_ALLOWED_CN, PEER_ALLOWED_HOSTNAME};
use crate::host::issued::Issued;
use crate::host::paths::Role;
use crate::observe::Facts;
use crate::pki::{Certificate, Name, member_name};
use crate::site::accounts::{WantedUser, common_name};
use crate::site::{MemberState, PeerTls, Site, Unguarded};
use crate::spec::Spec;
use crate::units::{count, list};

impl<'a> Case<'a> {
    fn accounts(&self) -> Option<(&'a Accounts, BTreeMap<String, WantedUser>)> {
        let accounts =
            self.facts.accounts.get(self.state.kind.name)?.as_ref().ok().filter(|_| self.state.spec.managed)?;
        let name = |host: &_, role| common_name(self.spec, self.facts, host, role);
        Some((accounts, self.state.wanted_users(self.spec, self.spec.auth.as_ref()?, name)))
    }
}

pub(super) fn drifted_users(case: Case<'_>) -> Option<Finding> {
    let cluster = case.state.kind.name;
    if let Some(Err(error)) = case.facts.accounts.get(cluster) {
        let message = format!("the users of {cluster} could not be compared with etcd_auth");
        return Some(Code::UsersDiffer.for_person(message, "run the command again").detail(error.to_string()));
    }
    let ((accounts, wanted), auth) = case.accounts().zip(case.spec.auth.as_ref())?;
    let switch = if accounts.is_enabled { "authentication: on -> off" } else { "authentication: off -> on" };
    let mut lines = Vec::from_iter((accounts.is_enabled != auth.enabled).then(|| switch.to_owned()));
    // The name in a certificate that was not read is only a guess.
    let is_certain = |one: &WantedUser| one.purpose.is_none() || case.facts.unknown.is_empty();
    for (user, one) in wanted.iter().filter(|(_, one)| is_certain(one)) {
        lines.extend(
            one.difference(user, accounts, false).map(|difference| format!("{user}: {}", difference.parts.join("; "))),
        );
    }
    let message = format!("the users of {cluster} differ from etcd_auth");
    (!lines.is_empty()).then(|| Code::UsersDiffer.finding(message, Remedy::apply()).details(lines))
}

pub fn unlisted_users(cluster: &str, users: &[&String]) -> Option<Finding> {
    let message = format!("{cluster} has {} that etcd_auth does not name: {}", count(users.len(), "user"), list(users));
    let finding = Code::UnlistedUser.finding(message, Remedy::command(["apply", "--prune"]));
    (!users.is_empty()).then(|| finding.hint("name them there, or remove them with `etcdform apply --prune`"))
}

/// A member that accepts a revoked certificate, or none at all.
pub fn revocation_fault(member: &MemberState, facts: &Facts) -> Option<Finding> {
    let (host, revoked, layout) = (&member.host.name, &member.admission.revoked, &member.host.layout);
    let seen = facts.hosts.get(host).filter(|seen| seen.service(member.kind).process.is_some())?;
    let message = if member.lacks_revocation_list(seen) {
        format!("{} on {host} is missing or damaged, so etcd refuses every connection", layout.revocation_list())
    } else if !revoked.is_empty()
        && (!member.reads_revocation_list(seen) || seen.revocation_list(layout).as_ref() != Some(revoked))
    {
        format!("{} on {host} still accepts certificates that were revoked", member.kind.name)
    } else if seen.record.as_ref().is_some_and(|record| record.disconnect_due) {
        format!("the members on {host} may still have connections with a certificate that was revoked")
    } else {
        return None;
    };
    Some(Code::RevocationNotInForce.finding(message, Remedy::apply()))
}

/// As after a recovery during which that host was away. A client host cannot revoke, so a person must.
pub fn forgotten_revocations(spec: &Spec, facts: &Facts, site: &Site) -> Vec<Finding> {
    let finding = |one: &Issued| {
        let message = format!("a client host remembers that {} was revoked, and the members do not", one.label());
        Code::RevocationNotInForce.finding(message, Remedy::command(["certs", "revoke", &one.leaf.serial]))
    };
    site.forgotten_revocations(spec, facts).iter().map(finding).collect()
}

/// The CAs in the members' `ca.pem` that stand above the one that signs their certificates.
pub fn superior_cas(spec: &Spec, facts: &Facts) -> Vec<Certificate> {
    let mut all = Vec::new();
    for (host, seen) in spec.members().filter_map(|host| Some((host, facts.hosts.get(&host.name)?))) {
        let trusted = seen.certificates(&host.layout.ca().certificate);
        let leaf = seen.certificates(&host.layout.leaf(Role::Member, &host.name).certificate).into_iter().next();
        let issuers = trusted.iter().filter(|ca| leaf.as_ref().is_some_and(|leaf| leaf.is_signed_by(ca)));
        for superior in issuers.flat_map(|issuer| issuer.superiors(&trusted)) {
            all.extend((!all.contains(&superior)).then_some(superior));
        }
    }
    all
}

pub fn trusts_too_much(spec: &Spec, superiors: &[Certificate]) -> Finding {
    let is_local = spec.certificates.managed && spec.certificates.ca_dir.is_some();
    let place = if is_local { "the ca.pem in etcd_ca_dir" } else { "every member's file of CAs" };
    Code::TrustsSuperiorCa.for_person(
        format!("the members let in the clients of every CA under {}", list(superiors.iter().map(|ca| &ca.subject))),
        format!("take that CA out of {place}, and run `etcdform apply`"),
    )
}

/// Risks that do no harm by themselves, so only `doctor` names them.
pub fn access_risks(case: Case<'_>, site: &Site) -> Vec<Finding> {
    let superiors = superior_cas(case.spec, case.facts);
    let unlisted = case.accounts().filter(|_| case.facts.unknown.is_empty()).and_then(|(accounts, wanted)| {
        unlisted_users(
            case.state.kind.name,
            &Vec::from_iter(accounts.users.keys().filter(|user| !wanted.contains_key(*user))),
        )
    });
    let superiors = (!superiors.is_empty() && !site.is_rotating_ca()).then(|| trusts_too_much(case.spec, &superiors));
    [open_peer_port(case, site), superiors, unlisted].into_iter().flatten().collect()
}

/// No role applies on the peer port, so whoever gets in there can do anything.
fn open_peer_port(Case { spec, facts, state }: Case<'_>, site: &Site) -> Option<Finding> {
    let cluster = state.kind.name;
    let running = |member: &MemberState| {
        let process = facts.hosts.get(&member.host.name)?.service(state.kind).process;
        Some(process.filter(|_| member.running_tls.is_some_and(|tls| tls.peer == PeerTls::Tls))?.settings)
    };
    let all: Vec<_> = state.members.iter().filter_map(running).collect();
    let is_set = |value: Option<&String>| value.is_some_and(|value| !value.is_empty());
    if all.iter().any(|own| !is_set(own.get(PEER_ALLOWED_HOSTNAME)) && !is_set(own.get(PEER_ALLOWED_CN))) {
        let (message, name) = (format!("the peer port of {cluster} admits clients' certificates"), member_name());
        let by_hand = format!("set `{}extra_vars: {{{PEER_ALLOWED_HOSTNAME}: NAME}}`", state.kind.variable_prefix);
        let task = match state.why_unguarded(spec, facts) {
            None => return Some(Code::PeerPortOpen.finding(message, Remedy::apply())),
            Some(Unguarded::Kubeadm) => {
                format!(
                    "{}, and run `etcdform apply`, which also tells kubeadm",
                    by_hand.replace("NAME}", &format!("{name}}}"))
                )
            }
            Some(Unguarded::SitesChoice | Unguarded::SitesCertificates) => {
                format!("{by_hand} to a name that only the members' certificates have, and run `etcdform apply`")
            }
            Some(Unguarded::ChecksNoCa) => "give the members' peer ports a CA to check certificates by".to_owned(),
            Some(Unguarded::LacksName(host)) if spec.certificates.managed => {
                format!(
                    "{host}'s certificate lacks {name}: add that to etcd_cert_alt_ips, and run `etcdform apply` twice"
                )
            }
            Some(Unguarded::LacksName(host)) => format!("add {name} to {host}'s certificate, and run `etcdform apply`"),
            Some(Unguarded::Unseen(label)) => {
                format!("run `etcdform apply` once {label} is in the inventory and answers")
            }
        };
        return Some(Code::PeerPortOpen.for_person(message, task));
    }
    let names = all.iter().filter_map(|own| own.get(PEER_ALLOWED_HOSTNAME)).flat_map(|names| names.split(','));
    let names: Vec<Name> = names.map(Name::of).collect();
    let passes =
        |leaf: &Certificate| names.iter().any(|name| leaf.covers(name)) && !site.revoked.contains(&leaf.serial);
    let holders = spec.hosts.iter().filter(|host| !host.is_member).filter_map(|host| {
        let seen = facts.hosts.get(&host.name)?;
        host.client_pairs()
            .any(|pair| seen.certificates(&pair.certificate).first().is_some_and(passes))
            .then_some(&host.name)
    });
    let holders: Vec<&String> = holders.collect();
    let message = format!("the certificates on {} pass for members' on the peer port of {cluster}", list(&holders));
    let remedy = match spec.certificates.managed {
        true => Remedy::command(["certs", "rotate", "--ca"]),
        false => Remedy::person("replace them with certificates that have no alternative names"),
    };
    (!holders.is_empty()).then(|| Code::PeerPortOpen.finding(message, remedy))
}
