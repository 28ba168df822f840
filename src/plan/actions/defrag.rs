//! `defrag`: gives free pages back one member at a time, and ends a NOSPACE alarm.

use crate::diagnose::{self, Case};
use crate::diagnostic::Diagnostic;
use crate::etcd::{NO_SPACE, Status, settings};
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Consequence, Repair};
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Liveness, MemberState};
use crate::units::bytes;

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    draft.live_clusters()?.iter().try_for_each(|state| cluster(draft, state))
}

fn cluster(draft: &mut Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let (name, request, quorum) = (state.kind.name, draft.given.request, state.quorum());
    let Some(leader) = state.leader().filter(|_| quorum.holds()) else {
        return Err(Reason::NoQuorum
            .refuse(format!("{name} has no quorum"))
            .detail(quorum.summary())
            .hint("see `etcdform status`"));
    };
    let is_full = state.health.alarms().contains(NO_SPACE);
    let mut turns = Vec::new();
    for member in draft.reachable_members(state) {
        let report = member.id.and_then(|id| state.health.report(id)).filter(|_| member.liveness == Liveness::Serving);
        match report {
            Some(report) if is_full || free_percent(&report.status) >= u64::from(request.defrag_threshold) => {
                turns.push((member, &report.status));
            }
            Some(_) => {}
            None => {
                draft.warn(Diagnostic::new(format!("{name} on {} is not serving, so it is left out", member.host.name)))
            }
        }
    }
    if turns.is_empty() {
        let message = format!("no member of {name} has {}% of its database free", request.defrag_threshold);
        draft.note(Diagnostic::new(message));
        return Ok(());
    }
    turns.sort_by_key(|(member, _)| member.host.name == leader);
    turns.iter().try_for_each(|(member, _)| require_quorum_without(draft, state, member))?;

    let repair = |host: &str, why: String, repair| state.change(host, why, ClusterOp::Repair(repair));
    if is_full {
        draft.warn(
            Diagnostic::new(format!("{name} is out of space, so its history is dropped"))
                .detail("every key keeps its latest value; a watch from an earlier revision must list again"),
        );
        let case = Case { spec: draft.given.spec, facts: draft.given.facts, state };
        diagnose::compaction_off(case).into_iter().for_each(|cause| draft.warn(cause));
        draft.queue(name, repair(&leader, "up to the current revision".into(), Repair::Compact));
        draft.flush();
    }
    for (member, status) in turns {
        let why = format!("{} of {} in use", bytes(status.db_size_in_use), bytes(status.db_size));
        let (data_dir, allow_downtime) = (member.spec.data_dir, request.allow_downtime);
        draft.queue(
            name,
            repair(&member.host.name, why, Repair::Defragment { member: status.member, data_dir, allow_downtime }),
        );
    }
    draft.flush();
    if is_full {
        let quota = state.members.iter().map(|member| quota_in_force(draft, member)).min().unwrap_or(u64::MAX);
        draft.queue(name, repair(&leader, "the NOSPACE alarm".into(), Repair::Disarm { quota }));
        draft.flush();
    }
    Ok(())
}

fn free_percent(status: &Status) -> u64 {
    let free = status.db_size.saturating_sub(status.db_size_in_use);
    free.saturating_mul(100).checked_div(status.db_size).unwrap_or(0)
}

/// A member answers nothing while it is defragmented, so it counts as stopped.
fn require_quorum_without(draft: &mut Draft<'_>, state: &ClusterState, member: &MemberState) -> Result<(), Refusal> {
    match state.quorum().may_stop(&member.host.name, "defragmenting") {
        Err(cost) if !draft.given.request.allow_downtime => return Err(Reason::Quorum.because(cost)),
        Err(_) => {
            draft.foretell(Consequence::NoQuorum { cluster: state.kind.name });
            draft.warn(Diagnostic::new(format!("{} will pause while it is defragmented", state.kind.name)));
        }
        Ok(()) => {}
    }
    Ok(())
}

/// The quota that the member runs with once the plan so far is carried out, whatever the inventory says.
pub(super) fn quota_in_force(draft: &Draft<'_>, member: &MemberState) -> u64 {
    let facts = draft.hosts.get(&member.host.name);
    facts.map_or(member.spec.settings.quota_backend_bytes, |facts| settings::quota(&facts.settings(member.kind)))
}
