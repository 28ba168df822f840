//! What a person must know before agreeing to a restore.

use super::{can_bump, is_authenticating, lost, origin, serves, unfinished};
use crate::diagnostic::Diagnostic;
use crate::host::rebuild::Restoration;
use crate::observe::Offered;
use crate::plan::draft::Draft;
use crate::site::{ClusterState, Disk};
use crate::units::{list, rfc3339};
use crate::version::Version;

pub(super) fn loss(state: &ClusterState, offered: &Offered) -> Diagnostic {
    let name = state.kind.name;
    let taken = offered.provenance.as_ref().map(|made| format!("it was taken at {}", rfc3339(made.created)));
    let held = format!("it holds revision {}", offered.contents.revision());
    let served = state.health.reports().map(|report| report.status.revision).max();
    let abandoned = unfinished(state).filter(|begun| begun.sha256 != offered.sha256);
    let is_unsaved = !serves(state) && state.members.iter().any(|member| member.disk == Disk::Current);
    let on_hold: Vec<&String> = state.members.iter().filter(|one| one.held).map(|one| &one.host.name).collect();
    Diagnostic::new(format!("{name} goes back to {}, and every write since then is lost", offered.name))
        .details(taken.into_iter().chain([held]).chain(origin::members_in(offered)))
        .details(served.map(|revision| format!("{name} is at revision {revision} now")))
        .details(abandoned.map(|begun| format!("the unfinished restore of {} is given up", begun.snapshot)))
        .details(is_unsaved.then_some("no snapshot of the present data is taken first, because no member serves"))
        .detail("every member stops, and any data that it has is kept in its data directory, as set-aside-DATE")
        .details((!on_hold.is_empty()).then(|| format!("this ends the `member stop` of {name} on {}", list(on_hold))))
}

pub(super) fn resumption(state: &ClusterState, offered: &Offered) -> Diagnostic {
    Diagnostic::new(format!("this finishes the interrupted restore of {} to {}", state.kind.name, offered.name))
        .detail("what the old cluster accepted after that snapshot is lost")
        .detail("members that already have the restored data keep it, with any writes that they have accepted since")
}

pub(super) fn warn(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    offered: &Offered,
    restoration: &Restoration,
    gone: &[String],
) {
    offered.warnings.iter().for_each(|warning| draft.warn(warning.clone()));
    if offered.digest.is_none() {
        draft.warn(
            Diagnostic::new(format!("{} is a raw database, which has no checksum", offered.name))
                .detail("its pages are checked before any member stops, but a changed value cannot be noticed")
                .detail("it may lack the last moments of writes, which were only in the member's log"),
        );
    }
    if !offered.contents.has_authentication && is_authenticating(draft, offered) {
        draft.warn(
            Diagnostic::new(format!(
                "etcd's own authentication is off in {}, so any client certificate will open all data",
                offered.name
            ))
            .hint("if it should be on, add its users again afterwards and run `auth enable`"),
        );
    }
    if !can_bump(restoration.version) {
        let patched = if restoration.version < Version::v3(5, 0) { "3.4.27" } else { "3.5.10" };
        draft.warn(
            Diagnostic::new(format!("etcd {} cannot move a restored revision forward", restoration.version))
                .detail("revisions will go back, so watches miss changes and API servers keep stale caches")
                .hint(format!(
                    "restart every client afterwards, or set etcd_version to {patched} or a later patch release"
                )),
        );
    }
    let otherwise = "a majority that returns revives the old cluster, and clients split their writes between the two";
    lost::must_stay_off(draft, state, gone, otherwise);
}

pub(super) fn note_new_installation(draft: &mut Draft<'_>) {
    let (own, recorded) = (&draft.site.installation, draft.site.recorded.as_ref());
    let Some(parent) = own.descent.parents.first().filter(|_| recorded.is_none_or(|former| former.id != own.id)) else {
        return;
    };
    let note = Diagnostic::new("these hosts become an installation of their own")
        .detail(format!("it can restore the backups of installation {parent}, and never deletes them"));
    draft.note(note);
}
