//! One writer at a time.
//!
//! The lock is a `flock` held by a shell that ends when its heartbeat does, so a killed run leaves none behind.
//! Each command under it also holds a second, shared lock, and the next holder waits for those to end, which
//! their watchdogs see to.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::{Cause, Failure};
use crate::diagnostic::Diagnostic;
use crate::host::paths::RUN_DIR;
use crate::host::shell::LOCK;
use crate::observe::{Fleet, FleetError};
use crate::script::{Script, call};
use crate::transport::Process;

const HEARTBEAT: Duration = Duration::from_secs(2);
const EXPIRY_SECONDS: u64 = 15;
const BUSY_SECONDS: u64 = 180;

/// What is locked on one host.
pub struct Place {
    pub data_dirs: Vec<String>,
    /// Only those folders are locked, for a run that must not leave the first of etcdform's files there.
    pub leaves_no_file: bool,
}

pub struct Lock {
    token: String,
    hosts: BTreeMap<String, Place>,
    /// The first host on which the lock ended unasked.
    lost: watch::Sender<Option<String>>,
    release: watch::Sender<bool>,
    keepers: JoinSet<()>,
}

impl Lock {
    /// Locks the first host by name, which decides between two runs, and then the others at once.
    /// `token` is as `hold_lock` describes it, and `holder` says who runs what.
    pub async fn acquire(
        fleet: &Fleet,
        hosts: BTreeMap<String, Place>,
        token: &str,
        holder: &str,
    ) -> Result<Self, Failure> {
        let mut lock = Self {
            token: token.to_owned(),
            hosts,
            lost: watch::Sender::new(None),
            release: watch::Sender::new(false),
            keepers: JoinSet::new(),
        };
        let hosts: Vec<String> = lock.hosts.keys().cloned().collect();
        let (first, others) = hosts.split_at(hosts.len().min(1));
        for hosts in [first, others] {
            if let Err(failure) = lock.take_all(fleet, hosts, holder).await {
                lock.release().await;
                return Err(failure);
            }
        }
        Ok(lock)
    }

    async fn take_all(&mut self, fleet: &Fleet, hosts: &[String], holder: &str) -> Result<(), Failure> {
        let places = self.hosts.iter().filter(|(host, _)| hosts.contains(host));
        let attempt = async |(host, place): (&String, &Place)| {
            (host.clone(), take(fleet, host, place, &self.token, holder).await)
        };
        let mut attempts: FuturesUnordered<_> = places.map(attempt).collect();
        let mut failures = BTreeMap::new();
        // Each heartbeat begins at once, since another host may keep us waiting for longer than a lock lasts without.
        while let Some((host, outcome)) = attempts.next().await {
            match outcome {
                Ok(process) => {
                    self.keepers.spawn(keep(process, host, self.lost.clone(), self.release.subscribe()));
                }
                Err(failure) => drop(failures.insert(host, failure)),
            }
        }
        failures.into_values().next().map_or(Ok(()), Err)
    }

    pub fn covers(&self, host: &str) -> bool {
        self.hosts.contains_key(host)
    }

    /// Lets a script run only while this lock is held on the host. `None` for a host that cannot tell.
    ///
    /// The next run waits for such a script, unless it is an upload: on a dead link, its input may never end.
    pub(super) fn fence(&self, host: &str, is_upload: bool) -> Option<Script> {
        self.hosts.get(host).filter(|place| !place.leaves_no_file)?;
        let held = call!(LOCK, "require_lock", RUN_DIR, self.token);
        let entry = if is_upload { held.clone() } else { call!(LOCK, "enter_lock", RUN_DIR, self.token) };
        Some(entry.only_while(held))
    }

    pub(super) async fn lost(&self) -> Failure {
        let host = self.lost.subscribe().wait_for(Option::is_some).await.ok().and_then(|host| host.clone());
        Cause::LinkLost
            .because(Diagnostic::new(format!("{}: the link that held the lock was lost", host.unwrap_or_default())))
    }

    /// Returns once the hosts have let go, so that the next run finds them free.
    pub async fn release(self) {
        self.release.send_replace(true);
        let _ = tokio::time::timeout(HEARTBEAT, self.keepers.join_all()).await;
    }
}

async fn take(fleet: &Fleet, host: &str, place: &Place, token: &str, holder: &str) -> Result<Process, Failure> {
    let holder = holder.replace(char::is_control, " ");
    let script = match place.leaves_no_file {
        true => call!(LOCK, "hold_folders", RUN_DIR, EXPIRY_SECONDS),
        false => call!(LOCK, "hold_lock", RUN_DIR, token, holder, EXPIRY_SECONDS, BUSY_SECONDS),
    };
    let script = script.with(&place.data_dirs);
    let mut process = fleet.spawn(host, &script).await.map_err(|error| Failure::on(host, error))?;
    let mut line = String::new();
    let mut reader = BufReader::new((&mut process.stdout).take(1024));
    let deadline = Duration::from_secs(BUSY_SECONDS + 2 * EXPIRY_SECONDS);
    if tokio::time::timeout(deadline, reader.read_line(&mut line)).await.is_err() {
        return Err(Failure::new(format!("{host}: the lock gave no answer")).after(deadline));
    }
    match line.trim_end().strip_prefix("taken") {
        Some(holder) => Err(Cause::Refused.because(
            Diagnostic::new(format!("another run holds the lock on {host}"))
                .detail(holder.trim())
                .hint(format!("wait for it to end; the lock of a run that died lasts at most {EXPIRY_SECONDS} s")),
        )),
        None if line == "held\n" => Ok(process),
        None => Err(match process.exit.await {
            Ok(exit) => {
                Failure::on(host, FleetError::exited(exit.status, &exit.stderr)).within("the lock could not be taken")
            }
            Err(error) => Failure::on(host, error),
        }),
    }
}

async fn keep(process: Process, host: String, lost: watch::Sender<Option<String>>, mut release: watch::Receiver<bool>) {
    let Process { mut stdin, stdout: _open, mut exit } = process;
    let beat = async {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            if stdin.write_all(b"\n").await.is_err() || stdin.flush().await.is_err() {
                break;
            }
        }
    };
    let asked = tokio::select! {
        _ = release.changed() => true,
        _ = &mut exit => false,
        () = beat => false,
    };
    if asked {
        let _ = stdin.shutdown().await;
        let _ = exit.await;
    } else {
        lost.send_modify(|first| *first = first.take().or(Some(host)));
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Child, Command, Stdio};

    use super::*;
    use crate::script::Functions;

    fn shell(script: &Script) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", &script.text()]);
        shell
    }

    fn spawn(mut shell: Command) -> Child {
        shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
    }

    fn ask_for_lock(run_dir: &str, token: &str) -> Child {
        spawn(shell(&call!(LOCK, "hold_lock", run_dir, token, "someone", 600, 600)))
    }

    fn after_line(mut child: Child, expected: &str) -> Child {
        assert_eq!(BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap(), expected);
        child
    }

    /// Why a script that was sent under this token does not run.
    fn refusal(run_dir: &str, token: &str) -> Option<Cause> {
        let output = shell(&call!(LOCK, "enter_lock", run_dir, token)).output().unwrap();
        let error = FleetError::exited(1, &String::from_utf8_lossy(&output.stderr));
        (!output.status.success()).then(|| Failure::on("host", error).cause)
    }

    #[test]
    fn a_script_that_arrives_after_its_lock_has_ended_does_not_run() {
        let folder = tempfile::tempdir().unwrap();
        let run_dir = folder.path().to_str().unwrap();

        let mut first = after_line(ask_for_lock(run_dir, "run.0"), "held");
        assert_eq!(refusal(run_dir, "run.0"), None);
        // Waiting closes its input, which ends the lock.
        first.wait().unwrap();
        assert_eq!(refusal(run_dir, "run.0"), Some(Cause::Outdated));

        let mut second = after_line(ask_for_lock(run_dir, "run.1"), "held");
        assert_eq!((refusal(run_dir, "run.0"), refusal(run_dir, "run.1")), (Some(Cause::Outdated), None));
        second.wait().unwrap();
    }

    #[test]
    fn a_run_that_leaves_no_file_and_one_that_does_exclude_each_other() {
        let (run, data) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let [run_dir, data_dir] = [&run, &data].map(|folder| folder.path().to_str().unwrap());
        let light = || spawn(shell(&call!(LOCK, "hold_folders", run_dir, 600, "/none", data_dir)));
        let full = || spawn(shell(&call!(LOCK, "hold_lock", run_dir, "run.0", "someone", 600, 600, data_dir)));
        let mut first = after_line(light(), "held");
        after_line(full(), "taken by a backup, a defragmentation or a restore of keys").wait().unwrap();
        first.wait().unwrap();
        let mut second = after_line(full(), "held");
        after_line(light(), "taken someone").wait().unwrap();
        second.wait().unwrap();
    }

    #[test]
    fn nor_does_it_run_while_the_next_holder_waits_for_an_earlier_script() {
        static LINGER: Functions = Functions("\nlinger() { echo running; cat; }\n");
        let folder = tempfile::tempdir().unwrap();
        let run_dir = folder.path().to_str().unwrap();
        let mut first = after_line(ask_for_lock(run_dir, "run.0"), "held");
        let lingering = call!(LOCK, "enter_lock", run_dir, "run.0") + call!(LINGER, "linger");
        let mut earlier = after_line(spawn(shell(&lingering)), "running");
        first.wait().unwrap();

        let second = ask_for_lock(run_dir, "run.1");
        let has_changed_hands = (0..1000).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            std::fs::read_to_string(folder.path().join("holder")).unwrap().starts_with("run.1\n")
        });
        assert_eq!((has_changed_hands, refusal(run_dir, "run.0")), (true, Some(Cause::Outdated)));
        earlier.wait().unwrap();
        after_line(second, "held").wait().unwrap();
    }
}
