//! Calls a CA rotation off: every leaf goes back to the old CA, and the new one is dropped.
//!
//! No client has to be waited for. Either no leaf is from the new CA yet, or the old one vouches for it.

use std::sync::Arc;

use super::ca_rotation::held_by;
use super::leaves::Renewal;
use super::rotation::restart_for_trust;
use super::trust::{self, Trust};
use super::{check_served, install, require_managed};
use crate::diagnostic::Diagnostic;
use crate::host::record::{Operation, Rotation, RotationStage};
use crate::pki::Certificate;
use crate::plan::actions::clients;
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::spec::Host;

pub struct WayBack {
    rotation: Rotation,
    trust: Trust,
    /// Some host has a leaf from the new CA.
    has_moved_leaves: bool,
}

/// It needs nothing of the new CA's, which may have left `etcd_ca_dir` again.
pub fn require_way_back(draft: &Draft<'_>, rotation: &Rotation) -> Result<WayBack, Refusal> {
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    let too_late = |why: &str| {
        Reason::TooLate
            .refuse("it is too late to call off the rotation of the CA")
            .detail(why)
            .detail("if the new CA is the wrong one, rotate once more afterwards")
            .hint("finish it with `etcdform certs rotate --ca`")
    };
    rotation.why_too_late().map_or(Ok(()), |why| Err(too_late(why)))?;
    require_managed(draft)?;
    // Without a bridge, a member that is away may have recorded a stage from which there is no way back.
    let is_needed = |host: &&Host| draft.hosts.contains_key(&host.name) || host.is_member && rotation.chain.is_empty();
    draft.require_hosts(spec.hosts.iter().filter(is_needed), "calling off the rotation of the CA")?;
    draft.live_clusters()?;

    let is_old = |ca: &Certificate| match ca.fingerprint() {
        own if rotation.from.is_empty() => own != rotation.to && !draft.site.retired_cas.contains(&own),
        own => rotation.from.contains(&own),
    };
    let (old, mut new): (Vec<_>, Vec<_>) = held_by(draft, spec.members()).into_iter().partition(is_old);
    if old.is_empty() {
        return Err(too_late("no member has the old CA any more"));
    }
    let bridge = Certificate::parse_all(&rotation.chain);
    // It has the new CA's name and key, and is still there once every ca.pem is without that CA.
    new.extend(bridge.first().cloned());
    let signer = facts.authority(spec, &old).filter(|old| !old.certificate.has_expired(facts.now));
    let signer = signer.map(|mut signer| {
        // The cross-certificates of earlier rotations follow this one's.
        if let Some((_, earlier)) = bridge.split_first().filter(|(own, _)| own.is_signed_by(&signer.certificate)) {
            signer.chain = earlier.to_vec();
        }
        Arc::new(trust::with_chain_in_use(draft, signer))
    });
    let has_moved_leaf = |host: &Host| {
        let files = host.roles().map(|role| host.layout.leaf(role, &host.name).certificate);
        let mut leaves = files.filter_map(|path| draft.hosts.get(&host.name)?.certificates(&path).into_iter().next());
        leaves.any(|leaf| new.iter().any(|ca| leaf.is_signed_by(ca)))
    };
    let has_moved_leaves = spec.hosts.iter().any(has_moved_leaf);
    if has_moved_leaves && signer.is_none() {
        trust::local_authority(draft.given)?;
        return Err(too_late("some hosts have certificates from the new CA, and the old one cannot issue any")
            .detail("it could with its key as ca-previous-key.pem in etcd_ca_dir, unless it has expired"));
    }
    let known = old.iter().chain(&new).map(Certificate::fingerprint).chain([rotation.to.clone()]);
    let trust = Trust {
        known: known.chain(draft.site.retired_cas.iter().cloned()).collect(),
        issuers: old.clone(),
        bundle: old,
        outgoing: new,
        enforces_bundle: true,
        signer,
        shares_key: false,
        is_already_trusted: true,
    };
    Ok(WayBack { rotation: rotation.clone(), trust, has_moved_leaves })
}

impl WayBack {
    pub fn take(self, draft: &mut Draft<'_>) -> Result<(), Refusal> {
        let (spec, facts) = (draft.given.spec, draft.given.facts);
        draft.note(Diagnostic::new("the rotation of the CA is called off, and the hosts keep the old CA"));
        // Whoever goes on with the rotation after all must not count on the clients trusting the new CA.
        if self.rotation.stage == RotationStage::AwaitingTrust {
            let earlier = Operation::RotateCa(Rotation { stage: RotationStage::Trusting, ..self.rotation.clone() });
            for host in spec.members() {
                draft.edit(&host.name, |files| {
                    files.amend_record("the rotation goes back", |record| record.operation = Some(earlier.clone()));
                });
            }
            draft.flush();
        }
        install(draft, &self.trust, Renewal::Postponed)?;
        if self.has_moved_leaves {
            check_served(draft, &self.trust)?;
        }
        restart_for_trust(draft, "to drop the new CA")?;
        clients::reload(draft)?;
        if facts.local_ca.as_ref().is_some_and(|local| local.certificate.fingerprint() == self.rotation.to) {
            let warning =
                Diagnostic::new("etcd_ca_dir still holds the new CA, with which `etcdform apply` refuses to run");
            draft.warn(warning.hint("put the old CA back there, or unset etcd_ca_dir if the members have its key"));
        }
        if spec.hosts.iter().all(|host| draft.hosts.contains_key(&host.name)) {
            draft.site.operation = None;
            forget_rotation(draft);
        } else {
            let problem = Diagnostic::new("the rotation stays on record, since not every host could be taken back");
            draft.leave_undone(problem.hint("run `etcdform abort` again once they answer, or have left the inventory"));
        }
        Ok(())
    }
}

/// For a site without a rotation. The new key goes last, since a rotation that is on record can need it.
pub fn forget_rotation(draft: &mut Draft<'_>) {
    let members = draft.given.spec.members();
    let hosts: Vec<&Host> =
        members.filter(|host| draft.allows(&host.name) && !draft.site.is_foreign(&host.name)).collect();
    // A member that is away may be the only one to have recorded the beginning.
    if !hosts.iter().all(|host| draft.hosts.contains_key(&host.name)) {
        return;
    }
    draft.flush();
    for host in &hosts {
        draft.edit(&host.name, |files| {
            if files.facts.record.as_ref().is_some_and(|own| matches!(own.operation, Some(Operation::RotateCa(_)))) {
                files.amend_record("no rotation is under way", |record| record.operation = None);
            }
        });
    }
    draft.flush();
    for host in hosts {
        let pair = host.layout.next_ca();
        draft.edit(&host.name, |files| {
            [&pair.key, &pair.certificate].into_iter().for_each(|path| files.delete(path, "no rotation is under way"));
        });
    }
    draft.flush();
}
