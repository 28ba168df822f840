//! Turns a batch of edits into one shell script.
//!
//! Users and folders come first. Then every file is staged beside its target, checked and synced.
//! Only then is anything renamed into place, in the order given, so a full disk or a bad unit changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::edit::{Edit, Permissions};
use super::paths::{self, RECORD, RUN_DIR, STATE_DIR, Storage, UNIT_DIR};
use super::quote::{shell, shell_words};
use crate::digest;

/// Gives new files the SELinux label of their place.
pub const RELABEL: &str =
    r#"relabel() { if [ -e /sys/fs/selinux/enforce ] && command -v restorecon >/dev/null; then restorecon "$@"; fi; }"#;

/// systemd before 250 has no `--recursive-errors` and only warns, so there any word about the unit fails it.
const VERIFY: &str = r#"verify() {
  status=0
  said=$(systemd-analyze verify --man=no --recursive-errors=no "$@" 2>&1) || status=$?
  case $said in *recursive-errors*)
    status=0
    said=$(systemd-analyze verify --man=no "$@" 2>&1) || :
    for unit; do case $said in *"${unit##*/}"*) status=1 ;; esac; done ;;
  esac
  [ "$status" = 0 ] || { printf 'systemd-analyze verify rejects the unit, so it was not installed:\n%s\n' "$said" >&2; exit 1; }
}"#;

struct File<'a> {
    path: &'a str,
    text: String,
    permissions: Permissions,
}

fn file(edit: &Edit) -> Option<File<'_>> {
    match edit {
        Edit::Write { path, content, permissions, .. } => {
            Some(File { path, text: content.expose().to_owned(), permissions: permissions.clone() })
        }
        Edit::Record(record) => {
            Some(File { path: RECORD, text: record.to_json(), permissions: Permissions::root(0o600) })
        }
        _ => None,
    }
}

fn staged(path: &str) -> String {
    format!("{}/.{}.etcdform", paths::parent(path).trim_end_matches('/'), paths::file_name(path))
}

fn is_unit(path: &str) -> bool {
    paths::parent(path) == UNIT_DIR && [".service", ".timer", ".socket"].iter().any(|suffix| path.ends_with(suffix))
}

pub fn batch<'a>(edits: impl IntoIterator<Item = &'a Edit>) -> String {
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

    let mut stage: Vec<String> = edits.iter().filter_map(|edit| prepare(edit)).collect();
    if files.iter().any(|file| paths::parent(file.path) == STATE_DIR) {
        stage.push(format!("[ -d {STATE_DIR} ] || mkdir -p -m 700 {STATE_DIR}"));
    }
    stage.extend(stage_files(&files));

    let mut commit: Vec<String> = edits.iter().filter_map(|edit| rename(edit)).collect();
    if !files.is_empty() {
        let folders: BTreeSet<&str> = files.iter().map(|file| paths::parent(file.path)).collect();
        let written = shell_words(files.iter().map(|file| file.path));
        commit.extend([RELABEL.to_owned(), format!("relabel {written}"), format!("sync {}", shell_words(folders))]);
    }
    commit.extend(tell_systemd(&edits));
    stage.into_iter().chain(commit).map(|line| line + "\n").collect()
}

fn prepare(edit: &Edit) -> Option<String> {
    let own = |path: &str, permissions: &Permissions| {
        // Five digits, or chmod would keep a folder's setgid bit.
        format!("chown -h {} {path}; chmod {:05o} {path}", shell(&permissions.ownership()), permissions.mode)
    };
    let group = |name: &str| format!("getent group {0} >/dev/null || groupadd -r {0}", shell(name));
    Some(match edit {
        Edit::Group(name) => group(name),
        Edit::User(name) => format!(
            "{}\ngetent passwd {1} >/dev/null || useradd -r -M -g {1} -d /nonexistent -s /sbin/nologin {1}",
            group(name),
            shell(name)
        ),
        Edit::Dir { path, permissions } => {
            let (mode, folder) = (permissions.mode, shell(&format!("{path}/.")));
            format!("mkdir -p -m {mode:o} {}; {}", shell(path), own(&folder, permissions))
        }
        Edit::Permissions { path, permissions } => {
            format!("if [ ! -L {0} ]; then {1}; fi", shell(path), own(&shell(path), permissions))
        }
        _ => return None,
    })
}

fn stage_files(files: &[File<'_>]) -> Vec<String> {
    if files.is_empty() {
        return Vec::new();
    }
    let all = shell_words(files.iter().map(|file| staged(file.path)));
    let mut lines = vec![format!("unstage() {{ rm -f {all}; }}; unstage; trap unstage EXIT; umask 077; set -C")];
    // dash says only "I/O error".
    lines.push(r#"unwritable() { printf 'cannot write %s: its disk may be full\n' "$1" >&2; exit 1; }"#.to_owned());
    let mut alike: BTreeMap<(String, u32), Vec<String>> = BTreeMap::new();
    let mut sums = String::new();
    for file in files {
        let (text, path) = (shell(&file.text), shell(file.path));
        lines.push(format!("printf %s {text} >{} || unwritable {path}", shell(&staged(file.path))));
        alike.entry((file.permissions.ownership(), file.permissions.mode)).or_default().push(staged(file.path));
        sums += &format!("{}  {}\n", digest::sha256(&file.text), staged(file.path));
    }
    lines.push(format!("umask 022; set +C; printf %s {} | sha256sum --quiet -c >&2", shell(&sums)));
    for ((ownership, mode), names) in alike {
        lines.push(format!("chown -h {} {1}; chmod {mode:o} {1}", shell(&ownership), shell_words(names)));
    }
    let units: Vec<&str> = files.iter().map(|file| file.path).filter(|path| is_unit(path)).collect();
    if !units.is_empty() {
        // Under its real name, in a folder that systemd does not load from.
        let copy = |unit: &str| format!("\"$trial\"/{}", shell(paths::file_name(unit)));
        lines.push(format!("{VERIFY}\nmkdir -p {RUN_DIR}; trial=$(mktemp -d {RUN_DIR}/verify.XXXXXX)"));
        lines.push(r#"trap 'unstage; rm -rf "$trial"' EXIT"#.to_owned());
        lines.extend(units.iter().map(|unit| format!("cp {} {}", shell(&staged(unit)), copy(unit))));
        lines.push(format!("verify {}", units.iter().map(|unit| copy(unit)).collect::<Vec<_>>().join(" ")));
        lines.push(r#"rm -rf "$trial"; trap unstage EXIT"#.to_owned());
    }
    lines.push(format!("sync {all}"));
    lines
}

fn rename(edit: &Edit) -> Option<String> {
    let swap = |path: &str| format!("mv -fT {} {}", shell(&staged(path)), shell(path));
    Some(match edit {
        Edit::Write { path, .. } => swap(path),
        Edit::Record(_) => swap(RECORD),
        Edit::Link { path, target } => format!("ln -sfT {} {}; {}", shell(target), shell(&staged(path)), swap(path)),
        Edit::HardLink { path, source } => {
            let (source, new) = (shell(source), shell(&staged(path)));
            let link = format!("rm -f {new}; ln -T {source} {new} 2>/dev/null || cp -pT {source} {new}");
            format!("if [ ! {source} -ef {} ]; then {link}; {}; fi", shell(path), swap(path))
        }
        Edit::Pin { path, source } => format!("[ -e {1} ] || ln -T {0} {1}", shell(source), shell(path)),
        Edit::Delete(path) => format!("rm -f {}", shell(path)),
        Edit::DeleteTree(path) => format!("rm -rf --one-file-system {}", shell(path)),
        Edit::SetAside(storage) => set_aside(storage),
        Edit::Purge(storage) => {
            // Only what etcd and etcdform put there: the folder may be a mount point, or be shared.
            let log =
                storage.separate_wal.as_ref().map(|wal| format!("{0} {0}.set-aside-*", shell(wal))).unwrap_or_default();
            let staged = shell_words([storage.staging_dir()].into_iter().chain(storage.staged_wal()));
            format!(
                "rm -rf --one-file-system {log} {staged} {0}/member {0}/set-aside-*; rmdir {0} 2>/dev/null || :",
                shell(&storage.data_dir)
            )
        }
        Edit::HandOver { storage, user } => {
            let folders = [Some(&storage.data_dir), storage.separate_wal.as_ref()];
            let folders = shell_words(folders.into_iter().flatten().map(|folder| format!("{folder}/.")));
            format!("chown -hRP {} {folders}", shell(&format!("{user}:")))
        }
        // systemd forgets a unit whose file is gone, so these come before any deletion that follows them.
        Edit::Halt(unit) => format!("systemctl stop {} || [ $? = 5 ]", shell(unit)),
        Edit::Disable(unit) => {
            format!(
                "[ ! -e {} ] || systemctl -q --no-reload disable {}",
                shell(&format!("{UNIT_DIR}/{unit}")),
                shell(unit)
            )
        }
        Edit::RebuildSystemTrust => "if command -v update-ca-trust >/dev/null; then update-ca-trust extract; \
             elif command -v update-ca-certificates >/dev/null; then update-ca-certificates >/dev/null; fi"
            .to_owned(),
        _ => return None,
    })
}

/// The log goes first: without it etcd sees no data, whatever else an interruption leaves.
pub fn set_aside(storage: &Storage) -> String {
    let rename = |from: &str, to: String| {
        format!(
            "if [ -e {0} ]; then mv -T {0} {1}\"$aside\"; sync {2}; fi\n",
            shell(from),
            shell(&to),
            shell(paths::parent(from))
        )
    };
    let log = storage.separate_wal.as_ref().map(|wal| rename(wal, format!("{wal}.set-aside-")));
    let data = rename(&storage.member_dir(), format!("{}/set-aside-", storage.data_dir));
    format!("aside=$(date -u +%Y%m%dT%H%M%SZ)-$$\n{}{data}", log.unwrap_or_default())
}

fn tell_systemd(edits: &[&Edit]) -> Vec<String> {
    let units = |pick: fn(&Edit) -> Option<&String>| shell_words(edits.iter().filter_map(|edit| pick(edit)));
    let enable = units(|edit| if let Edit::Enable(unit) = edit { Some(unit) } else { None });
    let arm = units(|edit| if let Edit::Arm(unit) = edit { Some(unit) } else { None });
    let reload = edits.iter().any(|edit| match edit {
        Edit::Write { path, .. } | Edit::Delete(path) => path.starts_with(UNIT_DIR),
        other => matches!(other, Edit::Enable(_) | Edit::Disable(_)),
    });
    [
        (!enable.is_empty()).then(|| format!("systemctl -q --no-reload enable {enable}")),
        reload.then(|| "systemctl daemon-reload".to_owned()),
        (!arm.is_empty()).then(|| format!("systemctl restart {arm}")),
    ]
    .into_iter()
    .flatten()
    .collect()
}
