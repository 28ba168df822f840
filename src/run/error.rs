//! How a command ends.

use crate::diagnostic::Diagnostic;
use crate::refusal::{Reason, Refusal};

/// The exit codes. Scripts depend on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    /// Failed, or stopped after changes began.
    Failed = 1,
    /// Bad usage or inventory. Nothing was changed.
    Usage = 2,
    /// Unsafe, or locked by another run. Nothing was changed.
    Refused = 3,
    /// Changes are pending, or something needs attention.
    Attention = 4,
    /// Waiting until clients have their new certificates.
    Paused = 5,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub exit: Exit,
    pub reason: Option<Reason>,
    pub diagnostics: Vec<Diagnostic>,
}

impl Exit {
    pub fn because(self, diagnostic: Diagnostic) -> Error {
        self.because_of(vec![diagnostic])
    }

    pub fn because_of(self, diagnostics: Vec<Diagnostic>) -> Error {
        Error { exit: self, reason: None, diagnostics }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let exit = if refusal.reason == Reason::Usage { Exit::Usage } else { Exit::Refused };
        Self { exit, reason: Some(refusal.reason), diagnostics: vec![*refusal.diagnostic] }
    }
}
