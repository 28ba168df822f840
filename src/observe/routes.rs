//! The address from which a member dials each other member. Peers check that address against its certificate.

use std::collections::BTreeSet;
use std::net::IpAddr;

use futures::future::join_all;

use super::{Facts, Fleet, HOST_DEADLINE, script};
use crate::env_file;
use crate::spec::Spec;

/// The members' addresses as far as the inventory gives them, which the first round trip can ask about.
pub(super) fn known_beforehand(spec: &Spec) -> BTreeSet<IpAddr> {
    let members = spec.clusters.iter().flat_map(|cluster| &cluster.members);
    let given = members.flat_map(|member| {
        let in_url = member.peer_url.as_deref().and_then(env_file::address).map(|(host, _)| host);
        [member.listen.map(|address| address.to_string()), member.advertise.clone(), in_url]
    });
    let all = given.flatten().chain(spec.members().map(|host| host.ssh.host.clone()));
    all.filter_map(|name| name.parse().ok()).collect()
}

/// Asks about the names and addresses in the members' peer URLs that the first round trip did not cover.
pub(super) async fn complete(fleet: &Fleet, spec: &Spec, facts: &mut Facts) {
    let mut names = BTreeSet::new();
    for (cluster, host) in spec.clusters.iter().flat_map(|cluster| spec.members().map(move |host| (cluster, host))) {
        let settings = facts.hosts.get(&host.name).map(|host| host.settings(cluster.kind)).unwrap_or_default();
        let urls = settings.get("ETCD_INITIAL_ADVERTISE_PEER_URLS").map(|urls| env_file::addresses(urls));
        names.extend(urls.into_iter().flatten().map(|(name, _)| name));
        names.extend(cluster.member(&host.name).and_then(|member| member.advertise.clone()));
    }
    let asked = known_beforehand(spec);
    names.retain(|name| !name.parse().is_ok_and(|address| asked.contains(&address)));
    if names.is_empty() {
        return;
    }
    let members = facts.hosts.iter_mut().filter(|(host, _)| spec.host(host).is_some_and(|host| host.is_member));
    let ask = members.map(async |(host, observed)| {
        let reply = fleet.run_for_text(host, &script::observe_routes(&names), HOST_DEADLINE).await.unwrap_or_default();
        observed.sources.extend(reply.lines().filter_map(source));
    });
    join_all(ask).await;
}

/// Reads a line of `ip -o route get`, which may have a name before it.
pub(super) fn source(line: &str) -> Option<(String, IpAddr)> {
    let mut words = line.split_whitespace().skip_while(|word| *word == "local");
    Some((words.next()?.to_owned(), words.skip_while(|word| *word != "src").nth(1)?.parse().ok()?))
}
