//! How a cluster's scheduled backups are doing, by the results that its members have recorded.

use serde::Serialize;

use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::host::drill::{Drills, record_path};
use crate::observe::Facts;
use crate::observe::jobs::{JobResults, LastError};
use crate::runtime::systemd::job::{DEADLINE_SECONDS, ScheduledJob};
use crate::spec::Cluster;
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
    /// The newest may be on record only on a host that refused the login.
    #[serde(skip)]
    pub is_partly_hidden: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct LastGood {
    pub name: String,
    pub time: Timestamp,
    pub age_seconds: i64,
}

pub fn drills(cluster: &Cluster, facts: &Facts) -> Drills {
    let path = record_path(cluster.kind);
    Drills::read(cluster.members.iter().filter_map(|member| facts.hosts.get(&member.host)?.text(&path)))
}

impl BackupStatus {
    /// `None` without a policy.
    pub fn of(cluster: &Cluster, facts: &Facts) -> Option<Self> {
        let (policy, job) =
            (cluster.backup_policy.as_ref().filter(|_| cluster.managed)?, ScheduledJob::backup(cluster.kind));
        let JobResults { errors, unscheduled } = JobResults::of(&job, cluster, facts);
        let observed = cluster.members.iter().filter_map(|member| facts.hosts.get(&member.host));
        let good = observed.filter_map(|host| job.last_good(|path| host.text(path))).max_by_key(|good| good.time);
        let is_partly_hidden = cluster.members.iter().any(|member| facts.denied.contains(&member.host));
        let due = good.as_ref().and_then(|good| good.next_tick);
        Some(Self {
            schedule: policy.schedule.clone(),
            is_partly_hidden,
            overdue: !is_partly_hidden && due.is_some_and(|due| facts.now > due.saturating_add(DEADLINE_SECONDS)),
            last_good: good.map(|good| LastGood {
                age_seconds: facts.now.saturating_sub(good.time).max(0),
                name: good.name,
                time: good.time,
            }),
            errors,
            unscheduled,
        })
    }

    /// `the last good one is 26 hours old`
    pub fn summary(&self) -> String {
        match &self.last_good {
            Some(good) => format!("the last good one is {} old", age(good.age_seconds)),
            None => "no good one is on record".to_owned(),
        }
    }

    pub fn findings(&self, cluster: &Cluster) -> Vec<Finding> {
        let (name, service) = (cluster.name(), ScheduledJob::backup(cluster.kind).service());
        let mut findings = Vec::new();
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
        let backup_policy =
            Some(BackupPolicy { schedule: "daily".into(), max_backups: None, keep: Default::default(), s3: None });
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
            .findings(&cluster)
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
