//! Moves snapshots from a host that has left to a member that stays.

use std::cmp::Reverse;

use aws_lc_rs::digest::{Context, SHA256};

use super::{Cause, Event, Failure, SCRIPT_DEADLINE, TRANSFER_DEADLINE, Worker};
use crate::diagnostic::Diagnostic;
use crate::host::backup::{Label, Mark, ca_beside, files_beside};
use crate::host::shell::{DATA, FILES, SNAPSHOTS};
use crate::plan::{Change, MoveSnapshots};
use crate::script::{Script, call};
use crate::snapshot::{Located, Source};
use crate::units::bytes;

impl Worker<'_> {
    /// The member is gone by now, so a failure here is only worth a warning.
    pub(super) async fn move_snapshots(&self, change: &Change, what: &MoveSnapshots) -> Result<(), Failure> {
        let (host, from) = (&change.host, &what.from);
        let moved = async {
            let listing = self.run(host, call!(SNAPSHOTS, "list_names", from), SCRIPT_DEADLINE).await?;
            let is_partial =
                |name: &&str| name.starts_with(&format!(".{}_", what.cluster)) && name.contains(".partial");
            let partials = listing.lines().filter(is_partial).map(|name| format!("{from}/{name}"));
            self.run(host, call!(FILES, "delete_files").with(partials), SCRIPT_DEADLINE).await?;
            let is_others =
                |name: &&str| Label::parse(name).is_some_and(|label| !what.installations.contains(&label.installation));
            for files in in_order(&listing.lines().filter(|name| !is_others(name)).collect::<Vec<_>>(), what.cluster) {
                self.move_files(change, what, &files).await?;
            }
            Ok::<_, Failure>(())
        };
        match moved.await {
            Err(failure) if !failure.cause.calls_for_a_new_plan() => {
                let problem =
                    Diagnostic::new(format!("{host} still has snapshots in {from}, where no listing shows them"));
                let hint = format!("move them to {} yourself, or delete them", what.to.0);
                (self.engine.events)(Event::Warning(&problem.detail(failure.diagnostic.message).hint(hint)));
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// No original goes before all of these have arrived.
    async fn move_files(&self, change: &Change, what: &MoveSnapshots, names: &[String]) -> Result<(), Failure> {
        let (heir, folder) = &what.to;
        let places = |name: &String| (format!("{folder}/.{name}.arriving"), format!("{folder}/{name}"));
        for name in names {
            if let Err(failure) = self.copy_file(change, what, name, places(name)).await {
                let arriving = names.iter().map(|name| places(name).0);
                self.run(heir, call!(FILES, "delete_files").with(arriving), SCRIPT_DEADLINE).await?;
                return Err(failure);
            }
        }
        let originals = names.iter().rev().map(|name| format!("{}/{name}", what.from));
        self.run(&change.host, call!(FILES, "delete_files").with(originals), SCRIPT_DEADLINE).await?;
        let settle = names.iter().map(places).map(|(arriving, path)| call!(SNAPSHOTS, "settle_copy", arriving, path));
        self.run(heir, settle.collect::<Script>(), SCRIPT_DEADLINE).await.map(drop)
    }

    async fn copy_file(
        &self,
        change: &Change,
        what: &MoveSnapshots,
        name: &str,
        (arriving, path): (String, String),
    ) -> Result<(), Failure> {
        let ((heir, folder), original) = (&what.to, format!("{}/{name}", what.from));
        let size = self.run(&change.host, call!(SNAPSHOTS, "file_size", original), SCRIPT_DEADLINE).await?;
        let size: u64 = size.trim().parse().map_err(|_| Failure::new(format!("{original} is not a file")))?;
        let room = call!(SNAPSHOTS, "leave_marks", arriving) + call!(DATA, "free_bytes", folder);
        let free = self.run(heir, room, SCRIPT_DEADLINE).await?.trim().parse().unwrap_or(u64::MAX);
        if free < size.saturating_add(what.spare) {
            return Err(Failure::new(format!("{folder} on {heir} has only {} free", bytes(free))));
        }
        let located = Located::new(Source::Host { host: change.host.clone(), path: original }, size);
        let source = located.open_on_host(self.fleet()).await.map_err(|problem| Cause::Failed.because(problem))?;
        let mut hash = Context::new(&SHA256);
        let note = |part: &mut Vec<u8>| {
            hash.update(part);
            Ok(())
        };
        self.upload_to(heir, change, &call!(SNAPSHOTS, "receive_copy", arriving), (source, size), note).await?;
        let accept = call!(SNAPSHOTS, "accept_copy", arriving, path, hex::encode(hash.finish()));
        self.run(heir, accept, TRANSFER_DEADLINE).await.map(drop)
    }
}

/// Each snapshot after the files that belong to it. The room may run out, so the way back from an upgrade comes first, and
/// then the newest.
fn in_order(names: &[&str], cluster: &str) -> Vec<Vec<String>> {
    let labelled =
        names.iter().filter_map(|name| Some((*name, Label::parse(name).filter(|label| label.cluster == cluster)?)));
    let mut snapshots: Vec<(&str, Label)> = labelled.collect();
    snapshots.sort_by_key(|(name, label)| (!names.contains(&Mark::Upgrade.on(name).as_str()), Reverse(label.created)));
    let with_its_own = |(name, _): (&str, Label)| {
        let is_own = |other: &&&str| {
            other.starts_with(&format!(".{name}.")) && !other.ends_with(".arriving")
                || [ca_beside(name), files_beside(name)].iter().any(|own| own == **other)
        };
        names.iter().filter(is_own).chain([&name]).map(|name| (*name).to_owned()).collect()
    };
    snapshots.into_iter().map(with_its_own).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_moves_with_its_own_files_and_the_most_valuable_first() {
        let [old, upgrade, new] = [(1, "aa"), (2, "bb"), (3, "bb")]
            .map(|(day, id)| format!("etcd_{id}_2026010{day}T000000Z_r1_change.db.age"));
        let (mark, ca) = (Mark::Upgrade.on(&upgrade), ca_beside(&new));
        let names = [&mark, &old, &upgrade, &ca, &new, "etcd-events_bb_20260101T000000Z_r1_manual.db", "etcd_notes"];
        assert_eq!(in_order(&names, "etcd"), [vec![mark, upgrade], vec![ca, new], vec![old]]);
    }
}
