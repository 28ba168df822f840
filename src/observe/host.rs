//! The facts of one host.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::{HostRole, Mounts};
use crate::diagnostic::finding::{Code, Finding};
use crate::env_file::Environment;
use crate::host::edit::Permissions;
use crate::host::paths::{self, Pair};
use crate::host::record::Record;
use crate::kubernetes::{API_SERVER_MANIFEST, endpoints};
use crate::pki::revocation::{self, Serials};
use crate::pki::{Certificate, Credential, Key, Pem};
use crate::runtime::HostFiles;
use crate::secret::Secret;
use crate::spec::{Kind, Layout, Network};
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
    /// The folders, at or above that of the backups, that do not answer. Nothing in them was read.
    pub hung: BTreeSet<String>,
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
    pub role: HostRole,
    /// The version of `bin_dir/etcd` where that is a file, as Kubespray installs it.
    pub loose_version: Option<Version>,
    /// etcd's programs that a user other than root could have written.
    pub distrusted: BTreeSet<String>,
    /// Enabled units that start etcd. Read only on a member's host where none runs.
    pub stopped_units: BTreeSet<String>,
    /// The `unless` commands of a site's tasks that succeeded.
    pub passed_checks: BTreeSet<String>,
}

/// Much of it may be secret.
impl std::fmt::Debug for HostFacts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HostFacts").field("role", &self.role).finish_non_exhaustive()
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

    /// `None` if it is missing or damaged.
    pub fn revocation_list(&self, layout: &Layout) -> Option<Serials> {
        revocation::decode(&STANDARD.decode(self.text(&layout.revocation_list())?).ok()?)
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

    /// The endpoints that `kube-apiserver.yaml` lists for a cluster, where there is one.
    pub fn api_server_endpoints(&self, kind: &Kind) -> Option<Vec<String>> {
        let lines = self.text(API_SERVER_MANIFEST)?.lines().filter(|line| !line.trim_start().starts_with('#'));
        let flag = format!("--{}=", endpoints::flag(kind));
        // Of a flag that is given twice, the API server takes the endpoints of both.
        let values = lines.filter_map(|line| line.split_once(&flag)?.1.split(['"', '\'', ' ']).next());
        Some(values.flat_map(|value| endpoints::read(kind, value)).collect())
    }
}
