//! What stays kubeadm's job, and what keeps kubeadm from undoing etcdform's.

use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::host::edit::{Content, Edit, Permissions};
use crate::kubernetes::{ClusterConfiguration, KUBESPRAY_CONFIGURATION};
use crate::observe::KubeadmConfig;
use crate::plan::draft::Draft;
use crate::plan::{Change, KubeadmConfigUpdate, Op};
use crate::refusal::{Reason, Refusal};
use crate::site::kubeadm_config::{self, Amendment, Occasion};
use crate::site::{ClusterState, MemberState};
use crate::spec::Deployment;

const CONFIG_MAP: &str = "kubeadm-config";

pub(super) fn require_manifest(state: &ClusterState, member: &MemberState) -> Result<(), Refusal> {
    if member.lacks_manifest() {
        return Err(Reason::KubeadmsJob.because(diagnose::absent_manifest(state, member)));
    }
    Ok(())
}

/// Members for which kubeadm has written no manifest. They hold up no other work, but a run that has none is refused.
pub(super) fn report_absent_manifests(draft: &mut Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let (request, is_idle) = (draft.given.request, draft.plan.changes().all(|change| change.cluster().is_none()));
    for member in state.members.iter().filter(|member| member.lacks_manifest()) {
        if !draft.concerns(&member.host.name) {
            continue;
        }
        let finding = diagnose::absent_manifest(state, member);
        if is_idle && !request.prune && !draft.is_finishing() {
            return Err(Reason::KubeadmsJob.because(finding));
        }
        draft.leave_undone(finding);
    }
    Ok(())
}

/// Writes into kubeadm's ConfigMap what the members and API servers now run with.
pub(super) fn keep_config_in_step(draft: &mut Draft<'_>, occasion: Occasion) {
    let spec = draft.given.spec;
    let current = match &draft.kubeadm_config {
        KubeadmConfig::Read(current) => current.clone(),
        KubeadmConfig::Absent => return,
        KubeadmConfig::Unread(why) => {
            let mut members = draft.site.clusters.iter().flat_map(|state| &state.members);
            let names_any = members.any(|member| member.is_kubeadms() && !member.named_settings().is_empty());
            let problem = Diagnostic::new(format!("{CONFIG_MAP} cannot be read, so kubeadm may undo what this sets"));
            if occasion.changed_version {
                let hint = "once an API server answers, set etcd_version and run `etcdform apply`";
                draft.warn(problem.detail(why).hint(hint));
            } else if occasion.set_endpoints || names_any {
                draft.warn(problem.detail(why).hint("run this again once an API server answers"));
            }
            return;
        }
    };
    let amendment = kubeadm_config::amend(spec, &draft.site, &draft.hosts, &current, occasion);
    if !amendment.omitted.is_empty() {
        let message = format!("{CONFIG_MAP} cannot hold every setting, so `kubeadm upgrade` will drop some");
        draft.warn(Diagnostic::new(message).details(&amendment.omitted).hint("run `etcdform apply` after it"));
    }
    let api_servers = KubeadmConfig::api_servers(spec, draft.given.facts);
    let host = api_servers.iter().map(|(host, _)| host.clone()).find(|host| draft.allows(host));
    let (Some(host), [_, ..]) = (host, &amendment.changes[..]) else { return };
    advise(draft, &current, &amendment);
    let edit = Edit::Write {
        path: CONFIG_MAP.into(),
        content: Content::Text(amendment.configuration.text().into()),
        permissions: Permissions::root(0),
        before: Some(current.text().into()),
    };
    let op = Op::UpdateKubeadmConfig(Box::new(KubeadmConfigUpdate { edit, api_servers }));
    draft.flush();
    draft.queue(CONFIG_MAP, Change { host, why: amendment.changes.join("; "), op });
    draft.flush();
    draft.kubeadm_config = KubeadmConfig::Read(amendment.configuration);
}

fn advise(draft: &mut Draft<'_>, before: &ClusterConfiguration, amendment: &Amendment) {
    if before.etcd_value("imageTag").is_none() && amendment.configuration.etcd_value("imageTag").is_some() {
        let message =
            format!("{CONFIG_MAP} now names etcd's image, so `kubeadm upgrade` no longer changes its version");
        draft.note(Diagnostic::new(message).hint("from now on use `etcdform upgrade` for that, and set etcd_version"));
    }
    let is_kubesprays = draft.given.spec.deployment == Some(Deployment::Kubeadm)
        || draft.hosts.values().any(|facts| facts.has(KUBESPRAY_CONFIGURATION));
    if is_kubesprays && !amendment.for_kubespray.is_empty() {
        let variables = amendment.for_kubespray.iter().map(|(name, value)| format!("{name}: {value}"));
        draft.note(
            Diagnostic::new(format!("Kubespray writes {CONFIG_MAP} anew from its own variables"))
                .details(variables)
                .hint("if Kubespray built this cluster, add these to its inventory"),
        );
    }
}
