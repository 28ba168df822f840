//! What may stand in the way of upgrading a member older than 3.6.

use std::collections::BTreeMap;

use super::revocation::OldForm;
use crate::etcd::Id;
use crate::host::v2::Traces;

/// `None` is what could not be found out, or does not matter to this member's version.
#[derive(Clone, Debug, Default)]
pub struct Legacy {
    pub auth_enabled: Option<bool>,
    /// Known while the v2 API is on.
    pub serves_v2_keys: Option<bool>,
    /// Known where the member's own release can check.
    pub v2_traces: Option<Traces>,
    /// As its database lists them. 3.6 believes that list, which earlier releases never read.
    pub removed_members: Option<Vec<Id>>,
    /// By path.
    pub old_revocation_lists: BTreeMap<String, OldForm>,
}

/// By cluster and host.
pub type Legacies = BTreeMap<(&'static str, String), Legacy>;
