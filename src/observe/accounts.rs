//! Each cluster's users and roles, and whether the inventory's passwords log in.

use std::collections::BTreeMap;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Facts, Fleet};
use crate::etcd::access::Accounts;
use crate::etcd::{self, Login};
use crate::spec::{Identity, Kind, Spec};

/// By cluster name. One without a member that serves is left out.
pub type AccountsByCluster = BTreeMap<&'static str, Result<Accounts, etcd::Error>>;

/// Only where the inventory has `etcd_auth`, since each password costs a member a tenth of a second.
pub async fn observe(fleet: &Fleet, spec: &Spec, facts: &Facts) -> AccountsByCluster {
    let Some(auth) = &spec.auth else { return BTreeMap::new() };
    let mut logins: BTreeMap<_, _> =
        auth.users.iter().filter_map(|(name, user)| Some((name.clone(), user.password.clone()?))).collect();
    if let Identity::Password { user, password } = &spec.certificates.identity {
        logins.insert(user.clone(), password.clone());
    }
    let logins = Vec::from_iter(logins);
    let of_cluster = async |kind: &'static Kind| Some((kind.name, read(fleet, facts, kind, &logins).await?));
    join_all(spec.clusters.iter().map(|cluster| of_cluster(cluster.kind))).await.into_iter().flatten().collect()
}

/// `None` if no member serves.
pub async fn read(
    fleet: &Fleet,
    facts: &Facts,
    kind: &Kind,
    logins: &[Login],
) -> Option<Result<Accounts, etcd::Error>> {
    const LOGINS_AT_ONCE: usize = 4;
    let mut probes = facts.clusters.get(kind.name)?.probes.iter();
    let probe =
        probes.find(|probe| probe.report().is_some_and(|report| report.serving && !report.status.is_learner))?;
    let reading = async {
        let client = &probe.client(fleet).await?;
        let mut accounts = client.accounts().await?;
        let known = logins.iter().filter(|(user, _)| accounts.is_enabled && accounts.users.contains_key(user));
        let tried = stream::iter(known)
            .map(async |login| client.refuses(login).await.map(|is_refused| is_refused.then(|| login.0.clone())));
        let refused: Vec<Option<String>> = tried.buffered(LOGINS_AT_ONCE).try_collect().await?;
        accounts.have_other_password = refused.into_iter().flatten().collect();
        Ok(accounts)
    };
    Some(fleet.in_time(reading).await.unwrap_or_else(|allowance| Err(etcd::Error::silence(allowance))))
}
