//! Finds what would stop etcd on a host, before anything is changed.

use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::Finding;
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Disk, Lifecycle, Management, MemberState, packaged};
use crate::spec::{KINDS, Kind};
use crate::units::list;

pub fn hosts(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let clusters = draft.clusters()?;
    for host in draft.reachable_hosts() {
        if let Some(skew) = diagnose::clock_skew(&host.name, draft.host(&host.name)?) {
            draft.warn(skew);
        }
        let left =
            diagnose::left_to_kubeadm(draft.given.spec, &host.name, draft.host(&host.name)?, draft.given.facts.now);
        left.into_iter().for_each(|finding| draft.warn(finding));
    }
    clusters.iter().for_each(|state| advise(draft, state));
    for problem in unlisted_clusters(draft) {
        draft.warn(problem.detail("it is left alone"));
    }
    require_fit(draft)?;
    super::ports::check(draft, &clusters);
    Ok(())
}

/// Each host and member is judged once in a plan, by the first task that may change it.
pub fn require_fit(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let (clusters, mut faults) = (draft.clusters()?, Vec::new());
    clusters.iter().try_for_each(|state| super::tls_move::check(draft, state))?;
    for host in &draft.given.spec.hosts {
        let is_used =
            (host.is_member || host.is_client) && draft.concerns(&host.name) && draft.hosts.contains_key(&host.name);
        if !is_used || !draft.first_time(format!("fit {}", host.name)) {
            continue;
        }
        let facts = draft.host(&host.name)?;
        faults.extend(diagnose::host_faults(host, facts, host.is_member && !clusters.is_empty()));
        for state in &clusters {
            let member = state.member(&host.name).filter(|member| !member.held && !member.lacks_manifest());
            faults.extend(member.into_iter().flat_map(|member| diagnose::member_faults(state, member, facts)));
            let observed = draft.observed.cluster(state.kind).and_then(|state| state.member(&host.name));
            let is_new = observed.is_some_and(|m| m.disk != Disk::Current) && !facts.has_own_definition(state.kind);
            // A member that the package ran and that lost its data is adopted like any other.
            let is_new = is_new && !facts.is_set_up_for_peers(state.kind);
            faults.extend(member.filter(|_| is_new).and_then(|member| packaged(member, facts)));
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(unfit(faults)) }
}

/// Clusters that run on the hosts which this command concerns, although the inventory does not enable them.
fn unlisted_clusters(draft: &Draft<'_>) -> Vec<Diagnostic> {
    let unlisted = KINDS.iter().filter(|kind| draft.given.spec.cluster(kind.name).is_none());
    let problem = |kind: &Kind| {
        let running = draft.hosts.iter().filter(|(host, facts)| draft.concerns(host) && facts.trace(kind).runs);
        let running: Vec<&String> = running.map(|(host, _)| host).collect();
        let message = format!("{} runs on {}, but the inventory does not enable it", kind.name, list(&running));
        let hint = format!("set {}cluster_enabled: true to manage it", kind.variable_prefix);
        (!running.is_empty()).then(|| Diagnostic::new(message).hint(hint))
    };
    unlisted.filter_map(problem).collect()
}

/// Nothing guards such a cluster's quorum or data, so a host is not taken down under it unless `--cluster` is explicit.
pub fn require_no_unlisted_cluster(draft: &Draft<'_>) -> Result<(), Refusal> {
    let problem = unlisted_clusters(draft).into_iter().next().filter(|_| draft.given.request.cluster.is_none());
    problem.map_or(Ok(()), |problem| Err(Reason::Mismatch.because(problem.detail("--cluster leaves it alone"))))
}

fn unfit(faults: Vec<Finding>) -> Refusal {
    if let ([_], Some(only)) = (&faults[..], faults.first()) {
        return Reason::UnfitHost.because(only.clone());
    }
    let hints: indexmap::IndexSet<String> = faults.iter().filter_map(|fault| fault.text().hint.clone()).collect();
    let hint = hints.into_iter().collect::<Vec<_>>().join("; ");
    Reason::UnfitHost
        .refuse("the hosts are not ready for etcd")
        .details(faults.iter().map(|fault| &fault.text().message))
        .hint(hint)
}

/// Says what `apply` notices and deliberately leaves as it is.
fn advise(draft: &mut Draft<'_>, state: &ClusterState) {
    let cluster = state.kind.name;
    if let Some(due) = diagnose::upgrade_due(state) {
        draft.plan.upgrade_due = true;
        draft.note(due);
    }
    if let Some(wanted) = state.spec.version.filter(|wanted| *wanted < state.version) {
        let message =
            format!("{cluster} runs {}, which is newer than the inventory's {wanted}, and stays on it", state.version);
        draft.note(Diagnostic::new(message).hint(format!("set etcd_version: {}", state.version)));
    }
    if matches!(state.lifecycle, Lifecycle::Bootstrapping(_)) && draft.given.facts.disaster.snapshot.is_none() {
        diagnose::data_loss(cluster, state.version).into_iter().for_each(|risk| draft.warn(risk));
    }
    for risk in diagnose::zone_risks(state) {
        draft.warn(risk);
    }
    for member in &state.members {
        let host = &member.host.name;
        let adopted = MemberState { management: Management::Own, ..member.clone() };
        if let Some(danger) =
            draft.hosts.get(host).filter(|_| member.disk == Disk::Current).and_then(|facts| packaged(&adopted, facts))
        {
            draft.warn(danger);
        }
        if member.held {
            draft.note(
                Diagnostic::new(format!("{host} is held down"))
                    .hint(format!("run `etcdform member start {host}` when it is ready")),
            );
        }
        if let Some(name) = member.spec.name.as_ref().filter(|name| **name != member.name) {
            draft.note(Diagnostic::new(format!(
                "{host} keeps its live name {}, although the inventory says {name}",
                member.name
            )));
        }
        if member.disk == Disk::Blank
            && member.user == "root"
            && member.spec.service_user.is_none()
            && member.host.layout.owner != "root"
        {
            let message = format!(
                "etcd will run as root on {host}, since {} cannot read the certificates there",
                member.host.layout.owner
            );
            draft.warn(Diagnostic::new(message).hint("make the member's key readable by its group"));
        }
    }
    super::adoption::explain(draft, state);
    let is_new = |member: &MemberState| member.is_kubeadms() && !state.records.members.contains_key(&member.host.name);
    if state.lifecycle == Lifecycle::Live && state.members.iter().all(is_new) {
        let message =
            "this adopts kubeadm's static pods, which stay kubeadm's: only settings that the inventory names change";
        draft.note(Diagnostic::new(message));
    }
    if let Some(operation) = &draft.site.operation {
        draft.note(diagnose::unfinished(operation));
    }
}
