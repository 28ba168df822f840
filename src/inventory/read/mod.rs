//! From files and folders to a listing of hosts, groups and unevaluated variables.

mod ini;
mod json;
pub mod listing;
pub mod python;
mod ranges;
pub mod text;
mod tree;
pub mod vars;
pub mod vault;
pub mod yaml;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexSet;

use self::listing::Listing;
use self::text::{place_of, unreadable};
use self::vault::Vault;
use super::limits;
use crate::diagnostic::Diagnostic;
use crate::inventory::groups;
use crate::units::list;

/// In an inventory folder. The last three are Kubespray's.
const SKIPPED_NAMES: [&str; 6] = ["group_vars", "host_vars", "vars_plugins", "artifacts", "credentials", "patches"];
const SKIPPED_EXTENSIONS: [&str; 13] =
    ["bak", "cfg", "creds", "gpg", "md", "orig", "pyc", "pyo", "retry", "rpm", "rst", "swp", "txt"];

/// Adds one `-i` to the listing.
pub fn source(path: &Path, vault: &Vault, listing: &mut Listing) {
    if path.is_dir() {
        let files = folder(path, 0, vault, listing);
        listing.errors.extend(several_sites(path, &files, vault));
    } else if path.try_exists().is_ok_and(|exists| !exists) {
        let error = Diagnostic::new("there is no such inventory").at(place_of(path));
        listing.errors.push(error.hint("name a file or directory with -i, or write one with `etcdform init`"));
    } else {
        file(path, vault, listing);
    }
}

/// Returns the files that list hosts.
fn folder(path: &Path, depth: usize, vault: &Vault, listing: &mut Listing) -> Vec<PathBuf> {
    let entries = entries(path, depth).map_err(|error| listing.errors.push(error)).unwrap_or_default();
    let (mut with_hosts, mut below) = (Vec::new(), Vec::new());
    for entry in entries {
        let (extension, mentions) = (extension(&entry), listing.mentions);
        if SKIPPED_NAMES.iter().any(|name| entry.ends_with(name)) || SKIPPED_EXTENSIONS.contains(&extension) {
            continue;
        }
        if entry.is_dir() {
            below.extend(folder(&entry, depth + 1, vault, listing));
        } else if ["", "ini", "yml", "yaml", "json"].contains(&extension) || is_ini_inventory(&entry, vault) {
            file(&entry, vault, listing);
            with_hosts.extend((listing.mentions > mentions).then_some(entry));
        } else {
            let warning = Diagnostic::new("this file is not read as part of the inventory").at(place_of(&entry));
            listing.warnings.push(warning.hint("move it out of the directory, or name it with its own -i"));
        }
    }
    listing.warnings.extend(leftover_ini(&with_hosts));
    [with_hosts, below].concat()
}

/// Ansible would merge them, and so make one cluster of all. Files that have a member in common are about one site.
fn several_sites(folder: &Path, files: &[PathBuf], vault: &Vault) -> Option<Diagnostic> {
    let mut sites: Vec<(&PathBuf, IndexSet<Arc<str>>)> = Vec::new();
    for path in files.iter().filter(|_| files.len() > 1) {
        let mut alone = Listing::new();
        file(path, vault, &mut alone);
        let mut members = groups::members_of(&alone);
        let joined: Vec<_> = sites.extract_if(.., |(_, known)| !known.is_disjoint(&members)).collect();
        let first = joined.first().map_or(path, |(first, _)| first);
        members.extend(joined.into_iter().flat_map(|(_, known)| known));
        sites.extend((!members.is_empty()).then_some((first, members)));
    }
    (sites.len() > 1).then(|| {
        let each = sites.iter().map(|(path, members)| format!("{}: {}", path.display(), list(members)));
        Diagnostic::new("this directory seems to hold the inventories of several sites, which would become one cluster")
            .at(place_of(folder))
            .details(each.take(limits::REPORTED_ERRORS))
            .hint("name one of them with -i; if they are one cluster, give each file its own -i")
    })
}

/// Kubespray's ansible.cfg has Ansible skip a folder's `.ini` files, so one beside another inventory may be stale.
fn leftover_ini(with_hosts: &[PathBuf]) -> Option<Diagnostic> {
    let [ini, other] = [true, false].map(|is_ini| with_hosts.iter().find(|path| (extension(path) == "ini") == is_ini));
    let message = format!("this file's hosts are added to those of {}, though Kubespray skips it", other?.display());
    Some(Diagnostic::new(message).at(place_of(ini?)).hint("if it is left over, move it away, or name one file with -i"))
}

/// Under an unusual extension Ansible reads only INI, and passes over what it cannot read.
fn is_ini_inventory(path: &Path, vault: &Vault) -> bool {
    vault.read(path).is_ok_and(|(text, origin)| {
        let mut trial = Listing::new();
        matches!(Format::of(&text, path), Format::Ini) && {
            ini::read(&text, &origin, &mut trial);
            trial.errors.is_empty() || text.lines().any(|line| line.starts_with("[etcd"))
        }
    })
}

fn file(path: &Path, vault: &Vault, listing: &mut Listing) {
    let (text, origin) = match vault.read(path) {
        Ok(read) => read,
        Err(error) => return listing.errors.push(error),
    };
    match Format::of(&text, path) {
        Format::Script => listing.errors.push(tree::dynamic_inventory(&origin)),
        Format::Ini => ini::read(&text, &origin, listing),
        format @ (Format::Yaml | Format::Json) => match yaml::parse(&text, &origin, &mut listing.warnings) {
            Ok(document) => tree::read(&document, matches!(format, Format::Json), listing),
            Err(error) => listing.errors.push(error),
        },
    }
}

enum Format {
    Yaml,
    Json,
    Ini,
    Script,
}

impl Format {
    /// The content decides. The name only settles what a file with neither keys nor sections was meant to be.
    fn of(text: &str, path: &Path) -> Self {
        let is_content =
            |line: &&str| !line.is_empty() && !["#", "//", "```"].iter().any(|start| line.starts_with(start));
        let mut lines = text.lines().map(str::trim).filter(is_content);
        let first = lines.clone().next().unwrap_or_default();
        let word = first.split_whitespace().next().unwrap_or_default();
        let has_key = word.ends_with(':') && !word.ends_with("::") && !word.contains('=');
        if text.starts_with("#!") {
            Self::Script
        } else if first.starts_with('{') {
            Self::Json
        } else if first.starts_with(';') {
            Self::Ini
        } else if has_key || ["---", "%YAML", "-"].contains(&word) {
            Self::Yaml
        } else if lines.any(ini::is_header) || !["yml", "yaml", "json"].contains(&extension(path)) {
            Self::Ini
        } else {
            Self::Yaml
        }
    }
}

fn extension(path: &Path) -> &str {
    path.extension().and_then(|extension| extension.to_str()).unwrap_or_default()
}

/// A folder's entries in name order, without hidden files and editors' backups.
fn entries(folder: &Path, depth: usize) -> Result<Vec<PathBuf>, Diagnostic> {
    let real = folder.canonicalize().ok();
    let repeats = folder.ancestors().skip(1).take(depth).any(|outer| outer.canonicalize().ok() == real);
    if repeats || depth > limits::NESTING {
        let message = format!("this directory contains itself, or is deeper than the limit of {}", limits::NESTING);
        return Err(Diagnostic::new(message).at(place_of(folder)).hint("remove the link that leads back"));
    }
    let listed = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = listed.map_err(|error| unreadable(folder, &error))?;
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        // A pipe or socket would block for ever. A broken link stays, to be reported.
        let special = path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir());
        !name.starts_with(['.', '#']) && !name.ends_with('~') && !special
    });
    paths.sort();
    Ok(paths)
}
