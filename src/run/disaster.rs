//! Gathers what a restore or a recovery must know beyond the usual facts.

use futures::future::join_all;

use super::{Error, Exit, Session};
use crate::facts::{Facts, Offered, Provenance, Remains};
use crate::snapshot::{self, Located};
use crate::state::{Disk, SiteState};

/// Finds a snapshot and reads all of it.
pub(super) async fn verified(
    text: &str,
    allows_raw: bool,
    session: &Session,
    facts: &Facts,
) -> Result<(Located, Offered), Error> {
    let (spec, fleet) = (&session.spec, &session.fleet);
    let located = snapshot::locate(text, spec, fleet, facts).await.map_err(|problem| Exit::Usage.because(problem))?;
    let verified =
        if allows_raw { located.verify_allowing_raw(spec, fleet).await } else { located.verify(spec, fleet).await };
    let verified = verified.map_err(|problem| Exit::Refused.because(problem))?;
    let provenance = located.label.clone().map(|label| Provenance {
        cluster: label.cluster,
        installation: label.installation,
        created: label.created,
    });
    let offered = Offered {
        name: located.name.clone(),
        size: verified.size,
        sha256: verified.sha256,
        revision: verified.revision,
        provenance,
        is_raw: verified.is_raw,
    };
    Ok((located, offered))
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
