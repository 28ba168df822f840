//! Finds the snapshot that a person named. `latest` keeps its meaning until the command that began with it is finished.

use super::Session;
use crate::diagnostic::Diagnostic;
use crate::host::record::Latest;
use crate::observe::Facts;
use crate::site::Site;
use crate::snapshot::{self, Found, Label, Own, Replaced};
use crate::units::{Timestamp, age};

/// After this long, the same words are as likely to mean a new job.
const LONGEST_INTERRUPTION: Timestamp = 24 * 3600;

/// `job` is the key under which the command records its choice, if it does.
pub async fn locate(
    text: &str,
    cluster: &str,
    job: Option<&str>,
    session: &Session,
    facts: &Facts,
) -> Result<Found, Diagnostic> {
    let (spec, fleet, site) = (&session.spec, &session.fleet, Site::observed(&session.spec, facts));
    let records = site.clusters.iter().find(|state| state.kind.name == cluster).map(|state| &state.records);
    let installations: Vec<&str> = site.recorded.iter().flat_map(|own| own.with_parents()).collect();
    let chosen = |job: &str| {
        let chosen = records?.latest.get(job)?;
        Some((chosen, Label::parse(&chosen.backup).filter(|label| installations.contains(&&*label.installation))?))
    };
    let replaced = chosen(Latest::RESTORE).and_then(|(chosen, label)| {
        Some(Replaced { made: label.created.saturating_add(1)..=chosen.ended?, before: records?.restored_to? })
    });
    let begun = job.and_then(chosen).map(|(chosen, _)| chosen).filter(|chosen| chosen.ended.is_none());
    let own = Own { cluster, installations, replaced };
    let Some(Latest { backup, began, .. }) = begun.filter(|_| snapshot::is_latest(text)) else {
        return snapshot::locate(text, &own, spec, fleet, facts).await;
    };
    let waited = facts.now.saturating_sub(*began).max(0);
    let story = format!("this command was begun with {backup}, {} ago, and was not finished", age(waited));
    if waited > LONGEST_INTERRUPTION {
        let hint = "name that backup to finish it, or another from `etcdform backup list` to give it up";
        return Err(Diagnostic::new("`latest` is unclear").detail(story).hint(hint));
    }
    let hint = "to use another, name it from `etcdform backup list`";
    let found =
        snapshot::locate(backup, &own, spec, fleet, facts).await.map_err(|lack| lack.detail(&story).hint(hint))?;
    let doubt = Diagnostic::new("`latest` means the same backup as before, even if there is a newer one");
    Ok(Found { doubt: Some(doubt.detail(story).hint(hint)), ..found })
}
