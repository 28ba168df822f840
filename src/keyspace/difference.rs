//! Which keys differ between two states. Each is first reduced to hashes, so only the keys that differ are ever held.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use super::Selection;
use crate::etcd::store::{Visitor, Write};

/// For each key, the hash of its value and the revision that wrote it.
pub struct Summary {
    selection: Selection,
    hasher: RandomState,
    keys: HashMap<u64, (u64, i64)>,
}

impl Summary {
    /// For the earlier state, which is at the selection's revision, and for the later, which is at its snapshot's last.
    pub fn pair(selection: &Selection) -> (Self, Self) {
        let hasher = RandomState::new();
        let summary = |selection| Self { selection, hasher: hasher.clone(), keys: HashMap::new() };
        (summary(selection.clone()), summary(Selection { revision: None, ..selection.clone() }))
    }
}

impl Visitor for Summary {
    fn visit(&mut self, write: &Write<'_>) {
        if self.selection.revision.is_some_and(|last| write.revision > last) || !self.selection.takes(write.key) {
            return;
        }
        let key = self.hasher.hash_one(write.key);
        match write.is_deletion {
            true => self.keys.remove(&key),
            false => self.keys.insert(key, (self.hasher.hash_one(write.value()), write.revision)),
        };
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Added,
    Removed,
    Changed,
}

/// A key as it is now, or as it was if it has been removed.
pub struct Difference {
    pub key: Box<[u8]>,
    pub change: Change,
    pub revision: i64,
    pub size: u64,
    pub is_leased: bool,
}

/// Finds the keys behind some hashes, in a second walk.
pub struct Namer {
    summary: Summary,
    /// What a key of the summary is, unless it is in `changed`.
    change: Change,
    changed: HashSet<u64>,
    pub found: Vec<Difference>,
}

impl Visitor for Namer {
    fn visit(&mut self, write: &Write<'_>) {
        let hash = self.summary.hasher.hash_one(write.key);
        if !write.is_deletion && self.summary.keys.get(&hash).is_some_and(|(_, revision)| *revision == write.revision) {
            self.found.push(Difference {
                key: write.key.into(),
                change: if self.changed.contains(&hash) { Change::Changed } else { self.change },
                revision: write.revision,
                size: write.value().len() as u64,
                is_leased: write.is_leased,
            });
        }
    }
}

/// A namer for each state, and how many keys are the same in both.
pub fn compare(mut earlier: Summary, mut later: Summary) -> (Namer, Namer, usize) {
    let (mut changed, all) = (HashSet::new(), later.keys.len());
    later.keys.retain(|key, (value, _)| match earlier.keys.remove(key) {
        Some((old, _)) => old != *value && changed.insert(*key),
        None => true,
    });
    let same = all - later.keys.len();
    let namer = |mut summary: Summary, change, changed| {
        summary.keys.shrink_to_fit();
        Namer { summary, change, changed, found: Vec::new() }
    };
    (namer(earlier, Change::Removed, HashSet::new()), namer(later, Change::Added, changed), same)
}
