//! What fills a database. It looks at no value, only at its length.

use std::collections::HashMap;

use serde::Serialize;

use super::shown;
use crate::etcd::store::{Contents, Visitor, Write};
use crate::kubernetes::registry::ObjectKey;

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Share {
    pub keys: u64,
    /// The latest value of each key that exists.
    pub live: u64,
    /// Earlier values, and deleted keys.
    pub history: u64,
    pub revisions: u64,
}

impl Share {
    fn add(&mut self, other: Self) {
        let Self { keys, live, history, revisions } = *self;
        *self = Self {
            keys: keys + other.keys,
            live: live + other.live,
            history: history + other.history,
            revisions: revisions + other.revisions,
        };
    }

    pub fn size(&self) -> u64 {
        self.live + self.history
    }
}

/// Kept small, since there is one for every key.
#[derive(Clone, Copy, Default)]
struct OfKey {
    history: u64,
    live: u32,
    revisions: u32,
}

#[derive(Default)]
pub struct Tally(HashMap<Box<[u8]>, OfKey>);

impl Visitor for Tally {
    fn visit(&mut self, write: &Write<'_>) {
        let count = |key: &mut OfKey| {
            let size = u32::try_from(write.size()).unwrap_or(u32::MAX);
            let (live, gone) = if write.is_deletion { (0, size) } else { (size, 0) };
            let history = key.history + u64::from(key.live) + u64::from(gone);
            *key = OfKey { history, live, revisions: key.revisions.saturating_add(1) };
        };
        match self.0.get_mut(write.key) {
            Some(key) => count(key),
            None => count(self.0.entry(write.key.into()).or_default()),
        }
    }
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Named {
    pub name: String,
    #[serde(flatten)]
    pub share: Share,
}

#[derive(Debug, Serialize)]
pub struct Usage {
    pub revision: i64,
    pub compacted: i64,
    pub size: u64,
    #[serde(flatten)]
    pub all: Share,
    /// Pages that hold nothing.
    pub free: u64,
    /// The unfilled ends of pages, and etcd's own records.
    pub overhead: u64,
    /// Each list has the largest first.
    pub resources: Vec<Named>,
    pub namespaces: Vec<Named>,
    /// Of the keys that are not Kubernetes' objects.
    pub prefixes: Vec<Named>,
    pub most_history: Vec<Named>,
    pub defrag_would_free: u64,
    /// An estimate, for compacting up to the last revision and then defragmenting.
    pub compaction_and_defrag_would_free: u64,
}

/// Up to its second slash, not counting one at its start.
fn prefix_of(key: &[u8]) -> String {
    let ends = key.iter().enumerate().skip(1).filter(|(_, byte)| **byte == b'/').take(2).last();
    ends.and_then(|(end, _)| key.get(..=end)).map_or_else(|| "(no prefix)".to_owned(), shown)
}

fn largest(shares: HashMap<String, Share>, top: usize) -> Vec<Named> {
    let mut all: Vec<Named> = shares.into_iter().map(|(name, share)| Named { name, share }).collect();
    all.sort_by(|a, b| b.share.size().cmp(&a.share.size()).then_with(|| a.name.cmp(&b.name)));
    all.truncate(top);
    all
}

impl Tally {
    /// `top` is the length of each list.
    pub fn usage(&self, contents: &Contents, size: u64, registry: &str, top: usize) -> Usage {
        let [mut resources, mut namespaces, mut prefixes] = [(); 3].map(|()| HashMap::<String, Share>::new());
        let share = |key: &OfKey| Share {
            keys: u64::from(key.live > 0),
            live: key.live.into(),
            history: key.history,
            revisions: key.revisions.into(),
        };
        let mut all = Share::default();
        for (key, share) in self.0.iter().map(|(key, counts)| (key, share(counts))) {
            all.add(share);
            let Some(object) = ObjectKey::parse(registry, key) else {
                prefixes.entry(prefix_of(key)).or_default().add(share);
                continue;
            };
            resources.entry(shown(object.kind().as_bytes())).or_default().add(share);
            object.namespace.iter().for_each(|name| namespaces.entry(shown(name.as_bytes())).or_default().add(share));
        }
        let mut churning: Vec<_> = self.0.iter().filter(|(_, key)| key.history > 0).collect();
        churning.sort_unstable_by(|(a, of_a), (b, of_b)| of_b.history.cmp(&of_a.history).then_with(|| a.cmp(b)));
        let most_history =
            churning.iter().take(top).map(|(key, counts)| Named { name: shown(key), share: share(counts) });
        let free = size.saturating_sub(contents.bytes_in_use);
        // Pages are as full with history as with live data.
        let with_history = (u128::from(contents.bytes_in_use) * u128::from(all.history)).checked_div(all.size().into());
        let with_history = with_history.and_then(|bytes| u64::try_from(bytes).ok()).unwrap_or(0);
        Usage {
            revision: contents.revision(),
            compacted: contents.compacted,
            size,
            all,
            free,
            overhead: contents.bytes_in_use.saturating_sub(all.size()),
            resources: largest(resources, top),
            namespaces: largest(namespaces, top),
            prefixes: largest(prefixes, top),
            most_history: most_history.collect(),
            defrag_would_free: free,
            compaction_and_defrag_would_free: free + with_history.min(all.history.saturating_mul(2)),
        }
    }
}
