//! Has the members remember which backup `latest` or `--at` meant. By the time that an interrupted command is run again, a timer
//! may have backed up the very damage that it was to undo.

use crate::diagnostic::Diagnostic;
use crate::host::paths::file_name;
use crate::host::record::Latest;
use crate::plan::draft::Draft;
use crate::site::ClusterState;
use crate::snapshot::Wanted;
use crate::units::rfc3339;

/// Comes before the job's first change. `asked` is what the command line says, and `found` where that led.
pub fn begin(draft: &mut Draft<'_>, state: &ClusterState, job: &str, asked: Option<&Wanted>, found: &str) {
    let (backup, asked) = (file_name(found), asked.filter(|asked| asked.can_move()));
    let known = state.records.latest.get(job).filter(|known| known.backup == backup && known.ended.is_none());
    if known.is_some_and(|known| asked.is_none_or(|asked| asked.repeats(known))) {
        return;
    }
    let (began, moment) = (draft.given.baseline.now, asked.and_then(Wanted::moment));
    if let Some(moment) = moment {
        draft.note(Diagnostic::new(format!("the newest backup before {} is {backup}", rfc3339(moment.time(began)))));
    }
    let at = moment.map(ToString::to_string);
    let chosen = Latest { backup: backup.to_owned(), at, began, cluster: state.lineage.id, ended: None };
    let why = format!("which backup `{}` means", if moment.is_some() { "--at" } else { "latest" });
    set(draft, state, job, asked.map(|_| chosen), &why);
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
