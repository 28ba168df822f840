//! Whether each member can reach every other's peer port.

use futures::future::join_all;

use super::{Check, Exam};
use crate::diagnostic::Diagnostic;
use crate::engine::PortProbe;
use crate::facts::Address;
use crate::host::env_file;
use crate::plan::PeerPath;
use crate::state::{Disk, Liveness, MemberState};
use crate::units::count;

pub(super) async fn check(exam: &Exam<'_>) -> Check {
    let members = exam.spec.members().filter(|host| exam.facts.hosts.contains_key(&host.name));
    let (open, findings): (Vec<usize>, Vec<Vec<Diagnostic>>) =
        join_all(members.map(|host| paths_to(exam, &host.name))).await.into_iter().unzip();
    let open: usize = open.iter().sum();
    Check::new("peers", format!("{} between members are open", count(open, "path")), findings.concat())
        .skipped_if(open == 0, "no path between two members could be tried")
}

/// How many paths to this host are open, and a finding for each that is not.
async fn paths_to(exam: &Exam<'_>, host: &str) -> (usize, Vec<Diagnostic>) {
    let probe = PortProbe { fleet: exam.fleet };
    let members: Vec<&MemberState> = exam.clusters.iter().filter_map(|state| state.member(host)).collect();
    let is_locked = exam.facts.hosts.values().any(|facts| facts.locked_by.is_some());
    // Borrowing the port of a member that systemd or another run is about to start would make that start fail.
    let is_idle = |member: &MemberState| member.liveness == Liveness::Down && member.disk == Disk::Blank && !is_locked;
    let ports: Vec<Address> = members
        .iter()
        .filter(|member| is_idle(member))
        .map(|member| (member.addresses.listen.clone(), member.addresses.peer_port))
        .collect();
    // A port that is taken, or an address that the host lacks, is another check's finding.
    let listener = if ports.is_empty() { None } else { probe.listen(host, &ports).await.ok().flatten() };

    let mut paths = Vec::new();
    for member in
        members.iter().filter(|member| member.liveness != Liveness::Down || is_idle(member) && listener.is_some())
    {
        let url = member.old_peer_url().unwrap_or_else(|| member.addresses.peer_url.clone());
        let Some(address) = env_file::address(&url) else { continue };
        for from in exam.spec.members().map(|other| &other.name).filter(|other| *other != host) {
            if exam.facts.hosts.contains_key(from) && (exam.covers(from) || exam.covers(host)) {
                paths.push(PeerPath { from: from.clone(), to: host.to_owned(), address: address.clone() });
            }
        }
    }
    let verdicts = join_all(paths.iter().map(|path| probe.try_path(path))).await;
    PortProbe::stop_listening(listener).await;

    let open = verdicts.iter().filter(|verdict| matches!(verdict, Some(Ok(())))).count();
    let blocked = paths.iter().zip(verdicts).filter_map(|(path, verdict)| {
        let hint = format!("open TCP {} between all members, in both directions", path.address.1);
        Some(Diagnostic::new(verdict?.err()?).hint(hint))
    });
    (open, blocked.collect())
}
