//! Why a change did not happen.

use std::time::Duration;

use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::Finding;
use crate::observe::FleetError;
use crate::script::OUTDATED;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A guard said no, before the change began.
    Refused,
    /// A link or the lock was lost. The run can connect, observe and go on.
    LinkLost,
    /// A host is no longer as the plan saw it. The run can observe and go on.
    Outdated,
    Failed,
    /// Given up because another change of the same step failed.
    Abandoned,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: Cause,
    pub diagnostic: Box<Diagnostic>,
}

impl Cause {
    pub fn calls_for_a_new_plan(self) -> bool {
        matches!(self, Self::LinkLost | Self::Outdated)
    }

    pub fn because(self, diagnostic: Diagnostic) -> Failure {
        Failure { cause: self, diagnostic: Box::new(diagnostic) }
    }
}

impl From<Finding> for Failure {
    fn from(finding: Finding) -> Self {
        Cause::Failed.because(finding.into())
    }
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Cause::Failed.because(Diagnostic::new(message))
    }

    pub fn on(host: &str, error: impl Into<FleetError>) -> Self {
        let FleetError { link_lost, diagnostic } = error.into();
        // Earlier commands of the script may have printed warnings.
        let last_line = diagnostic.details.last().unwrap_or(&diagnostic.message);
        if let Some(message) = last_line.strip_prefix(OUTDATED) {
            return Cause::Outdated.because(Diagnostic::new(format!("{host}: {message}")));
        }
        let cause = if link_lost { Cause::LinkLost } else { Cause::Failed };
        cause.because(Diagnostic { message: format!("{host}: {}", diagnostic.message), ..diagnostic })
    }

    pub fn detail(self, detail: impl ToString) -> Self {
        self.cause.because(self.diagnostic.detail(detail.to_string()))
    }

    /// A cause that is known keeps its own remedy.
    pub fn hint(self, hint: impl Into<String>) -> Self {
        if self.diagnostic.diagnosis.is_some() {
            return self;
        }
        self.cause.because(self.diagnostic.hint(hint))
    }

    /// Puts `headline` above the message.
    pub fn within(self, headline: &str) -> Self {
        let Diagnostic { message, details, hint, place, diagnosis } = *self.diagnostic;
        let text = Diagnostic::new(headline).detail(message).details(details);
        self.cause.because(Diagnostic { hint, place, diagnosis, ..text })
    }

    /// Names the cause first below the message, and takes over its remedy.
    pub(super) fn caused_by(mut self, cause: Finding) -> Self {
        let Diagnostic { message, hint, diagnosis, .. } = cause.into();
        self.diagnostic.details.insert(0, format!("cause: {message}"));
        (self.diagnostic.hint, self.diagnostic.diagnosis) = (hint, diagnosis);
        self
    }

    pub(super) fn after(self, waited: Duration) -> Self {
        self.detail(format!("gave up after {} s", waited.as_secs()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_is_outdated_whatever_it_printed_before() {
        let failure = |stderr| Failure::on("node1", FleetError::exited(1, stderr));
        let outdated = failure("Warning: The unit file changed on disk.\netcdform-outdated: a log is there\n");
        assert_eq!((outdated.cause, outdated.diagnostic.message.as_str()), (Cause::Outdated, "node1: a log is there"));
        assert_eq!(failure("Warning: The unit file changed on disk.\nJob failed.\n").cause, Cause::Failed);
    }
}
