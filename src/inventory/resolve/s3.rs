//! `s3` in a backup policy.

use super::backup::required;
use super::reader::Field;
use super::values::{self, Parsed};
use crate::diagnostic::Diagnostic;
use crate::inventory::jinja::S3_KEYS;
use crate::inventory::read::text::{decode_text, expand_home};
use crate::pki::{self, Certificate};
use crate::secret::Secret;
use crate::spec::{S3, S3Keys};

const WITH_KMS: &str = "aws:kms";

pub fn read(s3: &Field) -> Option<S3> {
    let [bucket, prefix, endpoint, region, id, secret, provider, path_style, ca_file, encryption, kms_key_id] = s3
        .record_of([
            "bucket",
            "prefix",
            "endpoint",
            "region",
            S3_KEYS[0],
            S3_KEYS[1],
            "provider",
            "path_style",
            "ca_file",
            "server_side_encryption",
            "kms_key_id",
        ]);
    let bucket = required(s3, "bucket", bucket).and_then(|field| field.parse(values::word("._-")));
    // rclone finds the region by itself, so the backups would succeed and only a restore would fail.
    if endpoint.is_none() && region.is_none() {
        let warning = s3.node.origin.error(format!("`{}` has no `region`, so us-east-1 is assumed", s3.name));
        s3.scope.run.warnings.borrow_mut().insert(warning.hint("add it, or a restore cannot read a bucket elsewhere"));
    }
    let endpoint = endpoint.and_then(|field| field.parse(endpoint_url));
    let style = |text: &str| match values::boolean(text)? {
        false if endpoint.as_deref().is_some_and(is_by_address) => {
            Err("a bucket's name cannot go in front of an IP address; give the endpoint by name".to_owned())
        }
        path_style => Ok(path_style),
    };
    let kms_key_id = kms_key_id.and_then(|field| field.parse(values::word(":/_-")));
    let kinds = values::one_of(if kms_key_id.is_some() { &[WITH_KMS] } else { &["aes256", WITH_KMS] });
    let choices = |text: &str| kinds(text).map(|kind| kind.replace("aes", "AES"));
    let (id, secret) = (key(s3, S3_KEYS[0], id), key(s3, S3_KEYS[1], secret));
    let (prefix, region) =
        (prefix.and_then(|field| field.parse(key_prefix)), region.and_then(|field| field.parse(values::word("_-"))));
    Some(S3 {
        prefix: prefix.filter(|prefix| !prefix.is_empty()),
        region,
        provider: provider.and_then(|field| field.parse(provider_name)),
        path_style: path_style.and_then(|field| field.parse(style)),
        ca: ca_file.and_then(|field| field.parse(certificates)),
        server_side_encryption: (encryption.and_then(|field| field.parse(choices)))
            .or(kms_key_id.as_ref().map(|_| WITH_KMS.to_owned())),
        kms_key_id,
        endpoint,
        keys: match (id?, secret?) {
            (Ok(id), Ok(secret)) => Ok(S3Keys { id, secret }),
            (Err(first), Err(second)) if first.details != second.details => Err(first.details(second.details)),
            (Err(problem), _) | (_, Err(problem)) => Err(problem),
        },
        bucket: bucket?,
    })
}

/// A key that comes from a variable which is not set is no mistake in the inventory.
fn key(s3: &Field, name: &str, field: Option<Field>) -> Option<Result<Secret, Diagnostic>> {
    let blank = s3.node.as_map().and_then(|map| map.get(name)).filter(|_| field.is_none());
    let gaps = blank.map(|node| s3.scope.run.evaluator.gaps_at(&node.origin)).unwrap_or_default();
    match blank.filter(|_| !gaps.is_empty()) {
        Some(node) => Some(Err(node
            .origin
            .error(format!("`{}` has no keys", s3.name))
            .details(gaps)
            .hint("set that, and run the command again"))),
        None => required(s3, name, field)?.parse(values::line).map(|text| Ok(Secret::new(text))),
    }
}

/// rclone knows many more, and minds the case of each.
fn provider_name(text: &str) -> Parsed<String> {
    const COMMON: [&str; 9] =
        ["AWS", "Alibaba", "Ceph", "Cloudflare", "DigitalOcean", "GCS", "Minio", "Other", "Wasabi"];
    let known = COMMON.into_iter().find(|name| name.eq_ignore_ascii_case(text));
    values::word("")(known.unwrap_or(text))
        .map_err(|_| format!("write rclone's name for it, such as {}", COMMON.join(", ")))
}

fn certificates(path: &str) -> Parsed<String> {
    let bytes = std::fs::read(expand_home(path)).map_err(|error| format!("name a file on this machine: {error}"))?;
    let certificates = Certificate::parse_all(&decode_text(&bytes).map_err(|error| error.message)?);
    if certificates.is_empty() {
        Err("name a file of certificates in PEM".to_owned())
    } else {
        Ok(pki::bundle(&certificates))
    }
}

fn is_by_address(endpoint: &str) -> bool {
    url::Url::parse(endpoint).is_ok_and(|url| url.domain().is_none())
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
