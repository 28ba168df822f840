//! `abort`: calls off whatever is unfinished, and deletes what interrupted runs have left behind.
//!
//! The records are cleared last, so an interrupted `abort` is finished by running it again.

mod leftovers;
mod rebuild;
mod revive;

use super::{api_servers, certificates};
use crate::diagnostic::Diagnostic;
use crate::host::record::Operation;
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let mut refusals = Vec::new();
    for state in draft.selected() {
        match rebuild::require_way_back(draft, &state) {
            Ok(()) => rebuild::call_off(draft, &state)?,
            Err(refusal) => refusals.push(refusal),
        }
    }
    let is_rebuilding = draft.baseline().clusters.iter().any(|state| state.records.rebuild.is_some());
    let is_for_all = draft.given.request.cluster.is_none();
    match draft.site.operation.clone() {
        // A disaster does not wait for these, and is no reason to give them up.
        Some(operation) if is_rebuilding || !is_for_all => {
            draft.note(Diagnostic::new("another operation stays unfinished").hint(operation.ways_out()));
        }
        Some(Operation::RotateCa(rotation)) => match certificates::require_way_back(draft, &rotation) {
            Ok(way_back) => way_back.take(draft)?,
            Err(refusal) => refusals.push(refusal),
        },
        Some(operation @ Operation::ChangeVersion(_)) => refusals.push(
            Reason::Unfinished
                .refuse("a change of version was begun, and `abort` does not call that off")
                .detail("to go back, run `etcdform upgrade` or `etcdform downgrade` with --to and the earlier version")
                .hint(operation.ways_out()),
        ),
        None if is_for_all => certificates::forget_rotation(draft),
        None => {}
    }
    draft.flush();
    if draft.plan.is_empty() && refusals.is_empty() {
        draft.selected().iter().try_for_each(|state| rebuild::require_enough_seen(draft, state))?;
    }
    if draft.plan.is_empty() && !refusals.is_empty() {
        let first = refusals.remove(0);
        return Err(first.details(refusals.iter().map(|other| format!("also: {}", other.diagnostic.message))));
    }
    refusals.into_iter().for_each(|refusal| draft.leave_undone(*refusal.diagnostic));
    let all_serve = draft.site.clusters.iter().all(|state| state.records.rebuild.is_none() && state.quorum().holds());
    if all_serve && !draft.site.is_rotating_ca() {
        api_servers::restart_due(draft)?;
    }
    conclude(draft);
    Ok(())
}

/// A cluster that was sick before is as sick afterwards, which is no failure of this run's.
fn conclude(draft: &mut Draft<'_>) {
    let is_idle = draft.plan.is_empty();
    if is_idle {
        draft.note(Diagnostic::new(
            "no restore, recovery or CA rotation is unfinished, so there is nothing to call off",
        ));
    }
    for (host, problem) in &draft.given.facts.unknown {
        let warning = Diagnostic::new(format!("{host} could not be looked at: {}", problem.message));
        draft.warn(warning.hint("run `etcdform abort` again once it is back, unless you have named it in --lost"));
    }
    for state in draft.selected() {
        let serves = state.records.rebuild.is_none() && state.quorum().holds();
        if is_idle || !serves || !state.health.alarms().is_empty() {
            draft.update_cluster(&state, |state| state.spec.managed = false);
        }
    }
}
