//! Gathers what a restore or a recovery must know beyond the usual facts.

use std::sync::Arc;

use futures::future::join_all;

use super::{Error, Exit, Session};
use crate::facts::{Facts, Offered, Provenance, Remains};
use crate::plan::Request;
use crate::snapshot::{self, Found, Label, Opener, SnapshotFile, Verified};
use crate::spec::KINDS;
use crate::state::{Disk, SiteState};

/// Finds a snapshot and reads all of it.
pub(super) async fn verified(
    text: &str,
    request: &Request,
    session: &Session,
    facts: &Facts,
) -> Result<(Arc<SnapshotFile>, Offered), Error> {
    let (spec, fleet) = (&session.spec, &session.fleet);
    let cluster = request.cluster.as_deref().unwrap_or(KINDS[0].name);
    let found = snapshot::locate(text, cluster, spec, fleet, facts).await;
    let Found { located, doubt } = found.map_err(|problem| Exit::Usage.because(problem))?;
    let opener = Opener::new(Some((spec, fleet)), request.identity.as_deref()).allowing_raw(request.raw_database);
    let Verified { file, sha256, digest, contents } =
        opener.verify(&located).await.map_err(|problem| Exit::Refused.because(problem))?;
    // The CA is needed only if no member has it, and then its absence is a refusal of its own.
    let (ca, unread) = opener.saved_ca(&located).await.map_or_else(|problem| (None, Some(problem)), |ca| (ca, None));
    let provenance = located.label.map(provenance);
    let warnings = doubt.into_iter().chain(unread).collect();
    let offered = Offered { name: located.name, size: file.size(), sha256, digest, contents, provenance, ca, warnings };
    Ok((file, offered))
}

pub(super) fn provenance(label: Label) -> Provenance {
    Provenance { cluster: label.cluster, installation: label.installation, created: label.created }
}

/// Reads the files of every member whose cluster has no quorum, or is in the middle of a recovery.
pub(super) async fn read_remains(session: &Session, site: &SiteState, facts: &mut Facts) {
    let stricken = site.clusters.iter().filter(|state| !state.has_member_list || state.records.rebuild.is_some());
    let members = stricken.flat_map(|state| &state.members).filter(|member| member.disk == Disk::Current);
    let read = members.map(async |member| {
        let remains = Remains::read(&session.fleet, &member.host.name, &member.storage()).await;
        ((member.kind.name, member.host.name.clone()), remains)
    });
    facts.disaster.remains = join_all(read).await.into_iter().collect();
}
