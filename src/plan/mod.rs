//! Decides what to change. The planner does no I/O: it is given facts, and returns a plan or a refusal.

mod actions;
mod change;
mod draft;
mod files;
mod outline;
mod render;
mod repair;
mod version_flags;
mod versioning;

use std::sync::OnceLock;

pub use actions::certificates;
pub use actions::check::{host_faults, member_faults};
pub use change::*;
pub use outline::{Ending, Plan, Step, Work};
pub use repair::Repair;
pub use versioning::{V2Check, VersionOp, v2_data};

use crate::diagnostic::Diagnostic;
use crate::facts::Facts;
use crate::pki::Authority;
use crate::playbook::{Bound, Templates};
use crate::refusal::Refusal;
use crate::spec::Spec;
use crate::version::Version;

/// What the command line asked for, beyond the playbook.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// `--cluster`
    pub cluster: Option<String>,
    /// The host that a `member` command names.
    pub subject: Option<String>,
    /// The target of an upgrade or downgrade, and the releases to pass through.
    pub to: Option<Version>,
    pub via: Vec<Version>,
    pub allow_downtime: bool,
    pub no_snapshot: bool,
    pub prune: bool,
    pub prune_keys: bool,
    pub new_cluster: bool,
    pub clients_reloaded: bool,
    pub purge: bool,
    /// What `restore` was given.
    pub snapshot: Option<String>,
    /// The members that a restore or a recovery goes on without.
    pub lost: Vec<String>,
    pub from_other_cluster: bool,
    pub new_ca: bool,
    /// The share of a database, in percent, that must be free for `defrag` to bother.
    pub defrag_threshold: u8,
    /// `backup create --out`
    pub out: Option<std::path::PathBuf>,
}

/// The chance in a plan, drawn once for a run so that planning again gives the same answer.
#[derive(Debug)]
pub struct Seed {
    /// Hex, for a new installation's ID and new cluster tokens.
    pub nonce: String,
    spare_ca: OnceLock<Result<Authority, Diagnostic>>,
}

impl Seed {
    pub fn new(nonce: String) -> Self {
        Self { nonce, spare_ca: OnceLock::new() }
    }

    /// A CA that no host has yet. It is made when first asked for, since an RSA key takes a while.
    fn spare_ca(&self, spec: &Spec, facts: &Facts) -> Result<Authority, Diagnostic> {
        const TEN_YEARS: u32 = 3650;
        let policy = &spec.certificates;
        let make = || Authority::generate(policy.key, policy.lifetime_days.max(TEN_YEARS), facts.now);
        self.spare_ca.get_or_init(make).clone()
    }
}

#[derive(Clone, Copy)]
pub struct Given<'a> {
    pub spec: &'a Spec,
    pub facts: &'a Facts,
    /// The facts as the run first saw them. Work that is always due, such as `restart`, is done once they have moved on.
    pub baseline: &'a Facts,
    pub request: &'a Request,
    pub templates: &'a Templates,
    pub seed: &'a Seed,
}

pub fn plan(given: Given<'_>, tasks: &[Bound]) -> Result<Plan, Refusal> {
    let mut draft = draft::Draft::new(given);
    draft.plan.warnings.extend(draft.site.disputes.iter().map(|dispute| dispute.diagnostic.clone()));
    for task in tasks {
        draft.begin(task);
        actions::plan(&mut draft, task)?;
        draft.flush();
        if draft.plan.ending != Ending::Complete {
            break;
        }
    }
    Ok(draft.plan)
}
