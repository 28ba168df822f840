//! What keeps the members' scheduled jobs from doing their work.

use serde::Serialize;

use crate::diagnostic::finding::{Code, Finding, Remedy};
use crate::observe::Facts;
use crate::observe::jobs::JobResults;
use crate::runtime::systemd::job::{Purpose, ScheduledJob};
use crate::snapshot::BackupStatus;
use crate::spec::Cluster;
use crate::units::list;

#[derive(Clone, Debug, Serialize)]
pub struct DefragStatus {
    pub schedule: String,
    pub threshold: u8,
    #[serde(flatten)]
    pub results: JobResults,
}

impl DefragStatus {
    /// `None` without a policy.
    pub fn of(cluster: &Cluster, facts: &Facts) -> Option<Self> {
        let policy = cluster.defrag_policy.as_ref().filter(|_| cluster.managed)?;
        let results = JobResults::of(&ScheduledJob::new(Purpose::Defrag, cluster.kind), cluster, facts);
        Some(Self { schedule: policy.schedule.clone(), threshold: policy.threshold, results })
    }
}

pub fn findings(cluster: &Cluster, facts: &Facts) -> Vec<Finding> {
    let mut findings = missing_programs(cluster, facts);
    findings.extend(BackupStatus::of(cluster, facts).iter().flat_map(|backups| backups.findings(cluster, facts)));
    let Some(JobResults { errors, unscheduled }) = DefragStatus::of(cluster, facts).map(|status| status.results) else {
        return findings;
    };
    let (name, service) = (cluster.name(), ScheduledJob::new(Purpose::Defrag, cluster.kind).service());
    if !unscheduled.is_empty() {
        let message = format!("no defrag timer for {name} is running on {}", list(&unscheduled));
        findings.push(Code::DefragTimerOff.finding(message, Remedy::apply()));
    }
    if !errors.is_empty() {
        let task = format!("mend that; `systemctl start {service}` there tries again");
        let finding = Code::DefragFailed.for_person(format!("the scheduled defragmentation of {name} failed"), task);
        findings.push(finding.details(errors.iter().map(ToString::to_string)));
    }
    findings
}

fn missing_programs(cluster: &Cluster, facts: &Facts) -> Vec<Finding> {
    let members = cluster.members.iter().filter(|_| cluster.managed);
    let lacking = members.filter_map(|member| {
        let (host, facts, mut missing) = (&member.host, facts.hosts.get(&member.host)?, cluster.backup_programs());
        missing.retain(|program| !facts.tools.contains(*program));
        let message = format!("{host} lacks {}, which its backups need", missing.join(" and "));
        (!missing.is_empty())
            .then(|| Code::ProgramMissing.for_person(message, format!("{} there", facts.install_command(&missing))))
    });
    lacking.collect()
}
