//! The members that a 3.5 database lists as removed. No call of etcd's shows them, and 3.6 shuts each of them out.

use std::collections::BTreeMap;

use futures::future::join_all;

use super::{DataFiles, Facts, Fleet};
use crate::etcd::Id;
use crate::host::paths::Storage;
use crate::spec::{Cluster, Member, Spec};
use crate::version::Version;

/// By cluster name and host, those of them that are still members.
pub type Removed = BTreeMap<(&'static str, String), Vec<Id>>;

pub async fn observe(fleet: &Fleet, spec: &Spec, facts: &Facts) -> Removed {
    let read = async |(cluster, member): (&Cluster, &Member)| {
        let report = facts.clusters.get(cluster.name())?.on(&member.host)?.report().filter(|own| own.serving)?;
        report.status.version.filter(|version| version.series() == Version::v3(5, 0))?;
        let (peers, storage) = (report.members.as_ref()?, Storage::of(member));
        let live = async || {
            let files = DataFiles { fleet, host: &member.host, storage: &storage };
            let mut listed = fleet.in_time(files.removed_members()).await.ok()??;
            listed.retain(|id| peers.iter().any(|peer| peer.id == *id));
            Some(listed).filter(|listed| !listed.is_empty())
        };
        // The member may reuse a page between two reads of it, so the same must be seen twice.
        let listed = live().await?;
        (live().await? == listed).then(|| ((cluster.name(), member.host.clone()), listed))
    };
    let members = spec.clusters.iter().flat_map(|cluster| cluster.members.iter().map(move |member| (cluster, member)));
    join_all(members.map(read)).await.into_iter().flatten().collect()
}
