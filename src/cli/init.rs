//! `etcdform init`: writes a commented inventory.

use std::io::{self, Write};
use std::net::IpAddr;
use std::path::Path;

use super::output;
use crate::diagnostic::{Diagnostic, Place};
use crate::inventory::{Gathered, Inventory, Sources};
use crate::run::Exit;

const STARTER: &str = include_str!("../../inventory/starter.yml");

#[derive(clap::Args, Debug, Default)]
pub struct InitArgs {
    /// The members, as SSH reaches them [default: three examples to edit]
    #[arg(value_name = "[USER@]HOST[:PORT]", value_delimiter = ',')]
    pub hosts: Vec<String>,
    /// Turn on the second cluster, for Kubernetes events
    #[arg(long)]
    pub events: bool,
    /// Describe the cluster that these hosts run, finding its other members from them
    #[arg(long, requires = "hosts", conflicts_with = "events")]
    pub from_hosts: bool,
    /// Replace the file if it exists
    #[arg(long)]
    pub force: bool,
}

/// Writes the starter inventory to `path`, and returns what to tell the user.
pub fn write(args: &InitArgs, path: &Path) -> Result<String, Diagnostic> {
    save(&contents(args)?, path, args.force)?;
    let (place, option) = (path.display(), inventory_option(path));
    let edit = if args.hosts.is_empty() { "Put your own hosts in it, then" } else { "Next" };
    Ok(format!(
        "Wrote {place}. {edit}:\n  etcdform plan{option} --offline   # preview, without connecting\n  etcdform apply{option}            # build it\n"
    ))
}

/// `--dry-run`: shows the inventory instead of writing it.
pub(super) fn show(text: &str, path: &Path, json: bool) -> Exit {
    match json {
        true => output::json(&serde_json::json!({"written": null, "inventory": text})),
        false => output::result(&format!("Would write {}:\n\n{}", path.display(), output::printable(text))),
    }
}

pub(super) fn inventory_option(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text == "inventory.yml" { String::new() } else { format!(" -i {}", shlex::try_quote(&text).unwrap_or_default()) }
}

fn cannot_write(path: &Path, error: &io::Error) -> Diagnostic {
    match error.kind() {
        io::ErrorKind::AlreadyExists => Diagnostic::new("the file exists, and was left as it is")
            .hint("name another with -i, or replace it with --force"),
        _ => Diagnostic::new(format!("cannot write the inventory: {error}")).hint("name another file with -i"),
    }
    .at(Place { file: path.display().to_string(), line: None })
}

pub(super) fn require_free(path: &Path, force: bool) -> Result<(), Diagnostic> {
    if path.is_dir() {
        let hint = format!("name a file, such as -i {}", path.join("hosts.yml").display());
        let place = Place { file: path.display().to_string(), line: None };
        return Err(Diagnostic::new("this is a directory").at(place).hint(hint));
    }
    if !force && path.symlink_metadata().is_ok() {
        return Err(cannot_write(path, &io::ErrorKind::AlreadyExists.into()));
    }
    Ok(())
}

/// Whole or not at all.
pub(super) fn save(text: &str, path: &Path, force: bool) -> Result<(), Diagnostic> {
    let failed = |error: io::Error| cannot_write(path, &error);
    require_free(path, force)?;
    check(text, failed)?;
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder).map_err(|error| failed(io::Error::other(error)))?;
    // Created as any other file is, so that the umask decides who can read it.
    let mut staged =
        tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path)).map_err(failed)?;
    staged.write_all(text.as_bytes()).map_err(failed)?;
    if force { staged.persist(path) } else { staged.persist_noclobber(path) }.map(drop).map_err(|e| failed(e.error))
}

pub(super) fn contents(args: &InitArgs) -> Result<String, Diagnostic> {
    let mut names = Vec::new();
    let mut members = String::new();
    for host in &args.hosts {
        let login = login(host)?;
        let (line, name) = (host_line(&login.host, &login.variables()), login.host);
        if names.contains(&name) {
            return Err(Diagnostic::new(format!("`{name}` is given twice")).hint("each member needs a host of its own"));
        }
        names.push(name);
        members.push_str(&line);
    }
    let is_example = |line: &&str| line.starts_with("    cp") && !args.hosts.is_empty();
    let mut members = Some(members);
    let text: String = (STARTER.split_inclusive('\n'))
        .map(|line| if is_example(&line) { members.take().unwrap_or_default() } else { line.to_owned() })
        .collect();
    Ok(text.replace("etcd_events_cluster_enabled: false", &format!("etcd_events_cluster_enabled: {}", args.events)))
}

/// `[USER@]HOST[:PORT]`, with nothing in it that YAML or a template would read.
#[derive(Clone)]
pub(super) struct Login {
    pub user: Option<String>,
    pub host: String,
    pub port: Option<String>,
}

impl Login {
    pub fn variables(&self) -> Vec<String> {
        let user = self.user.iter().map(|user| format!("ansible_user: \"{user}\""));
        user.chain(self.port.iter().map(|port| format!("ansible_port: \"{port}\""))).collect()
    }
}

pub(super) fn host_line(name: &str, variables: &[String]) -> String {
    let body = if variables.is_empty() { String::new() } else { format!(" {{{}}}", variables.join(", ")) };
    let is_bare = name.starts_with(|c: char| c.is_ascii_alphabetic()) && !name.contains(':')
        || name.parse::<std::net::Ipv4Addr>().is_ok();
    if is_bare { format!("    {name}:{body}\n") } else { format!("    \"{name}\":{body}\n") }
}

pub(super) fn login(argument: &str) -> Result<Login, Diagnostic> {
    let (user, address) = argument.rsplit_once('@').map_or((None, argument), |(user, address)| (Some(user), address));
    let (host, port) = match address.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => (host, Some(port)),
        _ => (address, None),
    };
    let bare = host.trim_start_matches('[').trim_end_matches(']');
    let host = if bare.parse::<IpAddr>().is_ok() { bare } else { host };
    let is_plain = |text: &str, more: &str| {
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c))
    };
    if !is_plain(host, "._-:")
        || !user.is_none_or(|user| is_plain(user, "._-@"))
        || !port.is_none_or(|port| is_plain(port, ""))
    {
        let error = Diagnostic::new(format!("`{}` is not a host", argument.escape_debug()));
        return Err(error.hint("write it like cp1.example, ops@192.0.2.11 or cp1.example:2222"));
    }
    Ok(Login { user: user.map(str::to_owned), host: host.to_owned(), port: port.map(str::to_owned) })
}

/// Reads the text as every other command will, so that `init` never leaves a file that they refuse.
fn check(text: &str, failed: impl Fn(io::Error) -> Diagnostic) -> Result<(), Diagnostic> {
    let folder = tempfile::tempdir().map_err(&failed)?;
    let path = folder.path().join("inventory.yml");
    std::fs::write(&path, text).map_err(failed)?;
    let resolved = Inventory::load(&Sources { paths: vec![path], ..Sources::default() })
        .and_then(|inventory| inventory.resolve(&Gathered::new()));
    resolved.err().into_iter().flatten().next().map_or(Ok(()), |error| Err(Diagnostic { place: None, ..error }))
}
