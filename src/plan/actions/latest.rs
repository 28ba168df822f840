//! Has the members remember which backup `latest` meant. By the time that an interrupted command is run again, a timer
//! may have backed up the very damage that it was to undo.

use crate::host::paths::file_name;
use crate::host::record::Latest;
use crate::plan::draft::Draft;
use crate::site::ClusterState;
use crate::snapshot;

/// Comes before the job's first change. `asked` is what the command line says, and `found` where that led.
pub fn begin(draft: &mut Draft<'_>, state: &ClusterState, job: &str, asked: &str, found: &str) {
    let backup = file_name(found);
    let known = state.records.latest.get(job);
    if known.is_some_and(|known| known.backup == backup && known.ended.is_none()) {
        return;
    }
    let began = draft.given.baseline.now;
    let chosen = Latest { backup: backup.to_owned(), began, cluster: state.lineage.id, ended: None };
    set(draft, state, job, snapshot::is_latest(asked).then_some(chosen), "which backup `latest` means");
}

pub fn end(draft: &mut Draft<'_>, state: &ClusterState, job: &str) {
    set(draft, state, job, None, "the keys are back");
}

/// A restore's entry stays, so that `latest` goes on passing over the backups of what it replaced.
pub fn note_end_of_restore(draft: &mut Draft<'_>, state: &ClusterState) {
    let now = draft.given.facts.now;
    draft.update_cluster(state, |state| {
        let replaced = state.records.latest.get_mut(Latest::RESTORE).filter(|begun| begun.cluster != state.lineage.id);
        replaced.into_iter().for_each(|begun| _ = begun.ended.get_or_insert(now));
    });
}

fn set(draft: &mut Draft<'_>, state: &ClusterState, job: &str, chosen: Option<Latest>, why: &str) {
    let mut all = draft.current(state).records.latest;
    let before = match chosen.clone() {
        Some(chosen) => all.insert(job.to_owned(), chosen),
        None => all.remove(job),
    };
    if before == chosen {
        return;
    }
    draft.flush();
    // `keys restore` leaves no file on another tool's hosts.
    let may_begin_record = job == Latest::RESTORE;
    for host in state.members.iter().map(|member| &member.host.name) {
        if draft.allows(host) {
            draft.edit(host, |files| {
                if may_begin_record || files.facts.record.is_some() {
                    files.amend_record(why, |record| record.cluster(state.kind.name).latest.clone_from(&all));
                }
            });
        }
    }
    draft.flush();
    draft.update_cluster(state, |state| state.records.latest = all);
}
