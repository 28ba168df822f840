//! What another tool's unit would start, where its files say that beyond doubt.

use super::Unit;
use super::definition::{Service, inherited};
use super::unit_file;
use crate::env_file::Environment;
use crate::etcd::settings;
use crate::host::paths;
use crate::runtime::HostFiles;

pub struct Start {
    pub program: String,
    pub working_dir: String,
    /// Its variables and flags. A configuration file that they name has not been read.
    pub settings: Environment,
    /// The unit, its drop-ins and its env files.
    pub files: Vec<String>,
    /// It names optional env files, and none is there. Its settings may then be only etcd's defaults.
    pub lacks_env_files: bool,
}

/// `None` unless the unit runs etcd itself. A script could give it any settings.
pub fn read(unit: &Unit, hostname: &str, host: &dyn HostFiles) -> Option<Start> {
    let service = Service::read(&unit.name, host, unit.files.iter().map(String::as_str)).on_host(hostname);
    let is_elsewhere = ["RootDirectory", "RootImage"].iter().any(|key| !service.list(key).is_empty());
    let env_files: Vec<&str> = service.list("EnvironmentFile").into_iter().map(|(_, path)| path).collect();
    let is_missing = |path: &&str| !path.contains('*') && !host.has(path.trim_start_matches('-'));
    let mut lines =
        ["ExecStart", "Environment", "EnvironmentFile", "WorkingDirectory"].iter().flat_map(|key| service.list(key));
    if lines.any(|(_, line)| has_specifier(line))
        || env_files.iter().any(|path| !path.starts_with('-') && is_missing(path))
    {
        return None;
    }
    let variables = service.variables(host, inherited(host));
    let (_, words) = service.command(&variables).filter(|_| unit.is_lasting && !is_elsewhere)?;
    let command = etcd_command(words)?;
    let mut settings: Environment = variables.into_iter().map(|(name, (value, _))| (name, value)).collect();
    settings.extend(settings::from_command(&command));
    let working_dir = service.list("WorkingDirectory").pop().map_or("/", |(_, folder)| folder.trim_start_matches('-'));
    Some(Start {
        program: command.into_iter().next()?,
        working_dir: working_dir.starts_with('/').then(|| working_dir.to_owned())?,
        settings,
        files: unit
            .files
            .iter()
            .cloned()
            .chain(env_files.iter().map(|path| path.trim_start_matches('-').into()))
            .collect(),
        lacks_env_files: !env_files.is_empty() && env_files.iter().all(is_missing),
    })
}

/// One that only systemd can fill in, such as the machine's ID.
pub fn has_specifier(line: &str) -> bool {
    line.split('%').skip(1).any(|rest| rest.starts_with(|next: char| next.is_ascii_alphabetic()))
}

/// From etcd's program on, if all before it only passes the rest along. Red Hat's unit uses a shell for that.
fn etcd_command(mut words: Vec<String>) -> Option<Vec<String>> {
    const WRAPPERS: [&str; 7] = ["chrt", "env", "exec", "ionice", "nice", "numactl", "taskset"];
    let first = words.first_mut()?;
    *first = first.trim_start_matches(['-', '+', '!']).to_owned();
    if let [shell, option, script] = &words[..]
        && ["sh", "bash"].contains(&paths::file_name(shell))
        && option == "-c"
    {
        let script = script.replace("=$(nproc)", "=1");
        words = (!script.contains(['$', '`', ';', '&', '|', '<', '>', '*'])).then(|| unit_file::words(&script))?;
    }
    let command = words.split_off(words.iter().position(|word| paths::file_name(word) == "etcd")?);
    let mut before = words.iter().skip_while(|word| word.contains('='));
    let passes_on = before.next().is_none_or(|word| WRAPPERS.contains(&paths::file_name(word)));
    // `etcd gateway` and `etcd grpc-proxy` are no members.
    let is_member = command.get(1).is_none_or(|word| word.starts_with('-'));
    (passes_on && is_member && words.iter().all(|word| !word.contains("ETCD_"))).then_some(command)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_command_that_hides_no_setting_is_read() {
        for (line, expected) in [
            ("-/usr/bin/etcd --name a", Some("/usr/bin/etcd --name a")),
            ("/usr/bin/ionice -c2 -n0 /opt/etcd", Some("/opt/etcd")),
            (r#"/bin/bash -c "GOMAXPROCS=$(nproc) /usr/bin/etcd --name=\"a\"""#, Some("/usr/bin/etcd --name=a")),
            ("/bin/sh -c 'exec etcd --name a'", Some("etcd --name a")),
            ("/bin/sh -c '. /etc/more; exec etcd'", None),
            ("/bin/sh -c 'etcd --name $(hostname)'", None),
            ("/usr/bin/env ETCD_NAME=a etcd", None),
            ("/usr/bin/docker run --name etcd image", None),
            ("/usr/bin/etcd grpc-proxy start", None),
            ("/opt/start.sh", None),
            ("", None),
        ] {
            assert_eq!(
                etcd_command(unit_file::words(line)).map(|words| words.join(" ")).as_deref(),
                expected,
                "{line}"
            );
        }
    }
}
