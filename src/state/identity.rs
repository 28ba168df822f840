//! Which cluster the hosts hold, and whether one may be bootstrapped.

use std::collections::{BTreeMap, BTreeSet};

use super::MemberState;
use crate::etcd::{Id, Peer};
use crate::facts::{Data, Facts, Health, HostFacts};
use crate::host::rebuild::Rebuild;
use crate::host::record::{Bootstrap, ClusterRecord, InitialMember, MemberAddress};
use crate::refusal::{Reason, Refusal};
use crate::spec::{Cluster, Host, Kind, Spec};
use crate::units::list;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lifecycle {
    /// About to be bootstrapped, or begun and not yet seen to serve.
    Bootstrapping(Bootstrap),
    Live,
    /// It cannot be found, yet it must not be bootstrapped either.
    Blocked(Refusal),
}

/// What all the hosts' records say about one cluster.
#[derive(Clone, Debug, Default)]
pub struct Records {
    /// The IDs under which it is known to have served, and who says so.
    pub ids: BTreeMap<Id, Vec<String>>,
    pub superseded: BTreeSet<Id>,
    pub evicted: BTreeSet<Id>,
    pub bootstraps: Vec<Bootstrap>,
    pub members: BTreeMap<String, MemberAddress>,
    pub removed: BTreeSet<String>,
    pub rebuild: Option<Rebuild>,
    pub restored_to: Option<i64>,
    pub regrowing: bool,
}

impl Records {
    pub(super) fn gather(spec: &Spec, facts: &Facts, kind: &Kind) -> Self {
        let stored: Vec<(&Host, &ClusterRecord)> = observed(spec, facts)
            .filter_map(|(host, facts)| Some((host, facts.record.as_ref()?.clusters.get(kind.name)?)))
            .collect();
        let mut records = Self::default();
        // A client host is any Kubernetes worker. Its record may stop a bootstrap, and decides nothing else.
        let of_members = || stored.iter().filter(|(host, _)| host.is_member).map(|(_, record)| record);
        for record in of_members() {
            records.superseded.extend(&record.superseded);
            records.evicted.extend(&record.evicted);
            records.restored_to = records.restored_to.max(record.restored_to);
        }
        let begun = of_members().filter_map(|record| record.rebuild.as_ref());
        records.rebuild =
            begun.filter(|begun| records.is_unfinished(begun)).max_by_key(|begun| begun.precedence()).cloned();
        for (host, record) in stored {
            let Some(id) = record.id.filter(|id| !records.superseded.contains(id)) else { continue };
            match &record.bootstrap {
                Some(bootstrap) => records.bootstraps.extend(host.is_member.then(|| bootstrap.clone())),
                None => records.ids.entry(id).or_default().push(host.name.clone()),
            }
            if !host.is_member {
                continue;
            }
            records.regrowing |= record.regrowing;
            records.members.extend(record.members.clone());
            records.removed.extend(record.removed.iter().cloned());
        }
        records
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

pub(super) enum Identified {
    Data(Id),
    Nothing,
    /// With the ID that is remembered, if there is one.
    Doubt(Option<Id>, Refusal),
}

impl Identified {
    pub(super) fn id(&self) -> Option<Id> {
        match self {
            Self::Data(id) => Some(*id),
            Self::Nothing => None,
            Self::Doubt(id, _) => *id,
        }
    }

    pub(super) fn into_lifecycle(
        self,
        records: &Records,
        health: &Health,
        members: &[MemberState],
        token: &str,
    ) -> Lifecycle {
        if let Some(begun) = &records.rebuild {
            let message = format!("a {} was begun and is not finished", begun.noun());
            return Lifecycle::Blocked(
                Reason::Unfinished.refuse(message).hint(format!("finish it with `{}`", begun.again())),
            );
        }
        match self {
            Self::Doubt(_, refusal) => Lifecycle::Blocked(refusal),
            Self::Data(id) if records.ids.contains_key(&id) || has_served(health) => Lifecycle::Live,
            Self::Data(id) => records
                .bootstraps
                .iter()
                .find(|bootstrap| bootstrap.cluster_id() == id)
                .cloned()
                .map_or(Lifecycle::Live, Lifecycle::Bootstrapping),
            Self::Nothing => {
                let initial_member = |member: &MemberState| InitialMember {
                    host: member.host.name.clone(),
                    name: member.name.clone(),
                    peer_url: member.addresses.peer_url.clone(),
                };
                let initial_members: Vec<InitialMember> = members.iter().map(initial_member).collect();
                let begun =
                    records.bootstraps.iter().find(|bootstrap| bootstrap.initial_members == initial_members).cloned();
                Lifecycle::Bootstrapping(
                    begun.unwrap_or_else(|| Bootstrap { token: token.to_owned(), initial_members }),
                )
            }
        }
    }
}

/// A member is listed as started only through a quorum. After that, an initial member that is blank has forgotten its votes.
fn has_served(health: &Health) -> bool {
    health.member_list().is_some()
        || health.last_known_member_list().is_some_and(|member_list| member_list.iter().any(Peer::has_started))
}

pub(super) fn find(
    spec: &Spec,
    cluster: &Cluster,
    facts: &Facts,
    records: &mut Records,
    new_cluster: bool,
) -> Identified {
    let kind = cluster.kind;
    let mut holders: BTreeMap<Id, Vec<&Host>> = BTreeMap::new();
    for (host, observed) in observed(spec, facts) {
        let answering =
            facts.clusters.get(kind.name).and_then(|all| Some(all.on(&host.name)?.report()?.status.cluster));
        let id = observed.service(kind).data.owner().map(|owner| owner.cluster).or(answering);
        if let Some(id) = id.filter(|id| !records.superseded.contains(id)) {
            holders.entry(id).or_default().push(host);
        }
    }
    let members = |hosts: &[&Host]| hosts.iter().filter(|host| host.is_member).count();
    // A client host may run some other etcd. Its data counts only where no member has any.
    if holders.values().any(|hosts| members(hosts) > 0) {
        holders.retain(|id, hosts| members(hosts) > 0 || records.ids.contains_key(id));
    }
    let remembered: Vec<Id> = records.ids.keys().copied().collect();
    let expected: Vec<Id> = holders.keys().copied().filter(|id| remembered.contains(id)).collect();
    let majority = holders.iter().find(|(_, hosts)| members(hosts) * 2 > cluster.members.len()).map(|(id, _)| *id);
    let is_being_founded = |id: &Id| records.bootstraps.iter().any(|bootstrap| bootstrap.cluster_id() == *id);
    let only = holders.keys().next().copied();
    let only = only.filter(|id| holders.len() == 1 && (remembered.is_empty() || is_being_founded(id)));
    // Observation beats the record: a majority that agrees on another ID was restored by hand.
    let id = match expected[..] {
        [id] => Some(id),
        [] => majority.or(only),
        _ => None,
    };
    if let Some(id) = id {
        records.settle_on(id, holders.get(&id).map(Vec::as_slice).unwrap_or_default());
        return Identified::Data(id);
    }
    if !holders.is_empty() {
        let held = holders
            .iter()
            .map(|(id, hosts)| format!("data of cluster {id}: {}", list(hosts.iter().map(|host| &host.name))));
        let recorded = records.ids.iter().map(|(id, hosts)| format!("a record of cluster {id}: {}", list(hosts)));
        let refusal = Reason::Mismatch
            .refuse(format!("the hosts disagree about which cluster {} is", kind.name))
            .details(held.chain(recorded))
            .hint("check that the inventory names the right hosts; move aside the data folder of any that does not belong");
        return Identified::Doubt(None, refusal);
    }
    if let Some(refusal) = not_known_blank(spec, cluster, facts) {
        return Identified::Doubt(remembered.first().copied(), refusal);
    }
    match remembrance(spec, kind, facts, records).filter(|_| !new_cluster) {
        Some(refusal) => Identified::Doubt(remembered.first().copied(), refusal),
        None => {
            records.ids.clear();
            records.members.clear();
            Identified::Nothing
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

/// Why blank members are not enough to bootstrap a cluster.
fn remembrance(spec: &Spec, kind: &Kind, facts: &Facts, records: &Records) -> Option<Refusal> {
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
        records.ids.iter().map(|(id, hosts)| format!("a record of cluster {id} is on {}", list(hosts))).collect();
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
