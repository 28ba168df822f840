//! What the pipe adds for a playbook that changes the version.

use std::collections::BTreeSet;

use super::{Error, Exit, Session};
use crate::diagnostic::Diagnostic;
use crate::facts::{Facts, legacy};
use crate::plan::{Op, Origin, Plan};
use crate::playbook::{Action, Bound, Instruction};
use crate::release;
use crate::version::{Arch, Version};

fn holds(tasks: &[Bound], wanted: Action) -> bool {
    tasks.iter().any(|task| matches!(task.work, Instruction::Action(action) if action == wanted))
}

pub(super) async fn with_legacy(session: &Session, mut facts: Facts, tasks: &[Bound]) -> Facts {
    if holds(tasks, Action::Upgrade) {
        facts.legacy = legacy::observe(&session.fleet, &session.spec, &facts).await;
    }
    facts
}

/// The archives that a plan installs.
pub(super) fn archives(plan: &Plan) -> BTreeSet<(Version, Arch)> {
    let needed = plan.changes().filter_map(|change| match &change.op {
        Op::Release(release) if let Origin::Archive { arch, .. } = release.origin => Some((release.version, arch)),
        _ => None,
    });
    needed.collect()
}

/// Says where each archive comes from, so that a mirror can be stocked from the preview.
pub(super) fn with_sources(session: &Session, mut plan: Plan, tasks: &[Bound]) -> Result<Plan, Error> {
    let needed = archives(&plan);
    if needed.is_empty() || !holds(tasks, Action::Upgrade) && !holds(tasks, Action::Downgrade) {
        return Ok(plan);
    }
    let mut note = Diagnostic::new("these archives are verified and staged on every host before anything stops");
    for (version, arch) in needed {
        let source = session.inventory.release_source(version, arch).map_err(|problem| Exit::Usage.because(problem))?;
        note = note.detail(release::shown(&source.url));
    }
    plan.notes.push(note);
    Ok(plan)
}
