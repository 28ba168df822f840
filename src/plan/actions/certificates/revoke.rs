//! `certs revoke`: put certificates on every member's list, replace those that the inventory has, and cut their
//! connections.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::ca_rotation::held_by;
use super::leaves::Renewal;
use super::trust::{self, NewCa, Trust};
use crate::diagnostic::{Diagnostic, nearest};
use crate::etcd::settings::{CLIENT_CRL_FILE, PEER_CRL_FILE};
use crate::host::issued::Issued;
use crate::host::paths::Role;
use crate::host::record::Operation;
use crate::pki::Certificate;
use crate::plan::actions::roll::{self, PendingRestart};
use crate::plan::actions::{clients, configure, record};
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Consequence, Revoking, render};
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Liveness, MemberState};
use crate::spec::Host;
use crate::units::{count, list};
use crate::version::Version;

/// The list also stands in the small file beside each backup.
const MOST: usize = 1000;
const REPLACE_CA: &str = "to shut a certificate out, run `etcdform certs rotate --ca`";

pub fn revoke(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let Some(revoking) = &draft.given.request.revoking else {
        return Err(Reason::Usage.refuse("no certificate is named").hint("run `etcdform certs revoke NAME`"));
    };
    let clusters = require_ready(draft)?;
    let targets = targets(draft, revoking)?;
    targets.iter().try_for_each(|target| require_no_members_own(draft, &target.leaf))?;
    draft.site.revoke(targets.iter().map(|target| target.leaf.serial.clone()).collect());
    if draft.site.revoked.len() > MOST {
        let message = format!("at most {MOST} certificates can be revoked");
        return Err(Reason::Certificates.refuse(message).hint(REPLACE_CA));
    }
    draft.foretell(Consequence::Revoked { certificates: targets.iter().map(Issued::label).collect() });
    write_lists(draft, &clusters, &targets);
    replace_on_hosts(draft)?;
    for state in &clusters {
        restart_to_read_list(draft, state)?;
    }
    clusters.iter().for_each(|state| disconnect(draft, state, &targets));
    draft.flush();
    record::everywhere(draft);
    for (cluster, label) in
        clusters.iter().flat_map(|state| state.outsiders().into_iter().map(|one| (state.kind.name, one)))
    {
        let problem =
            Diagnostic::new(format!("{label} is a member of {cluster} outside the inventory, and gets no list"));
        draft.leave_undone(problem.hint("add it to the inventory, and run this command again"));
    }
    Ok(())
}

fn require_ready(draft: &Draft<'_>) -> Result<Vec<ClusterState>, Refusal> {
    draft.require_no_operation(|operation| matches!(operation, Operation::RotateCa(_)))?;
    if let Some(host) = draft.given.spec.members().find(|host| !draft.allows(&host.name)) {
        let message = format!("revoking cannot leave out {}", host.name);
        return Err(Reason::MissingStep.refuse(message).hint("run it on every member"));
    }
    let clusters = draft.live_clusters()?;
    if clusters.len() != draft.site.clusters.len() {
        return Err(Reason::Usage.refuse("etcdform does not set up every cluster of these hosts").hint(REPLACE_CA));
    }
    if !clusters.iter().any(ClusterState::needs_certificates) {
        return Err(trust::unencrypted());
    }
    clusters.iter().flat_map(|state| &state.members).try_for_each(require_fit)?;
    Ok(clusters)
}

fn require_fit(member: &MemberState) -> Result<(), Refusal> {
    let (place, extra) = (format!("{} on {}", member.kind.name, member.host.name), &member.spec.settings.extra);
    if member.is_kubeadms() {
        return Err(Reason::KubeadmsJob
            .refuse("kubeadm's members cannot keep a list of revoked certificates")
            .detail("`kubeadm join` brings no list along, and a member without its list refuses every connection")
            .hint(REPLACE_CA));
    }
    if member.is_unadopted() {
        return Err(Reason::Mismatch.refuse(format!("{place} must be adopted first")).hint("run `etcdform apply`"));
    }
    if let Some(name) = [CLIENT_CRL_FILE, PEER_CRL_FILE].into_iter().find(|name| extra.contains_key(*name)) {
        return Err(Reason::Certificates
            .refuse(format!("{place} has a list of the site's own, in {name}"))
            .hint("add the certificate to that list; etcd needs no restart"));
    }
    let fixes = [Version::v3(5, 32), Version::v3(6, 13)];
    let is_fixed = member.version >= Version::v3(7, 0)
        || fixes.iter().any(|fix| fix.series() == member.version.series() && member.version >= *fix);
    if !is_fixed && extra.get("ETCD_LISTEN_CLIENT_HTTP_URLS").is_some_and(|urls| !urls.is_empty()) {
        return Err(Reason::Version
            .refuse(format!("with ETCD_LISTEN_CLIENT_HTTP_URLS, {place} would ignore the list for gRPC"))
            .hint("upgrade to 3.5.32, 3.6.13 or later first"));
    }
    Ok(())
}

/// From the hosts as the run first saw them, or planning again would also revoke the replacements.
fn known(draft: &Draft<'_>) -> Vec<Issued> {
    let (spec, facts) = (draft.given.spec, draft.given.baseline);
    let (mut all, cas) = (draft.baseline().issued(spec, facts), held_by(draft, spec.members()));
    for (host, seen) in spec.hosts.iter().filter_map(|host| Some((host, facts.hosts.get(&host.name)?))) {
        let node = host.is_client.then(|| (None, host.layout.leaf(Role::Node, &host.name)));
        let own = host.client_certificates.iter().map(|one| (Some(one.name.clone()), one.pair()));
        for (name, pair) in node.into_iter().chain(own) {
            // Certificates are public, so a client host must hold the key too, or it could have any other revoked.
            let Some(held) = seen.credential(&pair).filter(|held| held.leaf.leads_to(&held.chain, &cas)) else {
                continue;
            };
            if all.iter().all(|one| one.leaf != held.leaf) {
                let name = name.unwrap_or_else(|| held.leaf.common_name.clone());
                all.push(Issued { name, host: Some(host.name.clone()), leaf: held.leaf });
            }
        }
    }
    all
}

/// With every other that is known for the same key, since a renewal keeps it.
fn targets(draft: &Draft<'_>, revoking: &Revoking) -> Result<Vec<Issued>, Refusal> {
    const SHORTEST_SERIAL: usize = 8;
    let mut known = known(draft);
    let chosen: Vec<Certificate> = match revoking {
        Revoking::File { leaf, chain } => {
            require_revocable(draft, leaf, chain)?;
            if known.iter().all(|one| one.leaf != **leaf) {
                let name = if leaf.common_name.is_empty() { &leaf.subject } else { &leaf.common_name };
                known.push(Issued { name: name.clone(), host: None, leaf: (**leaf).clone() });
            }
            vec![(**leaf).clone()]
        }
        Revoking::Name(name) => {
            let has_serial =
                |one: &Issued| name.len() >= SHORTEST_SERIAL && one.leaf.serial.starts_with(&name.to_uppercase());
            let named = known.iter().filter(|one| one.name == *name || has_serial(one));
            let named: Vec<Certificate> = named.map(|one| one.leaf.clone()).collect();
            if named.is_empty() {
                let meant = nearest(name, known.iter().map(|one| one.name.as_str()));
                return Err(Reason::Usage
                    .refuse(format!("no valid client certificate is known as {name}"))
                    .details(meant.map(|meant| format!("did you mean {meant}?")))
                    .hint("give a name or a serial number from `etcdform certs status`, or the certificate's file"));
            }
            named
        }
    };
    known.retain(|one| chosen.iter().any(|leaf| leaf.has_key_of(&one.leaf)));
    Ok(known)
}

fn require_revocable(draft: &Draft<'_>, leaf: &Certificate, chain: &[Certificate]) -> Result<(), Refusal> {
    let cas = held_by(draft, draft.given.spec.members());
    if cas.iter().any(|ca| ca.has_key_of(leaf)) {
        return Err(Reason::Usage.refuse(format!("{} is a CA", leaf.subject)).hint(REPLACE_CA));
    }
    if !leaf.leads_to(chain, &cas) {
        return Err(Reason::Mismatch
            .refuse(format!("{} is not from a CA that these members trust", leaf.subject))
            .hint("check that the inventory is the right site's"));
    }
    Ok(())
}

/// etcd goes by the serial number alone, of every certificate that a caller sends.
fn require_no_members_own(draft: &Draft<'_>, leaf: &Certificate) -> Result<(), Refusal> {
    for (host, facts) in draft.given.spec.members().filter_map(|host| Some((host, draft.hosts.get(&host.name)?))) {
        let own = host.roles().filter(|role| *role != Role::Node).map(|role| host.layout.leaf(role, &host.name));
        let is_hit = |other: &Certificate| other.serial == leaf.serial || other.has_key_of(leaf);
        let mut paths = own.chain([host.layout.ca()]).map(|pair| pair.certificate);
        if let Some(path) = paths.find(|path| facts.certificates(path).iter().any(is_hit)) {
            return Err(Reason::Certificates
                .refuse(format!("revoking {} would shut out {path} on {}", leaf.subject, host.name))
                .hint("save a copy of the certificate, run `etcdform certs rotate`, and then revoke the copy"));
        }
    }
    Ok(())
}

/// First of all, so that any later `apply` finishes what an interrupted run began.
fn write_lists(draft: &mut Draft<'_>, clusters: &[ClusterState], targets: &[Issued]) {
    for state in clusters {
        for member in draft.reachable_members(&draft.current(state)) {
            draft.edit(&member.host.name, |files| {
                // A blank host gets it as it joins.
                if files.facts.record.is_some() {
                    targets.iter().for_each(|target| files.put_on_record(target));
                    configure::revocation_list(files, &member);
                    files.amend_record("the revoked certificates", |_| {});
                }
            });
        }
    }
    draft.flush();
}

fn replace_on_hosts(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let holds_one = |host: &&Host| {
        let Some(facts) = draft.hosts.get(&host.name) else { return false };
        let mut leaves =
            host.client_pairs().filter_map(|pair| facts.certificates(&pair.certificate).into_iter().next());
        leaves.any(|leaf| draft.site.revoked.contains(&leaf.serial))
    };
    let holders: Vec<&Host> = draft.given.spec.hosts.iter().filter(holds_one).collect();
    if !holders.is_empty() && !draft.given.spec.certificates.managed {
        let message =
            format!("etcdform cannot replace the revoked files on {}", list(holders.iter().map(|host| &host.name)));
        draft.warn(Diagnostic::new(message).hint("put new ones there, with new keys"));
    } else if !holders.is_empty() {
        let trust = Trust::establish(draft, NewCa::Never)?;
        holders.iter().try_for_each(|host| super::install_on(draft, host, &trust, Renewal::AsNeeded))?;
        let message = format!(
            "{} a new key and certificate",
            match &holders[..] {
                [only] => format!("{} gets", only.name),
                _ => format!("{} each get", count(holders.len(), "host")),
            }
        );
        draft.note(Diagnostic::new(message).hint("to shut out the host itself, first take it out of the inventory"));
    }
    clients::reload(draft)
}

fn restart_to_read_list(draft: &mut Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let (state, mut turns) = (draft.current(state), Vec::new());
    for member in draft.reachable_members(&state).into_iter().filter(MemberState::is_established) {
        let facts = draft.host(&member.host.name)?;
        if member.reads_revocation_list(facts) {
            continue;
        }
        let files = render::member_files(draft.given, &member, facts)?;
        if member.liveness == Liveness::Down {
            draft.edit(&member.host.name, |edits| configure::write(edits, &member, &files));
        } else {
            let why = configure::restart_reasons(draft, &member, &files)?.join("; ");
            turns.push(PendingRestart { member, why, files: Some(files) });
        }
    }
    roll::roll(draft, &state, turns)
}

/// etcd checks a certificate only as a connection begins, and does not say which one a connection has. So all are cut
/// but those from hosts that are known to use other certificates.
fn disconnect(draft: &mut Draft<'_>, state: &ClusterState, targets: &[Issued]) {
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    let is_spared = |host: &Host| {
        let is_elsewhere =
            |target: &Issued| target.host.as_ref().map_or(host.is_control_plane, |holder| *holder != host.name);
        host.is_client && targets.iter().all(is_elsewhere)
    };
    let addresses = |spared: bool| -> BTreeSet<IpAddr> {
        let hosts = spec.hosts.iter().filter(|host| is_spared(host) == spared);
        let own = hosts.filter_map(|host| facts.hosts.get(&host.name)).flat_map(|seen| &seen.network.addresses);
        own.map(|(_, address)| *address).filter(|address| !address.is_loopback()).collect()
    };
    // Several hosts may have one address, on a bridge for their containers.
    let elsewhere = &addresses(true) - &addresses(false);
    for member in state.members.iter().filter(|member| member.liveness != Liveness::Down) {
        // Any other restarts in this run.
        let first_seen = draft.given.baseline.hosts.get(&member.host.name);
        if first_seen.is_some_and(|seen| member.reads_revocation_list(seen)) && draft.reaches(&member.host.name) {
            let loopback = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
            let spared = elsewhere.iter().copied().chain(loopback.into_iter().filter(|_| is_spared(&member.host)));
            let ports =
                member.addresses.client_listeners().iter().filter(|url| url.is_tls).map(|url| url.port).collect();
            let op = ClusterOp::Disconnect { ports, spared: spared.collect() };
            draft.queue(
                &member.host.name,
                state.change(&member.host.name, "the list counts only for new connections", op),
            );
        }
    }
}
