//! Where a member's log is, whatever runs it.

use crate::host::shell::PASSING;
use crate::script::{Functions, Script, call};
use crate::units::Timestamp;

static LOGS: Functions = Functions(include_str!("logs.sh"));

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogSource {
    Unit(String),
    Docker(String),
    /// A shell pattern.
    Files(String),
}

impl LogSource {
    /// `wanted` is empty, or an extended regular expression. With `follows` it ends only when its reader has gone.
    pub fn script(&self, since: Timestamp, (most_lines, wanted): (usize, &str), follows: bool) -> Script {
        let (function, place) = match self {
            Self::Unit(unit) => ("log_of_unit", unit),
            Self::Docker(id) => ("log_of_container", id),
            Self::Files(pattern) => ("log_in_files", pattern),
        };
        let mode = if follows { "follow" } else { "once" };
        let script = Script::call(
            &LOGS,
            function,
            vec![mode.into(), since.to_string(), most_lines.to_string(), wanted.into(), place.clone()],
        );
        if follows { call!(PASSING, "follow", script.text()).running_to_its_end() } else { script }
    }
}
