//! Keeps live members off a database's list of removed members. 3.6 tells any member on that list to stop for good.
//!
//! 3.4 notes how much of its log is applied only when a key is written. 3.5 applies the rest again, and since 3.5.26 it
//! lists as removed each member whose addition it has yet to come to. It never reads the list, so nothing shows until 3.6.

use std::collections::BTreeSet;

use super::goal::Route;
use super::legacy::{leaving_v2, observed};
use crate::plan::VersionOp;
use crate::plan::draft::Draft;
use crate::refusal::{Reason, Refusal};
use crate::units::list;
use crate::version::Version;

pub fn require_none_live(draft: &Draft<'_>, route: &Route) -> Result<(), Refusal> {
    let cluster = route.state.kind.name;
    let (mut listing, mut listed) = (Vec::new(), BTreeSet::new());
    for member in leaving_v2(route) {
        let host = &member.host.name;
        let Some(removed) = observed(draft, member).removed_members else {
            return Err(Reason::Unhealthy
                .refuse(format!("the database of {cluster} on {host} could not be checked for etcd 3.6"))
                .detail("its list of removed members is read from a snapshot, and none could be taken")
                .hint(format!("`etcdform backup create --cluster {cluster} --limit {host} --out FILE` shows why")));
        };
        let live = route.state.members.iter().filter(|other| other.id.is_some_and(|id| removed.contains(&id)));
        let live: Vec<&str> = live.map(|other| other.host.name.as_str()).collect();
        if !live.is_empty() {
            listing.push(format!("the database on {host} lists {}", list(&live)));
            listed.extend(live);
        }
    }
    let Some(first) = listed.first() else { return Ok(()) };
    let hint = match route.state.members.len() {
        1 => format!(
            "give it a new ID: run `etcdform backup create --cluster {cluster}`, and `{}` with that backup",
            route.state.kind.restore_command()
        ),
        _ => format!(
            "give each of those members a new ID, one after another, beginning with \
             `etcdform member replace {first} --cluster {cluster}`"
        ),
    };
    let message =
        format!("{cluster} lists live members as removed, and etcd 3.6 lets no such member talk to its peers");
    Err(Reason::Version.refuse(message).details(listing).hint(hint))
}

/// Comes before the first restart of a step away from `left`.
pub fn prevent(draft: &mut Draft<'_>, route: &Route, left: Version) {
    if left < Version::v3(5, 0) {
        let why =
            format!("writes and deletes {}, so that 3.5 does not apply old entries again", VersionOp::SCRATCH_KEY);
        super::on_cluster(draft, route, why, VersionOp::SaveIndex);
        draft.flush();
    }
}
