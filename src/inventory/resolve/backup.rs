//! `etcd_backup_policy` and `etcd_defrag_policy`.

use super::reader::Field;
use super::s3;
use super::values::{self, Parsed};
use crate::pki::recipient;
use crate::secret::Secret;
use crate::spec::{BackupPolicy, DefragPolicy, Keep};

/// Encryption holds for every snapshot, so it needs no schedule.
#[derive(Default, PartialEq)]
pub struct Backups {
    pub policy: Option<BackupPolicy>,
    pub age_recipients: Option<Vec<String>>,
    pub files: Vec<String>,
}

pub fn read(policy: &Field) -> Option<Backups> {
    let [schedule, max_backups, keep, s3, encrypt, files, drill, on_success, on_failure] = policy.record_of([
        "schedule",
        "max_backups",
        "keep",
        "s3",
        "encrypt",
        "files",
        "drill",
        "on_success",
        "on_failure",
    ]);
    let age_recipients = encrypt.as_ref().map(recipients);
    let files = files.map(|files| saved_files(&files, encrypt.as_ref())).unwrap_or_default();
    let of_the_job = [&schedule, &max_backups, &keep, &s3, &drill, &on_success, &on_failure];
    if is_off(policy) || encrypt.is_some() && of_the_job.iter().all(|field| field.is_none()) {
        return Some(Backups { policy: None, age_recipients, files });
    }
    let schedule = required(policy, "schedule", schedule).and_then(|field| field.parse(values::calendar));
    let keep = keep.as_ref().map(periods).unwrap_or_default();
    let limit = |text: &str| values::count(text).map_err(|_| "write how many to keep, or 0 to keep all".to_owned());
    let max_backups = max_backups.and_then(|field| field.parse(limit));
    // With `keep` alone, keeping all would make it meaningless.
    let max_backups = max_backups.or((keep != Keep::default()).then_some(1)).filter(|count| *count > 0);
    let s3 = s3.filter(|s3| !is_off(s3)).as_ref().and_then(s3::read);
    let drill = drill.and_then(|field| field.parse(values::calendar));
    let [on_success, on_failure] = [on_success, on_failure].map(|field| field?.parse(values::script).map(Secret::new));
    let policy = BackupPolicy { schedule: schedule?, max_backups, keep, s3, drill, on_success, on_failure };
    Some(Backups { policy: Some(policy), age_recipients, files })
}

fn saved_files(files: &Field, encrypt: Option<&Field>) -> Vec<String> {
    let paths = files.list(values::path);
    if !paths.is_empty() && encrypt.is_none_or(is_off) {
        let error = files.node.origin.error(format!("`{}` needs `encrypt`, since such files hold keys", files.name));
        files.scope.error(error.hint("add `encrypt: {age_recipients: [age1...]}` to this policy"));
    }
    paths
}

pub fn defrag(policy: &Field) -> Option<DefragPolicy> {
    const USUAL_THRESHOLD: u8 = 50;
    if is_off(policy) {
        return None;
    }
    let [schedule, threshold] = policy.record_of(["schedule", "threshold"]);
    let percent = |text: &str| values::number(0..=100)(text.trim_end_matches(['%', ' ']));
    let threshold = threshold.and_then(|field| field.parse(percent)).unwrap_or(USUAL_THRESHOLD);
    Some(DefragPolicy { schedule: required(policy, "schedule", schedule)?.parse(values::calendar)?, threshold })
}

fn is_off(field: &Field) -> bool {
    field.node.as_map().is_some_and(|map| map.is_empty())
}

pub(super) fn required<'a>(parent: &Field, key: &str, field: Option<Field<'a>>) -> Option<Field<'a>> {
    if field.is_none() && parent.node.as_map().is_some() {
        let error = parent.node.origin.error(format!("`{}` needs `{key}`", parent.name));
        parent.scope.error(error.hint(format!("add `{key}:` under it, with a value that is not empty")));
    }
    field
}

fn periods(keep: &Field) -> Keep {
    let counts = keep.record_of(["hourly", "daily", "weekly", "monthly"]);
    let [hourly, daily, weekly, monthly] =
        counts.map(|field| field.and_then(|field| field.parse(values::count)).unwrap_or(0));
    Keep { hourly, daily, weekly, monthly }
}

/// An empty list is an error, or a variable that is not set would quietly turn encryption off.
fn recipients(encrypt: &Field) -> Vec<String> {
    if is_off(encrypt) {
        return Vec::new();
    }
    let [listed] = encrypt.record_of(["age_recipients"]);
    let Some(listed) = required(encrypt, "age_recipients", listed) else { return Vec::new() };
    let text = listed.node.to_json().to_string().to_ascii_uppercase();
    // The usual error would repeat the value.
    if text.contains("AGE-SECRET-KEY-") || text.contains("PRIVATE KEY") {
        let error =
            listed.node.origin.error(format!("`{}` holds a private key, which must reach no host", listed.name));
        listed.scope.error(error.hint("write its public key, which `age-keygen -y FILE` prints"));
        return Vec::new();
    }
    let keys: Vec<String> = listed.list(public_keys).concat();
    if keys.is_empty() && !listed.scope.run.has_errors() {
        let error = listed.node.origin.error(format!("`{}` is empty", listed.name));
        listed.scope.error(error.hint("list at least one public key, or take `encrypt` out"));
    }
    keys
}

/// An item may be a whole file of recipients, with comments.
fn public_keys(text: &str) -> Parsed<Vec<String>> {
    let key = |line: &str| {
        let words = if line.starts_with("ssh-") { 2 } else { usize::MAX };
        let key = line.split_whitespace().take(words).collect::<Vec<_>>().join(" ");
        let hint = "check it for a typo; a public key begins with age1, ssh-ed25519 or ssh-rsa, and those of plugins will not do";
        recipient(&key).map(|_| key).ok_or_else(|| hint.to_owned())
    };
    text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')).map(key).collect()
}
