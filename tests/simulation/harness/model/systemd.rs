//! What systemd does with a unit that is started or stopped.

use super::disk::Disk;
use super::host::{Definition, Host, State, UNIT_DIR, words};
use super::process::{Container, Launch, PROGRAM_IN_IMAGE};
use super::{World, sha256};

impl World {
    /// `systemctl start`
    pub fn start(&mut self, host: &str, name: &str) -> Result<(), String> {
        self.start_unit(host, name)?;
        self.settle();
        Ok(())
    }

    /// `systemctl stop`
    pub fn stop(&mut self, host: &str, unit: &str) {
        self.host(host).unit(unit).state = State::Dead;
        self.settle();
    }

    /// Does not let the world settle, so at a boot every unit comes before the kubelet.
    pub(super) fn start_unit(&mut self, host_name: &str, name: &str) -> Result<(), String> {
        let host = self.host(host_name);
        let definition = host.unit(name).loaded.clone().ok_or_else(|| format!("Unit {name} not found."))?;
        if host.process(name).is_some() || !conditions_hold(&definition, &host.disk) {
            return Ok(());
        }
        let command = words(definition.last("ExecStart").unwrap_or(""));
        match command.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            _ if name.ends_with(".timer") => host.unit(name).state = State::Waiting,
            // These two belong to a static pod: one puts its manifest back, and the other is its guard.
            ["/bin/sh", "-c", script, _, from, to] if script.starts_with("mv ") => host.disk.rename(from, to),
            ["/bin/sh", _, "always", ..] => host.unit(name).state = State::Waiting,
            _ => {
                let pid = self.serial();
                let host = self.host(host_name);
                note_start(&mut host.disk, name, &definition, pid);
                let launch = launch_of(host, name, &definition, command, pid);
                self.run_etcd(host_name, name, pid, launch);
            }
        }
        Ok(())
    }
}

fn conditions_hold(definition: &Definition, disk: &Disk) -> bool {
    let exists = |path: &str| path == "/" || disk.has(path);
    definition.all("ConditionPathExists").into_iter().all(|condition| match condition.strip_prefix('!') {
        Some(path) => !exists(path),
        None => exists(condition),
    })
}

/// The unit's `ExecStartPre`, which writes down the digests of the files that it is given.
fn note_start(disk: &mut Disk, unit: &str, definition: &Definition, invocation: u64) {
    for command in definition.all("ExecStartPre").into_iter().map(words) {
        let [_, _, script, _, files @ ..] = &command[..] else { panic!("{UNIT_DIR}/{unit} runs {command:?}") };
        let digests = files.iter().filter_map(|file| Some(format!("{}  {file}\n", sha256(&disk.read(file)?))));
        let text = format!("{invocation:032x}\n{}", digests.collect::<String>());
        disk.write(script.rsplit('>').next().unwrap(), text);
    }
}

fn launch_of(
    host: &Host,
    unit: &str,
    definition: &Definition,
    command: Vec<String>,
    pid: u64,
) -> Result<Launch, String> {
    let environment = definition.environment(host)?;
    let (program, _) = command.first().and_then(|program| host.disk.resolve(program)).ok_or("Failed at step EXEC")?;
    let user = definition.last("User").unwrap_or("root").to_owned();
    let cgroup = format!("/system.slice/{unit}");
    let launch = Launch { program: program.clone(), command, environment, user, cgroup, container: None };
    match host.disk.text(program).and_then(|script| script.split_once("docker run ")) {
        Some((_, arguments)) => Ok(in_docker(launch, &words(arguments), pid)),
        None => Ok(launch),
    }
}

fn in_docker(script: Launch, arguments: &[String], pid: u64) -> Launch {
    let volumes = arguments.windows(2).filter(|pair| pair[0] == "-v").map(|pair| pair[1].split(':').next().unwrap());
    let container = Container {
        image: arguments.windows(2).find(|pair| pair[1] == PROGRAM_IN_IMAGE).unwrap()[0].clone(),
        volumes: volumes.map(str::to_owned).collect(),
        script_pid: Some(pid + 1_000_000),
    };
    Launch {
        program: PROGRAM_IN_IMAGE.into(),
        command: vec![PROGRAM_IN_IMAGE.into()],
        cgroup: format!("/system.slice/docker-{}.scope", sha256(&pid.to_be_bytes())),
        container: Some(container),
        ..script
    }
}
