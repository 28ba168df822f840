//! Drives the SSH layer directly, for what a whole command would show only slowly or not at all.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use etcdform::secret::Secret;
use etcdform::spec::{Retries, SshTarget};
use etcdform::ssh::{Dialer, Error, ErrorKind, Link, Options, Prompter, UnknownKey};

use crate::lab::{Host, Lab, Outcome};

pub const DEADLINE: Duration = Duration::from_secs(90);

/// `ops` with the lab's key, shut off from this machine's own ssh_config and agent.
/// `options` are ssh_config settings, and win over those.
pub fn target(lab: &Lab, host: u8, options: &[&str]) -> SshTarget {
    let known_hosts = format!("UserKnownHostsFile={}", lab.known_hosts().display());
    let options = [options, &[&known_hosts, "IdentityAgent=none", "IdentityFile=none"]].concat();
    SshTarget {
        host: lab.host(host).ip.to_string(),
        user: Some("ops".into()),
        private_key: Some(lab.ssh_key()),
        args: options.iter().map(|option| format!("-o{option}")).chain(["-F/dev/null".into()]).collect(),
        ..SshTarget::default()
    }
}

pub fn options() -> Options {
    let retries = Retries { count: 4, delay: Duration::from_secs(1) };
    Options {
        known_hosts: None,
        accept_new_host_keys: false,
        sudo_password: None,
        retries,
        fallbacks: Default::default(),
        patience: Default::default(),
    }
}

pub async fn dial(dialer: &Dialer, target: &SshTarget) -> Result<Link, Error> {
    dialer.connect_all(&[target]).await.remove(0)
}

pub async fn connect(target: &SshTarget) -> Result<Link, Error> {
    dial(&Dialer::new(options(), None), target).await
}

/// The output of a script that must succeed silently.
pub async fn sh(link: &Link, script: &str) -> String {
    let output = link.run(script, b"", DEADLINE).await.unwrap_or_else(|error| panic!("{error}"));
    assert_eq!((output.status, output.stderr.as_str()), (0, ""), "{script}");
    String::from_utf8(output.stdout).unwrap()
}

pub async fn assert_root(link: Result<Link, Error>) {
    assert_eq!(sh(&link.unwrap_or_else(|error| panic!("{error}")), "id -u").await, "0\n");
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T, Error>, kind: ErrorKind, says: &str) {
    let Err(error) = result else { panic!("expected {kind:?}: {says}") };
    assert!(error.kind == kind && error.to_string().contains(says), "expected {kind:?}: {says}\n{error:#?}");
}

/// Replaces the settings from the last call, and empties sshd's log.
pub fn configure_sshd(host: &Host, settings: &str) {
    host.write("/etc/ssh/sshd_config.d/00-test.conf", format!("{settings}\nLogLevel VERBOSE\n"));
    host.write("/etc/default/ssh", "SSHD_OPTS='-E /var/log/sshd'\n");
    host.sh("rm -f /var/log/sshd; systemctl reset-failed ssh; systemctl restart ssh");
}

/// How often sshd has logged this since `configure_sshd`.
pub fn logged(host: &Host, text: &str) -> usize {
    host.read("/var/log/sshd").matches(text).count()
}

/// Runs `ssh-keygen` in the workstation's home folder.
pub fn keygen(lab: &Lab, arguments: &str) {
    let arguments = shlex::split(arguments).unwrap();
    Outcome::of(Command::new("ssh-keygen").arg("-q").args(arguments).current_dir(lab.home())).succeeds();
}

pub fn new_key(lab: &Lab, name: &str, arguments: &str) -> PathBuf {
    keygen(lab, &format!("-t ed25519 -N '' -f {name} {arguments}"));
    lab.home().join(name)
}

pub fn public(key: &Path) -> String {
    std::fs::read_to_string(key.with_extension("pub")).unwrap()
}

/// Makes these the only keys that log in as `ops`.
pub fn authorize(host: &Host, keys: &[&Path]) {
    host.write("/home/ops/.ssh/authorized_keys", keys.iter().map(|key| public(key)).collect::<String>());
}

/// A person at the terminal, who always gives the same answer.
pub struct Person {
    answer: &'static str,
    asked: Mutex<Vec<String>>,
}

impl Person {
    pub fn answering(answer: &'static str) -> (Arc<Self>, Dialer) {
        let person = Arc::new(Self { answer, asked: Mutex::default() });
        (person.clone(), Dialer::new(options(), Some(person)))
    }

    pub fn questions(&self) -> Vec<String> {
        self.asked.lock().unwrap().clone()
    }
}

impl Prompter for Person {
    fn trust(&self, keys: &[UnknownKey]) -> bool {
        self.asked.lock().unwrap().push(keys.iter().map(|key| key.host.as_str()).collect::<Vec<_>>().join(" "));
        self.answer == "yes"
    }

    fn secret(&self, question: &str) -> Option<Secret> {
        self.asked.lock().unwrap().push(question.into());
        Some(Secret::new(self.answer))
    }
}
