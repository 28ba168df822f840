//! A member as it is meant to run, and the files that a runtime makes of that.

use serde::Serialize;

use crate::env_file::Environment;
use crate::secret::Secrets;
use crate::spec::{Resources, Settings};
use crate::version::Version;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    pub path: String,
    pub text: String,
    pub mode: u32,
}

/// Templates know each field by its name, so none may be renamed.
#[derive(Serialize)]
pub struct MemberConfig<'a> {
    pub cluster: &'a str,
    pub host: &'a str,
    pub name: &'a str,
    pub version: Version,
    pub series: String,
    pub systemd: u32,
    pub settings: &'a Settings,
    pub resources: &'a Resources,
    pub spelled: Environment,
    pub data_dir: &'a str,
    pub listen_client_urls: Vec<String>,
    pub listen_peer_url: String,
    pub client_url: String,
    pub peer_url: &'a str,
    pub local_url: String,
    pub metrics_urls: Vec<String>,
    /// Each of etcd's variables for TLS, with its value.
    pub tls: Vec<(String, String)>,
    pub ca_file: String,
    pub cert_file: String,
    pub key_file: String,
    pub admin_cert_file: String,
    pub admin_key_file: String,
    pub program: String,
    pub etcdctl: String,
    pub user: &'a str,
    pub key_group: Option<String>,
    pub writable: Vec<String>,
    pub uses_home: bool,
    pub uses_tmp: bool,
    pub low_port: bool,
    pub stop_seconds: u64,
    /// The rest is for a runtime that changes the files which it finds, and uses no template.
    #[serde(skip)]
    pub named: Environment,
    #[serde(skip)]
    pub secrets: &'a Secrets,
    #[serde(skip)]
    pub current_version: Version,
    #[serde(skip)]
    pub image_tag: Option<&'a str>,
    #[serde(skip)]
    pub cleaning_snapshot_count: Option<u64>,
    /// The address to replace, and its replacement.
    #[serde(skip)]
    pub moves: Option<(std::net::IpAddr, std::net::IpAddr)>,
}
