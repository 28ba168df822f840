//! The clients that would be cut off if a cluster stopped serving plain HTTP.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use futures::future::join_all;

use super::connections::{host_at, socket};
use super::{Facts, Fleet, HOST_DEADLINE};
use crate::script::{Functions, call};
use crate::spec::Kind;

static CLIENTS: Functions = Functions(include_str!("plain_clients.sh"));
/// Longer than the usual pause of Patroni, and of a health check.
const SECONDS: u32 = 11;

/// Each is an address, with its host's and its program's names where those are known.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PlainClients {
    pub plain: BTreeSet<String>,
    /// Connected to a port that has both schemes, and silent.
    pub undecided: BTreeSet<String>,
}

impl PlainClients {
    pub async fn observe(fleet: &Fleet, kind: &'static Kind, facts: &Facts) -> Self {
        fleet.hang_up();
        let on = async |host: String| {
            let listeners = fleet.listeners(kind, &host);
            let ports = |is_tls| listeners.iter().filter(|url| url.is_tls == is_tls).map(|url| url.port).collect();
            let (plain, tls): (BTreeSet<u16>, BTreeSet<u16>) = (ports(false), ports(true));
            if plain.is_empty() {
                return Self::default();
            }
            let script = call!(CLIENTS, "observe_clients", SECONDS).with(&plain);
            let own_pid = facts.hosts.get(&host).and_then(|facts| facts.service(kind).process).map(|p| p.pid);
            match fleet.run_for_text(&host, &script, HOST_DEADLINE).await {
                Ok(text) => Self::read(&text, (&plain, &tls), own_pid, |address| name(facts, &host, address)),
                Err(_) => Self { undecided: [format!("any client of {host}")].into(), ..Self::default() },
            }
        };
        let all = join_all(fleet.hosts_of(kind).into_iter().map(on)).await;
        let plain: BTreeSet<String> = all.iter().flat_map(|clients| clients.plain.clone()).collect();
        let undecided = all.into_iter().flat_map(|clients| clients.undecided).filter(|name| !plain.contains(name));
        Self { undecided: undecided.collect(), plain }
    }

    fn read(
        text: &str,
        (plain, tls): (&BTreeSet<u16>, &BTreeSet<u16>),
        own_pid: Option<u32>,
        name: impl Fn(IpAddr) -> String,
    ) -> Self {
        // By the client's end of each connection: whether it is TLS, if that is known, and its program if it is local.
        let mut is_tls: BTreeMap<SocketAddr, Option<bool>> = BTreeMap::new();
        let mut programs: BTreeMap<SocketAddr, &str> = BTreeMap::new();
        for line in text.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["open", _, _, local, remote, ref users @ ..] => {
                    let Some((local, remote)) = socket(local).zip(socket(remote)) else { continue };
                    if plain.contains(&local.port()) {
                        let known = is_tls.entry(remote).or_default();
                        *known = known.or((!tls.contains(&local.port())).then_some(false));
                    } else {
                        programs.insert(local, users.first().copied().unwrap_or_default());
                    }
                }
                [kind @ ("tls" | "other"), address, port] => {
                    let Some(client) = from_hex(address).zip(port.parse().ok()) else { continue };
                    let known = is_tls.entry(client.into()).or_default();
                    *known = (*known).max(Some(kind == "tls"));
                }
                _ => {}
            }
        }
        let mut clients = Self::default();
        for (client, is_tls) in is_tls {
            let users = programs.get(&client).copied().unwrap_or_default();
            let program = users.split('"').nth(1).unwrap_or_default();
            // etcd's gateway is a client of its own member, and etcdform reaches the members through sshd.
            if own_pid.is_some_and(|pid| users.contains(&format!("pid={pid},"))) || program.starts_with("sshd") {
                continue;
            }
            let label =
                if program.is_empty() { name(client.ip()) } else { format!("{program} on {}", name(client.ip())) };
            match is_tls {
                Some(true) => {}
                Some(false) => drop(clients.plain.insert(label)),
                None => drop(clients.undecided.insert(label)),
            }
        }
        clients
    }
}

fn from_hex(text: &str) -> Option<IpAddr> {
    let bytes = hex::decode(text).ok()?;
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()
}

/// `seen_on` is the host that saw the address.
fn name(facts: &Facts, seen_on: &str, address: IpAddr) -> String {
    match host_at(facts, seen_on, address) {
        Some(host) if address.is_loopback() => host.to_owned(),
        Some(host) => format!("{address} ({host})"),
        None => address.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEEN: &str = "open 0 0 [::ffff:192.0.2.1]:2379 [::ffff:192.0.2.7]:5000 users:((\"etcd\",pid=9,fd=1))\n\
        open 0 0 192.0.2.1:2379 192.0.2.8:5000\nopen 0 0 192.0.2.1:2379 192.0.2.9:5000\n\
        open 0 0 127.0.0.1:2379 127.0.0.1:6000\nopen 0 0 127.0.0.1:6000 127.0.0.1:2379 users:((\"etcd\",pid=9,fd=2))\n\
        open 0 0 192.0.2.1:7000 192.0.2.2:2379 users:((\"patroni\",pid=5,fd=2))\n\
        other c0000207 5000\nother c0000208 5000\ntls c0000208 5000\nother c0000201 7000\n";

    fn read(text: &str, tls: &[u16]) -> [Vec<String>; 2] {
        let ports = (&[2379].into(), &tls.iter().copied().collect());
        let clients = PlainClients::read(text, ports, Some(9), |address| address.to_string());
        [clients.plain, clients.undecided].map(Vec::from_iter)
    }

    #[test]
    fn clients_are_told_apart_by_their_packets_or_by_a_port_without_tls() {
        assert_eq!(read(SEEN, &[2379]), [vec!["192.0.2.7", "patroni on 192.0.2.1"], vec!["192.0.2.9"]]);
        assert_eq!(read(SEEN, &[])[0], ["192.0.2.7", "192.0.2.9", "patroni on 192.0.2.1"]);
    }

    #[test]
    fn fuzzed_replies() {
        crate::fuzz::text(&[SEEN], |text| !read(text, &[2379])[0].is_empty());
    }
}
