//! Settings whose names depend on etcd's version.
//!
//! etcd only warns about a variable that it does not know, so a wrong spelling would be lost in silence.

use std::collections::BTreeMap;

use crate::env_file::Environment;
use crate::spec::Settings;
use crate::version::Version;

const EXPERIMENTAL: &str = "ETCD_EXPERIMENTAL_";
const GATES_VARIABLE: &str = "ETCD_FEATURE_GATES";

/// Experimental switches that became feature gates in 3.6.
const GATES: [(&str, &str); 6] = [
    ("INITIAL_CORRUPT_CHECK", "InitialCorruptCheck"),
    ("COMPACT_HASH_CHECK_ENABLED", "CompactHashCheck"),
    ("ENABLE_LEASE_CHECKPOINT", "LeaseCheckpoint"),
    ("ENABLE_LEASE_CHECKPOINT_PERSIST", "LeaseCheckpointPersist"),
    ("STOP_GRPC_SERVICE_ON_DEFRAG", "StopGRPCServiceOnDefrag"),
    ("TXN_MODE_WRITE_WITH_SHARED_BUFFER", "TxnModeWriteWithSharedBuffer"),
];

/// Experimental settings that lost their prefix in 3.6, each with the first release that has it.
const PROMOTED: [(&str, Version); 17] = [
    ("WATCH_PROGRESS_NOTIFY_INTERVAL", Version::v3(4, 11)),
    ("ENABLE_DISTRIBUTED_TRACING", Version::v3(5, 0)),
    ("DISTRIBUTED_TRACING_ADDRESS", Version::v3(5, 0)),
    ("DISTRIBUTED_TRACING_SERVICE_NAME", Version::v3(5, 0)),
    ("DISTRIBUTED_TRACING_INSTANCE_ID", Version::v3(5, 0)),
    ("DISTRIBUTED_TRACING_SAMPLING_RATE", Version::v3(5, 11)),
    ("BOOTSTRAP_DEFRAG_THRESHOLD_MEGABYTES", Version::v3(5, 0)),
    ("COMPACTION_BATCH_LIMIT", Version::v3(4, 0)),
    ("COMPACTION_SLEEP_INTERVAL", Version::v3(5, 0)),
    ("COMPACT_HASH_CHECK_TIME", Version::v3(5, 0)),
    ("CORRUPT_CHECK_TIME", Version::v3(4, 0)),
    ("DOWNGRADE_CHECK_TIME", Version::v3(5, 0)),
    ("MEMORY_MLOCK", Version::v3(5, 0)),
    ("PEER_SKIP_CLIENT_SAN_VERIFICATION", Version::v3(4, 0)),
    ("SNAPSHOT_CATCHUP_ENTRIES", Version::v3(5, 0)),
    ("WARNING_APPLY_DURATION", Version::v3(4, 0)),
    ("WARNING_UNARY_REQUEST_DURATION", Version::v3(6, 0)),
];

/// 3.4's one setting that lost its prefix already in 3.5.
const FREELIST_TYPE: &str = "BACKEND_BBOLT_FREELIST_TYPE";

/// Settings that went with the v2 API in 3.6.
const REMOVED: [&str; 3] = ["ETCD_ENABLE_V2", "ETCD_EXPERIMENTAL_ENABLE_V2V3", "ETCD_PROXY"];

/// The inventory's version-dependent settings and its extra ones, as `version` reads them.
pub fn for_version(version: Version, name: &str, settings: &Settings, carried: &Environment) -> Environment {
    let given = carried.iter().chain(&settings.extra).map(|(variable, value)| (variable.clone(), value.clone()));
    respell(version, own(version, name, settings).into_iter().chain(given))
}

/// Settings of any version, as `version` reads them. A later one overrides an earlier one, however either is spelled.
pub fn respell(version: Version, settings: impl IntoIterator<Item = (String, String)>) -> Environment {
    let modern = version >= Version::v3(6, 0);
    let mut spelled = Environment::new();
    let mut gates: BTreeMap<String, String> = BTreeMap::new();
    for (variable, value) in settings {
        let bare = variable.strip_prefix(EXPERIMENTAL).or(variable.strip_prefix("ETCD_")).unwrap_or_default();
        if variable == GATES_VARIABLE {
            let listed = value.split(',').filter_map(|gate| gate.split_once('='));
            gates.extend(listed.map(|(gate, value)| (gate.trim().to_owned(), value.trim().to_owned())));
        } else if let Some((_, gate)) = GATES.iter().find(|(switch, _)| *switch == bare) {
            gates.insert((*gate).to_owned(), value);
        } else if let Some((_, since)) = PROMOTED.iter().find(|(setting, _)| *setting == bare) {
            let prefix = if modern { "ETCD_" } else { EXPERIMENTAL };
            spelled.extend((version >= *since).then(|| (format!("{prefix}{bare}"), value)));
        } else if bare == FREELIST_TYPE {
            let prefix = if version >= Version::v3(5, 0) { "ETCD_" } else { EXPERIMENTAL };
            spelled.insert(format!("{prefix}{bare}"), value);
        } else if !(modern && REMOVED.contains(&variable.as_str())) {
            spelled.insert(variable, value);
        }
    }
    gates.retain(|_, value| !value.is_empty());
    if !modern {
        spelled.extend(
            GATES.iter().filter_map(|(switch, gate)| Some((format!("{EXPERIMENTAL}{switch}"), gates.remove(*gate)?))),
        );
    } else if !gates.is_empty() {
        let listed: Vec<String> = gates.iter().map(|(gate, value)| format!("{gate}={value}")).collect();
        spelled.insert(GATES_VARIABLE.to_owned(), listed.join(","));
    }
    spelled
}

/// Each name lacks its `ETCD_`.
pub fn tracing(name: &str, settings: &Settings) -> Vec<(&'static str, String)> {
    let Some(tracing) = &settings.tracing else { return Vec::new() };
    vec![
        ("ENABLE_DISTRIBUTED_TRACING", "true".to_owned()),
        ("DISTRIBUTED_TRACING_ADDRESS", tracing.address.clone()),
        ("DISTRIBUTED_TRACING_SERVICE_NAME", tracing.service_name.clone()),
        ("DISTRIBUTED_TRACING_INSTANCE_ID", name.to_owned()),
        ("DISTRIBUTED_TRACING_SAMPLING_RATE", tracing.sampling_rate.to_string()),
    ]
}

fn own(version: Version, name: &str, settings: &Settings) -> Vec<(String, String)> {
    let mut own = vec![
        ("INITIAL_CORRUPT_CHECK", settings.initial_corrupt_check.to_string()),
        ("WATCH_PROGRESS_NOTIFY_INTERVAL", settings.watch_progress_notify_interval.clone()),
    ];
    own.extend(tracing(name, settings));
    if version < Version::v3(5, 0) {
        own.push(("LOGGER", "zap".to_owned()));
    }
    own.into_iter().map(|(bare, value)| (format!("ETCD_{bare}"), value)).collect()
}

/// Settings of any version under names that do not depend on it, with a variable for each gate that has had one.
pub fn neutral(settings: &Environment) -> Environment {
    let mut neutral = Environment::new();
    for (variable, value) in respell(Version::v3(6, 0), settings.clone()) {
        if variable != GATES_VARIABLE {
            neutral.insert(variable, value);
            continue;
        }
        let mut others = Vec::new();
        for (gate, value) in value.split(',').filter_map(|gate| gate.split_once('=')) {
            match GATES.iter().find(|(_, known)| *known == gate) {
                Some((switch, _)) => drop(neutral.insert(format!("ETCD_{switch}"), value.to_owned())),
                None => others.push(format!("{gate}={value}")),
            }
        }
        neutral.extend((!others.is_empty()).then(|| (variable, others.join(","))));
    }
    neutral
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(version: Version, extra: &[(&str, &str)]) -> Vec<String> {
        let extra = extra.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect();
        let spelled = for_version(version, "etcd1", &Settings { extra, ..Settings::default() }, &Environment::new());
        spelled.iter().map(|(name, value)| format!("{name}={value}")).collect()
    }

    #[test]
    fn each_version_gets_its_own_spelling() {
        assert_eq!(lines(Version::v3(4, 3), &[]), ["ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK=true", "ETCD_LOGGER=zap"]);
        assert_eq!(
            lines(Version::v3(5, 16), &[]),
            ["ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK=true", "ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL=5s"]
        );
        assert_eq!(
            lines(Version::v3(7, 0), &[]),
            ["ETCD_FEATURE_GATES=InitialCorruptCheck=true", "ETCD_WATCH_PROGRESS_NOTIFY_INTERVAL=5s"]
        );
    }

    #[test]
    fn the_freelist_type_is_experimental_only_in_3_4() {
        let names = ["ETCD_EXPERIMENTAL_BACKEND_BBOLT_FREELIST_TYPE", "ETCD_BACKEND_BBOLT_FREELIST_TYPE"];
        for (minor, wanted) in [(4, names[0]), (5, names[1]), (6, names[1])] {
            for given in names {
                let spelled = respell(Version::v3(minor, 0), [(given.to_owned(), "array".to_owned())]);
                assert_eq!(spelled, Environment::from([(wanted.to_owned(), "array".to_owned())]));
            }
        }
    }

    #[test]
    fn extra_settings_follow_an_upgrade_and_never_appear_in_both_spellings() {
        let extra = [
            ("ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL", "9s"),
            ("ETCD_FEATURE_GATES", "LeaseCheckpoint=true"),
            ("ETCD_ENABLE_V2", "true"),
            ("GOGC", "50"),
        ];
        assert_eq!(
            lines(Version::v3(6, 0), &extra),
            [
                "ETCD_FEATURE_GATES=InitialCorruptCheck=true,LeaseCheckpoint=true",
                "ETCD_WATCH_PROGRESS_NOTIFY_INTERVAL=9s",
                "GOGC=50"
            ]
        );
    }
}
