//! Gathers what a restore or a recovery must know beyond the usual facts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;

use super::{Error, Exit, Session};
use crate::etcd::Id;
use crate::etcd::store::Contents;
use crate::host::record::Latest;
use crate::keyspace::encryption::Encryption;
use crate::kubernetes::encryption::configuration_path;
use crate::observe::{DataFiles, Facts, HostFacts, Offered, Provenance, Remains, outside, read_files};
use crate::plan::Request;
use crate::runtime::static_pod::ApiServer;
use crate::site::{ClusterState, Disk, Site};
use crate::snapshot::{self, Found, Label, Opener, SnapshotFile, Verified, Wanted};
use crate::spec::{Host, KINDS};

/// Finds a snapshot and reads all of it.
pub(super) async fn verified(
    wanted: &Wanted,
    request: &Request,
    session: &Session,
    facts: &Facts,
) -> Result<(Arc<SnapshotFile>, Offered), Error> {
    let (spec, fleet) = (&session.spec, &session.fleet);
    let cluster = request.cluster.as_deref().unwrap_or(KINDS[0].name);
    let found = super::latest::locate(wanted, cluster, Some(Latest::RESTORE), session, facts).await;
    let Found { located, doubt, .. } = found.map_err(|problem| Exit::Usage.because(problem))?;
    let opener = Opener::new(Some((spec, fleet)), request.identity.as_deref()).allowing_raw(request.raw_database);
    let read = async { opener.read(&located, opener.stored(&located).await?, Encryption::default()).await };
    let (Verified { file, sha256, digest, contents }, encryption) =
        read.await.map_err(|problem| Exit::Refused.because(problem))?;
    let present = present_contents(session, facts, cluster, contents.has_authentication).await;
    // The CA is needed only if no member has it, and then its absence is a refusal of its own.
    let (ca, unread) = opener.saved_ca(&located).await.map_or_else(|problem| (None, Some(problem)), |ca| (ca, None));
    let provenance = located.origin().map(provenance);
    let warnings = doubt.into_iter().chain(unread).collect();
    let judged =
        snapshot::copies::judge(Vec::from_iter(located.label.is_some().then_some(&located)).as_slice(), spec, fleet)
            .await;
    let origin = judged.into_iter().find_map(|judged| judged.info?.origin);
    let offered = Offered {
        name: located.name,
        size: file.size(),
        sha256,
        digest,
        contents,
        encryption: Arc::new(encryption),
        present,
        removed: removed_members(session, facts, cluster).await,
        provenance,
        ca,
        revoked: origin.map(|origin| origin.revoked),
        warnings,
    };
    Ok((file, offered))
}

/// No call of etcd's says whether a user's password has changed. Only its database does.
async fn present_contents(session: &Session, facts: &Facts, cluster: &str, had_users: bool) -> Option<Contents> {
    let site = Site::observed(&session.spec, facts);
    let state = site.clusters.iter().find(|state| state.kind.name == cluster && state.has_member_list)?;
    let host = &state.readable().first().copied()?.host.name;
    if !had_users {
        let has_authentication = session.fleet.client(state.kind, host).await.ok()?.auth_enabled().await.ok()?;
        return Some(Contents { has_authentication, ..Contents::default() });
    }
    let read = snapshot::read_live(&session.fleet, state.kind, host, ()).await;
    read.ok().map(|(verified, ())| verified.contents)
}

/// No call of etcd's lists them. A read of a database that takes writes may fail, so each member is tried.
async fn removed_members(session: &Session, facts: &Facts, cluster: &str) -> Vec<Id> {
    let site = Site::observed(&session.spec, facts);
    let members = site.clusters.iter().filter(|state| state.kind.name == cluster).flat_map(|state| &state.members);
    for member in members.filter(|member| member.disk == Disk::Current) {
        let files = DataFiles { fleet: &session.fleet, host: &member.host.name, storage: &member.storage() };
        if let Some(removed) = files.removed_members().await {
            return removed;
        }
    }
    Vec::new()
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

/// Adds the snapshot to the facts, with the client hosts that still reach the cluster which it was taken from, and the
/// keys with which the API servers would have to read it.
pub(super) async fn offer(session: &Session, offered: &Offered, facts: &mut Facts) {
    let client_urls: Vec<String> = offered.contents.peers.iter().flat_map(|peer| peer.client_urls.clone()).collect();
    let in_use = outside::hosts_in_use(&session.fleet, &session.spec, facts, &client_urls).await;
    facts.outside.in_use.extend(in_use);
    if offered.encryption.samples().next().is_some() {
        let wanted =
            |_: &Host, seen: &HostFacts| ApiServer::manifest(seen).iter().filter_map(configuration_path).collect();
        read_files(&session.fleet, &session.spec, facts, wanted).await;
    }
    facts.disaster.snapshot = Some(offered.clone());
}

/// The peer URLs that accept a connection, of the members that etcdform could not stop.
pub(super) async fn listening(session: &Session, site: &Site, only: Option<&str>) -> BTreeSet<String> {
    let clusters = site.clusters.iter().filter(|state| only.is_none_or(|only| only == state.kind.name));
    let urls = clusters.flat_map(ClusterState::absent_members).flat_map(|absent| absent.peer_urls);
    outside::listening(&session.fleet, &session.spec, urls.collect()).await
}
