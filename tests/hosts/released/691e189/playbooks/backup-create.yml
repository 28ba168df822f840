# etcdform backup create
format: 1
tasks:
  - name: Take a snapshot
    action: create_backup
