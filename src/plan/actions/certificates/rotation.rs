//! `certs rotate --ca`: bridge the two CAs, move every leaf, then drop the old CA.
//!
//! With the old key at hand the bridge is a cross-certificate, which clients accept without a restart.
//! Without it, every member and client must first be made to trust both.

use std::collections::BTreeSet;

use super::ca_rotation::CaRotation;
use super::leaves::{self, Renewal};
use super::{check_served, copies, install, require_managed};
use crate::diagnostic::Diagnostic;
use crate::host::record::{Operation, RotationStage};
use crate::observe::connections::Connected;
use crate::pki::Certificate;
use crate::plan::actions::roll::{self, PendingRestart};
use crate::plan::actions::{api_servers, clients, configure, kubeadm};
use crate::plan::draft::Draft;
use crate::plan::{Consequence, Ending};
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Liveness, MemberState};
use crate::spec::{Host, KINDS};
use crate::units::{DAY, list};

pub fn rotate_ca(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    require_ready(draft)?;
    let mut rotation = match draft.site.operation.clone() {
        Some(Operation::RotateCa(rotation)) => CaRotation::resume(draft, &rotation)?,
        _ if was_finished_by_this_run(draft) => return clients::reload(draft),
        _ if draft.given.request.clients_reloaded && has_just_ended(draft) => {
            let note = Diagnostic::new("the rotation of the CA is finished already");
            draft.note(note.hint("to replace the CA once more, leave out --clients-reloaded"));
            return clients::reload(draft);
        }
        _ => CaRotation::begin(draft)?,
    };
    let outsiders = &if rotation.keeps_old_leaves() { Vec::new() } else { outsiders(draft, rotation.new_ca()) };
    if !outsiders.is_empty() {
        draft.foretell(Consequence::OldCaClientsShutOut { clients: outsiders.clone() });
    }
    let resumed_at = rotation.stage();
    // Word that clients have reloaded answers one pause, and cannot also cover files that are written after it.
    let vouched = draft.given.request.clients_reloaded;
    let vouched_for_leaves = vouched && resumed_at != RotationStage::AwaitingTrust;
    if resumed_at < RotationStage::Dropping {
        copies::require_no_unknown_links(draft)?;
        copies::require_no_unlisted_calico(draft)?;
        leaves::require_issuable(draft, &rotation.reissuing())?;
    }
    rotation.record(draft, resumed_at);

    if resumed_at < RotationStage::Reissuing {
        if !rotation.is_bridged() {
            if vouched
                && resumed_at == RotationStage::Trusting
                && !(without_reload_command(draft).is_empty() && outsiders.is_empty())
            {
                let message =
                    "the old CA cannot vouch for the new one, so running clients will be shut out until they restart";
                draft.warn(Diagnostic::new(message).hint("without --clients-reloaded, the rotation pauses for that"));
            }
            install(draft, &rotation.spreading_trust(), Renewal::Postponed)?;
            restart_for_trust(draft, "to trust both CAs")?;
            api_servers::restart_due(draft)?;
            rotation.record(draft, RotationStage::AwaitingTrust);
            let step = "restart every program that talks to etcd, kube-apiserver included";
            if !clients_follow(draft, outsiders, vouched, "the new ca.pem, which holds both CAs", step)? {
                return Ok(());
            }
        }
        rotation.record(draft, RotationStage::Reissuing);
    }
    if rotation.stage() == RotationStage::Reissuing {
        let trust = rotation.reissuing();
        install(draft, &trust, Renewal::NewKeys)?;
        check_served(draft, &trust)?;
        let step = "restart or reload every program that talks to etcd; kube-apiserver rereads them by itself";
        if !clients_follow(draft, outsiders, vouched_for_leaves, "their new certificate and key", step)? {
            return Ok(());
        }
        rotation.record(draft, RotationStage::Dropping);
    }
    install(draft, &rotation.trusting_new(), Renewal::NewKeys)?;
    restart_for_trust(draft, "to drop the old CA")?;
    clients::reload(draft)?;
    api_servers::restart_due(draft)?;
    rotation.advise(draft);
    rotation.finish(draft);
    Ok(())
}

fn require_ready(draft: &Draft<'_>) -> Result<(), Refusal> {
    let spec = draft.given.spec;
    require_managed(draft)?;
    draft.require_no_operation(|operation| matches!(operation, Operation::RotateCa(_)))?;
    if draft.given.request.cluster.is_some() {
        return Err(Reason::Usage
            .refuse("the clusters share one CA, so it cannot be rotated for one of them")
            .hint("leave out --cluster"));
    }
    draft.require_hosts(&spec.hosts, "rotating the CA")?;
    let clusters = draft.live_clusters()?;
    for state in &clusters {
        state.members.iter().try_for_each(|member| kubeadm::require_manifest(state, member))?;
    }
    clusters.iter().try_for_each(|state| require_no_hold_in_the_way(draft, state))?;
    // A member that etcdform does not restart would go on trusting only the old CA.
    for (host, kind) in draft.hosts.iter().flat_map(|host| KINDS.iter().map(move |kind| (host, kind))) {
        let member = clusters.iter().find(|state| state.kind == kind).and_then(|state| state.member(host.0));
        let is_own = host.1.service(kind).process.is_some_and(|process| process.started_with.is_some());
        if host.1.trace(kind).runs && !(is_own && member.is_some_and(MemberState::is_established)) {
            return Err(Reason::Unfinished
                .refuse(format!("{} runs on {} outside etcdform's care", kind.name, host.0))
                .hint("have the inventory manage it, and run `etcdform apply` first"));
        }
    }
    match clusters.iter().find_map(|state| Some((state, state.outsiders().pop_first()?))) {
        Some((state, label)) => Err(Reason::Unfinished
            .refuse(format!("{label} is a member of {} but is not in the inventory", state.kind.name))
            .hint(match state.has_member_list {
                true => "add it, or run `etcdform apply --prune`",
                false => "put it back in the inventory; if it is gone for good, run `etcdform recover`",
            })),
        None => Ok(()),
    }
}

/// A held member takes up the new files when it starts. It must really be down, and the rest able to restart without it.
fn require_no_hold_in_the_way(draft: &Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let no_slack = state.quorum().slack() == 0 && !draft.given.request.allow_downtime;
    match state.members.iter().find(|member| member.held && (no_slack || member.liveness != Liveness::Down)) {
        Some(member) => Err(Reason::Quorum
            .refuse(format!("rotating the CA restarts {}, and {} is held down", state.kind.name, member.host.name))
            .hint(format!("run `etcdform member start {}` first", member.host.name))),
        None => Ok(()),
    }
}

/// After a lost link the run plans again, and must not begin a second rotation.
fn was_finished_by_this_run(draft: &Draft<'_>) -> bool {
    let before = draft.baseline();
    matches!(before.operation, Some(Operation::RotateCa(_))) || before.retired_cas != draft.site.retired_cas
}

/// Whoever repeats the command that ended a rotation does not mean to begin another.
fn has_just_ended(draft: &Draft<'_>) -> bool {
    let records = draft.given.spec.members().filter_map(|host| draft.hosts.get(&host.name)?.record.as_ref());
    records.filter_map(|record| record.ca_rotated_at).any(|ended| (draft.given.facts.now - ended).abs() < DAY)
}

/// The clients that get no new certificate from the rotation, or that nothing makes read it.
fn outsiders(draft: &Draft<'_>, new_ca: &Certificate) -> Vec<String> {
    let (spec, facts) = (draft.given.spec, draft.given.facts);
    let issued = draft.observed.issued_outside(spec, facts);
    let is_renewed = |name: &String| issued.iter().any(|one| one.name == *name && one.leaf.is_signed_by(new_ca));
    let names = issued.iter().map(|one| &one.name).filter(|name| !is_renewed(name));
    let is_looked_after = |client: &&Connected| {
        let Some(host) = client.host.as_ref().and_then(|host| spec.host(host)) else { return false };
        let is_restarted =
            facts.hosts.get(&host.name).is_some_and(|own| api_servers::is_restarted_by_etcdform(host, own));
        match client.program.as_deref() {
            // The timers' own, which read their files at each run.
            Some("etcdctl") if host.is_member => true,
            Some("kube-apiserver") if is_restarted => true,
            _ => host.is_client && host.client_reload_command.is_some(),
        }
    };
    let connected =
        facts.clients.connections.values().flat_map(|own| &own.clients).filter(|client| !is_looked_after(client));
    let unseen = facts.clients.connections.values().flat_map(|own| &own.unseen);
    let unseen = unseen.map(|host| format!("any client of {host}, whose connections could not be listed"));
    let connected: BTreeSet<String> = connected.map(Connected::label).chain(unseen).collect();
    names.map(|name| format!("the certificate {name}")).collect::<BTreeSet<_>>().into_iter().chain(connected).collect()
}

pub fn restart_for_trust(draft: &mut Draft<'_>, why: &str) -> Result<(), Refusal> {
    for state in draft.live_clusters()? {
        let mut members = roll::candidates(draft, &state);
        members.retain(|member| {
            draft.hosts.get(&member.host.name).is_some_and(|facts| {
                facts.service(state.kind).process.is_none() || configure::trusts_outdated_ca(member, facts)
            })
        });
        roll::roll(
            draft,
            &state,
            members.into_iter().map(|member| PendingRestart { member, why: why.to_owned(), files: None }).collect(),
        )?;
    }
    Ok(())
}

/// An external member of kubeadm's that has the API servers' pair. It stands for them unless the inventory lists them.
fn only_keeps_pair(host: &Host) -> bool {
    host.layout.pki.is_among_kubernetes_files() && host.is_member && !host.is_control_plane
}

fn without_reload_command<'a>(draft: &Draft<'a>) -> Vec<&'a Host> {
    let lists_api_servers = draft.given.spec.hosts.iter().any(|host| host.is_control_plane);
    let follows = |host: &Host| {
        only_keeps_pair(host) && lists_api_servers
            || draft.hosts.get(&host.name).is_some_and(|facts| api_servers::is_restarted_by_etcdform(host, facts))
    };
    draft
        .given
        .spec
        .hosts
        .iter()
        .filter(|host| host.is_client && host.client_reload_command.is_none() && !follows(host))
        .collect()
}

/// Reloads the clients that have a command for it. Returns false, and pauses, if a person must see to the rest.
fn clients_follow(
    draft: &mut Draft<'_>,
    outsiders: &[String],
    vouched: bool,
    what: &str,
    step: &str,
) -> Result<bool, Refusal> {
    clients::reload(draft)?;
    let manual = without_reload_command(draft);
    if manual.is_empty() && outsiders.is_empty() || vouched {
        return Ok(true);
    }
    let hosts = list(manual.iter().map(|host| &host.name));
    let mut recorded = draft.hosts.values().filter_map(|facts| facts.record.as_ref()?.operation.as_ref());
    let can_be_called_off = recorded.all(|own| matches!(own, Operation::RotateCa(own) if own.why_too_late().is_none()));
    let task = match manual.iter().all(|host| only_keeps_pair(host)) {
        true => {
            format!("copy etcd/ca.crt and apiserver-etcd-client.* from {hosts} to the API servers, and restart those")
        }
        false => format!("on {hosts}, {step}"),
    };
    let pause = Diagnostic::new(format!("the CA rotation waits until etcd's clients use {what}"))
        .details((!manual.is_empty()).then_some(task))
        .details(
            (!outsiders.is_empty())
                .then(|| format!("these need the same, from `etcdform certs issue`: {}", list(outsiders))),
        )
        .detail("so does any other client whose files came from that command")
        .details(can_be_called_off.then_some("`etcdform abort` calls the rotation off instead"))
        .hint("then run `etcdform certs rotate --ca --clients-reloaded`");
    draft.plan.ending = Ending::Paused(Box::new(pause));
    for state in draft.selected() {
        draft.foretell(Consequence::RestartsAfterPause { cluster: state.kind.name, purpose: "to drop the old CA" });
    }
    let is_restarted = |host: &&Host| {
        draft.hosts.get(&host.name).is_some_and(|facts| api_servers::is_restarted_by_etcdform(host, facts))
    };
    let hosts: Vec<String> = draft.given.spec.hosts.iter().filter(is_restarted).map(|host| host.name.clone()).collect();
    if !hosts.is_empty() {
        draft.foretell(Consequence::ApiServersRestartAfterPause { hosts });
    }
    draft.foretell(Consequence::OldCaEndsAfterPause);
    Ok(false)
}
