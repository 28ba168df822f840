//! A lab: some hosts, an inventory of them, and a workstation that runs etcdform. See docs/testing.md.

pub mod assets;
mod driver;
mod fingerprint;
mod host;
mod inventory;
mod load;
mod member;
mod outcome;
mod running;
mod services;
mod site;
mod wait;

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

pub use assets::{V3_4, V3_5, V3_5_EARLY, V3_6, V3_7, have};
pub use fingerprint::Fingerprint;
pub use host::{Host, quote};
pub use inventory::Inventory;
pub use load::{Access, Credentials, Load, LoadReport, Target, http_get};
pub use member::{BOTH, CERT_DIR, Cluster, ETCD, EVENTS, Listed, Member, Status};
pub use outcome::{Change, Outcome};
pub use running::Running;
pub use services::{ApiServer, S3Server};
use site::Site;
pub use wait::{wait_for, wait_until};

pub struct Lab {
    site: Arc<Site>,
    hosts: Vec<Host>,
    pub inventory: Inventory,
}

/// Hosts.
impl Lab {
    /// Boots blank hosts, `node1` to `nodeN`, and lists them all as members.
    pub fn new(hosts: u8) -> Self {
        Self::with_image(hosts, "debian12")
    }

    pub fn with_image(hosts: u8, image: &str) -> Self {
        Self::at(Site::allocate(), hosts, image)
    }

    /// Like `with_image`, with an inventory that says only where the hosts are and how to log in.
    pub fn unconfigured(hosts: u8, image: &str) -> Self {
        let mut lab = Self::with_image(hosts, image);
        for name in ["version", "events_cluster_enabled", "election_timeout"] {
            lab.inventory.unset(&format!("etcd_{name}"));
        }
        lab
    }

    /// Like `new`, with disks that `Host::fill_disk` can fill.
    pub fn with_disks_in_memory(hosts: u8) -> Self {
        let mut site = Site::allocate();
        site.disks_in_memory = true;
        Self::at(site, hosts, "debian12")
    }

    fn at(site: Site, hosts: u8, image: &str) -> Self {
        let site = Arc::new(site);
        let mut lab = Self { inventory: Inventory::new(&site), site, hosts: Vec::new() };
        let numbers = lab.boot_more(hosts, image);
        lab.inventory.members(&numbers);
        fs::create_dir_all(lab.home()).unwrap();
        lab
    }

    /// Like `new`, with both clusters running.
    #[track_caller]
    pub fn founded(hosts: u8) -> Self {
        let lab = Self::new(hosts);
        lab.converge("apply");
        lab
    }

    /// Boots more blank hosts and returns their numbers. The inventory does not list them.
    pub fn add_hosts(&mut self, count: u8) -> Vec<u8> {
        self.boot_more(count, "debian12")
    }

    pub fn add_hosts_with_image(&mut self, count: u8, image: &str) -> Vec<u8> {
        self.boot_more(count, image)
    }

    /// Runs `scripts/kubeadm` on this lab. Needs `have(&["kubeadm"])`, and hosts with that image.
    #[track_caller]
    pub fn kubeadm(&self, arguments: &str) {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/kubeadm"));
        Outcome::of(command.arg(self.site.number.to_string()).args(arguments.split(' '))).succeeds();
    }

    /// Runs `scripts/others` on this lab.
    #[track_caller]
    pub fn others(&self, arguments: &str) {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/others"));
        Outcome::of(command.arg(self.site.number.to_string()).args(shlex::split(arguments).unwrap())).succeeds();
    }

    /// Where the scripts keep what belongs to this lab.
    pub fn folder(&self) -> PathBuf {
        self.site.dir.clone()
    }

    fn boot_more(&mut self, count: u8, image: &str) -> Vec<u8> {
        let numbers: Vec<u8> = (1..).skip(self.hosts.len()).take(count.into()).collect();
        Outcome::of(self.site.script("boot", &numbers).env("IMAGE", image)).succeeds();
        self.hosts.extend(numbers.iter().map(|&number| Host::new(&self.site, number)));
        numbers
    }

    /// Numbers start at 1.
    pub fn host(&self, number: u8) -> Host {
        self.hosts[usize::from(number) - 1].clone()
    }

    pub fn hosts(&self) -> Vec<Host> {
        self.hosts.clone()
    }

    /// Cuts the power of these hosts at once.
    pub fn power_off(&self, hosts: &[u8]) {
        Outcome::of(&mut self.site.script("cut", hosts)).succeeds();
    }

    pub fn boot(&self, hosts: &[u8]) {
        Outcome::of(&mut self.site.script("boot", hosts)).succeeds();
    }

    pub fn reimage(&self, hosts: &[u8]) {
        self.reimage_with(hosts, "debian12");
    }

    pub fn reimage_with(&self, hosts: &[u8], image: &str) {
        Outcome::of(&mut self.site.script("wipe", hosts)).succeeds();
        Outcome::of(self.site.script("boot", hosts).env("IMAGE", image)).succeeds();
    }

    /// Makes a name resolve on every host booted so far.
    pub fn add_name(&self, name: &str, address: impl Into<IpAddr> + Copy) {
        self.hosts.iter().for_each(|host| host.add_name(name, address));
    }

    /// Drops all traffic between these hosts' own addresses and the other hosts'. The workstation still reaches all.
    pub fn partition(&self, side: &[u8]) {
        for host in self.hosts.iter().filter(|host| host.is_on()) {
            for other in self.hosts.iter().filter(|other| side.contains(&other.number) != side.contains(&host.number)) {
                host.firewall(&format!("ip saddr {} drop", other.ip));
            }
        }
    }

    /// Clears every running host's firewall.
    pub fn heal(&self) {
        self.hosts.iter().filter(|host| host.is_on()).for_each(Host::clear_firewall);
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.hosts)
    }

    /// Asserts that no file, process, membership or revision differs after the action.
    #[track_caller]
    pub fn unchanged_by<T>(&self, action: impl FnOnce() -> T) -> T {
        let before = self.fingerprint();
        let result = action();
        before.assert_same(&self.fingerprint());
        result
    }
}

/// The workstation. Command lines are split as a shell would, and leave out `etcdform`.
impl Lab {
    /// The workstation's address, as the hosts reach it.
    pub fn gateway(&self) -> Ipv4Addr {
        self.site.address(1)
    }

    /// etcdform's home and working folder.
    pub fn home(&self) -> PathBuf {
        self.site.dir.join("home")
    }

    /// The private key that logs in to every host, as `root` or `ops`.
    pub fn ssh_key(&self) -> PathBuf {
        self.site.dir.join("key")
    }

    pub fn known_hosts(&self) -> PathBuf {
        self.site.dir.join("known_hosts")
    }

    /// Writes a file in the home folder, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.home().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        // Renamed into place, because another command may be reading it.
        let staged = tempfile::NamedTempFile::new_in(self.home()).unwrap();
        fs::write(&staged, content).unwrap();
        staged.persist(&path).unwrap();
        path
    }

    /// etcdform in an environment of its own, with `inventory.yml` up to date. Adjust it, then `spawn_command`.
    pub fn command(&self, line: &str) -> Command {
        self.write("inventory.yml", self.inventory.to_yaml());
        let mut command = Command::new(env!("CARGO_BIN_EXE_etcdform"));
        command.args(shlex::split(line).unwrap()).current_dir(self.home()).stdin(Stdio::null()).env_clear();
        command.env("PATH", "/usr/local/bin:/usr/bin:/bin").env("HOME", self.home()).env("USER", "root");
        command.env("ETCDFORM_CACHE_DIR", self.home().join("cache"));
        command
    }

    pub fn spawn_command(&self, command: &mut Command) -> Running {
        Running::start(command, self.hosts())
    }

    pub fn spawn(&self, line: &str) -> Running {
        self.spawn_command(&mut self.command(line))
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Outcome {
        self.spawn(line).finish()
    }

    /// Runs a changing command with `--yes --json`, and asserts that it succeeds and does what its preview showed.
    #[track_caller]
    pub fn perform(&self, line: &str) -> Outcome {
        let preview = if line == "apply" { "plan --json".into() } else { format!("{line} --dry-run --json") };
        let planned = self.run(&preview).succeeds().planned();
        let outcome = self.run(&format!("{line} --yes --json")).succeeds();
        let (mut undone, mut unplanned) = (planned, Vec::new());
        for change in outcome.done() {
            match undone.iter().position(|planned| *planned == change) {
                Some(index) => drop(undone.remove(index)),
                None => unplanned.push(change),
            }
        }
        assert!(
            undone.is_empty() && unplanned.is_empty(),
            "`{line}` differs from its preview\nnot done: {undone:#?}\nnot shown: {unplanned:#?}\n{}",
            outcome.stderr
        );
        outcome
    }

    /// `perform`, and then nothing is left to do.
    #[track_caller]
    pub fn converge(&self, line: &str) -> Outcome {
        let outcome = self.perform(line);
        self.run("plan --exit-code").succeeds();
        outcome
    }
}

/// The clusters that the inventory describes, as etcdctl sees them.
impl Lab {
    pub fn clusters(&self) -> Vec<Cluster> {
        let events = self.inventory.get("etcd_events_cluster_enabled").is_some_and(|enabled| enabled == true);
        if events { BOTH.into() } else { vec![ETCD] }
    }

    pub fn members(&self, cluster: Cluster) -> Vec<Member> {
        self.inventory.hosts_in("etcd").iter().map(|&number| self.host(number).member(cluster)).collect()
    }

    pub fn all_members(&self) -> Vec<Member> {
        self.clusters().into_iter().flat_map(|cluster| self.members(cluster)).collect()
    }

    /// The process ID of each of `all_members`.
    pub fn pids(&self) -> Vec<Option<u32>> {
        self.all_members().iter().map(Member::pid).collect()
    }

    #[track_caller]
    pub fn leader(&self, cluster: Cluster) -> Member {
        let leads = |member: &Member| member.try_status().is_some_and(|status| status.leads);
        wait_for(&format!("{} has a leader", cluster.name), || self.members(cluster).into_iter().find(leads))
    }

    #[track_caller]
    pub fn move_leader(&self, cluster: Cluster, host: u8) {
        let id = self.host(host).member(cluster).status().member_id;
        wait_until(&format!("node{host} leads {}", cluster.name), || {
            let leader = self.leader(cluster);
            leader.host.number == host || leader.try_etcdctl(&format!("move-leader {id:x}")).ok()
        });
    }

    /// Asserts that each cluster has exactly the inventory's members, all voting, and that each serves what
    /// another wrote.
    #[track_caller]
    pub fn assert_healthy(&self) {
        let token = time::OffsetDateTime::now_utc().unix_timestamp_nanos().to_string();
        for cluster in self.clusters() {
            let members = self.members(cluster);
            let value = format!("{}-{token}", cluster.name);
            members[0].put("/lab/health", &value);
            members.iter().for_each(|member| assert_eq!(member.get("/lab/health"), value, "{member}"));
            let listed = members[0].list();
            assert_eq!(listed.len(), members.len(), "{listed:#?}");
            assert!(listed.iter().all(|member| !member.learner && !member.name.is_empty()), "{listed:#?}");
        }
        assert_eq!(self.members(ETCD)[0].get("/lab/health"), format!("etcd-{token}"), "the clusters share data");
    }

    /// Starts a writer and a watch on every member that is running now.
    #[track_caller]
    pub fn load(&self) -> Load {
        let running = self.all_members().into_iter().filter(|member| member.pid().is_some());
        Load::start(running.collect(), Credentials::AtEachConnection)
    }

    /// Starts a kube-apiserver on a client host, with that host's `node-*.pem` pair.
    #[track_caller]
    pub fn api_server(&self, host: u8) -> ApiServer {
        let urls = |cluster| self.members(cluster).iter().map(Member::client_url).collect::<Vec<_>>();
        let mut flags = format!(
            "--etcd-servers={} --etcd-cafile={CERT_DIR}/ca.pem --etcd-certfile={CERT_DIR}/node-node{host}.pem \
             --etcd-keyfile={CERT_DIR}/node-node{host}-key.pem",
            urls(ETCD).join(",")
        );
        if self.clusters().contains(&EVENTS) {
            flags += &format!(" '--etcd-servers-overrides=/events#{}'", urls(EVENTS).join(";"));
        }
        ApiServer::start(&self.host(host), &flags)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.hosts.iter().filter(|host| host.is_on()).for_each(print_journals);
            if let Some(seconds) = std::env::var("ETCDFORM_LAB_HOLD").ok().and_then(|text| text.parse().ok()) {
                eprintln!("holding {} for {seconds} s", self.site.dir.display());
                std::thread::sleep(Duration::from_secs(seconds));
            }
        }
        let outcome = self.site.destroy();
        if !std::thread::panicking() {
            outcome.succeeds();
        }
    }
}

fn print_journals(host: &Host) {
    for unit in [ETCD.name, EVENTS.name, ApiServer::UNIT, "kv-store", "patroni"] {
        let tail =
            host.try_sh(&format!("journalctl --quiet --output cat --lines 6 --unit {unit} | cut -c -260")).stdout;
        if !tail.is_empty() {
            eprint!("--- {unit} on {}\n{tail}", host.name);
        }
    }
    let pods = "tail --verbose --lines 6 /var/log/pods/*/etcd/*.log /var/log/pods/*/kube-apiserver/*.log | cut -c -300";
    eprint!("{}", host.try_sh(pods).stdout);
}
