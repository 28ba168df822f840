//! The things that the engine can do.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::Repair;
use super::VersionOp;
use crate::digest;
use crate::etcd::Id;
use crate::facts::{Address, Lineage};
use crate::host::backup::Occasion;
use crate::host::backup_job::BackupJob;
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::paths::{Pair, Role, Storage};
use crate::host::record::Bootstrap;
use crate::pki::{Authority, Certificate, Key, Request};
use crate::spec::{KeyKind, Kind};
use crate::state::{ClusterState, MemberState};
use crate::version::{Arch, Version};

#[derive(Clone, Debug)]
pub struct Change {
    /// For a member whose host is not known, the member's name.
    pub host: String,
    pub why: String,
    pub op: Op,
}

#[derive(Clone, Debug)]
pub enum Op {
    Edit(Edit),
    Issue(Box<Issue>),
    Release(Release),
    CheckPorts(CheckPorts),
    Command(Command),
    Cluster(ClusterRef, Box<ClusterOp>),
}

/// The cluster that a change is meant for, and no other that may answer at its addresses.
#[derive(Clone, Debug)]
pub struct ClusterRef {
    pub kind: &'static Kind,
    pub lineage: Lineage,
    /// The inventory's host for each member that has one.
    pub hosts: BTreeMap<Id, String>,
}

#[derive(Clone, Debug)]
pub enum ClusterOp {
    Snapshot(Snapshot),
    /// `blank` is false for an initial member that an earlier run already gave its data.
    Bootstrap {
        launch: Launch,
        bootstrap: Bootstrap,
        blank: bool,
    },
    /// `blank` is false for a learner that an earlier run already started.
    Join {
        launch: Launch,
        blank: bool,
        /// The host's member of a superseded cluster still runs, and is stopped for it.
        displaces: bool,
    },
    Restart(Restart),
    Repair(Repair),
    Version(VersionOp),
    /// `edits` are made as the member stops, and keep it down.
    Stop {
        member: Id,
        edits: Vec<Edit>,
        allow_downtime: bool,
    },
    /// `stop` is false when the member's host cannot be reached.
    Remove {
        member: Id,
        stop: bool,
    },
    /// A fresh handshake must show a certificate from `issuer` that is not `replaced`.
    CheckServed {
        issuer: Certificate,
        replaced: Option<Certificate>,
    },
}

/// A leaf certificate. It is signed, and its key drawn, only when the plan is carried out.
#[derive(Clone, Debug)]
pub struct Issue {
    pub role: Role,
    pub authority: Arc<Authority>,
    pub request: Request,
    pub key: KeySource,
    pub pair: Pair,
    pub certificate_permissions: Permissions,
    pub key_permissions: Permissions,
}

#[derive(Clone, Debug)]
pub enum KeySource {
    /// Only the certificate's file changes, so no handshake can meet a mismatched pair.
    Kept(Key),
    New(KeyKind),
}

#[derive(Clone, Debug)]
pub struct Release {
    pub version: Version,
    pub dir: String,
    pub origin: Origin,
}

#[derive(Clone, Debug)]
pub enum Origin {
    Archive {
        arch: Arch,
        host_has_gzip: bool,
    },
    /// The programs that an adopted member already runs.
    Copies(Vec<String>),
}

/// Proves that a newcomer's peer ports can be reached, and that it reaches the others'.
#[derive(Clone, Debug, Default)]
pub struct CheckPorts {
    /// Opened for the length of the check, since etcd is not running yet.
    pub listen: Vec<Address>,
    pub paths: Vec<PeerPath>,
}

#[derive(Clone, Debug)]
pub struct PeerPath {
    pub from: String,
    pub to: String,
    pub address: Address,
}

#[derive(Clone, Debug)]
pub struct Command {
    /// The verb that the plan shows.
    pub action: &'static str,
    /// The object that the plan shows. The script itself may hold secrets.
    pub target: String,
    pub script: String,
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub occasion: Occasion,
    pub destination: Destination,
}

#[derive(Clone, Debug)]
pub enum Destination {
    Host(Box<OnHost>),
    /// A file on the workstation.
    Local(PathBuf),
}

#[derive(Clone, Debug)]
pub struct OnHost {
    pub dir: String,
    pub installation: String,
    pub etcdctl: String,
    pub ca_file: String,
    /// How many snapshots from before a change to keep. `None` keeps all.
    pub keep: Option<usize>,
    /// The scheduled job whose settings and keys also send it to S3.
    pub uploader: Option<BackupJob>,
}

/// How a member is started, and known once it runs.
#[derive(Clone, Debug)]
pub struct Launch {
    pub name: String,
    pub peer_url: String,
    pub version: Version,
    pub client_listeners: Vec<Address>,
    pub storage: Storage,
}

#[derive(Clone, Debug)]
pub struct Restart {
    pub member: Id,
    pub launch: Launch,
    pub was_running: bool,
    /// Made only when its turn comes, so that a bad setting never waits on a member's disk for a reboot.
    pub edits: Vec<Edit>,
    /// Made once it has caught up.
    pub tidy: Vec<Edit>,
    /// The peer URL that the cluster still knows it by.
    pub old_peer_url: Option<String>,
    pub fallback: Option<Fallback>,
}

/// What to go back to if the member does not return.
#[derive(Clone, Debug)]
pub struct Fallback {
    pub edits: Vec<Edit>,
    pub version: Version,
    pub client_listeners: Vec<Address>,
}

impl ClusterState {
    pub fn change(&self, host: &str, why: impl Into<String>, op: ClusterOp) -> Change {
        let hosts = self.members.iter().filter_map(|member| {
            Some((member.id.or(member.peer.as_ref().map(|peer| peer.id))?, member.host.name.clone()))
        });
        let cluster = ClusterRef { kind: self.kind, lineage: self.lineage.clone(), hosts: hosts.collect() };
        Change { host: host.to_owned(), why: why.into(), op: Op::Cluster(cluster, Box::new(op)) }
    }
}

impl MemberState {
    pub fn launch(&self) -> Launch {
        Launch {
            name: self.name.clone(),
            peer_url: self.addresses.peer_url.clone(),
            version: self.version,
            client_listeners: self.addresses.listeners(self.addresses.client_port),
            storage: self.storage(),
        }
    }
}

impl Change {
    pub fn cluster(&self) -> Option<&'static Kind> {
        if let Op::Cluster(cluster, _) = &self.op { Some(cluster.kind) } else { None }
    }

    /// The verb and the object that a plan shows.
    pub fn describe(&self) -> (&'static str, String) {
        match &self.op {
            Op::Edit(edit) => (edit.describe().0, edit.describe().1.to_owned()),
            Op::Issue(issue) => ("issue", issue.pair.certificate.clone()),
            Op::Release(release) => ("release", release.dir.clone()),
            Op::CheckPorts(_) => ("check-ports", "peer ports".to_owned()),
            Op::Command(command) => (command.action, command.target.clone()),
            Op::Cluster(cluster, op) => (op.action(), cluster.kind.name.to_owned()),
        }
    }

    /// The edits that it makes, whether as itself or as part of a restart or stop.
    pub fn edits(&self) -> &[Edit] {
        match &self.op {
            Op::Edit(edit) => std::slice::from_ref(edit),
            Op::Cluster(_, op) => match op.as_ref() {
                ClusterOp::Restart(Restart { edits, .. }) | ClusterOp::Stop { edits, .. } => edits,
                ClusterOp::Repair(Repair::Halt { edits, .. }) => edits,
                _ => &[],
            },
            _ => &[],
        }
    }

    /// Whether it stops something or takes something away, and so must have been in the preview.
    pub fn is_disruptive(&self) -> bool {
        match &self.op {
            Op::Cluster(_, op) => match op.as_ref() {
                ClusterOp::Restart(restart) => restart.was_running,
                ClusterOp::Repair(repair) => repair.is_disruptive(),
                ClusterOp::Version(op) => matches!(op, VersionOp::Lower(_)),
                ClusterOp::Bootstrap { .. } | ClusterOp::Stop { .. } | ClusterOp::Remove { .. } => true,
                ClusterOp::Join { displaces, .. } => *displaces,
                ClusterOp::Snapshot(_) | ClusterOp::CheckServed { .. } => false,
            },
            Op::Edit(edit) => matches!(edit, Edit::SetAside(_) | Edit::Purge(_) | Edit::Halt(_)),
            _ => false,
        }
    }

    /// Whether it only looks, so that a failure in it leaves the hosts as they were.
    pub fn is_check(&self) -> bool {
        match &self.op {
            Op::Cluster(_, op) => matches!(op.as_ref(), ClusterOp::CheckServed { .. }),
            op => matches!(op, Op::CheckPorts(_)),
        }
    }

    pub(super) fn fingerprint(&self) -> String {
        let (action, target) = self.describe();
        let substance = match &self.op {
            Op::Issue(issue) => format!("{:?} {}", issue.request, issue.key_permissions),
            Op::Command(command) => command.script.clone(),
            Op::Cluster(_, op) => op.substance(),
            _ => String::new(),
        };
        let edits: Vec<String> = self.edits().iter().map(edit_substance).collect();
        digest::sha256(format!("{:?}", (&self.host, action, target, substance, edits)))
    }
}

impl ClusterOp {
    fn action(&self) -> &'static str {
        match self {
            Self::Snapshot(_) => "snapshot",
            Self::Bootstrap { .. } => "found",
            Self::Join { .. } => "join",
            Self::Restart(restart) if restart.was_running => "restart",
            Self::Restart(_) => "start",
            Self::Version(op) => op.action(),
            Self::Repair(repair) => repair.action(),
            Self::Stop { .. } => "stop",
            Self::Remove { .. } => "remove",
            Self::CheckServed { .. } => "check-served",
        }
    }

    fn substance(&self) -> String {
        match self {
            Self::Bootstrap { launch, .. } | Self::Join { launch, .. } | Self::Restart(Restart { launch, .. }) => {
                format!("{launch:?}")
            }
            Self::Repair(repair) => repair.substance(),
            Self::Remove { member, .. } => member.to_string(),
            Self::Version(op) => format!("{op:?}"),
            _ => String::new(),
        }
    }
}

fn edit_substance(edit: &Edit) -> String {
    match edit {
        Edit::Record(_) => String::new(),
        Edit::Write { path, content: Content::Generated(_), permissions, .. } => format!("{path} {permissions}"),
        Edit::Write { path, content, permissions, .. } => format!("{path} {permissions} {}", content.expose()),
        other => format!("{other:?}"),
    }
}
