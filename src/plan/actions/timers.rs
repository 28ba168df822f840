//! What the scheduled jobs have in common: a script, credentials and two units on every member.

use serde::Serialize;

use crate::diagnostic::Diagnostic;
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::paths;
use crate::observe::HostFacts;
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::render;
use crate::quote::env_value;
use crate::refusal::{Reason, Refusal};
use crate::runtime::Tool;
use crate::runtime::systemd::job::{DEADLINE_SECONDS, Purpose, ScheduledJob};
use crate::secret::Secret;
use crate::site::{ClusterState, MemberState};
use crate::spec::{Identity, Kind};

/// What the templates of a job's units are given.
#[derive(Serialize)]
struct Values<'a> {
    cluster: &'a str,
    name: &'a str,
    schedule: &'a str,
    member_unit: String,
    deadline_seconds: i64,
    backup_dir: String,
    script_file: String,
    credentials_file: String,
}

/// The link, so that an upgrade leaves the job as it is.
fn etcdctl(member: &MemberState) -> String {
    member.host.layout.linked_tool(Tool::Etcdctl)
}

/// Not a refusal, which would also hold up a repair or a restore.
pub fn no_timer(member: &MemberState, purpose: Purpose, why: &str) -> Diagnostic {
    Diagnostic::new(format!("{} got no {} timer for {}: {why}", member.host.name, purpose.name(), member.kind.name))
}

pub fn lacks_etcdctl(member: &MemberState, facts: &HostFacts, purpose: Purpose) -> Option<Diagnostic> {
    let etcdctl = etcdctl(member);
    (!facts.may_run(&etcdctl)).then(|| {
        no_timer(member, purpose, &format!("{etcdctl} is missing, or not root's"))
            .hint("run `etcdform apply` without tags")
    })
}

pub struct Rendered {
    job: ScheduledJob,
    kind: &'static Kind,
    pub script: String,
    service: String,
    timer: String,
    credentials: Secret,
}

impl Rendered {
    /// `own` are the script's own variables, which diffs show. `secrets` go into a file with etcd's password.
    pub fn new(
        draft: &Draft<'_>,
        member: &MemberState,
        job: &ScheduledJob,
        schedule: &str,
        own: Vec<(&str, String)>,
        secrets: &[(&str, &str)],
    ) -> Result<Self, Refusal> {
        let facts = draft.host(&member.host.name)?;
        // An admin certificate is issued in the name of `etcd_auth_user`.
        let identity = render::admin_pair(draft.given, member, facts);
        let url = render::local_url(member, facts);
        let mut shown = vec![
            ("cluster", member.kind.name.to_owned()),
            ("service", job.service()),
            ("member_unit", member.runtime.unit()),
            ("manifest", member.runtime.watched_file().unwrap_or_default()),
            ("etcdctl", etcdctl(member)),
            ("state", job.state_dir.clone()),
            ("run", job.run_dir.clone()),
            ("credentials", job.credentials_file()),
            ("ETCDCTL_API", "3".to_owned()),
            ("ETCDCTL_DIAL_TIMEOUT", "10s".to_owned()),
            ("ETCDCTL_ENDPOINTS", url.clone()),
        ];
        if url.starts_with("https:") {
            shown.push(("ETCDCTL_CACERT", render::ca_file(member)));
            shown.extend([("ETCDCTL_CERT", identity.certificate), ("ETCDCTL_KEY", identity.key)]);
        }
        shown.extend(own);
        let values = Values {
            cluster: member.kind.name,
            name: &job.name,
            schedule,
            member_unit: member.runtime.unit(),
            deadline_seconds: DEADLINE_SECONDS,
            backup_dir: member.host.layout.backup_dir(),
            script_file: job.script_file(),
            credentials_file: job.credentials_file(),
        };
        let render = |ending: &str| {
            let rendered = draft.given.templates.render(&format!("{}.{ending}.j2", job.purpose.name()), &values);
            rendered.map_err(|error| Reason::Usage.because(error))
        };
        let mut variables: Vec<(&str, &str)> = Vec::new();
        if let Identity::Password { user, password } = &draft.given.spec.certificates.identity {
            super::users::require_login_in_force(draft, member.kind.name, user)?;
            variables.extend([("ETCDCTL_USER", user.as_str()), ("ETCDCTL_PASSWORD", password.expose())]);
        }
        let lines: String =
            variables.iter().chain(secrets).map(|(name, value)| format!("{name}={}\n", env_value(value))).collect();
        Ok(Self {
            job: job.clone(),
            kind: member.kind,
            script: job.script(&shown),
            service: render("service")?,
            timer: render("timer")?,
            credentials: Secret::new(format!("# Written by etcdform. Change the inventory, not this file.\n{lines}")),
        })
    }

    /// `more` writes whatever else the job needs before its timer starts.
    pub fn write(self, files: &mut Files<'_>, more: impl FnOnce(&mut Files<'_>)) {
        let job = &self.job;
        files.dir(paths::STATE_DIR, Permissions::root(0o700));
        files.amend_record("the installation's ID, which names its backups", |_| {});
        files.dir(&job.state_dir, Permissions::root(0o700));
        // A new installation's ID is drawn anew for each plan, and must not change the plan's digest.
        let script = match files.facts.files.get(paths::RECORD).is_some_and(|record| record.inode.is_empty()) {
            true => Content::Generated(Secret::new(self.script)),
            false => Content::Text(self.script),
        };
        files.file(&job.script_file(), script, Permissions::root(0o700));
        files.file(&job.credentials_file(), Content::Private(self.credentials), Permissions::root(0o600));
        files.file(&job.service_file(), Content::Text(self.service), Permissions::root(0o644));
        let rescheduled = files.facts.text(&job.timer_file()) != Some(&self.timer);
        files.file(&job.timer_file(), Content::Text(self.timer), Permissions::root(0o644));
        more(files);
        if !files.facts.service(self.kind).timers.contains(&job.purpose) || rescheduled {
            files.facts.update_service(self.kind, |service| service.timers.extend([job.purpose]));
            files.push(Edit::Enable(job.timer()), "starts at boot");
            files.push(Edit::Arm(job.timer()), "keeps the schedule");
        }
    }
}

pub fn remove_everywhere(draft: &mut Draft<'_>, state: &ClusterState, purpose: Purpose) {
    for host in state.members.iter().map(|member| &member.host.name) {
        if draft.concerns(host) {
            draft.edit(host, |files| {
                remove(files, state.kind, purpose, &format!("there is no {} policy", purpose.name()))
            });
        }
    }
}

/// Takes the job and its credentials off a host. The backups stay.
pub fn remove(files: &mut Files<'_>, kind: &'static Kind, purpose: Purpose, why: &str) {
    let job = ScheduledJob::new(purpose, kind);
    if files.facts.has(&job.timer_file()) {
        files.push(Edit::StopJob(job.timer()), why);
        files.push(Edit::Disable(job.timer()), why);
        files.facts.update_service(kind, |service| service.timers.retain(|own| *own != purpose));
    }
    if files.facts.has(&job.service_file()) {
        files.push(Edit::StopJob(job.service()), why);
        files.push(Edit::ForgetFailure(job.service()), why);
    }
    for path in [job.timer_file(), job.service_file(), job.stamp_file(), job.run_dir, job.state_dir] {
        files.delete(&path, why);
    }
}
