//! Members that run and cannot talk to each other, although the paths between them are open.

use super::Case;
use crate::diagnostic::finding::{Code, Finding};
use crate::etcd::Url;
use crate::etcd::complaint::{Complaint, Trouble};
use crate::site::{MemberState, PeerTls};

const BACK_TO_PLAIN: &str = "put http:// back in each member's peer URLs and restart it; then move to TLS with \
    `etcd_peer_tls: true` and `etcdform apply`, which also changes the URLs that the cluster has stored";

pub(super) fn complaint(case: Case<'_>, member: &MemberState) -> Option<Complaint> {
    case.facts.hosts.get(&member.host.name)?.service(member.kind).complaint
}

/// What etcdform met when it asked the member, and what the member's log says.
pub(super) fn evidence(case: Case<'_>, member: &MemberState) -> Vec<String> {
    let host = &member.host.name;
    let probe = case.facts.clusters.get(member.kind.name).and_then(|cluster| cluster.on(host));
    let answer = probe.and_then(|probe| Some(format!("asking {host} failed: {}", probe.answer.as_ref().err()?)));
    answer.into_iter().chain(complaint(case, member).map(|own| format!("{host} logs: {}", own.line))).collect()
}

/// One finding for all of `silent`, since they share the cause.
pub(super) fn fault(case: Case<'_>, silent: &[&MemberState]) -> Option<Finding> {
    let name = case.state.kind.name;
    let complaints = || silent.iter().filter_map(|member| Some((&member.host.name, complaint(case, member)?)));
    let is_switched = |member: &&MemberState| {
        let on_disk = || {
            let stored = case.facts.hosts.get(&member.host.name)?.service(member.kind).stored_members?;
            stored.list.into_iter().find(|peer| Some(peer.id) == member.id)
        };
        let stored = member.peer.clone().or_else(on_disk).and_then(|peer| Url::parse(peer.peer_urls.first()?));
        stored.is_some_and(|url| !url.is_tls) && member.running_tls.is_some_and(|tls| tls.peer == PeerTls::Tls)
    };
    let switched = silent.iter().any(is_switched).then_some(Trouble::Scheme);
    let trouble = switched.or_else(|| complaints().map(|(_, own)| own.trouble).min())?;
    let (why, task) = match trouble {
        Trouble::Scheme if switched.is_some() => {
            ("they listen with TLS, and the cluster has stored http:// URLs", BACK_TO_PLAIN)
        }
        Trouble::Scheme => (
            "one side speaks TLS and the other does not",
            "give each member's peer listener the scheme that the cluster has stored for it, which is the one that it last served with",
        ),
        Trouble::Certificate => (
            "a peer certificate is refused",
            "give each member a peer certificate from the CA that the others trust, for servers and clients, that names the host in its peer URL",
        ),
        Trouble::UnknownName => ("a peer's name does not resolve", "make that name resolve on every member's host"),
        Trouble::OtherCluster => (
            "a member of another cluster answers at a peer's address",
            "stop that member, or list its host in the inventory",
        ),
        Trouble::Signalled | Trouble::Other => return None,
    };
    let quotes =
        complaints().filter(|(_, own)| own.trouble == trouble).map(|(host, own)| format!("{host} logs: {}", own.line));
    Some(Code::PeerConnectionFails.for_person(format!("members of {name} cannot connect: {why}"), task).details(quotes))
}
