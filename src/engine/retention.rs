//! Prunes the snapshots from before changes. A run that fails prunes only those of other failed runs.

use std::collections::BTreeSet;

use super::{Engine, Event, Failure, SCRIPT_DEADLINE};
use crate::diagnostic::Diagnostic;
use crate::host::backup::{Occasion, Series};
use crate::host::shell::{FILES, SNAPSHOTS};
use crate::plan::OnHost;
use crate::script::call;

/// A snapshot that this run took before a change.
#[derive(Clone)]
pub struct Taken {
    pub(super) host: String,
    pub(super) cluster: &'static str,
    pub(super) name: String,
    pub(super) place: OnHost,
}

impl Engine<'_> {
    /// The change itself is made, so a failure here is only worth a warning.
    pub(super) async fn prune(&self, taken: &Taken) {
        let Taken { name, place, .. } = taken;
        let earlier_upgrades = |series: &Series<'_>, files: &BTreeSet<&str>| {
            series.earlier_upgrades(files, name).into_iter().map(str::to_owned).collect()
        };
        let pruned = async {
            for (host, dir) in place.upgrade.iter().flatten() {
                self.delete(taken, host, dir, earlier_upgrades).await?;
            }
            self.delete(taken, &taken.host, &place.dir, |series, files| series.surplus(files, name, place.keep)).await
        };
        if let Err(failure) = pruned.await {
            let problem = Diagnostic::new(format!("old snapshots of {} were not pruned", taken.cluster));
            (self.events)(Event::Warning(&problem.detail(failure.diagnostic.message)));
        }
    }

    /// The run's own failure is what matters, so one here is not reported.
    pub(super) async fn prune_after_failure(&self, taken: &Taken) {
        let surplus = |series: &Series<'_>, files: &BTreeSet<&str>| series.surplus_of_failures(files, taken.place.keep);
        let _ = self.delete(taken, &taken.host, &taken.place.dir, surplus).await;
    }

    async fn delete(
        &self,
        taken: &Taken,
        host: &str,
        dir: &str,
        choose: impl Fn(&Series<'_>, &BTreeSet<&str>) -> Vec<String>,
    ) -> Result<(), Failure> {
        let (cluster, installation) = (taken.cluster, &taken.place.installation);
        let series = Series {
            dir,
            cluster,
            installation,
            occasion: Occasion::Change,
            encryption: None,
            now: self.transport.now(),
        };
        let listing = self.run(host, call!(SNAPSHOTS, "list_names", dir), SCRIPT_DEADLINE).await?;
        let chosen = choose(&series, &listing.lines().collect());
        if !chosen.is_empty() {
            let paths = chosen.iter().map(|name| series.path(name));
            self.run(host, call!(FILES, "delete_files").with(paths), SCRIPT_DEADLINE).await?;
        }
        Ok(())
    }
}
