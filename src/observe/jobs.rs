//! How a scheduled job is doing on a cluster's members.

use std::fmt;

use serde::Serialize;

use super::Facts;
use crate::diagnostic::Diagnostic;
use crate::runtime::systemd::job::ScheduledJob;
use crate::spec::Cluster;
use crate::units::{Timestamp, rfc3339};

#[derive(Clone, Debug, Default, Serialize)]
pub struct JobResults {
    /// Of each member whose last run failed, latest first.
    pub errors: Vec<LastError>,
    /// The members that were observed to have no timer running.
    pub unscheduled: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct LastError {
    pub host: String,
    pub time: Timestamp,
    pub message: String,
}

impl fmt::Display for LastError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}: {}", self.host, rfc3339(self.time), self.message)
    }
}

impl JobResults {
    pub fn of(job: &ScheduledJob, cluster: &Cluster, facts: &Facts) -> Self {
        let mut results = Self::default();
        for host in cluster.members.iter().map(|member| &member.host) {
            let Some(observed) = facts.hosts.get(host) else { continue };
            let run = job.last_run(|path| observed.text(path));
            let error = run.and_then(|run| Some(LastError { host: host.clone(), time: run.time, message: run.error? }));
            results.errors.extend(error);
            results
                .unscheduled
                .extend((!observed.service(cluster.kind).timers.contains(&job.purpose)).then(|| host.clone()));
        }
        results.errors.sort_by_key(|error| std::cmp::Reverse(error.time));
        results
    }
}

/// What became of the backups that a cluster's members say they made.
#[derive(Clone, Debug)]
pub struct Kept {
    pub newest: Survivor,
    /// The locations of those whose names are dated in the future.
    pub from_the_future: Vec<String>,
}

/// The newest backup, in the place that would outlive the cluster.
#[derive(Clone, Debug)]
pub enum Survivor {
    Whole {
        location: String,
    },
    /// Without a flaw it is not there at all. `earlier` is the location of the newest one that is whole.
    Lost {
        flaw: Option<String>,
        earlier: Option<String>,
    },
    Unknown(Diagnostic),
}
