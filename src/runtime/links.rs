//! Makes many symbolic links at once. Each control-plane host has two for every other, and `ln` makes only one.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::host::edit::Edit;
use crate::host::paths;
use crate::host::shell::FILES;
use crate::script::{Script, call};

/// Fewer are made as quickly one by one.
const MANY: usize = 16;

fn link(edit: &Edit) -> Option<(&str, &str)> {
    if let Edit::Link { path, target } = edit { Some((path, target)) } else { None }
}

fn folder(edit: &Edit) -> Option<&str> {
    link(edit).map(|(path, _)| paths::parent(path))
}

pub(super) fn are_neighbours(one: &&Edit, next: &&Edit) -> bool {
    folder(one).is_some() && folder(one) == folder(next)
}

/// `None` unless these [neighbours](are_neighbours) are many.
pub(super) fn at_once(edits: &[&Edit]) -> Option<Script> {
    let folder = folder(edits.first().filter(|_| edits.len() >= MANY)?)?;
    let mut archive = tar::Builder::new(Vec::new());
    for (path, target) in edits.iter().filter_map(|edit| link(edit)) {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Symlink);
        header.set_mode(0o777);
        header.set_size(0);
        // The host's `*` would pass over a hidden one.
        let name = Some(paths::file_name(path)).filter(|name| !name.starts_with('.'))?;
        archive.append_link(&mut header, name, target).ok()?;
    }
    Some(call!(FILES, "make_links", folder, BASE64_STANDARD.encode(archive.into_inner().ok()?)))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use crate::host::edit::Edit;
    use crate::runtime::batch;

    #[test]
    fn many_links_take_one_call_and_replace_what_is_there() {
        let folder = tempfile::tempdir().unwrap();
        let names = (0..20).map(|n| format!("node-{n}.pem")).chain(["it's $a b".into(), "long".repeat(60)]);
        let paths: Vec<String> = names.map(|name| format!("{}/{name}", folder.path().display())).collect();
        fs::write(&paths[0], "another host's key").unwrap();
        std::os::unix::fs::symlink("/", &paths[1]).unwrap();
        let edits: Vec<Edit> =
            paths.iter().map(|path| Edit::Link { path: path.clone(), target: "own.pem".into() }).collect();

        let script = batch::script(&edits);
        assert_eq!(script.calls().len(), 1);
        assert!(Command::new("sh").args(["-c", &script.text()]).status().unwrap().success());
        paths.iter().for_each(|path| assert_eq!(fs::read_link(path).unwrap().to_str(), Some("own.pem")));
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), paths.len());
    }
}
