//! Who runs a member, and so what etcdform may do to it.

use super::placement::is_kubeadms;
use super::slips::manifest_slip;
use super::{ClusterState, Disk, Lifecycle, MemberState};
use crate::diagnostic::finding::{Code, Remedy};
use crate::digest;
use crate::etcd::Url;
use crate::etcd::settings::LISTEN_PEER_URLS;
use crate::host::paths;
use crate::kubernetes::distribution::Embedded;
use crate::observe::{HostFacts, Process, Supervisor};
use crate::refusal::{Reason, Refusal};
use crate::spec::{Deployment, Host, Kind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Management {
    /// etcdform's unit runs it, or will.
    Own,
    /// Another tool's unit runs it, until `apply` takes that over.
    Adoptable,
    /// It is kubeadm's static pod, whose manifest is changed no more than the inventory asks.
    Kubeadm(Pod),
    /// It can be looked at, backed up and defragmented, but not changed.
    LookOnly(Refusal),
    /// k3s, RKE2 or k0s runs it. It is looked at in the same way, and the rest is left to their commands.
    Distribution(Embedded),
    /// Its host belongs to another installation or cluster.
    Foreign,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pod {
    Defined,
    /// Only kubeadm can write its manifest.
    Missing,
}

/// What is known of one member before it is matched with the cluster.
pub(super) struct Sighted<'a> {
    pub kind: &'a Kind,
    pub host: &'a Host,
    pub facts: Option<&'a HostFacts>,
    pub disk: Disk,
    pub deployment: Option<Deployment>,
    pub is_version_known: bool,
}

impl Sighted<'_> {
    pub fn management(&self) -> Management {
        if let Some(embedded) = self.facts.and_then(|facts| facts.embedded(self.kind)) {
            return Management::Distribution(embedded.clone());
        }
        let with_data = if self.disk == Disk::Current { self.facts } else { None };
        if let Some(refusal) = with_data.and_then(|facts| self.why_look_only(facts)) {
            return Management::LookOnly(refusal);
        }
        if is_kubeadms(self.host) {
            let is_missing = self.facts.is_some_and(|facts| facts.pod(self.kind).is_none());
            return Management::Kubeadm(if is_missing { Pod::Missing } else { Pod::Defined });
        }
        match with_data {
            Some(facts) if facts.has_foreign_unit(self.kind) => Management::Adoptable,
            _ => Management::Own,
        }
    }

    fn why_look_only(&self, facts: &HostFacts) -> Option<Refusal> {
        let (kind, host, service) = (self.kind, &self.host.name, facts.service(self.kind));
        if facts.has_foreign_unit(kind) && !self.is_version_known {
            let message = format!("{} on {host} is stopped, and which version wrote its data is not known", kind.name);
            return Some(Reason::Mismatch.refuse(message).hint("start it with its own unit, or set etcd_version"));
        }
        let leaves_docker = self.deployment == Some(Deployment::Host);
        let can_adopt = service.former.is_some_and(|former| former.container.is_none() || leaves_docker);
        if can_adopt || service.process.is_none() || facts.has_own_definition(kind) {
            return None;
        }
        run_by_something_else(host, facts, kind)
    }
}

impl MemberState {
    pub fn is_adoptable(&self) -> bool {
        self.management == Management::Adoptable
    }

    /// Whether another tool still runs it, so that a command which only looks must leave no file on its host.
    pub fn is_unadopted(&self) -> bool {
        matches!(self.management, Management::Adoptable | Management::LookOnly(_) | Management::Distribution(_))
    }

    pub fn is_foreign(&self) -> bool {
        self.management == Management::Foreign
    }

    pub fn is_kubeadms(&self) -> bool {
        matches!(self.management, Management::Kubeadm(_))
    }

    pub fn lacks_manifest(&self) -> bool {
        self.management == Management::Kubeadm(Pod::Missing)
    }

    /// Whether etcdform writes its unit, and so chooses its user and who owns its folders.
    pub fn gets_own_unit(&self) -> bool {
        !self.is_kubeadms()
    }

    pub fn why_look_only(&self) -> Option<&Refusal> {
        if let Management::LookOnly(refusal) = &self.management { Some(refusal) } else { None }
    }

    pub fn embedded(&self) -> Option<&Embedded> {
        if let Management::Distribution(embedded) = &self.management { Some(embedded) } else { None }
    }

    /// As a start with etcdform's own files leaves it.
    pub fn become_adopted(&mut self) {
        if self.is_adoptable() {
            self.management = Management::Own;
        }
    }

    /// As the deletion of its files leaves it.
    pub fn become_undefined(&mut self) {
        self.held = false;
        if let Management::Kubeadm(pod) = &mut self.management {
            *pod = Pod::Missing;
        }
    }

    /// What a person does with its host, once it has been removed but is still in the inventory.
    pub fn way_out_of_inventory(&self) -> &'static str {
        if self.is_kubeadms() {
            return "run `kubeadm reset` there and `kubectl delete node`; then take it out, or have kubeadm join it again";
        }
        "take it out, or the next `etcdform apply` joins it again"
    }
}

impl ClusterState {
    pub fn embedded(&self) -> Option<&Embedded> {
        self.members.iter().find_map(MemberState::embedded)
    }

    pub(super) fn has_kubeadms_members(&self) -> bool {
        self.members.iter().any(MemberState::is_kubeadms)
    }

    /// Refuses to set up a cluster that only kubeadm can bootstrap.
    pub fn require_may_bootstrap(&self) -> Result<(), Refusal> {
        let Kind { name, variable_prefix, api_resource, .. } = self.kind;
        if !self.has_kubeadms_members() || !matches!(self.lifecycle, Lifecycle::Bootstrapping(_)) {
            return Ok(());
        }
        if api_resource.is_some() {
            return Err(Reason::Usage
                .refuse(format!("kubeadm runs these hosts' etcd, and it runs no {name}"))
                .hint(format!("set {variable_prefix}cluster_enabled: false")));
        }
        Err(Reason::KubeadmsJob
            .refuse(format!("bootstrapping {name} is kubeadm's job on these hosts"))
            .detail("to bring back a cluster that was lost, run `etcdform restore` instead")
            .hint("run `kubeadm init` on the first host, and `kubeadm join --control-plane` on the others"))
    }

    pub fn require_may_reset(&self) -> Result<(), Refusal> {
        if !self.has_kubeadms_members() {
            return Ok(());
        }
        Err(Reason::KubeadmsJob
            .refuse("taking these members off their hosts is kubeadm's job")
            .detail("that deletes the data, so first run `etcdform backup create --out FILE`")
            .hint("run `kubeadm reset` on each host"))
    }

    pub fn require_may_change_schemes(&self) -> Result<(), Refusal> {
        if !self.has_kubeadms_members() {
            return Ok(());
        }
        let name = self.kind.name;
        Err(Reason::Mismatch
            .refuse(format!(
                "the URLs of {name} are kubeadm's, so etcd_peer_tls and etcd_client_tls cannot change them"
            ))
            .hint("leave those variables out"))
    }
}

impl HostFacts {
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

    /// Whether the member's settings let other hosts reach it, as a package's own defaults do not.
    pub fn is_set_up_for_peers(&self, kind: &Kind) -> bool {
        let urls = self.settings(kind).remove(LISTEN_PEER_URLS).unwrap_or_default();
        Url::list(&urls).iter().any(|url| !url.is_loopback())
    }

    /// Whether another tool's unit runs the member, or would, and etcdform can stop that for good.
    pub fn has_retirable_unit(&self, kind: &Kind) -> bool {
        self.embedded(kind).is_none() && self.service(kind).former.is_some_and(|former| former.container.is_none())
    }

    /// What runs the member, or would start it again, if etcdform cannot stop and start it through that.
    pub fn other_supervisor(&self, kind: &Kind) -> Option<Supervisor> {
        let running = self.service(kind).process.map(|process| process.supervisor);
        let dormant = || {
            let service = self.service(kind);
            let would_start = service.crashing || service.former.is_some_and(|former| former.was_enabled);
            if would_start
                && !self.has_own_definition(kind)
                && let Some(unit) = self.systemd(kind).other_unit()
            {
                return Some(Supervisor::OtherUnit(unit.clone()));
            }
            let has_manifest = self.has(&paths::static_pod_manifest(kind)) && !self.defines(kind);
            has_manifest.then_some(Supervisor::StaticPod)
        };
        running.or_else(dormant).filter(|supervisor| *supervisor != Supervisor::Runtime)
    }
}

/// Why etcdform must neither stop this host's member nor touch its data, if something else is in charge of it.
pub fn run_by_something_else(host: &str, facts: &HostFacts, kind: &Kind) -> Option<Refusal> {
    let supervisor = facts.other_supervisor(kind)?;
    if let Some(slip) = manifest_slip(host, facts, kind) {
        return Some(Reason::Mismatch.because(slip));
    }
    let sign = match facts.service(kind).process {
        Some(Process { container: Some(id), .. }) => format!("it is Docker's container {}", digest::short(&id, 12)),
        Some(process) => format!("it is process {}", process.pid),
        None if supervisor == Supervisor::StaticPod => format!("{} defines it", paths::static_pod_manifest(kind)),
        None => "that unit is enabled, or keeps starting".to_owned(),
    };
    let message = format!("{} on {host} is run by {supervisor}, not by etcdform", kind.name);
    let finding = match facts.service(kind).former {
        Some(former) if former.container.is_some() => Code::OtherSupervisor.for_person(
            format!("{} on {host} is run by Docker, not by etcdform", kind.name),
            "set etcd_deployment_type: host, and `etcdform apply` turns its container into a systemd unit",
        ),
        Some(_) => Code::OtherSupervisor.finding(message, Remedy::apply()).hint("`etcdform apply` adopts it"),
        None if facts.has_own_definition(kind) => Code::OtherSupervisor.for_person(
            message,
            "check that the inventory names the right hosts; if so, first stop it with the tool that runs it",
        ),
        None if matches!(supervisor, Supervisor::OtherUnit(_)) && facts.has_foreign_unit(kind) => {
            let task = format!("to have it adopted, first remove or rename {}", facts.runtime(kind).service());
            Code::OtherSupervisor.for_person(message, task).detail("another unit has the name that etcdform would use")
        }
        None => Code::OtherSupervisor.for_person(
            message,
            "change it with the tool that runs it; or have a systemd unit of its own start etcd itself, which `etcdform apply` adopts",
        ),
    };
    Some(Reason::Mismatch.because(finding.detail(sign)))
}
