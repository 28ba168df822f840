//! The facts of one host.

use super::{Mounts, Process, StoredMembers, Supervisor};
use crate::host::{env_file, wal};
use crate::runtime::systemd::job::Purpose;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use crate::etcd::last_words::LastWords;
use crate::finding::{Code, Finding};
use crate::host::edit::Permissions;
use crate::host::env_file::Environment;
use crate::host::paths::{self, Pair};
use crate::host::record::Record;
use crate::kubernetes::{API_SERVER_MANIFEST, Manifest, endpoints};
use crate::pki::{Certificate, Credential, Key, Pem};
use crate::runtime::static_pod::StaticPod;
use crate::runtime::systemd::{Former, Systemd};
use crate::runtime::{Definition, HostFiles, Runtime, Tool};
use crate::secret::Secret;
use crate::spec::{Kind, Network};
use crate::units::list;
use crate::version::Version;

#[derive(Clone, Default)]
pub struct HostFacts {
    /// As `uname -m` prints it.
    pub machine: String,
    pub is_root: bool,
    pub has_systemd: bool,
    pub runs_kubelet: bool,
    /// Read on members only.
    pub systemd_version: Option<u32>,
    /// What systemd gives to every unit. Read on members only.
    pub inherited: Environment,
    /// Seconds by which its clock is ahead of the workstation's.
    pub clock_skew: i64,
    pub network: Network,
    /// The address that the SSH connection arrived on.
    pub arrival: Option<IpAddr>,
    /// TCP listeners, with `None` for every address.
    pub listening: Vec<(Option<IpAddr>, u16)>,
    /// Those of the optional programs that are installed.
    pub tools: BTreeSet<String>,
    /// Programs that etcdform needs there, and that are not.
    pub lacks: BTreeSet<String>,
    /// For each member's name or address, the address from which this host would dial it. Read on members only.
    pub sources: BTreeMap<String, IpAddr>,
    /// Read on members only.
    pub mounts: Mounts,
    pub users: BTreeSet<String>,
    pub groups: BTreeSet<String>,
    /// The paths that were asked about and exist.
    pub files: BTreeMap<String, Entry>,
    /// The keys of an adopted CA that need a passphrase.
    pub sealed_keys: BTreeSet<String>,
    /// Bytes available at each folder that will hold data, backups or releases.
    pub free: BTreeMap<String, u64>,
    pub record: Option<Record>,
    /// Who holds the lock, or held it for a command that is still running.
    pub locked_by: Option<String>,
    /// By cluster name.
    pub services: BTreeMap<&'static str, Service>,
    /// Members that run here, in other places than any cluster's. Read on members only.
    pub strays: Vec<Process>,
    /// The version of `bin_dir/etcd` where that is a file, as Kubespray installs it.
    pub loose_version: Option<Version>,
    /// etcd's programs that a user other than root could have written.
    pub distrusted: BTreeSet<String>,
    /// The `unless` commands of a site's tasks that succeeded.
    pub passed_checks: BTreeSet<String>,
}

/// Much of it may be secret.
impl std::fmt::Debug for HostFacts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HostFacts").field("services", &self.services).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    File,
    Dir,
    /// A device, a pipe, or a link that leads nowhere.
    Other,
}

/// What a path leads to.
#[derive(Clone, Debug)]
pub struct Entry {
    pub kind: EntryKind,
    /// Where it points, if the path itself is a symbolic link.
    pub link: Option<String>,
    pub owner: String,
    pub group: String,
    pub mode: u32,
    pub size: u64,
    pub hard_links: u64,
    /// Device and inode, or empty for a file that is only planned.
    pub inode: String,
    pub text: Option<Secret>,
}

impl Entry {
    pub fn planned(kind: EntryKind, permissions: &Permissions) -> Self {
        Self {
            kind,
            link: None,
            owner: permissions.owner.clone(),
            group: permissions.group.clone().unwrap_or_else(|| permissions.owner.clone()),
            mode: permissions.mode,
            size: 0,
            hard_links: 1,
            inode: String::new(),
            text: None,
        }
    }

    pub fn permissions(&self) -> Permissions {
        Permissions::new(&self.owner, &self.group, self.mode)
    }

    pub fn has(&self, wanted: &Permissions) -> bool {
        self.owner == wanted.owner && self.mode == wanted.mode && wanted.group.as_ref().is_none_or(|g| *g == self.group)
    }

    pub fn is_plain_file(&self) -> bool {
        self.kind == EntryKind::File && self.link.is_none()
    }
}

/// One cluster's unit and data on a host.
#[derive(Clone, Debug, Default)]
pub struct Service {
    /// Set where the member is a static pod, and not a unit.
    pub pod: Option<Arc<StaticPod>>,
    /// Set where the member can be adopted from a unit of another name, or from Docker.
    pub former: Option<Former>,
    pub enabled: bool,
    /// The unit's `User=`, where there is a unit.
    pub user: Option<String>,
    pub process: Option<Process>,
    /// Keeps exiting and being started again.
    pub crashing: bool,
    /// Its process may have appeared while the host was being observed.
    pub is_starting: bool,
    /// The scheduled jobs whose timers run, and start at boot.
    pub timers: BTreeSet<Purpose>,
    pub data: Data,
    /// Read only while a bootstrap is unfinished, and `None` if that fails.
    pub last_log_entry: Option<u64>,
    /// What it said as it died, if it keeps dying.
    pub last_words: Option<LastWords>,
    /// Read only while no member gives a member list.
    pub stored_members: Option<StoredMembers>,
    /// Read only where the database may be all that is left of its cluster.
    pub database_revision: Option<i64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Data {
    /// No write-ahead log. A failed join may have left other files.
    #[default]
    None,
    Of(wal::Owner),
    /// A log whose head cannot be read.
    Unreadable,
}

impl Data {
    pub fn owner(self) -> Option<wal::Owner> {
        if let Self::Of(owner) = self { Some(owner) } else { None }
    }
}

impl HostFiles for HostFacts {
    fn has(&self, path: &str) -> bool {
        self.has(path)
    }

    fn may_run(&self, program: &str) -> bool {
        self.may_run(program)
    }

    fn text(&self, path: &str) -> Option<&str> {
        self.text(path)
    }

    fn paths_in(&self, folder: &str) -> Vec<&str> {
        let start = format!("{folder}/");
        let below = self.files.range(start.clone()..).map(|(path, _)| path.as_str());
        below.take_while(|path| path.starts_with(&start)).filter(|path| paths::parent(path) == folder).collect()
    }

    fn inherited(&self) -> &Environment {
        &self.inherited
    }
}

impl HostFacts {
    pub fn blank() -> Self {
        let root = BTreeSet::from(["root".to_owned()]);
        Self {
            machine: "x86_64".into(),
            is_root: true,
            has_systemd: true,
            users: root.clone(),
            groups: root,
            ..Self::default()
        }
    }

    pub fn lacking_programs(&self, host: &str) -> Option<Finding> {
        let (programs, pronoun) = (list(&self.lacks), if self.lacks.len() == 1 { "it" } else { "them" });
        (!self.lacks.is_empty()).then(|| {
            Code::ProgramMissing.for_person(format!("{host} lacks {programs}"), format!("install {pronoun} there"))
        })
    }

    /// What a person runs there to get these programs, whose packages have the same names everywhere.
    pub fn install_command(&self, programs: &[&str]) -> String {
        const COMMANDS: [(&str, &str); 5] = [
            ("apt-get", "apt-get install"),
            ("dnf", "dnf install"),
            ("zypper", "zypper install"),
            ("pacman", "pacman -S"),
            ("yum", "yum install"),
        ];
        match COMMANDS.iter().find(|(tool, _)| self.tools.contains(*tool)) {
            Some((tool @ ("dnf" | "yum"), command)) => {
                format!(
                    "run `{command} {}` (on RHEL and its kin, after `{tool} install epel-release`)",
                    programs.join(" ")
                )
            }
            Some((_, command)) => format!("run `{command} {}`", programs.join(" ")),
            None => format!("put {} in /opt/bin", programs.join(" and ")),
        }
    }

    /// Those on which the host's member is set to listen.
    pub fn ports(&self, kind: &Kind) -> Vec<u16> {
        let settings = self.settings(kind);
        let listening = settings.iter().filter(|(name, _)| name.starts_with("ETCD_LISTEN_"));
        listening.flat_map(|(_, urls)| env_file::addresses(urls)).map(|(_, port)| port).collect()
    }

    /// A host whose addresses could not be listed gets the benefit of the doubt.
    pub fn can_bind(&self, address: IpAddr) -> bool {
        let own = &self.network.addresses;
        address.is_loopback()
            || address.is_unspecified()
            || own.is_empty()
            || own.iter().any(|(_, own)| *own == address)
    }

    pub fn has(&self, path: &str) -> bool {
        self.files.get(path).is_some_and(|entry| entry.kind != EntryKind::Other)
    }

    /// Whether a program is there, and may be run as root.
    pub fn may_run(&self, program: &str) -> bool {
        self.has(program) && !self.distrusted.contains(program)
    }

    /// The programs of the member's process that may be run as root, or be copied for that.
    pub fn programs_beside(&self, kind: &Kind) -> Vec<(Tool, String)> {
        let origin = self.service(kind).process.and_then(|process| process.origin);
        let mut programs = origin.map(|origin| origin.programs()).unwrap_or_default();
        programs.retain(|(_, path)| !self.distrusted.contains(path));
        programs
    }

    /// Whether a plan has put a file here whose contents are not known yet.
    pub fn is_planned(&self, path: &str) -> bool {
        self.files
            .get(path)
            .is_some_and(|entry| entry.is_plain_file() && entry.inode.is_empty() && entry.text.is_none())
    }

    pub fn text(&self, path: &str) -> Option<&str> {
        Some(self.files.get(path)?.text.as_ref()?.expose())
    }

    /// The observed entries directly inside `folder`.
    pub fn entries_in<'a>(&'a self, folder: &'a str) -> impl Iterator<Item = (&'a String, &'a Entry)> {
        self.files.iter().filter(move |(path, _)| paths::parent(path) == folder)
    }

    pub fn certificates(&self, path: &str) -> Vec<Certificate> {
        self.text(path).map(Certificate::parse_all).unwrap_or_default()
    }

    /// `None` if the file's text is not known.
    pub fn pem(&self, path: &str) -> Option<Pem> {
        self.text(path).map(Pem::as_etcd_reads)
    }

    pub fn key(&self, path: &str) -> Option<Key> {
        Key::parse(self.text(path)?)
    }

    pub fn credential(&self, pair: &Pair) -> Option<Credential> {
        Credential::parse(self.text(&pair.certificate)?, self.text(&pair.key)?)
    }

    pub fn service(&self, kind: &Kind) -> Service {
        self.services.get(kind.name).cloned().unwrap_or_default()
    }

    pub fn pod(&self, kind: &Kind) -> Option<Arc<StaticPod>> {
        self.services.get(kind.name)?.pod.clone()
    }

    pub fn runtime(&self, kind: &Kind) -> Arc<dyn Runtime> {
        match self.pod(kind) {
            Some(pod) => pod,
            None => Arc::new(self.systemd(kind)),
        }
    }

    pub fn systemd(&self, kind: &Kind) -> Systemd {
        Systemd::after(kind, self.services.get(kind.name).and_then(|service| service.former.clone()))
    }

    /// Whether a unit that etcdform wrote, or a manifest that it may change, is in place.
    pub fn has_own_definition(&self, kind: &Kind) -> bool {
        self.pod(kind).is_some() || self.definition(kind).release.is_some()
    }

    /// Whether a unit that something else wrote runs the member, or would.
    pub fn has_foreign_unit(&self, kind: &Kind) -> bool {
        let service = self.service(kind);
        let is_defined = service.user.is_some() || self.has(&self.runtime(kind).main_path());
        is_defined && !self.has_own_definition(kind)
            || service.former.is_some() && self.other_supervisor(kind).is_some()
    }

    /// The manifest that the member would start with next.
    pub fn next_manifest(&self, kind: &Kind) -> Option<Manifest> {
        Manifest::parse(self.text(&paths::static_pod_manifest(kind))?)
    }

    /// What the member would start with next.
    pub fn definition(&self, kind: &Kind) -> Definition {
        self.runtime(kind).definition(self)
    }

    /// The settings that the member runs with, or else would start with.
    pub fn settings(&self, kind: &Kind) -> Environment {
        let running = self.services.get(kind.name).and_then(|service| service.process.as_ref());
        running.map_or_else(|| self.definition(kind).settings, |process| process.settings.clone())
    }

    /// Whether the member's runtime has any of its files here.
    pub fn defines(&self, kind: &Kind) -> bool {
        self.runtime(kind).paths().iter().any(|path| self.has(path))
    }

    /// Whether the cluster has a unit, settings or data here.
    pub fn hosts(&self, kind: &Kind) -> bool {
        self.defines(kind) || self.service(kind).data != Data::None
    }

    /// What runs the member, or would start it again, if etcdform cannot stop and start it through that.
    pub fn other_supervisor(&self, kind: &Kind) -> Option<Supervisor> {
        let running = self.service(kind).process.map(|process| process.supervisor);
        let dormant = || {
            let service = self.service(kind);
            let would_start = service.crashing || service.former.is_some_and(|former| former.was_enabled);
            let unit =
                self.systemd(kind).other_unit().filter(|_| would_start && !self.has_own_definition(kind)).cloned();
            let has_manifest = self.has(&paths::static_pod_manifest(kind)) && !self.defines(kind);
            unit.map(Supervisor::OtherUnit).or(has_manifest.then_some(Supervisor::StaticPod))
        };
        running.or_else(dormant).filter(|supervisor| *supervisor != Supervisor::Runtime)
    }

    /// The endpoints that `kube-apiserver.yaml` lists for a cluster, where there is one.
    pub fn api_server_endpoints(&self, kind: &Kind) -> Option<Vec<String>> {
        let lines = self.text(API_SERVER_MANIFEST)?.lines().filter(|line| !line.trim_start().starts_with('#'));
        let flag = format!("--{}=", endpoints::flag(kind));
        // Of a flag that is given twice, the API server takes the endpoints of both.
        let values = lines.filter_map(|line| line.split_once(&flag)?.1.split(['"', '\'', ' ']).next());
        Some(values.flat_map(|value| endpoints::read(kind, value)).collect())
    }
}
