//! What ran a member before etcdform's own unit, and the way back to it.

use serde::{Deserialize, Serialize};

use super::{Systemd, definition, unit_path};
use crate::host::paths::STATE_DIR;
use crate::runtime::{File, HostFiles, Runtime};

/// A unit of another name, or one that runs the member in a container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Former {
    pub unit: String,
    /// Docker restarts a container by itself, so it is removed and not only stopped.
    pub container: Option<String>,
    pub was_enabled: bool,
}

/// Kept on the host while an adoption is under way, so that a later run can still go back.
#[derive(Clone, Serialize, Deserialize)]
pub struct Predecessor {
    pub former: Option<Former>,
    /// Each file that the adoption replaces, with its text and mode if it was there.
    pub files: Vec<(String, Option<(String, u32)>)>,
    pub was_enabled: bool,
    pub user: Option<String>,
    pub listen_client_urls: String,
}

impl Systemd {
    pub fn predecessor_path(&self) -> String {
        format!("{STATE_DIR}/{}.predecessor", self.cluster)
    }

    pub fn predecessor(&self, host: &dyn HostFiles) -> Option<Predecessor> {
        serde_json::from_str(host.text(&self.predecessor_path())?).ok()
    }

    /// The former unit, if its name is not the one that etcdform uses.
    pub fn other_unit(&self) -> Option<&String> {
        self.former.as_ref().map(|former| &former.unit).filter(|unit| **unit != self.service())
    }

    /// Keeps the former unit from starting. Unlike a mask, it does not fail the units that require that one.
    pub fn retirement(&self) -> Option<File> {
        let text = format!(
            "# Written by etcdform: {} now runs this member.\n[Unit]\nConditionPathExists=!/\n",
            self.service()
        );
        Some(File { path: retirement_path(self.other_unit()?), text, mode: 0o644 })
    }

    /// The drop-ins that were written for another tool's unit of this name, and would distort etcdform's.
    pub fn outdated_drop_ins(&self, host: &dyn HostFiles) -> Vec<String> {
        let folder = format!("{}.d", self.unit_file());
        let drop_ins = host.paths_in(&folder).into_iter().filter(|path| path.ends_with(".conf"));
        drop_ins.filter(|path| definition::defines_member(self, host, path)).map(str::to_owned).collect()
    }

    /// Every file that an adoption writes or deletes.
    pub fn adoption_paths(&self, host: &dyn HostFiles) -> Vec<String> {
        let added = [self.isolation_file()].into_iter().chain(self.retirement().map(|file| file.path));
        self.paths().into_iter().chain(added).chain(self.outdated_drop_ins(host)).collect()
    }
}

pub fn retirement_path(unit: &str) -> String {
    format!("{}.d/etcdform-retired.conf", unit_path(unit))
}
