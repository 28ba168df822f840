//! Why a cluster is slow, from a few seconds of each member.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::units::{count, list};

/// What etcd's makers ask of a disk, in milliseconds.
const FSYNC_LIMIT: f64 = 10.0;
const COMMIT_LIMIT: f64 = 25.0;
/// Every write takes at least one round trip, and a link within a region has far less than this.
const LINK_LIMIT: f64 = 25.0;
/// From this on, etcd itself logs a request as slow.
const WRITE_LIMIT: f64 = 100.0;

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
    /// Why the last write that failed did.
    pub write_error: Option<String>,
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
    let mut findings: Vec<Finding> =
        silent_links(cluster, samples).into_iter().chain(causes.into_iter().map(|(_, finding)| finding)).collect();
    findings.extend(samples.iter().filter_map(|sample| {
        let message = format!("{cluster} on {} fails writes: {}", sample.host, sample.write_error.as_ref()?);
        Some(Code::MemberNotServing.finding(message, Remedy::command(["status"])))
    }));

    let is_slowed =
        |sample: &&Sample| sample.slow_requests > 0 || sample.write_ms.is_some_and(|time| time > WRITE_LIMIT);
    let slowed: Vec<&str> = samples.iter().filter(is_slowed).map(|sample| sample.host.as_str()).collect();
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

/// A member that could time none of its peers may be unable to measure, and one that was not watched is named already.
fn silent_links(cluster: &str, samples: &[Sample]) -> Option<Finding> {
    let is_watched = |host: &String| samples.iter().any(|sample| sample.host == *host);
    let able = samples.iter().filter(|sample| sample.peer_ms.values().any(Option::is_some));
    let silent = able.flat_map(|sample| {
        let peers = sample.peer_ms.iter().filter(|(peer, time)| time.is_none() && is_watched(peer));
        peers.map(|(peer, _)| format!("{} gets no answer from {peer}", sample.host))
    });
    let (silent, message) = (silent.collect::<Vec<_>>(), format!("some members of {cluster} do not reach each other"));
    (!silent.is_empty()).then(|| Code::SlowLink.finding(message, Remedy::command(["status"])).details(silent))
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

    #[test]
    fn what_does_not_answer_at_all_is_not_called_quick() {
        let after = |harm: fn(&mut Sample)| {
            let mut samples = cluster(|_, _| 1.0);
            harm(&mut samples[0]);
            told(&samples).concat()
        };
        assert!(after(|sample| sample.write_error = Some("no space".into())).contains("on a fails writes: no space"));
        assert!(after(|sample| sample.write_ms = Some(900.0)).contains("are slow on a"));
        assert!(after(|sample| *sample.peer_ms.get_mut("c").unwrap() = None).contains("a gets no answer from c"));
    }
}
