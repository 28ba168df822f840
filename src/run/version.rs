//! What the pipe adds for a playbook that installs a release.

use std::collections::BTreeSet;

use super::{Error, Exit, Session, legacy, peer_copy};
use crate::diagnostic::Diagnostic;
use crate::observe::Facts;
use crate::plan::{Op, Origin, Plan};
use crate::playbook::{Action, Bound, Instruction};
use crate::release::{self, Lack};
use crate::spec::ReleaseSource;
use crate::version::{Arch, Version};

fn holds(tasks: &[Bound], wanted: Action) -> bool {
    tasks.iter().any(|task| matches!(task.work, Instruction::Action(action) if action == wanted))
}

pub(super) async fn with_legacy(session: &Session, mut facts: Facts, tasks: &[Bound], to: Option<Version>) -> Facts {
    if holds(tasks, Action::Upgrade) {
        facts.legacy = legacy::observe(&session.fleet, &session.spec, &facts, to).await;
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

fn sources(session: &Session, plan: &Plan) -> Result<Vec<ReleaseSource>, Error> {
    let sources = archives(plan).into_iter().map(|(version, arch)| session.inventory.release_source(version, arch));
    sources.collect::<Result<_, _>>().map_err(|problem| Exit::Usage.because(problem))
}

/// Says where each archive comes from, so that a mirror can be stocked from the preview.
pub(super) fn with_sources(session: &Session, mut plan: Plan, tasks: &[Bound]) -> Result<Plan, Error> {
    if archives(&plan).is_empty() || !holds(tasks, Action::Upgrade) && !holds(tasks, Action::Downgrade) {
        return Ok(plan);
    }
    let note = Diagnostic::new("these archives are verified and staged on every host before anything stops");
    let urls: Vec<String> = sources(session, &plan)?.iter().map(|source| release::shown(&source.url)).collect();
    plan.notes.push(note.details(urls));
    Ok(plan)
}

/// Makes the plan's digest depend on which archives it installs.
pub(super) async fn with_checksums(session: &Session, mut plan: Plan) -> Result<Plan, Error> {
    for source in sources(session, &plan)? {
        let sha256 = session.store.checksum_at_hand(&source).await.unwrap_or_default();
        plan.archives.push(format!("{} {sha256}", release::shown(&source.url)));
    }
    Ok(plan)
}

/// A real run finds this out as it fetches them, before it changes anything.
pub(super) async fn note_missing(session: &Session, facts: &Facts, plan: &mut Plan) -> Result<(), Error> {
    for source in sources(session, plan)? {
        match session.store.lack(&source).await {
            Some(Lack::Unverifiable(why)) if peer_copy::may_stand_in(session, facts, &source) => {
                plan.warnings.push(why.detail("the programs will be copied from the members that have them"));
            }
            Some(Lack::Unverifiable(why) | Lack::Failed(why)) => plan.left_undone.push(why),
            None => {}
        }
    }
    Ok(())
}
