# etcdform certs rotate --ca
format: 1
tasks:
  - name: Rotate the CA
    action: rotate_ca
  # The backup job may have a certificate of its own.
  - name: Schedule backups
    action: schedule_backups
    tags: [backup]
