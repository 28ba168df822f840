//! The state of the hosts, for asserting that a command left it alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::host::Host;
use super::member::BOTH;

/// What a login or a running system writes by itself.
const RESTLESS: [&str; 4] = ["/var/log", "/var/lib/postgresql", "/var/lib/sudo", "/var/lib/systemd"];

/// Keys are like `node1 /etc/etcd.env`, `node1 etcd pid`, `node1 etcd members` and `node1 etcd revision`.
#[derive(Clone, Debug, Default)]
pub struct Fingerprint(BTreeMap<String, String>);

impl Fingerprint {
    pub fn of(hosts: &[Host]) -> Self {
        let mut print = Self::default();
        for host in hosts {
            // The overlay's upper layer holds exactly what differs from the image.
            print.add_folder(host, &host.folder().join("store/upper"), "", "");
            let Some(init) = host.init() else { continue };
            print.add_folder(host, Path::new(&format!("/proc/{init}/root/run")), "/run", "etcd");
            for member in BOTH.map(|cluster| host.member(cluster)) {
                let mut add = |what: &str, value: String| {
                    print.0.insert(format!("{} {} {what}", host.name, member.cluster.name), value);
                };
                add("pid", format!("{:?}", member.pid()));
                add("members", format!("{:?}", member.try_list()));
                add("revision", format!("{:?}", member.try_status().map(|status| status.revision)));
            }
        }
        print
    }

    fn add_folder(&mut self, host: &Host, folder: &Path, shown_as: &str, name_prefix: &str) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let path = format!("{shown_as}/{name}");
            let Ok(file) = entry.metadata() else { continue };
            // systemd deletes a unit's private folder in the background, some time after the unit has stopped.
            let is_restless = RESTLESS.contains(&path.as_str()) || path.starts_with("/var/tmp/systemd-private-");
            if is_restless || !name.starts_with(name_prefix) {
                continue;
            }
            let mut state = format!("{}:{} {:o}", file.uid(), file.gid(), file.mode());
            // A folder's own times move when a restless child is first copied up from the image.
            if !file.is_dir() || path.contains("etcd") {
                state += &format!(" {} bytes, changed {}.{:09}", file.size(), file.ctime(), file.ctime_nsec());
            }
            if !["/var", "/var/lib"].contains(&path.as_str()) {
                self.0.insert(format!("{} {path}", host.name), state);
            }
            if file.is_dir() && name != "member" {
                self.add_folder(host, &entry.path(), &path, "");
            }
        }
    }

    /// Keeps the keys that contain this text.
    pub fn only(mut self, text: &str) -> Self {
        self.0.retain(|key, _| key.contains(text));
        assert!(!self.0.is_empty(), "nothing in the fingerprint matches {text:?}");
        self
    }

    /// Drops the keys that contain this text.
    pub fn without(mut self, text: &str) -> Self {
        self.0.retain(|key, _| !key.contains(text));
        self
    }

    pub fn differences(&self, later: &Self) -> Vec<String> {
        let keys: BTreeSet<_> = self.0.keys().chain(later.0.keys()).collect();
        let changed = keys.into_iter().filter(|&key| self.0.get(key) != later.0.get(key));
        changed.map(|key| format!("{key}: {:?} became {:?}", self.0.get(key), later.0.get(key))).collect()
    }

    #[track_caller]
    pub fn assert_same(&self, later: &Self) {
        let differences = self.differences(later);
        assert!(differences.is_empty(), "the hosts changed:\n{}", differences.join("\n"));
    }
}
