//! Why the gate does not let a step begin, or a run go on.

use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::etcd::{self, Id};
use crate::units::list;

#[derive(Clone, Debug)]
pub(in crate::engine) enum Objection {
    /// What stopping or removing a member would cost.
    Quorum(Diagnostic),
    LeadNotHandedOver {
        member: String,
        error: etcd::Error,
    },
    /// What is to be stopped as a leftover is a member.
    StillAMember {
        host: String,
    },
    /// A host that was blank, and was to join, now runs a member: systemd has restarted an initial member that crashed.
    AlreadyAMember {
        host: String,
    },
    /// What is to be moved or deleted is in use.
    StillRunning {
        host: String,
    },
    /// A recovery is not needed.
    HasQuorum,
    /// A bootstrap would make a second cluster.
    AnotherCluster {
        host: String,
        cluster: Id,
    },
    MembersChanged {
        gone: Vec<String>,
        new: Vec<String>,
    },
    NoQuorum {
        summary: String,
    },
    Alarm(String),
    WriteRefused(etcd::Error),
    NotServing {
        host: String,
    },
}

impl Objection {
    /// Whether waiting could not help.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::AlreadyAMember { .. } | Self::HasQuorum | Self::AnotherCluster { .. } | Self::Alarm(_))
            || matches!(self, Self::WriteRefused(etcd::Error::Denied(_)))
    }

    pub fn explain(self, cluster: &str) -> Diagnostic {
        const LOOK: &str = "see `etcdform status`";
        const PLAN_AGAIN: &str = "the hosts changed after the plan was made; see `etcdform status`";
        match self {
            Self::Quorum(cost) => cost,
            Self::LeadNotHandedOver { member, error } => {
                Diagnostic::new(format!("{member} did not transfer the leadership of {cluster}"))
                    .detail(error.to_string())
            }
            Self::StillAMember { host } => {
                Diagnostic::new(format!("{host} has a member of {cluster}, where the plan expected none"))
                    .hint(PLAN_AGAIN)
            }
            Self::AlreadyAMember { host } => {
                Diagnostic::new(format!("{cluster} on {host} has come up as a member by itself")).hint(PLAN_AGAIN)
            }
            Self::StillRunning { host } => {
                Diagnostic::new(format!("{cluster} still answers on {host}, so its data is left where it is"))
                    .hint("find what runs it with `ss -ltnp` there, and stop that")
            }
            Self::HasQuorum => {
                Diagnostic::new(format!("{cluster} has a quorum again, so it needs no recovery")).hint(LOOK)
            }
            Self::AnotherCluster { host, cluster: id } => {
                Diagnostic::new(format!("{cluster} is not bootstrapped, since cluster {id} answers on {host}"))
                    .hint(PLAN_AGAIN)
            }
            Self::MembersChanged { gone, new } => {
                let gone = (!gone.is_empty()).then(|| format!("no longer listed: {}", list(gone)));
                let new = (!new.is_empty()).then(|| format!("newly listed: {}", list(new)));
                Diagnostic::new(format!("the members of {cluster} are not the expected ones"))
                    .details(gone.into_iter().chain(new))
                    .hint("see `etcdform status`; a member that starts with ETCD_FORCE_NEW_CLUSTER evicts all others")
            }
            Self::NoQuorum { summary } => {
                Diagnostic::new(format!("{cluster} has no quorum")).detail(summary).hint(LOOK)
            }
            Self::Alarm(alarm) => diagnose::alarm(cluster, &alarm).into(),
            Self::WriteRefused(etcd::Error::Denied(why)) => {
                Diagnostic::new(format!("etcdform may not write to {cluster}, so it cannot tell whether that works"))
                    .detail(why)
                    .hint("set etcd_auth_user to an etcd user with the root role")
            }
            Self::WriteRefused(error) => {
                Diagnostic::new(format!("{cluster} does not accept a write")).detail(error.to_string()).hint(LOOK)
            }
            Self::NotServing { host } => {
                Diagnostic::new(format!("{cluster} on {host} does not serve")).hint("see `etcdform doctor`")
            }
        }
    }
}
