//! Finds the snapshot that a person asked for. `latest` and `--at` keep their meaning until the command that began with
//! them is finished.

use super::Session;
use crate::diagnostic::Diagnostic;
use crate::host::record::Latest;
use crate::observe::Facts;
use crate::site::{ClusterState, Site};
use crate::snapshot::{self, Found, Label, Own, Replaced, Wanted};
use crate::units::{Timestamp, age};

/// After this long, the same words are as likely to mean a new job.
const LONGEST_INTERRUPTION: Timestamp = 24 * 3600;

fn chosen<'s>(site: &Site, state: Option<&'s ClusterState>, job: &str) -> Option<(&'s Latest, Label)> {
    let (chosen, own) = (state?.records.latest.get(job)?, site.recorded.as_ref()?);
    Some((chosen, Label::parse(&chosen.backup).filter(|label| own.reads(&label.installation))?))
}

pub(super) fn own<'s>(site: &'s Site, cluster: &'s str, now: Timestamp) -> Own<'s> {
    let state = site.clusters.iter().find(|state| state.kind.name == cluster);
    let replaced = chosen(site, state, Latest::RESTORE).and_then(|(chosen, label)| {
        // Whoever went too far back with `--at` must still find the backups in between.
        let first = if chosen.at.is_some() { chosen.began } else { label.created }.saturating_add(1);
        Some(Replaced { made: first..=chosen.ended?, before: state?.records.restored_to? })
    });
    let installations = site.recorded.iter().flat_map(|own| own.with_parents()).collect();
    Own { cluster, installations, replaced, now, before: None }
}

/// `job` is the key under which the command records its choice, if it does.
pub async fn locate(
    wanted: &Wanted,
    cluster: &str,
    job: Option<&str>,
    session: &Session,
    facts: &Facts,
) -> Result<Found, Diagnostic> {
    let (spec, fleet, site) = (&session.spec, &session.fleet, Site::observed(&session.spec, facts));
    let (state, words) = (site.clusters.iter().find(|state| state.kind.name == cluster), wanted.quoted());
    let own = own(&site, cluster, session.transport.now());
    let begun = job.and_then(|job| chosen(&site, state, job)).map(|(chosen, _)| chosen);
    let Some(Latest { backup, began, .. }) = begun.filter(|begun| begun.ended.is_none() && wanted.repeats(begun))
    else {
        let own = Own { before: wanted.moment().map(|moment| moment.time(own.now)), ..own };
        return snapshot::locate(wanted.name(), &own, spec, fleet, facts).await;
    };
    let waited = facts.now.saturating_sub(*began).max(0);
    let story = format!("this command was begun with {backup}, {} ago, and was not finished", age(waited));
    if waited > LONGEST_INTERRUPTION {
        let hint = "name that backup to finish it, or another from `etcdform backup list` to give it up";
        return Err(Diagnostic::new(format!("{words} is unclear")).detail(story).hint(hint));
    }
    let hint = "to use another, name it from `etcdform backup list`";
    let found =
        snapshot::locate(backup, &own, spec, fleet, facts).await.map_err(|lack| lack.detail(&story).hint(hint))?;
    let doubt = Diagnostic::new(format!("{words} means the same backup as before, even if there is a newer one"));
    Ok(Found { doubt: Some(doubt.detail(story).hint(hint)), ..found })
}
