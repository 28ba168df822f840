//! What `scripts/setup` built: images, etcd archives and tools.

use std::io::Write;
use std::path::PathBuf;

pub const V3_4: &str = "3.4.23";
/// Too early to go straight to 3.6.
pub const V3_5_EARLY: &str = "3.5.16";
pub const V3_5: &str = "3.5.36";
/// What inventories ask for unless a test says otherwise. The only version that is never skipped.
pub const V3_6: &str = "3.6.17";
pub const V3_7: &str = "3.7.4";

/// Where every host sees the `etcd` and `tools` folders of [`home`], read-only.
pub const ON_HOST: &str = "/opt/lab";

pub fn home() -> PathBuf {
    std::env::var_os("ETCDFORM_LAB_HOME").map_or_else(|| "/var/cache/etcdform-lab".into(), PathBuf::from)
}

/// Holds the archive, its `SHA256SUMS`, and the programs in `bin/`.
pub fn etcd_folder(version: &str) -> PathBuf {
    home().join(format!("etcd/v{version}"))
}

pub fn etcd_archive(version: &str) -> PathBuf {
    let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    etcd_folder(version).join(format!("etcd-v{version}-linux-{arch}.tar.gz"))
}

pub fn download_url() -> String {
    let archive = "v{{ etcd_version }}/etcd-v{{ etcd_version }}-linux-{{ image_arch }}.tar.gz";
    format!("file://{}/etcd/{archive}", home().display())
}

/// Whether these parts of `scripts/setup` are there: etcd versions, images such as `kubeadm`, or tools.
/// If not, the test is reported as skipped and should return; in CI it fails.
#[must_use]
pub fn have(parts: &[&str]) -> bool {
    let exists = |part: &str| {
        [etcd_folder(part), home().join("images").join(part), home().join("tools").join(part)]
            .iter()
            .any(|folder| folder.is_dir())
    };
    let Some(missing) = parts.iter().find(|part| !exists(part)) else { return true };
    assert!(std::env::var_os("CI").is_none_or(|ci| ci.is_empty()), "{missing} is not set up");
    // Written past the test runner, which would hide the output of a test that passes.
    let notice = format!("skipped: {} needs {missing}\n", std::thread::current().name().unwrap_or("a test"));
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
    false
}
