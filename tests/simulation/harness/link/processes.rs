//! What `observe_processes` prints of each process, from what `/proc` would show.

use std::time::Duration;

use super::shell::Shell;
use crate::harness::model::disk::{file_name, parent};
use crate::harness::model::host::Host;
use crate::harness::model::host::{Definition, words};
use crate::harness::model::process::{Launch, Process, TOOLS};

const SSHD_PID: u64 = 7;

fn uid(user: &str) -> u32 {
    if user == "root" { 0 } else { 1000 }
}

impl Shell {
    pub(super) fn observe_processes(&mut self, host: &Host, databases: &[&str], now: i64, uptime: Duration) {
        if host.has_kubelet {
            self.section("kubelet", "");
        }
        if host.processes().next().is_none() {
            let starts_etcd = |unit: &String| {
                let command = Definition::read(&host.disk, unit).and_then(|file| Some(words(file.last("ExecStart")?)));
                command.is_some_and(|command| file_name(&command[0]) == "etcd")
            };
            let units: Vec<String> = host.enabled_units().into_iter().filter(starts_etcd).collect();
            self.section("starters", units.join("\n"));
        }
        for (unit, process) in host.processes() {
            let (launch, database) = (&process.launch, format!("{}/snap/db", process.member_dir));
            let holds_data = databases.contains(&&*database);
            let mut about = String::new();
            if holds_data {
                about += &format!("holds {database}\n");
            }
            about += &format!("cgroup 0::{}\n", launch.cgroup);
            let is_roots = !launch.cgroup.contains("/user@");
            if is_roots && launch.cgroup.contains("kubepods") {
                about += &container(host, process, holds_data, now, uptime);
            } else if is_roots && launch.cgroup.ends_with(".service") && !holds_data {
                let (main, main_user) = match file_name(&launch.cgroup) {
                    "ssh.service" => (SSHD_PID, "root"),
                    _ => (process.pid, launch.user.as_str()),
                };
                about += &format!("main {main}\nuid {}\nuid {}\n", uid(&launch.user), uid(main_user));
            } else if !holds_data {
                about += &format!("main none\nuid {}\n", uid(&launch.user));
            }
            self.describe(process.pid, &about, launch, &origin(host, process, &database));
            if process.main_pid() != process.pid {
                self.describe_script(unit, process);
            }
        }
    }

    /// The script that waits for `docker run`.
    fn describe_script(&mut self, unit: &str, process: &Process) {
        let pid = process.main_pid();
        let about = format!("cgroup 0::/system.slice/{unit}\nmain {pid}\nuid 0\nuid 0\n");
        let command = ["/bin/bash", "/usr/local/bin/etcd"].map(str::to_owned).into();
        let origin = "program /usr/bin/bash\nfolder /\nuser root\ndatabase \n";
        self.describe(pid, &about, &Launch { command, ..process.launch.clone() }, origin);
    }

    fn describe(&mut self, pid: u64, about: &str, launch: &Launch, origin: &str) {
        self.section(&format!("process {pid}"), format!("host-network\n{about}"));
        self.section(&format!("arguments {pid}"), launch.command.join("\x01") + "\x01");
        let variables = launch.environment.iter().flat_map(|(name, value)| [name, "=", value, "\x01"]);
        self.section(&format!("environment {pid}"), variables.collect::<String>());
        if !self.own_pids.contains(&pid) {
            self.section(&format!("origin {pid}"), origin);
        }
    }
}

fn container(host: &Host, process: &Process, holds_data: bool, now: i64, uptime: Duration) -> String {
    // Files have no times here. One that is still the same file is from before the boot.
    let is_same_ca = host.disk.inode(process.setting("ETCD_TRUSTED_CA_FILE")) == process.ca_inode;
    let ca_written = if is_same_ca { 0 } else { now + 1 };
    let mut text = format!("times {now} {} {} {ca_written}\n", uptime.as_secs(), process.since.as_millis() / 10);
    if holds_data {
        let folder = format!("/proc/{}/root{}", process.pid, parent(&process.launch.program));
        text.extend(host.disk.list(&folder).iter().map(|path| format!("program {path}\n")));
    }
    text
}

fn origin(host: &Host, process: &Process, database: &str) -> String {
    let Launch { program, user, container, .. } = &process.launch;
    let mut text = format!("program {program}\nfolder /\nuser {user}\ndatabase {database}\n");
    let is_beside = |tool: &&str| host.disk.has(&format!("/proc/{}/root{}/{tool}", process.pid, parent(program)));
    text.extend(TOOLS.into_iter().filter(is_beside).map(|tool| format!("beside {tool}\n")));
    if let Some(container) = container {
        text += "mount 8 7 0:50 / / rw - overlay overlay rw\n";
        text.extend(container.volumes.iter().map(|path| format!("mount 9 8 8:1 {path} {path} rw - ext4 /dev/a rw\n")));
    }
    text
}
