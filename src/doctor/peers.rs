//! Whether each member can reach every other's peer port.

use futures::future::join_all;

use super::{Check, Exam};
use crate::diagnostic::Diagnostic;
use crate::engine::Probe;
use crate::facts::Address;
use crate::host::env_file;
use crate::plan::PeerPath;
use crate::plan::survey::{Disk, Pulse, Seat};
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
    let probe = Probe { fleet: exam.fleet };
    let seats: Vec<&Seat> = exam.views.iter().filter_map(|view| view.seat(host)).collect();
    let is_locked = exam.facts.hosts.values().any(|facts| facts.locked_by.is_some());
    // Borrowing the port of a member that systemd or another run is about to start would make that start fail.
    let is_idle = |seat: &Seat| seat.pulse == Pulse::Down && seat.disk == Disk::Blank && !is_locked;
    let ports: Vec<Address> = seats
        .iter()
        .filter(|seat| is_idle(seat))
        .map(|seat| (seat.addresses.listen.clone(), seat.addresses.peer_port))
        .collect();
    // A port that is taken, or an address that the host lacks, is another check's finding.
    let listener = if ports.is_empty() { None } else { probe.listen(host, &ports).await.ok().flatten() };

    let mut paths = Vec::new();
    for seat in seats.iter().filter(|seat| seat.pulse != Pulse::Down || is_idle(seat) && listener.is_some()) {
        let url = seat.old_peer_url().unwrap_or_else(|| seat.addresses.peer_url.clone());
        let Some(address) = env_file::address(&url) else { continue };
        for from in exam.spec.members().map(|other| &other.name).filter(|other| *other != host) {
            if exam.facts.hosts.contains_key(from) && (exam.covers(from) || exam.covers(host)) {
                paths.push(PeerPath { from: from.clone(), to: host.to_owned(), address: address.clone() });
            }
        }
    }
    let verdicts = join_all(paths.iter().map(|path| probe.try_path(path))).await;
    Probe::stop_listening(listener).await;

    let open = verdicts.iter().filter(|verdict| matches!(verdict, Some(Ok(())))).count();
    let blocked = paths.iter().zip(verdicts).filter_map(|(path, verdict)| {
        let hint = format!("open TCP {} between all members, in both directions", path.address.1);
        Some(Diagnostic::new(verdict?.err()?).hint(hint))
    });
    (open, blocked.collect())
}
