//! `keys restore`: puts keys back through etcd's API, while every member goes on serving.

mod harm;
mod order;

use std::collections::BTreeSet;

use self::harm::Verdict;
use self::order::Family;
use super::snapshot::{self, Retention};
use super::{backup, latest};
use crate::diagnostic::Diagnostic;
use crate::etcd::{NO_SPACE, Stored};
use crate::keyspace::{Held, shortened, shown};
use crate::kubernetes::distribution::Job;
use crate::kubernetes::object::{self, Metadata};
use crate::kubernetes::registry::ObjectKey;
use crate::observe::OfferedKeys;
use crate::plan::draft::Draft;
use crate::plan::{ClusterOp, KeyWrite, KeysRequest, Repair};
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Liveness, MemberState};
use crate::snapshot::Out;
use crate::units::{count, list, stamp};

struct Candidate<'a> {
    key: &'a [u8],
    held: &'a Held,
    live: Option<&'a Stored>,
    object: Option<ObjectKey<'a>>,
    metadata: Option<Metadata>,
}

impl<'a> Candidate<'a> {
    fn new(registry: &str, key: &'a [u8], held: &'a Held, live: Option<&'a Stored>) -> Self {
        let object = ObjectKey::parse(registry, key);
        Self { key, held, live, object, metadata: object.and_then(|_| object::metadata(&held.value.0)) }
    }

    fn was_being_deleted(&self, offered: &OfferedKeys) -> bool {
        self.metadata.as_ref().is_some_and(|about| about.is_being_deleted)
            || self.object.is_some_and(|key| key.is_namespace() && offered.were_ending.contains(key.name))
    }

    /// Whether Kubernetes has made another object of this name. To overwrite that would delete what it owns, and for a
    /// claim its volume. A Secret or a ConfigMap is only its content.
    fn has_successor(&self) -> bool {
        let (Some(key), Some(live)) = (self.object, self.live) else { return false };
        let is_content = ["secrets", "configmaps"].contains(&key.resource);
        match (&self.metadata, object::metadata(&live.value.0)) {
            (Some(_), _) if is_content => false,
            // Its owners cannot be read, and those of an earlier life of the key may be gone.
            (None, _) if is_content => object::is_encrypted(&self.held.value.0) && self.held.created != live.created,
            (Some(held), Some(live)) => held.uid != live.uid,
            _ => key.resource.starts_with("persistentvolume") || object::is_encrypted(&live.value.0),
        }
    }
}

pub fn restore(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let (Some(request), Some(offered)) = (&draft.given.request.keys, &draft.given.facts.disaster.keys) else {
        return Err(Reason::Usage.refuse("the action restore_keys needs keys").hint("run `etcdform keys restore`"));
    };
    let Some(state) = draft.live_clusters()?.into_iter().next() else {
        return Err(Reason::Usage.refuse("etcdform runs no such cluster here").hint("see etcd_cluster_setup"));
    };
    let serves = |member: &&MemberState| member.liveness == Liveness::Serving && draft.allows(&member.host.name);
    // By the inventory's order, so that the plan does not depend on who leads.
    let (unproven, place) = (state.unproven(), |member: &MemberState| {
        state.members.iter().position(|other| other.host.name == member.host.name)
    });
    let preference = |member: &&MemberState| (member.id.is_none_or(|id| unproven.contains(&id)), place(member));
    let member = state.readable().into_iter().filter(serves).min_by_key(preference).ok_or_else(|| {
        Reason::NoQuorum
            .refuse(format!("no member of {} can take a write", state.kind.name))
            .hint("see `etcdform status`")
    })?;
    require_own(draft, &state, offered)?;
    require_keys(offered)?;
    offered.warnings.iter().for_each(|warning| draft.warn(warning.clone()));
    offered.notes.iter().for_each(|note| draft.note(note.clone()));
    let registry = &request.selection.registry;
    let all: Vec<Candidate<'_>> =
        offered.keys.iter().map(|(key, (held, live))| Candidate::new(registry, key, held, live.as_ref())).collect();
    let all = without_distributions(draft, &state, all)?;
    let due = choose(draft, offered, &all, request.overwrite);
    let Verdict { safe: due, prerequisites, kept_back } = harm::judge(registry, &all, due, &offered.relatives);
    for (harm, keys) in kept_back {
        let ((why, hint), names) = (harm.explanation(), list(keys.iter().map(|key| shown(key))));
        if keys.len() == all.len() {
            return Err(Reason::Mismatch.refuse(format!("nothing can be put back: {why}")).detail(names).hint(hint));
        }
        draft.warn(
            Diagnostic::new(format!("left out, since {why}: {}", count(keys.len(), "key"))).detail(names).hint(hint),
        );
    }
    if due.is_empty() {
        latest::end(draft, &state, &request.job());
        return Ok(());
    }
    if state.health.alarms().contains(NO_SPACE) {
        return Err(Reason::Unhealthy
            .refuse(format!("{} is out of space, and refuses every write", state.kind.name))
            .detail("ending that drops its history, so save the history first with `etcdform backup create`")
            .hint("run `etcdform defrag`, and then this command with --from and a backup that holds the keys"));
    }
    require_places(draft, request, offered, &due)?;
    warn_of_limits(draft, &due);
    let when = if request.before_deletion { "as they were before the deletion that began after" } else { "at" };
    draft.note(Diagnostic::new(format!("the keys are from {}, {when} revision {}", offered.source, offered.revision)));
    latest::begin(draft, &state, &request.job(), request.from.as_ref(), &offered.source);
    snapshot_first(draft, &state, member, offered)?;
    let (host, families) = (&member.host.name, order::families(due));
    let kind = |family: &Family<'_, '_>| {
        (family.root.object.map(|key| key.kind()), family.members().any(|one| one.live.is_some()))
    };
    for batch in families.chunk_by(|a, b| kind(a) == kind(b)) {
        let Some((kind, replaces)) = batch.first().map(kind) else { continue };
        let roots = batch.iter().map(|family| family.root);
        let names = list(roots.map(|one| shortened(&shown(one.object.map_or(one.key, |key| key.name.as_bytes())))));
        let what = kind.map_or_else(|| count(batch.len(), "key"), |kind| format!("{} of {kind}", batch.len()));
        let owned = batch.iter().flat_map(Family::members).count() - batch.len();
        let owned = if owned > 0 { format!(" with {}", count(owned, "dependent")) } else { String::new() };
        let why = format!("{what}{owned}, {}: {names}", if replaces { "overwritten" } else { "missing" });
        let write = |one: &&Candidate<'_>| KeyWrite {
            key: one.key.to_vec(),
            value: one.held.value.clone(),
            replaces: one.live.map_or(0, |live| live.revision),
            prerequisites: prerequisites.get(one.key).cloned().unwrap_or_default(),
        };
        let transactions = batch.iter().flat_map(|family| &family.transactions);
        let writes = transactions.map(|together| together.iter().map(write).collect()).collect();
        draft.queue(host, state.change(host, why, ClusterOp::Repair(Repair::PutKeys(writes))));
    }
    latest::end(draft, &state, &request.job());
    Ok(())
}

/// Leaves out the keys that k3s or RKE2 keeps in step with its hosts.
fn without_distributions<'a>(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    all: Vec<Candidate<'a>>,
) -> Result<Vec<Candidate<'a>>, Refusal> {
    let Some(embedded) = state.embedded() else { return Ok(all) };
    let (owned, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|one| embedded.distribution.owns(one.key));
    if !owned.is_empty() {
        let message =
            format!("left out, since {} keeps them itself: {}", embedded.distribution, count(owned.len(), "key"));
        let problem = Diagnostic::new(message).detail(list(owned.iter().map(|one| shown(one.key))));
        if others.is_empty() {
            return Err(Reason::Mismatch.because(problem.hint(embedded.way_to(Job::Restore))));
        }
        draft.warn(problem);
    }
    Ok(others)
}

fn require_own(draft: &Draft<'_>, state: &ClusterState, offered: &OfferedKeys) -> Result<(), Refusal> {
    let made = offered.provenance.as_ref().filter(|_| !draft.given.request.from_other_cluster);
    match made.filter(|made| made.cluster != state.kind.name || !draft.site.installation.reads(&made.installation)) {
        Some(made) => Err(Reason::Mismatch
            .refuse(format!("{} is a backup of another cluster", offered.source))
            .detail(format!("it was taken from {} of installation {}", made.cluster, made.installation))
            .hint("choose the cluster with --cluster, or pass --from-other-cluster if that is meant")),
        None => Ok(()),
    }
}

fn require_keys(offered: &OfferedKeys) -> Result<(), Refusal> {
    let OfferedKeys { source, revision, .. } = offered;
    let problem = match (offered.was_namespace_ending, offered.keys.is_empty()) {
        (true, _) => {
            format!("at revision {revision} the namespace was already being deleted, and would be deleted again")
        }
        (_, true) => format!("{source} has no such key at revision {revision}"),
        _ => return Ok(()),
    };
    Err(Reason::Mismatch.refuse(problem).hint(match offered.revision_before_loss {
        Some(earlier) => format!("pass --at-revision {earlier}, the last before the deletion"),
        None => "look with `etcdform keys list`, or use --from with an earlier backup".to_owned(),
    }))
}

/// Says what is left out, and why.
fn choose<'c, 'a>(
    draft: &mut Draft<'_>,
    offered: &OfferedKeys,
    all: &'c [Candidate<'a>],
    overwrite: bool,
) -> Vec<&'c Candidate<'a>> {
    let (mut due, mut leased, mut differing, mut same) = (Vec::new(), Vec::new(), Vec::new(), 0);
    let (mut ending, mut succeeded) = (Vec::new(), Vec::new());
    for candidate in all {
        match candidate.live {
            Some(live) if live.value == candidate.held.value => same += 1,
            live if candidate.held.is_leased || live.is_some_and(|live| live.is_leased) => {
                leased.push(shown(candidate.key))
            }
            _ if candidate.was_being_deleted(offered) => ending.push(shown(candidate.key)),
            Some(_) if !overwrite => differing.push(shown(candidate.key)),
            _ if candidate.has_successor() => succeeded.push(shown(candidate.key)),
            _ => due.push(candidate),
        }
    }
    if same > 0 {
        draft.note(Diagnostic::new(format!("already as they were: {}", count(same, "key"))));
    }
    if !leased.is_empty() {
        let message =
            format!("left out, since they belong to a lease and would never expire: {}", count(leased.len(), "key"));
        draft.note(Diagnostic::new(message).detail(list(leased)));
    }
    if !differing.is_empty() {
        let message = format!("left as they are, although they have changed since: {}", count(differing.len(), "key"));
        draft.note(Diagnostic::new(message).detail(list(differing)).hint("--overwrite replaces them too"));
    }
    if !ending.is_empty() {
        let message = format!("left out, since Kubernetes was already deleting them: {}", count(ending.len(), "key"));
        let earlier = offered
            .revision_before_loss
            .map_or("an earlier revision".to_owned(), |earlier| format!("--at-revision {earlier}"));
        draft.warn(Diagnostic::new(message).detail(list(ending)).hint(format!("to have them too, use {earlier}")));
    }
    if !succeeded.is_empty() {
        let message =
            format!("not overwritten, since they may have been created anew: {}", count(succeeded.len(), "key"));
        let why = "Kubernetes would take the live objects for deleted, and delete their dependents and volumes";
        let hint = "if they are to go, delete them with kubectl and run the command again";
        draft.warn(Diagnostic::new(message).detail(list(succeeded)).detail(why).hint(hint));
    }
    due
}

/// An object needs its namespace, and a custom one its definition.
fn require_places(
    draft: &mut Draft<'_>,
    request: &KeysRequest,
    offered: &OfferedKeys,
    due: &[&Candidate<'_>],
) -> Result<(), Refusal> {
    let source = request.from.as_ref().map(|_| format!(" --from {}", offered.source)).unwrap_or_default();
    let when = match request.before_deletion {
        true => "--before-deletion".to_owned(),
        false => format!("--at-revision {}", offered.revision),
    };
    for (key, live) in &offered.needed {
        let place = ObjectKey::parse(&request.selection.registry, key.as_bytes());
        let is_emptied = place.is_some_and(|place| place.is_namespace() && offered.are_ending.contains(place.name));
        let is_marked = |live: &Stored| object::metadata(&live.value.0).is_some_and(|about| about.is_being_deleted);
        if live.as_ref().is_some_and(|live| is_emptied || is_marked(live)) {
            return Err(Reason::Mismatch
                .refuse(format!("Kubernetes is still deleting {key}, and would delete what is put back"))
                .hint("wait until it is gone, and run the command again; a finalizer may be holding it up"));
        }
        if live.is_none() && !due.iter().any(|candidate| candidate.key == key.as_bytes()) {
            draft.warn(
                Diagnostic::new(format!("{key} is missing, and some of these objects are of no use without it")).hint(
                    format!(
                        "create it again, or if it existed then, bring it back first: `etcdform keys restore{source} {when} --key {key}`"
                    ),
                ),
            );
        }
    }
    Ok(())
}

fn warn_of_limits(draft: &mut Draft<'_>, due: &[&Candidate<'_>]) {
    let named = |wanted: &dyn Fn(&Candidate<'_>) -> bool| -> Vec<String> {
        let objects = due.iter().filter(|one| wanted(one)).filter_map(|one| one.object);
        objects.map(|key| format!("{}/{}", key.kind(), shown(key.name.as_bytes()))).collect()
    };
    let of = |resource: &str| named(&|one| one.object.is_some_and(|key| key.resource == resource));
    let owners: BTreeSet<&String> = due
        .iter()
        .filter_map(|one| one.metadata.as_ref())
        .flat_map(|about| &about.owners)
        .map(|owner| &owner.uid)
        .collect();
    let is_custom = |one: &Candidate<'_>| one.object.is_some_and(|key| key.is_custom());
    for (objects, message, hint) in [
        (
            of("persistentvolumeclaims"),
            "volumes and their data are not in etcd, and cannot be brought back",
            "these claims bind again only if their volumes still exist, as with the reclaim policy Retain",
        ),
        (
            of("services/specs"),
            "a Service gets its old address and ports back, but not its cloud load balancer",
            "if another Service has taken them since, delete this one and create it again",
        ),
        (
            named(&|one| is_custom(one) && one.metadata.as_ref().is_some_and(|about| owners.contains(&about.uid))),
            "an operator may create its objects anew before the old ones are back",
            "stop the operators of these until the keys are back",
        ),
        (
            named(&|one| object::is_encrypted(&one.held.value.0)),
            "the API server encrypted some of these objects",
            "its encryption configuration must still have the key from then, or it cannot list their kind",
        ),
    ] {
        if !objects.is_empty() {
            draft.warn(Diagnostic::new(message).detail(list(objects)).hint(hint));
        }
    }
}

/// A cluster that is only looked at gets no file on its hosts, so its snapshot comes here.
fn snapshot_first(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    member: &MemberState,
    offered: &OfferedKeys,
) -> Result<(), Refusal> {
    let is_adopted = draft.hosts.get(&member.host.name).is_some_and(|facts| facts.record.is_some());
    if is_adopted && !state.members.iter().any(MemberState::is_unadopted) {
        return snapshot::before(draft, state, "the keys are put back", Retention::BeforeRestore);
    }
    if !draft.given.request.no_snapshot && snapshot::waive(draft, state.kind.name) {
        let ending = if state.spec.age_recipients.is_empty() { "db" } else { "db.age" };
        // A run that goes on after a lost link must not replace the snapshot from before its first write.
        let time = if offered.is_partly_back { draft.given.facts.now } else { draft.given.baseline.now };
        let file = format!("{}-before-keys-{}.{ending}", state.kind.name, stamp(time));
        backup::on_workstation(draft, state, member, &state.readable(), &Out::File(file.into()));
        draft.flush();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::etcd::Value;

    #[test]
    fn an_encrypted_secret_is_overwritten_only_within_one_life_of_its_key() {
        let (key, value) = (b"/registry/secrets/n/s", Value(b"k8s:enc:aescbc:v1:a:x"[..].into()));
        let held = Held { revision: 5, created: 3, size: 0, is_leased: false, value: value.clone() };
        let is_spared = |created| {
            let live = Stored { value: value.clone(), revision: 9, created, is_leased: false };
            let object = ObjectKey::parse("/registry", key);
            Candidate { key, held: &held, live: Some(&live), object, metadata: None }.has_successor()
        };
        assert_eq!([3, 8].map(is_spared), [false, true]);
    }
}
