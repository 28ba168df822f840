//! Which cluster the hosts hold, and whether one may be founded.

use std::collections::{BTreeMap, BTreeSet};

use super::Seat;
use crate::etcd::{Id, Peer};
use crate::facts::{Data, Facts, Health, HostFacts};
use crate::host::rebuild::Rebuild;
use crate::host::record::{ClusterRecord, Founder, Founding, Whereabouts};
use crate::plan::{Reason, Refusal};
use crate::spec::{Cluster, Host, Kind, Spec};
use crate::units::list;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Life {
    /// About to be founded, or begun and not yet seen to serve.
    Founding(Founding),
    Live,
    /// It cannot be found, yet it must not be founded either.
    Lost(Refusal),
}

/// What all the hosts' records say about one cluster.
#[derive(Clone, Debug, Default)]
pub struct Memory {
    /// The IDs under which it is known to have served, and who says so.
    pub ids: BTreeMap<Id, Vec<String>>,
    pub superseded: BTreeSet<Id>,
    pub evicted: BTreeSet<Id>,
    pub foundings: Vec<Founding>,
    pub members: BTreeMap<String, Whereabouts>,
    pub removed: BTreeSet<String>,
    pub rebuild: Option<Rebuild>,
    pub restored_to: Option<i64>,
    pub regrowing: bool,
}

impl Memory {
    pub(super) fn gather(spec: &Spec, facts: &Facts, kind: &Kind) -> Self {
        let records: Vec<(&Host, &ClusterRecord)> = observed(spec, facts)
            .filter_map(|(host, facts)| Some((host, facts.record.as_ref()?.clusters.get(kind.name)?)))
            .collect();
        let mut memory = Self::default();
        // A client host is any Kubernetes worker. Its record may stop a founding, and decides nothing else.
        let of_members = || records.iter().filter(|(host, _)| host.is_member).map(|(_, record)| record);
        for record in of_members() {
            memory.superseded.extend(&record.superseded);
            memory.evicted.extend(&record.evicted);
            memory.restored_to = memory.restored_to.max(record.restored_to);
        }
        let begun = of_members().filter_map(|record| record.rebuild.as_ref());
        memory.rebuild =
            begun.filter(|begun| memory.is_unfinished(begun)).max_by_key(|begun| begun.precedence()).cloned();
        for (host, record) in records {
            let Some(id) = record.id.filter(|id| !memory.superseded.contains(id)) else { continue };
            match &record.founding {
                Some(founding) => memory.foundings.extend(host.is_member.then(|| founding.clone())),
                None => memory.ids.entry(id).or_default().push(host.name.clone()),
            }
            if !host.is_member {
                continue;
            }
            memory.regrowing |= record.regrowing;
            memory.members.extend(record.members.clone());
            memory.removed.extend(record.removed.iter().cloned());
        }
        memory
    }

    /// A host that was away may have kept a restore or recovery that the others finished, or gave up for another.
    fn is_unfinished(&self, begun: &Rebuild) -> bool {
        match begun {
            Rebuild::Restore(restoration) => self.restored_to < Some(restoration.revision),
            Rebuild::Recover(recovery) => {
                !self.superseded.contains(&recovery.cluster)
                    && !self.evicted.contains(&recovery.member)
                    && !recovery.evicts.is_subset(&self.evicted)
            }
        }
    }

    /// Forgets every ID but `kept`. One is superseded only if a host that now holds `kept` had served under it:
    /// any other host may remember a cluster that lives on elsewhere.
    fn settle_on(&mut self, kept: Id, holders: &[&Host]) {
        let was_replaced = |hosts: &Vec<String>| holders.iter().any(|holder| hosts.contains(&holder.name));
        self.superseded
            .extend(self.ids.iter().filter(|(id, hosts)| **id != kept && was_replaced(hosts)).map(|(id, _)| id));
        self.ids.retain(|id, _| *id == kept);
    }
}

fn observed<'a>(spec: &'a Spec, facts: &'a Facts) -> impl Iterator<Item = (&'a Host, &'a HostFacts)> {
    spec.hosts.iter().filter_map(|host| Some((host, facts.hosts.get(&host.name)?)))
}

pub(super) enum Found {
    Data(Id),
    Nothing,
    /// With the ID that is remembered, if there is one.
    Doubt(Option<Id>, Refusal),
}

impl Found {
    pub(super) fn id(&self) -> Option<Id> {
        match self {
            Self::Data(id) => Some(*id),
            Self::Nothing => None,
            Self::Doubt(id, _) => *id,
        }
    }

    pub(super) fn into_life(self, memory: &Memory, health: &Health, seats: &[Seat], token: &str) -> Life {
        if let Some(begun) = &memory.rebuild {
            let message = format!("a {} was begun and is not finished", begun.noun());
            return Life::Lost(Reason::Unfinished.refuse(message).hint(format!("finish it with `{}`", begun.again())));
        }
        match self {
            Self::Doubt(_, refusal) => Life::Lost(refusal),
            Self::Data(id) if memory.ids.contains_key(&id) || has_served(health) => Life::Live,
            Self::Data(id) => memory
                .foundings
                .iter()
                .find(|founding| founding.cluster_id() == id)
                .cloned()
                .map_or(Life::Live, Life::Founding),
            Self::Nothing => {
                let founder = |seat: &Seat| Founder {
                    host: seat.host.name.clone(),
                    name: seat.name.clone(),
                    peer_url: seat.addresses.peer_url.clone(),
                };
                let founders: Vec<Founder> = seats.iter().map(founder).collect();
                let begun = memory.foundings.iter().find(|founding| founding.founders == founders).cloned();
                Life::Founding(begun.unwrap_or_else(|| Founding { token: token.to_owned(), founders }))
            }
        }
    }
}

/// A member is listed as started only through a quorum. After that, a founder that is blank has forgotten its votes.
fn has_served(health: &Health) -> bool {
    health.roster().is_some() || health.last_known_roster().is_some_and(|roster| roster.iter().any(Peer::has_started))
}

pub(super) fn find(spec: &Spec, cluster: &Cluster, facts: &Facts, memory: &mut Memory, new_cluster: bool) -> Found {
    let kind = cluster.kind;
    let mut holders: BTreeMap<Id, Vec<&Host>> = BTreeMap::new();
    for (host, observed) in observed(spec, facts) {
        let answering =
            facts.clusters.get(kind.name).and_then(|all| Some(all.on(&host.name)?.report()?.status.cluster));
        let id = observed.service(kind).data.owner().map(|owner| owner.cluster).or(answering);
        if let Some(id) = id.filter(|id| !memory.superseded.contains(id)) {
            holders.entry(id).or_default().push(host);
        }
    }
    let members = |hosts: &[&Host]| hosts.iter().filter(|host| host.is_member).count();
    // A client host may run some other etcd. Its data counts only where no member has any.
    if holders.values().any(|hosts| members(hosts) > 0) {
        holders.retain(|id, hosts| members(hosts) > 0 || memory.ids.contains_key(id));
    }
    let remembered: Vec<Id> = memory.ids.keys().copied().collect();
    let expected: Vec<Id> = holders.keys().copied().filter(|id| remembered.contains(id)).collect();
    let majority = holders.iter().find(|(_, hosts)| members(hosts) * 2 > cluster.members.len()).map(|(id, _)| *id);
    let is_being_founded = |id: &Id| memory.foundings.iter().any(|founding| founding.cluster_id() == *id);
    let only = holders.keys().next().copied();
    let only = only.filter(|id| holders.len() == 1 && (remembered.is_empty() || is_being_founded(id)));
    // Observation beats the record: a majority that agrees on another ID was restored by hand.
    let id = match expected[..] {
        [id] => Some(id),
        [] => majority.or(only),
        _ => None,
    };
    if let Some(id) = id {
        memory.settle_on(id, holders.get(&id).map(Vec::as_slice).unwrap_or_default());
        return Found::Data(id);
    }
    if !holders.is_empty() {
        let held = holders
            .iter()
            .map(|(id, hosts)| format!("data of cluster {id}: {}", list(hosts.iter().map(|host| &host.name))));
        let recorded = memory.ids.iter().map(|(id, hosts)| format!("a record of cluster {id}: {}", list(hosts)));
        let refusal = Reason::Mismatch
            .refuse(format!("the hosts disagree about which cluster {} is", kind.name))
            .details(held.chain(recorded))
            .hint("check that the inventory names the right hosts; move aside the data folder of any that does not belong");
        return Found::Doubt(None, refusal);
    }
    if let Some(refusal) = not_known_blank(spec, cluster, facts) {
        return Found::Doubt(remembered.first().copied(), refusal);
    }
    match remembrance(spec, kind, facts, memory).filter(|_| !new_cluster) {
        Some(refusal) => Found::Doubt(remembered.first().copied(), refusal),
        None => {
            memory.ids.clear();
            memory.members.clear();
            Found::Nothing
        }
    }
}

fn not_known_blank(spec: &Spec, cluster: &Cluster, facts: &Facts) -> Option<Refusal> {
    let kind = cluster.kind;
    let silent: Vec<String> = spec.members().filter_map(|host| facts.why_unknown(&host.name)).collect();
    if !silent.is_empty() {
        let message = format!("no host that answers has data for {}, and a host that does not answer might", kind.name);
        return Some(
            Reason::Unreachable
                .refuse(message)
                .details(silent)
                .hint("bring those hosts back, or take them out of the inventory"),
        );
    }
    let mut members = observed(spec, facts).filter(|(host, _)| host.is_member);
    let (host, _) = members.find(|(_, facts)| {
        facts.service(kind).data == Data::Unreadable
            || facts.service(kind).process.is_some() && !was_prepared(facts, kind)
    })?;
    Some(
        Reason::Mismatch
            .refuse(format!("{} runs or holds data for {} that etcdform cannot read", host.name, kind.name))
            .hint(format!("check that {}data_dir names the folder that it uses", kind.variable_prefix)),
    )
}

/// Whether etcdform put this cluster's files on the host, and so recorded what they were for.
fn was_prepared(facts: &HostFacts, kind: &Kind) -> bool {
    facts
        .record
        .as_ref()
        .is_some_and(|record| record.clusters.get(kind.name).is_some_and(|cluster| cluster.id.is_some()))
}

/// Why blank members are not enough to found a cluster.
fn remembrance(spec: &Spec, kind: &Kind, facts: &Facts, memory: &Memory) -> Option<Refusal> {
    let names = |wanted: &dyn Fn(&Host, &HostFacts) -> bool| -> Vec<&String> {
        observed(spec, facts).filter(|(host, facts)| wanted(host, facts)).map(|(host, _)| &host.name).collect()
    };
    let has_ca = |host: &Host, facts: &HostFacts| facts.has(&host.layout.ca().certificate);
    let configured = names(&|host, facts| host.is_member && facts.hosts(kind) && !was_prepared(facts, kind));
    let members_lack_ca =
        spec.certificates.managed && names(&|host, facts| host.is_member && has_ca(host, facts)).is_empty();
    let trusting =
        names(&|host, facts| members_lack_ca && host.is_client && has_ca(host, facts) && facts.record.is_none());
    let clients: Vec<&String> =
        spec.hosts.iter().filter(|host| host.is_client && !host.is_member).map(|host| &host.name).collect();
    let unasked =
        members_lack_ca && !clients.is_empty() && clients.iter().all(|host| facts.unknown.contains_key(*host));

    let mut evidence: Vec<String> =
        memory.ids.iter().map(|(id, hosts)| format!("a record of cluster {id} is on {}", list(hosts))).collect();
    evidence.extend((!configured.is_empty()).then(|| format!("a unit or settings for it are on {}", list(configured))));
    evidence.extend((!trusting.is_empty()).then(|| format!("its CA is on {}", list(trusting))));
    evidence.extend(unasked.then(|| format!("no client host answers, and any might remember it: {}", list(clients))));
    (!evidence.is_empty()).then(|| {
        Reason::Remembered
            .refuse(format!("every member of {} is blank, but the cluster seems to have existed", kind.name))
            .details(evidence)
            .detail("to move it to new hosts, list both old and new and apply; then drop the old and apply with --prune")
            .hint("bring its data back with `etcdform restore`, or start an empty one with `etcdform apply --new-cluster`")
    })
}
