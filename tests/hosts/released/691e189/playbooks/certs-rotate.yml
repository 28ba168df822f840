# etcdform certs rotate
format: 1
tasks:
  - name: Replace keys and certificates
    action: rotate_certificates
    tags: [certificates]
  - name: Reload clients
    action: reload_clients
    tags: [clients]
