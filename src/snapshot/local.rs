//! Saves a snapshot on the workstation.

use std::fmt;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use tokio::io::AsyncReadExt;

use super::file::{CHUNK, no_temporary_copy};
use super::partial::{Partial, folder};
use super::{SnapshotFile, Stored, encryption, verify};
use crate::diagnostic::Diagnostic;
use crate::etcd::bolt::Header;
use crate::host::backup::ca_beside;
use crate::secret::Secret;

/// `--out`
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Out {
    /// Only its owner can read it, and it gets its name once it is whole and on disk.
    File(PathBuf),
    Stdout,
}

impl From<std::ffi::OsString> for Out {
    fn from(text: std::ffi::OsString) -> Self {
        if text == "-" { Self::Stdout } else { Self::File(text.into()) }
    }
}

impl fmt::Display for Out {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Stdout => f.write_str("standard output"),
        }
    }
}

impl Out {
    /// Refuses a place where saving would fail, or would replace anything but an earlier snapshot.
    pub fn check(&self) -> Result<(), Diagnostic> {
        let unfit = |why: &str| Diagnostic::new(format!("{self} {why}"));
        let path = match self {
            Self::File(path) => path,
            Self::Stdout if io::stdout().is_terminal() => {
                return Err(unfit("is a terminal").hint("send the snapshot to a file or a pipe"));
            }
            Self::Stdout => return Ok(()),
        };
        if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(unfit("is a directory").hint("name the file to write, such as etcd.db"));
        }
        if !folder(path).is_dir() {
            return Err(unfit("is in a directory that does not exist").hint("make the directory first"));
        }
        let Ok(existing) = path.symlink_metadata() else { return Ok(()) };
        if !existing.is_file() {
            return Err(unfit("is not a regular file").hint("name the file itself, not a link, pipe or device"));
        }
        let mut head = Vec::new();
        let read = File::open(path).and_then(|file| file.take(Header::BYTES).read_to_end(&mut head));
        read.map_err(|error| self.unwritable(&error))?;
        // What an encrypted file holds cannot be seen, so its name or its CA must speak for it.
        let name = path.to_string_lossy();
        let seems_one = name.trim_end_matches(".age").ends_with(".db") || Path::new(&ca_beside(&name)).exists();
        if head.is_empty() || Header::parse(&head).is_some() || encryption::is_encrypted(&head) && seems_one {
            return Ok(());
        }
        Err(unfit("exists, and is not a snapshot").hint("choose another name, or delete it first"))
    }

    fn unwritable(&self, error: &io::Error) -> Diagnostic {
        Diagnostic::new(format!("cannot write {self}: {error}"))
    }

    fn begin(&self) -> io::Result<Sink> {
        let Self::File(path) = self else { return Ok(Sink::Stdout(io::stdout())) };
        Ok(Sink::File(Partial::begin(path)?))
    }

    /// Encrypts it if there are `recipients`.
    pub fn save(&self, file: &SnapshotFile, recipients: &[String]) -> Result<(), Diagnostic> {
        let save = || {
            let mut sink = self.begin()?;
            if recipients.is_empty() {
                file.copy_to(file.size(), &mut sink)?;
                return sink.finish();
            }
            let mut encrypted = encryption::encrypting(recipients, io::BufWriter::new(sink))?;
            file.copy_to(file.size(), &mut encrypted)?;
            encrypted.finish()?.into_inner()?.finish()
        };
        save().map_err(|error| self.unwritable(&error))
    }

    /// Copies a snapshot that cannot be opened, and so cannot be verified.
    pub async fn save_as_stored(&self, name: &str, mut stored: Stored) -> Result<(), Diagnostic> {
        let (mut sink, mut part) = (self.begin().map_err(|error| self.unwritable(&error))?, Vec::with_capacity(CHUNK));
        let unread = |error| Diagnostic::new(format!("cannot read {name}: {error}"));
        while stored.reader.read_buf(&mut part).await.map_err(unread)? > 0 {
            sink.write_all(&part).map_err(|error| self.unwritable(&error))?;
            part.clear();
        }
        sink.finish().map_err(|error| self.unwritable(&error))
    }

    /// Puts the encrypted CA beside the file, and returns where.
    pub fn save_ca(&self, encrypted: Option<&[u8]>) -> Result<Option<Self>, Diagnostic> {
        self.save_beside(ca_beside, encrypted)
    }

    pub fn beside(&self, name: fn(&str) -> String) -> Option<Self> {
        let Self::File(path) = self else { return None };
        Some(Self::File(name(&path.to_string_lossy()).into()))
    }

    pub fn save_beside(&self, name: fn(&str) -> String, encrypted: Option<&[u8]>) -> Result<Option<Self>, Diagnostic> {
        let (Some(out), Some(bytes)) = (self.beside(name), encrypted) else { return Ok(None) };
        let saved = out.begin().and_then(|mut sink| sink.write_all(bytes).and_then(|()| sink.finish()));
        saved.map_err(|error| out.unwritable(&error))?;
        Ok(Some(out))
    }
}

enum Sink {
    File(Partial),
    Stdout(io::Stdout),
}

impl Sink {
    fn finish(self) -> io::Result<()> {
        match self {
            Self::File(partial) => partial.finish(),
            Self::Stdout(mut stdout) => stdout.flush(),
        }
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::File(partial) => partial.file.write(bytes),
            Self::Stdout(stdout) => stdout.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Where and how `backup create --out` saves.
#[derive(Clone, Debug)]
pub struct Saving {
    pub out: Out,
    pub recipients: Vec<String>,
    /// The CA's certificate and key, which are saved only encrypted.
    pub ca: Option<Secret>,
    /// The policy's paths, which the member packs and encrypts.
    pub files: Vec<String>,
}

/// A snapshot on its way from etcd. Nothing of it reaches `--out` before all of it is verified.
pub struct Download {
    file: SnapshotFile,
    saving: Saving,
    /// Set where `file` itself becomes the result.
    in_place: Option<Partial>,
}

impl Download {
    pub fn begin(saving: Saving) -> Result<Self, Diagnostic> {
        let (Out::File(path), []) = (&saving.out, &saving.recipients[..]) else {
            return Ok(Self { file: SnapshotFile::temporary()?, saving, in_place: None });
        };
        let partial = Partial::begin(path).map_err(|error| saving.out.unwritable(&error))?;
        let file = partial.file.try_clone().map_err(|error| saving.out.unwritable(&error))?;
        Ok(Self { file: SnapshotFile::new(file, 0), in_place: Some(partial), saving })
    }

    pub fn write(&mut self, part: &mut [u8]) -> Result<(), Diagnostic> {
        self.file.append(part).map_err(|error| match self.in_place {
            Some(_) => self.saving.out.unwritable(&error),
            None => no_temporary_copy(&error),
        })
    }

    pub async fn finish(self) -> Result<(), Diagnostic> {
        let Self { file, saving: Saving { out, recipients, ca, .. }, in_place } = self;
        let verified = verify::verify("what arrived", file, false, ()).await;
        let (verified, ()) =
            verified.map_err(|flaw| flaw.hint("run the command again, or choose another member with --limit"))?;
        let save = move || {
            let encrypt = |ca: Secret| {
                let mut encrypted = encryption::encrypting(&recipients, Vec::new())?;
                encrypted.write_all(ca.expose().as_bytes())?;
                encrypted.finish()
            };
            let ca = ca.filter(|_| !recipients.is_empty()).map(encrypt).transpose();
            match in_place {
                Some(partial) => partial.finish().map_err(|error| out.unwritable(&error))?,
                None => out.save(&verified.file, &recipients)?,
            }
            out.save_ca(ca.map_err(|error| out.unwritable(&error))?.as_deref()).map(drop)
        };
        tokio::task::spawn_blocking(save).await.unwrap_or_else(|error| Err(Diagnostic::new(error.to_string())))
    }
}
