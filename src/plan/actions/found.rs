//! Starts the founders of a new cluster, all at once.

use super::{configure, ports, record};
use crate::plan::draft::Draft;
use crate::plan::survey::{Disk, Life, Pulse, Seat};
use crate::plan::{ClusterOp, Reason, Refusal};

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let mut views = draft.clusters()?;
    views.retain(|view| view.life != Life::Live);
    ports::check(draft, &views);
    for view in &views {
        let Life::Founding(founding) = &view.life else { continue };
        let mut founders: Vec<&Seat> = Vec::new();
        for founder in &founding.founders {
            let seat = view
                .seat(&founder.host)
                .filter(|seat| seat.addresses.peer_url == founder.peer_url || seat.disk == Disk::Unknown);
            founders.push(seat.ok_or_else(|| {
                Reason::Unfinished
                    .refuse(format!(
                        "the founding of {} was begun with {} at {}",
                        view.kind.name, founder.host, founder.peer_url
                    ))
                    .hint("put it back in the inventory as it was and apply; or start over with `etcdform reset`")
            })?);
        }
        draft.require_hosts(founders.iter().map(|seat| &seat.host), &format!("founding {}", view.kind.name))?;
        for seat in founders {
            let blank = seat.disk != Disk::Current;
            if blank || seat.pulse == Pulse::Down {
                configure::require_configured(draft, view, seat)?;
            }
            let why = format!("as {}, with etcd {} at {}", seat.name, seat.version, seat.addresses.peer_url);
            let op = ClusterOp::Found { launch: seat.launch(), founding: founding.clone(), blank };
            draft.queue(&format!("{} {}", view.kind.name, seat.host.name), view.change(&seat.host.name, why, op));
            draft.update_seat(seat, Seat::become_voter);
        }
        draft.update_cluster(view, |view| view.life = Life::Live);
    }
    if !views.is_empty() {
        // At once, since a founding that still looks unfinished would let blank founders start afresh.
        draft.flush();
        record::everywhere(draft);
    }
    Ok(())
}
