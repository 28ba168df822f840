//! Which private keys a command takes from the hosts. Of the others it learns only that they are there.

use std::collections::BTreeSet;

use futures::future::join_all;

use super::{Entry, Facts, Fleet, HostFacts, Question, Reply, Wishes, ask_host};
use crate::host::paths::Role;
use crate::spec::{GivenPki, Host, Spec};
use crate::transport::Transport;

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

/// For a command that turns out to need a certificate of its own. It stops at the first member whose key will do.
pub(super) async fn read_ca_key(transport: &dyn Transport, fleet: &Fleet, spec: &Spec, facts: &mut Facts) {
    for host in spec.members() {
        let Some(seen) = facts.hosts.get(&host.name) else { continue };
        if facts.authority(spec, &seen.certificates(&host.layout.ca().certificate)).is_none() {
            let found = ask_for_ca_keys(transport, fleet, spec, host, seen).await;
            facts.hosts.get_mut(&host.name).into_iter().for_each(|seen| seen.files.extend(found.clone()));
        }
    }
}

/// For a plan that turns out to sign, or to mend the copies of the key. False if there was none left to read.
pub async fn read_ca_keys(transport: &dyn Transport, fleet: &Fleet, spec: &Spec, facts: &mut Facts) -> bool {
    let ask = async |(name, seen): (&String, &HostFacts)| match spec.host(name) {
        Some(host) => ask_for_ca_keys(transport, fleet, spec, host, seen).await,
        None => Vec::new(),
    };
    let found = join_all(facts.hosts.iter().map(ask)).await;
    let has_read_any = found.iter().any(|keys| !keys.is_empty());
    facts.hosts.values_mut().zip(found).for_each(|(seen, keys)| seen.files.extend(keys));
    has_read_any
}

async fn ask_for_ca_keys(
    transport: &dyn Transport,
    fleet: &Fleet,
    spec: &Spec,
    host: &Host,
    seen: &HostFacts,
) -> Vec<(String, Entry)> {
    let contents: BTreeSet<String> = ca_keys(host).into_iter().filter(|path| seen.has_unread_key(path)).collect();
    if contents.is_empty() {
        return Vec::new();
    }
    let wishes = &Wishes { contents, ..Wishes::default() };
    let question = Question { host, named_layout: &host.layout, may_have_members: false, wishes };
    let Ok(Reply { facts, .. }) = ask_host(transport, fleet, spec, &question).await else { return Vec::new() };
    facts.files.into_iter().filter(|(path, _)| wishes.contents.contains(path)).collect()
}
