//! A plan in the making, with the hosts and clusters as its changes so far will leave them.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;

use super::actions::{api_servers, snapshot};
use super::files::Files;
use super::{Change, ClusterRef, Consequence, Ending, Given, Op, Plan, Step, Work, ownership, review};
use crate::diagnostic::Diagnostic;
use crate::etcd::access::Accounts;
use crate::host::edit::Edit;
use crate::host::record::Operation;
use crate::observe::{HostFacts, KubeadmConfig};
use crate::playbook::Bound;
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Lifecycle, MemberState, Site};
use crate::spec::Host;

pub struct Draft<'a> {
    pub given: Given<'a>,
    pub hosts: IndexMap<String, HostFacts>,
    pub site: Site,
    /// As it was before any change.
    pub observed: Site,
    pub kubeadm_config: KubeadmConfig,
    /// By cluster name, where they could be read.
    pub accounts: BTreeMap<&'static str, Accounts>,
    pub plan: Plan,
    pub rebuild: Rebuilding,
    /// Set once the plan ends in a new observation. Later steps are only a forecast.
    pub steps_before_replan: Option<usize>,
    /// The clusters as the last whole step leaves them.
    pub settled: Vec<ClusterState>,
    /// What a person must do once all tasks are done.
    pub pause: Option<Diagnostic>,
    /// Why a step is not safe, or could not be given its snapshot.
    refusal: Option<Refusal>,
    task: Option<&'a Bound>,
    /// The step being gathered, by lane.
    lanes: IndexMap<String, Vec<Change>>,
    /// Precautions that a plan takes only once.
    taken: BTreeSet<String>,
}

/// How far this run's restore or recovery is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rebuilding {
    None,
    Done,
    Planned,
}

impl<'a> Draft<'a> {
    pub fn new(given: Given<'a>) -> Self {
        Self::of(given, given.site())
    }

    pub fn of(given: Given<'a>, site: Site) -> Self {
        Self {
            given,
            hosts: given.facts.hosts.clone(),
            observed: site.clone(),
            kubeadm_config: given.facts.kubeadm_config.clone(),
            accounts: given
                .facts
                .accounts
                .iter()
                .filter_map(|(name, seen)| Some((*name, seen.clone().ok()?)))
                .collect(),
            site,
            plan: Plan { secrets: given.spec.secrets.clone(), ..Plan::default() },
            rebuild: Rebuilding::None,
            steps_before_replan: None,
            settled: Vec::new(),
            pause: None,
            refusal: None,
            task: None,
            lanes: IndexMap::new(),
            taken: BTreeSet::new(),
        }
    }

    /// The clusters as the run first saw them.
    pub fn baseline(&self) -> Site {
        Site::new(self.given.spec, self.given.baseline, &self.given.seed.nonce, None)
    }

    pub fn begin(&mut self, task: &'a Bound) {
        self.task = Some(task);
        self.settled.clone_from(&self.site.clusters);
    }

    pub fn end(&mut self) -> Result<(), Refusal> {
        self.flush();
        self.refusal.take().map_or(Ok(()), Err)
    }

    /// Whether the task is one with which a restore or a recovery finishes.
    pub fn is_finishing(&self) -> bool {
        self.task.is_some_and(|task| task.is_finishing)
    }

    /// Whether `--limit` and the task's own `hosts` and `when` let it change this host.
    pub fn allows(&self, host: &str) -> bool {
        self.task.and_then(|task| task.hosts.as_ref()).is_none_or(|hosts| hosts.contains(host))
    }

    /// As `allows`, and a `member` command concerns only the host that it names.
    pub fn concerns(&self, host: &str) -> bool {
        self.allows(host) && self.given.request.subject.as_ref().is_none_or(|subject| subject == host)
    }

    /// Whether the task can work on this host. One that did not answer is reported.
    pub fn reaches(&mut self, host: &str) -> bool {
        let is_lost = self.given.request.lost.iter().any(|lost| lost == host) && !self.hosts.contains_key(host);
        // Anything put there now would be in the way of `kubeadm join`.
        let members = || self.site.clusters.iter().filter_map(|state| state.member(host));
        let awaits_kubeadm = members().next().is_some() && members().all(|member| member.lacks_manifest());
        if is_lost || awaits_kubeadm || !self.concerns(host) {
            return false;
        }
        if let Some(problem) = self.given.facts.unknown.get(host) {
            self.leave_undone(Diagnostic {
                message: format!("{host} was left out: {}", problem.message),
                ..problem.clone()
            });
        }
        self.hosts.contains_key(host)
    }

    /// The members and client hosts that the task can work on, members first.
    pub fn reachable_hosts(&mut self) -> Vec<&'a Host> {
        let spec = self.given.spec;
        let clients = spec.hosts.iter().filter(|host| host.is_client && !host.is_member);
        spec.members().chain(clients).filter(|host| self.reaches(&host.name)).collect()
    }

    /// The members of a cluster that the task can work on.
    pub fn reachable_members(&mut self, state: &ClusterState) -> Vec<MemberState> {
        state.members.iter().filter(|member| self.reaches(&member.host.name)).cloned().collect()
    }

    /// Refuses unless the task may change, and can reach, every one of these hosts.
    pub fn require_hosts<'h>(&self, hosts: impl IntoIterator<Item = &'h Host>, doing: &str) -> Result<(), Refusal> {
        let hosts: Vec<&Host> = hosts.into_iter().collect();
        if let Some(why) = hosts.iter().find_map(|host| self.site.foreign.get(&host.name)) {
            return Err(Reason::Mismatch.because(why.clone()));
        }
        if let Some(host) = hosts.iter().find(|host| !self.allows(&host.name)) {
            return Err(Reason::MissingStep
                .refuse(format!("{doing} cannot leave out {}", host.name))
                .hint("run it without --limit"));
        }
        let silent: Vec<String> = hosts.iter().filter_map(|host| self.given.facts.why_unknown(&host.name)).collect();
        if silent.is_empty() {
            return Ok(());
        }
        let advice = self.given.facts.login_advice(hosts.iter().map(|host| &host.name));
        Err(Reason::Unreachable
            .refuse(format!("{doing} needs every host"))
            .details(silent)
            .hint(advice.unwrap_or_else(|| "bring them back, or take them out of the inventory".into())))
    }

    /// The clusters that `--cluster` selects and that etcdform runs, in whatever state.
    pub fn selected(&self) -> Vec<ClusterState> {
        let wanted =
            |state: &&ClusterState| self.given.request.cluster.as_ref().is_none_or(|name| name == state.kind.name);
        self.site.clusters.iter().filter(|state| state.spec.managed).filter(wanted).cloned().collect()
    }

    /// The selected clusters, provided that each is understood well enough to be changed.
    pub fn clusters(&self) -> Result<Vec<ClusterState>, Refusal> {
        let clusters = self.selected();
        let expendable = self.given.request.subject.as_deref();
        clusters.iter().try_for_each(|state| state.check(expendable))?;
        Ok(clusters)
    }

    /// As `clusters`, for commands that cannot bootstrap one.
    pub fn live_clusters(&self) -> Result<Vec<ClusterState>, Refusal> {
        let clusters = self.clusters()?;
        match clusters.iter().find(|state| state.lifecycle != Lifecycle::Live) {
            Some(state) => Err(Reason::NoQuorum
                .refuse(format!("{} has not been bootstrapped yet", state.kind.name))
                .hint("run `etcdform apply` first")),
            None => Ok(clusters),
        }
    }

    /// Refuses while any operation other than the one that `resumes` picks out is unfinished.
    pub fn require_no_operation(&self, resumes: impl Fn(&Operation) -> bool) -> Result<(), Refusal> {
        match self.site.operation.as_ref().filter(|operation| !resumes(operation)) {
            Some(operation) => Err(Reason::Unfinished
                .refuse("another operation was begun and is not finished")
                .hint(operation.ways_out())),
            None => Ok(()),
        }
    }

    /// A cluster as the plan so far leaves it.
    pub fn current(&self, state: &ClusterState) -> ClusterState {
        self.site.clusters.iter().find(|current| current.kind == state.kind).unwrap_or(state).clone()
    }

    pub fn update_cluster(&mut self, state: &ClusterState, update: impl FnOnce(&mut ClusterState)) {
        self.site.clusters.iter_mut().find(|current| current.kind == state.kind).map(update);
    }

    pub fn update_member(&mut self, member: &MemberState, update: impl FnOnce(&mut MemberState)) {
        let mut members = self.site.clusters.iter_mut().flat_map(|state| &mut state.members);
        members.find(|current| current.kind == member.kind && current.host.name == member.host.name).map(update);
    }

    /// The facts of a host that the task reaches.
    pub fn host(&self, name: &str) -> Result<&HostFacts, Refusal> {
        self.hosts.get(name).ok_or_else(|| {
            Reason::Unreachable.refuse(format!("{name} cannot be reached")).details(self.given.facts.why_unknown(name))
        })
    }

    fn compare(&mut self, host: &str, compare: impl FnOnce(&mut Files<'_>)) -> Vec<(Op, String)> {
        let Some(facts) = self.hosts.get_mut(host) else { return Vec::new() };
        let is_member = self.given.spec.host(host).is_some_and(|host| host.is_member);
        let mut files = Files::new(facts, &self.site, is_member);
        compare(&mut files);
        files.ops
    }

    /// Adds the edits that `compare` finds necessary to the host's lane.
    pub fn edit(&mut self, host: &str, compare: impl FnOnce(&mut Files<'_>)) {
        for (op, why) in self.compare(host, compare) {
            self.queue(host, Change { host: host.to_owned(), why, op });
        }
    }

    /// As `edit`, for edits that become part of a restart or stop.
    pub fn capture(&mut self, host: &str, compare: impl FnOnce(&mut Files<'_>)) -> Vec<Edit> {
        let ops = self.compare(host, compare).into_iter();
        ops.filter_map(|(op, _)| if let Op::Edit(edit) = op { Some(edit) } else { None }).collect()
    }

    /// A host outside the inventory has no member from which to know its runtime.
    pub fn on_host(&self, cluster: ClusterRef, host: &str) -> ClusterRef {
        let runtime = self.given.facts.hosts.get(host).map(|facts| facts.runtime(cluster.kind));
        ClusterRef { runtime: runtime.unwrap_or(cluster.runtime), ..cluster }
    }

    pub fn queue(&mut self, lane: &str, mut change: Change) {
        if let Op::Cluster(cluster, _) = &mut change.op {
            *cluster = self.on_host(cluster.clone(), &change.host);
        }
        self.lanes.entry(lane.to_owned()).or_default().push(change);
    }

    pub fn throttle(&self) -> Option<usize> {
        self.task.and_then(|task| task.throttle)
    }

    /// Ends the step being gathered.
    pub fn flush(&mut self) {
        self.flush_with_width(usize::MAX);
    }

    pub fn flush_with_width(&mut self, width: usize) {
        if !self.lanes.is_empty() {
            let lanes = std::mem::take(&mut self.lanes).into_values().collect();
            self.push_step(Work::Lanes { lanes, width });
        }
    }

    /// Puts a snapshot first where the step's effects call for one.
    pub fn push_step(&mut self, work: Work) {
        self.flush();
        for change in work.changes() {
            let refusal = ownership::require_own(self, change)
                .and_then(|()| review::require_safe_now(self, change))
                .and_then(|()| snapshot::before_change(self, change))
                .err();
            self.refusal = self.refusal.take().or(refusal);
            api_servers::warn_of_outage(self, change);
        }
        self.settled.clone_from(&self.site.clusters);
        self.plan.steps.push(Step {
            task: self.task.map(|task| task.name.clone()).unwrap_or_default(),
            retries: self.task.and_then(|task| task.retries).unwrap_or(self.given.spec.retries),
            command_retries: self.task.and_then(|task| task.retries).map_or(0, |retries| retries.count),
            timeout: self.task.and_then(|task| task.timeout),
            work,
        });
    }

    /// True the first time that it is asked about `precaution`.
    pub fn first_time(&mut self, precaution: String) -> bool {
        self.taken.insert(precaution)
    }

    pub fn note(&mut self, note: impl Into<Diagnostic>) {
        add_once(&mut self.plan.notes, note.into());
    }

    pub fn warn(&mut self, warning: impl Into<Diagnostic>) {
        add_once(&mut self.plan.warnings, warning.into());
    }

    pub fn foretell(&mut self, consequence: Consequence) {
        self.plan.consequences.insert(consequence);
    }

    pub fn leave_undone(&mut self, problem: impl Into<Diagnostic>) {
        add_once(&mut self.plan.left_undone, problem.into());
    }

    pub fn pause_at_end(&mut self, problem: Diagnostic) {
        self.pause = Some(match self.pause.take() {
            Some(first) => first.detail(problem.message),
            None => problem,
        });
    }

    pub fn replan(&mut self, why: String) {
        self.flush();
        self.steps_before_replan.get_or_insert(self.plan.steps.len());
        self.plan.ending = Ending::Replan(why);
    }
}

fn add_once(list: &mut Vec<Diagnostic>, diagnostic: Diagnostic) {
    if !list.contains(&diagnostic) {
        list.push(diagnostic);
    }
}
