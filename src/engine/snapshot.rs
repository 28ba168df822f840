//! Takes a snapshot: on a member's own host, so that the data never crosses the SSH link, or into a local file.

use std::sync::PoisonError;

use futures::TryStreamExt;

use super::{Cause, Event, Failure, TRANSFER_DEADLINE, Taken, Worker};
use crate::etcd;
use crate::host::backup::{Mark, Occasion, Series};
use crate::host::paths::RUN_DIR;
use crate::host::shell::SNAPSHOTS;
use crate::plan::{Change, ClusterRef, Destination, OnHost, Snapshot};
use crate::script::call;
use crate::snapshot::{self, Download, Saving};
use crate::units;

impl Worker<'_> {
    pub(super) async fn snapshot(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        snapshot: &Snapshot,
    ) -> Result<(), Failure> {
        let (host, occasion) = (&change.host, snapshot.occasion);
        let saved = async {
            let status = match occasion {
                Occasion::Change => self.expect_member(change, cluster, |report| report.serving).await?,
                // A backup is worth the most when the quorum is already gone.
                _ => self.expect_member(change, cluster, |_| true).await?,
            };
            match &snapshot.destination {
                Destination::Host(place) => self.save_on_host(host, cluster, place, occasion, status.revision).await,
                Destination::Local(saving) => self.download(host, cluster, saving).await,
            }
        };
        let saved = saved.await.map_err(|failure| {
            let failure = failure.within(&format!("the snapshot of {} failed", cluster.kind.name));
            if occasion == Occasion::Change { failure.hint("mend that, or pass --no-snapshot") } else { failure }
        })?;
        let Destination::Host(place) = &snapshot.destination else {
            (self.engine.events)(Event::Saved(change, &saved));
            return Ok(());
        };
        (self.engine.events)(Event::Saved(change, &format!("{host}:{saved}")));
        if let Some(job) = &place.uploader {
            let uploaded = self.run(host, job.upload(&saved), self.step.timeout.unwrap_or(TRANSFER_DEADLINE)).await;
            let uploaded = uploaded.map_err(|failure| failure.within(&format!("{host}:{saved} did not reach S3")))?;
            (self.engine.events)(Event::Saved(change, uploaded.trim()));
        }
        Ok(())
    }

    /// Returns the file's path.
    async fn save_on_host(
        &self,
        host: &str,
        cluster: &ClusterRef,
        place: &OnHost,
        occasion: Occasion,
        revision: i64,
    ) -> Result<String, Failure> {
        let (installation, encryption) = (&place.installation, place.encryption.as_ref());
        let series = Series { dir: &place.dir, cluster: cluster.kind.name, installation, occasion, encryption };
        let access =
            self.fleet().lend_identity(cluster.kind, host, RUN_DIR).map_err(|error| Failure::new(error.to_string()))?;
        let name = series.name(&units::stamp(self.engine.transport.now()), &revision.unsigned_abs().to_string());
        let undo = place.is_before_restore.then(|| call!(SNAPSHOTS, "leave_marks", series.path(&Mark::Undo.on(&name))));
        let mut script = access + undo.unwrap_or_default() + series.save(&place.etcdctl, &name);
        if occasion == Occasion::Change {
            let marks = [Mark::Unfinished].into_iter().chain(place.upgrade.as_ref().map(|_| Mark::Upgrade));
            script += call!(SNAPSHOTS, "leave_marks").with(marks.map(|mark| series.path(&mark.on(&name))));
        }
        self.run(host, script, self.step.timeout.unwrap_or(TRANSFER_DEADLINE)).await?;
        let path = series.path(&name);
        if occasion == Occasion::Change {
            let taken = Taken { host: host.to_owned(), cluster: cluster.kind.name, name, place: place.clone() };
            self.engine.taken.lock().unwrap_or_else(PoisonError::into_inner).push(taken);
        }
        Ok(path)
    }

    /// Straight from etcd, so it works when the host's disk is full.
    async fn download(&self, host: &str, cluster: &ClusterRef, saving: &Saving) -> Result<String, Failure> {
        let cut = |error: etcd::Error| Failure::new(format!("{host}: {error}"));
        let local = |problem| Cause::Failed.because(problem);
        let mut file = Download::begin(saving.clone()).map_err(local)?;
        let client = self.fleet().client(cluster.kind, host).await.map_err(cut)?;
        let mut parts = snapshot::streamed(client.as_ref(), cluster.kind, host).await.map_err(cut)?;
        while let Some(mut part) = parts.try_next().await.map_err(cut)? {
            file.write(&mut part).map_err(local)?;
        }
        file.finish().await.map_err(local)?;
        Ok(saving.out.to_string())
    }
}
