//! `doctor --performance`: samples the members for a few seconds.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::Instant;

use crate::diagnose::performance::{Milliseconds, Sample};
use crate::etcd::http::{METRICS_PAGE, VERSION_PAGE};
use crate::etcd::metrics::{Latency, Metrics};
use crate::etcd::{self, Url};
use crate::observe::{Facts, Fleet};
use crate::site::MemberState;

/// An idle cluster syncs nothing, so each member is asked this often for a write that changes no key.
const WRITE_INTERVAL: Duration = Duration::from_millis(200);

pub async fn sample(
    fleet: &Fleet,
    facts: &Facts,
    member: &MemberState,
    peers: &[MemberState],
    time: Duration,
) -> Result<Sample, etcd::Error> {
    let (kind, host) = (member.kind, &member.host.name);
    let read = async || {
        let metrics = Metrics::parse(&fleet.page(kind, host, METRICS_PAGE).await?);
        if metrics.is_empty() {
            Err(etcd::Error::Unavailable("its client port serves no metrics".into()))
        } else {
            Ok(metrics)
        }
    };
    let before = read().await?;
    let ((write_ms, write_error), peer_ms) =
        tokio::join!(time_writes(fleet, member, time), time_peers(fleet, member, peers, time));
    let after = read().await?;
    let during = after.since(&before);
    let in_ms = |Latency { mean, p99 }| Milliseconds { mean: mean * 1000.0, p99: p99 * 1000.0 };
    let slow = |metrics: &Metrics| {
        (metrics.total("etcd_server_slow_apply_total") + metrics.total("etcd_server_slow_read_indexes_total")) as u64
    };
    let changes = |metrics: &Metrics| metrics.total("etcd_server_leader_changes_seen_total") as u64;
    let settings = facts.hosts.get(host).map(|facts| facts.settings(kind)).unwrap_or_default();
    Ok(Sample {
        host: host.clone(),
        is_leader: after.total("etcd_server_is_leader") > 0.0,
        fsync_ms: during.latency("etcd_disk_wal_fsync_duration_seconds").map(in_ms),
        commit_ms: during.latency("etcd_disk_backend_commit_duration_seconds").map(in_ms),
        write_ms,
        write_error,
        peer_ms,
        leader_changes: changes(&during),
        leader_changes_since_start: changes(&after),
        slow_requests: slow(&during),
        slow_requests_since_start: slow(&after),
        heartbeat_ms: settings.get("ETCD_HEARTBEAT_INTERVAL").and_then(|text| text.parse().ok()).unwrap_or(100),
    })
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

async fn timed<T>(work: impl Future<Output = T>) -> (T, f64) {
    let began = Instant::now();
    (work.await, began.elapsed().as_secs_f64() * 1000.0)
}

/// The median, less the time that a call to the member takes anyway, and the last error. It takes all of `time`.
async fn time_writes(fleet: &Fleet, member: &MemberState, time: Duration) -> (Option<f64>, Option<String>) {
    let (end, client) = (Instant::now() + time, fleet.client(member.kind, &member.host.name).await);
    let (mut times, mut last_error) = (Vec::new(), client.as_ref().err().map(ToString::to_string));
    while Instant::now() < end {
        if let Ok(client) = &client {
            match (timed(client.try_write()).await, timed(client.status()).await) {
                ((Ok(()), write), (_, call)) => times.push((write - call).max(0.0)),
                // That says nothing about the cluster's speed.
                ((Err(etcd::Error::Denied(_)), _), _) => {}
                ((Err(error), _), _) => last_error = Some(error.to_string()),
            }
        }
        tokio::time::sleep(WRITE_INTERVAL).await;
    }
    (median(times), last_error)
}

/// etcd itself times its peers only twice a minute. So each is asked for its version, and so is the member itself, whose
/// time is that of SSH and TLS alone. The least of several tries leaves out the moments when a processor was busy.
async fn time_peers(
    fleet: &Fleet,
    member: &MemberState,
    peers: &[MemberState],
    time: Duration,
) -> BTreeMap<String, Option<f64>> {
    const TRIES: u32 = 7;
    let (host, end) = (&member.host.name, Instant::now() + time);
    let least = async |peer: &MemberState| {
        let (url, link) = (Url::parse(&peer.addresses.peer_url)?, fleet.link(host).ok()?);
        let (address, tls, mut times) = (url.address(), fleet.tls(host, url.is_tls).ok()?, Vec::new());
        link.reach(&address).await.ok()?;
        for _ in (0..TRIES).take_while(|tried| *tried < 2 || Instant::now() < end) {
            // A peer that turns the certificate away takes as many round trips to do so.
            let (reply, took) = timed(link.etcd_page(&address, tls.as_ref(), VERSION_PAGE)).await;
            times.extend((!reply.is_err_and(|error| error.is_silence())).then_some(took));
            tokio::time::sleep(time / (2 * TRIES)).await;
        }
        Some((times.into_iter().reduce(f64::min)?, if url.is_tls { 3.0 } else { 2.0 }))
    };
    let others: Vec<&MemberState> = peers.iter().filter(|peer| peer.host.name != *host).collect();
    let (own, theirs) = tokio::join!(least(member), join_all(others.iter().map(|peer| least(peer))));
    let round_trip =
        |theirs: Option<(f64, f64)>| theirs.zip(own).map(|((took, trips), (own, _))| (took - own).max(0.0) / trips);
    others.iter().map(|peer| peer.host.name.clone()).zip(theirs.into_iter().map(round_trip)).collect()
}
