# etcdform apply, and etcdform plan
format: 1
tasks:
  - name: Check the hosts
    action: check_hosts
    tags: [always]
  - name: Create the service user
    action: create_users
    tags: [install]
  - name: Install the release
    action: install_release
    tags: [install]
  - name: Issue certificates
    action: issue_certificates
    tags: [certificates]
  - name: Write settings and units
    action: configure
    tags: [configure]
  - name: Found the clusters
    action: found
    tags: [members]
  - name: Start stopped members
    action: start_stopped
    tags: [configure, restart]
  - name: Remove dead members
    action: prune_dead
    tags: [members]
  - name: Join new members
    action: join
    tags: [members]
  - name: Restart members whose settings changed
    action: roll
    tags: [configure, restart]
  - name: Give the API servers the members
    action: set_endpoints
    tags: [members, clients]
  - name: Reload clients
    action: reload_clients
    tags: [certificates, clients]
  - name: Remove members that left the inventory
    action: prune
    tags: [members]
  - name: Record the outcome
    action: record
    tags: [always]
  - name: Set users and rights
    action: set_users
    tags: [users]
  - name: Schedule backups
    action: schedule_backups
    tags: [backup]
  - name: Schedule defragmentation
    action: schedule_defrag
    tags: [defrag]
  - name: Turn authentication on or off
    action: set_authentication
    tags: [users]
