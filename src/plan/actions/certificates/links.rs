//! Where a leaf is written when its files are symbolic links.

use super::copies;
use super::trust::Trust;
use crate::host::paths::{self, Role};
use crate::pki::Certificate;
use crate::plan::{Given, PairFile};
use crate::spec::Host;

/// The files that a certificate and its key link to, so that whatever reads them there gets the new contents too.
pub fn targets(given: Given<'_>, host: &Host, role: Role, trust: &Trust, keeps_key: bool) -> [Option<PairFile>; 2] {
    let pair = host.layout.leaf(role, &host.name);
    let Some(facts) = given.facts.hosts.get(&host.name) else { return [None, None] };
    // One from another CA is some other program's. So is a server's, where a client's would replace it.
    let is_ours =
        |leaf: &Certificate| trust.recognises(leaf) && (role.serves() || !leaf.serves || leaf.names.is_empty());
    let [certificate, key] = [&pair.certificate, &pair.key].map(|path| target(given, host, role, path));
    let Some(certificate) = certificate.filter(|_| facts.certificates(&pair.certificate).first().is_some_and(is_ours))
    else {
        return [None, None];
    };
    // A run that was killed between the two files leaves a new key beside the old certificate.
    let belongs_to_it = |key: &PairFile| {
        facts.credential(&pair).is_some() || paths::parent(&key.path) == paths::parent(&certificate.path)
    };
    match key.filter(belongs_to_it) {
        // The certificate alone would no longer match the key at the other end.
        None if !keeps_key => [None, None],
        key => [Some(certificate), key],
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
