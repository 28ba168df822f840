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
part={dir}/.{cluster}_{occasion}.partial
saved={stem}"{stamp}_r{revision}_{occasion}.db"
rm -f "$part" "$part.part"
if ! said=$(umask 077; ETCDCTL_API=3 {etcdctl} snapshot save "$part" 2>&1); then
  rm -f "$part" "$part.part"; printf '%s\n' "$said" | tail -n 1 >&2; exit 1
fi
computed=$(head -c -32 "$part" | sha256sum); stated=$(tail -c 32 "$part" | od -An -v -tx1 | tr -d ' \n')
if [ "${{computed%% *}}" != "$stated" ]; then rm -f "$part"; echo 'the snapshot does not match its own digest' >&2; exit 1; fi
sync "$part"; mv -fT "$part" "$saved"; sync {dir}
"#,
            cluster = self.cluster,
            etcdctl = shell(etcdctl),
        )
    }

    /// Deletes the oldest beyond `keep`, and never `$saved`. The names sort by time.
    pub fn prune(&self, keep: usize) -> String {
        format!(
            r#"set -- {}[0-9]*Z_r[0-9]*_{}.db
while [ $# -gt {} ]; do [ "$1" = "$saved" ] || rm -f "$1"; shift; done
"#,
            self.stem(),
            self.occasion.name(),
            keep.max(1)
        )
    }

    fn stem(&self) -> String {
        shell(&format!("{}/{}_{}_", self.dir, self.cluster, self.installation))
    }
}
