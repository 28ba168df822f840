//! Checks a snapshot against its own digest: etcd sends a bbolt file, and then the SHA-256 of it.

use aws_lc_rs::digest::{Context, SHA256};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::Located;
use super::read::Reach;
use crate::diagnostic::Diagnostic;
use crate::etcd::bolt::{self, Header};
use crate::facts::Fleet;
use crate::spec::Spec;

const DIGEST_BYTES: u64 = 32;

#[derive(Clone, Debug)]
pub struct Verified {
    pub size: u64,
    /// Of the whole file, as `sha256sum` prints it.
    pub sha256: String,
    /// From the file's contents, or else from its name.
    pub revision: Option<i64>,
    /// A member's own database file, which has no digest.
    pub is_raw: bool,
}

#[derive(Debug, thiserror::Error)]
enum Flaw {
    #[error("is empty")]
    Empty,
    #[error("is not an etcd snapshot")]
    Foreign,
    #[error("is compressed")]
    Compressed,
    #[error("is truncated: it has {size} of {whole} bytes")]
    Truncated { size: u64, whole: u64 },
    #[error("has no digest at its end: it is truncated, or a copy of a member's database file")]
    Bare,
    #[error("is damaged: it does not match its own digest")]
    Damaged,
    #[error(transparent)]
    Unreadable(#[from] std::io::Error),
}

impl Located {
    /// Reads all of it, and refuses one that is empty, truncated, damaged or not a snapshot.
    pub async fn verify(&self, spec: &Spec, fleet: &Fleet) -> Result<Verified, Diagnostic> {
        self.verify_through(Some((spec, fleet)), false).await
    }

    /// As `verify`, but also accepts a member's own database file, if it is whole.
    pub async fn verify_allowing_raw(&self, spec: &Spec, fleet: &Fleet) -> Result<Verified, Diagnostic> {
        self.verify_through(Some((spec, fleet)), true).await
    }

    /// As `verify`, for a local file.
    pub async fn verify_alone(&self) -> Result<Verified, Diagnostic> {
        self.verify_through(None, false).await
    }

    async fn verify_through(&self, reach: Reach<'_>, allows_raw: bool) -> Result<Verified, Diagnostic> {
        let checked = match check(self.open_through(reach).await?, self.size).await {
            Err(Flaw::Bare) if allows_raw => check_raw(self.open_through(reach).await?, self.size).await,
            checked => checked,
        };
        let (header, sha256) = checked.map_err(|flaw| {
            let hint = match flaw {
                Flaw::Unreadable(error) => return self.unreadable(error),
                Flaw::Compressed => "unpack it first",
                Flaw::Foreign => "use a file from `etcdform backup create` or `etcdctl snapshot save`",
                Flaw::Bare => {
                    "if it is a member's member/snap/db and no backup is newer, give `etcdform restore` --raw-database"
                }
                _ => "use another copy or an older backup; `etcdform backup list` shows them",
            };
            Diagnostic::new(format!("{} {flaw}", self.name)).hint(hint)
        })?;
        let stored = bolt::revision(&header, &|range| Box::pin(self.part(range, reach))).await?;
        let revision = stored.or(self.label.as_ref().map(|label| label.revision));
        Ok(Verified { size: self.size, sha256, revision, is_raw: self.size.is_multiple_of(header.page_size) })
    }
}

async fn check(mut file: impl AsyncRead + Unpin, size: u64) -> Result<(Header, String), Flaw> {
    let mut chunk = Vec::new();
    (&mut file).take(Header::BYTES).read_to_end(&mut chunk).await?;
    let header = match (Header::parse(&chunk), &chunk[..]) {
        (Some(header), _) => header,
        (None, []) => return Err(Flaw::Empty),
        (None, [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', ..] | [b'P', b'K', 3, 4, ..]) => {
            return Err(Flaw::Compressed);
        }
        (None, _) => return Err(Flaw::Foreign),
    };
    let whole = header.size.saturating_add(DIGEST_BYTES);
    if size >= header.size && size.is_multiple_of(header.page_size) {
        return Err(Flaw::Bare);
    }
    if size < whole {
        return Err(Flaw::Truncated { size, whole });
    }
    let mut hash = Context::new(&SHA256);
    let mut body = (&mut file).take(size.saturating_sub(Header::BYTES + DIGEST_BYTES));
    chunk.reserve(256 << 10);
    while !chunk.is_empty() {
        hash.update(&chunk);
        chunk.clear();
        body.read_buf(&mut chunk).await?;
    }
    let mut stated = [0; DIGEST_BYTES as usize];
    file.read_exact(&mut stated).await?;
    if hash.clone().finish().as_ref() != stated {
        return Err(Flaw::Damaged);
    }
    hash.update(&stated);
    Ok((header, hex::encode(hash.finish())))
}

/// Only its length can be judged here. The host that unpacks it checks its pages.
async fn check_raw(mut file: impl AsyncRead + Unpin, size: u64) -> Result<(Header, String), Flaw> {
    let (mut chunk, mut hash) = (Vec::new(), Context::new(&SHA256));
    (&mut file).take(Header::BYTES_OF_BOTH).read_to_end(&mut chunk).await?;
    let header = Header::newer(&chunk).ok_or(Flaw::Foreign)?;
    if size < header.size {
        return Err(Flaw::Truncated { size, whole: header.size });
    }
    while !chunk.is_empty() {
        hash.update(&chunk);
        chunk.clear();
        file.read_buf(&mut chunk).await?;
    }
    Ok((header, hex::encode(hash.finish())))
}
