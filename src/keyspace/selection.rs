//! Some keys as they were at one revision.

use std::collections::{BTreeMap, BTreeSet};

use super::emptying::Emptyings;
use crate::diagnostic::Diagnostic;
use crate::etcd::Value;
use crate::etcd::store::{Contents, Visitor, Write};
use crate::kubernetes::object;
use crate::kubernetes::registry::{NAMESPACES, ObjectKey};

/// A key must meet every part that is set.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub key: Option<String>,
    pub prefix: Option<String>,
    pub namespace: Option<String>,
    /// The API server's `--etcd-prefix`.
    pub registry: String,
    /// `None` is the snapshot's last.
    pub revision: Option<i64>,
}

impl Selection {
    pub(super) fn takes(&self, key: &[u8]) -> bool {
        let is_within =
            |namespace: &String| ObjectKey::parse(&self.registry, key).is_some_and(|key| key.belongs_to(namespace));
        // A key that is not text is named as `keys list` shows it.
        let escaped = |wanted: &str| wanted.contains('\\').then(|| super::shown(key));
        self.key.as_ref().is_none_or(|wanted| wanted.as_bytes() == key || escaped(wanted).as_ref() == Some(wanted))
            && self.prefix.as_ref().is_none_or(|prefix| {
                key.starts_with(prefix.as_bytes()) || escaped(prefix).is_some_and(|key| key.starts_with(prefix))
            })
            && self.namespace.as_ref().is_none_or(is_within)
    }

    /// The revision that the keys are from, provided that the snapshot holds all of it.
    pub fn revision_in(&self, contents: &Contents, source: &str) -> Result<i64, Diagnostic> {
        let (oldest, newest) = (contents.compacted.max(1), contents.revision());
        match self.revision {
            Some(wanted) if wanted < oldest => {
                Err(Diagnostic::new(format!("revision {wanted} has been compacted away in {source}"))
                    .detail(format!("its history runs from {oldest} to {newest}"))
                    .hint("use --from with a backup from before then; `etcdform backup list` shows them"))
            }
            Some(wanted) if wanted > newest => {
                Err(Diagnostic::new(format!("{source} has not reached revision {wanted}"))
                    .hint(format!("name one from {oldest} to {newest}")))
            }
            wanted => Ok(wanted.unwrap_or(newest)),
        }
    }

    pub fn namespace_key(&self) -> Option<String> {
        self.namespace.as_ref().map(|name| format!("{}/{NAMESPACES}/{name}", self.registry.trim_end_matches('/')))
    }
}

#[derive(Clone, Debug)]
pub struct Held {
    pub revision: i64,
    pub size: u64,
    pub created: i64,
    pub is_leased: bool,
    /// Empty unless values were asked for.
    pub value: Value,
}

impl Held {
    pub(super) fn of(write: &Write<'_>, keeps_value: bool) -> Self {
        let value = write.value();
        let (size, value) = (value.len() as u64, if keeps_value { Value(value.into()) } else { Value::default() });
        Self { revision: write.revision, created: write.created, size, is_leased: write.is_leased, value }
    }
}

pub struct Collector {
    pub(super) selection: Selection,
    keeps_values: bool,
    namespace_key: Option<String>,
    pub keys: BTreeMap<Vec<u8>, Held>,
    /// Those that are gone, with the revision of their deletion.
    deleted: BTreeMap<Vec<u8>, i64>,
    /// The last life of each key that belongs to no lease, and of the namespace.
    pub(super) lives: BTreeMap<Vec<u8>, Life>,
    /// The life before that, of those that were created again.
    pub(super) earlier_lives: BTreeMap<Vec<u8>, Life>,
    /// The first and the latest revision of the namespace's last deletion by Kubernetes, even if it has been created again.
    emptying: Option<(i64, i64)>,
    /// The same for namespaces whose values cannot be read.
    pub(super) encrypted: Emptyings,
}

#[derive(Clone, Copy)]
pub(super) struct Life {
    pub began: i64,
    /// When it was deleted, or Kubernetes marked it for deletion, whichever came first.
    pub ended: Option<i64>,
    is_gone: bool,
}

impl Visitor for Collector {
    fn visit(&mut self, write: &Write<'_>) {
        // What came later tells what a write was.
        self.encrypted.visit(write);
        if self.selection.revision.is_some_and(|last| write.revision > last) {
            return;
        }
        let is_taken = self.selection.takes(write.key);
        if is_taken || self.namespace_key.as_ref().is_some_and(|key| key.as_bytes() == write.key) {
            self.follow_life(write);
        }
        if !is_taken {
            return;
        }
        if write.is_deletion {
            // A lease that ends is no loss.
            if self.keys.remove(write.key).is_some_and(|held| !held.is_leased) {
                self.deleted.insert(write.key.to_vec(), write.revision);
            }
            return;
        }
        self.deleted.remove(write.key);
        self.keys.insert(write.key.to_vec(), Held::of(write, self.keeps_values));
    }
}

impl Collector {
    pub fn new(selection: &Selection, keeps_values: bool) -> Self {
        let (keys, deleted, namespace_key) = (BTreeMap::new(), BTreeMap::new(), selection.namespace_key());
        Self {
            selection: selection.clone(),
            keeps_values,
            namespace_key,
            keys,
            deleted,
            lives: BTreeMap::new(),
            earlier_lives: BTreeMap::new(),
            emptying: None,
            encrypted: Emptyings::new(&selection.registry),
        }
    }

    fn follow_life(&mut self, write: &Write<'_>) {
        let is_marked = || {
            ObjectKey::parse(&self.selection.registry, write.key).is_some()
                && object::metadata(&write.value()).is_some_and(|about| about.is_being_deleted)
        };
        let (ends, known) = (write.is_deletion || is_marked(), self.lives.get(write.key).copied());
        if write.is_leased || write.is_deletion && known.is_none() {
            self.lives.remove(write.key);
            return;
        }
        let goes_on = known.filter(|life| !life.is_gone && (ends || life.ended.is_none()));
        if let Some(earlier) = known.filter(|_| goes_on.is_none()) {
            self.earlier_lives.insert(write.key.to_vec(), earlier);
        }
        let life = goes_on.unwrap_or(Life { began: write.revision, ended: None, is_gone: false });
        let ended = life.ended.or(ends.then_some(write.revision));
        self.lives.insert(write.key.to_vec(), Life { ended, is_gone: write.is_deletion, ..life });
        if self.namespace_key.as_ref().is_some_and(|key| key.as_bytes() == write.key) {
            // Kubernetes marks it before it empties it. By hand, its key may just as well be the last to go.
            let is_by_hand = write.is_deletion && life.ended.is_none();
            self.emptying = ended.map(|first| (first, write.revision)).or(self.emptying).filter(|_| !is_by_hand);
        }
    }

    fn namespace_life(&self) -> Option<&Life> {
        self.lives.get(self.namespace_key.as_ref()?.as_bytes())
    }

    pub fn revision(&self, contents: &Contents, source: &str) -> Result<i64, Diagnostic> {
        self.selection.revision_in(contents, source)
    }

    /// Whether Kubernetes was already emptying the namespace.
    pub fn is_namespace_ending(&self) -> bool {
        self.namespace_life().is_some_and(|life| life.ended.is_some() && !life.is_gone)
            || self.selection.namespace.as_ref().is_some_and(|name| self.ending_namespaces().contains(name))
    }

    /// The encrypted namespaces that Kubernetes was already emptying.
    pub fn ending_namespaces(&self) -> BTreeSet<String> {
        self.encrypted.under_way(self.selection.revision.unwrap_or(i64::MAX))
    }

    pub(super) fn last_emptying(&self) -> Option<(i64, i64)> {
        let (name, revision) = (self.selection.namespace.as_ref()?, self.selection.revision.unwrap_or(i64::MAX));
        self.emptying.max(self.encrypted.last(name, revision).map(|(first, last)| (first, last.unwrap_or(i64::MAX))))
    }

    /// The last revision before the namespace began to be deleted, or else the last at which the most of the keys that
    /// are gone or going were still whole.
    pub fn revision_before_loss(&self, contents: &Contents) -> Option<i64> {
        let (greatest, is_whole) =
            (self.greatest_loss(), self.namespace_life().is_some_and(|life| life.ended.is_none()));
        let is_whole = is_whole && !self.is_namespace_ending();
        let emptying = self.last_emptying().filter(|(_, last)| !is_whole || greatest.is_some_and(|loss| loss <= *last));
        let ended = emptying.map(|(first, _)| first).or(greatest)?;
        Some(ended - 1).filter(|revision| *revision >= contents.compacted)
    }

    fn greatest_loss(&self) -> Option<i64> {
        greatest_loss(self.lives.values().filter_map(|life| Some((life.began, life.ended?))))
    }

    pub fn deleted(&self) -> &BTreeMap<Vec<u8>, i64> {
        &self.deleted
    }
}

/// Of lives that each began and ended, the end just before which the most were alive. Of equals, the last.
pub(super) fn greatest_loss(lives: impl Iterator<Item = (i64, i64)>) -> Option<i64> {
    let (mut beginnings, mut ends): (Vec<i64>, Vec<i64>) = lives.unzip();
    beginnings.sort_unstable();
    ends.sort_unstable();
    let before = |revisions: &[i64], end: i64| revisions.partition_point(|revision| *revision < end);
    ends.iter().copied().max_by_key(|end| before(&beginnings, *end).saturating_sub(before(&ends, *end)))
}
