//! Moves snapshots from a host that has left to a member that stays.

use aws_lc_rs::digest::{Context, SHA256};

use super::{Cause, Event, Failure, SCRIPT_DEADLINE, TRANSFER_DEADLINE, Worker};
use crate::diagnostic::Diagnostic;
use crate::host::shell::{DATA, FILES, SNAPSHOTS};
use crate::plan::{Change, MoveSnapshots};
use crate::script::call;
use crate::snapshot::{Located, Source};
use crate::units::bytes;

impl Worker<'_> {
    /// The member is gone by now, so a failure here is only worth a warning.
    pub(super) async fn move_snapshots(&self, change: &Change, what: &MoveSnapshots) -> Result<(), Failure> {
        let (host, from) = (&change.host, &what.from);
        let moved = async {
            let listing = self.run(host, call!(SNAPSHOTS, "list_names", from), SCRIPT_DEADLINE).await?;
            let mut names: Vec<&str> = listing.lines().filter(|name| is_of_series(name, &what.stem)).collect();
            // A snapshot's marks and CA go before it, so that it never stands there without them.
            names.sort_by_key(|name| (!name.starts_with('.'), !name.ends_with(".ca.age")));
            for name in names {
                self.move_file(change, what, name).await?;
            }
            Ok::<_, Failure>(())
        };
        match moved.await {
            Err(failure) if failure.cause != Cause::LinkLost => {
                let problem =
                    Diagnostic::new(format!("{host} still has snapshots in {from}, where no listing shows them"));
                let hint = format!("move them to {} yourself, or delete them", what.to.0);
                (self.engine.events)(Event::Warning(&problem.detail(failure.diagnostic.message).hint(hint)));
                Ok(())
            }
            outcome => outcome,
        }
    }

    async fn move_file(&self, change: &Change, what: &MoveSnapshots, name: &str) -> Result<(), Failure> {
        let ((heir, folder), failed) = (&what.to, |problem| Cause::Failed.because(problem));
        let (original, path) = (format!("{}/{name}", what.from), format!("{folder}/{name}"));
        let size = self.run(&change.host, call!(SNAPSHOTS, "file_size", original), SCRIPT_DEADLINE).await?;
        let Ok(size) = size.trim().parse::<u64>() else { return Ok(()) };
        let arriving = format!("{folder}/.{name}.arriving");
        let room = call!(SNAPSHOTS, "leave_marks", arriving) + call!(DATA, "free_bytes", folder);
        let free = self.run(heir, room, SCRIPT_DEADLINE).await?.trim().parse().unwrap_or(u64::MAX);
        let copied = async {
            if free < size.saturating_add(what.spare) {
                return Err(Failure::new(format!("{folder} on {heir} has only {} free", bytes(free))));
            }
            let located = Located::new(Source::Host { host: change.host.clone(), path: original.clone() }, size);
            let (source, mut hash) = (located.open_on_host(self.fleet()).await.map_err(failed)?, Context::new(&SHA256));
            let note = |part: &mut Vec<u8>| {
                hash.update(part);
                Ok(())
            };
            self.upload_to(heir, change, &call!(SNAPSHOTS, "receive_copy", arriving), (source, size), note).await?;
            self.run(
                heir,
                call!(SNAPSHOTS, "accept_copy", arriving, path, hex::encode(hash.finish())),
                TRANSFER_DEADLINE,
            )
            .await
        };
        if let Err(failure) = copied.await {
            self.run(heir, call!(FILES, "delete_files", arriving), SCRIPT_DEADLINE).await?;
            return Err(failure);
        }
        self.run(&change.host, call!(FILES, "delete_files", original), SCRIPT_DEADLINE).await?;
        self.run(heir, call!(SNAPSHOTS, "settle_copy", arriving, path), SCRIPT_DEADLINE).await.map(drop)
    }
}

fn is_of_series(name: &str, stem: &str) -> bool {
    name.trim_start_matches('.').starts_with(stem) && !name.ends_with(".arriving") && !name.contains('/')
}
