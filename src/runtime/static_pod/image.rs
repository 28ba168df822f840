//! etcd's image: its tags, and a short-lived pod that proves that a host can run one and gives its programs.

use serde_json::json;

use super::pod::Pod;
use crate::kubernetes::kubeadm::version_in;
use crate::kubernetes::{MANIFEST_DIR, Manifest};
use crate::script::{Functions, Script, call};
use crate::version::Version;

static IMAGE: Functions = Functions(include_str!("image.sh"));

/// A gateway to nowhere keeps running, and needs neither a disk nor a known port.
const IDLE: [&str; 4] = ["gateway", "start", "--listen-addr=127.0.0.1:0", "--endpoints=127.0.0.1:1"];

/// The image for a version: the manifest's own, else with the inventory's tag, else with one spelled like its own.
pub(super) fn for_version(manifest: &Manifest, version: Version, named: Option<&str>) -> String {
    let own = manifest.image_tag().unwrap_or_default();
    let spelled = || {
        let ending = match own.split_once('-') {
            // Kubernetes counts its builds of each release from 0.
            Some((_, build)) if build.parse::<u32>().is_ok() => "-0".to_owned(),
            Some((_, variant)) => format!("-{variant}"),
            None if version_in(own).is_some() => String::new(),
            None => "-0".to_owned(),
        };
        format!("{}{version}{ending}", if own.starts_with('v') { "v" } else { "" })
    };
    match named.filter(|tag| version_in(tag) == Some(version)) {
        _ if version_in(own) == Some(version) => manifest.image().to_owned(),
        Some(tag) => manifest.image_with(tag),
        None => manifest.image_with(&spelled()),
    }
}

/// The pod that runs an image for a moment.
#[derive(Clone, Debug)]
pub struct ImagePod {
    pub image: String,
    pod: Pod,
    text: String,
}

impl ImagePod {
    /// A power cut may leave it there.
    pub fn manifest() -> String {
        format!("{MANIFEST_DIR}/etcdform-image.yaml")
    }

    /// `suffix` makes its name new, since the kubelet starts no pod while it waits for a namesake to end.
    pub(super) fn new(member: &Manifest, image: String, suffix: &str) -> Self {
        let program = member.command_line().into_iter().next().filter(|word| !word.starts_with('-'));
        let command: Vec<&str> = [program.as_deref().unwrap_or("etcd")].into_iter().chain(IDLE).collect();
        let name = format!("etcdform-image-{suffix}");
        let container = json!({
            "name": "image",
            "image": image,
            "imagePullPolicy": member.image_pull_policy().unwrap_or("IfNotPresent"),
            "command": command,
        });
        let text = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "namespace": "kube-system"},
            "spec": {
                "hostNetwork": true,
                "priorityClassName": "system-node-critical",
                "terminationGracePeriodSeconds": 1,
                "containers": [container],
            },
        });
        let marks = IDLE.map(str::to_owned).into();
        let pod = Pod { manifest: Self::manifest(), name, container: "image".into(), program: "etcd", marks };
        Self { image, pod, text: text.to_string() }
    }

    /// Leaves the programs in the current folder. Any that the image lacks are kept from `release_dir`.
    pub(in crate::runtime) fn copy_programs(&self, release_dir: &str) -> Script {
        self.pod.choose() + call!(IMAGE, "copy_from_image", self.text, self.pod.name, self.image, release_dir)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_tag_is_spelled_like_the_old_one() {
        let to = Version::v3(6, 5);
        for (own, named, expected) in [
            ("r.invalid/etcd:3.5.16-2", None, "r.invalid/etcd:3.6.5-0"),
            ("r.invalid/etcd:v3.5.16", None, "r.invalid/etcd:v3.6.5"),
            ("r.invalid/etcd:v3.5.16-arm64", None, "r.invalid/etcd:v3.6.5-arm64"),
            ("r.invalid/etcd:3.5.16-0@sha256:00", Some("3.6.5-1"), "r.invalid/etcd:3.6.5-1"),
            ("r.invalid/etcd:3.5.16-0", Some("3.6.4-1"), "r.invalid/etcd:3.6.5-0"),
            ("r.invalid/etcd:3.6.5-3@sha256:00", Some("3.6.5-1"), "r.invalid/etcd:3.6.5-3@sha256:00"),
            ("r.invalid/etcd:v3.5.16", Some("v3.6.5@sha256:11"), "r.invalid/etcd:v3.6.5@sha256:11"),
            ("r.invalid:5000/etcd", None, "r.invalid:5000/etcd:3.6.5-0"),
        ] {
            let pod = json!({"kind": "Pod", "spec": {"containers": [{"image": own}]}}).to_string();
            assert_eq!(for_version(&Manifest::parse(&pod).unwrap(), to, named), expected);
        }
    }
}
