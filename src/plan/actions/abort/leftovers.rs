//! What an interrupted restore or recovery leaves on the members' hosts, even before it has recorded itself.

use crate::host::rebuild::Rebuild;
use crate::host::record::{ClusterRecord, Latest};
use crate::observe::HostFacts;
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Repair};
use crate::site::ClusterState;
use crate::site::veto::Disputed;
use crate::spec::Host;

fn is_own(draft: &Draft<'_>, host: &str) -> bool {
    draft.allows(host) && !draft.site.is_foreign(host)
}

/// The staged data is a whole database in plain text, even where the backup was encrypted.
pub(super) fn unstage(draft: &mut Draft<'_>, state: &ClusterState) {
    for member in &state.members {
        let (host, storage) = (&member.host.name, member.storage());
        // On a host that etcdform has never worked on, a folder of that name is someone else's.
        let is_known = |facts: &&HostFacts| facts.record.is_some() || facts.has(&member.host.layout.releases_dir());
        let facts = draft.hosts.get(host).filter(is_known).filter(|_| is_own(draft, host));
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
    // So that a host which is away, and still has the restore in its record, cannot bring it back.
    let mut superseded = state.records.superseded.clone();
    superseded.extend(begun.and_then(Rebuild::new_cluster));
    let clear = |record: &mut ClusterRecord| {
        if record.rebuild.take().is_some() || begun.is_some() {
            record.superseded.extend(&superseded);
        }
        record.latest.retain(|job, latest| job != Latest::RESTORE || !is_given_up(latest));
    };
    let is_open = |host: &&Host| {
        is_own(draft, &host.name) && (host.is_member || !draft.site.is_disputed(&host.name, Disputed::Record))
    };
    let (members, clients) =
        draft.given.spec.hosts.iter().filter(is_open).partition::<Vec<_>, _>(|host| host.is_member);
    // Once the members have forgotten it, another run finds nothing to call off.
    for hosts in [clients, members] {
        for host in hosts {
            draft.edit(&host.name, |files| {
                if files.facts.record.is_some() {
                    files.amend_record("nothing is under way", |record| {
                        record.clusters.get_mut(name).into_iter().for_each(clear);
                    });
                }
            });
        }
        draft.flush();
    }
}
