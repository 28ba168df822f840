//! A plain snapshot that can be read at any place: a local file, or a copy of one that is elsewhere or encrypted.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use aws_lc_rs::cipher::{AES_128, EncryptingKey, EncryptionContext, UnboundCipherKey};
use tokio::io::{AsyncRead, ReadBuf};

use crate::diagnostic::Diagnostic;
use crate::digest;
use crate::etcd::bolt::ReadAt;

pub(super) const CHUNK: usize = 256 << 10;
const BLOCK: u64 = 16;

pub struct SnapshotFile {
    file: File,
    size: u64,
    /// Set for a temporary copy. It exists only in this process, so not even the disk's free blocks hold a secret.
    key: Option<EncryptingKey>,
}

impl std::fmt::Debug for SnapshotFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SnapshotFile").field("size", &self.size).finish_non_exhaustive()
    }
}

/// `/tmp` is often memory.
fn temporary_folder() -> PathBuf {
    let on_disk = Path::new("/var/tmp");
    if std::env::var_os("TMPDIR").is_none() && on_disk.is_dir() { on_disk.to_owned() } else { std::env::temp_dir() }
}

pub(super) fn no_temporary_copy(error: &io::Error) -> Diagnostic {
    Diagnostic::new(format!("cannot keep a copy of the snapshot in {}: {error}", temporary_folder().display()))
        .hint("set TMPDIR to a directory that has room for it")
}

impl SnapshotFile {
    pub(super) fn new(file: File, size: u64) -> Self {
        Self { file, size, key: None }
    }

    /// An empty file that has no name, and so ends with the process however that ends.
    pub(super) fn temporary() -> Result<Self, Diagnostic> {
        let file = tempfile::tempfile_in(temporary_folder()).map_err(|error| no_temporary_copy(&error))?;
        let key = UnboundCipherKey::new(&AES_128, &digest::random::<16>()?).and_then(EncryptingKey::ctr);
        Ok(Self {
            file,
            size: 0,
            key: Some(key.map_err(|_| Diagnostic::new("cannot make a key for a temporary file"))?),
        })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// It leaves `part` scrambled.
    pub(super) fn append(&mut self, part: &mut [u8]) -> io::Result<()> {
        self.flip(part, self.size)?;
        self.file.write_all_at(part, self.size)?;
        self.size += part.len() as u64;
        Ok(())
    }

    /// In counter mode, encrypting and decrypting are the same.
    fn flip(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let Some(key) = self.key.as_ref().filter(|_| !bytes.is_empty()) else { return Ok(()) };
        let into_block = (offset % BLOCK) as usize;
        if into_block == 0 {
            let counter = EncryptionContext::Iv128(u128::from(offset / BLOCK).to_be_bytes().into());
            return key.less_safe_encrypt(bytes, counter).map(drop).map_err(io::Error::other);
        }
        let (head, rest) = bytes.split_at_mut(bytes.len().min(BLOCK as usize - into_block));
        let mut stream = [0; BLOCK as usize];
        self.flip(&mut stream, offset - offset % BLOCK)?;
        head.iter_mut().zip(stream.iter().skip(into_block)).for_each(|(byte, mask)| *byte ^= mask);
        self.flip(rest, offset + head.len() as u64)
    }

    /// Writes its first `length` bytes.
    pub(super) fn copy_to(&self, length: u64, mut to: impl Write) -> io::Result<()> {
        let mut chunk = vec![0; CHUNK];
        for offset in (0..length).step_by(CHUNK) {
            chunk.truncate((length - offset).min(CHUNK as u64) as usize);
            self.read_at(&mut chunk, offset)?;
            to.write_all(&chunk)?;
        }
        Ok(())
    }

    pub fn reader(self: &Arc<Self>) -> impl AsyncRead + Send + Unpin + use<> {
        Reader { file: self.clone(), offset: 0 }
    }

    pub(super) fn cursor(&self) -> impl io::Read + io::Seek {
        Cursor { file: self, offset: 0 }
    }
}

impl ReadAt for SnapshotFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("it ended before its stated size"),
            _ => error,
        })?;
        self.flip(buffer, offset)
    }
}

struct Cursor<'a> {
    file: &'a SnapshotFile,
    offset: u64,
}

impl io::Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.size.saturating_sub(self.offset).min(buffer.len() as u64) as usize;
        self.file.read_at(&mut buffer[..length], self.offset)?;
        self.offset += length as u64;
        Ok(length)
    }
}

impl io::Seek for Cursor<'_> {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        let offset = match to {
            io::SeekFrom::Start(offset) => Some(offset),
            io::SeekFrom::End(by) => self.file.size.checked_add_signed(by),
            io::SeekFrom::Current(by) => self.offset.checked_add_signed(by),
        };
        self.offset = offset.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.offset)
    }
}

struct Reader {
    file: Arc<SnapshotFile>,
    offset: u64,
}

impl AsyncRead for Reader {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let length = (self.file.size - self.offset).min(buffer.remaining() as u64) as usize;
        self.file.read_at(buffer.initialize_unfilled_to(length), self.offset)?;
        buffer.advance(length);
        self.offset += length as u64;
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_temporary_copy_reads_back_from_any_place_and_is_noise_on_the_disk() {
        let (text, mut file) =
            (b"a secret that is longer than one block".repeat(9), SnapshotFile::temporary().unwrap());
        text.chunks(23).for_each(|part| file.append(&mut part.to_vec()).unwrap());
        for start in 0..text.len() {
            let mut part = vec![0; (text.len() - start).min(start % 50)];
            file.read_at(&mut part, start as u64).unwrap();
            assert_eq!(part, text[start..start + part.len()]);
        }
        let mut stored = vec![0; text.len()];
        file.file.read_exact_at(&mut stored, 0).unwrap();
        assert!(!stored.windows(6).any(|window| window == b"secret"));
    }
}
