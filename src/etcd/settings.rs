//! A member's settings as etcd reads them: from a config file alone, or else from flags over the environment.
//!
//! Whatever its source, a setting goes by the name of its variable.

use serde_json::Value;

use crate::env_file::Environment;

pub const CONFIG_FILE: &str = "ETCD_CONFIG_FILE";
pub const FORCE_NEW_CLUSTER: &str = "ETCD_FORCE_NEW_CLUSTER";
pub const QUOTA: &str = "ETCD_QUOTA_BACKEND_BYTES";
pub const DATA_DIR: &str = "ETCD_DATA_DIR";
pub const WAL_DIR: &str = "ETCD_WAL_DIR";
pub const LISTEN_CLIENT_URLS: &str = "ETCD_LISTEN_CLIENT_URLS";
/// With these, the other client listeners serve gRPC alone.
pub const LISTEN_CLIENT_HTTP_URLS: &str = "ETCD_LISTEN_CLIENT_HTTP_URLS";
pub const ADVERTISE_CLIENT_URLS: &str = "ETCD_ADVERTISE_CLIENT_URLS";
pub const LISTEN_PEER_URLS: &str = "ETCD_LISTEN_PEER_URLS";
pub const ADVERTISE_PEER_URLS: &str = "ETCD_INITIAL_ADVERTISE_PEER_URLS";
pub const CLIENT_CRL_FILE: &str = "ETCD_CLIENT_CRL_FILE";
pub const PEER_CRL_FILE: &str = "ETCD_PEER_CRL_FILE";
pub const PEER_ALLOWED_CN: &str = "ETCD_PEER_CERT_ALLOWED_CN";
pub const PEER_ALLOWED_HOSTNAME: &str = "ETCD_PEER_CERT_ALLOWED_HOSTNAME";
/// etcd sends its peer traffic through these.
pub const PROXIES: [&str; 6] = ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "all_proxy", "http_proxy", "https_proxy"];

/// `None` for a variable that etcd has no flag for.
pub fn flag(variable: &str) -> Option<String> {
    let bare = variable.strip_prefix("ETCD_").filter(|bare| *bare != "UNSUPPORTED_ARCH")?;
    Some(bare.to_ascii_lowercase().replace('_', "-"))
}

pub fn variable(flag: &str) -> String {
    format!("ETCD_{}", flag.to_ascii_uppercase().replace('-', "_"))
}

/// The flags of a command line that starts etcd, possibly through a wrapper such as `nice`.
pub fn from_command(words: &[String]) -> Environment {
    let is_etcd = |word: &String| word.rsplit('/').next() == Some("etcd");
    let program = words.iter().position(is_etcd).unwrap_or(0);
    let mut words = words.iter().skip(program + 1).peekable();
    let mut settings = Environment::new();
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix('-').map(|flag| flag.trim_start_matches('-')) else { continue };
        // etcd takes nothing but flags, so a word that is none is the value of the one before it.
        let is_value = |next: &&String| !next.starts_with('-') || next.parse::<i64>().is_ok();
        let (name, value) =
            flag.split_once('=').unwrap_or_else(|| (flag, words.next_if(is_value).map_or("true", |v| v)));
        settings.insert(variable(name), value.to_owned());
    }
    settings
}

/// `None` if it is not YAML.
pub fn from_config_file(text: &str) -> Option<Environment> {
    let Value::Object(file) = serde_saphyr::from_str(text).ok()? else { return None };
    let mut settings = Environment::new();
    for (key, value) in &file {
        let prefix = if key == "peer-transport-security" { "peer-" } else { "" };
        let inner = value.as_object().into_iter().flatten().map(|(key, value)| (format!("{prefix}{key}"), value));
        settings.extend(inner.chain([(key.clone(), value)]).filter_map(|(key, value)| as_flag(&key, value)));
    }
    Some(settings)
}

/// With a config file, etcd ignores its other flags and variables.
pub fn take_config_file(settings: &mut Environment, from_file: Environment) {
    settings.retain(|name, _| !name.starts_with("ETCD_") || name == CONFIG_FILE);
    settings.extend(from_file);
}

/// Whether a setting names a file or a folder of the member's.
pub fn is_path(name: &str) -> bool {
    name.starts_with("ETCD_") && name.ends_with("_FILE") && name != CONFIG_FILE || [DATA_DIR, WAL_DIR].contains(&name)
}

/// A config file names a few settings otherwise, and counts time in nanoseconds.
fn as_flag(key: &str, value: &Value) -> Option<(String, String)> {
    const IN_OWN_UNITS: [&str; 4] = ["heartbeat-interval", "election-timeout", "auth-token-ttl", "proxy-"];
    let flag = match key {
        "peer-allowed-cn" => "peer-cert-allowed-cn",
        "peer-allowed-hostname" => "peer-cert-allowed-hostname",
        "allowed-hostname" => "client-cert-allowed-hostname",
        other => other,
    };
    let is_duration = ["-time", "-timeout", "-interval", "-duration"].iter().any(|end| key.ends_with(end))
        && !IN_OWN_UNITS.iter().any(|start| key.starts_with(start));
    Some((variable(flag), scalar(value)? + if is_duration && value.is_number() { "ns" } else { "" }))
}

/// Fills in where a member listens and what it is called, as etcd does when it is not told.
pub fn add_default_identity(settings: &mut Environment) {
    let defaults = [
        ("ETCD_NAME", "default"),
        (LISTEN_CLIENT_URLS, "http://localhost:2379"),
        (ADVERTISE_CLIENT_URLS, "http://localhost:2379"),
        (LISTEN_PEER_URLS, "http://localhost:2380"),
        (ADVERTISE_PEER_URLS, "http://localhost:2380"),
    ];
    // etcd ignores an empty variable.
    settings.retain(|name, value| !name.starts_with("ETCD_") || !value.is_empty());
    for (name, value) in defaults {
        settings.entry(name.to_owned()).or_insert_with(|| value.to_owned());
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::Null | Value::Object(_) => None,
        Value::String(text) => Some(text.clone()),
        Value::Array(items) => Some(items.iter().filter_map(scalar).collect::<Vec<_>>().join(",")),
        other => Some(other.to_string()),
    }
}

/// The size at which a member refuses writes.
pub fn quota(settings: &Environment) -> u64 {
    const DEFAULT: u64 = 2 << 30;
    match settings.get(QUOTA).and_then(|quota| quota.parse::<i64>().ok()) {
        None | Some(0) => DEFAULT,
        // A negative quota is none.
        Some(quota) => u64::try_from(quota).unwrap_or(i64::MAX.unsigned_abs()),
    }
}

/// Whether the member drops old history by itself.
pub fn compacts(settings: &Environment) -> bool {
    let retention = settings.get("ETCD_AUTO_COMPACTION_RETENTION");
    retention.is_some_and(|retention| retention.contains(|digit| ('1'..='9').contains(&digit)))
}

pub fn listen_client_urls(settings: &Environment) -> &str {
    settings.get("ETCD_LISTEN_CLIENT_URLS").map_or("http://localhost:2379", String::as_str)
}

/// As Go reads a boolean.
pub fn is_true(value: &str) -> bool {
    ["1", "t", "T", "true", "True", "TRUE"].contains(&value)
}

/// Begins the name of a variable that holds the usual value of a setting which was changed for one start.
const USUAL: &str = "ETCDFORM_USUAL_";

/// If the initial corruption check is on: the setting that says so, and the variables that turn it off for one start.
pub fn without_initial_check(settings: &Environment) -> Option<(&'static str, Environment)> {
    ["ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK", "ETCD_FEATURE_GATES"].into_iter().find_map(|name| {
        let usual = settings.get(name)?;
        let turn_off = |part: &str| match part.split_once('=') {
            None if is_true(part) => "false".to_owned(),
            Some((gate @ "InitialCorruptCheck", value)) if is_true(value) => format!("{gate}=false"),
            _ => part.to_owned(),
        };
        let off = usual.split(',').map(turn_off).collect::<Vec<_>>().join(",");
        (off != *usual).then(|| (name, [(name.to_owned(), off), (format!("{USUAL}{name}"), usual.clone())].into()))
    })
}

/// Takes back what was changed for one start. That no longer acts once the member runs, so it calls for no restart.
pub fn put_usual_back(settings: &mut Environment) {
    let noted: Environment = settings.extract_if(.., |name, _| name.starts_with(USUAL)).collect();
    settings.extend(noted.into_iter().map(|(name, value)| (name.replacen(USUAL, "", 1), value)));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(settings: Environment) -> Vec<String> {
        settings.iter().map(|(name, value)| format!("{name}={value}")).collect()
    }

    #[test]
    fn flags_are_read_in_every_form_that_go_accepts() {
        let words = "nice -n 5 /opt/etcd -name a --force-new-cluster --quota-backend-bytes -1 --data-dir=/d=e";
        let settings = from_command(&words.split(' ').map(str::to_owned).collect::<Vec<_>>());
        assert_eq!(quota(&settings), i64::MAX.unsigned_abs());
        assert_eq!(
            lines(settings),
            ["ETCD_DATA_DIR=/d=e", "ETCD_FORCE_NEW_CLUSTER=true", "ETCD_NAME=a", "ETCD_QUOTA_BACKEND_BYTES=-1"]
        );
    }

    #[test]
    fn the_initial_check_is_turned_off_alone_and_counts_as_on_afterwards() {
        for (name, on, off) in [
            ("ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK", "True", "false"),
            ("ETCD_FEATURE_GATES", "A=true,InitialCorruptCheck=true", "A=true,InitialCorruptCheck=false"),
        ] {
            let usual = Environment::from([(name.to_owned(), on.to_owned())]);
            let (_, mut running) = without_initial_check(&usual).unwrap();
            assert_eq!((running[name].as_str(), without_initial_check(&running)), (off, None));
            put_usual_back(&mut running);
            assert_eq!(running, usual);
        }
    }

    #[test]
    fn a_config_file_gives_the_same_names_as_flags() {
        let file = "name: a\nwal-dir:\ncipher-suites: [x, z]\nquota-backend-bytes: 9\n\
                    client-transport-security: {cert-file: c}\npeer-transport-security: {cert-file: p}\n";
        assert_eq!(
            lines(from_config_file(file).unwrap()),
            [
                "ETCD_CERT_FILE=c",
                "ETCD_CIPHER_SUITES=x,z",
                "ETCD_NAME=a",
                "ETCD_PEER_CERT_FILE=p",
                "ETCD_QUOTA_BACKEND_BYTES=9"
            ]
        );
        crate::fuzz::text(&[file], |text| from_config_file(text).is_some());
    }
}
