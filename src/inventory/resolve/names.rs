//! Variables that nothing reads, but that were meant to be read.

use std::collections::HashSet;
use std::sync::Arc;

use super::reader::Run;
use crate::diagnostic::nearest;
use crate::inventory::limits;
use crate::inventory::read::listing::HostId;
use crate::spec::KINDS;

/// Each follows `etcd_` or `etcd_events_`.
const PER_CLUSTER: &str = "access_address address backup_policy client_port client_tls client_url cluster_setup \
    compaction_retention data_dir defrag_policy election_timeout experimental_distributed_tracing_address \
    experimental_distributed_tracing_sample_rate experimental_distributed_tracing_service_name \
    experimental_enable_distributed_tracing experimental_initial_corrupt_check \
    experimental_watch_progress_notify_interval extra_vars heartbeat_interval listen_metrics_urls log_level \
    max_request_bytes max_snapshots max_wals member_name metrics metrics_port peer_client_auth peer_port peer_tls \
    peer_url quota_backend_bytes resources restart_throttle secure_client service_user snapshot_count tls_cipher_suites \
    version";

/// Each follows `etcd_`.
const GENERAL: &str = "auth auth_password auth_user backup_prefix backup_retention_count binary_checksum binary_checksums \
    ca_dir cert_alt_ips cert_alt_names cert_dir cert_group cert_renew_before cert_signer client_certificates \
    client_reload_command config_dir deployment_type download_url events_cluster_enabled image_tag kubeadm_enabled \
    labels manage_apiserver_endpoints owner retries";

/// Kubespray's, with no meaning here. Each follows `etcd_`.
const IGNORED: &str = "access_addresses backup_directory blkio_weight ca_cert_file cacert cert cert_file \
    client_cert_serial cpu_limit digest_checksum endpoints events_access_addresses events_access_addresses_list \
    events_access_addresses_semicolon events_peer_addresses host hosts image_repo key key_file memory_limit \
    metrics_addresses metrics_service_labels node_cert_hosts peer_addresses script_dir servers snapshot \
    supported_versions";

/// Other variables whose loss would go unnoticed, since they have a default.
const OTHERS: [&str; 6] = ["access_ip", "access_ip6", "ansible_host", "ansible_port", "ansible_user", "bin_dir"];

/// Ansible's ways of logging in that etcdform lacks, with what to do instead.
const UNSUPPORTED: [(&str, &str); 3] = [
    ("ansible_ssh_private_key", "put the key in a file or in the agent"),
    ("ansible_ssh_executable", "etcdform has an SSH client of its own, which follows ssh_config"),
    ("ansible_become_exe", "etcdform runs `sudo`, or logs in as root"),
];

pub fn check(run: &Run, hosts: impl Iterator<Item = HostId>) {
    let prefixed =
        |prefix: &'static str, names: &'static str| names.split(' ').map(move |name| format!("{prefix}{name}"));
    let per_cluster = KINDS.iter().flat_map(|kind| prefixed(kind.variable_prefix, PER_CLUSTER));
    let known: Vec<String> = per_cluster.chain(prefixed("etcd_", GENERAL)).collect();
    let mut settled: HashSet<String> = known.iter().cloned().chain(prefixed("etcd_", IGNORED)).collect();
    let mut seen = HashSet::new();
    let layers = hosts.flat_map(|host| run.catalog().layers(host)).filter(|layer| seen.insert(Arc::as_ptr(layer)));
    let mut reported = 0;
    for (name, node) in layers.flat_map(|layer| layer.iter()) {
        if settled.contains(name.as_ref()) || reported >= limits::REPORTED_ERRORS {
            continue;
        }
        settled.insert(name.to_string());
        // YAML reads `{ip:192.0.2.1}` as one name with no value.
        if let Some((start, _)) = name.split_once([':', '=']).filter(|_| node.is_null()) {
            let start = start.escape_debug();
            let error = node.origin.error(format!("`{start}` has run together with its value"));
            run.error(error.hint(format!("write `{start}: value`, with an ordinary space after the colon")));
        } else if let Some(hint) = suggestion(name, &known) {
            let warning = node.origin.error(format!("`{}` is not a setting that etcdform knows", name.escape_debug()));
            run.warnings.borrow_mut().insert(warning.hint(hint));
            reported += 1;
        }
    }
}

/// `None` for a name that is someone else's.
fn suggestion(name: &str, known: &[String]) -> Option<String> {
    if let Some((_, instead)) = UNSUPPORTED.iter().find(|(unsupported, _)| *unsupported == name) {
        return Some((*instead).to_owned());
    }
    let lower = name.to_ascii_lowercase();
    let meant = if ["etcd_", "etcd-"].iter().any(|start| lower.starts_with(start)) {
        let general = name.replacen("etcd_events_", "etcd_", 1);
        if known.contains(&general) {
            return Some(format!("`{general}` holds for both clusters"));
        }
        nearest(&lower, known.iter().map(String::as_str))
    } else {
        let is_close = |other: &&str| other.len().abs_diff(name.len()) <= 1 && strsim::osa_distance(&lower, other) <= 1;
        Some(OTHERS.into_iter().find(is_close).filter(|_| !OTHERS.contains(&name) && name != "access_ips")?)
    };
    Some(
        meant.map_or("etcd's own settings go in `etcd_extra_vars`".to_owned(), |meant| {
            format!("did you mean `{meant}`?")
        }),
    )
}
