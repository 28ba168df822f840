//! The guards that look at a plan as a whole. They run whichever tasks made it, so no tag or edit can skip them.

use std::collections::BTreeSet;

use super::actions::{check, clients};
use super::draft::Draft;
use super::effects::{Effects, Interruption, Loss, Membership, Stop};
use super::{Change, ClusterOp, Expectation, Op, Repair, Scope, TakeDown, cluster_api, distribution, soundness};
use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::etcd::settings as etcd_settings;
use crate::observe::HostFacts;
use crate::playbook::{Action, Bound, Instruction};
use crate::refusal::{Reason, Refusal};
use crate::runtime::Definition;
use crate::runtime::systemd::{Former, retirement_path};
use crate::site::{self, ClusterState, Lifecycle, Liveness, MemberState, settings};
use crate::spec::Deployment;
use crate::units::bytes;

pub(super) fn require_safe(draft: &Draft<'_>) -> Result<(), Refusal> {
    cluster_api::require_lasting(draft)?;
    let mut adopted = BTreeSet::new();
    for change in draft.plan.changes() {
        soundness::require_sound(draft, change)?;
        let (Some(kind), effects) = (change.cluster(), change.effects()) else { continue };
        let touches_process = effects.stops.is_some() || effects.starts.is_some() || effects.discards.is_some();
        if matches!(&change.op, Op::Cluster(_, op) if ends_former_unit(op)) {
            adopted.insert((kind.name, &change.host));
        }
        let observed = draft.given.facts.hosts.get(&change.host).filter(|_| touches_process && !only_pauses(&effects));
        let is_retired = |unit: &str| draft.hosts.get(&change.host).is_some_and(|own| own.has(&retirement_path(unit)));
        let is_adopted = |facts: &&HostFacts| {
            let ends = |former: Former| adopted.contains(&(kind.name, &change.host)) || is_retired(&former.unit);
            facts.service(kind).former.is_some_and(ends)
        };
        let observed = observed.filter(|facts| !is_adopted(facts));
        observed.and_then(|facts| site::run_by_something_else(&change.host, facts, kind)).map_or(Ok(()), Err)?;
        // Members that join would be lost again at the next start of any other.
        let joins = matches!(effects.changes_members, Some(Membership::Add { .. }));
        for member in draft.site.cluster(kind).iter().filter(|_| joins).flat_map(|state| &state.members) {
            next_start(draft, member).map_or(Ok(()), |next| require_no_hazard(member, &next))?;
            let facts = draft.given.facts.hosts.get(&member.host.name);
            let forced = facts.and_then(|facts| settings::forced_by_its_unit(member, facts));
            forced.map_or(Ok(()), |forced| Err(Reason::Mismatch.because(forced)))?;
        }
    }
    let live = draft.selected().into_iter().filter(|state| state.lifecycle == Lifecycle::Live);
    live.into_iter().try_for_each(|state| clients::require_not_outrun(draft, &state))
}

/// Whether it stops another tool's unit for good, if the member has one.
fn ends_former_unit(op: &ClusterOp) -> bool {
    match op {
        ClusterOp::Restart(restart) => restart.adopts,
        ClusterOp::Repair(Repair::Halt { .. }) | ClusterOp::TakeDown(TakeDown::Halt, Scope::OtherSide) => true,
        _ => false,
    }
}

/// Compacting, defragmenting and writing keys go through etcd's API, whatever runs it.
fn only_pauses(effects: &Effects) -> bool {
    matches!(effects.stops, Some(Stop::Member { how: Interruption::Pause, .. }))
        || matches!(effects.discards, Some(Loss::History | Loss::Values))
}

/// Refuses any action that would write on a host whose member etcdform may only look at.
fn require_changeable(draft: &Draft<'_>, action: Action) -> Result<(), Refusal> {
    if matches!(action, Action::Defrag | Action::RestoreKeys | Action::Abort)
        || action == Action::CreateBackup && draft.given.request.out.is_some()
    {
        return Ok(());
    }
    distribution::require_none(draft, action)?;
    let selected = draft.selected();
    let refusal = selected.iter().flat_map(|state| &state.members).find_map(|member| member.why_look_only().cloned());
    let as_named = (draft.given.spec.deployment == Some(Deployment::Docker)).then(|| {
        Reason::Mismatch
            .refuse("etcd_deployment_type is docker, and etcdform only looks at such members")
            .hint("set it to host, and `etcdform apply` runs them as systemd units")
    });
    match (refusal.or(as_named), action) {
        (Some(refusal), Action::CreateBackup) => Err(refusal.hint("save the backup on this machine with --out FILE")),
        (refusal, _) => refusal.map_or(Ok(()), Err),
    }
}

/// For a step as it is added, since a later task may mend what this start would still meet.
pub(super) fn require_safe_now(draft: &Draft<'_>, change: &Change) -> Result<(), Refusal> {
    let state =
        change.cluster().and_then(|kind| draft.site.cluster(kind)).filter(|_| change.effects().starts.is_some());
    let Some(member) = state.and_then(|state| state.member(&change.host)) else { return Ok(()) };
    let observed = draft.observed.cluster(member.kind).and_then(|state| state.member(&change.host));
    let seen = observed.zip(draft.given.facts.hosts.get(&change.host));
    if let Some(stranger) = seen.and_then(|(member, facts)| diagnose::stranger(member, facts)) {
        return Err(Reason::UnfitHost.because(stranger));
    }
    if matches!(change.effects().stops, Some(Stop::Member { how: Interruption::Restart, .. })) {
        require_usable_files(draft, member)?;
    }
    let Some(next) = next_start(draft, member) else { return Ok(()) };
    require_no_hazard(member, &next)?;
    require_room_in_quota(draft, member, etcd_settings::quota(&next.settings))
}

fn next_start(draft: &Draft<'_>, member: &MemberState) -> Option<Definition> {
    let facts = draft.hosts.get(&member.host.name).filter(|facts| facts.defines(member.kind))?;
    Some(facts.definition(member.kind))
}

fn require_no_hazard(member: &MemberState, next: &Definition) -> Result<(), Refusal> {
    settings::hazard(member, next).map_or(Ok(()), |hazard| Err(Reason::Mismatch.because(hazard)))
}

pub(super) fn require_usable_files(draft: &Draft<'_>, member: &MemberState) -> Result<(), Refusal> {
    let (spec, now) = (draft.given.spec, draft.given.facts.now);
    let Some(fault) = diagnose::unusable_files(spec, &draft.site, &draft.hosts, member, now) else {
        return Ok(());
    };
    let outcome = format!("{} on {} would not come back from a restart", member.kind.name, member.host.name);
    Err(Reason::Certificates.because(fault.detail(outcome)))
}

/// One member with too low a quota raises the alarm that stops the writes of all.
fn require_room_in_quota(draft: &Draft<'_>, member: &MemberState, quota: u64) -> Result<(), Refusal> {
    let Some(before) = draft.observed.cluster(member.kind) else { return Ok(()) };
    let restored = draft.given.facts.disaster.snapshot.as_ref().map(|offered| offered.size);
    // With every member down, only the files can tell.
    let on_disk = || {
        let databases = before.members.iter().filter(|other| other.is_established()).filter_map(|other| {
            Some(draft.given.facts.hosts.get(&other.host.name)?.files.get(&other.storage().database())?.size)
        });
        databases.min()
    };
    let Some(size) = restored.or(before.health.db_size()).or_else(on_disk) else { return Ok(()) };
    // A stopped member's quota is only that of its next start, so it counts only while none runs.
    let runs = |other: &&MemberState| other.liveness != Liveness::Down;
    let least = |only_running: bool| {
        before.members.iter().filter(|other| !only_running || runs(other)).filter_map(|other| other.quota).min()
    };
    let in_force = least(true).or_else(|| least(false)).filter(|_| restored.is_none());
    if quota >= size.saturating_add(size / 20) || in_force.is_some_and(|in_force| quota >= in_force) {
        return Ok(());
    }
    let (cluster, variable) = (member.kind.name, format!("{}quota_backend_bytes", member.kind.variable_prefix));
    let way_out = if restored.is_some() { "" } else { ", or first shrink the database with `etcdform defrag`" };
    Err(Reason::Unhealthy
        .refuse(format!("a quota of {} would make {cluster} refuse every write", bytes(quota)))
        .detail(format!("{} would start with that quota, and the database takes {}", member.host.name, bytes(size)))
        .hint(format!("raise {variable}{way_out}")))
}

/// Refuses unfit hosts for a playbook that sets members up, even if its own check was left out.
pub(super) fn before_task(draft: &mut Draft<'_>, task: &Bound) -> Result<(), Refusal> {
    if let Instruction::Action(action) = task.work {
        require_changeable(draft, action)?;
    }
    if matches!(task.work, Instruction::Action(Action::RotateCa)) {
        cluster_api::require_may_rotate_ca(draft)?;
    }
    // A disaster does not wait for a tidy inventory.
    if matches!(task.work, Instruction::Action(Action::CheckHosts | Action::Configure))
        && !task.is_finishing
        && let Some(fault) = draft.given.spec.kubespray_faults.first()
    {
        return Err(Reason::Usage.because(fault.clone()));
    }
    let sets_up = [Action::Configure, Action::Bootstrap, Action::Join, Action::Roll, Action::StartStopped];
    let prepares = [Action::CheckHosts, Action::CreateUsers, Action::InstallRelease, Action::IssueCertificates];
    if matches!(task.work, Instruction::Action(action) if sets_up.contains(&action) || prepares.contains(&action)) {
        draft.selected().iter().try_for_each(ClusterState::require_may_bootstrap)?;
    }
    match task.work {
        Instruction::Action(action) if sets_up.contains(&action) => check::require_fit(draft),
        _ => Ok(()),
    }
}

/// Says what each cluster must be like for the run to succeed.
pub(super) fn expect(draft: &mut Draft<'_>, tasks: &[Bound]) {
    let actions =
        tasks.iter().filter_map(|task| if let Instruction::Action(action) = task.work { Some(action) } else { None });
    let actions: Vec<Action> = actions.collect();
    let holds = |wanted: &[Action]| actions.iter().any(|action| wanted.contains(action));
    let request = draft.given.request;
    let is_within_limit =
        |host: &String| tasks.iter().any(|task| task.hosts.as_ref().is_none_or(|hosts| hosts.contains(host)));
    soundness::report(draft, holds(&[Action::Roll, Action::StartStopped, Action::Restart]));
    let selected = draft.selected();
    let is_excused = holds(&[Action::Reset]) || actions.iter().all(|action| *action == Action::CreateBackup);
    // Tasks that only write files do not refuse a cluster that is gone, but they have not mended it either.
    for state in selected.iter().filter(|_| !is_excused) {
        if let Lifecycle::Blocked(refusal) = &state.lifecycle {
            draft.leave_undone(*refusal.diagnostic.clone());
        }
    }
    for state in draft.site.clusters.clone() {
        let observed = draft.observed.cluster(state.kind).filter(|before| before.lifecycle == Lifecycle::Live);
        let was_writable = observed.is_some_and(|before| before.has_member_list && before.health.alarms().is_empty());
        let (name, quorum) = (state.kind.name, state.quorum());
        let is_concerned = state.lifecycle == Lifecycle::Live && selected.iter().any(|other| other.kind == state.kind);
        let must_serve = match () {
            () if !is_concerned || holds(&[Action::Reset]) => false,
            // A backup is worth the most when the cluster is sick, and a site's own tasks may be there to mend it.
            () if actions.iter().all(|action| *action == Action::CreateBackup) => was_writable && actions.is_empty(),
            // Members are stopped for maintenance, and started again, one at a time.
            () => quorum.holds() || !holds(&[Action::StopMember, Action::StartMember]),
        };
        let is_due = |member: &&MemberState| {
            let host = &member.host.name;
            let runs = member.liveness == Liveness::Serving
                || member.liveness == Liveness::Silent
                    && member.is_established()
                    && member.last_words.as_ref().is_none_or(|words| !words.blames_data())
                    && holds(&[Action::Roll, Action::StartStopped]);
            runs && member.votes
                && is_within_limit(host)
                && request.subject.as_ref().is_none_or(|subject| subject == host)
        };
        let expectation = Expectation {
            cluster: state.reference(None),
            members: observed
                .and_then(|before| Some(before.health.member_list()?.iter().map(|peer| peer.id).collect())),
            alarms: observed.filter(|before| before.has_member_list).map(|before| before.health.alarms()),
            serving: must_serve
                .then(|| state.members.iter().filter(is_due).map(|member| member.host.name.clone()).collect()),
        };
        if must_serve && !quorum.holds() {
            let problem = Diagnostic::new(format!("{name} has no quorum")).detail(quorum.summary());
            draft.leave_undone(state.minding_holds(problem.hint("see `etcdform status`")));
        }
        for alarm in state.health.alarms().iter().filter(|_| is_concerned && !holds(&[Action::Reset])) {
            if !draft.plan.ends_alarm(state.kind, alarm) {
                draft.warn(diagnose::alarm(name, alarm));
            }
        }
        draft.plan.expectations.push(expectation);
    }
}
