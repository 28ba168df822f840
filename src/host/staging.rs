//! Scripts that make a member's new data beside its old, and then swap the two.
//!
//! The new data is made inside the data folder, which may be a mount point. The service user owns that folder,
//! so the work is done as that user.

use super::env_file::Environment;
use super::paths::Storage;
use super::quote::{shell, shell_words};
use super::record::Bootstrap;
use super::script::set_aside;
use crate::spec::Kind;

/// A member's storage, with what it takes to work on it.
#[derive(Clone, Debug)]
pub struct Staging {
    pub kind: &'static Kind,
    pub storage: Storage,
    pub user: String,
    /// The path of the etcd program.
    pub etcd: String,
    pub quota_backend_bytes: u64,
    /// From [`vital_settings`].
    pub settings: Environment,
}

/// Those of a member's settings without which etcd may refuse to start on its data.
pub fn vital_settings(mut all: Environment) -> Environment {
    all.retain(|name, _| ["ETCD_UNSUPPORTED_ARCH", "ETCD_V2_DEPRECATION"].contains(&name.as_str()));
    all
}

/// How a snapshot becomes one member's data.
#[derive(Clone, Debug)]
pub struct Unpacking {
    /// `etcdutl`, or before 3.5 `etcdctl`.
    pub tool: String,
    pub name: String,
    pub peer_url: String,
    pub bootstrap: Bootstrap,
    /// The revision to move to, where the tool can.
    pub revision: Option<i64>,
    /// Whether to prove first that this etcd can run on the snapshot.
    pub trial: bool,
}

impl Storage {
    pub fn staging_dir(&self) -> String {
        format!("{}/staging", self.data_dir)
    }

    pub fn staged_wal(&self) -> Option<String> {
        self.separate_wal.as_ref().map(|wal| format!("{wal}.staging"))
    }
}

impl Staging {
    fn path(&self, name: &str) -> String {
        shell(&format!("{}/{name}", self.storage.staging_dir()))
    }

    /// `chroot` is in coreutils, whereas some systems lack `setpriv`.
    fn as_user(&self, script: &str) -> String {
        format!(
            "gid=$(id -g {0}); chroot --userspec=\"$(id -u {0}):$gid\" --groups=\"$gid\" / sh -ec {1}\n",
            shell(&self.user),
            shell(&format!("umask 077\n{script}"))
        )
    }

    fn unit(&self) -> String {
        format!("etcdform-{}-alone.service", self.kind.name)
    }

    /// Deletes whatever was staged.
    pub fn clear(&self) -> String {
        let folders = shell_words([self.storage.staging_dir()].into_iter().chain(self.storage.staged_wal()));
        format!("systemctl stop {} 2>/dev/null || :\nrm -rf --one-file-system {folders}\n", self.unit())
    }

    /// Saves the snapshot that arrives on stdin.
    pub fn receive(&self) -> String {
        self.clear() + &self.as_user(&format!("mkdir {}; cat >{}", self.path(""), self.path("snapshot.db")))
    }

    /// Turns the received snapshot, which must have this digest, into staged data.
    pub fn unpack(&self, unpacking: &Unpacking, sha256: &str) -> String {
        let (snapshot, tool) = (self.path("snapshot.db"), shell(&unpacking.tool));
        let prelude = format!(
            r#"export ETCDCTL_API=3
snapshot() {{ said=$({tool} snapshot "$@" 2>&1 </dev/null) || {{ printf '%s\n' "$said" | tail -n 3 | cut -c -400 >&2; exit 1; }}; }}
"#
        );
        let mut script = self.as_user(&format!(
            "[ \"$(sha256sum <{snapshot})\" = {} ] || {{ echo 'the snapshot changed after it was verified' >&2; exit 1; }}",
            shell(&format!("{sha256}  -"))
        ));
        if unpacking.trial {
            let trial = self.path("trial");
            script += &self.as_user(&format!("{prelude}snapshot restore {snapshot} --data-dir {trial}"));
            script += &self.run_alone(&format!("--data-dir {trial}"));
            script += &self.as_user(&format!("rm -r {trial}"));
        }
        let bump = unpacking.revision.map(|revision| {
            format!(
                r#"snapshot status {snapshot} --write-out json; held=${{said##*\"revision\":}}; held=${{held%%[!0-9]*}}
bump=$(({revision} - held)); [ "$bump" -gt 0 ] || bump=1000000000
set -- --bump-revision "$bump" --mark-compacted
"#
            )
        });
        let identity = shell_words([
            format!("--name={}", unpacking.name),
            format!("--initial-advertise-peer-urls={}", unpacking.peer_url),
            format!("--initial-cluster={}", unpacking.bootstrap.initial_cluster()),
            format!("--initial-cluster-token={}", unpacking.bootstrap.token),
        ]);
        let restore = format!("snapshot restore {snapshot} {} {identity} \"$@\"; rm {snapshot}", self.folder_flags());
        script + &self.as_user(&format!("{prelude}{}{restore}", bump.unwrap_or_default())) + &self.mark_ready()
    }

    /// Stages a copy of the stopped member's data in which it is the cluster's only member.
    pub fn fork(&self) -> String {
        let mut copy = format!("mkdir -p {0}; cp -a {1} {0}/\n", self.path("data"), shell(&self.storage.member_dir()));
        if let Some(staged) = self.storage.staged_wal() {
            copy += &format!("cp -aT {}/. {}\n", shell(&self.storage.wal_dir()), shell(&staged));
        }
        let alone = self.run_alone(&format!("{} --force-new-cluster", self.folder_flags()));
        [self.require_stopped(), self.clear(), self.as_user(&copy), alone, self.mark_ready()].concat()
    }

    /// Sets the member's data aside and moves the staged data in. After a power cut it carries on where it was.
    pub fn swap(&self) -> String {
        let (staged, member) = (self.path("data/member"), shell(&self.storage.member_dir()));
        // The log comes last: without it etcd sees no data.
        let log = self.storage.staged_wal().map(|staged| {
            let (staged, wal) = (shell(&staged), shell(&self.storage.wal_dir()));
            self.as_user(&format!("if [ -d {staged} ]; then mv -T {staged} {wal}; sync -f {wal}; fi"))
        });
        format!(
            "{}[ -e {} ] || {{ echo 'no new data is staged' >&2; exit 1; }}\nif [ -d {staged} ]; then\n{}{}fi\n{}{}",
            self.require_stopped(),
            self.path("ready"),
            set_aside(&self.storage),
            self.as_user(&format!("mv -T {staged} {member}; sync {}", shell(&self.storage.data_dir))),
            log.unwrap_or_default(),
            self.clear(),
        )
    }

    fn folder_flags(&self) -> String {
        let wal = self.storage.staged_wal().map(|wal| format!(" --wal-dir {}", shell(&wal)));
        format!("--data-dir {}{}", self.path("data"), wal.unwrap_or_default())
    }

    fn mark_ready(&self) -> String {
        let folders = shell_words([self.storage.staging_dir()].into_iter().chain(self.storage.staged_wal()));
        self.as_user(&format!("sync -f {folders}; : >{}; sync {}", self.path("ready"), self.path("")))
    }

    fn require_stopped(&self) -> String {
        format!(
            "[ \"$(systemctl show -p MainPID --value {0})\" = 0 ] || {{ echo '{0} is running again' >&2; exit 1; }}\n",
            self.kind.unit()
        )
    }

    /// Runs etcd on staged data, cut off from every network, until it has applied its whole log.
    fn run_alone(&self, flags: &str) -> String {
        let settings = shell_words(self.settings.iter().map(|(name, value)| format!("--setenv={name}={value}")));
        // The member's own quota, or replaying the log would turn away writes that were acknowledged.
        format!(
            r#"since=$(date +%s)
if systemd-run --quiet --collect --unit {unit} -p Type=notify -p PrivateNetwork=yes -p UMask=0077 -p TimeoutStartSec=1200 \
  --uid {user} {settings} {etcd} {flags} --quota-backend-bytes {quota} --heartbeat-interval 20 --election-timeout 200 2>/dev/null &&
  systemctl -q is-active {unit}
then systemctl stop {unit}
else
  echo 'etcd does not start on this data, which may be damaged or from a later version:' >&2; journalctl --sync 2>/dev/null || :
  journalctl -q --no-pager -o cat --since "@$since" _SYSTEMD_UNIT={unit} | while IFS= read -r line; do
    case $line in '{{"level":"info"'*) ;; *) printf '%s\n' "${{line%%,\"stacktrace\"*}}" ;; esac
  done | tail -n 6 | cut -c -400 >&2; exit 1
fi
"#,
            unit = self.unit(),
            user = shell(&self.user),
            etcd = shell(&self.etcd),
            flags = flags.replace('$', "$$"),
            quota = self.quota_backend_bytes,
        )
    }
}
