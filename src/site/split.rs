//! Two or more clusters that serve on the members' hosts, what each holds, and which may go without a person's choice.

use super::{ClusterState, Disk, Lifecycle, Liveness};
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::etcd::{Id, Peer};
use crate::observe::{ClusterFacts, Health, Probe};
use crate::refusal::Reason;
use crate::spec::Spec;
use crate::units::{count, list};

/// Members that serve together.
#[derive(Clone, Debug)]
pub struct Side {
    pub cluster: Id,
    /// Those of the inventory.
    pub hosts: Vec<String>,
    /// The names of those that serve on hosts which etcdform cannot stop them on.
    pub elsewhere: Vec<String>,
    pub members: Vec<Peer>,
    pub revision: i64,
    pub keys: Option<u64>,
    /// It is the cluster that the site is taken to have.
    pub is_current: bool,
}

impl Side {
    pub(super) fn all(observed: &ClusterFacts, health: &Health) -> Vec<Self> {
        let side = |probes: Vec<&Probe>| {
            let freshest = probes.iter().filter_map(|probe| probe.report()).max_by_key(|own| own.status.revision)?;
            let members = freshest.members.clone().unwrap_or_default();
            let name = |id| members.iter().find(|peer| peer.id == id).map_or_else(|| id.to_string(), Peer::label);
            Some(Self {
                cluster: freshest.status.cluster,
                hosts: probes.iter().filter(|probe| probe.remote.is_none()).map(|probe| probe.from.clone()).collect(),
                elsewhere: probes.iter().filter_map(|probe| probe.remote).map(name).collect(),
                revision: freshest.status.revision,
                keys: freshest.keys,
                is_current: probes.iter().any(|probe| health.has(probe)),
                members,
            })
        };
        observed.sides().into_iter().filter_map(side).collect()
    }

    /// No client has ever written to it.
    pub fn is_empty(&self) -> bool {
        self.revision <= 1
    }

    /// By either measure, so two sides can each hold more than the other.
    pub fn holds_more_than(&self, other: &Self) -> bool {
        self.revision > other.revision || self.keys.zip(other.keys).is_some_and(|(own, other)| own > other)
    }

    pub fn has(&self, host: &str) -> bool {
        self.hosts.iter().any(|own| own == host)
    }

    /// `cp1, cp2: cluster 8f3a, at revision 22, with 21 keys`
    pub fn summary(&self) -> String {
        let keys = self.keys.map(|keys| format!(", with {}", count(keys as usize, "key"))).unwrap_or_default();
        let places = list(self.hosts.iter().chain(&self.elsewhere));
        format!("{places}: cluster {}, at revision {}{keys}", self.cluster, self.revision)
    }
}

impl ClusterState {
    pub fn is_split(&self) -> bool {
        self.sides.len() > 1
    }

    pub fn current_side(&self) -> Option<&Side> {
        self.sides.iter().find(|side| side.is_current)
    }

    /// The cluster that this host's member serves in, if that is not the current one.
    pub fn other_side(&self, host: &str) -> Option<&Side> {
        self.sides.iter().find(|side| !side.is_current && side.has(host))
    }

    /// Whether a restore or a recovery has replaced it.
    fn has_superseded(&self, side: &Side) -> bool {
        side.hosts.iter().all(|host| self.member(host).is_some_and(|member| member.disk == Disk::Superseded))
    }

    /// Whether a side holds no more than the current one, so that a command may end it without `--keep`.
    pub fn outweighs(&self, side: &Side) -> bool {
        self.current_side().is_some_and(|current| !side.holds_more_than(current)) && !self.has_gone_on(side)
    }

    /// Whether a side that was replaced may have taken writes since. Its revision says nothing beside its successor's,
    /// which a restore raised.
    fn has_gone_on(&self, side: &Side) -> bool {
        self.has_superseded(side) && self.records.parted_at.get(&side.cluster).is_none_or(|last| side.revision > *last)
    }
}

/// Gives a split cluster its finding, and makes that the problem of each member that serves apart.
pub(super) fn mark(state: &mut ClusterState, spec: &Spec) {
    if !state.is_split() {
        return;
    }
    let (finding, before) = (finding(state, spec), state.clone());
    let refusal = Reason::Mismatch.because(finding.clone());
    for member in &mut state.members {
        let Some(side) = before.other_side(&member.host.name) else { continue };
        member.liveness = Liveness::Silent;
        let diagnosis = member.problem.as_ref().and_then(|problem| problem.diagnostic.diagnosis.as_ref());
        let comes_first =
            diagnosis.is_some_and(|own| matches!(own.code, Code::ForeignHost | Code::DistributionPackage));
        if !(comes_first || before.has_superseded(side) && before.outweighs(side)) {
            member.problem = Some(refusal.clone());
        }
    }
    if state.current_side().is_none() && state.records.rebuild.is_none() {
        state.lifecycle = Lifecycle::Blocked(refusal);
    }
    state.split = Some(finding);
}

fn finding(state: &ClusterState, spec: &Spec) -> Finding {
    let name = state.kind.name;
    let command = |words: &[&str]| state.command(spec, words);
    let keep = |side: &Side| side.hosts.first().map(|host| command(&["recover", "--keep", host]));
    let others: Vec<&Side> = state.sides.iter().filter(|side| !side.is_current).collect();
    let foreign = state.members.iter().filter(|member| member.is_foreign()).map(|member| &member.host.name);
    let foreign: Vec<&String> = foreign.filter(|host| state.sides.iter().any(|side| side.has(host))).collect();
    let unstoppable: Vec<&String> = others.iter().flat_map(|side| &side.elsewhere).collect();
    let current = if others.iter().all(|side| state.outweighs(side)) { state.current_side() } else { None };
    let written: Vec<&Side> = state.sides.iter().filter(|side| !side.is_empty()).collect();
    let is_member = |current: &Side, host: &str| {
        state.member(host).is_some_and(|member| current.members.iter().any(|peer| Some(peer.id) == member.id))
    };
    let remedy = match (current, &others[..]) {
        _ if !foreign.is_empty() => Some(Remedy::person(format!("take {} out of the inventory", list(foreign)))),
        _ if !unstoppable.is_empty() => {
            Some(Remedy::person(format!("list the hosts of {} in the inventory, or stop them", list(unstoppable))))
        }
        (Some(_), _) if others.iter().all(|side| state.has_superseded(side)) => Some(Remedy::apply()),
        (Some(current), [Side { hosts, .. }])
            if let [host] = &hosts[..]
                && current.hosts.len() + current.elsewhere.len() > 1
                && is_member(current, host) =>
        {
            Some(command(&["member", "replace", host]))
        }
        (Some(current), _) if others.iter().all(|side| side.is_empty()) => keep(current),
        _ if let [only] = written[..] => keep(only),
        _ => None,
    };
    let remedy = remedy.unwrap_or_else(|| {
        let listed = state.sides.iter().rev().filter(|side| !side.hosts.is_empty());
        let fullest = listed.max_by_key(|side| (side.keys, side.revision));
        let example =
            fullest.and_then(|side| Some(format!("; to keep that of {}, {}", list(&side.hosts), keep(side)?.hint())));
        Remedy::person(format!("decide whose data stays{}", example.unwrap_or_default()))
    });
    let message = format!("EMERGENCY: {name} serves as {}", count(state.sides.len(), "separate cluster"));
    let summary = |side: &Side| match !side.hosts.is_empty() && state.has_superseded(side) {
        true if state.has_gone_on(side) => {
            format!("{}, which a restore or a recovery replaced, but which may hold later writes", side.summary())
        }
        true => format!("{}, which a restore or a recovery replaced", side.summary()),
        false => side.summary(),
    };
    Code::SplitBrain
        .finding(message, remedy)
        .details(state.sides.iter().map(summary))
        .detail("a client's writes reach only one of them; a snapshot is taken of any that is stopped")
}
