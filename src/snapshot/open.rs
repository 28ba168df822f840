//! From a snapshot that has been found to one that is at hand, decrypted, unpacked and verified.

use std::cell::OnceCell;
use std::io::{self, Cursor};
use std::path::Path;

use futures::TryStreamExt;
use futures::stream::BoxStream;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::encryption::{self, Identities};
use super::file::{CHUNK, no_temporary_copy};
use super::read::{Reach, Reader};
use super::{Located, SnapshotFile, Source, Verified, unpack, verify};
use crate::diagnostic::Diagnostic;
use crate::etcd;
use crate::etcd::store::Visitor;
use crate::host::backup::{ca_beside, files_beside};
use crate::observe::{Fleet, SavedCa};
use crate::spec::Kind;
use crate::transfer::Transfer;

/// What it takes to open snapshots.
#[derive(Default)]
pub struct Opener<'a> {
    pub(super) reach: Reach<'a>,
    identity: Option<&'a Path>,
    /// Read once, and only if needed: the file may be a pipe.
    identities: OnceCell<Result<Identities, Diagnostic>>,
    allows_raw: bool,
}

/// A snapshot as it is stored.
pub struct Stored {
    pub is_encrypted: bool,
    is_packed: bool,
    pub(super) reader: Reader,
}

impl Stored {
    async fn peek(mut reader: impl AsyncRead + Send + Unpin + 'static) -> io::Result<Self> {
        let mut head = Vec::new();
        (&mut reader).take(unpack::HEAD).read_to_end(&mut head).await?;
        let (is_encrypted, is_packed) = (encryption::is_encrypted(&head), unpack::is_packed(&head));
        Ok(Self { is_encrypted, is_packed, reader: Box::new(Cursor::new(head).chain(reader)) })
    }

    /// `unreadable` is for errors of the way to the bytes, which say nothing about an archive.
    async fn into_file(
        self,
        name: &str,
        unreadable: impl Fn(io::Error) -> Diagnostic,
    ) -> Result<SnapshotFile, Diagnostic> {
        if !self.is_packed {
            return temporary_copy(self.reader, unreadable).await;
        }
        let (name, runtime) = (name.to_owned(), tokio::runtime::Handle::current());
        let mut input = Blocking { reader: self.reader, runtime, failure: None };
        let unpacking = tokio::task::spawn_blocking(move || {
            let file = unpack::unpack(&name, &mut input, unpack::LIMIT);
            // A tar ends before its file does, and age checks its last part only there.
            _ = file.is_ok() && io::copy(&mut input, &mut io::sink()).is_ok();
            input.failure.map_or(Ok(file), Err)
        });
        unpacking.await.map_err(io::Error::other).flatten().map_err(unreadable)?
    }
}

/// Feeds a decoder, and keeps the first error from it.
struct Blocking {
    reader: Reader,
    runtime: tokio::runtime::Handle,
    failure: Option<io::Error>,
}

impl io::Read for Blocking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.failure.is_none() {
            match self.runtime.block_on(self.reader.read(buffer)) {
                Ok(length) => return Ok(length),
                Err(error) => self.failure = Some(error),
            }
        }
        Err(io::ErrorKind::Other.into())
    }
}

impl<'a> Opener<'a> {
    pub fn new(reach: Reach<'a>, identity: Option<&'a Path>) -> Self {
        Self { reach, identity, ..Self::default() }
    }

    /// Also accepts a member's own database file, if it is whole.
    pub fn allowing_raw(self, allows_raw: bool) -> Self {
        Self { allows_raw, ..self }
    }

    pub fn has_identity(&self) -> bool {
        self.identity.is_some()
    }

    fn identities(&self, name: &str) -> Result<&Identities, Diagnostic> {
        let path = self.identity.ok_or_else(|| {
            Diagnostic::new(format!("{name} is encrypted"))
                .hint("pass --identity with the file that holds its private key, or set ETCDFORM_AGE_IDENTITY")
        })?;
        self.identities.get_or_init(|| Identities::read(path)).as_ref().map_err(Clone::clone)
    }

    pub async fn stored(&self, located: &Located) -> Result<Stored, Diagnostic> {
        Stored::peek(located.open(self.reach).await?).await.map_err(|error| located.unreadable(error))
    }

    pub async fn verify(&self, located: &Located) -> Result<Verified, Diagnostic> {
        Ok(self.read(located, self.stored(located).await?, ()).await?.0)
    }

    /// Verifies it, and on the way shows `visitor` every write that it holds.
    pub async fn read<V: Visitor>(
        &self,
        located: &Located,
        stored: Stored,
        visitor: V,
    ) -> Result<(Verified, V), Diagnostic> {
        let name = &located.name;
        let file = match (&located.source, stored) {
            (_, Stored { is_encrypted: true, reader, .. }) => {
                let (plain, failed) =
                    (self.identities(name)?.decrypting(name, reader).await?, |error| encryption::failed(name, &error));
                Stored::peek(plain).await.map_err(failed)?.into_file(name, failed).await?
            }
            (Source::Local(path), Stored { is_packed: false, .. }) => {
                SnapshotFile::new(std::fs::File::open(path).map_err(|error| located.unreadable(error))?, located.size)
            }
            (_, stored) => stored.into_file(name, |error| located.unreadable(error)).await?,
        };
        verify::verify(name, file, self.allows_raw, visitor).await
    }

    /// The file with the CA that lies beside an encrypted backup, still encrypted.
    pub async fn stored_ca(&self, located: &Located) -> Result<Option<(String, Vec<u8>)>, Diagnostic> {
        self.stored_beside(located, ca_beside).await
    }

    pub async fn stored_beside(
        &self,
        located: &Located,
        name: fn(&str) -> String,
    ) -> Result<Option<(String, Vec<u8>)>, Diagnostic> {
        // The policy's files, with room for the headers of many small ones.
        const LARGEST: u64 = 256 << 20;
        let source = match &located.source {
            Source::Local(path) => Source::Local(name(&path.to_string_lossy()).into()),
            Source::Host { host, path } => Source::Host { host: host.clone(), path: name(path) },
            Source::S3 { bucket, key } => Source::S3 { bucket: bucket.clone(), key: name(key) },
        };
        let Some(beside) = source.find(self.reach).await? else { return Ok(None) };
        if beside.size > LARGEST {
            return Err(beside.unreadable("it is larger than any that etcdform saves"));
        }
        let mut bytes = Vec::new();
        let read = beside.open(self.reach).await?.read_to_end(&mut bytes).await;
        read.map_err(|error| beside.unreadable(error))?;
        Ok(Some((beside.name, bytes)))
    }

    /// The paths in the archive of the policy's files. `None` if it has none, or no identity was given.
    pub async fn saved_files(&self, located: &Located) -> Result<Option<Vec<String>>, Diagnostic> {
        let stored = if self.has_identity() { self.stored_beside(located, files_beside).await? } else { None };
        let Some((name, bytes)) = stored else { return Ok(None) };
        let (mut plain, mut archive) = (self.identities(&name)?.decrypting(&name, &bytes[..]).await?, Vec::new());
        let failed = |error| encryption::failed(&name, &error);
        plain.read_to_end(&mut archive).await.map_err(failed)?;
        let mut archive = tar::Archive::new(&archive[..]);
        let path = |entry: std::io::Result<tar::Entry<'_, _>>| Ok(format!("/{}", entry?.path()?.display()));
        let paths: Vec<String> =
            archive.entries().map_err(failed)?.map(path).collect::<Result<_, _>>().map_err(failed)?;
        Ok(Some(paths.into_iter().filter(|path| !path.ends_with('/')).collect()))
    }

    /// `None` if it has none, or no identity was given.
    pub async fn saved_ca(&self, located: &Located) -> Result<Option<SavedCa>, Diagnostic> {
        let stored = if self.has_identity() { self.stored_ca(located).await? } else { None };
        let Some((name, bytes)) = stored else { return Ok(None) };
        let (mut plain, mut text) = (self.identities(&name)?.decrypting(&name, &bytes[..]).await?, String::new());
        plain.read_to_string(&mut text).await.map_err(|error| encryption::failed(&name, &error))?;
        SavedCa::parse(&text).map(Some).ok_or_else(|| Diagnostic::new(format!("{name} holds no certificate")))
    }
}

/// The parts of a snapshot that a member takes now.
pub async fn streamed(
    client: &dyn etcd::Api,
    kind: &Kind,
    host: &str,
) -> Result<BoxStream<'static, Result<Vec<u8>, etcd::Error>>, etcd::Error> {
    let size = client.status().await.ok().map(|status| status.db_size);
    let transfer = Transfer::begin(format!("a snapshot of {} from {host}", kind.name), size);
    Ok(Box::pin(client.snapshot().await?.inspect_ok(move |part| transfer.advance(part.len()))))
}

/// Takes a snapshot from a host's member, and keeps it only for as long as the result.
pub async fn read_live<V: Visitor>(
    fleet: &Fleet,
    kind: &'static Kind,
    host: &str,
    visitor: V,
) -> Result<(Verified, V), Diagnostic> {
    let name = format!("the snapshot of {} from {host}", kind.name);
    let cut = |error: etcd::Error| {
        let hint = match error {
            etcd::Error::Denied(_) => "set etcd_auth_user to an etcd user with the root role",
            _ => "see `etcdform status`",
        };
        Diagnostic::new(format!("cannot take {name}: {error}")).hint(hint)
    };
    let (mut file, client) = (SnapshotFile::temporary()?, fleet.client(kind, host).await.map_err(cut)?);
    let mut parts = streamed(client.as_ref(), kind, host).await.map_err(cut)?;
    while let Some(mut part) = parts.try_next().await.map_err(cut)? {
        file.append(&mut part).map_err(|error| no_temporary_copy(&error))?;
    }
    verify::verify(&name, file, false, visitor).await
}

async fn temporary_copy(
    mut source: impl AsyncRead + Unpin,
    unreadable: impl Fn(io::Error) -> Diagnostic,
) -> Result<SnapshotFile, Diagnostic> {
    let (mut file, mut part) = (SnapshotFile::temporary()?, Vec::with_capacity(CHUNK));
    while source.read_buf(&mut part).await.map_err(&unreadable)? > 0 {
        file.append(&mut part).map_err(|error| no_temporary_copy(&error))?;
        part.clear();
    }
    Ok(file)
}
