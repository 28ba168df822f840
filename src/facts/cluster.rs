//! What the members of one cluster say when asked.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::Instant;

use super::Fleet;
use crate::etcd::{self, Client, Id, Peer, Status, Url};
use crate::pki::Certificate;
use crate::spec::Kind;

#[derive(Clone, Debug, Default)]
pub struct ClusterFacts {
    pub probes: Vec<Probe>,
}

/// One attempt to ask one member.
#[derive(Clone, Debug)]
pub struct Probe {
    /// The host whose link carried the question.
    pub from: String,
    /// Set when the member runs on another host, one that SSH does not reach.
    pub remote: Option<Id>,
    pub url: Url,
    pub served: Option<Certificate>,
    pub answer: Result<Report, etcd::Error>,
}

#[derive(Clone, Debug)]
pub struct Report {
    pub status: Status,
    /// It completed a read through a quorum, so it has caught up and its member list is current.
    pub serving: bool,
    pub members: Option<Vec<Peer>>,
    /// Newer releases answer any user this far, and would refuse only the snapshot or the change itself.
    pub denial: Option<String>,
}

/// Which cluster is meant, where a superseded one may still answer at the same addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lineage {
    pub id: Id,
    pub evicted: BTreeSet<Id>,
}

impl Lineage {
    pub fn includes(&self, cluster: Id, member: Id) -> bool {
        cluster == self.id && !self.evicted.contains(&member)
    }
}

impl ClusterFacts {
    pub async fn observe(fleet: &Fleet, kind: &'static Kind) -> Self {
        let hosts = fleet.hosts_of(kind);
        let mut probes: Vec<Probe> = join_all(hosts.iter().map(|host| Probe::local(fleet, kind, host))).await;

        // An unreachable SSH port does not prove that etcd is down, so ask the rest through a member that answered.
        let reports = || probes.iter().filter_map(|probe| Some((probe, probe.answer.as_ref().ok()?)));
        let mut asked: BTreeSet<Id> = reports().map(|(_, report)| report.status.member).collect();
        let listed =
            reports().flat_map(|(probe, report)| report.members.iter().flatten().map(move |peer| (probe, peer)));
        let remote = listed.filter(|(_, peer)| asked.insert(peer.id)).filter_map(|(probe, peer)| {
            let urls = peer.client_urls.iter().filter_map(|url| Url::parse(url));
            // Loopback would lead to the asking host's own member.
            let url = urls.min_by_key(|url| (url.is_loopback(), url.is_tls != probe.url.is_tls))?;
            Some(Probe::ask(fleet, &probe.from, Some(peer.id), url))
        });
        let remote = join_all(remote.collect::<Vec<_>>()).await;
        probes.extend(remote);
        Self { probes }
    }

    /// As `observe`, but waits out an election, during which a sound cluster looks like one without a quorum.
    pub async fn observe_settled(fleet: &Fleet, kind: &'static Kind) -> Self {
        // Twice the default election timeout is the longest that a first round takes.
        const ELECTION: Duration = Duration::from_secs(12);
        let began = Instant::now();
        loop {
            let facts = Self::observe(fleet, kind).await;
            if !facts.is_electing() || began.elapsed() >= ELECTION {
                return facts;
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// Whether a majority of some cluster answers, yet no majority serves.
    fn is_electing(&self) -> bool {
        let reports = || self.probes.iter().filter_map(Probe::report).filter(|report| !report.status.is_learner);
        reports().any(|report| {
            let voters = report.members.iter().flatten().filter(|peer| !peer.is_learner).count();
            let fellows = || reports().filter(|other| other.status.cluster == report.status.cluster);
            voters > 0
                && fellows().count() * 2 > voters
                && fellows().filter(|other| other.serving).count() * 2 <= voters
        })
    }

    pub fn on(&self, host: &str) -> Option<&Probe> {
        self.probes.iter().find(|probe| probe.from == host && probe.remote.is_none())
    }

    pub fn health(&self, lineage: &Lineage) -> Health {
        let included =
            |probe: &&Probe| probe.report().is_some_and(|r| lineage.includes(r.status.cluster, r.status.member));
        let all = Health { probes: self.probes.iter().filter(included).cloned().collect(), seceded: Vec::new() };
        let has_seceded = |probe: &Probe| probe.report().is_some_and(|report| all.has_seceded(report));
        let (seceded, probes) = all.probes.iter().cloned().partition(has_seceded);
        Health { probes, seceded }
    }
}

impl Probe {
    pub async fn local(fleet: &Fleet, kind: &'static Kind, host: &str) -> Self {
        match fleet.local_url(kind, host) {
            Ok(url) => Self::ask(fleet, host, None, url).await,
            Err(error) => {
                Self { from: host.into(), remote: None, url: Url::default(), served: None, answer: Err(error) }
            }
        }
    }

    async fn ask(fleet: &Fleet, from: &str, remote: Option<Id>, url: Url) -> Self {
        let tls = fleet.tls(from, url.is_tls);
        let answer = async {
            let client = fleet.dial(from, &url, tls.as_ref().map_err(Clone::clone)?.as_ref()).await?;
            report(&client).await.inspect(|_| fleet.keep(from, &url, client))
        };
        let answer = answer.await;
        if let Err(error) = &answer {
            tracing::debug!("{from}: no answer from {url}: {error}");
        }
        Self { from: from.to_owned(), remote, url, served: tls.ok().flatten().and_then(|tls| tls.served()), answer }
    }

    pub fn report(&self) -> Option<&Report> {
        self.answer.as_ref().ok()
    }

    /// A connection to the same member.
    pub async fn client(&self, fleet: &Fleet) -> Result<Client, etcd::Error> {
        match fleet.take_kept(&self.from, &self.url) {
            Some(client) => Ok(client),
            None => fleet.dial(&self.from, &self.url, fleet.tls(&self.from, self.url.is_tls)?.as_ref()).await,
        }
    }
}

async fn report(client: &Client) -> Result<Report, etcd::Error> {
    let status = client.status().await?;
    let can_read = status.leader.is_some() && !status.is_learner;
    let read = if can_read { client.read_through_quorum().await.ok() } else { None };
    let members = match client.members().await {
        Err(denied @ etcd::Error::Denied(_)) => return Err(denied),
        listed => listed.ok(),
    };
    Ok(Report { status, serving: read.is_some() && members.is_some(), members, denial: read.flatten() })
}

/// The answers that came from one cluster.
#[derive(Clone, Debug, Default)]
pub struct Health {
    probes: Vec<Probe>,
    seceded: Vec<Probe>,
}

impl Health {
    /// Whether a member serves as a cluster of its own, beside a quorum that still counts it. The first member of a
    /// kubeadm cluster does that under its old IDs when it starts without its data.
    fn has_seceded(&self, report: &Report) -> bool {
        let lists = |report: &Report, id: Id| report.members.iter().flatten().any(|peer| peer.id == id);
        let own = report.status.member;
        let is_alone = report.serving && report.members.iter().flatten().all(|peer| peer.id == own);
        let others = || self.reports().filter(|other| other.serving && other.status.member != own);
        is_alone && others().filter(|other| lists(other, own)).count() > 1
    }

    /// The answers of such members, which count for nothing else.
    pub fn seceded(&self) -> impl Iterator<Item = &Report> {
        self.seceded.iter().filter_map(Probe::report)
    }

    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.probes.iter().filter_map(Probe::report)
    }

    pub fn probe(&self, member: Id) -> Option<&Probe> {
        self.probes.iter().find(|probe| probe.report().is_some_and(|report| report.status.member == member))
    }

    pub fn report(&self, member: Id) -> Option<&Report> {
        self.probe(member)?.report()
    }

    pub fn is_serving(&self, member: Id) -> bool {
        self.report(member).is_some_and(|report| report.serving)
    }

    fn freshest(&self) -> Option<&Report> {
        self.reports()
            .filter(|report| report.serving)
            .max_by_key(|report| (report.status.raft_term, report.status.raft_index))
    }

    /// The member list, if a quorum stands behind it.
    pub fn member_list(&self) -> Option<&[Peer]> {
        self.freshest()?.members.as_deref()
    }

    /// The member list as anyone last knew it. Without a quorum it may be out of date.
    pub fn last_known_member_list(&self) -> Option<&[Peer]> {
        let listing = self.reports().filter(|report| report.members.is_some());
        self.member_list().or_else(|| listing.max_by_key(|report| report.status.applied_index)?.members.as_deref())
    }

    pub fn alarms(&self) -> BTreeSet<String> {
        self.reports().flat_map(|report| report.status.alarms()).map(str::to_owned).collect()
    }

    /// The largest of the members' databases, if any member answers.
    pub fn db_size(&self) -> Option<u64> {
        self.reports().map(|report| report.status.db_size).max()
    }

    /// The probe that a host made of its own member.
    pub fn on(&self, host: &str) -> Option<&Probe> {
        self.probes.iter().find(|probe| probe.from == host && probe.remote.is_none())
    }

    pub fn leader(&self) -> Option<Id> {
        self.freshest()?.status.leader
    }
}
