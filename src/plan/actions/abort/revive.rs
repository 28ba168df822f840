//! Starts the members that a restore or a recovery has stopped.

use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::Code;
use crate::host::edit::Edit;
use crate::plan::ClusterOp;
use crate::plan::actions::configure;
use crate::plan::actions::roll::{self, PendingRestart};
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::refusal::Refusal;
use crate::site::{ClusterState, Disk, Lifecycle, Liveness, MemberState};

/// Without `is_begun`, only on hosts that were away while it was called off.
pub(super) fn members(draft: &mut Draft<'_>, state: &ClusterState, is_begun: bool) -> Result<(), Refusal> {
    let has_missed_it = |member: &MemberState| {
        let record = draft.hosts.get(&member.host.name).and_then(|facts| facts.record.as_ref());
        record.and_then(|record| record.clusters.get(state.kind.name)).is_some_and(|own| own.rebuild.is_some())
    };
    let concerned: Vec<&MemberState> =
        state.members.iter().filter(|member| is_begun || has_missed_it(member)).collect();
    if concerned.is_empty() {
        return Ok(());
    }
    let mut stopped = Vec::new();
    for member in concerned.into_iter().filter(|member| member.disk != Disk::Unknown && !member.held) {
        let (name, host) = (state.kind.name, &member.host.name);
        match &member.problem {
            Some(problem) if !is_only_stopped(problem) => match (member.disk, member.liveness) {
                (Disk::Current, Liveness::Down) => draft.leave_undone(*problem.diagnostic.clone()),
                _ => draft.warn(*problem.diagnostic.clone()),
            },
            _ if member.disk == Disk::Current => {
                draft.edit(host, |files| let_run(files, member));
                let keeps_dying = draft.host(host)?.service(state.kind).crashing;
                stopped.extend((member.liveness == Liveness::Down && !keeps_dying).then_some(member));
            }
            _ if can_serve(state) => {
                let note = Diagnostic::new(format!("{host} has no data of {name}, and stays stopped"));
                draft.note(note.hint("`etcdform apply` joins it"));
            }
            _ => {}
        }
    }
    draft.flush();
    const WHY: &str = "it was stopped for what is called off";
    if can_serve(state) {
        let turn = |member: &MemberState| PendingRestart { member: member.clone(), why: WHY.into(), files: None };
        return roll::roll(draft, state, stopped.into_iter().map(turn).collect());
    }
    for member in stopped {
        draft.edit(&member.host.name, |files| configure::protect(files, member));
        draft.queue(&member.host.name, state.change(&member.host.name, WHY, ClusterOp::Start));
    }
    draft.flush();
    let warning = Diagnostic::new(format!("{} does not serve, as too few of its members can", state.kind.name));
    draft.warn(warning.hint("`etcdform status` shows the ways on"));
    Ok(())
}

/// Another tool's member cannot be understood while it is stopped, but can be started as it was.
fn is_only_stopped(problem: &Refusal) -> bool {
    problem.diagnostic.diagnosis.as_ref().is_some_and(|diagnosis| diagnosis.code == Code::MemberStopped)
}

/// Whether starting the members makes a quorum.
fn can_serve(state: &ClusterState) -> bool {
    let is_able = |member: &&MemberState| {
        let is_sound = member.last_words.is_none() && member.problem.as_ref().is_none_or(is_only_stopped);
        member.is_established() && !member.held && is_sound
    };
    let has_majority = state.members.iter().filter(is_able).count() * 2 > state.known_voters();
    state.lifecycle == Lifecycle::Live && (state.has_member_list || has_majority && !state.has_moved())
}

/// Undoes `lost::keep_down`.
fn let_run(files: &mut Files<'_>, member: &MemberState) {
    const WHY: &str = "it runs the member again";
    let runtime = files.facts.systemd(member.kind);
    match runtime.other_unit().zip(runtime.retirement()).filter(|_| !files.facts.has_own_definition(member.kind)) {
        Some((unit, retirement)) if files.facts.has(&retirement.path) => {
            files.push(Edit::Enable(unit.clone()), WHY);
            files.delete(&retirement.path, WHY);
        }
        Some(_) => {}
        None if files.facts.defines(member.kind) => files.set_enabled(member.kind, true),
        None => {}
    }
}
