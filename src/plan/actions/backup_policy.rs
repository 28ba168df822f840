//! The timer that backs a cluster up from its own members. Nothing here touches etcd's process.

use super::snapshot;
use super::timers::{self, Rendered};
use crate::diagnostic::Diagnostic;
use crate::digest::sha256;
use crate::env_file;
use crate::host::backup::{CLOCK_SLACK_SECONDS, Occasion, Series};
use crate::host::backup_info::BackupOrigin;
use crate::host::drill::record_path;
use crate::host::edit::{Content, Permissions};
use crate::observe::HostFacts;
use crate::plan::draft::Draft;
use crate::plan::files::Files;
use crate::plan::{Change, Op};
use crate::refusal::Refusal;
use crate::runtime::systemd::drill;
use crate::runtime::systemd::job::{Purpose, ScheduledJob};
use crate::secret::Secret;
use crate::site::{ClusterState, Lifecycle, Liveness, MemberState};
use crate::snapshot::s3_folder;
use crate::spec::{BackupPolicy, Kind, S3, S3Keys};

pub const KEY_VARIABLES: [&str; 2] = ["RCLONE_S3_ACCESS_KEY_ID", "RCLONE_S3_SECRET_ACCESS_KEY"];

pub fn plan(draft: &mut Draft<'_>) -> Result<(), Refusal> {
    let mut trials = Vec::new();
    for state in draft.selected().iter().filter(|state| state.lifecycle == Lifecycle::Live) {
        match &state.spec.backup_policy {
            Some(policy) => trials.extend(install(draft, state, policy)?),
            None => {
                timers::remove_everywhere(draft, state, Purpose::Backup);
                snapshot::warn_of_missing_age(draft, state);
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
    let job = ScheduledJob::backup(state.kind);
    let keys = match policy.s3.as_ref().map(|s3| keys(draft, state, s3, &job)).transpose() {
        Ok(keys) => keys,
        Err(problem) => {
            draft.leave_undone(problem.detail(format!("so {} got no backup timers", state.kind.name)));
            return Ok(Vec::new());
        }
    };
    let (mut unproven, mut any_proven) = (Vec::new(), false);
    let (mut lacking, mut any_encrypts) = (Vec::new(), false);
    for member in draft.reachable_members(state).iter().filter(|member| member.is_established()) {
        let host = &member.host.name;
        if let Some(hang) = draft.host(host)?.hang_under(host, &member.host.layout.backup_dir()) {
            draft.leave_undone(hang.detail("so its backup timer was left as it is"));
            continue;
        }
        if let Some(lack) = lack(draft, state, member)? {
            lacking.push((host.clone(), lack));
            continue;
        }
        let rendered = render(draft, state, member, policy, keys.as_ref())?;
        any_encrypts |= encrypts(&rendered.script);
        if draft.host(host)?.text(&job.script_file()).is_some_and(encrypts) && !encrypts(&rendered.script) {
            let message = format!("backups of {} are no longer encrypted", state.kind.name);
            draft.warn(Diagnostic::new(message).hint("if that is not meant, put `encrypt` back into the policy"));
        }
        let site = &draft.given.spec.site;
        draft.edit(host, |files| {
            rendered.write(files, |files| {
                note_origin(files, site, host, state.kind);
                complete(files, policy, &job);
            });
        });
        if is_proven(draft.host(host)?, &job) {
            any_proven = true;
        } else if member.liveness == Liveness::Serving {
            unproven.push(host.clone());
        }
    }
    for (host, lack) in lacking {
        // It would win some ticks, and put a plain backup where the others put encrypted ones.
        if any_encrypts && draft.host(&host)?.text(&job.script_file()).is_some_and(|script| !encrypts(script)) {
            draft.edit(&host, |files| timers::remove(files, state.kind, Purpose::Backup, "it cannot encrypt"));
        }
        let has_timer = draft.host(&host)?.has(&job.timer_file());
        draft.leave_undone(lack.details(has_timer.then_some("its timer goes on with the earlier policy")));
    }
    any_proven |= draft.given.request.subject.is_some();
    let trial = |(index, host): (usize, String)| {
        let insist = index == 0 && !any_proven;
        let why = if insist { "makes a first backup" } else { "proves that it can stand in" };
        (state.kind.name, Change { host, why: why.to_owned(), op: Op::ProveBackups { job: job.clone(), insist } })
    };
    Ok(unproven.into_iter().enumerate().map(trial).collect())
}

/// Whoever repairs a member need not have the bucket's keys, while another member does.
fn keys(draft: &mut Draft<'_>, state: &ClusterState, s3: &S3, job: &ScheduledJob) -> Result<S3Keys, Diagnostic> {
    s3.keys.clone().or_else(|problem| {
        let held = state.members.iter().find_map(|member| {
            let variables = env_file::parse(draft.hosts.get(&member.host.name)?.text(&job.credentials_file())?);
            let [id, secret] = KEY_VARIABLES.map(|name| variables.get(name).map(Secret::new));
            Some(S3Keys { id: id?, secret: secret? })
        });
        let message = format!("the members of {} keep the S3 keys that they have", state.kind.name);
        held.inspect(|_| draft.note(Diagnostic::new(message).details(&problem.details))).ok_or(problem)
    })
}

/// Only the script of a job that encrypts holds this ending of a backup's name.
fn encrypts(script: &str) -> bool {
    script.contains("_scheduled.db.age")
}

fn is_proven(facts: &HostFacts, job: &ScheduledJob) -> bool {
    let texts: String = job.proven_files().iter().filter_map(|path| facts.text(path)).collect();
    facts.text(&job.proof_file()).is_some_and(|proof| proof.starts_with(&sha256(texts)))
}

fn lack(draft: &Draft<'_>, state: &ClusterState, member: &MemberState) -> Result<Option<Diagnostic>, Refusal> {
    let facts = draft.host(&member.host.name)?;
    let mut missing = state.spec.backup_programs();
    missing.retain(|program| !facts.tools.contains(*program) && !draft.given.facts.assumed);
    if missing.is_empty() {
        return Ok(timers::lacks_etcdctl(member, facts, Purpose::Backup));
    }
    let why = format!("{} {} not installed", missing.join(" and "), if missing.len() == 1 { "is" } else { "are" });
    let problem = timers::no_timer(member, Purpose::Backup, &why);
    Ok(Some(problem.hint(format!("{} there, and then `etcdform apply`", facts.install_command(&missing)))))
}

fn rclone_options(s3: &S3, job: &ScheduledJob) -> Vec<(&'static str, String)> {
    // For AWS, rclone overrules a wish for paths.
    let usual = if s3.endpoint.is_some() || s3.path_style == Some(true) { "Other" } else { "AWS" };
    let options = [
        ("RCLONE_S3_PROVIDER", Some(s3.provider.as_deref().unwrap_or(usual).to_owned())),
        ("RCLONE_S3_REGION", Some(s3.region.as_deref().unwrap_or("us-east-1").to_owned())),
        ("RCLONE_S3_ENDPOINT", s3.endpoint.clone()),
        ("RCLONE_S3_FORCE_PATH_STYLE", s3.path_style.map(|style| style.to_string())),
        ("RCLONE_CA_CERT", s3.ca.as_ref().map(|_| job.s3_ca_file())),
        ("RCLONE_S3_SERVER_SIDE_ENCRYPTION", s3.server_side_encryption.clone()),
        ("RCLONE_S3_SSE_KMS_KEY_ID", s3.kms_key_id.clone()),
    ];
    options.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

fn render(
    draft: &Draft<'_>,
    state: &ClusterState,
    member: &MemberState,
    policy: &BackupPolicy,
    keys: Option<&S3Keys>,
) -> Result<Rendered, Refusal> {
    let (spec, cluster, dir) = (draft.given.spec, member.kind.name, member.host.layout.backup_dir());
    let (job, encryption) = (ScheduledJob::backup(member.kind), snapshot::encryption(state, member));
    let installation = &draft.site.installation.id;
    let series = Series {
        dir: &dir,
        cluster,
        installation,
        occasion: Occasion::Scheduled,
        encryption: encryption.as_ref(),
        now: draft.given.facts.now,
    };
    let ca = member.host.layout.ca();
    let remote = policy.s3.as_ref().map(|s3| format!(":s3:{}/{}", s3.bucket, s3_folder(s3, &spec.site, cluster)));
    let mut own = vec![
        ("schedule", policy.schedule.clone()),
        ("dir", dir.clone()),
        ("partial", series.partial()),
        ("stem", series.stem()),
        ("ending", series.ending()),
        ("site", spec.site.clone()),
        ("host", member.host.name.clone()),
        ("clock_slack", CLOCK_SLACK_SECONDS.to_string()),
        ("recipients", state.spec.age_recipients.join("\n")),
        ("ca", ca.certificate),
        ("ca_key", ca.key),
        ("files", state.spec.backup_files.join("\n")),
        ("drill_schedule", policy.drill.clone().unwrap_or_default()),
        ("drill_unit", drill::unit(member.kind)),
        ("drill_run", drill::run_dir(member.kind)),
        ("drills", record_path(member.kind)),
        ("keep", policy.max_backups.map(|newest| newest.to_string()).unwrap_or_default()),
        ("hourly", policy.keep.hourly.to_string()),
        ("daily", policy.keep.daily.to_string()),
        ("weekly", policy.keep.weekly.to_string()),
        ("monthly", policy.keep.monthly.to_string()),
        ("remote", remote.unwrap_or_default()),
    ];
    own.extend(policy.s3.iter().flat_map(|s3| rclone_options(s3, &job)));
    let mut secrets: Vec<(&str, &str)> = Vec::new();
    if let Some(S3Keys { id, secret }) = keys {
        secrets.extend(KEY_VARIABLES.into_iter().zip([id.expose(), secret.expose()]));
    }
    if keys.is_some() || policy.on_success.is_some() || policy.on_failure.is_some() {
        secrets.extend(spec.proxy.http.as_ref().map(|url| ("http_proxy", url.expose())));
        secrets.extend(spec.proxy.https.as_ref().map(|url| ("https_proxy", url.expose())));
        secrets.extend(spec.proxy.bypass.as_deref().map(|hosts| ("no_proxy", hosts)));
    }
    Rendered::new(draft, member, &job, &policy.schedule, own, &secrets)
}

/// Keeps what a host's job says of its backups in step with the members in the host's record.
pub(super) fn note_origin(files: &mut Files<'_>, site: &str, host: &str, kind: &Kind) {
    let job = ScheduledJob::backup(kind);
    if !files.facts.has(&job.script_file()) {
        return;
    }
    let recorded = files.facts.record.iter().filter_map(|record| record.clusters.get(kind.name));
    let members = recorded.flat_map(|cluster| &cluster.members).map(|(host, own)| (host.clone(), own.peer_url.clone()));
    let revoked = files.facts.record.as_ref().map(|record| record.revoked.clone()).unwrap_or_default();
    let origin = BackupOrigin { site: site.to_owned(), host: host.to_owned(), members: members.collect(), revoked };
    files.file(&job.origin_file(), Content::Text(origin.json() + "\n"), Permissions::root(0o600));
}

fn complete(files: &mut Files<'_>, policy: &BackupPolicy, job: &ScheduledJob) {
    let ca = policy.s3.as_ref().and_then(|s3| s3.ca.clone()).map(Content::Text);
    let hooks = [&policy.on_success, &policy.on_failure].map(|hook| hook.clone().map(Content::Private));
    let hooks = job.hook_files().into_iter().zip(hooks).map(|(path, content)| (path, content, 0o600));
    let mut is_same = true;
    for (path, content, mode) in hooks.chain([(job.s3_ca_file(), ca, 0o644)]) {
        is_same &= files.facts.text(&path) == content.as_ref().map(Content::expose);
        match content {
            Some(content) => files.file(&path, content, Permissions::root(mode)),
            None => files.delete(&path, "the policy no longer names it"),
        }
    }
    // Or going back to the earlier policy would leave this one's failure as the last result.
    if !is_same || !is_proven(files.facts, job) {
        files.delete(&job.proof_file(), "the job has changed");
    }
}
