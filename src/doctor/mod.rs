//! Checks hosts and clusters, and says what to do about each fault. It leaves nothing behind on a host.

mod disk;
mod hashes;
mod overwrite;
mod peers;

use std::collections::BTreeSet;

use indexmap::IndexSet;
use serde::Serialize;

use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::facts::{Facts, Fleet, HostFacts};
use crate::plan::{self};
use crate::spec::{Host, Spec};
use crate::state::{ClusterState, Disk, Lifecycle, MemberState, SiteState};
use crate::units::count;

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub summary: String,
    pub findings: Vec<Diagnostic>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    /// There was nothing to check it on.
    Skipped,
    Failed,
}

impl Check {
    /// `passed` is the summary if there are no findings.
    fn new(name: &'static str, passed: impl Into<String>, findings: impl IntoIterator<Item = Diagnostic>) -> Self {
        let findings: IndexSet<Diagnostic> = findings.into_iter().collect();
        let (status, summary) = match findings.len() {
            0 => (Status::Passed, passed.into()),
            number => (Status::Failed, count(number, "finding")),
        };
        Self { name, status, summary, findings: findings.into_iter().collect() }
    }

    /// A check that looked at nothing has not passed.
    fn skipped_if(self, nothing_to_check: bool, why: &str) -> Self {
        if nothing_to_check && self.status == Status::Passed {
            return Self { status: Status::Skipped, summary: why.to_owned(), ..self };
        }
        self
    }
}

/// `--cluster` and `--limit`.
pub struct Scope<'a> {
    pub cluster: Option<&'a str>,
    pub hosts: Option<BTreeSet<String>>,
}

struct Exam<'a> {
    fleet: &'a Fleet,
    spec: &'a Spec,
    facts: &'a Facts,
    site: &'a SiteState,
    clusters: Vec<&'a ClusterState>,
    scope: Scope<'a>,
}

const NO_HOST: &str = "no host could be examined";
const NO_MEMBER: &str = "no member could be examined";
const NOT_FOUNDED: &str = "no cluster has been founded yet";

pub async fn examine(fleet: &Fleet, spec: &Spec, facts: &Facts, scope: Scope<'_>) -> Vec<Check> {
    let site = SiteState::new(spec, facts, "", false);
    let wanted = |state: &&ClusterState| {
        scope.cluster.is_none_or(|name| name == state.kind.name)
            && (state.spec.managed || state.lifecycle == Lifecycle::Live)
    };
    let exam = Exam { fleet, spec, facts, site: &site, clusters: site.clusters.iter().filter(wanted).collect(), scope };

    let (peers, fsync) = tokio::join!(peers::check(&exam), disk::latency(&exam));
    let mut checks =
        vec![exam.login(), exam.system(), exam.clock(), exam.addresses(), peers, disk::space(&exam), fsync];
    checks.extend([exam.unlisted(), hashes::check(&exam).await, exam.zones(), overwrite::check(&exam), exam.health()]);
    for finding in checks.iter_mut().flat_map(|check| &mut check.findings) {
        finding.hint.get_or_insert_with(|| "correct this, then run `etcdform doctor` again".to_owned());
    }
    checks
}

impl<'a> Exam<'a> {
    fn covers(&self, host: &str) -> bool {
        self.scope.hosts.as_ref().is_none_or(|hosts| hosts.contains(host))
    }

    /// The hosts within the limit that answered.
    fn hosts(&self) -> Vec<(&'a Host, &'a HostFacts)> {
        let covered = self.spec.hosts.iter().filter(|host| self.covers(&host.name));
        covered.filter_map(|host| Some((host, self.facts.hosts.get(&host.name)?))).collect()
    }

    /// The members on those hosts.
    fn members(&self) -> Vec<(&'a ClusterState, &'a MemberState, &'a HostFacts)> {
        let mut members = Vec::new();
        for (host, facts) in self.hosts() {
            members.extend(self.clusters.iter().filter_map(|state| Some((*state, state.member(&host.name)?, facts))));
        }
        members
    }

    fn login(&self) -> Check {
        let silent = self.facts.unknown.iter().filter(|(host, _)| self.covers(host));
        let findings = silent.map(|(host, problem)| diagnose::unreachable(host, problem));
        Check::new(
            "login",
            format!("SSH, and sudo where needed, work on {}", count(self.hosts().len(), "host")),
            findings,
        )
    }

    fn system(&self) -> Check {
        let (hosts, runs_etcd) = (self.hosts(), !self.clusters.is_empty());
        let faults = hosts.iter().flat_map(|(host, facts)| plan::host_faults(host, facts, host.is_member && runs_etcd));
        Check::new("system", "commands run as root; members have systemd and a supported processor", faults)
            .skipped_if(hosts.is_empty(), NO_HOST)
    }

    fn clock(&self) -> Check {
        let hosts = self.hosts();
        let skews = hosts.iter().filter_map(|(host, facts)| diagnose::clock_skew(&host.name, facts));
        Check::new("clock", "the clocks agree with this workstation's", skews).skipped_if(hosts.is_empty(), NO_HOST)
    }

    fn addresses(&self) -> Check {
        let members = self.members();
        let faults = members.iter().flat_map(|(state, member, facts)| plan::member_faults(state, member, facts));
        Check::new("addresses", "each member has its address, its ports and room to start", faults)
            .skipped_if(members.is_empty(), NO_MEMBER)
    }

    fn unlisted(&self) -> Check {
        let unlisted_members = self.clusters.iter().flat_map(|state| diagnose::unlisted_members(state));
        Check::new("members", "every member is in the inventory", unlisted_members)
            .skipped_if(!self.clusters.iter().any(|state| state.has_member_list), "no cluster gave its member list")
    }

    fn zones(&self) -> Check {
        let is_labelled = |state: &&ClusterState| {
            state.members.len() > 1 && state.members.iter().all(|member| member.host.labels.contains_key("zone"))
        };
        let risks = self.clusters.iter().flat_map(|state| diagnose::zone_risks(state));
        Check::new("zones", "a quorum outlives any one zone", risks).skipped_if(
            !self.clusters.iter().any(is_labelled),
            "needs several members, each with a zone in etcd_labels",
        )
    }

    /// What `status` would report, apart from what has a check of its own. Blank hosts are no fault.
    fn health(&self) -> Check {
        let is_blank = |state: &&ClusterState| {
            matches!(state.lifecycle, Lifecycle::Bootstrapping(_))
                && state.members.iter().all(|member| member.disk == Disk::Blank)
        };
        let (blank, founded): (Vec<&ClusterState>, Vec<&ClusterState>) =
            self.clusters.iter().copied().partition(is_blank);
        let mut elsewhere = self.unlisted().findings;
        elsewhere.extend(self.facts.unknown.iter().map(|(host, problem)| diagnose::unreachable(host, problem)));
        elsewhere.extend(self.facts.hosts.iter().filter_map(|(host, facts)| diagnose::clock_skew(host, facts)));

        let mut findings = diagnose::findings(self.spec, self.facts, self.site, &founded);
        findings.retain(|finding| !elsewhere.contains(finding));
        findings.extend(blank.iter().filter_map(|state| Some(*state.check(None).err()?.diagnostic)));
        Check::new("health", "every member is ready, with no alarm and no certificate about to expire", findings)
            .skipped_if(founded.is_empty(), NOT_FOUNDED)
    }
}
