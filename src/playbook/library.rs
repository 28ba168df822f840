//! Finds a playbook or template by name.

use std::path::{Path, PathBuf};

use super::Playbook;
use crate::diagnostic::{self, Diagnostic};
use crate::inventory::decode_text;
use crate::templates::Templates;

macro_rules! embedded {
    ($folder:literal: $($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../", $folder, "/", $name)))),*]
    };
}

const PLAYBOOKS: &[(&str, &str)] = embedded!("playbooks":
    "abort.yml",
    "apply.yml",
    "backup-create.yml",
    "certs-revoke.yml",
    "certs-rotate-ca.yml",
    "certs-rotate.yml",
    "defrag.yml",
    "downgrade.yml",
    "endpoints.yml",
    "keys-restore.yml",
    "member-remove.yml",
    "member-replace.yml",
    "member-start.yml",
    "member-stop.yml",
    "recover.yml",
    "reset.yml",
    "restart.yml",
    "restore.yml",
    "upgrade.yml",
);

const TEMPLATES: &[(&str, &str)] = embedded!("templates":
    "backup.service.j2",
    "backup.timer.j2",
    "defrag.service.j2",
    "defrag.timer.j2",
    "etcd.env.j2",
    "etcd.service.j2",
    "etcdctl.sh.j2",
);

/// The built-in files, each overridden by its namesake under `--playbook-dir`.
#[derive(Clone, Debug, Default)]
pub struct Library {
    folder: Option<PathBuf>,
}

impl Library {
    pub fn new(folder: Option<PathBuf>) -> Result<Self, Diagnostic> {
        if let Some(folder) =
            folder.as_ref().filter(|dir| !dir.join("playbooks").is_dir() && !dir.join("templates").is_dir())
        {
            return Err(Diagnostic::new(format!("{} holds neither playbooks/ nor templates/", folder.display()))
                .hint("--playbook-dir takes a directory that `etcdform playbook export` wrote"));
        }
        Ok(Self { folder })
    }

    /// Every built-in file, by its path in an exported folder.
    pub fn built_in() -> impl Iterator<Item = (PathBuf, &'static str)> {
        let within = |folder: &'static str, files: &'static [(&str, &str)]| {
            files.iter().map(move |(name, text)| (Path::new(folder).join(name), *text))
        };
        within("playbooks", PLAYBOOKS).chain(within("templates", TEMPLATES))
    }

    pub fn playbook_names() -> impl Iterator<Item = &'static str> {
        PLAYBOOKS.iter().map(|(name, _)| name.trim_end_matches(".yml"))
    }

    fn edited(&self, folder: &str, name: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(folder).join(name)).filter(|path| path.exists())
    }

    pub fn playbook(&self, name: &str) -> Result<Playbook, Diagnostic> {
        let file = format!("{name}.yml");
        let (_, text) = PLAYBOOKS.iter().find(|(known, _)| *known == file).ok_or_else(|| {
            let near = diagnostic::nearest(name, Self::playbook_names()).unwrap_or("apply");
            Diagnostic::new(format!("there is no playbook named {name}")).hint(format!("try {near}"))
        })?;
        let built_in = Playbook::parse(text, &Path::new("playbooks").join(&file))?;
        match self.edited("playbooks", &file) {
            Some(path) => Ok(Playbook { built_in: built_in.tasks, ..Self::playbook_at(&path)? }),
            None => Ok(built_in),
        }
    }

    pub fn playbook_at(path: &Path) -> Result<Playbook, Diagnostic> {
        Playbook::parse(&read(path)?, path)
    }

    pub fn templates(&self) -> Result<Templates, Diagnostic> {
        let mut templates = Templates::default();
        for (name, text) in TEMPLATES {
            match self.edited("templates", name) {
                Some(path) => templates.add(name, read(&path)?, &path)?,
                None => templates.add(name, (*text).to_owned(), &Path::new("templates").join(name))?,
            }
        }
        Ok(templates)
    }
}

pub(super) fn read(path: &Path) -> Result<String, Diagnostic> {
    let problem = |what: String| Diagnostic::new(format!("cannot read {}: {what}", path.display()));
    decode_text(&std::fs::read(path).map_err(|error| problem(error.to_string()))?)
        .map_err(|error| problem(error.message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_in_the_two_folders_is_built_in_and_parses() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let on_disk = ["playbooks", "templates"].map(|folder| std::fs::read_dir(root.join(folder)).unwrap().count());
        assert_eq!(on_disk, [PLAYBOOKS.len(), TEMPLATES.len()]);
        for name in Library::playbook_names() {
            assert!(!Library::default().playbook(name).unwrap().tasks.is_empty());
        }
        Library::default().templates().unwrap();
    }

    #[test]
    fn fuzzed_playbooks() {
        let samples = [PLAYBOOKS[0].1, include_str!("../../docs/examples/site.yml")];
        crate::fuzz::text(&samples, |text| Playbook::parse(text, Path::new("site.yml")).is_ok());
    }
}
