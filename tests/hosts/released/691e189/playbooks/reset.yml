# etcdform reset
format: 1
tasks:
  - name: Take etcd off the hosts
    action: reset
