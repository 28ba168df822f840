//! Puts keys back, each only if nobody has written it since the plan saw it.

use tokio::time::Instant;

use super::wait::PROGRESS_INTERVAL;
use super::{Event, Failure, Worker};
use crate::diagnostic::Diagnostic;
use crate::etcd;
use crate::keyspace::shown;
use crate::plan::{Change, ClusterRef, KeyWrite};
use crate::units::{count, list};

impl Worker<'_> {
    /// One transaction for each key, since an API server's cache expects each object at a revision of its own.
    pub(super) async fn put_keys(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        writes: &[KeyWrite],
    ) -> Result<(), Failure> {
        self.expect_member(change, cluster, |report| report.serving).await?;
        let failed = |error: etcd::Error| {
            Failure::new(format!("{} did not take every key: {error}", change.host))
                .hint("run the command again; it writes only what is still missing")
        };
        let client = self.fleet().client(cluster.kind, &change.host).await.map_err(failed)?;
        let (mut overtaken, mut shown_at) = (Vec::new(), Instant::now());
        for (done, KeyWrite { key, value, replaces }) in writes.iter().enumerate() {
            // This very run may have written it, before its link was lost.
            if !client.put_if(key, value, *replaces).await.map_err(failed)?
                && client.get(key).await.map_err(failed)?.is_none_or(|live| live.value != *value)
            {
                overtaken.push(shown(key));
            }
            if shown_at.elapsed() >= PROGRESS_INTERVAL {
                self.progress(change, &format!("{done} of {}", writes.len()));
                shown_at = Instant::now();
            }
        }
        if !overtaken.is_empty() {
            let message =
                format!("left as they are, since a client wrote them meanwhile: {}", count(overtaken.len(), "key"));
            (self.engine.events)(Event::Warning(&Diagnostic::new(message).detail(list(overtaken))));
        }
        Ok(())
    }
}
