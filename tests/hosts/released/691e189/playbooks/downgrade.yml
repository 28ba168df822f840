# etcdform downgrade
format: 1
tasks:
  - name: Downgrade
    action: downgrade
