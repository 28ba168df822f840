//! Snapshot files on a host: their names, and the shell that saves, verifies and prunes them.

use serde::Serialize;
use time::PrimitiveDateTime;
use time::macros::format_description;

use super::quote::shell;
use crate::units::Timestamp;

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
}

impl Label {
    pub fn parse(file_name: &str) -> Option<Self> {
        let parts: Vec<&str> = file_name.strip_suffix(".db")?.split('_').collect();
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
        })
    }
}

/// The snapshots of one cluster of one installation, named `CLUSTER_INSTALLATION_TIME_rREVISION_OCCASION.db`.
pub struct Series<'a> {
    pub dir: &'a str,
    pub cluster: &'a str,
    pub installation: &'a str,
    pub occasion: Occasion,
}

impl Series<'_> {
    /// Runs `etcdctl`, which takes its endpoint and certificate from the environment, and leaves the
    /// file's path in `$saved`. The file gets its name only once it is verified and on disk.
    pub fn save(&self, etcdctl: &str, stamp: &str, revision: &str) -> String {
        let (dir, stem, occasion) = (shell(self.dir), self.stem(), self.occasion.name());
        format!(
            r#"[ -d {dir} ] || mkdir -p -m 700 {dir}
part={partial}
saved={stem}"{stamp}_r{revision}_{occasion}.db"
rm -f "$part" "$part.part"
if ! said=$(umask 077; ETCDCTL_API=3 {etcdctl} snapshot save "$part" 2>&1); then
  rm -f "$part" "$part.part"; printf '%s\n' "$said" | tail -n 1 >&2; exit 1
fi
computed=$(head -c -32 "$part" | sha256sum); stated=$(tail -c 32 "$part" | od -An -v -tx1 | tr -d ' \n')
if [ "${{computed%% *}}" != "$stated" ]; then rm -f "$part"; echo 'the snapshot does not match its own digest' >&2; exit 1; fi
sync "$part"; mv -fT "$part" "$saved"; sync {dir}
"#,
            partial = self.partial(),
            etcdctl = shell(etcdctl),
        )
    }

    /// Where a snapshot lies until it is verified, as a shell word. No listing shows it.
    pub fn partial(&self) -> String {
        shell(&format!("{}/.{}_{}.partial", self.dir, self.cluster, self.occasion.name()))
    }

    /// Defines `surplus KEEP`, which reads names and prints those of this series that are older than the newest
    /// `KEEP`, oldest first, and never that of `$saved`. The names sort by time.
    pub fn surplus(&self) -> String {
        format!(
            r#"surplus() (
  keep=$1; set --
  sort | {{
    while IFS= read -r name; do
      case $name in {stem}{date}T{time}Z_r[0-9]*_{occasion}.db) digits=${{name#*Z_r}} ;; *) continue ;; esac
      case ${{digits%_{occasion}.db}} in *[!0-9]*) ;; *) set -- "$@" "$name" ;; esac
    done
    while [ $# -gt "$keep" ]; do [ "$1" = "${{saved##*/}}" ] || echo "$1"; shift; done
  }}
)
"#,
            stem = shell(&format!("{}_{}_", self.cluster, self.installation)),
            date = "[0-9]".repeat(8),
            time = "[0-9]".repeat(6),
            occasion = self.occasion.name(),
        )
    }

    /// Deletes the oldest beyond `keep`, and never `$saved`.
    pub fn prune(&self, keep: usize) -> String {
        let (dir, keep) = (shell(self.dir), keep.max(1));
        let delete = format!(r#"[ ! -f {dir}/"$name" ] || rm {dir}/"$name""#);
        format!("{}ls {dir} | surplus {keep} | while read -r name; do {delete}; done\n", self.surplus())
    }

    fn stem(&self) -> String {
        shell(&format!("{}/{}_{}_", self.dir, self.cluster, self.installation))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_its_label() {
        let label = Label::parse("etcd-events_0badc0de_20260131T080000Z_r42_scheduled.db").unwrap();
        let (cluster, installation) = ("etcd-events".to_owned(), "0badc0de".to_owned());
        let expected =
            Label { cluster, installation, created: 1_769_846_400, revision: 42, occasion: Occasion::Scheduled };
        assert_eq!(label, expected);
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
        let folder = tempfile::Builder::new().prefix("it's $a *").tempdir().unwrap();
        let own = |day: u8| format!("etcd_ab_202601{day:02}T080000Z_r{}_change.db", 100 - day);
        let others = [
            "etcd_ab_20250101T080000Z_r1_manual.db",
            "etcd_cd_20250101T080000Z_r1_change.db",
            "etcd-events_ab_20250101T080000Z_r1_change.db",
            "etcd_ab_20250101T080000Z_r1 (keep)_change.db",
            "etcd_ab_20250101T080000Z_r1_change.db.bak",
        ]
        .map(str::to_owned);
        (1..=5).map(own).chain(others.clone()).for_each(|name| std::fs::write(folder.path().join(name), "").unwrap());
        let series = Series {
            dir: folder.path().to_str().unwrap(),
            cluster: "etcd",
            installation: "ab",
            occasion: Occasion::Change,
        };

        // A clock that was set back makes the latest snapshot look old.
        let script = format!("set -e; saved=/x/{}\n{}", own(2), series.prune(2));
        assert!(std::process::Command::new("sh").args(["-c", &script]).status().unwrap().success());

        let left =
            std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let expected = [2, 4, 5].map(own).into_iter().chain(others);
        assert_eq!(left.collect::<std::collections::BTreeSet<_>>(), expected.collect());
    }

    #[test]
    fn fuzzed_names() {
        crate::fuzz::text(&["etcd_0badc0de_20260131T080000Z_r42_manual.db"], |name| Label::parse(name).is_some());
    }
}
