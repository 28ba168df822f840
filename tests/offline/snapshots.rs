//! Snapshot files on the workstation: sound ones, damaged ones, and places where none may be saved.

use etcdform::digest::sha256;
use etcdform::snapshot::Located;

use crate::site::Site;

const PAGE: usize = 512;

/// A bbolt leaf page with these keys and values.
fn leaf(entries: &[(&[u8], Vec<u8>)]) -> Vec<u8> {
    let mut page = [&[0; 8][..], &2u16.to_le_bytes(), &(entries.len() as u16).to_le_bytes(), &[0; 4]].concat();
    let mut data = Vec::new();
    for (index, (key, value)) in entries.iter().enumerate() {
        let fields = [0, (entries.len() - index) * 16 + data.len(), key.len(), value.len()];
        page.extend(fields.into_iter().flat_map(|field| (field as u32).to_le_bytes()));
        data.extend([key, &value[..]].concat());
    }
    [page, data].concat()
}

/// A database of three pages whose newest key is at `newest`, compacted up to `compacted`.
fn database(newest: u64, compacted: u64) -> Vec<u8> {
    let revision = |main: u64| [&main.to_be_bytes()[..], b"_", &[0; 8]].concat();
    let inline = |page: Vec<u8>| [vec![0; 16], page].concat();
    let keys = inline(leaf(&[(&revision(2), vec![1]), (&revision(newest), vec![2])]));
    let meta = inline(leaf(&[(b"finishedCompactRev", revision(compacted))]));
    let mut file = vec![0; 2 * PAGE];
    for (offset, value) in [(16, 0xED0C_DAED), (20, 2), (24, PAGE as u32), (32, 2), (56, 3)] {
        file[offset..offset + 4].copy_from_slice(&u32::to_le_bytes(value));
    }
    file.extend(leaf(&[(b"key", keys), (b"meta", meta)]));
    file.resize(3 * PAGE, 0);
    file
}

fn sealed(database: Vec<u8>) -> Vec<u8> {
    let digest = hex::decode(sha256(&database)).unwrap();
    [database, digest].concat()
}

async fn revision_of(site: &Site, bytes: &[u8]) -> Result<Option<i64>, String> {
    site.write("a.db", bytes);
    let verified = Located::local(&site.path("a.db")).unwrap().verify_alone().await;
    verified.map(|verified| verified.revision).map_err(|flaw| flaw.message)
}

#[tokio::test]
async fn the_revision_is_that_of_the_newest_key_or_of_a_later_compaction() {
    let site = Site::new(&[]);
    assert_eq!(revision_of(&site, &sealed(database(70, 9))).await, Ok(Some(70)));
    assert_eq!(revision_of(&site, &sealed(database(70, 1 << 40))).await, Ok(Some(1 << 40)));
}

#[tokio::test]
async fn a_snapshot_cut_or_flipped_anywhere_is_refused() {
    let (site, whole) = (Site::new(&[]), sealed(database(70, 9)));
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << (at % 8);
        assert!(revision_of(&site, &flipped).await.is_err(), "flipped at {at}");
        assert!(revision_of(&site, &whole[..at]).await.is_err(), "cut at {at}");
    }
}

#[tokio::test]
async fn nonsense_under_a_good_digest_gives_no_revision_or_some_but_no_crash() {
    let (site, mut random) = (Site::new(&[]), fastrand::Rng::with_seed(7));
    let mut unreadable = 0;
    for _ in 0..500 {
        let mut file = database(70, 9);
        for _ in 0..4 {
            file[2 * PAGE + random.usize(..200)] = [0, 1, 2, 255, random.u8(..)][random.usize(..5)];
        }
        unreadable += usize::from(revision_of(&site, &sealed(file)).await.unwrap().is_none());
    }
    assert!((1..500).contains(&unreadable));
}

#[tokio::test]
async fn a_file_that_shrinks_while_it_is_read_is_a_read_error() {
    let (site, whole) = (Site::new(&[]), sealed(database(70, 9)));
    site.write("a.db", &whole);
    let located = Located::local(&site.path("a.db")).unwrap();
    site.write("a.db", &whole[..PAGE]);
    assert!(located.verify_alone().await.unwrap_err().message.ends_with("it ended before its stated size"));
}

#[test]
fn verify_needs_no_inventory_and_says_what_is_wrong_with_a_file() {
    let (site, whole) = (Site::new(&[]), sealed(database(70, 9)));
    site.write("a.db", &whole);
    let ran = site.run(&["backup", "verify", "a.db"]);
    assert!(ran.code == Some(0) && ran.stdout.contains(&sha256(&whole)), "{}{}", ran.stdout, ran.stderr);
    for (bytes, flaw) in [
        (&b""[..], "is empty"),
        (b"<html>", "is not an etcd snapshot"),
        (b"\x1f\x8b\x08", "is compressed"),
        (&whole[..PAGE], "has 512 of 1568 bytes"),
        (&whole[..3 * PAGE], "has no digest"),
        (&[&whole[..], b"\n"].concat(), "is damaged"),
    ] {
        site.write("a.db", bytes);
        let ran = site.run(&["backup", "verify", "a.db"]);
        assert!(ran.code == Some(1) && ran.stderr.contains(flaw), "{flaw}: {}", ran.stderr);
    }
    assert_eq!(site.run(&["backup", "verify", "missing.db"]).code, Some(2));
}

/// The site has no inventory, so nothing could be dialled even if the check were missed.
#[test]
fn a_snapshot_is_never_saved_over_something_else() {
    let site = Site::new(&[("notes.txt", "mine"), ("folder/file", "")]);
    for (out, why) in [("notes.txt", "is not a snapshot"), ("folder", "is a folder"), ("no/a.db", "does not exist")] {
        let ran = site.run(&["backup", "create", "--out", out]);
        assert!(ran.code == Some(2) && ran.stderr.contains(why), "{out}: {}", ran.stderr);
    }
}
