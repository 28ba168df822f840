//! The shell functions that gather a host's facts, printing what the real ones print.

use super::shell::{Outcome, Shell, missing, sub_state};
use crate::harness::model::disk::{Body, Disk, Node, file_name, parent};
use crate::harness::model::host::{Host, PACKAGE_UNIT_DIR, State, UNIT_DIR, assignments};
use crate::harness::model::process::{Process, TOOLS};
use crate::harness::model::{World, formats};

impl Shell {
    /// The one place that frames the reply.
    pub(super) fn section(&mut self, name: &str, text: impl AsRef<[u8]>) {
        self.print(format!("{} {name}\n", text.as_ref().len()));
        self.print(text);
    }

    pub(super) fn observe(&mut self, world: &mut World, function: &str, arguments: &[&str]) -> Outcome {
        let (now, uptime) = (world.now(), world.clock);
        let host = world.host(&self.host);
        let (address, disk) = (&host.address, &host.disk);
        let there = |paths: &[&str]| -> Vec<String> {
            paths.iter().filter(|path| disk.node(path).is_some()).map(|path| (*path).into()).collect()
        };
        match (function, arguments) {
            ("observe_system", [_, _, destinations @ ..]) => {
                self.section(
                    "system",
                    format!("x86_64\n{now}\n0\n{}\n192.0.2.200 5 {address} 22\nsystemd\n", self.host),
                );
                let of_kubernetes = if host.has_kubelet { "kubeadm\nkubectl\n" } else { "" };
                self.section("tools", format!("gzip\nnft\nrclone\nsystemd-socket-activate\n{of_kubernetes}"));
                let reachable = destinations.iter().filter(|to| !to.contains(':'));
                let routes: String = reachable.map(|to| format!("{to} dev eth0 src {address} uid 0\n")).collect();
                self.section("addresses", format!("2: eth0 inet {address}/24 scope global eth0\n{routes}"));
            }
            ("observe_accounts", _) => {
                self.section("groups", host.groups.iter().map(|name| format!("{name}:x\n")).collect::<String>());
                self.section("users", host.users.iter().map(|name| format!("{name}:x\n")).collect::<String>());
            }
            ("observe_log", [cluster, folder, length]) => {
                if let Some(log) = disk.list(folder).last().and_then(|path| disk.read(path)) {
                    self.section(&format!("log {cluster}"), hex::encode(&log[..length.parse().unwrap()]));
                }
            }
            ("observe_client", []) if host.has_kubelet => self.section("kubelet", ""),
            ("observe_client", []) | ("observe_reach", _) => {}
            ("observe_trace", [cluster, database]) => {
                let holds = |(_, process): (_, &Process)| format!("{}/snap/db", process.member_dir) == *database;
                if host.process(&format!("{cluster}.service")).is_some() || host.processes().any(holds) {
                    self.section(&format!("runs {cluster}"), "");
                }
            }
            ("observe_processes", databases) => self.observe_processes(host, databases, now, uptime),
            ("read_process_file", [_, path]) | ("read_small_file", [path]) => {
                self.print(disk.read(path).ok_or_else(|| missing(path))?)
            }
            ("observe_state", [section, unit]) => _ = self.observe_state(host, section, unit),
            ("observe_member_host", [run_dir, etcd, folders @ ..]) => {
                let socket = |(address, port)| format!("LISTEN 0 4096 {address}:{port} 0.0.0.0:*\n");
                self.section("listening", host.ports().map(socket).collect::<String>());
                let free = |folder: &&str| {
                    if host.is_full && folder.starts_with("/var/lib/etcd") { "0 4096\n" } else { "26214400 4096\n" }
                };
                let mounts = ["/"].into_iter().chain(host.mounts.iter().map(String::as_str));
                let mut mounts: String =
                    mounts.map(|point| format!("1 0 8:1 / {point} rw - ext4 /dev/a rw\n")).collect();
                if host.has_read_only_usr {
                    mounts += "2 1 8:2 / /usr ro - ext4 /dev/b ro\n";
                }
                self.section("mounts", mounts);
                self.section("real", folders.join("\n") + "\n");
                self.section("folders", folders.join("\n") + "\n");
                self.section("free", folders.iter().map(free).collect::<String>());
                if let Some(Node { body: Body::File(program), .. }) = disk.node(etcd)
                    && let Some(version) = formats::version_of(program)
                {
                    self.section("loose", format!("etcd Version: {version}\n"));
                }
                if host.is_locked {
                    self.section("locked", disk.text(&format!("{run_dir}/holder")).unwrap_or("\nanother run\n"));
                }
            }
            ("observe_starters", []) if host.processes().next().is_none() => {
                let files = [UNIT_DIR, PACKAGE_UNIT_DIR].into_iter().flat_map(|folder| disk.list(folder));
                let starts_etcd = |path: &String| {
                    let command =
                        disk.text(path).and_then(|text| text.lines().find(|line| line.starts_with("ExecStart=")));
                    command.is_some_and(|line| {
                        line.split(' ').any(|word| word.ends_with("/etcd")) && !line.contains("/etcd-releases/")
                    })
                };
                for path in files.filter(starts_etcd).collect::<Vec<_>>() {
                    let files = self.observe_state(host, &format!("starter {}", file_name(&path)), file_name(&path));
                    self.contents.extend(files.into_iter().filter(|file| host.disk.has(file)));
                }
            }
            ("observe_program", [etcd, database]) => {
                self.print(if disk.has(database) { "data\n" } else { "" });
                match disk.read(etcd).map(|program| formats::version_of(&program)) {
                    Some(Some(version)) => {
                        let tools = TOOLS.map(|tool| format!("{}/{tool}", parent(etcd)));
                        let tools = tools.iter().filter(|path| disk.has(path));
                        self.print(tools.map(|path| format!("program {path}\n")).collect::<String>());
                        self.print(format!("etcd Version: {version}\n"));
                    }
                    Some(None) => self.print("script\n"),
                    None => {}
                }
            }
            ("observe_starters" | "want_old_databases", _) => {}
            ("observe_check" | "observe_sealed_keys" | "observe_routes" | "observe_clients", _) => {}
            ("observe_manager", files) => {
                let variables: Vec<_> =
                    host.manager_environment.iter().map(|(name, value)| format!("{name}={value}")).collect();
                self.section("manager", format!("Version=252.38-1\nEnvironment={}\n", variables.join(" ")));
                self.contents.extend(there(files));
                self.contents.extend(files.iter().flat_map(|file| disk.list(&format!("{file}.d"))));
            }
            ("observe_unit", [cluster, unit_file, env_file, started, drop_in_dirs @ ..]) => {
                for drop_in in drop_in_dirs.iter().flat_map(|folder| disk.list(folder)) {
                    let settings = assignments(disk.text(&drop_in).unwrap_or_default());
                    let files = settings.filter(|(name, _)| name == "EnvironmentFile").map(|(_, file)| file);
                    self.contents.extend(files.flat_map(|file| there(&[file.trim_start_matches('-')])));
                    self.contents.insert(drop_in);
                }
                let is_defined = drop_in_dirs.iter().any(|folder| disk.has(folder.trim_end_matches(".d")));
                if is_defined || disk.has(env_file) {
                    let (started, name) = (disk.text(started).unwrap_or_default().to_owned(), file_name(unit_file));
                    let files = self.observe_state(host, &format!("unit {cluster}"), name);
                    self.contents.extend(files.into_iter().filter(|file| host.disk.has(file)));
                    if started.starts_with(&format!("{:032x}\n", host.unit(name).invocation)) {
                        self.own_pids.extend(host.process(name).map(Process::main_pid));
                    }
                    self.section(&format!("started {cluster}"), started);
                }
            }
            ("observe_timer", [cluster, file]) if disk.has(file) => {
                let is_active = matches!(host.unit(file_name(file)).state, State::Waiting);
                let (state, enabled) =
                    (if is_active { "active" } else { "inactive" }, file_state(host, file_name(file)));
                self.section(&format!("timer {cluster}"), format!("ActiveState={state}\nUnitFileState={enabled}\n"));
            }
            ("observe_timer", _) => {}
            ("want_contents", paths) => self.contents.extend(there(paths)),
            ("want_all", [start]) => {
                let paths = disk.list(start.rsplit_once('/').unwrap().0).into_iter();
                self.contents.extend(paths.filter(|path| path.starts_with(start) && !file_name(path).starts_with('.')))
            }
            ("observe_connections" | "observe_file_limit", _) => {}
            ("want_snapshots", [folder, stems @ ..]) => {
                let oldest = |stem: &&str| disk.list(folder).into_iter().find(|path| file_name(path).starts_with(stem));
                self.presence.extend(stems.iter().filter_map(oldest));
            }
            ("want_presence", paths) => self.presence.extend(there(paths)),
            ("observe_files", [certificates, releases, unread @ ..]) => {
                let (pems, others) =
                    disk.list(certificates).into_iter().partition::<Vec<_>, _>(|path| path.ends_with(".pem"));
                let (keys, pems) =
                    pems.into_iter().partition::<Vec<_>, _>(|path| unread.iter().any(|ending| path.ends_with(ending)));
                self.contents.extend(pems);
                self.presence.extend(keys);
                self.presence.extend(others.into_iter().filter(|path| file_name(path).starts_with(".linked-")));
                self.presence.extend(disk.tree(releases).into_iter().filter(|path| !path.contains("/.")));
                self.observe_files(disk);
            }
            _ => panic!("the simulation does not know `{function}` with {} arguments", arguments.len()),
        }
        Ok(())
    }

    /// Returns the unit's environment files.
    fn observe_state(&mut self, host: &mut Host, section: &str, name: &str) -> Vec<String> {
        let (unit, pid) = (host.unit(name).clone(), host.process(name).map_or(0, Process::main_pid));
        let (state, enabled) = (sub_state(&unit.state), file_state(host, name));
        let user = unit.loaded.as_ref().and_then(|unit| unit.last("User")).unwrap_or_default();
        let load = if unit.loaded.is_some() { "loaded" } else { "not-found" };
        let mut shown =
            format!("MainPID={pid}\nSubState={state}\nUnitFileState={enabled}\nUser={user}\nLoadState={load}\n");
        shown += &format!("InvocationID={:032x}\nId={name}\nTransient=no\nDynamicUser=no\n", unit.invocation);
        let folders = [UNIT_DIR, PACKAGE_UNIT_DIR];
        let fragment = folders.map(|folder| format!("{folder}/{name}")).into_iter().find(|path| host.disk.has(path));
        let drop_ins = host.disk.list(&format!("{}/{name}.d", folders[0]));
        shown += &format!("FragmentPath={}\nDropInPaths={}\n", fragment.as_deref().unwrap_or(""), drop_ins.join(" "));
        self.contents.extend(fragment.into_iter().chain(drop_ins));
        let mut files = Vec::new();
        for file in unit.loaded.iter().flat_map(|unit| unit.all("EnvironmentFile")) {
            let (path, is_optional) = (file.trim_start_matches('-'), if file.starts_with('-') { "yes" } else { "no" });
            shown += &format!("EnvironmentFiles={path} (ignore_errors={is_optional})\n");
            files.push(path.to_owned());
        }
        self.section(section, shown);
        files
    }

    fn observe_files(&mut self, disk: &Disk) {
        let (mut links, mut targets, mut entries) = (String::new(), String::new(), String::new());
        let mut archive = tar::Builder::new(Vec::new());
        for path in self.contents.union(&self.presence) {
            if let Some(Node { body: Body::Link(target), .. }) = disk.node(path) {
                links += &format!("{path}\n");
                targets += &format!("{target}\n");
            }
            let Some((_, node @ Node { body, owner, group, mode, inode })) = disk.resolve(path) else { continue };
            let (kind, bytes): (u32, &[u8]) = match body {
                Body::Dir => (0o040_000, &[]),
                Body::File(bytes) => (0o100_000, bytes),
                _ => (0o100_000, &[]),
            };
            let names = if path.contains("ssl") { disk.names_of(node) } else { 1 };
            entries += &format!("{:x} {names} 1:{inode} {owner} {group} {} {path}\n", kind | mode, bytes.len());
            if matches!(body, Body::File(_)) && self.contents.contains(path) {
                // `tar -P` keeps the leading slash, which this library would not.
                let mut header = tar::Header::new_gnu();
                header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
                header.set_size(bytes.len() as u64);
                header.set_cksum();
                archive.append(&header, bytes).unwrap();
            }
        }
        self.section("links", links);
        self.section("targets", targets);
        self.section("entries", entries);
        self.section("archive", "");
        self.print(archive.into_inner().unwrap());
    }
}

fn file_state(host: &Host, unit: &str) -> &'static str {
    if host.is_enabled(unit) { "enabled" } else { "disabled" }
}
