//! Puts the list of revoked certificates in force on a member: the file, and an end to the connections from before it.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::host::edit::{Content, Permissions};
use crate::host::issued::Issued;
use crate::pki::revocation::{self, Serials};
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::{ClusterOp, Consequence};
use crate::secret::Secret;
use crate::site::{Liveness, MemberState};
use crate::spec::Host;

pub fn add(draft: &mut Draft<'_>, all: &[Issued]) {
    let new = all.iter().filter(|one| !draft.site.revoked.contains(&one.leaf.serial));
    let (serials, certificates): (Serials, Vec<_>) = new.map(|one| (one.leaf.serial.clone(), one.label())).unzip();
    if !serials.is_empty() {
        draft.site.revoke(serials);
        draft.foretell(Consequence::Revoked { certificates });
    }
}

/// For a restore or a recovery. The members that knew of a revocation may be the lost ones, so the client hosts count.
pub fn recall(draft: &mut Draft<'_>) {
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    let remembers = |host: &Host| facts.hosts.get(&host.name).is_some_and(|own| own.record.is_some());
    if !draft.given.request.lost.is_empty() || !spec.members().all(remembers) {
        let forgotten = draft.site.forgotten_revocations(spec, facts);
        add(draft, &forgotten);
    }
}

/// A member that is told to read the list refuses every connection without it.
pub fn write_list(files: &mut Files<'_>, member: &MemberState) {
    let (layout, revoked) = (&member.host.layout, &member.admission.revoked);
    if revoked.is_empty() {
        return;
    }
    if files.facts.revocation_list(layout).as_ref() == Some(revoked) {
        files.permissions(&layout.revocation_list(), Permissions::root(0o644));
    } else if let Some(list) = revocation::encode(revoked) {
        files.dir_if_missing(&layout.cert_dir);
        let content = Content::Bytes(Secret::new(STANDARD.encode(list)));
        files.file(&layout.revocation_list(), content, Permissions::root(0o644));
    }
}

/// For a member that goes on running, before it gets a list. Any other is restarted to read it.
pub fn note_open_connections(draft: &mut Draft<'_>, member: &MemberState) {
    let first_seen = draft.given.baseline.hosts.get(&member.host.name);
    if member.liveness != Liveness::Down && first_seen.is_some_and(|seen| member.reads_revocation_list(seen)) {
        draft.edit(&member.host.name, |files| {
            files.amend_record("connections are to be closed", |record| record.disconnect_due = true);
        });
    }
}

/// etcd checks a certificate only as a connection begins, and does not say which one a connection has. So all are cut
/// but those from the hosts that are known to use other certificates.
pub fn disconnect(draft: &mut Draft<'_>, is_spared: impl Fn(&Host) -> bool) {
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    let addresses = |spared: bool| -> BTreeSet<IpAddr> {
        let hosts = spec.hosts.iter().filter(|host| is_spared(host) == spared);
        let own = hosts.filter_map(|host| facts.hosts.get(&host.name)).flat_map(|seen| &seen.network.addresses);
        own.map(|(_, address)| *address).filter(|address| !address.is_loopback()).collect()
    };
    // Several hosts may have one address, on a bridge for their containers.
    let elsewhere = &addresses(true) - &addresses(false);
    draft.flush();
    for host in spec.members() {
        let record = draft.hosts.get(&host.name).and_then(|own| own.record.as_ref());
        if !record.is_some_and(|record| record.disconnect_due) || !draft.concerns(&host.name) {
            continue;
        }
        let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
        let spared: BTreeSet<IpAddr> =
            elsewhere.iter().copied().chain(loopback.into_iter().filter(|_| is_spared(host))).collect();
        for state in draft.site.clusters.clone() {
            let Some(member) = state.member(&host.name).filter(|member| member.liveness != Liveness::Down) else {
                continue;
            };
            let ports =
                member.addresses.client_listeners().iter().filter(|url| url.is_tls).map(|url| url.port).collect();
            let op = ClusterOp::Disconnect { ports, spared: spared.clone() };
            draft.queue(&host.name, state.change(&host.name, "a revocation counts only for new connections", op));
        }
        draft.edit(&host.name, |files| {
            files.amend_record("the connections are closed", |record| record.disconnect_due = false)
        });
    }
    draft.flush();
}
