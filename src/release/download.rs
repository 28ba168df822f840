//! Reads `https`, `http` and `file` URLs, through a proxy where one is set.

use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use reqwest::{Client, ClientBuilder, NoProxy, StatusCode};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use url::Url;

use crate::diagnostic::Diagnostic;
use crate::secret::Secret;
use crate::spec::{Proxy, Retries};
use crate::transfer::Transfer;

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const SILENCE_DEADLINE: Duration = Duration::from_secs(30);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(250);
const LARGEST_ARCHIVE: u64 = 1 << 30;
const LARGEST_TEXT: u64 = 4 << 20;

pub struct Downloader {
    proxy: Proxy,
    retries: Retries,
    /// Made when first needed, since loading the trust store takes a moment.
    client: OnceLock<Result<Client, Diagnostic>>,
}

pub enum Failure {
    Passing(Diagnostic),
    Lasting(Diagnostic),
    /// The place was reached, and has no such file for us.
    Missing(Diagnostic),
}

impl From<Failure> for Diagnostic {
    fn from(failure: Failure) -> Self {
        let (Failure::Passing(why) | Failure::Lasting(why) | Failure::Missing(why)) = failure;
        why
    }
}

/// Without the parts that may be credentials.
pub fn shown(url: &Url) -> String {
    let mut url = url.clone();
    let _ = (url.set_password(None), url.set_username(""));
    url.set_query(None);
    url.into()
}

impl Downloader {
    pub fn new(proxy: &Proxy, retries: Retries) -> Self {
        let variable = |name: &str| {
            [name.to_owned(), name.to_uppercase()]
                .iter()
                .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
        };
        let or_variable = |given: &Option<Secret>, name| {
            let given = given.clone().filter(|url| !url.expose().is_empty());
            given.or_else(|| variable(name).or_else(|| variable("all_proxy")).map(Secret::new))
        };
        let proxy = Proxy {
            http: or_variable(&proxy.http, "http_proxy"),
            https: or_variable(&proxy.https, "https_proxy"),
            bypass: bypass(proxy, variable("no_proxy")),
            bypass_is_additional: false,
        };
        Self { proxy, retries, client: OnceLock::new() }
    }

    pub async fn save(&self, url: &Url, path: &Path) -> Result<(), Failure> {
        self.retrying(|| async {
            let mut file = tokio::fs::File::create(path).await.map_err(unwritable)?;
            self.copy(url, &mut file, LARGEST_ARCHIVE).await?;
            file.flush().await.map_err(unwritable)
        })
        .await
    }

    pub async fn text(&self, url: &Url) -> Result<String, Failure> {
        self.retrying(|| async {
            let mut bytes = Vec::new();
            self.copy(url, &mut bytes, LARGEST_TEXT).await?;
            Ok(decode(&bytes))
        })
        .await
    }

    async fn retrying<T, F: Future<Output = Result<T, Failure>>>(&self, attempt: impl Fn() -> F) -> Result<T, Failure> {
        let (mut left, mut delay) = (self.retries.count, FIRST_RETRY_DELAY);
        loop {
            match attempt().await {
                Err(Failure::Passing(why)) if left > 0 => tracing::info!("{}; trying again", why.message),
                result => return result,
            }
            tokio::time::sleep(delay.min(self.retries.delay)).await;
            (left, delay) = (left - 1, delay.saturating_mul(2));
        }
    }

    async fn copy(&self, url: &Url, to: &mut (impl AsyncWrite + Unpin), most: u64) -> Result<(), Failure> {
        let size = match url.scheme() {
            "file" => {
                let mut file = tokio::io::BufReader::with_capacity(1 << 20, open_local(url).await?.take(most + 1));
                tokio::io::copy_buf(&mut file, to).await.map_err(|error| unreadable(url, &error))?
            }
            _ => self.copy_remote(url, to, most).await?,
        };
        if size > most {
            return Err(Failure::Lasting(Diagnostic::new(format!("{} is larger than {} MiB", shown(url), most >> 20))));
        }
        Ok(())
    }

    async fn copy_remote(&self, url: &Url, to: &mut (impl AsyncWrite + Unpin), most: u64) -> Result<u64, Failure> {
        let client = self.client.get_or_init(|| self.build_client()).clone().map_err(Failure::Lasting)?;
        tracing::info!("downloading {}", shown(url));
        let request = client.get(url.clone()).send().await;
        let mut response =
            request.and_then(reqwest::Response::error_for_status).map_err(|error| explain(url, error))?;
        let (mut size, transfer) = (0, Transfer::begin(shown(url), response.content_length()));
        while size <= most
            && let Some(chunk) = response.chunk().await.map_err(|error| explain(url, error))?
        {
            to.write_all(&chunk).await.map_err(unwritable)?;
            size += chunk.len() as u64;
            transfer.advance(chunk.len());
        }
        Ok(size)
    }

    fn build_client(&self) -> Result<Client, Diagnostic> {
        let builder = || -> Result<ClientBuilder, Diagnostic> {
            let mut builder = Client::builder()
                .user_agent(concat!("etcdform/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(CONNECT_DEADLINE)
                .read_timeout(SILENCE_DEADLINE)
                .no_proxy();
            // Kubespray sites write `*.example.com` for what others write as `.example.com`.
            let bypass = self.proxy.bypass.as_ref().and_then(|list| NoProxy::from_string(&list.replace("*.", ".")));
            let http = self.proxy.http.as_ref().map(|url| ("http_proxy", reqwest::Proxy::http(url.expose())));
            let https = self.proxy.https.as_ref().map(|url| ("https_proxy", reqwest::Proxy::https(url.expose())));
            for (name, proxy) in http.into_iter().chain(https) {
                let bad = |_| Diagnostic::new(format!("{name} is not a URL such as http://proxy.example:3128"));
                builder = builder.proxy(proxy.map_err(bad)?.no_proxy(bypass.clone()));
            }
            Ok(builder)
        };
        // A machine without a trust store can still use a mirror over plain HTTP.
        let client = match builder()?.build() {
            Err(_) => builder()?.tls_certs_only([]).build(),
            client => client,
        };
        client.map_err(|error| Diagnostic::new(format!("cannot set up downloads: {}", error.without_url())))
    }
}

fn bypass(proxy: &Proxy, of_environment: Option<String>) -> Option<String> {
    match (&proxy.bypass, of_environment) {
        (Some(own), Some(inherited)) if proxy.bypass_is_additional => Some(format!("{inherited},{own}")),
        (own, inherited) => own.clone().or(inherited),
    }
}

pub async fn open_local(url: &Url) -> Result<tokio::fs::File, Failure> {
    tokio::fs::File::open(local_path(url)?).await.map_err(|error| unreadable(url, &error))
}

fn unreadable(url: &Url, error: &std::io::Error) -> Failure {
    let path = url.to_file_path().unwrap_or_default();
    let why = Diagnostic::new(format!("cannot read {}: {error}", path.display()));
    Failure::Missing(
        why.hint("etcd_download_url is a file:// URL, so put the file at that path on this machine, or change the URL"),
    )
}

fn local_path(url: &Url) -> Result<PathBuf, Failure> {
    url.to_file_path().map_err(|()| {
        let why = Diagnostic::new(format!("{} does not name a file on this machine", shown(url)));
        Failure::Lasting(why.hint("write it with three slashes, as file:///srv/etcd.tar.gz"))
    })
}

fn unwritable(error: std::io::Error) -> Failure {
    let why = Diagnostic::new(format!("cannot write to the download cache: {error}"));
    Failure::Lasting(why.hint("free some space, or set ETCDFORM_CACHE_DIR"))
}

fn explain(url: &Url, error: reqwest::Error) -> Failure {
    let error = error.without_url();
    let cause = std::iter::successors(error.source(), |cause| (*cause).source()).last();
    let why = match error.status() {
        Some(status) => status.to_string(),
        None => cause.map_or_else(|| error.to_string(), ToString::to_string),
    };
    let failed = Diagnostic::new(format!("cannot download {}: {why}", shown(url)));
    match error.status() {
        Some(StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS) => Failure::Passing(failed),
        Some(status) if status.is_server_error() => Failure::Passing(failed),
        // S3 and its like say 403 for a file that is not there.
        Some(StatusCode::NOT_FOUND | StatusCode::FORBIDDEN) => {
            Failure::Missing(failed.hint("check etcd_version and etcd_download_url, and that you may read it"))
        }
        Some(_) => Failure::Lasting(failed.hint("check the user and password in etcd_download_url and the proxy's URL")),
        None if why.contains("certificate") => {
            Failure::Lasting(failed.hint("add the server's CA to this machine's trust store, or name it in SSL_CERT_FILE"))
        }
        None if error.is_builder() || error.is_redirect() => Failure::Lasting(failed),
        None => Failure::Passing(failed.hint(
            "behind a proxy set https_proxy; without internet access point etcd_download_url at a directory from `etcdform fetch`",
        )),
    }
}

/// PowerShell saves text as UTF-16.
fn decode(bytes: &[u8]) -> String {
    match bytes.strip_prefix(b"\xff\xfe") {
        Some(wide) => String::from_utf16_lossy(
            &wide.as_chunks().0.iter().map(|pair| u16::from_le_bytes(*pair)).collect::<Vec<_>>(),
        ),
        None => String::from_utf8_lossy(bytes).into_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_additional_hosts_keep_those_of_the_environment() {
        let list = |bypass_is_additional| {
            bypass(&Proxy { bypass: Some("a".into()), bypass_is_additional, ..Proxy::default() }, Some("b".into()))
        };
        assert_eq!([list(false), list(true)], [Some("a".into()), Some("b,a".into())]);
    }
}
