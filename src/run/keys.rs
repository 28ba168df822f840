//! Gathers what `keys restore` must know: the keys as they were, and as they are.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};

use super::{Error, Exit, Session};
use crate::diagnostic::Diagnostic;
use crate::etcd::{self, Stored};
use crate::keyspace::{Collector, Relatives};
use crate::kubernetes::object;
use crate::kubernetes::registry::{NAMESPACES, ObjectKey};
use crate::observe::{Facts, OfferedKeys};
use crate::plan::{KeysRequest, Request};
use crate::site::{MemberState, Site};
use crate::snapshot::{self, Found, Opener};

const READS_AT_ONCE: usize = 32;

pub(super) async fn offered(
    keys: &KeysRequest,
    request: &Request,
    session: &Session,
    facts: &Facts,
) -> Result<OfferedKeys, Error> {
    let (spec, fleet, refused) = (&session.spec, &session.fleet, |problem| Exit::Refused.because(problem));
    let site = Site::observed(spec, facts);
    let member = reader(&site, request)?;
    let (kind, host, collector) = (member.kind, &member.host.name, Collector::new(&keys.selection, true));
    let (source, label, doubt, read) = match &keys.from {
        None => (
            format!("the history of {}", kind.name),
            None,
            None,
            snapshot::read_live(fleet, kind, host, collector).await,
        ),
        Some(text) => {
            let found = super::latest::locate(text, kind.name, Some(&keys.job()), session, facts).await;
            let Found { located, doubt, .. } = found.map_err(|problem| Exit::Usage.because(problem))?;
            let opener = Opener::new(Some((spec, fleet)), request.identity.as_deref());
            let read = async { opener.read(&located, opener.stored(&located).await?, collector).await }.await;
            (located.name, located.label, doubt, read)
        }
    };
    let (verified, collector) = read.map_err(refused)?;
    let revision = collector.revision(&verified.contents, &source).map_err(refused)?;
    let (was_namespace_ending, revision_before_loss) =
        (collector.is_namespace_ending(), collector.revision_before_loss(&verified.contents));

    let registry = keys.selection.registry.trim_end_matches('/');
    let objects = collector.keys.keys().filter_map(|key| ObjectKey::parse(registry, key));
    let places = objects.flat_map(|key| {
        [key.namespace.map(|name| format!("{registry}/{NAMESPACES}/{name}")), key.definition(registry)]
    });
    // The events cluster holds no namespaces.
    let places: BTreeSet<String> = places.flatten().filter(|_| kind.api_resource.is_none()).collect();
    let wanted = collector.keys.keys().map(Vec::as_slice).chain(places.iter().map(String::as_bytes));
    let mut live = read_live(session, member, wanted).await?.into_iter();
    let (mut relatives, were_ending) = (Relatives::of(registry, &collector.keys), collector.ending_namespaces());
    let keys: BTreeMap<_, _> =
        collector.keys.into_iter().map(|(key, held)| (key, (held, live.next().flatten()))).collect();
    let needed: BTreeMap<_, _> = places.into_iter().zip(live).collect();
    // Only its history shows whether an encrypted namespace is being deleted.
    if relatives.are_wanted() || needed.values().flatten().any(|place| object::is_encrypted(&place.value.0)) {
        (_, relatives) = snapshot::read_live(fleet, kind, host, relatives).await.map_err(refused)?;
    }
    Ok(OfferedKeys {
        source,
        revision,
        provenance: label.map(super::disaster::provenance),
        keys,
        was_namespace_ending,
        revision_before_loss,
        needed,
        were_ending,
        are_ending: relatives.ending_namespaces(),
        relatives: relatives.found,
        is_partly_back: false,
        warnings: doubt.into_iter().collect(),
    })
}

/// The live keys stay as the preview saw them, so that no later write is replaced unseen. Only those that are back
/// already, and the namespaces and definitions, are brought up to date.
pub(super) async fn refreshed(
    first: &OfferedKeys,
    request: &Request,
    session: &Session,
    facts: &Facts,
) -> Result<OfferedKeys, Error> {
    let (site, mut offered) = (Site::observed(&session.spec, facts), first.clone());
    let wanted = first.keys.keys().map(Vec::as_slice).chain(first.needed.keys().map(String::as_bytes));
    let mut now = read_live(session, reader(&site, request)?, wanted).await?.into_iter();
    for ((held, live), now) in offered.keys.values_mut().zip(&mut now) {
        let is_back = |live: &Option<Stored>| live.as_ref().is_some_and(|live| live.value == held.value);
        if is_back(&now) && !is_back(live) {
            (*live, offered.is_partly_back) = (now, true);
        }
    }
    offered.needed.values_mut().zip(now).for_each(|(live, now)| *live = now);
    Ok(offered)
}

fn reader<'s>(site: &'s Site, request: &Request) -> Result<&'s MemberState, Error> {
    let state = site.clusters.iter().find(|state| Some(state.kind.name) == request.cluster.as_deref());
    state.and_then(|state| state.readable().into_iter().next()).ok_or_else(|| {
        let problem = Diagnostic::new("no member of the cluster answers, so no key can be put back");
        Exit::Refused.because(problem.hint("see `etcdform status`"))
    })
}

async fn read_live(
    session: &Session,
    member: &MemberState,
    keys: impl Iterator<Item = &[u8]>,
) -> Result<Vec<Option<Stored>>, Error> {
    let host = &member.host.name;
    let read = async {
        let client = session.fleet.client(member.kind, host).await?;
        stream::iter(keys).map(|key| client.get(key)).buffered(READS_AT_ONCE).try_collect().await
    };
    read.await.map_err(|error: etcd::Error| {
        let problem = Diagnostic::new(format!("cannot read the keys from {host}: {error}"));
        Exit::Refused.because(problem.hint("see `etcdform status`"))
    })
}
