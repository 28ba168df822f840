//! A lock says who holds something now, so a snapshot's are out of date. Clients keep the ones that they have instead.

use std::collections::BTreeSet;

use crate::diagnostic::Diagnostic;
use crate::host::paths::Storage;
use crate::host::rebuild::Restoration;
use crate::host::wal::restored::Opening;
use crate::keyspace::{shortened, shown};
use crate::observe::Offered;
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, Consequence, Repair};
use crate::site::{ClusterState, Disk, Lifecycle};
use crate::units::list;

pub(super) fn opening(restoration: &Restoration, offered: &Offered) -> Opening {
    Opening {
        index: restoration.moves_index.then_some(restoration.revision.unsigned_abs()),
        revoked: if restoration.ends_leases { offered.contents.short_leases.clone() } else { Default::default() },
    }
}

/// The hosts and data of the members that know who holds the locks now. Only one cluster that serves does.
pub(super) fn holders(state: &ClusterState, restoration: &Restoration) -> Vec<(String, Storage)> {
    let is_replaced = state.lineage.id != restoration.bootstrap.cluster_id();
    let is_known =
        state.has_member_list && state.split.is_none() && !matches!(state.lifecycle, Lifecycle::Bootstrapping(_));
    if !restoration.ends_leases || !is_replaced || !is_known {
        return Vec::new();
    }
    let members = state.members.iter().filter(|member| member.disk == Disk::Current);
    members.map(|member| (member.host.name.clone(), member.storage())).collect()
}

/// Patroni lets a replica take the lock only if these keys say that it has kept up, and a snapshot's would let any.
/// Nothing but their names tells them from other keys.
pub(super) fn companions(offered: &Offered) -> Vec<Vec<u8>> {
    const NAMES: [&str; 5] = ["status", "optime/leader", "sync", "history", "failsafe"];
    let members =
        offered.contents.locks.iter().filter_map(|key| std::str::from_utf8(key).ok()?.rsplit_once("/members/"));
    let scopes: BTreeSet<&str> = members.map(|(scope, _)| scope).collect();
    let has_leader = |scope: &&str| offered.contents.locks.contains(format!("{scope}/leader").as_bytes());
    scopes
        .into_iter()
        .filter(has_leader)
        .flat_map(|scope| NAMES.map(|name| format!("{scope}/{name}").into_bytes()))
        .collect()
}

pub(super) fn foretell(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    offered: &Offered,
    restoration: &Restoration,
    keeps_present: bool,
) {
    let (cluster, locks) = (state.kind.name, &offered.contents.locks);
    if locks.is_empty() {
        return;
    }
    let companions = if keeps_present { companions(offered) } else { Vec::new() };
    if !companions.is_empty() {
        let note = Diagnostic::new("the keys by which Patroni judges its replicas keep their present values");
        draft.note(note.detail(list(companions.iter().map(|key| shortened(&shown(key))))));
    }
    let keys = list(locks.iter().map(|key| shortened(&shown(key))));
    draft.foretell(if restoration.ends_leases {
        Consequence::LocksLeftOut { cluster, keys, keeps_present }
    } else {
        Consequence::LocksHandedBack { cluster, keys }
    });
}

/// As a step of its own on the cluster that is being replaced, if there is a member to read the locks from.
pub(super) fn queue(draft: &mut Draft<'_>, state: &ClusterState, reader: Option<&String>, why: &str, repair: Repair) {
    let Some((host, replaced)) = reader.zip(draft.observed.cluster(state.kind)) else { return };
    let change = replaced.change(host, why, ClusterOp::Repair(repair));
    draft.queue(host, change);
    draft.flush();
}
