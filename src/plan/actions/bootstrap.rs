//! Starts the initial members of a new cluster, all at once.

use super::{configure, ports, record};
use crate::plan::ClusterOp;
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::site::{Disk, Lifecycle, Liveness, MemberState};

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let mut clusters = draft.clusters()?;
    clusters.retain(|state| state.lifecycle != Lifecycle::Live);
    ports::check(draft, &clusters);
    for state in &clusters {
        let Lifecycle::Bootstrapping(bootstrap) = &state.lifecycle else { continue };
        let mut initial_members: Vec<&MemberState> = Vec::new();
        for initial_member in &bootstrap.initial_members {
            let member = state
                .member(&initial_member.host)
                .filter(|member| member.addresses.peer_url == initial_member.peer_url || member.disk == Disk::Unknown);
            // etcd looks itself up in the initial members by name, and would take another member's ID.
            let is_renamed =
                member.is_some_and(|member| member.disk == Disk::Blank && member.name != initial_member.name);
            initial_members.push(member.filter(|_| !is_renamed).ok_or_else(|| {
                Reason::Unfinished
                    .refuse(format!(
                        "the bootstrap of {} was begun with {} at {}",
                        state.kind.name, initial_member.host, initial_member.peer_url
                    ))
                    .details(is_renamed.then(|| format!("its member was named {}", initial_member.name)))
                    .hint("put it back in the inventory as it was and apply; or start over with `etcdform reset`")
            })?);
        }
        draft.require_hosts(
            initial_members.iter().map(|member| &member.host),
            &format!("bootstrapping {}", state.kind.name),
        )?;
        for member in initial_members {
            let blank = member.disk != Disk::Current;
            if blank || member.liveness == Liveness::Down {
                configure::require_configured(draft, state, member)?;
            }
            let why = format!("as {}, with etcd {} at {}", member.name, member.version, member.addresses.peer_url);
            let op = ClusterOp::Bootstrap { launch: member.launch(), bootstrap: bootstrap.clone(), blank };
            draft.queue(&format!("{} {}", state.kind.name, member.host.name), state.change(&member.host.name, why, op));
            draft.update_member(member, MemberState::become_voter);
        }
        draft.update_cluster(state, |state| state.lifecycle = Lifecycle::Live);
    }
    if !clusters.is_empty() {
        // At once, since a bootstrap that still looks unfinished would let blank initial members start afresh.
        draft.flush();
        record::everywhere(draft);
    }
    Ok(())
}
