# Written by `etcdform monitoring`.
groups:
  - name: etcd
    rules:
      - alert: EtcdMemberDown
        expr: up{job=~"etcd|etcd-events"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} on {{ $labels.host }} does not answer."
          runbook_url: "RUNBOOK#etcdmemberdown"
      - alert: EtcdNoQuorum
        expr: sum by (site, job) (up{job=~"etcd|etcd-events"}) * 2 <= count by (site, job) (up{job=~"etcd|etcd-events"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Half or more of the members of {{ $labels.job }} do not answer."
          runbook_url: "RUNBOOK#etcdnoquorum"
      - alert: EtcdNoLeader
        expr: etcd_server_has_leader{job=~"etcd|etcd-events"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} on {{ $labels.host }} has no leader."
          runbook_url: "RUNBOOK#etcdnoleader"
      - alert: EtcdLeaderChanges
        expr: max by (site, job) (increase(etcd_server_leader_changes_seen_total{job=~"etcd|etcd-events"}[15m])) > 4
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} keeps electing new leaders."
          runbook_url: "RUNBOOK#etcdleaderchanges"
      - alert: EtcdSlowDisk
        expr: histogram_quantile(0.99, rate(etcd_disk_wal_fsync_duration_seconds_bucket{job=~"etcd|etcd-events"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.job }} on {{ $labels.host }} is slow."
          runbook_url: "RUNBOOK#etcdslowdisk"
      - alert: EtcdSlowLink
        expr: histogram_quantile(0.9, rate(etcd_network_peer_round_trip_time_seconds_bucket{job=~"etcd|etcd-events"}[10m])) > 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} on {{ $labels.host }} has a slow link to a peer."
          runbook_url: "RUNBOOK#etcdslowlink"
      - alert: EtcdNearQuota
        expr: etcd_mvcc_db_total_size_in_bytes{job=~"etcd|etcd-events"} / etcd_server_quota_backend_bytes{job=~"etcd|etcd-events"} > 0.8
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} on {{ $labels.host }} has used {{ $value | humanizePercentage }} of its quota."
          runbook_url: "RUNBOOK#etcdnearquota"
      - alert: EtcdMostlyFreeSpace
        expr: etcd_mvcc_db_total_size_in_use_in_bytes{job=~"etcd|etcd-events"} / etcd_mvcc_db_total_size_in_bytes{job=~"etcd|etcd-events"} < 0.4 and etcd_mvcc_db_total_size_in_bytes{job=~"etcd|etcd-events"} > 256 * 2^20
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Most of the database of {{ $labels.job }} on {{ $labels.host }} is free space."
          runbook_url: "RUNBOOK#etcdmostlyfreespace"
  - name: etcdform
    rules:
      - alert: EtcdformStatusStale
        expr: time() - etcdform_status_timestamp_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The metrics of etcdform for {{ $labels.site }} are over an hour old."
          runbook_url: "RUNBOOK#etcdformstatusstale"
      - alert: EtcdformNeedsAttention
        expr: etcdform_healthy == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "etcdform has findings for {{ $labels.site }}."
          runbook_url: "RUNBOOK#etcdformneedsattention"
      - alert: EtcdformAlarm
        expr: etcdform_cluster_alarm == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} has raised {{ $labels.alarm }}, and refuses writes."
          runbook_url: "RUNBOOK#etcdformalarm"
      - alert: EtcdformCertificateExpiring
        expr: etcdform_member_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.cluster }} on {{ $labels.host }} expires within 14 days."
          runbook_url: "RUNBOOK#etcdformcertificateexpiring"
      - alert: EtcdformBackupFailing
        expr: etcdform_backup_overdue == 1 or etcdform_backup_lost == 1 or etcdform_backup_failing_members > 0 or etcdform_backup_unscheduled_members > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The scheduled backups of {{ $labels.cluster }} are failing."
          runbook_url: "RUNBOOK#etcdformbackupfailing"
      - alert: EtcdformBackupUnproven
        expr: (time() - etcdform_backup_last_drill_timestamp_seconds > 31 * 86400 or etcdform_backup_drill_failed == 1) and etcdform_backup_policy == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "No backup of {{ $labels.cluster }} has passed a restore drill lately."
          runbook_url: "RUNBOOK#etcdformbackupunproven"
