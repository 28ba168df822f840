//! What an interrupted restore or recovery leaves on the members' hosts, even before it has recorded itself.

use crate::host::rebuild::Rebuild;
use crate::host::record::{ClusterRecord, Latest};
use crate::observe::HostFacts;
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Repair};
use crate::site::{ClusterState, MemberState};

fn own_members<'s>(draft: &Draft<'_>, state: &'s ClusterState) -> Vec<&'s MemberState> {
    let is_own = |host: &String| draft.allows(host) && !draft.site.is_foreign(host);
    state.members.iter().filter(|member| is_own(&member.host.name)).collect()
}

/// The staged data is a whole database in plain text, even where the backup was encrypted.
pub(super) fn unstage(draft: &mut Draft<'_>, state: &ClusterState) {
    for member in own_members(draft, state) {
        let (host, storage) = (&member.host.name, member.storage());
        // On a host that etcdform has never worked on, a folder of that name is someone else's.
        let is_known = |facts: &&HostFacts| facts.record.is_some() || facts.has(&member.host.layout.releases_dir());
        let facts = draft.hosts.get(host).filter(is_known);
        if let Some(folder) = storage.staging_folders().find(|folder| facts.is_some_and(|facts| facts.has(folder))) {
            let why = format!("an interrupted run left {folder}");
            draft.queue(host, state.change(host, why, ClusterOp::Repair(Repair::Discard(storage))));
        }
    }
    draft.flush();
}

pub(super) fn forget(draft: &mut Draft<'_>, state: &ClusterState, begun: Option<&Rebuild>) {
    let name = state.kind.name;
    // One that has replaced its cluster is finished, but for the tasks of `apply`.
    let is_given_up = |latest: &Latest| {
        latest.ended.is_none() && (matches!(begun, Some(Rebuild::Restore(_))) || latest.cluster == state.lineage.id)
    };
    let clear = |record: &mut ClusterRecord| {
        record.rebuild = None;
        record.latest.retain(|job, latest| job != Latest::RESTORE || !is_given_up(latest));
        // So that a host which is away, and still has the restore in its record, cannot bring it back.
        record.superseded.extend(begun.and_then(Rebuild::new_cluster));
    };
    for member in own_members(draft, state) {
        draft.edit(&member.host.name, |files| {
            if files.facts.record.is_some() {
                files.amend_record("nothing is under way", |record| {
                    record.clusters.get_mut(name).into_iter().for_each(clear);
                });
            }
        });
    }
    draft.flush();
}
