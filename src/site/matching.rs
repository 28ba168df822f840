//! Matches the inventory's members with the cluster's, by member ID or exact peer URL.

use std::collections::BTreeSet;

use super::address::outward;
use super::management::Sighted;
use super::{Addresses, ClusterState, Disk, Liveness, MemberState, Records, TlsStage, UnlistedMember, kept, tls};
use crate::diagnostic::finding::Code;
use crate::env_file;
use crate::etcd::settings::ADVERTISE_PEER_URLS;
use crate::etcd::{self, Peer, Url};
use crate::host::paths::{Role, Storage};
use crate::host::wal::Owner;
use crate::observe::{Data, Facts, Health, HostFacts, Lineage};
use crate::refusal::{Reason, Refusal};
use crate::runtime;
use crate::spec::{Cluster, Deployment, Host, Kind, Member, Spec};
use crate::version::Version;

pub(super) struct Matched {
    pub members: Vec<MemberState>,
    pub unlisted_members: Vec<UnlistedMember>,
    pub stored_outsiders: Vec<UnlistedMember>,
    pub version: Version,
}

struct Matching<'a> {
    spec: &'a Spec,
    kind: &'static Kind,
    facts: &'a Facts,
    lineage: &'a Lineage,
    records: &'a Records,
    health: &'a Health,
    member_list: &'a [Peer],
}

pub(super) fn member(
    spec: &Spec,
    cluster: &Cluster,
    facts: &Facts,
    lineage: &Lineage,
    records: &Records,
    health: &Health,
    sibling: Option<&ClusterState>,
) -> Matched {
    let member_list = health.last_known_member_list().unwrap_or_default();
    let matching = Matching { spec, kind: cluster.kind, facts, lineage, records, health, member_list };
    let listed = || cluster.members.iter().filter_map(|member| Some((spec.host(&member.host)?, member)));
    let running = listed()
        .filter(|(host, _)| matching.disk(host) == Disk::Current)
        .filter_map(|(host, _)| matching.version(host));
    // In the middle of an upgrade only the lower version is sure to be accepted.
    let running = running.chain(health.reports().filter_map(|report| report.status.version)).min();
    let of_setups = || listed().filter_map(|(host, _)| facts.hosts.get(&host.name)?.setup(cluster.kind)?.version).min();
    let running = running.or_else(|| if cluster.version.is_none() { of_setups() } else { None });
    let is_version_known = running.or(cluster.version).is_some();
    let version = running.or(cluster.version).or(sibling.map(|sibling| sibling.version)).unwrap_or(Version::DEFAULT);

    let mut members: Vec<MemberState> =
        listed().map(|(host, member)| matching.observe(host, member, version, is_version_known)).collect();
    // With all data gone, the clients still speak what another tool's settings say.
    if members.iter().all(|member| member.running_tls.is_none()) {
        for member in members.iter_mut().filter(|member| member.spec.adopted.is_some()) {
            let settings = facts.hosts.get(&member.host.name).map(|facts| facts.settings(cluster.kind));
            member.running_tls = settings.as_ref().and_then(TlsStage::of);
        }
    }
    // A blank host is matched by its peer URL, whose scheme has to be known first.
    tls::assign(cluster, &mut members, false, false);
    matching.take_known_ports(&mut members);
    matching.match_peers(&mut members);
    let is_whole = tls::is_whole(&members) && members.iter().filter(|m| m.peer.is_some()).count() == member_list.len();
    tls::assign(cluster, &mut members, is_whole, false);
    members.iter_mut().for_each(|member| member.has_left_address = matching.has_left_address(member));
    matching.name(&mut members, sibling);
    members.iter_mut().for_each(keep_settings);
    let problems: Vec<_> = members.iter().map(|member| matching.problem(member, &members)).collect();
    members.iter_mut().zip(problems).for_each(|(member, problem)| member.problem = problem);
    let unlisted_members =
        member_list.iter().filter(|peer| members.iter().all(|member| member.peer.as_ref() != Some(peer)));
    let unlisted_members = unlisted_members.map(|peer| matching.unlisted(peer)).collect();
    Matched { unlisted_members, stored_outsiders: matching.stored_outsiders(&members), members, version }
}

fn keep_settings(member: &mut MemberState) {
    let named = member.named_settings();
    if let Some(adopted) = &mut member.spec.adopted {
        kept::apply(&mut adopted.settings, &named, member.version, &mut member.spec.settings);
    }
}

impl Matching<'_> {
    fn owner(&self, host: &Host) -> Option<Owner> {
        super::evidence::owner(self.facts, self.kind, &host.name)
    }

    fn disk(&self, host: &Host) -> Disk {
        let Some(facts) = self.facts.hosts.get(&host.name) else { return Disk::Unknown };
        let removed = |owner: Owner| {
            self.health.member_list().is_some_and(|member_list| member_list.iter().all(|peer| peer.id != owner.member))
        };
        match self.owner(host) {
            Some(owner) if self.lineage.includes(owner.cluster, owner.member) && !removed(owner) => Disk::Current,
            Some(owner) if owner.cluster == self.lineage.id || self.records.superseded.contains(&owner.cluster) => {
                Disk::Superseded
            }
            None if facts.service(self.kind).data == Data::None => Disk::Blank,
            _ => Disk::Foreign,
        }
    }

    fn version(&self, host: &Host) -> Option<Version> {
        let facts = self.facts.hosts.get(&host.name)?;
        let reported = self.owner(host).and_then(|owner| self.health.report(owner.member)?.status.version);
        let of_setup = facts.setup(self.kind).and_then(|setup| setup.version);
        reported.or_else(|| facts.definition(self.kind).release).or(of_setup).or(facts.loose_version)
    }

    fn observe(&self, host: &Host, member: &Member, version: Version, is_version_known: bool) -> MemberState {
        let (kind, facts, disk) = (self.kind, self.facts.hosts.get(&host.name), self.disk(host));
        let service = facts.map(|facts| facts.service(kind)).unwrap_or_default();
        let (current, deployment) = (if disk == Disk::Current { facts } else { None }, self.spec.deployment);
        let settings = current.map(|facts| facts.settings(kind)).unwrap_or_default();
        let mut ports = self
            .spec
            .members()
            .filter_map(|host| outward(&self.facts.hosts.get(&host.name)?.settings(kind), "ETCD_LISTEN_CLIENT_URLS"));
        let recorded = facts.and_then(|facts| facts.record.as_ref()?.clusters.get(kind.name));
        let stated_peer_urls = settings.get(ADVERTISE_PEER_URLS).map(|urls| Url::list(urls)).unwrap_or_default();
        let user = member.service_user.clone().or(current.and(service.user));
        MemberState {
            kind,
            runtime: facts.map_or_else(|| runtime::of(kind), |facts| facts.runtime(kind)),
            quota: current.map(|_| etcd::settings::quota(&settings)),
            host: host.clone(),
            spec: member.clone(),
            name: settings.get("ETCD_NAME").cloned().unwrap_or_default(),
            addresses: Addresses::resolve(kind, host, member, facts, ports.next().map(|(_, port)| port)),
            tls: TlsStage::of(&settings).unwrap_or(TlsStage::COMPLETE),
            running_tls: TlsStage::of(&settings),
            admission: Default::default(),
            user: user.unwrap_or_else(|| self.usual_user(host, facts)),
            version: current.and_then(|_| self.version(host)).unwrap_or(version),
            // Dropping the v2 API is the business of an upgrade, which checks that nothing uses it.
            carried: settings
                .into_iter()
                .filter(|(name, value)| name == "ETCD_ENABLE_V2" && value.eq_ignore_ascii_case("true"))
                .collect(),
            id: current.and_then(|_| self.owner(host)).map(|owner| owner.member),
            peer: None,
            votes: true,
            disk,
            liveness: if facts.is_some() && service.process.is_none() { Liveness::Down } else { Liveness::Silent },
            // Observation beats the record: a member that someone has started is no longer held.
            held: recorded.is_some_and(|record| record.held) && service.process.is_none(),
            management: Sighted { kind, host, facts, disk, deployment, is_version_known }.management(),
            stated_peer_urls,
            cleaning_snapshot_count: None,
            last_words: service.last_words,
            has_left_address: false,
            problem: None,
        }
    }

    /// `etcd_owner`, unless the site's own key files are closed to it and may not be changed.
    fn usual_user(&self, host: &Host, facts: Option<&HostFacts>) -> String {
        let layout = &host.layout;
        if self.spec.certificates.managed {
            return layout.owner.clone();
        }
        let blocker = facts.and_then(|facts| {
            let pair = layout.leaf(Role::Member, &host.name);
            let key_group = &facts.files.get(&pair.key)?.group;
            let folders = [&layout.config_dir, &layout.cert_dir].map(|path| (path.clone(), 1));
            let files = [pair.key, pair.certificate, layout.ca().certificate].map(|path| (path, 4));
            folders.into_iter().chain(files).find(|(path, access)| {
                facts.files.get(path).is_some_and(|entry| {
                    let class = if entry.owner == layout.owner {
                        6
                    } else if entry.group == *key_group {
                        3
                    } else {
                        0
                    };
                    entry.mode >> class & access == 0
                })
            })
        });
        if blocker.is_some() { "root".to_owned() } else { layout.owner.clone() }
    }

    fn match_peers(&self, members: &mut [MemberState]) {
        let mut taken: BTreeSet<_> = members.iter().filter_map(|member| member.id).collect();
        for member in members.iter_mut() {
            let recorded = self.records.members.get(&member.host.name);
            let free = |url: &str| self.member_list.iter().find(|peer| peer.has_url(url) && !taken.contains(&peer.id));
            // A member that still serves at the host's old address is another machine, not this one rebuilt.
            let as_recorded = || {
                free(&recorded?.peer_url)
                    .filter(|peer| member.disk == Disk::Unknown || !self.health.is_serving(peer.id))
            };
            let peer = match member.id {
                Some(id) => self.member_list.iter().find(|peer| peer.id == id),
                None => free(&member.addresses.peer_url).or_else(as_recorded),
            };
            taken.extend(peer.map(|peer| peer.id));
            member.peer = peer.cloned();
            member.votes = if self.member_list.is_empty() { true } else { peer.is_some_and(|peer| !peer.is_learner) };
            if member.disk == Disk::Unknown {
                member.id = peer.map(|peer| peer.id);
                if !member.is_placed()
                    && let Some(peer) = peer
                {
                    peer.peer_urls.first().inspect(|url| member.addresses.peer_url.clone_from(url));
                    peer.client_urls.first().inspect(|url| member.addresses.client_url.clone_from(url));
                }
            }
            // etcd reads its own peer URL only at its first start, so another tool's files may say anything.
            let is_named = member.spec.peer_url.is_some() || member.spec.advertise.is_some();
            let is_open = member.addresses.are_kept || !member.is_placed() && member.running_tls.is_none();
            if let Some(peer) = peer
                && member.spec.adopted.is_some()
                && member.id.is_some()
                && is_open
                && !is_named
                && !member.is_misaddressed()
                && !peer
                    .peer_urls
                    .iter()
                    .any(|url| env_file::address(url) == env_file::address(&member.addresses.peer_url))
            {
                peer.peer_urls.first().inspect(|url| member.addresses.peer_url.clone_from(url));
            }
            if member.id.is_some_and(|id| self.health.is_serving(id)) {
                member.liveness = Liveness::Serving;
            } else if member.liveness == Liveness::Silent && member.votes && self.is_kept_out(member) {
                member.liveness = Liveness::Unknown;
            }
        }
    }

    /// Whether a refused login or etcd's own authentication kept every question from the member.
    fn is_kept_out(&self, member: &MemberState) -> bool {
        let host = &member.host.name;
        let probes = self.facts.clusters.get(self.kind.name).into_iter().flat_map(|cluster| &cluster.probes);
        let mut own = probes.filter(|probe| probe.remote.map_or(probe.from == *host, |id| Some(id) == member.id));
        match own.next() {
            Some(probe) => probe.answer.is_err() && super::cluster::denial(self.spec, probe).is_some(),
            None => self.facts.denied.contains(host),
        }
    }

    fn has_left_address(&self, member: &MemberState) -> bool {
        let (Some(facts), Disk::Current) = (self.facts.hosts.get(&member.host.name), member.disk) else {
            return false;
        };
        let listed = member.peer.as_ref().and_then(|peer| peer.peer_urls.first().cloned());
        let recorded = || Some(self.records.members.get(&member.host.name)?.peer_url.clone());
        let configured = || facts.settings(self.kind).remove("ETCD_INITIAL_ADVERTISE_PEER_URLS");
        let host_in = |url: &str| env_file::address(url).map(|(host, _)| host);
        let known = listed.or_else(recorded).or_else(configured).and_then(|url| host_in(&url));
        known != host_in(&member.addresses.peer_url)
            && known.and_then(|host| host.parse().ok()).is_some_and(|address| !facts.can_bind(address))
    }

    /// The name that an unfinished bootstrap gave to a host's member.
    fn initial_name(&self, host: &Host) -> Option<String> {
        if !self.records.ids.is_empty() {
            return None;
        }
        let begun = self.records.bootstraps.iter().find(|bootstrap| bootstrap.cluster_id() == self.lineage.id)?;
        Some(begun.initial_members.iter().find(|initial| initial.host == host.name)?.name.clone())
    }

    /// The name in the files of a host that is to join the cluster again, as after a recovery.
    fn former_name(&self, member: &MemberState) -> Option<String> {
        let facts = self.facts.hosts.get(&member.host.name)?;
        let is_own = !self.member_list.is_empty() && facts.definition(self.kind).release.is_some();
        if !is_own && member.spec.adopted.is_none() {
            return None;
        }
        facts.settings(self.kind).remove("ETCD_NAME")
    }

    /// Members keep their names. A new one takes its position's, or the next that is free.
    fn name(&self, members: &mut [MemberState], sibling: Option<&ClusterState>) {
        for member in members.iter_mut().filter(|member| member.name.is_empty()) {
            let listed = member.peer.as_ref().map(|peer| peer.name.clone()).filter(|name| !name.is_empty());
            let listed = listed.or_else(|| self.initial_name(&member.host));
            let given = member.spec.name.clone();
            member.name = if member.id.is_some() { listed.or(given) } else { given.or(listed) }.unwrap_or_default();
        }
        let mut used: BTreeSet<String> = self.member_list.iter().map(|peer| peer.name.clone()).collect();
        used.extend(members.iter().map(|member| member.name.clone()));
        for member in members.iter_mut().filter(|member| member.name.is_empty()) {
            member.name = self.former_name(member).filter(|name| used.insert(name.clone())).unwrap_or_default();
        }
        for (index, member) in members.iter_mut().enumerate().filter(|(_, member)| member.name.is_empty()) {
            let beside =
                sibling.and_then(|sibling| sibling.member(&member.host.name)).map(|member| member.name.clone());
            let stems = beside.into_iter().chain((index + 1..).map(|number| format!("etcd{number}")));
            let mut names = stems.map(|stem| stem + self.kind.member_suffix);
            member.name = names.find(|name| used.insert(name.clone())).unwrap_or_default();
        }
    }

    /// By the newest database, while no member gives a list.
    fn stored_list(&self, members: &[MemberState]) -> &[Peer] {
        let current = members.iter().filter(|member| member.disk == Disk::Current && self.member_list.is_empty());
        let stored = current.filter_map(|member| {
            self.facts.hosts.get(&member.host.name)?.services().get(self.kind.name)?.stored_members.as_ref()
        });
        stored.max_by_key(|stored| stored.applied).map_or(&[], |stored| &stored.list)
    }

    /// Another tool may have chosen any peer port, and a host that does not answer cannot say which.
    fn take_known_ports(&self, members: &mut [MemberState]) {
        let peers = self.member_list.iter().chain(self.stored_list(members));
        let urls: Vec<&String> = peers.filter_map(|peer| peer.peer_urls.first()).collect();
        let host_in = |url: &str| env_file::address(url).map(|(host, _)| host);
        for member in members.iter_mut().filter(|member| member.disk == Disk::Unknown) {
            let is_open =
                member.spec.adopted.is_some() && member.spec.peer_port.is_none() && member.spec.peer_url.is_none();
            let own: Vec<_> = urls.iter().filter(|url| host_in(url) == host_in(&member.addresses.peer_url)).collect();
            if let [url] = own[..]
                && is_open
            {
                member.addresses.peer_url.clone_from(url);
            }
        }
    }

    fn stored_outsiders(&self, members: &[MemberState]) -> Vec<UnlistedMember> {
        let is_at = |peer: &Peer, url: &String| {
            peer.peer_urls.iter().any(|own| env_file::address(own) == env_file::address(url))
        };
        let is_listed = |peer: &Peer| {
            members.iter().any(|member| {
                let recorded = self.records.members.get(&member.host.name);
                member.id == Some(peer.id)
                    || is_at(peer, &member.addresses.peer_url)
                    || recorded.is_some_and(|recorded| is_at(peer, &recorded.peer_url))
            })
        };
        let peers = self.stored_list(members).iter();
        let outsiders = peers.filter(|peer| !is_listed(peer) && !self.records.evicted.contains(&peer.id));
        outsiders.map(|peer| self.unlisted(peer)).filter(|one| !self.records.removed.contains(&one.label())).collect()
    }

    fn unlisted(&self, peer: &Peer) -> UnlistedMember {
        // A client host's own word cannot make it the host of a member.
        let is_former = |host: &&Host| {
            !host.is_member && self.facts.hosts.get(&host.name).is_some_and(|facts| facts.member_host().is_some())
        };
        let outsiders = self.spec.hosts.iter().filter(is_former);
        let holder = outsiders
            .filter(|host| self.owner(host).is_some_and(|owner| owner.member == peer.id))
            .map(|host| &host.name)
            .next();
        let recorded =
            self.records.members.iter().find(|(_, member)| peer.has_url(&member.peer_url)).map(|(host, _)| host);
        // A host that now holds some other member is not where this one runs, whatever the records say.
        let has_moved_on = |host: &Host| {
            host.is_member
                || self.owner(host).is_some_and(|owner| self.member_list.iter().any(|peer| peer.id == owner.member))
        };
        let recorded = recorded.filter(|host| !self.spec.host(host).is_some_and(has_moved_on));
        UnlistedMember {
            peer: peer.clone(),
            host: recorded.or(holder).cloned(),
            answers: self.health.report(peer.id).is_some(),
            serving: self.health.is_serving(peer.id),
            has_namesake: self.spec.host(&peer.name).is_some()
                || self.member_list.iter().any(|other| other.id != peer.id && other.name == peer.name),
        }
    }

    fn other_deployment(&self, member: &MemberState, facts: &HostFacts) -> Option<Refusal> {
        let (runs, named) = match (self.spec.deployment?, facts.pod(self.kind)) {
            (Deployment::Host, Some(_)) => ("a static pod", "host"),
            (Deployment::Docker, Some(_)) => ("a static pod", "docker"),
            (Deployment::Kubeadm, None) if facts.defines(self.kind) => ("a systemd unit", "kubeadm"),
            _ => return None,
        };
        let (cluster, host) = (self.kind.name, &member.host.name);
        let message = format!("{cluster} on {host} is {runs}, but etcd_deployment_type is {named}");
        Some(Reason::Mismatch.refuse(message).hint("correct etcd_deployment_type, or leave it out"))
    }

    fn problem(&self, member: &MemberState, all: &[MemberState]) -> Option<Refusal> {
        let (host, cluster, prefix) = (&member.host.name, self.kind.name, self.kind.variable_prefix);
        let facts = self.facts.hosts.get(host)?;
        let refuse = |message: String, hint: String| Some(Reason::Mismatch.refuse(message).hint(hint));
        let replace =
            format!("if it is not needed, `etcdform member replace {host}` sets it aside and joins the host afresh");
        let others = || all.iter().filter(|other| other.host.name != *host);

        if let Some(refusal) = super::masked(member, facts).or_else(|| super::stopped_unread(member, facts)) {
            return Some(refusal);
        }
        let is_understood = member.embedded().is_some()
            || facts.has_retirable_unit(self.kind)
            || member.disk == Disk::Current
                && (member.why_look_only().is_some() || facts.service(self.kind).former.is_some());
        if !is_understood && let Some(refusal) = super::run_by_something_else(host, facts, self.kind) {
            return Some(refusal);
        }
        if let Some(refusal) = self.other_deployment(member, facts) {
            return Some(refusal);
        }
        if let Some(refusal) = super::member::unmounted(member, facts) {
            return Some(refusal);
        }
        let settings = facts.settings(self.kind);
        let folder = |name: &str| settings.get(name).map(|folder| folder.trim_end_matches('/').to_owned());
        let used = folder("ETCD_DATA_DIR").map(|data_dir| Storage { data_dir, separate_wal: folder("ETCD_WAL_DIR") });
        // Data that was moved by hand, with the member stopped, is found in its new place.
        let in_use = member.liveness != Liveness::Down
            || member.disk == Disk::Blank
                && (member.peer.is_some() || self.member_list.is_empty() && self.records.bootstraps.is_empty());
        if let Some(used) = used.filter(|used| *used != member.storage() && in_use) {
            let wanted = member.storage();
            let (what, variable, was, is) = match used.data_dir == wanted.data_dir {
                false => ("data", format!("{prefix}data_dir"), used.data_dir, wanted.data_dir),
                true => ("log", format!("ETCD_WAL_DIR in {prefix}extra_vars"), used.wal_dir(), wanted.wal_dir()),
            };
            let then = if member.is_kubeadms() { "change the hostPath in its parked manifest, " } else { "" };
            return refuse(
                format!("{cluster} on {host} keeps its {what} in {was}, but the inventory puts it in {is}"),
                format!(
                    "put {variable} back as it was; to move the directory, run `etcdform member stop {host}`, move it, {then}apply, and start the member"
                ),
            );
        }
        if member.disk == Disk::Foreign {
            let revision =
                facts.service(self.kind).database_revision.map(|revision| format!("it is at revision {revision}"));
            let whose = self
                .owner(&member.host)
                .map_or("cannot be read".into(), |owner| format!("belongs to cluster {}", owner.cluster));
            let message =
                format!("the data in {} on {host} {whose}, and {cluster} is {}", member.spec.data_dir, self.lineage.id);
            let record = facts.record.as_ref().and_then(|record| record.clusters.get(cluster));
            let claim = record.filter(|record| record.superseded.contains(&self.lineage.id)).map(|_| {
                format!("its record says that a restore replaced {}; to keep the restored data, start {cluster} there and apply", self.lineage.id)
            });
            return Some(
                Reason::Mismatch
                    .because(Code::ForeignData.for_person(message, replace).details(revision).details(claim)),
            );
        }
        if facts.service(self.kind).data.owner().is_some_and(|stored| Some(stored) != self.owner(&member.host)) {
            let message =
                format!("{cluster} runs on {host}, but {} now holds another member's data", member.spec.data_dir);
            return refuse(message, format!("put its own data back; {replace}"));
        }
        if let Some(twin) = others().find(|other| other.id.is_some() && other.id == member.id) {
            // Each installation of the package starts a cluster of one, and all of those have the same IDs.
            if self.member_list.len() <= 1
                && let Some(finding) = super::member::packaged(member, facts)
            {
                return Some(Reason::UnfitHost.because(finding));
            }
            // Twins that both serve are a split brain, which has a remedy of its own.
            if self.health.seceded().any(|report| Some(report.status.member) == member.id) {
                return None;
            }
            return refuse(
                format!("{host} and {} hold the data of one and the same member of {cluster}", twin.host.name),
                replace,
            );
        }
        if let Some(twin) =
            others().find(|other| other.addresses.peer_url == member.addresses.peer_url && other.disk != Disk::Unknown)
        {
            let message =
                format!("{host} and {} would both have the peer URL {}", twin.host.name, member.addresses.peer_url);
            return refuse(message, "give each host its own `ip`".into());
        }
        if let Some(twin) =
            others().find(|other| member.id.is_none() && other.id.is_some() && other.name == member.name)
        {
            let message = format!("{host} cannot be named {}, as the member on {} is", member.name, twin.host.name);
            return Some(Reason::Usage.refuse(message).hint("give it another etcd_member_name, or none"));
        }
        if member.id.is_none() && member.peer.as_ref().is_some_and(|peer| self.health.is_serving(peer.id)) {
            let message = format!(
                "{host} has no data for {cluster}, yet a healthy member has its peer URL {}",
                member.addresses.peer_url
            );
            return refuse(message, "check the host's `ip` and `access_ip`".into());
        }
        let moves = |live: &String| env_file::address(live) != env_file::address(&member.addresses.peer_url);
        let live =
            member.old_peer_url().filter(|live| member.is_unadopted() && moves(live) && !member.is_misaddressed())?;
        refuse(
            format!("adopting {host} would move its member of {cluster} from {live} to {}", member.addresses.peer_url),
            "make the inventory match the live address; it can be changed once the cluster is adopted".into(),
        )
    }
}
