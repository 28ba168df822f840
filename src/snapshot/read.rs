//! Reads a snapshot in constant memory.

use std::io::{self, Cursor};
use std::time::Duration;

use futures::stream::{self, Stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio_util::io::StreamReader;

use super::s3::Bucket;
use super::{Located, Source};
use crate::diagnostic::Diagnostic;
use crate::host::shell::SNAPSHOTS;
use crate::observe::Fleet;
use crate::script::call;
use crate::spec::Spec;
use crate::transfer::Transfer;
use crate::transport::Process;

const CHUNK: u64 = 1 << 20;
/// A host sends a chunk only when asked. Less is asked ahead than a link buffers, so a slow reader never holds up
/// the link's other channels, such as the lock's or an upload of this same snapshot.
const CHUNKS_AHEAD: usize = 6;
const CHUNK_DEADLINE: Duration = Duration::from_secs(300);

pub type Reader = Box<dyn AsyncRead + Send + Unpin>;

/// The way to hosts and buckets, which a local file does without.
pub type Reach<'a> = Option<(&'a Spec, &'a Fleet)>;

enum Feed {
    Plain(Reader),
    OnRequest(Process),
}

impl Located {
    /// Gives exactly `size` bytes or a read error: a dropped link or a cut download is never a clean end.
    pub async fn open(&self, reach: Reach<'_>) -> Result<Reader, Diagnostic> {
        let remote = || reach.ok_or_else(|| self.unreadable("it is not on this machine"));
        let feed = match &self.source {
            Source::Local(path) => {
                Feed::Plain(Box::new(tokio::fs::File::open(path).await.map_err(|error| self.unreadable(error))?))
            }
            Source::S3 { bucket, key } => {
                Feed::Plain(Box::new(Bucket::holding(remote()?, bucket, key)?.open(key).await?))
            }
            Source::Host { .. } => return self.open_on_host(remote()?.1).await,
        };
        Ok(Box::new(StreamReader::new(Box::pin(chunks(feed, self)))))
    }

    pub async fn open_on_host(&self, fleet: &Fleet) -> Result<Reader, Diagnostic> {
        let Source::Host { host, path } = &self.source else { return Err(self.unreadable("it is not on a host")) };
        let script = call!(SNAPSHOTS, "read_chunks", path, CHUNK, self.size.div_ceil(CHUNK));
        let mut process =
            fleet.spawn(host, &script).await.map_err(|error| self.unreadable(error.diagnostic.message))?;
        // If the link has gone, the first read says so.
        let _ = process.stdin.write_all(&[b'\n'; CHUNKS_AHEAD]).await;
        Ok(Box::new(StreamReader::new(Box::pin(chunks(Feed::OnRequest(process), self)))))
    }

    pub(super) fn unreadable(&self, why: impl std::fmt::Display) -> Diagnostic {
        Diagnostic::new(format!("cannot read {}: {why}", self.name))
    }
}

fn chunks(feed: Feed, located: &Located) -> impl Stream<Item = io::Result<Cursor<Vec<u8>>>> + Send + use<> {
    let transfer = Transfer::begin(located.file_name(), Some(located.size));
    stream::try_unfold((feed, located.size, transfer), move |(mut feed, left, transfer)| async move {
        if left == 0 {
            return Ok(None);
        }
        let late = |_| io::Error::other(format!("less than 1 MiB arrived in {CHUNK_DEADLINE:?}"));
        let length = left.min(CHUNK);
        let chunk = tokio::time::timeout(CHUNK_DEADLINE, feed.next(length)).await.map_err(late)??;
        transfer.advance(chunk.len());
        Ok(Some((Cursor::new(chunk), (feed, left - length, transfer))))
    })
}

impl Feed {
    async fn next(&mut self, length: u64) -> io::Result<Vec<u8>> {
        let mut chunk = vec![0; usize::try_from(length).map_err(io::Error::other)?];
        let ended_early = || io::Error::new(io::ErrorKind::UnexpectedEof, "it ended before its stated size");
        match self {
            Self::Plain(reader) => match reader.read_exact(&mut chunk).await {
                Ok(_) => Ok(chunk),
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(ended_early()),
                Err(error) => Err(error),
            },
            Self::OnRequest(process) => {
                if process.stdout.read_exact(&mut chunk).await.is_ok() {
                    // After the last chunks nobody is listening.
                    let _ = process.stdin.write_all(b"\n").await;
                    return Ok(chunk);
                }
                Err(match (&mut process.exit).await {
                    Ok(exit) if exit.status == 0 || exit.stderr.trim().is_empty() => ended_early(),
                    Ok(exit) => io::Error::other(exit.stderr.trim().to_owned()),
                    Err(error) => io::Error::other(error.diagnostic.message),
                })
            }
        }
    }
}
