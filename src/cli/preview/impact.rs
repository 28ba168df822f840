//! What a plan will stop, remove or lose: the first thing that it says, and the last.

use std::collections::BTreeMap;

use indexmap::{IndexMap, IndexSet};

use crate::cli::output::printable;
use crate::plan::effects::{Disruption, Loss, Membership, Stop};
use crate::plan::{Change, Ending, Plan};
use crate::units::{count, list};

pub const TITLE: &str = "What will stop, be removed or be lost";

/// Whether a person must be told of it ahead of everything else.
pub fn is_felt(disruption: Disruption) -> bool {
    !matches!(disruption, Disruption::Bootstrap | Disruption::Add | Disruption::Command)
}

fn felt(plan: &Plan) -> BTreeMap<Disruption, Vec<&Change>> {
    let mut felt: BTreeMap<Disruption, Vec<&Change>> = BTreeMap::new();
    for change in plan.shown_changes() {
        for disruption in change.effects().disruptions().into_iter().filter(|disruption| is_felt(*disruption)) {
            felt.entry(disruption).or_default().push(change);
        }
    }
    felt
}

pub fn lines(plan: &Plan) -> Vec<String> {
    let mut lines = Vec::new();
    for (disruption, changes) in felt(plan) {
        let mut by_cluster: IndexMap<&str, Vec<&Change>> = IndexMap::new();
        for change in changes {
            by_cluster.entry(change.cluster().map_or("", |kind| kind.name)).or_default().push(change);
        }
        lines.extend(by_cluster.iter().filter_map(|(cluster, changes)| sentence(disruption, cluster, changes)));
    }
    let rebuilds = |change: &&Change| matches!(change.effects().changes_members, Some(Membership::Rebuilt(_)));
    let rebuilt: IndexSet<&str> =
        plan.shown_changes().filter(rebuilds).filter_map(|change| Some(change.cluster()?.name)).collect();
    lines.extend(
        rebuilt
            .iter()
            .map(|cluster| format!("{cluster} loses every write that is not in the data that it is rebuilt from")),
    );
    lines.extend(plan.later_disruptions.iter().cloned());
    lines.iter().map(|line| printable(line)).collect()
}

fn sentence(disruption: Disruption, cluster: &str, changes: &[&Change]) -> Option<String> {
    let places: IndexSet<&String> = changes.iter().map(|change| &change.host).collect();
    let hosts = list(&places);
    let all_stop = changes.iter().any(|change| change.effects().stops == Some(Stop::WholeCluster));
    Some(match disruption {
        Disruption::Restart if changes.len() > places.len() => {
            format!("{cluster} restarts on {hosts}, {} times in all", changes.len())
        }
        Disruption::Restart => format!("{cluster} restarts on {hosts}"),
        Disruption::Stop if all_stop => format!("{cluster} stops serving altogether, as it stops on {hosts}"),
        Disruption::Stop => format!("{cluster} stops on {hosts}"),
        Disruption::Pause => format!("{cluster} answers nothing for a while on {hosts}, one at a time"),
        Disruption::Remove => format!("the member of {cluster} is removed on {hosts}"),
        Disruption::Discard(Loss::History) => format!("{cluster} loses the earlier values of its keys"),
        Disruption::Discard(Loss::Values) => format!("{cluster} loses the present values of the overwritten keys"),
        Disruption::Discard(Loss::NewerFormat) => format!("{cluster} loses what only its present version can store"),
        Disruption::Discard(Loss::SetAside) => format!("the present data of {cluster} is set aside on {hosts}"),
        Disruption::Discard(Loss::Purge) => format!("the data of {cluster} is deleted for good on {hosts}"),
        Disruption::ApiServer => format!("the API server restarts on {hosts}"),
        Disruption::Trust => format!("the trusted CAs change on {hosts}"),
        Disruption::Bootstrap | Disruption::Add | Disruption::Command => return None,
    })
}

/// The last line, which agrees with the exit code.
pub fn summary(plan: &Plan) -> String {
    let hosts: IndexSet<&String> = plan.shown_changes().map(|change| &change.host).collect();
    let left = if !plan.left_undone.is_empty() {
        Some(format!("{} to mend", count(plan.left_undone.len(), "error")))
    } else if plan.upgrade_due {
        Some("an upgrade pending".to_owned())
    } else if matches!(plan.ending, Ending::Paused(_)) {
        Some("a pause for you to act".to_owned())
    } else {
        (hosts.is_empty() && !plan.closes_plain_listeners.is_empty()).then(|| "a plain listener still open".to_owned())
    };
    let digest = plan.digest();
    if hosts.is_empty() {
        return match left {
            Some(left) => format!("Nothing for this command to change, with {left}. Digest {digest}"),
            None => format!("No changes. Digest {digest}"),
        };
    }
    let felt = felt(plan);
    let stops =
        [Disruption::Restart, Disruption::Stop, Disruption::ApiServer].iter().any(|stop| felt.contains_key(stop));
    let calm = (!stops && plan.later_disruptions.is_empty()).then(|| "no restarts".to_owned());
    let told = felt.iter().filter_map(|(disruption, changes)| tally(*disruption, changes));
    let later = (!plan.later_disruptions.is_empty()).then(|| "restarts in a later stage".to_owned());
    let told: Vec<String> = calm.into_iter().chain(told).chain(later).chain(left).collect();
    let (changes, hosts) = (count(plan.shown_changes().count(), "change"), count(hosts.len(), "host"));
    format!("Plan: {changes} on {hosts}, {}. Digest {digest}", told.join(", "))
}

fn tally(disruption: Disruption, changes: &[&Change]) -> Option<String> {
    let members: IndexSet<_> =
        changes.iter().map(|change| (&change.host, change.cluster().map(|kind| kind.name))).collect();
    let members = count(members.len(), "member");
    Some(match disruption {
        Disruption::Restart => count(changes.len(), "restart"),
        Disruption::Stop => format!("{members} stopped"),
        Disruption::Pause => format!("{members} paused"),
        Disruption::Remove => format!("{members} removed"),
        Disruption::Discard(Loss::History) => "history dropped".to_owned(),
        Disruption::Discard(Loss::Values) => "live keys overwritten".to_owned(),
        Disruption::Discard(Loss::NewerFormat) => "storage downgraded".to_owned(),
        Disruption::Discard(Loss::SetAside) => format!("the data of {members} set aside"),
        Disruption::Discard(Loss::Purge) => format!("the data of {members} deleted"),
        Disruption::ApiServer => count(changes.len(), "API server restart"),
        Disruption::Trust => "the trusted CAs changed".to_owned(),
        Disruption::Bootstrap | Disruption::Add | Disruption::Command => return None,
    })
}
