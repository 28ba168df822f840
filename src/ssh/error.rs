//! Why a host could not be reached or used.

use crate::diagnostic::Diagnostic;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{diagnostic}")]
pub struct Error {
    pub kind: ErrorKind,
    pub diagnostic: Diagnostic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Unreachable,
    HostKey,
    Login,
    Sudo,
    /// The SSH settings are wrong, or ask for something that etcdform cannot do.
    Unsupported,
    /// The link broke. A command that was running may or may not have finished.
    Dropped,
    TimedOut,
    /// The host is there, but a command on it did not start or did not end.
    Stuck,
    /// The host is there, but could not connect to a tunnel's target.
    Refused,
    /// The host sent more than it may.
    Overflow,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, diagnostic: Diagnostic::new(message) }
    }

    pub(super) fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub fn overflow(most_bytes: u64) -> Self {
        Self::new(ErrorKind::Overflow, format!("it sent more than the {} that it may", crate::units::bytes(most_bytes)))
            .hint("look for a huge file in its certificate directory or in /var/lib/etcdform")
    }

    pub fn dropped() -> Self {
        Self::new(ErrorKind::Dropped, "the SSH connection was lost")
    }

    /// Adds the last lines of what a program or a host said, without control characters.
    pub fn detail(mut self, said: impl AsRef<str>) -> Self {
        const MOST_LINES: usize = 12;
        let said = said.as_ref().replace('\0', "");
        let lines: Vec<_> = said.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
        let last = lines.iter().skip(lines.len().saturating_sub(MOST_LINES));
        self.diagnostic = self.diagnostic.details(last.map(|line| line.replace(char::is_control, " ")));
        self
    }

    pub(super) fn hint(mut self, hint: impl Into<String>) -> Self {
        self.diagnostic = self.diagnostic.hint(hint);
        self
    }
}
