//! Checks hosts and clusters, and says what to do about each fault. It leaves nothing behind on a host.

mod disk;
mod hashes;
mod overwrite;
mod peers;

use std::collections::BTreeSet;

use indexmap::IndexSet;
use serde::Serialize;

use crate::diagnostic::Diagnostic;
use crate::facts::{Facts, Fleet, HostFacts};
use crate::plan::survey::{Disk, Life, Seat, Survey, View};
use crate::plan::{self, health};
use crate::spec::{Host, Spec};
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
    survey: &'a Survey,
    views: Vec<&'a View>,
    scope: Scope<'a>,
}

const NO_HOST: &str = "no host could be examined";
const NO_MEMBER: &str = "no member could be examined";
const NOT_FOUNDED: &str = "no cluster has been founded yet";

pub async fn examine(fleet: &Fleet, spec: &Spec, facts: &Facts, scope: Scope<'_>) -> Vec<Check> {
    let survey = Survey::new(spec, facts, "", false);
    let wanted = |view: &&View| {
        scope.cluster.is_none_or(|name| name == view.kind.name) && (view.spec.managed || view.life == Life::Live)
    };
    let exam =
        Exam { fleet, spec, facts, survey: &survey, views: survey.clusters.iter().filter(wanted).collect(), scope };

    let (peers, fsync) = tokio::join!(peers::check(&exam), disk::latency(&exam));
    let mut checks =
        vec![exam.login(), exam.system(), exam.clock(), exam.addresses(), peers, disk::space(&exam), fsync];
    checks.extend([exam.members(), hashes::check(&exam).await, exam.zones(), overwrite::check(&exam), exam.health()]);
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
    fn seats(&self) -> Vec<(&'a View, &'a Seat, &'a HostFacts)> {
        let mut seats = Vec::new();
        for (host, facts) in self.hosts() {
            seats.extend(self.views.iter().filter_map(|view| Some((*view, view.seat(&host.name)?, facts))));
        }
        seats
    }

    fn login(&self) -> Check {
        let silent = self.facts.unknown.iter().filter(|(host, _)| self.covers(host));
        let findings = silent.map(|(host, problem)| health::unreachable(host, problem));
        Check::new(
            "login",
            format!("SSH, and sudo where needed, work on {}", count(self.hosts().len(), "host")),
            findings,
        )
    }

    fn system(&self) -> Check {
        let (hosts, runs_etcd) = (self.hosts(), !self.views.is_empty());
        let faults = hosts.iter().flat_map(|(host, facts)| plan::host_faults(host, facts, host.is_member && runs_etcd));
        Check::new("system", "commands run as root; members have systemd and a supported processor", faults)
            .skipped_if(hosts.is_empty(), NO_HOST)
    }

    fn clock(&self) -> Check {
        let hosts = self.hosts();
        let skews = hosts.iter().filter_map(|(host, facts)| health::clock_skew(&host.name, facts));
        Check::new("clock", "the clocks agree with this workstation's", skews).skipped_if(hosts.is_empty(), NO_HOST)
    }

    fn addresses(&self) -> Check {
        let seats = self.seats();
        let faults = seats.iter().flat_map(|(view, seat, facts)| plan::seat_faults(view, seat, facts));
        Check::new("addresses", "each member has its address, its ports and room to start", faults)
            .skipped_if(seats.is_empty(), NO_MEMBER)
    }

    fn members(&self) -> Check {
        let strays = self.views.iter().flat_map(|view| health::strays(view));
        Check::new("members", "every member is in the inventory", strays)
            .skipped_if(!self.views.iter().any(|view| view.has_roster), "no cluster gave its member list")
    }

    fn zones(&self) -> Check {
        let is_labelled =
            |view: &&View| view.seats.len() > 1 && view.seats.iter().all(|seat| seat.host.labels.contains_key("zone"));
        let risks = self.views.iter().flat_map(|view| health::zone_risks(view));
        Check::new("zones", "a quorum outlives any one zone", risks)
            .skipped_if(!self.views.iter().any(is_labelled), "needs several members, each with a zone in etcd_labels")
    }

    /// What `status` would report, apart from what has a check of its own. Blank hosts are no fault.
    fn health(&self) -> Check {
        let is_blank = |view: &&View| {
            matches!(view.life, Life::Founding(_)) && view.seats.iter().all(|seat| seat.disk == Disk::Blank)
        };
        let (blank, founded): (Vec<&View>, Vec<&View>) = self.views.iter().copied().partition(is_blank);
        let mut elsewhere = self.members().findings;
        elsewhere.extend(self.facts.unknown.iter().map(|(host, problem)| health::unreachable(host, problem)));
        elsewhere.extend(self.facts.hosts.iter().filter_map(|(host, facts)| health::clock_skew(host, facts)));

        let mut findings = health::findings(self.spec, self.facts, self.survey, &founded);
        findings.retain(|finding| !elsewhere.contains(finding));
        findings.extend(blank.iter().filter_map(|view| Some(*view.check(None).err()?.diagnostic)));
        Check::new("health", "every member is ready, with no alarm and no certificate about to expire", findings)
            .skipped_if(founded.is_empty(), NOT_FOUNDED)
    }
}
