//! What a host remembers because it cannot be observed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::rebuild::{Rebuild, ways_out};
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::Code;
use crate::etcd::Id;
use crate::units::Timestamp;
use crate::version::Version;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    /// Tells this site's backups from another's.
    pub installation: String,
    /// On members only.
    #[serde(default, skip_serializing_if = "is_default")]
    pub descent: Descent,
    #[serde(default, skip_serializing_if = "is_default")]
    pub clusters: BTreeMap<String, ClusterRecord>,
    /// SHA-256 fingerprints, so that a host which missed a rotation is brought along.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retired_cas: BTreeSet<String>,
    /// The serial numbers of revoked certificates. On client hosts too, so that they outlast the members.
    #[serde(default, skip_serializing_if = "is_default")]
    pub revoked: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub operation: Option<Operation>,
    /// When the last rotation of the CA ended. On members only.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ca_rotated_at: Option<Timestamp>,
    /// The endpoints that the reload command last ran for. Cleared when a TLS file changes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reloaded_for: Option<String>,
    /// etcd's CA or data was replaced under this host's API server, which has not been restarted since.
    #[serde(default, skip_serializing_if = "is_default")]
    pub api_server_restart_due: bool,
    /// This host's members may still have a connection with a certificate that was revoked.
    #[serde(default, skip_serializing_if = "is_default")]
    pub disconnect_due: bool,
}

/// What an installation has from earlier ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Descent {
    /// The installations whose backups it reads as its own and never deletes, nearest first.
    #[serde(skip_serializing_if = "is_default")]
    pub parents: Vec<String>,
    /// The installations whose place it took. Their records are replaced on `hosts`, and nowhere else.
    #[serde(skip_serializing_if = "is_default")]
    pub replaces: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: BTreeSet<String>,
}

/// The backup that `latest` or `--at` meant when a command began.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Latest {
    pub backup: String,
    /// What `--at` was given. Absent for `latest`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub at: Option<String>,
    pub began: Timestamp,
    /// The cluster as it was then.
    pub cluster: Id,
    /// Set once a restore has replaced that cluster.
    pub ended: Option<Timestamp>,
}

impl Latest {
    /// The key of a restore's entry.
    pub const RESTORE: &str = "restore";
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterRecord {
    #[serde(skip_serializing_if = "is_default")]
    pub id: Option<Id>,
    /// Clusters that a restore or a new bootstrap replaced, and those of restores that were called off.
    #[serde(skip_serializing_if = "is_default")]
    pub superseded: BTreeSet<Id>,
    /// On members: those of the clusters before a restore. A snapshot that lists one of them is this site's.
    #[serde(skip_serializing_if = "is_default")]
    pub former_members: BTreeSet<Id>,
    /// Members that a recovery removed without their knowing.
    #[serde(skip_serializing_if = "is_default")]
    pub evicted: BTreeSet<Id>,
    #[serde(rename = "founding", skip_serializing_if = "is_default")]
    pub bootstrap: Option<Bootstrap>,
    /// By host, to find a member whose host is down or has left the inventory.
    #[serde(skip_serializing_if = "is_default")]
    pub members: BTreeMap<String, MemberAddress>,
    /// Hosts whose members were removed, which tells a repeated removal from a mistyped name.
    #[serde(skip_serializing_if = "is_default")]
    pub removed: BTreeSet<String>,
    /// This host's member was stopped on purpose.
    #[serde(skip_serializing_if = "is_default")]
    pub held: bool,
    /// For each of this host's data folders that had a filesystem of its own, where that was mounted.
    #[serde(skip_serializing_if = "is_default")]
    pub mounts: BTreeMap<String, String>,
    /// A restore or recovery that was begun. Only its own command and `abort` may then touch the cluster.
    #[serde(skip_serializing_if = "is_default")]
    pub rebuild: Option<Rebuild>,
    /// The revision at which the latest restore started the cluster.
    #[serde(skip_serializing_if = "is_default")]
    pub restored_to: Option<i64>,
    /// By cluster ID, the last revision known when a restore or a recovery went on without some of its members.
    #[serde(skip_serializing_if = "is_default")]
    pub parted_at: BTreeMap<Id, i64>,
    /// A recovery has brought the quorum back, and members have yet to join.
    #[serde(skip_serializing_if = "is_default")]
    pub regrowing: bool,
    /// By the job that was begun, so that running its command again finishes it from the same backup.
    #[serde(skip_serializing_if = "is_default")]
    pub latest: BTreeMap<String, Latest>,
    /// On client hosts: where the members listen, which shows whether the cluster still exists.
    #[serde(skip_serializing_if = "is_default")]
    pub endpoints: BTreeSet<(String, u16)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bootstrap {
    pub token: String,
    #[serde(rename = "founders")]
    pub initial_members: Vec<InitialMember>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InitialMember {
    pub host: String,
    pub name: String,
    pub peer_url: String,
}

impl Bootstrap {
    pub fn cluster_id(&self) -> Id {
        Id::of_cluster(self.initial_members.iter().map(|initial_member| initial_member.peer_url.as_str()), &self.token)
    }

    pub fn member_ids(&self) -> BTreeSet<Id> {
        self.initial_members.iter().map(|member| Id::of_initial_member(&member.peer_url, &self.token)).collect()
    }

    /// The value of `--initial-cluster`.
    pub fn initial_cluster(&self) -> String {
        self.initial_members
            .iter()
            .map(|initial_member| format!("{}={}", initial_member.name, initial_member.peer_url))
            .collect::<Vec<_>>()
            .join(",")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberAddress {
    pub name: String,
    pub peer_url: String,
    pub ssh_host: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ssh_port: Option<u16>,
}

/// Work that was begun and that only its own command can finish.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Operation {
    RotateCa(Rotation),
    ChangeVersion(VersionChange),
}

impl Operation {
    /// The command line that finishes it.
    pub fn command(&self) -> String {
        match self {
            Self::RotateCa(_) => "etcdform certs rotate --ca".into(),
            Self::ChangeVersion(change) => change.command(),
        }
    }

    pub fn ways_out(&self) -> String {
        ways_out(&self.command(), matches!(self, Self::RotateCa(rotation) if rotation.why_too_late().is_none()))
    }

    /// Whether two records mean one operation, at whatever stage.
    pub fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::RotateCa(own), Self::RotateCa(other)) => own.to == other.to,
            _ => self == other,
        }
    }

    pub fn progress(&self) -> u8 {
        match self {
            Self::RotateCa(rotation) => rotation.stage as u8,
            Self::ChangeVersion(_) => 0,
        }
    }

    /// Whether a host that was away has kept an operation that the others have long moved past.
    pub fn is_outdated(&self, retired_cas: &BTreeSet<String>) -> bool {
        match self {
            Self::RotateCa(rotation) => retired_cas.contains(&rotation.to),
            Self::ChangeVersion(_) => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rotation {
    /// The new CA's SHA-256 fingerprint.
    pub to: String,
    /// In PEM, what follows each new leaf: the cross-certificate, where the old key was at hand.
    pub chain: String,
    pub stage: RotationStage,
    /// The fingerprints of all that `ca.pem` held before.
    #[serde(default, skip_serializing_if = "is_default")]
    pub from: BTreeSet<String>,
}

impl Rotation {
    /// Why it can no longer be called off, if it cannot.
    pub fn why_too_late(&self) -> Option<&'static str> {
        match self.stage {
            RotationStage::Dropping => Some("the hosts have begun to drop the old CA"),
            RotationStage::Reissuing if self.chain.is_empty() => {
                Some("the hosts have begun to get certificates that the old CA does not vouch for")
            }
            RotationStage::Trusting | RotationStage::AwaitingTrust | RotationStage::Reissuing => None,
        }
    }
}

/// Each stage is recorded once everything before it is complete on every host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RotationStage {
    Trusting,
    AwaitingTrust,
    Reissuing,
    Dropping,
}

/// The options of an upgrade or downgrade. How far it got is read from the members.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionChange {
    pub direction: Direction,
    pub to: Option<Version>,
    pub via: Vec<Version>,
    pub cluster: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    Up,
    Down,
}

impl VersionChange {
    fn command(&self) -> String {
        let verb = if self.direction == Direction::Up { "upgrade" } else { "downgrade" };
        let mut words = vec![format!("etcdform {verb}")];
        words.extend(self.to.map(|to| format!("--to {to}")));
        words.extend(self.via.iter().map(|via| format!("--via {via}")));
        words.extend(self.cluster.iter().map(|cluster| format!("--cluster {cluster}")));
        words.join(" ")
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Record {
    pub fn new(installation: &str) -> Self {
        Self {
            format: FORMAT,
            installation: installation.to_owned(),
            descent: Descent::default(),
            clusters: BTreeMap::new(),
            retired_cas: BTreeSet::new(),
            revoked: BTreeSet::new(),
            operation: None,
            ca_rotated_at: None,
            reloaded_for: None,
            api_server_restart_due: false,
            disconnect_due: false,
        }
    }

    pub fn parse(text: &str) -> Result<Self, Diagnostic> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let path = super::paths::RECORD;
        let damaged = |problem: String| {
            let task = format!("move {path} away on that host; `etcdform apply` writes it again");
            Diagnostic::from(Code::RecordDamaged.for_person(format!("{path} is damaged: {problem}"), task))
        };
        let header: Header = serde_json::from_str(text).map_err(|error| damaged(error.to_string()))?;
        if header.format > FORMAT {
            return Err(Diagnostic::new(format!("{path} is in format {}, from a newer etcdform", header.format))
                .hint("upgrade etcdform on this workstation"));
        }
        let record: Self = serde_json::from_str(text).map_err(|error| damaged(error.to_string()))?;
        // The ID becomes part of file names.
        if record.installation.is_empty() || !record.installation.chars().all(|c| c.is_ascii_hexdigit()) {
            return Err(damaged("the installation's ID is not hex".into()));
        }
        Ok(record)
    }

    /// Only a member's record does.
    pub fn lists_members(&self) -> bool {
        self.clusters.values().any(|cluster| !cluster.members.is_empty())
    }

    /// Whether it knows a cluster only from the outside.
    pub fn is_of_a_client(&self) -> bool {
        let has_served = |cluster: &ClusterRecord| cluster.id.is_some() && cluster.bootstrap.is_none();
        !self.lists_members() && self.clusters.values().any(has_served)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    pub fn cluster(&mut self, name: &str) -> &mut ClusterRecord {
        self.clusters.entry(name.to_owned()).or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_one_reads_and_writes_back_whole() {
        let stored = serde_json::json!({
            "format": 1, "installation": "0badc0de", "retired_cas": ["aa"], "reloaded_for": "https://a:2379",
            "clusters": {"etcd": {
                "id": "ff", "superseded": ["1"], "evicted": ["2"], "removed": ["b"], "held": true,
                "founding": {"token": "t", "founders": [{"host": "a", "name": "etcd1", "peer_url": "https://a:2380"}]},
                "members": {"a": {"name": "etcd1", "peer_url": "https://a:2380", "ssh_host": "a", "ssh_port": 22}}}},
            "operation": {"command": "rotate-ca", "to": "bb", "chain": "", "stage": "awaiting-trust"}});
        let written = Record::parse(&stored.to_string()).unwrap().to_json();
        assert_eq!(serde_json::from_str::<serde_json::Value>(&written).unwrap(), stored);
        crate::fuzz::text(&[&written], |text| {
            let read = Record::parse(text).map(|record| record.to_json());
            read.inspect(|json| assert_eq!(Record::parse(json).unwrap().to_json(), *json)).is_ok()
        });
    }

    #[test]
    fn a_newer_or_damaged_record_is_not_taken_for_none() {
        assert!(Record::parse(r#"{"format": 2}"#).unwrap_err().message.contains("newer etcdform"));
        assert!(Record::parse(r#"{"format": 1, "instal"#).unwrap_err().message.contains("damaged"));
        assert!(Record::parse(r#"{"format": 1, "installation": "../x"}"#).is_err());
    }
}
