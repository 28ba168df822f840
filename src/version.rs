//! etcd versions, and the processors that releases are built for.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl Version {
    /// What a new cluster runs when the inventory names no version.
    pub const DEFAULT: Self = Self::v3(6, 18);
    pub const OLDEST_SUPPORTED: Self = Self::v3(4, 0);
    /// The releases through which an upgrade goes unless told otherwise.
    pub const PINNED: [Self; 2] = [Self::v3(5, 37), Self::DEFAULT];

    pub const fn v3(minor: u32, patch: u32) -> Self {
        Self { major: 3, minor, patch }
    }

    /// The first release of this minor version, which is how etcd states a cluster's version.
    pub fn series(self) -> Self {
        Self { patch: 0, ..self }
    }

    /// `3.6`
    pub fn short(self) -> String {
        format!("{}.{}", self.major, self.minor)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not an etcd version such as 3.6.18")]
pub struct BadVersion(String);

impl FromStr for Version {
    type Err = BadVersion;

    fn from_str(text: &str) -> Result<Self, BadVersion> {
        let digits = text.trim().strip_prefix('v').unwrap_or(text.trim());
        let number = |part: &str| part.parse().ok().filter(|_| !part.starts_with('+'));
        match digits.split('.').map(number).collect::<Vec<_>>()[..] {
            [Some(major), Some(minor), Some(patch)] => Ok(Self { major, minor, patch }),
            _ => Err(BadVersion(text.to_owned())),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl TryFrom<String> for Version {
    type Error = BadVersion;

    fn try_from(text: String) -> Result<Self, BadVersion> {
        text.parse()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Arch {
    Amd64,
    Arm64,
    Ppc64le,
    S390x,
}

impl Arch {
    /// Reads upstream's name for a processor, or the one that `uname -m` prints.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "amd64" | "x86_64" => Some(Self::Amd64),
            "arm64" | "aarch64" => Some(Self::Arm64),
            "ppc64le" => Some(Self::Ppc64le),
            "s390x" => Some(Self::S390x),
            _ => None,
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
            Self::Ppc64le => "ppc64le",
            Self::S390x => "s390x",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number_and_may_start_with_v() {
        assert_eq!("v3.5.9".parse::<Version>().unwrap(), Version::v3(5, 9));
        assert!(Version::v3(5, 9) < Version::v3(5, 10));
        for bad in ["3.5", "3.5.x", "", "3.5.1.2", "3.+5.1", "latest"] {
            assert!(bad.parse::<Version>().is_err(), "{bad}");
        }
    }
}
