//! Which private keys a command takes from the hosts. Of the others it learns only that they are there.

use std::collections::BTreeSet;

use futures::future::join_all;

use super::{Entry, EntryKind, Facts, Fleet, HOST_DEADLINE, HostFacts, script};
use crate::host::edit::Permissions;
use crate::host::paths::Role;
use crate::secret::Secret;
use crate::spec::{GivenPki, Host, Spec};

/// A member's own keys are always read: etcdform logs in with them, and checks them before a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    /// To sign with, or to save beside an encrypted backup.
    pub of_ca: bool,
    /// With any other leaf's, to check that each matches its certificate.
    pub of_clients: bool,
}

impl Keys {
    pub const CA: Self = Self { of_ca: true, of_clients: false };
    pub const CLIENTS: Self = Self { of_ca: false, of_clients: true };
    pub const ALL: Self = Self { of_ca: true, of_clients: true };

    /// Endings of the paths that are left unread, unless `named` has them.
    pub(super) fn unread(self, host: &Host) -> Vec<String> {
        match (self.of_ca, self.of_clients) {
            (true, true) => Vec::new(),
            (false, true) => ca_keys(host),
            (_, false) => vec!["key.pem".into(), ".key".into()],
        }
    }

    pub(super) fn named(self, host: &Host) -> Vec<String> {
        let own = host.roles().filter(|role| *role != Role::Node);
        let mut paths: Vec<String> = own.map(|role| host.layout.leaf(role, &host.name).key).collect();
        if self.of_ca && host.is_member {
            paths.extend(ca_keys(host));
        }
        paths
    }
}

fn ca_keys(host: &Host) -> Vec<String> {
    let (ca, next) = (host.layout.ca(), host.layout.next_ca());
    let places = GivenPki::key_places(&ca.certificate);
    // An adopted host may have a CA of etcdform's beside the one that it came with.
    [ca.key, next.key, format!("{}/ca-key.pem", host.layout.cert_dir)].into_iter().chain(places).collect()
}

impl HostFacts {
    /// Whether a CA's key that needs no passphrase is at this path, and was left there.
    pub fn has_unread_key(&self, path: &str) -> bool {
        self.has(path) && self.text(path).is_none() && !self.sealed_keys.contains(path)
    }
}

fn unread_ca_keys(host: &Host, seen: &HostFacts) -> BTreeSet<String> {
    ca_keys(host).into_iter().filter(|path| seen.has_unread_key(path)).collect()
}

/// For a command that turns out to need a certificate of its own. It stops at the first member whose key will do.
pub(super) async fn read_ca_key(fleet: &Fleet, spec: &Spec, facts: &mut Facts) {
    for member in spec.members() {
        let Some(seen) = facts.hosts.get(&member.name) else { continue };
        if facts.authority(spec, &seen.certificates(&member.layout.ca().certificate)).is_none() {
            let own = |host: &Host, seen: &HostFacts| {
                if host.name == member.name { unread_ca_keys(host, seen) } else { BTreeSet::new() }
            };
            read_files(fleet, spec, facts, own).await;
        }
    }
}

/// For a plan that turns out to sign, or to mend the copies of the key. False if there was none left to read.
pub async fn read_ca_keys(fleet: &Fleet, spec: &Spec, facts: &mut Facts) -> bool {
    read_files(fleet, spec, facts, unread_ca_keys).await
}

/// Adds to the facts the files that `wanted` names for each host. False if there was none.
pub async fn read_files(
    fleet: &Fleet,
    spec: &Spec,
    facts: &mut Facts,
    wanted: impl Fn(&Host, &HostFacts) -> BTreeSet<String>,
) -> bool {
    let hosts = facts.hosts.iter().filter_map(|(name, seen)| Some((name, wanted(spec.host(name)?, seen))));
    let files = hosts.flat_map(|(name, paths)| paths.into_iter().map(|path| (name.clone(), path)));
    let read = files.map(async |(host, path)| {
        let text = fleet.run_for_text(&host, &script::read_file(&path), HOST_DEADLINE).await.ok()?;
        Some((host, path, Secret::new(text)))
    });
    let found: Vec<_> = join_all(read).await.into_iter().flatten().collect();
    let has_read_any = !found.is_empty();
    for (host, path, text) in found {
        let Some(seen) = facts.hosts.get_mut(&host) else { continue };
        seen.files.entry(path).or_insert_with(|| Entry::planned(EntryKind::File, &Permissions::root(0o600))).text =
            Some(text);
    }
    has_read_any
}
