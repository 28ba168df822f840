//! Which backup `latest` means.

use std::collections::BTreeSet;

use super::{Catalog, Located};
use crate::diagnostic::Diagnostic;
use crate::facts::Facts;
use crate::spec::Spec;
use crate::units::list;

/// The one that most members remember.
pub fn own_installation<'f>(spec: &Spec, facts: &'f Facts) -> Option<&'f str> {
    let records = spec.members().filter_map(|host| facts.hosts.get(&host.name)?.record.as_ref());
    let all: Vec<&str> = records.map(|record| record.installation.as_str()).collect();
    all.iter().copied().max_by_key(|one| all.iter().filter(|other| *other == one).count())
}

/// `installation` is unknown once every host is lost. The backups must then all be from one.
pub(super) fn choose<'c>(
    catalog: &'c Catalog,
    cluster: &str,
    installation: Option<&str>,
) -> Result<&'c Located, Diagnostic> {
    let labelled = catalog.backups.iter().filter_map(|copy| Some((copy, copy.label.as_ref()?)));
    let candidates: Vec<_> = labelled
        .filter(|(_, label)| label.cluster == cluster && installation.is_none_or(|own| own == label.installation))
        .filter(|(copy, _)| !catalog.undoing.contains(copy.file_name()))
        .collect();
    let installations: BTreeSet<&String> = candidates.iter().map(|(_, label)| &label.installation).collect();
    if installations.len() > 1 {
        return Err(Diagnostic::new(format!(
            "`latest` is unclear: no member says which installation {cluster} belongs to"
        ))
        .detail(format!("there are backups of {}", list(installations)))
        .hint("name one from `etcdform backup list`"));
    }
    // Of equals the first is taken, which is a host's copy.
    let newest = candidates.into_iter().rev().max_by_key(|(_, label)| (label.created, label.revision));
    newest.map(|(copy, _)| copy).ok_or_else(|| {
        Diagnostic::new(format!("no host or bucket has a backup of {cluster} from this installation"))
            .details(catalog.unread.iter().map(|problem| &problem.message))
            .hint("see `etcdform backup list`")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::Source;

    #[test]
    fn latest_is_of_one_cluster_and_installation_and_never_what_a_restore_replaced() {
        let copy =
            |host: &str, name: &str| Located::new(Source::Host { host: host.into(), path: format!("/{name}") }, 1);
        let (own, replaced) = ("etcd_aa_20260102T000000Z_r2_scheduled.db.age", "etcd_aa_20260103T000000Z_r3_change.db");
        let backups = vec![
            copy("a", "etcd_aa_20260101T000000Z_r9_manual.db"),
            copy("a", own),
            copy("b", own),
            copy("a", replaced),
            copy("a", "etcd_bb_20260104T000000Z_r4_manual.db"),
            copy("a", "etcd-events_aa_20260105T000000Z_r5_manual.db"),
        ];
        let catalog = Catalog { backups, undoing: [replaced.to_owned()].into(), ..Catalog::default() };
        assert_eq!(choose(&catalog, "etcd", Some("aa")).unwrap().name, format!("a:/{own}"));
        assert!(choose(&catalog, "etcd", None).unwrap_err().message.contains("unclear"));
        assert!(choose(&catalog, "etcd-events", None).unwrap().name.contains("r5"));
        assert!(choose(&catalog, "etcd", Some("cc")).is_err());
    }
}
