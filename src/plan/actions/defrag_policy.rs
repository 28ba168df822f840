//! The timer with which the members defragment themselves in turn.

use super::timers::{self, Rendered};
use crate::diagnostic::Diagnostic;
use crate::plan::draft::Draft;
use crate::refusal::Refusal;
use crate::runtime::systemd::job::{Purpose, ScheduledJob};
use crate::site::Lifecycle;
use crate::spec::DefragPolicy;

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    for state in draft.selected().iter().filter(|state| state.lifecycle == Lifecycle::Live) {
        let Some(DefragPolicy { schedule, threshold }) = &state.spec.defrag_policy else {
            timers::remove_everywhere(draft, state, Purpose::Defrag);
            continue;
        };
        if state.members.len() < 3 {
            let message =
                format!("{} cannot spare a member, so its defrag timer will skip every tick", state.kind.name);
            draft.warn(Diagnostic::new(message).hint("run `etcdform defrag --allow-downtime` at a quiet time"));
        }
        let job = ScheduledJob::new(Purpose::Defrag, state.kind);
        for member in draft.reachable_members(state).iter().filter(|member| member.is_established()) {
            if let Some(lack) = timers::lacks_etcdctl(member, draft.host(&member.host.name)?, Purpose::Defrag) {
                draft.leave_undone(lack);
                continue;
            }
            let own = vec![("threshold", threshold.to_string()), ("data_dir", member.spec.data_dir.clone())];
            let rendered = Rendered::new(draft, member, &job, schedule, own, &[])?;
            draft.edit(&member.host.name, |files| rendered.write(files, |_| {}));
        }
    }
    Ok(())
}
