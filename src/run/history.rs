//! Who changed what. Each member keeps a line of JSON as a run begins and another as it ends, so a killed run shows too.

use std::time::Duration;

use futures::future::join_all;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Exit, Outcome, Session};
use crate::diagnostic::Diagnostic;
use crate::host::shell::HISTORY;
use crate::observe::Facts;
use crate::plan::Plan;
use crate::script::call;
use crate::units::Timestamp;

/// Not under the state folder, so that it outlives a reset.
const PATH: &str = "/var/log/etcdform/history";
const MOST_LINES: usize = 2000;
const LONGEST_TEXT: usize = 400;
const DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default)]
pub struct Author {
    /// `ops@laptop`
    pub user: String,
    /// Without any value that may be secret.
    pub command: String,
}

/// The two lines of one run each set some of the fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub id: String,
    pub began: Option<Timestamp>,
    pub ended: Option<Timestamp>,
    pub user: Option<String>,
    pub command: Option<String>,
    pub digest: Option<String>,
    pub outcome: Option<Ending>,
    /// How many it carried out.
    pub changes: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    Done,
    Failed,
    Refused,
    Paused,
    /// The next two are never stored: it has no end, and does or does not hold the lock.
    Running,
    Killed,
}

pub(super) fn beginning(id: &str, session: &Session, author: &Author, preview: &Plan) -> Run {
    let short = |text: &str| Some(text.chars().take(LONGEST_TEXT).collect());
    let (began, digest) = (Some(session.transport.now()), Some(preview.digest()));
    Run {
        id: id.to_owned(),
        began,
        user: short(&author.user),
        command: short(&author.command),
        digest,
        ..Run::default()
    }
}

pub(super) fn end(id: &str, session: &Session, outcome: &Outcome) -> Run {
    let ending = match outcome.exit() {
        Exit::Done => Ending::Done,
        Exit::Paused => Ending::Paused,
        Exit::Refused | Exit::Usage => Ending::Refused,
        Exit::Failed | Exit::Attention => Ending::Failed,
    };
    let (ended, changes) = (Some(session.transport.now()), Some(outcome.done.len()));
    Run { id: id.to_owned(), ended, outcome: Some(ending), changes, ..Run::default() }
}

/// A full disk or a lost host must not stop the run, and the other members have the line.
pub(super) async fn note(session: &Session, hosts: &[String], run: &Run) {
    let script = call!(HISTORY, "note_run", PATH, serde_json::json!(run), MOST_LINES);
    join_all(hosts.iter().map(|host| session.fleet.run(host, &script, DEADLINE))).await;
}

/// Oldest first, with the hosts whose history could not be read.
pub async fn read(session: &Session, facts: &Facts) -> (Vec<Run>, Vec<Diagnostic>) {
    let (script, hosts) = (call!(HISTORY, "read_history", PATH), session.spec.members().collect::<Vec<_>>());
    let replies = join_all(hosts.iter().map(|host| session.fleet.run_for_text(&host.name, &script, DEADLINE))).await;
    let unread = hosts.iter().zip(&replies).filter_map(|(host, reply)| {
        let why = &reply.as_ref().err()?.diagnostic.message;
        Some(Diagnostic::new(format!("cannot read the history on {}: {why}", host.name)))
    });
    let is_locked = facts.hosts.values().any(|host| host.locked_by.is_some());
    (merge(replies.iter().flatten().map(String::as_str), is_locked), unread.collect())
}

fn merge<'a>(texts: impl Iterator<Item = &'a str>, is_locked: bool) -> Vec<Run> {
    let mut runs: IndexMap<String, Run> = IndexMap::new();
    for line in texts.flat_map(str::lines).filter_map(|line| serde_json::from_str::<Run>(line).ok()) {
        let run = runs.entry(line.id.clone()).or_insert_with(|| line.clone());
        *run = match line.ended {
            Some(_) => Run { ended: line.ended, outcome: line.outcome, changes: line.changes, ..run.clone() },
            None => Run { ended: run.ended, outcome: run.outcome, changes: run.changes, ..line },
        };
    }
    let mut runs: Vec<Run> = runs.into_values().filter(|run| run.began.is_some()).collect();
    runs.sort_by_key(|run| run.began);
    let last = runs.len().saturating_sub(1);
    for (index, run) in runs.iter_mut().enumerate() {
        run.outcome.get_or_insert(if is_locked && index == last { Ending::Running } else { Ending::Killed });
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_members_lines_make_one_history_in_which_a_run_without_an_end_was_killed() {
        let texts = [
            "{\"id\":\"b\",\"ended\":9,\"outcome\":\"done\"}\n{\"id\":\"c\",\"beg\n{\"id\":\"d\",\"began\":12}",
            "\n{\"id\":\"z\",\"ended\":1}\n{\"id\":\"a\",\"began\":3}\n{\"id\":\"b\",\"began\":5,\"later\":1}",
        ];
        let endings =
            |is_locked| merge(texts.into_iter(), is_locked).iter().map(|run| run.outcome.unwrap()).collect::<Vec<_>>();
        assert_eq!(endings(true), [Ending::Killed, Ending::Done, Ending::Running]);
        assert_eq!(endings(false)[2], Ending::Killed);
    }

    #[test]
    fn the_file_stays_within_its_bound_and_keeps_the_newest() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/history");
        let script: crate::script::Script =
            (0..25).map(|line| call!(HISTORY, "note_run", path.display(), line, 10)).collect();
        assert!(std::process::Command::new("sh").args(["-c", &script.text()]).status().unwrap().success());
        let kept = std::fs::read_to_string(path).unwrap();
        assert!((5..=11).contains(&kept.lines().count()) && kept.ends_with("\n23\n24"), "{kept}");
    }
}
