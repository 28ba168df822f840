//! Refuses what Cluster API would undo or be hurt by, where it owns the cluster. Backups and repairs go ahead.

use super::draft::{Draft, Rebuilding};
use super::effects::Membership;
use super::{Change, Op};
use crate::etcd::settings::FORCE_NEW_CLUSTER;
use crate::host::record::Operation;
use crate::refusal::{Reason, Refusal};
use crate::site::{MemberState, cluster_api};

fn refuse_if_owned(draft: &Draft<'_>, harm: &str, hint: &str) -> Result<(), Refusal> {
    let Some(sign) = cluster_api::sign(&draft.observed, draft.given.facts) else { return Ok(()) };
    Err(Reason::ClusterApisJob.refuse(format!("Cluster API owns this cluster, and {harm}")).detail(sign).hint(hint))
}

/// A rotation that was begun is better finished.
pub(super) fn require_may_rotate_ca(draft: &Draft<'_>) -> Result<(), Refusal> {
    if draft.observed.is_rotating_ca() || draft.baseline().is_rotating_ca() {
        return Ok(());
    }
    refuse_if_owned(
        draft,
        "a new CA would shut its controller out of etcd",
        "the CA is in the management cluster's Secret CLUSTER-etcd; `etcdform certs rotate` renews the rest",
    )
}

pub(super) fn require_lasting(draft: &Draft<'_>) -> Result<(), Refusal> {
    // A restore may need a higher quota, and a change of version that was begun is better finished.
    let is_excused =
        draft.rebuild != Rebuilding::None || matches!(draft.observed.operation, Some(Operation::ChangeVersion(_)));
    let mut members = draft.observed.clusters.iter().flat_map(|state| &state.members);
    if !is_excused && members.any(|member| is_redefined(draft, member)) {
        refuse_if_owned(
            draft,
            "its next rollout would undo a change to etcd's version or settings",
            "make the change under clusterConfiguration.etcd.local in the KubeadmControlPlane, and not in the inventory",
        )?;
    }
    for change in draft.plan.changes() {
        if matches!(&change.op, Op::RestartApiServer(restart) if restart.edit.is_some()) {
            refuse_if_owned(
                draft,
                "its next rollout would undo a change to the API servers' endpoints",
                "leave each API server with the member beside it, and do not set etcd_manage_apiserver_endpoints",
            )?;
        }
        if removes_for_good(draft, change) {
            refuse_if_owned(
                draft,
                &format!("it would take the machine of {} for broken without its member", change.host),
                "delete the Machine in the management cluster; if it is a new one, add it to the inventory",
            )?;
        }
    }
    Ok(())
}

/// Whether the plan gives it another image or other settings, apart from those of a join.
fn is_redefined(draft: &Draft<'_>, member: &MemberState) -> bool {
    if !member.is_kubeadms() {
        return false;
    }
    let host = &member.host.name;
    let (Some(before), Some(after)) = (draft.given.facts.hosts.get(host), draft.hosts.get(host)) else { return false };
    let [before, after] = [before, after].map(|facts| {
        let mut definition = facts.definition(member.kind);
        definition.settings.retain(|name, _| !name.starts_with("ETCD_INITIAL_CLUSTER"));
        facts.next_manifest(member.kind).map(|_| (definition.release, definition.settings))
    });
    // Taking a dangerous flag away is a repair.
    let is_repair = before.as_ref().is_some_and(|(_, old)| old.contains_key(FORCE_NEW_CLUSTER));
    !is_repair && before.zip(after).is_some_and(|(before, after)| before != after)
}

/// Whether it removes a member that serves, and none joins in its place.
fn removes_for_good(draft: &Draft<'_>, change: &Change) -> bool {
    let Some(Membership::Remove { id, .. }) = change.effects().changes_members else { return false };
    let rejoins = |other: &Change| {
        other.host == change.host && matches!(other.effects().changes_members, Some(Membership::Add { .. }))
    };
    draft.observed.clusters.iter().any(|state| state.health.is_serving(id)) && !draft.plan.changes().any(rejoins)
}
