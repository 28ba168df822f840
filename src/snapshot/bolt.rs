//! Just enough of bbolt's file format to find a snapshot's revision with a few small reads.

use std::ops::Range;

use futures::future::BoxFuture;

use crate::diagnostic::Diagnostic;

const MAGIC: u64 = 0xED0C_DAED;
/// The size of a page's header, of each element that follows it, and of a bucket's header.
const SLOT: u64 = 16;
const BRANCH: u64 = 1;
const LEAF: u64 = 2;
const WINDOW: u64 = 64 << 10;
/// Ends the walk through a file whose pages form a loop.
const DEEPEST: usize = 32;

pub type Fetch<'a> = dyn Fn(Range<u64>) -> BoxFuture<'a, Result<Vec<u8>, Diagnostic>> + Sync + 'a;

/// The first meta page. In a snapshot both describe the same tree.
#[derive(Debug)]
pub struct Header {
    /// bbolt writes in the byte order of its machine.
    big_endian: bool,
    pub page_size: u64,
    root: u64,
    /// Of all the pages together.
    pub size: u64,
}

impl Header {
    pub const BYTES: u64 = 80;

    pub fn parse(head: &[u8]) -> Option<Self> {
        let big_endian =
            [false, true].into_iter().find(|big| head.get(16..20).map(|b| number(b, *big)) == Some(MAGIC))?;
        let field = |range: Range<usize>| head.get(range).map(|bytes| number(bytes, big_endian));
        let page_size = field(24..28).filter(|size| size.is_power_of_two() && *size >= 512)?;
        let size = field(56..64).filter(|pages| *pages >= 2)?.checked_mul(page_size)?;
        Some(Self { big_endian, page_size, root: field(32..40)?, size })
    }
}

fn number(bytes: &[u8], big_endian: bool) -> u64 {
    let shift = |sum: u64, byte: &u8| sum << 8 | u64::from(*byte);
    if big_endian { bytes.iter().fold(0, shift) } else { bytes.iter().rev().fold(0, shift) }
}

enum Stop {
    Unreadable(Diagnostic),
    /// The file is not laid out as expected.
    Strange,
}

/// The revision at which etcd would start from this file: that of its newest key, or of a later compaction.
pub async fn revision<'a>(header: &'a Header, fetch: &'a Fetch<'a>) -> Result<Option<i64>, Diagnostic> {
    match (Walk { header, fetch, start: 0, window: Vec::new() }).revision().await {
        Ok(revision) => Ok(Some(revision)),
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
}

impl Walk<'_> {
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
        for _ in 0..DEEPEST {
            let (kind, count) = (self.number(page + 8, 2).await?, self.number(page + 10, 2).await?);
            let mut below = None;
            for index in (0..count).rev() {
                let element = self.element(page + SLOT * (index + 1), kind).await?;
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

    async fn element(&mut self, at: u64, kind: u64) -> Result<Element, Stop> {
        let fields = match kind {
            BRANCH => at,
            LEAF => at + 4,
            _ => return Err(Stop::Strange),
        };
        let start = at + self.number(fields, 4).await?;
        let end = start + self.number(fields + 4, 4).await?;
        if kind == LEAF {
            return Ok(Element { key: start..end, value: end });
        }
        let child = self.number(at + 8, 8).await?;
        Ok(Element { key: start..end, value: self.page(child)? })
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
