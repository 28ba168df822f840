//! The scheduled backup of `etcd`. It takes its series, its bucket and its retention from the job's script.

use std::sync::Arc;

use regex::Regex;

use super::disk::{file_name, parent};
use super::{World, formats};

const SCRIPT: &str = "/var/lib/etcdform/backup-etcd/job.sh";
pub const BACKUP_DIR: &str = "/var/backups/etcdform";

#[derive(Clone)]
pub struct Object {
    pub bytes: Arc<[u8]>,
    pub uploader: String,
}

fn find(script: &str, pattern: &str) -> Option<String> {
    Some(Regex::new(pattern).unwrap().captures(script)?[1].to_owned())
}

impl World {
    /// Copies a host's file to where its job uploads, and returns the object's key.
    pub fn upload(&mut self, host: &str, path: &str) -> Option<String> {
        let disk = &self.hosts[host].disk;
        let folder = find(disk.text(SCRIPT)?, r"remote='?:s3:[^/]+/([^'\s]+)")?;
        let key = format!("{folder}/{}", file_name(path));
        self.bucket.insert(key.clone(), Object { bytes: disk.read(path)?, uploader: host.to_owned() });
        Some(key)
    }

    /// The timer fires on a host, if that has the job and its member serves.
    pub fn tick(&mut self, host: &str) {
        self.advance_to(self.clock + std::time::Duration::from_secs(1));
        let quorum =
            self.quorums.iter().find(|quorum| quorum.members.contains(&super::Place::new(host, "etcd.service")));
        let (Some(quorum), Some(script)) = (quorum, self.hosts[host].disk.text(SCRIPT)) else { return };
        let (stem, keep) = (find(script, r"\nstem='?(etcd_[0-9a-f]+_)").unwrap(), find(script, r"\nkeep='?(\d+)"));
        let replica = &self.data(&quorum.leader).replica;
        let name = format!("{stem}{}_r{}_scheduled.db", etcdform::units::stamp(self.now()), replica.keyspace.revision);
        let (path, bytes) = (format!("{BACKUP_DIR}/{name}"), formats::snapshot(replica));
        self.host(host).disk.write(&path, bytes);
        let Some(key) = self.upload(host, &path) else { return };
        let series =
            self.bucket.keys().filter(|other| parent(other) == parent(&key) && file_name(other).starts_with(&stem));
        let surplus: Vec<String> =
            series.rev().skip(keep.map_or(usize::MAX, |keep| keep.parse().unwrap())).cloned().collect();
        surplus.iter().for_each(|key| drop(self.bucket.remove(key)));
    }
}
