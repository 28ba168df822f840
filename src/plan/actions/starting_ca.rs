//! The CA with which a restore starts over when no member has one: `etcd_ca_dir`'s, the backup's, or a new one.

use crate::diagnostic::Diagnostic;
use crate::observe::{Offered, SavedCa};
use crate::pki::{Authority, Certificate};
use crate::plan::Given;
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::site::ClusterState;

/// The one that came with the backup, with all that its file trusted. A copy of another cluster gets its own.
pub fn saved(given: Given<'_>) -> Option<(&[Certificate], &Authority)> {
    let SavedCa { certificates, authority } = given.facts.disaster.snapshot.as_ref()?.ca.as_ref()?;
    let is_wanted = !given.request.new_ca && !given.request.from_other_cluster && given.facts.local_ca.is_none();
    Some((
        &certificates[..],
        authority.as_ref().filter(|ca| is_wanted && !ca.certificate.has_expired(given.facts.now))?,
    ))
}

/// Whether no member has a CA. It refuses where clients would lose theirs unasked.
pub fn is_needed(draft: &mut Draft<'_>, offered: &Offered) -> Result<bool, Refusal> {
    let (spec, asked) = (draft.given.spec, draft.given.request.new_ca);
    let held_by = |members: bool| -> Vec<Vec<Certificate>> {
        let hosts = spec.hosts.iter().filter(|host| host.is_member == members && !draft.site.is_foreign(&host.name));
        hosts
            .filter_map(|host| Some(draft.hosts.get(&host.name)?.certificates(&host.layout.ca().certificate)))
            .collect()
    };
    let is_plain = !draft.site.clusters.iter().any(ClusterState::needs_certificates);
    if is_plain || !spec.certificates.managed || !held_by(true).concat().is_empty() {
        if asked {
            draft.note(Diagnostic::new("the hosts' CA is kept: --new-ca makes one only when no member has any"));
        }
        return Ok(false);
    }
    let (of_clients, local) = (held_by(false), draft.given.facts.local_ca.as_ref());
    let suits_clients = |ca: &Certificate| of_clients.iter().all(|held| held.is_empty() || held.contains(ca));
    if local.is_some_and(|local| suits_clients(&local.certificate)) {
        warn_if_revocations_are_lost(draft, offered);
        return Ok(true);
    }
    if let Some((_, ca)) = saved(draft.given).filter(|(_, ca)| suits_clients(&ca.certificate)) {
        let message = "the members get the CA that was saved with the backup, so clients' certificates stay valid";
        draft.note(Diagnostic::new(message).detail(ca.certificate.label()));
        warn_if_revocations_are_lost(draft, offered);
        return Ok(true);
    }
    if !asked {
        return Err(Reason::Certificates
            .refuse(format!("no member has the CA, and {}", why_not_saved(draft.given, offered)))
            .hint("set etcd_ca_dir to a copy of the old CA, or pass --new-ca and restart every client afterwards"));
    }
    let mut obsolete = of_clients.concat();
    obsolete.retain(|ca| local.is_none_or(|local| !local.certificates.contains(ca)));
    draft.site.retired_cas.extend(obsolete.iter().map(Certificate::fingerprint));
    draft.warn(
        Diagnostic::new("the members get a new CA, and client hosts new certificates")
            .hint("restart every API server and other client afterwards, since they read the CA only as they start"),
    );
    Ok(true)
}

fn warn_if_revocations_are_lost(draft: &mut Draft<'_>, offered: &Offered) {
    if offered.revoked.is_none() && draft.site.of_clients.is_empty() && draft.site.recorded.is_none() {
        let message = "no host and no backup says whether any certificate of this CA was revoked";
        draft.warn(
            Diagnostic::new(message).hint("if one was, run `etcdform certs revoke FILE` again, or replace the CA"),
        );
    }
}

fn why_not_saved(given: Given<'_>, offered: &Offered) -> &'static str {
    match offered.ca.as_ref().map(|saved| &saved.authority) {
        _ if given.facts.local_ca.is_some() => "not every client host trusts the one in etcd_ca_dir",
        None if given.request.identity.is_none() => "only an encrypted backup brings one along, with --identity",
        None => "none was saved with this snapshot",
        Some(_) if given.request.from_other_cluster => "the backup's is another cluster's",
        Some(None) => "the backup's lacks its key",
        Some(Some(ca)) if ca.certificate.has_expired(given.facts.now) => "the backup's has expired",
        Some(Some(_)) => "not every client host trusts the backup's",
    }
}
