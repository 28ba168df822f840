//! Whether anything compacts a cluster's history. Where nothing does, the database grows with every write.

use std::collections::BTreeSet;

use futures::future::join_all;

use super::{Facts, Fleet, HostFacts};
use crate::etcd::settings;
use crate::spec::{Cluster, Spec};

/// Kubernetes' API servers compact by themselves, and agree on it through this key.
const API_SERVERS_KEY: &[u8] = b"compact_rev_key";

/// Names of clusters.
pub type Uncompacted = BTreeSet<&'static str>;

/// It asks a member only if none of them compacts.
pub async fn observe(fleet: &Fleet, spec: &Spec, facts: &Facts) -> Uncompacted {
    let ask = async |cluster: &Cluster| {
        let kind = cluster.kind;
        let hosts = || cluster.members.iter().filter_map(|member| facts.hosts.get(&member.host));
        let compacts = |host: &HostFacts| {
            settings::compacts(&host.settings(kind)) || host.pod(kind).is_some() || host.embedded(kind).is_some()
        };
        if hosts().any(compacts) || spec.hosts.iter().any(|host| host.is_control_plane) {
            return None;
        }
        let mut probes = facts.clusters.get(kind.name)?.probes.iter();
        let probe = probes.find(|probe| probe.report().is_some_and(|own| own.serving && !own.status.is_learner))?;
        let read = fleet.in_time(async { probe.client(fleet).await?.get(API_SERVERS_KEY).await }).await;
        read.ok()?.ok()?.is_none().then_some(kind.name)
    };
    join_all(spec.clusters.iter().map(ask)).await.into_iter().flatten().collect()
}
