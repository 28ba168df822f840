//! Takes the snapshot out of a compressed file or an archive, in one pass. Formats are told by their first bytes.

use std::cell::Cell;
use std::io::{self, BufReader, Cursor, Read};

use infer::archive;
use zip::result::ZipError;

use super::file::{CHUNK, no_temporary_copy};
use super::{ANOTHER_COPY, IN_A_FOLDER, SnapshotFile, encryption};
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::Code;
use crate::etcd::bolt::Header;
use crate::keyspace::{shortened, shown};
use crate::units::{bytes, list};

/// Room for a snapshot beside a member's data, at well over the 8 GiB that etcd advises.
pub(super) const LIMIT: u64 = 32 << 30;
/// Enough to tell every format.
pub(super) const HEAD: u64 = 512;
/// A compressed snapshot in a compressed tar in a zip has four.
const MOST_LAYERS: usize = 4;
/// A member's own file is grown ahead of its pages, by far less than this.
const LONGEST_TAIL: u64 = 256 << 20;
/// As a power of two: the most that zstd and xz can be told to look back.
const LARGEST_WINDOW: u32 = 31;
const MOST_NAMES: usize = 1000;
const BY_HAND: &str = "unpack it yourself, and name the snapshot; a plain one may have any size";

#[derive(Clone, Copy)]
enum Packing {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
    Tar,
    Zip,
}

impl Packing {
    fn of(head: &[u8]) -> Option<Self> {
        // A tar begins with a file's name, which may look like anything, so it comes first.
        let signs = [
            (archive::is_tar(head), Self::Tar),
            (archive::is_gz(head), Self::Gzip),
            (archive::is_zst(head), Self::Zstd),
            (archive::is_xz(head), Self::Xz),
            (archive::is_bz2(head), Self::Bzip2),
            (archive::is_zip(head), Self::Zip),
        ];
        signs.into_iter().find_map(|(matches, packing)| matches.then_some(packing))
    }
}

pub(super) fn is_packed(head: &[u8]) -> bool {
    Packing::of(head).is_some()
}

/// Whether a file's name promises that it is compressed or an archive.
pub fn is_named_as_packed(name: &str) -> bool {
    [".gz", ".tgz", ".zst", ".xz", ".bz2", ".tar", ".zip"].iter().any(|ending| name.ends_with(ending))
}

enum Fault {
    Damaged(String),
    Unsupported(String),
    TooLarge,
    /// Of the workstation, and not of the file.
    Local(Diagnostic),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::Unsupported => Self::Unsupported(error.to_string()),
            _ => Self::Damaged(error.to_string()),
        }
    }
}

impl From<ZipError> for Fault {
    fn from(error: ZipError) -> Self {
        match error {
            ZipError::UnsupportedArchive(_) | ZipError::CompressionMethodNotSupported(_) => {
                Self::Unsupported(error.to_string())
            }
            _ => Self::Damaged(error.to_string()),
        }
    }
}

/// Only the files of the highest rank count. Kubespray, for one, keeps a member's database beside its snapshot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    MembersOwn,
    /// Some other bbolt file, or a snapshot that was cut short.
    WithoutChecksum,
    Snapshot,
}

/// What the files so far have shown.
struct Search<'a> {
    limit: u64,
    /// The bytes that have come out of each layer.
    unpacked: &'a [Cell<u64>; MOST_LAYERS],
    best: Option<(Rank, SnapshotFile)>,
    /// The paths of all that have the rank of `best`.
    rivals: Vec<String>,
    others: Vec<String>,
    has_encrypted: bool,
}

/// The one snapshot in `packed`, not yet verified. No layer may unpack to more than `limit` bytes.
pub(super) fn unpack(name: &str, packed: &mut dyn Read, limit: u64) -> Result<SnapshotFile, Diagnostic> {
    let unpacked = Default::default();
    let (rivals, others) = Default::default();
    let mut search = Search { limit, unpacked: &unpacked, best: None, rivals, others, has_encrypted: false };
    let read = search.read(packed, "", 0);
    let damaged = |what: &str, hint| Diagnostic::from(Code::BackupDamaged.for_person(format!("{name} {what}"), hint));
    // A decoder reports the limit as it would any other error of its input.
    match if unpacked.iter().any(|total| total.get() > limit) { Err(Fault::TooLarge) } else { read } {
        Ok(()) => {}
        Err(Fault::Damaged(why)) => {
            return Err(damaged("is truncated or damaged: it does not unpack to its end", ANOTHER_COPY).detail(why));
        }
        Err(Fault::Unsupported(why)) => {
            return Err(Diagnostic::new(format!("cannot unpack {name}: {why}")).hint(BY_HAND));
        }
        Err(Fault::TooLarge) => {
            let message = format!("{name} unpacks to more than the limit of {}", bytes(limit));
            return Err(Diagnostic::new(message).hint(BY_HAND));
        }
        Err(Fault::Local(problem)) => return Err(problem),
    }
    match search.best {
        Some((_, file)) if search.rivals.len() == 1 => Ok(file),
        Some(_) => {
            Err(damaged("holds several snapshots", "unpack it, and name one of them").detail(list(search.rivals)))
        }
        None if search.has_encrypted => {
            Err(Diagnostic::new(format!("{name} holds no snapshot, unless an encrypted one"))
                .hint("unpack it, and name the encrypted file"))
        }
        None => Err(damaged("holds no etcd snapshot", ANOTHER_COPY)
            .details((!search.others.is_empty()).then(|| format!("it holds {}", list(search.others))))),
    }
}

impl Search<'_> {
    /// `path` is that of the file in its archive, and empty outside one.
    fn read(&mut self, input: &mut dyn Read, path: &str, depth: usize) -> Result<(), Fault> {
        let mut head = Vec::new();
        input.take(HEAD).read_to_end(&mut head)?;
        let mut whole = Cursor::new(&head).chain(input);
        let Some(packing) = Packing::of(&head) else { return self.consider(&head, &mut whole, path) };
        if depth == MOST_LAYERS {
            return Err(Fault::Unsupported(format!("it has more than {MOST_LAYERS} layers")));
        }
        let buffered = BufReader::with_capacity(CHUNK, whole);
        match packing {
            Packing::Gzip => self.layer(flate2::bufread::MultiGzDecoder::new(buffered), path, depth),
            Packing::Bzip2 => self.layer(bzip2::bufread::MultiBzDecoder::new(buffered), path, depth),
            Packing::Xz => {
                self.layer(lzma_rust2::XzReader::new_mem_limit(buffered, true, 1 << (LARGEST_WINDOW - 10)), path, depth)
            }
            Packing::Zstd => {
                self.admit(zstd::zstd_safe::get_frame_content_size(&head).ok().flatten().unwrap_or(0))?;
                let mut decoder = zstd::Decoder::with_buffer(buffered)?;
                decoder.window_log_max(LARGEST_WINDOW)?;
                self.layer(decoder, path, depth)
            }
            Packing::Tar => self.tar(buffered, depth),
            Packing::Zip => self.zip(buffered, depth),
        }
    }

    fn admit(&self, declared: u64) -> Result<(), Fault> {
        if declared > self.limit { Err(Fault::TooLarge) } else { Ok(()) }
    }

    /// Reads to the end, where the format has its checksum.
    fn layer(&mut self, inner: impl Read, path: &str, depth: usize) -> Result<(), Fault> {
        let total = self.unpacked.get(depth).ok_or(Fault::TooLarge)?;
        let mut counted = Counted { inner, total, limit: self.limit };
        self.read(&mut counted, path, depth + 1)?;
        Ok(io::copy(&mut counted, &mut io::sink()).map(drop)?)
    }

    fn tar(&mut self, input: impl Read, depth: usize) -> Result<(), Fault> {
        for entry in tar::Archive::new(input).entries()? {
            let entry = entry?;
            self.admit(entry.size())?;
            let (kind, path) = (entry.header().entry_type(), shown(&entry.path_bytes()));
            if kind.is_file() || kind.is_gnu_sparse() {
                self.layer(entry, &path, depth)?;
            }
        }
        Ok(())
    }

    /// A zip has its index at the end, so it is copied first.
    fn zip(&mut self, input: impl Read, depth: usize) -> Result<(), Fault> {
        let copy = keep(input, self.limit)?.ok_or(Fault::TooLarge)?;
        let mut zip = zip::ZipArchive::new(BufReader::new(copy.cursor()))?;
        self.admit(zip.decompressed_size().map_or(0, |size| size.try_into().unwrap_or(u64::MAX)))?;
        for index in 0..zip.len() {
            let entry = zip.by_index(index)?;
            self.admit(entry.size())?;
            if entry.is_file() {
                let path = shown(entry.name_raw());
                self.layer(entry, &path, depth)?;
            }
        }
        Ok(())
    }

    fn consider(&mut self, head: &[u8], whole: &mut dyn Read, path: &str) -> Result<(), Fault> {
        let (header, mut parts) = (Header::parse(head), path.rsplit('/'));
        // A ruined snapshot must be reported, and not give way to the member's database beside it.
        if parts.next() != Some(IN_A_FOLDER) && header.is_none() {
            self.has_encrypted |= encryption::is_encrypted(head);
            self.others.extend((!path.is_empty() && self.others.len() < MOST_NAMES).then(|| shortened(path)));
            return Ok(());
        }
        let declared = header.as_ref().map_or(0, |header| header.size);
        self.admit(declared)?;
        let is_members_own = parts.next() == Some("snap") && (path.ends_with("/db") || path.ends_with(".snap.db"));
        if is_members_own && self.best.as_ref().is_some_and(|(best, _)| *best > Rank::MembersOwn) {
            return Ok(());
        }
        let overlong = || Fault::Damaged("a database in it goes on far beyond its last page".into());
        let file = keep(whole, declared + LONGEST_TAIL)?.ok_or_else(overlong)?;
        let rank = match header {
            _ if is_members_own => Rank::MembersOwn,
            Some(header) if !file.size().is_multiple_of(header.page_size) => Rank::Snapshot,
            _ => Rank::WithoutChecksum,
        };
        match self.best.as_ref().map(|(best, _)| *best) {
            Some(best) if best > rank => {}
            Some(best) if best == rank => self.rivals.extend((self.rivals.len() < MOST_NAMES).then(|| shortened(path))),
            _ => (self.best, self.rivals) = (Some((rank, file)), vec![shortened(path)]),
        }
        Ok(())
    }
}

/// A temporary copy, or `None` if there are more than `most` bytes.
fn keep(input: impl Read, most: u64) -> Result<Option<SnapshotFile>, Fault> {
    let (mut file, mut part) = (SnapshotFile::temporary().map_err(Fault::Local)?, Vec::with_capacity(CHUNK));
    let mut input = input.take(most.saturating_add(1));
    while input.by_ref().take(CHUNK as u64).read_to_end(&mut part)? > 0 {
        file.append(&mut part).map_err(|error| Fault::Local(no_temporary_copy(&error)))?;
        part.clear();
    }
    Ok((file.size() <= most).then_some(file))
}

struct Counted<'a, R> {
    inner: R,
    total: &'a Cell<u64>,
    limit: u64,
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.total.set(self.total.get().saturating_add(length as u64));
        if self.total.get() > self.limit { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(length) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn gzip(plain: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    }

    fn tar(files: &[&[u8]]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for file in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(file.len() as u64);
            builder.append_data(&mut header, "file", *file).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn zip(file: &[u8]) -> Vec<u8> {
        let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
        writer.start_file("file", zip::write::SimpleFileOptions::default()).unwrap();
        writer.write_all(file).unwrap();
        writer.finish().unwrap().into_inner()
    }

    #[test]
    fn the_limit_holds_for_all_files_together_and_at_once_where_a_size_is_declared() {
        let said = |mut packed: &[u8]| unpack("a", &mut packed, 10_000).unwrap_err().message;
        let (small, large) = (&[0; 6000][..], &[0; 10_001][..]);
        assert_eq!(said(&gzip(&large[1..])), "a holds no etcd snapshot");
        for packed in [
            gzip(large),
            zip(large),
            tar(&[small, small]),
            tar(&[&gzip(small), &gzip(small)]),
            // These are cut off after the size, so reading on would find them damaged.
            tar(&[large])[..600].to_vec(),
            zstd::bulk::compress(large, 1).unwrap()[..12].to_vec(),
        ] {
            assert!(said(&packed).contains("more than the limit"), "{}", said(&packed));
        }
        assert!(said(&(0..5).fold(Vec::new(), |inner, _| gzip(&inner))).contains("more than 4 layers"));
    }

    #[test]
    fn fuzzed_archives() {
        let seeds = [gzip(&tar(&[b"text"])), tar(&[&gzip(b"text")]), zip(b"text")];
        crate::fuzz::bytes(&seeds.each_ref().map(Vec::as_slice), |mut packed| {
            unpack("a", &mut packed, 1 << 20).is_err_and(|flaw| flaw.message.contains("holds no"))
        });
    }
}
