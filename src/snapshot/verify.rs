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
        self.verify_through(Some((spec, fleet))).await
    }

    /// As `verify`, for a local file.
    pub async fn verify_alone(&self) -> Result<Verified, Diagnostic> {
        self.verify_through(None).await
    }

    async fn verify_through(&self, reach: Reach<'_>) -> Result<Verified, Diagnostic> {
        let (header, sha256) = check(self.open_through(reach).await?, self.size).await.map_err(|flaw| {
            let hint = match flaw {
                Flaw::Unreadable(error) => return self.unreadable(error),
                Flaw::Compressed => "unpack it first",
                Flaw::Foreign | Flaw::Bare => "use a file from `etcdform backup create` or `etcdctl snapshot save`",
                _ => "use another copy or an older backup; `etcdform backup list` shows them",
            };
            Diagnostic::new(format!("{} {flaw}", self.name)).hint(hint)
        })?;
        let stored = bolt::revision(&header, &|range| Box::pin(self.part(range, reach))).await?;
        Ok(Verified { size: self.size, sha256, revision: stored.or(self.label.as_ref().map(|label| label.revision)) })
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
