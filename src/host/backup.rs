//! Snapshot files on a host: their names, and which of them to keep.

use std::collections::BTreeSet;

use serde::Serialize;
use time::PrimitiveDateTime;
use time::macros::format_description;

use super::backup_info::BackupOrigin;
use super::paths::Pair;
use super::shell::SAVE_SNAPSHOT;
use crate::script::{Script, call};
use crate::units::Timestamp;

const ENCRYPTED: &str = ".age";
pub const CLOCK_SLACK_SECONDS: i64 = 600;

/// Why a snapshot was taken. Each kind is pruned apart from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Occasion {
    /// Before a restart, upgrade, removal or restore.
    Change,
    /// By `backup create`.
    Manual,
    /// By the backup policy's timer.
    Scheduled,
}

impl Occasion {
    pub fn name(self) -> &'static str {
        match self {
            Self::Change => "change",
            Self::Manual => "manual",
            Self::Scheduled => "scheduled",
        }
    }
}

/// What the name of a snapshot that etcdform took says about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub cluster: String,
    pub installation: String,
    pub created: Timestamp,
    /// As the member reported it just before the snapshot, which may hold a few more.
    pub revision: i64,
    pub occasion: Occasion,
    pub is_encrypted: bool,
}

/// The name of the file that holds the CA for an encrypted snapshot.
pub fn ca_beside(snapshot: &str) -> String {
    beside(snapshot, "ca")
}

/// The name of the archive of the policy's `files`.
pub fn files_beside(snapshot: &str) -> String {
    beside(snapshot, "files")
}

fn beside(snapshot: &str, what: &str) -> String {
    format!("{}.{what}{ENCRYPTED}", snapshot.strip_suffix(".db.age").unwrap_or(snapshot))
}

/// Whether a time is further ahead than clocks usually differ. What bears such a date counts for nothing.
pub fn is_in_future(time: Timestamp, now: Timestamp) -> bool {
    time > now.saturating_add(CLOCK_SLACK_SECONDS)
}

/// How a host encrypts a snapshot.
#[derive(Clone, Debug)]
pub struct Encryption {
    pub recipients: Vec<String>,
    /// Whichever of these files the host has are saved beside it.
    pub ca: Pair,
    /// The policy's paths, which are saved beside it too.
    pub files: Vec<String>,
}

impl Label {
    pub fn parse(file_name: &str) -> Option<Self> {
        let plain = file_name.strip_suffix(ENCRYPTED).unwrap_or(file_name);
        let parts: Vec<&str> = plain.strip_suffix(".db")?.split('_').collect();
        let [cluster, installation, stamp, revision, occasion] = parts[..] else { return None };
        let is_all = |text: &str, allowed: fn(char) -> bool| !text.is_empty() && text.chars().all(allowed);
        let revision = revision.strip_prefix('r').filter(|digits| is_all(digits, |c| c.is_ascii_digit()))?;
        if !is_all(cluster, |c| c.is_ascii_lowercase() || c == '-') || !is_all(installation, |c| c.is_ascii_hexdigit())
        {
            return None;
        }
        let created =
            PrimitiveDateTime::parse(stamp, format_description!("[year][month][day]T[hour][minute][second]Z"));
        Some(Self {
            cluster: cluster.to_owned(),
            installation: installation.to_owned(),
            created: created.ok()?.assume_utc().unix_timestamp(),
            revision: revision.parse().ok()?,
            occasion: [Occasion::Change, Occasion::Manual, Occasion::Scheduled]
                .into_iter()
                .find(|known| known.name() == occasion)?,
            is_encrypted: plain != file_name,
        })
    }
}

/// The snapshots of one cluster of one installation, named `CLUSTER_INSTALLATION_TIME_rREVISION_OCCASION.db`.
pub struct Series<'a> {
    pub dir: &'a str,
    pub cluster: &'a str,
    pub installation: &'a str,
    pub occasion: Occasion,
    /// For the next one. Earlier ones belong to the series with or without it.
    pub encryption: Option<&'a Encryption>,
    /// A snapshot that is dated in the future is no part of the series.
    pub now: Timestamp,
}

/// What a hidden file beside a snapshot says about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// The run that took it has not succeeded.
    Unfinished,
    /// It is the way back from the latest change of version.
    Upgrade,
    /// It is the way back from a restore, so `latest` never means it.
    Undo,
    /// It failed its drill or lacks files, so it pushes out no other.
    Unfit,
    /// Where it came from, and how to tell that it is whole. The others are empty.
    Info,
}

impl Mark {
    const ALL: [Self; 5] = [Self::Unfinished, Self::Upgrade, Self::Undo, Self::Unfit, Self::Info];

    /// The name of the mark for a snapshot's name.
    pub fn on(self, name: &str) -> String {
        let ending = match self {
            Self::Unfinished => "unfinished",
            Self::Upgrade => "upgrade",
            Self::Undo => "undo",
            Self::Unfit => "unfit",
            Self::Info => "info",
        };
        format!(".{name}.{ending}")
    }

    /// The snapshot that a file name marks in this way.
    pub fn of(self, file: &str) -> Option<&str> {
        Some(file.strip_prefix('.')?.rsplit_once('.')?.0).filter(|name| self.on(name) == file)
    }
}

impl Series<'_> {
    pub fn name(&self, stamp: &str, revision: &str) -> String {
        format!("{}{stamp}_r{revision}{}", self.stem(), self.ending())
    }

    pub fn ending(&self) -> String {
        format!("_{}.db{}", self.occasion.name(), self.encryption.map_or("", |_| ENCRYPTED))
    }

    /// `etcdctl` takes its endpoint and certificate from the environment. It prints which of the files are lacking.
    pub fn save(&self, etcdctl: &str, name: &str, origin: &BackupOrigin) -> Script {
        let encrypting = self.encryption.into_iter().flat_map(|Encryption { ca, recipients, files }| {
            [ca.certificate.clone(), ca.key.clone(), files.join("\n")].into_iter().chain(recipients.iter().cloned())
        });
        call!(SAVE_SNAPSHOT, "save_snapshot", etcdctl, self.partial(), self.path(name), origin.json()).with(encrypting)
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.dir)
    }

    /// Where a snapshot lies until it is verified. No listing shows it.
    pub fn partial(&self) -> String {
        self.path(&format!(".{}_{}.partial", self.cluster, self.occasion.name()))
    }

    fn includes(&self, name: &str) -> bool {
        name.starts_with(&self.stem())
            && Label::parse(name)
                .is_some_and(|label| label.occasion == self.occasion && !is_in_future(label.created, self.now))
    }

    /// Which of a folder's files to delete, now that the run which took `own` has succeeded.
    ///
    /// Snapshots of runs that failed are counted apart, so that a run which fails again and again pushes out no other.
    pub fn surplus(&self, files: &BTreeSet<&str>, own: &str, keep: Option<usize>) -> Vec<String> {
        let has = |name: &str, mark: Mark| files.contains(mark.on(name).as_str());
        let others =
            files.iter().copied().filter(|name| self.includes(name) && *name != own && !has(name, Mark::Upgrade));
        let (unfinished, finished): (Vec<&str>, Vec<&str>) = others.partition(|name| has(name, Mark::Unfinished));
        let keep = keep.unwrap_or(usize::MAX).max(1);
        // The names sort by time.
        let old = finished.into_iter().rev().skip(keep - 1).chain(unfinished.into_iter().rev().skip(keep));
        let old: BTreeSet<&str> = old.collect();
        let is_gone = |name: &str| self.includes(name) && (old.contains(name) || !files.contains(name));
        let marks = files.iter().filter(|file| {
            Mark::Unfinished.of(file) == Some(own) || Mark::ALL.iter().any(|mark| mark.of(file).is_some_and(is_gone))
        });
        let own = old.iter().flat_map(|name| [ca_beside(name), files_beside(name)]).filter_map(|own| files.get(&*own));
        old.iter().chain(own).chain(marks).map(|file| (*file).to_owned()).collect()
    }

    /// Which to delete after a run has failed: only snapshots of other failed runs, so that they cannot fill the disk.
    /// The oldest stays, since it is from before whatever the first of those runs did.
    pub fn surplus_of_failures(&self, files: &BTreeSet<&str>, keep: Option<usize>) -> Vec<String> {
        let has = |name: &str, mark: Mark| files.contains(mark.on(name).as_str());
        let failed =
            files.iter().filter(|name| self.includes(name) && has(name, Mark::Unfinished) && !has(name, Mark::Upgrade));
        let later: Vec<&&str> = failed.skip(1).collect();
        let old = later.into_iter().rev().skip(keep.unwrap_or(usize::MAX).max(1));
        let all = old.flat_map(|name| {
            [(*name).to_owned(), ca_beside(name), files_beside(name)]
                .into_iter()
                .chain(Mark::ALL.map(|mark| mark.on(name)))
        });
        all.filter(|file| files.contains(file.as_str())).collect()
    }

    /// The marks that earlier changes of version than the one which took `own` left among a folder's files.
    pub fn earlier_upgrades<'f>(&self, files: &BTreeSet<&'f str>, own: &str) -> Vec<&'f str> {
        let is_earlier = |file: &&str| Mark::Upgrade.of(file).is_some_and(|name| self.includes(name) && name != own);
        files.iter().copied().filter(is_earlier).collect()
    }

    pub fn stem(&self) -> String {
        format!("{}_{}_", self.cluster, self.installation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::shell::SURPLUS;
    use crate::quote::shell_words;
    use crate::spec::Keep;

    #[test]
    fn a_name_gives_its_label() {
        let label = Label::parse("etcd-events_0badc0de_20260131T080000Z_r42_scheduled.db").unwrap();
        let (cluster, installation) = ("etcd-events".to_owned(), "0badc0de".to_owned());
        let expected = Label {
            cluster,
            installation,
            created: 1_769_846_400,
            revision: 42,
            occasion: Occasion::Scheduled,
            is_encrypted: false,
        };
        assert_eq!(label, expected);
        let encrypted = "etcd-events_0badc0de_20260131T080000Z_r42_scheduled.db.age";
        assert_eq!(Label::parse(encrypted), Some(Label { is_encrypted: true, ..expected }));
        assert_eq!(Label::parse(&ca_beside(encrypted)), None);
        for other in [
            "snapshot.db",
            ".etcd_manual.partial",
            "etcd_ab_20260131T080000Z_r42_manual.db.part",
            "etcd_ab_20261331T080000Z_r42_manual.db",
            "etcd_ab_20260131T080000Z_r-1_manual.db",
            "etcd_ab_20260131T080000Z_r99999999999999999999_manual.db",
        ] {
            assert_eq!(Label::parse(other), None, "{other}");
        }
    }

    #[test]
    fn pruning_takes_the_oldest_of_its_own_series_and_nothing_else() {
        let own = |day: u8| format!("etcd_ab_202601{day:02}T080000Z_r{}_change.db", 100 - day);
        let others = [
            "etcd_ab_20250101T080000Z_r1_manual.db",
            "etcd_cd_20250101T080000Z_r1_change.db",
            "etcd-events_ab_20250101T080000Z_r1_change.db",
            "etcd_ab_20250101T080000Z_r1 (keep)_change.db",
            "etcd_ab_20250101T080000Z_r1_change.db.bak",
        ]
        .map(str::to_owned);
        let names: Vec<String> = (1..=5).map(own).chain(others).collect();
        let files = names.iter().map(String::as_str).collect();
        // A clock that was set back makes the latest snapshot look old.
        assert_eq!(SERIES.surplus(&files, &own(2), Some(3)), [1, 3].map(own));

        assert_eq!(pruned_by_the_job(&names, &own(2), 2, Keep::default()), [1, 3].map(own));
    }

    fn pruned_by_the_job(names: &[String], saved: &str, newest: usize, keep: Keep) -> Vec<String> {
        let (Keep { hourly, daily, weekly, monthly }, functions, listing) = (keep, SURPLUS.text(), shell_words(names));
        let surplus =
            format!("surplus_of {} change 20270101000000 {newest} {hourly} {daily} {weekly} {monthly}", SERIES.stem());
        let script = format!("saved=/x/{saved}\n{functions}printf '%s\\n' {listing} | {surplus}");
        let printed = std::process::Command::new("sh").args(["-ec", &script]).output().unwrap().stdout;
        String::from_utf8(printed).unwrap().lines().map(str::to_owned).collect()
    }

    #[test]
    fn the_newest_of_each_hour_day_week_and_month_stays_and_a_ca_goes_with_its_snapshot() {
        let name = |stamp: &str| format!("etcd_ab_{stamp}00Z_r1_change.db.age");
        // 2026-01-05 is a Monday, and the week before it begins in the old year.
        let kept =
            ["20251231T0900", "20260104T0900", "20260105T2300", "20260106T0830", "20260106T0915", "20260106T0930"];
        let gone =
            ["20251130T0900", "20251228T0900", "20260103T0900", "20260105T0100", "20260106T0800", "20260106T0900"];
        let mut names: Vec<String> = kept.into_iter().chain(gone).map(name).collect();
        names.extend([kept[0], gone[0]].map(|stamp| ca_beside(&name(stamp))));
        let keep = Keep { hourly: 2, daily: 2, weekly: 2, monthly: 2 };
        let expected: Vec<String> = gone.map(name).into_iter().chain([ca_beside(&name(gone[0]))]).collect();
        assert_eq!(pruned_by_the_job(&names, "", 2, keep), expected);

        let files = names.iter().map(String::as_str).collect();
        assert_eq!(SERIES.surplus(&files, &name(kept[5]), Some(11)), [name(gone[0]), ca_beside(&name(gone[0]))]);
    }

    #[test]
    fn an_unfit_backup_pushes_out_no_other_and_goes_after_a_later_one() {
        let name = |day: u8| format!("etcd_ab_2026010{day}T080000Z_r1_change.db");
        let mark = |day| Mark::Unfit.on(&name(day));
        let names: Vec<String> = (1..=6).map(name).chain([1, 4, 5].map(mark)).collect();
        assert_eq!(pruned_by_the_job(&names, &name(6), 2, Keep::default()), [name(1), name(2), mark(1)]);
    }

    const SERIES: Series<'_> = Series {
        dir: "/x",
        cluster: "etcd",
        installation: "ab",
        occasion: Occasion::Change,
        encryption: None,
        now: 1_798_761_600,
    };

    #[test]
    fn failed_runs_push_out_only_each_other_and_an_upgrade_is_kept() {
        let name = |day: u8| format!("etcd_ab_202601{day:02}T080000Z_r1_change.db");
        let mut names: Vec<String> = (1..=8).map(name).collect();
        names.extend((4..=8).map(|day| Mark::Unfinished.on(&name(day))).chain([Mark::Upgrade.on(&name(1))]));
        let files = names.iter().map(String::as_str).collect();

        let marks = [4, 5, 8].map(|day| Mark::Unfinished.on(&name(day)));
        assert_eq!(SERIES.surplus(&files, &name(8), Some(2)), [[2, 4, 5].map(name), marks.clone()].concat());
        assert_eq!(SERIES.surplus(&files, &name(8), None), marks[2..]);
        assert_eq!(SERIES.earlier_upgrades(&files, &name(8)), [Mark::Upgrade.on(&name(1))]);
    }

    #[test]
    fn a_name_from_the_future_neither_counts_nor_goes_and_what_belongs_to_a_snapshot_goes_with_it() {
        let name = |year: u16| format!("etcd_ab_{year}0101T080000Z_r1_change.db.age");
        let all = |year| [name(year), Mark::Info.on(&name(year)), ca_beside(&name(year)), files_beside(&name(year))];
        let names = [2024, 2025, 2026, 2098, 2099].map(all).concat();
        let files = names.iter().map(String::as_str).collect();
        let sorted = |mut names: Vec<String>| {
            names.sort();
            names
        };
        assert_eq!(sorted(SERIES.surplus(&files, &name(2026), Some(2))), sorted(all(2024).into()));
        assert_eq!(pruned_by_the_job(&names, &name(2026), 2, Keep::default()), all(2024));

        let uploading = [&names[..8], &names[9..12]].concat();
        assert_eq!(pruned_by_the_job(&uploading, "", 1, Keep::default()), all(2024));
    }

    #[test]
    fn fuzzed_names() {
        crate::fuzz::text(&["etcd_0badc0de_20260131T080000Z_r42_manual.db"], |name| Label::parse(name).is_some());
    }
}
