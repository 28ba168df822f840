//! A folder of tiny release archives, which every story installs from.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::harness::model::process::VERSIONS;
use crate::harness::model::{formats, sha256};

pub fn folder() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("simulated-releases")
}

/// The inventory's lines that lead to it.
pub static VARIABLES: LazyLock<String> = LazyLock::new(|| {
    std::fs::create_dir_all(folder()).unwrap();
    let checksums: serde_json::Map<_, _> =
        VERSIONS.iter().map(|version| ((*version).into(), publish(version).into())).collect();
    let url = format!("file://{}/{{{{ etcd_version }}}}.tar.gz", folder().display());
    format!("etcd_download_url={url}\netcd_binary_checksums={}\n", serde_json::json!({"amd64": checksums}))
});

/// Returns the archive's checksum. It arrives by rename, since another test program may be reading it.
fn publish(version: &str) -> String {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    let program = formats::program(version);
    for name in ["etcd", "etcdctl", "etcdutl"] {
        let mut header = tar::Header::new_gnu();
        header.set_size(program.len() as u64);
        header.set_mode(0o755);
        archive.append_data(&mut header, format!("etcd-v{version}-linux-amd64/{name}"), &program[..]).unwrap();
    }
    let bytes = archive.into_inner().unwrap().finish().unwrap();
    let file = tempfile::NamedTempFile::new_in(folder()).unwrap();
    std::fs::write(&file, &bytes).unwrap();
    file.persist(folder().join(format!("{version}.tar.gz"))).unwrap();
    sha256(&bytes)
}
