//! Gathers what a restore or a recovery must know beyond the usual facts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;

use super::{Error, Exit, Session};
use crate::host::record::Latest;
use crate::observe::{Facts, Offered, Provenance, Remains, outside};
use crate::plan::Request;
use crate::site::{ClusterState, Disk, Site};
use crate::snapshot::{Found, Label, Opener, SnapshotFile, Verified};
use crate::spec::KINDS;

/// Finds a snapshot and reads all of it.
pub(super) async fn verified(
    text: &str,
    request: &Request,
    session: &Session,
    facts: &Facts,
) -> Result<(Arc<SnapshotFile>, Offered), Error> {
    let (spec, fleet) = (&session.spec, &session.fleet);
    let cluster = request.cluster.as_deref().unwrap_or(KINDS[0].name);
    let found = super::latest::locate(text, cluster, Some(Latest::RESTORE), session, facts).await;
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
pub(super) async fn remains(
    session: &Session,
    site: &Site,
) -> BTreeMap<(&'static str, String), Result<Remains, String>> {
    let stricken = site.clusters.iter().filter(|state| !state.has_member_list || state.records.rebuild.is_some());
    let members = stricken.flat_map(|state| &state.members).filter(|member| member.disk == Disk::Current);
    let read = members.map(async |member| {
        let remains = Remains::read(&session.fleet, &member.host.name, &member.storage()).await;
        ((member.kind.name, member.host.name.clone()), remains)
    });
    join_all(read).await.into_iter().collect()
}

/// Adds the snapshot to the facts, with the client hosts that still reach the cluster which it was taken from.
pub(super) async fn offer(session: &Session, offered: &Offered, facts: &mut Facts) {
    let in_use = outside::hosts_in_use(&session.fleet, &session.spec, facts, &offered.contents.client_urls).await;
    facts.outside.in_use.extend(in_use);
    facts.disaster.snapshot = Some(offered.clone());
}

/// The peer URLs that accept a connection, of the members that etcdform could not stop.
pub(super) async fn listening(session: &Session, site: &Site, only: Option<&str>) -> BTreeSet<String> {
    let clusters = site.clusters.iter().filter(|state| only.is_none_or(|only| only == state.kind.name));
    let urls = clusters.flat_map(ClusterState::absent_members).flat_map(|absent| absent.peer_urls);
    outside::listening(&session.fleet, &session.spec, urls.collect()).await
}
