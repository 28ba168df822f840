//! A cluster that `scripts/others` built, seen through etcdctl and Patroni's REST API.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustls::pki_types::ServerName;
use serde::Deserialize;
use serde_json::Value;

use crate::lab::{
    self, Access, CERT_DIR, Credentials, ETCD, Host, Lab, Listed, Load, Outcome, Target, V3_6, assets, http_get, quote,
    wait_for,
};

const KV_STORE: lab::Cluster = lab::Cluster { name: "kv-store", client_port: 12379, peer_port: 12380 };
const PATRONI_HOSTS: [u8; 2] = [1, 2];
const PATRONI_PORT: u16 = 8008;

/// Three members, on `node1` to `node3`. The inventory says only where they are and how to log in.
pub struct Cluster {
    pub lab: Lab,
    ports: lab::Cluster,
}

/// Those with Docker, the package or Patroni need `have(&["others"])`.
impl Cluster {
    pub fn docker() -> Self {
        Self::build("docker", "others", ETCD)
    }

    pub fn package() -> Self {
        Self::build("package", "others", ETCD)
    }

    /// `node1` is the primary, and `node2` its replica.
    pub fn patroni() -> Self {
        Self::build("patroni", "others", ETCD)
    }

    pub fn by_hand() -> Self {
        Self::build("by-hand", "debian12", KV_STORE)
    }

    /// As tutorials set it up: `etcd.service` with `/etc/etcd/etcd.conf`, over plain HTTP. Needs `have(&[V3_5])`.
    pub fn plain(hosts: u8) -> Self {
        Self::of(hosts, "plain", "debian12", ETCD)
    }

    fn build(kind: &str, image: &str, ports: lab::Cluster) -> Self {
        Self::of(3, kind, image, ports)
    }

    fn of(hosts: u8, kind: &str, image: &str, ports: lab::Cluster) -> Self {
        let lab = Lab::unconfigured(hosts, image);
        lab.others(&format!("{kind} {}", Vec::from_iter((1..=hosts).map(|host| host.to_string())).join(" ")));
        Self { lab, ports }
    }

    /// A file of `by_hand` that no host has: `ca.key`, `client.crt` or `client.key`. `ca.crt` is there too.
    pub fn kept(&self, name: &str) -> PathBuf {
        self.lab.folder().join("by-hand").join(name)
    }

    /// Reached with the kept pair if made by hand. Otherwise over plain HTTP while it serves that, and then with its
    /// host's admin pair.
    pub fn etcd(&self, host: u8) -> Etcd {
        let host = self.lab.host(host);
        let access = if self.ports == KV_STORE {
            Access::Tls(["ca.crt", "client.crt", "client.key"].map(|name| self.kept(name)))
        } else {
            let names = ["ca".into(), format!("admin-{}", host.name), format!("admin-{}-key", host.name)];
            Access::Either(names.map(|name| host.path(&format!("{CERT_DIR}/{name}.pem"))))
        };
        Etcd { host, cluster: self.ports, port: self.ports.client_port, access }
    }

    pub fn members(&self) -> Vec<Etcd> {
        self.lab.inventory.hosts_in("etcd").iter().map(|&host| self.etcd(host)).collect()
    }

    pub fn pids(&self) -> Vec<Option<u32>> {
        self.members().iter().map(Etcd::pid).collect()
    }

    /// Starts a writer and a watch on every member. They follow the members from plain HTTP to TLS.
    #[track_caller]
    pub fn load(&self) -> Load<Etcd> {
        self.load_through(|member| member)
    }

    /// Like `load`, with each member reached another way, such as `Etcd::plain`.
    #[track_caller]
    pub fn load_through(&self, way: impl FnMut(Etcd) -> Etcd) -> Load<Etcd> {
        Load::start(self.members().into_iter().map(way).collect(), Credentials::AtEachConnection)
    }

    /// Asserts that exactly the inventory's members vote, and that each serves what another wrote.
    #[track_caller]
    pub fn assert_healthy(&self) {
        let (members, token) = (self.members(), time::OffsetDateTime::now_utc().unix_timestamp_nanos().to_string());
        members[0].put("/lab/health", &token);
        members.iter().for_each(|member| assert_eq!(member.get("/lab/health"), token, "on {}", member.host.name));
        let listed = members[0].list();
        assert_eq!(listed.len(), members.len(), "{listed:#?}");
        assert!(listed.iter().all(|member| !member.learner && !member.name.is_empty()), "{listed:#?}");
    }
}

/// Equal before and after only if PostgreSQL neither failed over, nor was demoted, nor restarted.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
pub struct Primary {
    #[serde(skip)]
    pub host: u8,
    pub timeline: u64,
    pub postmaster_start_time: String,
}

/// Patroni.
impl Cluster {
    /// Waits until there is one.
    #[track_caller]
    pub fn primary(&self) -> Primary {
        let ask = |host| {
            let answer = http_get((self.lab.host(host).ip, PATRONI_PORT).into(), "/primary")?;
            Some(Primary { host, ..serde_json::from_str(&answer).ok()? })
        };
        wait_for("Patroni has a primary", || PATRONI_HOSTS.into_iter().find_map(ask))
    }

    /// The hosts that claim to be the primary now.
    pub fn primaries(&self) -> Vec<u8> {
        let claims = |host: &u8| http_get((self.lab.host(*host).ip, PATRONI_PORT).into(), "/primary").is_some();
        PATRONI_HOSTS.into_iter().filter(claims).collect()
    }

    /// Takes the folder that `certs issue patroni` filled; a relative one is in the lab's home.
    #[track_caller]
    pub fn point_patroni_at_tls(&self, issued: impl AsRef<Path>) {
        let [first, second] = PATRONI_HOSTS;
        let issued = quote(self.lab.home().join(issued).to_str().unwrap());
        self.lab.others(&format!("patroni-tls {issued} {first} {second}"));
    }
}

/// The files that `certs issue NAME --out FOLDER` made, for `Etcd::with_tls`.
pub fn issued_files(folder: &Path, name: &str) -> [PathBuf; 3] {
    ["ca.pem".into(), format!("{name}.pem"), format!("{name}-key.pem")].map(|file| folder.join(file))
}

/// A member, and one way of reaching it from this machine.
#[derive(Clone)]
pub struct Etcd {
    pub host: Host,
    cluster: lab::Cluster,
    port: u16,
    access: Access,
}

impl Etcd {
    pub fn plain(self) -> Self {
        Self { access: Access::Plain, ..self }
    }

    /// Takes a CA, a certificate and its key, on this machine.
    pub fn with_tls(self, files: [PathBuf; 3]) -> Self {
        Self { access: Access::Tls(files), ..self }
    }

    fn address(&self) -> SocketAddr {
        (self.host.ip, self.port).into()
    }

    pub fn serves_plain_http(&self) -> bool {
        http_get(self.address(), "/version").is_some()
    }

    /// Of etcd itself, whatever started it. Docker's launch script has the same name, so the program is looked at.
    pub fn pid(&self) -> Option<u32> {
        let find = "for pid in $(pgrep --exact etcd); do readlink /proc/$pid/exe | grep -q /etcd && echo $pid; done";
        self.host.is_on().then(|| self.host.try_sh(find))?.stdout.lines().next()?.parse().ok()
    }

    /// Runs the lab's own etcdctl on this machine. The arguments are split as a shell would.
    pub fn try_etcdctl(&self, arguments: &str) -> Outcome {
        let mut command = Command::new(assets::etcd_folder(V3_6).join("bin/etcdctl"));
        let files = self.access.files_for(self.address());
        let scheme = if files.is_some() { "https" } else { "http" };
        command.env_clear().arg(format!("--endpoints={scheme}://{}", self.address()));
        for (flag, file) in ["--cacert", "--cert", "--key"].into_iter().zip(files.into_iter().flatten()) {
            command.arg(flag).arg(file);
        }
        Outcome::of(command.args(shlex::split(arguments).unwrap()))
    }

    /// Tries until it succeeds, through a start or an election.
    #[track_caller]
    pub fn etcdctl(&self, arguments: &str) -> String {
        let attempt = || self.etcdctl_if_running(arguments).filter(Outcome::ok);
        wait_for(&format!("`etcdctl {arguments}` works on {}", self.host.name), attempt).stdout.trim().to_owned()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.etcdctl(&format!("--write-out json {arguments}"))).unwrap()
    }

    #[track_caller]
    pub fn put(&self, key: &str, value: &str) {
        self.etcdctl(&format!("put {key} {value}"));
    }

    #[track_caller]
    pub fn get(&self, key: &str) -> String {
        self.etcdctl(&format!("get --print-value-only {key}"))
    }

    /// Sorted by name.
    #[track_caller]
    pub fn list(&self) -> Vec<Listed> {
        let mut members = Vec::<Listed>::deserialize(&self.json("member list")["members"]).unwrap();
        members.sort();
        members
    }
}

impl Target for Etcd {
    fn host(&self) -> &Host {
        &self.host
    }

    fn cluster(&self) -> lab::Cluster {
        self.cluster
    }

    fn route(&self) -> (SocketAddr, ServerName<'static>, Access) {
        (self.address(), self.address().ip().into(), self.access.clone())
    }

    fn etcdctl_if_running(&self, arguments: &str) -> Option<Outcome> {
        self.pid().map(|_| self.try_etcdctl(arguments))
    }
}
