//! Asks `ssh -G` what ssh_config says about a host.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use super::arguments::{Arguments, Setting};
use super::error::Error;

/// `Match exec` runs the user's commands, which may hang.
const SSH_DEADLINE: Duration = Duration::from_secs(30);

pub async fn settings_for(host: &str, words: &[String]) -> Result<Vec<Setting>, Error> {
    let arguments = Arguments::parse(words)?;
    let mut ssh = tokio::process::Command::new("ssh");
    ssh.arg("-G").args(words).args(["--", host]).stdin(Stdio::null()).kill_on_drop(true);
    match tokio::time::timeout(SSH_DEADLINE, ssh.output()).await {
        Ok(Ok(output)) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout)
            .lines()
            .filter_map(|line| line.split_once(' '))
            .map(|(keyword, value)| (keyword.to_ascii_lowercase(), value.to_owned()))
            .collect()),
        Ok(Ok(output)) => Err(Error::unsupported("ssh rejects the settings for this host")
            .detail(String::from_utf8_lossy(&output.stderr))
            .hint("check ansible_ssh_common_args and your ssh_config")),
        Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => without_ssh(arguments),
        Ok(Err(error)) => Err(Error::unsupported(format!("cannot run `ssh -G`: {error}"))),
        Err(_) => Err(Error::unsupported(format!("`ssh -G` gave no answer in {SSH_DEADLINE:?}"))
            .hint("check the `Match exec` commands in your ssh_config")),
    }
}

/// Puts the home folder in place of a leading `~`.
pub fn expand_home(path: &str) -> PathBuf {
    match (Path::new(path).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

/// Ignoring an ssh_config could lead to another host than the one that is meant, and only `ssh` reads one rightly.
fn without_ssh(arguments: Arguments) -> Result<Vec<Setting>, Error> {
    let config = match arguments.config_file.as_deref() {
        Some("none") => None,
        Some(file) => Some(expand_home(file)),
        None => ["~/.ssh/config", "/etc/ssh/ssh_config"].map(expand_home).into_iter().find(|file| file.exists()),
    };
    let Some(file) = config else { return Ok(arguments.settings) };
    Err(Error::unsupported(format!("{} cannot be read, since the ssh command is not installed", file.display()))
        .hint("install the OpenSSH client, or add `-F none` to ansible_ssh_common_args to do without that file"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_ssh_the_arguments_count_and_a_configuration_is_refused_by_name() {
        let read = |file: &str| without_ssh(Arguments::parse(&["-F", file, "-p1"].map(String::from)).unwrap());
        assert_eq!(read("none").unwrap(), [("port".to_owned(), "1".to_owned())]);
        assert!(read("site.conf").unwrap_err().to_string().starts_with("site.conf cannot be read"));
    }
}
