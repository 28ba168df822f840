//! Someone who brings the hosts back, runs `apply`, and does what the hints say until the clusters are whole.
//!
//! They know which data is really gone, and accept a loss of writes only where a majority's is.

use std::collections::BTreeMap;

use crate::harness::checker::{CA_FILE, RECORD, Violation};
use crate::harness::model::{CLIENT, CLUSTERS, HOSTS};
use crate::harness::{Run, Story};

const MOST_COMMANDS: usize = 24;
const PAUSED: u8 = 5;
/// The options that a hint may ask for.
const OPTIONS: [&str; 4] = ["--allow-downtime", "--clients-reloaded", "--from-other-cluster", "--new-ca"];

impl Story {
    /// As `mend`, for a scenario.
    pub fn mended(mut self) -> Self {
        let verdict = self.mend();
        self.require(verdict);
        self
    }

    pub fn mend(&mut self) -> Result<(), Violation> {
        self.happen(|world| HOSTS.iter().for_each(|host| world.power_on(host)))?;
        let wanted = self.members.clone();
        // "List both old and new and apply; then drop the old and apply with --prune."
        let dropped = self.dropped_voters();
        let is_led_to = |cluster: &&str| self.serving(cluster).iter().any(|host| !dropped.contains(host));
        if !dropped.is_empty() && !self.clusters().iter().all(is_led_to) {
            self.members.extend(dropped.into_iter().map(str::to_owned));
            self.follow_hints()?;
            self.members = wanted;
        }
        self.follow_hints()
    }

    /// The hosts that have a voter's data, and that the inventory no longer lists.
    fn dropped_voters(&self) -> Vec<&'static str> {
        let is_voter = |host: &&str| {
            self.clusters().iter().any(|cluster| self.checker.voter_on(&self.world, host, cluster).is_some())
        };
        HOSTS.into_iter().filter(is_voter).filter(|host| !self.members.iter().any(|kept| kept == host)).collect()
    }

    fn follow_hints(&mut self) -> Result<(), Violation> {
        self.told.push(format!("mending, for {:?}", self.members));
        let mut tries: BTreeMap<String, usize> = BTreeMap::new();
        let mut command = "apply".to_owned();
        for _ in 0..MOST_COMMANDS {
            let run = self.try_attempt(&command)?;
            *tries.entry(command.clone()).or_default() += 1;
            let is_unfinished = run.says("a restore was begun and is not finished");
            let advice: Vec<String> =
                advice(&command, &run).iter().filter_map(|line| self.accept(line, is_unfinished)).collect();
            if command == "apply" && run.exit == Some(0) && run.changes().is_empty() && advice.is_empty() {
                return self.require_whole();
            }
            if run.says("move ca.pem and ca-key.pem away") {
                self.move_wrong_cas_away()?;
            }
            if run.says(&format!("the record on the client host {CLIENT} contradicts")) && run.says("then delete it") {
                self.told.push(format!("the record is deleted on {CLIENT}"));
                self.happen(|world| world.host(CLIENT).disk.remove(RECORD))?;
            }
            let is_disowned = |host: &&str| run.says(&format!("{host} belongs to another installation"));
            for host in HOSTS.into_iter().chain([CLIENT]).filter(is_disowned).filter(|_| run.says("its record says so"))
            {
                self.told.push(format!("the record and the CA are moved away on {host}"));
                self.happen(|world| [RECORD, CA_FILE].into_iter().for_each(|file| world.host(host).disk.remove(file)))?;
            }
            let is_missed = |host: &&str| {
                run.says(&format!("was begun with {host} at")) || run.says(&format!("{host} was a member"))
            };
            if let Some(host) = HOSTS.into_iter().filter(|_| run.says("put it back in the inventory")).find(is_missed) {
                return self.mend_with(host);
            }
            if let Some(host) = self.dropped_voters().first().filter(|_| run.says("bring a majority back")) {
                return self.mend_with(host);
            }
            // What has not helped so far comes last, and `apply` shows what is still wrong.
            let is_done = run.exit == Some(0) && command != "apply";
            let choices = advice.into_iter().filter(|line| !is_done && (*line != command || run.exit == Some(PAUSED)));
            let choices = choices.chain((command != "apply").then(|| "apply".to_owned()));
            command = choices.min_by_key(|line| tries.get(line)).unwrap_or("apply".into());
            if tries.get(&command) > Some(&6) {
                break;
            }
        }
        Err(Violation::NoWayBack("the hints lead in circles".into()))
    }

    /// Lists a host until the clusters are whole, and then drops it again.
    fn mend_with(&mut self, host: &str) -> Result<(), Violation> {
        let wanted = self.members.clone();
        if wanted.iter().any(|member| member == host) {
            return Err(Violation::NoWayBack(format!("{host} is asked for, but it is in the inventory")));
        }
        self.members.push(host.to_owned());
        self.follow_hints()?;
        self.members = wanted;
        self.follow_hints()
    }

    /// The command as this person would type it, if they would.
    fn accept(&self, line: &str, is_unfinished: bool) -> Option<String> {
        let clusters = self.clusters();
        let mut gone = clusters.iter().filter(|cluster| self.checker.is_beyond_repair(&self.world, cluster));
        let has_survivor = |cluster: &str| {
            HOSTS
                .iter()
                .any(|host| self.checker.voter_on(&self.world, host, cluster).is_some_and(|data| data.is_voter()))
        };
        let snapshot = |cluster: &str| self.snapshots.iter().rfind(|snapshot| snapshot.cluster == cluster);
        let is_begun = clusters.iter().any(|cluster| self.checker.is_being_rebuilt(cluster));
        let accepted = match line.split(' ').collect::<Vec<_>>()[..] {
            ["restore"] | ["restore", "SNAPSHOT", ..] => {
                let latest = gone.filter(|cluster| !has_survivor(cluster)).find_map(|cluster| snapshot(cluster))?;
                return Some(format!("restore {} --cluster {}", latest.path.display(), latest.cluster));
            }
            // The restored cluster may already have served, with steps of the restore still to come.
            ["restore", path, ..] if is_unfinished && self.snapshots.iter().any(|own| own.path.as_os_str() == path) => {
                true
            }
            ["restore", ..] => is_begun || gone.next().is_some(),
            ["recover", "--lost"] => false,
            // What is left may be only the data of a member that was removed.
            ["recover"] if !is_begun && gone.clone().any(|cluster| !has_survivor(cluster)) => {
                return self.accept("restore", is_unfinished);
            }
            ["recover", "--keep", _, ref rest @ ..] => {
                let cluster = rest.last().copied().unwrap_or("etcd");
                return Some(format!("recover --keep {} --cluster {cluster}", self.serving(cluster).first()?));
            }
            ["recover", ..] => is_begun || gone.any(|cluster| has_survivor(cluster)),
            ["apply", "--new-cluster"] => {
                let is_hopeless = |cluster: &&str| !has_survivor(cluster) && snapshot(cluster).is_none();
                let was_reset = |cluster: &&&str| !self.checker.truths.contains_key(**cluster);
                let cluster = gone.find(|cluster| is_hopeless(cluster)).or(clusters.iter().find(was_reset))?;
                return Some(format!("{line} --cluster {cluster}"));
            }
            ["member", "remove", host, ..] => {
                HOSTS.contains(&host) && !self.members.iter().any(|member| member == host)
            }
            ["member", "start" | "replace", host, ..] => HOSTS.contains(&host),
            ["upgrade" | "downgrade", "--to", version, ..] => version.starts_with('3'),
            ["apply" | "certs", .., "--prune-keys" | "issue" | "status"] => false,
            ["apply" | "upgrade" | "defrag" | "status" | "certs", ..] => true,
            _ => false,
        };
        accepted.then(|| line.to_owned())
    }

    /// The right one is that of a member which has been in a quorum, or else the first.
    fn move_wrong_cas_away(&mut self) -> Result<(), Violation> {
        let ca = |host: &str| self.world.hosts[host].disk.text(CA_FILE);
        let hosts = || self.members.iter().map(String::as_str).chain([CLIENT]).filter(|host| ca(host).is_some());
        let model = hosts().find(|host| self.checker.voter_on(&self.world, host, "etcd").is_some()).or(hosts().next());
        let wrong: Vec<String> = hosts().filter(|host| ca(host) != model.and_then(ca)).map(str::to_owned).collect();
        self.told.push(format!("the CA is moved away on {wrong:?}"));
        let files = [CA_FILE, &CA_FILE.replace(".pem", "-key.pem")];
        self.happen(|world| {
            wrong.iter().for_each(|host| files.iter().for_each(|file| world.host(host).disk.remove(file)))
        })
    }

    fn require_whole(&self) -> Result<(), Violation> {
        let mut wanted: Vec<&str> = self.members.iter().map(String::as_str).collect();
        wanted.sort_unstable();
        for cluster in self.clusters() {
            let (serving, replica) = (self.serving(cluster), &self.checker.truths[cluster].replica);
            if serving != wanted || replica.voters().count() != wanted.len() || replica.members.len() != wanted.len() {
                return Err(Violation::NoWayBack(format!(
                    "nothing is left to do, but {cluster} is served by {serving:?}"
                )));
            }
        }
        Ok(())
    }
}

/// Every command that a run's hints name, the most pressing first.
fn advice(command: &str, run: &Run) -> Vec<String> {
    let mut lines = Vec::new();
    if run.says("--cluster starts the other member alone") && !command.contains("--cluster") {
        lines.extend(CLUSTERS.iter().rev().map(|cluster| format!("{command} --cluster {cluster}")));
    }
    for hint in run.hints() {
        let quoted = hint.split('`').skip(1).step_by(2).filter_map(|quoted| quoted.strip_prefix("etcdform "));
        lines.extend(quoted.map(|line| line.replace('\'', "")));
        let asked =
            OPTIONS.iter().filter(|option| hint.contains(&format!("pass {option}")) && !command.contains(**option));
        lines.extend(asked.map(|option| format!("{command} {option}")));
        lines.extend(hint.split_once("pass --lost ").map(|(_, hosts)| format!("{command} --lost {hosts}")));
    }
    lines
}
