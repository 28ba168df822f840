//! What a member would start with, as its supervisor's files define it.

use std::collections::BTreeMap;
use std::fmt;

use super::File;
use crate::env_file::Environment;
use crate::version::Version;

/// A host as it was observed, or as a plan will leave it.
pub trait HostFiles {
    fn has(&self, path: &str) -> bool;

    /// Whether a program is there, and may be run as root.
    fn may_run(&self, program: &str) -> bool {
        self.has(program)
    }

    fn text(&self, path: &str) -> Option<&str>;

    /// The paths directly inside a folder, in order.
    fn paths_in(&self, folder: &str) -> Vec<&str>;

    /// The variables that the supervisor gives to everything it starts.
    fn inherited(&self) -> &Environment;
}

#[derive(Clone, Default)]
pub struct Definition {
    /// The release that it starts, if etcdform wrote the definition.
    pub release: Option<Version>,
    pub program: Option<String>,
    /// The groups that the process is put in, besides its user's own.
    pub groups: Vec<String>,
    /// Its whole environment, with each flag under the name of its variable.
    pub settings: Environment,
    /// The same, from the member's own files alone.
    pub own_settings: Environment,
    /// Where each of `settings` comes from.
    pub sources: BTreeMap<String, Source>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// One of the files that etcdform writes.
    Own(String),
    /// Any other file, such as a drop-in.
    Other(String),
    Inherited,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(path) | Self::Other(path) => f.write_str(path),
            Self::Inherited => f.write_str("systemd's default environment"),
        }
    }
}

pub struct Isolation {
    pub file: File,
    /// Whether the member would inherit something now, and not only might some day.
    pub is_urgent: bool,
}

/// A unit that runs beside the member.
pub struct Guard {
    pub unit: String,
    pub files: Vec<File>,
}
