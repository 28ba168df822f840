//! Releases of etcd that are known to be unsafe, past their end of life, or too old for the Kubernetes above them.

use std::collections::BTreeSet;

use super::Case;
use crate::diagnostic::finding::{Code, Finding};
use crate::etcd::known_faults::{self, Advisory};
use crate::kubernetes::kubeadm::version_in;
use crate::observe::Facts;
use crate::runtime::static_pod::ApiServer;
use crate::site::{ClusterState, Disk, MemberState};
use crate::units::count;
use crate::version::Version;

/// Those that the members were seen to have, and not a guess for one that is down.
pub fn running_versions(state: &ClusterState, facts: &Facts) -> BTreeSet<Version> {
    let on_disk = |member: &MemberState| {
        let facts = facts.hosts.get(&member.host.name).filter(|_| member.disk == Disk::Current)?;
        facts.definition(member.kind).release.or_else(|| facts.setup(member.kind)?.version)
    };
    let reported: BTreeSet<Version> = state.health.reports().filter_map(|report| report.status.version).collect();
    if reported.is_empty() { state.members.iter().filter_map(on_disk).collect() } else { reported }
}

/// `3.5.16 lacks the fixes for 14 known faults (3 can lose data)`. `None` if no patch release fixes any.
pub fn known_faults_of(version: Version) -> Option<String> {
    let fixed = Vec::from_iter(known_faults::of(version).into_iter().filter(|one| one.fixed_in.is_some()));
    let losing = match fixed.iter().filter(|one| one.loses_data()).count() {
        0 => String::new(),
        number => format!(" ({number} can lose data)"),
    };
    let fixes = if fixed.len() == 1 { "fix" } else { "fixes" };
    (!fixed.is_empty())
        .then(|| format!("{version} lacks the {fixes} for {}{losing}", count(fixed.len(), "known fault")))
}

pub fn version_risks(Case { facts, state, .. }: Case<'_>) -> Vec<Finding> {
    let (name, versions) = (state.kind.name, running_versions(state, facts));
    let first =
        if state.members.iter().any(MemberState::is_adoptable) { "adopt it with `etcdform apply`, then " } else { "" };
    let upgrade = |to: Version| format!("{first}run `etcdform upgrade --to {to}`");
    let faulty = |version: &Version| {
        let safe = known_faults::first_safe(*version, |_| true);
        let message = format!(
            "in {name}, etcd {}; {safe} is the first release with every fix so far",
            known_faults_of(*version)?
        );
        let faults = known_faults::of(*version).into_iter().map(|one| one.to_string());
        Some(Code::KnownFault.for_person(message, upgrade(safe)).details(faults))
    };
    let Some(oldest) = versions.first().copied() else { return Vec::new() };
    let supported = Version::PINNED.into_iter().find(|pinned| known_faults::ended(*pinned, facts.now).is_none());
    let supported = supported.unwrap_or(Version::DEFAULT);
    let ended = known_faults::ended(oldest, facts.now).map(|day| {
        let message =
            format!("{name} runs etcd {}, which has had no fixes since its end of life on {day}", oldest.short());
        Code::EndOfLife.for_person(message, upgrade(supported))
    });
    let too_old = too_old_for_kubernetes(facts, oldest)
        .map(|message| Code::VersionTooOld.for_person(message, upgrade(supported)));
    versions.iter().filter_map(faulty).chain(ended).chain(too_old).collect()
}

/// Going by the newest API server whose manifest was seen.
pub fn too_old_for_kubernetes(facts: &Facts, etcd: Version) -> Option<String> {
    let releases = facts.hosts.values().filter_map(|host| version_in(ApiServer::manifest(host)?.image_tag()?));
    let kubernetes = releases.max()?;
    let needed = known_faults::needed_by(kubernetes).filter(|needed| etcd < *needed)?;
    Some(format!("Kubernetes {kubernetes} needs etcd {needed} or later, and not {etcd}"))
}

/// For a release that a cluster is about to run.
pub fn data_loss(cluster: &str, version: Version) -> Option<Finding> {
    let losses: Vec<String> =
        known_faults::of(version).iter().filter(|one| one.bars()).map(Advisory::to_string).collect();
    let (least, best) =
        (known_faults::first_safe(version, Advisory::bars), known_faults::first_safe(version, |_| true));
    let message = format!("{cluster} would run etcd {version}, which is known to lose data");
    let task = format!("choose {least} or later; {best} has every known fix");
    (!losses.is_empty()).then(|| Code::KnownFault.for_person(message, task).details(losses))
}
