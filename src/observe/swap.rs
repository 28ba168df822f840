//! How far an unfinished restore or recovery has got with each member's data.

use futures::future::join_all;

use super::{DataFiles, Facts, Fleet, HOST_DEADLINE};
use crate::host::paths::Storage;
use crate::host::rebuild::Rebuild;
use crate::host::wal::{self, Owner};
use crate::runtime::staging::read_set_aside;
use crate::spec::{Member, Spec};

#[derive(Clone, Copy, Debug, Default)]
pub struct Swap {
    /// The member whose data it has set aside here.
    pub set_aside: Option<Owner>,
    /// The restored data that is here holds an entry from a leader, and so perhaps a client's write.
    pub has_had_leader: bool,
}

pub(super) async fn observe(fleet: &Fleet, spec: &Spec, facts: &mut Facts) {
    for cluster in &spec.clusters {
        let kind = cluster.kind;
        let records =
            spec.members().filter_map(|host| facts.hosts.get(&host.name)?.record.as_ref()?.clusters.get(kind.name));
        let begun = records.filter_map(|record| record.rebuild.as_ref()).max_by_key(|begun| begun.precedence());
        let Some(begun) = begun else { continue };
        let on_host = async |member: &Member| {
            let owner = facts.hosts.get(&member.host)?.trace(kind).data.owner();
            Some((member.host.clone(), read(fleet, member, begun, owner).await?))
        };
        for (host, swap) in join_all(cluster.members.iter().map(on_host)).await.into_iter().flatten() {
            facts.update_service(&host, kind, |service| service.swap = Some(swap));
        }
    }
}

async fn read(fleet: &Fleet, member: &Member, begun: &Rebuild, owner: Option<Owner>) -> Option<Swap> {
    let (host, storage, mark) = (&member.host, &Storage::of(member), &begun.undo().mark);
    let mut swap = Swap::default();
    if !mark.is_empty() {
        let head = fleet.run(host, &read_set_aside(storage, mark), HOST_DEADLINE).await.ok()?;
        swap.set_aside = if head.is_empty() { None } else { Some(wal::owner(&head)?) };
    }
    if owner.is_some_and(|owner| Some(owner.cluster) == begun.new_cluster()) {
        // All that a restore writes is of the first term, and an election begins a later one.
        swap.has_had_leader = DataFiles { fleet, host, storage }.log().await.ok()?.last().term > 1;
    }
    Some(swap)
}
