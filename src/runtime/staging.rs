//! Scripts that make a member's new data beside its old, and then swap the two.
//!
//! The new data is made inside the data folder, which may be a mount point.

use std::sync::Arc;

use super::{Runtime, systemd};
use crate::env_file::Environment;
use crate::host::paths::Storage;
use crate::host::record::Bootstrap;
use crate::host::shell::STAGING;
use crate::host::wal::restored::Opening;
use crate::host::wal::{self, Amendment};
use crate::script::{Script, call};
use crate::spec::Kind;

/// A member's storage, with what it takes to work on it.
#[derive(Clone, Debug)]
pub struct Staging {
    pub kind: &'static Kind,
    pub runtime: Arc<dyn Runtime>,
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
    /// How far to move the revision, where the tool can.
    pub bump: Option<i64>,
    /// Whether to prove first that this etcd can run on the snapshot.
    pub trial: bool,
    /// The one at its end. A member's own database file has none.
    pub digest: Option<String>,
    pub opening: Opening,
}

fn delete_staged(kind: &Kind) -> Script {
    systemd::stop_alone(kind) + call!(STAGING, "clear_staging")
}

/// For the functions that only read, rename or delete, and so need no service user.
fn as_root(storage: &Storage) -> Script {
    call!(STAGING, "use_staging", "root").with(storage.arguments())
}

/// Deletes what an interrupted run has staged.
pub fn discard(kind: &Kind, storage: &Storage) -> Script {
    as_root(storage) + delete_staged(kind)
}

/// Prints the head of the log that was set aside under this mark, if there is one.
pub fn read_set_aside(storage: &Storage, mark: &str) -> Script {
    as_root(storage) + call!(STAGING, "read_set_aside", mark, wal::HEAD_BYTES)
}

/// Gives a stopped member the data that was set aside under this mark, and deletes what took its place.
pub fn put_back(kind: &Kind, storage: &Storage, mark: &str, is_restored: bool) -> Script {
    let put_back = call!(STAGING, "put_back_data", mark).with(is_restored.then_some("restored"));
    discard(kind, storage) + put_back + call!(STAGING, "clear_staging")
}

impl Staging {
    fn begin(&self) -> Script {
        call!(STAGING, "use_staging", self.user).with(self.storage.arguments())
    }

    /// Deletes whatever was staged.
    pub fn clear(&self) -> Script {
        self.begin() + delete_staged(self.kind)
    }

    /// Saves the snapshot that arrives on stdin.
    pub fn receive(&self) -> Script {
        self.clear() + call!(STAGING, "receive_snapshot")
    }

    /// Turns the received snapshot, which must have this digest, into a member's data. `finish` comes after it.
    pub fn unpack(&self, unpacking: &Unpacking, sha256: &str) -> Script {
        // The tool itself checks the contents against the digest, which saves reading them once more.
        let script = self.begin()
            + match &unpacking.digest {
                Some(digest) => call!(STAGING, "check_digest", digest),
                None => call!(STAGING, "check_received", sha256) + call!(STAGING, "check_pages", unpacking.tool),
            };
        let without_digest = unpacking.digest.is_none().then_some("--skip-hash-check");
        let bump = unpacking.bump.map(|bump| [format!("--bump-revision={bump}"), "--mark-compacted".to_owned()]);
        let identity = [
            format!("--name={}", unpacking.name),
            format!("--initial-advertise-peer-urls={}", unpacking.peer_url),
            format!("--initial-cluster={}", unpacking.bootstrap.initial_cluster()),
            format!("--initial-cluster-token={}", unpacking.bootstrap.token),
        ];
        script
            + call!(STAGING, "unpack_snapshot", unpacking.tool)
                .with(bump.into_iter().flatten())
                .with(self.folder_flags())
                .with(identity)
                .with(without_digest)
    }

    pub fn finish(&self, unpacking: &Unpacking) -> Script {
        let trial = if unpacking.trial { self.trial() } else { Script::default() };
        self.begin() + trial + call!(STAGING, "mark_staged")
    }

    /// The file arrives on stdin.
    pub fn add_raft_snapshot(&self, name: &str) -> Script {
        self.begin() + call!(STAGING, "add_raft_snapshot", name)
    }

    /// The bytes arrive on stdin.
    pub fn patch_database(&self, offset: u64) -> Script {
        self.begin() + call!(STAGING, "patch_database", offset)
    }

    /// Starts etcd on a copy of the staged data.
    fn trial(&self) -> Script {
        // The copy is thrown away. As a flag, this would stop a release that does not know it.
        let mut unflushed = self.clone();
        unflushed.settings.insert("ETCD_UNSAFE_NO_FSYNC".into(), "true".into());
        let flags = [format!("--data-dir={}/trial", self.storage.staging_dir()), "--force-new-cluster".to_owned()];
        call!(STAGING, "copy_for_trial") + unflushed.run_alone(flags) + call!(STAGING, "delete_trial")
    }

    /// Where the staged data is.
    pub fn staged(&self) -> Storage {
        Storage { data_dir: format!("{}/data", self.storage.staging_dir()), separate_wal: self.storage.staged_wal() }
    }

    /// Copies the stopped member's data, for a recovery to work on.
    pub fn copy(&self) -> Script {
        self.runtime.require_stopped() + self.clear() + call!(STAGING, "copy_own_data")
    }

    /// Writes the amendment's records, which arrive on stdin, to the copy's log.
    pub fn amend_log(&self, amendment: &Amendment) -> Script {
        self.begin() + call!(STAGING, "amend_log", self.staged().wal_dir(), amendment.offset)
    }

    /// Makes the member the only one in the copy, and has etcd take a raft snapshot of that. At its next start it would
    /// otherwise check its data against the members that it had before. And where the log's gap was filled, a member
    /// that joined by replaying the log would lack those writes. With such a gap, it also proves that etcd starts again.
    pub fn fork(&self, fills_a_gap: bool) -> Script {
        let flags = || self.folder_flags().chain(["--snapshot-count=1".to_owned()]);
        let forced = self.run_alone(flags().chain(["--force-new-cluster".to_owned()]));
        let again = fills_a_gap.then(|| self.run_alone(flags()));
        self.begin() + forced + again.unwrap_or_default() + call!(STAGING, "mark_staged")
    }

    /// Sets the member's data aside under this mark, and moves the staged data in.
    pub fn swap(&self, mark: &str) -> Script {
        self.runtime.require_stopped() + self.begin() + call!(STAGING, "swap_data", mark) + delete_staged(self.kind)
    }

    fn folder_flags(&self) -> impl Iterator<Item = String> {
        let Storage { data_dir, separate_wal } = self.staged();
        [format!("--data-dir={data_dir}")].into_iter().chain(separate_wal.map(|wal| format!("--wal-dir={wal}")))
    }

    fn run_alone(&self, flags: impl IntoIterator<Item = String>) -> Script {
        // The member's own quota, or replaying the log would turn away writes that were acknowledged.
        let quota = format!("--quota-backend-bytes={}", self.quota_backend_bytes);
        let usual = [quota, "--heartbeat-interval=20".into(), "--election-timeout=200".into()];
        systemd::run_alone(self.kind, &self.user, &self.settings, &self.etcd, flags.into_iter().chain(usual))
    }
}
