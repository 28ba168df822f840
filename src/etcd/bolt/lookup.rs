//! Finds a database's revision and members with a few small reads, while the file stays on its host.
//!
//! It is for members that are stopped or have no quorum. One that takes writes may reuse a page between two reads.

use std::ops::Range;

use futures::future::BoxFuture;

use super::{BRANCH, Header, LEAF, SLOT, number};
use crate::diagnostic::Diagnostic;

const WINDOW: u64 = 64 << 10;
/// Ends the walk through a file whose pages form a loop.
const MOST_PAGES: usize = 32;

type Fetch<'a> = dyn Fn(Range<u64>) -> BoxFuture<'a, Result<Vec<u8>, Diagnostic>> + Sync + 'a;

enum Stop {
    Unreadable(Diagnostic),
    /// The file is not laid out as expected.
    Strange,
}

/// The revision at which etcd would start from this file: that of its newest key, or of a later compaction.
pub async fn revision<'a>(header: &'a Header, fetch: &'a Fetch<'a>) -> Result<Option<i64>, Diagnostic> {
    unless_strange(Walk::new(header, fetch).revision().await)
}

/// Each value of the bucket `members`, and the index of the last entry that has been applied.
pub async fn members<'a>(header: &'a Header, fetch: &'a Fetch<'a>) -> Result<Option<(Vec<Vec<u8>>, u64)>, Diagnostic> {
    unless_strange(Walk::new(header, fetch).members().await)
}

/// Each key of the bucket `members_removed`.
pub async fn removed_members<'a>(header: &'a Header, fetch: &'a Fetch<'a>) -> Result<Option<Vec<Vec<u8>>>, Diagnostic> {
    unless_strange(Walk::new(header, fetch).each(b"members_removed", |element| element.key.clone()).await)
}

/// Where the file holds the index of the last applied entry, as eight bytes with the highest first.
pub async fn place_of_applied<'a>(header: &'a Header, fetch: &'a Fetch<'a>) -> Result<Option<u64>, Diagnostic> {
    Ok(unless_strange(Walk::new(header, fetch).place_of_applied().await)?.flatten())
}

fn unless_strange<T>(outcome: Result<T, Stop>) -> Result<Option<T>, Diagnostic> {
    match outcome {
        Ok(found) => Ok(Some(found)),
        Err(Stop::Strange) => Ok(None),
        Err(Stop::Unreadable(problem)) => Err(problem),
    }
}

/// Pages, keys and values are all known by their offset in the file.
struct Walk<'a> {
    header: &'a Header,
    fetch: &'a Fetch<'a>,
    start: u64,
    window: Vec<u8>,
}

struct Element {
    key: Range<u64>,
    /// For a branch, the child's page.
    value: u64,
    /// Only for a leaf.
    value_length: u64,
}

impl<'a> Walk<'a> {
    fn new(header: &'a Header, fetch: &'a Fetch<'a>) -> Self {
        Self { header, fetch, start: 0, window: Vec::new() }
    }

    /// One part of each of a bucket's elements.
    async fn each(&mut self, bucket: &[u8], part: fn(&Element) -> Range<u64>) -> Result<Vec<Vec<u8>>, Stop> {
        const MOST_VALUES: usize = 1000;
        let (mut waiting, mut values) = (vec![self.bucket(bucket).await?], Vec::new());
        for _ in 0..MOST_PAGES {
            let Some(page) = waiting.pop() else { return Ok(values) };
            let (kind, count) = self.kind_and_count(page).await?;
            for index in 0..count {
                let element = self.element(page, index, kind).await?;
                match kind {
                    BRANCH => waiting.push(element.value),
                    _ if values.len() == MOST_VALUES => return Err(Stop::Strange),
                    _ => {
                        let Range { start, end } = part(&element);
                        values.push(self.bytes(start, end - start).await?.to_vec());
                    }
                }
            }
        }
        Err(Stop::Strange)
    }

    async fn kind_and_count(&mut self, page: u64) -> Result<(u64, u64), Stop> {
        let kind = self.number(page + 8, 2).await?;
        if ![BRANCH, LEAF].contains(&kind) {
            return Err(Stop::Strange);
        }
        Ok((kind, self.number(page + 10, 2).await?))
    }

    async fn members(&mut self) -> Result<(Vec<Vec<u8>>, u64), Stop> {
        let values = self.each(b"members", |element| element.value..element.value + element.value_length).await?;
        let applied = match self.place_of_applied().await? {
            Some(place) => number(self.bytes(place, 8).await?, true),
            None => 0,
        };
        Ok((values, applied))
    }

    async fn place_of_applied(&mut self) -> Result<Option<u64>, Stop> {
        let meta = self.bucket(b"meta").await?;
        Ok(self.seek(meta, Some(b"consistent_index")).await?.map(|found| found.value))
    }

    async fn revision(&mut self) -> Result<i64, Stop> {
        let (keys, meta) = (self.bucket(b"key").await?, self.bucket(b"meta").await?);
        let mut places: Vec<u64> = self.seek(keys, None).await?.map(|last| last.key.start).into_iter().collect();
        for name in [&b"finishedCompactRev"[..], b"scheduledCompactRev"] {
            places.extend(self.seek(meta, Some(name)).await?.map(|found| found.value));
        }
        let mut revision = 1;
        for place in places {
            revision = revision.max(number(self.bytes(place, 8).await?, true));
        }
        i64::try_from(revision).map_err(|_| Stop::Strange)
    }

    /// A top-level bucket's first page, which a small bucket holds within its own value.
    async fn bucket(&mut self, name: &[u8]) -> Result<u64, Stop> {
        let value = self.seek(self.page(self.header.root)?, Some(name)).await?.ok_or(Stop::Strange)?.value;
        match self.number(value, 8).await? {
            0 => Ok(value + SLOT),
            root => self.page(root),
        }
    }

    /// The element with this key, or the last of all.
    async fn seek(&mut self, mut page: u64, key: Option<&[u8]>) -> Result<Option<Element>, Stop> {
        for _ in 0..MOST_PAGES {
            let (kind, count) = self.kind_and_count(page).await?;
            let mut below = None;
            for index in (0..count).rev() {
                let element = self.element(page, index, kind).await?;
                let stored = self.bytes(element.key.start, element.key.end - element.key.start).await?;
                if key.is_none_or(|key| stored == key || (kind == BRANCH && stored < key)) {
                    below = Some(element);
                    break;
                }
            }
            match below {
                Some(child) if kind == BRANCH => page = child.value,
                found => return Ok(found),
            }
        }
        Err(Stop::Strange)
    }

    async fn element(&mut self, page: u64, index: u64, kind: u64) -> Result<Element, Stop> {
        let at = page + SLOT * (index + 1);
        let fields = if kind == LEAF { at + 4 } else { at };
        let start = at + self.number(fields, 4).await?;
        let end = start + self.number(fields + 4, 4).await?;
        if kind == LEAF {
            return Ok(Element { key: start..end, value: end, value_length: self.number(fields + 8, 4).await? });
        }
        let child = self.number(at + 8, 8).await?;
        Ok(Element { key: start..end, value: self.page(child)?, value_length: 0 })
    }

    fn page(&self, id: u64) -> Result<u64, Stop> {
        id.checked_mul(self.header.page_size).filter(|offset| *offset < self.header.size).ok_or(Stop::Strange)
    }

    async fn number(&mut self, at: u64, length: u64) -> Result<u64, Stop> {
        let big_endian = self.header.big_endian;
        Ok(number(self.bytes(at, length).await?, big_endian))
    }

    async fn bytes(&mut self, at: u64, length: u64) -> Result<&[u8], Stop> {
        if at + length > self.header.size || length > WINDOW {
            return Err(Stop::Strange);
        }
        if at < self.start || at + length > self.start + self.window.len() as u64 {
            self.start = at - at % WINDOW;
            let end = self.header.size.min(self.start + 2 * WINDOW);
            self.window = (self.fetch)(self.start..end).await.map_err(Stop::Unreadable)?;
        }
        let from = usize::try_from(at - self.start).map_err(|_| Stop::Strange)?;
        self.window.get(from..from + length as usize).ok_or(Stop::Strange)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::etcd::bolt::MAGIC;
    use crate::fuzz;

    const PAGE: usize = 512;

    fn page(kind: u16, count: usize, rest: &[u8]) -> Vec<u8> {
        [&[0; 8][..], &kind.to_le_bytes(), &(count as u16).to_le_bytes(), &[0; 4], rest].concat()
    }

    fn leaves(pairs: &[(&[u8], &[u8])]) -> Vec<u8> {
        let (mut elements, mut data) = (Vec::new(), Vec::new());
        for (index, (key, value)) in pairs.iter().enumerate() {
            let position = 16 * (pairs.len() - index) + data.len();
            elements.extend([0, position, key.len(), value.len()].map(|field| (field as u32).to_le_bytes()).concat());
            data.extend([*key, *value].concat());
        }
        page(2, pairs.len(), &[elements, data].concat())
    }

    fn leaf(key: &[u8], value: &[u8]) -> Vec<u8> {
        leaves(&[(key, value)])
    }

    fn root(members: &[u8], applied: u64) -> Vec<u8> {
        let meta = [&[0; 16][..], &leaf(b"consistent_index", &applied.to_be_bytes())].concat();
        leaves(&[(b"members", members), (b"meta", &meta)])
    }

    fn meta(root: u64, transaction: u64) -> Vec<u8> {
        let fields = [0, 0, MAGIC, PAGE as u64, root, 0, 0, 7, transaction];
        fields.map(u64::to_le_bytes).concat()
    }

    /// Its older tree holds `members` inline. Its newer one has a branch above two leaves.
    fn database(newer: u64) -> Vec<u8> {
        let branch = page(1, 2, &[0_u64, 5, 0, 6].map(u64::to_le_bytes).concat());
        let pages = [
            meta(2, 8),
            meta(3, newer),
            root(&[&[0; 16][..], &leaf(b"1", b"inline")].concat(), 40),
            root(&[4_u64, 0].map(u64::to_le_bytes).concat(), 41),
            branch,
            leaf(b"1", b"one"),
            leaf(b"2", b"two"),
        ];
        pages.into_iter().flat_map(|page| page.into_iter().chain([0; PAGE]).take(PAGE)).collect()
    }

    fn members(file: &[u8]) -> Option<(Vec<Vec<u8>>, u64)> {
        let fetch = |range: Range<u64>| -> BoxFuture<'_, _> {
            let part = file.iter().skip(range.start as usize).take((range.end - range.start) as usize);
            Box::pin(std::future::ready(Ok(part.copied().collect())))
        };
        futures::executor::block_on(super::members(&Header::newer(file)?, &fetch)).unwrap()
    }

    #[test]
    fn a_bucket_is_read_from_the_newer_tree_whether_inline_or_branched() {
        assert_eq!(members(&database(7)), Some((vec![b"inline".to_vec()], 40)));
        assert_eq!(members(&database(9)), Some((vec![b"two".to_vec(), b"one".to_vec()], 41)));
        assert_eq!(members(&database(9)[..6 * PAGE]), None);
        assert_eq!(members(&[0; 8192]), None);
    }

    #[test]
    fn fuzzed_databases() {
        fuzz::bytes(&[&database(7), &database(9)], |file| members(file).is_some());
    }
}
