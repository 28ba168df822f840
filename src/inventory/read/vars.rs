//! Variables from outside the inventory files: `group_vars`, `host_vars` and `-e`.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::text::expand_home;
use super::vault::Vault;
use super::{entries, extension, yaml};
use crate::diagnostic::Diagnostic;
use crate::inventory::node::{Data, Map, Node, Origin};

const EXTENSIONS: [&str; 4] = ["", "yml", "yaml", "json"];

/// What one group's or host's files hold.
#[derive(Default)]
pub struct VarFiles {
    /// Weakest first.
    pub layers: Vec<Arc<Map>>,
    /// They matter only if a host that they apply to is used.
    pub faults: Vec<Diagnostic>,
}

/// A `group_vars` or `host_vars` folder.
pub struct VarsFolder {
    path: PathBuf,
    names: HashSet<OsString>,
}

impl VarsFolder {
    pub fn open(path: PathBuf) -> Result<Self, Diagnostic> {
        let found = if path.is_dir() { entries(&path, 0)? } else { Vec::new() };
        Ok(Self { names: found.iter().filter_map(|entry| entry.file_name()).map(Into::into).collect(), path })
    }

    pub fn read(&self, owner: &str, vault: &Vault, warnings: &mut Vec<Diagnostic>) -> VarFiles {
        let mut files = VarFiles::default();
        if self.names.is_empty() {
            return files;
        }
        let mut candidates = EXTENSIONS
            .iter()
            .map(|extension| if extension.is_empty() { owner.to_owned() } else { format!("{owner}.{extension}") })
            .filter(|name| self.names.contains(&OsString::from(name)))
            .map(|name| self.path.join(name));
        if let Some(first) = candidates.next() {
            read_into(&mut files, &first, 0, vault, warnings);
            warnings.extend(candidates.map(|shadowed| {
                Origin::new(&shadowed.display().to_string())
                    .error(format!("this file is not read, because {} comes first", first.display()))
                    .hint("Ansible ignores it too; merge the two")
            }));
        }
        files
    }
}

fn read_into(files: &mut VarFiles, path: &Path, depth: usize, vault: &Vault, warnings: &mut Vec<Diagnostic>) {
    if !path.is_dir() {
        return match read_file(path, vault, warnings) {
            Ok(vars) => files.layers.push(vars),
            Err(fault) => files.faults.push(fault),
        };
    }
    match entries(path, depth) {
        Err(fault) => files.faults.push(fault),
        Ok(entries) => {
            for entry in entries {
                let extension = extension(&entry);
                if extension.is_empty() || (EXTENSIONS.contains(&extension) && !entry.is_dir()) {
                    read_into(files, &entry, depth + 1, vault, warnings);
                }
            }
        }
    }
}

fn read_file(path: &Path, vault: &Vault, warnings: &mut Vec<Diagnostic>) -> Result<Arc<Map>, Diagnostic> {
    let (text, origin) = vault.read(path)?;
    variables(&yaml::parse(&text, &origin, warnings)?)
}

fn variables(document: &Node) -> Result<Arc<Map>, Diagnostic> {
    match &document.data {
        Data::Null => Ok(Arc::default()),
        Data::Map(map) => Ok(map.clone()),
        _ => Err(document
            .origin
            .error(format!("variables must be a mapping, not {}", document.kind()))
            .hint("write one `name: value` a line, with a space after the colon")),
    }
}

/// One `-e`: `@FILE`, YAML or JSON in braces, or `name=value` words, whose values are always text.
pub fn extra(argument: &str, vault: &Vault, warnings: &mut Vec<Diagnostic>) -> Result<Arc<Map>, Diagnostic> {
    let origin = Origin::new("-e");
    let argument = argument.trim();
    if let Some(path) = argument.strip_prefix('@') {
        return read_file(&expand_home(path), vault, warnings);
    }
    if argument.starts_with(['{', '[']) {
        return variables(&yaml::parse(argument, &origin, warnings)?);
    }
    let words = split_words(argument).ok_or_else(|| origin.error("a quote or `{{` is not closed").hint("close it"))?;
    let assignment = |word: &str| match word.split_once('=') {
        Some((name, value)) if !name.is_empty() => {
            Ok((name.into(), Node::new(&origin, Data::text_or_template(&unquote(value)))))
        }
        _ if Path::new(word).is_file() => Err(origin.error("a file needs an `@`").hint(format!("write -e @{word}"))),
        _ => Err(origin
            .error("a word is not name=value")
            .hint("write -e name=value, -e \"name='two words'\", -e '{\"name\": true}' or -e @FILE")),
    };
    words.into_iter().map(assignment).collect::<Result<Map, _>>().map(Arc::new)
}

/// Splits at spaces that are outside quotes and Jinja.
fn split_words(text: &str) -> Option<Vec<&str>> {
    let (mut quote, mut braces, mut previous) = (None, 0_usize, ' ');
    let is_gap = |c: char| {
        match (previous, c) {
            ('\\', _) => {}
            _ if quote == Some(c) => quote = None,
            _ if quote.is_some() => {}
            (_, '"' | '\'') => quote = Some(c),
            ('{', '{' | '%') => braces += 1,
            ('}' | '%', '}') => braces = braces.saturating_sub(1),
            _ => {}
        }
        previous = c;
        c.is_whitespace() && quote.is_none() && braces == 0
    };
    let words = text.split(is_gap).filter(|word| !word.is_empty()).collect();
    (quote.is_none() && braces == 0).then_some(words)
}

fn unquote(value: &str) -> String {
    let inside = |quote: char| {
        Some(value.strip_prefix(quote)?.strip_suffix(quote)?.replace(&format!("\\{quote}"), &quote.to_string()))
    };
    inside('"').or_else(|| inside('\'')).unwrap_or_else(|| value.to_owned())
}
