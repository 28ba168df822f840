//! Holds a later plan of a run to what the preview showed.

use std::collections::BTreeSet;

use super::effects::{Disruption, Interruption, Loss, Stop};
use super::{Change, ClusterOp, Op, Plan, Subject};
use crate::diagnostic::Diagnostic;
use crate::etcd::Id;

/// What a run may go on acting on: what its preview showed, and what it has made since.
pub struct Consented<'a> {
    shown: &'a Subject,
    installations: BTreeSet<String>,
    clusters: BTreeSet<Id>,
    /// The run has begun to take data away, so the hosts may look like any of what they held, or like nothing.
    has_discarded: bool,
}

impl<'a> Consented<'a> {
    pub fn to(preview: &'a Plan) -> Self {
        let shown = &preview.subject;
        let clusters = shown.clusters.values().flatten().copied().collect();
        Self { shown, installations: shown.installation.iter().cloned().collect(), clusters, has_discarded: false }
    }

    /// For a plan that is about to be carried out.
    pub fn follow(&mut self, plan: &Plan) {
        let (installation, clusters) = &plan.subject.resulting;
        self.installations.insert(installation.clone());
        self.clusters.extend(clusters);
    }

    pub fn begin(&mut self, change: &Change) {
        self.has_discarded |= matches!(change.effects().discards, Some(Loss::SetAside | Loss::Unused | Loss::Purge));
    }

    pub fn check(&self, plan: &Plan) -> Result<(), Diagnostic> {
        let (found, shown) = (&plan.subject, self.shown);
        let is_known = |id: &Id| self.clusters.contains(id) || self.has_discarded && shown.held.contains(id);
        let is_gone = |(name, ids): (&&str, &BTreeSet<Id>)| {
            ids.is_empty() && shown.clusters.get(name).is_some_and(|before| !before.is_empty())
        };
        // Another tool may have built a cluster with the same ID, which follows from the names and addresses.
        let is_same_installation = match &found.installation {
            Some(id) => self.installations.contains(id),
            None => shown.installation.is_none() || found.clusters.values().all(BTreeSet::is_empty),
        };
        if is_same_installation
            && found.clusters.values().flatten().all(is_known)
            && (self.has_discarded || plan.is_empty() || !found.clusters.iter().any(is_gone))
        {
            return Ok(());
        }
        let told = |subject: &Subject| match subject.names() {
            names if names.is_empty() => "the hosts are blank".to_owned(),
            names => names.join(", "),
        };
        Err(Diagnostic::new("the hosts no longer hold the cluster that the plan showed")
            .detail(format!("in the plan, {}", told(shown)))
            .detail(format!("now, {}", told(found)))
            .hint("see `etcdform status` and `etcdform history` before you run the command again"))
    }
}

type Key<'a> = (&'a str, Option<&'static str>, Disruption);

fn keys(change: &Change) -> impl Iterator<Item = Key<'_>> {
    let cluster = change.cluster().map(|kind| kind.name);
    change.effects().disruptions().into_iter().map(move |disruption| {
        match &change.op {
            // Any member can carry it out.
            Op::Cluster(_, op) if let ClusterOp::Access(op) = op.as_ref() => {
                (op.user().unwrap_or_default(), cluster, disruption)
            }
            // A host has one kubelet for all its pods.
            _ => (change.host.as_str(), if disruption == Disruption::Kubelet { None } else { cluster }, disruption),
        }
    })
}

/// The changes of `plan` that disrupt more than what is left of `preview` once `done` is taken from it.
pub fn unshown<'p>(plan: &'p Plan, preview: &Plan, done: &[Change]) -> Vec<&'p Change> {
    let mut shown: Vec<Key<'_>> = preview.shown_changes().flat_map(keys).collect();
    // A member that was shown as starting may be running by now.
    let starts = preview
        .shown_changes()
        .filter(|change| matches!(change.effects().stops, Some(Stop::Member { how: Interruption::Start, .. })));
    for change in starts {
        let (host, cluster) = (change.host.as_str(), change.cluster().map(|kind| kind.name));
        shown.extend([Disruption::Restart, Disruption::RequestsHeld].map(|disruption| (host, cluster, disruption)));
    }
    // A member without data that was shown as stopping and joining anew may have started, and written some, until it
    // was stopped. Its join then sets that aside.
    let stopped = preview.shown_changes().filter(|change| change.effects().stops == Some(Stop::WholeCluster));
    for (host, cluster, _) in stopped.flat_map(keys) {
        let set_aside = (host, cluster, Disruption::Discard(Loss::SetAside));
        if shown.contains(&(host, cluster, Disruption::Add)) && !shown.contains(&set_aside) {
            shown.push(set_aside);
        }
    }
    let ever_shown = shown.clone();
    let mut spend =
        |key: Key<'_>| shown.iter().position(|shown| *shown == key).map(|index| shown.swap_remove(index)).is_some();
    for key in done.iter().flat_map(keys) {
        spend(key);
    }
    let mut is_shown = |key: Key<'_>| match key.2 {
        // Whether a site's command is due may depend on what the run has done so far, which no preview can know. So
        // the digest covers every command that could become due.
        Disruption::Command => !done.is_empty() || spend(key),
        // These come with steps that a resumed run repeats.
        Disruption::RequestsHeld | Disruption::Kubelet | Disruption::SnapshotsMoved | Disruption::Disconnect => {
            ever_shown.contains(&key)
        }
        Disruption::Restart
        | Disruption::Stop
        | Disruption::Pause
        | Disruption::Bootstrap
        | Disruption::Add
        | Disruption::Remove
        | Disruption::Discard(_)
        | Disruption::Trust
        | Disruption::UserRemoval
        | Disruption::ApiServer => spend(key),
    };
    plan.changes().filter(|change| !keys(change).all(&mut is_shown)).collect()
}
