//! The check for firewalls that comes before any bootstrap or join.

use indexmap::IndexMap;

use crate::env_file;
use crate::observe::paths::NetworkPath;
use crate::plan::draft::Draft;
use crate::plan::{Change, CheckPorts, Op};
use crate::site::{ClusterState, Disk, Liveness, MemberState};

pub fn check(draft: &mut Draft<'_>, clusters: &[ClusterState]) {
    let mut checks: IndexMap<String, CheckPorts> = IndexMap::new();
    for state in clusters {
        let is_new = |member: &&MemberState| {
            matches!(member.disk, Disk::Blank | Disk::Superseded) && !member.held && !member.lacks_manifest()
        };
        for newcomer in state.members.iter().filter(is_new) {
            let host = &newcomer.host.name;
            let others =
                || state.members.iter().filter(|other| other.host.name != *host && other.disk != Disk::Unknown);
            if !draft.concerns(host)
                || others().next().is_none()
                || !draft.first_time(format!("ports {} {host}", state.kind.name))
            {
                continue;
            }
            let check = checks.entry(host.clone()).or_default();
            // One that keeps crashing takes its port again at any moment.
            let service = draft.given.facts.hosts.get(host).map(|facts| facts.service(state.kind));
            let running =
                service.is_some_and(|service| service.process.is_some() || service.crashing || service.is_starting);
            if !running {
                check.listen.push((newcomer.addresses.listen.clone(), newcomer.addresses.peer_port));
                check.paths.extend(others().filter_map(|other| path(other, newcomer, &newcomer.addresses.peer_url)));
            }
            let serving = others().filter(|other| other.liveness == Liveness::Serving);
            check.paths.extend(serving.filter_map(|other| path(newcomer, other, peer_url_at_join(other)?)));
        }
    }
    draft.flush();
    for (host, check) in checks.into_iter().filter(|(_, check)| !check.paths.is_empty()) {
        let ports: std::collections::BTreeSet<String> =
            check.paths.iter().map(|path| path.address.1.to_string()).collect();
        let why = format!("{} must be open between members", crate::units::list(ports));
        draft.queue(&host, Change { host: host.clone(), why, op: Op::CheckPorts(check) });
    }
    draft.flush();
}

fn peer_url_at_join(member: &MemberState) -> Option<&String> {
    if member.is_misaddressed() { Some(&member.addresses.peer_url) } else { member.peer.as_ref()?.peer_urls.first() }
}

fn path(from: &MemberState, to: &MemberState, peer_url: &str) -> Option<NetworkPath> {
    Some(NetworkPath { from: from.host.name.clone(), to: to.host.name.clone(), address: env_file::address(peer_url)? })
}
