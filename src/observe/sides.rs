//! Sorts the members that serve into the clusters that they form. More than one is a split brain.

use super::{Probe, Report};

/// IDs alone cannot tell: a forced new cluster keeps the old ones, and restores by hand all get the default ones.
fn are_together(one: &Report, other: &Report) -> bool {
    let lists =
        |report: &Report, member: &Report| report.members.iter().flatten().any(|peer| peer.id == member.status.member);
    one.status.cluster == other.status.cluster
        && one.status.member != other.status.member
        && lists(one, other)
        && lists(other, one)
}

/// Each side's probes all have a report.
pub(super) fn of<'a>(probes: impl Iterator<Item = &'a Probe>) -> Vec<Vec<&'a Probe>> {
    let mut sides: Vec<Vec<&Probe>> = Vec::new();
    for probe in probes {
        let Some(report) = probe.report().filter(|report| report.serving) else { continue };
        // Copies of whole hosts list each other. A side has each member only once.
        let admits = |side: &Vec<&Probe>| {
            let mut reports = side.iter().filter_map(|other| other.report());
            reports.clone().all(|other| other.status.member != report.status.member)
                && reports.any(|other| are_together(report, other))
        };
        match sides.iter_mut().find(|side| admits(side)) {
            Some(side) => side.push(probe),
            None => sides.push(vec![probe]),
        }
    }
    sides
}
