//! Hosts, systemd, the kubelet and etcd in memory. It knows nothing of etcdform, and does what the real ones were seen to do.

pub mod api_server;
pub mod backups;
pub mod data;
pub mod disk;
pub mod formats;
pub mod host;
pub mod kubelet;
pub mod process;
pub mod raft;
pub mod requests;
mod settings;
mod systemd;
pub mod tls;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use self::data::Data;
use self::host::{Host, State};
use self::process::{Process, addresses};
use self::raft::Quorum;

pub const CLUSTERS: [&str; 2] = ["etcd", "etcd-events"];
pub const CA_FILE: &str = "/etc/ssl/etcd/ssl/ca.pem";
pub const CLIENT: &str = "client";
pub const HOSTS: [&str; 6] = ["host1", "host2", "host3", "host4", "host5", "host6"];
/// What a process is kept under, in place of a unit, if a user of the host started it.
pub const STRANGER: &str = "stranger";
const EPOCH: i64 = 1_800_000_000;

/// A unit on a host. A static pod goes by its manifest's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    pub host: String,
    pub unit: String,
}

impl Place {
    pub fn new(host: &str, unit: &str) -> Self {
        Self { host: host.to_owned(), unit: unit.to_owned() }
    }
}

#[derive(Clone)]
pub struct World {
    pub hosts: BTreeMap<String, Host>,
    pub clock: Duration,
    pub quorums: Vec<Quorum>,
    /// The hosts of another site than the one whose commands are being run.
    pub neighbours: BTreeSet<String>,
    /// One for all sites, by key.
    pub bucket: BTreeMap<String, backups::Object>,
    /// Where the members of `etcd` have their data and their CA. That depends on who set them up.
    pub data_dir: &'static str,
    pub ca_file: &'static str,
    /// Makes the network's delays vary.
    pub jitter: Option<fastrand::Rng>,
    /// etcd's own authentication lets etcdform read, but not write.
    pub denies_writes: bool,
    serial: u64,
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}

pub fn unit_of(cluster: &str) -> String {
    format!("{cluster}.service")
}

/// The cluster whose member a unit or a pod runs.
fn cluster_of(unit: &str) -> Option<&'static str> {
    match unit {
        STRANGER => None,
        "etcd-events.service" => Some("etcd-events"),
        _ => Some("etcd"),
    }
}

pub fn member_dir(cluster: &str) -> String {
    format!("/var/lib/{cluster}/member")
}

impl Default for World {
    fn default() -> Self {
        let hosts = HOSTS.into_iter().chain([CLIENT]).zip(1..);
        let hosts = hosts.map(|(name, number)| (name.to_owned(), Host::blank(&format!("192.0.2.{number}")))).collect();
        Self {
            hosts,
            clock: Duration::ZERO,
            quorums: Vec::new(),
            neighbours: BTreeSet::new(),
            bucket: BTreeMap::new(),
            data_dir: "/var/lib/etcd",
            ca_file: CA_FILE,
            jitter: None,
            denies_writes: false,
            serial: 100,
        }
    }
}

impl World {
    pub fn now(&self) -> i64 {
        EPOCH + self.clock.as_secs() as i64
    }

    /// A number that nothing else in this world has.
    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn host(&mut self, name: &str) -> &mut Host {
        self.hosts.get_mut(name).unwrap()
    }

    pub fn host_at(&self, address: &str) -> Option<(&String, &Host)> {
        self.hosts.iter().find(|(name, host)| host.address == address || *name == address)
    }

    /// The member that has this port of this host among the URLs of one setting.
    pub fn listener(&self, address: &str, port: u16, setting: &str) -> Option<Place> {
        let (name, host) = self.host_at(address)?;
        let listens = |process: &Process| addresses(process.setting(setting)).any(|(_, own)| own == port);
        host.processes().find(|(_, process)| listens(process)).map(|(unit, _)| Place::new(name, unit))
    }

    /// Of a member that is known to run.
    pub fn process(&self, place: &Place) -> &Process {
        self.hosts[&place.host].process(&place.unit).unwrap()
    }

    pub fn process_mut(&mut self, place: &Place) -> &mut Process {
        let State::Running(process) = &mut self.host(&place.host).unit(&place.unit).state else { unreachable!() };
        process
    }

    /// Of a member that is known to run.
    pub fn data(&self, place: &Place) -> &Data {
        self.hosts[&place.host].disk.data(&self.process(place).member_dir).unwrap()
    }

    pub fn data_mut(&mut self, place: &Place) -> &mut Data {
        let member_dir = self.process(place).member_dir.clone();
        self.host(&place.host).disk.data_mut(&member_dir).unwrap()
    }

    /// What a host's member would start from, whether or not it runs.
    pub fn stored(&self, host: &str, cluster: &str) -> Option<&Data> {
        self.hosts[host].disk.data(&self.member_dir(cluster))
    }

    fn member_dir(&self, cluster: &str) -> String {
        if cluster == "etcd" { format!("{}/member", self.data_dir) } else { member_dir(cluster) }
    }

    /// Whatever runs it. The kubelet starts a pod again at once.
    pub fn stop_member(&mut self, host: &str, cluster: &str) {
        let running = self.hosts[host].member(cluster).map(|(unit, _)| unit.clone());
        self.stop(host, &running.unwrap_or_else(|| unit_of(cluster)));
    }

    /// Of this site. More than one means a split brain.
    pub fn quorums_of(&self, cluster: &str) -> impl Iterator<Item = &Quorum> + use<'_> {
        let cluster = cluster.to_owned();
        self.quorums.iter().filter(move |Quorum { leader, .. }| {
            cluster_of(&leader.unit) == Some(&cluster) && !self.neighbours.contains(&leader.host)
        })
    }

    pub fn power_off(&mut self, host: &str) {
        self.host(host).power_off();
        self.settle();
    }

    pub fn power_on(&mut self, host: &str) {
        if !std::mem::replace(&mut self.host(host).is_on, true) {
            // An enabled unit whose file is gone does not start.
            self.hosts[host].enabled_units().iter().for_each(|unit| drop(self.start_unit(host, unit)));
            self.settle();
        }
    }

    /// Deletes a member's data, and leaves its unit stopped.
    pub fn wipe(&mut self, host: &str, cluster: &str) {
        self.stop_member(host, cluster);
        let folder = self.member_dir(cluster);
        self.host(host).disk.remove(&folder);
    }

    /// Overwrites keys until the database meets its quota, if the cluster has a quorum.
    pub fn fill(&mut self, cluster: &str) {
        let Some(quorum) = self.quorums_of(cluster).next().cloned() else { return };
        let room = self.process(&quorum.leader).quota().saturating_sub(self.data(&quorum.leader).bytes());
        self.commit(&quorum, |replica| {
            replica.keyspace.history_bytes += room;
            replica.keyspace.revision += 1000;
            replica.keyspace.no_space = true;
        });
    }

    pub fn reimage(&mut self, name: &str) {
        let host = self.host(name);
        *host = Host { boot: host.boot + 1, session: host.session + 1, ..Host::blank(&host.address) };
        self.settle();
    }
}
