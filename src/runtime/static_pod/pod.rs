//! Any static pod: where its manifest is parked, and the scripts that stop and start it.

use crate::host::paths;
use crate::quote::unit_argument;
use crate::script::{Functions, Script, call};

pub(super) static POD: Functions = Functions(include_str!("pod.sh"));

#[derive(Clone, Debug)]
pub(super) struct Pod {
    pub manifest: String,
    pub name: String,
    pub container: String,
    pub program: &'static str,
    /// Words that tell its process from another of the same program.
    pub marks: Vec<String>,
}

/// A file beside a manifest that the kubelet ignores, and that `kubeadm reset` clears away with it.
pub(super) fn beside(manifest: &str, ending: &str) -> String {
    format!("{}/.{}.{ending}", paths::parent(manifest), paths::file_name(manifest))
}

/// Where the manifest of a stopped pod is.
pub fn parked(manifest: &str) -> String {
    beside(manifest, "parked")
}

/// While this file exists, a parked manifest stays parked at boot.
pub fn held(manifest: &str) -> String {
    beside(manifest, "held")
}

/// Notes that kubeadm's ConfigMap names the pod's image.
pub fn pinned(manifest: &str) -> String {
    beside(manifest, "pinned")
}

/// A shell pattern. It leaves out pods such as `etcd-backup-1`: one that was made through the API has a dash after the
/// first eight digits of its ID.
pub fn log_files(pod: &str, container: &str) -> String {
    format!("/var/log/pods/kube-system_{pod}-*_????????[!-]*/{container}/*.log")
}

impl Pod {
    pub fn log_files(&self) -> String {
        log_files(&self.name, &self.container)
    }

    /// Comes before any other call on the pod.
    pub fn choose(&self) -> Script {
        call!(POD, "use_pod", self.manifest, parked(&self.manifest), self.log_files(), self.program).with(&self.marks)
    }

    /// The unit that puts a parked manifest back at boot.
    pub fn resumer(&self) -> String {
        let (manifest, parked) = (&self.manifest, parked(&self.manifest));
        format!(
            "# Written by etcdform while it has this static pod stopped.\n\
             [Unit]\n\
             Description=Put {manifest} back\n\
             Before=kubelet.service\n\
             ConditionPathExists={parked}\n\
             ConditionPathExists=!{manifest}\n\
             ConditionPathExists=!{}\n\n\
             [Service]\n\
             Type=oneshot\n\
             ExecStart=/bin/sh -c 'mv -nT \"$$1\" \"$$2\"' sh {} {}\n",
            held(manifest),
            unit_argument(&parked),
            unit_argument(manifest)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_static_pods_own_log_counts() {
        let root = tempfile::tempdir().unwrap();
        let (own, made) = (format!("etcd-cp1_{}", "c1".repeat(16)), "0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d4e5f");
        for folder in [
            format!("{own}/etcd"),
            format!("etcd-backup-29_{made}/etcd"),
            format!("etcd-backup-cp1_{}/job", "d2".repeat(16)),
        ] {
            let folder = root.path().join(format!("var/log/pods/kube-system_{folder}"));
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("0.log"), "").unwrap();
        }
        let pod = Pod {
            manifest: String::new(),
            name: "etcd".into(),
            container: "etcd".into(),
            program: "etcd",
            marks: Vec::new(),
        };
        let mut listing = std::process::Command::new("sh");
        let found = listing.current_dir(&root).args(["-c", &format!("echo .{}", pod.log_files())]).output().unwrap();
        assert_eq!(found.stdout, format!("./var/log/pods/kube-system_{own}/etcd/0.log\n").into_bytes());
    }
}
