//! `upgrade` and `downgrade`. The whole way is one plan, so that the preview shows every restart.

mod goal;
mod legacy;
mod path;
mod patroni;
mod releases;
mod removed;
mod revocation;

use std::collections::BTreeSet;

use self::goal::{Goal, Route};
use super::roll::{self, PendingRestart};
use super::snapshot::{self, Retention};
use super::{configure, kubeadm};
use crate::diagnostic::Diagnostic;
use crate::host::record::{Direction, Operation, VersionChange};
use crate::host::v2;
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, VersionOp, render};
use crate::refusal::Refusal;
use crate::site::kubeadm_config::Occasion;
use crate::site::{Liveness, MemberState};
use crate::version::Version;

pub fn up(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let goal = goal::find(draft, Direction::Up)?;
    let routes = busy_routes(draft, &goal)?;
    routes.iter().try_for_each(|route| patroni::require_none_breaks(draft, route))?;
    routes.iter().try_for_each(|route| legacy::require_none(draft, route))?;
    routes.iter().try_for_each(|route| removed::require_none_live(draft, route))?;
    routes.iter().try_for_each(|route| revocation::require_readable(draft, route))?;
    let cleanings: Vec<(&Route, Option<Version>)> =
        routes.iter().map(|route| (*route, legacy::cleaning_release(draft, route))).collect();
    phase(draft, "stage the releases", |draft| {
        cleanings.iter().try_for_each(|(route, cleaning)| releases::stage(draft, route, *cleaning))
    })?;
    phase(draft, "check the clusters", |draft| {
        for (route, cleaning) in &cleanings {
            cleaning.inspect(|release| legacy::check_early(draft, route, *release));
            // An earlier run may have been stopped before the cluster's version followed its members.
            if route.running.is_one_series() && (goal.was_begun || route.is_downgrading()) {
                settle(draft, route, route.running.oldest);
            }
        }
        Ok(())
    })?;
    begin(draft, &goal, &routes)?;

    let stops = cleanings.iter().flat_map(|(route, cleaning)| route.steps.iter().chain(cleaning));
    for release in stops.copied().collect::<BTreeSet<Version>>() {
        step_up(draft, &cleanings, release)?;
    }
    finish(draft, &goal)
}

/// Both clusters take a step before either takes the next, and so are both checked before either leaves 3.5.
fn step_up(draft: &mut Draft<'_>, cleanings: &[(&Route, Option<Version>)], release: Version) -> Result<(), Refusal> {
    let mut risen = Vec::new();
    for (route, cleaning) in cleanings {
        let (cleans, is_step) = (*cleaning == Some(release), route.steps.contains(&release));
        if !cleans && !is_step {
            continue;
        }
        let (cluster, members) = (route.state.kind.name, draft.current(&route.state).members);
        let left =
            members.iter().map(|member| member.version).min().filter(|oldest| oldest.series() < release.series());
        let mut turns = Vec::new();
        for member in &members {
            turns.extend(match cleans && member.version < v2::GONE_IN {
                true => cleaning_turn(draft, member, release)?,
                false => (member.version < release).then(|| turn(draft, member, release)).transpose()?,
            });
        }
        let heading = match left {
            Some(left) => format!("{cluster} to {release}; once its last member starts, {}", way_back(left)),
            None if is_step => format!("{cluster} to {release}"),
            None => format!("{cluster} without the v2 API"),
        };
        phase(draft, &heading, |draft| {
            left.inspect(|left| removed::prevent(draft, route, *left));
            roll::roll(draft, &route.state, turns)
        })?;
        risen.extend(left.map(|_| *route));
    }
    phase(draft, &format!("settle on {release}"), |draft| {
        risen.iter().for_each(|route| settle(draft, route, release));
        draft.flush();
        for (route, _) in cleanings.iter().filter(|(_, cleaning)| *cleaning == Some(release)) {
            legacy::check_cleaned(draft, route, release);
        }
        Ok(())
    })
}

pub fn down(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let goal = goal::find(draft, Direction::Down)?;
    let routes = busy_routes(draft, &goal)?;
    phase(draft, "stage the release", |draft| routes.iter().try_for_each(|route| releases::stage(draft, route, None)))?;
    begin(draft, &goal, &routes)?;
    for route in &routes {
        let (state, to) = (&route.state, route.to);
        let newer = state.members.iter().filter(|member| member.version > to);
        let turns = newer.map(|member| turn(draft, member, to)).collect::<Result<Vec<_>, _>>()?;
        let lowers = to.series() < route.running.newest.series();
        phase(draft, &format!("{} to {to}", state.kind.name), |draft| {
            if lowers {
                let why = format!("until every member's storage is fit for {}", to.short());
                on_cluster(draft, route, why, VersionOp::Lower(to.series()));
                draft.flush();
            }
            roll::roll(draft, state, turns)?;
            let is_one_series =
                draft.current(state).members.iter().all(|member| member.version.series() == to.series());
            if is_one_series && (lowers || route.is_downgrading()) {
                settle(draft, route, to);
            }
            Ok(())
        })?;
    }
    finish(draft, &goal)
}

/// The routes on which something is left to do, each described in a note.
fn busy_routes<'g>(draft: &mut Draft<'_>, goal: &'g Goal) -> Result<Vec<&'g Route>, Refusal> {
    let mut busy = Vec::new();
    for route in &goal.routes {
        let (cluster, to) = (route.state.kind.name, route.to);
        if route.steps.is_empty() && !route.is_downgrading() {
            draft.note(Diagnostic::new(format!("{cluster} already runs {to}")));
            continue;
        }
        goal::require_fit(&route.state)?;
        kubeadm::require_runnable(draft, &route.state, to)?;
        goal::require_safe_releases(draft, route)?;
        let from = if goal.change.direction == Direction::Up { route.running.oldest } else { route.running.newest };
        let way: Vec<String> = [&from].into_iter().chain(&route.steps).map(Version::to_string).collect();
        let mut note = Diagnostic::new(format!("the path of {cluster} is {}", way.join(" -> ")));
        if let Some(step) = route.steps.iter().find(|step| step.series() > from.series()) {
            note =
                note.detail(format!("point of no return: once its last member starts on {step}, {}", way_back(from)));
        }
        draft.note(note);
        busy.push(route);
    }
    Ok(busy)
}

fn way_back(left: Version) -> String {
    let means = if left < Version::v3(5, 0) { "a reset and restore" } else { "a downgrade, or a reset and restore," };
    format!("only {means} goes back to {}", left.short())
}

/// Snapshots every cluster before the first member of any is stopped.
fn begin(draft: &mut Draft<'_>, goal: &Goal, routes: &[&Route]) -> Result<(), Refusal> {
    let moving: Vec<&&Route> = routes.iter().filter(|route| !route.steps.is_empty()).collect();
    if moving.is_empty() {
        return Ok(());
    }
    phase(draft, "prepare the way back", |draft| {
        // The way back is the snapshot from before the first member moved, and not that of a retry.
        let retention = if goal.was_begun { Retention::PruneNothing } else { Retention::UntilNextUpgrade };
        moving
            .iter()
            .try_for_each(|route| snapshot::before(draft, &route.state, "the change of version", retention))?;
        record_change(draft, &goal.change);
        Ok(())
    })
}

fn finish(draft: &mut Draft<'_>, goal: &Goal) -> Result<(), Refusal> {
    if !goal.was_begun && goal.routes.iter().all(|route| route.steps.is_empty()) {
        // A run may have ended when only some hosts had been told that it was finished.
        return phase(draft, "tidy up", |draft| {
            forget_change(draft);
            Ok(())
        });
    }
    phase(draft, "tidy up", |draft| {
        releases::link_tools(draft);
        // An interrupted restart leaves the old version's files, to which no later one may fall back.
        let members: Vec<MemberState> =
            goal.routes.iter().flat_map(|route| draft.current(&route.state).members).collect();
        for member in members.iter().filter(|member| member.liveness == Liveness::Serving) {
            draft.edit(&member.host.name, |files| configure::forget_previous(files, member));
        }
        // After a downgrade the newer release is the previous one, and no older one has become obsolete.
        if goal.change.direction == Direction::Up {
            draft.given.spec.members().for_each(|host| releases::prune(draft, host, &goal.routes));
        }
        kubeadm::keep_config_in_step(draft, Occasion { chose_version: true, ..Occasion::default() });
        // Once most hosts have forgotten the change, no later run would tidy up on the rest.
        draft.flush();
        forget_change(draft);
        Ok(())
    })
}

fn record_change(draft: &mut Draft<'_>, change: &VersionChange) {
    let why = "the target, for a run that has to finish this one";
    let operation = Some(Operation::ChangeVersion(change.clone()));
    for host in draft.given.spec.members() {
        draft.edit(&host.name, |files| files.amend_record(why, |record| record.operation.clone_from(&operation)));
    }
    draft.site.operation = operation;
}

fn forget_change(draft: &mut Draft<'_>) {
    for host in draft.given.spec.members() {
        draft.edit(&host.name, |files| {
            let operation = files.facts.record.as_ref().and_then(|record| record.operation.as_ref());
            if matches!(operation, Some(Operation::ChangeVersion(_))) {
                files.amend_record("the change of version is finished", |record| record.operation = None);
            }
        });
    }
    draft.site.operation = None;
}

fn turn(draft: &Draft<'_>, member: &MemberState, release: Version) -> Result<PendingRestart, Refusal> {
    let why = format!("{} to {release}", member.version);
    let member = MemberState { version: release, ..member.clone() };
    let files = render::member_files(draft.given, &member, draft.host(&member.host.name)?)?;
    Ok(PendingRestart { member, why, files: Some(files) })
}

/// `None` for a member that an interrupted run has already restarted in this way.
fn cleaning_turn(draft: &Draft<'_>, member: &MemberState, release: Version) -> Result<Option<PendingRestart>, Refusal> {
    const CLEANING: &str = "with the v2 API off and frequent raft snapshots, to clear its log";
    let why =
        if member.version < release { format!("{} to {release}, {CLEANING}", member.version) } else { CLEANING.into() };
    let member = MemberState { version: member.version.max(release), ..member.clone() };
    let files = render::member_files(draft.given, &legacy::while_cleaning(&member), draft.host(&member.host.name)?)?;
    let is_due = !configure::restart_reasons(draft, &member, &files)?.is_empty();
    Ok(is_due.then_some(PendingRestart { member, why, files: Some(files) }))
}

fn settle(draft: &mut Draft<'_>, route: &Route, release: Version) {
    let why = format!("until every member reports the cluster version {}", release.short());
    on_cluster(draft, route, why, VersionOp::Settle(release.series()));
}

/// Any member can carry such a change out.
fn on_cluster(draft: &mut Draft<'_>, route: &Route, why: String, op: VersionOp) {
    if let Some(member) = route.state.members.first() {
        draft.queue(route.state.kind.name, route.state.change(&member.host.name, why, ClusterOp::Version(op)));
    }
}

/// Gives the steps that `plan` adds a heading of their own, below the task's name.
fn phase(
    draft: &mut Draft<'_>,
    heading: &str,
    plan: impl FnOnce(&mut Draft<'_>) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let earlier = draft.plan.steps.len();
    plan(draft)?;
    draft.flush();
    for step in draft.plan.steps.iter_mut().skip(earlier) {
        step.task = format!("{}: {heading}", step.task);
    }
    Ok(())
}
