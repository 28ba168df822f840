//! Snapshot files wherever they are: on the workstation, on a host or in S3.
//!
//! Nothing here writes to a host or a bucket.

mod backup_status;
mod catalog;
pub mod copies;
pub mod distribution;
mod encryption;
mod file;
mod latest;
mod local;
mod open;
mod partial;
mod read;
mod s3;
pub mod survival;
mod unpack;
mod verify;
mod wanted;

use std::fmt;
use std::path::PathBuf;

pub use backup_status::{BackupStatus, drills, future_dated};
pub use catalog::{Catalog, Found, in_s3, is_latest, list, locate, needs_inventory};
pub use file::SnapshotFile;
pub use latest::{Own, Replaced, newest_first};
pub use local::{Download, Out, Saving};
pub use open::{Opener, Stored, read_live, streamed};
pub use s3::folder as s3_folder;
pub use unpack::is_named_as_packed;
pub use verify::Verified;
pub use wanted::Wanted;

use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::Code;
pub use crate::host::backup::{Label, Occasion};
use crate::host::paths;

/// The snapshot's name in a folder of Kubespray's.
const IN_A_FOLDER: &str = "snapshot.db";
const ANOTHER_COPY: &str = "use another copy or an older backup; `etcdform backup list` shows them";

/// Whether the snapshot itself is at fault, and not the way to it or the identity.
pub fn is_flaw(problem: &Diagnostic) -> bool {
    problem.diagnosis.as_ref().is_some_and(|diagnosis| diagnosis.code == Code::BackupDamaged)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Local(PathBuf),
    Host { host: String, path: String },
    S3 { bucket: String, key: String },
}

impl Source {
    /// The snapshot, if this is a folder of Kubespray's.
    fn inside(&self) -> Self {
        let inside = |folder: &str| format!("{}/{IN_A_FOLDER}", folder.trim_end_matches('/'));
        match self {
            Self::Local(path) => Self::Local(path.join(IN_A_FOLDER)),
            Self::Host { host, path } => Self::Host { host: host.clone(), path: inside(path) },
            Self::S3 { bucket, key } => Self::S3 { bucket: bucket.clone(), key: inside(key) },
        }
    }
}

/// As `locate` reads it back.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => write!(f, "{}", path.display()),
            Self::Host { host, path } => write!(f, "{host}:{path}"),
            Self::S3 { bucket, key } => write!(f, "s3://{bucket}/{key}"),
        }
    }
}

/// A snapshot that has been found.
#[derive(Clone, Debug)]
pub struct Located {
    pub source: Source,
    /// Where it is, for people.
    pub name: String,
    pub size: u64,
    /// Absent when etcdform did not name the file.
    pub label: Option<Label>,
}

impl Located {
    pub fn new(source: Source, size: u64) -> Self {
        let mut located = Self { name: source.to_string(), source, size, label: None };
        located.label = Label::parse(located.file_name());
        located
    }

    /// Its label, even if somebody has since compressed it and so added to its name.
    pub fn origin(&self) -> Option<Label> {
        self.label.clone().or_else(|| Label::parse(self.file_name().split_inclusive(".db").next()?))
    }

    pub fn file_name(&self) -> &str {
        match &self.source {
            Source::Local(_) => paths::file_name(&self.name),
            Source::Host { path, .. } | Source::S3 { key: path, .. } => paths::file_name(path),
        }
    }
}
