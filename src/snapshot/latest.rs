//! Which backup `latest` or `--at` means.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::{Catalog, Label, Located};
use crate::diagnostic::Diagnostic;
use crate::host::backup::is_in_future;
use crate::units::{Timestamp, rfc3339};

/// Whose backups `latest` chooses from.
#[derive(Default)]
pub struct Own<'a> {
    pub cluster: &'a str,
    /// The hosts' installation and then its parents. Empty once every host is lost.
    pub installations: Vec<&'a str>,
    pub replaced: Option<Replaced>,
    pub now: Timestamp,
    /// `--at`
    pub before: Option<Timestamp>,
}

impl Own<'_> {
    /// Every copy of the cluster's backups that can count, of whichever installation and time.
    fn candidates<'c>(&self, catalog: &'c Catalog) -> impl Iterator<Item = (&'c Located, &'c Label)> {
        let is_replaced = |label: &Label| {
            self.replaced.as_ref().is_some_and(|old| old.made.contains(&label.created) && label.revision < old.before)
        };
        let labelled = catalog.backups.iter().filter_map(|copy| Some((copy, copy.label.as_ref()?)));
        labelled.filter(move |(_, label)| {
            label.cluster == self.cluster && !is_in_future(label.created, self.now) && !is_replaced(label)
        })
    }
}

/// What a restore of `latest` has replaced. A timer may have backed that up while the restore was under way.
pub struct Replaced {
    pub made: RangeInclusive<Timestamp>,
    /// The revision at which the restored cluster began.
    pub before: i64,
}

pub(super) fn choose<'c>(catalog: &'c Catalog, own: &Own<'_>) -> Result<&'c Located, Diagnostic> {
    let cluster = own.cluster;
    let counting = || own.candidates(catalog).filter(|(copy, _)| !catalog.undoing.contains(copy.file_name()));
    let mut newest: BTreeMap<&str, (&Located, &Label)> = BTreeMap::new();
    for (copy, label) in counting().filter(|(_, label)| own.before.is_none_or(|time| label.created <= time)) {
        // Of equals the first stays, which is a host's copy.
        let best = newest.entry(&label.installation).or_insert((copy, label));
        if (label.created, label.revision) > (best.1.created, best.1.revision) {
            *best = (copy, label);
        }
    }
    if own.installations.is_empty() && newest.len() > 1 {
        let each = |(id, (copy, _)): (&&str, &(&Located, _))| format!("the newest of {id} is {}", copy.file_name());
        let words = if own.before.is_some() { "--at" } else { "latest" };
        return Err(Diagnostic::new(format!(
            "`{words}` is unclear: no member says which installation {cluster} belongs to"
        ))
        .details(newest.iter().map(each))
        .hint("name one of these, or another from `etcdform backup list`"));
    }
    let chosen = match own.installations.is_empty() {
        true => newest.values().next(),
        false => own.installations.iter().find_map(|id| newest.get(id)),
    };
    chosen.map(|(copy, _)| *copy).ok_or_else(|| {
        let when = own.before.map(|time| format!(" that was made by {}", rfc3339(time))).unwrap_or_default();
        let is_own = |id: &str| own.installations.is_empty() || own.installations.contains(&id);
        let oldest = counting().filter(|(_, label)| is_own(&label.installation)).map(|(_, label)| label.created).min();
        let is_ahead = |label: &&Label| label.cluster == cluster && is_in_future(label.created, own.now);
        let ahead = catalog.backups.iter().filter_map(|copy| copy.label.as_ref()).find(is_ahead);
        Diagnostic::new(format!("no host or bucket has a backup of {cluster} from this installation{when}"))
            .details(oldest.map(|time| format!("the oldest is from {}", rfc3339(time))))
            .details(ahead.map(|_| "those that are dated in the future are used only when they are named"))
            .details(catalog.unread.iter().map(|problem| &problem.message))
            .hint("see `etcdform backup list`")
    })
}

/// The copies of each backup in which deleted keys may be. The snapshot from before a `keys restore` is among them, since
/// it keeps the history. That from before a `restore`, which began at `restored_to`, holds what was given up.
pub fn newest_first<'c>(catalog: &'c Catalog, own: &Own<'_>, restored_to: Option<i64>) -> Vec<Vec<&'c Located>> {
    let mut backups: BTreeMap<_, Vec<&Located>> = BTreeMap::new();
    for (copy, label) in own.candidates(catalog) {
        let is_given_up =
            catalog.undoing.contains(copy.file_name()) && restored_to.is_some_and(|first| label.revision < first);
        if !is_given_up && own.installations.contains(&label.installation.as_str()) {
            let descent = own.installations.iter().rev().position(|id| *id == label.installation);
            backups.entry((descent, label.created, label.revision, copy.file_name())).or_default().push(copy);
        }
    }
    backups.into_values().rev().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::Source;

    const OWN: &str = "etcd_aa_20260102T000000Z_r2_scheduled.db.age";

    fn latest(own: &Own<'_>) -> Result<String, Diagnostic> {
        choose(&catalog(), own).map(|copy| copy.name.clone())
    }

    fn catalog() -> Catalog {
        let copy =
            |host: &str, name: &str| Located::new(Source::Host { host: host.into(), path: format!("/{name}") }, 1);
        let undoing = "etcd_aa_20260103T000000Z_r3_change.db";
        let backups = vec![
            copy("a", "etcd_aa_20260101T000000Z_r9_manual.db"),
            copy("a", OWN),
            copy("b", OWN),
            copy("a", undoing),
            copy("a", "etcd_aa_20990101T000000Z_r1_scheduled.db"),
            copy("a", "etcd_bb_20260104T000000Z_r4_manual.db"),
            copy("a", "etcd-events_aa_20260105T000000Z_r5_manual.db"),
        ];
        Catalog { backups, undoing: [undoing.to_owned()].into(), ..Catalog::default() }
    }

    fn of<'a>(cluster: &'a str, installations: &[&'a str]) -> Own<'a> {
        Own { cluster, installations: installations.to_vec(), now: 1_800_000_000, ..Own::default() }
    }

    #[test]
    fn a_time_takes_the_newest_before_it_and_no_name_from_the_future_counts() {
        let created = Label::parse(OWN).unwrap().created;
        let at = |time| latest(&Own { before: Some(time), ..of("etcd", &["bb", "aa"]) });
        assert!(at(created).unwrap().contains("r2") && at(created - 1).unwrap().contains("r9"));
        assert_eq!(at(0).unwrap_err().details[0], "the oldest is from 2026-01-01T00:00:00Z");
        let seen = |now| latest(&Own { now, before: Some(i64::MAX), ..of("etcd", &["aa"]) }).unwrap();
        assert!(seen(created - 600).contains("r2") && seen(created - 601).contains("r9"));
    }

    #[test]
    fn deleted_keys_are_looked_for_in_all_but_what_a_restore_gave_up() {
        let searched = |restored_to| -> Vec<(i64, usize)> {
            let told = |copies: &Vec<&Located>| (copies[0].label.as_ref().unwrap().revision, copies.len());
            newest_first(&catalog(), &of("etcd", &["aa"]), restored_to).iter().map(told).collect()
        };
        assert_eq!(searched(None), [(3, 1), (2, 2), (9, 1)]);
        assert_eq!(searched(Some(10)), [(2, 2), (9, 1)]);
    }

    #[test]
    fn latest_is_of_one_cluster_and_installation_and_never_what_a_restore_replaced() {
        assert_eq!(latest(&of("etcd", &["aa"])), Ok(format!("a:/{OWN}")));
        assert!(latest(&of("etcd", &[])).unwrap_err().message.contains("unclear"));
        assert!(latest(&of("etcd-events", &[])).unwrap().contains("r5"));
        assert!(latest(&of("etcd", &["cc"])).is_err());
        let created = Label::parse(OWN).unwrap().created;
        let after =
            |before| Own { replaced: Some(Replaced { made: created..=created, before }), ..of("etcd", &["aa"]) };
        assert!(latest(&after(3)).unwrap().contains("r9") && latest(&after(2)).unwrap().contains("r2"));
    }

    #[test]
    fn a_parents_backups_count_until_there_is_one_of_its_own() {
        assert!(latest(&of("etcd", &["cc", "bb", "aa"])).unwrap().contains("r4"));
        assert!(latest(&of("etcd", &["aa", "bb"])).unwrap().contains("r2"));
    }
}
