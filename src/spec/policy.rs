//! What the members do by themselves, on a schedule.

use crate::diagnostic::Diagnostic;
use crate::secret::Secret;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackupPolicy {
    /// A systemd calendar expression, on one line.
    pub schedule: String,
    /// `None` keeps all.
    pub max_backups: Option<usize>,
    pub keep: Keep,
    pub s3: Option<S3>,
    /// A calendar expression, like `schedule`.
    pub drill: Option<String>,
    /// Shell text, which may hold a webhook's secret.
    pub on_success: Option<Secret>,
    pub on_failure: Option<Secret>,
}

/// For so many of the latest hours, days, weeks and months that have a backup, the newest of each is kept as well.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keep {
    pub hourly: usize,
    pub daily: usize,
    pub weekly: usize,
    pub monthly: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct S3 {
    pub bucket: String,
    /// Without a slash at either end.
    pub prefix: Option<String>,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// The error says which variable is not set. It matters only to what uses the bucket.
    pub keys: Result<S3Keys, Diagnostic>,
    /// As rclone names it.
    pub provider: Option<String>,
    /// Whether the bucket is named in the path of a request, and not in its host name.
    pub path_style: Option<bool>,
    /// The certificates in `ca_file`.
    pub ca: Option<String>,
    pub server_side_encryption: Option<String>,
    pub kms_key_id: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct S3Keys {
    pub id: Secret,
    pub secret: Secret,
}

impl S3 {
    pub fn new(bucket: &str, keys: Result<S3Keys, Diagnostic>) -> Self {
        let (prefix, endpoint, region, provider, path_style, ca, server_side_encryption, kms_key_id) =
            Default::default();
        let bucket = bucket.to_owned();
        Self { bucket, prefix, endpoint, region, keys, provider, path_style, ca, server_side_encryption, kms_key_id }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DefragPolicy {
    pub schedule: String,
    /// The share of a database, in percent, that must be free.
    pub threshold: u8,
}
