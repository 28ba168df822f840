//! How far a run got, and so how it ends.

use std::collections::BTreeMap;

use super::{Error, Exit};
use crate::diagnostic::Diagnostic;
use crate::engine::{Cause, Failure};
use crate::plan::{Change, Ending, Plan};

#[derive(Default)]
pub struct Outcome {
    /// Each change that was carried out, with its task.
    pub done: Vec<(String, Change)>,
    /// What a site's command printed, by its place in `done`.
    pub outputs: BTreeMap<usize, String>,
    /// Where each snapshot that was taken now is.
    pub saved: Vec<String>,
    /// Whether any host may have been changed.
    pub began: bool,
    /// The last plan, if it was carried out.
    pub plan: Option<Plan>,
    pub error: Option<Error>,
}

impl Outcome {
    /// What the plan leaves undone is an error.
    pub(super) fn carried_out(self, plan: Plan) -> Self {
        let mut undone = plan.left_undone.clone();
        if let Ending::Replan(why) = &plan.ending {
            undone.push(Diagnostic::new(format!("not everything could be done: {why}")).hint("see `etcdform status`"));
        }
        Self { error: (!undone.is_empty()).then(|| Exit::Failed.because_of(undone)), plan: Some(plan), ..self }
    }

    pub(super) fn failed(self, failures: Vec<Failure>) -> Self {
        Self { error: Some(error_of(failures, self.began)), ..self }
    }

    pub(super) fn stopped(self, error: Error) -> Self {
        Self { error: Some(if self.began { Error { exit: Exit::Failed, ..error } } else { error }), ..self }
    }

    /// What a person must do before the command can go on.
    pub fn pause(&self) -> Option<&Diagnostic> {
        match &self.plan.as_ref().filter(|_| self.error.is_none())?.ending {
            Ending::Paused(pause) => Some(pause),
            Ending::Complete | Ending::Replan(_) => None,
        }
    }

    pub fn exit(&self) -> Exit {
        self.error.as_ref().map_or(if self.pause().is_some() { Exit::Paused } else { Exit::Done }, |error| error.exit)
    }
}

pub(super) fn error_of(failures: Vec<Failure>, began: bool) -> Error {
    let refused = !began && failures.iter().all(|failure| failure.cause == Cause::Refused);
    let told =
        failures.into_iter().filter(|failure| failure.cause != Cause::Abandoned).map(|failure| *failure.diagnostic);
    if refused { Exit::Refused } else { Exit::Failed }.because_of(told.collect())
}
