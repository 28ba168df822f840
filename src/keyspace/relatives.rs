//! The live objects that decide what Kubernetes does with those that are put back. An owner is named by its kind, which
//! does not give its key, so they are looked for by name in a snapshot.

use std::collections::{BTreeMap, BTreeSet};

use super::Held;
use super::emptying::Emptyings;
use crate::etcd::Value;
use crate::etcd::store::{Visitor, Write};
use crate::kubernetes::fate::{self, Binding};
use crate::kubernetes::object;
use crate::kubernetes::registry::{ObjectKey, PODS, STATEFUL_SETS, VOLUMES};

pub struct Relatives {
    registry: String,
    /// Of owners and claims.
    names: BTreeSet<String>,
    /// StatefulSets whose pods matter.
    sets: BTreeSet<String>,
    pub found: BTreeMap<Vec<u8>, Value>,
    emptyings: Emptyings,
}

impl Relatives {
    pub fn of(registry: &str, keys: &BTreeMap<Vec<u8>, Held>) -> Self {
        let objects = || keys.iter().filter_map(|(key, held)| Some((ObjectKey::parse(registry, key)?, &held.value.0)));
        let (mut wanted, mut chosen, mut sets) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for (key, value) in objects() {
            if let Some(about) = object::metadata(value) {
                wanted.extend(about.owners.into_iter().map(|owner| (owner.name, owner.uid)));
                chosen.insert(about.uid);
            }
            if key.resource == VOLUMES
                && let Some(Binding::To(claim)) = fate::binding(value)
            {
                wanted.push((claim.name, claim.uid));
            }
            if key.resource == STATEFUL_SETS && (object::is_encrypted(value) || fate::spared_ordinals(value).is_some())
            {
                sets.insert(key.name.to_owned());
            }
        }
        let names = wanted.into_iter().filter(|(_, uid)| !chosen.contains(uid)).map(|(name, _)| name).collect();
        Self { registry: registry.into(), names, sets, found: BTreeMap::new(), emptyings: Emptyings::new(registry) }
    }

    pub fn are_wanted(&self) -> bool {
        !self.names.is_empty() || !self.sets.is_empty()
    }

    /// The encrypted namespaces that Kubernetes is deleting.
    pub fn ending_namespaces(&self) -> BTreeSet<String> {
        self.emptyings.under_way(i64::MAX)
    }
}

impl Visitor for Relatives {
    fn visit(&mut self, write: &Write<'_>) {
        self.emptyings.visit(write);
        let Some(key) = ObjectKey::parse(&self.registry, write.key) else { return };
        let is_in_a_set =
            key.resource == PODS && fate::place_in_set(key.name).is_some_and(|(set, _)| self.sets.contains(set));
        if write.is_deletion {
            self.found.remove(write.key);
        } else if is_in_a_set || self.names.contains(key.name) {
            self.found.insert(write.key.to_vec(), Value(write.value().into()));
        }
    }
}
