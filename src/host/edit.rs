//! One change to a host's files, users or units.

use std::fmt;

use super::paths::Storage;
use super::record::Record;
use crate::secret::Secret;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permissions {
    pub owner: String,
    /// `None` is the owner's own group.
    pub group: Option<String>,
    pub mode: u32,
}

impl Permissions {
    pub fn new(owner: &str, group: &str, mode: u32) -> Self {
        Self { owner: owner.to_owned(), group: Some(group.to_owned()), mode }
    }

    pub fn root(mode: u32) -> Self {
        Self::new("root", "root", mode)
    }

    /// As `chown` takes it.
    pub fn ownership(&self) -> String {
        format!("{}:{}", self.owner, self.group.as_deref().unwrap_or_default())
    }
}

impl fmt::Display for Permissions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:04o}", self.ownership().trim_end_matches(':'), self.mode)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// May be shown in a diff.
    Text(String),
    /// Never shown, but part of the plan's digest.
    Private(Secret),
    /// Keys and certificates: never shown, and possibly new each time a plan is made.
    Generated(Secret),
    /// As `Generated`, for a CA file that changes whom a member trusts.
    Trust(Secret),
    /// As `Generated`, for bytes. They are in base64 here.
    Bytes(Secret),
}

impl Content {
    pub fn expose(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Private(secret) | Self::Generated(secret) | Self::Trust(secret) | Self::Bytes(secret) => {
                secret.expose()
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    /// A system user without a login, in a group of the same name.
    User(String),
    Group(String),
    /// Makes a folder, or corrects the folder alone.
    Dir {
        path: String,
        permissions: Permissions,
    },
    Permissions {
        path: String,
        permissions: Permissions,
    },
    /// `before` is what it replaces, where that may be shown.
    Write {
        path: String,
        content: Content,
        permissions: Permissions,
        before: Option<String>,
    },
    Record(Box<Record>),
    Link {
        path: String,
        target: String,
    },
    HardLink {
        path: String,
        source: String,
    },
    /// Gives a file one more name before it is replaced, so that its link count can still be read.
    Pin {
        path: String,
        source: String,
    },
    Delete(String),
    DeleteTree(String),
    /// Gives a stopped member's data to another user.
    HandOver {
        storage: Storage,
        user: String,
    },
    Enable(String),
    Disable(String),
    /// Stops the backup job or its timer. A member is stopped only by an operation on its cluster.
    StopJob(String),
    ForgetFailure(String),
    /// Starts a timer or a guard, or starts it again with its new files.
    Arm(String),
    RebuildSystemTrust,
}

impl Edit {
    /// The verb and the object that a plan shows.
    pub fn describe(&self) -> (&'static str, &str) {
        match self {
            Self::User(name) => ("user", name),
            Self::Group(name) => ("group", name),
            Self::Dir { path, .. } => ("mkdir", path),
            Self::Permissions { path, .. } => ("permissions", path),
            Self::Write { path, .. } => ("write", path),
            Self::Record(_) => ("record", super::paths::RECORD),
            Self::Link { path, .. } | Self::HardLink { path, .. } | Self::Pin { path, .. } => ("link", path),
            Self::Delete(path) | Self::DeleteTree(path) => ("delete", path),
            Self::HandOver { storage, .. } => ("permissions", &storage.data_dir),
            Self::Enable(unit) => ("enable", unit),
            Self::Disable(unit) => ("disable", unit),
            Self::StopJob(unit) => ("halt", unit),
            Self::ForgetFailure(unit) => ("forget", unit),
            Self::Arm(unit) => ("arm", unit),
            Self::RebuildSystemTrust => ("rebuild", "the system trust store"),
        }
    }
}
