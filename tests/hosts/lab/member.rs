//! An etcd member as etcdctl, systemd and its log see it.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::assets::{ON_HOST, V3_6};
use super::host::Host;
use super::outcome::Outcome;
use super::wait::wait_for;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub name: &'static str,
    pub client_port: u16,
    pub peer_port: u16,
}

pub const ETCD: Cluster = Cluster { name: "etcd", client_port: 2379, peer_port: 2380 };
pub const EVENTS: Cluster = Cluster { name: "etcd-events", client_port: 2383, peer_port: 2382 };
pub const BOTH: [Cluster; 2] = [ETCD, EVENTS];

pub const CERT_DIR: &str = "/etc/ssl/etcd/ssl";

#[derive(Clone)]
pub struct Member {
    pub host: Host,
    pub cluster: Cluster,
}

/// A line of `etcdctl member list`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(default)]
pub struct Listed {
    /// Empty until the member has started.
    pub name: String,
    #[serde(rename = "ID")]
    pub id: u64,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    #[serde(rename = "clientURLs")]
    pub client_urls: Vec<String>,
    #[serde(rename = "isLearner")]
    pub learner: bool,
}

#[derive(Clone, Debug)]
pub struct Status {
    pub cluster_id: u64,
    pub member_id: u64,
    pub leads: bool,
    pub revision: u64,
    pub version: String,
}

impl Host {
    pub fn member(&self, cluster: Cluster) -> Member {
        Member { host: self.clone(), cluster }
    }
}

impl Member {
    pub fn env_file(&self) -> String {
        format!("/etc/{}.env", self.cluster.name)
    }

    /// A simple value in the env file.
    pub fn configured(&self, name: &str) -> Option<String> {
        let file = std::fs::read_to_string(self.host.path(&self.env_file())).ok()?;
        let value = file.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))?;
        Some(value.trim_matches(['"', '\'']).to_owned())
    }

    pub fn client_url(&self) -> String {
        self.configured("ETCD_ADVERTISE_CLIENT_URLS")
            .unwrap_or_else(|| format!("https://{}:{}", self.host.ip, self.cluster.client_port))
    }

    /// The paths of the CA, and of the host's admin certificate and key.
    pub fn tls_files(&self) -> [String; 3] {
        let ca = self.configured("ETCD_TRUSTED_CA_FILE").unwrap_or_else(|| format!("{CERT_DIR}/ca.pem"));
        // The files bear the inventory's name for the host, which a test may have changed.
        let named =
            self.configured("ETCD_CERT_FILE").and_then(|own| Some(own.rsplit_once("/member-")?.1.replace(".pem", "")));
        let admin = format!("{}/admin-{}", ca.rsplit_once('/').unwrap().0, named.as_ref().unwrap_or(&self.host.name));
        [ca, format!("{admin}.pem"), format!("{admin}-key.pem")]
    }

    /// Runs the lab's own etcdctl on the host, against this member, with the host's TLS files.
    pub fn try_etcdctl(&self, arguments: &str) -> Outcome {
        let [ca, cert, key] = self.tls_files();
        let url = self.client_url();
        self.host.try_sh(&format!(
            "{ON_HOST}/etcd/v{V3_6}/bin/etcdctl --endpoints '{url}' --cacert {ca} --cert {cert} --key {key} {arguments}"
        ))
    }

    #[track_caller]
    pub fn etcdctl(&self, arguments: &str) -> String {
        self.try_etcdctl(arguments).succeeds().stdout.trim().to_owned()
    }

    fn ask(&self, arguments: &str) -> Option<Value> {
        self.pid()?;
        let outcome = self.try_etcdctl(&format!("--write-out json {arguments}"));
        outcome.ok().then(|| outcome.json())
    }

    /// Writes a key, retrying through an election.
    #[track_caller]
    pub fn put(&self, key: &str, value: &str) {
        wait_for(&format!("{self} takes a write"), || self.ask(&format!("put {key} {value}")));
    }

    /// Reads a key through the quorum; empty if there is none.
    #[track_caller]
    pub fn get(&self, key: &str) -> String {
        let read = || Some(self.try_etcdctl(&format!("get --print-value-only {key}"))).filter(Outcome::ok);
        wait_for(&format!("{self} serves a read"), read).stdout.trim().to_owned()
    }

    /// The membership as this member knows it, sorted by name; `None` if it does not answer.
    pub fn try_list(&self) -> Option<Vec<Listed>> {
        let mut members = Vec::<Listed>::deserialize(&self.ask("member list --consistency s")?["members"]).unwrap();
        members.sort();
        Some(members)
    }

    #[track_caller]
    pub fn list(&self) -> Vec<Listed> {
        wait_for(&format!("{self} lists its members"), || self.try_list())
    }

    pub fn try_status(&self) -> Option<Status> {
        let status = &self.ask("endpoint status")?[0]["Status"];
        let header = |field: &str| status["header"][field].as_u64().unwrap();
        Some(Status {
            cluster_id: header("cluster_id"),
            member_id: header("member_id"),
            leads: status["leader"] == header("member_id"),
            revision: header("revision"),
            version: status["version"].as_str().unwrap().to_owned(),
        })
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        wait_for(&format!("{self} gives its status"), || self.try_status())
    }

    #[track_caller]
    pub fn systemctl(&self, verb: &str) -> String {
        self.host.sh(&format!("systemctl {verb} {}.service", self.cluster.name))
    }

    /// A property of its unit.
    #[track_caller]
    pub fn property(&self, name: &str) -> String {
        self.systemctl(&format!("show --value --property {name}"))
    }

    /// `None` if it or its host is not running.
    pub fn pid(&self) -> Option<u32> {
        self.host.is_on().then(|| self.property("MainPID").parse().unwrap()).filter(|&pid| pid != 0)
    }

    /// The environment of the running process.
    #[track_caller]
    pub fn environment(&self) -> BTreeMap<String, String> {
        let Some(pid) = self.pid() else { panic!("{self} is not running") };
        let environ = self.host.read(&format!("/proc/{pid}/environ"));
        environ.split('\0').filter_map(|pair| pair.split_once('=')).map(|(k, v)| (k.into(), v.into())).collect()
    }

    pub fn journal(&self) -> String {
        self.host.try_sh(&format!("journalctl --quiet --output cat --unit {}.service", self.cluster.name)).stdout
    }

    /// From when it was last told to stop until it served again, by its own log. Needs etcd 3.5 or later.
    #[track_caller]
    pub fn last_outage(&self) -> Range<OffsetDateTime> {
        wait_for(&format!("{self} has logged a stop and a start"), || {
            let journal = self.journal();
            let last = |message: &str| {
                let entry: Value = serde_json::from_str(journal.lines().rfind(|line| line.contains(message))?).ok()?;
                OffsetDateTime::parse(entry["ts"].as_str()?, &Rfc3339).ok()
            };
            let outage = last("received signal; shutting down")?..last("ready to serve client requests")?;
            (!outage.is_empty()).then_some(outage)
        })
    }
}

impl std::fmt::Display for Member {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {}", self.cluster.name, self.host.name)
    }
}
