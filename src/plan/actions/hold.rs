//! `member stop` and `member start`.

use super::roll::{self, Turn};
use crate::plan::draft::Draft;
use crate::plan::survey::{Pulse, Seat, View};
use crate::plan::{ClusterOp, Reason, Refusal};

/// The named host's seat in a cluster, which must answer and have its data.
fn subject(draft: &Draft<'_>, view: &View) -> Result<Seat, Refusal> {
    let seat = super::remove::subject_seat(draft, view)?;
    let host = &seat.host.name;
    draft.host(host)?;
    seat.problem.clone().map_or(Ok(()), Err)?;
    if !seat.is_established() {
        return Err(Reason::Mismatch
            .refuse(format!("{host} has not joined {}", view.kind.name))
            .hint("run `etcdform apply`"));
    }
    Ok(seat)
}

pub fn stop(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let allow_downtime = draft.given.request.allow_downtime;
    for view in draft.live_clusters()? {
        let seat = subject(draft, &view)?;
        let (host, Some(member), false) =
            (&seat.host.name, seat.id, seat.held && !draft.host(&seat.host.name)?.service(view.kind).enabled)
        else {
            continue;
        };
        if seat.pulse != Pulse::Down && !allow_downtime {
            view.quorum().may_stop(host, "stopping").map_err(|cost| Reason::Quorum.because(cost))?;
        }
        let edits = draft.capture(host, |files| {
            files.amend_record("the hold", |record| record.cluster(view.kind.name).held = true);
            files.set_enabled(view.kind, false);
        });
        let why = format!("held down until `etcdform member start {host}`");
        draft.queue(host, view.change(host, why, ClusterOp::Stop { member, edits, allow_downtime }));
    }
    Ok(())
}

pub fn start(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    for view in draft.live_clusters()? {
        let seat = subject(draft, &view)?;
        if seat.pulse == Pulse::Down {
            roll::roll(draft, &view, vec![Turn { seat, why: "asked for".into(), files: None }])?;
        } else {
            draft.edit(&seat.host.name, |files| {
                files.set_enabled(view.kind, true);
                files.amend_record("the hold ends", |record| record.cluster(view.kind.name).held = false);
            });
        }
    }
    Ok(())
}
