//! How a command ended, and assertions that show all of its output when they fail.

use std::fmt;
use std::process::{Command, Stdio};

use serde::Deserialize;
use serde_json::Value;

#[derive(Clone)]
pub struct Outcome {
    pub command: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Runs any command to its end.
    pub fn of(command: &mut Command) -> Self {
        let output = command.stdin(Stdio::null()).output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self {
            command: format!("{command:?}"),
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    pub fn ok(&self) -> bool {
        self.code == Some(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert!(self.code == Some(code), "expected exit {code} from {self}");
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    /// Asserts that the text is on stdout or stderr.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.mentions(text), "expected {text:?} from {self}");
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(!self.mentions(text), "did not expect {text:?} from {self}");
        self
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in the JSON of {self}"))
    }

    /// The `changes` of a preview, sorted.
    #[track_caller]
    pub fn planned(&self) -> Vec<Change> {
        self.changes("changes")
    }

    /// The changes that a run with `--json` carried out, sorted.
    #[track_caller]
    pub fn done(&self) -> Vec<Change> {
        self.changes("done")
    }

    /// The hosts on which a run with `--json` carried out this action, sorted, once for each time.
    #[track_caller]
    pub fn hosts_that_did(&self, action: &str) -> Vec<String> {
        self.done().into_iter().filter(|change| change.action == action).filter_map(|change| change.host).collect()
    }

    #[track_caller]
    fn changes(&self, key: &str) -> Vec<Change> {
        let mut changes =
            Vec::<Change>::deserialize(&self.json()[key]).unwrap_or_else(|error| panic!("`{key}`: {error} in {self}"));
        changes.sort();
        changes
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ending = self.code.map_or("was killed".into(), |code| format!("exited {code}"));
        write!(f, "`{}`, which {ending}\n--- stdout\n{}\n--- stderr\n{}", self.command, self.stdout, self.stderr)
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Change {
    pub action: String,
    pub host: Option<String>,
    pub cluster: Option<String>,
    pub target: Option<String>,
}
