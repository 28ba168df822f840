//! What a change of version needs done besides restarts.

use crate::diagnostic::Diagnostic;
use crate::host::paths::Storage;
use crate::host::v2::Traces;
use crate::version::Version;

#[derive(Clone, Debug)]
pub enum VersionOp {
    CheckV2(V2Check),
    /// Has each member of 3.4 note in its database how much of its log is applied.
    SaveIndex,
    /// Has the cluster accept members of this older series, through etcd's downgrade API.
    Lower(Version),
    /// Waits until the cluster has agreed on this series, and ends any downgrade that is still enabled.
    Settle(Version),
}

#[derive(Clone, Debug)]
pub struct V2Check {
    pub etcdutl: String,
    pub storage: Storage,
    /// The inventory tells 3.6 to start in spite of v2 keys.
    pub ignores_keys: bool,
    /// Set once the members run with this `snapshot-count`: the log must now come clean.
    pub snapshot_count: Option<u64>,
}

impl V2Check {
    pub fn refuses(&self, traces: Traces) -> bool {
        traces.prove_data() && !self.ignores_keys
    }
}

impl VersionOp {
    pub const SCRATCH_KEY: &str = "/etcdform/upgrade";

    pub(super) fn action(&self) -> &'static str {
        match self {
            Self::CheckV2(_) => "check-v2",
            Self::SaveIndex => "save-index",
            Self::Lower(_) => "enable-downgrade",
            Self::Settle(_) => "await-version",
        }
    }
}

pub fn v2_data(cluster: &str, host: &str) -> Diagnostic {
    Diagnostic::new(format!("{cluster} holds data of the v2 API, with which etcd 3.6 does not start"))
        .detail(format!("found on {host}; `ETCDCTL_API=2 etcdctl ls` lists it while ETCD_ENABLE_V2 is true"))
        .hint(
            "move or delete those keys; to abandon them, set ETCD_V2_DEPRECATION: write-only-skip-check in \
             etcd_extra_vars",
        )
}
