//! What is wrong, where, and what to do about it.

pub mod finding;

use std::fmt;

use serde::Serialize;

use crate::diagnostic::finding::Diagnosis;

/// A file (or `-e`, or an option's name) and a line in it, counted from 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Place {
    pub file: String,
    pub line: Option<u64>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}", self.file),
            None => f.write_str(&self.file),
        }
    }
}

/// An error or a warning in the form that a person reads.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Diagnostic {
    pub message: String,
    pub place: Option<Box<Place>>,
    pub details: Vec<String>,
    pub hint: Option<String>,
    /// Set where the cause is known.
    #[serde(flatten)]
    pub diagnosis: Option<Box<Diagnosis>>,
}

impl Diagnostic {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), place: None, details: Vec::new(), hint: None, diagnosis: None }
    }

    pub fn at(mut self, place: Place) -> Self {
        self.place = Some(Box::new(place));
        self
    }

    /// Adds each line of `detail` below the message.
    pub fn detail(mut self, detail: impl AsRef<str>) -> Self {
        self.details.extend(detail.as_ref().lines().map(str::to_owned));
        self
    }

    pub fn details(self, details: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        details.into_iter().fold(self, Self::detail)
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(place) = &self.place {
            write!(f, "{place}: ")?;
        }
        f.write_str(&self.message)?;
        for detail in &self.details {
            write!(f, "\n  {detail}")?;
        }
        match &self.hint {
            Some(hint) => write!(f, "\nhint: {hint}"),
            None => Ok(()),
        }
    }
}

/// The candidate that `word` was most likely meant to be.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let tolerance = (word.chars().count() / 3).max(1);
    candidates
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(word, candidate), candidate))
        .filter(|(distance, _)| *distance <= tolerance)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, candidate)| candidate)
}
