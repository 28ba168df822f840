//! With authentication on, some patch releases began to ask a login for calls that Patroni made without one.

use super::goal::Route;
use crate::plan::Consequence;
use crate::plan::draft::Draft;
use crate::plan::patroni::{asks_for_login, unfit_clients};
use crate::refusal::{Reason, Refusal};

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
    let unfit = unfit_clients(draft, cluster);
    if unfit.is_empty() {
        draft.foretell(Consequence::LoginNeededForMore { cluster });
        return Ok(());
    }
    Err(Reason::Stranded
        .refuse(format!("with authentication on, etcd {first} would break Patroni before 4.1.1"))
        .details(unfit)
        .hint("upgrade Patroni first, and restart it"))
}
