//! bbolt's file format, in which etcd keeps its database.

mod lookup;
mod tree;

use std::ops::Range;

pub use self::lookup::{members, place_of_applied, removed_members, revision};
pub use self::tree::{Fault, ReadAt, walk, walk_bucket};

const MAGIC: u64 = 0xED0C_DAED;
/// The size of a page's header, of each element that follows it, and of a bucket's header.
const SLOT: u64 = 16;
const BRANCH: u64 = 1;
const LEAF: u64 = 2;

/// One of the two meta pages. In a snapshot both describe the same tree.
#[derive(Clone, Debug)]
pub struct Header {
    /// bbolt writes in the byte order of its machine.
    big_endian: bool,
    pub page_size: u64,
    root: u64,
    /// The page that lists the free ones. etcd itself keeps no such list.
    freelist: Option<u64>,
    /// Of all the pages together.
    pub size: u64,
    transaction: u64,
    /// Whether it matches its own checksum.
    pub is_sound: bool,
}

impl Header {
    pub const BYTES: u64 = 80;
    /// Covers both at the largest page size in use.
    pub const BYTES_OF_BOTH: u64 = 2 << 16;

    pub fn parse(head: &[u8]) -> Option<Self> {
        let big_endian =
            [false, true].into_iter().find(|big| head.get(16..20).map(|b| number(b, *big)) == Some(MAGIC))?;
        let field = |range: Range<usize>| head.get(range).map(|bytes| number(bytes, big_endian));
        let page_size = field(24..28).filter(|size| size.is_power_of_two() && *size >= 512)?;
        let size = field(56..64).filter(|pages| *pages >= 2)?.checked_mul(page_size);
        Some(Self {
            big_endian,
            page_size,
            root: field(32..40)?,
            freelist: field(48..56).filter(|page| *page != u64::MAX),
            // So far below the limit that no offset within a page can overflow.
            size: size.filter(|size| *size < 1 << 62)?,
            transaction: field(64..72)?,
            is_sound: field(72..80) == head.get(16..72).map(checksum),
        })
    }

    /// Pages 0 and 1, each if it can be read.
    pub fn both(head: &[u8]) -> [Option<Self>; 2] {
        let at = |offset: u64| Self::parse(head.get(usize::try_from(offset).ok()?..)?);
        let second = (9..=16).find_map(|power| at(1 << power).filter(|header| header.page_size == 1 << power));
        [at(0), second]
    }

    /// The one that is in force in a member's own database.
    pub fn newer(head: &[u8]) -> Option<Self> {
        Self::both(head).into_iter().flatten().max_by_key(|header| (header.is_sound, header.transaction))
    }
}

/// FNV-1a, with which bbolt seals a meta page.
pub fn checksum(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |sum, byte| (sum ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3))
}

fn number(bytes: &[u8], big_endian: bool) -> u64 {
    let shift = |sum: u64, byte: &u8| sum << 8 | u64::from(*byte);
    if big_endian { bytes.iter().fold(0, shift) } else { bytes.iter().rev().fold(0, shift) }
}
