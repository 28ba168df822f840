//! Gathers what `keys restore` must know: the keys as they were, and as they are.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};

use super::{Error, Exit, Session};
use crate::diagnostic::Diagnostic;
use crate::etcd::{self, Stored};
use crate::facts::{Facts, OfferedKeys};
use crate::keyspace::Collector;
use crate::kubernetes::registry::{NAMESPACES, ObjectKey};
use crate::plan::{KeysRequest, Request};
use crate::snapshot::{self, Found, Opener};
use crate::state::SiteState;

const READS_AT_ONCE: usize = 32;

pub(super) async fn offered(
    keys: &KeysRequest,
    request: &Request,
    session: &Session,
    facts: &Facts,
) -> Result<OfferedKeys, Error> {
    let (spec, fleet, refused) = (&session.spec, &session.fleet, |problem| Exit::Refused.because(problem));
    let site = SiteState::new(spec, facts, "", false);
    let state = site.clusters.iter().find(|state| Some(state.kind.name) == request.cluster.as_deref());
    let member = state.and_then(|state| state.readable().into_iter().next()).ok_or_else(|| {
        refused(
            Diagnostic::new("no member of the cluster answers, so no key can be put back")
                .hint("see `etcdform status`"),
        )
    })?;
    let (kind, host, collector) = (member.kind, &member.host.name, Collector::new(&keys.selection, true));
    let (source, label, doubt, read) = match &keys.from {
        None => (
            format!("the history of {}", kind.name),
            None,
            None,
            snapshot::read_live(fleet, kind, host, collector).await,
        ),
        Some(text) => {
            let found = snapshot::locate(text, kind.name, spec, fleet, facts).await;
            let Found { located, doubt } = found.map_err(|problem| Exit::Usage.because(problem))?;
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
    let read_live = async {
        let client = fleet.client(kind, host).await?;
        stream::iter(wanted)
            .map(|key| client.get(key))
            .buffered(READS_AT_ONCE)
            .try_collect::<Vec<Option<Stored>>>()
            .await
    };
    let unread = |error: etcd::Error| {
        refused(Diagnostic::new(format!("cannot read the keys from {host}: {error}")).hint("see `etcdform status`"))
    };
    let mut live = read_live.await.map_err(unread)?.into_iter();
    let keys: BTreeMap<_, _> =
        collector.keys.into_iter().map(|(key, held)| (key, (held, live.next().flatten()))).collect();
    Ok(OfferedKeys {
        source,
        revision,
        provenance: label.map(super::disaster::provenance),
        keys,
        was_namespace_ending,
        revision_before_loss,
        needed: places.into_iter().zip(live).collect(),
        warnings: doubt.into_iter().collect(),
    })
}
