//! Connects to many hosts at once, sharing jump hosts, keys and questions between them.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use russh::keys::PublicKey;
use tokio::sync::{OnceCell, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

use super::connection::{self, Accept, Connection, HandshakeError};
use super::error::{Error, ErrorKind};
use super::keyring::Keyring;
use super::known_hosts::{self, KnownHosts};
use super::link::{self, Link};
use super::pipes::{self, Tunnel};
use super::pool::Pool;
use super::questions::{Prompter, Questions, UnknownKey};
use super::settings::{HostKeys, Route, Settings, UnknownPolicy};
use super::shell::{Privilege, Stderr};
use super::{locked, login, transport};
use crate::diagnostic::Place;
use crate::secret::Secret;
use crate::spec::{Retries, SshTarget};

const LOGINS_AT_ONCE: usize = 64;
const LOGINS_PER_JUMP_HOST: u32 = 32;
/// Below the ten that sshd's `MaxStartups` allows by default.
const LOGINS_PER_SERVER: u32 = 8;
const CONFIG_READS_AT_ONCE: usize = 16;
const MOST_JUMPS: usize = 8;
const KEY_EXCHANGE_DEADLINE: Duration = Duration::from_secs(30);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct Options {
    /// In place of the user's known_hosts files.
    pub known_hosts: Option<PathBuf>,
    pub accept_new_host_keys: bool,
    /// For hosts that the inventory gives none for.
    pub sudo_password: Option<Secret>,
    pub retries: Retries,
    pub fallbacks: Fallbacks,
    pub patience: Patience,
}

/// A command that must answer soon has less of it.
#[derive(Clone, Copy, Debug)]
pub struct Patience {
    /// For a whole login. Each of its steps has a deadline anyway.
    pub login: Option<Duration>,
    /// For the login's shell and sudo, before each script.
    pub start: Duration,
}

impl Default for Patience {
    fn default() -> Self {
        Self { login: None, start: Duration::from_secs(120) }
    }
}

/// What `ansible.cfg` says. The inventory and ssh_config both beat it.
#[derive(Clone, Debug, Default)]
pub struct Fallbacks {
    pub user: Option<String>,
    pub private_key: Option<PathBuf>,
    pub connect_timeout: Option<Duration>,
    /// Where it turns host key checks off. They stay on, and the error says so.
    pub skips_host_keys: Option<Place>,
}

pub struct Dialer(Arc<Shared>);

type Memo<T> = Mutex<HashMap<SshTarget, Arc<OnceCell<T>>>>;

struct Shared {
    options: Options,
    questions: Questions,
    keyring: Keyring,
    known_hosts: KnownHosts,
    /// The inventory's hosts and bastion. As in Ansible, the fallbacks are not for a `ProxyJump`'s hosts.
    listed: Mutex<HashSet<SshTarget>>,
    settings: Memo<Result<Arc<Settings>, Error>>,
    jump_hosts: Memo<Result<Link, Failure>>,
    /// For each server or gateway, the logins that may be under way there.
    gates: Mutex<HashMap<String, Arc<Semaphore>>>,
    logins: Semaphore,
    config_reads: Semaphore,
}

#[derive(Clone)]
struct Failure {
    error: Error,
    remedy: Remedy,
}

#[derive(Clone)]
enum Remedy {
    None,
    /// The server hung up before it introduced itself, as sshd does beyond `MaxStartups`.
    Retry,
    Trust(Box<(HostKeys, PublicKey)>),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, remedy: Remedy::None }
    }
}

impl Dialer {
    /// Without a `prompter`, whatever would need a question fails instead.
    pub fn new(options: Options, prompter: Option<Arc<dyn Prompter>>) -> Self {
        Self(Arc::new(Shared {
            options,
            questions: Questions::new(prompter),
            keyring: Keyring::default(),
            known_hosts: KnownHosts::default(),
            listed: Mutex::default(),
            settings: Memo::default(),
            jump_hosts: Memo::default(),
            gates: Mutex::default(),
            logins: Semaphore::new(LOGINS_AT_ONCE),
            config_reads: Semaphore::new(CONFIG_READS_AT_ONCE),
        }))
    }

    /// Gives one result for each target, in order. Call it again to reconnect.
    pub async fn connect_all(&self, targets: &[&SshTarget]) -> Vec<Result<Link, Error>> {
        let shared = &self.0;
        let bastions = targets.iter().filter_map(|target| target.bastion.as_deref());
        locked(&shared.listed).extend(targets.iter().copied().chain(bastions).cloned());
        shared.known_hosts.refresh();
        shared.forget_jump_hosts(|_| true);
        let mut results = join_all(targets.iter().map(|target| shared.link_in_time(target))).await;
        // The hosts behind a jump host show their keys only once its own is trusted.
        for _ in 0..=MOST_JUMPS {
            if !shared.ask_to_trust(&results).await {
                break;
            }
            shared.forget_jump_hosts(|failure| matches!(failure.remedy, Remedy::Trust(_)));
            let again = results.into_iter().zip(targets).map(async |(result, target)| match result {
                Err(Failure { remedy: Remedy::Trust(_), .. }) => shared.link_in_time(target).await,
                settled => settled,
            });
            results = join_all(again.collect::<Vec<_>>()).await;
        }
        results.into_iter().map(|result| result.map_err(|failure| failure.error)).collect()
    }
}

fn cell<T>(memo: &Memo<T>, target: &SshTarget) -> Arc<OnceCell<T>> {
    locked(memo).entry(target.clone()).or_default().clone()
}

impl Shared {
    /// Drops those that have died, and the failures that are worth another try.
    fn forget_jump_hosts(&self, try_again: impl Fn(&Failure) -> bool) {
        locked(&self.jump_hosts).retain(|_, cell| match cell.get() {
            Some(Ok(link)) => !link.is_suspect(),
            Some(Err(failure)) => !try_again(failure),
            None => true,
        });
    }

    /// True if there were unknown keys and they are now trusted.
    async fn ask_to_trust(&self, results: &[Result<Link, Failure>]) -> bool {
        let (mut keys, mut shown) = (Vec::new(), Vec::new());
        for result in results {
            if let Err(Failure { remedy: Remedy::Trust(unknown), .. }) = result {
                let description = known_hosts::describe(&unknown.0, &unknown.1);
                if !shown.contains(&description) {
                    shown.push(description);
                }
                keys.push(unknown);
            }
        }
        let trusted = !shown.is_empty() && self.questions.trust(shown).await;
        if trusted {
            keys.iter().for_each(|unknown| self.known_hosts.trust(&unknown.0, &unknown.1));
        }
        trusted
    }

    async fn link_in_time(self: &Arc<Self>, target: &SshTarget) -> Result<Link, Failure> {
        let Some(patience) = self.options.patience.login else { return self.link(target, 0).await };
        let late = |_| Error::new(ErrorKind::TimedOut, format!("the login did not finish in {patience:.1?}"));
        timeout(patience, self.link(target, 0)).await.map_err(late)?
    }

    /// `jumps` counts the hosts that are being reached through this one.
    fn link<'a>(self: &'a Arc<Self>, target: &'a SshTarget, jumps: usize) -> BoxFuture<'a, Result<Link, Failure>> {
        async move {
            let privilege = |is_root: bool| match is_root || target.sudo == Some(false) {
                true => Privilege::AsLoggedIn,
                false => Privilege::Sudo(target.sudo_password.clone().or_else(|| self.options.sudo_password.clone())),
            };
            if target.local {
                return Ok(Link::new(None, privilege(link::workstation_user_is_root()), self.options.patience.start));
            }
            let settings = self.settings(target).await?;
            if jumps == 0 {
                self.check_route(&settings).await?;
            }
            let first = self.connect(&settings, jumps).await?;
            let privilege = privilege(settings.user == "root");
            // Weak, because a jump host's link is kept in `self`.
            let dialer = Arc::downgrade(self);
            let keeper = (jumps == 0).then(|| self.clone());
            let redial = move || {
                let (dialer, settings) = (keeper.clone().or_else(|| dialer.upgrade()), settings.clone());
                async move {
                    dialer.ok_or_else(Error::dropped)?.connect(&settings, jumps).await.map_err(|failure| failure.error)
                }
                .boxed()
            };
            Ok(Link::new(Some(Pool::new(first, Box::new(redial))), privilege, self.options.patience.start))
        }
        .boxed()
    }

    async fn settings(&self, target: &SshTarget) -> Result<Arc<Settings>, Error> {
        let resolve = || async {
            let _turn = self.config_reads.acquire().await;
            let is_listed = locked(&self.listed).contains(target);
            let fallbacks = if is_listed { self.options.fallbacks.clone() } else { Fallbacks::default() };
            Settings::resolve(target, &Options { fallbacks, ..self.options.clone() }).await.map(Arc::new)
        };
        cell(&self.settings, target).get_or_init(resolve).await.clone()
    }

    /// A jump host that is reached through itself would wait for its own connection.
    async fn check_route(&self, settings: &Arc<Settings>) -> Result<(), Error> {
        let mut hop = settings.clone();
        for _ in 0..=MOST_JUMPS {
            let Route::Jump(next) = &hop.route else { return Ok(()) };
            if next.local {
                return Ok(());
            }
            hop = self.settings(next).await.map_err(|error| through(next, error))?;
        }
        Err(Error::unsupported(format!("the way to this host loops, or has more than {MOST_JUMPS} jump hosts"))
            .hint(format!("set `ProxyJump none` for {} in ssh_config", hop.hostname)))
    }

    async fn connect(self: &Arc<Self>, settings: &Settings, jumps: usize) -> Result<Arc<Connection>, Failure> {
        let (jump_host, gate, width) = match &settings.route {
            Route::Direct { .. } => (None, settings.address(), LOGINS_PER_SERVER),
            Route::Command { template, .. } => (None, template.clone(), LOGINS_PER_SERVER),
            Route::Jump(target) => {
                let link = cell(&self.jump_hosts, target).get_or_init(|| self.link(target, jumps + 1)).await.clone();
                let link = link.map_err(|failure| Failure { error: through(target, failure.error), ..failure })?;
                (Some(link), format!("{jumps} through {target:?}"), LOGINS_PER_JUMP_HOST)
            }
        };
        let gate = locked(&self.gates).entry(gate).or_insert_with(|| Semaphore::new(width as usize).into()).clone();
        let Retries { count, delay: longest_delay } = self.options.retries;
        let (mut retries, mut delay) = (0, FIRST_RETRY_DELAY);
        loop {
            // A retry goes alone, so our own logins cannot crowd it out again.
            let gate_turn = gate.acquire_many(if retries == 0 { 1 } else { width }).await;
            // Jump hosts take no turn, because the hosts that wait for them may hold every one.
            let turn = if jumps == 0 { Some(self.logins.acquire().await) } else { None };
            match self.attempt(settings, jump_host.as_ref()).await {
                Err(Failure { remedy: Remedy::Retry, .. }) if retries < count => drop((gate_turn, turn)),
                result => return result,
            }
            tracing::debug!("{} hung up before the handshake; trying again", settings.address());
            tokio::time::sleep(delay.min(longest_delay)).await;
            (retries, delay) = (retries + 1, delay.saturating_mul(2));
        }
    }

    async fn attempt(
        self: &Arc<Self>,
        settings: &Settings,
        jump_host: Option<&Link>,
    ) -> Result<Arc<Connection>, Failure> {
        let record = self.known_hosts.record(&settings.host_keys)?;
        let accept = (settings.host_keys.unknown == UnknownPolicy::Accept).then(|| {
            let (dialer, host) = (Arc::downgrade(self), settings.host_keys.clone());
            Box::new(move |key: &PublicKey| {
                dialer.upgrade().inspect(|dialer| dialer.known_hosts.trust(&host, key));
            }) as Accept
        });
        let mut greeting_deadline = Instant::now() + settings.connect_timeout;
        let (stream, proxy) = open(settings, jump_host).await?;
        if jump_host.is_some() {
            // A relay may first have waited for a session.
            greeting_deadline = Instant::now() + settings.connect_timeout;
        }
        let (watch, stream) = transport::watch(stream);
        let mut handshake = Box::pin(connection::handshake(stream, record, accept));
        let shaken = match timeout_at(greeting_deadline, &mut handshake).await {
            Err(_) if watch.greeted() => timeout(KEY_EXCHANGE_DEADLINE, handshake).await,
            shaken => shaken,
        };
        let mut handle = match shaken {
            Ok(Ok(handle)) => handle,
            Ok(Err(HandshakeError::UnknownKey(key))) if proxy.is_some() && self.has_learned(settings, &key) => {
                let error = unreachable(settings, "its key became known only during the handshake");
                return Err(Failure { error, remedy: Remedy::Retry });
            }
            Ok(Err(error)) => return Err(explain(error, settings, &self.options, watch.greeted(), proxy).await),
            Err(_) => {
                let error = unreachable(settings, "no SSH server answered in time");
                return Err(error.detail(proxy.map(|proxy| proxy.so_far()).unwrap_or_default()).into());
            }
        };
        login::log_in(&mut handle, settings, &self.keyring, &self.questions).await?;
        tracing::debug!("logged in to {} as {}", settings.address(), settings.user);
        Ok(Connection::new(handle, watch))
    }

    /// A `ProxyCommand`, such as SSSD's, may write the host's key to known_hosts as it connects.
    fn has_learned(&self, settings: &Settings, key: &PublicKey) -> bool {
        self.known_hosts.refresh();
        let verdict = self.known_hosts.record(&settings.host_keys).map(|record| record.judge(&key.clone().into()));
        matches!(verdict, Ok(known_hosts::Verdict::Trusted))
    }
}

fn through(jump_host: &SshTarget, mut error: Error) -> Error {
    error.diagnostic.message = format!("jump host {}: {}", jump_host.host, error.diagnostic.message);
    error
}

fn unreachable(settings: &Settings, why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unreachable, format!("cannot connect to {}: {why}", settings.address()))
        .hint("check that the host is up, and its ansible_host and ansible_port")
}

/// Also gives what a proxy command says.
async fn open(settings: &Settings, jump_host: Option<&Link>) -> Result<(Tunnel, Option<Stderr>), Error> {
    let Settings { hostname, port, connect_timeout, .. } = settings;
    let stream = match (&settings.route, jump_host) {
        (Route::Command { command, .. }, _) => {
            let mut shell = tokio::process::Command::new("/bin/sh");
            let near = pipes::start_local(shell.args(["-c", &format!("exec {command}")]).kill_on_drop(true))
                .map_err(|error| unreachable(settings, format!("cannot run the ProxyCommand: {error}")))?;
            return Ok((Box::new(tokio::io::join(near.stdout, near.stdin)), Some(Stderr::collect(near.stderr))));
        }
        (Route::Direct { family, source }, _) => {
            timeout(*connect_timeout, transport::tcp(hostname, *port, *family, *source))
                .await
                .map_err(|_| unreachable(settings, format!("no answer in {connect_timeout:?}")))?
                .map_err(|error| unreachable(settings, error))?
        }
        (Route::Jump(target), link) => {
            let tunnel = link.ok_or_else(Error::dropped)?.tunnel_within(hostname, *port, *connect_timeout).await;
            tunnel.map_err(|error| match error.kind {
                ErrorKind::Refused => through(target, Error { kind: ErrorKind::Unreachable, ..error }),
                _ => through(target, error),
            })?
        }
    };
    Ok((stream, None))
}

fn unknown_key(shown: &UnknownKey, fallbacks: &Fallbacks) -> Error {
    let error = Error::new(ErrorKind::HostKey, format!("the host key of {} is not known", shown.host))
        .detail(format!("it shows {} {}", shown.algorithm, shown.fingerprint));
    let hint = "check the fingerprint and add the key to known_hosts, or pass --accept-new-host-keys";
    match &fallbacks.skips_host_keys {
        None => error.hint(hint),
        Some(place) => error
            .detail(format!("{place} turns this check off for Ansible only"))
            .hint(format!("{hint}; `ansible_host_key_checking: false` in the inventory does that for every run")),
    }
}

async fn explain(
    error: HandshakeError,
    settings: &Settings,
    options: &Options,
    greeted: bool,
    proxy: Option<Stderr>,
) -> Failure {
    match (error, proxy) {
        (HandshakeError::RejectedKey(error), _) => error.into(),
        (HandshakeError::UnknownKey(key), _) => {
            let error = unknown_key(&known_hosts::describe(&settings.host_keys, &key), &options.fallbacks);
            match settings.host_keys.unknown {
                UnknownPolicy::Ask => {
                    Failure { error, remedy: Remedy::Trust(Box::new((settings.host_keys.clone(), *key))) }
                }
                _ => error.into(),
            }
        }
        // russh turns these down before it asks us.
        (HandshakeError::Protocol(russh::Error::UnknownKey), _) => {
            Error::new(ErrorKind::HostKey, format!("{} shows a user's certificate as its own", settings.address()))
                .hint("sign the host's key again, with `ssh-keygen -h`")
                .into()
        }
        (HandshakeError::Protocol(russh::Error::NoCommonAlgo { theirs, .. }), _) => {
            Error::unsupported(format!("{} offers only SSH algorithms that are not supported", settings.address()))
                .detail(theirs.join(", "))
                .into()
        }
        (HandshakeError::Protocol(error), _) if greeted => {
            unreachable(settings, format!("the SSH handshake failed: {error}")).into()
        }
        (HandshakeError::Protocol(_), Some(proxy)) => {
            let said = timeout(Duration::from_secs(1), proxy.clone().whole()).await.unwrap_or_else(|_| proxy.so_far());
            // These are the words of an `ssh -W` that its gateway turned away.
            let crowded = ["exchange_identification", "banner exchange", "Connection reset"];
            let remedy = if crowded.iter().any(|words| said.contains(words)) { Remedy::Retry } else { Remedy::None };
            let error =
                unreachable(settings, "the ProxyCommand ended").detail(said).hint("try the ProxyCommand by hand");
            Failure { error, remedy }
        }
        (HandshakeError::Protocol(_), None) => Failure {
            error: unreachable(settings, "it hung up without an SSH greeting")
                .hint("check that this is an SSH port, and the server's MaxStartups and PerSourcePenalties"),
            remedy: Remedy::Retry,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_key_says_why_ansible_did_not_mind_it() {
        let shown = UnknownKey { host: "cp1".into(), algorithm: "ssh-ed25519".into(), fingerprint: "SHA256:x".into() };
        let skips_host_keys = Some(Place { file: "ansible.cfg".into(), line: Some(9) });
        let error = unknown_key(&shown, &Fallbacks { skips_host_keys, ..Fallbacks::default() }).to_string();
        for words in ["ansible.cfg:9", "--accept-new-host-keys", "ansible_host_key_checking: false"] {
            assert!(error.contains(words), "{error}");
        }
    }
}
