//! One CA rotation: where it comes from, where it goes, and how far it is.

use std::sync::Arc;

use super::trust::{self, Trust};
use crate::diagnostic::Diagnostic;
use crate::host::edit::{Content, Permissions};
use crate::host::paths::Role;
use crate::host::record::{Operation, Rotation, RotationStage};
use crate::pki::{self, Authority, Certificate};
use crate::plan::actions::api_servers;
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::secret::Secret;
use crate::site::veto::Disputed;
use crate::spec::Host;
use crate::units::rfc3339;

pub struct CaRotation {
    /// The CAs that are trusted until the last stage.
    old: Vec<Certificate>,
    /// `old`, and those whose dropping has begun.
    outgoing: Vec<Certificate>,
    new: Vec<Certificate>,
    previous: Option<Arc<Authority>>,
    next: Arc<Authority>,
    key_is_local: bool,
    rotation: Rotation,
    retired: Vec<String>,
}

impl CaRotation {
    pub fn begin(draft: &mut Draft<'_>) -> Result<Self, Refusal> {
        let (spec, facts, now) = (draft.given.spec, draft.given.facts, draft.given.facts.now);
        let old = trust::agreed(draft)?.unwrap_or_default();
        let (next, new) = successor(draft, &old)?;
        if old.is_empty() {
            // Whatever the client hosts still hold is obsolete, and is replaced only if it is known as such.
            let obsolete = held_by(draft, &spec.hosts).into_iter().filter(|ca| !new.contains(ca));
            draft.site.retired_cas.extend(obsolete.map(|ca| ca.fingerprint()));
        }
        let signer = facts.authority(spec, &old).map(|signer| trust::with_chain_in_use(draft, signer));
        let dead_end = dead_end(draft, &old, signer.as_ref());
        if let Some(why) = dead_end.filter(|_| !draft.given.request.allow_downtime) {
            return Err(Reason::Quorum
                .refuse(format!("{why}, so nothing can bridge it to a new one"))
                .detail("every member must restart at once, and then every client")
                .hint("pass --allow-downtime to go ahead"));
        }
        let chain = match signer {
            _ if dead_end.is_some() => Vec::new(),
            // A root that both CAs share is already a bridge.
            _ if next.certificate.leads_to(&next.chain, &old) && !next.chain.is_empty() => next.chain.clone(),
            Some(signer) if signer.can_vouch(now) => {
                signer.vouch_for(&next, now).map_err(|problem| Reason::Certificates.because(problem))?
            }
            _ => Vec::new(),
        };
        let stage = if dead_end.is_some() { RotationStage::Dropping } else { RotationStage::Trusting };
        let from = old.iter().map(Certificate::fingerprint).collect();
        let rotation = Rotation { to: next.certificate.fingerprint(), chain: pki::bundle(&chain), stage, from };
        if dead_end.is_some() {
            draft.note(Diagnostic::new("clients must be restarted afterwards, to read the new ca.pem"));
        }
        Ok(Self::new(draft, rotation, old, next, new))
    }

    pub fn resume(draft: &Draft<'_>, rotation: &Rotation) -> Result<Self, Refusal> {
        let spec = draft.given.spec;
        let local = trust::local_authority(draft.given)?.into_iter();
        let pairs = spec.members().flat_map(|host| [(host, host.layout.next_ca()), (host, host.layout.ca())]);
        let staged = pairs.filter_map(|(host, pair)| {
            let facts = draft.hosts.get(&host.name)?;
            let next = Authority::find(&facts.certificates(&pair.certificate), &facts.key(&pair.key)?)?;
            Some((next.clone(), vec![next.certificate]))
        });
        let (next, new) =
            local.chain(staged).find(|(next, _)| next.certificate.fingerprint() == rotation.to).ok_or_else(|| {
                Reason::Certificates
                    .refuse("a CA rotation is under way, but the new CA's key is not at hand")
                    .hint(format!("set etcd_ca_dir to the directory with the CA whose SHA-256 is {}", rotation.to))
            })?;
        // Only members count: a CA that turns up on a client host must not spread to them.
        let mut old = held_by(draft, spec.members());
        old.retain(|ca| !draft.site.retired_cas.contains(&ca.fingerprint()));
        Ok(Self::new(draft, rotation.clone(), old, next, new))
    }

    fn new(
        draft: &Draft<'_>,
        rotation: Rotation,
        mut old: Vec<Certificate>,
        mut next: Authority,
        new: Vec<Certificate>,
    ) -> Self {
        let (spec, facts) = (draft.given.spec, draft.given.facts);
        old.retain(|ca| !new.contains(ca));
        let mut outgoing = old.clone();
        if rotation.stage == RotationStage::Dropping {
            let held = held_by(draft, &spec.hosts).into_iter();
            outgoing.extend(held.filter(|ca| draft.site.retired_cas.contains(&ca.fingerprint())));
        }
        let mut bridge = Certificate::parse_all(&rotation.chain);
        bridge.retain(|link| !next.chain.contains(link));
        next.chain.splice(0..0, bridge);
        Self {
            previous: facts.authority(spec, &old).map(|signer| Arc::new(trust::with_chain_in_use(draft, signer))),
            key_is_local: facts.local_ca.as_ref().is_some_and(|local| local.certificate == next.certificate),
            retired: old.iter().map(Certificate::fingerprint).chain(draft.site.retired_cas.iter().cloned()).collect(),
            next: Arc::new(next),
            old,
            outgoing,
            new,
            rotation,
        }
    }

    pub fn stage(&self) -> RotationStage {
        self.rotation.stage
    }

    /// Whether those who trust only the old CA accept the new one's leaves.
    pub fn is_bridged(&self) -> bool {
        !self.rotation.chain.is_empty()
    }

    pub fn trusting_new(&self) -> Trust {
        Trust {
            bundle: self.new.clone(),
            enforces_bundle: true,
            signer: Some(self.next.clone()),
            shares_key: !self.key_is_local,
            issuers: vec![self.next.certificate.clone()],
            outgoing: self.outgoing.clone(),
            known: self.new.iter().map(Certificate::fingerprint).chain(self.retired.iter().cloned()).collect(),
            is_already_trusted: false,
        }
    }

    /// Both CAs are trusted, and every leaf moves to the new one.
    pub fn reissuing(&self) -> Trust {
        Trust {
            bundle: self.old.iter().chain(&self.new).cloned().collect(),
            shares_key: false,
            is_already_trusted: self.stage() < RotationStage::Dropping,
            ..self.trusting_new()
        }
    }

    /// Both CAs are handed out, but the new one may not sign until everyone trusts it.
    pub fn spreading_trust(&self) -> Trust {
        let both = self.reissuing();
        Trust { issuers: both.bundle.clone(), signer: self.previous.clone(), ..both }
    }

    /// What `apply` may do between two runs of the rotation: fill gaps, and move nothing along.
    pub fn meanwhile(&self) -> Trust {
        let mut trust = Trust { enforces_bundle: false, ..self.spreading_trust() };
        if self.is_bridged() || self.stage() >= RotationStage::Reissuing {
            trust.signer = Some(self.next.clone());
        }
        trust
    }

    pub fn new_ca(&self) -> &Certificate {
        &self.next.certificate
    }

    fn bridge(&self) -> Option<Certificate> {
        Certificate::parse_all(&self.rotation.chain).into_iter().next()
    }

    /// Whether the new CA stands above the old one, so that no client is shut out.
    pub fn keeps_old_leaves(&self) -> bool {
        self.outgoing.iter().any(|old| old.leads_to(&[], &self.new))
    }

    /// Says what the finished rotation leaves for a person to do.
    pub fn advise(&self, draft: &mut Draft<'_>) {
        if self.keeps_old_leaves() {
            let message = "the old CA's certificates stay valid, since the new CA has signed the old one";
            let hint = "to shut them out, rotate to a CA that has not";
            return draft.warn(Diagnostic::new(message).hint(hint));
        }
        let message = "certificates from the old CA stop working, including those from `etcdform certs issue`";
        draft.note(Diagnostic::new(message));
        if let Some(bridge) = self.bridge() {
            let until = rfc3339(bridge.not_after);
            let message = format!("a client that keeps running still trusts the old CA, and works until {until}");
            let hint = match api_servers::all_are_restarted_by_etcdform(draft) {
                true => "restart any client other than the API servers before then",
                false => "restart kube-apiserver and the like before then",
            };
            draft.note(Diagnostic::new(message).hint(hint));
        }
    }

    /// The new key is on every member before any member's record names it.
    pub fn record(&mut self, draft: &mut Draft<'_>, stage: RotationStage) {
        self.rotation.stage = stage;
        draft.flush();
        let shared_key = self.next.key().filter(|_| !self.key_is_local);
        for (host, key) in draft.given.spec.members().filter_map(|host| Some((host, shared_key?))) {
            let pair = host.layout.next_ca();
            draft.edit(&host.name, |files| {
                files.dir_if_missing(&host.layout.cert_dir);
                files.file(&pair.key, Content::Generated(key.pem()), Permissions::root(0o600));
                files.file(
                    &pair.certificate,
                    Content::Generated(Secret::new(pki::bundle(&self.new))),
                    Permissions::root(0o644),
                );
            });
        }
        draft.flush();
        for host in draft.given.spec.members() {
            draft.edit(&host.name, |files| {
                files.amend_record("how far the rotation is", |record| {
                    record.operation = Some(Operation::RotateCa(self.rotation.clone()));
                    record
                        .retired_cas
                        .extend(self.retired.iter().filter(|_| stage == RotationStage::Dropping).cloned());
                });
            });
        }
        draft.flush();
    }

    pub fn finish(&self, draft: &mut Draft<'_>) {
        let now = draft.given.facts.now;
        draft.site.operation = None;
        draft.site.retired_cas.extend(self.retired.iter().cloned());
        for host in &draft.given.spec.hosts {
            if draft.site.is_disputed(&host.name, Disputed::Ca) {
                continue;
            }
            let layout = &host.layout;
            draft.edit(&host.name, |files| {
                if files.facts.key(&layout.ca().key).is_some_and(|key| !self.next.certificate.matches(&key)) {
                    files.delete(&layout.ca().key, "it is the old CA's");
                }
                [layout.next_ca().key, layout.next_ca().certificate]
                    .iter()
                    .for_each(|path| files.delete(path, "the rotation is done"));
                files.amend_record("the rotation is done", |record| {
                    record.operation = None;
                    record.ca_rotated_at = host.is_member.then_some(now);
                    record.retired_cas.extend(self.retired.iter().cloned());
                });
            });
        }
    }
}

/// The CA to move to, and what `ca.pem` holds in the end.
fn successor(draft: &Draft<'_>, old: &[Certificate]) -> Result<(Authority, Vec<Certificate>), Refusal> {
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    let Some((local, certificates)) = trust::local_authority(draft.given)? else {
        let ca = draft.given.seed.spare_ca(spec, facts).map_err(|problem| Reason::Certificates.because(problem))?;
        return Ok((ca.clone(), vec![ca.certificate]));
    };
    if old.contains(&local.certificate) {
        return Err(Reason::Usage.refuse("the hosts already trust the CA in etcd_ca_dir").hint(
            "rename any ca-key.pem there to ca-previous-key.pem, put the new CA's files there, and run this again",
        ));
    }
    let unfit = |ca: &Certificate, why: &str| {
        Err(Reason::Usage.refuse(format!("{} in etcd_ca_dir {why}", ca.label())).hint("put a new CA there"))
    };
    if local.certificate.has_expired(facts.now) {
        return unfit(&local.certificate, "has expired");
    }
    match certificates.iter().find(|ca| draft.site.retired_cas.contains(&ca.fingerprint())) {
        Some(ca) => unfit(ca, "was dropped by an earlier rotation"),
        None => Ok((local, certificates)),
    }
}

/// Why the members cannot keep talking to each other through a rotation, if they cannot.
fn dead_end(draft: &Draft<'_>, old: &[Certificate], signer: Option<&Authority>) -> Option<&'static str> {
    let now = draft.given.facts.now;
    if let Some(signer) = signer {
        return signer.certificate.has_expired(now).then_some("the old CA has expired");
    }
    if old.iter().all(|ca| ca.has_expired(now)) {
        return Some("the old CA has expired or is gone");
    }
    let is_stuck = |host: &Host| {
        let facts = draft.hosts.get(&host.name);
        let held = facts.and_then(|facts| facts.credential(&host.layout.leaf(Role::Member, &host.name)));
        held.is_none_or(|held| held.leaf.has_expired(now))
    };
    let mut members = draft.site.clusters.iter().flat_map(|state| &state.members);
    members
        .any(|member| member.is_established() && is_stuck(&member.host))
        .then_some("a member has no valid certificate and the old CA's key is not at hand")
}

/// Every CA in these hosts' `ca.pem`, once.
pub fn held_by<'h>(draft: &Draft<'_>, hosts: impl IntoIterator<Item = &'h Host>) -> Vec<Certificate> {
    let mut held = Vec::new();
    for host in hosts {
        let Some(facts) = draft.hosts.get(&host.name) else { continue };
        for ca in facts.certificates(&host.layout.ca().certificate) {
            if !held.contains(&ca) {
                held.push(ca);
            }
        }
    }
    held
}
