//! Decides what to change. The planner does no I/O: it is given facts, and returns a plan or a refusal.

mod access;
mod actions;
mod change;
mod client_impact;
mod cluster_api;
pub mod consent;
mod consequence;
mod diff;
mod distribution;
mod draft;
pub mod effects;
mod files;
mod fingerprint;
mod outline;
mod ownership;
mod patroni;
mod render;
mod repair;
mod review;
mod setting;
mod soundness;
mod subject;
mod versioning;

use std::sync::OnceLock;

pub use access::AccessOp;
pub use actions::certificates;
pub use change::*;
pub use consequence::Consequence;
pub use diff::diff;
pub use outline::{Ending, Expectation, Plan, Step, Work};
pub use render::member_files;
pub use repair::{KeyWrite, Prerequisite, Repair};
pub use setting::SettingChange;
pub use subject::Subject;
pub use versioning::{V2Check, VersionOp, v2_data};

use self::draft::{Draft, Rebuilding};
use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::digest;
use crate::keyspace::Selection;
use crate::observe::Facts;
use crate::pki::{Authority, Certificate};
use crate::playbook::Bound;
use crate::refusal::Refusal;
use crate::site::{Beginning, Placement, Site};
use crate::spec::Spec;
use crate::templates::Templates;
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
    /// They may be releases that are known to lose data.
    pub allow_known_faults: bool,
    pub allow_downtime: bool,
    pub no_snapshot: bool,
    pub prune: bool,
    pub prune_keys: bool,
    pub new_cluster: bool,
    pub clients_reloaded: bool,
    /// Authentication may be turned on beside clients that are not known to have a user.
    pub clients_have_logins: bool,
    pub revoking: Option<Revoking>,
    /// The hosts that hold a revoked certificate get no new one.
    pub no_replace: bool,
    /// `endpoints --apply`
    pub sets_endpoints: bool,
    pub purge: bool,
    /// What `restore` was given.
    pub snapshot: Option<crate::snapshot::Wanted>,
    /// The file with the private key that opens it.
    pub identity: Option<std::path::PathBuf>,
    /// The members that a restore, a recovery or a reset goes on without.
    pub lost: Vec<String>,
    /// A host on the side of a split brain that stays.
    pub keep: Option<String>,
    pub from_other_cluster: bool,
    pub new_ca: bool,
    /// The snapshot may be a member's own database file.
    pub raw_database: bool,
    /// A restore also brings back the keys under short leases.
    pub keep_leases: bool,
    /// A restore goes on although the API servers could not read some of its objects.
    pub ignore_encryption_keys: bool,
    /// The share of a database, in percent, that must be free for `defrag` to bother.
    pub defrag_threshold: u8,
    /// What `keys restore` brings back.
    pub keys: Option<KeysRequest>,
    /// `backup create --out`
    pub out: Option<crate::snapshot::Out>,
}

/// What `certs revoke` was given.
#[derive(Clone, Debug)]
pub enum Revoking {
    /// Or the beginning of a serial number.
    Name(String),
    File {
        leaf: Box<Certificate>,
        chain: Vec<Certificate>,
    },
}

#[derive(Clone, Debug)]
pub struct KeysRequest {
    /// `None` is the cluster's own history.
    pub from: Option<crate::snapshot::Wanted>,
    /// The revision is to be found, and without `from` the backup too.
    pub before_deletion: bool,
    pub selection: Selection,
    pub overwrite: bool,
}

impl KeysRequest {
    /// Equal for requests that choose the same keys. It names no key, since it is stored.
    pub fn job(&self) -> String {
        let Selection { key, prefix, namespace, registry, revision } = &self.selection;
        let chosen = serde_json::json!([key, prefix, namespace, registry, revision]);
        format!("keys restore {}", digest::short(&digest::sha256(chosen.to_string()), 12))
    }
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
    pub spec: &'a Placement,
    pub facts: &'a Facts,
    /// The facts as the run first saw them. Work that is always due, such as `restart`, is done once they have moved on.
    pub baseline: &'a Facts,
    pub request: &'a Request,
    pub templates: &'a Templates,
    pub seed: &'a Seed,
}

impl Given<'_> {
    fn site(&self) -> Site {
        let Request { new_cluster, from_other_cluster: is_copy, .. } = *self.request;
        let beginning = match &self.facts.disaster.snapshot {
            Some(offered) => {
                let of = offered.provenance.as_ref().map(|made| made.installation.as_str());
                Some(Beginning::Backup { of, is_copy })
            }
            None => new_cluster.then_some(Beginning::Empty),
        };
        Site::new(self.spec, self.facts, &self.seed.nonce, beginning)
    }
}

pub fn plan(given: Given<'_>, tasks: &[Bound]) -> Result<Plan, Refusal> {
    plan_tasks(given, tasks).map_err(|refusal| {
        diagnose::explain(refusal, given.spec, given.facts, &Site::observed(given.spec, given.facts))
    })
}

fn plan_tasks(given: Given<'_>, tasks: &[Bound]) -> Result<Plan, Refusal> {
    let site = given.site();
    ownership::require_no_living_source(given, &site)?;
    let subject = Subject::found(given, &site);
    let narrowed = ownership::without_foreign_clients(given, &site);
    let given = narrowed.as_ref().map_or(given, |(spec, facts)| Given { spec, facts, ..given });
    let mut draft = Draft::of(given, site);
    draft.plan.warnings.extend(draft.site.disputes.iter().map(|dispute| dispute.diagnostic.clone()));
    draft.plan.warnings.extend(given.spec.overruled.iter().cloned());
    draft.plan.commands = fingerprint::commands(given.spec, tasks);
    let mut planned = 0;
    for task in tasks {
        if task.is_finishing && draft.rebuild != Rebuilding::Done || draft.plan.ending != Ending::Complete {
            break;
        }
        plan_task(&mut draft, task).map_err(|refusal| match task.is_finishing {
            true => refusal.detail("the cluster serves again; only the tasks of `etcdform apply` are left"),
            false => refusal,
        })?;
        planned += 1;
    }
    let (done, rest) = tasks.split_at_checked(planned).unwrap_or((tasks, &[]));
    review::require_safe(&draft)?;
    draft.site.clusters.clone().iter().try_for_each(|state| patroni::mind_restarts(&mut draft, state))?;
    review::expect(&mut draft, done);
    client_impact::assess(&mut draft);
    // In a stage of its own, so that nothing which those tasks lack can hold up the return of the quorum.
    if draft.rebuild == Rebuilding::Planned && !rest.is_empty() {
        draft.replan("the tasks of `etcdform apply` follow, once the cluster serves".into());
    }
    if let Some(pause) = draft.pause.take().filter(|_| draft.plan.ending == Ending::Complete) {
        draft.plan.ending = Ending::Paused(Box::new(pause));
    }
    draft.plan.subject = subject.completed_by(&draft);
    Ok(forecast(draft, rest))
}

fn plan_task<'a>(draft: &mut Draft<'a>, task: &'a Bound) -> Result<(), Refusal> {
    draft.begin(task);
    review::before_task(draft, task)?;
    actions::plan(draft, task)?;
    draft.end()
}

/// Plans the tasks that come after a new observation as well as can be done now, so that the preview shows them.
fn forecast<'a>(mut draft: Draft<'a>, rest: &'a [Bound]) -> Plan {
    let Some(certain) = draft.steps_before_replan else { return draft.plan };
    let (ending, left_undone) = (draft.plan.ending.clone(), draft.plan.left_undone.clone());
    let stopped = rest.iter().find_map(|task| plan_task(&mut draft, task).err());
    let mut plan = Plan { ending, left_undone, ..draft.plan };
    plan.warnings
        .extend(stopped.map(|refusal| refusal.diagnostic.detail("this may stop the steps after the new observation")));
    plan.forecast = plan.steps.split_off(certain.min(plan.steps.len()));
    // With nothing to do first, nothing will have changed.
    plan.forecast.retain(|_| certain > 0);
    plan
}
