//! Why the planner will not go ahead.

use serde::Serialize;

use crate::diagnostic::Diagnostic;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    /// The command line, the inventory or a template is at fault.
    Usage,
    /// It would cost a serving quorum.
    Quorum,
    /// It needs a quorum, and there is none.
    NoQuorum,
    /// It needs a host that cannot be observed.
    Unreachable,
    /// The members are blank, but the cluster once existed.
    Remembered,
    /// A host holds data or settings that do not belong to this cluster.
    Mismatch,
    /// A host lacks something that etcd needs.
    UnfitHost,
    /// The CA is missing, expired or disputed.
    Certificates,
    /// etcd's own authentication turned etcdform away.
    Denied,
    /// Another command was begun and must be finished first.
    Unfinished,
    /// What was begun can no longer be called off.
    TooLate,
    /// etcd does not support this change of version, or not with what the cluster holds.
    Version,
    /// It needs every member to be healthy.
    Unhealthy,
    /// An API server would be left with no endpoint.
    Stranded,
    /// A limit, tag or edited playbook left out a step that this one needs.
    MissingStep,
    /// It is for kubeadm to do.
    KubeadmsJob,
    /// Cluster API would undo it, or be hurt by it.
    ClusterApisJob,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: Reason,
    pub diagnostic: Box<Diagnostic>,
}

impl Reason {
    pub fn refuse(self, message: impl Into<String>) -> Refusal {
        self.because(Diagnostic::new(message))
    }

    pub fn because(self, diagnostic: impl Into<Diagnostic>) -> Refusal {
        Refusal { reason: self, diagnostic: Box::new(diagnostic.into()) }
    }
}

impl Refusal {
    pub fn detail(self, detail: impl AsRef<str>) -> Self {
        self.reason.because(self.diagnostic.detail(detail))
    }

    pub fn details(self, details: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.reason.because(self.diagnostic.details(details))
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        self.reason.because(self.diagnostic.hint(hint))
    }
}
