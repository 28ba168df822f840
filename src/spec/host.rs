//! A host: how to reach it, what it is for, and where its files go.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use super::ClientCertificate;
use crate::secret::Secret;

#[derive(Clone, Debug)]
pub struct Host {
    /// The inventory's name. Part of file names, so it has no `/`, space or control character.
    pub name: String,
    pub ssh: SshTarget,
    pub is_member: bool,
    /// Gets `node-HOST.pem`.
    pub is_client: bool,
    pub is_control_plane: bool,
    /// `ip`, `access_ip` and their IPv6 twins, which its certificates cover.
    pub addresses: Vec<IpAddr>,
    /// `ipv4_stack: false`.
    pub ipv6_only: bool,
    pub layout: Layout,
    pub labels: BTreeMap<String, String>,
    pub client_reload_command: Option<String>,
    pub client_certificates: Vec<ClientCertificate>,
}

/// Paths are absolute, with no `.` or `..` part, control character or trailing slash.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub bin_dir: String,
    pub config_dir: String,
    pub cert_dir: String,
    pub owner: String,
    pub cert_group: String,
    pub backup_prefix: String,
    /// How many snapshots from before a change to keep. `None` keeps all.
    pub backup_retention: Option<usize>,
    pub pki: PkiLayout,
}

/// Where a host's certificates are. An inventory always means Kubespray's way, and only a host shows another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PkiLayout {
    Kubespray,
    Kubeadm(Box<KubeadmPki>),
    /// Wherever the settings of an adopted member name them.
    Given(Box<GivenPki>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GivenPki {
    /// `None` if the member checks no certificate.
    pub ca: Option<Pair>,
    /// Set if its peers have another CA file than its clients.
    pub peer_ca: Option<String>,
    pub server: Pair,
    pub peer: Pair,
    /// The one that a distribution's API server uses.
    pub client: Option<Pair>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubeadmPki {
    pub ca: Pair,
    pub server: Pair,
    pub peer: Pair,
    pub health_check: Pair,
    pub api_server: Pair,
}

/// What the inventory says about logging in. ssh_config fills the gaps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SshTarget {
    /// `ansible_connection: local`.
    pub local: bool,
    pub host: String,
    pub port: Option<u16>,
    pub user: Option<String>,
    pub private_key: Option<PathBuf>,
    pub password: Option<Secret>,
    /// `ansible_ssh_args`, `ansible_ssh_common_args` and `ansible_ssh_extra_args`, split into words.
    pub args: Vec<String>,
    /// `ansible_host_key_checking`.
    pub host_key_checking: Option<bool>,
    /// `ansible_become`. Unset, every user but root gets sudo.
    pub sudo: Option<bool>,
    pub sudo_password: Option<Secret>,
    /// The first host of the `bastion` group.
    pub bastion: Option<Box<SshTarget>>,
}
