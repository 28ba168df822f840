//! Which of the inventory's hosts belong to another installation, or to another cluster. Nothing is changed on those.

use std::collections::BTreeMap;

use super::veto::KnownCas;
use super::{ClusterState, Installation, Management, evidence};
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::Code;
use crate::env_file;
use crate::etcd::Peer;
use crate::host::paths::{self, RECORD};
use crate::host::record::Record;
use crate::host::wal::Owner;
use crate::observe::{Facts, HostFacts, Probe};
use crate::refusal::Reason;
use crate::spec::{Host, KINDS, Kind, Spec};
use crate::transport::Address;

/// Whose member a host runs, or has the data of.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holding {
    Nothing,
    Ours,
    Others,
}

struct Judge<'a> {
    facts: &'a Facts,
    clusters: &'a [ClusterState],
    installation: &'a Installation,
    /// Whether the members' own records name an installation.
    is_recorded: bool,
    are_members_blank: bool,
}

pub(super) fn foreign_hosts(
    spec: &Spec,
    facts: &Facts,
    clusters: &[ClusterState],
    installation: &Installation,
    is_recorded: bool,
) -> BTreeMap<String, Diagnostic> {
    let judge = Judge { facts, clusters, installation, is_recorded, are_members_blank: facts.are_members_blank(spec) };
    let cas = KnownCas::of(spec, facts);
    let verdict = |host: &Host| {
        let observed = facts.hosts.get(&host.name)?;
        // A client of another tool's cluster has nothing else to show for it.
        let has_only_a_ca = observed.record.is_none() && judge.holding(host, observed) == Holding::Nothing;
        let by_ca = || has_only_a_ca.then(|| cas.contradicted_by(host, observed))?;
        Some((host.name.clone(), judge.why_foreign(host, observed).or_else(by_ca)?))
    };
    spec.hosts.iter().filter_map(verdict).collect()
}

/// Keeps every command from planning around a member that is not this site's.
pub(super) fn mark(state: &mut ClusterState, foreign: &BTreeMap<String, Diagnostic>) {
    for member in &mut state.members {
        if let Some(why) = foreign.get(&member.host.name) {
            (member.management, member.problem) = (Management::Foreign, Some(Reason::Mismatch.because(why.clone())));
        }
    }
}

impl Judge<'_> {
    fn why_foreign(&self, host: &Host, observed: &HostFacts) -> Option<Diagnostic> {
        let (name, record) = (&host.name, observed.record.as_ref());
        let other = record.map(|record| &record.installation).filter(|id| **id != self.installation.id);
        let holding = self.holding(host, observed);
        let (sign, way_in) = match (self.facts.outside.in_use.get(name), record, holding) {
            (Some(address), ..) => (
                format!("its cluster answers at {address}"),
                "list that cluster's members too, or stop them".to_owned(),
            ),
            (_, _, Holding::Ours) => return None,
            // A member that was lost, and has come back with its old data.
            _ if host.is_member && other.is_some_and(|id| self.installation.inherits(name, id)) => return None,
            (_, _, Holding::Others) if other.is_some() || self.runs_for_others(host, observed) => (
                "it has a member of another cluster".to_owned(),
                "first take that member off the host, with that cluster's own inventory or tool".to_owned(),
            ),
            (_, Some(record), Holding::Nothing) if other.is_some() && !self.may_replace(host, observed, record) => (
                "its record says so".to_owned(),
                format!("move {RECORD} and {} away there", host.layout.ca().certificate),
            ),
            _ => return None,
        };
        let whose = other.map_or("another cluster".to_owned(), |id| format!("another installation, {id}"));
        let (code, role) =
            if host.is_member { (Code::ForeignHost, "") } else { (Code::ClientHostDisputed, "the client host ") };
        let task = format!("take {name} out of the inventory; if it is meant to be this site's, {way_in}");
        Some(code.for_person(format!("{role}{name} belongs to {whose}, and is left alone"), task).detail(sign).into())
    }

    fn state(&self, kind: &Kind) -> Option<&ClusterState> {
        self.clusters.iter().find(|state| state.kind == kind)
    }

    fn holding(&self, host: &Host, observed: &HostFacts) -> Holding {
        let of_kind = |kind: &Kind| match evidence::owner(self.facts, kind, &host.name) {
            Some(owner) if self.is_ours(host, observed, kind, owner) => Holding::Ours,
            None if !observed.trace(kind).runs => Holding::Nothing,
            _ => Holding::Others,
        };
        let (enabled, rest): (Vec<&Kind>, Vec<&Kind>) = KINDS.iter().partition(|kind| self.state(kind).is_some());
        let enabled: Vec<Holding> = enabled.into_iter().map(of_kind).collect();
        // Nothing says whose a cluster is that the inventory does not enable, so it counts last.
        let found = [Holding::Others, Holding::Ours].into_iter().find(|holding| enabled.contains(holding));
        found
            .or_else(|| rest.into_iter().map(of_kind).find(|rest| *rest != Holding::Nothing))
            .unwrap_or(Holding::Nothing)
    }

    fn is_ours(&self, host: &Host, observed: &HostFacts, kind: &Kind, owner: Owner) -> bool {
        let record = observed.record.as_ref();
        let is_recorded = record.filter(|record| record.installation == self.installation.id);
        if is_recorded.and_then(|record| record.clusters.get(kind.name)?.id) == Some(owner.cluster) {
            return true;
        }
        let Some(state) = self.state(kind) else { return false };
        // Any two clusters of one member with etcd's default settings have the same IDs.
        let is_taken =
            state.members.iter().any(|member| member.host.name != host.name && member.id == Some(owner.member));
        let is_lookalike = is_taken && record.is_some() && is_recorded.is_none();
        (owner.cluster == state.lineage.id || state.records.superseded.contains(&owner.cluster)) && !is_lookalike
    }

    /// For a host that holds another cluster's member, and whose record, if any, is this installation's.
    fn runs_for_others(&self, host: &Host, observed: &HostFacts) -> bool {
        match (host.is_member, &observed.record) {
            // Its data is in the way, which is a finding of its own.
            (true, Some(_)) => false,
            (true, None) => self.clusters.iter().any(|state| self.has_fellows_elsewhere(state, host)),
            // The two can share the host as long as that member's keys are not among this site's files.
            (false, Some(_)) => {
                let mut files = observed.entries_in(&host.layout.cert_dir);
                files.any(|(path, _)| paths::file_name(path).starts_with("member-"))
            }
            (false, None) => true,
        }
    }

    /// Whether the host's member is in some other cluster together with a host that the inventory does not list.
    fn has_fellows_elsewhere(&self, state: &ClusterState, host: &Host) -> bool {
        let report = self.facts.clusters.get(state.kind.name).and_then(|cluster| cluster.on(&host.name));
        let Some(report) = report.and_then(Probe::report).filter(|own| own.status.cluster != state.lineage.id) else {
            return false;
        };
        let is_listed = |peer: &Peer| {
            state.members.iter().any(|member| {
                let owner = evidence::owner(self.facts, state.kind, &member.host.name);
                let address = env_file::address(&member.addresses.peer_url);
                owner.is_some_and(|owner| owner.member == peer.id)
                    || peer.peer_urls.iter().any(|url| env_file::address(url) == address)
            })
        };
        !report.members.iter().flatten().all(is_listed)
    }

    /// For another installation's record on a host without a member.
    fn may_replace(&self, host: &Host, observed: &HostFacts, record: &Record) -> bool {
        // Blank members have no ID but that in their records, and such a record may be this very one.
        let names_ours = (self.is_recorded || !self.are_members_blank)
            && self.clusters.iter().any(|state| {
                let recorded = record.clusters.get(state.kind.name).and_then(|cluster| cluster.id);
                recorded.is_some_and(|id| id == state.lineage.id || state.records.superseded.contains(&id))
            });
        let is_vacated = record.clusters.is_empty() && !observed.has(&host.layout.ca().certificate);
        // Members that have forgotten everything are still known by their addresses.
        let is_a_members = |address: &Address| {
            let mut members = self.clusters.iter().flat_map(|state| &state.members);
            members.any(|member| env_file::address(&member.addresses.client_url).as_ref() == Some(address))
        };
        let mut endpoints = record.clusters.values().flat_map(|cluster| &cluster.endpoints).peekable();
        let is_orphan = self.are_members_blank
            && !self.facts.outside.in_use.contains_key(&host.name)
            && endpoints.peek().is_some()
            && endpoints.all(is_a_members);
        names_ours || is_vacated || is_orphan || self.installation.inherits(&host.name, &record.installation)
    }
}
