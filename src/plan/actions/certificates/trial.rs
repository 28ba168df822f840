//! New certificates go to one member first. Members read them at the next handshake, so one that etcd refuses for a
//! reason that nobody foresaw would otherwise take them all out at once.

use super::leaves::{self, Leaf, Renewal};
use super::trust::Trust;
use crate::etcd::{Url, settings};
use crate::host::edit::{Content, Edit};
use crate::host::paths::Role;
use crate::pki::Name;
use crate::plan::draft::Draft;
use crate::plan::{Change, ClusterOp, Issue, KeySource, PairFile, Trial};
use crate::refusal::Refusal;
use crate::secret::Secret;
use crate::site::veto::Disputed;
use crate::site::{ClusterState, Liveness};
use crate::spec::Host;

/// The check that follows the first host's new files. `None` unless several members that serve get new ones.
pub(super) fn first(
    draft: &Draft<'_>,
    members: &[&Host],
    trust: &Trust,
    renewal: Renewal,
) -> Result<Option<Change>, Refusal> {
    let mut checks = Vec::new();
    for host in members.iter().filter(|host| !draft.site.is_disputed(&host.name, Disputed::Ca)) {
        let serves =
            |state: &&ClusterState| state.member(&host.name).is_some_and(|own| own.liveness == Liveness::Serving);
        if let Some(state) = draft.observed.clusters.iter().find(serves).filter(|_| trust.is_already_trusted) {
            checks.extend(check(draft, state, host, &leaves::decide(draft, host, trust, renewal)?));
        }
    }
    Ok(if checks.len() > 1 { checks.into_iter().next() } else { None })
}

fn check(draft: &Draft<'_>, state: &ClusterState, host: &Host, leaves: &[Leaf]) -> Option<Change> {
    let facts = draft.hosts.get(&host.name)?;
    let issues = leaves.iter().filter_map(|leaf| match leaf {
        Leaf::Issued { issue, was_usable: true, .. } if issue.role != Role::Node => Some(&**issue),
        _ => None,
    });
    let issues: Vec<&Issue> = issues.collect();
    let for_peers = issues.iter().rfind(|issue| issue.role.serves())?;
    let running = facts.settings(state.kind);
    let listeners = |name: &str| {
        let mut urls = running.get(name).map(|urls| Url::list(urls)).unwrap_or_default();
        urls.retain(|url| url.is_tls);
        urls
    };
    // A peer's certificate must name the address that it dials from, which here is the one that it dials.
    let peer_ports = listeners(settings::LISTEN_PEER_URLS).into_iter().map(|url| url.on_loopback().unwrap_or(url));
    let is_named =
        |url: &Url| matches!(Name::of(&url.host), name @ Name::Ip(_) if for_peers.request.names.contains(&name));
    let is_shown_to_peers = for_peers.pair == host.layout.leaf(Role::Peer, &host.name);
    let as_admin = Url::nearest(&listeners(settings::LISTEN_CLIENT_URLS));
    let as_member = peer_ports.filter(|_| is_shown_to_peers).find(is_named).or(as_admin.clone())?;

    let put_back = |(path, to): (&String, &PairFile)| {
        let content = Content::Generated(Secret::new(facts.text(path)?));
        Some(Edit::Write { path: to.path.clone(), content, permissions: to.permissions.clone(), before: None })
    };
    let files = issues.iter().flat_map(|issue| {
        let key = matches!(issue.key, KeySource::New(_)).then_some((&issue.pair.key, &issue.key_file));
        key.into_iter().chain([(&issue.pair.certificate, &issue.certificate_file)])
    });
    let op = ClusterOp::TryCertificates(Trial { as_admin, as_member, undo: files.filter_map(put_back).collect() });
    Some(state.change(&host.name, "etcd must accept its new certificates before the other members get theirs", op))
}
