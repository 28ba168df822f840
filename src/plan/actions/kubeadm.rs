//! What stays kubeadm's job, and what keeps kubeadm from undoing etcdform's.

use crate::diagnose;
use crate::diagnostic::Diagnostic;
use crate::host::edit::{Content, Edit, Permissions};
use crate::kubernetes::kubeadm::Kubeadm;
use crate::kubernetes::{ClusterConfiguration, KUBESPRAY_CONFIGURATION};
use crate::observe::{KubeadmConfig, KubeadmSetup};
use crate::plan::draft::Draft;
use crate::plan::{Change, KubeadmConfigUpdate, Op};
use crate::refusal::{Reason, Refusal};
use crate::runtime::static_pod::ApiServer;
use crate::site::kubeadm_config::{self, Amendment, Occasion};
use crate::site::{ClusterState, MemberState, cluster_api, kubeadm_pin};
use crate::spec::Deployment;
use crate::units::list;
use crate::version::Version;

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
pub(super) fn keep_config_in_step(draft: &mut Draft<'_>, mut occasion: Occasion) {
    let spec = draft.given.spec;
    // Cluster API writes the ConfigMap itself, before each machine joins.
    if cluster_api::sign(&draft.observed, draft.given.facts).is_some() {
        return;
    }
    if let KubeadmConfig::Read(before) = &draft.given.baseline.kubeadm_config {
        occasion.chose_version |= draft.is_finishing() && before.configuration.etcd_value("imageTag").is_some();
    }
    let setup = match &draft.kubeadm_config {
        KubeadmConfig::Read(setup) => setup.clone(),
        KubeadmConfig::Absent => return,
        KubeadmConfig::Unread(why) => {
            let mut members = draft.site.clusters.iter().flat_map(|state| &state.members);
            let names_any = members.any(|member| member.is_kubeadms() && !member.named_settings().is_empty());
            let problem = Diagnostic::new(format!("{CONFIG_MAP} cannot be read, so kubeadm may undo what this sets"));
            if occasion.chose_version {
                let hint = "once an API server answers, set etcd_version and run `etcdform apply`";
                draft.warn(problem.detail(why).hint(hint));
            } else if occasion.set_endpoints || names_any {
                draft.warn(problem.detail(why).hint("run this again once an API server answers"));
            }
            return;
        }
    };
    let amendment = kubeadm_config::amend(spec, &draft.site, &draft.hosts, &setup, occasion);
    if !amendment.omitted.is_empty() {
        let message = format!("{CONFIG_MAP} cannot hold every setting, so `kubeadm upgrade` will drop some");
        draft.warn(Diagnostic::new(message).details(&amendment.omitted).hint("run `etcdform apply` after it"));
    }
    update(draft, setup, amendment);
    note_pin(draft);
}

fn update(draft: &mut Draft<'_>, mut setup: KubeadmSetup, amendment: Amendment) {
    let current = &setup.configuration;
    let api_servers = KubeadmConfig::api_servers(draft.given.spec, draft.given.facts);
    let host = api_servers.iter().map(|(host, _)| host.clone()).find(|host| draft.allows(host));
    let (Some(host), [_, ..]) = (host, &amendment.changes[..]) else { return };
    advise(draft, current, &amendment);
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
    setup.configuration = amendment.configuration;
    warn_of_next_release(draft, &setup);
    draft.kubeadm_config = KubeadmConfig::Read(setup);
}

/// So that a restore can put the tag back, even when the ConfigMap could not be read before it.
fn note_pin(draft: &mut Draft<'_>) {
    let (KubeadmConfig::Read(setup), Some(state)) = (&draft.kubeadm_config, draft.site.clusters.first()) else {
        return;
    };
    let is_pinned = setup.configuration.etcd_value("imageTag").is_some();
    if !is_pinned && kubeadm_pin::was_lost_in_restore(state, &draft.hosts) {
        return;
    }
    let (path, note) = (kubeadm_pin::note_path(state), kubeadm_pin::note(state));
    let hosts: Vec<String> = kubeadm_pin::keepers(state).filter(|host| draft.allows(host)).cloned().collect();
    for host in hosts {
        draft.edit(&host, |files| match is_pinned {
            true => files.file(&path, Content::Text(note.clone()), Permissions::root(0o600)),
            false => files.delete(&path, "kubeadm chooses etcd's version again"),
        });
    }
    draft.flush();
}

fn warn_of_next_release(draft: &mut Draft<'_>, setup: &KubeadmSetup) {
    if let Some(finding) = diagnose::kubeadm_version(setup, &draft.site, &draft.hosts) {
        return draft.warn(finding);
    }
    let running = draft.site.clusters.first().and_then(|state| state.members.first()).map(|member| member.version);
    let (Some(running), Some(next)) = (running, setup.releases().last().map(|newest| newest.next())) else { return };
    let clashes = kubeadm_config::writer(&setup.configuration, next, running).clashes(&setup.configuration.settings());
    if !clashes.is_empty() {
        let message = format!("{next} needs other names in {CONFIG_MAP} for {}", list(clashes));
        let hint = format!("run `etcdform apply` once {next} is on the control plane, and before `kubeadm upgrade`");
        draft.warn(Diagnostic::new(message).hint(hint));
    }
}

/// Refuses to move to a series for which the cluster's kubeadm would write a manifest that etcd refuses.
pub(super) fn require_runnable(draft: &mut Draft<'_>, state: &ClusterState, to: Version) -> Result<(), Refusal> {
    let observed = || state.members.iter().filter_map(|member| draft.hosts.get(&member.host.name));
    let Some(pod) = observed().find_map(|facts| facts.pod(state.kind)) else { return Ok(()) };
    let Some(tag) = pod.tag_for(to, state.spec.image_tag.as_deref()) else { return Ok(()) };
    let releases = match &draft.kubeadm_config {
        KubeadmConfig::Read(setup) if setup.configuration.external_endpoints().is_none() => setup.releases(),
        // An API server has the version of the kubeadm that wrote its manifest.
        _ => observed().filter_map(|facts| Kubeadm::of(ApiServer::manifest(facts)?.image_tag()?)).collect(),
    };
    if pod.manifest().image().contains('@') && !tag.contains('@') {
        let message = format!("the members' image has a digest, and {tag} has none");
        draft.warn(Diagnostic::new(message).hint(format!("to keep one, set etcd_image_tag: {tag}@sha256:DIGEST")));
    }
    // A move that was begun must be finished, and a patch release makes nothing worse.
    let is_there = state.members.iter().any(|member| member.version.series() == to.series());
    let Some(release) = kubeadm_pin::refused_under(&releases, &tag).filter(|_| !is_there) else { return Ok(()) };
    let hint = if to < Version::v3(6, 0) {
        "stay on 3.6 or later"
    } else if kubeadm_pin::refused_under(&releases, kubeadm_pin::without_digest(&tag)).is_none() {
        "take the digest out of etcd_image_tag, since this kubeadm cannot tell the version of such a tag"
    } else {
        "upgrade Kubernetes first"
    };
    Err(Reason::Version
        .refuse(format!("{release} gives etcd flags that {to} does not know"))
        .detail("the next `kubeadm upgrade` or `kubeadm join` would write a manifest on which etcd does not start")
        .hint(hint))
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
