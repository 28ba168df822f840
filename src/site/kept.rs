//! The settings that an adopted member keeps for as long as the inventory does not name them.
//!
//! They go by their names in `version_flags::neutral`, which no upgrade changes.

use std::collections::BTreeMap;

use crate::env_file::Environment;
use crate::etcd::{settings, version_flags};
use crate::spec::Settings;
use crate::version::Version;

/// In the env file of an adopted member, it lists the settings that are kept, and so are not the inventory's.
pub const MARKER: &str = "ETCDFORM_KEPT";
const SNAPSHOT_COUNT: &str = "ETCD_SNAPSHOT_COUNT";
const METRICS_LISTENERS: &str = "ETCD_LISTEN_METRICS_URLS";

/// Each of etcd's settings that has a variable of its own: its name, that variable, and etcd's default.
const KNOWN: [(&str, &str, &str); 16] = [
    ("ETCD_HEARTBEAT_INTERVAL", "heartbeat_interval", "100"),
    ("ETCD_ELECTION_TIMEOUT", "election_timeout", "1000"),
    (SNAPSHOT_COUNT, "snapshot_count", ""),
    (settings::QUOTA, "quota_backend_bytes", "2147483648"),
    ("ETCD_MAX_REQUEST_BYTES", "max_request_bytes", "1572864"),
    ("ETCD_AUTO_COMPACTION_RETENTION", "compaction_retention", "0"),
    ("ETCD_MAX_SNAPSHOTS", "max_snapshots", "5"),
    ("ETCD_MAX_WALS", "max_wals", "5"),
    ("ETCD_LOG_LEVEL", "log_level", "info"),
    ("ETCD_METRICS", "metrics", "basic"),
    (METRICS_LISTENERS, "listen_metrics_urls", ""),
    ("ETCD_CIPHER_SUITES", "tls_cipher_suites", ""),
    ("ETCD_CLIENT_CERT_AUTH", "secure_client", "false"),
    ("ETCD_PEER_CLIENT_CERT_AUTH", "peer_client_auth", "false"),
    ("ETCD_INITIAL_CORRUPT_CHECK", "experimental_initial_corrupt_check", "false"),
    ("ETCD_WATCH_PROGRESS_NOTIFY_INTERVAL", "experimental_watch_progress_notify_interval", "10m"),
];

fn is_tls_file(name: &str) -> bool {
    let bare = name.strip_prefix("ETCD_PEER_").or(name.strip_prefix("ETCD_"));
    bare.is_some_and(|bare| ["CERT_FILE", "KEY_FILE", "TRUSTED_CA_FILE"].contains(&bare))
}

pub(super) fn tls_files(settings: &Environment) -> Environment {
    let files = settings.iter().filter(|(name, path)| is_tls_file(name) && !path.is_empty());
    files.map(|(name, path)| (name.clone(), path.clone())).collect()
}

/// Whether it tunes a member, and does not say which member that is or how it first starts.
fn is_tuning(name: &str) -> bool {
    const STARTS: [&str; 4] = ["ETCD_INITIAL_CLUSTER", "ETCD_DISCOVERY", "ETCD_PROXY", "ETCD_UNSUPPORTED_ARCH"];
    const OTHERS: [&str; 9] = [
        "ETCD_NAME",
        settings::DATA_DIR,
        settings::WAL_DIR,
        settings::LISTEN_CLIENT_URLS,
        settings::ADVERTISE_CLIENT_URLS,
        settings::LISTEN_PEER_URLS,
        settings::ADVERTISE_PEER_URLS,
        settings::CONFIG_FILE,
        settings::FORCE_NEW_CLUSTER,
    ];
    let is_for_go = ["GOMAXPROCS", "GOGC", "GOMEMLIMIT", "GODEBUG"].contains(&name);
    (is_for_go || name.starts_with("ETCD_") && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
        && !is_tls_file(name)
        && !OTHERS.contains(&name)
        && !STARTS.iter().any(|start| name.starts_with(start))
}

/// All that a member might keep. `inherited` is what systemd gives to any unit.
pub(super) fn of(running: &Environment, inherited: &Environment) -> Environment {
    let mut all = version_flags::neutral(running);
    if let Some(listed) = running.get(MARKER) {
        all.retain(|name, _| listed.split(' ').any(|kept| kept == name));
        return all;
    }
    all.retain(|name, value| is_tuning(name) && !value.is_empty() && inherited.get(name) != Some(value));
    all.retain(|name, value| name != settings::QUOTA || value != "0");
    for (name, _, default) in KNOWN.iter().filter(|(name, _, default)| !default.is_empty() || *name == SNAPSHOT_COUNT) {
        all.entry((*name).to_owned()).or_insert_with(|| (*default).to_owned());
    }
    // Where there is no TLS, these have no effect, and must not weaken a later move to it.
    for stem in ["ETCD_", "ETCD_PEER_"] {
        let has_files = running.get(&format!("{stem}CERT_FILE")).is_some_and(|path| !path.is_empty());
        all.retain(|name, _| has_files || *name != format!("{stem}CLIENT_CERT_AUTH"));
    }
    all
}

/// For a later member: the value that most have, of each setting that does not name a host's own address or file.
pub(super) fn usual(members: impl Iterator<Item = Environment>) -> Environment {
    let mut counts: BTreeMap<(String, String), usize> = BTreeMap::new();
    members.flatten().for_each(|setting| *counts.entry(setting).or_default() += 1);
    let is_anywhere = |urls: &str| crate::etcd::Url::list(urls).iter().all(|url| url.on_loopback().is_some());
    // Without the list of revoked certificates it would accept them. Without the file it accepts none.
    let is_own_file = |name: &str| name.ends_with("_FILE") && !name.ends_with("_CRL_FILE");
    counts.retain(|(name, value), _| !is_own_file(name) && (!name.ends_with("_URLS") || is_anywhere(value)));
    let mut ranked: Vec<_> = counts.into_iter().collect();
    ranked.sort_by_key(|(_, count)| *count);
    ranked.into_iter().map(|(setting, _)| setting).collect()
}

/// Lays the kept settings under the `named` ones, and leaves in `kept` only those that then make a difference.
pub fn apply(kept: &mut Environment, named: &Environment, version: Version, settings: &mut Settings) {
    let named = version_flags::neutral(named);
    if let Some(count) = kept.get_mut(SNAPSHOT_COUNT).filter(|count| count.is_empty()) {
        *count = if version < Version::v3(6, 0) { "100000" } else { "10000" }.to_owned();
    }
    kept.retain(|name, value| {
        let before = settings.clone();
        if !named.contains_key(name) && set(settings, name, value).is_none() {
            settings.extra.insert(name.clone(), value.clone());
        }
        *settings != before
    });
    settings.extra.insert(MARKER.to_owned(), Vec::from_iter(kept.keys().map(String::as_str)).join(" "));
}

/// `None` unless the setting has a field of its own, which can hold the value.
fn set(settings: &mut Settings, name: &str, value: &str) -> Option<()> {
    let list = || value.split(',').map(str::to_owned).collect();
    match name.strip_prefix("ETCD_")? {
        "HEARTBEAT_INTERVAL" => settings.heartbeat_interval_ms = value.parse().ok()?,
        "ELECTION_TIMEOUT" => settings.election_timeout_ms = value.parse().ok()?,
        "SNAPSHOT_COUNT" => settings.snapshot_count = value.parse().ok()?,
        "QUOTA_BACKEND_BYTES" => settings.quota_backend_bytes = value.parse().ok()?,
        "MAX_REQUEST_BYTES" => settings.max_request_bytes = value.parse().ok()?,
        "AUTO_COMPACTION_RETENTION" => value.clone_into(&mut settings.compaction_retention),
        "MAX_SNAPSHOTS" => settings.max_snapshots = value.parse().ok()?,
        "MAX_WALS" => settings.max_wals = value.parse().ok()?,
        "LOG_LEVEL" => value.clone_into(&mut settings.log_level),
        "METRICS" => value.clone_into(&mut settings.metrics),
        "LISTEN_METRICS_URLS" => settings.listen_metrics_urls = list(),
        "CIPHER_SUITES" => settings.tls_cipher_suites = list(),
        "CLIENT_CERT_AUTH" => settings.secure_client = settings::is_true(value),
        "PEER_CLIENT_CERT_AUTH" => settings.peer_client_auth = settings::is_true(value),
        "INITIAL_CORRUPT_CHECK" => settings.initial_corrupt_check = settings::is_true(value),
        "WATCH_PROGRESS_NOTIFY_INTERVAL" => value.clone_into(&mut settings.watch_progress_notify_interval),
        _ => return None,
    }
    Some(())
}

/// A host's text, which the inventory must not read as a template.
pub fn as_yaml(value: &str) -> String {
    if value.parse::<u64>().is_ok_and(|number| number.to_string() == value) || ["true", "false"].contains(&value) {
        return value.to_owned();
    }
    format!("{}{}", if value.contains('{') { "!unsafe " } else { "" }, serde_json::json!(value))
}

/// The inventory's lines that would name these settings. `show` may hide a value.
pub fn as_variables(kept: &Environment, prefix: &str, show: impl Fn(&str, &str) -> String) -> Vec<String> {
    let (mut lines, mut extra) = (Vec::new(), Vec::new());
    for (name, value) in kept {
        let value = as_yaml(&show(name, value));
        match KNOWN.iter().find(|(known, ..)| known == name) {
            Some((_, variable, _)) => lines.push(format!("{prefix}{variable}: {value}")),
            // The inventory may not set these.
            None if name.ends_with("_FILE") || name.ends_with("AUTO_TLS") => {}
            None => extra.push(format!("{name}: {value}")),
        }
    }
    lines.extend((!extra.is_empty()).then(|| format!("{prefix}extra_vars: {{{}}}", extra.join(", "))));
    lines
}

/// Whether etcd has this value when it is given none.
pub fn is_default(name: &str, value: &str) -> bool {
    let neutral = version_flags::neutral(&[(name.to_owned(), value.to_owned())].into());
    neutral.iter().all(|(name, value)| match name.as_str() {
        SNAPSHOT_COUNT => ["10000", "100000"].contains(&value.as_str()),
        _ => KNOWN.iter().any(|(known, _, default)| known == name && default == value),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn environment(text: &str) -> Environment {
        crate::env_file::parse(&text.replace(' ', "\n"))
    }

    #[test]
    fn what_runs_is_kept_under_what_is_named_and_outlasts_an_upgrade() {
        let running = environment(
            "ETCD_NAME=a ETCD_FORCE_NEW_CLUSTER=true ETCD_QUOTA_BACKEND_BYTES=9 ETCD_LOG_LEVEL=warn PATH=/bin GOGC=50 \
             ETCD_EXPERIMENTAL_COMPACTION_BATCH_LIMIT=7 ETCD_EXPERIMENTAL_COMPACT_HASH_CHECK_ENABLED=true",
        );
        let (mut kept, mut settings) = (of(&running, &Environment::new()), Settings::default());
        let named = environment("ETCD_LOG_LEVEL=info ETCD_HEARTBEAT_INTERVAL=250 ETCD_ELECTION_TIMEOUT=5000");
        apply(&mut kept, &named, Version::v3(5, 0), &mut settings);
        assert_eq!(
            as_variables(&kept, "etcd_", |_, value| value.to_owned()),
            [
                "etcd_compaction_retention: 0",
                "etcd_experimental_initial_corrupt_check: false",
                "etcd_quota_backend_bytes: 9",
                "etcd_experimental_watch_progress_notify_interval: \"10m\"",
                "etcd_extra_vars: {ETCD_COMPACTION_BATCH_LIMIT: 7, ETCD_COMPACT_HASH_CHECK_ENABLED: true, GOGC: 50}",
            ]
        );
        assert_eq!((settings.quota_backend_bytes, settings.log_level.as_str()), (9, "info"));
        assert!(settings.secure_client);

        let mut written = version_flags::for_version(Version::v3(6, 0), "a", &settings, &Environment::new());
        written.extend(environment("ETCD_QUOTA_BACKEND_BYTES=9 ETCD_AUTO_COMPACTION_RETENTION=0 ETCD_LOG_LEVEL=info"));
        assert_eq!(of(&written, &Environment::new()), kept);
    }

    #[test]
    fn a_later_member_gets_what_most_have_but_no_address_of_theirs() {
        let members = ["A=1 A_URLS=http://a:1", "A=2 B_URLS=http://0.0.0.0:1", "A=1 A_FILE=/a"].map(environment);
        assert_eq!(usual(members.into_iter()), environment("A=1 B_URLS=http://0.0.0.0:1"));
    }
}
