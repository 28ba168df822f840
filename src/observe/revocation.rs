//! The lists of revoked certificates that a member is given, and the form that they are in.

use std::collections::{BTreeMap, BTreeSet};

use super::{Fleet, HOST_DEADLINE, HostFacts, script};
use crate::etcd::settings::{CLIENT_CRL_FILE, PEER_CRL_FILE};
use crate::spec::{Kind, Member};

const SETTINGS: [&str; 2] = [CLIENT_CRL_FILE, PEER_CRL_FILE];

/// A form that etcd reads only up to 3.5.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OldForm {
    Pem,
    FirstVersion,
}

fn old_form(list: &[u8]) -> Option<OldForm> {
    if list.trim_ascii_start().starts_with(b"-----BEGIN") {
        return Some(OldForm::Pem);
    }
    let (_, parsed) = x509_parser::parse_x509_crl(list).ok()?;
    (parsed.version() != Some(x509_parser::x509::X509Version::V2)).then_some(OldForm::FirstVersion)
}

/// By path: of those that it runs with, and those that the inventory gives it.
pub async fn in_old_forms(fleet: &Fleet, facts: &HostFacts, kind: &Kind, member: &Member) -> BTreeMap<String, OldForm> {
    let running = facts.settings(kind);
    let paths = SETTINGS.iter().filter_map(|name| member.settings.extra.get(*name).or(running.get(*name)));
    let mut found = BTreeMap::new();
    for path in paths.filter(|path| !path.is_empty()).collect::<BTreeSet<_>>() {
        // Paths are the host's by now, and so those of its first process.
        let list = fleet.run(&member.host, &script::read_process_file(1, path), HOST_DEADLINE).await;
        found.extend(list.ok().and_then(|list| old_form(&list)).map(|form| (path.clone(), form)));
    }
    found
}
