//! New certificates go to one member first. Members read them at the next handshake, so one that etcd refuses for a
//! reason that nobody foresaw would otherwise take them all out at once.

use super::leaves::{self, Leaf, Renewal};
use super::trust::Trust;
use crate::host::edit::{Content, Edit};
use crate::host::paths::Role;
use crate::plan::draft::Draft;
use crate::plan::{Change, ClusterOp, Issue, KeySource, PairFile};
use crate::refusal::Refusal;
use crate::secret::Secret;
use crate::site::veto::Disputed;
use crate::site::{ClusterState, Liveness, MemberState};
use crate::spec::{ClientTls, Host};

/// The check that follows the first host's new files. `None` unless several members that serve get new ones.
pub(super) fn first(
    draft: &Draft<'_>,
    members: &[&Host],
    trust: &Trust,
    renewal: Renewal,
) -> Result<Option<Change>, Refusal> {
    let mut checks = Vec::new();
    for host in members.iter().filter(|host| !draft.site.is_disputed(&host.name, Disputed::Ca)) {
        let serves = |member: &MemberState| {
            member.liveness == Liveness::Serving && member.running_tls.is_some_and(|tls| tls.client != ClientTls::Plain)
        };
        let state = draft.observed.clusters.iter().find(|state| state.member(&host.name).is_some_and(serves));
        if let Some(state) = state.filter(|_| trust.is_already_trusted) {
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
    let served = issues.iter().find(|issue| issue.role == Role::Member)?;
    let put_back = |(path, to): (&String, &PairFile)| {
        let content = Content::Generated(Secret::new(facts.text(path)?));
        Some(Edit::Write { path: to.path.clone(), content, permissions: to.permissions.clone(), before: None })
    };
    let files = issues.iter().flat_map(|issue| {
        let key = matches!(issue.key, KeySource::New(_)).then_some((&issue.pair.key, &issue.key_file));
        key.into_iter().chain([(&issue.pair.certificate, &issue.certificate_file)])
    });
    let op = ClusterOp::CheckServed {
        issuer: served.authority.certificate.clone(),
        replaced: facts.certificates(&served.pair.certificate).into_iter().next(),
        undo: files.filter_map(put_back).collect(),
    };
    Some(state.change(&host.name, "etcd must accept its new certificates before the other members get theirs", op))
}
