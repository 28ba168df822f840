//! What lies beyond the inventory: the members that it leaves out, other clusters, and the backups of a lost one.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;

use super::paths::{NetworkPath, socket};
use super::{Address, DataFiles, Facts, Fleet, HostFacts, Probe};
use crate::diagnostic::Diagnostic;
use crate::etcd::{self, Id, Url};
use crate::host::backup::Label;
use crate::host::paths::Storage;
use crate::spec::{Cluster, Host, KINDS, Member, Spec};

/// A record may come from any worker, and each of its addresses is dialled.
const MOST_ADDRESSES: usize = 32;

#[derive(Clone, Debug, Default)]
pub struct Outside {
    /// The hosts that the members might take over, but whose own cluster still answers, and where.
    pub in_use: BTreeMap<String, String>,
    /// By cluster name, for one that is blank and that no member remembers.
    pub buckets: BTreeMap<&'static str, Result<Vec<Label>, Diagnostic>>,
    /// The peer URLs that accept connections, of members that cannot be stopped. Only for a command that stops all.
    pub listening: BTreeSet<String>,
    /// By cluster name, the hosts whose API servers use another cluster in its place. Only where a plan moves one.
    pub served_elsewhere: BTreeMap<&'static str, BTreeSet<String>>,
}

pub(super) async fn observe(fleet: &Fleet, spec: &Spec, facts: &mut Facts) {
    for cluster in &spec.clusters {
        ask_stored_members(fleet, cluster, facts).await;
    }
    facts.outside.in_use = hosts_in_use(fleet, spec, facts, &[]).await;
}

/// A member that is down still knows the others, which may be serving without it.
async fn ask_stored_members(fleet: &Fleet, cluster: &Cluster, facts: &mut Facts) {
    let kind = cluster.kind;
    let Some(asked) = facts.clusters.get_mut(kind.name) else { return };
    if asked.probes.iter().filter_map(Probe::report).any(|report| report.members.is_some()) {
        return;
    }
    let owner = |member: &Member| facts.hosts.get(&member.host)?.services().get(kind.name)?.data.owner();
    let held: BTreeSet<Id> = cluster.members.iter().filter_map(owner).map(|owner| owner.member).collect();
    let read = cluster.members.iter().filter(|member| owner(member).is_some()).map(async |member| {
        let files = DataFiles { fleet, host: &member.host, storage: &Storage::of(member) };
        Some((member.host.clone(), files.members().await.ok()?))
    });
    let stored: Vec<_> = join_all(read).await.into_iter().flatten().collect();
    let peers = stored.iter().flat_map(|(host, stored)| stored.list.iter().map(|peer| (host.clone(), peer.clone())));
    asked.ask_outsiders(fleet, kind, peers.filter(|(_, peer)| !held.contains(&peer.id)).collect()).await;
    for (host, stored) in stored {
        facts.update_service(&host, kind, |service| service.stored_members = Some(stored));
    }
}

/// Beside blank members, a host may belong to a cluster that was lost, or to one that the inventory leaves out. So may
/// a host of the installation that the members were restored from. Each is asked whether it reaches the members that it
/// knows of. A client host also tries `client_urls`, which are a snapshot's.
pub async fn hosts_in_use(
    fleet: &Fleet,
    spec: &Spec,
    facts: &Facts,
    client_urls: &[String],
) -> BTreeMap<String, String> {
    let records = spec.members().filter_map(|host| facts.hosts.get(&host.name)?.record.as_ref());
    let replaced: BTreeSet<&String> = records.flat_map(|record| &record.descent.replaces).collect();
    let (are_blank, own) = (facts.are_members_blank(spec), addresses_of_members(spec, facts));
    let is_in_doubt =
        |host: &&HostFacts| are_blank || host.record.as_ref().is_some_and(|own| replaced.contains(&own.installation));
    let ask = async |host: &Host| {
        let observed = facts.hosts.get(&host.name).filter(is_in_doubt)?;
        let clusters = || observed.record.iter().flat_map(|record| record.clusters.values());
        let mut urls: Vec<String> =
            clusters().flat_map(|cluster| cluster.members.values()).map(|member| member.peer_url.clone()).collect();
        if observed.record.is_some() || observed.has(&host.layout.ca().certificate) {
            urls.extend(KINDS.iter().filter_map(|kind| observed.api_server_endpoints(kind)).flatten());
            if !host.is_member {
                urls.extend_from_slice(client_urls);
            }
        }
        let recorded = clusters().flat_map(|cluster| cluster.endpoints.clone());
        let mut addresses: BTreeSet<Address> =
            recorded.chain(urls.iter().filter_map(|url| remote_address(url))).collect();
        addresses.retain(|(address, _)| !own.contains(address));
        let tried = addresses.into_iter().take(MOST_ADDRESSES).map(async |address| {
            is_open(fleet, &host.name, &address).await.then(|| (host.name.clone(), socket(&address)))
        });
        join_all(tried).await.into_iter().flatten().next()
    };
    join_all(spec.hosts.iter().map(ask)).await.into_iter().flatten().collect()
}

/// What answers at these is not another site, even if its host refuses the login.
fn addresses_of_members(spec: &Spec, facts: &Facts) -> BTreeSet<String> {
    let mut own: BTreeSet<String> = spec.members().map(|host| host.ssh.host.clone()).collect();
    for member in spec.clusters.iter().flat_map(|cluster| &cluster.members) {
        own.extend(member.listen.map(|address| address.to_string()).into_iter().chain(member.advertise.clone()));
        let urls = member.client_url.iter().chain(&member.peer_url);
        own.extend(urls.filter_map(|url| remote_address(url)).map(|(address, _)| address));
        let observed = facts.hosts.get(&member.host).into_iter().flat_map(|host| &host.network.addresses);
        own.extend(observed.map(|(_, address)| address.to_string()));
    }
    own
}

/// Those of the URLs at which any member's host gets a connection. A member without a quorum may say nothing more.
pub async fn listening(fleet: &Fleet, spec: &Spec, urls: BTreeSet<String>) -> BTreeSet<String> {
    let tried = urls.into_iter().map(async |url| {
        let address = remote_address(&url)?;
        let open = join_all(spec.members().map(|host| is_open(fleet, &host.name, &address))).await;
        open.contains(&true).then_some(url)
    });
    join_all(tried).await.into_iter().flatten().collect()
}

/// Whether an API server's endpoint leads to some other cluster than `own`, as the member's host `asker` finds it.
pub async fn is_another_cluster(fleet: &Fleet, asker: &str, endpoint: &str, own: Id) -> bool {
    let Some(url) = Url::parse(endpoint).filter(|url| !url.is_loopback()) else { return false };
    let (Ok(link), Ok(tls)) = (fleet.link(asker), fleet.tls(asker, url.is_tls)) else { return false };
    if !is_open(fleet, asker, &url.address()).await {
        return false;
    }
    // Without a login, since nothing is known of what listens there. Another CA is another cluster too.
    match async { link.etcd(&url.address(), tls.as_ref(), None).await?.status().await }.await {
        Ok(status) => status.cluster != own,
        Err(error) => matches!(error, etcd::Error::Denied(_)) || tls.is_some_and(|tls| tls.served().is_some()),
    }
}

/// Loopback would lead to the asking host itself.
fn remote_address(url: &str) -> Option<Address> {
    Url::parse(url).filter(|url| !url.is_loopback()).map(|url| url.address())
}

async fn is_open(fleet: &Fleet, from: &str, address: &Address) -> bool {
    let path = NetworkPath { from: from.to_owned(), to: address.0.clone(), address: address.clone() };
    path.connect(fleet).await == Some(Ok(()))
}
