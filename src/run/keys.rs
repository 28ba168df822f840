//! Gathers what `keys restore` must know: the keys as they were, and as they are.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};

use super::deletion::Search;
use super::{Error, Exit, Session};
use crate::diagnostic::Diagnostic;
use crate::etcd::{self, Stored};
use crate::keyspace::{Collector, Held, Relatives};
use crate::kubernetes::object;
use crate::kubernetes::registry::{NAMESPACES, ObjectKey};
use crate::observe::{Facts, OfferedKeys};
use crate::plan::{KeysRequest, Request};
use crate::site::{MemberState, Site};
use crate::snapshot::{self, Found, Located, Opener, Verified};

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
    let (kind, host) = (member.kind, &member.host.name);
    let (backup, doubt) = match &keys.from {
        None => (None, None),
        Some(wanted) => {
            let found = super::latest::locate(wanted, kind.name, Some(&keys.job()), session, facts).await;
            let Found { located, doubt, .. } = found.map_err(|problem| Exit::Usage.because(problem))?;
            (Some(located), doubt)
        }
    };
    let opener = Opener::new(Some((spec, fleet)), request.identity.as_deref());
    let reading = Reading { keys, backup: backup.as_ref(), opener, member, session };
    let earlier = if keys.before_deletion { reading.before_deletion(facts).await } else { reading.as_named().await };
    let (held, earlier) = earlier.map_err(refused)?;

    let registry = keys.selection.registry.trim_end_matches('/');
    let objects = held.keys().filter_map(|key| ObjectKey::parse(registry, key));
    let places = objects.flat_map(|key| {
        [key.namespace.map(|name| format!("{registry}/{NAMESPACES}/{name}")), key.definition(registry)]
    });
    // The events cluster holds no namespaces.
    let places: BTreeSet<String> = places.flatten().filter(|_| kind.api_resource.is_none()).collect();
    let wanted = held.keys().map(Vec::as_slice).chain(places.iter().map(String::as_bytes));
    let mut live = read_live(session, member, wanted).await?.into_iter();
    let mut relatives = Relatives::of(registry, &held);
    let keys: BTreeMap<_, _> = held.into_iter().map(|(key, held)| (key, (held, live.next().flatten()))).collect();
    let needed: BTreeMap<_, _> = places.into_iter().zip(live).collect();
    // Only its history shows whether an encrypted namespace is being deleted.
    if relatives.are_wanted() || needed.values().flatten().any(|place| object::is_encrypted(&place.value.0)) {
        (_, relatives) = snapshot::read_live(fleet, kind, host, relatives).await.map_err(refused)?;
    }
    Ok(OfferedKeys {
        provenance: backup.as_ref().and_then(Located::origin).map(super::disaster::provenance),
        keys,
        needed,
        are_ending: relatives.ending_namespaces(),
        relatives: relatives.found,
        warnings: doubt.into_iter().chain(earlier.warnings).collect(),
        ..earlier
    })
}

/// The way to the keys as they were.
struct Reading<'a> {
    keys: &'a KeysRequest,
    /// The one that the command chose.
    backup: Option<&'a Located>,
    opener: Opener<'a>,
    member: &'a MemberState,
    session: &'a Session,
}

/// The keys, and what their source alone tells.
type Earlier = (BTreeMap<Vec<u8>, Held>, OfferedKeys);

impl Reading<'_> {
    fn history(&self) -> String {
        format!("the history of {}", self.member.kind.name)
    }

    async fn live(&self, collector: Collector) -> Result<(Verified, Collector), Diagnostic> {
        snapshot::read_live(&self.session.fleet, self.member.kind, &self.member.host.name, collector).await
    }

    async fn as_named(&self) -> Result<Earlier, Diagnostic> {
        let (opener, collector) = (&self.opener, Collector::new(&self.keys.selection, true));
        let (source, (verified, collector)) = match self.backup {
            None => (self.history(), self.live(collector).await?),
            Some(backup) => (backup.name.clone(), opener.read(backup, opener.stored(backup).await?, collector).await?),
        };
        let offered = OfferedKeys {
            revision: collector.revision(&verified.contents, &source)?,
            source,
            was_namespace_ending: collector.is_namespace_ending(),
            revision_before_loss: collector.revision_before_loss(&verified.contents),
            were_ending: collector.ending_namespaces(),
            ..OfferedKeys::default()
        };
        Ok((collector.keys, offered))
    }

    async fn before_deletion(&self, facts: &Facts) -> Result<Earlier, Diagnostic> {
        let (verified, live) = self.live(Collector::new(&self.keys.selection, false)).await?;
        let mut search = Search::new(&self.keys.selection, &live);
        let searched = if let Some(backup) = self.backup {
            drop((verified, live));
            search.add_backup(backup, &self.opener).await?;
            backup.name.clone()
        } else {
            search.add(&self.history(), &verified, live).await?;
            drop(verified);
            search.go_through_backups(self.member.kind.name, &self.opener, self.session, facts).await?;
            format!("{} or its backups", self.history())
        };
        let (source, revision) = search.conclude(&searched)?;
        let Search { keys, notes, warnings, .. } = search;
        Ok((keys, OfferedKeys { source, revision, notes, warnings, ..OfferedKeys::default() }))
    }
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
