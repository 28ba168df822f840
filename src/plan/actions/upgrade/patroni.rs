//! With authentication on, some patch releases began to ask a login for calls that Patroni made without one.

use super::goal::Route;
use crate::plan::Consequence;
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::version::Version;

const FIRST_FIT_PATRONI: [u32; 3] = [4, 1, 1];

fn asks_for_login(version: Version) -> bool {
    let firsts = [Version::v3(4, 42), Version::v3(5, 28), Version::v3(6, 9)];
    version >= Version::v3(7, 0) || firsts.iter().any(|first| first.series() == version.series() && version >= *first)
}

fn is_unfit(patroni: &str) -> bool {
    patroni.split('.').map_while(|number| number.parse::<u32>().ok()).lt(FIRST_FIT_PATRONI)
}

/// With authentication on.
pub fn breaks_patroni(etcd: Version, patroni: &str) -> bool {
    asks_for_login(etcd) && is_unfit(patroni)
}

pub(super) fn require_none_breaks(draft: &mut Draft<'_>, route: &Route) -> Result<(), Refusal> {
    let (cluster, clients) = (route.state.kind.name, &draft.given.facts.clients);
    let Some(first) = route.steps.iter().find(|step| asks_for_login(**step)) else { return Ok(()) };
    if asks_for_login(route.running.oldest) {
        return Ok(());
    }
    draft.plan.tightens_authentication.push(cluster);
    if clients.authentication.get(cluster) != Some(&true) {
        return Ok(());
    }
    let connected = clients.connections.get(cluster).into_iter().flat_map(|own| &own.clients);
    let patronis = connected.filter_map(|client| Some((client.label(), client.patroni_version.as_ref()?)));
    let unfit: Vec<String> = patronis
        .filter(|(_, version)| is_unfit(version))
        .map(|(label, version)| format!("{label} is {version}"))
        .collect();
    if unfit.is_empty() {
        draft.foretell(Consequence::LoginNeededForMore { cluster });
        return Ok(());
    }
    Err(Reason::Stranded
        .refuse(format!("with authentication on, etcd {first} would break Patroni before 4.1.1"))
        .details(unfit)
        .hint("upgrade Patroni first, and restart it"))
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
