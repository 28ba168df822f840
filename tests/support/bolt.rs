//! Writes etcd's database as bbolt does, for the tests that have no real etcd.

use aws_lc_rs::digest::{SHA256, digest};

pub const PAGE: usize = 512;

pub type Element = (Vec<u8>, Vec<u8>);

pub fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

pub fn revision(main: i64) -> Vec<u8> {
    [&main.to_be_bytes()[..], b"_", &[0; 8]].concat()
}

/// An entry of the bucket `key`. Without a value it is a deletion.
pub fn write(main: i64, key: &[u8], value: Option<&[u8]>) -> Element {
    let field = |tag: u8, bytes: &[u8]| [&[tag << 3 | 2][..], &varint(bytes.len() as u64), bytes].concat();
    match value {
        Some(value) => (revision(main), [field(1, key), vec![3 << 3], varint(main as u64), field(5, value)].concat()),
        None => ([revision(main), b"t".to_vec()].concat(), field(1, key)),
    }
}

fn header(kind: u16, count: usize) -> Vec<u8> {
    [&[0; 8][..], &kind.to_le_bytes(), &(count as u16).to_le_bytes(), &[0; 4]].concat()
}

fn leaf(elements: &[Element], flags: u32) -> Vec<u8> {
    let (mut page, mut contents) = (header(2, elements.len()), Vec::new());
    for (index, (key, value)) in elements.iter().enumerate() {
        let distance = 16 * (elements.len() - index) + contents.len();
        page.extend([flags, distance as u32, key.len() as u32, value.len() as u32].map(u32::to_le_bytes).concat());
        contents.extend([&key[..], value].concat());
    }
    [page, contents].concat()
}

fn branch(children: &[(&[u8], u64)]) -> Vec<u8> {
    let (mut page, mut contents) = (header(1, children.len()), Vec::<u8>::new());
    for (index, (key, child)) in children.iter().enumerate() {
        let distance = 16 * (children.len() - index) + contents.len();
        page.extend([distance as u32, key.len() as u32].map(u32::to_le_bytes).concat());
        page.extend(child.to_le_bytes());
        contents.extend(*key);
    }
    [page, contents].concat()
}

/// Returns the page's number.
fn append(file: &mut Vec<u8>, mut page: Vec<u8>) -> u64 {
    let number = (file.len() / PAGE) as u64;
    page.resize(page.len().next_multiple_of(PAGE), 0);
    let overflow = (page.len() / PAGE - 1) as u32;
    page[..8].copy_from_slice(&number.to_le_bytes());
    page[12..16].copy_from_slice(&overflow.to_le_bytes());
    file.extend(page);
    number
}

/// Buckets and their elements must be in order. One of more than three elements gets a branch and a leaf for each pair.
pub fn database(buckets: &[(&str, Vec<Element>)]) -> Vec<u8> {
    const MAGIC_AND_VERSION: u64 = 2 << 32 | 0xED0C_DAED;
    let (mut file, mut roots) = (vec![0; 2 * PAGE], Vec::new());
    for (name, elements) in buckets {
        let value = if elements.len() <= 3 {
            [vec![0; 16], leaf(elements, 0)].concat()
        } else {
            let leaves: Vec<_> =
                elements.chunks(2).map(|pair| (&pair[0].0[..], append(&mut file, leaf(pair, 0)))).collect();
            [append(&mut file, branch(&leaves)), 0].map(u64::to_le_bytes).concat()
        };
        roots.push((name.as_bytes().to_vec(), value));
    }
    let root = append(&mut file, leaf(&roots, 1));
    for id in 0..2 {
        let pages = (file.len() / PAGE) as u64;
        let meta = [id, 4, MAGIC_AND_VERSION, PAGE as u64, root, 0, u64::MAX, pages, id].map(u64::to_le_bytes).concat();
        let sum = etcdform::etcd::bolt::checksum(&meta[16..]).to_le_bytes();
        file[id as usize * PAGE..][..80].copy_from_slice(&[&meta[..], &sum].concat());
    }
    file
}

/// As a snapshot: with its digest.
pub fn sealed(database: &[u8]) -> Vec<u8> {
    [database, digest(&SHA256, database).as_ref()].concat()
}
