//! Works out what ssh_config says about a host: by asking `ssh -G`, or by reading it where `ssh` is not installed.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use super::arguments::{Arguments, Setting, setting};
use super::error::Error;
use super::pattern;

/// `Match exec` runs the user's commands, which may hang.
const SSH_DEADLINE: Duration = Duration::from_secs(30);
const DEEPEST_INCLUDE: usize = 16;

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
        Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => read(host, arguments),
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

fn read(host: &str, arguments: Arguments) -> Result<Vec<Setting>, Error> {
    let mut reader = Reader { host, settings: arguments.settings };
    let (user, system) = (expand_home("~/.ssh"), Path::new("/etc/ssh"));
    match arguments.config_file.as_deref() {
        Some("none") => {}
        Some(file) => reader.file(&expand_home(file), &user, 0)?,
        None => {
            for (folder, name) in [(user.as_path(), "config"), (system, "ssh_config")] {
                if folder.join(name).exists() {
                    reader.file(&folder.join(name), folder, 0)?;
                }
            }
        }
    }
    Ok(reader.settings)
}

struct Reader<'a> {
    host: &'a str,
    settings: Vec<Setting>,
}

impl Reader<'_> {
    fn file(&mut self, path: &Path, include_root: &Path, depth: usize) -> Result<(), Error> {
        let bytes = std::fs::read(path)
            .map_err(|error| Error::unsupported(format!("cannot read {}: {error}", path.display())))?;
        let mut applies = true;
        for (number, line) in (1..).zip(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines()) {
            let Some((keyword, value)) = setting(line) else { continue };
            let bad = |why: &str| Error::unsupported(format!("{}:{number}: {why}", path.display()));
            let words = || shlex::split(&value).ok_or_else(|| bad("a quote is not closed"));
            match keyword.as_str() {
                "host" => applies = pattern::list_matches(words()?.iter().map(String::as_str), self.host),
                "match" if ["all", "final all"].contains(&value.to_ascii_lowercase().as_str()) => applies = true,
                "match" => return Err(bad("`Match` needs the ssh command").hint("install the OpenSSH client")),
                _ if !applies => {}
                "include" if depth >= DEEPEST_INCLUDE => return Err(bad("`Include` nests too deeply")),
                "include" => {
                    for file in words()?.iter().flat_map(|word| glob(&include_root.join(expand_home(word)))) {
                        self.file(&file, include_root, depth + 1)?;
                    }
                }
                _ => self.settings.push((keyword, value)),
            }
        }
        Ok(())
    }
}

fn glob(pattern: &Path) -> Vec<PathBuf> {
    let mut paths = vec![PathBuf::new()];
    for part in pattern {
        let wanted = part.to_string_lossy();
        if !wanted.contains(['*', '?']) {
            paths.iter_mut().for_each(|path| path.push(part));
            continue;
        }
        let entries = paths.iter().filter_map(|folder| folder.read_dir().ok()).flatten().flatten();
        let fits = |name: &str| pattern::matches(&wanted, name) && name.starts_with('.') == wanted.starts_with('.');
        paths = entries.filter(|entry| fits(&entry.file_name().to_string_lossy())).map(|entry| entry.path()).collect();
        paths.sort();
    }
    paths.retain(|path| path.is_file());
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_config(folder: &Path, text: &str, host: &str) -> Result<Vec<String>, Error> {
        let file = folder.join("config");
        std::fs::write(&file, text.replace("DIR", folder.to_str().unwrap())).unwrap();
        let words = ["-F", file.to_str().unwrap(), "-p", "1"].map(String::from);
        let settings = read(host, Arguments::parse(&words)?)?;
        Ok(settings.iter().map(|(keyword, value)| format!("{keyword}={value}")).collect())
    }

    #[test]
    fn without_ssh_host_blocks_and_includes_are_still_read() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("b.conf"), "Host cp*\n User second\n").unwrap();
        std::fs::write(folder.path().join("a.conf"), "Host cp1\n User first\nHost other\n").unwrap();
        let text = "\u{feff}# note\r\nInclude DIR/*.conf\r\nPort = 2\r\nHost * !cp1\r\n Port 3\r\nMatch all\r\n\tHostName \"x\"";
        let settings = read_config(folder.path(), text, "cp1").unwrap();
        assert_eq!(settings, ["port=1", "user=first", "user=second", "port=2", "hostname=x"]);
    }

    #[test]
    fn without_ssh_what_cannot_be_read_is_refused_with_its_line() {
        let folder = tempfile::tempdir().unwrap();
        for (text, said) in [("\nMatch exec true", "config:2: `Match` needs"), ("Include DIR/config", "too deeply")] {
            assert!(read_config(folder.path(), text, "cp1").unwrap_err().to_string().contains(said), "{text}");
        }
    }

    #[test]
    fn fuzzed_configurations() {
        let folder = tempfile::tempdir().unwrap();
        let sample = "Host c?1 * !cp2\n Port = 2\nMatch all\n\tHostName \"x y\" # note\nProxyCommand nc %h 22";
        crate::fuzz::text(&[sample], |text| read_config(folder.path(), text, "cp1").is_ok());
    }
}
