//! Slips in a static pod's manifest, and data that a container would take with it.

use crate::diagnostic::finding::{Code, Finding};
use crate::host::paths;
use crate::kubernetes::{Flaw, Manifest};
use crate::observe::{HostFacts, Process, Supervisor};
use crate::spec::Kind;

const SAVE: &str = "first save what it holds with `etcdform backup create --out FILE`";

/// Why the member's manifest does not run it as kubeadm's does.
pub fn manifest_slip(host: &str, facts: &HostFacts, kind: &Kind) -> Option<Finding> {
    let path = paths::static_pod_manifest(kind);
    let text = facts.text(&path).filter(|_| !facts.has_own_definition(kind))?;
    let Some(manifest) = Manifest::parse(text) else {
        let Flaw { line, what, correction } = Manifest::flaw(text);
        let place = line.map_or_else(|| path.clone(), |line| format!("line {line} of {path}"));
        let message = format!("{place} on {host} {what}, so the kubelet cannot parse that manifest");
        return Some(Code::ManifestInvalid.for_person(message, format!("{correction}; the kubelet then starts etcd")));
    };
    let folder = manifest.flag("data-dir").filter(|folder| manifest.host_path(folder).is_none())?;
    let line = text.lines().position(|line| line.contains("data-dir") && !line.trim_start().starts_with('#'))? + 1;
    let mount = manifest.mount_of("etcd-data").unwrap_or(kind.data_dir);
    let correction = format!(
        "set --data-dir={mount} in line {line} of {path}; to use another directory of the host, change the volume's hostPath"
    );
    let cause = format!("--data-dir={folder} is in no volume from the host");
    Some(match facts.service(kind).process {
        Some(_) => inside_container(host, kind, format!("{SAVE}; then {correction}")).detail(cause),
        None => Code::ManifestInvalid.for_person(format!("in {path} on {host}, {cause}"), correction),
    })
}

/// Either of the two, whatever runs the member.
pub fn of(host: &str, facts: &HostFacts, kind: &Kind) -> Option<Finding> {
    let is_unmounted = |process: &Process| {
        process.supervisor == Supervisor::Container
            && process.origin.as_ref().is_some_and(|origin| origin.keeps_data_in_its_root())
    };
    let task = || format!("{SAVE}; then give its data directory a volume, one member at a time");
    let in_container = facts.service(kind).process.filter(is_unmounted).map(|_| inside_container(host, kind, task()));
    manifest_slip(host, facts, kind).or(in_container)
}

fn inside_container(host: &str, kind: &Kind, task: String) -> Finding {
    let message =
        format!("EMERGENCY: {} on {host} keeps its data inside its container, and loses it with that", kind.name);
    let back = "bring the data back last, with `etcdform restore FILE` unless other members still serve it";
    Code::DataInContainer.for_person(message, format!("{task}; {back}"))
}
