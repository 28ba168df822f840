//! A scratch etcd in a unit of its own, whatever runs the member beside it.

use crate::host::drill::{Drills, record_path};
use crate::host::paths::RUN_DIR;
use crate::script::{Functions, Script, call};
use crate::spec::Kind;

pub(super) static DRILL: Functions = Functions(include_str!("drill.sh"));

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
    let Programs { etcd, etcdctl, restoring } = programs;
    let inner = call!(DRILL, "start_scratch", run_dir(kind), size, etcd, etcdctl, restoring, revision);
    call!(DRILL, "drill", unit(kind), run_dir(kind), inner.text())
}

pub fn unit(kind: &Kind) -> String {
    format!("etcdform-drill-{}.service", kind.name)
}

pub fn run_dir(kind: &Kind) -> String {
    format!("{RUN_DIR}/drill-{}", kind.name)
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
