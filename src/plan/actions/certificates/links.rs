//! Where a leaf is written when its files are symbolic links.

use super::copies;
use crate::host::paths::{self, Role};
use crate::plan::{Given, PairFile};
use crate::spec::Host;

/// The files that a certificate and its key link to, so that whatever reads them there gets the new contents too.
pub fn targets(given: Given<'_>, host: &Host, role: Role, keeps_key: bool) -> [Option<PairFile>; 2] {
    let pair = host.layout.leaf(role, &host.name);
    let leaves = given.facts.hosts.get(&host.name).map(|facts| facts.certificates(&pair.certificate));
    // A client's certificate would be of no use to the server that reads it there.
    let is_a_servers = leaves.iter().flatten().next().is_some_and(|leaf| leaf.serves && !leaf.names.is_empty());
    match [&pair.certificate, &pair.key].map(|path| target(given, host, role, path)) {
        _ if is_a_servers && !role.serves() => [None, None],
        // With only one of the two replaced, the pair at the other end would no longer match.
        [Some(certificate), key] if key.is_some() || keeps_key => [Some(certificate), key],
        _ => [None, None],
    }
}

/// `None` unless it stands for this one file of this one host. Replacing any other would take it from its owner.
fn target(given: Given<'_>, host: &Host, role: Role, path: &str) -> Option<PairFile> {
    let facts = given.facts.hosts.get(&host.name)?;
    let entry = facts.files.get(path)?;
    let link = entry.link.as_ref().filter(|link| !link.contains(char::is_control) && entry.text.is_some())?;

    let own = host.roles().map(|role| host.layout.leaf(role, &host.name)).chain([host.layout.ca()]);
    let pairs = own.chain(copies::foreign_pairs(facts, host).into_iter().map(|(.., pair)| pair));
    let mut others = pairs.flat_map(|pair| [pair.certificate, pair.key]).filter(|other| other != path);
    if others.any(|other| facts.files.get(&other).is_some_and(|other| other.inode == entry.inode)) {
        return None;
    }
    let certificate =
        |host: &Host| given.facts.hosts.get(&host.name)?.text(&host.layout.leaf(role, &host.name).certificate);
    if given.spec.hosts.iter().any(|other| other.name != host.name && certificate(other) == certificate(host)) {
        return None;
    }
    let path = if link.starts_with('/') { link.clone() } else { format!("{}/{link}", paths::parent(path)) };
    Some(PairFile { path, permissions: entry.permissions() })
}
