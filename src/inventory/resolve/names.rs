//! Warns about `etcd_*` variables that nothing reads.

use std::collections::HashSet;
use std::sync::Arc;

use super::reader::Run;
use crate::diagnostic::nearest;
use crate::inventory::read::listing::HostId;
use crate::spec::KINDS;

/// Each follows `etcd_` or `etcd_events_`.
const PER_CLUSTER: &str = "access_address address backup_policy client_port client_url cluster_setup \
    compaction_retention data_dir election_timeout experimental_distributed_tracing_address \
    experimental_distributed_tracing_sample_rate experimental_distributed_tracing_service_name \
    experimental_enable_distributed_tracing experimental_initial_corrupt_check \
    experimental_watch_progress_notify_interval extra_vars heartbeat_interval listen_metrics_urls log_level \
    max_request_bytes max_snapshots max_wals member_name metrics metrics_port peer_client_auth peer_port peer_url \
    quota_backend_bytes resources restart_throttle secure_client service_user snapshot_count tls_cipher_suites version";

/// Each follows `etcd_`.
const GENERAL: &str = "auth_password auth_user backup_prefix backup_retention_count binary_checksum binary_checksums \
    ca_dir cert_alt_ips cert_alt_names cert_dir cert_group cert_renew_before client_reload_command config_dir \
    deployment_type download_url events_cluster_enabled kubeadm_enabled labels owner retries";

/// Kubespray's, with no meaning here. Each follows `etcd_`.
const IGNORED: &str = "access_addresses backup_directory blkio_weight ca_cert_file cacert cert cert_file \
    client_cert_serial cpu_limit digest_checksum endpoints events_access_addresses events_access_addresses_list \
    events_access_addresses_semicolon events_peer_addresses host hosts image_repo image_tag key key_file memory_limit \
    metrics_addresses metrics_service_labels node_cert_hosts peer_addresses script_dir servers snapshot \
    supported_versions";

pub fn warn_unknown(run: &Run, hosts: impl Iterator<Item = HostId>) {
    let prefixed =
        |prefix: &'static str, names: &'static str| names.split(' ').map(move |name| format!("{prefix}{name}"));
    let per_cluster = KINDS.iter().flat_map(|kind| prefixed(kind.variable_prefix, PER_CLUSTER));
    let known: Vec<String> = per_cluster.chain(prefixed("etcd_", GENERAL)).collect();
    let mut settled: HashSet<String> = known.iter().cloned().chain(prefixed("etcd_", IGNORED)).collect();
    let mut seen = HashSet::new();
    let layers = hosts.flat_map(|host| run.catalog().layers(host)).filter(|layer| seen.insert(Arc::as_ptr(layer)));
    let unknown = layers.flat_map(|layer| layer.iter()).filter(|(name, _)| {
        name.get(..5).is_some_and(|start| ["etcd_", "etcd-", "ETCD_"].contains(&start))
            && !settled.contains(name.as_ref())
            && settled.insert(name.to_string())
    });
    for (name, node) in unknown.take(crate::inventory::limits::REPORTED_ERRORS) {
        let general = name.replacen("etcd_events_", "etcd_", 1);
        let hint = match nearest(&name.to_ascii_lowercase(), known.iter().map(String::as_str)) {
            _ if known.contains(&general) => format!("`{general}` holds for both clusters"),
            Some(meant) => format!("did you mean `{meant}`?"),
            None => "etcd's own settings go in `etcd_extra_vars`".to_owned(),
        };
        let warning = node.origin.error(format!("`{}` is not a setting that etcdform knows", name.escape_debug()));
        run.warnings.borrow_mut().insert(warning.hint(hint));
    }
}
