//! How a cluster's scheduled backups are doing, by what its members have recorded and by what is there.

use serde::Serialize;

use super::Label;
use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::host::backup::is_in_future;
use crate::host::drill::{Drills, record_path};
use crate::host::paths;
use crate::observe::Facts;
use crate::observe::jobs::{JobResults, Kept, LastError, Survivor};
use crate::runtime::systemd::job::{DEADLINE_SECONDS, Good, ScheduledJob};
use crate::spec::{Cluster, S3};
use crate::units::{Timestamp, age, list};

#[derive(Clone, Debug, Serialize)]
pub struct BackupStatus {
    pub schedule: String,
    pub last_good: Option<LastGood>,
    /// A tick has passed since the last good one, and so has the time that a run may take.
    pub overdue: bool,
    /// Of each member whose last run failed, latest first.
    pub errors: Vec<LastError>,
    /// The members that were observed to have no timer running.
    pub unscheduled: Vec<String>,
    /// The newest backup is not whole in the place that would survive, so `last_good` is an earlier one.
    pub lost: bool,
    /// Why that place could not be looked at, in which case `last_good` is only the members' word.
    pub unconfirmed: Option<String>,
    #[serde(skip)]
    kept: Option<Kept>,
    /// The newest may be on record only on a host that refused the login.
    #[serde(skip)]
    pub is_partly_hidden: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct LastGood {
    pub name: String,
    /// The copy that was found whole.
    pub location: Option<String>,
    pub time: Timestamp,
    pub age_seconds: i64,
}

pub fn drills(cluster: &Cluster, facts: &Facts) -> Drills {
    let path = record_path(cluster.kind);
    Drills::read(cluster.members.iter().filter_map(|member| facts.hosts.get(&member.host)?.text(&path)), facts.now)
}

/// What each member takes for the latest backup, oldest first. Those dated in the future come before all.
pub(super) fn claims(cluster: &Cluster, facts: &Facts) -> Vec<Good> {
    let job = ScheduledJob::backup(cluster.kind);
    let observed = cluster.members.iter().filter_map(|member| facts.hosts.get(&member.host));
    let mut claims: Vec<Good> = observed.filter_map(|host| job.last_good(|path| host.text(path))).collect();
    claims.sort_by_key(|good| (!is_in_future(good.time, facts.now), good.time));
    claims
}

impl BackupStatus {
    /// `None` without a policy.
    pub fn of(cluster: &Cluster, facts: &Facts) -> Option<Self> {
        let (policy, job) =
            (cluster.backup_policy.as_ref().filter(|_| cluster.managed)?, ScheduledJob::backup(cluster.kind));
        let JobResults { errors, unscheduled } = JobResults::of(&job, cluster, facts);
        let claim = claims(cluster, facts).pop().filter(|good| !is_in_future(good.time, facts.now));
        let kept = facts.backups.get(cluster.name()).cloned();
        let found = |location: &String| {
            let name = paths::file_name(location).to_owned();
            let claimed = claim.as_ref().filter(|good| good.name == name).map(|good| good.time);
            let time = Label::parse(&name)?.created.min(claimed.unwrap_or(Timestamp::MAX));
            Some((name, Some(location.clone()), time))
        };
        let newest = kept.as_ref().map(|kept| &kept.newest);
        let good = match newest {
            Some(Survivor::Whole { location }) => found(location),
            Some(Survivor::Lost { earlier, .. }) => earlier.as_ref().and_then(found),
            Some(Survivor::Unknown(_)) | None => claim.as_ref().map(|good| (good.name.clone(), None, good.time)),
        };
        let is_partly_hidden = cluster.members.iter().any(|member| facts.denied.contains(&member.host));
        let due = claim.as_ref().and_then(|good| good.next_tick);
        Some(Self {
            schedule: policy.schedule.clone(),
            is_partly_hidden,
            overdue: !is_partly_hidden && due.is_some_and(|due| facts.now > due.saturating_add(DEADLINE_SECONDS)),
            last_good: good.map(|(name, location, time)| LastGood {
                age_seconds: facts.now.saturating_sub(time).max(0),
                name,
                location,
                time,
            }),
            lost: matches!(newest, Some(Survivor::Lost { .. })),
            unconfirmed: match newest {
                Some(Survivor::Unknown(problem)) => Some(problem.message.clone()),
                _ => None,
            },
            kept,
            errors,
            unscheduled,
        })
    }

    /// `the last good one is 26 hours old`
    pub fn summary(&self) -> String {
        match &self.last_good {
            Some(good) => format!("the last good one is {} old", age(good.age_seconds)),
            None if self.lost => "no good one is left".to_owned(),
            None => "no good one is on record".to_owned(),
        }
    }

    /// That the newest backup would not be there after a disaster.
    pub fn loss(&self, cluster: &Cluster, facts: &Facts) -> Option<Finding> {
        let (Survivor::Lost { flaw, .. }, name) = (&self.kept.as_ref()?.newest, cluster.name()) else { return None };
        let script = ScheduledJob::backup(cluster.kind).script_file();
        let uploads_to = |s3: &S3| {
            let folder = format!(":s3:{}/{}", s3.bucket, s3.prefix.as_deref().unwrap_or("v1"));
            facts.hosts.values().any(|host| host.text(&script).is_some_and(|text| text.contains(&folder)))
        };
        let anew = Remedy::command(["backup", "create", "--cluster", name]);
        let finding = match (flaw, cluster.bucket()) {
            (Some(flaw), _) => Code::BackupDamaged
                .finding(format!("the latest backup of {name} could not be restored"), anew)
                .detail(flaw),
            (None, Some(s3)) if !uploads_to(s3) => {
                let message = format!("the members of {name} do not upload to s3://{} yet", s3.bucket);
                Code::BucketEmptied.finding(message, Remedy::apply())
            }
            (None, Some(_)) => (Code::BucketEmptied
                .finding(format!("the bucket has lost the latest backup of {name}"), anew))
            .detail("see whether a lifecycle rule deletes it"),
            (None, None) => Code::BackupMissing.finding(format!("no member has the latest backup of {name}"), anew),
        };
        Some(finding.detail(self.summary()))
    }

    pub fn findings(&self, cluster: &Cluster, facts: &Facts) -> Vec<Finding> {
        let (name, service) = (cluster.name(), ScheduledJob::backup(cluster.kind).service());
        let mut findings = Vec::from_iter(self.loss(cluster, facts));
        findings.extend(self.kept.iter().filter_map(|kept| future_dated(name, &kept.from_the_future)));
        if !self.unscheduled.is_empty() {
            let message = format!("no backup timer for {name} is running on {}", list(&self.unscheduled));
            findings.push(Code::BackupTimerOff.finding(message, Remedy::apply()));
        }
        let trouble = match (&self.errors[..], &self.last_good) {
            ([_, ..], _) => format!("the scheduled backup of {name} failed"),
            ([], Some(_)) if self.overdue => format!("the scheduled backup of {name} is overdue"),
            ([], None) if findings.is_empty() && !self.is_partly_hidden => {
                format!("{name} has had no scheduled backup")
            }
            _ => return findings,
        };
        let errors = self.errors.iter().map(ToString::to_string);
        let hint = format!("see `journalctl -u {service}` on a member; `systemctl start {service}` tries again");
        findings.push(Code::BackupFailed.for_person(format!("{trouble}; {}", self.summary()), hint).details(errors));
        findings
    }
}

/// `None` if there are no such locations.
pub fn future_dated(cluster: &str, locations: &[String]) -> Option<Finding> {
    const MOST_SHOWN: usize = 5;
    let message = format!("some backups of {cluster} are dated in the future, and so count for nothing");
    let task =
        "correct the clock of the host that made them, or of this machine; then delete them or correct their names";
    let more = locations.len().checked_sub(MOST_SHOWN).filter(|more| *more > 0).map(|more| format!("and {more} more"));
    let shown = locations.iter().take(MOST_SHOWN).cloned().chain(more);
    (!locations.is_empty()).then(|| Code::BackupFutureDated.for_person(message, task).details(shown))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::edit::Permissions;
    use crate::observe::{Entry, EntryKind, HostFacts};
    use crate::secret::Secret;
    use crate::spec::{BackupPolicy, KINDS, Member};

    /// One member, whose timer runs, with these result files.
    fn findings(now: Timestamp, files: &[(&str, &str)]) -> Vec<String> {
        let member = Member {
            other_unit: None,
            adopted: None,
            names_data_dir: false,
            host: "a".into(),
            name: None,
            listen: None,
            advertise: None,
            client_port: None,
            peer_port: None,
            client_url: None,
            peer_url: None,
            data_dir: String::new(),
            service_user: None,
            settings: Default::default(),
            resources: Default::default(),
        };
        let backup_policy = Some(BackupPolicy {
            schedule: "daily".into(),
            max_backups: None,
            keep: Default::default(),
            s3: None,
            drill: None,
            on_success: None,
            on_failure: None,
        });
        let members = vec![member];
        let cluster = Cluster {
            peer_tls: None,
            client_tls: None,
            kind: &KINDS[0],
            managed: true,
            version: None,
            image_tag: None,
            restart_throttle: 1,
            backup_policy,
            age_recipients: Vec::new(),
            backup_files: Vec::new(),
            defrag_policy: None,
            members,
        };
        let mut host = HostFacts::blank();
        host.update_service(&KINDS[0], |service| {
            service.timers = [crate::runtime::systemd::job::Purpose::Backup].into()
        });
        for (path, text) in files {
            let entry =
                Entry { text: Some(Secret::new(*text)), ..Entry::planned(EntryKind::File, &Permissions::root(0)) };
            host.files.insert((*path).to_owned(), entry);
        }
        let facts = Facts { now, hosts: [("a".to_owned(), host)].into(), ..Facts::default() };
        BackupStatus::of(&cluster, &facts)
            .unwrap()
            .findings(&cluster, &facts)
            .iter()
            .map(|finding| finding.text().to_string())
            .collect()
    }

    const GOOD: (&str, &str) = ("/var/lib/etcdform/backup-etcd/good", "86400 5 a.db\n");

    #[test]
    fn a_backup_is_overdue_an_hour_after_the_tick_that_it_missed() {
        assert_eq!(findings(90_000, &[GOOD]), [""; 0]);
        assert!(findings(90_005, &[GOOD])[0].contains("is overdue; the last good one is 25 hours old"));
    }

    #[test]
    fn an_error_that_a_full_disk_could_not_hold_is_still_shown() {
        let results = [
            GOOD,
            ("/var/lib/etcdform/backup-etcd/last", "5 ok\n"),
            ("/run/etcdform/backup-etcd/last", "60 failed no room\n"),
        ];
        assert!(findings(65, &results)[0].contains("60 s old\n  a at 1970-01-01T00:01:00Z: no room"));
    }

    #[test]
    fn a_damaged_result_is_not_taken_for_a_good_backup() {
        for text in ["", "86400", "x y z", "1 99999999999999999999 a.db"] {
            assert!(findings(0, &[(GOOD.0, text)])[0].contains("has had no scheduled backup"));
        }
    }
}
