//! Ends the alarms whose cause is gone. etcd never ends one by itself.

use super::defrag::quota_in_force;
use crate::etcd::{CORRUPT, LARGEST_WRITE, NO_SPACE};
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Repair};
use crate::site::{Agreement, ClusterState, Liveness};

pub(super) fn end_no_space_if_there_is_room(draft: &mut Draft<'_>, state: &ClusterState) {
    let quota = state.members.iter().map(|member| quota_in_force(draft, member)).min().unwrap_or(0);
    if state.health.alarms().contains(NO_SPACE) && state.db_size() <= quota.saturating_sub(LARGEST_WRITE) {
        end(draft, state, "the NOSPACE alarm, since the quota leaves room", Repair::Disarm { quota });
    }
}

pub(super) fn end_corrupt_if_they_agree(draft: &mut Draft<'_>, state: &ClusterState) {
    let is_whole = state.quorum().down().is_empty();
    if state.health.alarms().contains(CORRUPT) && is_whole && state.agreement() == Agreement::Unanimous {
        end(draft, state, "the CORRUPT alarm, since the members agree", Repair::DisarmCorrupt);
    }
}

fn end(draft: &mut Draft<'_>, state: &ClusterState, why: &str, disarm: Repair) {
    let serving = state.members.iter().filter(|member| member.liveness == Liveness::Serving);
    let mut hosts = state.leader().into_iter().chain(serving.map(|member| member.host.name.clone()));
    if let Some(host) = hosts.find(|host| draft.allows(host)) {
        draft.flush();
        draft.queue(state.kind.name, state.change(&host, why, ClusterOp::Repair(disarm)));
        draft.flush();
    }
}
