//! A host that we are logged in to.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::connection::Forwarding;
use super::error::{Error, ErrorKind};
use super::pipes::{self, Tunnel};
use super::pool::Pool;
use super::settings::{Family, address, unbracketed};
use super::shell::{Output, Privilege, Process, Shell};
use super::transport;

const TUNNEL_DEADLINE: Duration = Duration::from_secs(5);
/// Prints one byte once it is connected. It then lets go of its own output, so that the target's closing is passed on.
const RELAY: &str = r#"exec 3<>"/dev/tcp/$0/$1" || exit 1; echo; cat <&3 & exec >/dev/null 2>&1; cat >&3; kill %1"#;

/// Clones share the connection, which ends with `close`, or when they and their processes and tunnels are gone.
#[derive(Clone)]
pub struct Link(Arc<Inner>);

struct Inner {
    /// `None` for the workstation itself.
    pool: Option<Pool>,
    privilege: Privilege,
    start_deadline: Duration,
    closed: AtomicBool,
    forwarding_forbidden: AtomicBool,
    /// Asking sudo again after it refused could lock the account.
    sudo_refusal: OnceLock<Error>,
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("closed", &self.is_closed()).finish_non_exhaustive()
    }
}

impl Link {
    pub(super) fn new(pool: Option<Pool>, privilege: Privilege, start_deadline: Duration) -> Self {
        let (closed, forwarding_forbidden, sudo_refusal) = Default::default();
        Self(Arc::new(Inner { pool, privilege, start_deadline, closed, forwarding_forbidden, sudo_refusal }))
    }

    /// Runs a POSIX shell script as root, with `input` on its stdin.
    pub async fn run(&self, script: &str, input: &[u8], deadline: Duration) -> Result<Output, Error> {
        self.run_bounded(script, input, (deadline, Duration::ZERO), u64::MAX).await
    }

    /// As `run`, but fails once the script has printed more than `most_bytes`. One that has begun gets `grace` beyond its
    /// deadline.
    pub async fn run_bounded(
        &self,
        script: &str,
        input: &[u8],
        (deadline, grace): (Duration, Duration),
        most_bytes: u64,
    ) -> Result<Output, Error> {
        let late = || Error::new(ErrorKind::TimedOut, format!("a command did not finish in {deadline:?}"));
        let shell = timeout(deadline, self.shell(&self.0.privilege)).await.map_err(|_| late())??;
        let mut stderr = shell.stderr.clone();
        let give_up = async {
            let patience = deadline.min(self.0.start_deadline);
            if timeout(patience, stderr.begun()).await.is_err() {
                return self.not_started(&self.0.privilege, patience, &stderr.so_far());
            }
            tokio::time::sleep(deadline.saturating_add(grace)).await;
            late().detail(stderr.so_far())
        };
        tokio::select! {
            biased;
            output = shell.run(script, input, most_bytes) => self.remember_sudo(output),
            error = give_up => Err(error),
        }
    }

    fn not_started(&self, privilege: &Privilege, waited: Duration, said: &str) -> Error {
        match self.is_suspect() {
            true => Error::new(ErrorKind::TimedOut, "the SSH connection has gone silent"),
            false => privilege.hang(waited, said),
        }
    }

    /// Starts a POSIX shell script as root.
    pub async fn spawn(&self, script: &str) -> Result<Process, Error> {
        self.remember_sudo(self.spawn_as(&self.0.privilege, script).await)
    }

    /// Connects to a TCP port from this host.
    pub async fn tunnel(&self, host: &str, port: u16) -> Result<Tunnel, Error> {
        self.tunnel_within(unbracketed(host), port, TUNNEL_DEADLINE).await
    }

    pub fn is_closed(&self) -> bool {
        self.0.closed.load(Relaxed) || self.0.pool.as_ref().is_some_and(Pool::is_closed)
    }

    pub async fn close(&self) {
        self.0.closed.store(true, Relaxed);
        if let Some(pool) = &self.0.pool {
            pool.close().await;
        }
    }

    /// True when it is closed, or has missed keepalives and probably soon will be.
    pub(super) fn is_suspect(&self) -> bool {
        self.is_closed() || self.0.pool.as_ref().is_some_and(|pool| pool.first.is_suspect())
    }

    pub(super) async fn tunnel_within(&self, host: &str, port: u16, deadline: Duration) -> Result<Tunnel, Error> {
        let refused =
            |why: &str| Error::new(ErrorKind::Refused, format!("cannot connect to {}: {why}", address(host, port)));
        let silent = || refused(&format!("no answer in {deadline:?}"));
        if self.is_closed() {
            return Err(Error::dropped());
        }
        let Some(pool) = &self.0.pool else {
            let connected = timeout(deadline, transport::tcp(host, port, Family::Any, None)).await;
            return connected.map_err(|_| silent())?.map_err(|error| refused(&error.to_string()));
        };
        let connected = async {
            if !self.0.forwarding_forbidden.load(Relaxed) {
                let Ok(forwarding) = timeout(deadline, pool.first.forward(host, port)).await else { return Ok(None) };
                match forwarding? {
                    Forwarding::Open(near) => {
                        return Ok(Some(Box::new(tokio::io::join(near.stdout, near.stdin)) as Tunnel));
                    }
                    Forwarding::NoConnection => return Err(refused("refused or unreachable")),
                    Forwarding::Forbidden => self.0.forwarding_forbidden.store(true, Relaxed),
                }
            }
            let host = shlex::try_quote(host).map_err(|_| refused("that is not a host name"))?;
            let script = format!("exec bash -c '{RELAY}' {host} {port}");
            let mut relay = self.spawn_as(&Privilege::AsLoggedIn, &script).await?;
            match timeout(deadline, relay.stdout.read_u8()).await {
                Ok(Ok(_)) => Ok(Some(Box::new(tokio::io::join(relay.stdout, relay.stdin)) as Tunnel)),
                Ok(Err(_)) => Err(match relay.exit.await? {
                    exit if exit.status == 127 => {
                        Error::unsupported("sshd forbids TCP forwarding, and there is no bash to relay with")
                            .hint("install bash, or set `AllowTcpForwarding local` in sshd_config")
                    }
                    exit => refused("refused or unreachable").detail(exit.stderr.lines().next().unwrap_or_default()),
                }),
                Err(_) => Ok(None),
            }
        };
        match connected.await? {
            Some(tunnel) => Ok(tunnel),
            // Silence says something about the target only if the link itself is alive.
            None => pool.first.ping().await.and(Err(silent())),
        }
    }

    async fn spawn_as(&self, privilege: &Privilege, script: &str) -> Result<Process, Error> {
        let shell = self.shell(privilege).await?;
        let stderr = shell.stderr.clone();
        let started = timeout(self.0.start_deadline, shell.spawn(script)).await;
        started.unwrap_or_else(|_| Err(self.not_started(privilege, self.0.start_deadline, &stderr.so_far())))
    }

    async fn shell(&self, privilege: &Privilege) -> Result<Shell, Error> {
        if let (Privilege::Sudo(_), Some(refusal)) = (privilege, self.0.sudo_refusal.get()) {
            return Err(refusal.clone());
        }
        let near = match &self.0.pool {
            _ if self.is_closed() => return Err(Error::dropped()),
            Some(pool) => pool.exec(&privilege.command()).await?,
            // Away from our terminal, as over SSH: sudo leaves it alone, and Ctrl-C cuts no script in half.
            None => pipes::start_local(tokio::process::Command::new("setsid").args([
                "-w",
                "/bin/sh",
                "-c",
                &privilege.command(),
            ]))
            .map_err(|error| Error::unsupported(format!("cannot run `setsid` on this machine: {error}")))?,
        };
        Ok(Shell::new(near, privilege.clone()))
    }

    fn remember_sudo<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        result.inspect_err(|error| {
            if error.kind == ErrorKind::Sudo {
                self.0.sudo_refusal.get_or_init(|| error.clone());
            }
        })
    }
}

pub(super) fn workstation_user_is_root() -> bool {
    std::fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}
