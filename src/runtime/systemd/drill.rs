//! A scratch etcd in a unit of its own, whatever runs the member beside it.

use crate::host::drill::{Drills, record_path};
use crate::host::paths::RUN_DIR;
use crate::script::{Functions, Script, call};
use crate::spec::Kind;

static DRILL: Functions = Functions(include_str!("drill.sh"));

/// The paths of a member's programs.
pub struct Programs {
    pub etcd: String,
    pub etcdctl: String,
    /// `etcdutl`, or before 3.5 `etcdctl`.
    pub restoring: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Served {
    Keys(u64),
    /// It serves, and its own authentication hides the keys.
    Denied,
    /// With the lines that say why.
    Unfit(String),
}

/// Takes the snapshot on standard input. Its output is for `read`.
pub fn script(kind: &Kind, programs: &Programs, size: u64, revision: i64) -> Script {
    const LOGS: u64 = 192 << 20;
    let (Programs { etcd, etcdctl, restoring }, run) = (programs, format!("{RUN_DIR}/drill-{}", kind.name));
    // Two copies at once, and a third so that it cannot be what fills a disk that it shares with the member.
    let room = size.saturating_mul(3).saturating_add(LOGS);
    let flags =
        [format!("--quota-backend-bytes={room}"), "--heartbeat-interval=20".into(), "--election-timeout=200".into()];
    let inner = call!(DRILL, "start_scratch", run, room, etcd, etcdctl, restoring, revision).with(flags);
    call!(DRILL, "drill", format!("etcdform-drill-{}.service", kind.name), run, inner.text())
}

pub fn read(output: &str) -> Served {
    match output.trim() {
        "denied" => Served::Denied,
        text => text
            .parse()
            .map_or_else(|_| Served::Unfit(text.trim_start_matches("unfit").trim().to_owned()), Served::Keys),
    }
}

pub fn remember(kind: &Kind, drills: &Drills) -> Script {
    call!(DRILL, "keep_drills", record_path(kind), drills.text())
}
