//! Takes etcd off the hosts.

use super::{lost, retire, snapshot};
use crate::diagnostic::Diagnostic;
use crate::host::paths::{self, Storage};
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::{Change, ClusterOp, ClusterRef, Consequence, Op, Scope, TakeDown};
use crate::refusal::{Reason, Refusal};
use crate::runtime::Tool;
use crate::site::run_by_something_else;
use crate::site::veto::KnownCas;
use crate::spec::{Host, KINDS, Kind};

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    draft.site.clusters.iter().try_for_each(|state| state.require_may_reset())?;
    super::check::require_no_unlisted_cluster(draft)?;
    let (spec, request) = (draft.given.spec, draft.given.request);
    // Taking down only some members is a removal, and must be guarded as one.
    if let Some(host) = spec.members().find(|host| !draft.allows(&host.name)) {
        return Err(Reason::Quorum
            .refuse(format!("a reset takes down whole clusters, and cannot leave out {}", host.name))
            .hint("to take one host out, run `etcdform member remove HOST`"));
    }
    let kinds: Vec<&'static Kind> =
        KINDS.iter().filter(|kind| request.cluster.as_ref().is_none_or(|name| name == kind.name)).collect();
    kinds.iter().try_for_each(|kind| require_managed(draft, kind))?;
    for (host, kind) in spec.members().flat_map(|host| kinds.iter().map(move |kind| (&host.name, kind))) {
        draft.hosts.get(host).and_then(|facts| run_by_something_else(host, facts, kind)).map_or(Ok(()), Err)?;
    }
    lost::check_names(draft)?;
    for state in &draft.selected() {
        if request.purge {
            snapshot::waive(draft, state.kind.name);
        }
        lost::require_own_hosts(draft, state)?;
        // Such members would lose their quorum, and their clients the certificates.
        let mut outsiders = state.absent_members();
        outsiders.retain(|absent| state.member(&absent.label).is_none());
        lost::require_gone(draft, state, &outsiders, "resetting")?;
    }
    stop_together(draft, &kinds);
    let hosts = draft.reachable_hosts();
    for host in hosts.iter().filter(|host| host.is_member) {
        let clusters: Vec<ClusterRef> = kinds.iter().map(|kind| reference(draft, kind, host)).collect();
        draft.edit(&host.name, |files| {
            for cluster @ ClusterRef { kind, .. } in &clusters {
                let member = spec.cluster(kind.name).and_then(|cluster| cluster.member(&host.name));
                let storage =
                    member.map_or_else(|| Storage { data_dir: kind.data_dir.into(), separate_wal: None }, Storage::of);
                let disposal = if request.purge { TakeDown::Purge(storage) } else { TakeDown::SetAside(storage) };
                retire::take_down(files, cluster, Scope::WholeCluster, disposal);
            }
        });
    }
    draft.flush();
    // Members come last, since their records are what tells this site's client hosts from another's.
    let (members, clients): (Vec<&Host>, Vec<&Host>) = hosts.into_iter().partition(|host| host.is_member);
    let cas = KnownCas::of(spec, draft.given.facts);
    for hosts in [clients, members] {
        for host in hosts {
            draft.edit(&host.name, |files| match request.cluster.as_ref() {
                None => {
                    let are_ours = host.is_member || cas.cover(host, files.facts);
                    if are_ours || files.facts.record.is_some() {
                        uninstall(files, host, spec.certificates.managed && are_ours);
                    }
                }
                Some(name) if files.facts.record.is_some() => {
                    files.amend_record("the cluster is gone", |record| drop(record.clusters.remove(name)))
                }
                Some(_) => {}
            });
        }
        draft.flush();
    }
    if !draft.plan.is_empty() {
        if request.cluster.is_none() && spec.certificates.managed {
            draft.foretell(Consequence::CertificatesDeleted);
        }
        draft.note(Diagnostic::new("snapshots in the backup directory and the service user are kept"));
    }
    Ok(())
}

fn require_managed(draft: &Draft<'_>, kind: &Kind) -> Result<(), Refusal> {
    let is_unmanaged = draft.given.spec.cluster(kind.name).is_some_and(|cluster| !cluster.managed);
    if !is_unmanaged || !draft.hosts.values().any(|facts| facts.hosts(kind)) {
        return Ok(());
    }
    let variable = format!("{}cluster_setup", kind.variable_prefix);
    Err(Reason::Usage
        .refuse(format!("{variable} is false, so etcdform does not take down {}", kind.name))
        .hint(format!("pass `-e {variable}=true` to reset it all the same")))
}

fn reference(draft: &Draft<'_>, kind: &'static Kind, host: &Host) -> ClusterRef {
    draft.site.cluster(kind).map_or_else(|| ClusterRef::unknown(kind), |state| state.reference(Some(&host.name)))
}

fn stop_together(draft: &mut Draft<'_>, kinds: &[&'static Kind]) {
    for host in draft.given.spec.members() {
        for kind in kinds {
            if draft.hosts.get(&host.name).is_none_or(|facts| facts.service(kind).process.is_none()) {
                continue;
            }
            let op = Op::Cluster(
                reference(draft, kind, host),
                Box::new(ClusterOp::TakeDown(TakeDown::Kill, Scope::WholeCluster)),
            );
            let change = Change { host: host.name.clone(), why: "with every other member".into(), op };
            draft.queue(&format!("{} {}", kind.name, host.name), change);
        }
    }
    draft.flush();
}

fn uninstall(files: &mut Files<'_>, host: &Host, with_certificates: bool) {
    const WHY: &str = "reset";
    let layout = &host.layout;
    let (cas, mut doomed_cas) = (files.facts.certificates(&layout.ca().certificate), Vec::new());
    let ours = |path: &&String| {
        let name = paths::file_name(path);
        ["ca.", "ca-key.", "ca-next", "member-", "admin-", "node-", ".linked-"]
            .iter()
            .any(|start| name.starts_with(start))
    };
    let certificates: Vec<String> =
        files.facts.entries_in(&layout.cert_dir).map(|(path, _)| path).filter(ours).cloned().collect();
    certificates.iter().filter(|_| with_certificates).for_each(|path| files.delete(path, WHY));
    for one in host.client_certificates.iter().filter(|_| with_certificates) {
        if files.facts.certificates(&one.ca_file()).iter().any(|ca| cas.contains(ca)) {
            [one.pair().key, one.pair().certificate].iter().for_each(|path| files.delete(path, WHY));
            doomed_cas.push(one.ca_file());
        }
    }
    doomed_cas.iter().chain([&layout.revocation_list()]).for_each(|path| files.delete(path, WHY));
    if host.is_member {
        for path in Tool::ALL.map(|tool| layout.linked_tool(tool)).into_iter().chain([layout.wrapper()]) {
            files.delete(&path, WHY);
        }
        files.delete(&layout.releases_dir(), WHY);
    }
    // Last, so that an interrupted reset is not mistaken for hosts that never had a cluster.
    files.delete(paths::STATE_DIR, WHY);
}
