//! `upgrade` and `downgrade`. The whole way is one plan, so that the preview shows every restart.

mod goal;
mod legacy;
mod path;
mod releases;

use std::collections::BTreeSet;

use self::goal::{Goal, Route};
use super::roll::{self, Turn};
use super::{configure, snapshot};
use crate::diagnostic::Diagnostic;
use crate::host::record::{Direction, Operation};
use crate::host::v2;
use crate::plan::draft::Draft;
use crate::plan::survey::{Pulse, Seat};
use crate::plan::{ClusterOp, Refusal, VersionOp, render};
use crate::version::Version;

pub fn up(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let goal = goal::find(draft, Direction::Up)?;
    let routes = busy_routes(draft, &goal)?;
    routes.iter().try_for_each(|route| legacy::require_none(draft, route))?;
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
        let (cluster, seats) = (route.view.kind.name, draft.current(&route.view).seats);
        let left = seats.iter().map(|seat| seat.version).min().filter(|oldest| oldest.series() < release.series());
        let mut turns = Vec::new();
        for seat in &seats {
            turns.extend(match cleans && seat.version < v2::GONE_IN {
                true => cleaning_turn(draft, seat, release)?,
                false => (seat.version < release).then(|| turn(draft, seat, release)).transpose()?,
            });
        }
        let heading = match left {
            Some(left) => format!("{cluster} to {release}; once its last member starts, {}", way_back(left)),
            None if is_step => format!("{cluster} to {release}"),
            None => format!("{cluster} without the v2 API"),
        };
        phase(draft, &heading, |draft| roll::roll(draft, &route.view, turns))?;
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
        let (view, to) = (&route.view, route.to);
        let newer = view.seats.iter().filter(|seat| seat.version > to);
        let turns = newer.map(|seat| turn(draft, seat, to)).collect::<Result<Vec<_>, _>>()?;
        let lowers = to.series() < route.running.newest.series();
        phase(draft, &format!("{} to {to}", view.kind.name), |draft| {
            if lowers {
                let why = format!("until every member's storage is fit for {}", to.short());
                on_cluster(draft, route, why, VersionOp::Lower(to.series()));
                draft.flush();
            }
            roll::roll(draft, view, turns)?;
            let is_one_series = draft.current(view).seats.iter().all(|seat| seat.version.series() == to.series());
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
        let (cluster, to) = (route.view.kind.name, route.to);
        if route.steps.is_empty() && !route.is_downgrading() {
            draft.note(Diagnostic::new(format!("{cluster} already runs {to}")));
            continue;
        }
        goal::require_fit(&route.view)?;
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
        // Retries must not push out the snapshot from before the first member moved.
        for route in moving.iter().filter(|_| goal.was_begun) {
            draft.update_cluster(&route.view, |view| {
                view.seats.iter_mut().for_each(|s| s.host.layout.backup_retention = None)
            });
        }
        moving.iter().try_for_each(|route| snapshot::before(draft, &route.view, "the change of version", None))?;
        record(
            draft,
            "the target, for a run that has to finish this one",
            Some(Operation::ChangeVersion(goal.change.clone())),
        );
        Ok(())
    })
}

fn finish(draft: &mut Draft<'_>, goal: &Goal) -> Result<(), Refusal> {
    if !goal.was_begun && goal.routes.iter().all(|route| route.steps.is_empty()) {
        return Ok(());
    }
    phase(draft, "tidy up", |draft| {
        releases::link_tools(draft);
        // An interrupted restart leaves the old version's files, to which no later one may fall back.
        let seats: Vec<Seat> = goal.routes.iter().flat_map(|route| draft.current(&route.view).seats).collect();
        for seat in seats.iter().filter(|seat| seat.pulse == Pulse::Serving) {
            draft.edit(&seat.host.name, |files| configure::forget_previous(files, seat));
        }
        // After a downgrade the newer release is the previous one, and no older one has become obsolete.
        if goal.change.direction == Direction::Up {
            draft.given.spec.members().for_each(|host| releases::prune(draft, host, &goal.routes));
        }
        record(draft, "the change of version is finished", None);
        Ok(())
    })
}

fn record(draft: &mut Draft<'_>, why: &str, operation: Option<Operation>) {
    for host in draft.given.spec.members() {
        draft.edit(&host.name, |files| files.amend_record(why, |record| record.operation.clone_from(&operation)));
    }
    draft.survey.operation = operation;
}

fn turn(draft: &Draft<'_>, seat: &Seat, release: Version) -> Result<Turn, Refusal> {
    let why = format!("{} to {release}", seat.version);
    let seat = Seat { version: release, ..seat.clone() };
    let files = render::member_files(draft.given, &seat, draft.host(&seat.host.name)?)?;
    Ok(Turn { seat, why, files: Some(files) })
}

/// `None` for a member that an interrupted run has already restarted in this way.
fn cleaning_turn(draft: &Draft<'_>, seat: &Seat, release: Version) -> Result<Option<Turn>, Refusal> {
    const CLEANING: &str = "with the v2 API off and frequent raft snapshots, to clear its log";
    let why =
        if seat.version < release { format!("{} to {release}, {CLEANING}", seat.version) } else { CLEANING.into() };
    let seat = Seat { version: seat.version.max(release), ..seat.clone() };
    let files = render::member_files(draft.given, &legacy::while_cleaning(&seat), draft.host(&seat.host.name)?)?;
    let is_due = !configure::restart_reasons(draft, &seat, &files)?.is_empty();
    Ok(is_due.then_some(Turn { seat, why, files: Some(files) }))
}

fn settle(draft: &mut Draft<'_>, route: &Route, release: Version) {
    let why = format!("until every member reports the cluster version {}", release.short());
    on_cluster(draft, route, why, VersionOp::Settle(release.series()));
}

/// Any member can carry such a change out.
fn on_cluster(draft: &mut Draft<'_>, route: &Route, why: String, op: VersionOp) {
    if let Some(seat) = route.view.seats.first() {
        draft.queue(route.view.kind.name, route.view.change(&seat.host.name, why, ClusterOp::Version(op)));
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
