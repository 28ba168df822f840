//! Where a process that etcdform did not start keeps its files, as the host names them.

use std::path::Path;

use super::mounts::unescape;
use crate::env_file::Environment;
use crate::etcd::settings::{self, DATA_DIR, is_path};
use crate::host::paths;
use crate::runtime::Tool;

#[derive(Clone, Default)]
pub struct Origin {
    pid: u32,
    /// As the process names it.
    pub program: String,
    /// `None` if the host has no name for it.
    pub user: Option<String>,
    working_dir: String,
    /// The data folder whose database it has open, as the process names it.
    data_dir: Option<String>,
    /// Those that lie beside the program.
    tools: Vec<Tool>,
    /// The shells between it and its supervisor.
    pub launchers: Vec<u32>,
    /// Each of its mount points, with the folder that the host has for it. Empty if it sees what the host does.
    mounts: Vec<(String, Option<String>)>,
}

/// A line of `mountinfo`: the device, the folder on it, and where that is mounted.
fn mount(line: &str) -> Option<(&str, String, String)> {
    let [_, _, device, root, point, ..] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
    Some((device, unescape(root), unescape(point)))
}

/// `path`, which is inside `from`, as it would be inside `to`.
fn moved(path: &str, from: &str, to: &str) -> Option<String> {
    let moved = Path::new(to).join(Path::new(path).strip_prefix(from).ok()?);
    Some(moved.components().collect::<std::path::PathBuf>().to_str()?.to_owned())
}

impl Origin {
    pub(super) fn read(pid: u32, text: &str, host_mounts: &str) -> Self {
        let all = |label: &'static str| text.lines().filter_map(move |line| line.strip_prefix(label));
        let first = |label| all(label).next().unwrap_or_default();
        let on_host = |(device, root, point): (&str, String, String)| {
            let same = host_mounts.lines().filter_map(mount).filter(|(other, ..)| *other == device);
            let ways: Vec<String> = same.filter_map(|(_, from, to)| moved(&root, &from, &to)).collect();
            let way = ways.iter().min_by_key(|way| (**way != point, way.len())).cloned();
            (point, way)
        };
        Self {
            pid,
            program: first("program ").trim_end_matches(" (deleted)").to_owned(),
            user: all("user ").find(|name| !["", "UNKNOWN"].contains(name)).map(str::to_owned),
            working_dir: first("folder ").to_owned(),
            data_dir: first("database ").strip_suffix("/member/snap/db").map(str::to_owned),
            tools: Tool::ALL.into_iter().filter(|tool| all("beside ").any(|name| name == tool.name())).collect(),
            launchers: all("launcher ").filter_map(|pid| pid.parse().ok()).collect(),
            mounts: all("mount ").filter_map(mount).map(on_host).collect(),
        }
    }

    pub fn has_database(&self) -> bool {
        self.data_dir.is_some()
    }

    pub fn data_dir(&self) -> Option<&str> {
        self.data_dir.as_deref()
    }

    /// Whether it has a root of its own, and no other mount holds its data.
    pub fn keeps_data_in_its_root(&self) -> bool {
        let holds = |folder: &String, point: &String| point != "/" && Path::new(folder).starts_with(point);
        let is_unmounted = |folder| self.mounts.iter().all(|(point, _)| !holds(folder, point));
        !self.mounts.is_empty() && self.data_dir.as_ref().is_some_and(is_unmounted)
    }

    /// etcd's programs, as the host reaches them. The first is the one that runs, even if its file has been replaced.
    pub fn programs(&self) -> Vec<(Tool, String)> {
        let folder = format!("/proc/{}/root{}", self.pid, paths::parent(&self.program));
        let beside = self.tools.iter().map(|tool| (*tool, format!("{folder}/{}", tool.name())));
        [(Tool::Etcd, format!("/proc/{}/exe", self.pid))].into_iter().chain(beside).collect()
    }

    fn on_host(&self, path: &str) -> String {
        let whole = Path::new(&self.working_dir).join(path).components().collect::<std::path::PathBuf>();
        let whole = whole.to_string_lossy().into_owned();
        let above = self.mounts.iter().filter(|(point, _)| Path::new(&whole).starts_with(point));
        match above.max_by_key(|(point, _)| point.len()) {
            Some((point, folder)) => folder
                .as_ref()
                .and_then(|folder| moved(&whole, point, folder))
                .unwrap_or_else(|| format!("/proc/{}/root{whole}", self.pid)),
            None => whole,
        }
    }

    /// Whether the database is where these settings put it, as it is not in a program that only has etcd built in.
    pub(super) fn is_etcd(&self, settings: &Environment) -> bool {
        let is_named_so = paths::file_name(&self.program).starts_with("etcd");
        let configured = settings.get(DATA_DIR).map(|folder| self.on_host(folder));
        self.has_database() && (is_named_so || configured == self.data_dir.as_ref().map(|folder| self.on_host(folder)))
    }

    /// Whether its data and its files are the host's own, mounted at the paths that they have there.
    pub fn uses_hosts_paths(&self, settings: &Environment) -> bool {
        let mut paths = settings.iter().filter(|(name, _)| is_path(name)).map(|(_, path)| path).chain(&self.data_dir);
        self.has_database() && paths.all(|path| Path::new(&self.on_host(path)) == Path::new(path))
    }

    /// Adds what etcd assumes, and makes each path one that holds on the host.
    pub(super) fn complete(&self, settings: &mut Environment) {
        settings::add_default_identity(settings);
        if let Some(folder) = &self.data_dir {
            settings.entry(DATA_DIR.into()).or_insert_with(|| folder.clone());
        }
        for (_, path) in settings.iter_mut().filter(|(name, _)| is_path(name)) {
            *path = self.on_host(path);
        }
        settings.retain(|name, path| !is_path(name) || !path.contains(char::is_control));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_containers_paths_become_the_hosts() {
        let host = "1 0 8:1 / / rw - ext4 a rw\n2 1 8:2 / /srv/my\\040disk rw - ext4 b rw\n";
        let seen = "program /bin/etcd (deleted)\nfolder /work\ndatabase /data/n.etcd/member/snap/db\n\
            mount 9 0 0:5 / / rw\nmount 9 0 8:2 /kv /data rw\nmount 9 0 8:1 /etc/kv/a.crt /work/tls.crt ro\n";
        let mut settings =
            Environment::from([("ETCD_CERT_FILE".into(), "./tls.crt".into()), ("ETCD_KEY_FILE".into(), "/k".into())]);
        let origin = Origin::read(7, seen, host);
        assert!(!origin.uses_hosts_paths(&Environment::new()) && !origin.keeps_data_in_its_root());
        assert!(Origin::read(7, &seen.replace(" /data rw", " /other rw"), host).keeps_data_in_its_root());
        origin.complete(&mut settings);
        assert_eq!(
            [DATA_DIR, "ETCD_CERT_FILE", "ETCD_KEY_FILE", "ETCD_NAME"].map(|name| settings[name].as_str()),
            ["/srv/my disk/kv/n.etcd", "/etc/kv/a.crt", "/proc/7/root/k", "default"]
        );
    }

    #[test]
    fn a_program_with_etcd_built_in_is_not_etcd() {
        let origin = Origin::read(7, "program /bin/k3s\ndatabase /k3s/db/member/snap/db\n", "");
        let with = |folder: &str| origin.is_etcd(&[(DATA_DIR.into(), folder.into())].into());
        assert_eq!([with("/k3s"), with("/k3s/db/")], [false, true]);
    }
}
