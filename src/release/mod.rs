//! Gets etcd's release archives onto the workstation, verified, and keeps them for next time.

mod cache;
mod checksums;
mod contents;
mod download;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use url::Url;

use self::cache::Cache;
pub use self::checksums::{SUMS_FILE, parse_sums};
use self::download::Downloader;
pub use self::download::shown;
use crate::diagnostic::Diagnostic;
use crate::spec::{Proxy, ReleaseSource, Retries};

#[derive(Clone, Debug)]
pub struct Archive {
    /// A `.tar.gz` file in the cache.
    pub path: PathBuf,
    pub sha256: String,
    pub size: u64,
    pub binaries: Vec<Binary>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Binary {
    /// `etcd`, `etcdctl` or `etcdutl`.
    pub name: String,
    /// Its exact name in the tar.
    pub entry: String,
    pub size: u64,
    pub sha256: String,
}

/// Why there is no archive.
pub enum Lack {
    /// Nothing says which checksum it must have.
    Unverifiable(Diagnostic),
    Failed(Diagnostic),
}

impl From<Diagnostic> for Lack {
    fn from(why: Diagnostic) -> Self {
        Self::Failed(why)
    }
}

pub struct Store {
    cache: Option<Cache>,
    downloader: Downloader,
    /// Callers that want one URL take turns, so it is downloaded once.
    turns: Mutex<HashMap<Url, Arc<Mutex<()>>>>,
}

impl Store {
    pub fn new(proxy: &Proxy, retries: Retries) -> Self {
        Self { cache: Cache::locate(), downloader: Downloader::new(proxy, retries), turns: Mutex::default() }
    }

    /// Keeps its cache in `folder`, whatever the environment says.
    pub fn in_folder(self, folder: PathBuf) -> Self {
        Self { cache: Some(Cache::under(folder)), ..self }
    }

    fn cache(&self) -> Result<Cache, Diagnostic> {
        let homeless =
            || Diagnostic::new("there is no home directory to keep downloads in").hint("set ETCDFORM_CACHE_DIR");
        self.cache.clone().ok_or_else(homeless)
    }

    /// The SHA-256 that the archive must have. The archive itself is not downloaded.
    pub async fn checksum(&self, source: &ReleaseSource) -> Result<String, Diagnostic> {
        let recalled = || self.cache.as_ref().filter(|_| source.url.scheme() != "file")?.recall(&source.url);
        match checksums::fixed(source)?.map(|expected| expected.sha256).or_else(recalled) {
            Some(sha256) => Ok(sha256),
            None => Ok(checksums::listed(&self.downloader, source).await?.sha256),
        }
    }

    /// The checksum, if no server need be asked for it.
    pub async fn checksum_at_hand(&self, source: &ReleaseSource) -> Option<String> {
        match source.url.scheme() {
            "file" => self.checksum(source).await.ok(),
            _ => Some(checksums::fixed(source).ok()??.sha256),
        }
    }

    /// Why a `file://` archive cannot be had, as far as that shows without reading it.
    pub async fn lack(&self, source: &ReleaseSource) -> Option<Lack> {
        if source.url.scheme() != "file" {
            return None;
        }
        let sha256 = match self.checksum(source).await {
            Ok(sha256) => sha256,
            Err(why) => return Some(Lack::Unverifiable(why)),
        };
        if self.cache.as_ref().is_some_and(|cache| cache.archive(&sha256).exists()) {
            return None;
        }
        download::open_local(&source.url).await.err().map(|failure| Lack::Failed(failure.into()))
    }

    /// The archive has the expected checksum, and holds etcd's programs for the right processor.
    pub async fn get(&self, source: &ReleaseSource) -> Result<Archive, Diagnostic> {
        self.try_get(source).await.map_err(|(Lack::Unverifiable(why) | Lack::Failed(why))| why)
    }

    pub async fn try_get(&self, source: &ReleaseSource) -> Result<Archive, Lack> {
        let cache = self.cache()?;
        let turn = self.turns.lock().await.entry(source.url.clone()).or_default().clone();
        let _turn = turn.lock().await;

        let expected = match checksums::fixed(source)? {
            Some(expected) => expected,
            None => {
                // A local list is free to read again, and its folder may have been rebuilt.
                if source.url.scheme() != "file"
                    && let Some(sha256) = cache.recall(&source.url)
                    && let Some(archive) = cached(&cache, &sha256, source).await?
                {
                    return Ok(archive);
                }
                let listed = checksums::listed(&self.downloader, source).await.map_err(Lack::Unverifiable)?;
                cache.remember(&source.url, &listed.sha256)?;
                listed
            }
        };
        if let Some(archive) = cached(&cache, &expected.sha256, source).await? {
            return Ok(archive);
        }

        let partial = cache.partial()?;
        self.downloader.save(&source.url, partial.path()).await.map_err(Diagnostic::from)?;
        let source = source.clone();
        blocking(move || {
            let (sha256, size) = cache.digest(partial.path())?;
            expected.check(&sha256, &source.url)?;
            // Listed first, so that an unfit archive is not kept.
            let archive = describe(&cache, partial.path(), sha256, size, &source, &[])?;
            cache.keep(partial, &archive.path)?;
            Ok(archive)
        })
        .await
        .map_err(Lack::Failed)
    }

    /// An archive of programs, by name, that stand in for `source`. The cache never offers it for that source.
    pub async fn pack(
        &self,
        source: &ReleaseSource,
        programs: Vec<(&'static str, Vec<u8>)>,
    ) -> Result<Archive, Diagnostic> {
        let (cache, source) = (self.cache()?, source.clone());
        blocking(move || {
            let partial = cache.partial()?;
            contents::write(partial.as_file(), &programs).map_err(|error| cache.failed(error))?;
            let (sha256, size) = cache.digest(partial.path())?;
            let archive = describe(&cache, partial.path(), sha256, size, &source, &["etcdutl"])?;
            cache.keep(partial, &archive.path)?;
            Ok(archive)
        })
        .await
    }
}

/// `None` unless the cache holds that archive undamaged.
async fn cached(cache: &Cache, sha256: &str, source: &ReleaseSource) -> Result<Option<Archive>, Diagnostic> {
    let (cache, sha256, source) = (cache.clone(), sha256.to_owned(), source.clone());
    blocking(move || {
        let path = cache.archive(&sha256);
        match cache.digest(&path) {
            Ok((found, size)) if found == sha256 => describe(&cache, &path, sha256, size, &source, &[]).map(Some),
            _ => Ok(None),
        }
    })
    .await
}

fn describe(
    cache: &Cache,
    file: &Path,
    sha256: String,
    size: u64,
    source: &ReleaseSource,
    spared: &[&str],
) -> Result<Archive, Diagnostic> {
    let unfit = |why: String| {
        Diagnostic::new(format!("{} is not etcd {} for {}", shown(&source.url), source.version, source.arch))
            .detail(why)
            .hint("check etcd_download_url; it may use {{ etcd_version }} and {{ image_arch }}")
    };
    let contents = match cache.contents(&sha256) {
        Some(contents) => contents,
        None => {
            let contents = contents::read(file).map_err(|error| unfit(format!("it cannot be unpacked: {error}")))?;
            cache.keep_contents(&sha256, &contents)?;
            contents
        }
    };
    Ok(Archive {
        binaries: contents.binaries(source.version, source.arch, spared).map_err(unfit)?,
        path: cache.archive(&sha256),
        sha256,
        size,
    })
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Diagnostic> + Send + 'static,
) -> Result<T, Diagnostic> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Diagnostic::new(format!("cannot check an archive: {error}")))?
}
