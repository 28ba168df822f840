//! Puts keys back, each only if nobody has written it since the plan saw it.

use tokio::time::Instant;

use super::wait::PROGRESS_INTERVAL;
use super::{Event, Failure, Worker};
use crate::diagnostic::Diagnostic;
use crate::etcd::{self, Put};
use crate::keyspace::shown;
use crate::plan::{Change, ClusterRef, KeyWrite};
use crate::units::{count, list};

impl Worker<'_> {
    pub(super) async fn put_keys(
        &self,
        change: &Change,
        cluster: &ClusterRef,
        transactions: &[Vec<KeyWrite>],
    ) -> Result<(), Failure> {
        self.expect_member(change, cluster, |report| report.serving).await?;
        let failed = |error: etcd::Error| {
            Failure::new(format!("{} did not take every key: {error}", change.host))
                .hint("run the command again; it writes only what is still missing")
        };
        let client = self.fleet().client(cluster.kind, &change.host).await.map_err(failed)?;
        let (mut overtaken, mut shown_at) = (Vec::new(), Instant::now());
        for (done, together) in transactions.iter().enumerate() {
            let puts: Vec<Put<'_>> =
                together.iter().map(|write| (&write.key[..], &write.value, write.replaces)).collect();
            if !client.put_if(&puts).await.map_err(failed)? {
                for put @ (key, value, _) in puts {
                    // This very run may have written it, before its link was lost.
                    if !client.put_if(&[put]).await.map_err(failed)?
                        && client.get(key).await.map_err(failed)?.is_none_or(|live| live.value != *value)
                    {
                        overtaken.push(shown(key));
                    }
                }
            }
            if shown_at.elapsed() >= PROGRESS_INTERVAL {
                self.progress(change, &format!("{done} of {}", transactions.len()));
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
