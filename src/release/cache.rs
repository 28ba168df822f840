//! The folder of verified archives. Files are named by digest and arrive by rename, so runs can share it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::NamedTempFile;
use url::Url;

use super::checksums::{digest, is_sha256};
use super::contents::Contents;
use crate::diagnostic::Diagnostic;

const PARTIAL: &str = ".partial-";
/// A partial file that has not grown for this long was left by a run that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone)]
pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn locate() -> Option<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let shared = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        variable("ETCDFORM_CACHE_DIR").or_else(|| Some(shared()?.join("etcdform"))).map(Self::under)
    }

    pub fn under(folder: PathBuf) -> Self {
        Self { folder: folder.join("releases") }
    }

    pub fn archive(&self, sha256: &str) -> PathBuf {
        self.folder.join(format!("{sha256}.tar.gz"))
    }

    pub fn digest(&self, file: &Path) -> Result<(String, u64), Diagnostic> {
        File::open(file).and_then(digest).map_err(|error| self.failed(error))
    }

    pub fn partial(&self) -> Result<NamedTempFile, Diagnostic> {
        fs::create_dir_all(&self.folder).map_err(|error| self.failed(error))?;
        for entry in self.folder.read_dir().into_iter().flatten().flatten() {
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if entry.file_name().to_string_lossy().starts_with(PARTIAL) && age() > Some(ABANDONED_AFTER) {
                let _ = fs::remove_file(entry.path());
            }
        }
        NamedTempFile::with_prefix_in(PARTIAL, &self.folder).map_err(|error| self.failed(error))
    }

    /// Nothing is synced: a file that a power cut damages fails its check and is made again.
    pub fn keep(&self, partial: NamedTempFile, path: &Path) -> Result<(), Diagnostic> {
        partial.persist(path).map(drop).map_err(|failure| self.failed(failure.error))
    }

    pub fn contents(&self, sha256: &str) -> Option<Contents> {
        serde_json::from_slice(&fs::read(self.contents_file(sha256)).ok()?).ok()
    }

    pub fn keep_contents(&self, sha256: &str, contents: &Contents) -> Result<(), Diagnostic> {
        let json = serde_json::to_vec(contents).map_err(|error| self.failed(error.into()))?;
        self.write(&self.contents_file(sha256), &json)
    }

    /// The checksum that the list beside `url` gave last time.
    pub fn recall(&self, url: &Url) -> Option<String> {
        fs::read_to_string(self.url_file(url)).ok().filter(|text| is_sha256(text))
    }

    pub fn remember(&self, url: &Url, sha256: &str) -> Result<(), Diagnostic> {
        match self.recall(url) {
            Some(known) if known == sha256 => Ok(()),
            _ => self.write(&self.url_file(url), sha256.as_bytes()),
        }
    }

    fn contents_file(&self, sha256: &str) -> PathBuf {
        self.folder.join(format!("{sha256}.json"))
    }

    fn url_file(&self, url: &Url) -> PathBuf {
        let mut url = url.clone();
        let _ = url.set_password(None);
        self.folder.join(format!("{}.url", crate::digest::sha256(url.as_str())))
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> Result<(), Diagnostic> {
        let mut partial = self.partial()?;
        partial.write_all(bytes).map_err(|error| self.failed(error))?;
        self.keep(partial, path)
    }

    pub fn failed(&self, error: io::Error) -> Diagnostic {
        Diagnostic::new(format!("cannot use the download cache {}: {error}", self.folder.display()))
            .hint("set ETCDFORM_CACHE_DIR to a directory that you can write to")
    }
}
