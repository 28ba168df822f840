//! Clears up a host that no longer has a member in a cluster.

use super::backup_policy;
use crate::diagnostic::Diagnostic;
use crate::facts::HostFacts;
use crate::host::edit::Edit;
use crate::host::paths::{self, Role, Storage};
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::survey::View;
use crate::spec::{Host, KINDS, Kind};

const WHY: &str = "it is no longer a member";

/// Takes a cluster's unit off the host. With the last go the host's keys.
pub fn host(draft: &mut Draft<'_>, view: &View, name: &str) {
    let (spec, view) = (draft.given.spec, &draft.current(view));
    if is_still_listed(view, name) || !draft.first_time(format!("retire {} {name}", view.kind.name)) {
        return;
    }
    let was_member = view.memory.members.contains_key(name) || !view.memory.removed.contains(name);
    forget(draft, view, name);
    if is_another_name_for_a_member(draft, view, name) {
        return;
    }
    let Some(host) = spec.host(name).filter(|host| is_ours(draft, view, host)) else {
        if was_member {
            warn_not_cleared(draft, name);
        }
        return;
    };
    let storage = view.spec.member(name).or(view.spec.members.first()).map(Storage::of);
    draft.edit(name, |files| {
        storage.iter().for_each(|storage| take_down(files, view.kind, storage, false));
        if files.facts.record.is_some() {
            files.amend_record(WHY, |record| {
                record.operation = None;
                // A host that the inventory still lists as a member is brought up to date with the others.
                if host.is_client && !host.is_member {
                    let cluster = record.cluster(view.kind.name);
                    (cluster.members, cluster.held) = Default::default();
                } else if !host.is_member {
                    record.clusters.remove(view.kind.name);
                }
            });
        }
    });
    if let Some(seat) = view.seat(name) {
        draft.update_seat(seat, |seat| seat.held = false);
    }
    let is_vacant = draft.hosts.get(name).is_some_and(|facts| KINDS.iter().all(|kind| !facts.hosts(kind)));
    if spec.certificates.managed && is_vacant {
        delete_keys(draft, host);
    }
    draft.flush();
}

/// Has the records say that this name's member is gone.
pub fn forget(draft: &mut Draft<'_>, view: &View, name: &str) {
    draft.update_cluster(view, |view| {
        view.memory.members.remove(name);
        view.memory.removed.insert(name.to_owned());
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

fn is_still_listed(view: &View, name: &str) -> bool {
    view.strays.iter().any(|stray| stray.host.as_deref() == Some(name))
}

/// The records know a host by name, and the inventory may since have given the same machine another.
fn is_another_name_for_a_member(draft: &Draft<'_>, view: &View, name: &str) -> bool {
    let (observed, former) = (&draft.given.facts.hosts, draft.given.spec.host(name));
    let owner = observed.get(name).and_then(|facts| facts.service(view.kind).data.owner());
    let machine = |name: &str| {
        let network = &observed.get(name)?.network;
        Some((&network.hostname, &network.addresses))
    };
    view.seat(name).is_none()
        && view.seats.iter().any(|seat| {
            let ssh = &seat.host.ssh;
            owner.is_some_and(|owner| seat.id == Some(owner.member))
                || former.is_some_and(|former| former.ssh.host == ssh.host && former.ssh.port == ssh.port)
                || machine(name).is_some() && machine(name) == machine(&seat.host.name)
        })
}

/// The name may by now lead to some other machine, so its data must be this cluster's.
fn is_ours(draft: &Draft<'_>, view: &View, host: &Host) -> bool {
    let Some(facts) = draft.hosts.get(&host.name) else { return false };
    match facts.service(view.kind).data.owner() {
        Some(owner) => owner.cluster == view.lineage.id || view.memory.superseded.contains(&owner.cluster),
        None => {
            host.is_member
                || facts.record.as_ref().is_some_and(|record| record.installation == draft.survey.installation)
        }
    }
}

/// Other hosts' keys go too, since Kubespray copies them to every member.
fn delete_keys(draft: &mut Draft<'_>, host: &Host) {
    let (layout, ca_key) = (&host.layout, host.layout.ca().key);
    let Some(facts) = draft.hosts.get(&host.name) else { return };
    let is_unneeded_leaf = |path: &&String| {
        let mut roles = Role::ALL.into_iter().filter(|role| *role != Role::Node || !host.is_client);
        roles.any(|role| paths::file_name(path).starts_with(&format!("{}-", role.name())))
    };
    let mut doomed: Vec<String> =
        facts.entries_in(&layout.cert_dir).map(|(path, _)| path).filter(is_unneeded_leaf).cloned().collect();
    doomed.extend([layout.next_ca().key, layout.next_ca().certificate]);
    if holds_the_only_ca_key(draft, host, facts) {
        draft.warn(
            Diagnostic::new(format!("{} keeps the CA key, since no member that answers has a copy", host.name))
                .hint(format!("copy {ca_key} to a member, then delete it there")),
        );
    } else {
        doomed.push(ca_key);
        // With no trace of this CA, the host can serve another site.
        doomed.extend((!host.is_member && !host.is_client).then(|| layout.ca().certificate));
    }
    draft.edit(&host.name, |files| doomed.iter().for_each(|path| files.delete(path, WHY)));
}

fn holds_the_only_ca_key(draft: &Draft<'_>, host: &Host, facts: &HostFacts) -> bool {
    let has_key = |member: &Host| draft.hosts.get(&member.name).is_some_and(|facts| facts.has(&member.layout.ca().key));
    facts.has(&host.layout.ca().key)
        && draft.given.facts.local_ca.is_none()
        && !draft.given.spec.members().any(|member| member.name != host.name && has_key(member))
}

/// Stops a unit that is in no serving cluster, removes its files, and sets its data aside or, with `purge`, deletes it.
pub fn take_down(files: &mut Files<'_>, kind: &'static Kind, storage: &Storage, purge: bool) {
    backup_policy::remove(files, kind, "it is in no cluster");
    if files.facts.has(&kind.unit_file()) {
        files.push(Edit::Halt(kind.unit()), "it is in no cluster");
        files.set_enabled(kind, false);
    }
    if purge && files.facts.has(&storage.data_dir) {
        files.push(Edit::Purge(storage.clone()), "its data, and any that was set aside, is gone for good");
    } else if files.facts.files.remove(&storage.member_dir()).is_some() {
        files.push(Edit::SetAside(storage.clone()), "kept there as set-aside-DATE");
    }
    for path in [kind.env_file(), kind.unit_file()] {
        files.delete(&paths::previous(&path), "it is in no cluster");
        files.delete(&path, "it is in no cluster");
    }
    files.delete(&kind.bootstrap_file(), "it is in no cluster");
    files.facts.services.remove(kind.name);
}
