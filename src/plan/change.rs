//! The things that the engine can do.

use crate::host::backup_info::BackupOrigin;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::effects::{Interruption, Stop};
use super::{AccessOp, Repair, SettingChange, VersionOp};
use crate::env_file::Environment;
use crate::etcd::{Id, Url, settings};
use crate::host::backup::{Encryption, Occasion};
use crate::host::edit::{Edit, Permissions};
use crate::host::paths::{Pair, Role, Storage};
use crate::host::record::Bootstrap;
use crate::observe::paths::NetworkPath;
use crate::observe::{Address, Lineage};
use crate::pki::{Authority, Certificate, Key, Request};
use crate::runtime::static_pod::{ApiServer, ImagePod};
use crate::runtime::systemd::job::ScheduledJob;
use crate::runtime::{self, Definition, File, Runtime, systemd};
use crate::secret::Secret;
use crate::site::{ClusterState, MemberState};
use crate::snapshot::Saving;
use crate::spec::{KeyKind, Kind};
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
    /// Runs the scheduled job once. Without `insist` it makes a backup only if this tick has none.
    ProveBackups {
        job: ScheduledJob,
        insist: bool,
    },
    MoveSnapshots(Box<MoveSnapshots>),
    RestartApiServer(Box<ApiServerRestart>),
    UpdateKubeadmConfig(Box<KubeadmConfigUpdate>),
    Cluster(ClusterRef, Box<ClusterOp>),
}

#[derive(Clone, Debug)]
pub struct ApiServerRestart {
    pub api_server: ApiServer,
    /// Its new manifest, which is taken back unless it becomes ready.
    pub edit: Option<Edit>,
    /// By host, the other API servers. One of them must be ready, if there are any.
    pub stand_ins: Vec<(String, ApiServer)>,
}

#[derive(Clone, Debug)]
pub struct KubeadmConfigUpdate {
    /// The ClusterConfiguration before and after, as if it were a file.
    pub edit: Edit,
    /// By host. Any of them will do.
    pub api_servers: Vec<(String, ApiServer)>,
}

/// The cluster that a change is meant for, and no other that may answer at its addresses.
#[derive(Clone, Debug)]
pub struct ClusterRef {
    pub kind: &'static Kind,
    pub lineage: Lineage,
    /// The inventory's host for each member that has one.
    pub hosts: BTreeMap<Id, String>,
    /// The members whose data a majority does not confirm. None of them may lead while data is copied.
    pub unproven: BTreeSet<Id>,
    pub has_api_servers: bool,
    /// Those of the member on the change's host.
    pub runtime: Arc<dyn Runtime>,
    pub peer_port: u16,
}

impl ClusterRef {
    /// For a cluster that the inventory does not enable.
    pub fn unknown(kind: &'static Kind) -> Self {
        let lineage = Lineage { id: Id::default(), evicted: Default::default() };
        Self {
            kind,
            lineage,
            hosts: BTreeMap::new(),
            unproven: BTreeSet::new(),
            has_api_servers: false,
            runtime: runtime::of(kind),
            peer_port: kind.peer_port,
        }
    }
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
    Join {
        launch: Launch,
        joiner: Joiner,
    },
    Restart(Restart),
    /// Starts a member that cannot serve until others have been started too.
    Start,
    TakeDown(TakeDown, Scope),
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
        votes: bool,
        stop: bool,
    },
    /// A fresh handshake must show a certificate from `issuer` that is not `replaced`.
    CheckServed {
        issuer: Certificate,
        replaced: Option<Certificate>,
    },
    TryCertificates(Trial),
    /// Closes the connections to these ports, unless they come from a spared address.
    Disconnect {
        ports: BTreeSet<u16>,
        spared: BTreeSet<IpAddr>,
    },
    Access(AccessOp),
}

/// What a host has as it joins.
#[derive(Clone, Copy, Debug)]
pub enum Joiner {
    Blank,
    /// The data of a member that was removed, with its ID, or of a cluster that was replaced. It is set aside.
    Superseded(Option<Id>),
    /// An earlier run already started this learner.
    Learner(Id),
}

impl Joiner {
    pub fn is_blank(self) -> bool {
        !matches!(self, Self::Learner(_))
    }

    pub(super) fn stop(self) -> Option<Stop> {
        Some(match self {
            Self::Blank => Stop::FormerMember(None),
            Self::Superseded(id) => Stop::FormerMember(id),
            Self::Learner(id) => Stop::Member { id, how: Interruption::Start, allow_downtime: false },
        })
    }
}

/// One part of taking a member off a host for good.
#[derive(Clone, Debug)]
pub enum TakeDown {
    /// Stops it together with every other member.
    Kill,
    Halt,
    /// Renames its data within its folder, which may be a mount point.
    SetAside(Storage),
    /// Deletes its data, with all that was set aside.
    Purge(Storage),
}

#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// The cluster goes on without it. With the ID that it had, if its data tells.
    FormerMember(Option<Id>),
    WholeCluster,
    /// It is in another cluster than the one that stays, after a split brain.
    OtherSide,
}

/// A leaf certificate. It is signed, and its key drawn, only when the plan is carried out.
#[derive(Clone, Debug)]
pub struct Issue {
    pub role: Role,
    pub authority: Arc<Authority>,
    pub request: Request,
    pub key: KeySource,
    pub pair: Pair,
    pub certificate_file: PairFile,
    pub key_file: PairFile,
    pub record: Option<OnRecord>,
}

/// A member must complete a handshake with its host's new certificates at these listeners, or `undo` is made.
#[derive(Clone, Debug)]
pub struct Trial {
    pub as_admin: Option<Url>,
    pub as_member: Url,
    pub undo: Vec<Edit>,
}

/// The members note a certificate before its host gets it, so that it can be revoked without that host.
#[derive(Clone, Debug)]
pub struct OnRecord {
    pub name: String,
    pub keepers: Vec<String>,
}

/// Where one of a pair's files is written: at its own path, or at the one that it links to.
#[derive(Clone, Debug)]
pub struct PairFile {
    pub path: String,
    pub permissions: Permissions,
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
    Image(Box<ImagePod>),
}

/// Proves that a newcomer's peer ports can be reached, and that it reaches the others'.
#[derive(Clone, Debug, Default)]
pub struct CheckPorts {
    /// Opened for the length of the check, since etcd is not running yet.
    pub listen: Vec<Address>,
    pub paths: Vec<NetworkPath>,
}

/// A site's own command.
#[derive(Clone, Debug)]
pub struct Command {
    /// The verb that the plan shows.
    pub action: &'static str,
    /// The object that the plan shows. The command itself may hold secrets.
    pub target: String,
    pub text: Secret,
    /// A vault's value went into `text`, so what it prints stays on the host.
    pub is_secret: bool,
    /// Each as `NAME=VALUE`.
    pub variables: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub occasion: Occasion,
    pub destination: Destination,
    /// The hosts that give it, in turn, if the change's own fails to.
    pub stand_ins: Vec<(String, Destination)>,
}

#[derive(Clone, Debug)]
pub enum Destination {
    Host(Box<OnHost>),
    Local(Box<Saving>),
}

/// Those of a host that has left the cluster.
#[derive(Clone, Debug)]
pub struct MoveSnapshots {
    pub cluster: &'static str,
    /// Any other's stay where they are, since the folder may be shared.
    pub installations: Vec<String>,
    pub from: String,
    /// A host and its backup folder.
    pub to: (String, String),
    /// The room that must be left there.
    pub spare: u64,
}

#[derive(Clone, Debug)]
pub struct OnHost {
    pub dir: String,
    pub installation: String,
    pub origin: BackupOrigin,
    pub etcdctl: String,
    /// How many snapshots from before a change are kept once the run has succeeded. `None` keeps all.
    pub keep: Option<usize>,
    /// Set for the snapshot before a change of version, which is kept until the next one: each member's host and
    /// backup folder, where the previous one may be.
    pub upgrade: Option<Vec<(String, String)>>,
    pub is_before_restore: bool,
    pub encryption: Option<Encryption>,
    /// The scheduled job whose settings and keys also send it to S3.
    pub uploader: Option<ScheduledJob>,
}

/// How a member is started, and known once it runs.
#[derive(Clone, Debug)]
pub struct Launch {
    pub name: String,
    pub peer_url: String,
    pub version: Version,
    pub client_listeners: Vec<Url>,
    pub storage: Storage,
    /// For a joiner whose files are written only as it starts.
    pub files: Vec<File>,
}

/// etcd's initial corruption check, in which members that start together wait for each other.
#[derive(Clone, Debug)]
pub enum InitialCheck {
    Off,
    /// These settings turn it off for one start. The members' hashes are then compared afterwards.
    Skippable(Environment),
    /// The members start in turn.
    Required,
}

impl InitialCheck {
    pub fn of(kind: &Kind, next: &Definition) -> Self {
        match settings::without_initial_check(&next.settings) {
            None => Self::Off,
            Some((name, off)) if systemd::can_override(kind, next, name) => Self::Skippable(off),
            Some(_) => Self::Required,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Restart {
    pub member: Id,
    pub launch: Launch,
    pub check: InitialCheck,
    pub was_running: bool,
    /// It takes the member over from another tool's unit.
    pub adopts: bool,
    pub allow_downtime: bool,
    /// Made only when its turn comes, so that a bad setting never waits on a member's disk for a reboot.
    pub edits: Vec<Edit>,
    /// How what it will run with differs from what it runs with.
    pub settings: Vec<SettingChange>,
    /// Made once it has caught up.
    pub tidy: Vec<Edit>,
    /// The peer URL that the cluster still knows it by.
    pub old_peer_url: Option<String>,
    pub fallback: Option<Fallback>,
    /// By host, the API servers that have no other member, and are waited for afterwards.
    pub dependents: Vec<(String, ApiServer)>,
}

/// What to go back to if the member does not return.
#[derive(Clone, Debug)]
pub struct Fallback {
    pub edits: Vec<Edit>,
    pub version: Version,
    pub client_listeners: Vec<Url>,
}

impl ClusterState {
    pub fn reference(&self, host: Option<&str>) -> ClusterRef {
        let known = |member: &MemberState| {
            Some((member.id.or(member.peer.as_ref().map(|peer| peer.id))?, member.host.name.clone()))
        };
        let (usual, own) = (ClusterRef::unknown(self.kind), host.and_then(|host| self.member(host)));
        ClusterRef {
            lineage: self.lineage.clone(),
            hosts: self.members.iter().filter_map(known).collect(),
            unproven: self.unproven(),
            has_api_servers: self.has_api_servers,
            runtime: own.map_or(&usual.runtime, |member| &member.runtime).clone(),
            peer_port: own.map_or(usual.peer_port, |member| member.addresses.peer_port),
            ..usual
        }
    }

    pub fn change(&self, host: &str, why: impl Into<String>, op: ClusterOp) -> Change {
        Change { host: host.to_owned(), why: why.into(), op: Op::Cluster(self.reference(Some(host)), Box::new(op)) }
    }
}

impl MemberState {
    pub fn launch(&self) -> Launch {
        Launch {
            name: self.name.clone(),
            peer_url: self.addresses.peer_url.clone(),
            version: self.version,
            client_listeners: self.addresses.client_listeners(),
            files: Vec::new(),
            storage: self.storage(),
        }
    }
}

impl Change {
    pub fn repair(&self) -> Option<&Repair> {
        let Op::Cluster(_, op) = &self.op else { return None };
        if let ClusterOp::Repair(repair) = op.as_ref() { Some(repair) } else { None }
    }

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
            Op::ProveBackups { job, .. } => ("run", job.service()),
            Op::MoveSnapshots(snapshots) => ("move-snapshots", snapshots.from.clone()),
            Op::RestartApiServer(_) => ("restart-apiserver", "kube-apiserver".to_owned()),
            Op::UpdateKubeadmConfig(update) => ("update", update.edit.describe().1.to_owned()),
            Op::Cluster(cluster, op) => {
                let target = match op.as_ref() {
                    ClusterOp::TakeDown(TakeDown::Halt, _) => cluster.runtime.service(),
                    ClusterOp::TakeDown(TakeDown::SetAside(storage) | TakeDown::Purge(storage), _) => {
                        storage.data_dir.clone()
                    }
                    ClusterOp::Access(op) if let Some(user) = op.user() => format!("{user} in {}", cluster.kind.name),
                    _ => cluster.kind.name.to_owned(),
                };
                (op.action(), target)
            }
        }
    }

    /// The edits that it makes, whether as itself or as part of a restart or stop.
    pub fn edits(&self) -> &[Edit] {
        match &self.op {
            Op::Edit(edit) => std::slice::from_ref(edit),
            Op::RestartApiServer(restart) => restart.edit.as_slice(),
            Op::UpdateKubeadmConfig(update) => std::slice::from_ref(&update.edit),
            Op::Cluster(_, op) => match op.as_ref() {
                ClusterOp::Restart(Restart { edits, .. }) | ClusterOp::Stop { edits, .. } => edits,
                ClusterOp::Repair(Repair::Halt { edits, .. }) => edits,
                _ => &[],
            },
            _ => &[],
        }
    }

    pub fn initial_check(&self) -> &InitialCheck {
        let Op::Cluster(_, op) = &self.op else { return &InitialCheck::Off };
        match op.as_ref() {
            ClusterOp::Restart(Restart { check, .. }) | ClusterOp::Repair(Repair::Launch { check, .. }) => check,
            _ => &InitialCheck::Off,
        }
    }

    pub fn settings(&self) -> &[SettingChange] {
        match &self.op {
            Op::Cluster(_, op) if let ClusterOp::Restart(restart) = op.as_ref() => &restart.settings,
            _ => &[],
        }
    }
}

impl ClusterOp {
    fn action(&self) -> &'static str {
        match self {
            Self::Snapshot(_) => "snapshot",
            Self::Bootstrap { .. } => "found",
            Self::Join { .. } => "join",
            Self::Restart(restart) if restart.was_running => "restart",
            Self::Restart(_) | Self::Start => "start",
            Self::TakeDown(TakeDown::Halt, _) => "halt",
            Self::TakeDown(TakeDown::SetAside(_), _) => "set-aside",
            Self::TakeDown(TakeDown::Purge(_), _) => "purge",
            Self::Version(op) => op.action(),
            Self::Repair(repair) => repair.action(),
            Self::Stop { .. } | Self::TakeDown(TakeDown::Kill, _) => "stop",
            Self::Remove { .. } => "remove",
            Self::CheckServed { .. } | Self::TryCertificates(_) => "check-served",
            Self::Disconnect { .. } => "disconnect",
            Self::Access(op) => op.action(),
        }
    }
}
