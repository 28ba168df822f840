//! What each of etcdform's shell functions does to a host. A function that is not known here is a panic.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::pods::ChosenPod;
use crate::harness::model::disk::{Body, Disk, file_name, parent};
use crate::harness::model::host::State;
use crate::harness::model::{Place, World, sha256};
use crate::harness::stage::Call;

/// The error is what the function says before the script ends.
pub type Outcome = Result<(), String>;

const FREE_BYTES: u64 = 100 << 30;

/// One script's variables and streams.
#[derive(Default)]
pub struct Shell {
    pub(super) host: String,
    pub(super) stdin: Vec<u8>,
    pub stdout: Vec<u8>,
    /// The folder in which a release, or a member's new data, is being made.
    pub(super) staging: String,
    /// etcdctl's certificate, CAs and endpoint.
    pub(super) identity: [String; 3],
    pub(super) pod: ChosenPod,
    /// The main processes of the members' units that noted their own start.
    pub(super) own_pids: BTreeSet<u64>,
    pub(super) contents: BTreeSet<String>,
    pub(super) presence: BTreeSet<String>,
}

/// Whether the checker must look after a function: it may change a member, its data or a CA.
pub fn matters(function: &str) -> bool {
    let words = ["start_", "stop_", "kill_", "put_in_place", "delete_", "_data", "hard_link", "_container"];
    words.iter().any(|word| function.contains(word))
}

/// `on_either_unit` only passes a call on, so hooks and the checker see that call instead.
pub fn dispatched(call: Call, disk: &Disk) -> Call {
    match (call.name.as_str(), &call.arguments[..]) {
        ("on_either_unit", [function, own, former, retirement]) => {
            let unit = if disk.has(retirement) { own } else { former };
            Call { name: function.clone(), arguments: vec![unit.clone()], host: call.host }
        }
        _ => call,
    }
}

pub(super) fn missing(path: &str) -> String {
    format!("{path}: No such file or directory")
}

fn own(disk: &mut Disk, path: &str, mode: &str, ownership: &str) -> Outcome {
    let (node, (owner, group)) =
        (disk.node_mut(path).ok_or_else(|| missing(path))?, ownership.split_once(':').unwrap());
    (node.owner, node.group) = (owner.into(), if group.is_empty() { owner } else { group }.into());
    node.mode = u32::from_str_radix(mode, 8).unwrap();
    Ok(())
}

impl Shell {
    pub fn new(host: &str, stdin: Vec<u8>) -> Self {
        Self { host: host.to_owned(), stdin, ..Self::default() }
    }

    pub(super) fn print(&mut self, text: impl AsRef<[u8]>) {
        self.stdout.extend_from_slice(text.as_ref());
    }

    pub fn call(&mut self, world: &mut World, call: &Call) -> Outcome {
        let arguments: Vec<&str> = call.arguments.iter().map(String::as_str).collect();
        let outcome = self.on_files(world, &call.name, &arguments);
        // The kubelet notices any change to a manifest, by whatever function.
        if world.hosts[&self.host].has_kubelet && matters(&call.name) {
            world.settle();
        }
        outcome
    }

    fn on_files(&mut self, world: &mut World, function: &str, arguments: &[&str]) -> Outcome {
        let host = world.host(&self.host);
        let disk = &mut host.disk;
        match (function, arguments) {
            ("sync_paths" | "relabel_files" | "verify_units" | "rebuild_system_trust" | "forget_failure", _) => {}
            ("run_command" | "run_secret_command" | "note_run" | "await_crash" | "check_pages", _) => {}
            ("prepare_hold" | "hold_requests" | "release_requests" | "cut_clients", _) => {}
            ("add_group", [name]) => _ = host.groups.insert((*name).into()),
            ("add_user", [name]) => drop((host.groups.insert((*name).into()), host.users.insert((*name).into()))),
            ("make_dir", [path, mode, ownership]) => {
                disk.make_dir(path);
                own(disk, path, mode, ownership)?;
            }
            ("ensure_dir", [path, mode]) if !disk.has(path) => {
                disk.put(path, Body::Dir, u32::from_str_radix(mode, 8).unwrap());
            }
            ("ensure_dir", _) => {}
            ("set_permissions", [path, mode, ownership]) => own(disk, path, mode, ownership)?,
            ("own", [mode, ownership, paths @ ..]) => {
                let owner = ownership.split(':').next().unwrap();
                if !host.users.contains(owner) {
                    return Err(format!("chown: invalid user: '{ownership}'"));
                }
                paths.iter().try_for_each(|path| own(disk, path, mode, ownership))?;
            }
            ("begin_staging" | "delete_files" | "delete_tree", paths) => {
                paths.iter().for_each(|path| disk.remove(path))
            }
            ("stage", [staged, path, _]) if !disk.has(parent(staged)) => return Err(format!("cannot write {path}")),
            ("stage", [path, _, text]) | ("write_run_file", [path, text]) => _ = disk.write(path, text),
            ("stage_bytes", [path, _, text]) => _ = disk.write(path, STANDARD.decode(text).unwrap()),
            ("leave_marks", paths) => paths.iter().for_each(|path| _ = disk.write(path, "")),
            ("check_sums", [sums]) => {
                let matches = |(sum, path)| disk.read(path).is_some_and(|bytes| sha256(&bytes) == sum);
                sums.lines().filter_map(|line| line.split_once("  ")).all(matches).then_some(()).ok_or("FAILED")?;
            }
            ("put_in_place", [staged, path]) => {
                disk.node(staged).ok_or_else(|| missing(staged))?;
                disk.rename(staged, path);
            }
            ("make_link", [_, path, target]) => _ = disk.put(path, Body::Link((*target).into()), 0o777),
            ("pin_file", [path, _]) if disk.has(path) => {}
            ("make_hard_link", [_, path, source]) | ("pin_file", [path, source]) => disk.hard_link(source, path),
            ("hand_over", [user, folders @ ..]) => {
                for path in folders.iter().flat_map(|folder| disk.tree(folder)).collect::<Vec<_>>() {
                    let node = disk.node_mut(&path).unwrap();
                    (node.owner, node.group) = ((*user).into(), (*user).into());
                }
            }
            ("free_bytes", [_]) => self.print(format!("{FREE_BYTES}\n")),
            ("list_names", [folder]) => {
                disk.list(folder).iter().for_each(|path| self.print([file_name(path), "\n"].concat()))
            }
            ("list_snapshots", [folder]) => {
                for path in disk
                    .list(folder)
                    .iter()
                    .filter(|path| [".db", ".undo", ".upgrade"].iter().any(|end| path.ends_with(end)))
                {
                    self.print(format!("{} ./{}\n", disk.read(path).unwrap().len(), file_name(path)));
                }
            }
            ("describe_backups", [folder, names @ ..]) => {
                for (name, bytes) in
                    names.iter().filter_map(|name| Some((name, disk.read(&format!("{folder}/{name}"))?)))
                {
                    let ending = hex::encode(&bytes[bytes.len().saturating_sub(32)..]);
                    self.print(format!("{name} {} 0x{ending} - - \n", bytes.len()));
                }
            }
            ("file_size", [path]) => self.print(disk.read(path).map(|file| file.len().to_string()).unwrap_or_default()),
            ("receive_copy", [path]) => disk.write(path, &self.stdin).mode = 0o600,
            ("accept_copy", [arriving, path, sum]) => {
                disk.read(arriving).filter(|bytes| sha256(bytes) == *sum).ok_or("the copy differs")?;
                disk.hard_link(arriving, path);
            }
            ("settle_copy", [arriving, path]) => disk.rename(arriving, path),
            ("read_chunks", [path, ..]) => self.print(disk.read(path).ok_or_else(|| missing(path))?),
            _ => return self.on_units(world, function, arguments),
        }
        Ok(())
    }

    pub(super) fn print_part(&mut self, disk: &Disk, path: &str, start: &str, length: &str) -> Outcome {
        let bytes = disk.read(path).ok_or_else(|| missing(path))?;
        self.stdout.extend(bytes.iter().skip(start.parse().unwrap()).take(length.parse().unwrap()));
        Ok(())
    }

    pub(super) fn show_intake(&mut self, world: &World, unit: &str) {
        if world.hosts[&self.host].process(unit).is_some() {
            let bytes = world.bytes_received(&Place::new(&self.host, unit));
            self.print(format!("write_bytes: {bytes}\n0 0 peer\n\t cubic bytes_received:{bytes}\n"));
        }
    }

    fn on_units(&mut self, world: &mut World, function: &str, arguments: &[&str]) -> Outcome {
        let name = self.host.clone();
        let host = world.host(&name);
        match (function, arguments) {
            ("start_unit", [unit]) => {
                host.daemon_reload();
                world.start(&name, unit)?
            }
            ("start_unit_once_with", [unit, file, text]) => {
                host.disk.write(file, text);
                let started = self.on_units(world, "start_unit", &[unit]);
                world.host(&name).disk.remove(file);
                started?
            }
            ("restart_timers", units) => units.iter().try_for_each(|unit| world.start(&name, unit))?,
            ("stop_unit" | "kill_unit" | "stop_job" | "stop_if_running", [unit, ..]) => world.stop(&name, unit),
            ("remove_container", [unit, id, _]) => {
                if host.process(unit).is_some_and(|process| process.launch.cgroup.contains(id)) {
                    world.stop(&name, unit);
                }
            }
            ("require_stopped", [unit]) if host.process(unit).is_some() => {
                return Err(format!("{unit} is running again"));
            }
            ("require_stopped", _) => {}
            ("enable_units", units) => units.iter().for_each(|unit| host.set_enabled(unit, true)),
            ("disable_unit", [file]) => host.set_enabled(file_name(file), false),
            ("reload_units", []) => host.daemon_reload(),
            ("show_unit", [unit]) => self.print(format!("SubState={}\nJob=\n", sub_state(&host.unit(unit).state))),
            ("show_log", [unit]) => self.print(&host.unit(unit).journal),
            ("show_intake", [unit, _]) => self.show_intake(world, unit),
            ("prove_backup_job", [_, _, _, proof, files @ ..]) => {
                let joined: Vec<u8> = files.iter().flat_map(|file| host.disk.read(file).unwrap().to_vec()).collect();
                host.disk.write(proof, format!("{}  -\n", sha256(&joined)));
            }
            ("hold_lock" | "hold_folders", [run_dir, ..]) if host.is_locked => {
                let holder = host.disk.text(&format!("{run_dir}/holder")).and_then(|text| text.lines().last());
                self.print(format!("taken {}\n", holder.unwrap_or_default()));
            }
            ("hold_lock", [run_dir, token, holder, ..]) => {
                host.disk.write(&format!("{run_dir}/holder"), format!("{token}\n{holder}\n"));
                host.is_locked = true;
                self.print("held\n");
            }
            ("hold_folders", _) => {
                host.is_locked = true;
                self.print("held\n");
            }
            ("require_record", [path, known @ ..]) => {
                let sum = host.disk.read(path).map_or("none".to_owned(), |record| sha256(&record));
                known.contains(&&*sum).then_some(()).ok_or_else(|| outdated("another run has changed its record"))?;
            }
            ("enter_lock" | "require_lock", [run_dir, token]) => {
                let holder = host.disk.text(&format!("{run_dir}/holder")).and_then(|text| text.lines().next());
                host.is_locked.then_some(()).ok_or_else(|| outdated("the lock has expired"))?;
                holder.filter(|holder| holder == token).ok_or_else(|| outdated("the lock has been taken anew"))?;
            }
            ("listen_on", sockets) => {
                for socket in sockets {
                    let port = socket.rsplit(':').next().unwrap().parse().unwrap();
                    if host.ports().any(|(_, open)| open == port) {
                        self.print(format!("Failed to open '{socket}': Address already in use\n"));
                        break;
                    }
                    host.listeners.insert(port);
                    self.print(format!("Listening on {socket} as 3.\n"));
                }
            }
            _ => return self.on_pods(world, function, arguments),
        }
        Ok(())
    }
}

pub(super) fn outdated(message: &str) -> String {
    format!("etcdform-outdated: {message}")
}

pub(super) fn sub_state(state: &State) -> &'static str {
    match state {
        State::Dead => "dead",
        State::Running(_) => "running",
        State::AutoRestart(_) => "auto-restart",
        State::Waiting => "waiting",
    }
}
