//! Asks members older than 3.6 what may stand in the way of an upgrade. No other command does, since it reads the whole log.

use std::time::Duration;

use futures::future::join_all;

use crate::etcd;
use crate::host::paths::Storage;
use crate::host::v2;
use crate::observe::legacy::{Legacies, Legacy};
use crate::observe::{Facts, Fleet, revocation};
use crate::runtime::{Programs, Runtime, Tool};
use crate::snapshot;
use crate::spec::{Kind, Member, Spec};
use crate::version::Version;

const CHECK_DEADLINE: Duration = Duration::from_secs(180);

/// `to` is the release that the command line asks for.
pub(super) async fn observe(fleet: &Fleet, spec: &Spec, facts: &Facts, to: Option<Version>) -> Legacies {
    let members = spec.clusters.iter().flat_map(|cluster| cluster.members.iter().map(|member| (cluster.kind, member)));
    let asked = members.map(async |(kind, member)| {
        let mut legacy = ask(fleet, spec, facts, kind, member).await?;
        // No call of etcd's gives this list, and a snapshot is the whole database.
        if may_leave_v2(spec, facts, to) {
            let snapshot = snapshot::read_live(fleet, kind, &member.host, ()).await;
            legacy.removed_members = snapshot.ok().map(|(verified, ())| verified.contents.removed_members);
            let host = facts.hosts.get(&member.host)?;
            legacy.old_revocation_lists = revocation::in_old_forms(fleet, host, kind, member).await;
        }
        Some(((kind.name, member.host.clone()), legacy))
    });
    join_all(asked).await.into_iter().flatten().collect()
}

/// Without `to`, the target is that of an unfinished upgrade, or else the newest release that is stated or runs.
fn may_leave_v2(spec: &Spec, facts: &Facts, to: Option<Version>) -> bool {
    let is_unfinished =
        facts.hosts.values().any(|host| host.record.as_ref().is_some_and(|own| own.operation.is_some()));
    let reports = facts.clusters.values().flat_map(|cluster| &cluster.probes).filter_map(|probe| probe.report());
    let running = reports.filter_map(|report| report.status.version);
    let newest = spec.clusters.iter().filter_map(|cluster| cluster.version).chain(running).max();
    to.is_none() && is_unfinished || to.or(newest) >= Some(v2::GONE_IN)
}

async fn ask(fleet: &Fleet, spec: &Spec, facts: &Facts, kind: &'static Kind, member: &Member) -> Option<Legacy> {
    let host = &member.host;
    let version = facts.clusters.get(kind.name)?.on(host)?.report()?.status.version?;
    if version >= v2::GONE_IN {
        return None;
    }
    let mut legacy = Legacy { serves_v2_keys: serves_v2_keys(fleet, kind, host).await.ok(), ..Legacy::default() };
    if version < Version::v3(5, 0) {
        legacy.auth_enabled = async { fleet.client(kind, host).await?.auth_enabled().await }.await.ok();
    }
    if version >= v2::FIRST_CHECKER {
        let (layout, observed) = (&spec.host(host)?.layout, facts.hosts.get(host)?);
        let in_image = match observed.runtime(kind).programs() {
            Programs::Image(pod) => pod.tool(observed, layout, version, Tool::Etcdutl),
            Programs::Releases => None,
        };
        let script = v2::check(&in_image.unwrap_or_else(|| layout.tool(version, Tool::Etcdutl)), &Storage::of(member));
        let output = fleet.run_for_text(host, &script, CHECK_DEADLINE).await.unwrap_or_default();
        legacy.v2_traces = v2::read(&output).ok();
    }
    Some(legacy)
}

async fn serves_v2_keys(fleet: &Fleet, kind: &'static Kind, host: &str) -> Result<bool, etcd::Error> {
    etcd::http::has_v2_keys(&fleet.page(kind, host, etcd::http::V2_KEYS_PAGE).await?)
}
