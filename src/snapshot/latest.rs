//! Which backup `latest` means.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::{Catalog, Label, Located};
use crate::diagnostic::Diagnostic;
use crate::units::Timestamp;

/// Whose backups `latest` chooses from.
#[derive(Default)]
pub struct Own<'a> {
    pub cluster: &'a str,
    /// The hosts' installation and then its parents. Empty once every host is lost.
    pub installations: Vec<&'a str>,
    pub replaced: Option<Replaced>,
}

/// What a restore of `latest` has replaced. A timer may have backed that up while the restore was under way.
pub struct Replaced {
    pub made: RangeInclusive<Timestamp>,
    /// The revision at which the restored cluster began.
    pub before: i64,
}

pub(super) fn choose<'c>(catalog: &'c Catalog, own: &Own<'_>) -> Result<&'c Located, Diagnostic> {
    let cluster = own.cluster;
    let is_replaced = |label: &Label| {
        own.replaced.as_ref().is_some_and(|old| old.made.contains(&label.created) && label.revision < old.before)
    };
    let mut newest: BTreeMap<&str, (&Located, &Label)> = BTreeMap::new();
    for (copy, label) in catalog.backups.iter().filter_map(|copy| Some((copy, copy.label.as_ref()?))) {
        if label.cluster != cluster || catalog.undoing.contains(copy.file_name()) || is_replaced(label) {
            continue;
        }
        // Of equals the first stays, which is a host's copy.
        let best = newest.entry(&label.installation).or_insert((copy, label));
        if (label.created, label.revision) > (best.1.created, best.1.revision) {
            *best = (copy, label);
        }
    }
    if own.installations.is_empty() && newest.len() > 1 {
        let each = |(id, (copy, _)): (&&str, &(&Located, _))| format!("the newest of {id} is {}", copy.file_name());
        return Err(Diagnostic::new(format!(
            "`latest` is unclear: no member says which installation {cluster} belongs to"
        ))
        .details(newest.iter().map(each))
        .hint("name one of these, or another from `etcdform backup list`"));
    }
    let chosen = match own.installations.is_empty() {
        true => newest.values().next(),
        false => own.installations.iter().find_map(|id| newest.get(id)),
    };
    chosen.map(|(copy, _)| *copy).ok_or_else(|| {
        Diagnostic::new(format!("no host or bucket has a backup of {cluster} from this installation"))
            .details(catalog.unread.iter().map(|problem| &problem.message))
            .hint("see `etcdform backup list`")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::Source;

    const OWN: &str = "etcd_aa_20260102T000000Z_r2_scheduled.db.age";

    fn latest(own: &Own<'_>) -> Result<String, Diagnostic> {
        let copy =
            |host: &str, name: &str| Located::new(Source::Host { host: host.into(), path: format!("/{name}") }, 1);
        let undoing = "etcd_aa_20260103T000000Z_r3_change.db";
        let backups = vec![
            copy("a", "etcd_aa_20260101T000000Z_r9_manual.db"),
            copy("a", OWN),
            copy("b", OWN),
            copy("a", undoing),
            copy("a", "etcd_bb_20260104T000000Z_r4_manual.db"),
            copy("a", "etcd-events_aa_20260105T000000Z_r5_manual.db"),
        ];
        let catalog = Catalog { backups, undoing: [undoing.to_owned()].into(), ..Catalog::default() };
        choose(&catalog, own).map(|copy| copy.name.clone())
    }

    fn of<'a>(cluster: &'a str, installations: &[&'a str]) -> Own<'a> {
        Own { cluster, installations: installations.to_vec(), replaced: None }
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
