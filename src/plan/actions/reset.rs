//! Takes etcd off the hosts.

use super::{remove, snapshot};
use crate::diagnostic::Diagnostic;
use crate::host::paths::{self, Storage};
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::{Reason, Refusal};
use crate::spec::{Host, KINDS, Kind};

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let (spec, request) = (draft.given.spec, draft.given.request);
    // Taking down only some members is a removal, and must be guarded as one.
    if let Some(host) = spec.members().find(|host| !draft.allows(&host.name)) {
        return Err(Reason::Quorum
            .refuse(format!("a reset takes down whole clusters, and cannot leave out {}", host.name))
            .hint("to take one host out, run `etcdform member remove HOST`"));
    }
    let kinds: Vec<&'static Kind> =
        KINDS.iter().filter(|kind| request.cluster.as_ref().is_none_or(|name| name == kind.name)).collect();
    for view in draft.selected().iter().filter(|view| !request.purge && view.has_roster) {
        snapshot::before(draft, view, "the reset", None)?;
    }
    let hosts = draft.reachable_hosts();
    for host in hosts.iter().filter(|host| host.is_member) {
        draft.edit(&host.name, |files| {
            for kind in &kinds {
                let member = spec.cluster(kind.name).and_then(|cluster| cluster.member(&host.name));
                let storage =
                    member.map_or_else(|| Storage { data_dir: kind.data_dir.into(), separate_wal: None }, Storage::of);
                remove::take_down(files, kind, &storage, request.purge);
            }
        });
    }
    draft.flush();
    for host in hosts {
        draft.edit(&host.name, |files| match request.cluster.as_ref() {
            None => uninstall(files, host, spec.certificates.managed),
            Some(name) if files.facts.record.is_some() => {
                files.amend_record("the cluster is gone", |record| drop(record.clusters.remove(name)))
            }
            Some(_) => {}
        });
    }
    if !draft.plan.is_empty() {
        draft.note(Diagnostic::new("snapshots in the backup folder and the service user are kept"));
    }
    Ok(())
}

fn uninstall(files: &mut Files<'_>, host: &Host, with_certificates: bool) {
    const WHY: &str = "reset";
    let layout = &host.layout;
    let ours = |path: &&String| {
        let name = paths::file_name(path);
        ["ca.", "ca-key.", "ca-next", "member-", "admin-", "node-", ".linked-"]
            .iter()
            .any(|start| name.starts_with(start))
    };
    let certificates: Vec<String> =
        files.facts.entries_in(&layout.cert_dir).map(|(path, _)| path).filter(ours).cloned().collect();
    certificates.iter().filter(|_| with_certificates).for_each(|path| files.delete(path, WHY));
    if host.is_member {
        for tool in paths::TOOLS.into_iter().chain(["etcdctl.sh"]) {
            files.delete(&format!("{}/{tool}", layout.bin_dir), WHY);
        }
        files.delete(&layout.releases_dir(), WHY);
    }
    // Last, so that an interrupted reset is not mistaken for hosts that never had a cluster.
    files.delete(paths::STATE_DIR, WHY);
}
