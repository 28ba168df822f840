//! Filesystems that do not answer. A look tries each path before it reads any, and then keeps away from those.

use std::collections::BTreeSet;
use std::path::Path;

use super::HostFacts;
use crate::diagnostic::finding::{Code, Finding};

/// With the folders above them, each of which comes before what is in it.
pub(super) fn with_ancestors<'a>(paths: impl IntoIterator<Item = &'a str>) -> BTreeSet<&'a str> {
    paths.into_iter().flat_map(|path| Path::new(path).ancestors()).filter_map(Path::to_str).collect()
}

/// `place` may say on which hosts.
pub fn finding(point: &str, place: &str) -> Finding {
    Code::MountHangs.for_person(
        format!("the filesystem at {point}{place} does not answer"),
        format!("bring its server or disk back; `grep {point} /proc/mounts` there shows which that is"),
    )
}

impl HostFacts {
    /// The folder above this path, or the path itself, that does not answer.
    pub fn hung_above(&self, path: &str) -> Option<&String> {
        self.hung.iter().find(|point| Path::new(path).starts_with(point))
    }

    /// The finding for a path that is behind such a folder.
    pub fn hang_under(&self, host: &str, path: &str) -> Option<Finding> {
        self.hung_above(path).map(|point| finding(point, &format!(" on {host}")))
    }
}
