//! How etcd starts: from its command and the files that are on the disk at that moment.

use std::collections::BTreeSet;
use std::time::Duration;

use etcdform::version::Version;

use super::data::{Data, Flaw, Replica, Tail, initial_members};
use super::disk::{Disk, parent};
use super::host::{Environment, State};
use super::{Place, World, formats, settings, tls};

/// Those that can be had, as an archive or as an image.
pub const VERSIONS: [&str; 4] = ["3.5.37", "3.6.12", "3.6.18", "3.7.1"];
const RESTART_SECONDS: Duration = Duration::from_secs(5);

/// Where every image has etcd.
pub const PROGRAM_IN_IMAGE: &str = "/usr/local/bin/etcd";
pub const TOOLS: [&str; 2] = ["etcdctl", "etcdutl"];

/// What systemd, the kubelet, Docker or a user starts.
#[derive(Clone)]
pub struct Launch {
    /// As the process names it.
    pub program: String,
    pub command: Vec<String>,
    pub environment: Environment,
    pub user: String,
    pub cgroup: String,
    pub container: Option<Container>,
}

#[derive(Clone)]
pub struct Container {
    pub image: String,
    /// The host's folders that it sees, each at the same path.
    pub volumes: Vec<String>,
    /// The script that ran `docker run`, which is the unit's main process.
    pub script_pid: Option<u64>,
}

/// The version in an image, if the registry has it.
pub fn pull(image: &str) -> Result<&'static str, String> {
    let tag = image.split('@').next().unwrap().rsplit(':').next().unwrap();
    let version = tag.trim_start_matches('v').trim_end_matches("-0");
    VERSIONS.into_iter().find(|known| *known == version).ok_or_else(|| format!("ErrImagePull: {image}: not found"))
}

#[derive(Clone)]
pub struct Process {
    pub pid: u64,
    pub launch: Launch,
    /// Its environment, with each flag or line of its configuration file under the name of its variable.
    settings: Environment,
    pub version: Version,
    pub member_dir: String,
    /// etcd reads its CA file once, as it starts.
    pub cas: String,
    /// That of the CA file which it read. Any write gives a file another.
    pub ca_inode: Option<u64>,
    pub since: Duration,
    /// It has announced itself through raft. Until then its client port accepts connections and says nothing.
    pub is_ready: bool,
    pub leader: Option<u64>,
    /// The peers that it has shaken hands with. Such a connection outlasts any change of certificates.
    pub connected: BTreeSet<u64>,
    /// For a joiner, how much of the leader's database has yet to arrive.
    pub transfer_left: Duration,
}

/// The host and port of each URL in a list.
pub fn addresses(urls: &str) -> impl Iterator<Item = (&str, u16)> {
    urls.split(',').filter_map(|url| {
        let (host, port) = url.split_once("://")?.1.rsplit_once(':')?;
        Some((host, port.parse().ok()?))
    })
}

impl Process {
    pub fn setting(&self, name: &str) -> &str {
        self.settings.get(name).map_or("", String::as_str)
    }

    /// What systemd takes for its unit's main process.
    pub fn main_pid(&self) -> u64 {
        self.launch.container.as_ref().and_then(|container| container.script_pid).unwrap_or(self.pid)
    }

    /// Under `/proc`, the one that runs and the tools that lie beside it.
    fn show_programs(&self, disk: &mut Disk) {
        let (pid, folder, bytes) =
            (self.pid, parent(&self.launch.program), formats::program(&self.version.to_string()));
        disk.write(&format!("/proc/{pid}/exe"), &bytes);
        for name in ["etcd"].into_iter().chain(TOOLS) {
            if self.launch.container.is_some() || disk.has(&format!("{folder}/{name}")) {
                disk.write(&format!("/proc/{pid}/root{folder}/{name}"), &bytes);
            }
        }
    }

    pub fn quota(&self) -> u64 {
        self.setting("ETCD_QUOTA_BACKEND_BYTES").parse().ok().filter(|quota| *quota > 0).unwrap_or(2 << 30)
    }

    pub fn listeners(&self) -> impl Iterator<Item = (&str, u16)> {
        ["ETCD_LISTEN_CLIENT_URLS", "ETCD_LISTEN_PEER_URLS"].into_iter().flat_map(|name| addresses(self.setting(name)))
    }

    pub fn speaks(&self, listeners: &str, scheme: &str) -> bool {
        self.setting(listeners).split(',').any(|url| url.split(':').next() == Some(scheme))
    }

    /// etcd sends even its peers' traffic through a proxy, and none here lets that pass.
    pub fn is_behind_proxy(&self) -> bool {
        let is_set = |name: &str| !self.setting(name).is_empty() || !self.setting(&name.to_lowercase()).is_empty();
        is_set("HTTPS_PROXY") && self.setting("NO_PROXY") != "*"
    }
}

impl World {
    /// Leaves the process under `unit`, or else why it failed. The caller lets the world settle.
    pub fn run_etcd(&mut self, host: &str, unit: &str, pid: u64, launch: Result<Launch, String>) {
        let (launched, again) =
            (launch.and_then(|launch| self.launch(host, launch, pid)), self.clock + RESTART_SECONDS);
        if let Ok(process) = &launched {
            process.show_programs(&mut self.host(host).disk);
        }
        let unit = self.host(host).unit(unit);
        unit.invocation = pid;
        (unit.state, unit.journal) = match launched {
            Ok(process) => (State::Running(Box::new(process)), String::new()),
            Err(why) => (State::AutoRestart(again), why),
        };
    }

    fn launch(&mut self, name: &str, launch: Launch, pid: u64) -> Result<Process, String> {
        let host = &self.hosts[name];
        let program = match &launch.container {
            Some(container) => Some(formats::program(pull(&container.image)?)),
            None => host.disk.read(&launch.program).map(|bytes| bytes.to_vec()),
        };
        let version = program.and_then(|program| formats::version_of(&program));
        let version = version.filter(|_| host.users.contains(&launch.user)).ok_or("Failed at step EXEC")?;
        let settings = settings::read(&launch, &host.disk)?;
        let file = |variable: &str| {
            let path = settings.get(variable).map_or("", String::as_str);
            host.disk.text(path).ok_or_else(|| format!("open {path}: no such file or directory"))
        };
        let mut cas = "";
        for (stem, listeners) in [("ETCD_", "ETCD_LISTEN_CLIENT_URLS"), ("ETCD_PEER_", "ETCD_LISTEN_PEER_URLS")] {
            if settings[listeners].contains("https:") || settings.contains_key(&format!("{stem}CERT_FILE")) {
                file(&format!("{stem}CERT_FILE")).and(file(&format!("{stem}KEY_FILE")))?;
                cas = file(&format!("{stem}TRUSTED_CA_FILE"))?;
            }
        }
        let mut process = Process {
            cas: cas.to_owned(),
            member_dir: format!("{}/member", settings["ETCD_DATA_DIR"]),
            ca_inode: settings.get("ETCD_TRUSTED_CA_FILE").and_then(|path| host.disk.inode(path)),
            pid,
            launch,
            settings,
            version,
            since: self.clock,
            is_ready: false,
            leader: None,
            connected: BTreeSet::new(),
            transfer_left: Duration::ZERO,
        };
        if !["", "write-only", "write-only-skip-check"].contains(&process.setting("ETCD_V2_DEPRECATION")) {
            return Err("invalid value for ETCD_V2_DEPRECATION".into());
        }
        let taken: Vec<_> = host.processes().flat_map(|(_, other)| other.listeners()).map(|(_, port)| port).collect();
        if process.listeners().any(|(_, port)| taken.contains(&port)) {
            return Err("bind: address already in use".into());
        }
        if host.is_full {
            return Err("panic: failed to create WAL: no space left on device".into());
        }
        if host.disk.data(&process.member_dir).is_some_and(|data| data.flaw == Some(Flaw::BadPages)) {
            return Err("panic: freepages: failed to get all reachable pages".into());
        }
        if host.disk.data(&process.member_dir).is_none() {
            // Even a failed first start leaves the folder.
            self.host(name).disk.make_dir(&process.member_dir);
            let data = self.first_data(name, &process)?;
            self.host(name).disk.put_data(&process.member_dir, data);
        }
        let host = self.host(name);
        let data = host.disk.data_mut(&process.member_dir).unwrap();
        require_version(&data.replica, version)?;
        if process.setting("ETCD_FORCE_NEW_CLUSTER") == "true" {
            data.force_new_cluster(pid);
        }
        if data.replica.index == 0 {
            process.transfer_left = host.transfer_time;
        }
        Ok(process)
    }

    fn first_data(&self, host: &str, process: &Process) -> Result<Data, String> {
        let (name, listed) = (process.setting("ETCD_NAME"), process.setting("ETCD_INITIAL_CLUSTER"));
        let own_url = process.setting("ETCD_INITIAL_ADVERTISE_PEER_URLS");
        let mut peers = initial_members(listed).filter_map(|(_, url)| self.peer_at(url));
        let known = peers.find(|peer| self.can_shake_hands(host, process, peer)).map(|peer| self.data(&peer));
        let own = known.and_then(|known| known.replica.members.iter().find(|member| member.peer_url == own_url));
        if process.setting("ETCD_INITIAL_CLUSTER_STATE") != "existing" {
            if let Some(own) = own.filter(|own| own.client_url.is_some()) {
                return Err(format!("member {:x} has already been bootstrapped", own.id));
            }
            let data = Data::bootstrap(name, listed, process.setting("ETCD_INITIAL_CLUSTER_TOKEN"), process.pid);
            return data
                .ok_or_else(|| format!("couldn't find local name {name:?} in the initial cluster configuration"));
        }
        let Data { cluster, replica, .. } = known.ok_or("cannot fetch cluster info from peer urls")?;
        let urls: BTreeSet<&str> = replica.members.iter().map(|member| &*member.peer_url).collect();
        let own = own.filter(|_| urls == initial_members(listed).map(|(_, url)| url).collect());
        let member = own.ok_or("error validating peerURLs: member count is unequal")?.id;
        require_version(replica, process.version)?;
        let replica = Replica::empty(replica.lineage, replica.members.clone());
        Ok(Data {
            cluster: *cluster,
            member,
            birth: process.pid,
            replica,
            free_bytes: 0,
            flaw: None,
            tail: Tail::Committed,
        })
    }

    /// The leaf is read afresh for each handshake.
    pub fn served_chain(&self, host: &str, process: &Process) -> &str {
        self.hosts[host].disk.text(process.setting("ETCD_CERT_FILE")).unwrap_or_default()
    }

    /// The handshake with a client that trusts `cas` and shows `chain`.
    pub fn greet_client(&self, place: &Place, cas: &str, chain: &str) -> Result<(), &'static str> {
        let process = self.process(place);
        if !tls::trusts(cas, self.served_chain(&place.host, process), self.now()) {
            return Err("invalid peer certificate: UnknownIssuer");
        }
        tls::trusts(&process.cas, chain, self.now()).then_some(()).ok_or("received fatal alert: UnknownCA")
    }

    /// It rises only while a joiner is being sent the database.
    pub fn bytes_received(&self, place: &Place) -> u128 {
        const BYTES_PER_MILLISECOND: u128 = 1000;
        let spent = self.hosts[&place.host].transfer_time.saturating_sub(self.process(place).transfer_left);
        spent.as_millis() * BYTES_PER_MILLISECOND
    }

    pub(super) fn can_shake_hands(&self, host: &str, process: &Process, peer: &Place) -> bool {
        let other = self.process(peer);
        let chain = |host: &str, process: &Process| {
            self.hosts[host].disk.text(process.setting("ETCD_PEER_CERT_FILE")).unwrap_or_default()
        };
        let trust_each_other = || {
            tls::trusts(&process.cas, chain(&peer.host, other), self.now())
                && tls::trusts(&other.cas, chain(host, process), self.now())
        };
        !process.is_behind_proxy()
            && !other.is_behind_proxy()
            && (other.speaks("ETCD_LISTEN_PEER_URLS", "http") || trust_each_other())
    }
}

pub fn require_version(replica: &Replica, version: Version) -> Result<(), String> {
    if replica.version.is_some_and(|agreed| version.series() < agreed) {
        return Err("invalid downgrade; server version is lower than determined cluster version".into());
    }
    Ok(())
}
