//! The second look, at members that do not serve and clusters with an alarm. A healthy cluster is asked nothing.

use futures::future::join_all;

use super::{Data, DataFiles, Facts, Fleet, HOST_DEADLINE, Probe};
use crate::etcd::last_words::{Fatal, LastWords};
use crate::host::paths::Storage;
use crate::host::wal::Owner;
use crate::secret::HIDDEN;
use crate::spec::{Cluster, Member, Spec};

pub(super) async fn observe(fleet: &Fleet, spec: &Spec, facts: &mut Facts) {
    let members = spec.clusters.iter().flat_map(|cluster| cluster.members.iter().map(move |member| (cluster, member)));
    let seen: &Facts = facts;
    let look = async |(cluster, member)| (cluster, member, examine(fleet, seen, cluster, member).await);
    for (cluster, member, (mut words, revision)) in join_all(members.map(look)).await {
        words.iter_mut().filter(|words| spec.secrets.are_in(&words.line)).for_each(|words| words.line = HIDDEN.into());
        facts.update_service(&member.host, cluster.kind, |service| {
            (service.last_words, service.database_revision) = (words, revision);
        });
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

/// A member's last words, and the revision in its database if that may hold writes which no serving member has.
async fn examine(fleet: &Fleet, facts: &Facts, cluster: &Cluster, member: &Member) -> (Option<LastWords>, Option<i64>) {
    let (kind, host, storage) = (cluster.kind, &member.host, Storage::of(member));
    let (Some(observed), Some(probes)) = (facts.hosts.get(host), facts.clusters.get(kind.name)) else {
        return (None, None);
    };
    if probes.on(host).is_some_and(|probe| probe.report().is_some()) {
        return (None, None);
    }
    let (service, mut words) = (observed.service(kind), None);
    // What it says on an empty folder is no news.
    if (service.crashing || service.process.is_some()) && service.data != Data::None {
        let log = fleet.run_for_text(host, &observed.runtime(kind).last_words(), HOST_DEADLINE).await;
        words = LastWords::of(&log.unwrap_or_default());
    }
    let is_silent = probes.probes.iter().all(|probe| probe.report().is_none());
    let serving = || probes.probes.iter().filter_map(Probe::report).filter(|report| report.serving);
    let is_outside = |owner: Owner| serving().all(|report| report.status.cluster != owner.cluster);
    let is_beside_another = serving().next().is_some() && service.data.owner().is_some_and(is_outside);
    let mut records = facts.hosts.values().filter_map(|host| host.record.as_ref()?.clusters.get(kind.name));
    let is_evicted = service.data.owner().is_some_and(|own| records.any(|record| record.evicted.contains(&own.member)));
    let revision = match (is_silent || is_beside_another || is_evicted) && observed.has(&storage.database()) {
        true => DataFiles { fleet, host, storage: &storage }.revision().await,
        false => None,
    };
    (words, revision)
}
