//! Which deletion `--before-deletion` undoes, as far as one snapshot's history shows.
//!
//! etcd keeps no times, so a deletion is told from the keys' lives. It begins where the most of the lost keys were last
//! alive together, and takes in each key that was alive when one of those went.

use std::collections::{BTreeMap, BTreeSet};

use super::selection::{Life, greatest_loss};
use super::{Collector, Held, Selection};
use crate::etcd::store::{Contents, Visitor, Write};
use crate::kubernetes::registry::ObjectKey;

/// The chosen keys that the cluster holds and is not deleting, each with the revision that created it.
pub struct Present(BTreeMap<Vec<u8>, i64>);

impl Present {
    pub fn of(live: &Collector) -> Self {
        let is_whole = |key: &Vec<u8>| live.lives.get(key).is_none_or(|life| end(live, key, life).is_none());
        Self(live.keys.iter().filter(|(key, _)| is_whole(key)).map(|(key, held)| (key.clone(), held.created)).collect())
    }

    pub fn lacks(&self, key: &[u8]) -> bool {
        !self.0.contains_key(key)
    }
}

#[derive(Clone, Copy)]
struct Loss<'a> {
    key: &'a [u8],
    began: i64,
    ended: i64,
    /// It has not been created again.
    is_missing: bool,
}

/// Why an older snapshot may know better.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// It seems to have been under way where the history begins.
    CutShort,
    /// Its keys were short-lived or are all back, so it may be only the usual coming and going.
    Trifling,
}

pub struct Deletion {
    /// The last before it began.
    pub revision: i64,
    pub doubt: Option<Doubt>,
    /// Missing keys that went at other times.
    pub unrelated: Vec<Vec<u8>>,
    /// Each key with the last revision at which it was whole. Empty for a namespace, of which all is taken at `revision`.
    until: BTreeMap<Vec<u8>, i64>,
    selection: Selection,
}

impl Deletion {
    /// `None` if nothing was lost, or if the history begins within the deletion of the namespace.
    pub fn find(history: &Collector, contents: &Contents, present: &Present) -> Option<Self> {
        let (losses, after, selection) =
            (losses(history, contents, present), contents.revision() + 1, &history.selection);
        if let Some(first) = emptying(history, &losses, after) {
            let (until, unrelated, selection) = (BTreeMap::new(), Vec::new(), selection.clone());
            let whole = Self { revision: first - 1, doubt: None, unrelated, until, selection };
            return (first > contents.compacted).then_some(whole);
        }
        // Of a key that Kubernetes had marked before the history begins, no whole value is left.
        let (whole, marked): (Vec<Loss<'_>>, Vec<Loss<'_>>) = losses.iter().partition(|loss| loss.began < loss.ended);
        let mut lost = together(&whole);
        if !lost.iter().any(|loss| loss.is_missing) {
            let undone = lost.iter().map(|loss| loss.ended).min()?;
            let later: Vec<_> = whole.iter().copied().filter(|loss| loss.is_missing && loss.ended > undone).collect();
            lost = if later.is_empty() { lost } else { together(&later) };
        }
        let is_one_request = drop_singles_before_a_wipe(&mut lost, history, after);
        let is_cut = marked.iter().any(|loss| loss.is_missing) || follows_on(&lost, contents.compacted, after);
        let is_short_lived = contents.compacted > 0 && lost.iter().all(|loss| loss.began > contents.compacted);
        let doubt = if !lost.iter().any(|loss| loss.is_missing) {
            Some(Doubt::Trifling)
        } else if is_one_request || selection.key.is_some() {
            None
        } else if is_cut {
            Some(Doubt::CutShort)
        } else {
            (is_short_lived && lost.iter().all(|loss| loss.ended < after)).then_some(Doubt::Trifling)
        };
        // One that it took, that came back and has gone again, is missing like the others.
        let ends = || lost.iter().map(|loss| loss.ended);
        let span = ends().min()?..=ends().max()?;
        let was_taken = |loss: &&Loss<'_>| {
            let earlier = history.earlier_lives.get(loss.key).and_then(|life| end(history, loss.key, life));
            loss.is_missing && earlier.is_some_and(|ended| span.contains(&ended))
        };
        if lost.iter().any(|loss| loss.is_missing) {
            lost.extend(whole.iter().filter(was_taken));
        }
        let until: BTreeMap<Vec<u8>, i64> = lost.iter().map(|loss| (loss.key.to_vec(), loss.ended - 1)).collect();
        let unrelated = whole.iter().filter(|loss| loss.is_missing && !until.contains_key(loss.key));
        let unrelated = unrelated.map(|loss| loss.key.to_vec()).collect();
        Some(Self { revision: *until.values().min()?, doubt, unrelated, until, selection: selection.clone() })
    }

    /// Whether Kubernetes deleted the whole namespace.
    pub fn is_emptying(&self) -> bool {
        self.until.is_empty()
    }

    /// None are listed for a whole namespace.
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.until.keys().map(Vec::as_slice)
    }

    pub fn picker(self) -> Picker {
        Picker { deletion: self, keys: BTreeMap::new() }
    }
}

/// The mark on an encrypted namespace shows only in the writes around it.
fn end(history: &Collector, key: &[u8], life: &Life) -> Option<i64> {
    let namespace = ObjectKey::parse(&history.selection.registry, key).filter(ObjectKey::is_namespace);
    let marked = namespace.and_then(|key| history.encrypted.last(key.name, life.ended.unwrap_or(i64::MAX)));
    marked.map(|(first, _)| first).filter(|first| *first >= life.began).or(life.ended)
}

/// The last loss of each key. One that the snapshot still holds, and the cluster does not, went just after it.
fn losses<'a>(history: &'a Collector, contents: &Contents, present: &Present) -> Vec<Loss<'a>> {
    let loss = |(key, life): (&'a Vec<u8>, &Life)| {
        let has_gone_since = history.keys.get(key).is_some_and(|held| present.0.get(key) != Some(&held.created));
        let last = end(history, key, life).or(has_gone_since.then(|| contents.revision() + 1));
        let earlier = || history.earlier_lives.get(key).and_then(|life| Some((life.began, end(history, key, life)?)));
        let (began, ended) = last.map(|ended| (life.began, ended)).or_else(earlier)?;
        Some(Loss { key, began, ended, is_missing: present.lacks(key) })
    };
    history.lives.iter().filter(|(key, _)| history.selection.takes(key)).filter_map(loss).collect()
}

/// Where Kubernetes began to delete the namespace, unless that has been created again and has lost more since.
fn emptying(history: &Collector, losses: &[Loss<'_>], after: i64) -> Option<i64> {
    let (first, last) = history.last_emptying()?;
    let namespace = history.selection.namespace_key()?;
    let is_back = history.lives.get(namespace.as_bytes()).is_some_and(|life| life.began > last);
    let missing = || losses.iter().filter(|loss| loss.is_missing && loss.ended >= first);
    let (all, since) = (missing().count(), missing().filter(|loss| loss.ended > last).count());
    let has_gone_again = losses.iter().any(|loss| loss.key == namespace.as_bytes() && loss.ended == after);
    (!is_back || !has_gone_again && since * 2 <= all).then_some(first)
}

fn together<'a>(losses: &[Loss<'a>]) -> Vec<Loss<'a>> {
    let Some(first) = greatest_loss(losses.iter().map(|loss| (loss.began, loss.ended))) else { return Vec::new() };
    let core = losses.iter().filter(|loss| loss.began < first && first <= loss.ended);
    let ends: BTreeSet<i64> = core.map(|loss| loss.ended).collect();
    losses.iter().copied().filter(|loss| ends.range(loss.began + 1..=loss.ended).next().is_some()).collect()
}

/// If one request deleted all that were left, and they were the most, then keys that went singly before it were meant
/// to go. Returns whether that request is the whole deletion.
fn drop_singles_before_a_wipe(lost: &mut Vec<Loss<'_>>, history: &Collector, after: i64) -> bool {
    let mut counts: BTreeMap<i64, usize> = BTreeMap::new();
    lost.iter().for_each(|loss| *counts.entry(loss.ended).or_default() += 1);
    let Some((wipe, count)) = counts.pop_last().filter(|(ended, _)| *ended < after) else { return false };
    let has_survivors = history.lives.values().any(|life| life.began < wipe && life.ended.is_none_or(|end| end > wipe));
    let is_one = count > 1 && count * 2 > lost.len() && !has_survivors && counts.values().all(|count| *count == 1);
    lost.retain(|loss| !is_one || loss.ended == wipe);
    is_one
}

/// Whether the keys went at a pace at which others may have gone just before the compaction.
fn follows_on(lost: &[Loss<'_>], compacted: i64, after: i64) -> bool {
    let ends: BTreeSet<i64> = lost.iter().map(|loss| loss.ended).filter(|ended| *ended < after).collect();
    let mut gaps: Vec<i64> = ends.iter().zip(ends.iter().skip(1)).map(|(one, next)| next - one).collect();
    gaps.sort_unstable();
    let usual = gaps.get(gaps.len() / 2).copied().unwrap_or(1);
    compacted > 0 && ends.first().is_some_and(|first| first - compacted <= usual.saturating_mul(2))
}

/// Takes each key of a deletion as it last was, in a second walk.
pub struct Picker {
    deletion: Deletion,
    pub keys: BTreeMap<Vec<u8>, Held>,
}

impl Visitor for Picker {
    fn visit(&mut self, write: &Write<'_>) {
        let Deletion { revision, until, selection, .. } = &self.deletion;
        let last = if until.is_empty() { selection.takes(write.key).then_some(revision) } else { until.get(write.key) };
        if last.is_some_and(|last| write.revision <= *last) {
            match write.is_deletion {
                true => self.keys.remove(write.key),
                false => self.keys.insert(write.key.to_vec(), Held::of(write, true)),
            };
        }
    }
}
