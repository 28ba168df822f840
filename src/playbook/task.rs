//! The syntax of a playbook.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_saphyr::Spanned;

use crate::diagnostic::{self, Diagnostic, Place};
use crate::spec::Spec;

/// The steps that the planner knows. Each carries its own guards, so no edit of a playbook can skip them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Action {
    CheckHosts,
    CreateUsers,
    InstallRelease,
    IssueCertificates,
    Configure,
    #[value(name = "found", alias = "bootstrap")]
    Bootstrap,
    StartStopped,
    PruneDead,
    Join,
    Roll,
    ReloadClients,
    SetEndpoints,
    Prune,
    Record,
    SetUsers,
    SetAuthentication,
    ScheduleBackups,
    ScheduleDefrag,
    CreateBackup,
    Restart,
    Upgrade,
    Downgrade,
    RotateCertificates,
    RotateCa,
    RevokeCertificates,
    RemoveMember,
    DiscardMember,
    StopMember,
    StartMember,
    Reset,
    Restore,
    RestoreKeys,
    Recover,
    Abort,
    Defrag,
}

impl Action {
    /// Whether a playbook that holds it needs `--yes` where no one can be asked.
    pub fn needs_consent(self) -> bool {
        matches!(
            self,
            Self::Upgrade
                | Self::Downgrade
                | Self::RotateCa
                | Self::RevokeCertificates
                | Self::RemoveMember
                | Self::DiscardMember
                | Self::Reset
                | Self::Restore
                | Self::RestoreKeys
                | Self::Recover
                | Self::Abort
        )
    }

    /// The setting that only this action carries out, if the inventory has it.
    fn setting_in(self, spec: &Spec) -> Option<&'static str> {
        let (setting, is_set) = match self {
            Self::ScheduleBackups => {
                ("etcd_backup_policy", spec.clusters.iter().any(|one| one.backup_policy.is_some()))
            }
            Self::ScheduleDefrag => ("etcd_defrag_policy", spec.clusters.iter().any(|one| one.defrag_policy.is_some())),
            Self::ReloadClients => {
                ("etcd_client_reload_command", spec.hosts.iter().any(|host| host.client_reload_command.is_some()))
            }
            Self::SetEndpoints => ("etcd_manage_apiserver_endpoints", spec.manages_api_server_endpoints),
            Self::SetUsers | Self::SetAuthentication => ("etcd_auth", spec.auth.is_some()),
            Self::IssueCertificates => {
                ("etcd_client_certificates", spec.hosts.iter().any(|host| !host.client_certificates.is_empty()))
            }
            _ => return None,
        };
        is_set.then_some(setting)
    }
}

#[derive(Debug)]
pub struct Playbook {
    pub file: PathBuf,
    pub tasks: Vec<Task>,
    /// For an edited playbook, the tasks of the built-in one.
    pub(super) built_in: Vec<Task>,
}

#[derive(Debug)]
pub struct Task {
    pub name: String,
    pub place: Place,
    pub module: Module,
    /// An Ansible host pattern.
    pub hosts: Option<String>,
    /// Conditions that must all hold for a host.
    pub when: Vec<String>,
    pub tags: Vec<String>,
    pub retries: Option<u32>,
    pub delay: Option<u32>,
    pub timeout: Option<u32>,
    pub throttle: Option<usize>,
}

#[derive(Debug)]
pub enum Module {
    Action(Action),
    Template(TemplateStep),
    File(FileStep),
    Command(CommandStep),
}

impl Module {
    /// The action's name, or the keyword of a site's own step.
    pub fn name(&self) -> String {
        match self {
            Self::Action(action) => {
                clap::ValueEnum::to_possible_value(action).map(|value| value.get_name().to_owned()).unwrap_or_default()
            }
            Self::Template(_) => "template".into(),
            Self::File(_) => "file".into(),
            Self::Command(_) => "command".into(),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TemplateStep {
    pub src: PathBuf,
    pub dest: String,
    pub owner: Option<String>,
    pub group: Option<String>,
    pub mode: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileStep {
    pub path: String,
    #[serde(default)]
    pub state: FileState,
    pub content: Option<String>,
    /// What a link points to.
    pub src: Option<String>,
    pub owner: Option<String>,
    pub group: Option<String>,
    pub mode: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FileState {
    #[default]
    File,
    Directory,
    Link,
    Absent,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CommandStep {
    pub cmd: String,
    pub creates: Option<String>,
    pub unless: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawPlaybook {
    format: Spanned<u32>,
    tasks: Vec<RawTask>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawTask {
    name: Spanned<String>,
    action: Option<String>,
    template: Option<TemplateStep>,
    file: Option<FileStep>,
    command: Option<CommandStep>,
    hosts: Option<String>,
    when: Option<Several>,
    tags: Option<Several>,
    retries: Option<u32>,
    delay: Option<u32>,
    timeout: Option<u32>,
    throttle: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "text or a list of texts")]
enum Several {
    Flag(bool),
    One(String),
    Many(Vec<String>),
}

fn several(value: Option<Several>) -> Vec<String> {
    match value {
        None => Vec::new(),
        Some(Several::Flag(flag)) => vec![flag.to_string()],
        Some(Several::One(text)) => vec![text],
        Some(Several::Many(texts)) => texts,
    }
}

impl Playbook {
    pub fn holds(&self, wanted: impl Fn(Action) -> bool) -> bool {
        self.tasks.iter().any(|task| matches!(task.module, Module::Action(action) if wanted(action)))
    }

    pub fn holds_only(&self, wanted: impl Fn(Action) -> bool) -> bool {
        self.tasks.iter().all(|task| matches!(task.module, Module::Action(action) if wanted(action)))
    }

    /// An edited playbook must not leave a setting of the inventory without effect.
    pub fn require_tasks_for(&self, spec: &Spec) -> Result<(), Diagnostic> {
        for task in &self.built_in {
            if let Module::Action(action) = task.module
                && !self.holds(|own| own == action)
                && let Some(setting) = action.setting_in(spec)
            {
                return Err(Diagnostic::new(format!("no task in {} carries out {setting}", self.file.display())).hint(
                    format!(
                        "add the built-in playbook's task \"{}\", with `action: {}`",
                        task.name,
                        task.module.name()
                    ),
                ));
            }
        }
        Ok(())
    }

    pub(super) fn parse(text: &str, file: &Path) -> Result<Self, Diagnostic> {
        let place = |line| Place { file: file.display().to_string(), line };
        let raw: RawPlaybook = serde_saphyr::from_str(text).map_err(|error| {
            Diagnostic::new(error.without_snippet().to_string())
                .at(place(error.location().map(|location| location.line())))
                .hint("a playbook has `format: 1` and a list of `tasks`; see `etcdform playbook export`")
        })?;
        if raw.format.value != 1 {
            return Err(Diagnostic::new(format!("playbook format {} is not known", raw.format.value))
                .at(place(Some(raw.format.referenced.line())))
                .hint("this etcdform reads `format: 1`"));
        }
        let tasks = raw.tasks.into_iter().map(|task| {
            let place = place(Some(task.name.referenced.line()));
            task.check(place.clone()).map_err(|problem| problem.at(place))
        });
        Ok(Self { file: file.to_owned(), tasks: tasks.collect::<Result<_, _>>()?, built_in: Vec::new() })
    }
}

impl RawTask {
    fn check(self, place: Place) -> Result<Task, Diagnostic> {
        let module = match (self.action, self.template, self.file, self.command) {
            (Some(name), None, None, None) => Module::Action(action(&name)?),
            (None, Some(template), None, None) => Module::Template(template),
            (None, None, Some(file), None) => Module::File(file),
            (None, None, None, Some(CommandStep { creates: None, unless: None, .. })) => {
                return Err(Diagnostic::new("this command would run every time")
                    .hint("add `creates: PATH` or `unless: COMMAND`, so that a plan can tell whether it is needed"));
            }
            (None, None, None, Some(command)) => Module::Command(command),
            _ => {
                return Err(Diagnostic::new("a task does exactly one thing")
                    .hint("give it one of `action`, `template`, `file` and `command`"));
            }
        };
        if self.throttle == Some(0) || self.timeout == Some(0) {
            return Err(
                Diagnostic::new("`throttle` and `timeout` are at least 1").hint("leave one out for its default")
            );
        }
        Ok(Task {
            name: self.name.value,
            place,
            module,
            hosts: self.hosts,
            when: several(self.when),
            tags: several(self.tags).iter().flat_map(|tags| tags.split(',')).map(|tag| tag.trim().to_owned()).collect(),
            retries: self.retries,
            delay: self.delay,
            timeout: self.timeout,
            throttle: self.throttle,
        })
    }
}

fn action(name: &str) -> Result<Action, Diagnostic> {
    use clap::ValueEnum;
    Action::from_str(name, false).map_err(|_| {
        let known: Vec<_> = Action::value_variants().iter().filter_map(Action::to_possible_value).collect();
        let known = || known.iter().map(|value| value.get_name());
        Diagnostic::new(format!("there is no action named {name}")).hint(match diagnostic::nearest(name, known()) {
            Some(near) => format!("did you mean {near}?"),
            None => format!("the actions are {}", known().collect::<Vec<_>>().join(", ")),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn problem(tasks: &str) -> String {
        Playbook::parse(&format!("format: 1\ntasks:\n{tasks}"), Path::new("site.yml")).unwrap_err().to_string()
    }

    #[test]
    fn mistakes_name_their_line_and_a_way_out() {
        assert_eq!(
            problem("- name: a\n  action: jion\n"),
            "site.yml:3: there is no action named jion\nhint: did you mean join?"
        );
        assert!(problem("- name: a\n  command: {cmd: reboot}\n").contains("creates"));
        assert!(problem("- name: a\n").contains("exactly one thing"));
        assert!(problem("- name: a\n  action: join\n  throtle: 1\n").starts_with("site.yml:5: "));
    }
}
