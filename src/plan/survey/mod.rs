//! Lays the inventory over the facts: which cluster this is, and where each member stands in it.

mod address;
mod identity;
mod seat;
mod seating;

use std::collections::{BTreeMap, BTreeSet};

pub use address::Addresses;
pub use identity::{Life, Memory};
pub use seat::{Disk, Pulse, Seat, Stray};

use super::quorum::{Quorum, Voter};
use super::{Change, ClusterOp, ClusterRef, Op, Reason, Refusal};
use crate::diagnostic::Diagnostic;
use crate::etcd::{self, Id};
use crate::facts::{ClusterFacts, Facts, Health, Lineage, Report};
use crate::host::record::{Operation, Record, Whereabouts};
use crate::spec::{Cluster, Kind, Spec};
use crate::version::Version;

#[derive(Clone, Debug)]
pub struct Survey {
    pub installation: String,
    pub retired_cas: BTreeSet<String>,
    pub operation: Option<Operation>,
    /// In the order of the spec.
    pub clusters: Vec<View>,
}

/// One cluster.
#[derive(Clone, Debug)]
pub struct View {
    pub kind: &'static Kind,
    pub spec: Cluster,
    pub life: Life,
    pub lineage: Lineage,
    pub memory: Memory,
    pub health: Health,
    /// A quorum vouched for the member list, so each seat's `peer` and the strays are certain.
    pub has_roster: bool,
    /// One for each member in the inventory, in its order.
    pub seats: Vec<Seat>,
    pub strays: Vec<Stray>,
    /// What a new member runs.
    pub version: Version,
    denial: Option<String>,
}

impl Survey {
    /// `nonce` becomes the ID of a new installation and the token of a new cluster.
    pub fn new(spec: &Spec, facts: &Facts, nonce: &str, new_cluster: bool) -> Self {
        let records = |members: bool| {
            let hosts = spec.hosts.iter().filter(move |host| host.is_member == members);
            hosts.filter_map(|host| facts.hosts.get(&host.name)?.record.as_ref())
        };
        let all: Vec<&Record> = records(true).chain(records(false)).collect();
        let retired_cas: BTreeSet<String> =
            records(true).flat_map(|record| record.retired_cas.iter().cloned()).collect();
        let operations = records(true).filter_map(|record| record.operation.as_ref());
        let operation = operations
            .filter(|operation| !operation.is_outdated(&retired_cas))
            .max_by_key(|operation| operation.progress());

        let mut clusters: Vec<View> = Vec::new();
        for cluster in &spec.clusters {
            let view = View::new(spec, cluster, facts, Choice { nonce, new_cluster, sibling: clusters.first() });
            clusters.push(view);
        }
        // Under the old ID, an empty cluster's backups would push out those of the cluster that was lost.
        let is_unborn = |view: &View| {
            matches!(view.life, Life::Founding(_)) && view.seats.iter().all(|seat| seat.disk != Disk::Current)
        };
        let starts_over = new_cluster && clusters.iter().all(is_unborn);
        Self {
            installation: all.first().filter(|_| !starts_over).map_or(nonce, |record| &record.installation).to_owned(),
            operation: operation.cloned(),
            retired_cas,
            clusters,
        }
    }

    pub fn is_rotating_ca(&self) -> bool {
        matches!(self.operation, Some(Operation::RotateCa(_)))
    }

    /// Hosts outside the spec that hold, or lately held, a member, by name.
    pub fn former_hosts(&self, spec: &Spec) -> BTreeMap<String, Whereabouts> {
        let remembered = self.clusters.iter().flat_map(|view| view.memory.members.clone());
        remembered.filter(|(host, _)| spec.host(host).is_none()).collect()
    }
}

/// What settles the parts of a cluster that nothing has settled yet.
#[derive(Clone, Copy)]
struct Choice<'a> {
    nonce: &'a str,
    new_cluster: bool,
    /// The cluster that already shares these hosts, whose version and member names a new one follows.
    sibling: Option<&'a View>,
}

impl View {
    fn new(spec: &Spec, cluster: &Cluster, facts: &Facts, choice: Choice<'_>) -> Self {
        let kind = cluster.kind;
        let nothing = ClusterFacts::default();
        let observed = facts.clusters.get(kind.name).unwrap_or(&nothing);
        let mut memory = Memory::gather(spec, facts, kind);
        let found = identity::find(spec, cluster, facts, &mut memory, choice.new_cluster);
        // No cluster has ID 0, so until one is known nothing belongs to it.
        let mut lineage = Lineage { id: found.id().unwrap_or(Id(0)), evicted: memory.evicted.clone() };
        let health = observed.health(&lineage);
        let seated = seating::seat(spec, cluster, facts, &lineage, &memory, &health, choice.sibling);
        let life = found.into_life(&memory, &health, &seated.seats, &format!("{}-{}", kind.name, choice.nonce));
        if let Life::Founding(founding) = &life {
            lineage.id = founding.cluster_id();
        }
        let denial = observed.sightings.iter().find_map(|sighting| match &sighting.answer {
            Err(etcd::Error::Denied(message)) | Ok(Report { denial: Some(message), .. }) => {
                Some(format!("on {}: {message}", sighting.from))
            }
            _ => None,
        });
        let seating::Seated { seats, strays, version } = seated;
        Self {
            kind,
            spec: cluster.clone(),
            life,
            lineage,
            memory,
            has_roster: health.roster().is_some(),
            health,
            seats,
            strays,
            version,
            denial,
        }
    }

    /// Refuses unless the cluster and every seat make sense. Nothing on the host `expendable` counts.
    pub fn check(&self, expendable: Option<&str>) -> Result<(), Refusal> {
        if let Life::Lost(refusal) = &self.life {
            return Err(refusal.clone());
        }
        if let Some(denial) = &self.denial {
            return Err(Reason::Denied
                .refuse(format!("{} has authentication on, and does not let etcdform administer it", self.kind.name))
                .detail(denial)
                .hint("set etcd_auth_user to an etcd user with the root role, and etcd_auth_password if it logs in by password"));
        }
        let seats = self.seats.iter().filter(|seat| Some(seat.host.name.as_str()) != expendable);
        seats.filter_map(|seat| seat.problem.clone()).next().map_or(Ok(()), Err)
    }

    pub fn seat(&self, host: &str) -> Option<&Seat> {
        self.seats.iter().find(|seat| seat.host.name == host)
    }

    pub fn quorum(&self) -> Quorum {
        let seats = self.seats.iter().filter(|seat| seat.votes);
        let seats = seats.map(|seat| Voter { label: seat.host.name.clone(), healthy: seat.pulse == Pulse::Serving });
        let strays = self.strays.iter().filter(|stray| !stray.peer.is_learner);
        let strays = strays.map(|stray| Voter { label: stray.label(), healthy: stray.serving });
        Quorum { cluster: self.kind.name, voters: seats.chain(strays).collect() }
    }

    /// For a problem that comes of members being down: one that is only held needs starting, not repair.
    pub fn minding_holds(&self, problem: Diagnostic) -> Diagnostic {
        match self.seats.iter().find(|seat| seat.held && seat.votes) {
            Some(Seat { host, .. }) => {
                problem.hint(format!("{0} is held down; run `etcdform member start {0}` first", host.name))
            }
            None => problem,
        }
    }

    /// The leader's host, or its name if it is a stray.
    pub fn leader(&self) -> Option<String> {
        let leader = self.health.leader()?;
        let seated = self.seats.iter().find(|seat| seat.id == Some(leader)).map(|seat| seat.host.name.clone());
        seated.or_else(|| self.strays.iter().find(|stray| stray.peer.id == leader).map(Stray::label))
    }

    /// The client URLs of the inventory's members, in its order.
    pub fn endpoints(&self) -> Vec<String> {
        self.seats.iter().map(|seat| seat.addresses.client_url.clone()).collect()
    }

    pub fn db_size(&self) -> u64 {
        self.health.reports().map(|report| report.status.db_size).max().unwrap_or(0)
    }

    pub fn change(&self, host: &str, why: impl Into<String>, op: ClusterOp) -> Change {
        let hosts = self
            .seats
            .iter()
            .filter_map(|seat| Some((seat.id.or(seat.peer.as_ref().map(|peer| peer.id))?, seat.host.name.clone())));
        let cluster = ClusterRef { kind: self.kind, lineage: self.lineage.clone(), hosts: hosts.collect() };
        Change { host: host.to_owned(), why: why.into(), op: Op::Cluster(cluster, Box::new(op)) }
    }
}
