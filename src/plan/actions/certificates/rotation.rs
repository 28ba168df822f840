//! `certs rotate --ca`: bridge the two CAs, move every leaf, then drop the old CA.
//!
//! With the old key at hand the bridge is a cross-certificate, which clients accept without a restart.
//! Without it, every member and client must first be made to trust both.

use super::course::Course;
use super::leaves::Renewal;
use super::{check_served, copies, install, require_managed};
use crate::diagnostic::Diagnostic;
use crate::host::record::{Operation, RotationStage};
use crate::plan::actions::roll::{self, Turn};
use crate::plan::actions::{clients, configure};
use crate::plan::draft::Draft;
use crate::plan::survey::{Pulse, Survey, View};
use crate::plan::{Ending, Given, Reason, Refusal};
use crate::spec::{Host, KINDS};
use crate::units::list;

pub fn rotate_ca(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    require_ready(draft)?;
    let mut course = match draft.survey.operation.clone() {
        Some(Operation::RotateCa(rotation)) => Course::resume(draft, &rotation)?,
        _ if was_finished_by_this_run(draft) => return clients::reload(draft),
        _ => Course::begin(draft)?,
    };
    let resumed_at = course.stage();
    // Word that clients have reloaded answers one pause, and cannot also cover files that are written after it.
    let vouched = draft.given.request.clients_reloaded;
    let vouched_for_leaves = vouched && resumed_at != RotationStage::AwaitingTrust;
    if resumed_at < RotationStage::Dropping {
        copies::require_no_unknown_links(draft)?;
    }
    course.record(draft, resumed_at);

    if resumed_at < RotationStage::Reissuing {
        if !course.is_bridged() {
            if vouched && resumed_at == RotationStage::Trusting && !without_reload_command(draft).is_empty() {
                let message =
                    "the old CA cannot vouch for the new one, so running clients will be shut out until they restart";
                draft.warn(Diagnostic::new(message).hint("without --clients-reloaded, the rotation pauses for that"));
            }
            install(draft, &course.spreading_trust(), Renewal::Postponed)?;
            restart_for_trust(draft, "to trust both CAs")?;
            course.record(draft, RotationStage::AwaitingTrust);
            let step = "restart every program that talks to etcd, kube-apiserver included";
            if !clients_follow(draft, vouched, "the new ca.pem, which holds both CAs", step)? {
                return Ok(());
            }
        }
        course.record(draft, RotationStage::Reissuing);
    }
    if course.stage() == RotationStage::Reissuing {
        let trust = course.reissuing();
        install(draft, &trust, Renewal::NewKeys)?;
        check_served(draft, &trust)?;
        let step = "restart or reload every program that talks to etcd; kube-apiserver rereads them by itself";
        if !clients_follow(draft, vouched_for_leaves, "their new certificate and key", step)? {
            return Ok(());
        }
        course.record(draft, RotationStage::Dropping);
    }
    install(draft, &course.trusting_new(), Renewal::NewKeys)?;
    restart_for_trust(draft, "to drop the old CA")?;
    clients::reload(draft)?;
    course.advise(draft);
    course.finish(draft);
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
    let views = draft.live_clusters()?;
    views.iter().try_for_each(|view| require_no_hold_in_the_way(draft, view))?;
    // A member that etcdform does not restart would go on trusting only the old CA.
    for (host, kind) in draft.hosts.iter().flat_map(|host| KINDS.iter().map(move |kind| (host, kind))) {
        let seat = views.iter().find(|view| view.kind == kind).and_then(|view| view.seat(host.0));
        if host
            .1
            .service(kind)
            .process
            .is_some_and(|process| process.started_with.is_none() || seat.is_none_or(|seat| !seat.is_established()))
        {
            return Err(Reason::Unfinished
                .refuse(format!("{} runs on {} outside etcdform's care", kind.name, host.0))
                .hint("have the inventory manage it, and run `etcdform apply` first"));
        }
    }
    match views.iter().flat_map(|view| view.strays.iter().map(move |stray| (view, stray))).next() {
        Some((view, stray)) => Err(Reason::Unfinished
            .refuse(format!("{} is a member of {} but is not in the inventory", stray.label(), view.kind.name))
            .hint("add it, or run `etcdform apply --prune`")),
        None => Ok(()),
    }
}

/// A held member takes up the new files when it starts. It must really be down, and the rest able to restart without it.
fn require_no_hold_in_the_way(draft: &Draft<'_>, view: &View) -> Result<(), Refusal> {
    let no_slack = view.quorum().slack() == 0 && !draft.given.request.allow_downtime;
    match view.seats.iter().find(|seat| seat.held && (no_slack || seat.pulse != Pulse::Down)) {
        Some(seat) => Err(Reason::Quorum
            .refuse(format!("rotating the CA restarts {}, and {} is held down", view.kind.name, seat.host.name))
            .hint(format!("run `etcdform member start {}` first", seat.host.name))),
        None => Ok(()),
    }
}

/// After a lost link the run plans again, and must not begin a second rotation.
fn was_finished_by_this_run(draft: &Draft<'_>) -> bool {
    let Given { spec, baseline, seed, .. } = draft.given;
    let before = Survey::new(spec, baseline, &seed.nonce, false);
    matches!(before.operation, Some(Operation::RotateCa(_))) || before.retired_cas != draft.survey.retired_cas
}

fn restart_for_trust(draft: &mut Draft<'_>, why: &str) -> Result<(), Refusal> {
    for view in draft.live_clusters()? {
        let mut seats = roll::candidates(draft, &view);
        seats.retain(|seat| {
            draft.hosts.get(&seat.host.name).is_some_and(|facts| {
                facts.service(view.kind).process.is_none() || configure::trusts_outdated_ca(seat, facts)
            })
        });
        roll::roll(
            draft,
            &view,
            seats.into_iter().map(|seat| Turn { seat, why: why.to_owned(), files: None }).collect(),
        )?;
    }
    Ok(())
}

fn without_reload_command<'a>(draft: &Draft<'a>) -> Vec<&'a Host> {
    draft.given.spec.hosts.iter().filter(|host| host.is_client && host.client_reload_command.is_none()).collect()
}

/// Reloads the clients that have a command for it. Returns false, and pauses, if a person must see to the rest.
fn clients_follow(draft: &mut Draft<'_>, vouched: bool, what: &str, step: &str) -> Result<bool, Refusal> {
    clients::reload(draft)?;
    let manual = without_reload_command(draft);
    if manual.is_empty() || vouched {
        return Ok(true);
    }
    let pause = Diagnostic::new(format!("the CA rotation waits until etcd's clients use {what}"))
        .detail(format!("on {}, {step}", list(manual.iter().map(|host| &host.name))))
        .detail("give the same to every client whose files came from `etcdform certs issue`")
        .hint("then run `etcdform certs rotate --ca --clients-reloaded`");
    draft.plan.ending = Ending::Paused(Box::new(pause));
    Ok(false)
}
