//! The releases that a cluster passes through.

use std::collections::BTreeSet;

use crate::host::v2;
use crate::refusal::{Reason, Refusal};
use crate::version::Version;

/// The earliest release from which each series may be left. A series that is not listed has no such limit.
const FLOORS: [Version; 2] = [v2::FIRST_CHECKER, Version::v3(6, 11)];
/// The first series that etcd's downgrade API can leave.
const DOWNGRADE_API: Version = Version::v3(6, 0);

/// The oldest and newest releases that a cluster's members run.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub oldest: Version,
    pub newest: Version,
}

impl Span {
    pub fn of(versions: impl Iterator<Item = Version> + Clone) -> Option<Self> {
        Some(Self { oldest: versions.clone().min()?, newest: versions.max()? })
    }

    pub fn is_one_series(self) -> bool {
        self.oldest.series() == self.newest.series()
    }
}

/// In order, ending with `to`. A release in `via` that the cluster is past is left out, so a command can be repeated.
pub fn up(cluster: &str, running: Span, to: Version, via: &[Version]) -> Result<Vec<Version>, Refusal> {
    let Span { oldest, newest } = running;
    if to < newest {
        return Err(Reason::Version
            .refuse(format!("{cluster} runs {newest}, which is newer than {to}"))
            .hint(format!("to go back, run `etcdform downgrade --to {to}`")));
    }
    if to.major != oldest.major {
        return Err(Reason::Version.refuse(format!("no way is known from etcd {oldest} to {to}")));
    }
    if let Some(beyond) = via.iter().find(|step| **step > to) {
        return Err(Reason::Usage.refuse(format!("--via {beyond} is not on the way to {to}")));
    }
    let mut steps: BTreeSet<Version> = via.iter().copied().chain([to]).filter(|step| *step > oldest).collect();
    for minor in oldest.minor..to.minor {
        let series = Version { minor, ..oldest.series() };
        let floor = FLOORS.into_iter().find(|floor| floor.series() == series).unwrap_or(series);
        let fits = |version: &Version| version.series() == series && *version >= floor;
        match steps.iter().rfind(|step| step.series() == series) {
            Some(picked) if fits(picked) => {}
            Some(picked) => {
                return Err(Reason::Version
                    .refuse(format!("{picked} is too early to be upgraded to the next series"))
                    .hint(format!("pass --via {floor}, or a later release of {}", series.short())));
            }
            None if fits(&oldest) => {}
            // An interrupted upgrade goes on with the release that it had begun.
            None => drop(steps.insert([newest].into_iter().chain(Version::PINNED).find(fits).ok_or_else(|| {
                Reason::Usage
                    .refuse(format!("the way from {oldest} to {to} leads through {}", series.short()))
                    .hint(format!("name a release of {} with --via", series.short()))
            })?)),
        }
    }
    Ok(steps.into_iter().collect())
}

/// One step, or none.
pub fn down(cluster: &str, running: Span, to: Version) -> Result<Vec<Version>, Refusal> {
    let Span { oldest, newest } = running;
    let refuse =
        |why: &str| Reason::Version.refuse(format!("{cluster} cannot go back from {newest} to {to}")).detail(why);
    if to > newest {
        return Err(Reason::Version
            .refuse(format!("{cluster} runs {newest}, which is older than {to}"))
            .hint(format!("run `etcdform upgrade --to {to}`")));
    }
    // While a member still runs that series, the cluster's version has not risen above it.
    if to.series() >= oldest.series() {
        return Ok((to < newest).then_some(to).into_iter().collect());
    }
    if newest < DOWNGRADE_API {
        return Err(refuse(&format!("etcd {} has no working downgrade", newest.short()))
            .hint("rebuild the cluster on the older release, and restore a snapshot from before the upgrade"));
    }
    if to.major != newest.major || newest.minor.saturating_sub(to.minor) > 1 {
        let between = Version { minor: newest.minor.saturating_sub(1), ..newest };
        return Err(refuse("etcd goes back one minor version at a time")
            .hint(format!("downgrade to a release of {} first", between.short())));
    }
    Ok(vec![to])
}

/// A release worth naming to someone who gave no target.
pub fn suggestion(newest: Version) -> Option<Version> {
    Version::PINNED.into_iter().filter(|pinned| *pinned > newest).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn versions(text: &str) -> Vec<Version> {
        text.split_whitespace().map(|version| version.parse().unwrap()).collect()
    }

    fn span(running: &str) -> Span {
        Span::of(versions(running).into_iter()).unwrap()
    }

    fn shown(path: Result<Vec<Version>, Refusal>) -> String {
        match path {
            Ok(steps) => steps.iter().map(Version::to_string).collect::<Vec<_>>().join(" "),
            Err(refusal) => format!("{:?}: {}", refusal.reason, refusal.diagnostic),
        }
    }

    fn going_up(running: &str, to: &str, via: &str) -> String {
        shown(up("etcd", span(running), to.parse().unwrap(), &versions(via)))
    }

    fn going_down(running: &str, to: &str) -> String {
        shown(down("etcd", span(running), to.parse().unwrap()))
    }

    #[test]
    fn each_series_is_left_from_a_late_enough_release() {
        assert_eq!(going_up("3.4.23", "3.7.4", ""), "3.5.37 3.6.18 3.7.4");
        assert_eq!(going_up("3.5.31", "3.6.2", ""), "3.5.37 3.6.2");
        assert_eq!(going_up("3.5.32", "3.6.2", ""), "3.6.2");
        assert_eq!(going_up("3.6.10", "3.7.0", ""), "3.6.18 3.7.0");
        assert_eq!(going_up("3.6.11", "3.7.0", ""), "3.7.0");
        assert_eq!(going_up("3.4.3", "3.5.1", ""), "3.5.1");
        assert_eq!(going_up("3.5.9", "3.5.10", ""), "3.5.10");
        assert_eq!(going_up("3.6.14", "3.6.14", ""), "");
    }

    #[test]
    fn via_picks_some_or_all_of_the_steps() {
        assert_eq!(going_up("3.4.23", "3.7.4", "3.6.17 3.5.36"), "3.5.36 3.6.17 3.7.4");
        assert_eq!(going_up("3.4.23", "3.7.4", "3.4.45 3.6.17"), "3.4.45 3.5.37 3.6.17 3.7.4");
        assert_eq!(going_up("3.4.23", "3.6.0", "3.5.16 3.5.36"), "3.5.16 3.5.36 3.6.0");
        assert!(going_up("3.4.23", "3.6.0", "3.5.16").starts_with("Version: 3.5.16 is too early"));
        assert!(going_up("3.4.23", "3.5.9", "3.6.1").starts_with("Usage: --via 3.6.1 is not on the way"));
    }

    #[test]
    fn an_interrupted_upgrade_goes_on_from_where_it_is() {
        assert_eq!(going_up("3.4.23 3.5.36", "3.6.17", ""), "3.5.36 3.6.17");
        assert_eq!(going_up("3.5.36 3.6.17", "3.7.4", "3.5.36 3.6.17"), "3.6.17 3.7.4");
        assert_eq!(going_up("3.6.17 3.7.4", "3.7.4", "3.5.36 3.6.17"), "3.7.4");
        assert_eq!(going_up("3.5.16 3.6.17", "3.6.17", ""), "3.5.37 3.6.17");
    }

    #[test]
    fn no_series_is_too_new() {
        assert_eq!(going_up("3.7.4", "3.8.1", ""), "3.8.1");
        assert_eq!(going_up("3.6.14", "3.9.0", "3.7.9 3.8.2"), "3.7.9 3.8.2 3.9.0");
        assert!(going_up("3.6.14", "3.4000000000.0", "").ends_with("name a release of 3.7 with --via"));
        assert_eq!(going_down("3.9.0", "3.8.2"), "3.8.2");
    }

    #[test]
    fn neither_command_goes_the_other_way() {
        assert!(going_up("3.5.36 3.6.17", "3.5.36", "").ends_with("`etcdform downgrade --to 3.5.36`"));
        assert!(going_down("3.5.36", "3.6.17").ends_with("`etcdform upgrade --to 3.6.17`"));
        assert!(going_up("3.6.14", "4.0.0", "").starts_with("Version: "));
    }

    #[test]
    fn a_downgrade_is_a_patch_one_minor_from_3_6_on_or_the_undoing_of_an_unfinished_step() {
        for (running, to) in
            [("3.5.36", "3.5.16"), ("3.7.4", "3.6.17"), ("3.6.17", "3.5.36"), ("3.4.23 3.5.36", "3.4.23")]
        {
            assert_eq!(going_down(running, to), to);
        }
        assert_eq!(going_down("3.6.17", "3.6.17"), "");
        assert!(going_down("3.5.36", "3.4.45").contains("3.5 has no working downgrade"));
        for (running, to) in [("3.7.4", "3.5.36"), ("3.6.17 3.7.4", "3.5.36"), ("3.6.17", "2.5.0")] {
            assert!(going_down(running, to).contains("one minor version at a time"), "{running} to {to}");
        }
    }
}
