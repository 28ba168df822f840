//! `keys restore --before-deletion`: goes back through the history and then the backups, until the keys are whole.

use std::collections::{BTreeMap, BTreeSet};

use super::Session;
use crate::diagnostic::Diagnostic;
use crate::keyspace::deletion::{Deletion, Doubt, Present};
use crate::keyspace::{Collector, Held, Selection, shortened, shown};
use crate::kubernetes::object;
use crate::kubernetes::registry::ObjectKey;
use crate::observe::Facts;
use crate::site::Site;
use crate::snapshot::{self, Located, Opener, Verified};
use crate::units::{count, list};

/// Each is downloaded, and a mistyped key is in none.
const MOST_BACKUPS: usize = 30;

/// The keys as they were before the deletion, as far as they have been found.
pub struct Search {
    selection: Selection,
    present: Present,
    pub keys: BTreeMap<Vec<u8>, Held>,
    /// The oldest that gave any, with the last revision before the deletion.
    pub source: Option<(String, i64)>,
    pub notes: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
    /// Why the search goes on although keys were found, and where the history that they are from begins.
    doubt: Option<(Doubt, i64)>,
    /// Missing keys of other deletions.
    unrelated: BTreeSet<Vec<u8>>,
}

impl Search {
    pub fn new(selection: &Selection, live: &Collector) -> Self {
        let (selection, present) = (selection.clone(), Present::of(live));
        let (keys, notes, warnings, unrelated) = Default::default();
        Self { selection, present, keys, source: None, notes, warnings, doubt: None, unrelated }
    }

    pub fn is_over(&self) -> bool {
        self.source.is_some() && self.doubt.is_none()
    }

    fn has_missing_keys(&self) -> bool {
        self.keys.keys().any(|key| self.present.lacks(key))
    }

    /// Snapshots come newest first.
    pub async fn add(&mut self, name: &str, verified: &Verified, history: Collector) -> Result<(), Diagnostic> {
        let Some(mut deletion) = Deletion::find(&history, &verified.contents, &self.present) else { return Ok(()) };
        drop(history);
        self.unrelated.extend(std::mem::take(&mut deletion.unrelated));
        let news = || deletion.keys().filter(|key| self.present.lacks(key) && !self.keys.contains_key(*key));
        // An older deletion must outweigh what was found, so that a second run does not bring back yet more.
        let least = match self.doubt {
            Some((Doubt::Trifling, _)) => self.keys.len(),
            Some((Doubt::CutShort, _)) => 1,
            None => 0,
        };
        // An earlier run may have put some or all of a greater deletion back.
        let is_greater = !self.has_missing_keys() && deletion.keys().count() > least;
        if !deletion.is_emptying() && news().count() < least && !is_greater {
            self.unrelated.extend(news().map(<[u8]>::to_vec).collect::<Vec<_>>());
            return Ok(());
        }
        let (revision, doubt) = (deletion.revision, deletion.doubt);
        let mut keys = verified.walk(deletion.picker()).await?.keys;
        // With the start of its deletion compacted away, nothing shows that such a namespace has been marked.
        let may_be_marked = |key: &Vec<u8>, held: &Held| {
            let is_namespace = ObjectKey::parse(&self.selection.registry, key).is_some_and(|key| key.is_namespace());
            is_namespace && object::is_encrypted(&held.value.0) && keys.contains_key(key)
        };
        self.keys.retain(|key, held| !may_be_marked(key, held));
        if let Some((newer, _)) = self.source.as_ref().filter(|_| self.has_missing_keys()) {
            self.notes.push(Diagnostic::new(format!("those that are also in {newer} are taken from there")));
        }
        keys.append(&mut self.keys);
        (self.keys, self.source) = (keys, Some((name.to_owned(), revision)));
        self.doubt = doubt.map(|doubt| (doubt, verified.contents.compacted));
        Ok(())
    }

    pub async fn add_backup(&mut self, located: &Located, opener: &Opener<'_>) -> Result<(), Diagnostic> {
        let (stored, collector) = (opener.stored(located).await?, Collector::new(&self.selection, false));
        let (verified, history) = opener.read(located, stored, collector).await?;
        self.add(&located.name, &verified, history).await
    }

    pub(super) async fn go_through_backups(
        &mut self,
        cluster: &str,
        opener: &Opener<'_>,
        session: &Session,
        facts: &Facts,
    ) -> Result<(), Diagnostic> {
        if self.is_over() {
            return Ok(());
        }
        let (site, catalog) =
            (Site::observed(&session.spec, facts), snapshot::list(&session.spec, &session.fleet, facts).await);
        self.warnings.extend(catalog.unread.iter().cloned());
        let state = site.clusters.iter().find(|state| state.kind.name == cluster);
        let own = super::latest::own(&site, cluster, session.transport.now());
        let backups = snapshot::newest_first(&catalog, &own, state.and_then(|state| state.records.restored_to));
        for copies in backups.iter().take(MOST_BACKUPS) {
            match self.add_any(copies, opener, session).await {
                Ok(()) => {}
                Err(problem) if snapshot::is_flaw(&problem) => {
                    self.warnings.push(Diagnostic::new("a damaged backup was passed over").detail(problem.message));
                    continue;
                }
                // An older backup would bring back older values.
                Err(problem) if self.source.is_none() => return Err(problem),
                Err(problem) => {
                    let message = "more keys may have been deleted before the history begins".to_owned();
                    self.warnings.push(Diagnostic { message, ..problem.clone() }.detail(problem.message));
                    return Ok(());
                }
            }
            let revision = copies.iter().find_map(|copy| Some(copy.label.as_ref()?.revision));
            let has_seen_before = self.doubt.zip(revision).is_some_and(|((_, first), revision)| revision <= first);
            if self.is_over() || has_seen_before && self.has_missing_keys() {
                return Ok(());
            }
        }
        if backups.len() > MOST_BACKUPS {
            let note = Diagnostic::new(format!("only the newest {MOST_BACKUPS} backups were searched"));
            self.warnings.push(note.hint("choose an older one with --at or --from"));
        } else if matches!(self.doubt, Some((Doubt::CutShort, _))) {
            let message = "more keys may have been deleted before the history begins, and no backup is older";
            self.notes.push(Diagnostic::new(message));
        }
        Ok(())
    }

    /// Reads the first copy that is the file that was saved, and can be read.
    async fn add_any(&mut self, copies: &[&Located], opener: &Opener<'_>, session: &Session) -> Result<(), Diagnostic> {
        let mut problems = Vec::new();
        for judged in snapshot::copies::judge(copies, &session.spec, &session.fleet).await {
            match async { self.add_backup(judged.readable()?, opener).await }.await {
                Ok(()) => return Ok(()),
                Err(problem) => problems.push(problem),
            }
        }
        problems.into_iter().min_by_key(snapshot::is_flaw).map_or(Ok(()), Err)
    }

    /// The source and the revision. `searched` says where it looked.
    pub fn conclude(&mut self, searched: &str) -> Result<(String, i64), Diagnostic> {
        self.unrelated.retain(|key| !self.keys.contains_key(key));
        if !self.unrelated.is_empty() {
            let message =
                format!("left out, since they were deleted at other times: {}", count(self.unrelated.len(), "key"));
            let names = list(self.unrelated.iter().map(|key| shortened(&shown(key))));
            self.notes.push(Diagnostic::new(message).detail(names).hint("choose them with --key or --prefix"));
        }
        self.source.clone().ok_or_else(|| {
            Diagnostic::new(format!("no deletion of such keys can be undone from {searched}"))
                .detail("keys that had a lease do not count")
                .details(
                    self.warnings.iter().flat_map(|warning| [&warning.message].into_iter().chain(&warning.details)),
                )
                .hint("look with `etcdform keys diff`, or name an earlier snapshot with --from")
        })
    }
}
