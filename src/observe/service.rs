//! What a host has of the clusters' members: all about them on a member's host, and only a trace on a client host.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{HostFacts, Process, Setup, StoredMembers, Swap};
use crate::env_file::{self, Environment};
use crate::etcd::complaint::Complaint;
use crate::etcd::last_words::LastWords;
use crate::host::{paths, wal};
use crate::kubernetes::Manifest;
use crate::kubernetes::distribution::Embedded;
use crate::runtime::static_pod::StaticPod;
use crate::runtime::systemd::job::Purpose;
use crate::runtime::systemd::{Former, Systemd};
use crate::runtime::{Definition, Runtime, Tool};
use crate::spec::Kind;

#[derive(Clone, Debug)]
pub enum HostRole {
    Member(MemberHost),
    Client(ClientHost),
}

impl Default for HostRole {
    fn default() -> Self {
        Self::Member(MemberHost::default())
    }
}

/// A host that the inventory, the members or a person name as having a member.
#[derive(Clone, Debug, Default)]
pub struct MemberHost {
    /// By cluster name.
    pub services: BTreeMap<&'static str, Service>,
    /// Attested processes that run a member in another place than any cluster's.
    pub strays: Vec<Process>,
    pub strangers: Vec<Stranger>,
    /// Wherever they keep their data.
    pub setups: Vec<Setup>,
}

/// Any Kubernetes worker. Nothing that it says can make it a member's host.
#[derive(Clone, Debug, Default)]
pub struct ClientHost {
    /// By cluster name.
    pub(super) traces: BTreeMap<&'static str, Trace>,
}

/// A sign that a host has some cluster's member. It can stop a step or raise a warning, and nothing else.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trace {
    pub data: Data,
    pub runs: bool,
}

/// A process that looks like etcd, but that root did not arrange to run.
#[derive(Clone, Debug)]
pub struct Stranger {
    pub pid: u32,
    pub uid: Option<u32>,
    /// Those on which it claims to serve clients.
    pub ports: Vec<u16>,
}

/// One cluster's unit and data on a host.
#[derive(Clone, Debug, Default)]
pub struct Service {
    /// Set where the member is a static pod, and not a unit.
    pub pod: Option<Arc<StaticPod>>,
    /// Set where the member can be adopted from a unit of another name, or from Docker.
    pub former: Option<Former>,
    /// Set where it is a distribution's, or another tool's and down.
    pub setup: Option<Arc<Setup>>,
    /// The file of the unit that runs it, and then that unit's drop-ins.
    pub unit_files: Vec<String>,
    pub enabled: bool,
    /// Its unit, if that is masked.
    pub masked: Option<String>,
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
    /// Read only while a restore or a recovery is unfinished, and `None` if that fails.
    pub swap: Option<Swap>,
    /// What it said as it died, if it keeps dying.
    pub last_words: Option<LastWords>,
    /// What else its log says, if it does not serve.
    pub complaint: Option<Complaint>,
    /// Why the kubelet that should run it has ended.
    pub kubelets_last_words: Option<String>,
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

impl HostFacts {
    pub fn member_host(&self) -> Option<&MemberHost> {
        if let HostRole::Member(host) = &self.role { Some(host) } else { None }
    }

    pub fn member_host_mut(&mut self) -> Option<&mut MemberHost> {
        if let HostRole::Member(host) = &mut self.role { Some(host) } else { None }
    }

    /// By cluster name. A client host has none.
    pub fn services(&self) -> &BTreeMap<&'static str, Service> {
        static NONE: BTreeMap<&str, Service> = BTreeMap::new();
        self.member_host().map_or(&NONE, |host| &host.services)
    }

    pub fn update_service(&mut self, kind: &'static Kind, update: impl FnOnce(&mut Service)) {
        if let Some(host) = self.member_host_mut() {
            update(host.services.entry(kind.name).or_default());
        }
    }

    pub fn trace(&self, kind: &Kind) -> Trace {
        let of_service = |service: &Service| Trace { data: service.data, runs: service.process.is_some() };
        let trace = match &self.role {
            HostRole::Member(host) => host.services.get(kind.name).map(of_service),
            HostRole::Client(host) => host.traces.get(kind.name).copied(),
        };
        trace.unwrap_or_default()
    }

    pub fn service(&self, kind: &Kind) -> Service {
        self.services().get(kind.name).cloned().unwrap_or_default()
    }

    pub fn pod(&self, kind: &Kind) -> Option<Arc<StaticPod>> {
        self.services().get(kind.name)?.pod.clone()
    }

    pub fn runtime(&self, kind: &Kind) -> Arc<dyn Runtime> {
        match self.pod(kind) {
            Some(pod) => pod,
            None => Arc::new(self.systemd(kind)),
        }
    }

    pub fn systemd(&self, kind: &Kind) -> Systemd {
        Systemd::after(kind, self.services().get(kind.name).and_then(|service| service.former.clone()))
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
        let running = self.services().get(kind.name).and_then(|service| service.process.as_ref());
        let known = running.map(|process| &process.settings).or_else(|| Some(&self.setup(kind)?.settings));
        known.cloned().unwrap_or_else(|| self.definition(kind).settings)
    }

    /// It no longer counts once etcdform's own unit is in place.
    pub fn setup(&self, kind: &Kind) -> Option<&Setup> {
        self.services().get(kind.name)?.setup.as_deref().filter(|_| self.definition(kind).release.is_none())
    }

    pub fn embedded(&self, kind: &Kind) -> Option<&Embedded> {
        self.setup(kind)?.embedded.as_ref()
    }

    /// Whether the member's runtime has any of its files here.
    pub fn defines(&self, kind: &Kind) -> bool {
        self.runtime(kind).paths().iter().any(|path| self.has(path))
    }

    /// Whether the cluster has a unit, settings or data here.
    pub fn hosts(&self, kind: &Kind) -> bool {
        self.defines(kind) || self.trace(kind).data != Data::None
    }

    /// Those on which the host's member is set to listen.
    pub fn ports(&self, kind: &Kind) -> Vec<u16> {
        let settings = self.settings(kind);
        let listening = settings.iter().filter(|(name, _)| name.starts_with("ETCD_LISTEN_"));
        listening.flat_map(|(_, urls)| env_file::addresses(urls)).map(|(_, port)| port).collect()
    }

    pub fn program_beside(&self, kind: &Kind, tool: Tool) -> Option<String> {
        self.programs_beside(kind).into_iter().find(|(found, _)| *found == tool).map(|(_, path)| path)
    }

    /// The programs of the member's process, or of its stopped unit, that may be run as root, or be copied for that.
    pub fn programs_beside(&self, kind: &Kind) -> Vec<(Tool, String)> {
        let origin = self.service(kind).process.and_then(|process| process.origin);
        let of_setup = || self.setup(kind).map(|setup| setup.programs.clone());
        let mut programs = origin.map(|origin| origin.programs()).or_else(of_setup).unwrap_or_default();
        programs.retain(|(_, path)| !self.distrusted.contains(path));
        programs
    }
}
