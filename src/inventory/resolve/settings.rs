//! What goes into a member's env file.

use std::collections::BTreeMap;

use super::cluster::{View, inherited_names, own_name};
use super::reader::Field;
use super::values;
use crate::diagnostic::Diagnostic;
use crate::etcd;
use crate::spec::{Deployment, Settings, Tracing, https_url};

pub const WAL_DIR: &str = "ETCD_WAL_DIR";
const METRICS_LISTENERS: &str = "ETCD_LISTEN_METRICS_URLS";

pub fn read(view: View) -> Settings {
    let default = Settings::default();
    let milliseconds = || values::number(1..=50_000);
    let listeners = |field: Field| field.list(values::listen_url).into_iter().map(|(url, _)| url).collect();
    let mut settings = Settings {
        heartbeat_interval_ms: view.get("heartbeat_interval", milliseconds()).unwrap_or(default.heartbeat_interval_ms),
        election_timeout_ms: view.get("election_timeout", milliseconds()).unwrap_or(default.election_timeout_ms),
        snapshot_count: view.get("snapshot_count", values::count).unwrap_or(default.snapshot_count),
        quota_backend_bytes: view.get("quota_backend_bytes", values::size).unwrap_or(default.quota_backend_bytes),
        max_request_bytes: view.get("max_request_bytes", values::size).unwrap_or(default.max_request_bytes),
        compaction_retention: (view.get("compaction_retention", values::hours_or_duration))
            .unwrap_or(default.compaction_retention),
        max_snapshots: view.get("max_snapshots", values::count).unwrap_or(default.max_snapshots),
        max_wals: view.get("max_wals", values::count).unwrap_or(default.max_wals),
        log_level: (view.get("log_level", values::one_of(&["debug", "info", "warn", "error", "panic", "fatal"])))
            .unwrap_or(default.log_level),
        metrics: view.get("metrics", values::one_of(&["basic", "extensive"])).unwrap_or(default.metrics),
        metrics_port: view.own("metrics_port").and_then(|field| field.parse(values::port)),
        listen_metrics_urls: view.own("listen_metrics_urls").map(listeners).unwrap_or_default(),
        tls_cipher_suites: (view.inherited("tls_cipher_suites").map(|field| field.list(values::word("_-"))))
            .unwrap_or_default(),
        secure_client: view.get("secure_client", values::boolean).unwrap_or(default.secure_client),
        peer_client_auth: view.get("peer_client_auth", values::boolean).unwrap_or(default.peer_client_auth),
        initial_corrupt_check: (view.get("experimental_initial_corrupt_check", values::boolean))
            .unwrap_or(default.initial_corrupt_check),
        watch_progress_notify_interval: (view.get("experimental_watch_progress_notify_interval", values::duration))
            .unwrap_or(default.watch_progress_notify_interval),
        tracing: tracing(view),
        extra: default.extra,
        named: default.named,
    };
    if let Some(extra) = view.inherited("extra_vars") {
        let is_own = extra.name == own_name(view.kind, "extra_vars");
        for (name, field) in extra.entries() {
            // Under kubeadm, Kubespray takes these as the names of flags.
            let is_flag = view.deployment == Some(Deployment::Kubeadm) && !name.contains(char::is_uppercase);
            let name = if is_flag { etcd::settings::variable(&name) } else { name };
            match name.as_str() {
                // Two clusters cannot share these.
                METRICS_LISTENERS | WAL_DIR if !is_own => {}
                METRICS_LISTENERS => settings.listen_metrics_urls = listeners(field),
                WAL_DIR => settings.extra.extend(field.parse(values::own_folder).map(|folder| (name, folder))),
                _ => settings.extra.extend(extra_value(&name, &field).map(|value| (name, value))),
            }
        }
    }
    check_timing(view, &settings);
    settings.named = named(view, &settings);
    settings
}

/// The metrics listeners are left out, since they depend on the member's address.
fn named(view: View, settings: &Settings) -> BTreeMap<String, String> {
    let all = [
        ("heartbeat_interval", "HEARTBEAT_INTERVAL", settings.heartbeat_interval_ms.to_string()),
        ("election_timeout", "ELECTION_TIMEOUT", settings.election_timeout_ms.to_string()),
        ("snapshot_count", "SNAPSHOT_COUNT", settings.snapshot_count.to_string()),
        ("quota_backend_bytes", "QUOTA_BACKEND_BYTES", settings.quota_backend_bytes.to_string()),
        ("max_request_bytes", "MAX_REQUEST_BYTES", settings.max_request_bytes.to_string()),
        ("compaction_retention", "AUTO_COMPACTION_RETENTION", settings.compaction_retention.clone()),
        ("max_snapshots", "MAX_SNAPSHOTS", settings.max_snapshots.to_string()),
        ("max_wals", "MAX_WALS", settings.max_wals.to_string()),
        ("log_level", "LOG_LEVEL", settings.log_level.clone()),
        ("metrics", "METRICS", settings.metrics.clone()),
        ("tls_cipher_suites", "CIPHER_SUITES", settings.tls_cipher_suites.join(",")),
        ("secure_client", "CLIENT_CERT_AUTH", settings.secure_client.to_string()),
        ("peer_client_auth", "PEER_CLIENT_CERT_AUTH", settings.peer_client_auth.to_string()),
        ("experimental_initial_corrupt_check", "INITIAL_CORRUPT_CHECK", settings.initial_corrupt_check.to_string()),
        (
            "experimental_watch_progress_notify_interval",
            "WATCH_PROGRESS_NOTIFY_INTERVAL",
            settings.watch_progress_notify_interval.clone(),
        ),
    ];
    let given = all.into_iter().filter(|(setting, _, value)| view.inherited(setting).is_some() && !value.is_empty());
    let extra = settings.extra.clone().into_iter().filter(|(name, _)| name != WAL_DIR);
    given.map(|(_, bare, value)| (format!("ETCD_{bare}"), value)).chain(extra).collect()
}

fn check_timing(view: View, settings: &Settings) {
    let (heartbeat, election) = (settings.heartbeat_interval_ms, settings.election_timeout_ms);
    if election < 5 * heartbeat {
        let names = ["election_timeout", "heartbeat_interval"].map(|setting| inherited_names(view.kind, setting));
        let message = format!("an election timeout of {election} ms is too short for a heartbeat of {heartbeat} ms");
        let hint = "etcd starts only if `etcd_election_timeout` is at least 5 times `etcd_heartbeat_interval`";
        view.scope.error(Diagnostic::new(message).at(view.scope.place(names.as_flattened())).hint(hint));
    }
}

fn tracing(view: View) -> Option<Tracing> {
    view.get("experimental_enable_distributed_tracing", values::boolean).filter(|enabled| *enabled)?;
    let address = view.get("experimental_distributed_tracing_address", values::host_and_port);
    let (host, port) = address.unwrap_or(("localhost".to_owned(), 4317));
    let service_name = view.get("experimental_distributed_tracing_service_name", values::line);
    let sampling_rate = view.get("experimental_distributed_tracing_sample_rate", values::number(0..=1_000_000));
    Some(Tracing {
        address: https_url(&host, port).replacen("https://", "", 1),
        service_name: service_name.unwrap_or_else(|| "etcd".to_owned()),
        sampling_rate: sampling_rate.unwrap_or(100),
    })
}

fn extra_value(name: &str, field: &Field) -> Option<String> {
    let refusal = if !values::is_word(name, "_") || name.starts_with(|c: char| c.is_ascii_digit()) {
        Some(("is not a name for an environment variable", "write it like ETCD_AUTO_COMPACTION_MODE".to_owned()))
    } else {
        reserved(name).map(|hint| ("would change a member's identity, data or TLS files", hint))
    };
    if let Some((fault, hint)) = refusal {
        field.scope.error(field.node.origin.error(format!("`{}` {fault}", field.name.escape_debug())).hint(hint));
        return None;
    }
    if field.node.is_null() { Some(String::new()) } else { field.parse_verbatim(values::line) }
}

/// What to do instead of setting `name`, if etcdform must own it.
fn reserved(name: &str) -> Option<String> {
    let instead = |variable| Some(format!("set `{variable}` instead"));
    match name.strip_prefix("ETCD")? {
        "_NAME" => instead("etcd_member_name"),
        "_DATA_DIR" => instead("etcd_data_dir"),
        "_ADVERTISE_CLIENT_URLS" => instead("etcd_client_url"),
        "_INITIAL_ADVERTISE_PEER_URLS" => instead("etcd_peer_url"),
        "_LISTEN_CLIENT_URLS" | "_LISTEN_PEER_URLS" => instead("etcd_address"),
        "_CLIENT_CERT_AUTH" => instead("etcd_secure_client"),
        "_PEER_CLIENT_CERT_AUTH" => instead("etcd_peer_client_auth"),
        "_FORCE_NEW_CLUSTER" => Some("use `etcdform recover` instead".to_owned()),
        rest if ["_CERT_FILE", "_KEY_FILE", "_CA_FILE", "_AUTO_TLS"].iter().any(|end| rest.ends_with(end)) => {
            instead("etcd_cert_dir")
        }
        rest if ["_INITIAL_CLUSTER", "_DISCOVERY", "_CONFIG_FILE", "FORM_"]
            .iter()
            .any(|start| rest.starts_with(start)) =>
        {
            Some("remove it: etcdform decides this".to_owned())
        }
        _ => None,
    }
}
