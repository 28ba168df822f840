//! Whether the members of a cluster hold the same keys and values.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::try_join_all;

use super::{Check, Exam};
use crate::diagnostic::Diagnostic;
use crate::etcd::{self, KeyHash};
use crate::facts::Probe;
use crate::state::{ClusterState, Liveness};
use crate::units::list;

/// A compaction that falls between two members' answers spoils a comparison.
const ATTEMPTS: usize = 4;
const PAUSE: Duration = Duration::from_millis(500);

pub(super) async fn check(exam: &Exam<'_>) -> Check {
    let (mut agreed, mut findings) = (Vec::new(), Vec::new());
    for state in &exam.clusters {
        let serving = state.members.iter().filter(|member| member.liveness == Liveness::Serving);
        let members: Vec<(&str, &Probe)> =
            serving.filter_map(|member| Some((member.host.name.as_str(), state.health.probe(member.id?)?))).collect();
        if members.len() < 2 {
            continue;
        }
        match compare(exam, state, &members).await {
            Ok(revision) => {
                agreed.push(format!("{} members of {} agree at revision {revision}", members.len(), state.kind.name))
            }
            Err(finding) => findings.push(finding),
        }
    }
    Check::new("hashes", agreed.join("; "), findings)
        .skipped_if(agreed.is_empty(), "no cluster has two serving members")
}

/// The revision at which they agree.
async fn compare(exam: &Exam<'_>, state: &ClusterState, members: &[(&str, &Probe)]) -> Result<i64, Diagnostic> {
    let mut obstacle = String::new();
    for attempt in 0..ATTEMPTS {
        // An idle cluster may have compacted its newest revision, which can then be had only as "the latest".
        match hashes(exam, members, attempt % 2 == 0).await {
            Ok(hashes) => match hashes.first().filter(|first| hashes.iter().all(|hash| hash.span == first.span)) {
                Some(first) => {
                    let revision = *first.span.end();
                    let values = members.iter().zip(&hashes).map(|((host, _), hash)| (*host, hash.value));
                    return disagreement(state.kind.name, revision, values).map_or(Ok(revision), Err);
                }
                None => obstacle = "they have compacted or reached different revisions".to_owned(),
            },
            Err(error) => obstacle = error.to_string(),
        }
        tokio::time::sleep(PAUSE).await;
    }
    Err(Diagnostic::new(format!("the members of {} could not be compared", state.kind.name))
        .detail(obstacle)
        .hint("run `etcdform doctor` again; if this stays, see the members' journals"))
}

async fn hashes(exam: &Exam<'_>, members: &[(&str, &Probe)], pinned: bool) -> Result<Vec<KeyHash>, etcd::Error> {
    let clients = try_join_all(members.iter().map(|(_, probe)| probe.client(exam.fleet))).await?;
    let statuses = try_join_all(clients.iter().map(|client| client.status())).await?;
    let common = statuses.iter().map(|status| status.revision).min().filter(|_| pinned);
    try_join_all(clients.iter().map(|client| client.hash(common))).await
}

fn disagreement<'a>(cluster: &str, revision: i64, hashes: impl Iterator<Item = (&'a str, u32)>) -> Option<Diagnostic> {
    let mut camps: BTreeMap<u32, Vec<&str>> = BTreeMap::new();
    hashes.for_each(|(host, hash)| camps.entry(hash).or_default().push(host));
    if camps.len() < 2 {
        return None;
    }
    let asked: usize = camps.values().map(Vec::len).sum();
    let outvoted: Vec<&str> = camps.values().filter(|hosts| hosts.len() * 2 <= asked).flatten().copied().collect();
    let hint = if outvoted.len() == asked {
        "no majority agrees: find the member whose data is right before you replace any, or restore a backup".to_owned()
    } else {
        let commands: Vec<String> = outvoted.iter().map(|host| format!("`etcdform member replace {host}`")).collect();
        format!("run {}", commands.join(", then "))
    };
    let finding = Diagnostic::new(format!("the members of {cluster} hold different data at revision {revision}"));
    Some(finding.details(camps.iter().map(|(hash, hosts)| format!("{}: hash {hash:08x}", list(hosts)))).hint(hint))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advice(hashes: &[u32]) -> Option<String> {
        disagreement("etcd", 7, ["a", "b", "c", "d"].into_iter().zip(hashes.iter().copied()))?.hint
    }

    #[test]
    fn only_a_majority_outvotes_a_member() {
        assert_eq!(advice(&[1, 1, 1]), None);
        assert_eq!(advice(&[1, 2, 1]).unwrap(), "run `etcdform member replace b`");
        for split in [&[1, 2][..], &[1, 2, 3], &[1, 1, 2, 2]] {
            assert!(advice(split).unwrap().starts_with("no majority"), "{split:?}");
        }
    }
}
