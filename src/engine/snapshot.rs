//! Takes a snapshot: on a member's own host, so that the data never crosses the SSH link, or into a local file.

use std::sync::PoisonError;

use futures::TryStreamExt;

use super::{Cause, Event, Failure, TRANSFER_DEADLINE, Taken, Worker};
use crate::diagnostic::Diagnostic;
use crate::etcd;
use crate::host::backup::{Mark, Occasion, Series, files_beside};
use crate::host::paths::RUN_DIR;
use crate::host::shell::{SAVE_SNAPSHOT, SNAPSHOTS};
use crate::plan::{Change, ClusterRef, Destination, OnHost, Snapshot};
use crate::script::call;
use crate::snapshot::{self, Download, Saving};
use crate::units;

struct Saved {
    path: String,
    /// A line for each of the policy's paths that is not beside it.
    lacking: String,
}

impl Worker<'_> {
    pub(super) async fn snapshot(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        snapshot: &Snapshot,
    ) -> Result<(), Failure> {
        let (occasion, name) = (snapshot.occasion, cluster.kind.name);
        let mut stand_ins = snapshot.stand_ins.iter();
        let (mut source, mut destination, mut failures) = (change.clone(), &snapshot.destination, Vec::new());
        let saved = loop {
            let failure = match self.save_from(&source, cluster, destination, occasion).await {
                Ok(saved) => break saved,
                Err(failure) => failure,
            };
            let Some((host, place)) = stand_ins.next().filter(|_| failure.cause == Cause::Failed) else {
                let failure = failure.within(&format!("the snapshot of {name} failed"));
                let failure = failures.into_iter().fold(failure, Failure::detail);
                return Err(match occasion {
                    Occasion::Change => failure.hint("mend that, or pass --no-snapshot"),
                    _ => failure,
                });
            };
            failures.push(failure.diagnostic.message.clone());
            let warning = failure.within(&format!("{} gave no snapshot of {name}, so {host} is asked", source.host));
            (self.engine.events)(Event::Warning(&warning.diagnostic));
            (source.host, destination) = (host.clone(), place);
        };
        let (host, Saved { path, lacking }) = (&source.host, saved);
        let lacks_files = |lacking: &str| {
            let problem =
                Diagnostic::new(format!("the snapshot of {name} from {host} lacks some of the policy's files"));
            problem.details(lacking.lines()).hint("correct `files` in the backup policy, or put them on every member")
        };
        let place = match destination {
            Destination::Host(place) => place,
            Destination::Local(saving) => {
                (self.engine.events)(Event::Saved(change, &path));
                return self
                    .download_files(host, saving)
                    .await
                    .map_err(|failure| failure.within(&format!("{path} is saved, but the policy's files are not")));
            }
        };
        (self.engine.events)(Event::Saved(change, &format!("{host}:{path}")));
        if let Some(job) = &place.uploader {
            let uploaded = self.run(host, job.upload(&path), self.step.timeout.unwrap_or(TRANSFER_DEADLINE)).await;
            let uploaded = uploaded.map_err(|failure| failure.within(&format!("{host}:{path} did not reach S3")))?;
            (self.engine.events)(Event::Saved(change, uploaded.trim()));
        }
        match (lacking.trim(), occasion) {
            ("", _) => {}
            // The change needs only the data.
            (lacking, Occasion::Change) => (self.engine.events)(Event::Warning(&lacks_files(lacking))),
            (lacking, _) => return Err(Cause::Failed.because(lacks_files(lacking))),
        }
        Ok(())
    }

    async fn save_from(
        &self,
        source: &Change,
        cluster: &ClusterRef,
        destination: &Destination,
        occasion: Occasion,
    ) -> Result<Saved, Failure> {
        let status = match occasion {
            Occasion::Change => self.expect_member(source, cluster, |report| report.serving).await?,
            // A backup is worth the most when the quorum is already gone.
            _ => self.expect_member(source, cluster, |_| true).await?,
        };
        match destination {
            Destination::Host(place) => {
                self.save_on_host(&source.host, cluster, place, occasion, status.revision).await
            }
            Destination::Local(saving) => {
                Ok(Saved { path: self.download(&source.host, cluster, saving).await?, lacking: String::new() })
            }
        }
    }

    async fn download_files(&self, host: &str, Saving { out, recipients, files, .. }: &Saving) -> Result<(), Failure> {
        if files.is_empty() {
            return Ok(());
        }
        let script = call!(SAVE_SNAPSHOT, "export_files", files.join("\n")).with(recipients);
        let archive =
            self.fleet().run(host, &script, TRANSFER_DEADLINE).await.map_err(|error| Failure::on(host, error))?;
        out.save_beside(files_beside, Some(&archive)).map(drop).map_err(|problem| Cause::Failed.because(problem))
    }

    async fn save_on_host(
        &self,
        host: &str,
        cluster: &ClusterRef,
        place: &OnHost,
        occasion: Occasion,
        revision: i64,
    ) -> Result<Saved, Failure> {
        let (installation, encryption, now) =
            (&place.installation, place.encryption.as_ref(), self.engine.transport.now());
        let series = Series { dir: &place.dir, cluster: cluster.kind.name, installation, occasion, encryption, now };
        let access =
            self.fleet().lend_identity(cluster.kind, host, RUN_DIR).map_err(|error| Failure::new(error.to_string()))?;
        let name = series.name(&units::stamp(now), &revision.unsigned_abs().to_string());
        let undo = place.is_before_restore.then(|| call!(SNAPSHOTS, "leave_marks", series.path(&Mark::Undo.on(&name))));
        let mut script = access + undo.unwrap_or_default() + series.save(&place.etcdctl, &name, &place.origin);
        if occasion == Occasion::Change {
            let marks = [Mark::Unfinished].into_iter().chain(place.upgrade.as_ref().map(|_| Mark::Upgrade));
            script += call!(SNAPSHOTS, "leave_marks").with(marks.map(|mark| series.path(&mark.on(&name))));
        }
        let lacking = self.run(host, script, self.step.timeout.unwrap_or(TRANSFER_DEADLINE)).await?;
        let path = series.path(&name);
        if occasion == Occasion::Change {
            let taken = Taken { host: host.to_owned(), cluster: cluster.kind.name, name, place: place.clone() };
            self.engine.taken.lock().unwrap_or_else(PoisonError::into_inner).push(taken);
        }
        Ok(Saved { path, lacking })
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
