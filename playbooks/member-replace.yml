# etcdform member replace
format: 1
tasks:
  - name: Remove the old members
    action: discard_member
    tags: [always]
  - name: Check the host
    action: check_hosts
    tags: [always]
  - name: Create the service user
    action: create_users
  - name: Install the release
    action: install_release
  - name: Issue certificates
    action: issue_certificates
  - name: Write settings and units
    action: configure
  - name: Join the new members
    action: join
  - name: Reload clients
    action: reload_clients
    tags: [clients]
  - name: Record the outcome
    action: record
    tags: [always]
  - name: Schedule backups
    action: schedule_backups
    tags: [backup]
  - name: Schedule defragmentation
    action: schedule_defrag
    tags: [defrag]
