//! The second look, at members that do not serve and clusters with an alarm. A healthy cluster is asked nothing.

use futures::future::join_all;

use super::{Data, DataFiles, Facts, Fleet, HOST_DEADLINE, Probe, compaction};
use crate::etcd::complaint::Complaint;
use crate::etcd::last_words::{Fatal, LastWords};
use crate::etcd::{NO_SPACE, log};
use crate::host::paths::Storage;
use crate::host::wal::Owner;
use crate::kubernetes::KUBELET_UNIT;
use crate::runtime::systemd;
use crate::secret::HIDDEN;
use crate::spec::{Cluster, Member, Spec};

pub(super) async fn observe(fleet: &Fleet, spec: &Spec, facts: &mut Facts) {
    let members = spec.clusters.iter().flat_map(|cluster| cluster.members.iter().map(move |member| (cluster, member)));
    let seen: &Facts = facts;
    let look = async |(cluster, member)| (cluster, member, examine(fleet, seen, cluster, member).await);
    for (cluster, member, mut found) in join_all(members.map(look)).await {
        let words = found.words.iter_mut().map(|words| &mut words.line);
        let quotes = words.chain(found.complaint.iter_mut().map(|own| &mut own.line)).chain(&mut found.of_kubelet);
        quotes.filter(|line| spec.secrets.are_in(line)).for_each(|line| *line = HIDDEN.into());
        facts.update_service(&member.host, cluster.kind, |service| {
            (service.last_words, service.database_revision) = (found.words, found.revision);
            (service.complaint, service.kubelets_last_words) = (found.complaint, found.of_kubelet);
        });
    }
    let mut reports = facts.clusters.values().flat_map(|cluster| &cluster.probes).filter_map(Probe::report);
    if reports.any(|report| report.status.alarms().any(|alarm| alarm == NO_SPACE)) {
        facts.uncompacted = compaction::observe(fleet, spec, facts).await;
    }
    for (name, cluster) in &facts.clusters {
        let has_alarm =
            cluster.probes.iter().filter_map(Probe::report).any(|report| report.status.alarms().count() > 0);
        let mut words = facts.hosts.values().filter_map(|host| host.services().get(name)?.last_words.as_ref());
        if has_alarm || words.any(|words| words.fatal == Fatal::Inconsistent) {
            facts.comparisons.extend(cluster.compare(fleet).await.map(|comparison| (*name, comparison)));
        }
    }
}

#[derive(Default)]
struct Symptoms {
    words: Option<LastWords>,
    complaint: Option<Complaint>,
    of_kubelet: Option<String>,
    /// That in its database, if that may hold writes which no serving member has.
    revision: Option<i64>,
}

async fn examine(fleet: &Fleet, facts: &Facts, cluster: &Cluster, member: &Member) -> Symptoms {
    let (kind, host, storage) = (cluster.kind, &member.host, Storage::of(member));
    let (Some(observed), Some(probes)) = (facts.hosts.get(host), facts.clusters.get(kind.name)) else {
        return Symptoms::default();
    };
    let read =
        async |script| log::unwrapped(&fleet.run_for_text(host, &script, HOST_DEADLINE).await.unwrap_or_default());
    let (service, mut found) = (observed.service(kind), Symptoms::default());
    if service.pod.is_some() && !observed.runs_kubelet {
        found.of_kubelet = kubelets_last_words(&read(systemd::log_of(KUBELET_UNIT)).await);
    }
    if let Some(report) = probes.on(host).and_then(Probe::report) {
        if !report.serving && !report.status.is_learner {
            found.complaint = Complaint::of(&read(observed.runtime(kind).logs()).await);
        }
        return found;
    }
    // What etcdform's own unit says on an empty folder is no news.
    if (service.crashing || service.process.is_some())
        && (service.data != Data::None || observed.has_foreign_unit(kind))
    {
        let log = read(observed.runtime(kind).last_words()).await;
        (found.words, found.complaint) = (LastWords::of(&log), Complaint::of(&log));
    }
    let is_silent = probes.probes.iter().all(|probe| probe.report().is_none());
    let serving = || probes.probes.iter().filter_map(Probe::report).filter(|report| report.serving);
    let is_outside = |owner: Owner| serving().all(|report| report.status.cluster != owner.cluster);
    let is_beside_another = serving().next().is_some() && service.data.owner().is_some_and(is_outside);
    let mut records = facts.hosts.values().filter_map(|host| host.record.as_ref()?.clusters.get(kind.name));
    let is_evicted = service.data.owner().is_some_and(|own| records.any(|record| record.evicted.contains(&own.member)));
    found.revision = match (is_silent || is_beside_another || is_evicted) && observed.has(&storage.database()) {
        true => DataFiles { fleet, host, storage: &storage }.revision().await,
        false => None,
    };
    found
}

/// Its last error, without what its logger puts in front.
fn kubelets_last_words(log: &str) -> Option<String> {
    log.contains("Main process exited, code=exited").then_some(())?;
    let line = log.lines().rfind(|line| line.starts_with(['E', 'F']) && line.contains("] "))?;
    Some(line.split_once("] ")?.1.chars().take(300).collect())
}
