//! Puts a release on a host.

use std::io::Write;

use super::{Failure, SCRIPT_DEADLINE, TRANSFER_DEADLINE, Worker};
use crate::plan::{Change, Origin, Release};
use crate::release::Archive;
use crate::runtime::releases;

impl Worker<'_> {
    pub(super) async fn install(&self, change: &Change, release: &Release) -> Result<(), Failure> {
        let Release { version, dir, origin } = release;
        let installed = match origin {
            Origin::Copies(files) => {
                self.run(&change.host, releases::copy(dir, *version, files), SCRIPT_DEADLINE).await.map(drop)
            }
            Origin::Image(pod) => {
                let taken =
                    self.run(&change.host, releases::take_from_image(dir, *version, pod), TRANSFER_DEADLINE).await;
                let hint =
                    "put the image on the host or in its registry; etcd_image_tag names another tag for etcd_version";
                return taken
                    .map(drop)
                    .map_err(|failure| failure.within(&format!("{} cannot be used", pod.image)).hint(hint));
            }
            Origin::Archive { arch, host_has_gzip } => match self.engine.archives.get(&(*version, *arch)) {
                Some(archive) => self.send_archive(change, release, archive, *host_has_gzip).await,
                None => Err(Failure::new("its archive was not fetched")),
            },
        };
        installed.map_err(|failure| failure.within(&format!("etcd {version} could not be installed")))
    }

    async fn send_archive(
        &self,
        change: &Change,
        release: &Release,
        archive: &Archive,
        compressed: bool,
    ) -> Result<(), Failure> {
        let file = tokio::fs::File::open(&archive.path).await;
        let file = file.map_err(|error| Failure::new(format!("{}: {error}", archive.path.display())))?;
        let mut decoder = flate2::write::MultiGzDecoder::new(Vec::new());
        let convert = |part: &mut Vec<u8>| {
            if !compressed {
                decoder.write_all(part)?;
                decoder.flush()?;
                part.clear();
                part.append(decoder.get_mut());
            }
            Ok(())
        };
        let script = releases::unpack(&release.dir, release.version, archive, compressed);
        self.upload_to(&change.host, change, &script, (file, archive.size), convert).await
    }
}
