//! Clears up a host that no longer has a member in a cluster.

use super::{remove, snapshot, timers};
use crate::diagnostic::Diagnostic;
use crate::host::drill;
use crate::host::paths::{self, Role, Storage};
use crate::observe::HostFacts;
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::{ClusterOp, ClusterRef, Scope, TakeDown};
use crate::runtime::systemd::job::Purpose;
use crate::site::{ClusterState, MemberState};
use crate::spec::{Host, KINDS};

const WHY: &str = "it is no longer a member";

/// Takes a cluster's unit off the host. With the last go the host's keys.
pub fn host(draft: &mut Draft<'_>, state: &ClusterState, name: &str) {
    let (spec, state) = (draft.given.spec, &draft.current(state));
    if is_still_listed(state, name) || !draft.first_time(format!("retire {} {name}", state.kind.name)) {
        return;
    }
    let was_member = state.records.members.contains_key(name) || !state.records.removed.contains(name);
    forget(draft, state, name);
    if is_another_name_for_a_member(draft, state, name) {
        return;
    }
    let Some(host) = spec.host(name).filter(|host| is_ours(draft, state, host)) else {
        if draft.hosts.get(name).is_some_and(|facts| facts.service(state.kind).data.owner().is_some()) {
            let message = format!("{name} holds the data of another cluster, and is left as it is");
            draft.warn(Diagnostic::new(message).hint("list it as a member, and `etcdform status` shows what it holds"));
        } else if was_member {
            warn_not_cleared(draft, name);
        }
        return;
    };
    let storage = state.spec.member(name).or(state.spec.members.first()).map(Storage::of);
    let (cluster, scope) = (state.reference(Some(name)), Scope::FormerMember(remove::former_id(draft, state, name)));
    let cluster = draft.on_host(cluster, name);
    draft.edit(name, |files| {
        storage.iter().for_each(|storage| take_down(files, &cluster, scope, TakeDown::SetAside(storage.clone())));
        if files.facts.record.is_some() {
            files.amend_record(WHY, |record| {
                record.operation = None;
                // A host that the inventory still lists as a member is brought up to date with the others.
                if host.is_client && !host.is_member {
                    let cluster = record.cluster(state.kind.name);
                    (cluster.members, cluster.held) = Default::default();
                } else if !host.is_member {
                    record.clusters.remove(state.kind.name);
                }
            });
        }
    });
    if let Some(member) = state.member(name) {
        draft.update_member(member, MemberState::become_undefined);
    }
    let is_vacant = draft.hosts.get(name).is_some_and(|facts| KINDS.iter().all(|kind| !facts.hosts(kind)));
    if spec.certificates.managed && is_vacant {
        delete_keys(draft, host);
    }
    snapshot::move_off(draft, state, host);
    draft.flush();
}

/// Has the records say that this name's member is gone.
pub fn forget(draft: &mut Draft<'_>, state: &ClusterState, name: &str) {
    draft.update_cluster(state, |state| {
        state.records.members.remove(name);
        state.records.removed.insert(name.to_owned());
    });
}

pub fn warn_not_cleared(draft: &mut Draft<'_>, machine: &str) {
    let policy = &draft.given.spec.certificates;
    let (keys, remedy) = match (policy.managed, policy.ca_dir.is_none()) {
        (true, true) => ("the CA key", "run `etcdform certs rotate --ca`"),
        (true, false) => ("its keys", "run `etcdform certs rotate --ca`"),
        (false, _) => ("its keys", "replace the CA"),
    };
    draft.warn(
        Diagnostic::new(format!("{machine} could not be cleared up, so it still holds {keys} and a copy of the data"))
            .hint(format!("wipe it; if it may be in other hands, {remedy}")),
    );
}

fn is_still_listed(state: &ClusterState, name: &str) -> bool {
    state.unlisted_members.iter().any(|unlisted| unlisted.host.as_deref() == Some(name))
}

/// The records know a host by name, and the inventory may since have given the same machine another.
fn is_another_name_for_a_member(draft: &Draft<'_>, state: &ClusterState, name: &str) -> bool {
    let (observed, former) = (&draft.given.facts.hosts, draft.given.spec.host(name));
    let owner = observed.get(name).and_then(|facts| facts.service(state.kind).data.owner());
    let machine = |name: &str| {
        let network = &observed.get(name)?.network;
        Some((&network.hostname, &network.addresses))
    };
    state.member(name).is_none()
        && state.members.iter().any(|member| {
            let ssh = &member.host.ssh;
            owner.is_some_and(|owner| member.id == Some(owner.member))
                || former.is_some_and(|former| former.ssh.host == ssh.host && former.ssh.port == ssh.port)
                || machine(name).is_some() && machine(name) == machine(&member.host.name)
        })
}

/// The name may by now lead to some other machine, so its data must be this cluster's.
fn is_ours(draft: &Draft<'_>, state: &ClusterState, host: &Host) -> bool {
    let Some(facts) = draft.hosts.get(&host.name) else { return false };
    if facts.member_host().is_none() || draft.site.is_foreign(&host.name) {
        return false;
    }
    match facts.service(state.kind).data.owner() {
        Some(owner) => owner.cluster == state.lineage.id || state.records.superseded.contains(&owner.cluster),
        None => {
            host.is_member
                || facts.record.as_ref().is_some_and(|record| record.installation == draft.site.installation.id)
        }
    }
}

/// Other hosts' keys go too, since Kubespray copies them to every member.
fn delete_keys(draft: &mut Draft<'_>, host: &Host) {
    let (layout, ca_key) = (&host.layout, host.layout.ca().key);
    let Some(facts) = draft.hosts.get(&host.name) else { return };
    let is_unneeded_leaf = |path: &&String| {
        let mut roles = Role::IN_FILE_NAMES.into_iter().filter(|role| *role != Role::Node || !host.is_client);
        roles.any(|role| paths::file_name(path).starts_with(&format!("{}-", role.name())))
    };
    let mut doomed: Vec<String> =
        facts.entries_in(&layout.cert_dir).map(|(path, _)| path).filter(is_unneeded_leaf).cloned().collect();
    if layout.pki.is_among_kubernetes_files() {
        let pairs = [Role::Member, Role::Peer, Role::Admin].map(|role| layout.leaf(role, &host.name));
        doomed.extend(pairs.into_iter().flat_map(|pair| [pair.certificate, pair.key]));
    }
    doomed.extend([layout.next_ca().key, layout.next_ca().certificate, layout.revocation_list()]);
    if holds_the_only_ca_key(draft, host, facts) {
        let (why, hint) = match draft.given.facts.local_ca {
            Some(_) => {
                ("etcd_ca_dir is not known to have it", format!("once you are sure of it, delete {ca_key} there"))
            }
            None => ("no member that answers has a copy", format!("copy {ca_key} to a member, then delete it there")),
        };
        draft.warn(Diagnostic::new(format!("{} keeps the CA key, since {why}", host.name)).hint(hint));
    } else {
        doomed.push(ca_key);
        // With no trace of this CA, the host can serve another site.
        doomed.extend(
            (!host.is_member && !host.is_client && !layout.pki.is_among_kubernetes_files())
                .then(|| layout.ca().certificate),
        );
    }
    draft.edit(&host.name, |files| doomed.iter().for_each(|path| files.delete(path, WHY)));
}

fn holds_the_only_ca_key(draft: &Draft<'_>, host: &Host, facts: &HostFacts) -> bool {
    let has_key = |member: &Host| draft.hosts.get(&member.name).is_some_and(|facts| facts.has(&member.layout.ca().key));
    facts.has(&host.layout.ca().key)
        && draft
            .given
            .facts
            .local_ca
            .as_ref()
            .is_none_or(|local| !local.authority.as_ref().is_ok_and(|ca| ca.key().is_some()))
        && !draft.given.spec.members().any(|member| member.name != host.name && has_key(member))
}

/// Stops a member that is in no serving cluster, does `disposal` to its data, and removes its files.
pub fn take_down(files: &mut Files<'_>, cluster: &ClusterRef, scope: Scope, disposal: TakeDown) {
    const WHY: &str = "it is in no cluster";
    let (kind, runtime) = (cluster.kind, &cluster.runtime);
    Purpose::ALL.into_iter().for_each(|purpose| timers::remove(files, kind, purpose, WHY));
    [drill::record_path(kind), paths::login(kind)].iter().for_each(|path| files.delete(path, WHY));
    // A package keeps its unit elsewhere, and would found an empty cluster at the next boot.
    let service = files.facts.service(kind);
    if files.facts.has(&runtime.main_path()) || service.enabled || service.former.is_some() {
        // A stopped pod comes back at boot unless it is held first. By then its data may be gone.
        if runtime.watched_file().is_some() {
            files.set_enabled(kind, false);
        }
        files.push_on_cluster(cluster, ClusterOp::TakeDown(TakeDown::Halt, scope), WHY);
        files.set_enabled(kind, false);
    }
    let why = match &disposal {
        TakeDown::Purge(storage) if files.facts.has(&storage.data_dir) => {
            Some("its data, and any that was set aside, is gone for good")
        }
        TakeDown::SetAside(storage) => {
            files.facts.files.remove(&storage.member_dir()).map(|_| "kept there as set-aside-DATE")
        }
        _ => None,
    };
    why.into_iter().for_each(|why| files.push_on_cluster(cluster, ClusterOp::TakeDown(disposal.clone(), scope), why));
    for path in runtime.paths() {
        files.delete(&paths::previous(&path), WHY);
        files.delete(&path, WHY);
    }
    runtime.guard().into_iter().for_each(|guard| files.remove_guard(guard, WHY));
    runtime.isolation(files.facts).iter().for_each(|isolation| files.delete(&isolation.file.path, WHY));
    files.delete(&runtime.initial_cluster_path(), WHY);
    files.facts.update_service(kind, |service| *service = Default::default());
}
