//! When Kubernetes began to delete a namespace whose value is encrypted, told from the order of the writes.
//!
//! The API server marks the Namespace with one write, and from then on lets nothing be created in it. A controller then
//! deletes its objects, writes its status, and in the end deletes it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;

use crate::etcd::store::Write;
use crate::kubernetes::object;
use crate::kubernetes::registry::ObjectKey;

/// Kubernetes makes these again at once, unless it is deleting their namespace.
const FIXTURES: [(&str, &str); 2] = [("serviceaccounts", "default"), ("configmaps", "kube-root-ca.crt")];
/// The bytes that the mark adds: a time, and a longer name for the phase.
const MARK: RangeInclusive<usize> = 15..=17;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Event {
    /// The Namespace itself, with the size of its value.
    Written(usize),
    Created {
        is_fixture: bool,
    },
    Updated,
    Deleted {
        is_fixture: bool,
    },
}

/// One life of a namespace.
#[derive(Default)]
struct Life {
    events: Vec<(i64, Event)>,
    deleted: Option<i64>,
}

pub struct Emptyings {
    registry: String,
    /// Hashes of the keys that exist, which tell a creation from an update.
    objects: HashSet<u64>,
    hasher: RandomState,
    lives: BTreeMap<String, Vec<Life>>,
}

impl Emptyings {
    pub fn new(registry: &str) -> Self {
        Self { registry: registry.into(), objects: HashSet::new(), hasher: RandomState::new(), lives: BTreeMap::new() }
    }

    pub fn visit(&mut self, write: &Write<'_>) {
        let Some(key) = ObjectKey::parse(&self.registry, write.key).filter(|_| !write.is_leased) else { return };
        if key.is_namespace() {
            return self.visit_namespace(key.name, write);
        }
        let Some(namespace) = key.namespace else { return };
        let (hash, is_fixture) = (self.hasher.hash_one(write.key), FIXTURES.contains(&(key.resource, key.name)));
        let event = if !write.is_deletion {
            if self.objects.insert(hash) { Event::Created { is_fixture } } else { Event::Updated }
        } else if self.objects.remove(&hash) {
            Event::Deleted { is_fixture }
        } else {
            return;
        };
        if let Some(life) = self.current(namespace) {
            life.events.push((write.revision, event));
        }
    }

    fn current(&mut self, namespace: &str) -> Option<&mut Life> {
        self.lives.get_mut(namespace)?.last_mut().filter(|life| life.deleted.is_none())
    }

    fn visit_namespace(&mut self, name: &str, write: &Write<'_>) {
        let value = write.value();
        let written = (write.revision, Event::Written(value.len()));
        match self.current(name) {
            Some(life) if write.is_deletion => life.deleted = Some(write.revision),
            Some(life) => life.events.push(written),
            None if object::is_encrypted(&value) => {
                self.lives.entry(name.to_owned()).or_default().push(Life { events: vec![written], deleted: None });
            }
            None => {}
        }
    }

    /// Of the last deletion that had begun by that revision: its first revision, and its last if it has ended.
    pub fn last(&self, namespace: &str, revision: i64) -> Option<(i64, Option<i64>)> {
        let mut lives = self.lives.get(namespace)?.iter().rev();
        lives.find_map(|life| Some((life.marked().filter(|marked| *marked <= revision)?, life.deleted)))
    }

    /// The namespaces that Kubernetes was deleting at that revision.
    pub fn under_way(&self, revision: i64) -> BTreeSet<String> {
        let is_ending =
            |name: &&String| self.last(name, revision).is_some_and(|(_, end)| end.is_none_or(|end| revision < end));
        self.lives.keys().filter(is_ending).cloned().collect()
    }
}

impl Life {
    fn after(&self, start: usize, wanted: impl Fn(Event) -> bool) -> Option<usize> {
        self.events.iter().enumerate().skip(start + 1).find(|(_, (_, event))| wanted(*event)).map(|(at, _)| at)
    }

    fn size(&self, at: usize) -> Option<usize> {
        if let (_, Event::Written(size)) = self.events.get(at)? { Some(*size) } else { None }
    }

    fn has_grown_by_a_mark(&self, at: usize) -> bool {
        let before = (0..at).rev().find_map(|earlier| self.size(earlier));
        self.size(at).zip(before).is_some_and(|(size, before)| MARK.contains(&size.saturating_sub(before)))
    }

    /// The place of a deletion in the controller's first pass, or the end if it had nothing to delete.
    fn first_pass(&self) -> Option<usize> {
        let last = |wanted: fn(Event) -> bool| self.events.iter().rposition(|(_, event)| wanted(*event)).unwrap_or(0);
        let is_written = |event| matches!(event, Event::Written(_));
        let furnished = last(|event| event == Event::Created { is_fixture: true });
        let stripped = self.after(furnished, |event| event == Event::Deleted { is_fixture: true });
        if let Some(stripped) = stripped.filter(|at| self.after(*at, is_written).is_some()) {
            return Some(stripped);
        }
        // Without that sign, only its end shows that a write was more than a new label.
        self.deleted?;
        let written = self.after(last(|event| matches!(event, Event::Created { .. })), is_written)?;
        Some(self.after(written, |event| matches!(event, Event::Deleted { .. })).unwrap_or(self.events.len()))
    }

    /// The revision of the mark, which is among the last writes to the Namespace before the first pass.
    fn marked(&self) -> Option<i64> {
        let pass = self.first_pass()?;
        let last = (0..pass).rev().find(|at| self.size(*at).is_some())?;
        let first = (1..=last).rev().take_while(|at| self.size(*at).is_some()).last().unwrap_or(last);
        // With nothing to delete, the status follows the mark directly.
        let likeliest = if pass < self.events.len() { last } else { first };
        let mark = (first..=last).rev().find(|at| self.has_grown_by_a_mark(*at)).unwrap_or(likeliest);
        Some(self.events.get(mark)?.0)
    }
}
