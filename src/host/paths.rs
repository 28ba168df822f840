//! Where things are on a host. Most follow Kubespray, so that what users built around it keeps working.

use crate::kubernetes::MANIFEST_DIR;
pub use crate::spec::Pair;
use crate::spec::{ClientCertificate, GivenPki, Host, Kind, KubeadmPki, Layout, Member, PkiLayout};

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

/// The one file that is not text. Its contents are carried in base64.
pub const REVOCATION_LIST: &str = "revoked.crl";

/// The group of the keys that only a member and root may read.
pub const MEMBER_KEY_GROUP: &str = "root";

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

    /// The common name of a host's first certificate.
    pub fn usual_name(self, host: &str) -> String {
        format!("etcd-{}-{host}", self.name()).chars().take(64).collect()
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

    fn leaf(&self, role: Role) -> &Pair {
        match role {
            Role::Member => &self.server,
            Role::Peer => &self.peer,
            Role::Admin => &self.health_check,
            Role::Node => &self.api_server,
        }
    }
}

impl GivenPki {
    /// Where the usual tools put a CA's key.
    pub fn key_places(ca: &str) -> [String; 2] {
        let stem = ca.strip_suffix(".crt").or(ca.strip_suffix(".pem")).unwrap_or(ca);
        [format!("{stem}.key"), format!("{stem}-key.pem")]
    }
}

impl PkiLayout {
    pub fn given(&self) -> Option<&GivenPki> {
        if let Self::Given(pki) = self { Some(pki) } else { None }
    }

    /// Whether etcdform chooses the files' permissions and the leaves' names. Otherwise they stay as they are.
    pub fn is_own(&self) -> bool {
        *self == Self::Kubespray
    }

    /// Whether the certificates lie among Kubernetes' own, where all is root's and one pair serves every API server.
    pub fn is_among_kubernetes_files(&self) -> bool {
        matches!(self, Self::Kubeadm(_))
    }

    /// Those that a listing of the certificate folder would miss.
    pub fn files(&self) -> Vec<String> {
        let (pairs, mut files) = match self {
            Self::Kubespray => return Vec::new(),
            Self::Kubeadm(pki) => {
                (vec![&pki.ca, &pki.server, &pki.peer, &pki.health_check, &pki.api_server], Vec::new())
            }
            Self::Given(pki) => {
                let ca = pki.ca.iter().map(|ca| &ca.certificate);
                let keys = ca.clone().flat_map(|ca| GivenPki::key_places(ca));
                let pairs = [&pki.server, &pki.peer].into_iter().chain(&pki.client).collect();
                (pairs, ca.chain(&pki.peer_ca).cloned().chain(keys).collect())
            }
        };
        files.extend(pairs.into_iter().flat_map(|pair| [pair.certificate.clone(), pair.key.clone()]));
        files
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

    /// Those with which programs on it reach etcd.
    pub fn client_pairs(&self) -> impl Iterator<Item = Pair> {
        let node = self.is_client.then(|| self.layout.leaf(Role::Node, &self.name));
        node.into_iter().chain(self.client_certificates.iter().map(ClientCertificate::pair))
    }
}

impl Layout {
    fn pair(&self, stem: &str) -> Pair {
        Pair { certificate: format!("{}/{stem}.pem", self.cert_dir), key: format!("{}/{stem}-key.pem", self.cert_dir) }
    }

    pub fn ca(&self) -> Pair {
        match &self.pki {
            PkiLayout::Kubeadm(pki) => pki.ca.clone(),
            PkiLayout::Given(pki) if let Some(ca) = &pki.ca => ca.clone(),
            PkiLayout::Given(_) | PkiLayout::Kubespray => self.pair("ca"),
        }
    }

    /// The file with the CAs that a leaf must come from.
    pub fn ca_for(&self, role: Role) -> String {
        match self.pki.given() {
            Some(GivenPki { peer_ca: Some(path), .. }) if role == Role::Peer => path.clone(),
            _ => self.ca().certificate,
        }
    }

    /// The CA that an unfinished rotation is moving to.
    pub fn next_ca(&self) -> Pair {
        self.pair("ca-next")
    }

    pub fn revocation_list(&self) -> String {
        format!("{}/{REVOCATION_LIST}", self.cert_dir)
    }

    pub fn leaf(&self, role: Role, host: &str) -> Pair {
        match (&self.pki, role) {
            (PkiLayout::Kubeadm(pki), _) => pki.leaf(role).clone(),
            (PkiLayout::Given(pki), Role::Member) => pki.server.clone(),
            (PkiLayout::Given(pki), Role::Peer) => pki.peer.clone(),
            (PkiLayout::Given(pki), Role::Admin) if let Some(client) = &pki.client => client.clone(),
            (PkiLayout::Kubespray, Role::Peer) => self.leaf(Role::Member, host),
            _ => self.pair(&format!("{}-{host}", role.name())),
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

/// The user and password with which etcdform last logged in to a cluster.
pub fn login(kind: &Kind) -> String {
    format!("{STATE_DIR}/login-{}.json", kind.name)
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

    pub fn staged_wal(&self) -> Option<String> {
        self.separate_wal.as_ref().map(|wal| format!("{wal}.staging"))
    }

    /// Where a restore or a recovery makes the new data.
    pub fn staging_folders(&self) -> impl Iterator<Item = String> + use<> {
        [self.staging_dir()].into_iter().chain(self.staged_wal())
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
