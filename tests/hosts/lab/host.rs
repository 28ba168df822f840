//! One host: its power, its shell, its files and its network.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use super::outcome::Outcome;
use super::site::Site;
use super::wait::wait_until;

#[derive(Clone)]
pub struct Host {
    pub(super) site: Arc<Site>,
    pub number: u8,
    /// `node1`, `node2` and so on: its hostname, and its name in the inventory.
    pub name: String,
    pub ip: Ipv4Addr,
}

impl Host {
    pub(super) fn new(site: &Arc<Site>, number: u8) -> Self {
        Self { site: site.clone(), number, name: format!("node{number}"), ip: site.address(10 + number) }
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.site.dir.join(&self.name)
    }

    fn control(&self, verb: &str) {
        Outcome::of(&mut self.site.script(verb, &[self.number])).succeeds();
    }

    /// Pulls the plug. The disk, addresses and firewall rules stay.
    pub fn power_off(&self) {
        self.control("cut");
    }

    /// Returns once SSH logins work.
    pub fn boot(&self) {
        self.control("boot");
    }

    pub fn reboot(&self) {
        self.power_off();
        self.boot();
    }

    /// Boots it from a blank Debian 12 disk, with the same address and SSH host key.
    pub fn reimage(&self) {
        self.control("wipe");
        self.boot();
    }

    /// From now on every write that needs room fails. Needs `Lab::with_disks_in_memory`.
    pub fn fill_disk(&self) {
        self.control("fill");
    }

    pub fn free_disk(&self) {
        self.control("free");
    }

    /// Mounts a filesystem there that never answers.
    pub fn hang(&self, folder: &str) {
        Outcome::of(self.site.script("hang", &[self.number]).arg(folder)).succeeds();
    }

    /// What waits for such a filesystem then fails.
    pub fn unhang(&self) {
        self.control("unhang");
    }

    /// Sends a signal by name to the host's processes of this program, and says whether there were any.
    pub fn signal(&self, program: &str, signal: &str) -> bool {
        let each =
            format!("[ \"$(cat $process/comm)\" = {program} ] && kill -{signal} ${{process#/proc/}} && echo sent");
        !self.sh(&format!("for process in /proc/[0-9]*; do {each} || :; done")).is_empty()
    }

    pub fn runs(&self, program: &str) -> bool {
        self.signal(program, "0")
    }

    pub fn is_on(&self) -> bool {
        self.init().is_some()
    }

    pub(super) fn init(&self) -> Option<String> {
        Some(fs::read_to_string(self.folder().join("init")).ok()?.trim().to_owned())
    }

    fn is_vm(&self) -> bool {
        self.folder().join("disk").exists()
    }

    /// Runs a script as root under `sh -e`. Only a virtual machine needs SSH for that.
    #[track_caller]
    pub fn try_sh(&self, script: &str) -> Outcome {
        let Some(init) = self.init() else { panic!("{} is off, so it cannot run {script}", self.name) };
        let mut command = if self.is_vm() { self.site.script("run", &[self.number]) } else { entering(&init) };
        command.args(["timeout", "120", "sh", "-ec", script]);
        Outcome { command: format!("{}: {script}", self.name), ..Outcome::of(&mut command) }
    }

    /// The trimmed output of a script that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).succeeds().stdout.trim().to_owned()
    }

    /// Where a path on the host's disk is on this machine, even while the host is off.
    /// `/run` and `/tmp` are not on the disk, and absolute links do not resolve. Of a virtual machine it shows the image.
    pub fn path(&self, path: &str) -> PathBuf {
        self.folder().join("root").join(path.trim_start_matches('/'))
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        self.try_sh(&format!("cat {}", quote(path))).succeeds().stdout
    }

    /// Writes a file on the disk, and makes its folder.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub fn exists(&self, path: &str) -> bool {
        self.try_sh(&format!("stat {}", quote(path))).ok()
    }

    /// Owner, group and mode, such as `root:root 644`.
    #[track_caller]
    pub fn permissions(&self, path: &str) -> String {
        self.sh(&format!("stat -L -c '%U:%G %a' {}", quote(path)))
    }

    /// Starts a command line as a transient unit, which `systemctl stop UNIT` ends.
    #[track_caller]
    pub fn start_unit(&self, unit: &str, command: &str) {
        self.sh(&format!("systemd-run --quiet --collect --unit {unit} {command}"));
    }

    /// Returns once no run holds etcdform's lock, and no command of a killed run is left.
    #[track_caller]
    pub fn wait_for_lock(&self) {
        let unlocked = "cd /run/etcdform || exit 0; flock --nonblock lock flock --nonblock busy true";
        wait_until(&format!("{} is unlocked", self.name), || self.try_sh(unlocked).ok());
    }

    /// Adds the address of the lab's network that ends in `last`. Hosts' own addresses end in 11 and up.
    pub fn add_address(&self, last: u8) -> Ipv4Addr {
        let address = self.site.address(last);
        self.sh(&format!("ip address add {address}/24 dev eth0"));
        address
    }

    /// Adds an IPv6 address, which `known_hosts` already lists.
    pub fn add_ipv6(&self) -> Ipv6Addr {
        let address = format!("fd00:213:{}::{}", self.site.number, 10 + self.number);
        self.sh(&format!("ip address add {address}/64 dev eth0 nodad"));
        address.parse().unwrap()
    }

    /// Makes a name resolve on this host.
    pub fn add_name(&self, name: &str, address: impl Into<IpAddr>) {
        self.sh(&format!("echo '{} {name}' >>/etc/hosts", address.into()));
    }

    /// Adds an nftables rule for packets from other machines, such as `tcp dport 2380 reject`.
    pub fn firewall(&self, rule: &str) {
        self.sh(&format!(
            "nft 'add table inet lab; add chain inet lab input {{ type filter hook input priority 0; }}; \
             add rule inet lab input iifname eth0 {rule}'"
        ));
    }

    pub fn block_port(&self, port: u16) {
        self.firewall(&format!("tcp dport {port} drop"));
    }

    pub fn clear_firewall(&self) {
        self.sh("nft flush ruleset");
    }
}

fn entering(init: &str) -> Command {
    let mut command = Command::new("/usr/bin/nsenter");
    command.args(["--all", "--target", init]);
    command.env_clear().env("HOME", "/root").env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    command
}

/// Quotes text for a host's shell or for `Lab::run`.
pub fn quote(text: &str) -> String {
    shlex::try_quote(text).unwrap().into_owned()
}
