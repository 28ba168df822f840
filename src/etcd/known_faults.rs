//! etcd's known faults, advisories and ends of life, and the oldest etcd that each Kubernetes takes.
//!
//! docs/upgrades.md says how to bring these tables up to date.

use serde::Serialize;

use self::Harm::{BlocksStart, LosesData, LosesDataInAPowerCut, Security, WrongAnswers};
use crate::units::{Timestamp, rfc3339};
use crate::version::Version;

/// When the tables were last compared with upstream.
pub const CHECKED: &str = "2027-01-04";

/// The gravest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Harm {
    /// No upgrade or downgrade goes to such a release unasked.
    LosesData,
    /// On one member, and only if its host fails at that moment.
    LosesDataInAPowerCut,
    Security,
    BlocksStart,
    WrongAnswers,
}

pub struct Fault {
    /// A number among etcd's issues and pull requests, an advisory's name, or the file that was fixed.
    pub source: &'static str,
    pub harm: Harm,
    pub what: &'static str,
    /// For each minor version that has it: that number, the first patch with it, and the first without.
    spans: &'static [(u32, u32, u32)],
}

/// No release of that minor version has a fix.
const OPEN: u32 = u32::MAX;

const fn fault(source: &'static str, harm: Harm, what: &'static str, spans: &'static [(u32, u32, u32)]) -> Fault {
    Fault { source, harm, what, spans }
}

#[rustfmt::skip]
const FAULTS: &[Fault] = &[
    fault("11613", LosesData, "a defragmentation can corrupt the database", &[(4, 0, 4)]),
    // 3.4.8 and 3.5.3 have the next two fixes, but upstream advises the patch after each.
    fault("11652", LosesData, "with authentication on, members can diverge after a restart", &[(4, 0, 9)]),
    fault("13766", LosesData, "a crash under load can silently drop writes on one member", &[(5, 0, 4)]),
    fault("14370", LosesData, "a cluster of one can lose an acknowledged write", &[(4, 0, 21), (5, 0, 5)]),
    fault("14571", LosesData, "with authentication on, a member that caught up can diverge", &[(4, 0, 22), (5, 0, 6)]),
    fault("14685", LosesData, "a crash in a defragmentation leaves the members' revisions different", &[(5, 0, 6)]),
    fault("18799", LosesData, "a transaction that fails can be partly applied", &[(5, 5, 17)]),
    fault("20653", LosesData, "a defragmentation can corrupt a member that is receiving a snapshot", &[(4, 0, 38), (5, 0, 23), (6, 0, 5)]),
    fault("18667", LosesData, "members can diverge after a transaction reads a compacted revision", &[(4, 0, OPEN), (5, 0, OPEN), (6, 0, OPEN)]),
    fault("backend.go", LosesDataInAPowerCut, "a power cut just after a defragmentation can undo a member's later writes", &[(4, 0, OPEN), (5, 0, 37), (6, 0, 18), (7, 0, 5)]),
    fault("CVE-2020-15115", Security, "the findings of the 2020 audit, mostly about authentication", &[(4, 0, 10)]),
    fault("CVE-2021-28235", Security, "a password stays in memory after a login", &[(4, 0, 25), (5, 0, 8)]),
    fault("15815", Security, "with authentication on, a lease reveals the names of keys", &[(4, 0, 26), (5, 0, 9)]),
    fault("CVE-2026-33413", Security, "with authentication on, some calls are not checked", &[(4, 0, 42), (5, 0, 28), (6, 0, 9)]),
    fault("CVE-2026-33343", Security, "with authentication on, nested transactions ignore roles", &[(4, 0, 42), (5, 0, 28), (6, 0, 9)]),
    fault("CVE-2026-44283", Security, "with authentication on, a put in a transaction can read past a role", &[(4, 0, 44), (5, 0, 30), (6, 0, 11)]),
    fault("GHSA-3wh4-j44w-pg92", Security, "with separate HTTP listeners, revoked certificates get in", &[(4, 0, OPEN), (5, 0, 32), (6, 0, 13)]),
    fault("GHSA-xg4h-6gfc-h4m8", Security, "with authentication on, a watch can read past its role", &[(4, 0, OPEN), (5, 0, 33), (6, 0, 14), (7, 0, 1)]),
    fault("GHSA-6vch-q96h-7gc3", Security, "anyone who reaches a port can exhaust a member with unfinished handshakes", &[(4, 0, OPEN), (5, 0, 33), (6, 0, 14), (7, 0, 1)]),
    fault("19563", BlocksStart, "a promoted learner is not recorded, which breaks the move from 3.5 to 3.6", &[(5, 1, 24), (6, 0, 4)]),
    fault("20995", BlocksStart, "removed members come back after the move to 3.6", &[(5, 0, 26)]),
    fault("22340", BlocksStart, "a power cut after receiving a snapshot can leave a member unable to start", &[(4, 0, OPEN), (5, 0, 35), (6, 0, 15), (7, 0, 2)]),
    fault("22685", BlocksStart, "--force-new-cluster can leave a member unable to start", &[(5, 22, 36), (6, 1, 17), (7, 0, 4)]),
    fault("apply.go", BlocksStart, "a member can crash on log entries that 3.5 wrote", &[(7, 0, 4)]),
    fault("15271", WrongAnswers, "a watch can go back in time", &[(4, 0, 25), (5, 0, 8)]),
    fault("17529", WrongAnswers, "a watch can lose events", &[(4, 0, 31), (5, 0, 13)]),
    fault("17780", WrongAnswers, "the revision can fall after a crash in a compaction", &[(4, 0, 32), (5, 0, 14)]),
    fault("19179", WrongAnswers, "a watch can miss a deletion at a compaction", &[(4, 0, 36), (5, 0, 18)]),
    fault("20221", WrongAnswers, "a watch on a future revision can get old events", &[(4, 0, 38), (5, 0, 22), (6, 0, 2)]),
    fault("20418", WrongAnswers, "a member that was paused can give stale reads", &[(4, 20, 42), (5, 0, 28), (6, 0, 9)]),
    fault("22652", WrongAnswers, "a leader that removed itself can give stale reads", &[(5, 0, 36)]),
];

/// By minor version, the last day on which upstream fixes it.
const ENDS_OF_LIFE: [(u32, &str); 2] = [(4, "2026-05-15"), (5, "2027-07-08")];

/// From each release of Kubernetes 1 on, the oldest etcd that its kubeadm accepts.
const KUBERNETES_NEEDS: [((u32, u32), Version); 9] = [
    ((28, 0), Version::v3(4, 13)),
    ((31, 0), Version::v3(5, 11)),
    ((31, 14), Version::v3(5, 24)),
    ((32, 0), Version::v3(5, 11)),
    ((32, 10), Version::v3(5, 24)),
    ((33, 0), Version::v3(5, 11)),
    ((33, 6), Version::v3(5, 24)),
    ((34, 0), Version::v3(5, 21)),
    ((34, 2), Version::v3(5, 24)),
];

/// A fault that one release has.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Advisory {
    pub source: &'static str,
    pub harm: Harm,
    pub what: &'static str,
    /// In the same minor version.
    pub fixed_in: Option<Version>,
}

impl Advisory {
    pub fn loses_data(&self) -> bool {
        self.harm <= LosesDataInAPowerCut
    }

    /// Whether it bars a step to a release. One without a fix would bar the whole minor version.
    pub fn bars(&self) -> bool {
        self.harm == LosesData && self.fixed_in.is_some()
    }
}

impl std::fmt::Display for Advisory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let fix =
            self.fixed_in.map_or_else(|| "not fixed in this minor version".into(), |fix| format!("fixed in {fix}"));
        write!(f, "{} ({}; {fix})", self.what, self.source)
    }
}

/// The gravest come first.
pub fn of(version: Version) -> Vec<Advisory> {
    let advisory = |&Fault { source, harm, what, spans }: &Fault| {
        let has_it =
            |(minor, from, fix): &&(u32, u32, u32)| *minor == version.minor && (*from..*fix).contains(&version.patch);
        let (.., patch) = *spans.iter().find(has_it).filter(|_| version.major == 3)?;
        Some(Advisory { source, harm, what, fixed_in: (patch != OPEN).then_some(Version { patch, ..version }) })
    };
    FAULTS.iter().filter_map(advisory).collect()
}

/// The first release from this one on that has the fix of every fault which `matters`, even of one that came in later.
pub fn first_safe(version: Version, matters: impl Fn(&Advisory) -> bool + Copy) -> Version {
    let fixes = of(version).into_iter().filter(matters).filter_map(|advisory| advisory.fixed_in);
    fixes.max().map_or(version, |fix| first_safe(fix, matters))
}

/// The day on which its minor version ended, if it has.
pub fn ended(version: Version, now: Timestamp) -> Option<&'static str> {
    let (_, day) = ENDS_OF_LIFE.into_iter().find(|(minor, _)| Version::v3(*minor, 0) == version.series())?;
    (rfc3339(now).get(..day.len()) > Some(day)).then_some(day)
}

pub fn needed_by(kubernetes: Version) -> Option<Version> {
    let row = KUBERNETES_NEEDS.iter().rfind(|(from, _)| *from <= (kubernetes.minor, kubernetes.patch));
    row.map(|(_, etcd)| *etcd).filter(|_| kubernetes.major == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(text: &str) -> Version {
        text.parse().unwrap()
    }

    #[test]
    fn the_tables_are_in_order_and_the_default_releases_have_every_fix() {
        assert!(FAULTS.is_sorted_by_key(|fault| fault.harm) && KUBERNETES_NEEDS.is_sorted());
        assert!(FAULTS.iter().flat_map(|fault| fault.spans).all(|(_, from, fix)| from < fix));
        assert_eq!(Version::PINNED.map(|pinned| first_safe(pinned, |_| true)), Version::PINNED);
    }

    #[test]
    fn the_first_safe_release_is_past_faults_that_came_in_on_the_way() {
        let barring = |text| first_safe(version(text), Advisory::bars).to_string();
        assert_eq!(
            ["3.4.3", "3.5.2", "3.5.23", "3.6.4", "3.9.0"].map(barring),
            ["3.4.38", "3.5.23", "3.5.23", "3.6.5", "3.9.0"]
        );
        // --force-new-cluster broke in 3.5.22, before the fix that 3.5.21 lacks.
        assert_eq!(first_safe(version("3.5.21"), |one| ["19563", "22685"].contains(&one.source)), version("3.5.36"));
    }

    #[test]
    fn a_minor_version_ends_after_its_last_day_and_a_kubernetes_patch_can_raise_its_need() {
        const LAST_DAY: Timestamp = 1_778_803_200;
        assert_eq!([0, 86_400].map(|later| ended(version("3.4.45"), LAST_DAY + later)), [None, Some("2026-05-15")]);
        let needs =
            ["1.27.0", "1.33.5", "1.33.6", "1.37.0"].map(|text| needed_by(version(text)).map(|etcd| etcd.patch));
        assert_eq!(needs, [None, Some(11), Some(24), Some(24)]);
    }
}
