//! The shell functions that any host runs, whatever supervises etcd there.

use crate::script::Functions;

pub static DATA: Functions = Functions(include_str!("data.sh"));
pub static FILES: Functions = Functions(include_str!("files.sh"));
pub static HISTORY: Functions = Functions(include_str!("history.sh"));
pub static LOCK: Functions = Functions(include_str!("lock.sh"));
pub static PASSING: Functions = Functions(include_str!("passing.sh"));
pub static PORTS: Functions = Functions(include_str!("ports.sh"));
pub static SAVE_SNAPSHOT: Functions = Functions(include_str!("save_snapshot.sh"));
pub static SNAPSHOTS: Functions = Functions(include_str!("snapshots.sh"));
pub static SOCKETS: Functions = Functions(include_str!("sockets.sh"));
pub static STAGING: Functions = Functions(include_str!("staging.sh"));
pub static SURPLUS: Functions = Functions(include_str!("surplus.sh"));
