//! etcd's programs on a host: a folder for each release, and links in `bin_dir`.

use super::static_pod::ImagePod;
use crate::host::paths;
use crate::release::Archive;
use crate::script::{Functions, Script, call};
use crate::spec::Layout;
use crate::version::Version;

static RELEASES: Functions = Functions(include_str!("releases.sh"));
const FOLDER: &str = "etcd-releases";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Etcd,
    Etcdctl,
    Etcdutl,
}

impl Tool {
    pub const ALL: [Self; 3] = [Self::Etcd, Self::Etcdctl, Self::Etcdutl];

    pub fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::Etcdctl => "etcdctl",
            Self::Etcdutl => "etcdutl",
        }
    }

    pub fn is_in(self, version: Version) -> bool {
        self != Self::Etcdutl || version >= Version::v3(5, 0)
    }
}

impl Layout {
    pub fn releases_dir(&self) -> String {
        format!("{}/{FOLDER}", self.bin_dir)
    }

    pub fn release_dir(&self, version: Version) -> String {
        format!("{}/{version}", self.releases_dir())
    }

    pub fn tool(&self, version: Version, tool: Tool) -> String {
        format!("{}/{}", self.release_dir(version), tool.name())
    }

    /// In `bin_dir`: a link to the newest release in use, or the program itself where Kubespray put it.
    pub fn linked_tool(&self, tool: Tool) -> String {
        format!("{}/{}", self.bin_dir, tool.name())
    }

    /// `etcdctl` with the host's certificate.
    pub fn wrapper(&self) -> String {
        format!("{}/etcdctl.sh", self.bin_dir)
    }
}

/// The release that a command line runs a program of.
pub(super) fn named_in(command: &str) -> Option<Version> {
    command.rsplit_once(&format!("/{FOLDER}/"))?.1.split_once('/')?.0.parse().ok()
}

/// The `bin_dir` that a program of etcd's is in, by itself or in its release's folder.
pub fn bin_dir_of(program: &str) -> Option<String> {
    let folder = program.strip_suffix("/etcd").filter(|folder| folder.starts_with('/'))?;
    Some(folder.rsplit_once(&format!("/{FOLDER}/")).map_or(folder, |(folder, _)| folder).to_owned())
}

/// Makes the release's folder from programs that are on the host.
pub fn copy(dir: &str, version: Version, programs: &[String]) -> Script {
    install(dir, version, call!(RELEASES, "copy_programs").with(programs))
}

/// Prints a line that begins with each program's SHA-256.
pub fn hash(programs: &[String]) -> Script {
    call!(RELEASES, "hash_programs").with(programs)
}

pub fn read(program: &str) -> Script {
    call!(RELEASES, "read_program", program)
}

/// Makes the release's folder from an image, which the kubelet must therefore be able to run.
pub fn take_from_image(dir: &str, version: Version, pod: &ImagePod) -> Script {
    install(dir, version, pod.copy_programs(dir))
}

/// Makes the release's folder from the archive on standard input.
pub fn unpack(dir: &str, version: Version, archive: &Archive, compressed: bool) -> Script {
    let binaries = || archive.binaries.iter();
    let unpack = call!(RELEASES, "unpack_programs", if compressed { "-xzf" } else { "-xf" })
        .with(binaries().map(|binary| &binary.entry));
    let take = binaries().map(|binary| call!(RELEASES, "take_program", binary.entry, binary.name, binary.size));
    install(dir, version, unpack + take.collect())
}

fn install(dir: &str, version: Version, fill: Script) -> Script {
    call!(RELEASES, "begin_release", paths::parent(dir)) + fill + call!(RELEASES, "finish_release", dir, version)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_first_run_from_a_fixed_path_and_leaves_nothing_there() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().to_str().unwrap();
        std::fs::write(format!("{root}/etcd"), format!("#!/bin/sh\necho $0 >{root}/ran\necho etcd Version: 3.6.1\n"))
            .unwrap();
        std::fs::create_dir_all(format!("{root}/releases/.staging-3.6.1/left-by-a-power-cut")).unwrap();
        for (patch, is_right) in [(1, true), (2, false)] {
            let version = Version::v3(6, patch);
            let script = copy(&format!("{root}/releases/{version}"), version, &[format!("{root}/etcd")]);
            let output = std::process::Command::new("sh").args(["-c", &script.text()]).output().unwrap();
            assert_eq!(output.status.success(), is_right, "{output:?}");
            let ran = std::fs::read_to_string(format!("{root}/ran")).unwrap();
            assert_eq!(ran, format!("{root}/releases/.staging-{version}/etcd\n"));
            let left = std::fs::read_dir(format!("{root}/releases")).unwrap().map(|entry| entry.unwrap().file_name());
            assert_eq!(left.collect::<Vec<_>>(), ["3.6.1"]);
        }
    }
}
