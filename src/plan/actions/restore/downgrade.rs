//! A snapshot from the middle of a downgrade brings that along, and it would hold the cluster's version down for good.

use crate::etcd::Id;
use crate::host::rebuild::Restoration;
use crate::host::record::InitialMember;
use crate::observe::Offered;
use crate::plan::draft::Draft;
use crate::plan::{Change, ClusterOp, ClusterRef, Op, VersionOp};
use crate::site::ClusterState;

/// Comes before the restore leaves the records, so that a run which finishes an interrupted one does it too.
pub(super) fn end(draft: &mut Draft<'_>, state: &ClusterState, restoration: &Restoration, offered: &Offered) {
    let bootstrap = &restoration.bootstrap;
    let Some((to, first)) = offered.contents.downgrading_to.zip(bootstrap.initial_members.first()) else { return };
    let place =
        |member: &InitialMember| (Id::of_initial_member(&member.peer_url, &bootstrap.token), member.host.clone());
    let hosts = bootstrap.initial_members.iter().map(place).collect();
    let cluster = ClusterRef { hosts, ..state.reference(Some(&first.host)) };
    let why = format!("the snapshot was taken during a downgrade to {}, which ends", to.short());
    let op = Op::Cluster(cluster, Box::new(ClusterOp::Version(VersionOp::Settle(restoration.version.series()))));
    draft.queue(&first.host, Change { host: first.host.clone(), why, op });
    draft.flush();
}
