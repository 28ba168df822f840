//! One command, hit by one fault at one step, and then run again.

use std::collections::HashSet;
use std::time::Duration;

use fastrand::Rng;

use super::fault::Fault;
use super::operation::Operation;
use crate::lab::{ETCD, Host, Lab, Member, Outcome, Running, wait_for};

/// Past the time for which etcdform keeps trying while a cluster settles.
const LASTING: Duration = Duration::from_secs(20);
const BRIEF: Duration = Duration::from_secs(2);

pub struct Trial {
    pub operation: Operation,
    pub fault: Fault,
    /// Given the least number of steps that the command has, the one after which the fault strikes, from 1.
    pub step: Box<dyn FnOnce(usize) -> usize>,
    /// Picks the victim, and how long the fault lasts.
    pub chance: Rng,
}

impl Trial {
    /// Returns false if the command ended before the step, having checked it all the same.
    pub fn run(mut self, lab: &mut Lab) -> bool {
        let (operation, fault, command) = (self.operation, self.fault, self.operation.command());
        let proof = operation.arrange(lab);
        let step = (self.step)(least_steps(&lab.run(&format!("{command} --dry-run --json")).succeeds()));
        let old_cluster = lab.host(1).member(ETCD).try_status().map(|status| status.cluster_id);
        let load = old_cluster.map(|_| lab.load());

        let mut run = lab.spawn(&format!("{command} --yes"));
        let reached = reach(&mut run, step);
        if let Some(line) = &reached {
            let busy = lab.hosts().into_iter().find(|host| line.starts_with(&format!("{}:", host.name)));
            let victim = busy.filter(|_| self.chance.u8(..3) > 0).or_else(|| self.chance.choice(lab.hosts())).unwrap();
            let time = if self.chance.bool() { LASTING } else { BRIEF };
            eprintln!("trial: {operation:?}, {fault:?} of {} for {time:?} at step {step}, `{line}`", victim.name);
            fault.strike(lab, &victim, &run, &mut self.chance);
            run.allow(time);
            fault.mend(lab, &victim);
        }
        let first = run.finish();
        eprintln!("{first}");
        lab.hosts().iter().for_each(Host::wait_for_lock);

        let witness = write_between_runs(lab, operation, old_cluster);
        if !first.ok() {
            run_again(lab, &command);
        }
        lab.assert_healthy();
        proof(lab);
        lab.run("plan --exit-code").succeeds();
        if let Some((member, value)) = witness {
            assert_eq!(member.get("/between"), value);
        }
        // A restore is meant to drop what the old cluster acknowledged.
        if let Some(load) = load.filter(|_| operation != Operation::Restore) {
            load.finish();
        }
        reached.is_some()
    }
}

/// A refusal changes nothing, and is right for as long as members are still coming back.
#[track_caller]
pub fn run_again(lab: &Lab, command: &str) {
    let again = || Some(lab.run(&format!("{command} --yes"))).inspect(|outcome| eprintln!("{outcome}"));
    wait_for("the command is not refused", || again().filter(|outcome| outcome.code != Some(3))).succeeds();
}

/// A change to a cluster has a beginning and an end. Neighbouring changes to one host's files are one step.
fn least_steps(preview: &Outcome) -> usize {
    let preview = preview.json();
    let changes = preview["changes"].as_array().unwrap();
    let batches = changes.chunk_by(|a, b| a["host"] == b["host"] && a["cluster"].is_null() && b["cluster"].is_null());
    batches.map(|batch| if batch[0]["cluster"].is_null() { 1 } else { 2 }).sum()
}

/// Reads progress up to a step, and returns its line. Files that are written together are one step.
fn reach(run: &mut Running, step: usize) -> Option<String> {
    let (mut begun, mut batch_on, mut steps) = (HashSet::new(), None, 0);
    loop {
        let line = run.next_line()?;
        let host = line.split_once(": ").map(|(host, _)| host.to_owned()).filter(|host| host.starts_with("node"));
        begun.extend(line.strip_suffix(" ...").map(str::to_owned));
        let is_file = line.strip_suffix(" done").is_some_and(|title| !begun.contains(title));
        let same_batch = is_file && batch_on == host;
        steps += usize::from(host.is_some() && !same_batch);
        batch_on = host.filter(|_| is_file);
        if steps == step {
            return Some(line);
        }
    }
}

/// A cluster that is half founded or half restored may already serve, and must keep what it then takes.
fn write_between_runs(lab: &Lab, operation: Operation, old_cluster: Option<u64>) -> Option<(Member, String)> {
    let is_new = |member: &Member| member.try_status().is_some_and(|status| Some(status.cluster_id) != old_cluster);
    let member = lab.members(ETCD).into_iter().find(is_new)?;
    // Once a restore is finished, the same command asks for another.
    if operation == Operation::Restore && !lab.run("plan").mentions("a restore was begun") {
        return None;
    }
    let value = fastrand::u64(..).to_string();
    member.try_etcdctl(&format!("put /between {value}")).ok().then_some((member, value))
}
