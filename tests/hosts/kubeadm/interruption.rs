//! Kills and power cuts, aimed at the moment when a manifest is moved out.

use std::time::{Duration, Instant};

use regex::Regex;

use super::fixture::MANIFESTS;
use crate::lab::{Host, Lab, Outcome, Running, wait_for};

pub const A_RESTART_BEGINS: &str = r"restart etcd \.\.\.";

/// How long after its line a step is given to move the manifest out. Not every step does.
const AIM: Duration = Duration::from_secs(2);

/// Kills the command at one line, cuts a host's power at a line of the next run, and then has it finish.
#[track_caller]
pub fn kill_then_cut_power(lab: &Lab, line: &str, kill_at: &str, cut_at: &str) {
    let line = format!("{line} --yes");
    run_until(lab, &line, kill_at).0.kill();

    let (run, victim) = run_until(lab, &line, cut_at);
    victim.reboot();
    if !run.finish().ok() {
        lab.hosts().iter().for_each(Host::wait_for_lock);
        wait_for(&format!("`{line}` is no longer refused"), || unless_refused(lab.run(&line))).succeeds();
    }
}

/// A run may be refused while members come back.
fn unless_refused(outcome: Outcome) -> Option<Outcome> {
    if outcome.code == Some(3) {
        eprintln!("{outcome}");
        return None;
    }
    Some(outcome)
}

/// Returns the run, and the host that the matching line is about, or else node1.
#[track_caller]
fn run_until(lab: &Lab, line: &str, pattern: &str) -> (Running, Host) {
    let regex = Regex::new(pattern).unwrap();
    let (run, progress) = wait_for(&format!("`{line}` is no longer refused"), || {
        let mut run = lab.spawn(line);
        while let Some(progress) = run.next_line() {
            if regex.is_match(&progress) {
                return Some((run, progress));
            }
        }
        let outcome = unless_refused(run.finish())?;
        panic!("no line matched {pattern:?} in {outcome}")
    });
    let host = lab.hosts().into_iter().find(|host| progress.starts_with(&host.name)).unwrap_or_else(|| lab.host(1));
    let (manifest, began) = (host.path(&format!("{MANIFESTS}/etcd.yaml")), Instant::now());
    while manifest.exists() && began.elapsed() < AIM {
        std::thread::sleep(Duration::from_millis(10));
    }
    (run, host)
}
