//! The values that a template finds when the inventory does not set them, as it would under Kubespray.

use std::collections::HashMap;

use crate::inventory::node::{Data, Node, Origin};
use crate::spec::{KINDS, Settings};
use crate::version::Version;

/// Stands for the file in the origin of a default.
pub const DEFAULT_ORIGIN: &str = "default";

const TEXTS: &[(&str, &str)] = &[
    ("ansible_system", "Linux"),
    ("bin_dir", "/usr/local/bin"),
    ("calico_datastore", "kdd"),
    ("cert_management", "script"),
    ("cluster_name", "cluster.local"),
    ("dns_domain", "{{ cluster_name }}"),
    ("etcd_access_address", "{{ access_ip | default(etcd_address, true) if ipv4_stack | bool else main_access_ip }}"),
    ("etcd_address", "{{ main_ip }}"),
    ("etcd_backup_prefix", "/var/backups"),
    (
        "etcd_cert_alt_names",
        "{{ ['etcd.kube-system.svc.' ~ dns_domain, 'etcd.kube-system.svc', 'etcd.kube-system', 'etcd'] }}",
    ),
    ("etcd_cert_dir", "{{ etcd_config_dir }}/ssl"),
    ("etcd_cert_group", "root"),
    ("etcd_client_url", "https://{{ etcd_access_address | ipwrap }}:{{ etcd_client_port }}"),
    ("etcd_config_dir", "/etc/ssl/etcd"),
    ("etcd_deployment_type", "host"),
    (
        "etcd_download_url",
        "{{ github_url | trim('/') }}/etcd-io/etcd/releases/download/v{{ etcd_version }}\
         /etcd-v{{ etcd_version }}-linux-{{ image_arch }}.tar.gz",
    ),
    ("etcd_events_access_address", "{{ main_access_ip }}"),
    ("etcd_events_client_url", "https://{{ etcd_events_access_address | ipwrap }}:{{ etcd_events_client_port }}"),
    ("etcd_events_cluster_setup", "{{ etcd_events_cluster_enabled }}"),
    ("etcd_events_peer_url", "https://{{ etcd_events_access_address | ipwrap }}:{{ etcd_events_peer_port }}"),
    ("etcd_hosts", "{{ groups['etcd'] }}"),
    (
        "etcd_member_name",
        "{{ 'etcd' ~ (etcd_hosts.index(inventory_hostname) + 1) if inventory_hostname in etcd_hosts }}",
    ),
    ("etcd_owner", "etcd"),
    ("etcd_peer_url", "https://{{ etcd_access_address | ipwrap }}:{{ etcd_peer_port }}"),
    ("etcd_access_addresses", "{{ etcd_hosts | map('extract', hostvars, 'etcd_client_url') | join(',') }}"),
    (
        "etcd_events_access_addresses",
        "{{ etcd_hosts | map('extract', hostvars, 'etcd_events_client_url') | join(',') }}",
    ),
    ("etcd_service_user", "{{ etcd_owner }}"),
    ("fallback_ip", "{{ ansible_default_ipv4.address }}"),
    ("fallback_ip6", "{{ ansible_default_ipv6.address }}"),
    ("github_url", "https://github.com"),
    ("host_os", "linux"),
    ("ipv6_stack", "{{ enable_dual_stack_networks | default(false) }}"),
    ("kube_cert_dir", "{{ kube_config_dir }}/ssl"),
    ("kube_cert_group", "kube-cert"),
    ("kube_config_dir", "/etc/kubernetes"),
    ("kube_manifest_dir", "{{ kube_config_dir }}/manifests"),
    ("kube_network_plugin", "calico"),
    ("kube_owner", "kube"),
    ("kube_pods_subnet", "10.233.64.0/18"),
    ("kube_pods_subnets", "{{ kube_pods_subnet }}"),
    ("kube_service_addresses", "10.233.0.0/18"),
    ("kube_service_subnets", "{{ kube_service_addresses }}"),
    ("local_release_dir", "/tmp/releases"),
    ("main_access_ip", "{{ (access_ip if ipv4_stack | bool else access_ip6) | default('') or main_ip }}"),
    (
        "main_ip",
        "{{ (ip | default('') or fallback_ip) if ipv4_stack | bool else (ip6 | default('') or fallback_ip6) }}",
    ),
];

pub fn all() -> HashMap<&'static str, Node> {
    let settings = Settings::default();
    let [main, events] = &KINDS;
    let number = |value: u64| Data::Int(value.try_into().unwrap_or(i64::MAX));
    let text = Data::text_or_template;
    let typed = [
        ("certificates_duration", number(3650)),
        ("etcd_backup_retention_count", number(5)),
        ("etcd_cert_alt_ips", Data::List([].into())),
        ("etcd_client_port", number(main.client_port.into())),
        ("etcd_cluster_setup", Data::Bool(true)),
        ("etcd_compaction_retention", text(&settings.compaction_retention)),
        ("etcd_data_dir", text(main.data_dir)),
        ("etcd_election_timeout", number(settings.election_timeout_ms)),
        ("etcd_events_client_port", number(events.client_port.into())),
        ("etcd_events_cluster_enabled", Data::Bool(false)),
        ("etcd_events_data_dir", text(events.data_dir)),
        ("etcd_events_peer_port", number(events.peer_port.into())),
        ("etcd_extra_vars", Data::Map(Default::default())),
        ("etcd_heartbeat_interval", number(settings.heartbeat_interval_ms)),
        ("etcd_log_level", text(&settings.log_level)),
        ("etcd_max_request_bytes", number(settings.max_request_bytes)),
        ("etcd_max_snapshots", number(settings.max_snapshots)),
        ("etcd_max_wals", number(settings.max_wals)),
        ("etcd_metrics", text(&settings.metrics)),
        ("etcd_peer_client_auth", Data::Bool(settings.peer_client_auth)),
        ("etcd_peer_port", number(main.peer_port.into())),
        ("etcd_quota_backend_bytes", number(settings.quota_backend_bytes)),
        ("etcd_retries", number(4)),
        ("etcd_secure_client", Data::Bool(settings.secure_client)),
        ("etcd_snapshot_count", number(settings.snapshot_count)),
        ("etcd_version", text(&Version::DEFAULT.to_string())),
        ("ipv4_stack", Data::Bool(true)),
        ("retry_stagger", number(5)),
    ];
    let origin = Origin::new(DEFAULT_ORIGIN);
    let texts = TEXTS.iter().map(|(name, value)| (*name, text(value)));
    texts.chain(typed).map(|(name, data)| (name, Node::new(&origin, data))).collect()
}
