//! What must hold before a cluster leaves 3.4 or 3.5.
//!
//! 3.6 does not start on v2 keys, nor on a log that holds v2 requests. The requests are left behind by running
//! 3.5 without the v2 API until each member has taken a raft snapshot. The keys are their owner's to move.

use super::goal::Route;
use crate::host::v2;
use crate::observe::legacy::Legacy;
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, V2Check, VersionOp, v2_data};
use crate::refusal::{Reason, Refusal};
use crate::runtime::Tool;
use crate::site::MemberState;
use crate::version::Version;

/// Few enough entries to append on purpose, and enough that a busy cluster is not forever taking snapshots.
const CLEANING_SNAPSHOT_COUNT: u64 = 100;
const ENABLE_V2: &str = "ETCD_ENABLE_V2";

pub fn observed(draft: &Draft<'_>, member: &MemberState) -> Legacy {
    draft.given.facts.legacy.get(&(member.kind.name, member.host.name.clone())).cloned().unwrap_or_default()
}

/// The members that this route takes to a release without the v2 API.
pub fn leaving_v2(route: &Route) -> impl Iterator<Item = &MemberState> {
    route.state.members.iter().filter(|member| member.version < v2::GONE_IN && route.to >= v2::GONE_IN)
}

fn ignores_keys(member: &MemberState) -> bool {
    member.spec.settings.extra.get("ETCD_V2_DEPRECATION").is_some_and(|stage| stage == "write-only-skip-check")
}

pub fn require_none(draft: &Draft<'_>, route: &Route) -> Result<(), Refusal> {
    let (cluster, first_with_new_auth) = (route.state.kind.name, Version::v3(5, 0));
    for member in route.state.members.iter().filter(|member| member.version < first_with_new_auth) {
        match observed(draft, member).auth_enabled.filter(|_| route.to >= first_with_new_auth) {
            Some(true) => {
                return Err(Reason::Version
                    .refuse(format!("{cluster} has authentication on, with which 3.4 cannot be rolled to 3.5"))
                    .detail("the two versions would apply the same entries differently")
                    .hint("run `etcdctl auth disable`, upgrade, and enable it again"));
            }
            None if route.to >= first_with_new_auth => {
                return Err(Reason::Unhealthy
                    .refuse(format!("{cluster} on {} did not say whether authentication is on", member.host.name))
                    .hint("see `etcdform status`"));
            }
            _ => {}
        }
    }
    for member in leaving_v2(route).filter(|member| !ignores_keys(member)) {
        let Legacy { serves_v2_keys, v2_traces, .. } = observed(draft, member);
        if serves_v2_keys == Some(true) || v2_traces.is_some_and(v2::Traces::prove_data) {
            return Err(Reason::Version.because(v2_data(cluster, &member.host.name)));
        }
    }
    Ok(())
}

/// The release of 3.5 on which the route cleans the members' logs, unless they are known to be clean and to stay so.
pub fn cleaning_release(draft: &Draft<'_>, route: &Route) -> Option<Version> {
    let is_suspect = |member: &MemberState| {
        member.carried.contains_key(ENABLE_V2) || observed(draft, member).v2_traces.is_none_or(|traces| traces.in_log)
    };
    let last_with_v2 = route.steps.iter().copied().filter(|step| *step < v2::GONE_IN).max();
    let oldest = leaving_v2(route).map(|member| member.version).min();
    last_with_v2.or(oldest).filter(|_| leaving_v2(route).any(is_suspect))
}

/// The member with the settings under which its log comes clean.
pub fn while_cleaning(member: &MemberState) -> MemberState {
    let mut member = member.clone();
    member.carried.remove(ENABLE_V2);
    let settings = &mut member.spec.settings;
    settings.extra.retain(|name, _| ![ENABLE_V2, "ETCD_SNAPSHOT_COUNT"].contains(&name.as_str()));
    settings.snapshot_count = CLEANING_SNAPSHOT_COUNT;
    member.cleaning_snapshot_count = Some(CLEANING_SNAPSHOT_COUNT);
    member
}

/// Each member with the release whose etcdutl checks it.
pub fn checkers(route: &Route, release: Version) -> impl Iterator<Item = (&MemberState, Version)> {
    leaving_v2(route).map(move |member| (member, member.version.max(release)))
}

/// Looks for v2 keys as soon as a release that can is on the hosts.
pub fn check_early(draft: &mut Draft<'_>, route: &Route, release: Version) {
    for (member, checker) in checkers(route, release) {
        if observed(draft, member).v2_traces.is_none() {
            check(draft, route, member, checker, None);
        }
    }
}

pub fn check_cleaned(draft: &mut Draft<'_>, route: &Route, release: Version) {
    for (member, checker) in checkers(route, release) {
        check(draft, route, member, checker, Some(CLEANING_SNAPSHOT_COUNT));
    }
}

fn check(draft: &mut Draft<'_>, route: &Route, member: &MemberState, checker: Version, snapshot_count: Option<u64>) {
    let (host, etcdutl) = (&member.host.name, member.host.layout.tool(checker, Tool::Etcdutl));
    let check = V2Check { etcdutl, storage: member.storage(), ignores_keys: ignores_keys(member), snapshot_count };
    let why = if snapshot_count.is_some() { "no v2 keys or requests are left" } else { "it holds no v2 keys" };
    draft.queue(host, route.state.change(host, why, ClusterOp::Version(VersionOp::CheckV2(check))));
}
