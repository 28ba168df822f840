//! Which private keys a command takes from the hosts. Of the others it learns only that they are there.

use super::{Facts, Fleet, Question, Reply, Wishes, ask_host};
use crate::host::paths::Role;
use crate::spec::{AdoptedPki, Host, Spec};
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
    let places = AdoptedPki::key_places(&ca.certificate);
    // An adopted host may have a CA of etcdform's beside the one that it came with.
    [ca.key, next.key, format!("{}/ca-key.pem", host.layout.cert_dir)].into_iter().chain(places).collect()
}

/// For a command that turns out to need a certificate of its own. It stops at the first member whose key will do.
pub(super) async fn read_ca_key(transport: &dyn Transport, fleet: &Fleet, spec: &Spec, facts: &mut Facts) {
    for host in spec.members() {
        let ca = host.layout.ca();
        let Some(seen) = facts.hosts.get(&host.name) else { continue };
        if !seen.has(&ca.key) || facts.authority(spec, &seen.certificates(&ca.certificate)).is_some() {
            continue;
        }
        if seen.text(&ca.key).is_some() || seen.sealed_keys.contains(&ca.key) {
            continue;
        }
        let wishes = &Wishes { contents: [ca.key.clone()].into(), ..Wishes::default() };
        let question = Question { host, named_layout: &host.layout, may_have_members: false, wishes };
        let Ok(Reply { facts: mut again, .. }) = ask_host(transport, fleet, spec, &question).await else { continue };
        if let (Some(seen), Some(entry)) = (facts.hosts.get_mut(&host.name), again.files.remove(&ca.key)) {
            seen.files.insert(ca.key, entry);
        }
    }
}
