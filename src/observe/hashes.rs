//! Asks the members of a cluster for the hash of their keys and values. Each reads its whole database for that.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;

use super::{ClusterFacts, Fleet, Probe};
use crate::etcd::{self, Client, Id, KeyHash};

/// A compaction that falls between two members' answers spoils a comparison.
const ATTEMPTS: usize = 4;
const PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hashes {
    pub revision: i64,
    /// Whether any history is left that a compaction would drop.
    pub has_history: bool,
    pub by_member: BTreeMap<Id, u32>,
    /// The members that gave no hash of this revision, and why.
    pub failed: BTreeMap<Id, String>,
}

/// An error says why the members could not be compared.
pub type Comparison = Result<Hashes, String>;

impl Hashes {
    pub fn agree(&self) -> bool {
        self.failed.is_empty() && self.by_member.values().min() == self.by_member.values().max()
    }
}

impl ClusterFacts {
    /// The members that serve, or without a quorum those that answer. Of two clusters, the larger counts.
    fn comparable(&self) -> Vec<(Id, &Probe)> {
        let mut waiting: BTreeMap<Id, Vec<&Probe>> = BTreeMap::new();
        for (probe, report) in self.probes.iter().filter_map(|probe| Some((probe, probe.report()?))) {
            if !report.status.is_learner {
                waiting.entry(report.status.cluster).or_default().push(probe);
            }
        }
        let largest =
            self.sides().into_iter().max_by_key(Vec::len).or_else(|| waiting.into_values().max_by_key(Vec::len));
        largest.into_iter().flatten().filter_map(|probe| Some((probe.report()?.status.member, probe))).collect()
    }

    /// `None` if no member answers. A difference counts only once it has been seen twice.
    pub async fn compare(&self, fleet: &Fleet) -> Option<Comparison> {
        let members = self.comparable();
        if members.is_empty() {
            return None;
        }
        let mut outcome = None;
        for attempt in 0..ATTEMPTS {
            if attempt > 0 {
                tokio::time::sleep(PAUSE).await;
            }
            let differed = matches!(&outcome, Some(Ok(Hashes { failed, .. })) if failed.is_empty());
            match hashes(fleet, &members).await {
                Ok(hashes) if hashes.agree() || differed && hashes.failed.is_empty() => return Some(Ok(hashes)),
                _ if differed => {}
                other => outcome = Some(other),
            }
        }
        outcome
    }
}

/// An error unless most of them gave a hash of one and the same span.
async fn hashes(fleet: &Fleet, members: &[(Id, &Probe)]) -> Comparison {
    let connect = async |probe: &Probe| {
        let client = probe.client(fleet).await?;
        Ok::<_, etcd::Error>((client.status().await?.revision, client))
    };
    let clients = join_all(members.iter().map(|(_, probe)| connect(probe))).await;
    let hash = async |client: Result<(i64, Client), etcd::Error>, revision| client?.1.hash(revision).await;
    let at = |revision| join_all(clients.iter().map(move |client| hash(client.clone(), revision)));
    let mut answers = at(clients.iter().flatten().map(|(revision, _)| *revision).min()).await;
    // An idle cluster may have compacted its newest revision, which can then be had only as "the latest".
    if answers.iter().all(|answer| matches!(answer, Err(etcd::Error::Rejected(_)))) {
        answers = at(None).await;
    }
    let why_not = |answer: &Result<KeyHash, etcd::Error>| match answer {
        Ok(_) => "it has compacted or reached another revision than the rest".to_owned(),
        Err(error) => error.to_string(),
    };
    let spans = || answers.iter().flatten().map(|hash| &hash.span);
    let Some(span) = spans().find(|span| spans().filter(|other| other == span).count() * 2 > members.len()) else {
        return Err(answers.iter().min_by_key(|answer| answer.is_ok()).map(why_not).unwrap_or_default());
    };
    let (mut by_member, mut failed) = (BTreeMap::new(), BTreeMap::new());
    for ((id, _), answer) in members.iter().zip(&answers) {
        match answer {
            Ok(hash) if hash.span == *span => by_member.extend([(*id, hash.value)]),
            _ => failed.extend([(*id, why_not(answer))]),
        }
    }
    Ok(Hashes { revision: *span.end(), has_history: span.start() < span.end(), by_member, failed })
}
