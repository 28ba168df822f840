//! Which encryption keys the Kubernetes objects in a snapshot need.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};

use indexmap::IndexMap;

use crate::etcd::Value;
use crate::etcd::store::{Visitor, Write};
use crate::kubernetes::encryption::Label;
use crate::kubernetes::registry::{ObjectKey, USUAL_PREFIX};

/// Each keeps a value, and a cluster has a few dozen kinds and a few keys.
const MOST_SAMPLES: usize = 1000;

/// The latest object of one kind that was written under one key, or under none.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// Empty under another prefix than the usual one.
    pub kind: String,
    pub key: Vec<u8>,
    pub value: Value,
    /// How many like it there are at the last revision.
    pub objects: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Encryption {
    /// By kind, and by the key's name with its provider.
    samples: IndexMap<(String, Option<String>), Sample>,
    /// For the hash of each object's key, the place of its sample.
    places: HashMap<u64, usize>,
    hasher: RandomState,
}

impl Visitor for Encryption {
    fn visit(&mut self, write: &Write<'_>) {
        let hash = self.hasher.hash_one(write.key);
        if let Some((_, sample)) = self.places.remove(&hash).and_then(|place| self.samples.get_index_mut(place)) {
            sample.objects -= 1;
        }
        let object = ObjectKey::parse(USUAL_PREFIX, write.key);
        // These are the kinds that sites encrypt, and so the ones for which a plain object may be the odd one.
        let is_sensitive = object.is_some_and(|key| ["secrets", "configmaps"].contains(&key.resource));
        if write.is_deletion || !is_sensitive && !write.may_begin_with(b"k8s:enc:") {
            return;
        }
        let (value, kind) = (write.value(), object.map(|key| key.kind()).unwrap_or_default());
        let group = (kind.clone(), Label::of(&value).map(|(label, _)| label.to_string()));
        if group.1.is_none() && !is_sensitive
            || self.samples.len() == MOST_SAMPLES && !self.samples.contains_key(&group)
        {
            return;
        }
        let entry = self.samples.entry(group);
        self.places.insert(hash, entry.index());
        let sample = entry.or_default();
        *sample = Sample { kind, key: write.key.to_vec(), value: Value(value.into()), objects: sample.objects + 1 };
    }
}

impl Encryption {
    pub fn samples(&self) -> impl Iterator<Item = &Sample> {
        self.samples.values().filter(|sample| sample.objects > 0)
    }

    /// Each as its name with its provider.
    pub fn keys(&self) -> BTreeSet<String> {
        self.samples()
            .filter_map(|sample| Some(super::shown(Label::of(&sample.value.0)?.0.to_string().as_bytes())))
            .collect()
    }
}
