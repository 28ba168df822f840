//! Looks at the hosts until it has looked in the right places, and then asks the members.

use futures::future::join_all;

use super::Session;
use crate::diagnostic::Diagnostic;
use crate::host::backup::Label;
use crate::observe::{self, Data, Facts, Fleet, HostFacts, LocalCa, Probe, Question, Wishes};
use crate::site::{self, LookAgain};
use crate::snapshot;
use crate::spec::{Cluster, Host, KINDS, Spec};

impl Session {
    pub(super) async fn look(&mut self) -> Result<Facts, Diagnostic> {
        let facts = self.look_once().await?;
        let known = self.former_members.len();
        self.former_members.extend(site::clients_with_members(&self.spec, &facts));
        if self.former_members.len() > known || may_have_missed_a_start(&self.spec, &facts) {
            return self.look_once().await;
        }
        Ok(facts)
    }

    /// One round trip for each host, and one more for each time that their files turn out to be elsewhere.
    async fn look_once(&mut self) -> Result<Facts, Diagnostic> {
        const MOST_ROUNDS: usize = 6;
        let opener = (self.fleet.keys.of_ca || self.inventory.has_vault_password()).then_some(&self.inventory);
        let (now, local_ca) = (self.transport.now(), LocalCa::of(&self.wanted, opener)?);
        for _ in 0..MOST_ROUNDS {
            let mut facts = Facts { now, local_ca: local_ca.clone(), ..Facts::default() };
            let replies = join_all(self.spec.hosts.iter().map(|host| self.look_at(host))).await;
            for (host, reply) in self.spec.hosts.iter().zip(replies) {
                match reply {
                    Ok(observed) => drop(facts.hosts.insert(host.name.clone(), observed)),
                    Err(problem) => drop(facts.unknown.insert(host.name.clone(), problem)),
                }
            }
            match site::resolve(&self.wanted, &self.spec, &facts.hosts) {
                Err(LookAgain(elsewhere)) => self.spec = *elsewhere,
                Ok(placement) => {
                    self.spec = placement;
                    observe::ask_members(&self.fleet, &self.spec, &mut facts).await;
                    let listed = self.spec.clusters.iter().map(|one| list_bucket(&self.fleet, &self.spec, one, &facts));
                    let listed = self.fleet.in_time(join_all(listed)).await;
                    facts.outside.buckets = listed.into_iter().flatten().flatten().collect();
                    return Ok(facts);
                }
            }
        }
        Err(Diagnostic::new("each look at the hosts shows their members in other places")
            .hint("wait until nothing else changes them, or set etcd_data_dir and etcd_client_port"))
    }

    /// For a plan that turns out to sign. False if there was no key left to read.
    pub(super) async fn read_ca_keys(&self, facts: &mut Facts) -> Result<bool, Diagnostic> {
        let is_closed = facts.has_closed_ca_key();
        if is_closed {
            facts.local_ca = LocalCa::of(&self.wanted, Some(&self.inventory))?;
        }
        Ok(observe::read_ca_keys(&self.fleet, &self.spec, facts).await || is_closed)
    }

    async fn look_at(&self, host: &Host) -> Result<HostFacts, Diagnostic> {
        let nothing = Wishes::default();
        let question = Question {
            host,
            named_layout: &self.wanted.host(&host.name).unwrap_or(host).layout,
            may_have_members: host.is_member || self.former_members.contains(&host.name),
            wishes: self.wishes.get(&host.name).unwrap_or(&nothing),
        };
        let reply = observe::ask_host(self.transport.as_ref(), &self.fleet, &self.spec, &question).await?;
        let mut observed = site::recognise(reply);
        observe::read_config_files(&self.fleet, &host.name, &mut observed).await;
        Ok(observed)
    }
}

/// Only for a cluster that is blank, and that no member remembers.
async fn list_bucket(
    fleet: &Fleet,
    spec: &Spec,
    cluster: &Cluster,
    facts: &Facts,
) -> Option<(&'static str, Result<Vec<Label>, Diagnostic>)> {
    let recorded = |host: &Host| facts.hosts.get(&host.name)?.record.as_ref()?.clusters.get(cluster.name())?.id;
    if !cluster.managed || !facts.is_blank(spec, cluster.kind) || spec.members().any(|host| recorded(host).is_some()) {
        return None;
    }
    let listing = snapshot::in_s3(spec, fleet, cluster).await?;
    Some((cluster.name(), listing.map(|objects| objects.into_iter().filter_map(|object| object.label).collect())))
}

/// Disks are read before members are asked. One that first starts in between would seem to have lost its data.
fn may_have_missed_a_start(spec: &Spec, facts: &Facts) -> bool {
    KINDS.iter().any(|kind| {
        let hosts = spec.members().filter_map(|host| facts.hosts.get(&host.name));
        let disks: Vec<Data> = hosts.map(|host| host.trace(kind).data).collect();
        let is_on_a_disk = |id| disks.iter().any(|disk| disk.owner().is_some_and(|owner| owner.member == id));
        let probes = facts.clusters.get(kind.name).into_iter().flat_map(|cluster| &cluster.probes);
        disks.contains(&Data::None)
            && probes.filter_map(Probe::report).any(|report| !is_on_a_disk(report.status.member))
    })
}
