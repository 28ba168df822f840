# etcdform upgrade
format: 1
tasks:
  - name: Upgrade
    action: upgrade
