//! Who is connected to each cluster now, and which API servers are ready.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use futures::future::join_all;
use serde::Serialize;

use super::{Facts, Fleet, HOST_DEADLINE, HostFacts};
use crate::runtime::static_pod::ApiServer;
use crate::script::{Functions, Script, call};
use crate::spec::{Host, KINDS, Kind, Spec};

static CONNECTIONS: Functions = Functions(include_str!("connections.sh"));

/// What only some commands ask about the clients.
#[derive(Clone, Debug, Default)]
pub struct Clients {
    /// By cluster name.
    pub connections: BTreeMap<&'static str, Connections>,
    /// By host, whether it is ready.
    pub api_servers: BTreeMap<String, bool>,
    /// By cluster name, whether etcd's own authentication is on.
    pub authentication: BTreeMap<&'static str, bool>,
}

#[derive(Clone, Debug, Default)]
pub struct Connections {
    /// Those with the most connections first.
    pub clients: Vec<Connected>,
    pub listeners: Vec<Listener>,
    /// The members' hosts whose connections could not be listed.
    pub unseen: Vec<String>,
}

/// One program at one address, as far as they can be told apart.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Connected {
    pub address: IpAddr,
    /// Both are known only on the inventory's hosts.
    pub host: Option<String>,
    pub program: Option<String>,
    /// Set for Patroni, whose version decides which etcd it can use.
    pub patroni_version: Option<String>,
    pub connections: usize,
}

/// One address at which a member takes clients.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    pub host: String,
    pub address: SocketAddr,
    /// With those that wait to be accepted.
    pub connections: usize,
    /// On the member's open files.
    pub file_limit: Option<usize>,
}

impl Connected {
    pub fn label(&self) -> String {
        let place = self.host.clone().unwrap_or_else(|| self.address.to_string());
        self.program.as_ref().map_or_else(|| place.clone(), |program| format!("{program} on {place}"))
    }
}

/// What one host said.
#[derive(Default)]
struct Sockets<'a> {
    /// Each connection's end on this host, and its other end.
    open: Vec<(SocketAddr, SocketAddr)>,
    /// By the end on this host, the program's name and process ID.
    owners: BTreeMap<SocketAddr, (&'a str, u32)>,
    patronis: BTreeMap<u32, &'a str>,
    file_limits: BTreeMap<&'a str, usize>,
}

impl<'a> Sockets<'a> {
    fn read(text: &'a str) -> Self {
        let mut sockets = Self::default();
        for line in text.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["open", _, _, local, remote, ..] => {
                    let Some((local, remote)) = socket(local).zip(socket(remote)) else { continue };
                    sockets.open.push((local, remote));
                    let pid = || line.split_once(",pid=")?.1.split(',').next()?.parse().ok();
                    sockets.owners.extend(line.split('"').nth(1).zip(pid()).map(|owner| (local, owner)));
                }
                ["patroni", pid, version] => sockets.patronis.extend(pid.parse().ok().zip(Some(version))),
                ["limit", cluster, limit] => sockets.file_limits.extend(Some(cluster).zip(limit.parse().ok())),
                _ => {}
            }
        }
        sockets
    }
}

pub(super) fn socket(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.rsplit_once(':')?;
    let address: IpAddr = address.split('%').next()?.trim_matches(['[', ']']).parse().ok()?;
    Some(SocketAddr::new(address.to_canonical(), port.parse().ok()?))
}

/// The host that has an address. `seen_on` is the one that saw it.
pub(super) fn host_at<'a>(facts: &'a Facts, seen_on: &'a str, address: IpAddr) -> Option<&'a str> {
    let has_it = |own: &HostFacts| own.network.addresses.iter().any(|(_, own)| *own == address);
    // Several hosts may have one address, on a bridge for their containers.
    if address.is_loopback() || facts.hosts.get(seen_on).is_some_and(has_it) {
        return Some(seen_on);
    }
    facts.hosts.iter().find(|(_, own)| has_it(own)).map(|(host, _)| host.as_str())
}

/// One round trip. The members' hosts say who is connected. With `names_programs`, the others say which programs those are.
pub async fn observe(
    fleet: &Fleet,
    spec: &Spec,
    facts: &Facts,
    names_programs: bool,
) -> BTreeMap<&'static str, Connections> {
    let ports = |kind: &'static Kind, host: &str| -> Vec<u16> {
        fleet.listeners(kind, host).iter().map(|url| url.port).collect()
    };
    let mut all_ports: Vec<u16> = KINDS
        .iter()
        .flat_map(|kind| spec.members().flat_map(|host| ports(kind, &host.name)).collect::<Vec<_>>())
        .collect();
    all_ports.sort_unstable();
    all_ports.dedup();
    let pid = |kind: &Kind, host: &str| Some(facts.hosts.get(host)?.services().get(kind.name)?.process.as_ref()?.pid);
    let ask = async |host: &Host| {
        let limit = |kind: &Kind| Some(call!(CONNECTIONS, "observe_file_limit", kind.name, pid(kind, &host.name)?));
        let script = call!(CONNECTIONS, "observe_connections").with(&all_ports)
            + KINDS.iter().filter_map(limit).collect::<Script>();
        Some((host.name.clone(), fleet.run_for_text(&host.name, &script, HOST_DEADLINE).await.ok()?))
    };
    let hosts = spec.hosts.iter().filter(|host| (host.is_member || names_programs) && !all_ports.is_empty());
    // One that has just failed to answer would only be waited for again.
    let hosts = hosts.filter(|host| !facts.unknown.contains_key(&host.name));
    let replies: Vec<(String, String)> = join_all(hosts.map(ask)).await.into_iter().flatten().collect();
    let sockets = replies.iter().map(|(host, text)| (host.as_str(), Sockets::read(text))).collect();
    let of_cluster = |kind: &'static Kind| {
        let running = spec
            .members()
            .filter_map(|host| Some((host.name.as_str(), pid(kind, &host.name)?, ports(kind, &host.name))));
        (kind.name, Connections::of(kind, running, &sockets, facts))
    };
    spec.clusters.iter().map(|cluster| of_cluster(cluster.kind)).collect()
}

impl Connections {
    /// `members` has each running member's host, process ID and client ports.
    fn of<'a>(
        kind: &Kind,
        members: impl Iterator<Item = (&'a str, u32, Vec<u16>)>,
        sockets: &BTreeMap<&str, Sockets<'_>>,
        facts: &Facts,
    ) -> Self {
        let (mut all, mut clients) = (Self::default(), BTreeMap::<_, Connected>::new());
        for (member, member_pid, ports) in members {
            let Some(own) = sockets.get(member) else {
                all.unseen.push(member.to_owned());
                continue;
            };
            let mut counts: BTreeMap<SocketAddr, usize> = BTreeMap::new();
            for (local, remote) in own.open.iter().filter(|(local, _)| ports.contains(&local.port())) {
                *counts.entry(*local).or_default() += 1;
                let host = host_at(facts, member, remote.ip());
                let there = host.and_then(|host| sockets.get(host));
                let owner = there.and_then(|there| there.owners.get(remote));
                // etcd's gateway is a client of its own member, and etcdform reaches the members through sshd.
                if owner
                    .is_some_and(|(name, pid)| name.starts_with("sshd") || host == Some(member) && *pid == member_pid)
                {
                    continue;
                }
                let patroni = there.zip(owner).and_then(|(there, (_, pid))| there.patronis.get(pid));
                let program = if patroni.is_some() { Some("patroni") } else { owner.map(|(name, _)| *name) };
                let client = Connected {
                    address: remote.ip(),
                    host: host.map(str::to_owned),
                    program: program.map(str::to_owned),
                    patroni_version: patroni.map(|version| (*version).to_owned()),
                    connections: 0,
                };
                clients.entry((client.label(), client.address)).or_insert(client).connections += 1;
            }
            let file_limit = own.file_limits.get(kind.name).copied();
            let listener =
                |(address, connections)| Listener { host: member.to_owned(), address, connections, file_limit };
            all.listeners.extend(counts.into_iter().map(listener));
        }
        all.clients = clients.into_values().collect();
        all.clients.sort_by_key(|client| std::cmp::Reverse(client.connections));
        all
    }
}

/// The API servers that can be asked whether they are ready.
pub fn api_servers<'a>(hosts: impl IntoIterator<Item = (&'a String, &'a HostFacts)>) -> Vec<(String, ApiServer)> {
    let equipped = hosts.into_iter().filter(|(_, facts)| facts.runs_kubelet && facts.tools.contains("kubectl"));
    equipped.filter_map(|(host, facts)| Some((host.clone(), ApiServer::on(facts)?))).collect()
}

/// By host. Without a quorum they would only keep everyone waiting.
pub async fn readiness(fleet: &Fleet, facts: &Facts) -> BTreeMap<String, bool> {
    let probes = facts.clusters.get(KINDS[0].name).into_iter().flat_map(|cluster| &cluster.probes);
    if !probes.filter_map(super::Probe::report).any(|report| report.serving) {
        return BTreeMap::new();
    }
    let ask = async |(host, server): (String, ApiServer)| {
        match fleet.run_for_text(&host, &server.readiness(), HOST_DEADLINE).await {
            Ok(reply) => Some((host, !reply.trim().is_empty())),
            // It may be the API server that used up the time.
            Err(_) => fleet.cutoff.map(|_| (host, false)),
        }
    };
    join_all(api_servers(&facts.hosts).into_iter().map(ask)).await.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const ON_MEMBER: &str = "open 0 0 [::ffff:192.0.2.1]:2379 [::ffff:192.0.2.2]:5000 users:((\"etcd\",pid=9,fd=1))\n\
        open 0 0 192.0.2.1:2379 192.0.2.2:5001\nopen 0 0 192.0.2.1:2379 192.0.2.7:5000\nopen 0 0 192.0.2.1:2379 192.0.2.7:5001\n\
        open 0 0 127.0.0.1:2379 127.0.0.1:6000\nopen 0 0 127.0.0.1:6000 127.0.0.1:2379 users:((\"etcd\",pid=9,fd=2))\n\
        open 0 0 192.0.2.1:2383 192.0.2.8:5000\nlimit etcd 1024\n";
    const ON_CLIENT: &str = "open 0 0 192.0.2.2:5000 192.0.2.1:2379 users:((\"python3\",pid=5,fd=2))\n\
        open 0 0 192.0.2.2:5001 192.0.2.1:2379 users:((\"sshd\",pid=6,fd=2))\npatroni 5 3.0.2\n";

    fn read(on_member: &str) -> Connections {
        let mut facts = Facts::default();
        for (host, address) in [("a", "192.0.2.1"), ("b", "192.0.2.2")] {
            let own = facts.hosts.entry(host.into()).or_default();
            own.network.addresses.push(("eth0".into(), address.parse().unwrap()));
        }
        let sockets = [("a", Sockets::read(on_member)), ("b", Sockets::read(ON_CLIENT))].into();
        Connections::of(&KINDS[0], [("a", 9, vec![2379]), ("c", 1, vec![2379])].into_iter(), &sockets, &facts)
    }

    #[test]
    fn clients_are_counted_by_program_without_etcd_and_etcdform() {
        let Connections { clients, listeners, unseen } = read(ON_MEMBER);
        let told: Vec<_> =
            clients.iter().map(|one| (one.label(), one.connections, one.patroni_version.as_deref())).collect();
        assert_eq!(told, [("192.0.2.7".into(), 2, None), ("patroni on b".into(), 1, Some("3.0.2"))]);
        let loads: Vec<_> = listeners.iter().map(|one| (one.connections, one.file_limit)).collect();
        assert_eq!((loads, unseen), (vec![(1, Some(1024)), (4, Some(1024))], vec!["c".to_owned()]));
    }

    #[test]
    fn fuzzed_replies() {
        crate::fuzz::text(&[ON_MEMBER], |text| !read(text).clients.is_empty());
    }
}
