//! Which CA the hosts trust, and which signs.

use std::collections::BTreeSet;
use std::sync::Arc;

use indexmap::IndexMap;

use super::ca_rotation::CaRotation;
use crate::host::paths::Role;
use crate::host::record::Operation;
use crate::observe::HostFacts;
use crate::pki::{self, Authority, Certificate};
use crate::plan::Given;
use crate::plan::actions::starting_ca;
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::secret::Secret;
use crate::site::{ClusterState, Disk, Lifecycle, TlsStage};
use crate::spec::Host;
use crate::units::list;

pub struct Trust {
    /// What `ca.pem` should hold.
    pub bundle: Vec<Certificate>,
    /// False while a rotation decides what each host's `ca.pem` holds. Only a missing one is then written.
    pub enforces_bundle: bool,
    pub signer: Option<Arc<Authority>>,
    /// Whether members keep the signer's key as `ca-key.pem`.
    pub shares_key: bool,
    /// The CAs whose leaves may stay.
    pub issuers: Vec<Certificate>,
    /// CAs that a rotation is dropping. Their word on a leaf's common name still counts.
    pub outgoing: Vec<Certificate>,
    /// Fingerprints of every CA that these hosts have had, to recognise copies of one.
    pub known: Vec<String>,
    /// Whether running members accept what the signer issues, without a restart.
    pub is_already_trusted: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NewCa {
    Never,
    IfBootstrapping,
    /// A restore found no CA on any member, and goes on without the hosts that it cannot reach.
    ForRestore,
}

/// Who reads a file of CAs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// It lets in whoever has a certificate under any of them.
    Member,
    /// Its file gets the CAs above the bundle's only if it has to be written anyway.
    ClientHost,
    /// One of `etcd_client_certificates`.
    Program,
}

impl Reader {
    pub fn on(host: &Host) -> Self {
        if host.is_member { Self::Member } else { Self::ClientHost }
    }
}

impl Trust {
    pub fn establish(draft: &Draft<'_>, new_ca: NewCa) -> Result<Self, Refusal> {
        let (spec, facts) = (draft.given.spec, draft.given.facts);
        if let Some(Operation::RotateCa(rotation)) = &draft.site.operation {
            return Ok(CaRotation::resume(draft, rotation)?.meanwhile());
        }
        let members_have_ca = spec
            .members()
            .any(|host| draft.hosts.get(&host.name).is_some_and(|facts| facts.has(&host.layout.ca().certificate)));
        let starts_afresh = new_ca == NewCa::ForRestore
            || new_ca == NewCa::IfBootstrapping && !members_have_ca && nothing_relies_on_a_ca(draft);
        let trusted = if starts_afresh { None } else { agreed(draft)? };
        let local = facts.local_ca.as_ref();
        let (bundle, signer) = match (trusted, local) {
            (Some(trusted), Some(local)) if !trusted.contains(&local.certificate) => {
                return Err(Reason::Certificates
                    .refuse("the CA in etcd_ca_dir is not the one that the hosts trust")
                    .detail(format!("etcd_ca_dir has {}", local.certificate.label()))
                    .details(trusted.iter().map(|ca| format!("the hosts have {}", ca.label())))
                    .hint("to move the hosts to it, run `etcdform certs rotate --ca`"));
            }
            (Some(trusted), _) => {
                let signer = facts.authority(spec, &trusted).or_else(|| planned_ca(draft, &trusted));
                (trusted, signer)
            }
            (None, Some(local)) if starts_afresh || signed_a_member(draft, &local.certificate) => {
                (local.for_members(), local.authority.clone().ok())
            }
            (None, None) if let Some((all, ca)) = starting_ca::saved(draft.given).filter(|_| starts_afresh) => {
                (all.to_vec(), Some(ca.clone()))
            }
            (None, None) if starts_afresh => {
                let needed = spec.members().filter(|host| !draft.given.request.lost.contains(&host.name));
                draft.require_hosts(needed, "making a CA")?;
                let ca =
                    draft.given.seed.spare_ca(spec, facts).map_err(|problem| Reason::Certificates.because(problem))?;
                (vec![ca.certificate.clone()], Some(ca))
            }
            (None, _) if !draft.site.clusters.iter().any(ClusterState::needs_certificates) => return Err(unencrypted()),
            (None, _) => {
                let recorded = draft.site.clusters.iter().flat_map(|state| state.records.members.keys());
                let unlisted: BTreeSet<_> =
                    recorded.filter(|host| spec.members().all(|listed| listed.name != **host)).collect();
                let may_have_it = |host| format!("{host} was a member and may have it: put it back in the inventory");
                return Err(Reason::Certificates
                    .refuse("no member has the CA")
                    .details(unlisted.into_iter().map(may_have_it))
                    .hint("a new cluster gets one from `etcdform apply`, an existing one from `etcdform certs rotate --ca --allow-downtime`"));
            }
        };
        Ok(Self {
            known: bundle.iter().map(Certificate::fingerprint).chain(draft.site.retired_cas.iter().cloned()).collect(),
            issuers: bundle.clone(),
            outgoing: Vec::new(),
            bundle,
            enforces_bundle: true,
            signer: signer.map(|signer| Arc::new(with_chain_in_use(draft, signer))),
            shares_key: local.is_none(),
            is_already_trusted: true,
        })
    }

    /// With the CAs above the bundle's, from `etcd_ca_dir` or among those `held`. OpenSSL insists on a root.
    pub fn with_superiors(&self, given: Given<'_>, held: &[Certificate]) -> Vec<Certificate> {
        let local = given.facts.local_ca.iter().flat_map(|local| &local.certificates);
        let known: Vec<Certificate> = local.chain(held).cloned().collect();
        let mut all = self.bundle.clone();
        for superior in self.bundle.iter().flat_map(|ca| ca.superiors(&known)) {
            all.extend((!all.contains(&superior)).then_some(superior));
        }
        all
    }

    /// A file that already holds the right certificates keeps its text, or its readers would restart for nothing.
    pub fn text_for(&self, given: Given<'_>, facts: &HostFacts, path: &str, reader: Reader) -> String {
        let held = facts.certificates(path);
        let wanted = if reader == Reader::Member { self.bundle.clone() } else { self.with_superiors(given, &held) };
        let needed = if reader == Reader::Program { &wanted } else { &self.bundle };
        let is_right = held.len() <= wanted.len()
            && held.iter().all(|ca| wanted.contains(ca))
            && needed.iter().all(|ca| held.contains(ca));
        let fits = !held.is_empty()
            && facts.pem(path).is_some_and(|pem| pem.has_only_certificates() && pem.certificates() == held)
            && (is_right || !self.enforces_bundle);
        facts.text(path).filter(|_| fits).map_or_else(|| pki::bundle(&wanted), str::to_owned)
    }

    /// Whether a leaf is genuine. A host could otherwise have any name signed by planting a certificate.
    pub fn recognises(&self, leaf: &Certificate) -> bool {
        self.bundle.iter().chain(&self.outgoing).any(|ca| leaf.is_signed_by(ca))
    }

    /// The CA whose key is at hand, even if it has not been read.
    pub fn signing_ca(&self, draft: &Draft<'_>) -> Option<&Certificate> {
        if let Some(signer) = &self.signer {
            return Some(&signer.certificate);
        }
        if let Some(local) = draft.given.facts.local_ca.as_ref().filter(|local| local.authority.is_err()) {
            return self.bundle.iter().find(|ca| **ca == local.certificate);
        }
        let has_key =
            |host: &Host| draft.hosts.get(&host.name).is_some_and(|own| own.has_unread_key(&host.layout.ca().key));
        if !draft.given.spec.members().any(has_key) {
            return None;
        }
        self.bundle.iter().find(|ca| signed_a_member(draft, ca))
    }

    /// The CA that can sign now, or what stands in the way and what to do about it.
    pub fn usable_signer<'d>(&self, draft: &Draft<'d>) -> Result<Arc<Authority>, (&'d str, &'d str)> {
        let closed = draft.given.facts.local_ca.as_ref().and_then(|local| local.authority.as_ref().err());
        match &self.signer {
            Some(signer) if signer.certificate.has_expired(draft.given.facts.now) => {
                Err(("the CA has expired", "run `etcdform certs rotate --ca --allow-downtime`"))
            }
            Some(signer) => Ok(signer.clone()),
            None if let Some(why) = closed => Err((&why.message, why.hint.as_deref().unwrap_or_default())),
            None if matches!(draft.site.operation, Some(Operation::RotateCa(_))) => {
                Err(("not everyone trusts the new CA yet", "first go on with `etcdform certs rotate --ca`"))
            }
            None => Err((
                "the CA's key is not at hand",
                "set etcd_ca_dir to a directory that has it, or run `etcdform certs rotate --ca`",
            )),
        }
    }

    pub fn key_for_members(&self) -> Option<Secret> {
        Some(self.signer.as_ref().filter(|_| self.shares_key)?.key()?.pem())
    }
}

/// What a client that is not in the inventory needs: a CA that signs for it, and the CAs to trust.
pub struct Issuer {
    pub authority: Arc<Authority>,
    pub trusted: Vec<Certificate>,
    /// A rotation under way will drop this CA.
    pub is_outgoing: bool,
}

pub fn issuer(given: Given<'_>) -> Result<Issuer, Refusal> {
    let draft = Draft::new(given);
    let trust = Trust::establish(&draft, NewCa::Never)?;
    let authority = trust.usable_signer(&draft).map_err(|(obstacle, hint)| {
        let hint = if given.spec.certificates.managed { hint } else { "with cert_management: none, ask your own CA" };
        Reason::Certificates.refuse(format!("nothing can be issued, since {obstacle}")).hint(hint)
    })?;
    let trusted = trust.with_superiors(given, &[]);
    Ok(Issuer { is_outgoing: trust.outgoing.contains(&authority.certificate), authority, trusted })
}

/// The CA of `etcd_ca_dir`, with what members are to trust of its `ca.pem`. It refuses while the keys there are encrypted.
pub fn local_authority(given: Given<'_>) -> Result<Option<(Authority, Vec<Certificate>)>, Refusal> {
    let Some(local) = &given.facts.local_ca else { return Ok(None) };
    let authority = local.authority.clone().map_err(|why| Reason::Certificates.because(why))?;
    Ok(Some((authority, local.for_members())))
}

/// Whether every cluster is still to be bootstrapped, or speaks only plain HTTP.
fn nothing_relies_on_a_ca(draft: &Draft<'_>) -> bool {
    draft.site.clusters.iter().all(|state| {
        let is_unborn = matches!(state.lifecycle, Lifecycle::Bootstrapping(_))
            && state.members.iter().all(|member| member.disk != Disk::Current);
        let mut stages = state.members.iter().filter_map(|member| member.running_tls).peekable();
        is_unborn || stages.peek().is_some() && stages.all(|stage| stage == TlsStage::NONE)
    })
}

pub fn unencrypted() -> Refusal {
    Reason::Certificates
        .refuse("the members speak plain HTTP, and have no CA")
        .hint("set etcd_peer_tls: true and etcd_client_tls: both, and run `etcdform apply`")
}

fn signed_a_member(draft: &Draft<'_>, ca: &Certificate) -> bool {
    draft.given.spec.members().any(|host| {
        let path = host.layout.leaf(Role::Member, &host.name).certificate;
        draft
            .hosts
            .get(&host.name)
            .is_some_and(|facts| facts.certificates(&path).iter().any(|leaf| leaf.is_signed_by(ca)))
    })
}

/// A CA that an earlier task of this same plan has made.
fn planned_ca(draft: &Draft<'_>, trusted: &[Certificate]) -> Option<Authority> {
    draft
        .given
        .spec
        .members()
        .find_map(|host| Authority::find(trusted, &draft.hosts.get(&host.name)?.key(&host.layout.ca().key)?))
}

/// The CAs that every member with a `ca.pem` has, apart from retired ones. One above the CA in `etcd_ca_dir` counts only
/// while it is in the `ca.pem` there.
pub fn agreed(draft: &Draft<'_>) -> Result<Option<Vec<Certificate>>, Refusal> {
    let mut holders: IndexMap<Vec<String>, (Vec<Certificate>, Vec<&str>)> = IndexMap::new();
    for host in draft.given.spec.members() {
        let Some(facts) = draft.hosts.get(&host.name) else { continue };
        let mut held = facts.certificates(&host.layout.ca().certificate);
        let missed_a_rotation = held.iter().any(|ca| draft.site.retired_cas.contains(&ca.fingerprint()));
        if held.is_empty() || missed_a_rotation {
            continue;
        }
        held.dedup();
        if let Some(local) = draft.given.facts.local_ca.as_ref().filter(|local| held.contains(&local.certificate)) {
            let superiors = local.certificate.superiors(&held);
            held.retain(|ca| !superiors.contains(ca) || local.certificates.iter().any(|kept| kept.has_key_of(ca)));
        }
        let mut fingerprints: Vec<String> = held.iter().map(Certificate::fingerprint).collect();
        fingerprints.sort();
        holders.entry(fingerprints).or_insert((held, Vec::new())).1.push(&host.name);
    }
    if holders.len() > 1 {
        let lines = holders
            .values()
            .map(|(held, hosts)| format!("{}: {}", list(hosts), list(held.iter().map(Certificate::label))));
        let is_among_others = draft.given.spec.members().any(|host| host.layout.pki.is_among_kubernetes_files());
        let files = if is_among_others { "etcd's ca.crt and ca.key" } else { "ca.pem and ca-key.pem" };
        let hint =
            format!("check the inventory; then move {files} away on the hosts that have the wrong one, and apply");
        return Err(Reason::Certificates.refuse("the hosts disagree about the CA").details(lines).hint(hint));
    }
    Ok(holders.into_values().next().map(|(held, _)| held))
}

/// Clients that were never restarted rely on the cross-certificates of earlier rotations, so new leaves keep them.
pub fn with_chain_in_use(draft: &Draft<'_>, mut signer: Authority) -> Authority {
    let files = draft.given.spec.members().filter_map(|host| {
        Some(
            draft
                .given
                .facts
                .hosts
                .get(&host.name)?
                .certificates(&host.layout.leaf(Role::Member, &host.name).certificate),
        )
    });
    for file in files {
        if let Some((leaf, chain)) = file.split_first()
            && chain.len() > signer.chain.len()
            && leaf.is_signed_by(&signer.certificate)
        {
            signer.chain = chain.to_vec();
        }
    }
    signer
}
