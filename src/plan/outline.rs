//! The shape of a plan: steps in order, each holding changes.

use std::collections::BTreeSet;
use std::time::Duration;

use indexmap::IndexSet;

use super::{Change, ClusterOp, ClusterRef, Consequence, Op, Repair, Subject};
use crate::diagnostic::Diagnostic;
use crate::etcd::{CORRUPT, Id, NO_SPACE};
use crate::runtime::static_pod::ApiServer;
use crate::secret::Secrets;
use crate::spec::{Kind, Retries};

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub subject: Subject,
    pub steps: Vec<Step>,
    pub ending: Ending,
    /// What is likely to follow `Ending::Replan`. It is shown, and never carried out as it stands.
    pub forecast: Vec<Step>,
    pub expectations: Vec<Expectation>,
    /// By host, those that must be ready in the end if they were before.
    pub api_servers: Vec<(String, ApiServer)>,
    /// What its diffs must hide.
    pub secrets: Secrets,
    pub notes: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
    /// What stays wrong even after every change, such as a host that did not answer. The command then fails.
    pub left_undone: Vec<Diagnostic>,
    pub upgrade_due: bool,
    pub consequences: IndexSet<Consequence>,
    /// The URL of each archive that it installs, with the checksum if that is known without a download.
    pub archives: Vec<String>,
    /// The hash of each of the site's commands with its host, whether or not it is due yet.
    pub(super) commands: Vec<String>,
    /// The clusters whose plain listeners it closes, unless they turn out to have clients.
    pub closes_plain_listeners: Vec<&'static str>,
    /// The clusters that it takes to a release which, with authentication on, asks a login for more calls.
    pub tightens_authentication: Vec<&'static str>,
}

/// One cluster as the plan found it, and as it must be for the run to succeed.
#[derive(Clone, Debug)]
pub struct Expectation {
    /// As the plan leaves it.
    pub cluster: ClusterRef,
    /// As the plan found them. `None` without a quorum.
    pub members: Option<BTreeSet<Id>>,
    pub alarms: Option<BTreeSet<String>>,
    /// If it must accept writes in the end, the hosts whose members must serve then.
    pub serving: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    #[default]
    Complete,
    /// What comes next cannot be known yet, for this reason. The hosts are observed and planned for again.
    Replan(String),
    /// A person must act before the command can go on.
    Paused(Box<Diagnostic>),
}

/// Ends on every host before the next step begins.
#[derive(Clone, Debug)]
pub struct Step {
    pub task: String,
    pub retries: Retries,
    /// A site's command is opaque, so it is repeated only if its task asks for that.
    pub command_retries: u32,
    /// Replaces the usual deadline of a command or of a wait for a member.
    pub timeout: Option<Duration>,
    pub work: Work,
}

#[derive(Clone, Debug)]
pub enum Work {
    /// Each lane runs in order, and up to `width` lanes at once.
    Lanes { lanes: Vec<Vec<Change>>, width: usize },
    /// Restarts in one cluster, in the order that today's leader implies. The engine asks again before each.
    Roll { changes: Vec<Change>, throttle: usize },
}

impl Step {
    pub fn changes(&self) -> Vec<&Change> {
        self.work.changes()
    }
}

impl Work {
    pub fn changes(&self) -> Vec<&Change> {
        match self {
            Work::Lanes { lanes, .. } => lanes.iter().flatten().collect(),
            Work::Roll { changes, .. } => changes.iter().collect(),
        }
    }
}

impl Plan {
    pub fn changes(&self) -> impl Iterator<Item = &Change> {
        self.steps.iter().flat_map(Step::changes)
    }

    pub fn shown_changes(&self) -> impl Iterator<Item = &Change> {
        self.steps.iter().chain(&self.forecast).flat_map(Step::changes)
    }

    pub(super) fn ends_alarm(&self, kind: &Kind, alarm: &str) -> bool {
        self.changes().any(|change| match &change.op {
            Op::Cluster(cluster, op) if cluster.kind == kind => match op.as_ref() {
                ClusterOp::Repair(Repair::Disarm { .. }) => alarm == NO_SPACE,
                ClusterOp::Repair(Repair::DisarmCorrupt) => alarm == CORRUPT,
                _ => false,
            },
            _ => false,
        })
    }

    /// Whether a run that carries it out has succeeded, provided that the clusters are then as expected.
    pub fn is_conclusive(&self) -> bool {
        self.ending == Ending::Complete && self.left_undone.is_empty()
    }

    pub fn reaches_clients(&self) -> bool {
        self.shown_changes().any(super::client_impact::reaches_clients)
    }

    pub fn is_empty(&self) -> bool {
        self.changes().next().is_none()
    }
}
