//! Where things are on a host. Most follow Kubespray, so that what users built around it keeps working.

use crate::kubernetes::MANIFEST_DIR;
pub use crate::spec::Pair;
use crate::spec::{AdoptedPki, Host, Kind, KubeadmPki, Layout, Member};

pub const STATE_DIR: &str = "/var/lib/etcdform";
pub const RECORD: &str = "/var/lib/etcdform/record.json";
/// Gone after a reboot: the lock, bootstrap settings, and what each process started with.
pub const RUN_DIR: &str = "/run/etcdform";

/// The scripts with which Debian's packages of etcd delete its data as they are purged.
pub const PACKAGE_SCRIPTS: [&str; 2] = ["/var/lib/dpkg/info/etcd-server.postrm", "/var/lib/dpkg/info/etcd.postrm"];

/// Where Kubespray may have added the CA to the system's trust store.
pub const SYSTEM_TRUST: [&str; 5] = [
    "/usr/local/share/ca-certificates/etcd-ca.crt",
    "/etc/pki/ca-trust/source/anchors/etcd-ca.crt",
    "/etc/pki/trust/anchors/etcd-ca.pem",
    "/etc/ssl/certs/etcd-ca.pem",
    "/usr/share/ca-certs/etcd-ca.pem",
];

/// Where Kubespray hard-links the CA, the node certificate and its key for a network plugin.
pub const PLUGIN_DIRS: [&str; 2] = ["/etc/calico/certs", "/etc/cilium/certs"];
pub const PLUGIN_FILES: [&str; 3] = ["ca_cert.crt", "cert.crt", "key.pem"];

/// What a leaf certificate is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Member,
    /// Only where a member shows its peers another certificate than its clients.
    Peer,
    Admin,
    Node,
}

impl Role {
    pub const ALL: [Self; 4] = [Self::Member, Self::Peer, Self::Admin, Self::Node];
    /// Those that Kubespray's file names begin with.
    pub const IN_FILE_NAMES: [Self; 3] = [Self::Member, Self::Admin, Self::Node];

    pub fn serves(self) -> bool {
        matches!(self, Self::Member | Self::Peer)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Member => "member",
            Self::Peer => "peer",
            Self::Admin => "admin",
            Self::Node => "node",
        }
    }
}

impl KubeadmPki {
    /// As kubeadm names them in its `certificatesDir`.
    pub fn under(folder: &str) -> Self {
        Self::around(&format!("{folder}/etcd/ca.crt"))
    }

    pub fn around(ca: &str) -> Self {
        let pair = |stem: &str| Pair { certificate: format!("{stem}.crt"), key: format!("{stem}.key") };
        let (folder, stem) = (parent(ca), ca.strip_suffix(".crt").or(ca.strip_suffix(".pem")).unwrap_or(ca));
        Self {
            ca: Pair { certificate: ca.to_owned(), ..pair(stem) },
            server: pair(&format!("{folder}/server")),
            peer: pair(&format!("{folder}/peer")),
            health_check: pair(&format!("{folder}/healthcheck-client")),
            api_server: pair(&format!("{}/apiserver-etcd-client", parent(folder))),
        }
    }

    pub fn files(&self) -> Vec<String> {
        let pairs = [&self.ca, &self.server, &self.peer, &self.health_check, &self.api_server];
        pairs.into_iter().flat_map(|pair| [pair.certificate.clone(), pair.key.clone()]).collect()
    }
}

impl AdoptedPki {
    /// Where the usual tools put a CA's key.
    pub fn key_places(ca: &str) -> [String; 2] {
        let stem = ca.strip_suffix(".crt").or(ca.strip_suffix(".pem")).unwrap_or(ca);
        [format!("{stem}.key"), format!("{stem}-key.pem")]
    }

    pub fn files(&self) -> Vec<String> {
        let leaves = [&self.server, &self.peer].map(|pair| [pair.certificate.clone(), pair.key.clone()]);
        let ca = self.ca.iter().map(|ca| &ca.certificate);
        let keys = ca.clone().flat_map(|ca| Self::key_places(ca));
        leaves.into_iter().flatten().chain(ca.chain(&self.peer_ca).cloned()).chain(keys).collect()
    }
}

impl Host {
    /// The leaf certificates that this host gets.
    pub fn roles(&self) -> impl Iterator<Item = Role> {
        Role::ALL.into_iter().filter(|role| match role {
            Role::Node => self.is_client,
            Role::Peer => {
                self.is_member && self.layout.leaf(*role, &self.name) != self.layout.leaf(Role::Member, &self.name)
            }
            Role::Member | Role::Admin => self.is_member,
        })
    }
}

impl Layout {
    fn pair(&self, stem: &str) -> Pair {
        Pair { certificate: format!("{}/{stem}.pem", self.cert_dir), key: format!("{}/{stem}-key.pem", self.cert_dir) }
    }

    pub fn ca(&self) -> Pair {
        let given = self.kubeadm.as_ref().map(|pki| &pki.ca).or_else(|| self.adopted.as_ref()?.ca.as_ref());
        given.cloned().unwrap_or_else(|| self.pair("ca"))
    }

    /// The file with the CAs that a leaf must come from.
    pub fn ca_for(&self, role: Role) -> String {
        let for_peers = self.adopted.as_ref().and_then(|pki| pki.peer_ca.clone()).filter(|_| role == Role::Peer);
        for_peers.unwrap_or_else(|| self.ca().certificate)
    }

    /// Whether someone else laid the certificates out, so that they keep their permissions and names.
    pub fn has_given_pki(&self) -> bool {
        self.kubeadm.is_some() || self.adopted.is_some()
    }

    /// The CA that an unfinished rotation is moving to.
    pub fn next_ca(&self) -> Pair {
        self.pair("ca-next")
    }

    pub fn leaf(&self, role: Role, host: &str) -> Pair {
        if let Some(pki) = self.adopted.as_ref().filter(|_| role.serves()) {
            return if role == Role::Member { pki.server.clone() } else { pki.peer.clone() };
        }
        match (&self.kubeadm, role) {
            (None, Role::Peer) => self.leaf(Role::Member, host),
            (None, _) => self.pair(&format!("{}-{host}", role.name())),
            (Some(pki), Role::Member) => pki.server.clone(),
            (Some(pki), Role::Peer) => pki.peer.clone(),
            (Some(pki), Role::Admin) => pki.health_check.clone(),
            (Some(pki), Role::Node) => pki.api_server.clone(),
        }
    }

    pub fn backup_dir(&self) -> String {
        format!("{}/etcdform", self.backup_prefix)
    }
}

/// Where the kubelet would run this cluster's member from.
pub fn static_pod_manifest(kind: &Kind) -> String {
    format!("{MANIFEST_DIR}/{}.yaml", kind.name)
}

/// The copy of a unit or env file that is kept while a restart is under way.
pub fn previous(path: &str) -> String {
    format!("{STATE_DIR}/{}.previous", file_name(path))
}

/// Where a member keeps its data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Storage {
    pub data_dir: String,
    /// `ETCD_WAL_DIR`, for a log on a disk of its own.
    pub separate_wal: Option<String>,
}

impl Storage {
    pub fn of(member: &Member) -> Self {
        let wal = member.settings.extra.get("ETCD_WAL_DIR").cloned();
        Self { data_dir: member.data_dir.clone(), separate_wal: wal }
    }

    /// The data folder, and the log's if it has one of its own.
    pub fn folders(&self) -> impl Iterator<Item = &String> {
        [&self.data_dir].into_iter().chain(&self.separate_wal)
    }

    pub fn member_dir(&self) -> String {
        format!("{}/member", self.data_dir)
    }

    pub fn database(&self) -> String {
        format!("{}/snap/db", self.member_dir())
    }

    /// Where a restore or a recovery makes the new data.
    pub fn staging_dir(&self) -> String {
        format!("{}/staging", self.data_dir)
    }

    /// `DATA_DIR SEPARATE_WAL`, as the shell functions take them.
    pub fn arguments(&self) -> [&str; 2] {
        [&self.data_dir, self.separate_wal.as_deref().unwrap_or_default()]
    }

    pub fn wal_dir(&self) -> String {
        self.separate_wal.clone().unwrap_or_else(|| format!("{}/wal", self.member_dir()))
    }
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map(|(parent, _)| parent).filter(|parent| !parent.is_empty()).unwrap_or("/")
}
