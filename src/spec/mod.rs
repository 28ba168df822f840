//! What the inventory wants, typed and validated.
//!
//! An `Option` is a value that the inventory left open; the planner fills it from what runs.

mod access;
mod cluster;
mod host;
mod policy;

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

pub use access::*;
pub use cluster::*;
pub use host::*;
pub use policy::*;

use crate::diagnostic::Diagnostic;
use crate::secret::{Secret, Secrets};
use crate::version::{Arch, Version};

#[derive(Clone, Debug)]
pub struct Spec {
    /// `cluster_name`: the Kubernetes cluster that these etcd clusters serve.
    pub site: String,
    /// Members and client hosts, in inventory order.
    pub hosts: Vec<Host>,
    /// `etcd`, then `etcd-events` when it is enabled.
    pub clusters: Vec<Cluster>,
    pub certificates: CertificatePolicy,
    /// For both clusters, since one certificate opens both. `None` leaves their users alone.
    pub auth: Option<Auth>,
    pub retries: Retries,
    pub proxy: Proxy,
    pub secrets: Secrets,
    pub deployment: Option<Deployment>,
    /// Values that Kubespray would hand to etcd in a form that it refuses.
    pub kubespray_faults: Vec<Diagnostic>,
    /// `etcd_manage_apiserver_endpoints`
    pub manages_api_server_endpoints: bool,
    /// Whether the inventory makes clients of Kubernetes' workers, as a network plugin that uses etcd needs.
    pub has_workers_as_clients: bool,
}

/// `etcd_deployment_type`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deployment {
    /// systemd units, which etcdform writes.
    Host,
    /// Static pods, which kubeadm writes.
    Kubeadm,
    /// Containers, which Kubespray starts. They are only looked at.
    Docker,
}

impl Spec {
    pub fn host(&self, name: &str) -> Option<&Host> {
        self.hosts.iter().find(|host| host.name == name)
    }

    pub fn members(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().filter(|host| host.is_member)
    }

    pub fn cluster(&self, name: &str) -> Option<&Cluster> {
        self.clusters.iter().find(|cluster| cluster.name() == name)
    }
}

#[derive(Clone, Debug)]
pub struct CertificatePolicy {
    /// False for `cert_management: none`: the files on the hosts are used and never written.
    pub managed: bool,
    pub alt_names: Vec<String>,
    pub alt_ips: Vec<IpAddr>,
    pub lifetime_days: u32,
    pub key: KeyKind,
    pub renew_before_days: u32,
    /// A workstation folder with `ca.pem`, and without a signer `ca-key.pem`.
    pub ca_dir: Option<PathBuf>,
    pub signer: Option<SignerCommand>,
    /// Who etcdform is to a cluster that has etcd's own authentication on.
    pub identity: Identity,
    pub named: NamedInPolicy,
}

/// The parts of the policy that are the inventory's own, and not defaults.
#[derive(Clone, Copy, Debug, Default)]
pub struct NamedInPolicy {
    pub alt_names: bool,
    pub lifetime: bool,
    pub key: bool,
    /// `cert_management: none`
    pub unmanaged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum KeyKind {
    EcdsaP256,
    Rsa2048,
    Rsa3072,
    Rsa4096,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Identity {
    /// Each member's `admin-HOST.pem`.
    #[default]
    AdminCertificate,
    /// `etcd_auth_user` alone: a short-lived certificate with that common name.
    CommonName(String),
    /// `etcd_auth_user` with `etcd_auth_password`.
    Password { user: String, password: Secret },
}

impl Identity {
    pub fn user(&self) -> Option<&str> {
        match self {
            Self::AdminCertificate => None,
            Self::CommonName(user) | Self::Password { user, .. } => Some(user),
        }
    }
}

/// `etcd_retries` and `retry_stagger`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retries {
    pub count: u32,
    pub delay: Duration,
}

impl Default for Retries {
    fn default() -> Self {
        Self { count: 4, delay: Duration::from_secs(5) }
    }
}

/// The inventory's `http_proxy`, `https_proxy` and `no_proxy`. The environment fills the gaps.
#[derive(Clone, Debug, Default)]
pub struct Proxy {
    pub http: Option<Secret>,
    pub https: Option<Secret>,
    pub bypass: Option<String>,
    /// `bypass` is `additional_no_proxy`, which does not replace the environment's `no_proxy`.
    pub bypass_is_additional: bool,
}

/// Where one release archive comes from.
#[derive(Clone, Debug)]
pub struct ReleaseSource {
    pub version: Version,
    pub arch: Arch,
    /// `https`, `http` or `file`. May hold a password.
    pub url: url::Url,
    /// The inventory's SHA-256 for this archive, in lower-case hex.
    pub sha256: Option<String>,
}

impl ReleaseSource {
    /// Where etcd's makers publish it.
    pub fn upstream(version: Version, arch: Arch) -> Result<Self, Diagnostic> {
        let url =
            format!("https://github.com/etcd-io/etcd/releases/download/v{version}/etcd-v{version}-linux-{arch}.tar.gz");
        let url = url.parse().map_err(|error| Diagnostic::new(format!("{url}: {error}")))?;
        Ok(Self { version, arch, url, sha256: None })
    }
}

/// A host's addresses as observed, for inventory values that name Ansible's address facts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub hostname: String,
    /// Each address with its interface, an interface's primary address first.
    pub addresses: Vec<(String, IpAddr)>,
    pub default_ipv4: Option<IpAddr>,
    pub default_ipv6: Option<IpAddr>,
}
