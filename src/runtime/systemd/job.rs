//! The files of a cluster's scheduled jobs on a member, and the results that they leave in them.

use super::drill::DRILL;
use super::{UNIT_DIR, UNITS};
use crate::host::paths::{RUN_DIR, STATE_DIR};
use crate::host::shell::{SAVE_SNAPSHOT, SURPLUS};
use crate::quote::shell;
use crate::script::{Functions, Script, call};
use crate::spec::Kind;
use crate::units::Timestamp;

/// How long one run may take, waiting for its turn included.
pub const DEADLINE_SECONDS: i64 = 3600;
/// Where the job looks for programs. Flatcar keeps the site's own in `/opt/bin`.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin";

static HELPERS: Functions = Functions(include_str!("job.sh"));
static BACKUP: Functions = Functions(include_str!("backup.sh"));
static BACKUP_DRILL: Functions = Functions(include_str!("backup_drill.sh"));
static DEFRAG: Functions = Functions(include_str!("defrag.sh"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Backup,
    Defrag,
}

impl Purpose {
    pub const ALL: [Self; 2] = [Self::Backup, Self::Defrag];

    pub fn name(self) -> &'static str {
        if self == Self::Backup { "backup" } else { "defrag" }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScheduledJob {
    pub purpose: Purpose,
    /// Of its units. Many sites already have an `etcd-backup.service` of their own.
    pub name: String,
    pub state_dir: String,
    pub run_dir: String,
}

impl ScheduledJob {
    pub fn new(purpose: Purpose, kind: &Kind) -> Self {
        let name = format!("{}-{}", purpose.name(), kind.name);
        Self {
            purpose,
            state_dir: format!("{STATE_DIR}/{name}"),
            run_dir: format!("{RUN_DIR}/{name}"),
            name: format!("etcdform-{name}"),
        }
    }

    pub fn backup(kind: &Kind) -> Self {
        Self::new(Purpose::Backup, kind)
    }

    pub fn all(kind: &Kind) -> [Self; 2] {
        Purpose::ALL.map(|purpose| Self::new(purpose, kind))
    }

    pub fn service(&self) -> String {
        format!("{}.service", self.name)
    }

    pub fn timer(&self) -> String {
        format!("{}.timer", self.name)
    }

    pub fn service_file(&self) -> String {
        format!("{UNIT_DIR}/{}", self.service())
    }

    pub fn timer_file(&self) -> String {
        format!("{UNIT_DIR}/{}", self.timer())
    }

    /// Where systemd notes the last tick, to make up for those that a host slept through.
    pub fn stamp_file(&self) -> String {
        format!("/var/lib/systemd/timers/stamp-{}", self.timer())
    }

    pub fn script_file(&self) -> String {
        format!("{}/job.sh", self.state_dir)
    }

    /// Fixed shell, and then the variables that it reads. Those named in capitals are for the programs that it runs.
    pub fn script(&self, variables: &[(&str, String)]) -> String {
        let own = match self.purpose {
            Purpose::Backup => [&SAVE_SNAPSHOT, &SURPLUS, &DRILL, &BACKUP_DRILL, &BACKUP].map(Functions::text).concat(),
            Purpose::Defrag => DEFRAG.text(),
        };
        let assignment = |(name, value): &(&str, String)| {
            format!("{}{name}={}\n", if name.starts_with(char::is_uppercase) { "export " } else { "" }, shell(value))
        };
        format!(
            "#!/bin/sh\n# Written by etcdform. Change the inventory, not this file.\n\
             set -eu\numask 077\nexport LC_ALL=C PATH={PATH}\n{}{own}forget_inherited\n{}begin_job\nmain \"$@\"\n",
            HELPERS.text(),
            variables.iter().map(assignment).collect::<String>()
        )
    }

    pub fn credentials_file(&self) -> String {
        format!("{}/credentials.env", self.state_dir)
    }

    /// The CAs of the bucket's server, where the policy names any.
    pub fn s3_ca_file(&self) -> String {
        format!("{}/s3-ca.pem", self.state_dir)
    }

    /// What its backups say of where they came from. It is apart from the script, since it changes with the members.
    pub fn origin_file(&self) -> String {
        format!("{}/origin", self.state_dir)
    }

    /// The site's commands for a success and a failure.
    pub fn hook_files(&self) -> [String; 2] {
        ["on_success", "on_failure"].map(|name| format!("{}/{name}", self.state_dir))
    }

    /// The files that make the job what it is.
    pub fn proven_files(&self) -> [String; 4] {
        [self.script_file(), self.credentials_file(), self.service_file(), self.timer_file()]
    }

    /// Holds the SHA-256 of `proven_files`, one after another, once a run with them has succeeded.
    pub fn proof_file(&self) -> String {
        format!("{}/proven", self.state_dir)
    }

    /// Each result is kept in memory and on disk. The disk may be full, so memory comes first.
    fn result_files(&self, name: &str) -> [String; 2] {
        [&self.run_dir, &self.state_dir].map(|dir| format!("{dir}/{name}"))
    }

    /// The files whose contents are among a host's facts.
    pub fn observed_files(&self) -> Vec<String> {
        let results = [self.result_files("good"), self.result_files("last")].concat();
        [
            &self.proven_files()[..],
            &[self.proof_file(), self.s3_ca_file(), self.origin_file()],
            &self.hook_files(),
            &results,
        ]
        .concat()
    }

    /// The latest backup that this member knows to have succeeded, whichever member made it.
    pub fn last_good<'a>(&self, text: impl Fn(&str) -> Option<&'a str>) -> Option<Good> {
        self.result_files("good").iter().find_map(|path| {
            let [next, time, name, ..] = text(path)?.split_whitespace().collect::<Vec<_>>()[..] else { return None };
            let next_tick = Some(next.parse().ok()?).filter(|next| *next > 0);
            Some(Good { time: time.parse().ok()?, next_tick, name: name.to_owned() })
        })
    }

    pub fn last_run<'a>(&self, text: impl Fn(&str) -> Option<&'a str>) -> Option<Run> {
        self.result_files("last").iter().find_map(|path| {
            let (time, outcome) = text(path)?.trim().split_once(' ')?;
            let error = (outcome != "ok").then(|| outcome.trim_start_matches("failed").trim().to_owned());
            Some(Run { time: time.parse().ok()?, error })
        })
    }

    /// Uploads one file with the job's credentials, and prints its `s3://` address.
    pub fn upload(&self, path: &str) -> Script {
        call!(UNITS, "upload_backup", self.credentials_file(), self.script_file(), path)
    }

    /// Runs the job under its unit, and says why if it fails. Without `insist` it makes a backup only if this tick
    /// has none.
    pub fn trial(&self, insist: bool) -> Script {
        let seen = if insist { "now" } else { "none" };
        call!(UNITS, "prove_backup_job", self.service(), self.run_dir, seen, self.proof_file())
            .with(self.proven_files())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Good {
    pub time: Timestamp,
    /// Absent when the schedule has no further tick.
    pub next_tick: Option<Timestamp>,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub time: Timestamp,
    pub error: Option<String>,
}
