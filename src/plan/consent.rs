//! Holds a later plan of a run to what the preview showed.

use super::effects::{Disruption, Interruption, Loss, Stop};
use super::{Change, Plan};

type Key<'a> = (&'a str, Option<&'static str>, Disruption);

fn keys(change: &Change) -> impl Iterator<Item = Key<'_>> {
    let cluster = change.cluster().map(|kind| kind.name);
    change.effects().disruptions().into_iter().map(move |disruption| (change.host.as_str(), cluster, disruption))
}

/// The changes of `plan` that disrupt more than what is left of `preview` once `done` is taken from it.
pub fn unshown<'p>(plan: &'p Plan, preview: &Plan, done: &[Change]) -> Vec<&'p Change> {
    let mut shown: Vec<Key<'_>> = preview.shown_changes().flat_map(keys).collect();
    // A member that was shown as starting may be running by now.
    let starts = preview
        .shown_changes()
        .filter(|change| matches!(change.effects().stops, Some(Stop::Member { how: Interruption::Start, .. })));
    shown.extend(
        starts.map(|change| (change.host.as_str(), change.cluster().map(|kind| kind.name), Disruption::Restart)),
    );
    // A member without data that was shown as stopping and joining anew may have started, and written some, until it
    // was stopped. Its join then sets that aside.
    let stopped = preview.shown_changes().filter(|change| change.effects().stops == Some(Stop::WholeCluster));
    for (host, cluster, _) in stopped.flat_map(keys) {
        let set_aside = (host, cluster, Disruption::Discard(Loss::SetAside));
        if shown.contains(&(host, cluster, Disruption::Add)) && !shown.contains(&set_aside) {
            shown.push(set_aside);
        }
    }
    let mut spend =
        |key: Key<'_>| shown.iter().position(|shown| *shown == key).map(|index| shown.swap_remove(index)).is_some();
    for key in done.iter().flat_map(keys) {
        spend(key);
    }
    // Whether a site's command is due may depend on what the run has done so far, which no preview can know.
    let is_foreseeable = |key: &Key<'_>| key.2 != Disruption::Command || done.is_empty();
    plan.changes().filter(|change| !keys(change).filter(is_foreseeable).all(&mut spend)).collect()
}
