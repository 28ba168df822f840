//! What breaks Patroni before 4.1.1 where etcd's own authentication is on.

use super::draft::Draft;
use super::effects::{Interruption, Stop};
use super::{Change, Consequence};
use crate::refusal::{Reason, Refusal};
use crate::site::{ClusterState, Liveness};
use crate::version::Version;

const FIRST_FIT: [u32; 3] = [4, 1, 1];

/// These releases began to ask a login for calls that it made without one.
pub(super) fn asks_for_login(etcd: Version) -> bool {
    let firsts = [Version::v3(4, 42), Version::v3(5, 28), Version::v3(6, 9)];
    etcd >= Version::v3(7, 0) || firsts.iter().any(|first| first.series() == etcd.series() && etcd >= *first)
}

/// A member that restarts forgets its tokens, and these releases say so in words that it does not know.
fn keeps_stale_token(etcd: Version) -> bool {
    etcd >= Version::v3(6, 0)
}

fn is_unfit(patroni: &str) -> bool {
    patroni.split('.').map_while(|number| number.parse::<u32>().ok()).lt(FIRST_FIT)
}

/// Why it cannot be counted on with this etcd.
pub(super) fn fault(etcd: Version, patroni: &str) -> Option<&'static str> {
    match () {
        () if !is_unfit(patroni) => None,
        () if keeps_stale_token(etcd) => Some("before 4.1.1, it may never log in again once a member has restarted"),
        () => {
            asks_for_login(etcd).then_some("before 4.1.1, it works with this etcd only if it has `use_proxies: true`")
        }
    }
}

/// Those that are connected, each with its version.
pub(super) fn unfit_clients(draft: &Draft<'_>, cluster: &str) -> Vec<String> {
    let connected = draft.given.facts.clients.connections.get(cluster).into_iter().flat_map(|own| &own.clients);
    let patronis = connected.filter_map(|client| Some((client.label(), client.patroni_version.as_ref()?)));
    patronis.filter(|(_, version)| is_unfit(version)).map(|(label, version)| format!("{label} is {version}")).collect()
}

/// A repair goes ahead, and says what it costs.
pub(super) fn mind_restarts(draft: &mut Draft<'_>, state: &ClusterState) -> Result<(), Refusal> {
    let (cluster, clients) = (state.kind.name, unfit_clients(draft, state.kind.name));
    let before = draft.observed.cluster(state.kind).map(|seen| &seen.members[..]).unwrap_or_default();
    let is_affected = before.iter().chain(&state.members).any(|member| keeps_stale_token(member.version));
    if clients.is_empty() || !is_affected || draft.given.facts.clients.authentication.get(cluster) != Some(&true) {
        return Ok(());
    }
    let serves = |host: &String| before.iter().any(|own| own.host.name == *host && own.liveness == Liveness::Serving);
    let own = draft.plan.changes().filter(|change| change.cluster() == Some(state.kind) && serves(&change.host));
    let stops: Vec<Stop> = own.filter_map(|change: &Change| change.effects().stops).collect();
    let is_routine = |stop: &Stop| matches!(stop, Stop::Member { how: Interruption::Restart | Interruption::Hold, .. });
    if stops.iter().any(is_routine) && !draft.given.request.allow_downtime {
        return Err(Reason::Stranded
            .refuse(format!("Patroni before 4.1.1 may never log in again once a member of {cluster} has restarted"))
            .details(clients)
            .hint(
                "upgrade Patroni; or run `patronictl pause`, pass --allow-downtime, and restart Patroni afterwards",
            ));
    }
    if stops.iter().any(|stop| is_routine(stop) || *stop == Stop::WholeCluster) {
        draft.foretell(Consequence::PatroniNeedsRestart { clients });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_series_has_its_first_release_that_asks_for_a_login() {
        let releases = [(4, 41), (4, 42), (5, 27), (5, 28), (6, 8), (6, 9), (7, 0)];
        let asks = releases.map(|(minor, patch)| asks_for_login(Version::v3(minor, patch)));
        assert_eq!(asks, [false, true, false, true, false, true, true]);
        assert_eq!(["3.0.2", "4.1", "4.1.0", "4.1.1", "4.10.0"].map(is_unfit), [true, true, true, false, false]);
    }
}
