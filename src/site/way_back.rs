//! Whether an unfinished restore or recovery can still be called off.

use super::evidence::{Evidence, MemberHost};
use crate::etcd::Peer;
use crate::host::rebuild::{Rebuild, Recovery, Restoration};
use crate::units::list;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NoWayBack {
    /// With the reason.
    TooLate(String),
    /// Only these hosts could tell, and they do not answer or their data cannot be read.
    Unknown(Vec<String>),
}

pub(super) fn judge(evidence: &Evidence<'_>, begun: &Rebuild) -> Option<NoWayBack> {
    if begun.undo().is_final {
        let why = "it began on a split brain, or on data that another restore or recovery had already replaced";
        return Some(NoWayBack::TooLate(why.into()));
    }
    match begun {
        Rebuild::Restore(restoration) => of_restore(evidence, restoration),
        Rebuild::Recover(recovery) => of_recovery(evidence, recovery),
    }
}

/// A write is acknowledged only once a majority has it. So none was, if a majority has never heard from a leader.
fn of_restore(evidence: &Evidence<'_>, begun: &Restoration) -> Option<NoWayBack> {
    let (id, initial) = (begun.bootstrap.cluster_id(), &begun.bootstrap.initial_members);
    let swap = |seen: &MemberHost<'_>| seen.facts.service(evidence.kind).swap;
    let holders = || evidence.hosts.iter().filter(|seen| seen.holds(id));
    if evidence.serves(id) || holders().filter_map(swap).any(|swap| swap.has_had_leader) {
        return Some(NoWayBack::TooLate("the restored cluster has started, and may have accepted writes".into()));
    }
    if begun.undo.mark.is_empty() && holders().next().is_some() {
        let hosts = list(holders().map(|seen| &seen.host.name));
        return Some(NoWayBack::TooLate(format!("it has replaced the data on {hosts}")));
    }
    let unread = evidence.hosts.iter().filter(|seen| swap(seen).is_none());
    let mut unknown: Vec<String> = unread.map(|seen| seen.host.name.clone()).collect();
    let hosts = initial.iter().map(|member| &member.host);
    let away: Vec<&String> = hosts.filter(|host| evidence.hosts.iter().all(|seen| seen.host.name != **host)).collect();
    if away.len() * 2 >= initial.len() {
        unknown.extend(away.into_iter().cloned());
    }
    (!unknown.is_empty()).then_some(NoWayBack::Unknown(unknown))
}

/// The survivor serves as soon as it starts on its new data, and nothing in its log says whether it has.
fn of_recovery(evidence: &Evidence<'_>, begun: &Recovery) -> Option<NoWayBack> {
    let host = &begun.survivor;
    let seen = evidence.hosts.iter().find(|seen| seen.host.name == *host);
    let service = seen.map(|seen| seen.facts.service(evidence.kind)).unwrap_or_default();
    let Some((seen, swap)) = seen.zip(service.swap) else { return Some(NoWayBack::Unknown(vec![host.clone()])) };
    let stored = service.stored_members.as_ref().map(|stored| &stored.list[..]);
    let listed: Option<&[Peer]> = seen.report.and_then(|report| report.members.as_deref()).or(stored);
    if swap.set_aside.is_some() || matches!(listed, Some([only]) if only.id == begun.member) {
        Some(NoWayBack::TooLate(format!("{host} has become the only member, and may have accepted writes")))
    } else if seen.owner.is_none() {
        Some(NoWayBack::TooLate(format!("{host} no longer has its data")))
    } else {
        (begun.undo.mark.is_empty() && listed.is_none()).then(|| NoWayBack::Unknown(vec![host.clone()]))
    }
}
