//! A site's own `template`, `file` and `command` tasks.

use crate::host::edit::Permissions;
use crate::host::paths;
use crate::observe::{Entry, EntryKind};
use crate::plan::draft::Draft;
use crate::plan::{Change, Command, Op};
use crate::playbook::SiteChange;
use crate::refusal::{Reason, Refusal};
use crate::secret::Secret;

pub fn plan(draft: &mut Draft<'_>, task: &str, jobs: &[(String, SiteChange)]) -> Result<(), Refusal> {
    for host in &draft.given.spec.hosts {
        draft.reaches(&host.name);
    }
    let spec = draft.given.spec;
    for (host, job) in jobs.iter().filter(|(host, _)| spec.host(host).is_some()) {
        if let SiteChange::File { path, .. }
        | SiteChange::Dir { path, .. }
        | SiteChange::Link { path, .. }
        | SiteChange::Absent(path) = job
        {
            require_not_managed(draft, task, host, path, job)?;
        }
        match job {
            SiteChange::File { path, content, permissions } => draft.edit(host, |files| {
                files.dir_if_missing(paths::parent(path));
                files.file(path, content.clone(), permissions.clone());
            }),
            SiteChange::Dir { path, permissions } => draft.edit(host, |files| files.dir(path, permissions.clone())),
            SiteChange::Link { path, target } => draft.edit(host, |files| {
                files.dir_if_missing(paths::parent(path));
                files.link(path, target);
            }),
            SiteChange::Absent(path) => draft.edit(host, |files| files.delete(path, "not wanted")),
            SiteChange::Command { script, is_secret, creates, unless } => {
                command(draft, task, host, script, *is_secret, creates.as_ref(), unless.as_ref())?
            }
        }
    }
    draft.flush_with_width(draft.throttle().unwrap_or(usize::MAX));
    Ok(())
}

fn command(
    draft: &mut Draft<'_>,
    task: &str,
    host: &str,
    script: &str,
    is_secret: bool,
    creates: Option<&String>,
    unless: Option<&String>,
) -> Result<(), Refusal> {
    let facts = draft.host(host)?;
    if creates.is_some_and(|path| facts.has(path)) || unless.is_some_and(|check| facts.passed_checks.contains(check)) {
        return Ok(());
    }
    let why = creates.map_or("its `unless` check fails".to_owned(), |path| format!("{path} is missing"));
    let op = Op::Command(Command {
        action: "run",
        target: task.to_owned(),
        text: Secret::new(script),
        is_secret,
        variables: Vec::new(),
    });
    draft.queue(host, Change { host: host.to_owned(), why, op });
    draft.edit(host, |files| {
        files
            .facts
            .files
            .extend(creates.map(|path| (path.clone(), Entry::planned(EntryKind::File, &Permissions::root(0o644)))))
    });
    Ok(())
}

/// Data, units, settings, keys and snapshots change only through the guarded actions.
fn require_not_managed(draft: &Draft<'_>, task: &str, host: &str, path: &str, job: &SiteChange) -> Result<(), Refusal> {
    let spec = draft.given.spec;
    let mut managed = vec![paths::STATE_DIR.to_owned()];
    let mut data_dirs = Vec::new();
    for member in draft.site.clusters.iter().filter_map(|state| state.member(host)) {
        let (storage, layout) = (member.storage(), &member.host.layout);
        managed.extend([storage.member_dir(), storage.wal_dir(), layout.releases_dir(), layout.backup_dir()]);
        managed.extend(member.runtime.paths());
        data_dirs.push(storage.data_dir);
    }
    // These take away all that is below the path.
    let swallows = matches!(job, SiteChange::Absent(_) | SiteChange::Link { .. });
    // A site that brings its own certificates may write them, but not take them from under a member.
    if let Some(host) = spec.host(host).filter(|_| spec.certificates.managed || matches!(job, SiteChange::Absent(_))) {
        let pairs = host.roles().map(|role| host.layout.leaf(role, &host.name)).chain([host.layout.ca()]);
        managed.extend(pairs.flat_map(|pair| [pair.certificate, pair.key]));
    }
    let within = |inner: &str, outer: &str| format!("{inner}/").starts_with(&format!("{outer}/"));
    let touched = managed.iter().find(|managed| within(path, managed) || swallows && within(managed, path));
    match touched.or(data_dirs.iter().find(|folder| *folder == path)) {
        Some(touched) => Err(Reason::Usage
            .refuse(format!("the task \"{task}\" would touch {touched} on {host}, which etcdform manages"))
            .hint("change the inventory, or a template under --playbook-dir")),
        None => Ok(()),
    }
}
