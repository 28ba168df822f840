//! The guards against spreading damaged data, and against starting a member where it cannot work.

use super::draft::Draft;
use super::effects::{Effects, Interruption, Membership, Stop};
use super::{Change, Op};
use crate::diagnose::{self, Case};
use crate::diagnostic::finding::{Code, Finding};
use crate::refusal::{Reason, Refusal};
use crate::site::{Agreement, ClusterState, Lifecycle};

pub(super) fn require_sound(draft: &Draft<'_>, change: &Change) -> Result<(), Refusal> {
    let (spec, facts, effects) = (draft.given.spec, draft.given.facts, change.effects());
    let (host, observed) = (spec.host(&change.host), draft.hosts.get(&change.host));
    if let (Op::Release(_), Some((host, observed))) = (&change.op, host.zip(observed)) {
        return refuse(Reason::UnfitHost, diagnose::read_only_programs(host, observed));
    }
    let Some(state) = change.cluster().and_then(|kind| draft.observed.cluster(kind)) else { return Ok(()) };
    let is_subject = draft.given.request.subject.as_ref() == Some(&change.host);
    if let Some(member) = state.member(&change.host).filter(|member| member.is_unmounted() && !is_subject)
        && effects.starts.is_some()
    {
        return member.problem.clone().map_or(Ok(()), Err);
    }
    if let Some((member, observed)) = state.member(&change.host).zip(observed) {
        // Without its kubelet a pod can still be stopped, but a copy of its manifest would start it again.
        let matters = |fault: &Finding| {
            effects.starts.is_some() || effects.stops.is_some() && fault.code() == Code::ManifestCopied
        };
        refuse(Reason::UnfitHost, diagnose::kubelet_fault(member, observed).filter(matters))?;
    }
    if is_restart(&effects) {
        let uncovered = host
            .zip(observed)
            .and_then(|(host, observed)| diagnose::uncovered_sources(spec, &draft.site, host, observed));
        refuse(Reason::Certificates, uncovered.filter(|_| state.quorum().holds()))?;
    }
    let is_unsafe = is_unsafe_while_they_differ(state, &draft.current(state), &effects);
    refuse(
        Reason::Unhealthy,
        diagnose::disagreement(Case { spec, facts, state }).into_iter().next().filter(|_| is_unsafe),
    )
}

fn refuse(reason: Reason, finding: Option<Finding>) -> Result<(), Refusal> {
    finding.map_or(Ok(()), |finding| Err(reason.because(finding)))
}

fn is_restart(effects: &Effects) -> bool {
    matches!(effects.stops, Some(Stop::Member { how: Interruption::Restart, .. }))
}

/// A member that restarts checks its hash against every other's, and stays down if any differs, whichever is wrong.
fn is_unsafe_while_they_differ(before: &ClusterState, after: &ClusterState, effects: &Effects) -> bool {
    let outvoted = before.outvoted();
    let is_sound =
        |id| !outvoted.is_empty() && !outvoted.contains(id) && before.camps().values().any(|camp| camp.contains(id));
    match (&effects.stops, &effects.changes_members) {
        _ if !before.agreement().is_disputed() => false,
        (_, Some(Membership::Add { .. })) => after.agreement() == Agreement::Split,
        (_, Some(Membership::Remove { id, .. })) | (Some(Stop::Member { id, how: Interruption::Hold, .. }), _) => {
            is_sound(id)
        }
        _ => is_restart(effects) && after.agreement().is_disputed(),
    }
}

/// Says what the plan leaves wrong with the members' data and disks. A member that cannot write is no success.
pub(super) fn report(draft: &mut Draft<'_>, converges: bool) {
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    for state in draft.selected().iter().filter(|state| state.lifecycle == Lifecycle::Live) {
        let differences = diagnose::disagreement(Case { spec, facts, state });
        differences.into_iter().chain(diagnose::not_compared(state)).for_each(|finding| draft.warn(finding));
        let members = state.members.iter().filter(|member| converges && member.is_established() && !member.held);
        let faults = members.filter_map(|member| diagnose::storage_fault(member, draft.hosts.get(&member.host.name)?));
        faults.collect::<Vec<_>>().into_iter().for_each(|fault| draft.leave_undone(fault));
    }
}
