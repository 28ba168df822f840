//! The few settings of `ansible.cfg` that mean something here. Each counts only where nothing else gives a value.
//!
//! The file is Ansible's and may be there for other work, so what is wrong in it is a warning and never an error.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::read::text::{decode_text, expand_home, place_of, read_bytes};
use super::resolve::values::{self, Parsed};
use crate::diagnostic::{Diagnostic, Place};

const NAME: &str = "ansible.cfg";
/// Kubespray's file says 300 s, which every command would spend on a host that is down.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULTS: &[&str] = &["defaults"];
const SSH_OR_DEFAULTS: &[&str] = &["ssh_connection", "defaults"];

#[derive(Clone, Debug, Default)]
pub struct AnsibleConfig {
    /// With where it is named.
    pub inventory: Option<(Vec<PathBuf>, Place)>,
    pub remote_user: Option<String>,
    pub private_key_file: Option<PathBuf>,
    pub vault_password_file: Option<PathBuf>,
    pub timeout: Option<Duration>,
    /// Where Ansible is told not to check host keys. That is only ever reported.
    pub skips_host_keys: Option<Place>,
    pub warnings: Vec<Diagnostic>,
}

impl AnsibleConfig {
    pub fn find() -> Self {
        let mut warnings = Vec::new();
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let path = locate(variable("ANSIBLE_CONFIG"), &mut warnings);
        let text = path.as_deref().and_then(|path| {
            let text = read_bytes(path).and_then(|bytes| decode_text(&bytes));
            text.map_err(|problem| warnings.push(problem.at(place_of(path)))).ok()
        });
        let (path, text) = (path.unwrap_or_default(), text.unwrap_or_default());
        Reader { path: &path, entries: entries(&text), variable: &variable, warnings }.read()
    }
}

/// Only the first file counts, as in Ansible.
fn locate(named: Option<String>, warnings: &mut Vec<Diagnostic>) -> Option<PathBuf> {
    let named = named.as_deref().map(expand_home).map(|path| if path.is_dir() { path.join(NAME) } else { path });
    if let Some(named) = named.filter(|path| path.exists()) {
        return Some(named);
    }
    let local = Path::new(NAME);
    if local.is_file() {
        // Anyone could have put it there, and it may name a program to run for the vault password.
        if Path::new(".").metadata().is_ok_and(|folder| folder.permissions().mode() & 0o002 == 0) {
            return Some(local.to_owned());
        }
        let warning = Diagnostic::new("this file is not read, because anyone may write to its directory");
        warnings.push(warning.at(place_of(local)).hint("run `chmod o-w .`, or name it in ANSIBLE_CONFIG"));
    }
    let home = std::env::home_dir().map(|home| home.join(".ansible.cfg"));
    home.into_iter().chain(["/etc/ansible/ansible.cfg".into()]).find(|path| std::fs::File::open(path).is_ok())
}

/// Each value and its line, by section and key.
type Entries = HashMap<(String, String), (String, u64)>;

/// As Python's `configparser` reads them. A line that is indented deeper than its key goes on with the value.
fn entries(text: &str) -> Entries {
    let (mut entries, mut section) = (Entries::new(), String::new());
    let mut open: Option<((String, String), usize)> = None;
    for (line, number) in text.lines().zip(1..) {
        let indent = line.len() - line.trim_start().len();
        let line = [" ;", "\t;"].iter().fold(line, |line, mark| line.split(mark).next().unwrap_or(line)).trim();
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        if let Some((value, _)) =
            open.as_ref().filter(|(_, depth)| indent > *depth).and_then(|(key, _)| entries.get_mut(key))
        {
            value.extend(["\n", line]);
        } else if let Some((name, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            (section, open) = (name.to_owned(), None);
        } else if let Some((key, value)) = line.split_once(['=', ':']) {
            let key = (section.clone(), key.trim().to_lowercase());
            entries.insert(key.clone(), (value.trim().to_owned(), number));
            open = Some((key, indent));
        }
    }
    entries
}

struct Reader<'a> {
    path: &'a Path,
    entries: Entries,
    variable: &'a dyn Fn(&str) -> Option<String>,
    warnings: Vec<Diagnostic>,
}

impl Reader<'_> {
    fn read(mut self) -> AnsibleConfig {
        let seconds = self.parsed(SSH_OR_DEFAULTS, "timeout", values::number(1..=i64::MAX));
        let checking = self.parsed(SSH_OR_DEFAULTS, "host_key_checking", values::boolean);
        let by_argument = self.text(&["ssh_connection"], "ssh_args").filter(|(arguments, _)| {
            let arguments = arguments.to_lowercase().replace([' ', '='], "");
            ["no", "off", "accept-new"].iter().any(|value| arguments.contains(&format!("stricthostkeychecking{value}")))
        });
        let file = |key| self.text(DEFAULTS, key).map(|(text, place)| self.resolve(&text, &place));
        let (private_key_file, vault_password_file) = (file("private_key_file"), file("vault_password_file"));
        let inventory = self.text(DEFAULTS, "inventory").map(|(text, place)| {
            let listed = text.split(',').map(str::trim).filter(|path| !path.is_empty());
            (listed.map(|path| self.resolve(path, &place)).collect::<Vec<_>>(), place)
        });
        AnsibleConfig {
            inventory: inventory.filter(|(paths, _)| !paths.is_empty()),
            remote_user: self.parsed(DEFAULTS, "remote_user", values::ssh_user).map(|(user, _)| user),
            private_key_file,
            vault_password_file,
            timeout: seconds.map(|(seconds, _)| Duration::from_secs(seconds).min(LONGEST_TIMEOUT)),
            skips_host_keys: checking
                .filter(|(is_on, _)| !is_on)
                .map(|(_, place)| place)
                .or(by_argument.map(|(_, place)| place)),
            warnings: self.warnings,
        }
    }

    /// Ansible's variable for a key beats its file. Otherwise the two tools might read different inventories.
    fn text(&self, sections: &[&str], key: &str) -> Option<(String, Place)> {
        let name = format!("ANSIBLE_{}", key.to_uppercase());
        if let Some(value) = (self.variable)(&name) {
            return Some((value, Place { file: name, line: None }));
        }
        let (value, line) = sections.iter().find_map(|section| self.entries.get(&((*section).into(), key.into())))?;
        let value = value.trim();
        let unquoted = ['"', '\''].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
        let place = Place { line: Some(*line), ..place_of(self.path) };
        Some((unquoted.unwrap_or(value).to_owned(), place)).filter(|(value, _)| !value.is_empty())
    }

    fn parsed<T>(&mut self, sections: &[&str], key: &str, parse: impl Fn(&str) -> Parsed<T>) -> Option<(T, Place)> {
        let (text, place) = self.text(sections, key)?;
        let ignored = |hint| Diagnostic::new(format!("this `{key}` cannot be used")).at(place.clone()).hint(hint);
        let value = parse(&text).map_err(|hint| self.warnings.push(ignored(hint))).ok()?;
        Some((value, place))
    }

    /// A path in the file starts from the file's folder, and may hold `~`, `$NAME` and `${NAME}`.
    fn resolve(&self, text: &str, place: &Place) -> PathBuf {
        let mut parts = text.split('$');
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let bare =
                || part.split_at(part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len()));
            let (name, rest) = part.strip_prefix('{').and_then(|part| part.split_once('}')).unwrap_or_else(bare);
            match Some(name).filter(|name| !name.is_empty()).and_then(self.variable) {
                Some(value) => expanded.extend([&value, rest]),
                None => expanded.extend(["$", part]),
            }
        }
        let folder = self.path.parent().filter(|_| place.line.is_some()).unwrap_or(Path::new(""));
        folder.join(expand_home(&expanded))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "[ssh_connection]\ntimeout: 12\n# remote_user = nobody\n\n[defaults]\n\
        Inventory = hosts.ini,\n  ${SITE}/more, $UNSET/x ; both sites\nremote_user='ops'\ntimeout = 300\n\
        private_key_file = $SITE/key\nvault_password_file =\nhost_key_checking=False\n[other]\nremote_user = else\n";

    fn read(text: &str, variables: &[(&str, &str)]) -> AnsibleConfig {
        let variable =
            |name: &str| variables.iter().find(|(set, _)| *set == name).map(|(_, value)| (*value).to_owned());
        Reader {
            path: Path::new("/play/ansible.cfg"),
            entries: entries(text),
            variable: &variable,
            warnings: Vec::new(),
        }
        .read()
    }

    #[test]
    fn the_file_is_read_as_ansible_reads_it() {
        let config = read(SAMPLE, &[("SITE", "/site")]);
        assert_eq!(config.inventory.unwrap().0, ["/play/hosts.ini", "/site/more", "/play/$UNSET/x"].map(PathBuf::from));
        assert_eq!((config.remote_user.as_deref(), config.timeout), (Some("ops"), Some(Duration::from_secs(12))));
        assert_eq!((config.private_key_file, config.vault_password_file), (Some("/site/key".into()), None));
        assert_eq!(config.skips_host_keys.unwrap().to_string(), "/play/ansible.cfg:12");
        assert_eq!(config.warnings, []);
        crate::fuzz::text(&[SAMPLE], |text| read(text, &[("SITE", "/site")]).remote_user.is_some());
    }

    #[test]
    fn ansibles_variables_beat_the_file() {
        let config = read(SAMPLE, &[("ANSIBLE_INVENTORY", "prod"), ("ANSIBLE_HOST_KEY_CHECKING", "true")]);
        assert_eq!((config.inventory.unwrap().0, config.skips_host_keys), (vec!["prod".into()], None));
    }

    #[test]
    fn a_long_timeout_is_cut_and_a_bad_value_is_passed_over() {
        let config = read("[defaults]\ntimeout = 300\nremote_user = -oProxyCommand=x y\n", &[]);
        assert_eq!((config.timeout, config.remote_user, config.warnings.len()), (Some(LONGEST_TIMEOUT), None, 1));
        assert!(read("[ssh_connection]\nssh_args = -o StrictHostKeyChecking=no", &[]).skips_host_keys.is_some());
    }
}
