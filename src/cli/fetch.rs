//! `fetch`: fills a folder with verified archives, to carry to a site without internet access.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::json;
use url::Url;

use crate::diagnostic::Diagnostic;
use crate::release::{SUMS_FILE, Store, parse_sums, shown};
use crate::spec::ReleaseSource;

const NAME_TEMPLATE: &str = "etcd-v{{ etcd_version }}-linux-{{ image_arch }}.tar.gz";

/// `--dry-run`: the text to print.
pub fn preview(sources: &[ReleaseSource], json: bool) -> String {
    let urls: Vec<String> = sources.iter().map(|source| shown(&source.url)).collect();
    match json {
        true => format!("{:#}\n", json!({"archives": [], "urls": urls})),
        false => urls.iter().map(|url| format!("Would download {url}\n")).collect(),
    }
}

/// Adds to what `out` already holds, and gives the text to print.
pub async fn save(store: &Store, sources: &[ReleaseSource], out: &Path, json: bool) -> Result<String, Diagnostic> {
    let archives = futures::future::try_join_all(sources.iter().map(|source| store.get(source))).await?;
    let failed = |error: io::Error| Diagnostic::new(format!("cannot write to {}: {error}", out.display()));
    let folder = fs::create_dir_all(out).and_then(|()| out.canonicalize()).map_err(failed)?;
    // Another `fetch` into this folder would otherwise lose its lines of the list.
    let _turn = File::open(&folder).inspect(|folder| drop(folder.lock())).map_err(failed)?;
    let listed = match fs::read(folder.join(SUMS_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        bytes => String::from_utf8_lossy(&bytes.map_err(failed)?).into_owned(),
    };
    let mut sums: BTreeMap<_, _> =
        parse_sums(&listed).map(|(name, sha256)| (name.trim_start_matches("./").to_owned(), sha256)).collect();

    let mut saved = BTreeMap::new();
    for (source, archive) in sources.iter().zip(archives) {
        let name = format!("etcd-v{}-linux-{}.tar.gz", source.version, source.arch);
        File::open(&archive.path).and_then(|file| write_whole(&folder, &name, file)).map_err(failed)?;
        let (version, arch, sha256) = (source.version, source.arch, archive.sha256);
        let entry = json!({"file": name, "version": version, "arch": arch, "sha256": sha256, "size": archive.size});
        sums.insert(name.clone(), sha256);
        saved.insert(name, entry);
    }
    let list: String = sums.iter().map(|(name, sha256)| format!("{sha256}  {name}\n")).collect();
    write_whole(&folder, SUMS_FILE, list.as_bytes()).map_err(failed)?;

    let base = Url::from_directory_path(&folder).map_err(|()| failed(io::ErrorKind::InvalidInput.into()))?;
    let url = format!("{base}{NAME_TEMPLATE}");
    if json {
        let archives: Vec<_> = saved.values().collect();
        let report = json!({"folder": folder.to_string_lossy(), "archives": archives, "etcd_download_url": url});
        return Ok(format!("{report:#}\n"));
    }
    let files: String = saved.keys().map(|name| format!("saved {}\n", out.join(name).display())).collect();
    Ok(format!(
        "{files}\nCarry the whole directory, with its {SUMS_FILE}, and point the inventory at it or at a web server that has it:\n  \
         etcd_download_url: \"{url}\"\n"
    ))
}

fn write_whole(folder: &Path, name: &str, mut contents: impl Read) -> io::Result<()> {
    let mut staged = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o644)).tempfile_in(folder)?;
    io::copy(&mut contents, &mut staged)?;
    staged.as_file().sync_all()?;
    staged.persist(folder.join(name))?;
    Ok(())
}
