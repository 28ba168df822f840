//! `certs rotate --ca`: bridge the two CAs, move every leaf, then drop the old CA.
//!
//! With the old key at hand the bridge is a cross-certificate, which clients accept without a restart.
//! Without it, every member and client must first be made to trust both.

use std::sync::Arc;

use super::leaves::Renewal;
use super::trust::{self, Trust};
use super::{check_served, copies, install, require_managed};
use crate::diagnostic::Diagnostic;
use crate::host::edit::{Content, Permissions};
use crate::host::record::{Operation, Rotation, RotationStage};
use crate::pki::{self, Authority, Certificate};
use crate::plan::actions::roll::{self, Turn};
use crate::plan::actions::{clients, configure};
use crate::plan::draft::Draft;
use crate::plan::survey::Survey;
use crate::plan::{Ending, Given, Reason, Refusal};
use crate::secret::Secret;
use crate::spec::{Host, KINDS};
use crate::units::list;

/// A rotation: where it comes from, where it goes, and how far it is.
pub struct Course {
    old: Vec<Certificate>,
    new: Vec<Certificate>,
    next: Arc<Authority>,
    key_is_local: bool,
    rotation: Rotation,
    retired: Vec<String>,
}

pub fn rotate_ca(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    require_ready(draft)?;
    let mut course = match draft.survey.operation.clone() {
        Some(Operation::RotateCa(rotation)) => Course::resume(draft, &rotation)?,
        _ if was_finished_by_this_run(draft) => return clients::reload(draft),
        _ => Course::begin(draft)?,
    };
    let resumed_at = course.rotation.stage;
    let vouched = draft.given.request.clients_reloaded;
    if course.rotation.stage < RotationStage::Dropping {
        copies::require_no_unknown_links(draft)?;
    }
    course.record(draft, course.rotation.stage);

    if course.rotation.stage < RotationStage::Reissuing {
        if !course.is_cross_signed() {
            install(draft, &Trust { signer: None, ..course.trusting_both() }, Renewal::AsNeeded)?;
            restart_for_trust(draft, "to trust both CAs")?;
            course.record(draft, RotationStage::AwaitingTrust);
            if !clients_follow(draft, vouched, "the new ca.pem, which holds both CAs")? {
                return Ok(());
            }
        }
        course.record(draft, RotationStage::Reissuing);
    }
    if course.rotation.stage == RotationStage::Reissuing {
        let trust = Trust { issuers: vec![course.next.certificate.clone()], ..course.trusting_both() };
        install(draft, &trust, Renewal::NewKeys)?;
        check_served(draft, &trust)?;
        // Word that clients have reloaded answers one pause, and cannot also cover files that are written after it.
        if !clients_follow(
            draft,
            vouched && resumed_at != RotationStage::AwaitingTrust,
            "their new certificate and key",
        )? {
            return Ok(());
        }
        course.record(draft, RotationStage::Dropping);
    }
    install(draft, &course.trusting_new(), Renewal::NewKeys)?;
    restart_for_trust(draft, "to drop the old CA")?;
    clients::reload(draft)?;
    course.finish(draft);
    Ok(())
}

fn require_ready(draft: &Draft<'_>) -> Result<(), Refusal> {
    let spec = draft.given.spec;
    require_managed(draft)?;
    draft.require_no_operation(|operation| matches!(operation, Operation::RotateCa(_)))?;
    if draft.given.request.cluster.is_some() {
        return Err(Reason::Usage
            .refuse("the clusters share one CA, so it cannot be rotated for one of them")
            .hint("leave out --cluster"));
    }
    draft.require_hosts(&spec.hosts, "rotating the CA")?;
    let views = draft.live_clusters()?;
    // A member that etcdform does not restart would go on trusting only the old CA.
    for (host, kind) in draft.hosts.iter().flat_map(|host| KINDS.iter().map(move |kind| (host, kind))) {
        let seat = views.iter().find(|view| view.kind == kind).and_then(|view| view.seat(host.0));
        if host.1.service(kind).process.is_some_and(|process| process.started_with.is_none() || seat.is_none()) {
            return Err(Reason::Unfinished
                .refuse(format!("{} runs on {} outside etcdform's care", kind.name, host.0))
                .hint("have the inventory manage it, and run `etcdform apply` first"));
        }
    }
    match views.iter().flat_map(|view| view.strays.iter().map(move |stray| (view, stray))).next() {
        Some((view, stray)) => Err(Reason::Unfinished
            .refuse(format!("{} is a member of {} but is not in the inventory", stray.label(), view.kind.name))
            .hint("add it, or run `etcdform apply --prune`")),
        None => Ok(()),
    }
}

/// After a lost link the run plans again, and must not begin a second rotation.
fn was_finished_by_this_run(draft: &Draft<'_>) -> bool {
    let Given { spec, baseline, seed, .. } = draft.given;
    let before = Survey::new(spec, baseline, &seed.nonce, false);
    before.operation.is_some() || before.retired_cas != draft.survey.retired_cas
}

fn restart_for_trust(draft: &mut Draft<'_>, why: &str) -> Result<(), Refusal> {
    for view in draft.live_clusters()? {
        let mut seats = roll::candidates(draft, &view);
        seats.retain(|seat| {
            draft.hosts.get(&seat.host.name).is_some_and(|facts| {
                facts.service(view.kind).process.is_none() || configure::trusts_outdated_ca(seat, facts)
            })
        });
        roll::roll(
            draft,
            &view,
            seats.into_iter().map(|seat| Turn { seat, why: why.to_owned(), files: None }).collect(),
        )?;
    }
    Ok(())
}

/// Reloads the clients that have a command for it. Returns false, and pauses, if a person must see to the rest.
fn clients_follow(draft: &mut Draft<'_>, vouched: bool, what: &str) -> Result<bool, Refusal> {
    clients::reload(draft)?;
    let manual: Vec<&Host> =
        draft.given.spec.hosts.iter().filter(|host| host.is_client && host.client_reload_command.is_none()).collect();
    if manual.is_empty() || vouched {
        return Ok(true);
    }
    let pause = Diagnostic::new(format!("the CA rotation waits until etcd's clients use {what}"))
        .detail(format!(
            "on {}, restart or reload every program that talks to etcd",
            list(manual.iter().map(|host| &host.name))
        ))
        .detail("kube-apiserver picks up a new certificate and key by itself, but reads ca.pem only when it starts")
        .detail("issue again any certificate that came from `etcdform certs issue`")
        .hint("then run `etcdform certs rotate --ca --clients-reloaded`");
    draft.plan.ending = Ending::Paused(Box::new(pause));
    Ok(false)
}

impl Course {
    fn begin(draft: &mut Draft<'_>) -> Result<Self, Refusal> {
        let (spec, facts, now) = (draft.given.spec, draft.given.facts, draft.given.facts.now);
        let failed = |problem| Reason::Certificates.because(problem);
        let old = trust::agreed(draft)?.unwrap_or_default();
        let (next, new) = match &facts.local_ca {
            Some(local) if old.contains(&local.authority.certificate) => {
                return Err(Reason::Usage
                    .refuse("the hosts already trust the CA in etcd_ca_dir")
                    .hint("rename its ca-key.pem to ca-previous-key.pem, put the new ca.pem and ca-key.pem there, and run this again"));
            }
            Some(local) => (local.authority.clone(), local.certificates.clone()),
            None => {
                draft.given.seed.spare_ca(spec, facts).map(|ca| (ca.clone(), vec![ca.certificate])).map_err(failed)?
            }
        };
        let signer = facts.authority(spec, &old).map(|signer| trust::with_chain_in_use(draft, signer));
        let is_dead = signer
            .as_ref()
            .map_or(old.iter().all(|ca| ca.has_expired(now)), |signer| signer.certificate.has_expired(now));
        if is_dead && !draft.given.request.allow_downtime {
            return Err(Reason::Quorum
                .refuse("the old CA has expired or is gone, so nothing can bridge it to a new one")
                .detail("every member must restart at once, and then every client")
                .hint("pass --allow-downtime to go ahead"));
        }
        if is_dead {
            draft.note(Diagnostic::new("clients must be restarted afterwards, to read the new ca.pem"));
        }
        let chain = signer
            .filter(|signer| signer.can_vouch(now))
            .map(|signer| signer.vouch_for(&next, now))
            .transpose()
            .map_err(failed)?;
        let stage = if is_dead { RotationStage::Dropping } else { RotationStage::Trusting };
        let rotation =
            Rotation { to: next.certificate.fingerprint(), chain: pki::bundle(&chain.unwrap_or_default()), stage };
        Ok(Self::new(draft, rotation, next, new))
    }

    pub fn resume(draft: &Draft<'_>, rotation: &Rotation) -> Result<Self, Refusal> {
        let local =
            draft.given.facts.local_ca.iter().map(|local| (local.authority.clone(), local.certificates.clone()));
        let pairs =
            draft.given.spec.members().flat_map(|host| [(host, host.layout.next_ca()), (host, host.layout.ca())]);
        let staged = pairs.filter_map(|(host, pair)| {
            let facts = draft.hosts.get(&host.name)?;
            let next = Authority::find(&facts.certificates(&pair.certificate), &facts.key(&pair.key)?)?;
            Some((next.clone(), vec![next.certificate]))
        });
        let (next, new) =
            local.chain(staged).find(|(next, _)| next.certificate.fingerprint() == rotation.to).ok_or_else(|| {
                Reason::Certificates
                    .refuse("a CA rotation is under way, but the new CA's key is not at hand")
                    .hint(format!("set etcd_ca_dir to the folder with the CA whose SHA-256 is {}", rotation.to))
            })?;
        Ok(Self::new(draft, rotation.clone(), next, new))
    }

    fn new(draft: &Draft<'_>, rotation: Rotation, mut next: Authority, new: Vec<Certificate>) -> Self {
        let mut old: Vec<Certificate> = Vec::new();
        for host in &draft.given.spec.hosts {
            for ca in draft
                .hosts
                .get(&host.name)
                .map(|facts| facts.certificates(&host.layout.ca().certificate))
                .unwrap_or_default()
            {
                if !old.contains(&ca) && !new.contains(&ca) {
                    old.push(ca);
                }
            }
        }
        next.chain.splice(0..0, Certificate::parse_all(&rotation.chain));
        let key_is_local =
            draft.given.facts.local_ca.as_ref().is_some_and(|local| local.authority.certificate == next.certificate);
        let retired =
            old.iter().map(Certificate::fingerprint).chain(draft.survey.retired_cas.iter().cloned()).collect();
        Self { old, new, next: Arc::new(next), key_is_local, rotation, retired }
    }

    fn is_cross_signed(&self) -> bool {
        !self.rotation.chain.is_empty()
    }

    fn trusting_new(&self) -> Trust {
        Trust {
            bundle: self.new.clone(),
            enforces_bundle: true,
            signer: Some(self.next.clone()),
            shares_key: !self.key_is_local,
            issuers: vec![self.next.certificate.clone()],
            known: self.new.iter().map(Certificate::fingerprint).chain(self.retired.iter().cloned()).collect(),
            is_already_trusted: false,
        }
    }

    fn trusting_both(&self) -> Trust {
        let both: Vec<Certificate> = self.old.iter().chain(&self.new).cloned().collect();
        Trust {
            bundle: both.clone(),
            issuers: both,
            shares_key: false,
            is_already_trusted: true,
            ..self.trusting_new()
        }
    }

    /// What `apply` may do between two runs of the rotation: fill gaps, and move nothing along.
    pub fn meanwhile(&self) -> Trust {
        let can_sign = self.is_cross_signed() || self.rotation.stage >= RotationStage::Reissuing;
        Trust { enforces_bundle: false, signer: can_sign.then(|| self.next.clone()), ..self.trusting_both() }
    }

    /// The new key is on every member before any member's record names it.
    fn record(&mut self, draft: &mut Draft<'_>, stage: RotationStage) {
        self.rotation.stage = stage;
        draft.flush();
        for host in draft.given.spec.members().filter(|_| !self.key_is_local) {
            let pair = host.layout.next_ca();
            draft.edit(&host.name, |files| {
                files.dir_if_missing(&host.layout.cert_dir);
                files.file(&pair.key, Content::Generated(self.next.key.pem()), Permissions::root(0o600));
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

    fn finish(&self, draft: &mut Draft<'_>) {
        for host in draft.given.spec.hosts.iter() {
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
                    record.retired_cas.extend(self.retired.iter().cloned());
                });
            });
        }
    }
}
