//! Puts keys back, each only if nobody has written it since the plan saw it.

use tokio::time::Instant;

use super::wait::PROGRESS_INTERVAL;
use super::{Event, Failure, Worker};
use crate::diagnostic::Diagnostic;
use crate::etcd::{self, Api, Put};
use crate::keyspace::shown;
use crate::kubernetes::object;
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
        let (mut overtaken, mut bereft, mut shown_at) = (Vec::new(), Vec::new(), Instant::now());
        for (done, together) in transactions.iter().enumerate() {
            let puts: Vec<Put<'_>> =
                together.iter().map(|write| (&write.key[..], &write.value, write.replaces)).collect();
            let is_ready = have_prerequisites(&*client, together).await.map_err(failed)?;
            if !is_ready || !client.put_if(&puts).await.map_err(failed)? {
                for (write, put @ (key, value, _)) in together.iter().zip(puts) {
                    if !have_prerequisites(&*client, std::slice::from_ref(write)).await.map_err(failed)? {
                        bereft.push(shown(key));
                        continue;
                    }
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
        if !bereft.is_empty() {
            let message = format!(
                "left out, since their owners or claims were deleted or created anew meanwhile: {}",
                count(bereft.len(), "key")
            );
            let why = "Kubernetes would have deleted them, and a volume's data too";
            (self.engine.events)(Event::Warning(&Diagnostic::new(message).detail(list(bereft)).detail(why)));
        }
        Ok(())
    }
}

/// Whether all that these writes need is there now, or is among them.
async fn have_prerequisites(client: &dyn Api, together: &[KeyWrite]) -> Result<bool, etcd::Error> {
    let all = together.iter().flat_map(|write| &write.prerequisites);
    for needed in all.filter(|needed| together.iter().all(|write| write.key != needed.key)) {
        if !client.get(&needed.key).await?.is_some_and(|live| object::lives_on(&needed.value.0, &live.value.0)) {
            return Ok(false);
        }
    }
    Ok(true)
}
