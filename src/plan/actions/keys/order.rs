//! The order in which keys go back. The garbage collector deletes an object whose owner is missing, and a controller
//! makes a new object where its dependent is missing, so owners and dependents go back as closely together as can be.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Candidate;
use crate::kubernetes::object::{self, Owner};
use crate::kubernetes::registry::{DEFINITIONS, NAMESPACES, VOLUMES};

/// What others need comes first.
const FIRST: [&str; 7] =
    [DEFINITIONS, NAMESPACES, "serviceaccounts", "secrets", "configmaps", "persistentvolumeclaims", "services/specs"];
/// The usual dependents, for objects whose owners cannot be read.
const LAST: [&str; 5] = ["replicasets", "jobs", "controllerrevisions", "endpointslices", "pods"];
/// Well within etcd's usual limits on a request.
const MOST_BYTES: u64 = 1 << 20;
const MOST_KEYS: usize = 64;

/// An object, and all that depends on it.
pub(super) struct Family<'c, 'a> {
    pub root: &'c Candidate<'a>,
    /// None has two objects of a kind, since an API server's cache of a kind expects each at a revision of its own.
    pub transactions: Vec<Vec<&'c Candidate<'a>>>,
}

impl<'c, 'a> Family<'c, 'a> {
    pub fn members(&self) -> impl Iterator<Item = &'c Candidate<'a>> {
        self.transactions.iter().flatten().copied()
    }
}

fn owners<'c>(one: &'c Candidate<'_>) -> &'c [Owner] {
    one.metadata.as_ref().map_or(&[], |about| &about.owners)
}

fn resource<'a>(one: &Candidate<'a>) -> Option<&'a str> {
    one.object.map(|key| key.resource)
}

fn rank(one: &Candidate<'_>) -> (u8, usize) {
    let place = |kinds: &[&str]| kinds.iter().position(|kind| Some(*kind) == resource(one));
    let is_opaque = object::is_encrypted(&one.held.value.0);
    match (place(&FIRST), place(&LAST)) {
        (Some(first @ ..2), _) => (0, first),
        // Kubernetes reclaims a volume within moments if its claim is not there yet.
        _ if resource(one) == Some(VOLUMES) => (6, 0),
        // An encrypted object may have any owner, and may be the owner that another lacks.
        _ if !owners(one).is_empty() => (5, place(&FIRST).unwrap_or(FIRST.len())),
        (first, _) if !is_opaque => (1, first.unwrap_or(FIRST.len())),
        _ if one.object.is_some_and(|key| key.is_custom()) => (2, 0),
        (first, None) => (3, first.unwrap_or(FIRST.len())),
        (_, Some(last)) => (4, last),
    }
}

struct Remaining<'c, 'a> {
    /// By the owner's UID, the latest written first.
    dependents: BTreeMap<&'c str, Vec<&'c Candidate<'a>>>,
    uids: BTreeSet<&'c str>,
    keys: BTreeSet<&'a [u8]>,
}

impl<'c, 'a> Remaining<'c, 'a> {
    fn is_ready(&self, one: &Candidate<'_>) -> bool {
        self.keys.contains(one.key) && !owners(one).iter().any(|owner| self.uids.contains(owner.uid.as_str()))
    }

    /// Returns its dependents.
    fn take(&mut self, one: &Candidate<'a>) -> Vec<&'c Candidate<'a>> {
        self.keys.remove(one.key);
        let uid = one.metadata.as_ref().map_or("", |about| &about.uid);
        self.uids.remove(uid);
        self.dependents.remove(uid).unwrap_or_default()
    }

    fn family(&mut self, root: &'c Candidate<'a>) -> Family<'c, 'a> {
        let (mut transactions, mut later) = (Vec::new(), VecDeque::from([root]));
        while let Some(first) = later.pop_front() {
            if !transactions.is_empty() && !self.is_ready(first) {
                continue;
            }
            let (mut together, mut next) = (vec![first], VecDeque::from(self.take(first)));
            while let Some(one) = next.pop_front() {
                let size: u64 = together.iter().chain([&one]).map(|one| one.held.size).sum();
                let fits = size <= MOST_BYTES && together.len() < MOST_KEYS;
                if fits && self.is_ready(one) && together.iter().all(|other| resource(other) != resource(one)) {
                    together.push(one);
                    next.extend(self.take(one));
                } else {
                    later.push_back(one);
                }
            }
            transactions.push(together);
        }
        Family { root, transactions }
    }
}

pub(super) fn families<'c, 'a>(mut due: Vec<&'c Candidate<'a>>) -> Vec<Family<'c, 'a>> {
    let uids = due.iter().filter_map(|one| Some(one.metadata.as_ref()?.uid.as_str())).collect();
    let mut remaining = Remaining { dependents: BTreeMap::new(), uids, keys: due.iter().map(|one| one.key).collect() };
    due.sort_by_key(|one| Reverse(one.held.revision));
    // A volume waits for its turn, even if it has an owner.
    for one in due.iter().filter(|one| resource(one) != Some(VOLUMES)) {
        owners(one).iter().for_each(|owner| remaining.dependents.entry(&owner.uid).or_default().push(one));
    }
    due.sort_by_cached_key(|one| (rank(one), resource(one), one.live.is_some(), one.key));
    let mut families = Vec::new();
    // What is left after the first pass is a loop of owners, which Kubernetes does not forbid.
    for breaks_loops in [false, true] {
        for root in &due {
            if remaining.is_ready(root) || breaks_loops && remaining.keys.contains(root.key) {
                families.push(remaining.family(root));
            }
        }
    }
    families
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::etcd::Value;
    use crate::keyspace::Held;
    use crate::kubernetes::registry::ObjectKey;

    #[test]
    fn an_owner_brings_one_dependent_of_each_kind_along_and_volumes_wait_and_a_loop_of_owners_ends() {
        let objects = [
            ("a.test/gadgets/n/pod-owned", "g", vec!["p"]),
            ("deployments/n/d", "d", vec!["w"]),
            ("loops/n/a", "a", vec!["b"]),
            ("loops/n/b", "b", vec!["a"]),
            ("namespaces/n", "n", vec![]),
            ("persistentvolumes/free", "f", vec![]),
            ("persistentvolumes/owned", "v", vec!["w"]),
            ("pods/n/p", "p", vec!["r", "elsewhere"]),
            ("replicasets/n/r", "r", vec!["d"]),
            ("replicasets/n/second", "q", vec!["d"]),
            ("secrets/n/s", "s", vec![]),
            ("z.test/widgets/n/w", "w", vec![]),
        ];
        let stored = objects.map(|(key, uid, owners)| {
            let owners: Vec<_> = owners.iter().map(|uid| json!({"uid": uid})).collect();
            let value = json!({"metadata": {"uid": uid, "ownerReferences": owners}}).to_string();
            (
                format!("/registry/{key}"),
                Held { revision: 1, created: 1, size: 0, is_leased: false, value: Value(value.as_bytes().into()) },
            )
        });
        let all = stored.each_ref().map(|(key, held)| Candidate {
            key: key.as_bytes(),
            held,
            live: None,
            object: ObjectKey::parse("/registry", key.as_bytes()),
            metadata: object::metadata(&held.value.0),
        });
        let uids =
            |together: &Vec<&Candidate<'_>>| together.iter().map(|one| one.metadata.clone().unwrap().uid).collect();
        let told = |family: &Family<'_, '_>| family.transactions.iter().map(uids).collect::<Vec<String>>().join("+");
        assert_eq!(
            families(all.iter().collect()).iter().map(told).collect::<Vec<_>>(),
            ["n", "s", "wdrpg+q", "f", "v", "a+b"]
        );
    }
}
