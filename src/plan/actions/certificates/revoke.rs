//! `certs revoke`: put certificates on every member's list, replace those that the inventory has, and cut their
//! connections.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::ca_rotation::held_by;
use super::copies;
use super::leaves::Renewal;
use super::trust::{self, NewCa, Trust};
use crate::diagnostic::{Diagnostic, nearest};
use crate::etcd::settings::{CLIENT_CRL_FILE, PEER_CRL_FILE};
use crate::host::issued::Issued;
use crate::host::paths::Role;
use crate::host::record::Operation;
use crate::observe::HostFacts;
use crate::pki::Certificate;
use crate::pki::revocation::Serials;
use crate::plan::actions::roll::{self, PendingRestart};
use crate::plan::actions::{clients, configure, record, revocation};
use crate::plan::draft::Draft;
use crate::plan::{Revoking, render};
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Liveness, MemberState};
use crate::spec::Host;
use crate::units::list;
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
    let serials: Serials = targets.iter().map(|target| target.leaf.serial.clone()).collect();
    revocation::add(draft, &targets);
    if draft.site.revoked.len() > MOST {
        let message = format!("at most {MOST} certificates can be revoked");
        return Err(Reason::Certificates.refuse(message).hint(REPLACE_CA));
    }
    write_lists(draft, &clusters, &targets);
    replace_on_hosts(draft, &serials)?;
    note_neighbours(draft, &targets);
    for state in &clusters {
        restart_to_read_list(draft, state)?;
    }
    let holders = holders(draft, &draft.given.baseline.hosts, &serials);
    // A certificate from `certs issue` may be on any host.
    let is_elsewhere =
        |host: &Host| targets.iter().all(|target| target.host.as_ref().is_some_and(|own| *own != host.name));
    revocation::disconnect(draft, |host| {
        host.is_client && is_elsewhere(host) && holders.iter().all(|own| own.name != host.name)
    });
    record::everywhere(draft);
    for host in draft.given.spec.members().filter(|host| !draft.given.facts.hosts.contains_key(&host.name)) {
        let problem = Diagnostic::new(format!("{} accepts these certificates until it gets the list", host.name));
        draft.leave_undone(problem.hint("run `etcdform apply` as soon as it answers"));
    }
    for (cluster, label) in
        clusters.iter().flat_map(|state| state.outsiders().into_iter().map(|one| (state.kind.name, one)))
    {
        let problem =
            Diagnostic::new(format!("{label} is a member of {cluster} outside the inventory, and gets no list"));
        draft.leave_undone(problem.hint("add it to the inventory, and run `etcdform apply`"));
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
    draft.baseline().issued_or_held(spec, facts, spec.hosts.iter())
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
                known.push(Issued { name: name.clone(), host: None, leaf: (**leaf).clone(), chain: chain.clone() });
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
            // A blank host gets it as it joins.
            if draft.hosts.get(&member.host.name).is_some_and(|facts| facts.record.is_some()) {
                draft.edit(&member.host.name, |files| targets.iter().for_each(|target| files.put_on_record(target)));
                revocation::note_open_connections(draft, &member);
                draft.edit(&member.host.name, |files| {
                    files.amend_record("the revoked certificates", |_| {});
                    revocation::write_list(files, &member);
                });
            }
        }
    }
    draft.flush();
}

/// With those that have a copy of another host's, as Kubespray's API servers do.
fn holders<'a>(draft: &Draft<'a>, hosts: &IndexMap<String, HostFacts>, serials: &Serials) -> Vec<&'a Host> {
    let holds_one = |host: &&Host| {
        let Some(facts) = hosts.get(&host.name) else { return false };
        let pairs = host.client_pairs().chain(copies::foreign_pairs(facts, host).into_iter().map(|(.., pair)| pair));
        pairs
            .filter_map(|pair| facts.certificates(&pair.certificate).into_iter().next())
            .any(|leaf| serials.contains(&leaf.serial))
    };
    draft.given.spec.hosts.iter().filter(holds_one).collect()
}

fn replace_on_hosts(draft: &mut Draft<'_>, serials: &Serials) -> Result<(), Refusal> {
    const WITHOUT: &str = "--no-replace revokes it without that";
    let mut holders = holders(draft, &draft.hosts, serials);
    holders.retain(|host| host.is_client);
    let (hosts, is_wanted) = (list(holders.iter().map(|host| &host.name)), !draft.given.request.no_replace);
    let replaces = is_wanted && draft.given.spec.certificates.managed;
    if !holders.is_empty() && !replaces {
        let hint = match draft.given.spec.certificates.managed {
            true => "the next `etcdform apply` gives new ones to any host that is still in the inventory",
            false => "put new ones there, with new keys",
        };
        draft.warn(Diagnostic::new(format!("the revoked files stay on {hosts}")).hint(hint));
    } else if !holders.is_empty() {
        let replaced = Trust::establish(draft, NewCa::Never).and_then(|trust| {
            holders.iter().try_for_each(|host| super::install_on(draft, host, &trust, Renewal::AsNeeded))
        });
        replaced.map_err(|refusal| refusal.detail(WITHOUT))?;
        draft.note(Diagnostic::new(format!("a new key and certificate go to {hosts}")).hint(WITHOUT));
    }
    if is_wanted { clients::reload(draft) } else { Ok(()) }
}

/// Whoever took one key from a host may have the others too.
fn note_neighbours(draft: &mut Draft<'_>, targets: &[Issued]) {
    let is_beside = |one: &Issued| one.host.is_some() && targets.iter().any(|target| target.host == one.host);
    let others =
        known(draft).into_iter().filter(|one| is_beside(one) && !draft.site.revoked.contains(&one.leaf.serial));
    let names: BTreeSet<String> = others.map(|one| one.name).collect();
    if !names.is_empty() {
        let message =
            format!("the same hosts have other certificates, which stay valid: {}", Vec::from_iter(names).join(", "));
        draft.note(Diagnostic::new(message).hint("if a whole host was broken into, revoke those too"));
    }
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
