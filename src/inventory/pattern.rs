//! Ansible's host patterns.

use std::net::IpAddr;

use indexmap::IndexSet;
use regex::RegexBuilder;

use super::catalog::Catalog;
use super::limits;
use super::read::listing::HostId;
use super::read::text::expand_home;
use crate::diagnostic::Diagnostic;

/// Unions apply first, then `&` intersections, then `!` exclusions, in whatever order they are written.
pub fn select(catalog: &Catalog, pattern: &str) -> Result<Vec<HostId>, Diagnostic> {
    let mut terms = Vec::new();
    for term in split(pattern) {
        match term.strip_prefix('@') {
            None => terms.push(term.to_owned()),
            Some(path) => {
                let (text, _) = catalog.vault.read(&expand_home(path))?;
                terms.extend(text.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned));
            }
        }
    }
    let (filters, unions): (Vec<_>, Vec<_>) = terms.iter().partition(|term| term.starts_with(['&', '!']));
    let mut hosts = IndexSet::new();
    if unions.is_empty() && !filters.is_empty() {
        hosts.extend(catalog.group("all"));
    }
    for term in unions {
        hosts.extend(matching(catalog, term)?);
    }
    for term in filters {
        let named = matching(catalog, term.trim_start_matches(['&', '!']))?;
        hosts.retain(|host| named.contains(host) == term.starts_with('&'));
    }
    Ok(hosts.into_iter().collect())
}

/// Commas separate terms. Without any, so do colons outside brackets.
fn split(pattern: &str) -> Vec<&str> {
    let whole = pattern.contains(',') || pattern.trim().trim_start_matches(['&', '!']).parse::<IpAddr>().is_ok();
    let mut bracketed = false;
    let separates = |c: char| {
        bracketed = c == '[' || (bracketed && c != ']');
        if whole { c == ',' } else { !bracketed && (c == ':' || c.is_whitespace()) }
    };
    pattern.split(separates).map(str::trim).filter(|term| !term.is_empty()).collect()
}

fn matching(catalog: &Catalog, term: &str) -> Result<IndexSet<HostId>, Diagnostic> {
    if let Some(host) = catalog.hosts.get_index_of(term).filter(|_| !catalog.groups.contains_key(term)) {
        return Ok(IndexSet::from([host]));
    }
    let (name, subscript) = subscript(term).map_or((term, None), |(name, bounds)| (name, Some(bounds)));
    let expression = name.strip_prefix('~').map_or_else(|| glob(name), str::to_owned);
    let regex =
        RegexBuilder::new(&format!("^(?:{expression})")).nest_limit(limits::REGEX_NESTING).build().map_err(|_| {
            Diagnostic::new(format!("`{term}` is not a valid host pattern"))
                .hint("write a host, a group, a glob such as `cp*`, or `~` and a regular expression")
        })?;
    let groups: Vec<_> = catalog.groups.iter().filter(|(group, _)| regex.is_match(group)).collect();
    let mut hosts: IndexSet<HostId> = groups.iter().flat_map(|(_, hosts)| hosts.iter().copied()).collect();
    if groups.is_empty() || name.contains(['~', '.', '?', '*', '[']) {
        hosts.extend(catalog.hosts.keys().enumerate().filter(|(_, host)| regex.is_match(host)).map(|(id, _)| id));
    }
    let Some((first, last)) = subscript else { return Ok(hosts) };
    let position =
        |index: isize| if index < 0 { hosts.len().checked_add_signed(index) } else { Some(index.unsigned_abs()) };
    let (Some(first), Some(last)) = (position(first), position(last)) else { return Ok(IndexSet::new()) };
    Ok(hosts.iter().copied().take(last.saturating_add(1)).skip(first).collect())
}

/// `etcd[0]`, `etcd[-1]`, `etcd[0:1]` or `etcd[1:]`, with both ends included.
fn subscript(term: &str) -> Option<(&str, (isize, isize))> {
    let (name, bounds) = term.strip_suffix(']').filter(|_| !term.starts_with('~'))?.rsplit_once('[')?;
    let bounds = match bounds.split_once(':') {
        None => bounds.parse().ok().map(|index| (index, index))?,
        Some((first, "")) => (first.parse().ok()?, -1),
        Some(("", last)) => (0, last.parse().ok()?),
        Some((first, last)) => (first.parse().ok()?, last.parse().ok()?),
    };
    Some((name, bounds))
}

fn glob(pattern: &str) -> String {
    let escaped = regex::escape(pattern);
    let translations = [(r"\*", ".*"), (r"\?", "."), (r"\[!", "[^"), (r"\[", "["), (r"\]", "]"), (r"\-", "-")];
    translations.iter().fold(escaped, |text, (from, to)| text.replace(from, to)) + "$"
}
