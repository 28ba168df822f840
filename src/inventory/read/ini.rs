//! Ansible's INI inventory format.

use std::collections::HashSet;
use std::sync::Arc;

use indexmap::IndexMap;

use super::listing::{GroupId, Listing, UNGROUPED};
use super::python;
use crate::diagnostic::{Diagnostic, nearest};
use crate::inventory::node::{Data, Map, Node, Origin};
use crate::inventory::{groups, limits};

#[derive(Clone, Copy)]
enum Section {
    Hosts(GroupId),
    Children(GroupId),
    Vars(GroupId),
    /// Under a bad header, whose lines would only add noise.
    Unreadable,
}

/// Children that are named before their own section, each with its parents and the lines that name it.
///
/// Ansible attaches them when that section comes, which decides the order of hosts and so the members' names.
type Pending<'a> = IndexMap<&'a str, Vec<(GroupId, Origin)>>;

pub fn read(text: &str, file: &Origin, listing: &mut Listing) {
    let known_before = listing.groups.len();
    let mut declared = HashSet::new();
    let mut pending = Pending::new();
    let mut section = Section::Hosts(UNGROUPED);
    for (index, line) in text.lines().map(str::trim).enumerate() {
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        let origin = file.line(index + 1);
        let outcome = if is_header(line) {
            let header = header(line, &origin, listing);
            section = *header.as_ref().unwrap_or(&Section::Unreadable);
            if let Section::Hosts(group) | Section::Children(group) = section {
                declared.insert(group);
                let parents = listing.groups.get_index(group).and_then(|(name, _)| pending.swap_remove(name.as_ref()));
                parents.into_iter().flatten().for_each(|(parent, _)| listing.add_child(parent, group));
            }
            header.map(drop)
        } else {
            match section {
                Section::Hosts(group) => host(line, group, &origin, listing),
                Section::Children(group) => child(line, group, &origin, listing, &mut pending),
                Section::Vars(group) => variable(line, group, &origin, listing),
                Section::Unreadable => Ok(()),
            }
        };
        listing.errors.extend(outcome.err());
    }
    for (name, parents) in pending {
        for (parent, origin) in parents {
            let child = listing.group(name, &origin);
            listing.add_child(parent, child);
        }
    }
    report_undeclared(listing, |group| group < known_before || declared.contains(&group));
}

/// A host line may start with a bracket too: `[a:c].example`, `[2001:db8::1]:22`.
pub fn is_header(line: &str) -> bool {
    let after = line.split_once(']').map_or("", |(_, after)| after.trim_start());
    line.starts_with('[') && (after.is_empty() || after.starts_with(['#', ';']))
}

fn header(line: &str, origin: &Origin, listing: &mut Listing) -> Result<Section, Diagnostic> {
    let malformed =
        || origin.error("this is not a section header").hint("write [group], [group:vars] or [group:children]");
    let (title, _) = line.trim_start_matches('[').split_once(']').ok_or_else(malformed)?;
    let (name, kind) = title.split_once(':').unwrap_or((title, "hosts"));
    let name = name.trim();
    if name.is_empty() || name.contains(char::is_whitespace) {
        return Err(malformed());
    }
    let group = listing.group(name, origin);
    match kind.trim() {
        "hosts" => Ok(Section::Hosts(group)),
        "children" => Ok(Section::Children(group)),
        "vars" => Ok(Section::Vars(group)),
        other => Err(match nearest(other, ["vars", "children"]) {
            Some(meant) => malformed().hint(format!("did you mean [{name}:{meant}]?")),
            None => malformed(),
        }),
    }
}

fn host(line: &str, group: GroupId, origin: &Origin, listing: &mut Listing) -> Result<(), Diagnostic> {
    let words =
        python::words(line).ok_or_else(|| origin.error("a quote is not closed").hint("close it on this line"))?;
    let Some((entry, assignments)) = words.split_first() else { return Ok(()) };
    if let Some((name, _)) = entry.split_once('=') {
        let error = origin.error(format!("`{name}` is set where a host's name is expected"));
        return Err(error.hint("put it after a host's name, or under [group:vars]"));
    }
    if entry.ends_with(':') && !entry.ends_with("::") {
        let error = origin.error(format!("the host `{entry}` ends in a colon"));
        return Err(error.hint("this file is read as INI; remove the colon, or write all of it as YAML"));
    }
    let mut vars = Map::with_capacity(assignments.len());
    for (index, assignment) in assignments.iter().enumerate() {
        // The word itself is not shown: it may be the second half of a password.
        let (name, value) = assignment.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or_else(|| {
            origin
                .error(format!("word {} after `{entry}` is not name=value", index + 1))
                .hint("put no spaces around `=`, and quote a value that has spaces")
        })?;
        vars.insert(name.into(), typed(value, origin));
    }
    listing.add_hosts(group, entry, origin, Some(&Arc::new(vars)));
    Ok(())
}

fn child<'a>(
    line: &'a str,
    parent: GroupId,
    origin: &Origin,
    listing: &mut Listing,
    pending: &mut Pending<'a>,
) -> Result<(), Diagnostic> {
    let name = line.split('#').next().unwrap_or(line).trim_end();
    if name.contains(|c: char| c.is_whitespace() || ":]".contains(c)) {
        let error = origin.error("a group's name is expected here");
        return Err(error.hint("list one group a line under [group:children], and hosts under [group]"));
    }
    match listing.groups.get_index_of(name) {
        Some(child) => listing.add_child(parent, child),
        None => pending.entry(name).or_default().push((parent, origin.clone())),
    }
    Ok(())
}

fn variable(line: &str, group: GroupId, origin: &Origin, listing: &mut Listing) -> Result<(), Diagnostic> {
    let (name, value) = line
        .split_once('=')
        .filter(|(name, _)| !name.contains(": "))
        .ok_or_else(|| origin.error("a variable is expected here").hint("write name=value"))?;
    listing.set_group_var(group, name.trim().into(), typed(value.trim(), origin));
    Ok(())
}

fn typed(value: &str, origin: &Origin) -> Node {
    python::literal(value, origin, Data::text_or_template)
        .unwrap_or_else(|| Node::new(origin, Data::text_or_template(value)))
}

/// A group that is only referred to is a misspelling, unless it is one of those that may be missing.
fn report_undeclared(listing: &mut Listing, is_declared: impl Fn(GroupId) -> bool) {
    let (declared, undeclared): (Vec<_>, Vec<_>) =
        listing.groups.iter().enumerate().partition(|(id, (name, _))| is_declared(*id) || groups::is_well_known(name));
    for (_, (name, group)) in undeclared.into_iter().take(limits::REPORTED_ERRORS) {
        let hint = match nearest(name, declared.iter().map(|(_, (name, _))| name.as_ref())) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None => format!("add a section [{name}]"),
        };
        listing.errors.push(group.origin.error(format!("there is no group `{name}`")).hint(hint));
    }
}
