//! Compares one host with what is wanted, and keeps its facts as the edits will leave them.

use super::{ClusterOp, ClusterRef, Issue, KeySource, Op};
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::issued::Issued;
use crate::host::paths;
use crate::host::record::Record;
use crate::observe::{Entry, EntryKind, HostFacts};
use crate::pki::Certificate;
use crate::runtime::{File, Guard};
use crate::secret::Secret;
use crate::site::Site;
use crate::spec::Kind;

pub struct Files<'a> {
    pub facts: &'a mut HostFacts,
    site: &'a Site,
    is_member: bool,
    /// Each with its reason.
    pub(super) ops: Vec<(Op, String)>,
}

impl<'a> Files<'a> {
    pub(super) fn new(facts: &'a mut HostFacts, site: &'a Site, is_member: bool) -> Self {
        Self { facts, site, is_member, ops: Vec::new() }
    }

    /// Adds an edit whose effect no later task needs to see.
    pub fn push(&mut self, edit: Edit, why: impl Into<String>) {
        self.ops.push((Op::Edit(edit), why.into()));
    }

    pub fn push_on_cluster(&mut self, cluster: &ClusterRef, op: ClusterOp, why: &str) {
        self.ops.push((Op::Cluster(cluster.clone(), Box::new(op)), why.to_owned()));
    }

    pub fn runtime_file(&mut self, file: &File) {
        self.file(&file.path, Content::Text(file.text.clone()), Permissions::root(file.mode));
    }

    pub fn user(&mut self, name: &str) {
        if self.facts.users.insert(name.to_owned()) {
            self.facts.groups.insert(name.to_owned());
            self.push(Edit::User(name.to_owned()), "missing");
        }
    }

    pub fn group(&mut self, name: &str) {
        if self.facts.groups.insert(name.to_owned()) {
            self.push(Edit::Group(name.to_owned()), "missing");
        }
    }

    pub fn dir(&mut self, path: &str, permissions: Permissions) {
        let why = match self.facts.files.get(path) {
            Some(entry) if entry.has(&permissions) => return,
            Some(entry) => format!("{} becomes {permissions}", entry.permissions()),
            None => format!("new, {permissions}"),
        };
        self.facts.files.insert(path.to_owned(), Entry::planned(EntryKind::Dir, &permissions));
        self.push(Edit::Dir { path: path.to_owned(), permissions }, why);
    }

    /// Makes a folder that is the site's own if it is missing, and otherwise leaves it as it is.
    pub fn dir_if_missing(&mut self, path: &str) {
        if !self.facts.has(path) {
            self.dir(path, Permissions::root(0o755));
        }
    }

    pub fn file(&mut self, path: &str, content: Content, permissions: Permissions) {
        let before = self.facts.text(path).map(str::to_owned);
        if before.as_deref() == Some(content.expose()) {
            return self.permissions(path, permissions);
        }
        let why = if before.is_some() { "changed".to_owned() } else { format!("new, {permissions}") };
        let entry =
            Entry { text: Some(Secret::new(content.expose())), ..Entry::planned(EntryKind::File, &permissions) };
        self.facts.files.insert(path.to_owned(), entry);
        let before = before.filter(|_| matches!(content, Content::Text(_)));
        self.push(Edit::Write { path: path.to_owned(), content, permissions, before }, why);
    }

    /// Corrects an existing file. What a link points to is left alone.
    pub fn permissions(&mut self, path: &str, permissions: Permissions) {
        let Some(entry) =
            self.facts.files.get_mut(path).filter(|entry| entry.is_plain_file() && !entry.has(&permissions))
        else {
            return;
        };
        let why = format!("{} becomes {permissions}", entry.permissions());
        let planned = Entry::planned(EntryKind::File, &permissions);
        (entry.owner, entry.group, entry.mode) = (planned.owner, planned.group, planned.mode);
        self.push(Edit::Permissions { path: path.to_owned(), permissions }, why);
    }

    pub fn link(&mut self, path: &str, target: &str) {
        if self.facts.files.get(path).is_some_and(|entry| entry.link.as_deref() == Some(target)) {
            return;
        }
        let entry =
            Entry { link: Some(target.to_owned()), ..Entry::planned(EntryKind::File, &Permissions::root(0o777)) };
        self.facts.files.insert(path.to_owned(), entry);
        self.facts.distrusted.remove(path);
        self.push(Edit::Link { path: path.to_owned(), target: target.to_owned() }, format!("to {target}"));
    }

    pub fn delete(&mut self, path: &str, why: &str) {
        let Some(entry) = self.facts.files.remove(path) else { return };
        if entry.kind == EntryKind::Dir && entry.link.is_none() {
            self.facts.files.retain(|inner, _| !inner.starts_with(&format!("{path}/")));
            self.push(Edit::DeleteTree(path.to_owned()), why);
        } else {
            self.push(Edit::Delete(path.to_owned()), why);
        }
    }

    pub fn set_enabled(&mut self, kind: &'static Kind, enabled: bool) {
        if self.facts.service(kind).enabled == enabled {
            return;
        }
        self.facts.update_service(kind, |service| service.enabled = enabled);
        let (edit, why) =
            (self.facts.runtime(kind).enabling(enabled), if enabled { "starts at boot" } else { "stays down at boot" });
        self.push(edit, why);
    }

    pub fn guard(&mut self, Guard { unit, files }: Guard) {
        if files.iter().any(|file| self.facts.text(&file.path) != Some(&file.text)) {
            files.iter().for_each(|file| self.runtime_file(file));
            self.push(Edit::Enable(unit.clone()), "starts at boot");
            self.push(Edit::Arm(unit), "keeps a member without data from starting");
        }
    }

    pub fn remove_guard(&mut self, Guard { unit, files }: Guard, why: &str) {
        if files.iter().any(|file| self.facts.has(&file.path)) {
            self.push(Edit::StopJob(unit.clone()), why);
            self.push(Edit::Disable(unit), why);
            files.iter().for_each(|file| self.delete(&file.path, why));
        }
    }

    /// The new certificate's text is not known until it is signed.
    pub fn issue(&mut self, issue: Issue, why: String) {
        self.facts.files.insert(
            issue.pair.certificate.clone(),
            Entry::planned(EntryKind::File, &issue.certificate_file.permissions),
        );
        match issue.key {
            KeySource::Kept(_) => self.permissions(&issue.pair.key, issue.key_file.permissions.clone()),
            KeySource::New(_) => drop(
                self.facts
                    .files
                    .insert(issue.pair.key.clone(), Entry::planned(EntryKind::File, &issue.key_file.permissions)),
            ),
        }
        self.ops.push((Op::Issue(Box::new(issue)), why));
    }

    pub fn is_revoked(&self, leaf: &Certificate) -> bool {
        self.site.revoked.contains(&leaf.serial)
    }

    pub fn put_on_record(&mut self, issued: &Issued) {
        if !self.facts.has(&issued.path()) {
            self.facts.files.insert(issued.path(), Entry::planned(EntryKind::File, &Permissions::root(0o600)));
            self.push(issued.edit(), format!("the record of {}'s certificate", issued.name));
        }
    }

    pub fn amend_record(&mut self, why: &str, amend: impl FnOnce(&mut Record)) {
        let installation = &self.site.installation;
        let mut record = self.facts.record.clone().unwrap_or_else(|| Record::new(&installation.id));
        record.installation.clone_from(&installation.id);
        record.revoked.extend(self.site.revoked.iter().cloned());
        record.descent = if self.is_member { installation.descent.clone() } else { Default::default() };
        amend(&mut record);
        if self.facts.record.as_ref() != Some(&record) {
            self.facts.record = Some(record.clone());
            for (path, kind, mode) in
                [(paths::STATE_DIR, EntryKind::Dir, 0o700), (paths::RECORD, EntryKind::File, 0o600)]
            {
                self.facts
                    .files
                    .entry(path.to_owned())
                    .or_insert_with(|| Entry::planned(kind, &Permissions::root(mode)));
            }
            self.push(Edit::Record(Box::new(record)), why);
        }
    }
}
