//! `playbook list` and `playbook export`.

use std::path::Path;

use console::style;
use serde_json::json;

use super::args::Common;
use super::context::usage;
use super::output;
use crate::diagnostic::Diagnostic;
use crate::playbook::{Library, Playbook};
use crate::run::{Error, Exit};

pub fn list(common: &Common) -> Result<Exit, Error> {
    let library = Library::new(common.playbook_dir.clone()).map_err(usage)?;
    let playbooks = Library::playbook_names().map(|name| Ok((name, library.playbook(name)?)));
    let playbooks: Vec<(&str, Playbook)> = playbooks.collect::<Result<_, _>>().map_err(usage)?;
    if common.json {
        let one = |(name, playbook): &(&str, Playbook)| {
            let tasks = playbook
                .tasks
                .iter()
                .map(|task| json!({"name": task.name, "action": task.module.name(), "tags": task.tags}));
            json!({"name": name, "file": playbook.file, "tasks": tasks.collect::<Vec<_>>()})
        };
        return Ok(output::json(&json!({"playbooks": playbooks.iter().map(one).collect::<Vec<_>>()})));
    }
    let one = |(name, playbook): &(&str, Playbook)| {
        let rows: Vec<_> = playbook
            .tasks
            .iter()
            .map(|task| vec![task.name.clone(), task.module.name(), task.tags.join(", ")])
            .collect();
        format!(
            "{}  ({})\n{}",
            style(name).bold(),
            playbook.file.display(),
            output::table(&["TASK", "ACTION", "TAGS"], &rows)
        )
    };
    Ok(output::result(&playbooks.iter().map(one).collect::<Vec<_>>().join("\n")))
}

/// Never overwrites an edited file.
pub fn export(folder: &Path, common: &Common) -> Result<Exit, Error> {
    let files: Vec<_> = Library::built_in().map(|(path, text)| (folder.join(path), text)).collect();
    let edited =
        files.iter().filter(|(path, text)| std::fs::read(path).is_ok_and(|existing| existing != text.as_bytes()));
    let edited: Vec<String> = edited.map(|(path, _)| path.display().to_string()).collect();
    if !edited.is_empty() {
        return Err(usage(
            Diagnostic::new("these files differ from the built-in ones, and would be lost")
                .details(edited)
                .hint("export into another directory"),
        ));
    }
    for (path, text) in files.iter().filter(|_| !common.dry_run) {
        let written = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(path, text));
        written.map_err(|error| {
            Exit::Failed.because(Diagnostic::new(format!("cannot write {}: {error}", path.display())))
        })?;
    }
    if common.json {
        return Ok(output::json(
            &json!({"written": files.iter().map(|(path, _)| path.to_string_lossy()).collect::<Vec<_>>()}),
        ));
    }
    let folder = folder.display();
    if common.dry_run {
        return Ok(output::result(&format!("Would write {} files into {folder}\n", files.len())));
    }
    Ok(output::result(&format!(
        "Wrote {} files. Keep those that you edit, and pass --playbook-dir {folder}\n",
        files.len()
    )))
}
