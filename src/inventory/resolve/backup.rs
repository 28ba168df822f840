//! `etcd_backup_policy`.

use super::reader::Field;
use super::values::{self, Parsed};
use crate::secret::Secret;
use crate::spec::{BackupPolicy, S3};

pub fn read(policy: &Field) -> Option<BackupPolicy> {
    if is_off(policy) {
        return None;
    }
    let [schedule, max_backups, s3] = policy.record_of(["schedule", "max_backups", "s3"]);
    let schedule = required(policy, "schedule", schedule).and_then(|field| field.parse(values::calendar));
    let limit = |text: &str| values::count(text).map_err(|_| "write how many to keep, or 0 to keep all".to_owned());
    let max_backups = max_backups.and_then(|field| field.parse(limit)).filter(|count| *count > 0);
    let s3 = s3.filter(|s3| !is_off(s3)).as_ref().and_then(bucket);
    Some(BackupPolicy { schedule: schedule?, max_backups, s3 })
}

fn is_off(field: &Field) -> bool {
    field.node.as_map().is_some_and(|map| map.is_empty())
}

fn required<'a>(parent: &Field, key: &str, field: Option<Field<'a>>) -> Option<Field<'a>> {
    if field.is_none() && parent.node.as_map().is_some() {
        let error = parent.node.origin.error(format!("`{}` needs `{key}`", parent.name));
        parent.scope.error(error.hint(format!("add `{key}:` under it, with a value that is not empty")));
    }
    field
}

fn bucket(s3: &Field) -> Option<S3> {
    let [bucket, prefix, endpoint, region, key_id, key] =
        s3.record_of(["bucket", "prefix", "endpoint", "region", "access_key_id", "secret_access_key"]);
    let bucket = required(s3, "bucket", bucket).and_then(|field| field.parse(values::word("._-")));
    let prefix = prefix.and_then(|field| field.parse(key_prefix)).filter(|prefix| !prefix.is_empty());
    // rclone finds the region by itself, so the backups would succeed and only a restore would fail.
    if endpoint.is_none() && region.is_none() {
        let warning = s3.node.origin.error(format!("`{}` has no `region`, so us-east-1 is assumed", s3.name));
        s3.scope.run.warnings.borrow_mut().insert(warning.hint("add it, or a restore cannot read a bucket elsewhere"));
    }
    let endpoint = endpoint.and_then(|field| field.parse(endpoint_url));
    let region = region.and_then(|field| field.parse(values::word("_-")));
    let credential = |name, field| required(s3, name, field)?.parse(values::line).map(Secret::new);
    let (key_id, key) = (credential("access_key_id", key_id), credential("secret_access_key", key));
    Some(S3 { bucket: bucket?, prefix, endpoint, region, access_key_id: key_id?, secret_access_key: key? })
}

fn key_prefix(text: &str) -> Parsed<String> {
    let parts: Vec<&str> = text.split('/').filter(|part| !part.is_empty()).collect();
    match parts.iter().all(|part| values::is_word(part, "._-=") && !part.chars().all(|c| c == '.')) {
        true => Ok(parts.join("/")),
        false => Err("write names of letters, digits and `._-=`, with `/` between them".to_owned()),
    }
}

fn endpoint_url(text: &str) -> Parsed<String> {
    let url = values::url(&["https", "http"])(text)?;
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
        return Err("write only the server's URL; keys go in `access_key_id` and `secret_access_key`".to_owned());
    }
    Ok(url.as_str().trim_end_matches('/').to_owned())
}
