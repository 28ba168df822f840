//! Saves a snapshot on the workstation.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use tempfile::TempPath;
use tokio::io::AsyncWriteExt;

use super::Located;
use crate::diagnostic::Diagnostic;
use crate::etcd::bolt::Header;

/// Refuses a place where saving would fail, or would replace anything but an earlier snapshot.
pub fn check_destination(path: &Path) -> Result<(), Diagnostic> {
    let unfit = |why: &str| Diagnostic::new(format!("{} {why}", path.display()));
    if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(unfit("is a folder").hint("name the file to write, such as etcd.db"));
    }
    if !folder(path).is_dir() {
        return Err(unfit("is in a folder that does not exist").hint("make the folder first"));
    }
    let Ok(existing) = path.symlink_metadata() else { return Ok(()) };
    if !existing.is_file() {
        return Err(unfit("is not a regular file").hint("name the file itself, not a link, pipe or device"));
    }
    let mut head = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(Header::BYTES).read_to_end(&mut head));
    read.map_err(|error| unwritable(path, &error))?;
    if head.is_empty() || Header::parse(&head).is_some() {
        return Ok(());
    }
    Err(unfit("exists, and is not a snapshot").hint("choose another name, or delete it first"))
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn unwritable(path: &Path, error: &io::Error) -> Diagnostic {
    Diagnostic::new(format!("cannot write {}: {error}", path.display()))
}

/// A file that only its owner can read, and that gets its name once it is verified and on disk.
pub struct Download {
    file: tokio::fs::File,
    partial: TempPath,
    path: PathBuf,
}

impl Download {
    pub fn begin(path: &Path) -> Result<Self, Diagnostic> {
        let partial = tempfile::Builder::new().prefix(".etcdform-").suffix(".partial").tempfile_in(folder(path));
        let (file, partial) = partial.map_err(|error| unwritable(path, &error))?.into_parts();
        Ok(Self { file: file.into(), partial, path: path.to_owned() })
    }

    pub async fn write(&mut self, part: &[u8]) -> Result<(), Diagnostic> {
        self.file.write_all(part).await.map_err(|error| unwritable(&self.path, &error))
    }

    pub async fn finish(mut self) -> Result<(), Diagnostic> {
        let unwritable = |error| unwritable(&self.path, &error);
        self.file.flush().await.map_err(unwritable)?;
        self.file.sync_all().await.map_err(unwritable)?;
        let arrived = Located { name: "what arrived".to_owned(), ..Located::local(&self.partial)? };
        arrived.verify_alone().await.map_err(|flaw| flaw.hint("run the command again"))?;
        self.partial.persist(&self.path).map_err(|error| unwritable(error.error))?;
        std::fs::File::open(folder(&self.path)).and_then(|folder| folder.sync_all()).map_err(unwritable)
    }
}
