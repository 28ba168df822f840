//! A fleet in memory: hosts with files and processes, and raft reduced to "a majority of the voters runs".

use std::collections::BTreeMap;

use etcdform::diagnostic::Diagnostic;
use etcdform::digest::sha256;
use etcdform::etcd::{Id, Peer, Status};
use etcdform::facts::{Data, Digests, Entry, EntryKind, Facts, HostFacts, Probe, Process, Report, Service};
use etcdform::host::edit::{Edit, Permissions};
use etcdform::host::env_file;
use etcdform::host::wal::Owner;
use etcdform::pki::Key;
use etcdform::plan::{Change, ClusterOp, Issue, KeySource, Launch, Op, Repair};
use etcdform::secret::Secret;
use etcdform::spec::{KINDS, Kind, Spec};

const NOW: i64 = 1_800_000_000;

#[derive(Clone)]
pub struct Machine {
    pub powered: bool,
    pub disk: HostFacts,
}

#[derive(Clone)]
pub struct Raft {
    pub kind: &'static Kind,
    pub members: Vec<Peer>,
}

#[derive(Clone, Default)]
pub struct World {
    pub machines: BTreeMap<String, Machine>,
    pub rafts: BTreeMap<Id, Raft>,
    counter: u64,
}

/// How much of a change happens before the run is killed.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Whole,
    /// A joiner is added but not started; a member is stopped but not started.
    Begun,
    /// A joiner is started but not promoted.
    Most,
}

impl World {
    pub fn reimage(&mut self, host: &str) {
        self.machines.insert(host.to_owned(), Machine { powered: true, disk: HostFacts::blank() });
    }

    pub fn wipe_data(&mut self, host: &str, kind: &'static Kind) {
        self.stop(host, kind);
        self.service(host, kind).data = Data::None;
        self.disk(host).files.remove(&format!("{}/member", kind.data_dir));
    }

    pub fn set_power(&mut self, host: &str, powered: bool) {
        self.machines.get_mut(host).unwrap().powered = powered;
        for kind in &KINDS {
            self.stop(host, kind);
            if powered && self.service(host, kind).enabled {
                self.start(host, kind);
            }
        }
    }

    fn disk(&mut self, host: &str) -> &mut HostFacts {
        &mut self.machines.get_mut(host).unwrap().disk
    }

    fn service(&mut self, host: &str, kind: &'static Kind) -> &mut Service {
        self.disk(host).services.entry(kind.name).or_default()
    }

    fn unique(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    pub fn stop(&mut self, host: &str, kind: &'static Kind) {
        self.service(host, kind).process = None;
    }

    /// Without data, or once removed, etcd exits at once.
    fn start(&mut self, host: &str, kind: &'static Kind) {
        let invocation = self.unique().to_string();
        let Some(owner) = self.owner(host, kind).filter(|owner| self.peer(*owner).is_some()) else { return };
        let disk = self.disk(host);
        let text = |path: &str| disk.text(path).unwrap_or_default().to_owned();
        let (unit, env) = (text(&kind.unit_file()), text(&kind.env_file()));
        let environment = env_file::parse(&env);
        let Some(ca) = environment.get("ETCD_TRUSTED_CA_FILE").map(|path| text(path)) else { return };
        let started_with = Some(Digests { unit: sha256(unit), env: sha256(env), ca: sha256(ca) });
        self.service(host, kind).process = Some(Process { invocation, environment, started_with });
        self.publish(kind, owner.cluster);
    }

    /// Members announce themselves through raft, so only while there is a quorum.
    fn publish(&mut self, kind: &'static Kind, cluster: Id) {
        let running = self.running(kind).filter(|(_, owner)| owner.cluster == cluster && self.serves(cluster));
        let running: Vec<_> =
            running.map(|(host, owner)| (self.machines[host].disk.environment(kind), owner)).collect();
        for (environment, owner) in running {
            let members = &mut self.rafts.get_mut(&cluster).unwrap().members;
            for peer in members.iter_mut().filter(|peer| peer.id == owner.member) {
                peer.name = environment["ETCD_NAME"].clone();
                peer.client_urls = vec![environment["ETCD_ADVERTISE_CLIENT_URLS"].clone()];
            }
        }
    }

    pub fn owner(&self, host: &str, kind: &Kind) -> Option<Owner> {
        self.machines.get(host)?.disk.service(kind).data.owner()
    }

    pub fn peer(&self, owner: Owner) -> Option<&Peer> {
        self.rafts.get(&owner.cluster)?.members.iter().find(|peer| peer.id == owner.member)
    }

    pub fn running(&self, kind: &'static Kind) -> impl Iterator<Item = (&String, Owner)> {
        let up = self.machines.iter().filter(move |(_, machine)| machine.disk.service(kind).process.is_some());
        up.filter_map(move |(host, _)| Some((host, self.owner(host, kind)?)))
    }

    pub fn serves(&self, cluster: Id) -> bool {
        let raft = &self.rafts[&cluster];
        let voters: Vec<Id> = raft.members.iter().filter(|peer| !peer.is_learner).map(|peer| peer.id).collect();
        let up =
            self.running(raft.kind).filter(|(_, owner)| owner.cluster == cluster && voters.contains(&owner.member));
        up.count() * 2 > voters.len()
    }

    pub fn facts(&self, spec: &Spec) -> Facts {
        let mut facts = Facts { now: NOW, ..Facts::default() };
        for host in &spec.hosts {
            match &self.machines[&host.name] {
                Machine { powered: true, disk } => drop(facts.hosts.insert(host.name.clone(), disk.clone())),
                _ => drop(facts.unknown.insert(host.name.clone(), Diagnostic::new("no route"))),
            }
        }
        for service in facts.hosts.values_mut().flat_map(|host| host.services.values_mut()) {
            let has_served = |owner: Owner| self.peer(owner).is_some_and(Peer::has_started);
            service.last_log_entry = service.data.owner().map(|owner| if has_served(owner) { 99 } else { 0 });
        }
        for kind in &KINDS {
            let local = self.running(kind).map(|(host, _)| host).find(|host| facts.hosts.contains_key(*host)).cloned();
            let probes = self.running(kind).filter_map(|(host, owner)| {
                let is_local = facts.hosts.contains_key(host);
                let from = if is_local { host.clone() } else { local.clone()? };
                let (remote, answer) = ((!is_local).then_some(owner.member), Ok(self.report(owner)?));
                Some(Probe { from, remote, address: Default::default(), served: None, answer })
            });
            facts.clusters.entry(kind.name).or_default().probes = probes.collect();
        }
        facts
    }

    fn report(&self, owner: Owner) -> Option<Report> {
        let (raft, is_learner) = (&self.rafts[&owner.cluster], self.peer(owner)?.is_learner);
        let mut voters = self.running(raft.kind).map(|(_, owner)| owner).filter(|other| other.cluster == owner.cluster);
        let leader = voters.find(|voter| self.peer(*voter).is_some_and(|peer| !peer.is_learner));
        let leader = leader.filter(|_| self.serves(owner.cluster)).map(|leader| leader.member);
        let status = Status { member: owner.member, cluster: owner.cluster, leader, is_learner, ..Status::default() };
        Some(Report {
            serving: leader.is_some() && !is_learner,
            members: (!is_learner).then(|| raft.members.clone()),
            denial: None,
            status,
        })
    }

    /// Does what the engine would, but without its guards, so that only the planner keeps the clusters safe.
    /// `Err` is a change that etcd itself would not let happen.
    pub fn apply(&mut self, change: &Change, extent: Extent) -> Result<(), String> {
        let host = change.host.as_str();
        change.edits().iter().for_each(|edit| self.edit(host, edit));
        match &change.op {
            Op::Issue(issue) => self.issue(host, issue),
            Op::Release(release) => {
                let bin_dir = release.dir.rsplitn(3, '/').last().unwrap();
                self.put(host, bin_dir, EntryKind::Dir, &Permissions::root(0o755), None);
                for tool in ["etcd", "etcdctl", "etcdutl"] {
                    self.put(
                        host,
                        &format!("{}/{tool}", release.dir),
                        EntryKind::File,
                        &Permissions::root(0o755),
                        None,
                    );
                }
            }
            Op::Cluster(cluster, op) => return self.on_cluster(host, cluster.kind, cluster.lineage.id, op, extent),
            _ => {}
        }
        Ok(())
    }

    fn on_cluster(
        &mut self,
        host: &str,
        kind: &'static Kind,
        id: Id,
        op: &ClusterOp,
        extent: Extent,
    ) -> Result<(), String> {
        let needs_quorum = matches!(op, ClusterOp::Join { .. } | ClusterOp::Remove { .. } | ClusterOp::Snapshot(_));
        if needs_quorum && !(self.rafts.contains_key(&id) && self.serves(id)) {
            return Err(format!("{} has no quorum", kind.name));
        }
        match op {
            ClusterOp::Bootstrap { launch, bootstrap, blank } => {
                let initial_member = |url: &String| unstarted(Id::of_initial_member(url, &bootstrap.token), url, false);
                let members = bootstrap.initial_members.iter().map(|known| initial_member(&known.peer_url)).collect();
                self.rafts.entry(id).or_insert(Raft { kind, members });
                if *blank {
                    self.give_data(host, kind, Owner { member: initial_member(&launch.peer_url).id, cluster: id });
                }
                self.start(host, kind);
            }
            ClusterOp::Join { launch, blank, .. } => self.join(host, kind, id, launch, *blank, extent)?,
            ClusterOp::Restart(restart) => {
                self.stop(host, kind);
                if extent != Extent::Begun {
                    self.start(host, kind);
                }
                restart.tidy.iter().filter(|_| extent == Extent::Whole).for_each(|edit| self.edit(host, edit));
            }
            ClusterOp::Stop { .. } | ClusterOp::Repair(Repair::Halt { .. }) => self.stop(host, kind),
            ClusterOp::Remove { member, .. } => {
                self.rafts.get_mut(&id).unwrap().members.retain(|peer| peer.id != *member);
                let removed =
                    self.running(kind).find(|(_, owner)| owner.member == *member).map(|(host, _)| host.clone());
                removed.iter().for_each(|host| self.stop(host, kind));
            }
            _ => {}
        }
        Ok(())
    }

    fn join(
        &mut self,
        host: &str,
        kind: &'static Kind,
        id: Id,
        launch: &Launch,
        blank: bool,
        extent: Extent,
    ) -> Result<(), String> {
        let fresh = unstarted(Id(self.unique()), &launch.peer_url, true);
        let members = &mut self.rafts.get_mut(&id).unwrap().members;
        if !members.iter().any(|peer| peer.has_url(&launch.peer_url)) {
            if members.iter().any(|peer| peer.is_learner) {
                return Err("too many learners".into());
            }
            members.push(fresh);
        }
        let member = members.iter().find(|peer| peer.has_url(&launch.peer_url)).unwrap().id;
        if extent == Extent::Begun {
            return Ok(());
        }
        if blank {
            self.give_data(host, kind, Owner { member, cluster: id });
        }
        self.start(host, kind);
        let members = &mut self.rafts.get_mut(&id).unwrap().members;
        members
            .iter_mut()
            .filter(|peer| peer.id == member && extent == Extent::Whole)
            .for_each(|peer| peer.is_learner = false);
        Ok(())
    }

    fn give_data(&mut self, host: &str, kind: &'static Kind, owner: Owner) {
        self.service(host, kind).data = Data::Of(owner);
        self.put(host, &format!("{}/member", kind.data_dir), EntryKind::Dir, &Permissions::root(0o700), None);
    }

    fn put(&mut self, host: &str, path: &str, kind: EntryKind, permissions: &Permissions, text: Option<&str>) {
        let entry = Entry {
            inode: self.unique().to_string(),
            text: text.map(Secret::new),
            ..Entry::planned(kind, permissions)
        };
        self.disk(host).files.insert(path.to_owned(), entry);
    }

    fn issue(&mut self, host: &str, issue: &Issue) {
        let key = match &issue.key {
            KeySource::Kept(key) => key.clone(),
            KeySource::New(kind) => Key::generate(*kind).unwrap(),
        };
        let signed = issue.authority.issue(&issue.request, key, NOW).unwrap();
        self.put(host, &issue.pair.key, EntryKind::File, &issue.key_permissions, Some(signed.key.pem().expose()));
        self.put(
            host,
            &issue.pair.certificate,
            EntryKind::File,
            &issue.certificate_permissions,
            Some(&signed.certificates_pem()),
        );
    }

    fn edit(&mut self, host: &str, edit: &Edit) {
        let of_unit = |unit: &str| KINDS.iter().find(|kind| kind.unit() == unit);
        match edit {
            Edit::User(name) => drop(self.disk(host).users.insert(name.clone())),
            Edit::Dir { path, permissions } => self.put(host, path, EntryKind::Dir, permissions, None),
            Edit::Permissions { path, permissions } => {
                let text = self.disk(host).text(path).map(str::to_owned);
                self.put(host, path, EntryKind::File, permissions, text.as_deref());
            }
            Edit::Write { path, content, permissions, .. } => {
                self.put(host, path, EntryKind::File, permissions, Some(content.expose()));
                if let Some(kind) = KINDS.iter().find(|kind| kind.unit_file() == *path) {
                    self.service(host, kind).user = env_file::parse(content.expose()).remove("User");
                }
            }
            Edit::Record(record) => self.disk(host).record = Some((**record).clone()),
            Edit::Link { path, target } => {
                self.put(host, path, EntryKind::File, &Permissions::root(0o777), None);
                self.disk(host).files.get_mut(path).unwrap().link = Some(target.clone());
            }
            Edit::Delete(path) | Edit::DeleteTree(path) => drop(self.disk(host).files.remove(path)),
            Edit::SetAside(storage) | Edit::Purge(storage) => {
                self.wipe_data(host, KINDS.iter().find(|kind| kind.data_dir == storage.data_dir).unwrap());
            }
            Edit::Enable(unit) => of_unit(unit).into_iter().for_each(|kind| self.service(host, kind).enabled = true),
            Edit::Disable(unit) => of_unit(unit).into_iter().for_each(|kind| self.service(host, kind).enabled = false),
            Edit::Halt(unit) => of_unit(unit).into_iter().for_each(|kind| self.stop(host, kind)),
            _ => {}
        }
    }
}

fn unstarted(id: Id, peer_url: &str, is_learner: bool) -> Peer {
    Peer { id, name: String::new(), peer_urls: vec![peer_url.to_owned()], client_urls: Vec::new(), is_learner }
}
