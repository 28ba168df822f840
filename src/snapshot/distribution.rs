//! The snapshots that k3s and RKE2 take themselves, and the token without which they cannot restore one.

use std::time::Duration;

use futures::future::join_all;

use super::{Located, Source};
use crate::diagnostic::Diagnostic;
use crate::host::shell::SNAPSHOTS;
use crate::kubernetes::distribution::Embedded;
use crate::observe::{Facts, Fleet};
use crate::script::call;
use crate::secret::Secret;
use crate::spec::KINDS;
use crate::units::Timestamp;

const DEADLINE: Duration = Duration::from_secs(60);

fn servers(facts: &Facts) -> impl Iterator<Item = (&String, &Embedded)> {
    facts.hosts.iter().filter_map(|(host, own)| Some((host, own.embedded(KINDS.first()?)?)))
}

/// Oldest first, each with its time, and the servers that could not be read. `None` for any other cluster.
pub async fn list(fleet: &Fleet, facts: &Facts) -> Option<(Vec<(Timestamp, Located)>, Vec<Diagnostic>)> {
    let folders: Vec<_> = servers(facts).filter_map(|(host, own)| Some((host, own.snapshot_dir()?))).collect();
    let on_host = async |(host, folder): &(&String, String)| {
        let reply =
            fleet.run_for_text(host, &call!(SNAPSHOTS, "list_files", folder), DEADLINE).await.map_err(|error| {
                Diagnostic::new(format!("cannot list the snapshots on {host}: {}", error.diagnostic.message))
            })?;
        let entry = |line: &str| {
            let (size, name) = line.split_once(" ./")?;
            let source = Source::Host { host: (*host).clone(), path: format!("{folder}/{name}") };
            Some((time_in(name)?, Located::new(source, size.parse().ok()?)))
        };
        Ok::<Vec<_>, Diagnostic>(reply.lines().filter_map(entry).collect())
    };
    let (mut found, mut unread) = (Vec::new(), Vec::new());
    for listing in join_all(folders.iter().map(on_host)).await {
        listing.map_or_else(|problem| unread.push(problem), |listed| found.extend(listed));
    }
    found.sort_by_key(|(time, _)| *time);
    (!folders.is_empty()).then_some((found, unread))
}

/// They are named `PREFIX-NODE-UNIXTIME`, with `.zip` if they are compressed.
fn time_in(name: &str) -> Option<Timestamp> {
    name.trim_end_matches(".zip").rsplit_once('-')?.1.parse().ok()
}

pub(super) fn is_named_so(text: &str) -> bool {
    // Any smaller number is no time of this century.
    !text.contains('/') && time_in(text).is_some_and(|time| time > 1_000_000_000)
}

/// Each server's, by its place.
pub async fn tokens(fleet: &Fleet, facts: &Facts) -> Vec<(String, Secret)> {
    let read = async |(host, embedded): (&String, &Embedded)| {
        let path = embedded.token_file()?;
        let text = fleet.run_for_text(host, &call!(SNAPSHOTS, "read_token", path), DEADLINE).await.ok()?;
        Some((format!("{host}:{path}"), Secret::new(text)))
    };
    join_all(servers(facts).map(read)).await.into_iter().flatten().collect()
}
