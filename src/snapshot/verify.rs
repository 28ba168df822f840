//! Checks a snapshot against its own checksum, and walks its pages. etcd sends a bbolt file, and then the SHA-256 of it.

use crate::diagnostic::finding::Code;
use std::io;
use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};

use super::{ANOTHER_COPY, SnapshotFile};
use crate::diagnostic::Diagnostic;
use crate::etcd::bolt::{Fault, Header, ReadAt};
use crate::etcd::store::{self, Contents, Visitor};

const DIGEST_BYTES: u64 = 32;

#[derive(Clone, Debug)]
pub struct Verified {
    pub file: Arc<SnapshotFile>,
    /// Of the whole plain file, as `sha256sum` prints it.
    pub sha256: String,
    /// The one at its end, in hex. A member's own database file has none.
    pub digest: Option<String>,
    pub contents: Contents,
}

impl Verified {
    /// Shows another visitor every write.
    pub async fn walk<V: Visitor>(&self, mut visitor: V) -> Result<V, Diagnostic> {
        let file = self.file.clone();
        let walk = move || {
            let header = Header::newer(&head(&file)?).ok_or_else(|| io::Error::other("it has changed"))?;
            store::read(file.as_ref(), &header, &mut visitor).map(|_| visitor)
        };
        let walked =
            tokio::task::spawn_blocking(walk).await.unwrap_or_else(|error| Err(io::Error::other(error).into()));
        walked.map_err(|fault| Diagnostic::new(format!("cannot read the snapshot again: {fault}")))
    }
}

fn head(file: &SnapshotFile) -> io::Result<Vec<u8>> {
    let mut head = vec![0; file.size().min(Header::BYTES_OF_BOTH) as usize];
    file.read_at(&mut head, 0).map(|()| head)
}

#[derive(Debug, thiserror::Error)]
enum Flaw {
    #[error("is empty")]
    Empty,
    #[error("is not an etcd snapshot")]
    Foreign,
    #[error("is truncated: it has {size} of {whole} bytes")]
    Truncated { size: u64, whole: u64 },
    #[error("has no checksum at its end: it is truncated, or a copy of a member's database file")]
    Bare,
    #[error("is damaged: it does not match its own checksum")]
    Digest,
    #[error("is damaged: {0}")]
    Page(Fault),
    #[error(transparent)]
    Unreadable(#[from] io::Error),
}

/// Refuses a file that is empty, truncated, damaged or not a snapshot. `name` is for the message.
pub(super) async fn verify<V: Visitor>(
    name: &str,
    file: SnapshotFile,
    allows_raw: bool,
    visitor: V,
) -> Result<(Verified, V), Diagnostic> {
    let checked = tokio::task::spawn_blocking(move || check(Arc::new(file), allows_raw, visitor)).await;
    checked.unwrap_or_else(|error| Err(io::Error::other(error).into())).map_err(|flaw| {
        let hint = match flaw {
            Flaw::Unreadable(error) => return Diagnostic::new(format!("cannot read {name}: {error}")),
            Flaw::Foreign => "use a file from `etcdform backup create` or `etcdctl snapshot save`",
            Flaw::Bare => {
                "if it is a member's member/snap/db and no backup is newer, give `etcdform restore` --raw-database"
            }
            _ => ANOTHER_COPY,
        };
        Code::BackupDamaged.for_person(format!("{name} {flaw}"), hint).into()
    })
}

fn check<V: Visitor>(file: Arc<SnapshotFile>, allows_raw: bool, mut visitor: V) -> Result<(Verified, V), Flaw> {
    let (size, head) = (file.size(), head(&file)?);
    let header = Header::newer(&head).ok_or(if head.is_empty() { Flaw::Empty } else { Flaw::Foreign })?;
    let is_raw = size >= header.size && size.is_multiple_of(header.page_size);
    if is_raw && !allows_raw {
        return Err(Flaw::Bare);
    }
    let whole = header.size.saturating_add(DIGEST_BYTES);
    if !is_raw && size < whole {
        return Err(Flaw::Truncated { size, whole });
    }
    let (digests, contents) = std::thread::scope(|scope| {
        let digests = scope.spawn(|| digests(&file, is_raw));
        let contents = store::read(file.as_ref(), &header, &mut visitor);
        (digests.join().unwrap_or_else(|_| Err(io::Error::other("hashing failed").into())), contents)
    });
    let (sha256, digest) = digests?;
    // A member may have died while it wrote one of the two, and bbolt then takes the other.
    let unsound = Header::both(&head).iter().position(|meta| meta.as_ref().is_none_or(|meta| !meta.is_sound));
    if let Some(page) = unsound.filter(|_| !is_raw || !header.is_sound) {
        return Err(Flaw::Page(Fault::Damaged { page: page as u64, what: "does not match its checksum" }));
    }
    let contents = contents.map_err(|fault| match fault {
        Fault::Unreadable(error) => Flaw::Unreadable(error),
        fault => Flaw::Page(fault),
    })?;
    Ok((Verified { file, sha256, digest, contents }, visitor))
}

/// The SHA-256 of the whole file, and the one at its end.
fn digests(file: &SnapshotFile, is_raw: bool) -> Result<(String, Option<String>), Flaw> {
    let (mut hash, body) = (Hashing(Context::new(&SHA256)), file.size() - if is_raw { 0 } else { DIGEST_BYTES });
    file.copy_to(body, &mut hash)?;
    let Hashing(mut hash) = hash;
    if is_raw {
        return Ok((hex::encode(hash.finish()), None));
    }
    let mut stated = [0; DIGEST_BYTES as usize];
    file.read_at(&mut stated, body)?;
    if hash.clone().finish().as_ref() != stated {
        return Err(Flaw::Digest);
    }
    hash.update(&stated);
    Ok((hex::encode(hash.finish()), Some(hex::encode(stated))))
}

struct Hashing(Context);

impl io::Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
