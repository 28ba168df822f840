//! What the members of one cluster say when asked.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use futures::future::{join_all, maybe_done};
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, timeout_at};

use super::{Facts, Fleet, HostFacts, sides};
use crate::etcd::{self, Client, Id, Peer, Status, Url};
use crate::pki::Certificate;
use crate::spec::Kind;

#[derive(Clone, Debug, Default)]
pub struct ClusterFacts {
    pub probes: Vec<Probe>,
    /// The members that are not worth asking through another host.
    frozen: BTreeSet<Id>,
}

/// A member whose process a signal has stopped. It takes connections and never answers, so it is not asked.
pub(super) struct Frozen {
    host: String,
    pid: u32,
    id: Option<Id>,
}

impl Frozen {
    pub fn among(facts: &Facts, kind: &Kind) -> Vec<Self> {
        let on = |(host, observed): (&String, &HostFacts)| {
            let service = observed.services().get(kind.name)?;
            let pid = service.process.as_ref().filter(|process| process.is_frozen)?.pid;
            Some(Self { host: host.clone(), pid, id: service.data.owner().map(|owner| owner.member) })
        };
        facts.hosts.iter().filter_map(on).collect()
    }

    fn probe(&self, fleet: &Fleet, kind: &'static Kind) -> Probe {
        let Self { host, pid, .. } = self;
        let why = format!("its process is frozen by a signal, and `kill -CONT {pid}` on {host} resumes it");
        let url = fleet.local_url(kind, host).unwrap_or_default();
        Probe { from: host.clone(), remote: None, url, served: None, answer: Err(etcd::Error::Unavailable(why)) }
    }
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
    /// Counted only while two clusters serve.
    pub keys: Option<u64>,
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
        Self::observe_around(fleet, kind, &[]).await
    }

    async fn observe_around(fleet: &Fleet, kind: &'static Kind, frozen: &[Frozen]) -> Self {
        /// How long the others are waited for, once one member has answered, before they are also asked through it.
        const HEAD_START: Duration = Duration::from_millis(500);
        let mut hosts = fleet.hosts_of(kind);
        hosts.retain(|host| frozen.iter().all(|member| member.host != *host));
        let mut facts = Self {
            probes: frozen.iter().map(|member| member.probe(fleet, kind)).collect(),
            frozen: frozen.iter().filter_map(|member| member.id).collect(),
        };
        let mut local: FuturesUnordered<_> = hosts.iter().map(|host| Probe::local(fleet, kind, host)).collect();
        let mut due = None;
        while let Some(probe) = match due {
            Some(due) => timeout_at(due, local.next()).await.ok().flatten(),
            None => local.next().await,
        } {
            due = due.or(probe.report().map(|_| Instant::now() + HEAD_START));
            facts.probes.push(probe);
        }
        if !local.is_empty() {
            Box::pin(facts.await_late(fleet, local.collect())).await;
        }
        facts.probes.sort_by_key(|probe| (probe.remote, probe.from.clone()));
        facts.ask_listed(fleet).await;
        facts.ask_peers(fleet, &fleet.outsiders(kind)).await;
        facts
    }

    /// Asks the late members through the others meanwhile, so that one which hangs costs one deadline and not two.
    async fn await_late(&mut self, fleet: &Fleet, late: impl Future<Output = Vec<Probe>>) {
        let mut early = self.clone();
        let (mut late, mut remote) = (
            pin!(late),
            pin!(maybe_done(async move {
                early.ask_listed(fleet).await;
                early.probes
            })),
        );
        let late = tokio::select! {
            biased;
            late = &mut late => late,
            () = &mut remote => late.await,
        };
        if late.iter().any(|probe| probe.answer.is_err()) {
            remote.as_mut().await;
        }
        let answered: Vec<Id> = late.iter().filter_map(Probe::report).map(|report| report.status.member).collect();
        let remote = remote.take_output().into_iter().flatten();
        self.probes.extend(remote.filter(|probe| probe.remote.is_some_and(|id| !answered.contains(&id))).chain(late));
    }

    /// An unreachable SSH port does not prove that etcd is down, so the rest are asked through a member that answered.
    async fn ask_listed(&mut self, fleet: &Fleet) {
        let reports = self.probes.iter().filter_map(|probe| Some((&probe.from, probe.report()?.members.as_ref()?)));
        let listed: Vec<(String, Peer)> =
            reports.flat_map(|(from, list)| list.iter().map(|peer| (from.clone(), peer.clone()))).collect();
        self.ask_peers(fleet, &listed).await;
    }

    /// Asks each member that has not been asked yet, from the host that is given with it.
    async fn ask_peers(&mut self, fleet: &Fleet, peers: &[(String, Peer)]) {
        let ids = self.probes.iter().filter_map(|probe| probe.remote.or(probe.report().map(|own| own.status.member)));
        let mut asked: BTreeSet<Id> = ids.chain(self.frozen.iter().copied()).collect();
        let remote = peers.iter().filter(|(_, peer)| asked.insert(peer.id)).filter_map(|(from, peer)| {
            let is_tls = self.on(from).is_none_or(|own| own.url.is_tls);
            let urls = peer.client_urls.iter().filter_map(|url| Url::parse(url));
            // Loopback would lead to the asking host's own member.
            let url = urls.min_by_key(|url| (url.is_loopback(), url.is_tls != is_tls))?;
            Some(Probe::ask(fleet, from, Some(peer.id), url))
        });
        let mut remote = join_all(remote.collect::<Vec<_>>()).await;
        // Its address may have gone to another member.
        remote.retain(|probe| probe.report().is_none_or(|report| Some(report.status.member) == probe.remote));
        self.probes.extend(remote);
    }

    /// Asks members that only a stopped member's data names. Later looks go on asking those that answer.
    pub(super) async fn ask_outsiders(&mut self, fleet: &Fleet, kind: &'static Kind, mut peers: Vec<(String, Peer)>) {
        self.ask_peers(fleet, &peers).await;
        peers.retain(|(_, peer)| self.probes.iter().any(|one| one.remote == Some(peer.id) && one.report().is_some()));
        fleet.set_outsiders(kind, peers);
        self.ask_listed(fleet).await;
    }

    /// The members that serve, by the cluster that they form.
    pub fn sides(&self) -> Vec<Vec<&Probe>> {
        sides::of(self.probes.iter())
    }

    async fn count_keys(&mut self, fleet: &Fleet) {
        let count = async |probe: &mut Probe| {
            let keys = async { probe.client(fleet).await?.count_keys().await }.await;
            probe.answer.iter_mut().for_each(|report| report.keys = keys.as_ref().ok().copied());
        };
        let serves = |probe: &&mut Probe| probe.report().is_some_and(|report| report.serving);
        join_all(self.probes.iter_mut().filter(serves).map(count)).await;
    }

    /// As `observe`, but waits out an election, during which a sound cluster looks like one without a quorum.
    pub(super) async fn observe_settled(fleet: &Fleet, kind: &'static Kind, frozen: &[Frozen]) -> Self {
        // Twice the default election timeout is the longest that a first round takes.
        const ELECTION: Duration = Duration::from_secs(12);
        let (began, mut was_split) = (Instant::now(), false);
        let patience = fleet.allowance().map_or(ELECTION, |allowance| allowance.min(ELECTION));
        loop {
            let mut facts = Self::observe_around(fleet, kind, frozen).await;
            // Answers from before and after a removal look like two clusters, so a split must be seen twice.
            let is_split = facts.sides().len() > 1;
            if is_split && was_split {
                _ = fleet.in_time(facts.count_keys(fleet)).await;
                return facts;
            }
            if !is_split && !facts.is_electing() || began.elapsed() >= patience {
                return facts;
            }
            was_split = is_split;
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
        let mut sides = sides::of(self.probes.iter().filter(included));
        let revision = |side: &[&Probe]| side.iter().filter_map(|probe| Some(probe.report()?.status.revision)).max();
        sides.sort_by_key(|side| Reverse((side.len(), revision(side))));
        let seceded: Vec<&Probe> = sides.into_iter().skip(1).flatten().collect();
        let stays = |probe: &&Probe| seceded.iter().all(|other| !std::ptr::eq(*other, *probe));
        let probes = self.probes.iter().filter(included).filter(stays).cloned().collect();
        Health { probes, seceded: seceded.into_iter().cloned().collect() }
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
        let answer = fleet.in_time(answer).await.unwrap_or_else(|allowance| Err(etcd::Error::silence(allowance)));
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
    Ok(Report { status, serving: read.is_some() && members.is_some(), members, denial: read.flatten(), keys: None })
}

/// The answers that came from one cluster.
#[derive(Clone, Debug, Default)]
pub struct Health {
    probes: Vec<Probe>,
    seceded: Vec<Probe>,
}

impl Health {
    /// The answers of members that serve apart from the largest side, under the same cluster ID. The first member of
    /// a kubeadm cluster does that when it starts without its data. They count for nothing else.
    pub fn seceded(&self) -> impl Iterator<Item = &Report> {
        self.seceded.iter().filter_map(Probe::report)
    }

    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.probes.iter().filter_map(Probe::report)
    }

    /// Whether this answer is among them.
    pub fn has(&self, probe: &Probe) -> bool {
        self.probes.iter().any(|own| (&own.from, own.remote) == (&probe.from, probe.remote))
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
