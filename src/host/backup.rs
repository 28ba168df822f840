//! Snapshot files on a host: their names, and the shell that saves, verifies and prunes them.

use super::quote::shell;

/// Why a snapshot was taken. Each kind is pruned apart from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// Before a restart, upgrade, removal or restore.
    Change,
}

impl Occasion {
    pub fn name(self) -> &'static str {
        match self {
            Self::Change => "change",
        }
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
