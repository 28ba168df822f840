//! The shell functions that work on etcd's programs, its data and its snapshots.

use std::io::Read;

use super::shell::{Outcome, Shell, missing, outdated};
use crate::harness::model::data::{Data, Flaw, Tail};
use crate::harness::model::disk::{Disk, file_name};
use crate::harness::model::process::{TOOLS, addresses, pull, require_version};
use crate::harness::model::{World, formats, sha256};

fn flag<'a>(flags: &[&'a str], name: &str) -> &'a str {
    flags.iter().find_map(|flag| flag.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
}

fn set_aside(disk: &mut Disk, data_dir: &str, stamp: impl std::fmt::Display) {
    disk.rename(&format!("{data_dir}/member"), &format!("{data_dir}/set-aside-{stamp}"));
}

fn find_set_aside(disk: &Disk, data_dir: &str, mark: &str) -> Option<String> {
    let is_marked = |path: &String| file_name(path).starts_with("set-aside-") && path.ends_with(&format!("-{mark}"));
    disk.tree(data_dir).into_iter().find(is_marked)
}

impl Shell {
    pub(super) fn on_data(&mut self, world: &mut World, function: &str, arguments: &[&str]) -> Outcome {
        let (serial, staging) = (world.serial(), self.staging.clone());
        let (disk, data_dir) = (&mut world.host(&self.host).disk, staging.trim_end_matches("/staging"));
        let staged = |name: &str| format!("{staging}/{name}");
        match (function, arguments) {
            ("begin_release", [releases]) => self.staging = format!("{releases}/.staging"),
            ("copy_programs", [etcd, tools @ ..]) => {
                for (file, name) in [(etcd, "etcd")].into_iter().chain(tools.iter().map(|tool| (tool, file_name(tool))))
                {
                    let bytes = disk.read(file).ok_or_else(|| missing(file))?;
                    disk.write(&staged(name), bytes).mode = 0o755;
                }
            }
            ("copy_from_image", [_, _, image, _]) => {
                let version = pull(image).map_err(|why| format!("the kubelet cannot run the image {image}:\n{why}"))?;
                for name in ["etcd"].into_iter().chain(TOOLS) {
                    disk.write(&staged(name), formats::program(version)).mode = 0o755;
                }
            }
            ("hash_programs", files) => {
                for file in files {
                    self.print(format!("{}  -\n", sha256(&disk.read(file).ok_or_else(|| missing(file))?)));
                }
            }
            ("read_program", [file]) => self.print(disk.read(file).ok_or_else(|| missing(file))?),
            ("unpack_programs", ["-xzf", ..]) => {
                let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&self.stdin[..]));
                for entry in archive.entries().unwrap() {
                    let (mut entry, mut bytes) = (entry.map_err(|error| error.to_string())?, Vec::new());
                    entry.read_to_end(&mut bytes).map_err(|error| error.to_string())?;
                    disk.write(&staged(&format!(".unpacked/{}", entry.path().unwrap().display())), bytes).mode = 0o755;
                }
            }
            ("take_program", [entry, name, _]) => disk.rename(&staged(&format!(".unpacked/{entry}")), &staged(name)),
            ("finish_release", [folder, version]) => {
                let found = disk.read(&staged("etcd")).and_then(|program| formats::version_of(&program));
                found
                    .filter(|found| found.to_string() == *version)
                    .ok_or(format!("the program is not etcd {version}"))?;
                disk.remove(&staged(".unpacked"));
                disk.rename(&staging, folder);
            }

            ("set_data_aside", [data_dir, ""]) => set_aside(disk, data_dir, serial),
            ("purge_data", [data_dir, ""]) => disk.remove(data_dir),
            ("require_no_log", [folder]) if disk.list(folder).is_empty() => {}
            ("require_no_log", [folder]) => return Err(outdated(&format!("{folder} holds a member's log"))),
            ("used_bytes", [member_dir, ..]) => {
                self.print(format!("{}\ttotal\n", disk.data(member_dir).map_or(0, Data::bytes)))
            }
            ("list_raft_snapshots" | "read_raft_snapshot", [_]) => {}
            ("read_database", [member_dir, start, length]) => {
                self.print_part(disk, &format!("{member_dir}/snap/db"), start, length)?;
            }
            ("read_log", [folder, _]) => {
                self.print(disk.read(disk.list(folder).last().ok_or_else(|| missing(folder))?).unwrap())
            }
            ("check_v2", _) => self.print("No custom content found in both v2store and WAL records.\n"),

            ("use_staging", [_, data_dir, ""]) => self.staging = format!("{data_dir}/staging"),
            ("clear_staging", []) => disk.remove(&staging),
            ("receive_snapshot", []) if !disk.has(data_dir) => return Err(missing(data_dir)),
            ("receive_snapshot", []) => _ = disk.write(&staged("snapshot.db"), &self.stdin),
            ("check_received", [sum]) => {
                let received = disk.read(&staged("snapshot.db")).filter(|bytes| sha256(bytes) == *sum);
                received.ok_or("the snapshot changed after it was verified")?;
            }
            ("check_digest", [digest]) => {
                let received = disk.read(&staged("snapshot.db")).filter(|bytes| hex::encode(bytes).ends_with(digest));
                received.ok_or("the snapshot changed after it was verified")?;
            }
            ("copy_for_trial", []) => disk.hard_link(&staged("data/member"), &staged("trial/member")),
            ("delete_trial", []) => disk.remove(&staged("trial")),
            ("unpack_snapshot", [tool, flags @ ..]) => self.restore(disk, tool, flags, serial)?,
            ("copy_own_data", []) => disk.hard_link(&format!("{data_dir}/member"), &staged("data/member")),
            ("amend_log", [folder, offset]) => {
                let data = disk.data_mut(folder.trim_end_matches("/wal")).ok_or_else(|| missing(folder))?;
                match formats::amended(data, offset.parse().unwrap(), &self.stdin) {
                    Some(reach) if reach == (data.replica.index, data.replica.index) => data.tail = Tail::Committed,
                    Some(_) => {}
                    None => data.flaw = Some(Flaw::BadPages),
                }
            }
            ("run_alone", [_, _, words @ ..]) => {
                let version = words.iter().find_map(|word| formats::version_of(&disk.read(word)?));
                let data = disk.data_mut(&format!("{}/member", flag(words, "--data-dir")));
                let (version, data) = version.zip(data).ok_or("etcd does not start on this data")?;
                require_version(&data.replica, version)?;
                if data.flaw == Some(Flaw::BadPages) {
                    return Err("etcd does not start on this data".into());
                }
                if words.contains(&"--force-new-cluster") {
                    data.force_new_cluster(serial);
                }
                data.is_voter().then_some(()).ok_or("etcd does not start on this data: it never gets a leader")?;
            }
            ("mark_staged", []) => _ = disk.write(&staged("ready"), ""),
            ("read_set_aside", [mark, length]) => {
                if let Some(data) = find_set_aside(disk, data_dir, mark).and_then(|old| disk.data(&old)) {
                    self.print(&formats::log(data)[..length.parse().unwrap()]);
                }
            }
            ("put_back_data", [mark, is_restored @ ..]) => {
                let (old, member) = (find_set_aside(disk, data_dir, mark), format!("{data_dir}/member"));
                if old.is_some() || !is_restored.is_empty() {
                    disk.rename(&member, &staging);
                }
                old.inspect(|old| disk.rename(old, &member));
            }
            ("swap_data", [_]) if !disk.has(&staged("ready")) => return Err("no new data is staged".into()),
            ("swap_data", [mark]) => {
                if disk.has(&staged("data/member")) {
                    let mark = if find_set_aside(disk, data_dir, mark).is_some() { "" } else { mark };
                    set_aside(disk, data_dir, format!("{serial}-{mark}"));
                    disk.rename(&staged("data/member"), &format!("{data_dir}/member"));
                }
            }

            ("lend_identity", [_, chain, _, cas, url, ..]) => {
                self.identity = [chain, cas, url].map(|text| (*text).into())
            }
            ("save_snapshot", [etcdctl, _, path, _]) => self.save_snapshot(world, etcdctl, path)?,
            ("upload_backup", [_, _, path]) => {
                let key = world.upload(&self.host, path).ok_or_else(|| missing(path))?;
                self.print(format!("s3://backups/{key}\n"));
            }
            _ => return self.observe(world, function, arguments),
        }
        // A process whose data was moved from under it does not last.
        if matches!(function, "set_data_aside" | "purge_data" | "swap_data" | "put_back_data") {
            world.settle();
        }
        Ok(())
    }

    fn restore(&self, disk: &mut Disk, tool: &str, flags: &[&str], birth: u64) -> Outcome {
        disk.read(tool).ok_or_else(|| missing(tool))?;
        let snapshot = disk.read(&format!("{}/snapshot.db", self.staging));
        let mut keyspace = snapshot.as_deref().and_then(formats::keyspace_in).ok_or("expected sha256 differs")?;
        if let Ok(bump) = flag(flags, "--bump-revision").parse::<i64>() {
            keyspace.revision += bump;
            keyspace.compacted = keyspace.revision;
        }
        let [name, members, token] =
            ["--name", "--initial-cluster", "--initial-cluster-token"].map(|name| flag(flags, name));
        let mut data = Data::bootstrap(name, members, token, birth).ok_or("couldn't find local name")?;
        data.replica.keyspace = keyspace;
        data.replica.downgrading_to = snapshot.as_deref().and_then(formats::downgrade_in);
        data.replica.version = data.replica.downgrading_to;
        disk.put_data(&format!("{}/member", flag(flags, "--data-dir")), data);
        Ok(())
    }

    fn save_snapshot(&self, world: &mut World, etcdctl: &str, path: &str) -> Outcome {
        let ([chain, cas, url], disk) = (&self.identity, &world.hosts[&self.host].disk);
        disk.read(etcdctl).ok_or_else(|| missing(etcdctl))?;
        let (_, port) = addresses(url).next().unwrap();
        let member = world.listener(&self.host, port, "ETCD_LISTEN_CLIENT_URLS");
        let answers = |place: &_| {
            let (process, scheme) = (world.process(place), url.split(':').next().unwrap());
            // Without CAs, etcdctl does not check the member.
            let cas = if cas.is_empty() { &process.cas } else { cas };
            let is_greeted = scheme == "http" || world.greet_client(place, cas, chain).is_ok();
            process.is_ready && process.speaks("ETCD_LISTEN_CLIENT_URLS", scheme) && is_greeted
        };
        let snapshot =
            formats::snapshot(&world.data(&member.filter(answers).ok_or("context deadline exceeded")?).replica);
        world.host(&self.host).disk.write(path, snapshot).mode = 0o600;
        Ok(())
    }
}
