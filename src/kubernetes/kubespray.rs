//! What Kubespray puts into kubeadm's ClusterConfiguration.

/// The flags that it always gives etcd, each from a variable of its own. `etcd_extra_vars` would set them a second time.
pub const OWN_FLAGS: [(&str, &str); 9] = [
    ("metrics", "etcd_metrics"),
    ("election-timeout", "etcd_election_timeout"),
    ("heartbeat-interval", "etcd_heartbeat_interval"),
    ("auto-compaction-retention", "etcd_compaction_retention"),
    ("listen-metrics-urls", "etcd_listen_metrics_urls"),
    ("snapshot-count", "etcd_snapshot_count"),
    ("quota-backend-bytes", "etcd_quota_backend_bytes"),
    ("max-request-bytes", "etcd_max_request_bytes"),
    ("log-level", "etcd_log_level"),
];

pub fn variable_for(flag: &str) -> Option<&'static str> {
    OWN_FLAGS.iter().find(|(own, _)| *own == flag).map(|(_, variable)| *variable)
}
