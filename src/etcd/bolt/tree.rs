//! Walks every page that a database uses, and checks each on the way. It holds only the pages from the root to one leaf.

use std::io;

use super::{BRANCH, Header, LEAF, SLOT, number};

const FREELIST: u64 = 0x10;
const IS_BUCKET: u64 = 1;
/// Far more than a sound tree has, and few enough for the stack.
const MOST_DEPTH: usize = 64;
/// A page with its overflow holds a few values at most, so a longer one is damage and must not be allocated.
const LONGEST_PAGE: u64 = 256 << 20;

pub trait ReadAt {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
}

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("page {page} {what}")]
    Damaged { page: u64, what: &'static str },
    #[error(transparent)]
    Unreadable(#[from] io::Error),
}

/// Is given each top-level bucket's name, keys and values, in order. An error says what is wrong with the page.
type Visit<'a> = dyn FnMut(&[u8], &[u8], &[u8]) -> Result<(), &'static str> + 'a;

/// Returns the bytes in the pages that are in use. The file must be at least as long as `header` says.
pub fn walk(file: &dyn ReadAt, header: &Header, visit: &mut Visit<'_>) -> Result<u64, Fault> {
    let mut tree = Tree::walked(file, header, None, visit)?;
    header.freelist.map(|page| tree.check_freelist(page)).transpose()?;
    Ok(tree.used.iter().map(|word| u64::from(word.count_ones())).sum::<u64>() * header.page_size)
}

/// Reads only the pages of one top-level bucket.
pub fn walk_bucket(file: &dyn ReadAt, header: &Header, name: &[u8], visit: &mut Visit<'_>) -> Result<(), Fault> {
    Tree::walked(file, header, Some(name), visit).map(drop)
}

struct Tree<'a, 'v> {
    only: Option<&'a [u8]>,
    file: &'a dyn ReadAt,
    header: &'a Header,
    visit: &'a mut Visit<'v>,
    /// A bit for each page.
    used: Vec<u64>,
}

#[derive(Default)]
struct Bucket<'a> {
    /// Empty for the root, which holds the top-level buckets.
    name: &'a [u8],
    /// The latest key so far. No key is empty.
    last: Vec<u8>,
}

fn damaged(page: u64, what: &'static str) -> Fault {
    Fault::Damaged { page, what }
}

fn part(bytes: &[u8], start: u64, length: u64) -> Option<&[u8]> {
    bytes.get(usize::try_from(start).ok()?..)?.get(..usize::try_from(length).ok()?)
}

impl<'a, 'v> Tree<'a, 'v> {
    fn walked(
        file: &'a dyn ReadAt,
        header: &'a Header,
        only: Option<&'a [u8]>,
        visit: &'a mut Visit<'v>,
    ) -> Result<Self, Fault> {
        let words = usize::try_from((header.size / header.page_size).div_ceil(64)).map_err(io::Error::other)?;
        let mut tree = Self { only, file, header, visit, used: vec![0; words] };
        tree.claim(0, 0, 2)?;
        tree.descend(0, header.root, &[], &mut Bucket::default(), 0)?;
        Ok(tree)
    }

    fn field(&self, page: u64, bytes: &[u8], start: u64, length: u64) -> Result<u64, Fault> {
        let field = part(bytes, start, length).ok_or(damaged(page, "lists more than it holds"))?;
        Ok(number(field, self.header.big_endian))
    }

    /// `from` is the page that names these.
    fn claim(&mut self, from: u64, first: u64, count: u64) -> Result<(), Fault> {
        let end = first.checked_add(count).filter(|end| *end <= self.header.size / self.header.page_size);
        for page in first..end.ok_or(damaged(from, "points past the end of the database"))? {
            let (word, bit) = (self.used.get_mut((page / 64) as usize), 1 << (page % 64));
            *word
                .filter(|word| **word & bit == 0)
                .ok_or(damaged(from, "points to a page that is in use elsewhere"))? |= bit;
        }
        Ok(())
    }

    /// With its overflow.
    fn read(&mut self, from: u64, page: u64) -> Result<Vec<u8>, Fault> {
        let size = self.header.page_size;
        self.claim(from, page, 1)?;
        if size > LONGEST_PAGE {
            return Err(damaged(0, "gives an impossible page size"));
        }
        let mut bytes = vec![0; size as usize];
        self.file.read_at(&mut bytes, page * size)?;
        if self.field(page, &bytes, 0, 8)? != page {
            let is_blank = bytes.iter().all(|byte| *byte == 0);
            return Err(damaged(page, if is_blank { "is all zeros" } else { "does not bear its own number" }));
        }
        let overflow = self.field(page, &bytes, 12, 4)?;
        if overflow * size > LONGEST_PAGE {
            return Err(damaged(page, "gives an impossible length"));
        }
        self.claim(page, page + 1, overflow)?;
        bytes.resize(((1 + overflow) * size) as usize, 0);
        self.file.read_at(bytes.get_mut(size as usize..).unwrap_or_default(), (page + 1) * size)?;
        Ok(bytes)
    }

    fn descend(
        &mut self,
        from: u64,
        page: u64,
        least: &[u8],
        bucket: &mut Bucket<'_>,
        depth: usize,
    ) -> Result<(), Fault> {
        let bytes = self.read(from, page)?;
        self.elements(page, &bytes, least, bucket, depth)
    }

    /// `bytes` are a page, or a small bucket within one. No key there may come before `least`.
    fn elements(
        &mut self,
        page: u64,
        bytes: &[u8],
        least: &[u8],
        bucket: &mut Bucket<'_>,
        depth: usize,
    ) -> Result<(), Fault> {
        let (kind, count) = (self.field(page, bytes, 8, 2)?, self.field(page, bytes, 10, 2)?);
        if !(kind == LEAF || kind == BRANCH && count > 0) || depth > MOST_DEPTH {
            return Err(damaged(page, "is neither a branch nor a leaf"));
        }
        let within = |start, length| part(bytes, start, length).ok_or(damaged(page, "lists more than it holds"));
        for at in (1..=count).map(|index| index * SLOT) {
            let fields = if kind == LEAF { at + 4 } else { at };
            let (start, length) = (at + self.field(page, bytes, fields, 4)?, self.field(page, bytes, fields + 4, 4)?);
            let key = within(start, length)?;
            if key < least || *key <= *bucket.last {
                return Err(damaged(page, "has its keys out of order"));
            }
            if kind == BRANCH {
                self.descend(page, self.field(page, bytes, at + 8, 8)?, key, bucket, depth + 1)?;
                continue;
            }
            key.clone_into(&mut bucket.last);
            let value = within(start + length, self.field(page, bytes, fields + 8, 4)?)?;
            if self.field(page, bytes, at, 4)? & IS_BUCKET == 0 {
                (self.visit)(bucket.name, key, value).map_err(|what| damaged(page, what))?;
                continue;
            }
            if bucket.name.is_empty() && self.only.is_some_and(|only| only != key) {
                continue;
            }
            let inner = &mut Bucket { name: if bucket.name.is_empty() { key } else { bucket.name }, last: Vec::new() };
            match self.field(page, value, 0, 8)? {
                0 => self.elements(page, value.get(SLOT as usize..).unwrap_or_default(), &[], inner, depth + 1)?,
                root => self.descend(page, root, &[], inner, depth + 1)?,
            }
        }
        Ok(())
    }

    /// etcd would write over a page that is listed as free.
    fn check_freelist(&mut self, page: u64) -> Result<(), Fault> {
        let bytes = self.read(0, page)?;
        if self.field(page, &bytes, 8, 2)? != FREELIST {
            return Err(damaged(page, "is not the list of free pages that it should be"));
        }
        let (first, count) = match self.field(page, &bytes, 10, 2)? {
            0xFFFF => (SLOT + 8, self.field(page, &bytes, SLOT, 8)?),
            count => (SLOT, count),
        };
        for index in 0..count {
            let free = self.field(page, &bytes, first + 8 * index, 8)?;
            let word = usize::try_from(free / 64).ok().and_then(|index| self.used.get(index));
            if word.is_none_or(|word| word & 1 << (free % 64) != 0) {
                return Err(damaged(page, "lists a page as free that is not"));
            }
        }
        Ok(())
    }
}
