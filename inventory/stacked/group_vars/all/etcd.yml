etcd_version: 3.6.18
etcd_events_cluster_enabled: true
etcd_quota_backend_bytes: 8G
etcd_events_quota_backend_bytes: 2G
etcd_metrics_port: 2381
etcd_events_metrics_port: 2384
