//! Some keys as they were at one revision.

use std::collections::BTreeMap;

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
    fn takes(&self, key: &[u8]) -> bool {
        let is_within =
            |namespace: &String| ObjectKey::parse(&self.registry, key).is_some_and(|key| key.belongs_to(namespace));
        self.key.as_ref().is_none_or(|wanted| wanted.as_bytes() == key)
            && self.prefix.as_ref().is_none_or(|prefix| key.starts_with(prefix.as_bytes()))
            && self.namespace.as_ref().is_none_or(is_within)
    }

    pub fn namespace_key(&self) -> Option<String> {
        self.namespace.as_ref().map(|name| format!("{}/{NAMESPACES}/{name}", self.registry.trim_end_matches('/')))
    }
}

#[derive(Clone, Debug)]
pub struct Held {
    pub revision: i64,
    pub size: u64,
    pub is_leased: bool,
    /// Empty unless values were asked for.
    pub value: Value,
}

pub struct Collector {
    selection: Selection,
    keeps_values: bool,
    namespace_key: Option<String>,
    pub keys: BTreeMap<Vec<u8>, Held>,
    /// Those that are gone, with the revision of their deletion.
    deleted: BTreeMap<Vec<u8>, i64>,
    /// When the namespace last began to be deleted, and whether it still is.
    ending: Option<(i64, bool)>,
}

impl Visitor for Collector {
    fn visit(&mut self, write: &Write<'_>) {
        if self.selection.revision.is_some_and(|last| write.revision > last) {
            return;
        }
        if self.namespace_key.as_ref().is_some_and(|key| key.as_bytes() == write.key) {
            let is_ending =
                !write.is_deletion && object::metadata(&write.value()).is_some_and(|about| about.is_being_deleted);
            self.ending = match self.ending {
                Some((since, was_ending)) if was_ending || !is_ending => Some((since, is_ending)),
                _ => is_ending.then_some((write.revision, true)),
            };
        }
        if !self.selection.takes(write.key) {
            return;
        }
        if write.is_deletion {
            // A lease that ends is no loss.
            if self.keys.remove(write.key).is_some_and(|held| !held.is_leased) {
                self.deleted.insert(write.key.to_vec(), write.revision);
            }
            return;
        }
        let value = write.value();
        let (size, value) =
            (value.len() as u64, if self.keeps_values { Value(value.into()) } else { Value::default() });
        self.deleted.remove(write.key);
        self.keys
            .insert(write.key.to_vec(), Held { revision: write.revision, size, is_leased: write.is_leased, value });
    }
}

impl Collector {
    pub fn new(selection: &Selection, keeps_values: bool) -> Self {
        let (keys, deleted, namespace_key) = (BTreeMap::new(), BTreeMap::new(), selection.namespace_key());
        Self { selection: selection.clone(), keeps_values, namespace_key, keys, deleted, ending: None }
    }

    /// The revision that the keys are from, provided that the snapshot holds all of it.
    pub fn revision(&self, contents: &Contents, source: &str) -> Result<i64, Diagnostic> {
        let (oldest, newest) = (contents.compacted.max(1), contents.revision());
        match self.selection.revision {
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

    /// Whether Kubernetes was already emptying the namespace.
    pub fn is_namespace_ending(&self) -> bool {
        self.ending.is_some_and(|(_, is_ending)| is_ending)
    }

    /// The last revision before the namespace began to be deleted, or else before the first key that is gone was.
    pub fn revision_before_loss(&self, contents: &Contents) -> Option<i64> {
        let began = self.ending.map(|(since, _)| since).or(self.deleted.values().copied().min())?;
        Some(began - 1).filter(|revision| *revision >= contents.compacted)
    }

    pub fn deleted(&self) -> &BTreeMap<Vec<u8>, i64> {
        &self.deleted
    }
}
