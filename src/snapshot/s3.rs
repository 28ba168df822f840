//! Reads a bucket from the workstation.

use std::error::Error as _;
use std::future::ready;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use object_store::aws::AmazonS3Builder;
use object_store::path::Path;
use object_store::{Certificate, ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncRead;
use tokio_util::io::StreamReader;

use super::{Located, Source};
use crate::diagnostic::Diagnostic;
use crate::observe::Fleet;
use crate::secret::Secret;
use crate::spec::{Proxy, S3, S3Keys, Spec};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
const SILENCE_DEADLINE: Duration = Duration::from_secs(30);

/// The keys of a cluster's backups start with this and a slash.
pub fn folder(settings: &S3, site: &str, cluster: &str) -> String {
    settings.prefix.as_deref().into_iter().chain(["v1", site, cluster]).collect::<Vec<_>>().join("/")
}

#[derive(Clone)]
pub struct Bucket {
    name: String,
    store: Arc<dyn ObjectStore>,
}

impl Bucket {
    /// The keys are always given, so the client never asks a cloud's metadata service for any.
    pub fn new(settings: &S3, proxy: &Proxy, fleet: &Fleet) -> Result<Self, Diagnostic> {
        match &fleet.object_store {
            Some(store) => Ok(Self { name: settings.bucket.clone(), store: store.clone() }),
            None => Self::with_token(settings, None, proxy),
        }
    }

    /// `token` goes with temporary keys.
    fn with_token(settings: &S3, token: Option<String>, proxy: &Proxy) -> Result<Self, Diagnostic> {
        let S3Keys { id, secret } = settings.keys.as_ref().map_err(Clone::clone)?;
        let unusable = |error| Diagnostic::new(format!("cannot use the bucket {}: {error}", settings.bucket));
        let is_plain = settings.endpoint.as_ref().is_some_and(|url| url.starts_with("http://"));
        // A deadline for the whole request would cut a large download short.
        let mut options = ClientOptions::new()
            .with_allow_http(is_plain)
            .with_no_system_certificates(is_plain)
            .with_timeout_disabled()
            .with_connect_timeout(CONNECT_DEADLINE)
            .with_read_timeout(SILENCE_DEADLINE);
        if let Some(url) = if is_plain { &proxy.http } else { &proxy.https }.as_ref().filter(|u| !u.expose().is_empty())
        {
            options = options
                .with_proxy_url(url.expose())
                .with_proxy_excludes(proxy.bypass.as_deref().unwrap_or_default().replace("*.", "."));
        }
        for ca in settings.ca.iter().map(|pem| Certificate::from_pem_bundle(pem.as_bytes())) {
            options = ca.map_err(unusable)?.into_iter().fold(options, ClientOptions::with_root_certificate);
        }
        let is_virtual_host = settings.path_style == Some(false);
        let mut builder = AmazonS3Builder::new()
            .with_client_options(options)
            .with_retry(RetryConfig { max_retries: 3, ..RetryConfig::default() })
            .with_bucket_name(&settings.bucket)
            .with_virtual_hosted_style_request(is_virtual_host)
            .with_access_key_id(id.expose())
            .with_secret_access_key(secret.expose());
        if let Some(endpoint) = &settings.endpoint {
            // The client wants the bucket in the endpoint's name already.
            let bucket = if is_virtual_host { format!("{}.", settings.bucket) } else { String::new() };
            builder = builder.with_endpoint(endpoint.replacen("://", &format!("://{bucket}"), 1));
        }
        if let Some(region) = &settings.region {
            builder = builder.with_region(region);
        }
        if let Some(token) = &token {
            builder = builder.with_token(token);
        }
        // These go into a header, where the client would panic on anything else.
        let in_header = [Some(id.expose()), settings.region.as_deref(), token.as_deref()];
        if !in_header.into_iter().flatten().flat_map(str::chars).all(|c| c.is_ascii_graphic()) {
            return Err(Diagnostic::new("the S3 key ID, token or region holds a space or a character outside ASCII"));
        }
        Ok(Self { name: settings.bucket.clone(), store: Arc::new(builder.build().map_err(unusable)?) })
    }

    /// With the settings of the policy that writes there, or else of the environment.
    pub fn holding((spec, fleet): (&Spec, &Fleet), bucket: &str, key: &str) -> Result<Self, Diagnostic> {
        let policies = spec.clusters.iter().filter_map(|c| Some((c.name(), c.backup_policy.as_ref()?.s3.as_ref()?)));
        let closest = policies
            .filter(|(_, settings)| settings.bucket == bucket)
            .min_by_key(|(cluster, settings)| !key.starts_with(&format!("{}/", folder(settings, &spec.site, cluster))));
        match closest {
            Some((_, settings)) => Self::new(settings, &spec.proxy, fleet),
            None => Self::with_token(&from_environment(bucket)?, variable("AWS_SESSION_TOKEN"), &spec.proxy),
        }
    }

    pub async fn list(&self, folder: &str) -> Result<Vec<Located>, Diagnostic> {
        let listing = self.store.list_with_delimiter(Some(&self.path(folder)?)).await;
        let objects = listing.map_err(|error| self.failed(folder, &error))?.objects;
        Ok(objects.iter().map(|object| self.located(object.location.as_ref(), object.size)).collect())
    }

    /// Those that begin with `stem` and do not sort before `first`, at a cost that does not grow with earlier ones.
    pub async fn list_from(&self, folder: &str, stem: &str, first: &str) -> Result<Vec<Located>, Diagnostic> {
        let (start, first) = (format!("{folder}/{stem}"), format!("{folder}/{first}"));
        // The offset itself is left out. A store may ignore it, and may list in any order.
        let is_wanted = |key: &str| key >= first.as_str() && key.starts_with(&start);
        let offset = self.path(first.strip_suffix(|_| true).unwrap_or(&first))?;
        let listing = (self.store.list_with_offset(Some(&self.path(folder)?), &offset))
            .try_filter(|object| ready(is_wanted(object.location.as_ref())))
            .map_ok(|object| self.located(object.location.as_ref(), object.size));
        listing.try_collect().await.map_err(|error| self.failed(folder, &error))
    }

    /// The last bytes of an object of this size, or `None` if there is no such object. They are empty if they would cost a
    /// long download.
    pub async fn read_end(&self, key: &str, size: u64, length: u64) -> Result<Option<Vec<u8>>, Diagnostic> {
        const CHEAP: u64 = 4 << 20;
        let Some(start) = size.checked_sub(length) else { return Ok(Some(Vec::new())) };
        match self.store.get_range(&self.path(key)?, start..size).await {
            Ok(bytes) => Ok(Some(bytes.into())),
            // Some stores, such as `rclone serve s3`, do not answer for a range as HTTP requires.
            Err(error) if cause(&error).contains("non-partial response") => {
                let whole = self.read_small(key, CHEAP).await?.unwrap_or_default();
                Ok(Some(whole.get(start as usize..).unwrap_or_default().to_vec()))
            }
            Err(error) => self.absent(key, &error).await,
        }
    }

    /// `None` if there is no such object, or it is larger than `most` bytes.
    pub async fn read_small(&self, key: &str, most: u64) -> Result<Option<Vec<u8>>, Diagnostic> {
        match self.store.get(&self.path(key)?).await {
            Ok(object) if object.meta.size > most => Ok(None),
            Ok(object) => Ok(Some(object.bytes().await.map_err(|error| self.failed(key, &error))?.into())),
            Err(error) => self.absent(key, &error).await,
        }
    }

    /// `None` if there is no such object.
    pub async fn size_of(&self, key: &str) -> Result<Option<u64>, Diagnostic> {
        match self.store.head(&self.path(key)?).await {
            Ok(object) => Ok(Some(object.size)),
            Err(error) => self.absent(key, &error).await,
        }
    }

    pub async fn open(&self, key: &str) -> Result<impl AsyncRead + Send + Unpin + use<>, Diagnostic> {
        let object = self.store.get(&self.path(key)?).await.map_err(|error| self.failed(key, &error))?;
        Ok(StreamReader::new(object.into_stream().map_err(|error| io::Error::other(cause(&error)))))
    }

    /// Under keys that may list only one prefix, a store refuses a request for an object that is not there.
    async fn absent<T>(&self, key: &str, error: &object_store::Error) -> Result<Option<T>, Diagnostic> {
        let is_absent = match (error, key.rsplit_once('/')) {
            (object_store::Error::NotFound { .. }, _) => true,
            (object_store::Error::PermissionDenied { .. }, Some((folder, name))) => {
                let alike = self.list_from(folder, name, name).await;
                alike.is_ok_and(|listed| listed.iter().all(|object| object.file_name() != name))
            }
            _ => false,
        };
        if is_absent { Ok(None) } else { Err(self.failed(key, error)) }
    }

    fn path(&self, key: &str) -> Result<Path, Diagnostic> {
        Path::parse(key)
            .map_err(|error| Diagnostic::new(format!("s3://{}/{key} is not a usable key: {error}", self.name)))
    }

    fn located(&self, key: &str, size: u64) -> Located {
        Located::new(Source::S3 { bucket: self.name.clone(), key: key.to_owned() }, size)
    }

    fn failed(&self, key: &str, error: &object_store::Error) -> Diagnostic {
        let (why, hint) = match error {
            object_store::Error::NotFound { .. } => {
                ("there is no such object".to_owned(), "see `etcdform backup list`")
            }
            _ => (cause(error), "check the bucket, endpoint, region and keys under `s3` in the backup policy"),
        };
        Diagnostic::new(format!("cannot read s3://{}/{key}: {why}", self.name)).hint(hint)
    }
}

/// The innermost cause. Of a server's error document only the code is kept, since the rest may repeat the key's ID.
fn cause(error: &object_store::Error) -> String {
    let innermost = std::iter::successors(error.source(), |error| (*error).source()).last();
    let said = innermost.map_or_else(|| error.to_string(), ToString::to_string);
    let Some((status, document)) = said.split_once('<') else { return said };
    let code = document.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next());
    format!("{status}{}", code.unwrap_or_default()).trim_end_matches([':', ' ']).to_owned()
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn from_environment(bucket: &str) -> Result<S3, Diagnostic> {
    let (Some(id), Some(key)) = (variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY")) else {
        return Err(Diagnostic::new(format!("there are no keys for the bucket {bucket}")).hint(
            "name it in etcd_backup_policy, or set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, outside AWS, AWS_ENDPOINT_URL",
        ));
    };
    let endpoint = variable("AWS_ENDPOINT_URL").map(|text| match url::Url::parse(&text) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(url.as_str().trim_end_matches('/').to_owned()),
        _ => Err(Diagnostic::new("AWS_ENDPOINT_URL is not a URL such as https://s3.example")),
    });
    let region = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"));
    let is_word = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if let Some(odd) = region.as_deref().into_iter().chain([bucket]).find(|text| !is_word(text)) {
        return Err(Diagnostic::new(format!("`{odd}` cannot be the name of a bucket or region")));
    }
    Ok(S3 {
        endpoint: endpoint.transpose()?,
        region,
        ..S3::new(bucket, Ok(S3Keys { id: Secret::new(id), secret: Secret::new(key) }))
    })
}
