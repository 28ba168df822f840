//! Which leaf certificates a host should have, and whether those it has will do.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use super::links;
use super::trust::Trust;
use crate::diagnose;
use crate::digest::sha256;
use crate::env_file;
use crate::etcd::settings;
use crate::host::edit::Permissions;
use crate::host::paths::{self, Pair, Role};
use crate::observe::{Entry, EntryKind, HostFacts};
use crate::pki::{self, Authority, CaFault, Certificate, Constraints, Credential, Demands, LeafFault, Name, Request};
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::{Given, Issue, KeySource, OnRecord, PairFile};
use crate::refusal::{Reason, Refusal};
use crate::site::Site;
use crate::spec::{Host, Identity, KINDS, KeyKind, Kind, Spec};
use crate::units::{Timestamp, list};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Renewal {
    AsNeeded,
    /// As needed if a CA can sign, and otherwise left for a later stage of the rotation.
    Postponed,
    /// As needed, but never with the old key.
    NewKeys,
    /// Every leaf that is still the one that this run first saw.
    Everything,
}

#[derive(Clone)]
pub enum Leaf {
    /// With the permissions that its files are to have.
    Kept([PairFile; 2]),
    Issued {
        issue: Box<Issue>,
        why: String,
        was_usable: bool,
    },
}

impl Leaf {
    pub fn replaced_files(&self) -> Vec<String> {
        match self {
            Self::Kept(_) => Vec::new(),
            Self::Issued { issue, .. } if matches!(issue.key, KeySource::Kept(_)) => {
                vec![issue.pair.certificate.clone()]
            }
            Self::Issued { issue, .. } => vec![issue.pair.certificate.clone(), issue.pair.key.clone()],
        }
    }

    pub fn heals_member(&self) -> bool {
        matches!(self, Self::Issued { issue, was_usable: false, .. } if issue.role.serves())
    }

    pub fn install(self, files: &mut Files<'_>) {
        match self {
            Self::Issued { issue, why, .. } => files.issue(*issue, why),
            Self::Kept(pair) => pair.into_iter().for_each(|file| files.permissions(&file.path, file.permissions)),
        }
    }
}

pub fn decide(draft: &Draft<'_>, host: &Host, trust: &Trust, renewal: Renewal) -> Result<Vec<Leaf>, Refusal> {
    host.roles().map(|role| decide_one(draft, host, role, trust, renewal)).collect()
}

/// One pair on one host, and what is asked of it.
pub struct Due<'a> {
    pub host: &'a Host,
    pub role: Role,
    pub pair: &'a Pair,
    pub names: &'a BTreeSet<Name>,
    pub trust: &'a Trust,
    pub renewal: Renewal,
}

impl Due<'_> {
    /// As etcd reads it.
    pub fn held(&self, facts: &HostFacts) -> Option<Credential> {
        facts.credential(self.pair).filter(|held| {
            facts.pem(&self.pair.certificate).is_some_and(|pem| pem.certificates().first() == Some(&held.leaf))
                && facts.pem(&self.pair.key).is_some_and(|pem| pem.has_key())
        })
    }

    /// Why it must be issued, if it must. `user` is the common name that it has to have.
    pub fn reason(
        &self,
        draft: &Draft<'_>,
        facts: &HostFacts,
        held: Option<&Credential>,
        user: Option<&str>,
    ) -> Option<String> {
        let path = &self.pair.certificate;
        let first_seen = draft.given.baseline.hosts.get(&self.host.name).and_then(|facts| facts.text(path));
        match held.map(|held| &held.leaf) {
            _ if facts.is_planned(path) => None,
            None if facts.has(path) => Some("it cannot be read, or its key is missing or another".to_owned()),
            None => Some("missing".to_owned()),
            Some(_) if self.renewal == Renewal::Everything && first_seen == facts.text(path) => {
                Some("rotation".to_owned())
            }
            Some(leaf) if draft.site.revoked.contains(&leaf.serial) => Some("it is revoked".to_owned()),
            Some(leaf) => fault(draft.given, leaf, self.role, self.names, self.trust).or_else(|| {
                let user = user.filter(|user| *user != leaf.common_name)?;
                Some(if user.is_empty() {
                    "it is to have no common name".to_owned()
                } else {
                    format!("it is not for the user {user}")
                })
            }),
        }
    }

    /// `None` if there is no reason to issue it, or that is left for a later stage.
    pub fn with_signer(
        &self,
        draft: &Draft<'_>,
        why: Option<String>,
    ) -> Result<Option<(String, Arc<Authority>)>, Refusal> {
        let Some(why) = why else { return Ok(None) };
        match self.trust.usable_signer(draft) {
            Ok(authority) => Ok(Some((why, authority))),
            Err(_) if self.renewal == Renewal::Postponed => Ok(None),
            Err((obstacle, hint)) => Err(Reason::Certificates
                .refuse(format!("{} on {} must be issued, but {obstacle}", self.pair.certificate, self.host.name))
                .detail(&why)
                .hint(hint)),
        }
    }

    pub fn may_keep_key(&self, draft: &Draft<'_>, facts: &HostFacts, held: &Credential) -> bool {
        self.renewal == Renewal::AsNeeded
            && facts.files.get(&self.pair.key).is_some_and(|key| key.is_plain_file())
            && !draft.site.revoked.contains(&held.leaf.serial)
            && self.trust.issuers.iter().any(|ca| held.leaf.is_signed_by(ca))
    }
}

fn decide_one(draft: &Draft<'_>, host: &Host, role: Role, trust: &Trust, renewal: Renewal) -> Result<Leaf, Refusal> {
    let (spec, now, facts) = (draft.given.spec, draft.given.facts.now, draft.host(&host.name)?);
    let (pair, policy) = (host.layout.leaf(role, &host.name), &spec.certificates);
    let certificate_file =
        PairFile { path: pair.certificate.clone(), permissions: public(host, facts, &pair.certificate) };
    let key_file = PairFile { path: pair.key.clone(), permissions: key_permissions(host, role, facts) };
    let trusted = trust.with_superiors(draft.given, &[]);
    let required = required_names(spec, &draft.site, host, facts, role, &trusted);
    let user = match &policy.identity {
        Identity::CommonName(user) if role == Role::Admin => Some(user),
        _ => None,
    };
    let due = Due { host, role, pair: &pair, names: &required, trust, renewal };
    let held = due.held(facts);
    let can_sign = || trust.signing_ca(draft).is_some_and(|ca| !ca.has_expired(now));
    let shared = super::shared_key::problem(draft.given, host, role).filter(|_| can_sign());
    let why = due.reason(draft, facts, held.as_ref(), user.map(String::as_str));
    let why = why.or_else(|| shared.clone().filter(|_| !facts.is_planned(&pair.certificate)));
    let Some((mut why, authority)) = due.with_signer(draft, why)? else {
        return Ok(Leaf::Kept([certificate_file, key_file]));
    };
    let usual = role.usual_name(&host.name);
    // Where etcd's own authentication is on, the common name is a user name, so a leaf keeps the one it has.
    // Certificates are public, so a client host must also hold the key, or it could claim any user's.
    let is_own = |leaf: &Certificate| trust.recognises(leaf) && (host.is_member || held.is_some());
    let previous = facts.certificates(&pair.certificate).into_iter().next().filter(is_own);
    let was_usable = held.as_ref().is_some_and(|held| !held.leaf.has_expired(now));
    let kept = held.filter(|held| shared.is_none() && due.may_keep_key(draft, facts, held));
    let [certificate_target, key_target] = links::targets(draft.given, host, role, trust, kept.is_some());
    // Another tool may have given it more names, by which clients reach the member.
    let inherited = previous
        .iter()
        .filter(|_| !host.layout.pki.is_own() || certificate_target.is_some())
        .flat_map(|leaf| leaf.names.clone());
    let inherited: Vec<Name> = inherited.collect();
    let in_use = previous.map(|leaf| leaf.common_name).filter(|name| !name.is_empty());
    let is_for_peers = role.serves() && pair == host.layout.leaf(Role::Peer, &host.name);
    let demanded = demanded_by_peers(&draft.site, host, settings::PEER_ALLOWED_CN).filter(|_| is_for_peers);
    let common_name = user.cloned().or(in_use).or(demanded).unwrap_or_else(|| usual.clone());
    if common_name != usual && host.layout.pki.is_own() {
        why += &format!("; for the name {common_name}");
    }
    let targets: Vec<&String> = certificate_target.iter().chain(&key_target).map(|target| &target.path).collect();
    if !targets.is_empty() {
        why += &format!("; through links, at {}", list(targets));
    }
    let mut names = required;
    let hostname = demanded_by_peers(&draft.site, host, settings::PEER_ALLOWED_HOSTNAME).filter(|_| is_for_peers);
    names.extend(hostname.as_deref().map(Name::of));
    let constraints = authority.constraints(&trusted, now);
    require_accepted(&constraints, host, role, &names, now)?;
    if role.serves() {
        let further = incidental_names(&draft.site, host, facts).into_iter().chain(inherited);
        names.extend(further.filter(|name| constraints.permit(name)));
    }
    let issue = Issue {
        role,
        authority,
        request: Request { names, serves: role.serves(), ..Request::for_client(&common_name, policy.lifetime_days) },
        key: kept.map_or(KeySource::New(key_kind(spec, &draft.site, host, role)), |held| KeySource::Kept(held.key)),
        certificate_file: certificate_target.unwrap_or(certificate_file),
        key_file: key_target.unwrap_or(key_file),
        // So that all of a host's can be revoked once it is gone. Kubernetes' nodes are too many for that.
        record: (role == Role::Node && !host.client_certificates.is_empty()).then(|| on_record(draft, &common_name)),
        pair,
    };
    Ok(Leaf::Issued { issue: Box::new(issue), why, was_usable })
}

pub fn on_record(draft: &Draft<'_>, name: &str) -> OnRecord {
    let keepers = draft.given.spec.members().map(|member| &member.name);
    let keepers = keepers.filter(|host| draft.hosts.contains_key(*host) && !draft.site.is_foreign(host));
    OnRecord { name: name.to_owned(), keepers: keepers.cloned().collect() }
}

/// For a rotation, which changes the hosts and may pause before it issues anything.
pub fn require_issuable(draft: &Draft<'_>, trust: &Trust) -> Result<(), Refusal> {
    let (spec, now) = (draft.given.spec, draft.given.facts.now);
    let Some(signer) = &trust.signer else { return Ok(()) };
    let trusted = trust.with_superiors(draft.given, &[]);
    let constraints = signer.constraints(&trusted, now);
    for (host, facts) in spec.members().filter_map(|host| Some((host, draft.hosts.get(&host.name)?))) {
        for role in host.roles() {
            require_accepted(
                &constraints,
                host,
                role,
                &required_names(spec, &draft.site, host, facts, role, &trusted),
                now,
            )?;
        }
    }
    Ok(())
}

pub fn require_accepted(
    constraints: &Constraints<'_>,
    host: &Host,
    role: Role,
    names: &BTreeSet<Name>,
    now: Timestamp,
) -> Result<(), Refusal> {
    let names: Vec<Name> = names.iter().cloned().collect();
    let Some((ca, fault)) = constraints.fault(&names, role.serves(), now) else { return Ok(()) };
    let hint = match fault {
        CaFault::Forbids(_) => {
            "get a CA that permits the members' addresses and 127.0.0.1, and any etcd_cert_alt_names"
        }
        CaFault::NotYetValid(_) => "wait until then, or correct this machine's clock",
        _ => "get a CA that may sign certificates for both servers and clients",
    };
    Err(Reason::Certificates
        .refuse(format!("etcd would refuse the {} certificate of {}", role.name(), host.name))
        .detail(format!("{} {fault}", ca.label()))
        .hint(hint))
}

/// The first of the names, in one of etcd's settings, without which members turn a peer away.
fn demanded_by_peers(site: &Site, host: &Host, setting: &str) -> Option<String> {
    let mut members = site.clusters.iter().filter_map(|state| state.member(&host.name));
    let names = members.find_map(|member| member.spec.settings.extra.get(setting))?;
    names.split(',').next().filter(|name| !name.is_empty()).map(str::to_owned)
}

/// A member whose cipher suites all need RSA could complete no TLS 1.2 handshake with another kind of key.
fn key_kind(spec: &Spec, site: &Site, host: &Host, role: Role) -> KeyKind {
    let needs_rsa = site.clusters.iter().filter_map(|state| state.member(&host.name)).any(|member| {
        let offers = |word: &str| member.spec.settings.tls_cipher_suites.iter().any(|suite| suite.contains(word));
        offers("_RSA_") && !offers("_ECDSA_")
    });
    match spec.certificates.key {
        KeyKind::EcdsaP256 if role.serves() && needs_rsa => KeyKind::Rsa2048,
        kind => kind,
    }
}

/// Why a leaf must be issued again, if it must. It has to be from an issuer itself, and not only lead to one.
pub fn fault(
    given: Given<'_>,
    leaf: &Certificate,
    role: Role,
    names: &BTreeSet<Name>,
    trust: &Trust,
) -> Option<String> {
    let demands = Demands {
        cas: Some(&trust.issuers),
        valid_at: Some(given.facts.now),
        days_left: given.spec.certificates.renew_before_days,
        names: names.iter().cloned().collect(),
        serves: role.serves(),
        authenticates: true,
    };
    // A workstation whose clock is behind would only issue one that ends sooner.
    let fault = demands.faults(leaf, &[]).into_iter().find(|fault| *fault != LeafFault::NotYetValid);
    // One that ends with its CA is still due if another CA signs now.
    let can_extend = trust.signer.as_ref().is_some_and(|signer| signer.certificate.not_after > leaf.not_after);
    let fault = fault.or_else(|| pki::expiry(leaf, given.facts.now, demands.days_left).filter(|_| can_extend))?;
    Some(format!("it {fault}"))
}

/// In a layout that is not etcdform's, a file keeps the permissions that it has.
pub fn as_given(host: &Host, facts: &HostFacts, path: &str, usual: Permissions) -> Permissions {
    let in_place = facts.files.get(path).filter(|entry| !host.layout.pki.is_own() && entry.is_plain_file());
    in_place.map_or(usual, |entry| entry.permissions())
}

pub fn public(host: &Host, facts: &HostFacts, certificate: &str) -> Permissions {
    as_given(host, facts, certificate, Permissions::new("root", &host.layout.cert_group, 0o644))
}

/// A member's key is read again at every handshake, so it keeps its owner while a running member depends on that.
pub fn key_permissions(host: &Host, role: Role, facts: &HostFacts) -> Permissions {
    let layout = &host.layout;
    if layout.pki.is_among_kubernetes_files() {
        return as_given(host, facts, &layout.leaf(role, &host.name).key, Permissions::root(0o600));
    }
    // Clients are put in etcd_cert_group to read their own key. The other keys would let them do anything.
    let wanted = match role {
        Role::Node => Permissions::new("root", &layout.cert_group, 0o640),
        _ => Permissions::new(&layout.owner, paths::MEMBER_KEY_GROUP, 0o640),
    };
    if layout.pki.given().is_some() && role.serves() {
        // A file that replaces a link must be as readable as the link's target was.
        let in_place = facts.files.get(&layout.leaf(role, &host.name).key).filter(|key| key.kind == EntryKind::File);
        return in_place.map_or(wanted, Entry::permissions);
    }
    let in_place = facts.files.get(&layout.leaf(role, &host.name).key).filter(|_| role == Role::Member);
    let is_locked_out = |key: &Entry, kind: &'static Kind| {
        let (service, unit) = (facts.service(kind), facts.runtime(kind).main_path());
        let in_group = facts.definition(kind).groups.iter().any(|group| group == paths::MEMBER_KEY_GROUP);
        let loses_it = match service.process {
            Some(process) => {
                let started = process.started_with.and_then(|mut started| started.files.remove(&unit));
                !in_group || started != facts.text(&unit).map(sha256)
            }
            // It may be started with the unit that it has.
            None => {
                !in_group && key.group == layout.cert_group && key.group != paths::MEMBER_KEY_GROUP && facts.has(&unit)
            }
        };
        loses_it && service.user.is_some_and(|user| user != "root" && user != layout.owner)
    };
    let in_place = in_place.filter(|key| KINDS.iter().any(|kind| is_locked_out(key, kind)));
    in_place.map_or(wanted, |key| key.permissions())
}

/// The names without which a leaf is reissued. They are a member's own, so growth seldom reissues anything.
/// Those that nobody has asked for give way to the constraints of the `trusted` CAs.
pub fn required_names(
    spec: &Spec,
    site: &Site,
    host: &Host,
    facts: &HostFacts,
    role: Role,
    trusted: &[Certificate],
) -> BTreeSet<Name> {
    if !role.serves() {
        return BTreeSet::new();
    }
    let is_permitted = |name: &&str| trusted.iter().all(|ca| ca.permits(&Name::of(name)));
    let localhost = Some("localhost").filter(|_| host.layout.pki.given().is_none()).filter(is_permitted);
    let alt_names = spec.certificates.alt_names.iter().map(String::as_str);
    let alt_names = alt_names.filter(|name| spec.certificates.named.alt_names || is_permitted(name));
    let mut names: Vec<String> = localhost.into_iter().chain(alt_names).map(str::to_owned).collect();
    names.extend(spec.certificates.alt_ips.iter().map(IpAddr::to_string));
    let members = site.clusters.iter().filter_map(|state| state.member(&host.name));
    names.extend(members.map(|member| member.addresses.listen.clone()));
    if host.layout.leaf(role, &host.name) == host.layout.leaf(Role::Peer, &host.name) {
        names.extend(diagnose::source_addresses(site, host, facts).keys().map(IpAddr::to_string));
        let mut members = site.clusters.iter().filter_map(|state| state.member(&host.name));
        names.extend(members.any(|member| member.admission.guards_peer_port).then(|| pki::member_name().to_string()));
    }
    names
        .iter()
        .map(|name| Name::of(name))
        .chain(dialled_names(site, host))
        .filter(|name| !matches!(name, Name::Ip(address) if address.is_unspecified()))
        .collect()
}

/// The names by which peers, clients and the host's own `etcdctl` reach its members.
pub fn dialled_names(site: &Site, host: &Host) -> BTreeSet<Name> {
    let members = site.clusters.iter().filter_map(|state| state.member(&host.name));
    let urls = members.flat_map(|member| [&member.addresses.peer_url, &member.addresses.client_url]);
    urls.filter_map(|url| env_file::address(url))
        .map(|(name, _)| Name::of(&name))
        .chain(host.layout.pki.given().is_none().then(|| Name::of("127.0.0.1")))
        .collect()
}

/// Names that a new member certificate also gets, if the CA permits them. Peers check it against the address that a connection
/// comes from, which routing chooses, and until its restart the member is still known by its old addresses.
fn incidental_names(site: &Site, host: &Host, facts: &HostFacts) -> BTreeSet<Name> {
    const PER_INTERFACE: usize = 16;
    let network = &facts.network;
    let mut addresses: Vec<IpAddr> = host.addresses.clone();
    addresses.extend(
        [network.default_ipv4, network.default_ipv6, Some(std::net::Ipv6Addr::LOCALHOST.into())].into_iter().flatten(),
    );
    let mut names: Vec<String> =
        [&host.name, &network.hostname].into_iter().filter(|name| is_dns_name(name)).cloned().collect();
    for state in &site.clusters {
        for member in &state.members {
            let peer = env_file::address(&member.addresses.peer_url).and_then(|(address, _)| address.parse().ok());
            let own = network.addresses.iter().map(|(_, address)| *address);
            addresses.extend(
                peer.and_then(|peer| {
                    own.rev().filter_map(|own| Some((shared_bits(own, peer)?, own))).max_by_key(|(bits, _)| *bits)
                })
                .map(|(_, own)| own),
            );
        }
        let listen = state.member(&host.name).map(|member| &member.addresses.listen);
        let interface = network
            .addresses
            .iter()
            .find(|(_, address)| Some(&address.to_string()) == listen)
            .map(|(interface, _)| interface);
        addresses.extend(
            network
                .addresses
                .iter()
                .filter(|(other, _)| Some(other) == interface)
                .take(PER_INTERFACE)
                .map(|(_, address)| *address),
        );
        let settings = facts.settings(state.kind);
        let urls = ["ETCD_LISTEN_PEER_URLS", "ETCD_INITIAL_ADVERTISE_PEER_URLS", "ETCD_ADVERTISE_CLIENT_URLS"]
            .into_iter()
            .filter_map(|name| settings.get(name));
        names.extend(
            urls.flat_map(|urls| env_file::addresses(urls)).map(|(name, _)| name).filter(|name| name.is_ascii()),
        );
    }
    names.iter().map(|name| Name::of(name)).chain(addresses.into_iter().map(Name::Ip)).collect()
}

fn is_dns_name(name: &str) -> bool {
    name.split('.').all(|label| !label.is_empty() && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'))
}

fn shared_bits(a: IpAddr, b: IpAddr) -> Option<u32> {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        (IpAddr::V6(a), IpAddr::V6(b)) => Some((a.to_bits() ^ b.to_bits()).leading_zeros()),
        _ => None,
    }
}
