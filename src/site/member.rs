//! One member of one cluster: what it should be, and what it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Addresses, Admission, Management, TlsStage};
use crate::diagnostic::finding::{Code, Finding};
use crate::env_file;
use crate::env_file::Environment;
use crate::etcd::last_words::LastWords;
use crate::etcd::{Id, Peer, Url, settings, version_flags};
use crate::host::paths::{self, Storage};
use crate::observe::{Address, EntryKind, HostFacts};
use crate::refusal::{Reason, Refusal};
use crate::runtime::Runtime;
use crate::spec::{Host, Kind, Member, https_url};
use crate::version::Version;

#[derive(Clone, Debug)]
pub struct MemberState {
    pub kind: &'static Kind,
    pub runtime: Arc<dyn Runtime>,
    pub host: Host,
    pub spec: Member,
    pub name: String,
    pub addresses: Addresses,
    /// What it is to run with now, which during a move to TLS is the next step.
    pub tls: TlsStage,
    /// What it runs with, or would start with. `None` without data.
    pub running_tls: Option<TlsStage>,
    pub admission: Admission,
    pub user: String,
    /// What it runs, or will be given.
    pub version: Version,
    /// Settings beyond the inventory's that it must keep.
    pub carried: BTreeMap<String, String>,
    /// The quota that it runs with, or would start with. `None` without data.
    pub quota: Option<u64>,
    pub id: Option<Id>,
    /// Its entry in the member list.
    pub peer: Option<Peer>,
    /// While the member list is unknown, every member is taken to vote.
    pub votes: bool,
    pub disk: Disk,
    pub liveness: Liveness,
    /// Stopped with `member stop`.
    pub held: bool,
    pub management: Management,
    /// Those in the settings that it runs with, or would start with.
    pub stated_peer_urls: Vec<Url>,
    /// Set while an upgrade cleans its log of v2 requests.
    pub cleaning_snapshot_count: Option<u64>,
    /// What it said as it died, if it keeps dying.
    pub last_words: Option<LastWords>,
    /// The cluster knows it by an address that neither its host nor the inventory has any more.
    pub has_left_address: bool,
    /// Why nothing can be planned for it.
    pub problem: Option<Refusal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disk {
    /// The host did not answer.
    Unknown,
    Blank,
    /// The data of a member of this cluster.
    Current,
    /// The data of a cluster that was replaced, or of a member that was removed.
    Superseded,
    /// Any other data.
    Foreign,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Serving,
    /// It runs or may run, and did not serve when it was asked.
    Silent,
    /// Its unit has no process.
    Down,
    /// etcdform was not let in to look: the host refused the login, or etcd the user. It may well serve.
    Unknown,
}

impl Liveness {
    /// Neither seen to serve nor known to be down.
    pub fn is_in_doubt(self) -> bool {
        matches!(self, Self::Silent | Self::Unknown)
    }
}

impl MemberState {
    pub fn is_learner(&self) -> bool {
        self.peer.as_ref().is_some_and(|peer| peer.is_learner)
    }

    /// A voter with its data, which only a guarded restart may touch.
    pub fn is_established(&self) -> bool {
        self.disk == Disk::Current && !self.is_learner()
    }

    pub fn needs_joining(&self) -> bool {
        matches!(self.disk, Disk::Blank | Disk::Superseded) || self.disk == Disk::Current && self.is_learner()
    }

    /// Whether the inventory gives its address, so that it is known even while the host does not answer.
    pub fn is_placed(&self) -> bool {
        self.spec.listen.is_some() || self.spec.advertise.is_some() || self.spec.peer_url.is_some()
    }

    /// The URL that the cluster knows it by, if the inventory has moved it.
    pub fn old_peer_url(&self) -> Option<String> {
        self.peer.as_ref().filter(|peer| !peer.has_url(&self.addresses.peer_url))?.peer_urls.first().cloned()
    }

    /// The URL that the cluster knows it by, if its own settings give others. Loopback there is only etcd's default.
    pub fn unstated_peer_url(&self) -> Option<Url> {
        let listed: Vec<Url> =
            self.peer.iter().flat_map(|peer| &peer.peer_urls).filter_map(|url| Url::parse(url)).collect();
        let is_stated = |url: &Url| self.stated_peer_urls.iter().any(|stated| stated.address() == url.address());
        if self.stated_peer_urls.iter().all(Url::is_loopback) || listed.iter().any(is_stated) {
            return None;
        }
        listed.into_iter().next()
    }

    /// Whether that URL cannot lead to it, while its settings have the right one. A restore by hand leaves it so.
    pub fn is_misaddressed(&self) -> bool {
        let wanted = env_file::address(&self.addresses.peer_url);
        self.stated_peer_urls.iter().any(|stated| Some(stated.address()) == wanted)
            && self.unstated_peer_url().is_some_and(|listed| {
                listed.is_loopback()
                    || self.has_left_address
                    || listed.port != self.addresses.peer_port
                        && self.stated_peer_urls.iter().all(|stated| stated.port != listed.port)
            })
    }

    pub fn metrics_urls(&self) -> Vec<String> {
        let settings = &self.spec.settings;
        let plain = |(host, port): Address| https_url(&host, port).replacen("https", "http", 1);
        match settings.metrics_port {
            Some(port) if settings.listen_metrics_urls.is_empty() => {
                self.addresses.listeners(port).into_iter().map(plain).collect()
            }
            _ => settings.listen_metrics_urls.clone(),
        }
    }

    /// The settings that the inventory itself gives it.
    pub fn named_settings(&self) -> Environment {
        let metrics = Some(self.metrics_urls().join(",")).filter(|urls| !urls.is_empty());
        let derived = version_flags::tracing(&self.name, &self.spec.settings).into_iter();
        let derived = derived.chain(metrics.map(|urls| ("LISTEN_METRICS_URLS", urls)));
        derived.map(|(bare, value)| (format!("ETCD_{bare}"), value)).chain(self.spec.settings.named.clone()).collect()
    }

    pub fn is_unmounted(&self) -> bool {
        let diagnosis = self.problem.as_ref().and_then(|problem| problem.diagnostic.diagnosis.as_ref());
        diagnosis.is_some_and(|diagnosis| diagnosis.code == Code::NotMounted)
    }

    /// The systemd unit that runs it now.
    pub fn unit(&self) -> String {
        self.spec.other_unit.clone().filter(|_| self.is_unadopted()).unwrap_or_else(|| self.runtime.unit())
    }

    /// For a person. systemd refuses a plain start of a unit that has failed too often.
    pub fn start_command(&self) -> String {
        format!("`systemctl reset-failed {0}; systemctl restart {0}`", self.unit())
    }

    pub fn storage(&self) -> Storage {
        Storage::of(&self.spec)
    }

    /// As a bootstrap or a join leaves it.
    pub fn become_voter(&mut self) {
        (self.disk, self.liveness, self.votes, self.peer) = (Disk::Current, Liveness::Serving, true, None);
        (self.last_words, self.has_left_address, self.running_tls) = (None, false, Some(self.tls));
    }

    /// As its removal leaves it.
    pub fn become_outsider(&mut self) {
        (self.liveness, self.votes, self.peer, self.id, self.problem) = (Liveness::Down, false, None, None, None);
        self.last_words = None;
        if matches!(self.disk, Disk::Current | Disk::Foreign) {
            self.disk = Disk::Superseded;
        }
    }
}

/// A member of the cluster that the inventory does not list.
#[derive(Clone, Debug)]
pub struct UnlistedMember {
    pub peer: Peer,
    /// Where it runs, if that is known.
    pub host: Option<String>,
    pub answers: bool,
    pub serving: bool,
    /// A host or another member has the same name as this member.
    pub(super) has_namesake: bool,
}

impl UnlistedMember {
    /// Never the name of a host on which it does not run.
    pub fn label(&self) -> String {
        match &self.host {
            Some(host) => host.clone(),
            None if self.has_namesake => self.peer.peer_urls.join(","),
            None => self.peer.label(),
        }
    }
}

/// A folder whose disk is not mounted looks blank, or shows whatever was there before the disk.
pub(super) fn unmounted(member: &MemberState, facts: &HostFacts) -> Option<Refusal> {
    let (host, cluster, storage) = (&member.host.name, member.kind.name, member.storage());
    // Data may be moved on purpose while a member is held.
    if member.disk == Disk::Current && (member.liveness != Liveness::Down || member.held) {
        return None;
    }
    let record = facts.record.as_ref().and_then(|record| record.clusters.get(cluster));
    let (folder, point) = storage.folders().find_map(|folder| {
        let dangling = facts.files.get(folder).filter(|entry| entry.kind == EntryKind::Other);
        let missing = facts.mounts.missing(folder, record.and_then(|record| record.mounts.get(folder)));
        Some((folder, missing.or(dangling.and_then(|entry| entry.link.as_ref()))?))
    })?;
    let finding = Code::NotMounted
        .for_person(
            format!("the disk for {folder} on {host} is not mounted"),
            format!("mount the disk at {point} on {host}"),
        )
        .detail(format!(
            "if it is gone for good, `etcdform member replace {host}` joins the host on the disk that is there"
        ));
    let moved = format!("if the data was moved on purpose, start {} there by hand", member.runtime.service());
    Some(Reason::UnfitHost.because(finding.details((member.disk == Disk::Current).then_some(moved))))
}

/// The danger that Debian's package of etcd is to a member which it does not run.
pub fn packaged(member: &MemberState, facts: &HostFacts) -> Option<Finding> {
    let script = paths::PACKAGE_SCRIPTS.into_iter().find(|path| facts.has(path))?;
    let (host, stem) = (&member.host.name, script.trim_end_matches(".postrm"));
    let package = paths::file_name(stem);
    let task = match member.disk == Disk::Current && !member.is_unadopted() || facts.has_own_definition(member.kind) {
        true => format!("on {host}, run `rm -f {stem}.prerm {script}`, and only then `dpkg --purge {package}`"),
        false => format!(
            "to adopt its cluster, first run `systemctl start etcd` on {host}; if its data is not needed, run `dpkg --purge {package}` there"
        ),
    };
    let finding = Code::DistributionPackage.for_person(format!("{host} has the package {package} installed"), task);
    Some(finding.detail("purging it stops etcd.service, and deletes the user etcd and all of /var/lib/etcd"))
}

/// A mask hides the unit's settings, and so where its data is.
pub fn masked(member: &MemberState, facts: &HostFacts) -> Option<Refusal> {
    let (host, kind, service) = (&member.host.name, member.kind, facts.service(member.kind));
    let is_known = facts.has_own_definition(kind) || facts.setup(kind).is_some() || member.is_kubeadms();
    let unit = service.masked.filter(|_| service.process.is_none() && !is_known)?;
    let finding = Code::MemberStopped.for_person(
        format!("{unit} on {host} is masked, so its settings cannot be read, nor its data be found"),
        format!("run `systemctl unmask {unit}` there"),
    );
    Some(Reason::Mismatch.because(finding))
}

/// A stopped member of another tool's, whose unit does not show its settings. Guessing would change them unseen.
pub fn stopped_unread(member: &MemberState, facts: &HostFacts) -> Option<Refusal> {
    let (host, kind, service) = (&member.host.name, member.kind, facts.service(member.kind));
    // With every member stopped, nothing else shows that another tool built the cluster.
    let is_anothers = member.spec.adopted.is_some() || facts.record.is_none() && member.disk == Disk::Current;
    let known = facts.settings(kind);
    let is_unfilled = |(name, value): (&String, &String)| {
        (settings::is_path(name) || name == "ETCD_NAME") && crate::runtime::systemd::start::has_specifier(value)
    };
    let is_unread = is_anothers
        && member.embedded().is_none()
        && service.process.is_none()
        && facts.has_foreign_unit(kind)
        && (!known.contains_key(settings::LISTEN_PEER_URLS) || known.iter().any(is_unfilled))
        && (member.disk == Disk::Current
            || member.disk == Disk::Blank && (service.enabled || service.former.is_some()));
    let unit = service.former.map_or_else(|| member.runtime.service(), |former| former.unit);
    let finding = Code::MemberStopped.for_person(
        format!("{} on {host} is stopped, and its settings can be read only while it runs", kind.name),
        format!(
            "run `systemctl start {unit}` there; if it cannot run, `systemctl disable --now {unit}` and then `etcdform member replace {host}`"
        ),
    );
    is_unread.then(|| Reason::Mismatch.because(finding))
}
