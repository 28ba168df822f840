//! The timer that backs a cluster up from its own members. Nothing here touches etcd's process.

use serde::Serialize;

use crate::diagnostic::Diagnostic;
use crate::digest::sha256;
use crate::facts::HostFacts;
use crate::host::backup::{Occasion, Series};
use crate::host::edit::{Content, Edit, Permissions};
use crate::host::paths;
use crate::host::quote::{env_value, shell};
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::render;
use crate::plan::{Change, Op};
use crate::refusal::{Reason, Refusal};
use crate::runtime::Tool;
use crate::runtime::systemd::backup_job::{BackupJob, DEADLINE_SECONDS, PATH};
use crate::secret::Secret;
use crate::snapshot::s3_folder;
use crate::spec::{BackupPolicy, Identity, Kind, Spec};
use crate::state::{ClusterState, Lifecycle, Liveness, MemberState};

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let mut trials = Vec::new();
    for state in draft.selected().iter().filter(|state| state.lifecycle == Lifecycle::Live) {
        match &state.spec.backup_policy {
            Some(policy) => trials.extend(install(draft, state, policy)?),
            None => {
                for host in state.members.iter().map(|member| &member.host.name) {
                    if draft.concerns(host) {
                        draft.edit(host, |files| remove(files, state.kind, "there is no backup policy"));
                    }
                }
            }
        }
    }
    draft.flush();
    for (cluster, trial) in trials {
        draft.queue(cluster, trial);
    }
    Ok(())
}

/// Returns the runs that will prove the job, with their cluster. Only one of them need make a backup.
fn install(
    draft: &mut Draft<'_>,
    state: &ClusterState,
    policy: &BackupPolicy,
) -> Result<Vec<(&'static str, Change)>, Refusal> {
    let job = BackupJob::of(state.kind);
    let (mut unproven, mut any_proven) = (Vec::new(), false);
    for member in draft.reachable_members(state).iter().filter(|member| member.is_established()) {
        let host = &member.host.name;
        if let Some(lack) = lack(draft, member, policy)? {
            draft.leave_undone(lack);
            continue;
        }
        let rendered = Rendered::new(draft, member, policy, &job)?;
        draft.edit(host, |files| rendered.write(files, state.kind, &job));
        if is_proven(draft.host(host)?, &job) {
            any_proven = true;
        } else if member.liveness == Liveness::Serving {
            unproven.push(host.clone());
        }
    }
    any_proven |= draft.given.request.subject.is_some();
    let trial = |(index, host): (usize, String)| {
        let insist = index == 0 && !any_proven;
        let why = if insist { "makes a first backup" } else { "proves that it can stand in" };
        (state.kind.name, Change { host, why: why.to_owned(), op: Op::ProveBackups { job: job.clone(), insist } })
    };
    Ok(unproven.into_iter().enumerate().map(trial).collect())
}

fn is_proven(facts: &HostFacts, job: &BackupJob) -> bool {
    let texts: String = job.proven_files().iter().filter_map(|path| facts.text(path)).collect();
    facts.text(&job.proof_file()).is_some_and(|proof| proof.starts_with(&sha256(texts)))
}

/// Not a refusal, which would also hold up a repair or a restore.
fn lack(draft: &Draft<'_>, member: &MemberState, policy: &BackupPolicy) -> Result<Option<Diagnostic>, Refusal> {
    let (host, facts) = (&member.host.name, draft.host(&member.host.name)?);
    let problem = |what: &str| Diagnostic::new(format!("{host} got no backup timer for {}: {what}", member.kind.name));
    if policy.s3.is_some() && !facts.tools.contains("rclone") && !draft.given.facts.assumed {
        let hint = "install the rclone package there and run `etcdform apply`, or take `s3` out of the policy";
        return Ok(Some(problem("rclone, which uploads to S3, is not installed").hint(hint)));
    }
    let etcdctl = etcdctl(member);
    Ok((!facts.has(&etcdctl))
        .then(|| problem(&format!("{etcdctl} is missing")).hint("run `etcdform apply` without tags")))
}

/// The link, so that an upgrade leaves the job as it is.
fn etcdctl(member: &MemberState) -> String {
    member.host.layout.linked_tool(Tool::Etcdctl)
}

/// What the templates are given. No secret is among it, since their output is shown in diffs.
#[derive(Serialize)]
struct Values<'a> {
    cluster: &'a str,
    name: &'a str,
    member_unit: String,
    /// Set for a static pod, which runs while this file is there.
    manifest: Option<String>,
    schedule: &'a str,
    keep: Option<usize>,
    s3: Option<Remote<'a>>,
    deadline_seconds: i64,
    path: &'a str,
    local_url: String,
    ca_file: String,
    cert_file: String,
    key_file: String,
    etcdctl: String,
    backup_dir: &'a str,
    state_dir: &'a str,
    run_dir: &'a str,
    script_file: String,
    credentials_file: String,
    /// Pieces of shell that every kind of snapshot shares.
    save: String,
    pruning: String,
    partial: String,
}

#[derive(Serialize)]
struct Remote<'a> {
    bucket: &'a str,
    folder: String,
    endpoint: Option<&'a str>,
    region: &'a str,
}

struct Rendered {
    script: String,
    service: String,
    timer: String,
    credentials: Secret,
}

impl Rendered {
    fn new(draft: &Draft<'_>, member: &MemberState, policy: &BackupPolicy, job: &BackupJob) -> Result<Self, Refusal> {
        let (spec, cluster, dir) = (draft.given.spec, member.kind.name, member.host.layout.backup_dir());
        let (installation, facts) = (&draft.site.installation, draft.host(&member.host.name)?);
        // An admin certificate is issued in the name of `etcd_auth_user`.
        let identity = render::admin_pair(draft.given, member, facts);
        let series = Series { dir: &dir, cluster, installation, occasion: Occasion::Scheduled };
        let values = Values {
            cluster,
            name: &job.name,
            member_unit: member.runtime.unit(),
            manifest: member.is_kubeadms().then(|| member.runtime.main_path()),
            schedule: &policy.schedule,
            keep: policy.max_backups,
            s3: policy.s3.as_ref().map(|s3| Remote {
                bucket: &s3.bucket,
                folder: s3_folder(s3, &spec.site, cluster),
                endpoint: s3.endpoint.as_deref(),
                region: s3.region.as_deref().unwrap_or("us-east-1"),
            }),
            deadline_seconds: DEADLINE_SECONDS,
            path: PATH,
            local_url: render::local_url(member, facts),
            ca_file: render::ca_file(member),
            cert_file: identity.certificate,
            key_file: identity.key,
            etcdctl: etcdctl(member),
            backup_dir: &dir,
            state_dir: &job.state_dir,
            run_dir: &job.run_dir,
            script_file: job.script_file(),
            credentials_file: job.credentials_file(),
            save: series.save_in_job(&etcdctl(member)),
            pruning: series.surplus_in_job(),
            partial: shell(&series.partial()),
        };
        let render = |name| draft.given.templates.render(name, &values).map_err(|error| Reason::Usage.because(error));
        Ok(Self {
            script: render("backup.sh.j2")?,
            service: render("backup.service.j2")?,
            timer: render("backup.timer.j2")?,
            credentials: credentials(spec, policy),
        })
    }

    fn write(self, files: &mut Files<'_>, kind: &'static Kind, job: &BackupJob) {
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
        // Or going back to the earlier policy would leave this one's failure as the last result.
        if !is_proven(files.facts, job) {
            files.delete(&job.proof_file(), "the job has changed");
        }
        if !set_ticking(files.facts, kind, true) || rescheduled {
            files.push(Edit::Enable(job.timer()), "starts at boot");
            files.push(Edit::Arm(job.timer()), "keeps the schedule");
        }
    }
}

/// Returns whether the timer was ticking before.
fn set_ticking(facts: &mut HostFacts, kind: &'static Kind, ticking: bool) -> bool {
    std::mem::replace(&mut facts.services.entry(kind.name).or_default().backup_timer_on, ticking)
}

fn credentials(spec: &Spec, policy: &BackupPolicy) -> Secret {
    let mut variables: Vec<(&str, &str)> = Vec::new();
    if let Identity::Password { user, password } = &spec.certificates.identity {
        variables.extend([("ETCDCTL_USER", user.as_str()), ("ETCDCTL_PASSWORD", password.expose())]);
    }
    if let Some(s3) = &policy.s3 {
        variables.push(("RCLONE_S3_ACCESS_KEY_ID", s3.access_key_id.expose()));
        variables.push(("RCLONE_S3_SECRET_ACCESS_KEY", s3.secret_access_key.expose()));
        variables.extend(spec.proxy.http.as_ref().map(|url| ("http_proxy", url.expose())));
        variables.extend(spec.proxy.https.as_ref().map(|url| ("https_proxy", url.expose())));
        variables.extend(spec.proxy.bypass.as_deref().map(|hosts| ("no_proxy", hosts)));
    }
    let lines: String = variables.iter().map(|(name, value)| format!("{name}={}\n", env_value(value))).collect();
    Secret::new(format!("# Written by etcdform. Change the inventory, not this file.\n{lines}"))
}

/// Takes the job and its credentials off a host. The backups stay.
pub fn remove(files: &mut Files<'_>, kind: &'static Kind, why: &str) {
    let job = BackupJob::of(kind);
    if files.facts.has(&job.timer_file()) {
        files.push(Edit::StopJob(job.timer()), why);
        files.push(Edit::Disable(job.timer()), why);
        set_ticking(files.facts, kind, false);
    }
    if files.facts.has(&job.service_file()) {
        files.push(Edit::StopJob(job.service()), why);
        files.push(Edit::ForgetFailure(job.service()), why);
    }
    for path in [job.timer_file(), job.service_file(), job.stamp_file(), job.run_dir, job.state_dir] {
        files.delete(&path, why);
    }
}
