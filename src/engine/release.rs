//! Puts a release on a host. Its folder appears whole, or not at all.

use std::io::Write;

use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::{Failure, SCRIPT_DEADLINE, TRANSFER_DEADLINE, Worker};
use crate::facts::FleetError;
use crate::host::paths;
use crate::host::quote::{shell, shell_words};
use crate::host::script::RELABEL;
use crate::plan::{Origin, Release};
use crate::release::Archive;

impl Worker<'_> {
    pub(super) async fn install(&self, host: &str, release: &Release) -> Result<(), Failure> {
        let installed = match &release.origin {
            Origin::Copies(files) => self
                .run(host, &script(release, &format!("cp {} .", shell_words(files))), SCRIPT_DEADLINE)
                .await
                .map(drop),
            Origin::Archive { arch, host_has_gzip } => {
                let archive = self
                    .engine
                    .archives
                    .get(&(release.version, *arch))
                    .ok_or_else(|| Failure::new("its archive was not fetched"))?;
                let upload =
                    tokio::time::timeout(TRANSFER_DEADLINE, self.upload(host, release, archive, *host_has_gzip));
                upload
                    .await
                    .map_err(|_| Failure::new(format!("{host}: the upload did not end")).after(TRANSFER_DEADLINE))?
            }
        };
        installed.map_err(|failure| failure.within(&format!("etcd {} could not be installed", release.version)))
    }

    /// Not under the lock's fence: on a dead link it could wait for the rest of its input, and hold up the next run.
    async fn upload(&self, host: &str, release: &Release, archive: &Archive, compressed: bool) -> Result<(), Failure> {
        let entries = shell_words(archive.binaries.iter().map(|binary| &binary.entry));
        let mut unpack = format!(
            "mkdir unpacked; tar -x{}f - -C unpacked --no-same-owner -- {entries}\n",
            if compressed { "z" } else { "" }
        );
        for binary in &archive.binaries {
            let (from, name) = (shell(&format!("unpacked/{}", binary.entry)), shell(&binary.name));
            unpack += &format!(
                "mv {from} {name}; [ \"$(stat -c %s {name})\" = {} ] || {{ echo {name} arrived cut short >&2; exit 1; }}\n",
                binary.size
            );
        }
        let script = format!("set -e\n{}", script(release, &(unpack + "rm -r unpacked")));
        let link = self.fleet().link(host).map_err(|error| Failure::on(host, error))?;
        let mut process = link.spawn(&script).await.map_err(|error| Failure::on(host, error))?;
        // If the host stops reading, its own error says why.
        let (sent, exit) = tokio::join!(send(archive, compressed, &mut process.stdin), process.exit);
        match (exit.map_err(|error| Failure::on(host, error))?, sent) {
            (exit, _) if exit.status == 0 => Ok(()),
            (exit, sent) => {
                let failure = Failure::on(host, FleetError::exited(exit.status, &exit.stderr));
                Err(sent.err().into_iter().fold(failure, Failure::detail))
            }
        }
    }
}

async fn send(archive: &Archive, compressed: bool, to: &mut (impl AsyncWrite + Unpin)) -> std::io::Result<()> {
    let copy = async {
        let mut file = tokio::fs::File::open(&archive.path).await?;
        let mut decoder = flate2::write::MultiGzDecoder::new(Vec::new());
        let mut chunk = vec![0; 256 << 10];
        loop {
            let length = file.read(&mut chunk).await?;
            let bytes = chunk.get(..length).unwrap_or_default();
            if compressed {
                to.write_all(bytes).await?;
            } else {
                decoder.write_all(bytes)?;
                decoder.flush()?;
                to.write_all(&std::mem::take(decoder.get_mut())).await?;
            }
            if length == 0 {
                return Ok(());
            }
        }
    };
    let copied = copy.await;
    copied.and(to.shutdown().await)
}

/// `fill` leaves the programs in the current folder.
fn script(release: &Release, fill: &str) -> String {
    format!(
        r#"{RELABEL}
mkdir -p {releases}; rm -rf {releases}/.staging-*; staging=$(mktemp -d {releases}/.staging-XXXXXX)
trap 'rm -rf "$staging"' EXIT; cd "$staging"
{fill}
chmod 755 . ./*
said=$(ETCD_UNSUPPORTED_ARCH=arm64 timeout 30 ./etcd --version 2>&1 </dev/null) || {{ printf 'the program does not run here: %s\n' "$said" >&2; exit 1; }}
case "$said
" in *"Version: {version}
"*) ;; *) printf 'the program is not etcd {version}: %s\n' "$said" >&2; exit 1 ;; esac
sync ./* .; cd /; rm -rf {dir}; mv -T "$staging" {dir}; relabel -R {dir}; sync {releases}
if [ -e /sys/fs/selinux/enforce ]; then chcon -t bin_t {dir}/* 2>/dev/null || :; fi
"#,
        releases = shell(paths::parent(&release.dir)),
        dir = shell(&release.dir),
        version = release.version,
    )
}
