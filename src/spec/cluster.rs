//! A cluster and its members.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::{BackupPolicy, DefragPolicy};
use crate::version::Version;

/// All that tells one cluster from the other. Code reads these values and never asks which it has.
#[derive(Debug, PartialEq, Eq)]
pub struct Kind {
    /// Also the name of its unit and its env file.
    pub name: &'static str,
    /// What its inventory variables start with.
    pub variable_prefix: &'static str,
    pub member_suffix: &'static str,
    pub client_port: u16,
    pub peer_port: u16,
    pub data_dir: &'static str,
    /// The Kubernetes resource that it stores in place of the main cluster.
    pub api_resource: Option<&'static str>,
}

pub static KINDS: [Kind; 2] = [
    Kind {
        name: "etcd",
        variable_prefix: "etcd_",
        member_suffix: "",
        client_port: 2379,
        peer_port: 2380,
        data_dir: "/var/lib/etcd",
        api_resource: None,
    },
    Kind {
        name: "etcd-events",
        variable_prefix: "etcd_events_",
        member_suffix: "-events",
        client_port: 2383,
        peer_port: 2382,
        data_dir: "/var/lib/etcd-events",
        api_resource: Some("/events"),
    },
];

impl Kind {
    /// For hints. Without `--cluster`, a restore is of the first cluster.
    pub fn restore_command(&self) -> String {
        let choice = if KINDS.first() == Some(self) { String::new() } else { format!(" --cluster {}", self.name) };
        format!("etcdform restore SNAPSHOT{choice}")
    }
}

#[derive(Clone, Debug)]
pub struct Cluster {
    pub kind: &'static Kind,
    /// False for `etcd_cluster_setup: false`: certificates only.
    pub managed: bool,
    pub version: Option<Version>,
    /// `etcd_image_tag`, for static pods.
    pub image_tag: Option<String>,
    pub restart_throttle: usize,
    /// `etcd_peer_tls`
    pub peer_tls: Option<bool>,
    /// `etcd_client_tls`
    pub client_tls: Option<ClientTls>,
    pub backup_policy: Option<BackupPolicy>,
    /// The public keys for which every snapshot that is kept is encrypted. Empty for plain ones.
    pub age_recipients: Vec<String>,
    /// The paths that are saved beside each encrypted snapshot.
    pub backup_files: Vec<String>,
    pub defrag_policy: Option<DefragPolicy>,
    /// In the order of the `etcd` group.
    pub members: Vec<Member>,
}

/// What a member's client listeners speak, in the order in which a cluster moves to TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ClientTls {
    Plain,
    Both,
    Tls,
}

impl Cluster {
    pub fn name(&self) -> &'static str {
        self.kind.name
    }

    /// Where its policy uploads to.
    pub fn bucket(&self) -> Option<&super::S3> {
        self.backup_policy.as_ref()?.s3.as_ref()
    }

    /// Those that its backups need on a member, beside etcd's own.
    pub fn backup_programs(&self) -> Vec<&'static str> {
        let uploads = self.bucket().is_some();
        [(!self.age_recipients.is_empty()).then_some("age"), uploads.then_some("rclone")]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn member(&self, host: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.host == host)
    }
}

#[derive(Clone, Debug)]
pub struct Member {
    pub host: String,
    /// `etcd_member_name`, with the cluster's suffix.
    pub name: Option<String>,
    /// `etcd_address`, else `ip`.
    pub listen: Option<IpAddr>,
    /// `etcd_access_address`, else `access_ip`: an address without brackets, or a DNS name.
    pub advertise: Option<String>,
    pub client_port: Option<u16>,
    pub peer_port: Option<u16>,
    /// `etcd_client_url`, as `https://HOST:PORT`.
    pub client_url: Option<String>,
    pub peer_url: Option<String>,
    pub data_dir: String,
    /// False where `data_dir` is only the default.
    pub names_data_dir: bool,
    pub service_user: Option<String>,
    pub settings: Settings,
    pub resources: Resources,
    /// The unit of another name that runs it, or that runs the other members. Only observation sets this.
    pub other_unit: Option<String>,
    /// Set where another tool built the cluster, by observation alone.
    pub adopted: Option<Adopted>,
}

/// What a member of an adopted cluster keeps.
#[derive(Clone, Debug, Default)]
pub struct Adopted {
    /// The settings that the inventory does not name, and that differ from etcdform's defaults.
    pub settings: BTreeMap<String, String>,
    /// Its `ETCD_*_FILE` settings for certificates, keys and CAs.
    pub tls_files: BTreeMap<String, String>,
}

/// `https://HOST:PORT`, with an IPv6 address in brackets.
pub fn https_url(host: &str, port: u16) -> String {
    if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") }
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Settings {
    pub heartbeat_interval_ms: u64,
    pub election_timeout_ms: u64,
    pub snapshot_count: u64,
    pub quota_backend_bytes: u64,
    pub max_request_bytes: u64,
    /// Hours, or a duration such as `30m`.
    pub compaction_retention: String,
    pub max_snapshots: u64,
    pub max_wals: u64,
    pub log_level: String,
    pub metrics: String,
    pub metrics_port: Option<u16>,
    pub listen_metrics_urls: Vec<String>,
    pub tls_cipher_suites: Vec<String>,
    pub secure_client: bool,
    pub peer_client_auth: bool,
    pub initial_corrupt_check: bool,
    pub watch_progress_notify_interval: String,
    pub tracing: Option<Tracing>,
    /// `etcd_extra_vars`. Names are shell identifiers; values have no line break or NUL.
    pub extra: BTreeMap<String, String>,
    /// Those of all the above that the inventory itself sets, by etcd's variable for each.
    #[serde(skip)]
    pub named: BTreeMap<String, String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            heartbeat_interval_ms: 250,
            election_timeout_ms: 5000,
            snapshot_count: 100_000,
            quota_backend_bytes: 2_147_483_648,
            max_request_bytes: 1_572_864,
            compaction_retention: "8".into(),
            max_snapshots: 5,
            max_wals: 5,
            log_level: "info".into(),
            metrics: "basic".into(),
            metrics_port: None,
            listen_metrics_urls: Vec::new(),
            tls_cipher_suites: Vec::new(),
            secure_client: true,
            peer_client_auth: true,
            initial_corrupt_check: true,
            watch_progress_notify_interval: "5s".into(),
            tracing: None,
            extra: BTreeMap::new(),
            named: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Tracing {
    pub address: String,
    pub service_name: String,
    /// Samples per million spans.
    pub sampling_rate: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Resources {
    /// As systemd reads it: a number of bytes, a percentage or `infinity`.
    pub memory_max: Option<String>,
    pub cpu_weight: Option<u32>,
    pub io_weight: Option<u32>,
}
