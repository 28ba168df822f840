//! Turns a batch of edits into one script.
//!
//! Users and folders come first. Then every file is staged beside its target, checked and synced.
//! Only then is anything renamed into place, in the order given, so a full disk or a bad unit changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::systemd::{self, UNITS};
use super::{links, static_pod};
use crate::digest;
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::paths::{self, RECORD, RUN_DIR, STATE_DIR};
use crate::host::shell::FILES;
use crate::script::{Script, call};

struct File<'a> {
    path: &'a str,
    text: String,
    is_base64: bool,
    permissions: Permissions,
}

fn file(edit: &Edit) -> Option<File<'_>> {
    match edit {
        Edit::Write { path, content, permissions, .. } => {
            let is_base64 = matches!(content, Content::Bytes(_));
            Some(File { path, text: content.expose().to_owned(), is_base64, permissions: permissions.clone() })
        }
        Edit::Record(record) => {
            Some(File { path: RECORD, text: record.to_json(), is_base64: false, permissions: Permissions::root(0o600) })
        }
        _ => None,
    }
}

fn staged(path: &str) -> String {
    format!("{}/.{}.etcdform", paths::parent(path).trim_end_matches('/'), paths::file_name(path))
}

fn octal(mode: u32) -> String {
    format!("{mode:05o}")
}

pub fn script<'a>(edits: impl IntoIterator<Item = &'a Edit>) -> Script {
    with_stop(edits, Script::default())
}

/// Runs `stop` as late as it can: after all else, but before a manifest is replaced, which a running pod would notice.
pub fn with_stop<'a>(edits: impl IntoIterator<Item = &'a Edit>, stop: Script) -> Script {
    let edits: Vec<&Edit> = edits.into_iter().collect();
    // Of several writes to one path only the last is kept, since they would share a staging name.
    let path_of = |edit| file(edit).map(|file| file.path);
    let last: BTreeMap<&str, usize> =
        edits.iter().copied().enumerate().filter_map(|(i, e)| Some((path_of(e)?, i))).collect();
    let kept = edits
        .iter()
        .copied()
        .enumerate()
        .filter(|(i, edit)| path_of(edit).is_none_or(|path| last.get(path) == Some(i)));
    let edits: Vec<&Edit> = kept.map(|(_, edit)| edit).collect();
    let files: Vec<File<'_>> = edits.iter().copied().filter_map(file).collect();

    let mut script: Script = edits.iter().filter_map(|edit| prepare(edit)).collect();
    if files.iter().any(|file| paths::parent(file.path) == STATE_DIR) {
        script += call!(FILES, "ensure_dir", STATE_DIR, octal(0o700));
    }
    script += stage(&files);
    let is_manifest = |path: &str| static_pod::is_member_manifest(path);
    let (manifests, files): (Vec<File<'_>>, Vec<File<'_>>) = files.into_iter().partition(|file| is_manifest(file.path));
    let others: Vec<&Edit> = edits.iter().copied().filter(|edit| !path_of(edit).is_some_and(is_manifest)).collect();
    for run in others.chunk_by(links::are_neighbours) {
        script += links::at_once(run).unwrap_or_else(|| run.iter().filter_map(|edit| commit(edit)).collect());
    }
    if !files.is_empty() {
        let folders: BTreeSet<&str> = files.iter().map(|file| paths::parent(file.path)).collect();
        script += call!(FILES, "relabel_files").with(files.iter().map(|file| file.path));
        script += call!(FILES, "sync_paths").with(folders);
    }
    let manifests = manifests.iter().map(|file| static_pod::put_in_place(&staged(file.path), file.path));
    script + tell_systemd(&edits) + stop + manifests.collect()
}

fn prepare(edit: &Edit) -> Option<Script> {
    Some(match edit {
        Edit::Group(name) => call!(FILES, "add_group", name),
        Edit::User(name) => call!(FILES, "add_user", name),
        Edit::Dir { path, permissions } => {
            call!(FILES, "make_dir", path, octal(permissions.mode), permissions.ownership())
        }
        Edit::Permissions { path, permissions } => {
            call!(FILES, "set_permissions", path, octal(permissions.mode), permissions.ownership())
        }
        Edit::Write { path, .. } if systemd::is_drop_in(path) => {
            call!(FILES, "ensure_dir", paths::parent(path), octal(0o755))
        }
        _ => return None,
    })
}

fn stage(files: &[File<'_>]) -> Script {
    if files.is_empty() {
        return Script::default();
    }
    let all = || files.iter().map(|file| staged(file.path));
    let mut script = call!(FILES, "begin_staging").with(all());
    let mut alike: BTreeMap<(String, u32), Vec<String>> = BTreeMap::new();
    let mut sums = String::new();
    for file in files {
        let (write, sum) = if file.is_base64 {
            (call!(FILES, "stage_bytes"), digest::sha256(STANDARD.decode(&file.text).unwrap_or_default()))
        } else {
            (call!(FILES, "stage"), digest::sha256(&file.text))
        };
        script += write.with([&staged(file.path), file.path, &file.text]);
        alike.entry((file.permissions.ownership(), file.permissions.mode)).or_default().push(staged(file.path));
        sums += &format!("{sum}  {}\n", staged(file.path));
    }
    script += call!(FILES, "check_sums", sums);
    for ((ownership, mode), names) in alike {
        script += call!(FILES, "own", octal(mode), ownership).with(names);
    }
    let units = files.iter().map(|file| file.path).filter(|path| systemd::is_unit(path));
    let units: Vec<String> = units.flat_map(|unit| [staged(unit), paths::file_name(unit).to_owned()]).collect();
    if !units.is_empty() {
        script += call!(UNITS, "verify_units", RUN_DIR).with(units);
    }
    script + call!(FILES, "sync_paths").with(all())
}

fn commit(edit: &Edit) -> Option<Script> {
    Some(match edit {
        Edit::Write { path, .. } => call!(FILES, "put_in_place", staged(path), path),
        Edit::Record(_) => call!(FILES, "put_in_place", staged(RECORD), RECORD),
        Edit::Link { path, target } => call!(FILES, "make_link", staged(path), path, target),
        Edit::HardLink { path, source } => call!(FILES, "make_hard_link", staged(path), path, source),
        Edit::Pin { path, source } => call!(FILES, "pin_file", path, source),
        Edit::Delete(path) if static_pod::is_member_manifest(path) => static_pod::delete(path),
        Edit::Delete(path) => call!(FILES, "delete_files", path),
        Edit::DeleteTree(path) => call!(FILES, "delete_tree", path),
        Edit::HandOver { storage, user } => {
            call!(FILES, "hand_over", user, storage.data_dir).with(&storage.separate_wal)
        }
        // systemd forgets a unit whose file is gone, so these come before any deletion that follows them.
        Edit::StopJob(unit) => call!(UNITS, "stop_job", unit),
        Edit::ForgetFailure(unit) => call!(UNITS, "forget_failure", unit),
        Edit::Disable(unit) => call!(UNITS, "disable_unit", systemd::unit_path(unit)),
        Edit::RebuildSystemTrust => call!(FILES, "rebuild_system_trust"),
        Edit::User(_)
        | Edit::Group(_)
        | Edit::Dir { .. }
        | Edit::Permissions { .. }
        | Edit::Enable(_)
        | Edit::Arm(_) => return None,
    })
}

fn tell_systemd(edits: &[&Edit]) -> Script {
    let units = |pick: fn(&Edit) -> Option<&String>| edits.iter().filter_map(|edit| pick(edit)).collect::<Vec<_>>();
    let enable = units(|edit| if let Edit::Enable(unit) = edit { Some(unit) } else { None });
    let arm = units(|edit| if let Edit::Arm(unit) = edit { Some(unit) } else { None });
    let reload = edits.iter().any(|edit| match edit {
        Edit::Write { path, .. } | Edit::Delete(path) => systemd::is_loaded_from(path),
        other => matches!(other, Edit::Enable(_) | Edit::Disable(_)),
    });
    let calls = [
        (!enable.is_empty()).then(|| call!(UNITS, "enable_units").with(enable)),
        reload.then(|| call!(UNITS, "reload_units")),
        (!arm.is_empty()).then(|| call!(UNITS, "restart_timers").with(arm)),
    ];
    calls.into_iter().flatten().collect()
}
