//! What no command may harm, since it is not about them: another site, and the side of a split that holds more.

use std::collections::BTreeMap;

use super::{Checker, Violation};
use crate::harness::model::backups::BACKUP_DIR;
use crate::harness::model::data::Replica;
use crate::harness::model::{CLUSTERS, World, formats};

#[derive(Clone, Default)]
pub struct Bystanders {
    /// For each of the other site's hosts, its files and its processes.
    hosts: BTreeMap<String, (Vec<String>, Vec<u64>)>,
    /// The keys of the other site's objects.
    objects: Vec<String>,
    /// The clusters that serve on this site's hosts beside the real ones.
    rivals: Vec<(&'static str, Replica)>,
}

fn fingerprint(world: &World, host: &str) -> (Vec<String>, Vec<u64>) {
    let host = &world.hosts[host];
    (host.disk.fingerprint(), host.processes().map(|(_, process)| process.pid).collect())
}

fn is_in_a_snapshot(world: &World, replica: &Replica) -> bool {
    let files = world
        .hosts
        .values()
        .flat_map(|host| host.disk.list(BACKUP_DIR).into_iter().filter_map(|path| host.disk.read(&path)));
    files.filter_map(|bytes| formats::keyspace_in(&bytes)).any(|saved| saved.keys == replica.keyspace.keys)
}

impl Checker {
    pub(super) fn notice_bystanders(&mut self, world: &World) {
        let mut rivals = Vec::new();
        for (cluster, truth) in &self.truths {
            let serving = world.quorums_of(cluster).map(|quorum| &world.data(&quorum.leader).replica);
            rivals.extend(
                serving.filter(|other| other.lineage != truth.replica.lineage).map(|other| (*cluster, other.clone())),
            );
        }
        let objects = world.bucket.iter().filter(|(_, object)| world.neighbours.contains(&object.uploader));
        self.bystanders = Bystanders {
            hosts: world.neighbours.iter().map(|host| (host.clone(), fingerprint(world, host))).collect(),
            objects: objects.map(|(key, _)| key.clone()).collect(),
            rivals,
        };
    }

    /// After anything that etcdform, or a job of this site, has done.
    pub fn check_bystanders(&self, world: &World) -> Result<(), Violation> {
        let Bystanders { hosts, objects, rivals } = &self.bystanders;
        let changed = hosts.iter().find(|(host, before)| fingerprint(world, host) != **before).map(|(host, _)| host);
        if let Some(harmed) = changed.or(objects.iter().find(|key| !world.bucket.contains_key(*key))) {
            return Err(Violation::NeighbourHarmed(harmed.clone()));
        }
        let order = &self.order;
        let is_chosen = order.has("--keep") || order.is("restore") || order.is("reset");
        let is_waived = order.has("--no-snapshot") || order.has("--purge");
        for (cluster, rival) in rivals {
            let serving = CLUSTERS.iter().flat_map(|cluster| world.quorums_of(cluster));
            if serving.map(|quorum| world.data(&quorum.leader).replica.lineage).any(|lineage| lineage == rival.lineage)
            {
                continue;
            }
            let kept = self.truths.get(cluster).map_or(0, |truth| truth.replica.keyspace.keys.len());
            if rival.keyspace.keys.len() > kept && !is_chosen {
                return Err(Violation::LessDataPreferred);
            }
            if !is_waived && !is_in_a_snapshot(world, rival) {
                return Err(Violation::WriteLost);
            }
        }
        Ok(())
    }
}
