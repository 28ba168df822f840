//! Takes a snapshot on a member's own host, so that the data never crosses the SSH link.

use super::{Failure, TRANSFER_DEADLINE, Worker};
use crate::etcd;
use crate::host::backup::{Occasion, Series};
use crate::host::paths::RUN_DIR;
use crate::host::quote::shell;
use crate::plan::{Change, ClusterRef, Snapshot};
use crate::spec::https_url;
use crate::units;

impl Worker<'_> {
    pub(super) async fn snapshot(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        snapshot: &Snapshot,
    ) -> Result<(), Failure> {
        let (host, kind) = (&change.host, cluster.kind);
        let series = Series {
            dir: &snapshot.dir,
            cluster: kind.name,
            installation: &snapshot.installation,
            occasion: Occasion::Change,
        };
        let saved = async {
            let revision = self.await_serving(host, cluster, self.grace()).await?.revision;
            let access = self
                .etcdctl_access(host, cluster, &snapshot.ca_file)
                .map_err(|error| Failure::new(error.to_string()))?;
            let save =
                series.save(&snapshot.etcdctl, &units::stamp(units::now()), &revision.unsigned_abs().to_string());
            let prune = snapshot.keep.map(|keep| series.prune(keep)).unwrap_or_default();
            self.run(
                host,
                &format!("{access}{save}{prune}printf %s \"$saved\""),
                self.step.timeout.unwrap_or(TRANSFER_DEADLINE),
            )
            .await
        };
        let failed = |failure: Failure| {
            failure.within(&format!("the snapshot of {} failed", kind.name)).hint("mend that, or pass --no-snapshot")
        };
        self.progress(change, &format!("saved {}", saved.await.map_err(failed)?));
        Ok(())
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
