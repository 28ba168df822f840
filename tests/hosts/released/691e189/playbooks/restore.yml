# etcdform restore
format: 1
tasks:
  - name: Restore the cluster
    action: restore
    tags: [always]
  - name: Reload clients
    action: reload_clients
    tags: [clients]
