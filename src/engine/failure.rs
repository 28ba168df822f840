//! Why a change did not happen.

use std::time::Duration;

use crate::diagnostic::Diagnostic;
use crate::facts::FleetError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// A guard said no, before the change began.
    Refused,
    /// A link or the lock was lost. The run can connect, observe and go on.
    LinkLost,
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
    pub fn because(self, diagnostic: Diagnostic) -> Failure {
        Failure { cause: self, diagnostic: Box::new(diagnostic) }
    }
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Cause::Failed.because(Diagnostic::new(message))
    }

    pub fn on(host: &str, error: impl Into<FleetError>) -> Self {
        let FleetError { link_lost, diagnostic } = error.into();
        let cause = if link_lost { Cause::LinkLost } else { Cause::Failed };
        cause.because(Diagnostic { message: format!("{host}: {}", diagnostic.message), ..diagnostic })
    }

    pub fn detail(self, detail: impl ToString) -> Self {
        self.cause.because(self.diagnostic.detail(detail.to_string()))
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        self.cause.because(self.diagnostic.hint(hint))
    }

    /// Puts `headline` above the message.
    pub fn within(self, headline: &str) -> Self {
        let Diagnostic { message, details, hint, place } = *self.diagnostic;
        self.cause.because(Diagnostic { hint, place, ..Diagnostic::new(headline).detail(message).details(details) })
    }

    pub(super) fn after(self, waited: Duration) -> Self {
        self.detail(format!("gave up after {} s", waited.as_secs()))
    }
}
