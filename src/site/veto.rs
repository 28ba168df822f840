//! What a client host may do with its record, its certificates and its data: stop a bootstrap, and be reported.
//!
//! A client host is any Kubernetes worker. All that leaves this file is words for a person, and the names of hosts.

use std::collections::{BTreeMap, BTreeSet};

use super::{ClusterState, Lifecycle};
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::Code;
use crate::host::paths::RECORD;
use crate::host::record::Record;
use crate::observe::{Data, Facts, HostFacts};
use crate::pki::Certificate;
use crate::spec::{Host, Kind, Spec};
use crate::units::{list, rfc3339};

fn observed<'a>(spec: &'a Spec, facts: &'a Facts, members: bool) -> impl Iterator<Item = (&'a Host, &'a HostFacts)> {
    let hosts = spec.hosts.iter().filter(move |host| host.is_member == members);
    hosts.filter_map(|host| Some((host, facts.hosts.get(&host.name)?)))
}

fn cas(host: &Host, facts: &HostFacts) -> Vec<Certificate> {
    facts.certificates(&host.layout.ca().certificate)
}

/// The signs, on hosts that are not members, that a cluster has existed.
pub(super) struct Veto(Vec<String>);

impl Veto {
    pub fn against_bootstrap(spec: &Spec, facts: &Facts, kind: &Kind) -> Self {
        let has_ca = |host: &Host, facts: &HostFacts| facts.has(&host.layout.ca().certificate);
        let members_lack_ca = spec.certificates.managed && !observed(spec, facts, true).any(|(h, f)| has_ca(h, f));
        let mut signs: BTreeMap<String, Vec<&String>> = BTreeMap::new();
        for (host, observed) in observed(spec, facts, false) {
            let record = observed.record.as_ref().and_then(|record| record.clusters.get(kind.name));
            let served = record.filter(|record| record.bootstrap.is_none()).and_then(|record| record.id);
            let trusts = members_lack_ca && host.is_client && has_ca(host, observed) && observed.record.is_none();
            let found = [
                served.map(|id| format!("a record of cluster {id}")),
                (observed.trace(kind).data != Data::None).then(|| "a member's data".to_owned()),
                trusts.then(|| "its CA".to_owned()),
            ];
            found.into_iter().flatten().for_each(|sign| signs.entry(sign).or_default().push(&host.name));
        }
        let mut reasons: Vec<String> =
            signs.iter().map(|(sign, hosts)| format!("{sign} is on {}", list(hosts))).collect();
        let clients = spec.hosts.iter().filter(|host| host.is_client && !host.is_member);
        let clients: Vec<&String> = clients.map(|host| &host.name).collect();
        if members_lack_ca && !clients.is_empty() && clients.iter().all(|host| facts.unknown.contains_key(*host)) {
            reasons.push(format!("no client host answers, and any might remember it: {}", list(clients)));
        }
        let in_use = facts.outside.in_use.iter().take(usize::from(!reasons.is_empty()));
        reasons
            .extend(in_use.map(|(host, address)| format!("the cluster that {host} knows still answers at {address}")));
        reasons.extend(in_bucket(spec, facts, kind));
        Self(reasons)
    }

    pub fn reasons(&self) -> impl Iterator<Item = String> {
        self.0.iter().cloned()
    }
}

/// A bucket outlives every host. One that cannot be read is not known to be empty.
fn in_bucket(spec: &Spec, facts: &Facts, kind: &Kind) -> Option<String> {
    let labels = match facts.outside.buckets.get(kind.name)? {
        Ok(labels) => labels,
        Err(problem) => return Some(format!("the bucket may hold its backups: {}", problem.message)),
    };
    let records: Vec<&Record> = observed(spec, facts, true).filter_map(|(_, facts)| facts.record.as_ref()).collect();
    let may_be_own = |id: &String| {
        records.is_empty() || records.iter().any(|own| own.installation == *id || own.descent.parents.contains(id))
    };
    let own = labels.iter().filter(|label| label.cluster == kind.name && may_be_own(&label.installation));
    let newest = own.max_by_key(|label| label.created)?;
    Some(format!("the bucket holds backups of it, the newest from {}", rfc3339(newest.created)))
}

/// Those that client hosts remember, apart from any that is known to live elsewhere.
pub(super) fn installations_of_clients(spec: &Spec, facts: &Facts) -> BTreeSet<String> {
    let free = observed(spec, facts, false).filter(|(host, _)| !facts.outside.in_use.contains_key(&host.name));
    let records = free.filter_map(|(_, facts)| facts.record.as_ref()).filter(|record| !record.lists_members());
    records.map(|record| record.installation.clone()).collect()
}

/// A file on a client host that contradicts the members. It is left as it is, since the host may serve another site.
#[derive(Clone, Debug)]
pub struct Dispute {
    pub host: String,
    pub about: Disputed,
    pub diagnostic: Diagnostic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disputed {
    Record,
    Ca,
    /// The whole host.
    Owner,
}

/// The fingerprints of the CAs that the members use or have retired.
pub struct KnownCas {
    in_use: BTreeSet<String>,
    retired: BTreeSet<String>,
}

impl KnownCas {
    pub fn of(spec: &Spec, facts: &Facts) -> Self {
        let is_settled = |(_, own): &(&Host, &HostFacts)| {
            let has_data = own.services().values().any(|service| service.data != Data::None);
            spec.certificates.managed && (own.record.is_some() || has_data)
        };
        let members = || observed(spec, facts, true).filter(is_settled);
        let records = members().filter_map(|(_, facts)| facts.record.as_ref());
        Self {
            in_use: members().flat_map(|(host, facts)| cas(host, facts)).map(|ca| ca.fingerprint()).collect(),
            retired: records.flat_map(|record| record.retired_cas.iter().cloned()).collect(),
        }
    }

    /// Whether the certificates on a client host are this site's. Once the members' CA is gone, only a record can say.
    pub fn cover(&self, host: &Host, observed: &HostFacts) -> bool {
        let held: Vec<String> = cas(host, observed).iter().map(Certificate::fingerprint).collect();
        held.is_empty()
            || held.iter().any(|ca| self.in_use.contains(ca) || self.retired.contains(ca))
            || self.in_use.is_empty() && observed.record.is_some()
    }

    pub(super) fn contradicted_by(&self, host: &Host, observed: &HostFacts) -> Option<Diagnostic> {
        if self.in_use.is_empty() || self.cover(host, observed) {
            return None;
        }
        let (name, path) = (&host.name, host.layout.ca().certificate);
        let (role, path) = if host.is_member { ("", "ca.pem and ca-key.pem") } else { ("the client host ", &*path) };
        let message = format!("{role}{name} holds another CA than the members, so its certificates are left alone");
        let task = format!("if the host belongs to this cluster, move {path} away there, and run `etcdform apply`");
        let held = format!("it has {}", list(cas(host, observed).iter().map(Certificate::label)));
        Some(match host.is_member {
            true => Code::ForeignHost.for_person(message, task).detail(held).into(),
            false => Diagnostic::new(message).detail(held).hint(task),
        })
    }
}

pub(super) fn disputes(
    spec: &Spec,
    facts: &Facts,
    clusters: &[ClusterState],
    foreign: &BTreeMap<String, Diagnostic>,
) -> Vec<Dispute> {
    let live: Vec<&ClusterState> = clusters.iter().filter(|state| state.lifecycle == Lifecycle::Live).collect();
    let members = || observed(spec, facts, true);
    let records: Vec<&Record> = members().filter_map(|(_, facts)| facts.record.as_ref()).collect();
    let cas = KnownCas::of(spec, facts);
    let in_use = &cas.in_use;
    // What a member's record says too is merely out of date, and is corrected along with that one.
    let shared: BTreeSet<String> = records.iter().flat_map(|record| false_claims(record, &live, in_use)).collect();
    let mut disputes = Vec::new();
    for (host, observed) in observed(spec, facts, false).filter(|(host, _)| host.is_client) {
        let name = &host.name;
        let mut dispute = |about, diagnostic| disputes.push(Dispute { host: name.clone(), about, diagnostic });
        if let Some(why) = foreign.get(name) {
            dispute(Disputed::Owner, why.clone());
        }
        if foreign.contains_key(name) || live.is_empty() {
            continue;
        }
        let mut claims = observed.record.as_ref().map(|record| false_claims(record, &live, in_use)).unwrap_or_default();
        claims.retain(|claim| !shared.contains(claim));
        if !claims.is_empty() {
            let problem = Diagnostic::new(format!(
                "the record on the client host {name} contradicts the members, and is ignored"
            ));
            let hint = format!(
                "if a restore or a recovery ran on other hosts, list them and bring them back; if not, find out who \
                 changed {RECORD} there; then delete it, and run `etcdform apply`"
            );
            dispute(Disputed::Record, problem.details(claims).hint(hint));
        }
        cas.contradicted_by(host, observed).into_iter().for_each(|problem| dispute(Disputed::Ca, problem));
    }
    disputes
}

fn false_claims(record: &Record, live: &[&ClusterState], cas_in_use: &BTreeSet<String>) -> Vec<String> {
    let mut claims = Vec::new();
    for (state, own) in live.iter().filter_map(|state| Some((state, record.clusters.get(state.kind.name)?))) {
        let name = state.kind.name;
        claims.extend(own.superseded.contains(&state.lineage.id).then(|| format!("it calls {name} superseded")));
        let evicted = state.members.iter().filter(|member| member.id.is_some_and(|id| own.evicted.contains(&id)));
        claims.extend(evicted.map(|member| format!("it calls {} evicted from {name}", member.host.name)));
    }
    claims.extend((!record.retired_cas.is_disjoint(cas_in_use)).then(|| "it calls the members' CA retired".to_owned()));
    claims
}
