//! One cluster: which it is, who its members are, and whether it serves.

use std::collections::BTreeSet;

use super::evidence::Evidence;
use super::quorum::{Quorum, Voter};
use super::split::Side;
use super::veto::Veto;
use super::{Disk, Lifecycle, Liveness, MemberState, Records, UnlistedMember, identity, matching};
use crate::diagnostic::Diagnostic;
use crate::diagnostic::finding::{Finding, Remedy};
use crate::etcd::{self, Id};
use crate::observe::{ClusterFacts, Comparison, Facts, Health, Lineage, Probe, Report};
use crate::refusal::{Reason, Refusal};
use crate::spec::{Cluster, Identity, Kind, Spec};
use crate::version::Version;

#[derive(Clone, Debug)]
pub struct ClusterState {
    pub kind: &'static Kind,
    pub spec: Cluster,
    pub lifecycle: Lifecycle,
    pub lineage: Lineage,
    pub records: Records,
    pub health: Health,
    pub comparison: Option<Comparison>,
    /// A quorum vouched for the member list, so each member's `peer` and the unlisted members are certain.
    pub has_member_list: bool,
    /// One for each member in the inventory, in its order.
    pub members: Vec<MemberState>,
    pub unlisted_members: Vec<UnlistedMember>,
    /// Those that only a stopped member's data names. Some releases leave former members there, so they can stop a
    /// command but do not count towards the quorum.
    pub stored_outsiders: Vec<UnlistedMember>,
    /// The clusters that serve on the members' hosts.
    pub sides: Vec<Side>,
    /// Set while more than one does.
    pub split: Option<Finding>,
    /// What a new member runs.
    pub version: Version,
    /// It is Kubernetes' store: the inventory lists a control plane, or kubeadm or a distribution set it up.
    pub has_api_servers: bool,
    denial: Option<String>,
}

/// A member that etcdform cannot stop, since its host does not answer or is not in the inventory.
pub struct AbsentMember {
    /// Its host, or else its name.
    pub label: String,
    pub id: Option<Id>,
    pub peer_urls: Vec<String>,
}

/// What settles the parts of a cluster that nothing has settled yet.
#[derive(Clone, Copy)]
pub(super) struct Choice<'a> {
    pub nonce: &'a str,
    pub new_cluster: bool,
    /// The cluster that already shares these hosts, whose version and member names a new one follows.
    pub sibling: Option<&'a ClusterState>,
}

/// Why etcd's own authentication turned this question away, if it did.
pub(super) fn denial<'a>(spec: &Spec, probe: &'a Probe) -> Option<&'a String> {
    let has_password = matches!(spec.certificates.identity, Identity::Password { .. });
    match &probe.answer {
        // Without a quorum no one can log in, so the password was never judged.
        Err(etcd::Error::Denied(message)) if has_password && message == "user name is empty" => None,
        Err(etcd::Error::Denied(message)) | Ok(Report { denial: Some(message), .. }) => Some(message),
        _ => None,
    }
}

impl ClusterState {
    /// The members that answer, in the order in which to read from them: sound ones that serve first, the leader last.
    pub fn readable(&self) -> Vec<&MemberState> {
        let (leader, unproven) = (self.health.leader(), self.unproven());
        let answers = |member: &&MemberState| member.id.is_some_and(|id| self.health.report(id).is_some());
        let mut members: Vec<&MemberState> = self.members.iter().filter(answers).collect();
        members.sort_by_key(|member| {
            let is_doubted = member.id.is_some_and(|id| unproven.contains(&id));
            (member.liveness != Liveness::Serving, is_doubted, !member.votes, member.id == leader)
        });
        members
    }

    pub(super) fn new(spec: &Spec, cluster: &Cluster, facts: &Facts, choice: Choice<'_>) -> Self {
        let kind = cluster.kind;
        let nothing = ClusterFacts::default();
        let observed = facts.clusters.get(kind.name).unwrap_or(&nothing);
        let evidence = Evidence::gather(spec, facts, kind);
        let identity = identity::identify(&evidence, &Veto::against_bootstrap(spec, facts, kind), choice.new_cluster);
        let mut records = Records::weigh(&evidence, identity.existing());
        if matches!(identity, identity::Identity::Blank) {
            (records.ids, records.members) = Default::default();
        }
        // No cluster has ID 0, so until one is known nothing belongs to it.
        let id = identity.id().unwrap_or(Id(0));
        let mut lineage = Lineage { id, evicted: records.evicted_in_force(&evidence, id) };
        let health = observed.health(&lineage);
        let matched = matching::member(spec, cluster, facts, &lineage, &records, &health, choice.sibling);
        let lifecycle = identity.into_lifecycle(
            &evidence,
            &records,
            &health,
            &matched.members,
            &format!("{}-{}", kind.name, choice.nonce),
        );
        if let Lifecycle::Bootstrapping(bootstrap) = &lifecycle {
            lineage.id = bootstrap.cluster_id();
        }
        let denial =
            observed.probes.iter().find_map(|probe| Some(format!("on {}: {}", probe.from, denial(spec, probe)?)));
        let matching::Matched { members, unlisted_members, stored_outsiders, version } = matched;
        let has_api_servers = spec.hosts.iter().any(|host| host.is_control_plane)
            || members.iter().any(|member| member.is_kubeadms() || member.embedded().is_some());
        Self {
            kind,
            spec: cluster.clone(),
            lifecycle,
            lineage,
            records,
            has_member_list: health.member_list().is_some(),
            sides: Side::all(observed, &health),
            split: None,
            stored_outsiders,
            health,
            comparison: facts.comparisons.get(kind.name).cloned(),
            members,
            unlisted_members,
            version,
            has_api_servers,
            denial,
        }
    }

    /// Refuses unless the cluster and every member make sense. Nothing on the host `expendable` counts.
    pub fn check(&self, expendable: Option<&str>) -> Result<(), Refusal> {
        if let Lifecycle::Blocked(refusal) = &self.lifecycle {
            return Err(refusal.clone());
        }
        if let Some(denial) = &self.denial {
            return Err(Reason::Denied
                .refuse(format!("{} has authentication on, and does not let etcdform administer it", self.kind.name))
                .detail(denial)
                .detail("if root's password is lost, log in with a certificate named root: see \"A lost password\" in docs/access.md")
                .hint("set etcd_auth_user to an etcd user with the root role, and etcd_auth_password if it logs in by password"));
        }
        let members = self.members.iter().filter(|member| Some(member.host.name.as_str()) != expendable);
        // Or with two disks gone for good, neither member could be replaced before the other.
        let members = members.filter(|member| expendable.is_none() || !member.is_unmounted());
        members.filter_map(|member| member.problem.clone()).next().map_or(Ok(()), Err)
    }

    pub fn member(&self, host: &str) -> Option<&MemberState> {
        self.members.iter().find(|member| member.host.name == host)
    }

    pub fn quorum(&self) -> Quorum {
        let members = self.members.iter().filter(|member| member.votes);
        let members = members
            .map(|member| Voter { label: member.host.name.clone(), healthy: member.liveness == Liveness::Serving });
        let unlisted_members = self.unlisted_members.iter().filter(|unlisted| !unlisted.peer.is_learner);
        let unlisted_members =
            unlisted_members.map(|unlisted| Voter { label: unlisted.label(), healthy: unlisted.serving });
        Quorum { cluster: self.kind.name, voters: members.chain(unlisted_members).collect() }
    }

    /// `None` if that depends on members which etcdform was not let in to ask.
    pub fn has_quorum(&self) -> Option<bool> {
        let quorum = self.quorum();
        let unknown = self.members.iter().filter(|member| member.liveness == Liveness::Unknown).count();
        if !quorum.holds() && unknown > 0 && self.health.reports().next().is_none() {
            let may_serve = self.members.iter().filter(|member| member.votes && member.liveness.is_in_doubt()).count();
            return (may_serve < quorum.needed()).then_some(false);
        }
        Some(quorum.holds())
    }

    /// A command that is meant for this cluster alone.
    pub fn command(&self, spec: &Spec, words: &[&str]) -> Remedy {
        let choice: &[&str] = if spec.clusters.len() > 1 { &["--cluster", self.kind.name] } else { &[] };
        Remedy::command(words.iter().chain(choice).copied())
    }

    /// How many voters it had when that was last known. The inventory may list hosts that never joined.
    pub fn known_voters(&self) -> usize {
        match self.health.last_known_member_list() {
            Some(member_list) => member_list.iter().filter(|peer| !peer.is_learner).count(),
            None if self.records.members.is_empty() => self.members.len() + self.stored_outsiders.len(),
            None => self.records.members.len(),
        }
    }

    /// The labels of the members that the inventory does not list.
    pub fn outsiders(&self) -> BTreeSet<String> {
        let labels = self.absent_members().into_iter().map(|absent| absent.label);
        labels.filter(|label| self.member(label).is_none()).collect()
    }

    /// By every source: the members that answer, the members' data and their records.
    pub fn absent_members(&self) -> Vec<AbsentMember> {
        let recorded_url = |host: &String| self.records.members.get(host).map(|member| member.peer_url.clone());
        let silent = self.members.iter().filter(|member| member.disk == Disk::Unknown).map(|member| AbsentMember {
            label: member.host.name.clone(),
            id: member.id,
            peer_urls: [member.addresses.peer_url.clone()].into_iter().chain(recorded_url(&member.host.name)).collect(),
        });
        let unlisted = self.unlisted_members.iter().chain(&self.stored_outsiders).map(|unlisted| AbsentMember {
            label: unlisted.label(),
            id: Some(unlisted.peer.id),
            peer_urls: unlisted.peer.peer_urls.clone(),
        });
        let mut absent: Vec<AbsentMember> = silent.chain(unlisted).collect();
        if self.has_member_list {
            return absent;
        }
        for (host, member) in &self.records.members {
            let is_known = self.member(host).is_some() || absent.iter().any(|known| known.label == *host);
            if !is_known && !self.records.removed.contains(host) {
                absent.push(AbsentMember { label: host.clone(), id: None, peer_urls: vec![member.peer_url.clone()] });
            }
        }
        absent
    }

    /// Whether no member is left at the address by which the others know it, so that none can ever reach another.
    pub fn has_moved(&self) -> bool {
        let established = || self.members.iter().filter(|member| member.is_established());
        !self.has_member_list && established().count() > 1 && established().all(|member| member.has_left_address)
    }

    /// Whether a voter runs beside a quorum, without serving yet and without a sign that it never will.
    pub fn awaits_a_member(&self) -> bool {
        let is_starting = |member: &MemberState| {
            member.is_established() && member.liveness == Liveness::Silent && member.last_words.is_none()
        };
        self.has_member_list && self.members.iter().any(is_starting)
    }

    /// For a problem that comes of members being down: one that is only held needs starting, not repair.
    pub fn minding_holds(&self, problem: Diagnostic) -> Diagnostic {
        match self.members.iter().find(|member| member.held && member.votes && member.is_established()) {
            Some(MemberState { host, .. }) => {
                problem.hint(format!("{0} is held down; run `etcdform member start {0}` first", host.name))
            }
            None => problem,
        }
    }

    /// The leader's host, or its name if it is unlisted.
    pub fn leader(&self) -> Option<String> {
        let leader = self.health.leader()?;
        let matched =
            self.members.iter().find(|member| member.id == Some(leader)).map(|member| member.host.name.clone());
        matched.or_else(|| {
            self.unlisted_members.iter().find(|unlisted| unlisted.peer.id == leader).map(UnlistedMember::label)
        })
    }

    /// The client URLs of the inventory's members, in its order.
    pub fn endpoints(&self) -> Vec<String> {
        self.members.iter().map(|member| member.addresses.client_url.clone()).collect()
    }

    pub fn db_size(&self) -> u64 {
        self.health.db_size().unwrap_or(0)
    }
}
