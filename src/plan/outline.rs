//! The shape of a plan: steps in order, each holding changes.

use std::time::Duration;

use super::Change;
use crate::diagnostic::Diagnostic;
use crate::digest;
use crate::spec::Retries;

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub ending: Ending,
    pub notes: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
    /// What stays wrong even after every change, such as a host that did not answer. The command then fails.
    pub left_undone: Vec<Diagnostic>,
    pub upgrade_due: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    #[default]
    Complete,
    /// What comes next cannot be known yet, for this reason. The hosts are observed and planned for again.
    Replan(String),
    /// A person must act before the command can go on.
    Paused(Box<Diagnostic>),
}

/// Ends on every host before the next step begins.
#[derive(Clone, Debug)]
pub struct Step {
    pub task: String,
    pub retries: Retries,
    /// A site's command is opaque, so it is repeated only if its task asks for that.
    pub command_retries: u32,
    /// Replaces the usual deadline of a command or of a wait for a member.
    pub timeout: Option<Duration>,
    pub work: Work,
}

#[derive(Clone, Debug)]
pub enum Work {
    /// Each lane runs in order, and up to `width` lanes at once.
    Lanes { lanes: Vec<Vec<Change>>, width: usize },
    /// Restarts in one cluster, in the order that today's leader implies. The engine asks again before each.
    Roll { changes: Vec<Change>, throttle: usize, allow_downtime: bool },
}

impl Step {
    pub fn changes(&self) -> Vec<&Change> {
        match &self.work {
            Work::Lanes { lanes, .. } => lanes.iter().flatten().collect(),
            Work::Roll { changes, .. } => changes.iter().collect(),
        }
    }
}

impl Plan {
    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.steps.iter().flat_map(Step::changes)
    }

    pub fn is_empty(&self) -> bool {
        self.changes().next().is_none()
    }

    /// Equal for plans that do the same things to the same hosts, whoever leads and whichever keys are drawn.
    pub fn digest(&self) -> String {
        let mut changes: Vec<String> = self.changes().map(Change::fingerprint).collect();
        changes.sort();
        digest::short(&digest::sha256(changes.join("\n")), 16)
    }
}
