//! Why a cluster is slow, from a few seconds of each member.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::finding::{Code, Finding};
use crate::units::{count, list};

/// What etcd's makers ask of a disk, in milliseconds.
const FSYNC_LIMIT: f64 = 10.0;
const COMMIT_LIMIT: f64 = 25.0;
/// Every write takes at least one round trip, and a link within a region has far less than this.
const LINK_LIMIT: f64 = 25.0;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Milliseconds {
    pub mean: f64,
    pub p99: f64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Sample {
    pub host: String,
    pub is_leader: bool,
    /// Each is absent if nothing was measured.
    pub fsync_ms: Option<Milliseconds>,
    pub commit_ms: Option<Milliseconds>,
    pub write_ms: Option<f64>,
    /// The round trip to each other member's host.
    pub peer_ms: BTreeMap<String, Option<f64>>,
    pub leader_changes: u64,
    pub leader_changes_since_start: u64,
    pub slow_requests: u64,
    pub slow_requests_since_start: u64,
    pub heartbeat_ms: u64,
}

/// The likeliest cause first, with what follows from it folded under it.
pub fn findings(cluster: &str, samples: &[Sample]) -> Vec<Finding> {
    let mut causes: Vec<(f64, Finding)> = samples.iter().filter_map(|sample| slow_disk(cluster, sample)).collect();
    causes.extend(slow_links(cluster, samples));
    causes.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    let mut findings: Vec<Finding> = causes.into_iter().map(|(_, finding)| finding).collect();

    let slowed: Vec<&str> =
        samples.iter().filter(|sample| sample.slow_requests > 0).map(|sample| sample.host.as_str()).collect();
    let changes = samples.iter().map(|sample| sample.leader_changes).max().unwrap_or(0);
    let symptoms = [
        (!slowed.is_empty()).then(|| {
            Code::SlowRequests.for_person(
                format!("requests to {cluster} are slow on {}", list(&slowed)),
                "the disks and links are quick, so look for large reads in `etcdform logs --level warn`, and for a lack of processor time or memory",
            )
        }),
        (changes > 0).then(|| {
            Code::LeaderChanges.for_person(
                format!("{cluster} had {} while it was watched", count(changes as usize, "leader change")),
                "see in `etcdform logs` whether a member restarted or was starved of processor time",
            )
        }),
    ];
    for symptom in symptoms.into_iter().flatten() {
        match findings.first_mut() {
            Some(cause) => cause.fold(&symptom.text().message),
            None => findings.push(symptom),
        }
    }
    findings
}

/// With how many times it is over its limit. A few seconds give too few samples to judge by the 99th percentile.
fn slow_disk(cluster: &str, sample: &Sample) -> Option<(f64, Finding)> {
    let over = |what, time: Option<Milliseconds>, limit: f64| {
        time.filter(|time| time.mean > limit).map(|time| (what, time.mean, limit))
    };
    let (what, mean, limit) = over("a sync of its log", sample.fsync_ms, FSYNC_LIMIT).or(over(
        "a commit of its database",
        sample.commit_ms,
        COMMIT_LIMIT,
    ))?;
    let message = format!(
        "the disk of {cluster} on {} is slow: {what} takes {mean:.0} ms, and should take under {limit} ms",
        sample.host
    );
    Some((
        mean / limit,
        Code::SlowDisk.for_person(message, "find what else writes to that disk, or give etcd a faster one of its own"),
    ))
}

fn slow_links(cluster: &str, samples: &[Sample]) -> Option<(f64, Finding)> {
    // The quicker direction counts, since a busy host slows only its own measurements.
    let mut links: BTreeMap<[&str; 2], f64> = BTreeMap::new();
    for sample in samples {
        for (peer, time) in sample.peer_ms.iter().filter_map(|(peer, time)| Some((peer, (*time)?))) {
            let mut ends = [sample.host.as_str(), peer];
            ends.sort_unstable();
            links.entry(ends).and_modify(|other| *other = other.min(time)).or_insert(time);
        }
    }
    links.retain(|_, time| *time > LINK_LIMIT);
    let worst = links.values().copied().reduce(f64::max)?;
    let is_common = |host: &&&str| links.len() > 1 && links.keys().all(|ends| ends.contains(host));
    let message = match links.keys().next().map(|ends| (ends, ends.iter().find(is_common))) {
        Some((_, Some(host))) => format!("the network of {host} is slow, and holds up {cluster}"),
        Some(([a, b], None)) if links.len() == 1 => {
            format!("the link between {a} and {b} is slow, and holds up {cluster}")
        }
        _ => format!("the links between the members of {cluster} are slow"),
    };
    let heartbeat = samples.iter().map(|sample| sample.heartbeat_ms).min().unwrap_or(0);
    let finding = Code::SlowLink
        .for_person(
            message,
            "look for a saturated or shaped link; if the distance is meant, every write will take that long",
        )
        .details(links.iter().map(|([a, b], time)| format!("{a} to {b} and back takes {time:.0} ms")))
        .details(
            (worst > heartbeat as f64).then(|| format!("that is more than the heartbeat interval of {heartbeat} ms")),
        );
    Some((worst / LINK_LIMIT, finding))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(round_trip: impl Fn(&str, &str) -> f64) -> Vec<Sample> {
        let hosts = ["a", "b", "c"];
        let peers = |host| {
            hosts
                .iter()
                .filter(|peer| **peer != host)
                .map(|peer| ((*peer).into(), Some(round_trip(host, peer))))
                .collect()
        };
        hosts
            .map(|host| Sample { host: host.into(), peer_ms: peers(host), heartbeat_ms: 100, ..Sample::default() })
            .into()
    }

    fn told(samples: &[Sample]) -> Vec<String> {
        findings("etcd", samples).iter().map(|finding| finding.text().to_string()).collect()
    }

    #[test]
    fn the_worst_cause_comes_first_and_takes_the_symptoms() {
        assert_eq!(told(&cluster(|from, _| if from == "a" { 90.0 } else { 1.0 })), [""; 0]);
        assert!(
            told(&cluster(|from, to| if from == "b" || to == "b" { 1.0 } else { 60.0 }))[0].contains("between a and c")
        );

        let mut samples = cluster(|from, to| if from == "c" || to == "c" { 60.0 } else { 1.0 });
        (samples[0].slow_requests, samples[1].fsync_ms) = (3, Some(Milliseconds { mean: 80.0, p99: 128.0 }));
        let [disk, link] = told(&samples).try_into().unwrap();
        assert!(
            disk.contains("on b is slow") && disk.contains("as a result, requests to etcd are slow on a"),
            "{disk}"
        );
        assert!(link.contains("the network of c is slow"), "{link}");

        let mut samples = cluster(|_, _| 1.0);
        samples[0].slow_requests = 1;
        assert_eq!(findings("etcd", &samples)[0].code(), Code::SlowRequests);
    }
}
