//! `status` in Prometheus's text format. Every metric is a gauge, and what is unknown has no sample.

use indexmap::IndexMap;

use super::status::{ClusterReport, MemberReport, Report};
use crate::spec::ClientTls;

type Labels<'a> = [(&'static str, &'a str)];

/// The samples of each metric, which the format wants together.
#[derive(Default)]
struct Metrics(IndexMap<(&'static str, &'static str), String>);

impl Metrics {
    fn add(&mut self, name: &'static str, help: &'static str, labels: &Labels<'_>, value: impl ToString) {
        let escape = |text: &str| text.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        let labels: Vec<String> = labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
        *self.0.entry((name, help)).or_default() +=
            &format!("etcdform_{name}{{{}}} {}\n", labels.join(","), value.to_string());
    }

    fn flag(&mut self, name: &'static str, help: &'static str, labels: &Labels<'_>, value: bool) {
        self.add(name, help, labels, u8::from(value));
    }

    fn known(&mut self, name: &'static str, help: &'static str, labels: &Labels<'_>, value: Option<impl ToString>) {
        value.into_iter().for_each(|value| self.add(name, help, labels, value));
    }

    fn text(&self) -> String {
        let family = |((name, help), samples): (&(&str, &str), &String)| {
            format!("# HELP etcdform_{name} {help}\n# TYPE etcdform_{name} gauge\n{samples}")
        };
        self.0.iter().map(family).collect()
    }

    fn cluster(&mut self, site: &str, cluster: &ClusterReport) {
        let labels = [("site", site), ("cluster", cluster.name)];
        self.known("cluster_has_quorum", "Whether a majority serves.", &labels, cluster.has_quorum.map(u8::from));
        self.known("cluster_failures_tolerated", "Members that may still fail.", &labels, cluster.failures_tolerated);
        let is_encrypted = cluster.peer_tls.zip(cluster.client_tls).map(|tls| u8::from(tls == (true, ClientTls::Tls)));
        self.known("cluster_encrypted", "Whether peers and clients must use TLS.", &labels, is_encrypted);
        for alarm in ["NOSPACE", "CORRUPT"] {
            let labels = [&labels[..], &[("alarm", alarm)]].concat();
            let is_raised = cluster.has_quorum.map(|_| u8::from(cluster.alarms.iter().any(|own| own == alarm)));
            self.known("cluster_alarm", "Whether the alarm is raised.", &labels, is_raised);
        }
        for member in &cluster.members {
            self.member(&[&labels[..], &[("host", &member.host)]].concat(), member);
        }
        self.jobs(&labels, cluster);
    }

    fn jobs(&mut self, labels: &Labels<'_>, cluster: &ClusterReport) {
        // A host that was not observed may hold the only record of a run.
        let never = cluster.is_all_seen.then_some(0);
        let drilled = cluster.drills.last_good.as_ref().map(|drill| drill.time).or(never);
        self.known(
            "backup_last_drill_timestamp_seconds",
            "When the last good restore drill ended, or 0.",
            labels,
            drilled,
        );
        let failed = cluster.drills.last_failed.as_ref().map(|_| 1).or(drilled.map(|_| 0));
        self.known("backup_drill_failed", "Whether a later drill failed.", labels, failed);
        let members = |number: usize| (number > 0 || cluster.is_all_seen).then_some(number);
        let failing = cluster.defrag.as_ref().and_then(|defrag| members(defrag.results.errors.len()));
        self.known("defrag_failing_members", "Members whose last defragmentation failed.", labels, failing);
        self.flag("backup_policy", "Whether the inventory schedules backups.", labels, cluster.backups.is_some());
        let Some(backups) = &cluster.backups else { return };
        let good = backups.last_good.as_ref().map(|good| good.time).or(never);
        self.known("backup_last_success_timestamp_seconds", "When the last good backup began, or 0.", labels, good);
        let overdue = (good.is_some() && !backups.is_partly_hidden).then_some(u8::from(backups.overdue));
        self.known("backup_overdue", "Whether a tick has passed without a backup.", labels, overdue);
        let lost = backups.unconfirmed.is_none().then_some(u8::from(backups.lost));
        self.known("backup_lost", "Whether the latest backup is missing or damaged.", labels, lost);
        self.known("backup_failing_members", "Members whose last run failed.", labels, members(backups.errors.len()));
        self.known(
            "backup_unscheduled_members",
            "Members whose timer is off.",
            labels,
            members(backups.unscheduled.len()),
        );
    }

    fn member(&mut self, labels: &Labels<'_>, member: &MemberReport) {
        let version = member.version.map(|version| version.to_string()).unwrap_or_default();
        let about = [labels, &[("name", &member.name), ("state", member.state), ("version", &version)]].concat();
        self.add("member_info", "The member's name, state and version.", &about, 1);
        self.known("member_ready", "Whether the member serves.", labels, member.ready.map(u8::from));
        self.known(
            "member_is_leader",
            "Whether the member leads.",
            labels,
            member.ready.map(|_| u8::from(member.is_leader)),
        );
        self.known("member_lag_entries", "Log entries by which it trails the furthest member.", labels, member.lag);
        self.known("member_revision", "The revision of its store.", labels, member.revision);
        self.known("member_db_size_bytes", "The size of its database file.", labels, member.db_size);
        self.known("member_db_in_use_bytes", "The part of that file that holds data.", labels, member.db_size_in_use);
        self.add("member_quota_bytes", "The size at which etcd refuses writes.", labels, member.quota);
        let expiry = member.certificate_expires_at;
        self.known("member_certificate_expiry_timestamp_seconds", "When its certificate expires.", labels, expiry);
    }
}

pub fn text(report: &Report) -> String {
    let (mut metrics, labels) = (Metrics::default(), [("site", report.site.as_str())]);
    metrics.flag("healthy", "Whether nothing needs attention.", &labels, report.healthy);
    metrics.add("findings", "Things that need attention.", &labels, report.findings.len());
    metrics.add("status_timestamp_seconds", "When the hosts were observed.", &labels, report.observed_at);
    report.clusters.iter().for_each(|cluster| metrics.cluster(&report.site, cluster));
    metrics.text()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_grouped_under_one_heading_and_labels_stay_text() {
        let mut metrics = Metrics::default();
        metrics.add("a", "A.", &[("x", "q\"\\\n")], 1);
        metrics.known("b", "B.", &[], None::<u64>);
        metrics.flag("c", "C.", &[("x", "1"), ("y", "2")], false);
        metrics.add("a", "A.", &[("x", "2")], 2);
        let expected = r#"# HELP etcdform_a A.
# TYPE etcdform_a gauge
etcdform_a{x="q\"\\\n"} 1
etcdform_a{x="2"} 2
# HELP etcdform_c C.
# TYPE etcdform_c gauge
etcdform_c{x="1",y="2"} 0
"#;
        assert_eq!(metrics.text(), expected);
    }
}
