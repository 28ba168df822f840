//! Recognises a member that the kubelet runs, from its process and its manifest.

use std::sync::Arc;

use crate::digest::sha256;
use crate::host::paths;
use crate::kubernetes::Manifest;
use crate::observe::{Container, Digests, HostFacts, Process, Service, Supervisor};
use crate::runtime::static_pod::{self, StaticPod};
use crate::runtime::{Runtime, systemd::Systemd};
use crate::spec::Kind;

/// Leaves `service` as it is unless the member is a static pod that etcdform can stop and start.
pub(super) fn recognise(kind: &Kind, facts: &HostFacts, service: &mut Service, container: Container) {
    let path = paths::static_pod_manifest(kind);
    let is_pod = match &service.process {
        Some(process) => process.supervisor == Supervisor::StaticPod,
        // etcdform disables its own unit to hold a member down, which must not revive a manifest that was left over.
        None if Systemd::of(kind).definition(facts).release.is_some() => false,
        None => !service.enabled || !facts.has(&Systemd::of(kind).main_path()),
    };
    if !is_pod {
        return;
    }
    let manifest = facts.text(&path).and_then(Manifest::parse);
    let Some(pod) = manifest.and_then(|manifest| StaticPod::new(kind, manifest)) else { return };
    if let Some(process) = &mut service.process {
        let is_named = |flag: &str, name: &str| pod.manifest().flag(flag).as_ref() == process.settings.get(name);
        if !is_named("name", "ETCD_NAME") || !is_named("data-dir", "ETCD_DATA_DIR") {
            return;
        }
        take_over(process, &pod, facts, &container);
    }
    service.enabled = !facts.has(&static_pod::held(&path));
    service.crashing = service.process.is_none() && !facts.has(&static_pod::parked(&path));
    (service.is_starting, service.setup) = (false, None);
    service.user = Some("root".into());
    service.pod = Some(Arc::new(pod.with_programs(container.programs)));
}

fn take_over(process: &mut Process, pod: &StaticPod, facts: &HostFacts, container: &Container) {
    let (path, next) = (pod.main_path(), pod.definition(facts).settings);
    process.settings = pod.as_on_host(std::mem::take(&mut process.settings));
    // The rest of its environment is the kubelet's, which names each Service there. One may be called etcd.
    process.settings.retain(|name, _| next.contains_key(name) || container.flags.contains(name));
    let digest = |path: &str, is_current: bool| match facts.text(path) {
        Some(text) if is_current => sha256(text),
        _ => String::new(),
    };
    let ca = process.settings.get("ETCD_TRUSTED_CA_FILE").map(|ca| digest(ca, !container.has_newer_ca));
    process.started_with = Some(Digests {
        files: [(path.clone(), digest(&path, process.settings == next))].into(),
        ca: ca.unwrap_or_default(),
    });
    process.supervisor = Supervisor::Runtime;
    process.invocation = format!("{}-{}", process.pid, container.start);
}
