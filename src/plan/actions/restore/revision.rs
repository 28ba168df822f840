//! The revision at which a restored cluster starts, which must be past any that a client has seen.

use crate::units::Timestamp;
use crate::version::Version;

/// The time in microseconds. No cluster takes a million writes a second, so that is past whatever an earlier
/// restore led to, even where no host remembers it. A revision that is ahead of the clock is passed by far.
pub(super) fn next_revision(highest_known: i64, now: Timestamp) -> i64 {
    const PER_SECOND: i64 = 1_000_000;
    const BEYOND_THE_CLOCK: i64 = 1_000_000_000;
    let clock = now.saturating_mul(PER_SECOND);
    clock.max(highest_known.saturating_add(if highest_known < clock { PER_SECOND } else { BEYOND_THE_CLOCK }))
}

/// etcd's tools add it to the revision of the snapshot's latest write.
pub(super) fn bump(wanted: i64, newest: i64) -> i64 {
    const FAR: i64 = 1_000_000_000;
    Some(wanted.saturating_sub(newest)).filter(|bump| *bump > 0).unwrap_or(FAR)
}

pub(super) fn can_bump(version: Version) -> bool {
    version >= Version::v3(5, 10) || (Version::v3(4, 27)..Version::v3(5, 0)).contains(&version)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = 1_800_000_000;

    #[test]
    fn a_restore_passes_an_earlier_one_that_no_host_remembers() {
        let served = next_revision(500, NOW) + 50_000 * 60;
        assert!(next_revision(500, NOW + 60) > served);
    }

    #[test]
    fn a_restore_passes_what_is_known_whatever_the_clock_says() {
        let known = next_revision(0, NOW);
        for now in [0, NOW - 1, NOW, NOW + 1] {
            assert!(next_revision(known, now) >= known + 1_000_000);
        }
    }

    #[test]
    fn only_later_patch_releases_move_the_revision() {
        let versions = [(4, 26), (4, 27), (5, 9), (5, 10), (6, 0)];
        assert_eq!(
            versions.map(|(minor, patch)| can_bump(Version::v3(minor, patch))),
            [false, true, false, true, true]
        );
    }
}
