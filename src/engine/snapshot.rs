//! Takes a snapshot: on a member's own host, so that the data never crosses the SSH link, or into a local file.

use std::path::Path;

use super::{Cause, Event, Failure, TRANSFER_DEADLINE, Worker};
use crate::etcd;
use crate::host::backup::{Occasion, Series};
use crate::host::paths::RUN_DIR;
use crate::host::quote::shell;
use crate::plan::{Change, ClusterRef, Destination, OnHost, Snapshot};
use crate::snapshot::Download;
use crate::spec::https_url;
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
                Occasion::Change => self.await_serving(host, cluster, self.grace()).await?,
                // A backup is worth the most when the quorum is already gone.
                _ => self.await_member(host, cluster, self.grace(), |_| true).await?,
            };
            match &snapshot.destination {
                Destination::Host(place) => self.save_on_host(host, cluster, place, occasion, status.revision).await,
                Destination::Local(path) => self.download(host, cluster, path).await,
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
            let uploaded = self.run(host, &job.upload(&saved), self.step.timeout.unwrap_or(TRANSFER_DEADLINE)).await;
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
        let series =
            Series { dir: &place.dir, cluster: cluster.kind.name, installation: &place.installation, occasion };
        let access =
            self.etcdctl_access(host, cluster, &place.ca_file).map_err(|error| Failure::new(error.to_string()))?;
        let save = series.save(&place.etcdctl, &units::stamp(units::now()), &revision.unsigned_abs().to_string());
        let prune = place.keep.map(|keep| series.prune(keep)).unwrap_or_default();
        let script = format!("{access}{save}{prune}printf %s \"$saved\"");
        self.run(host, &script, self.step.timeout.unwrap_or(TRANSFER_DEADLINE)).await
    }

    /// Straight from etcd, so it works when the host's disk is full.
    async fn download(&self, host: &str, cluster: &ClusterRef, path: &Path) -> Result<String, Failure> {
        let cut = |error: etcd::Error| Failure::new(format!("{host}: {error}"));
        let local = |problem| Cause::Failed.because(problem);
        let mut file = Download::begin(path).map_err(local)?;
        let mut client = self.fleet().client(cluster.kind, host).await.map_err(cut)?;
        let mut parts = client.snapshot().await.map_err(cut)?;
        while let Some(part) = parts.next().await.map_err(cut)? {
            file.write(&part).await.map_err(local)?;
        }
        file.finish().await.map_err(local)?;
        Ok(path.display().to_string())
    }

    /// Shell that gives `etcdctl` the identity which etcdform itself uses, from memory-backed files and the environment.
    fn etcdctl_access(&self, host: &str, cluster: &ClusterRef, ca_file: &str) -> Result<String, etcd::Error> {
        let (credential, login) = self.fleet().identity(host)?;
        let (address, port) = self.fleet().local_address(cluster.kind, host)?;
        let login = login.map(|(user, password)| {
            format!("export ETCDCTL_USER={} ETCDCTL_PASSWORD={}\n", shell(&user), shell(password.expose()))
        });
        Ok(format!(
            r#"mkdir -p {RUN_DIR}; identity=$(mktemp -d {RUN_DIR}/identity.XXXXXX); trap 'rm -rf "$identity"' EXIT
printf %s {} >"$identity/cert"; printf %s {} >"$identity/key"
export ETCDCTL_CERT="$identity/cert" ETCDCTL_KEY="$identity/key" ETCDCTL_CACERT={} ETCDCTL_ENDPOINTS={}
{}"#,
            shell(&credential.certificates_pem()),
            shell(credential.key.pem().expose()),
            shell(ca_file),
            shell(&https_url(&address, port)),
            login.unwrap_or_default(),
        ))
    }
}
