//! Which release each cluster is meant to end on, and whether it is fit to set out.

use super::path::{self, Span};
use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::host::record::{Direction, Operation, VersionChange};
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Liveness, MemberState};
use crate::version::Version;

/// One cluster's way to its target.
pub struct Route {
    /// As it was observed.
    pub state: ClusterState,
    pub running: Span,
    pub to: Version,
    pub steps: Vec<Version>,
}

impl Route {
    pub fn is_downgrading(&self) -> bool {
        self.state.health.reports().any(|report| report.status.downgrading_to.is_some())
    }
}

pub struct Goal {
    pub routes: Vec<Route>,
    /// What the hosts remember while it is under way.
    pub change: VersionChange,
    pub was_begun: bool,
}

/// The command line wins over an unfinished change, and that over the inventory.
pub fn find(draft: &mut Draft<'_>, direction: Direction) -> Result<Goal, Refusal> {
    let request = draft.given.request;
    let recorded = match &draft.site.operation {
        Some(Operation::ChangeVersion(change)) => Some(change.clone()),
        _ => None,
    };
    let takes_over = recorded.as_ref().is_some_and(|recorded| {
        (request.cluster.is_none() || request.cluster == recorded.cluster)
            && (request.to.is_some() || direction == recorded.direction)
    });
    draft.require_no_operation(|_| takes_over)?;
    let asked = VersionChange { direction, to: request.to, via: request.via.clone(), cluster: request.cluster.clone() };
    let mut change = match recorded.clone().filter(|_| request.to.is_none()) {
        Some(recorded) if asked.via.is_empty() => recorded,
        Some(recorded) => VersionChange { via: asked.via, ..recorded },
        None => asked,
    };
    let mut routes = Vec::new();
    for state in draft.live_clusters()? {
        if change.cluster.as_ref().is_none_or(|name| name == state.kind.name) {
            routes.extend(route(draft, state, &change)?);
        }
    }
    // A target from `-e`, or from an inventory that is edited meanwhile, must survive an interruption.
    let shared = routes.first().map(|first| first.to).filter(|to| routes.iter().all(|route| route.to == *to));
    change.to = change.to.or(shared);
    Ok(Goal { routes, change, was_begun: recorded.is_some() })
}

fn route(draft: &mut Draft<'_>, state: ClusterState, change: &VersionChange) -> Result<Option<Route>, Refusal> {
    let cluster = state.kind.name;
    // What a silent host runs is unknown, so not even "nothing to do" can be said without it.
    draft.require_hosts(state.members.iter().map(|member| &member.host), "a change of version")?;
    let Some(running) = Span::of(state.members.iter().map(|member| member.version)) else { return Ok(None) };
    let to = match (change.to, change.direction) {
        (Some(to), _) => to,
        (None, Direction::Up) => inventory_target(draft, &state, running)?,
        (None, Direction::Down) => {
            return Err(Reason::Usage
                .refuse("a downgrade needs a target")
                .hint("run `etcdform downgrade --to VERSION`"));
        }
    };
    let steps = match change.direction {
        Direction::Up => path::up(cluster, running, to, &change.via)?,
        Direction::Down => path::down(cluster, running, to)?,
    };
    if let Some(stated) = state.spec.version.filter(|stated| *stated != to && change.to.is_some()) {
        draft.note(Diagnostic::new(format!("the inventory says {stated}")).hint(format!("set etcd_version: {to}")));
    }
    Ok(Some(Route { state, running, to, steps }))
}

fn inventory_target(draft: &mut Draft<'_>, state: &ClusterState, running: Span) -> Result<Version, Refusal> {
    let (cluster, newest) = (state.kind.name, running.newest);
    match state.spec.version {
        Some(stated) if stated < newest => {
            let message =
                format!("{cluster} runs {newest}, which is newer than the inventory's {stated}, and stays on it");
            draft.note(Diagnostic::new(message).hint(format!("set etcd_version: {newest}")));
            Ok(newest)
        }
        Some(stated) => Ok(stated),
        None if running.oldest < newest => Ok(newest),
        None => {
            let example = path::suggestion(newest)
                .map_or_else(|| format!("a release later than {newest}"), |release| format!("for example {release}"));
            Err(Reason::Usage
                .refuse(format!("{cluster} runs {newest}, and nothing says which version to upgrade to"))
                .hint(format!("pass --to or set etcd_version: {example}")))
        }
    }
}

/// A release that some member runs already is the end or the undoing of a step, and that must stay possible.
pub fn require_safe_releases(draft: &mut Draft<'_>, route: &Route) -> Result<(), Refusal> {
    let is_new = |step: &&Version| route.state.members.iter().all(|member| member.version != **step);
    let is_begun = |step: &Version| match &draft.site.operation {
        Some(Operation::ChangeVersion(begun)) => begun.to == Some(*step) || begun.via.contains(step),
        _ => false,
    };
    let steps: Vec<(Version, bool)> = route.steps.iter().filter(is_new).map(|step| (*step, is_begun(step))).collect();
    for (step, is_begun) in steps {
        match diagnose::data_loss(route.state.kind.name, step) {
            Some(risk) if is_begun || draft.given.request.allow_known_faults => draft.warn(risk),
            Some(risk) => {
                return Err(Reason::Version.because(risk.detail("--allow-known-faults goes there all the same")));
            }
            None => {}
        }
    }
    let too_old = diagnose::too_old_for_kubernetes(draft.given.facts, route.to);
    too_old.into_iter().for_each(|message| draft.warn(Diagnostic::new(message).hint("choose a later release")));
    Ok(())
}

/// Every member must take each step, or the cluster's version would never follow.
pub fn require_fit(state: &ClusterState) -> Result<(), Refusal> {
    let mut faults: Vec<(String, String)> = state.members.iter().filter_map(|member| fault(state, member)).collect();
    faults.extend(state.unlisted_members.iter().map(|unlisted| {
        let hint = "add it to the inventory, or remove it with `etcdform apply --prune`";
        (format!("{} is a member, but is not in the inventory", unlisted.label()), hint.to_owned())
    }));
    let Some((_, hint)) = faults.first() else { return Ok(()) };
    Err(Reason::Unhealthy
        .refuse(format!("{} can change its version only while every member is healthy", state.kind.name))
        .details(faults.iter().map(|(fault, _)| fault))
        .hint(hint))
}

/// With the way to mend it.
fn fault(state: &ClusterState, member: &MemberState) -> Option<(String, String)> {
    let host = &member.host.name;
    let apply = || "run `etcdform apply` first".to_owned();
    let alarms = member.id.and_then(|id| state.health.report(id)).map(|report| report.status.errors.join(", "));
    let (what, hint) = if member.held {
        ("is held down".to_owned(), format!("run `etcdform member start {host}`"))
    } else if member.lacks_manifest() {
        ("has no manifest".to_owned(), "see `etcdform status`".to_owned())
    } else if !member.is_established() {
        ("has not joined".to_owned(), apply())
    } else if member.is_adoptable() {
        ("runs under another tool's unit, and has not been adopted".to_owned(), apply())
    } else if member.liveness == Liveness::Down {
        ("is not running".to_owned(), apply())
    } else if member.liveness.is_in_doubt() {
        ("is not serving".to_owned(), "see `etcdform doctor`".to_owned())
    } else if member.old_peer_url().is_some() {
        ("has another address in the inventory".to_owned(), apply())
    } else {
        (format!("reports {}", alarms.filter(|alarms| !alarms.is_empty())?), "see `etcdform status`".to_owned())
    };
    Some((format!("{host} {what}"), hint))
}
