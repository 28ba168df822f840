//! Applies tags, limits, conditions and variables to a playbook, leaving nothing for the planner to look up.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use super::library;
use super::task::{Action, FileState, FileStep, Module, Playbook, Task};
use crate::diagnostic::{self, Diagnostic};
use crate::host::edit::{Content, Permissions};
use crate::host::paths;
use crate::inventory::{Gathered, Inventory};
use crate::observe::Wishes;
use crate::secret::{Secret, Secrets};
use crate::spec::{Retries, Spec};

/// `--limit`, `--tags` and `--skip-tags`.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub limit: Option<String>,
    pub tags: Vec<String>,
    pub skip_tags: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Bound {
    pub name: String,
    /// The hosts that it may change. `None` is all of them.
    pub hosts: Option<BTreeSet<String>>,
    pub retries: Option<Retries>,
    pub timeout: Option<Duration>,
    pub throttle: Option<usize>,
    /// It is one of the `apply` tasks with which a restore or a recovery finishes.
    pub is_finishing: bool,
    pub work: Instruction,
    /// The vault's values in its commands and files.
    pub secrets: Secrets,
}

#[derive(Clone, Debug)]
pub enum Instruction {
    Action(Action),
    /// A site's own step, as it reads for each host.
    Site(Vec<(String, SiteChange)>),
}

#[derive(Clone, Debug)]
pub enum SiteChange {
    File { path: String, content: Content, permissions: Permissions },
    Dir { path: String, permissions: Permissions },
    Link { path: String, target: String },
    Absent(String),
    Command { script: String, is_secret: bool, creates: Option<String>, unless: Option<String> },
}

impl Bound {
    /// Adds what must be observed before this task can be planned.
    pub fn wish(&self, wishes: &mut BTreeMap<String, Wishes>) {
        let Instruction::Site(jobs) = &self.work else { return };
        for (host, job) in jobs {
            let wishes = wishes.entry(host.clone()).or_default();
            match job {
                SiteChange::File { path, .. } => {
                    wishes.contents.insert(path.clone());
                    wishes.presence.insert(paths::parent(path).to_owned());
                }
                SiteChange::Link { path, .. } => wishes.presence.extend([path.clone(), paths::parent(path).to_owned()]),
                SiteChange::Dir { path, .. } | SiteChange::Absent(path) => wishes.presence.extend([path.clone()]),
                SiteChange::Command { creates, unless, .. } => {
                    wishes.presence.extend(creates.clone());
                    wishes.checks.extend(unless.clone());
                }
            }
        }
    }
}

impl Filter {
    /// A tag or limit that matches nothing is a mistake.
    pub fn check(
        &self,
        playbook: &Playbook,
        finishing: Option<&Playbook>,
        inventory: &Inventory,
        spec: &Spec,
    ) -> Result<(), Diagnostic> {
        let tasks = [playbook].into_iter().chain(finishing).flat_map(|playbook| &playbook.tasks);
        let known: BTreeSet<&str> = tasks.flat_map(|task| &task.tags).map(String::as_str).collect();
        if let Some(tag) =
            self.tags.iter().chain(&self.skip_tags).find(|tag| *tag != "all" && !known.contains(tag.as_str()))
        {
            return Err(Diagnostic::new(format!("no task in {} has the tag {tag}", playbook.file.display())).hint(
                match diagnostic::nearest(tag, known.iter().copied()) {
                    Some(near) => format!("did you mean {near}?"),
                    None => "`etcdform playbook list` shows each task's tags".to_owned(),
                },
            ));
        }
        self.hosts(inventory, spec).map(drop)
    }

    fn hosts(&self, inventory: &Inventory, spec: &Spec) -> Result<Option<BTreeSet<String>>, Diagnostic> {
        self.limit.as_ref().map(|pattern| select(pattern, inventory, spec)).transpose()
    }

    fn admits(&self, task: &Task) -> bool {
        let tagged = |tags: &[String]| tags.iter().any(|tag| task.tags.contains(tag));
        let has = |tags: &[String], wanted: &str| tags.iter().any(|tag| tag == wanted);
        let by_default = (self.tags.is_empty() || has(&self.tags, "all")) && !has(&task.tags, "never");
        let always = has(&task.tags, "always");
        let skipped = tagged(&self.skip_tags) || has(&self.skip_tags, "all") && !always;
        (by_default || always || tagged(&self.tags)) && !skipped
    }
}

/// The members and client hosts that a pattern names, of which there must be one.
pub fn select(pattern: &str, inventory: &Inventory, spec: &Spec) -> Result<BTreeSet<String>, Diagnostic> {
    let hosts: BTreeSet<String> =
        inventory.select(pattern)?.into_iter().filter(|host| spec.host(host).is_some()).collect();
    if hosts.is_empty() {
        let near = diagnostic::nearest(pattern, spec.hosts.iter().map(|host| host.name.as_str()));
        return Err(Diagnostic::new(format!("--limit {pattern} matches no member or client host"))
            .hint(near.map_or("`etcdform inventory` lists the hosts".into(), |near| format!("did you mean {near}?"))));
    }
    Ok(hosts)
}

pub fn bind(
    playbook: &Playbook,
    filter: &Filter,
    inventory: &Inventory,
    spec: &Spec,
    gathered: &Gathered,
) -> Result<Vec<Bound>, Diagnostic> {
    let binder = Binder { playbook, inventory, spec, gathered, limit: filter.hosts(inventory, spec)? };
    let located = |task: &Task, problem: Diagnostic| match problem.place {
        Some(_) => problem,
        None => problem.at(task.place.clone()),
    };
    let tasks = playbook.tasks.iter().filter(|task| filter.admits(task));
    tasks.map(|task| binder.bind(task).map_err(|problem| located(task, problem))).collect()
}

struct Binder<'a> {
    playbook: &'a Playbook,
    inventory: &'a Inventory,
    spec: &'a Spec,
    gathered: &'a Gathered,
    limit: Option<BTreeSet<String>>,
}

impl Binder<'_> {
    fn bind(&self, task: &Task) -> Result<Bound, Diagnostic> {
        let is_action = matches!(task.module, Module::Action(_));
        let named = task.hosts.as_ref().map(|pattern| self.named(pattern)).transpose()?;
        let mut hosts = Vec::new();
        for host in &self.spec.hosts {
            let wanted = named.as_ref().map_or(is_action || host.is_member, |named| named.contains(&host.name));
            let within = wanted && self.limit.as_ref().is_none_or(|limit| limit.contains(&host.name));
            // A host that did not answer has no facts for conditions or templates. It stays, so that it is reported.
            if within && (!self.gathered.contains_key(&host.name) || self.holds(task, &host.name)?) {
                hosts.push(host.name.clone());
            }
        }
        let mut secrets = Secrets::default();
        let work = match &task.module {
            Module::Action(action) => Instruction::Action(*action),
            _ => {
                let answered = hosts.iter().filter(|host| self.gathered.contains_key(*host));
                Instruction::Site(
                    answered
                        .filter_map(|host| self.job(task, host, &mut secrets).transpose())
                        .collect::<Result<_, _>>()?,
                )
            }
        };
        let seconds = |seconds: u32| Duration::from_secs(seconds.into());
        Ok(Bound {
            name: task.name.clone(),
            hosts: (hosts.len() < self.spec.hosts.len()).then(|| hosts.into_iter().collect()),
            retries: (task.retries.is_some() || task.delay.is_some()).then(|| Retries {
                count: task.retries.unwrap_or(self.spec.retries.count),
                delay: task.delay.map_or(self.spec.retries.delay, seconds),
            }),
            timeout: task.timeout.map(seconds),
            throttle: task.throttle,
            is_finishing: false,
            work,
            secrets,
        })
    }

    /// A playbook may name a group that this inventory lacks, but a near miss is a slip.
    fn named(&self, pattern: &str) -> Result<Vec<String>, Diagnostic> {
        let named = self.inventory.select(pattern)?;
        let groups = self.inventory.groups().map(|(group, _)| group);
        let known = groups.chain(self.spec.hosts.iter().map(|host| host.name.as_str()));
        match diagnostic::nearest(pattern, known).filter(|near| named.is_empty() && *near != pattern) {
            Some(near) => Err(Diagnostic::new(format!("there is no host or group named {pattern}"))
                .hint(format!("did you mean {near}?"))),
            None => Ok(named),
        }
    }

    fn holds(&self, task: &Task, host: &str) -> Result<bool, Diagnostic> {
        task.when
            .iter()
            .try_fold(true, |all, condition| Ok(all && self.inventory.holds(host, condition, self.gathered)?))
    }

    fn job(&self, task: &Task, host: &str, secrets: &mut Secrets) -> Result<Option<(String, SiteChange)>, Diagnostic> {
        let mut marked = |template: &str| {
            let (text, used) = self.inventory.render_marked(host, template, self.gathered)?;
            secrets.extend(&used);
            Ok::<_, Diagnostic>((text, !used.is_empty()))
        };
        let text = |template: &str| self.inventory.render(host, template, self.gathered);
        let path = |template: &str| absolute(text(template)?);
        let permissions = |owner: &Option<String>, group: &Option<String>, mode: &Option<String>, usual: u32| {
            let name = |given: &Option<String>| given.as_deref().map_or(Ok("root".to_owned()), text);
            let mode = mode.as_deref().map(text).transpose()?.map_or(Ok(usual), |mode| octal(&mode))?;
            Ok::<_, Diagnostic>(Permissions::new(&name(owner)?, &name(group)?, mode))
        };
        let job = match &task.module {
            Module::Action(_) => return Ok(None),
            Module::Template(module) => {
                let rendered = marked(&self.template(&module.src)?);
                let rendered = rendered.map_err(|problem| problem.detail(format!("in {}", module.src.display())))?;
                file(path(&module.dest)?, rendered, permissions(&module.owner, &module.group, &module.mode, 0o644)?)
            }
            Module::File(FileStep { path: at, state, content, src, owner, group, mode }) => match (state, content, src)
            {
                (FileState::File, Some(content), None) => {
                    file(path(at)?, marked(content)?, permissions(owner, group, mode, 0o644)?)
                }
                (FileState::Directory, None, None) => {
                    SiteChange::Dir { path: path(at)?, permissions: permissions(owner, group, mode, 0o755)? }
                }
                (FileState::Link, None, Some(target)) => SiteChange::Link { path: path(at)?, target: text(target)? },
                (FileState::Absent, None, None) => SiteChange::Absent(path(at)?),
                _ => {
                    return Err(Diagnostic::new("these settings of `file` do not go together").hint(
                        "give `content`, or `state: link` with `src`, or `state: directory` or `state: absent` alone",
                    ));
                }
            },
            Module::Command(module) => {
                let (script, is_secret) = marked(&module.cmd)?;
                SiteChange::Command {
                    script,
                    is_secret,
                    creates: module.creates.as_deref().map(path).transpose()?,
                    unless: module.unless.as_deref().map(text).transpose()?,
                }
            }
        };
        Ok(Some((host.to_owned(), job)))
    }

    /// Looks beside the playbook, in its `templates/`, and in the `templates/` of an exported folder.
    fn template(&self, source: &Path) -> Result<String, Diagnostic> {
        let folder = self.playbook.file.parent().unwrap_or(Path::new(""));
        let found = ["", "templates", "../templates"]
            .iter()
            .map(|place| folder.join(place).join(source))
            .find(|path| path.is_file());
        library::read(&found.unwrap_or_else(|| folder.join(source)))
    }
}

/// A file that holds a vault's value, or that not everyone on the host may read, is not shown in a diff.
fn file(path: String, (text, is_secret): (String, bool), permissions: Permissions) -> SiteChange {
    let is_private = is_secret || permissions.mode & 0o004 == 0;
    let content = if is_private { Content::Private(Secret::new(text)) } else { Content::Text(text) };
    SiteChange::File { path, content, permissions }
}

fn absolute(path: String) -> Result<String, Diagnostic> {
    let path = path.trim_end_matches('/');
    let plain = |part: &str| !["", ".", ".."].contains(&part) && !part.contains(char::is_control);
    match path.strip_prefix('/') {
        Some(parts) if parts.split('/').all(plain) => Ok(path.to_owned()),
        _ => {
            Err(Diagnostic::new(format!("{path:?} is not a plain absolute path")).hint("write it as /etc/example.conf"))
        }
    }
}

fn octal(mode: &str) -> Result<u32, Diagnostic> {
    let digits = u32::from_str_radix(mode.trim_start_matches("0o"), 8).ok().filter(|mode| *mode <= 0o7777);
    digits.ok_or_else(|| {
        Diagnostic::new(format!("{mode} is not a file mode")).hint("write it in octal, such as \"0640\"")
    })
}
