//! A command in the background, to be watched, paused or killed.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use regex::Regex;

use super::host::Host;
use super::outcome::Outcome;
use super::wait::wait_until;

const LONGEST_RUN: Duration = Duration::from_secs(420);

pub struct Running {
    command: String,
    child: Child,
    hosts: Vec<Host>,
    deadline: Instant,
    stdout: Option<JoinHandle<Vec<u8>>>,
    lines: Receiver<String>,
    stderr: String,
}

impl Running {
    pub(super) fn start(command: &mut Command, hosts: Vec<Host>) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let (sender, lines) = channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(stderr).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()).ok())
        });
        let stdout = thread::spawn(move || {
            let mut bytes = Vec::new();
            stdout.read_to_end(&mut bytes).unwrap();
            bytes
        });
        let arguments: Vec<_> = command.get_args().map(|argument| argument.to_string_lossy()).collect();
        Self {
            command: format!("etcdform {}", arguments.join(" ")),
            child,
            hosts,
            deadline: Instant::now() + LONGEST_RUN,
            stdout: Some(stdout),
            lines,
            stderr: String::new(),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// `None` once stderr is closed.
    #[track_caller]
    pub fn next_line(&mut self) -> Option<String> {
        match self.lines.recv_timeout(self.deadline.saturating_duration_since(Instant::now())) {
            Ok(line) => {
                self.stderr += &format!("{line}\n");
                Some(line)
            }
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("`{}` does not end\n{}", self.command, self.stderr),
        }
    }

    /// Returns the next line of stderr that matches a regular expression.
    #[track_caller]
    pub fn wait_for_line(&mut self, pattern: &str) -> String {
        let regex = Regex::new(pattern).unwrap();
        while let Some(line) = self.next_line() {
            if regex.is_match(&line) {
                return line;
            }
        }
        panic!("no line matched {pattern:?} in {}", self.outcome())
    }

    /// Sends a signal by name: `STOP`, `CONT`, `INT`.
    pub fn signal(&self, name: &str) {
        Outcome::of(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.pid())])).succeeds();
    }

    /// Returns when the run ends, or the time is up.
    pub fn allow(&mut self, time: Duration) {
        let end = Instant::now() + time;
        while Instant::now() < end && self.child.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_millis(100));
        }
    }

    #[track_caller]
    pub fn kill_at_line(mut self, pattern: &str) -> Outcome {
        self.wait_for_line(pattern);
        self.kill()
    }

    #[track_caller]
    pub fn kill_when(mut self, what: &str, mut holds: impl FnMut() -> bool) -> Outcome {
        wait_until(what, || holds() || self.child.try_wait().unwrap().is_some());
        self.kill()
    }

    /// Sends SIGKILL, and returns once the hosts have let go of the run's lock. The run must not have ended.
    #[track_caller]
    pub fn kill(mut self) -> Outcome {
        self.child.kill().unwrap();
        let outcome = self.outcome();
        assert!(outcome.code.is_none(), "too late to kill {outcome}");
        self.hosts.iter().filter(|host| host.is_on()).for_each(Host::wait_for_lock);
        outcome
    }

    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        self.outcome()
    }

    #[track_caller]
    fn outcome(&mut self) -> Outcome {
        while self.next_line().is_some() {}
        let outcome = Outcome {
            command: self.command.clone(),
            code: self.child.wait().unwrap().code(),
            stdout: String::from_utf8_lossy(&self.stdout.take().unwrap().join().unwrap()).into(),
            stderr: self.stderr.clone(),
        };
        outcome.never_says("panicked at").never_says("PRIVATE KEY-----")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            self.child.wait().ok();
        }
    }
}
