# etcdform keys restore
format: 1
tasks:
  - name: Put the keys back
    action: restore_keys
