//! The changes to etcd's own authentication. Any member that serves can carry one out.

use crate::etcd::access::AccessCall;

#[derive(Clone, Debug)]
pub enum AccessOp {
    /// `afresh` follows if the password that `calls` set does not log in.
    SetUser {
        user: String,
        calls: Vec<AccessCall>,
        afresh: Vec<AccessCall>,
    },
    RemoveUser {
        user: String,
        calls: Vec<AccessCall>,
    },
    Enable(bool),
}

impl AccessOp {
    pub(super) fn action(&self) -> &'static str {
        match self {
            Self::SetUser { .. } => "set-user",
            Self::RemoveUser { .. } => "remove-user",
            Self::Enable(true) => "enable-auth",
            Self::Enable(false) => "disable-auth",
        }
    }

    pub fn user(&self) -> Option<&str> {
        match self {
            Self::SetUser { user, .. } | Self::RemoveUser { user, .. } => Some(user),
            Self::Enable(_) => None,
        }
    }

    pub fn calls(&self) -> Vec<AccessCall> {
        match self {
            Self::SetUser { calls, .. } | Self::RemoveUser { calls, .. } => calls.clone(),
            Self::Enable(is_on) => vec![AccessCall::Enable(*is_on)],
        }
    }
}
